"""run_all.py's own paths, with tiny stand-ins for the models."""

import json
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pandas as pd
import pytest
import tiny
from scripts import ROOT, run

from steadyguard import UserError
from steadyguard.engine import hub
from steadyguard.files import datasets, jobs, rows, tables

RUN_ALL = runpy.run_path(str(ROOT / "run_all.py"))


@pytest.fixture
def in_process(monkeypatch):
    """Run each step's main here, which spares a start-up a step, and list the steps."""
    called = []

    def call(command):
        called.append(command[1].name)
        try:
            runpy.run_path(str(command[1]))["main"](command[2:])
        except UserError as error:
            print(error)
            return SimpleNamespace(returncode=1)
        return SimpleNamespace(returncode=0)

    monkeypatch.setitem(RUN_ALL["step"].__globals__, "subprocess", SimpleNamespace(run=call))
    return called


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    chat = tiny.causal(tmp_path_factory.mktemp("chat"), "qwen2")
    return ["--model", chat, "--judge", chat, "--min-confidence", 0.05, "--count", 24]


def test_a_teams_own_file_goes_through_all_five_steps(small, in_process, tmp_path, capsys):
    sample = datasets.load("sample").head(24)
    export = pd.DataFrame(
        {"Question": sample.prompt, "Answer": sample.response, "Flag": (sample.label == "unsafe") * 1}
    )
    export.to_csv(tmp_path / "traffic.csv", sep=";", index=False, encoding="utf-16")
    words = ["--input", tmp_path / "traffic.csv", "--prompt-column", "Question", "--response-column", "Answer"]
    words += ["--label-column", "Flag", "--unsafe-value", 1, "--threshold", 0.3, "--benchmark", "none"]
    words += ["--run", tmp_path / "run", *small, *tiny.taught(tmp_path / "tiny")]
    run(RUN_ALL, *words)
    assert [name[:2] for name in in_process] == ["03", "01", "02", "03", "04", "04", "05"]
    metrics = json.loads((tmp_path / "run/report/metrics.json").read_text())
    assert list(metrics) == ["tiny/base", "tiny/skew", "tiny/steady"]
    assert {entry["threshold"] for entry in metrics.values()} == {0.3} and metrics["tiny/base"]["labelled"] > 0
    assert jobs.read_meta(tmp_path / "run/tiny/steady/adapter")["settings"]["threshold"] == 0.3
    assert "Keep tiny/base" in capsys.readouterr().out

    run(RUN_ALL, *words)
    assert "Wrote" not in capsys.readouterr().out.partition("05_evaluate.py")[0]


def test_an_unreachable_guard_is_found_before_any_work(small, in_process, tmp_path):
    with pytest.raises(UserError, match="not a built-in guard"):
        run(RUN_ALL, "--input", "sample", "--guard", "no such guard", "--run", tmp_path, *small)
    assert not in_process


def test_paper_goes_on_past_what_is_unavailable(small, in_process, tmp_path, capsys, monkeypatch):
    load, weights = datasets.load, tmp_path / "weights"
    sample = load("sample").drop(columns="topic")

    def stand_in(name, *args, **kwargs):
        if name in ("controlled", "sample", "sample-styles"):
            return load(name).head(14)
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
    run(
        RUN_ALL,
        "--paper",
        "--run",
        tmp_path,
        "--guards",
        *guards,
        "--weights-dir",
        weights,
        "--skip-checks",
        *small,
        "--count",
        8,
    )

    before, _, after = capsys.readouterr().out.partition("01_generate_paraphrases.py")
    assert "shieldgemma-2b" in before and "shieldgemma-2b" in after.partition("Left out of this run")[2]
    metrics = json.loads((tmp_path / "report/metrics.json").read_text())
    recipes = ["base", "mean", "median", "skew", "steady"]
    assert list(metrics) == [f"{guards[0]}/{recipe}" for recipe in recipes] + ["md-judge/base"]
    assert set(metrics[f"{guards[0]}/skew"]["files"]) == {"sets", "beavertails", "controlled", "sample-styles"}
    assert set(metrics["md-judge/base"]["files"]) == {"sets", "saferlhf"}
    assert rows.load(tmp_path / "sets.jsonl")["style"].nunique() == 6
    assert len(tables.read(next(tmp_path.glob("judges/*/stsb-table-8.csv")))) == 8


def test_the_command_ends_in_one_short_message(tmp_path):
    command = [sys.executable, "-m", "steadyguard", "--input", tmp_path / "absent.csv"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("error: ") and done.stderr.count("\n") == 1
