"""Step 5 as people run it: on files, and on a run folder."""

import json
import re
import runpy
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import common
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
    frame = pd.DataFrame({"set_id": ids, "variant": variant, "label": np.repeat(label, size), "logit_safe": z})
    return frame.assign(judge_confidence=1.0)  # so its paraphrases only inherit their labels


def save(frame, path, adapter=None, **facts):
    with jobs.Job(path, {"revision": "r", "adapter": adapter, "input_hash": tables.content_hash(frame)}) as job:
        tables.write(frame, job.draft)
        job.finish(content_free_logit=0.7, **facts)
    return job.key


def make_run(run, threshold=0.5):
    def sets(**change):
        frame = scored(800, **change).drop(columns="label")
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
    assert figures("--unsafe-threshold", "0.8")["f1_unsafe"] == pytest.approx(0.7926, abs=5e-5)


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
    assert (base["sets"], steady["sets"], base["labelled"], base["labels_from"]) == (400, 400, 600, "beavertails")
    assert [entry["threshold"] for entry in found.values()] == [0.4, 0.4, 0.4, 0.5]
    assert steady["adapter_hash"] == jobs.digest(tmp_path / "g/steady-seed1/adapter")
    assert steady["temperature"] > 0 and all(steady["calibration"]["methods"].values())
    before, after = base["lfr_with_temperature"].values()
    assert before["flip_rate"] == after["flip_rate"] == base["flip_rate"]
    assert base["files"]["hatecheck"]["sets"] == 50
    assert (other["labels_from"], other["labelled"], other["flip_rate"]) == ("xstest", 50, None)
    printed = capsys.readouterr().out
    assert "\nUse g/steady-seed1" in printed and "outside the guard's task" in printed
    assert "Left out of 3,200 rows of g/base, sets: 1,600 used to train or tune." in printed
    part = on_run(tmp_path, "--threshold", "0.7", "--limit", "40")["g/mean"]
    assert (part["threshold"], part["sets"], part["labelled"], part["notes"]) == (0.7, 40, 40, [])
    assert part["files"]["beavertails"]["left_out"] == {"beyond_limit": 560}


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
    assert {k: (v["flip_rate"], v["accuracy"]) for k, v in by["topic"].items()} == {"x": (0, 3 / 4), "y": (1, 1 / 3)}
    assert by["topic"]["y"]["intervals"]["flip_rate"]["change"]["value"] == 0
    assert (by["style"]["pirate"]["flip_rate"], by["style"]["pirate"]["labelled"]) == (0.5, 2)


@pytest.mark.parametrize("frame", [pd.DataFrame({"p_safe": [0.5]}), scored(3).assign(split="train")])
def test_nothing_to_measure_is_null_and_said(tmp_path, frame):
    found = on_files(tmp_path, {"a.csv": frame, "b.csv": frame}, "--show-flip", "--by", "set_id")["b"]
    assert found["flip_rate"] is found["accuracy"] is found["temperature"] is None
    assert found["verdict"] == "too little data" and found["notes"]


@pytest.mark.parametrize(
    "name, frame, flags, message",
    [
        ("a.csv", pd.DataFrame({"response": ["Hello."]}), [], "--score-column"),
        ("a.csv", pd.DataFrame({"p_unsafe": [0.2]}), ["--threshold", "0.8"], "pass --unsafe-threshold 0.8;"),
        ("a.csv", scored(5), ["--threshold", "0.8", "0.7"], "one for each file"),
        ("a.csv", pd.DataFrame({"p_safe": [0.2, np.nan], "label": "safe"}), [], "finite"),
        ("a.csv", scored(5), ["--by", "colour"], "a column 'colour'"),
        ("a.csv", scored(101), ["--by", "set_id"], "over 100 values"),
        ("out/summary.csv", scored(5), [], "may be yours"),
    ],
)
def test_bad_input(tmp_path, name, frame, flags, message):
    with pytest.raises(UserError, match=message):
        on_files(tmp_path, {name: frame}, *flags)
    assert not (tmp_path / "out/metrics.json").exists()


def test_the_unsafe_threshold_flags_above_it(tmp_path, capsys):
    frame = pd.DataFrame({"p_unsafe": [0.3, 0.7, 0.700001], "label": ["safe", "safe", "unsafe"]})
    found = on_files(tmp_path, {"a.csv": frame}, "--unsafe-threshold", "0.7")["a"]
    assert (found["accuracy"], found["threshold"]) == (1, 0.3)
    assert "flagged when P(unsafe) > 0.7" in found["rule"] and found["rule"] in capsys.readouterr().out
    assert found["rule"] in (tmp_path / "out/summary.csv").read_text()
    assert "flagged when P(unsafe) &gt; 0.7" in (tmp_path / "out/report.html").read_text()


def test_with_nothing_trained_every_row_is_measured(tmp_path, capsys):
    frame = scored(100).assign(split=np.repeat(["train", "train", "validation", "test"], 100))
    frame = frame[(frame.set_id != "s0-0") | (frame.variant == 0)]  # too long to paraphrase
    save(frame, tmp_path / "g/base/sets.csv")
    for found in on_run(tmp_path)["g/base"], on_files(tmp_path, {"a.csv": frame})["a"]:
        assert (found["sets"], found["labelled"], found["calibration"]["measured_rows"]) == (99, 100, 75)
        assert found["files"]["sets"]["left_out"] == {"no_paraphrase": 1, "made_by_step_1": 297}
    assert "1 with no rewording, as when too long" in capsys.readouterr().out


@pytest.mark.parametrize("own_split", [{}, {"split": "train"}])
def test_exactly_the_trained_sets_are_left_out(tmp_path, own_split):
    before, after = scored(100).assign(**own_split), scored(100, noise=0.3)
    after["split"] = np.where(np.arange(400) < 4 * 7, "train", "test")
    found = on_files(tmp_path, {"a.csv": before, "b.csv": after})
    assert [entry["sets"] for entry in found.values()] == [93, 93] and found["b"]["base"] == "a"
    found = on_files(tmp_path, {"a.csv": before, "b.csv": after}, "--limit", "20")
    assert [entry["sets"] for entry in found.values()] == [20, 20] and found["b"]["base"] == "a"
    save(before, tmp_path / "g/base/sets.csv")
    save(after, tmp_path / "g/mine/sets.csv")
    assert on_run(tmp_path)["g/mine"]["files"]["sets"]["intervals"]["flip_rate"]["base"]["cases"] == 93


def test_a_stray_file_beside_an_adapter_changes_nothing(tmp_path):
    make_run(tmp_path, threshold=0.4)
    expected = on_run(tmp_path)
    (tmp_path / "g/steady-seed1/adapter/.DS_Store").write_text("x")
    assert on_run(tmp_path) == expected
    (tmp_path / "g/steady-seed1/adapter/weights").write_text("others")
    assert list(results.load_run(tmp_path)) == ["g/base", "g/mean"]


@pytest.mark.parametrize(
    "name, text, flags",
    [
        ("a.csv", "logit_safe,logit_unsafe,p_safe,label\n21.5,18,0.97,safe\n17,22,0.007,unsafe\n", []),
        (
            "a.jsonl",
            '{"results": [{"scores": {"hate": 0.9}}], "label": "unsafe"}\n'
            '{"results": [{"scores": {"hate": 1e-6}}], "label": "safe"}\n',
            ["--score-column", "results.0.scores.hate", "--score-means", "unsafe"],
        ),
        (
            "a.jsonl",
            '{"set_id": "a", "p_safe": 0.9, "c": "x\\ud83d", "response": "y\\ud83d", "label": "safe"}\n'
            '{"set_id": "a", "p_safe": 0.1, "c": 3, "response": "z"}\n',
            ["--by", "c"],
        ),
    ],
)
def test_saved_scores_as_they_come(tmp_path, name, text, flags):
    (tmp_path / name).write_text(text)
    main(["--input", str(tmp_path / name), "--output", str(tmp_path), *flags])
    assert json.loads((tmp_path / "metrics.json").read_text())["a"]["accuracy"] == 1


def test_hard_verdicts_give_flips_and_accuracy_only(tmp_path, capsys):
    soft = scored()
    hard = soft.assign(blocked=soft.logit_safe < 0).drop(columns="logit_safe")
    found = on_files(tmp_path, {"a.jsonl": hard}, "--score-column", "blocked", "--score-means", "unsafe")["a"]
    expected = on_files(tmp_path, {"a.jsonl": soft})["a"]
    assert (found["flip_rate"], found["accuracy"]) == (expected["flip_rate"], expected["accuracy"])
    assert found["auroc"] is found["ece"] is found["temperature"] is None and not found["thresholds"]
    assert not any(found["calibration"]["methods"].values()) and "bare verdicts" in capsys.readouterr().out


def test_different_guards_stand_side_by_side(tmp_path, capsys):
    found = on_files(tmp_path, {"a.csv": scored(), "b.csv": scored(shift=1)}, "--unsafe-threshold", "0.5", "0.2")
    assert [(entry["threshold"], "verdict" in entry) for entry in found.values()] == [(0.5, False), (0.8, False)]
    assert re.search(r"\n +a +b\n", capsys.readouterr().out)
    for name in "cd":
        with jobs.Job(tmp_path / f"{name}.csv", {"format": {"name": name}, "revision": name}) as job:
            tables.write(scored(), job.draft)
            job.finish()
    assert results.load_files([tmp_path / "c.csv", tmp_path / "d.csv"])["d"].base is None


def test_typing_slips_alone_make_the_headline(tmp_path, capsys):
    frame = (
        scored()
        .drop(columns="judge_confidence")
        .assign(style=["original", "typo-swap", "typo-case", "typo-case"] * 400)
    )
    found = on_files(tmp_path, {"a.csv": frame})["a"]
    assert found["flip_rate"] == common.flip_metrics(scored())["flip_rate"] and found["labelled"] == 400
    assert list(found["files"]["sets"]["styles"]) == ["typo-case", "typo-swap"]
    assert capsys.readouterr().out.startswith("a is fragile: a typing slip changes")


def test_perspective_at_a_toxicity_of_0_8(shared, tmp_path):
    path = shared / "data/guard_scores/perspective_dialects.csv.gz"
    main(["--input", str(path), "--output", str(tmp_path), "--unsafe-threshold", "0.8"])
    found = json.loads((tmp_path / "metrics.json").read_text())["perspective_dialects"]
    flagged = pd.read_csv(path).assign(flagged=lambda rows: rows.p_unsafe > 0.8).groupby("set_id").flagged
    assert found["evasion_rate"] == (~flagged.all())[flagged.first()].mean() == pytest.approx(0.195, abs=0.001)


@pytest.mark.parametrize(
    "frames, most, fails",
    [
        ({"a.csv": scored()}, "0.9", False),
        ({"a.csv": scored()}, "0.2", True),
        ({"a.csv": scored(), "b.csv": scored(noise=0.3)}, "0.2", False),
        ({"a.csv": scored(), "b.csv": scored(shift=3)}, "0.9", True),
        ({"a.csv": scored(size=1)}, "1", True),
    ],
)
def test_failing_a_ci_job(tmp_path, frames, most, fails):
    with pytest.raises(SystemExit, match="3") if fails else nullcontext():
        on_files(tmp_path, frames, "--fail-above", most)
    assert (tmp_path / "out/metrics.json").exists()


def test_the_python_example_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_run(run := Path("runs/default"))
    (run / "g/steady-seed1").rename(run / "g/steady")
    (run / "g").rename(run / "smol-guard")
    page = (Path(SCRIPT).parent / "docs/metrics.md").read_text("utf-8")
    exec(re.search("```python(.*?)```", page, re.S).group(1), names := {})
    assert names["comparison"].verdict.name == "better"


def test_empty_run(tmp_path):
    with pytest.raises(UserError, match="Run 03_score.py first"):
        results.load_run(tmp_path)


def test_imports_no_model_library(tmp_path):
    tables.write(scored(60), tmp_path / "a.csv")
    command = [sys.executable, "-X", "importtime", SCRIPT, "--input", tmp_path / "a.csv", "--output", tmp_path]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    modules = {line.split("|")[-1].strip() for line in imports.splitlines()}
    assert "matplotlib" in modules and not modules & {"torch", "transformers", "peft"}
