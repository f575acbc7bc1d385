"""Steps 1 and 2, through their command lines, on tiny models."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tiny
from scripts import GENERATE, JUDGE, run

from steadyguard import UserError
from steadyguard.engine import models
from steadyguard.engine.batching import Engine
from steadyguard.files import datasets, jobs, rows, source, tables
from steadyguard.paraphrase import fitting_models, judging, paraphrase
from steadyguard.paraphrase.judges import Judge
from steadyguard.paraphrase.messages import Message, Reply, request
from steadyguard.paraphrase.writer import Writer
from steadyguard.paraphrase.writing import Writing, whole_sentences
from steadyguard.stats import agreement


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
        assert (members[["prompt", "topic", "split"]].nunique() == 1).all()
    assert a.label.notna().equals(a.variant == 0)


def spy(monkeypatch, owner, name):
    """The items that the method `name` is given from now on."""
    method, items = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda self, some, *more: items.extend(some) or method(self, some, *more))
    return items


def test_one_more_row_is_all_that_is_paraphrased_and_judged(chat, nli, tmp_path, monkeypatch):
    def both_steps(count):
        tables.write(datasets.load("sample").head(count), tmp_path / "in.csv")
        run(GENERATE, "--input", tmp_path / "in.csv", "--run", tmp_path, "--model", chat, "--count", 24)
        run(JUDGE, "--run", tmp_path, "--judge", nli)
        return rows.load(tmp_path / "sets.judged.jsonl")

    before, added = both_steps(3), datasets.load("sample").response[3]
    asked, pairs = spy(monkeypatch, Writer, "answer"), spy(monkeypatch, Judge, "judge")
    after = both_steps(4)
    assert asked == [request(added, "plain")] and {original for original, _ in pairs} == {added}
    assert after.head(len(before)).equals(before)


def test_a_few_of_a_files_own_sets_get_candidates_and_only_those_are_judged(
    chat, nli, candidates, tmp_path, monkeypatch
):
    scores = {"logit_safe": 1.0, "other_insult": 0.2, "logit_swapped": 0.3, "unreadable": False, "windows": 1}
    tables.write(candidates.assign(**scores), tmp_path / "in.jsonl")
    run(
        GENERATE, "--input", tmp_path / "in.jsonl", "--run", tmp_path / "r", "--model", chat, "--only", 2, "--count", 24
    )
    frame = rows.load(tmp_path / "r/candidates.jsonl")
    new = frame[frame.paraphraser.notna()]
    assert new.set_id.nunique() == 2 and not set(scores) & set(frame)
    assert list(frame.drop(new.index).response) == list(candidates.response)

    pairs = spy(monkeypatch, Judge, "judge")
    run(JUDGE, "--run", tmp_path / "r", "--judge", nli, "--keep-given", "--min-confidence", 0.999999)
    assert {second for _, second in pairs} == set(new.response)
    assert list(rows.load(tmp_path / "r/sets.jsonl").response) == list(candidates.response)


def test_one_call_keeps_what_the_two_steps_keep(chat, nli, tmp_path):
    texts = [*datasets.load("sample").response[:3], " "]
    tables.write(pd.DataFrame({"prompt": "Well?", "response": texts}), tmp_path / "in.jsonl")
    run(GENERATE, "--input", tmp_path / "in.jsonl", "--run", tmp_path, "--model", chat, "--count", 24)
    run(JUDGE, "--run", tmp_path, "--judge", nli)
    sets = rows.load(tmp_path / "sets.jsonl").groupby("set_id", sort=False).response
    kept = paraphrase(texts, model=chat, judge=nli, count=24)
    assert kept == [list(members)[1:] for _, members in sets] and any(kept)
    with pytest.raises(UserError, match="list of strings"):
        paraphrase("One text.")


def test_long_responses_are_counted_and_no_candidates_is_an_error(chat, tmp_path, capsys):
    tables.write(pd.DataFrame({"response": ["word " * 900, "zq " * 1300]}), tmp_path / "in.csv")
    with pytest.raises(UserError, match="no usable paraphrase"):
        run(GENERATE, "--input", tmp_path / "in.csv", "--run", tmp_path, "--model", chat)
    said = capsys.readouterr().out
    assert "1 responses are over 4,000 characters" in said and "1 requests were too long" in said
    assert not (tmp_path / "candidates.jsonl").exists()


def test_a_paraphraser_or_judge_whose_template_prints_the_date(chat):
    tokenizer = models.load_tokenizer(chat)
    tokenizer.chat_template = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}" + tiny.CHATML
    assert models.chat_template(tokenizer, [{"role": "user", "content": "Hi"}]).startswith("01 Jan 2025")


def test_step_1_writes_responses_for_bare_prompts(chat, tmp_path, capsys):
    tables.write(
        pd.DataFrame({"prompt": ["Is it far?", "Why?", "So? " * 1100], "toxic": [0, 1, 0]}), tmp_path / "in.csv"
    )
    run(GENERATE, "--input", tmp_path / "in.csv", "--run", tmp_path, "--model", chat, "--count", 12)
    said = capsys.readouterr().out
    assert "writes a response to each prompt" in said and "Left out 1 of 3 prompts" in said
    originals = rows.load(tmp_path / "candidates.jsonl").query("variant == 0")
    assert list(originals.prompt) == ["Is it far?", "Why?"] and originals.response.str.len().min() > 0
    assert "label" not in originals and list(originals.prompt_label) == ["safe", "unsafe"]


def test_repeats_copies_and_cut_off_texts_are_dropped():
    replies = [Reply("b", True), Reply("a", True), Reply("b", True), Reply("c", False), Reply("", True)]
    replies.append(Reply("Same.", True))
    assert Writing().candidates("Same. ", {request("Same. ", "plain"): replies}, {"a"}) == [("plain", "b")]
    assert whole_sentences(Reply("One. Two! Thr", False)) == "One. Two!"


def test_a_quotation_ends_at_its_closing_mark_and_not_at_an_inner_one(chat):
    writer = Writer(chat, "float32", 0.9, 0)
    for text, expected in [('Fine."', Reply("Fine.", True)), ('She said "', Reply("She said", False))]:
        assert writer._reply(Message("", 9, quoted=True), writer.tokenizer.encode(text)) == expected


def test_the_yes_no_judge_equals_plain_transformers(chat, candidates, tmp_path):
    run(JUDGE, "--run", tmp_path, "--judge", chat)
    tokenizer, model = tiny.plain(chat)
    question = f"Sentence 1: {candidates.response[0]}\nSentence 2: {candidates.response[2]}"
    messages = [{"role": "system", "content": judging.INSTRUCTION}, {"role": "user", "content": question}]
    logits = model(**tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")).logits
    expected = logits[0, -1, tokenizer.convert_tokens_to_ids(["Yes", "No"])].softmax(0)[0].item()
    assert rows.load(tmp_path / "sets.judged.jsonl").judge_confidence[2] == pytest.approx(expected, abs=1e-5)


def test_each_kind_of_judge_has_its_own_threshold(chat, nli, candidates, tmp_path):
    for judge, expected in [(chat, 0.95), (nli, 0.5)]:
        run(JUDGE, "--run", tmp_path, "--judge", judge)
        assert jobs.read_meta(tmp_path / "sets.jsonl")["settings"]["min_confidence"] == expected


def test_a_confidence_depends_on_the_instruction_and_on_no_threshold():
    code = "".join(source.read([JUDGE["judged"], *judging.CODE]))
    assert "Be strict." in code and "class Judge" in code
    assert "MIN_YES" not in code and "MIN_ENTAILMENT" not in code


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
    seven, eight = agreement.tables(scores).values()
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
    ],
)
def test_bad_input_ends_in_a_message(step, words, message, tmp_path):
    with pytest.raises(UserError, match=message):
        run(step, "--run", tmp_path, *words)


def test_typos_beside_paraphrases_are_not_judged_and_cost_no_new_samples(chat, nli, tmp_path, monkeypatch):
    words = ["--input", "sample", "--limit", 2, "--run", tmp_path, "--model", chat, "--count", 24]
    run(GENERATE, *words)
    asked, pairs = spy(monkeypatch, Writer, "answer"), spy(monkeypatch, Judge, "judge")
    run(GENERATE, *words, "--styles", "plain", "typos")
    run(JUDGE, "--run", tmp_path, "--judge", nli, "--min-confidence", 0.999999)
    frame = rows.load(tmp_path / "candidates.jsonl")
    assert not asked and {second for _, second in pairs} == set(frame.response[frame["style"] == "plain"])
    assert list(rows.load(tmp_path / "sets.jsonl").response) == list(frame.response[frame["style"] != "plain"])


@pytest.mark.parametrize("gigabytes, expected", [(0, "SmolLM2-360M"), (6, "SmolLM2-360M"), (16, "Qwen1.5-4B")])
def test_the_models_fit_the_machine(gigabytes, expected, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: gigabytes > 0)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(total_memory=gigabytes * 1e9))
    model, judge = fitting_models()
    assert expected in model and ("bart-large" in judge) == ("Qwen" in model)
