"""A run folder and an adapter from the first release open whole.

format1/ holds a tiny random model and what that release's steps 3 to 5 wrote with it. Its report is cut down.
"""

import json
import shutil
from pathlib import Path

import pytest
from scipy.special import expit
from test_evaluate import on_run

import common
from steadyguard import plots
from steadyguard.files import tables


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format1", tmp_path / "copy"))
    monkeypatch.setattr(plots, "MOST_PANELS", 0)
    return Path("run")


def test_step_5_gives_the_same_figures_and_verdict(run):
    old = json.loads((run / "report/metrics.json").read_text())
    new = on_run(run)
    assert list(new) == ["model/base", "model/steady"] and new["model/steady"]["verdict"] == "too little data"
    for name, entry in old.items():
        figures = {key: value for key, value in entry.items() if not isinstance(value, dict | list) and key != "reason"}
        assert {key: new[name][key] for key in figures} == pytest.approx(figures)
        assert entry.keys() <= new[name].keys() and new[name]["notes"] == []
        for file, found in entry["files"].items():
            assert found.keys() <= new[name]["files"][file].keys()
            for key, measure in found["intervals"].items():
                assert measure.keys() <= new[name]["files"][file]["intervals"][key].keys()


def test_the_adapter_reproduces_its_scores(run):
    labels = {"safe_label": " safe", "unsafe_label": [" unsafe"], "prompt_file": Path("prompt.txt")}
    guard = common.load_guard("model", adapter=run / "model/steady/adapter", skip_checks=True, **labels)
    saved = tables.read(run / "model/steady/sets.jsonl")
    found = guard.score(saved.response.tolist(), saved.prompt.tolist())
    assert found == pytest.approx(expit(saved.logit_safe.to_numpy()), abs=1e-5)
