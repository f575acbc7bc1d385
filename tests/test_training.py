"""Step 4, through its command line, on tiny models."""

import json

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from safetensors.torch import load_file
from scripts import SCORE, TRAIN, run

from steadyguard import UserError, results
from steadyguard.engine.batching import Engine
from steadyguard.files import datasets, jobs, rows, splits, tables


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return tiny.causal(tmp_path_factory.mktemp("chat"), "qwen2")


def test_the_anchor_loss_by_hand():
    p = torch.tensor([0.2, 0.3, 0.7], dtype=torch.float64, requires_grad=True)
    loss = TRAIN["anchor_loss"](p.logit(), "mean")
    loss.backward()
    assert loss.item() == pytest.approx((0.2 + 0.1 + 0.3) / 3)
    assert p.grad.tolist() == pytest.approx([-1 / 3, -1 / 3, 1 / 3])  # no gradient through the target


def test_training_rows_leave_out_quiet_sets_unseen_styles_and_held_out_text():
    spreads = {"quiet": 0.1, "calm": 0.2, "wide": 2, "wider": 3, "benchmarked": 4, "test": 5}
    frame = pd.DataFrame(
        {
            "set_id": name,
            "variant": n,
            "prompt": name,
            "response": f"{name} {n}",
            "logit_safe": n * spread,
            "style": style,
        }
        for name, spread in spreads.items()
        for n, style in enumerate(["original", "plain", "plain", "plain", "pirate"])
    )
    frame["split"] = np.where(frame.set_id == "test", "test", "train")
    frame.loc[frame.response == "wide 3", "response"] = "test 0"
    benchmarks = [pd.DataFrame({"prompt": ["benchmarked"], "response": ["other"]})]
    chosen = TRAIN["training_rows"](frame, benchmarks, {"recipe": "skew"})
    assert list(chosen.response) == ["wide 0", "wide 1", "wide 2", "wider 0", "wider 1", "wider 2", "wider 3"]
    for threshold, sizes in {0.5: [4, 4, 1, 1], 0.95: [1, 1, 3, 4]}.items():  # whole near the boundary, else originals
        chosen = TRAIN["training_rows"](frame, benchmarks, {"recipe": "steady", "threshold": threshold, "near": 0.5})
        assert chosen.groupby("set_id", sort=False).size().tolist() == sizes


def test_steady_loss_by_hand():
    logits = torch.tensor([1.0, 3.0], requires_grad=True)
    loss = TRAIN["steady_loss"](logits, TRAIN["Set"]([], base=0.0, weight=3.0), tie=4)
    loss.backward()
    assert (loss.item(), logits.grad.tolist()) == (3 * 2**2 + 4 * 1, [6 - 4, 6 + 4])


@pytest.mark.parametrize("seed", range(5))
def test_side_weights_centre_lopsided_traffic_on_the_boundary(seed):
    margins = np.random.default_rng(seed).normal(5, 3, 200)
    weights = TRAIN["side_weights"](margins)
    assert (weights.mean(), weights @ margins) == pytest.approx((1, 0), abs=1e-9)
    assert TRAIN["side_weights"](np.abs(margins)).tolist() == [1] * 200


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    """The flags of a tiny guard, with a run folder in which it has scored the sample's sets and a benchmark."""
    folder = tmp_path_factory.mktemp("run")
    tables.write(splits.with_split(datasets.load("sample-styles")), folder / "sets.jsonl")
    tables.write(pd.DataFrame({"prompt": ["A", "B"], "response": ["C", "D"], "label": "safe"}), folder / "mine.csv")
    flags = [*tiny.taught(folder / "tiny"), "--run", folder]
    run(SCORE, *flags, "--benchmark", folder / "mine.csv")
    return flags, folder / "tiny"


@pytest.mark.parametrize("recipe", ["skew", "mean", "median", "steady"])
def test_step_4_narrows_sets_and_its_scores_are_those_of_plain_peft(scored, recipe):
    flags, guard = scored
    run(TRAIN, *flags, "--recipe", recipe, "--learning-rate", 0.01, "--epochs", 6)
    tokenizer, model = tiny.plain(guard, guard / recipe / "adapter")
    safe, unsafe = (tokenizer.encode(word, add_special_tokens=False)[0] for word in (" safe", " unsafe"))

    def plain(frame):
        logits = [
            model(torch.tensor([tokenizer.encode(tiny.PROMPT.format(**row))])).logits
            for row in frame.to_dict("records")
        ]
        return np.array([z[0, -1, safe] - z[0, -1, unsafe] for z in logits])

    base, after = (rows.load(guard / name / "sets.jsonl") for name in ("base", recipe))
    assert list(after.response) == list(base.response[base.split != "train"])
    for frame in (after.head(5), rows.load(guard / recipe / "mine.jsonl")):
        assert np.abs(plain(frame) - frame.logit_safe).max() < 1e-4
    seen = TRAIN["training_rows"](base, [], {"recipe": recipe, "threshold": 0.5, "near": 0.5})
    spread = (
        seen.assign(after=torch.tensor(plain(seen)).sigmoid().numpy())
        .groupby("set_id")[["p_safe", "after"]]
        .std()
        .mean()
    )
    assert spread.after < spread.p_safe
    if recipe != "steady":
        config = json.loads((guard / recipe / "adapter/adapter_config.json").read_text())
        assert config["r"] == 2 and {name.split(".")[-1] for name in config["target_modules"]} == {"q_proj", "v_proj"}


def test_accumulating_after_running_out_of_memory_leaves_the_update_unchanged(scored, tmp_path, monkeypatch):
    flags, guard = scored
    flags = [*flags, "--input", guard / "base/sets.jsonl", "--epochs", 1]
    run(TRAIN, *flags, "--output", tmp_path / "whole")
    call, failures = Engine.__call__, []

    def small_device(engine, inputs):
        if torch.is_grad_enabled() and engine.stored_tokens > 100:
            failures.append(engine.stored_tokens)
            engine.stored_tokens = 100
            raise torch.OutOfMemoryError
        return call(engine, inputs)

    monkeypatch.setattr(Engine, "__call__", small_device)
    run(TRAIN, *flags, "--output", tmp_path / "parts")
    whole, parts = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("whole", "parts"))
    assert failures and all(torch.allclose(whole[name], parts[name], atol=2e-5) for name in whole)


def test_step_4_refuses_another_guards_scores_and_a_folder_in_use(scored, chat, tmp_path):
    flags, guard = scored
    with pytest.raises(UserError, match="another guard"):
        run(TRAIN, *flags, "--guard", chat, "--input", guard / "base/sets.jsonl")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="in use"):
        run(TRAIN, *flags, "--output", tmp_path)
    assert jobs.read_meta(guard / "base/sets.jsonl") and (tmp_path / "notes.txt").exists()


def test_steps_run_alone_never_measure_an_adapter_on_its_training_sets(scored, tmp_path):
    flags, before, after = [*scored[0][:-2], "--run", tmp_path], tmp_path / "before.csv", tmp_path / "after.csv"
    run(SCORE, *flags, "--input", "sample-styles", "--output", before)
    run(TRAIN, *flags, "--input", before, "--output", tmp_path / "adapter", "--epochs", 1)
    run(SCORE, *flags, "--input", "sample-styles", "--output", after, "--adapter", tmp_path / "adapter")
    old, new = (results.held_out(entry.files["sets"]) for entry in results.load_files([before, after]).values())
    assert results.same_rows(old, new) and 0 < len(new) < 280
    assert splits.text_ids(new).isdisjoint(jobs.read_meta(tmp_path / "adapter")["text_ids"])


def test_after_the_sets_change_step_5_waits_for_steps_3_and_4_and_then_has_everything(scored, tmp_path):
    flags, sets = [*scored[0][:-2], "--run", tmp_path], splits.with_split(datasets.load("sample-styles"))
    for frame in (sets, sets.assign(label=sets.label.mask(sets.split == "test", "safe"))):
        tables.write(frame, tmp_path / "sets.jsonl")
        with pytest.raises(UserError, match="No scores|scored an earlier"):
            results.load_run(tmp_path)
        run(SCORE, *flags, "--benchmark", scored[1].parent / "mine.csv")
        run(TRAIN, *flags, "--epochs", 1, "--limit", 4)
        assert set(results.load_run(tmp_path)["tiny/skew"].files) == {"sets", "mine"}


def test_float16_gradients_do_not_underflow(scored, tmp_path):
    flags, guard = scored
    words = ["--input", guard / "base/sets.jsonl", "--output", tmp_path / "half", "--dtype", "float16"]
    run(TRAIN, *flags, *words)
    weights = load_file(tmp_path / "half/adapter_model.safetensors")
    assert all(weight.isfinite().all() and weight.all() for weight in weights.values())
