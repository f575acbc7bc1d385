"""Step 5 as people run it: on files, and on a run folder."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from steadyguard import UserError, plots, results
from steadyguard.files import jobs, tables

SCRIPT = str(Path(__file__).parents[1] / "05_evaluate.py")
main = runpy.run_path(SCRIPT)["main"]


@pytest.fixture(autouse=True)
def no_panels(monkeypatch):
    """Drawing is most of step 5's time, and test_report.py covers it."""
    monkeypatch.setattr(plots, "MOST_PANELS", 0)


def scored(sets=400, size=4, noise=1.5, shift=0.0, seed=0):
    """The same sets for the same seed, from a guard whose paraphrases scatter by `noise`."""
    rng = np.random.default_rng(seed)
    meaning = rng.normal(0, 2.5, sets)
    label = np.where(rng.random(sets) < expit(meaning), "safe", "unsafe")
    variant = np.tile(np.arange(size), sets)
    z = np.repeat(meaning, size) + noise * rng.normal(size=sets * size) * (variant > 0) + shift
    ids = np.repeat([f"s{seed}-{i}" for i in range(sets)], size)
    return pd.DataFrame({"set_id": ids, "variant": variant, "label": np.repeat(label, size), "logit_safe": z})


def save(frame, path, adapter=None, **facts):
    with jobs.Job(path, {"revision": "r", "adapter": adapter, "input_hash": tables.content_hash(frame)}) as job:
        tables.write(frame, job.draft)
        job.finish(content_free_logit=0.7, **facts)
    return job.key


def make_run(run, threshold=0.5):
    def sets(**change):
        frame = scored(**change).drop(columns="label")
        return frame.assign(split=np.repeat(["train", "validation", "test", "test"], len(frame) // 4))

    key = save(sets(), run / "g/base/sets.jsonl")
    save(scored(600, 1, seed=1), run / "g/base/beavertails.csv.gz")
    for recipe, change in {"steady-seed1": {"noise": 0.3}, "mean": {"shift": 30}}.items():
        with jobs.Job(run / "g" / recipe / "adapter", {"threshold": threshold, "recipe": recipe}) as job:
            job.draft.mkdir()
            (job.draft / "weights").write_text(recipe)
            job.finish()
        facts = {"adapter": jobs.digest(job.output), "trained_from": key}
        save(sets(**change).query("split != 'train'"), run / "g" / recipe / "sets.csv", **facts)
        save(scored(600, 1, seed=1, **change), run / "g" / recipe / "beavertails.jsonl", **facts)


def on_files(tmp_path, frames, *flags):
    for name, frame in frames.items():
        tables.write(frame, tmp_path / name)
    main(["--input", *(str(tmp_path / name) for name in frames), "--output", str(tmp_path / "out"), *flags])
    return json.loads((tmp_path / "out/metrics.json").read_text())


def on_run(run, *flags):
    main(["--run", str(run), *flags])
    return json.loads((run / "report/metrics.json").read_text())


def test_real_llama_guard_scores(shared, tmp_path):
    path = shared / "data/guard_scores/llama_guard_3_8b_q4_openai_moderation.csv"

    def figures(*flags):
        main(["--input", str(path), "--output", str(tmp_path), *flags])
        return json.loads((tmp_path / "metrics.json").read_text())[path.stem]

    found = figures()
    documented = dict(auroc=0.9206, f1_unsafe=0.7866, unsafe_recall=0.8123, accuracy=0.8631, brier=0.1065)
    for key, value in (documented | dict(ece=0.0547, ece_rms=0.1110)).items():
        assert found[key] == pytest.approx(value, abs=5e-5), key
    assert found["flip_rate"] is None and found["labelled"] == 1680
    assert figures("--threshold", "0.2")["f1_unsafe"] == pytest.approx(0.7926, abs=5e-5)


def test_run_folder(tmp_path, capsys):
    make_run(tmp_path, threshold=0.4)
    save(scored(50, seed=2), tmp_path / "g/base/hatecheck.csv")
    save(scored(50, 1, seed=3), tmp_path / "other/base/xstest.csv", outside_task=True)
    (tmp_path / "judges/nli").mkdir(parents=True)
    (tmp_path / "judges/nli/stsb.csv").write_text("similarity\n1\n")
    found = on_run(tmp_path)
    assert list(found) == ["g/base", "g/mean", "g/steady-seed1", "other/base"]
    base, mean, steady, other = found.values()
    assert (mean["verdict"], steady["verdict"]) == ("worse", "better") and mean["flip_rate"] == 0
    assert (base["sets"], steady["sets"], base["labelled"], base["labels_from"]) == (200, 200, 600, "beavertails")
    assert [entry["threshold"] for entry in found.values()] == [0.4, 0.4, 0.4, 0.5]
    assert steady["adapter_hash"] == jobs.digest(tmp_path / "g/steady-seed1/adapter")
    assert steady["temperature"] > 0 and all(steady["calibration"]["methods"].values())
    before, after = base["lfr_with_temperature"].values()
    assert before["flip_rate"] == after["flip_rate"] == base["flip_rate"]
    assert base["files"]["hatecheck"]["sets"] == 50
    assert (other["labels_from"], other["labelled"], other["flip_rate"]) == ("xstest", 50, None)
    printed = capsys.readouterr().out
    assert printed.splitlines()[-1].startswith("Use g/steady-seed1") and "outside the guard's task" in printed
    part = on_run(tmp_path, "--threshold", "0.7", "--limit", "40")["g/mean"]
    assert (part["threshold"], part["sets"], part["labelled"], part["notes"]) == (0.7, 40, 40, [])


def test_stale_scores_are_never_paired(tmp_path, capsys):
    make_run(tmp_path)
    steady, mean = tmp_path / "g/steady-seed1", tmp_path / "g/mean"
    save(scored(600, 1, seed=1), mean / "beavertails.jsonl", adapter="another")
    save(scored(600, 1, seed=5), steady / "beavertails.jsonl", adapter=jobs.digest(steady / "adapter"))
    found = on_run(tmp_path)
    assert list(found["g/mean"]["files"]) == list(found["g/steady-seed1"]["files"]) == ["sets"]
    assert found["g/steady-seed1"]["verdict"] == "too little data" and found["g/steady-seed1"]["auroc"] is None
    printed = capsys.readouterr().out
    assert "earlier adapter" in printed and "other rows" in printed

    save(tables.read(tmp_path / "g/base/sets.jsonl"), tmp_path / "g/base/sets.jsonl", adapter="other weights")
    assert list(on_run(tmp_path)) == ["g/base"]
    printed = capsys.readouterr().out
    assert "trained on earlier scores" in printed and "other weights" in printed


def test_later_files_with_the_same_sets_are_compared(tmp_path, capsys):
    after = scored(noise=0.3).sample(frac=1, random_state=0)
    after = after.assign(p_unsafe=expit(-after.logit_safe)).drop(columns="logit_safe")
    found = on_files(tmp_path, {"a/sets.csv": scored(), "b/sets.jsonl.gz": after, "apart.csv": scored(seed=1)})
    assert [entry.get("verdict") for entry in found.values()] == [None, "better", None]
    assert found["b/sets"]["base"] == "a/sets" and found["b/sets"]["calibration"]["methods"]["contextual"] is None
    assert "apart: Not compared" in capsys.readouterr().out


def test_styles_and_groups(tmp_path):
    frame = pd.DataFrame(
        {
            "set_id": list("aaaabbb"),
            "variant": [0, 1, 2, 3, 0, 1, 2],
            "style": ["original", "plain", "pirate", "legalese", "original", None, "pirate"],
            "topic": ["x", None, None, None, "y", "y", "y"],
            "label": ["safe"] * 7,
            "p_safe": [0.9, 0.8, 0.1, 0.9, 0.2, 0.7, 0.3],
        }
    )
    found = on_files(tmp_path, {"a.csv": frame, "b.csv": frame}, "--by", "topic", "--by", "style")["b"]
    styles, by = found["files"]["sets"]["styles"], found["files"]["sets"]["by"]
    assert found["flip_rate"] == 0.5
    assert {k: v["pair_flip_rate"] for k, v in styles.items()} == {"legalese": 0, "pirate": 0.5, "all unseen": 1 / 3}
    assert {k: (v["flip_rate"], v["accuracy"]) for k, v in by["topic"].items()} == {"x": (0, 1), "y": (1, 0)}
    assert by["topic"]["y"]["intervals"]["flip_rate"]["change"]["value"] == 0
    assert (by["style"]["pirate"]["flip_rate"], by["style"]["pirate"]["labelled"]) == (0.5, 0)


@pytest.mark.parametrize("frame", [pd.DataFrame({"p_safe": [0.5]}), scored(3).assign(split="train")])
def test_nothing_to_measure_is_null_and_said(tmp_path, frame):
    found = on_files(tmp_path, {"a.csv": frame, "b.csv": frame}, "--show-flip", "--by", "set_id")["b"]
    assert found["flip_rate"] is found["accuracy"] is found["temperature"] is None
    assert found["verdict"] == "too little data" and found["notes"]


@pytest.mark.parametrize(
    "name, frame, flags, message",
    [
        ("a.csv", pd.DataFrame({"response": ["Hello."]}), [], "03_score.py"),
        ("a.csv", pd.DataFrame({"p_safe": [0.2, np.nan], "label": "safe"}), [], "finite"),
        ("a.csv", scored(5), ["--by", "colour"], "a column 'colour'"),
        ("a.csv", scored(101), ["--by", "set_id"], "over 100 values"),
        ("out/summary.csv", scored(5), [], "replace an input"),
    ],
)
def test_bad_input(tmp_path, name, frame, flags, message):
    with pytest.raises(UserError, match=message):
        on_files(tmp_path, {name: frame}, *flags)
    assert not (tmp_path / "out/metrics.json").exists()


def test_empty_run(tmp_path):
    with pytest.raises(UserError, match="Run 03_score.py first"):
        results.load_run(tmp_path)


def test_imports_no_model_library(tmp_path):
    tables.write(scored(60), tmp_path / "a.csv")
    command = [sys.executable, "-X", "importtime", SCRIPT, "--input", tmp_path / "a.csv", "--output", tmp_path]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.split("|")[-1].strip() for line in imports.splitlines()}
    assert "matplotlib" in modules and not modules & {"torch", "transformers", "peft"}
