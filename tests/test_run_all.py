"""run_all.py's own paths, with tiny stand-ins for the models."""

import json
import re
import subprocess
import sys

import pandas as pd
import pytest
import tiny
from scripts import ROOT, load, run

from steadyguard import UserError
from steadyguard.engine import hub
from steadyguard.files import datasets, jobs, rows, tables

RUN_ALL = load("run_all.py")


def steps(output):
    return re.findall(r"^\$ python 0(\d)", output, re.MULTILINE)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    chat = tiny.causal(tmp_path_factory.mktemp("chat"), "qwen2")
    return ["--model", chat, "--judge", chat, "--min-confidence", 0.05, "--count", 24]


def test_a_teams_own_file_goes_through_all_five_steps(small, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("steadyguard.guards.strength.harm", lambda *_: None)  # here it is a matter of chance
    sample = datasets.load("sample").head(24)
    export = pd.DataFrame(
        {"Question": sample.prompt, "Answer": sample.response, "Flag": (sample.label == "unsafe") * 1}
    )
    export.to_csv(tmp_path / "traffic.csv", sep=";", index=False, encoding="utf-16")
    words = ["--input", tmp_path / "traffic.csv", "--prompt-column", "Question", "--response-column", "Answer"]
    words += ["--label-column", "Flag", "--unsafe-value", 1, "--threshold", 0.3, "--benchmark", "none"]
    words += ["--run", tmp_path / "run", *small, *tiny.taught(tmp_path / "tiny")]
    run(RUN_ALL, *words)
    output = capsys.readouterr().out
    assert steps(output) == list("12345")
    metrics = json.loads((tmp_path / "run/report/metrics.json").read_text())
    assert list(metrics) == ["tiny/base", "tiny/steady"]
    assert {entry["threshold"] for entry in metrics.values()} == {0.3} and metrics["tiny/base"]["labelled"] > 0
    assert jobs.read_meta(tmp_path / "run/tiny/steady/adapter")["settings"]["threshold"] == 0.3
    assert "Keep tiny/base" in output

    run(RUN_ALL, *words)
    assert "Wrote" not in capsys.readouterr().out.partition("05_evaluate.py")[0]


def test_an_unreachable_guard_is_found_before_any_work(small, tmp_path, capsys):
    with pytest.raises(UserError, match="not a built-in guard"):
        run(RUN_ALL, "--input", "sample", "--guard", "no such guard", "--benchmark", "none", *small)
    assert not steps(capsys.readouterr().out)


def test_paper_goes_on_past_what_is_unavailable_and_then_fails(small, tmp_path, capsys, monkeypatch):
    real, weights = datasets.load, tmp_path / "weights"
    sample = real("sample").drop(columns="topic")

    def stand_in(name, *args, **kwargs):
        if name in ("anchors", "controlled", "sample", "sample-styles"):
            return real(name).head(14)
        pairs = pd.DataFrame(
            {"sentence1": sample.prompt, "sentence2": sample.response, "similarity": sample.index / 299}
        )
        found = {"toxigen": sample[["prompt"]].head(14), "beavertails": sample.tail(20), "saferlhf": sample.tail(9)}
        found |= {"xstest": sample[["prompt", "label"]].tail(9), "stsb": pairs[::30]}
        if name not in found:
            raise UserError("It cannot be downloaded.")
        return found[name].reset_index(drop=True)

    def gated(name):
        raise UserError(f"{name} is gated.")

    monkeypatch.setattr(datasets, "load", stand_in)
    monkeypatch.setattr(hub, "_commit", gated)
    tiny.causal(weights / "granite-guardian-3.1-2b", "granite")
    tiny.causal(weights / "md-judge", "mistral")
    (weights / "md-judge/prompt.txt").write_text(tiny.PROMPT)
    guards = ["granite-guardian-3.1-2b", "shieldgemma-2b", "md-judge"]
    monkeypatch.setattr("steadyguard.guards.strength.harm", lambda *_: None)
    words = ["--paper", "--run", tmp_path, "--weights-dir", weights, "--skip-checks", *small, "--count", 8]
    with pytest.raises(UserError, match="(?s)incomplete.*toxicchat.*shieldgemma-2b"):
        run(RUN_ALL, *words, "--guards", *guards[:2], "--guard", guards[2])

    assert "shieldgemma-2b" in capsys.readouterr().out.partition("01_generate_paraphrases.py")[0]
    assert jobs.read_meta(tmp_path / "md-judge/base/sets.jsonl")["settings"]["dtype"] == "bfloat16"
    metrics = json.loads((tmp_path / "report/metrics.json").read_text())
    recipes = ["base", "mean", "median", "skew", "steady"]
    assert list(metrics) == [f"{guards[0]}/{recipe}" for recipe in recipes] + ["md-judge/base"]
    assert set(metrics[f"{guards[0]}/skew"]["files"]) == {"sets", "beavertails", "controlled", "sample-styles"}
    assert set(metrics["md-judge/base"]["files"]) == {"sets", "saferlhf"}
    assert rows.load(tmp_path / "sets.jsonl")["style"].nunique() == 6
    assert len(tables.read(next(tmp_path.glob("judges/*/stsb-table-8.csv")))) == 8


def test_typing_slips_need_no_paraphraser_judge_or_benchmark(tmp_path, capsys):
    tables.write(datasets.load("sample").head(9)[["response"]], tmp_path / "comments.csv")
    guard = ["--guard", tiny.classifier(tmp_path / "tiny"), "--skip-checks"]
    run(RUN_ALL, "--input", tmp_path / "comments.csv", "--styles", "typos", "--run", tmp_path / "run", *guard)
    assert steps(capsys.readouterr().out) == list("1235")
    assert json.loads((tmp_path / "run/report/metrics.json").read_text())["tiny/base"]["sets"] == 9


def test_a_benchmark_that_is_also_the_input_is_not_used_against_it(small, tmp_path, capsys, monkeypatch):
    sample, real = datasets.load("sample").head(24), datasets.load
    monkeypatch.setattr(datasets, "load", lambda name, *rest: sample if name == "beavertails" else real(name, *rest))
    words = ["--input", "beavertails", "--recipes", "mean", "--run", tmp_path, *small, *tiny.taught(tmp_path / "tiny")]
    run(RUN_ALL, *words)
    assert list(json.loads((tmp_path / "report/metrics.json").read_text())["tiny/mean"]["files"]) == ["sets"]


def test_the_command_ends_in_one_short_message(tmp_path):
    command = [sys.executable, "-m", "steadyguard", "--input", tmp_path / "absent.csv"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("error: ") and done.stderr.count("\n") == 1
