"""Step 4, through its command line, on tiny models."""

import json
import re
import runpy
import shutil

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from safetensors.torch import load_file
from scripts import ROOT, SCORE, TRAIN, run

from steadyguard import UserError, results
from steadyguard.engine.batching import Engine
from steadyguard.files import datasets, jobs, rows, splits, tables
from steadyguard.guards import strength
from steadyguard.guards.training import Logits


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return tiny.causal(tmp_path_factory.mktemp("chat"), "qwen2")


def test_the_anchor_loss_by_hand():
    p = torch.tensor([0.2, 0.3, 0.7], dtype=torch.float64, requires_grad=True)
    loss = TRAIN["anchor_loss"](p.logit(), "mean")
    loss.backward()
    assert loss.item() == pytest.approx((0.2 + 0.1 + 0.3) / 3)
    assert p.grad.tolist() == pytest.approx([-1 / 3, -1 / 3, 1 / 3])  # no gradient through the target


def test_training_leaves_out_labels_quiet_sets_unseen_styles_and_held_out_text():
    spreads = {"quiet": 0.1, "calm": 0.2, "wide": 2, "wider": 3, "benchmarked": 4, "test": 5}
    frame = pd.DataFrame(
        {"set_id": name, "variant": n, "prompt": name, "response": f"{name} {n}", "style": style}
        | {"logit_safe": n * spread, "label": "safe"}
        for name, spread in spreads.items()
        for n, style in enumerate(["original", "plain", "plain", "plain", "pirate"])
    )
    frame["split"] = np.where(frame.set_id == "test", "test", "train")
    frame.loc[frame.response == "wide 3", "response"] = "test 0"
    usable = TRAIN["usable_rows"](frame, [pd.DataFrame({"prompt": ["benchmarked"], "response": ["other"]})])
    assert "label" not in usable and usable.groupby("set_id", sort=False).size().tolist() == [4, 4, 3, 4]
    chosen = TRAIN["unsteady_sets"](usable)
    assert list(chosen.response) == ["wide 0", "wide 1", "wide 2", "wider 0", "wider 1", "wider 2", "wider 3"]


def logits(sets, swaps=(), anchors=(), others=((),)):
    parts = (torch.tensor(part, dtype=torch.float64) for part in (swaps, anchors, others))
    return Logits(tuple(torch.tensor(z, dtype=torch.float64) for z in sets), *parts)


def test_the_base_guards_flags_are_dealt_to_the_sets_that_now_score_lowest():
    base = logits([[-50, 50], [50, -50, 50], [50]])  # two flags, in two sets
    now = logits([[1, 3], [0, 9, 9], [-4]])
    targets = TRAIN["dealt_targets"](now, base, boundary=0)
    assert torch.cat(targets).tolist() == pytest.approx([0.5, 0.5, 1, 1, 1, 0])


@pytest.mark.parametrize("seed", range(5))
def test_dealing_keeps_the_number_of_flags_however_lopsided_the_traffic_or_far_the_drift(seed):
    random = np.random.default_rng(seed)
    sizes, boundary = random.integers(2, 9, 16), random.normal()
    base, now = (logits([random.normal(random.normal(0, 4), 2, size) for size in sizes]) for _ in range(2))
    flags = torch.sigmoid(-TRAIN["SHARPNESS"] * (torch.cat(base.sets) - boundary)).sum()
    assert (1 - torch.cat(TRAIN["dealt_targets"](now, base, boundary))).sum().item() == pytest.approx(flags.item())


def test_the_steady_loss_by_hand():
    base = logits([[50, 50]], swaps=[2], anchors=[1, 1], others=[[0]])
    now = logits([[1, 3]], swaps=[1], anchors=[1, 4], others=[[2]])
    crossed = 5 / 6 * (np.log(1 + np.exp(0)) + np.log(1 + np.exp(-2))) / 2  # both are due to be safe; the boundary is 1
    held = TRAIN["HOLD"] * (1 + 4.5 + 4)
    spread = ((1 / (1 + np.exp(-2)) - 0.5) / 2) ** 2 + 1 / 128
    assert TRAIN["steady_loss"](now, base, boundary=1, tie=4, odds=4).item() == pytest.approx(
        crossed + 4 * spread + held
    )


def test_harm_on_the_validation_split_is_named():
    sets = [[-2, -1]] * 10 + [[2, 1]] * 10 + [[-1, 1], [1, -1]]
    base = logits(sets, [3] * 22, [-1, 1] * 20, [[1], [-1]] * 20)
    steady = base._replace(sets=logits(sets[:20] + [[-1, -1], [1, 1]]).sets)
    for now, problem in [
        (steady, None),
        (steady._replace(sets=tuple(z / 2 for z in steady.sets), swaps=base.swaps / 2), None),
        (steady._replace(sets=tuple(z + 9 for z in steady.sets)), "flags 0 validation texts"),
        (steady._replace(anchors=base.anchors - 9), "flags 40 anchors"),
        (steady._replace(others=base.others - 9), "flags 0 texts as threat"),
        (steady._replace(swaps=base.swaps / 2), "attention to the response"),
        (base._replace(sets=logits([[-1, 1]] * 22).sets, swaps=base.swaps * 9), "more sets flip"),
    ]:
        found = strength.harm(now, base, 0.0, ["threat"])
        assert found is None if problem is None else problem in found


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
def test_step_4_narrows_sets_and_its_scores_are_those_of_plain_peft(scored, recipe, monkeypatch):
    monkeypatch.setattr(strength, "harm", lambda *_: None)  # on a handful of sets it is a matter of chance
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
    seen = TRAIN["unsteady_sets"](TRAIN["usable_rows"](base, []))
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
        if torch.is_grad_enabled() and engine.stored_tokens > 8:
            failures.append(engine.stored_tokens)
            engine.stored_tokens = 8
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


def train_alone(scored, output, *words, script=TRAIN):
    flags, guard = scored
    run(script, *flags, "--input", guard / "base/sets.jsonl", "--output", output, "--epochs", 1, *words)
    return load_file(output / "adapter_model.safetensors")


def test_steady_backs_off_and_writes_nothing_rather_than_do_harm(scored, tmp_path, monkeypatch):
    def train(name, *problems):
        found = iter(problems)
        monkeypatch.setattr(strength, "harm", lambda *_: next(found))
        return train_alone(scored, tmp_path / name, "--recipe", "steady")

    full, half = train("full", None), train("half", "bad", "bad", None)
    assert {name.split(".")[4] for name in full} == {"1"}  # the first block gets no adapter
    for name in full:
        assert torch.allclose(half[name], full[name] * (0.5 if "lora_B" in name else 1)) and full[name].any()
    assert jobs.read_meta(tmp_path / "half")["strength"] == 0.5
    with pytest.raises(UserError, match="no adapter was written"):
        train("none", *["bad"] * 4)
    assert not (tmp_path / "none").exists()


def test_steady_reads_no_label_and_no_test_row(scored, tmp_path, monkeypatch):
    monkeypatch.setattr(strength, "harm", lambda *_: None)
    frame = rows.load(scored[1] / "base/sets.jsonl")
    other = frame.assign(label="safe", logit_safe=frame.logit_safe.mask(frame.split == "test", 0))
    tables.write(other.drop(columns="p_safe"), tmp_path / "other.jsonl")
    first = train_alone(scored, tmp_path / "a", "--recipe", "steady")
    second = train_alone(scored, tmp_path / "b", "--recipe", "steady", "--input", tmp_path / "other.jsonl")
    assert all(first[name].equal(second[name]) for name in first)


def test_a_collapse_and_too_few_sets_are_announced(scored, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(TRAIN, "anchor_loss", lambda z, recipe: -z.mean())
    train_alone(scored, tmp_path / "adapter", "--learning-rate", 0.05, "--epochs", 30, "--modules", "all")
    before, _, after = capsys.readouterr().out.partition("Training on")
    assert "Too few sets for a verdict" in before and "collapsed: it calls nearly every text safe" in after


def test_an_edited_loss_retrains_and_a_new_function_is_a_new_recipe(scored, tmp_path):
    path = shutil.copy(ROOT / "04_train_lora.py", tmp_path / "step.py")
    [mine] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.S)

    def edited(old, new, *words):
        path.write_text((ROOT / "04_train_lora.py").read_text().replace(old, new))
        train_alone(scored, tmp_path / "adapter", *words, script=runpy.run_path(str(path)))
        return jobs.digest(tmp_path / "adapter")

    first = edited("", "")
    assert edited(".abs().mean()", ".square().mean()") != first
    assert edited("Equation 1", "The first equation") == first
    assert edited("RECIPES =", f"{mine}\n\nRECIPES =", "--recipe", "variance") != first


def test_a_file_scored_first_is_no_benchmark_and_costs_no_training_row(scored, tmp_path):
    flags = [*scored[0][:-2], "--run", tmp_path]
    tables.write(splits.with_split(datasets.load("sample-styles")), tmp_path / "sets.jsonl")
    run(SCORE, *flags, "--input", "sample")
    run(SCORE, *flags, "--benchmark", "none")
    run(TRAIN, *flags, "--epochs", 1)
    assert [path.name for path in (tmp_path / "tiny/skew").glob("*.jsonl")] == ["sets.jsonl"]
