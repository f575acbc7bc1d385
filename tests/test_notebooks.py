"""The notebooks: every cell runs, each number says where it is from, and the index is complete."""

import ast
import functools
import json
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from steadyguard import results
from steadyguard.files import datasets, jobs, splits, tables
from steadyguard.stats import published

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
NUMBERED = [f"Table {n}" for n in range(1, 15)] + [f"Figure {n}" for n in range(2, 11)]  # Figure 1 is a diagram
SLIDES = ["ECE by guard and benchmark", "Confidence histograms", "Jailbreaks", "Response models"]
SLIDES += ["Three calibration methods"]
GUARD = "llama-guard-3-8b"  # is in both papers


def cells(path):
    return [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(path.read_bytes())["cells"]]


def headings(text):
    return [title.split(":")[0] for title in re.findall(r"^## (.*)", text, re.MULTILINE)]


def execute(folder, monkeypatch):
    """What the notebooks display, by heading. They run in this process, which spares six kernels their imports."""
    shown, heading = {}, None

    def display(value):
        if value is not None:
            shown.setdefault(heading, []).append(value)

    monkeypatch.setenv("STEADYGUARD_RESULTS", str(folder))
    monkeypatch.chdir(ROOT / "notebooks")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("IPython.display.display", display)
    monkeypatch.setattr(results, "load_run", functools.cache(results.load_run))
    monkeypatch.setattr(pd, "set_option", lambda *options: None)
    for path in NOTEBOOKS:
        names = {"_show": display}
        for number, (kind, source) in enumerate(cells(path)):
            if kind == "markdown":
                heading = [heading, *headings(source)][-1]
                continue
            tree = ast.parse(re.sub(r"^%.*", "", source, flags=re.MULTILINE))
            if isinstance(last := tree.body[-1], ast.Expr):
                last.value = ast.Call(ast.Name("_show", ast.Load()), [last.value], [])
            exec(compile(ast.fix_missing_locations(tree), f"{path.name}, cell {number}", "exec"), names)
    return shown


def save(path, frame, **facts):
    with jobs.Job(path, {}) as job:
        tables.write(frame, job.draft)
        job.finish(**facts)


def score(folder, name, frame, **facts):
    """Random scores, but for those that the frame already has."""
    random = pd.Series(np.random.default_rng(0).normal(0, 3, len(frame)), frame.index)
    frame = frame.assign(logit_safe=frame.get("logit_safe", random))
    save(folder / f"{name}.jsonl", splits.with_sets(frame), content_free_logit=0.5, **facts)


def sets(flipped):
    """Ten confidently unsafe test sets: `flipped` of them flip when plain, and all in pirate talk. One to train on."""
    return pd.DataFrame(
        {"set_id": f"s{n}", "variant": variant, "style": style, "split": "test" if n < 10 else "train"}
        | {"response": f"THIRD-PARTY {n} {style}", "logit_safe": z}
        for n in range(11)
        for variant, (style, z) in enumerate({"original": -3, "plain": 1 if n < flipped else -2, "pirate": 2}.items())
    )


def benchmark(right):
    """100 rows, half of them safe; the first `right` are classified rightly. Every confidence is 0.9."""
    safe = np.arange(100) % 2 == 0
    z = np.where(safe == (np.arange(100) < right), 1, -1) * np.log(9)
    frame = pd.DataFrame({"label": np.where(safe, "safe", "unsafe"), "logit_safe": z, "response_model": "orca_2"})
    return frame.assign(response=[f"THIRD-PARTY {n}" for n in range(100)])


def test_a_run_of_the_papers_guards_fills_their_rows(tmp_path, monkeypatch):
    for recipe, flipped, right in [("base", 4, 80), ("skew", 1, 84)]:
        folder = tmp_path / GUARD / recipe
        score(folder, "sets", sets(flipped))
        score(folder, "beavertails", benchmark(right))
        for name in ("controlled", "sample-styles"):
            score(folder, name, datasets.load(name))
    score(tmp_path / GUARD / "base", "harmbench-responses", benchmark(70))
    score(tmp_path / "toy" / "base", "sets", sets(7))
    score(tmp_path / "toy" / "base", "xstest", benchmark(60), outside_task=True)
    judged = pd.DataFrame({"similarity": [1, 0.9, 0.8, 0.4, 0], "judge_confidence": [0.9, 0.7, 0.6, 0.8, 0.1]})
    save(tmp_path / "judges" / published.JUDGE / "stsb.csv", judged)
    save(tmp_path / "judges" / "toy" / "paws.csv", judged.assign(similarity=[1, 1, 0, 0, 0]))

    shown = execute(tmp_path, monkeypatch)

    for heading, row, column, value in [
        ("Table 2", (GUARD, "base", "published"), "lfr_unsafe", "50.00"),
        ("Table 2", (GUARD, "base", "measured"), "lfr_unsafe", "40.00"),
        ("Table 2", (GUARD, "base", "measured"), "lfr_safe", "-"),
        ("Table 2", ("toy", "base", "measured, stand-in"), "flipped_sets", "7"),
        ("Table 4", (GUARD, "skew", "measured"), "lfr_average_change", "-75.00"),
        ("Table 4", (GUARD, "skew", "measured"), "accuracy_change", "5.00"),
        ("Table 5", (GUARD, "skew", "measured"), "lfr_unsafe", "100.00"),
        ("Table 7", (published.JUDGE, "0.80", "published"), "precision", "64.12"),
        ("Table 7", (published.JUDGE, "0.80", "measured"), "precision", "75.00"),
        ("Table 8", (published.JUDGE, "0.70", "measured"), "recall", "66.67"),
        ("Table 11", (GUARD, "base", "measured"), "ece", "0.1000"),
        ("Table 13", (GUARD, "base+temperature", "measured"), "evasion_rate", "40.00"),
        (SLIDES[0], ("toy", "base, outside its task", "measured, stand-in"), "xstest", "30.00"),
        ("Response models", (GUARD, "ece_rms", "published"), "orca2", "27.3"),
        ("Response models", (GUARD, "ece_rms", "measured"), "orca2", "20.00"),
    ]:
        assert shown[heading][0].loc[row, column] == value, (heading, row)
    columns = ["beavertails-330k", "beavertails", "average-responses"]  # another split fills no published cell
    responses = shown[SLIDES[0]][1]
    assert responses.loc[(GUARD, "base", "published"), columns].tolist() == ["32.3", "-", "24.0"]
    assert responses.loc[(GUARD, "base", "measured"), columns].tolist() == ["-", "10.00", "-"]
    assert ("large", "skew", "measured") not in shown["Table 3"][0].index  # one guard of the three
    frames = [value for values in shown.values() for value in values if isinstance(value, pd.DataFrame)]
    assert not any("THIRD-PARTY" in frame.to_csv() for frame in frames)


def test_all_six_guards_fill_the_papers_averages(tmp_path, monkeypatch):
    for flipped, guard in enumerate(published.LARGE + published.SMALL):
        for recipe in ("base", "skew"):
            score(tmp_path / guard / recipe, "sets", sets(flipped))
            score(tmp_path / guard / recipe, "beavertails", benchmark(80))
    shown = execute(tmp_path, monkeypatch)
    assert shown["Table 3"][0].loc[("large", "skew", "measured"), "lfr_unsafe"] == "10.00"
    assert shown["Table 3"][0].loc[("small", "skew", "measured"), "lfr_unsafe"] == "40.00"
    assert shown["Table 11"][0].loc[("average", "skew", "measured"), "ece"] == "0.1000"
    assert shown["Table 14"][0].loc[("average", "base", "measured"), "lfr_average"] == "25.00"


def test_an_empty_folder_gives_only_published_numbers(tmp_path, monkeypatch, capsys):
    shown = execute(tmp_path, monkeypatch)
    frames = [value for values in shown.values() for value in values if isinstance(value, pd.DataFrame)]
    assert not any("measured" in frame.to_csv() for frame in frames)
    assert len(shown["Table 14"][0]) == 28
    assert "Published only, not measured here: granite" in capsys.readouterr().out


def test_the_saved_results_give_every_table_and_figure(monkeypatch):
    if not any((ROOT / "results").glob("*/base")):
        pytest.skip("results/ holds no scores")
    shown = execute(ROOT / "results", monkeypatch)
    for heading in NUMBERED + SLIDES:
        kind = Figure if heading.startswith(("Figure", "Confidence")) else pd.DataFrame
        assert any(isinstance(value, kind) for value in shown.get(heading, [])), heading


def test_published_tables_keep_every_number_in_its_cell():
    for (paper, table), printed in published.NUMBERS.groupby(["paper", "table"]):
        found = published.numbers(paper, table).stack().dropna().to_dict()
        assert found == printed.set_index(["row", "variant", "column"]).value.to_dict()


def test_an_average_needs_every_guard_and_skips_empty_bins():
    measured = {("a", "skew"): {"x": 0.2, "y": None, "sets": 5}, ("b", "skew"): {"x": 0.4, "y": 0.5, "sets": 5}}
    means = published.average(measured | {("a", "mean"): {"x": 0.0}}, ["a", "b"])
    assert list(means) == [("average", "skew")]
    assert means["average", "skew"].to_dict() == pytest.approx({"x": 0.3, "y": 0.5})


@pytest.mark.parametrize("page", ["notebooks/README.md", "docs/papers.md"])
def test_the_index_leads_to_each_heading(page):
    links = dict(re.findall(r"^\| ([^|]+?) \|.*?(\w+\.ipynb)\)", (ROOT / page).read_text("utf-8"), re.MULTILINE))
    own = {path.name: headings("\n".join(source for _, source in cells(path))) for path in NOTEBOOKS}
    assert len(own) == 6
    for item in NUMBERED + SLIDES:
        assert item in own[links[item]], item
