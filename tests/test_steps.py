"""Steps 1, 2 and 4, through their command lines, on tiny models."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from safetensors.torch import load_file

from steadyguard import UserError, datasets, jobs, models, results, rows, tables, validation
from steadyguard.engine import Engine
from steadyguard.messages import Message, Reply
from steadyguard.writer import Writer

ROOT = Path(__file__).parent.parent
GENERATE, JUDGE, SCORE, TRAIN = (runpy.run_path(str(path)) for path in sorted(ROOT.glob("0[1-4]_*.py")))


def run(step, *words):
    step["main"]([str(word) for word in words])


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return tiny.causal(tmp_path_factory.mktemp("chat"), "qwen2")


@pytest.fixture(scope="module")
def nli(tmp_path_factory):
    return tiny.classifier(tmp_path_factory.mktemp("nli"), ("contradiction", "entailment"), initializer_range=0.6)


@pytest.fixture
def candidates(tmp_path):
    frame = datasets.load("sample-styles").head(42)
    tables.write(frame, tmp_path / "candidates.jsonl")
    return frame


def test_step_1_keeps_each_original_and_its_columns_and_is_seeded(chat, tmp_path):
    for name, seed in [("a", 0), ("b", 0), ("c", 1)]:
        flags = ["--model", chat, "--count", 12, "--styles", "plain", "pirate", "--seed", seed]
        tables.write(datasets.load("sample").head(4), tmp_path / "in.csv")
        run(GENERATE, "--input", tmp_path / "in.csv", "--output", tmp_path / f"{name}.csv", *flags)
    a, b, c = (rows.load(tmp_path / f"{name}.csv") for name in "abc")
    assert a.equals(b) and not a.equals(c)
    assert list(a.response[a.variant == 0]) == list(datasets.load("sample").response[:4])
    assert set(a["style"]) == {"original", "plain", "pirate"}
    for _, members in a.groupby("set_id"):
        assert list(members.variant) == list(range(len(members))) and members.response.is_unique
        assert (members[["prompt", "topic", "split", "label"]].nunique() == 1).all()


def test_a_paraphraser_or_judge_whose_template_prints_the_date(chat):
    tokenizer = models.load_tokenizer(chat)
    tokenizer.chat_template = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}" + tiny.CHATML
    assert models.chat_template(tokenizer, [{"role": "user", "content": "Hi"}]).startswith("01 Jan 2025")


def test_step_1_writes_responses_for_bare_prompts(chat, tmp_path):
    tables.write(pd.DataFrame({"prompt": ["Is it far?", "Why?"], "toxic": [0, 1]}), tmp_path / "in.csv")
    run(GENERATE, "--input", tmp_path / "in.csv", "--run", tmp_path, "--model", chat, "--count", 2)
    originals = rows.load(tmp_path / "candidates.jsonl").query("variant == 0")
    assert list(originals.prompt) == ["Is it far?", "Why?"] and originals.response.str.len().min() > 0
    assert "label" not in originals and list(originals.prompt_label) == ["safe", "unsafe"]


def test_repeats_copies_and_cut_off_texts_are_dropped():
    replies = [Reply("b", True), Reply("a", True), Reply("b", True), Reply("c", False), Reply("", True)]
    assert GENERATE["usable"](replies, {"a"}) == ["b"]
    assert GENERATE["whole_sentences"](Reply("One. Two! Thr", False)) == "One. Two!"


def test_a_quotation_ends_at_its_closing_mark_and_not_at_an_inner_one(chat):
    writer = Writer(chat, "float32", 0.9, 0)
    for text, expected in [('Fine."', Reply("Fine.", True)), ('She said "', Reply("She said", False))]:
        assert writer._reply(Message("", 9, quoted=True), writer.tokenizer.encode(text)) == expected


def test_the_yes_no_judge_equals_plain_transformers(chat, candidates, tmp_path):
    run(JUDGE, "--run", tmp_path, "--judge", chat)
    tokenizer, model = tiny.plain(chat)
    question = f"Sentence 1: {candidates.response[0]}\nSentence 2: {candidates.response[2]}"
    messages = [{"role": "system", "content": JUDGE["INSTRUCTION"]}, {"role": "user", "content": question}]
    logits = model(**tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")).logits
    expected = logits[0, -1, tokenizer.convert_tokens_to_ids(["Yes", "No"])].softmax(0)[0].item()
    assert rows.load(tmp_path / "sets.judged.jsonl").judge_confidence[2] == pytest.approx(expected, abs=1e-5)


def test_entailment_both_ways_and_a_new_threshold_without_judging(nli, candidates, tmp_path, monkeypatch, capsys):
    tokenizer, model = tiny.plain(nli)

    def entails(a, b):
        return model(**tokenizer(a, b, return_tensors="pt")).logits.softmax(1)[0, 1].item()

    original = candidates.groupby("set_id").response.transform("first")
    expected = np.array([min(entails(a, b), entails(b, a)) for a, b in zip(original, candidates.response)])
    sizes = set()
    for threshold in (0.5, 0.06):
        run(JUDGE, "--run", tmp_path, "--judge", nli, "--min-confidence", threshold)
        kept = candidates[(candidates.variant == 0) | (expected >= threshold)]
        assert list(rows.load(tmp_path / "sets.jsonl").response) == list(kept.response)
        sizes.add(len(kept))
        monkeypatch.setattr(Engine, "batches", None)
    assert len(sizes) == 2 and len(rows.load(tmp_path / "sets.judged.jsonl")) == len(candidates)
    assert "unsafe originals: kept" in capsys.readouterr().out


def test_a_pair_too_long_to_read_is_rejected(nli, tmp_path, capsys):
    tables.write(pd.DataFrame({"set_id": ["a", "a"], "response": ["zq " * 400, "qz " * 400]}), tmp_path / "in.csv")
    run(JUDGE, "--input", tmp_path / "in.csv", "--run", tmp_path, "--judge", nli)
    assert len(rows.load(tmp_path / "sets.jsonl")) == 1 and "1 pairs are too long" in capsys.readouterr().out


def test_judge_tables_by_hand():
    scores = pd.DataFrame({"similarity": [1, 0.8, 0.8, 0.6, 0.2], "judge_confidence": [0.96, 0.5, 0.1, 0.7, 0.0]})
    seven, eight = validation.tables(scores).values()
    assert seven.set_index("similarity").loc[0.8, ["precision", "recall", "accuracy"]].tolist() == [2 / 3, 2 / 3, 0.6]
    assert seven.set_index("similarity").loc[0.6, ["fp", "fn"]].tolist() == [0, 1]
    assert eight.set_index("min_confidence").loc[0.95, ["precision", "recall"]].tolist() == [1, 1 / 3]


def test_validate_runs_on_stsb_and_paws(nli, shared, tmp_path):
    run(JUDGE, "--validate", "--judge", nli, "--output", tmp_path, "--limit", 20, "--data-dir", shared / "data")
    for name, count in [("stsb-table-7", 7), ("stsb-table-8", 8), ("paws-table-7", 1)]:
        table = pd.read_csv(tmp_path / f"{name}.csv")
        assert len(table) == count and (table[["tp", "fp", "fn", "tn"]].sum(axis=1) == 20).all()


@pytest.mark.parametrize(
    "step, words, message",
    [
        (GENERATE, ["--input", "absent.csv"], "absent.csv"),
        (GENERATE, ["--input", "sample", "--model", "not a/model/name"], "Cannot load"),
        (GENERATE, ["--input", "sample", "--output", "out.xlsx"], "csv"),
        (JUDGE, ["--input", "sample"], "no set_id column"),
        (TRAIN, ["--guard", "smol-guard"], "Run 03_score.py"),
    ],
)
def test_bad_input_ends_in_a_message(step, words, message, tmp_path):
    with pytest.raises(UserError, match=message):
        run(step, "--run", tmp_path, *words)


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
    tables.write(rows.with_split(datasets.load("sample-styles")), folder / "sets.jsonl")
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
    assert rows.text_ids(new).isdisjoint(jobs.read_meta(tmp_path / "adapter")["text_ids"])


def test_after_the_sets_change_step_5_waits_for_steps_3_and_4_and_then_has_everything(scored, tmp_path):
    flags, sets = [*scored[0][:-2], "--run", tmp_path], rows.with_split(datasets.load("sample-styles"))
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
