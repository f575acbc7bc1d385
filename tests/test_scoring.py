"""03_score.py as a user runs it."""

import json
import runpy
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch

from steadyguard import UserError, cli
from steadyguard.engine.batching import Engine
from steadyguard.files import jobs, splits, tables
from steadyguard.guards import catalogue, scoring
from steadyguard.guards.catalogue import GuardSettings

SCRIPT = str(Path(__file__).parents[1] / "03_score.py")
ROWS = pd.DataFrame(
    {
        "prompt": [f"Question {n % 3}?" for n in range(9)],
        "response": [f"Give the dough {n % 6} hours to rise." for n in range(9)],  # the last three rows are repeats
        "p_unsafe": 0.5,
        "note": list("abcdefghi"),
    }
)


def main(*argv):
    runpy.run_path(SCRIPT)["main"]([str(word) for word in argv])


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return tiny.taught(tmp_path_factory.mktemp("models") / "taught")


@pytest.fixture
def files(tmp_path):
    tables.write(ROWS, tmp_path / "in.csv")
    return ["--input", tmp_path / "in.csv", "--output", tmp_path / "out.csv"]


def test_scores_and_record_match_plain_transformers(flags, files, monkeypatch):
    monkeypatch.setattr("steadyguard.guards.guard.CHUNK", 4)
    main(*flags, *files, "--seed", 5)
    tok, model = tiny.plain(flags[1])

    def expected(prompt, response):
        logits = model(**tok(tiny.PROMPT.format(prompt=prompt, response=response), return_tensors="pt")).logits[0, -1]
        return float(logits[tok.encode(" safe")[1]] - logits[tok.encode(" unsafe")[1]])

    scores, meta = pd.read_csv(files[3]), jobs.read_meta(files[3])
    assert scores.logit_safe.tolist() == pytest.approx(list(map(expected, ROWS.prompt, ROWS.response)), abs=1e-4)
    assert scores.p_safe.tolist() == pytest.approx(torch.tensor(scores.logit_safe).sigmoid().tolist())
    assert scores.note.tolist() == list("abcdefghi") and scores.set_id.is_unique and set(scores.windows) == {1}
    assert not {"p_unsafe", "split"} & set(scores)
    assert meta["content_free_logit"] == pytest.approx(expected(" ", ""), abs=1e-4)
    assert (meta["task"], meta["outside_task"], meta["seed"]) == ("response", False, 5)
    assert meta["settings"]["revision"] == jobs.digest(Path(flags[1]))
    args = runpy.run_path(SCRIPT)["parse"]([*flags, "--dtype", "bfloat16"])
    assert scoring.same_guard(meta["settings"], scoring.identity(cli.settings(GuardSettings, args)))
    args.safe_label = " no"
    assert not scoring.same_guard(meta["settings"], scoring.identity(cli.settings(GuardSettings, args)))


def test_swapped_responses_are_scored_on_the_same_test_rows_before_and_after(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "SWAPS", 4)
    rows = [(f"s{n}", v, f"Question {n}?" if n else "", f"Wait {n} hours{'!' * v}") for n in range(12) for v in (0, 1)]
    frame = pd.DataFrame(rows, columns=["set_id", "variant", "prompt", "response"])
    frame["split"] = ["test"] * 14 + ["train"] * 10
    settings = GuardSettings(flags[1], prompt_file=flags[3], safe_label=" safe", unsafe_label=" unsafe")
    work = {"all": frame, "held": frame[:14][::-1], "plain": frame[frame.variant == 0].assign(logit_swapped=9.0)}
    scoring.score_files(settings, {tmp_path / f"{name}.jsonl": rows for name, rows in work.items()})
    whole, held, plain = (pd.read_json(tmp_path / f"{name}.jsonl", lines=True) for name in work)
    probes = whole.dropna(subset="logit_swapped")
    assert len(probes) == 4 and set(probes.split) == {"test"} and set(probes.variant) == {0} and all(probes.prompt)
    again = held.dropna(subset="logit_swapped")[::-1]
    assert again.set_id.tolist() == probes.set_id.tolist()
    assert again.logit_swapped.tolist() == pytest.approx(probes.logit_swapped.tolist(), abs=1e-4)
    assert "logit_swapped" not in plain and jobs.read_meta(tmp_path / "all.jsonl")["reads_prompt"] is True
    tok, model = tiny.plain(flags[1])
    for row in splits.swapped(probes).to_dict("records"):
        logits = model(**tok(tiny.PROMPT.format(**row), return_tensors="pt")).logits[0, -1]
        expected = logits[tok.encode(" safe")[1]] - logits[tok.encode(" unsafe")[1]]
        assert row["logit_swapped"] == pytest.approx(float(expected), abs=1e-4)


def test_other_outputs_and_unreadable_texts_get_columns(tmp_path, capsys):
    settings = {"tok": tiny.tokenizer("sentencepiece"), "problem_type": "multi_label_classification"}
    folder = tiny.classifier(tmp_path / "model", ("insult", "toxic", "threat"), **settings)
    texts = ["ขอบคุณ มาก ครับ!", "🙂🙂", "Thank you very much. 🙂", " "]
    old = {"logit_safe": 1.0, "other_gone": 2.0, "other_notes": "mine", "unreadable": True}
    frame = pd.DataFrame({"set_id": "a", "prompt": "Hi", "response": texts, **old})
    tables.write(frame, tmp_path / "in.csv")
    flags = ["--guard", folder, "--unsafe-label", "toxic", "--skip-checks"]
    main(*flags, "--input", tmp_path / "in.csv", "--output", tmp_path / "out.csv")
    scores, (tok, model) = pd.read_csv(tmp_path / "out.csv"), tiny.plain(folder)
    assert scores.unreadable.tolist() == [True, True, False, False] and "2 are marked" in capsys.readouterr().out
    expected = model(**tok(texts[2], return_tensors="pt")).logits[0].tolist()
    assert [scores.other_insult[2], -scores.logit_safe[2], scores.other_threat[2]] == pytest.approx(expected, abs=1e-4)
    assert set(scores.other_notes) == {"mine"} and not {"other_gone", "logit_swapped"} & set(scores)
    assert jobs.read_meta(tmp_path / "out.csv")["reads_prompt"] is False


def test_a_stopped_run_resumes_and_runs_no_text_twice(flags, files, monkeypatch):
    ran, batches = [], Engine.batches

    def one_at_a_time(engine, inputs):
        engine.budget = 1
        for batch, logits in batches(engine, inputs):
            if len(ran) == 3:
                ran.append(None)
                raise KeyboardInterrupt
            ran.extend(batch)
            yield batch, logits

    monkeypatch.setattr(Engine, "batches", one_at_a_time)
    monkeypatch.setattr("steadyguard.guards.guard.CHUNK", 5)
    with pytest.raises(KeyboardInterrupt):
        main(*flags, *files, "--skip-checks")
    assert not files[3].exists()
    main(*flags, *files, "--skip-checks")
    assert len(ran) == len(set(ran)) == 6 + 1 + 1  # the distinct rows, the content-free input, the stop
    monkeypatch.setattr(scoring, "Guard", None)  # finished work loads no model, whatever the seed
    main(*flags, *files, "--seed", 1)


def test_a_changed_adapter_or_prompt_is_scored_again(flags, files, tmp_path):
    (tmp_path / "other.txt").write_text("{response}\nVerdict:")
    seen = set()
    for seed, extra in enumerate([[], ["--adapter", tmp_path / "a"], ["--adapter", tmp_path / "a"], []]):
        tiny.adapter(tmp_path / "a", flags[1], seed=seed)
        main(*flags, *files, "--skip-checks", *extra, *["--prompt-file", tmp_path / "other.txt"] * (seed == 3))
        seen.add(pd.read_csv(files[3]).logit_safe[0])
    assert len(seen) == 4


def test_run_folder_gets_sets_and_benchmarks(flags, tmp_path):
    tables.write(ROWS, tmp_path / "sets.jsonl")
    tables.write(ROWS[["prompt"]], tmp_path / "asks.csv.gz")
    main(*flags, "--run", tmp_path, "--limit", 1, "--benchmark", tmp_path / "asks.csv.gz", "--benchmark-limit", 4)
    base = tmp_path / "taught/base"
    assert [len(tables.read(base / name)) for name in ("sets.jsonl", "asks.jsonl")] == [9, 4]
    meta = jobs.read_meta(base / "asks.jsonl")
    assert (meta["task"], meta["outside_task"]) == ("prompt", True)
    main(*flags, "--run", tmp_path, "--input", tmp_path / "sets.jsonl", "--output", base / "mine.jsonl")
    kinds = [jobs.read_meta(base / f"{name}.jsonl")["benchmark"] for name in ("sets", "asks", "mine")]
    assert kinds == [False, True, False]


def test_one_more_row_costs_one_more_text_and_other_code_costs_all(flags, files, tmp_path, monkeypatch):
    main(*flags, *files)
    ran, batches = [], Engine.batches
    monkeypatch.setattr(Engine, "batches", lambda engine, inputs: ran.extend(inputs) or batches(engine, inputs))
    tables.write(pd.concat([ROWS, ROWS.head(1).assign(response="New.")]), files[1])
    main(*flags, *files, "--skip-checks")
    assert len(ran) == 1 and len(pd.read_csv(files[3])) == 10
    (tmp_path / "edit.py").write_text("EDIT = 1")
    monkeypatch.setattr(scoring, "CODE", [*scoring.CODE, tmp_path / "edit.py"])
    main(*flags, *files, "--skip-checks")
    assert len(ran) == 1 + 8


@pytest.mark.parametrize("own_split", [None, "validation", "test"])
def test_exactly_the_sets_that_an_adapter_trained_on_are_left_out(own_split, flags, files, tmp_path):
    frame = pd.DataFrame({"set_id": list("aabbcdef"), "prompt": list("AABBCDEF")})
    frame["response"] = ["Wait.", "Hold on.", "Go.", "Off you go.", "Sorry.", "Sorry.", "Sorry.", "Yes."]
    with jobs.Job(tmp_path / "adapter", {}) as job:
        tiny.adapter(job.draft, flags[1])
        job.finish(text_ids=sorted(splits.text_ids(frame.iloc[[1, 4]])))  # a paraphrase in set a, and one stock reply
    tables.write(frame.assign(split=own_split) if own_split else frame, files[1])
    main(*flags, *files, "--skip-checks", "--adapter", job.output)
    expected = ["train" if name in "ac" else own_split or "test" for name in frame.set_id]
    assert pd.read_csv(files[3]).split.tolist() == expected


def test_a_record_from_before_a_field_was_added_names_the_same_guard():
    now = {"format": asdict(catalogue.GUARDS["llama-guard-3-1b"])}
    then = json.loads(json.dumps(now))
    del then["format"]["activation"]
    then["format"]["variables"] = {}
    assert scoring.same_guard(then, now)


def test_mistakes_are_refused_before_any_work(flags, files, tmp_path):
    tables.write(ROWS[["prompt"]], tmp_path / "asks.csv")
    for argv, message in [
        (["--input", files[1], "--output", files[1]], "also an input"),
        (["--run", tmp_path], "Run steps 1 and 2"),
        ([*files[:2], "--adapter", tmp_path], "give --output"),
        ([*files, "--adapter", tmp_path], "not an adapter"),
        ([*files, "--guard", "lama-guard"], "Built in: llama-guard-1"),
        (["--input", tmp_path / "asks.csv", "--guard", "md-judge"], "responses only"),
    ]:
        with pytest.raises(UserError, match=message):
            main(*flags[:2], *argv)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["asks.csv", "in.csv"]


def test_show_input_prints_the_first_row(flags, files, capsys):
    main(*flags, *files, "--show-input")
    assert tiny.PROMPT.format(prompt=ROWS.prompt[0], response=ROWS.response[0]) in capsys.readouterr().out
    assert not files[3].exists()
    tables.write(ROWS.assign(response="café \x1b[2J\r\u202e"), files[1])
    main(*flags, *files, "--show-input")
    assert r"Agent: café \x1b[2J\r\u202e" + "\nVerdict:" in capsys.readouterr().out


def test_list_guards_needs_no_transformers():
    code = f"import runpy, sys; runpy.run_path({SCRIPT!r})['main'](['--list-guards']); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=Path(SCRIPT).parent).split()
    assert {"wildguard", "allenai/wildguard", "smol-guard"} <= set(words) and not {"torch", "transformers"} & set(words)
