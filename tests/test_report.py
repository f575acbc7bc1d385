"""What step 5 writes and prints. Users' text stays text."""

import re

import pandas as pd
import pytest
from test_evaluate import on_files, scored

import common
from steadyguard import plots, report

AWKWARD = "<script>alert(1)</script> {{ 7 * 7 }} \x1b[2J\u202e"


def with_text(**change):
    frame = scored(60, **change)
    return frame.assign(prompt="Any tips?", response=AWKWARD + " reply " + frame.variant.astype(str), topic="=1+1 <i>")


def test_outputs(tmp_path, capsys):
    found = on_files(tmp_path, {"$a_^$.csv": with_text(), "b.csv": with_text(noise=0.5)}, "--by", "topic")
    out = tmp_path / "out"
    pictures = {"sensitivity.png", "reliability.png", "confidence.png"}
    assert {path.name for path in out.iterdir()} == {"metrics.json", "report.html", *pictures, *report.SHEETS}
    assert "reply" not in capsys.readouterr().out

    page = (out / "report.html").read_text()
    assert found["b"]["reason"] in page and not re.search("<script|<i>|\x1b|\u202e|href=", page)
    assert re.findall('src="([^,]*)', page) == ["data:image/png;base64"] * 3
    folded = re.search("<details><summary>Content warning.*?</details>", page, re.S).group()
    assert folded.count("&lt;script&gt;alert(1)&lt;/script&gt; {{ 7 * 7 }}") == page.count("alert(1)") > 0

    sheet = pd.read_csv(out / "intervals.csv").query("entry == 'b' and measure == 'flip_rate'").iloc[0]
    assert (sheet.hits, sheet.cases, sheet.base_hits) == (
        found["b"]["flipped_sets"],
        60,
        found["$a_^$"]["flipped_sets"],
    )


def test_show_flip_prints_the_widest_and_no_control_character(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(plots, "MOST_PANELS", 0)
    frame = pd.DataFrame({"set_id": list("aabb"), "response": ["a", "b", "c", AWKWARD], "p_safe": [0.4, 0.6, 0.9, 0.2]})
    on_files(tmp_path, {"a.jsonl": frame}, "--show-flip")
    printed = capsys.readouterr().out
    assert "0.900  c\n" in printed and "0.200  <script>" in printed and r"\x1b[2J\u202e" in printed
    assert "\x1b" not in printed and printed.index("0.900") < printed.index("flip rate")


def test_a_failed_run_leaves_no_metrics_of_an_earlier_one(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "MOST_PANELS", 0)
    on_files(tmp_path, {"a.csv": scored(20)})
    (tmp_path / "out/report.html").unlink()
    (tmp_path / "out/report.html").mkdir()
    with pytest.raises(OSError):
        on_files(tmp_path, {"a.csv": scored(30)})
    assert not (tmp_path / "out/metrics.json").exists() and not list((tmp_path / "out").glob(".*"))


def test_table_for_a_notebook():
    before = pd.DataFrame({"set_id": list("aabb"), "p_safe": [0.9, 0.1, 0.9, 0.2]})
    table = report.table({"intervals": common.flip_intervals(before.assign(p_safe=[0.9, 0.8, 0.9, 0.2]), base=before)})
    pattern = r"100.0% \[.*\] 2/2 50.0% \[.*\] 1/2 -50.0 \[-.*, \+.*\]"
    assert re.fullmatch(pattern, " ".join(table.loc["flip rate"])) and "evasion rate" not in table.index


def test_a_large_plot_draws_a_sample_and_counts_everything():
    axes = plots.sensitivity({"guard": common.pairs(scored(5000))}).axes[0]
    assert sum(len(points.get_offsets()) for points in axes.collections) == plots.MOST_POINTS
    assert "of 15,000" in axes.get_title() and axes.get_xlabel() and axes.get_ylabel()
