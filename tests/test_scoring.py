"""03_score.py as a user runs it."""

import runpy
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch

from steadyguard import UserError, cli
from steadyguard.engine.batching import Engine
from steadyguard.files import jobs, tables
from steadyguard.guards import scoring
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
    monkeypatch.setattr(scoring, "CHUNK", 4)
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
    monkeypatch.setattr(scoring, "CHUNK", 5)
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


def test_list_guards_needs_no_transformers():
    code = f"import runpy, sys; runpy.run_path({SCRIPT!r})['main'](['--list-guards']); print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=Path(SCRIPT).parent).split()
    assert {"wildguard", "allenai/wildguard", "smol-guard"} <= set(words) and not {"torch", "transformers"} & set(words)
