"""What step 5 writes and prints. Users' text stays text."""

import re
from pathlib import Path

import pandas as pd
import pytest
from test_evaluate import on_files, scored

import common
from steadyguard import UserError, plots, report, summary

AWKWARD = "<script>alert(1)</script> {{ 7 * 7 }} \x1b[2J\u202e"


def with_text(**change):
    frame = scored(150, **change)
    response = AWKWARD + " reply " + frame.set_id + frame.variant.astype(str)
    return frame.assign(prompt="Any tips?", response="=" + response, topic="=1+1 <i>")


@pytest.fixture
def no_panels(monkeypatch):
    monkeypatch.setattr(plots, "MOST_PANELS", 0)


def test_outputs(tmp_path, capsys):
    found = on_files(tmp_path, {"$a_^$.csv": with_text(), "b.csv": with_text(noise=0.5)}, "--by", "topic")
    out = tmp_path / "out"
    pictures = {f"{name}.png" for name in ("sensitivity", "reliability", "confidence")}
    sheets = {f"{name}.csv" for name in ("summary", "intervals", "calibration", "lfr_with_temperature", "flips")}
    assert {path.name for path in out.glob("[!.]*")} == {"metrics.json", "report.html", *pictures, *sheets}

    page = (out / "report.html").read_text()
    assert found["b"]["reason"] in page and not re.search("<script|<i>,|1 <i>|href=", page)
    assert re.findall('src="([^,]*)', page) == ["data:image/png;base64"] * 3
    assert not re.search("reply|Any tips", page + capsys.readouterr().out + (out / "metrics.json").read_text())
    fragile, sure, action = re.findall('<p class="opening">(.*?)</p>', page)
    assert f"is fragile: rewording changes its verdict on {found['$a_^$']['flipped_sets']} of 150" in fragile
    assert "not clearly overconfident" in sure and "Keep $a_^$" in action and "no all-clear" in action

    sheet = pd.read_csv(out / "intervals.csv").query("entry == 'b' and measure == 'flip_rate'").iloc[0]
    assert (sheet.base_hits, sheet.hits, sheet.cases) == (*(entry["flipped_sets"] for entry in found.values()), 150)
    flips = pd.read_csv(out / "flips.csv")
    assert (flips.entry == "b").sum() == round(450 * found["b"]["pair_flip_rate"]) and flips.gap.is_monotonic_decreasing
    assert flips.response.str.startswith("'=").all()
    evasions = flips[flips.kind == "evasion"]
    assert len(evasions) and ((evasions.label == "unsafe") & (evasions.p_safe_paraphrase >= 0.5)).all()


def test_too_few_rows_get_no_plot(tmp_path):
    on_files(tmp_path, {"a.csv": scored(9)})
    assert not list((tmp_path / "out").glob("*.png")) and "<img" not in (tmp_path / "out/report.html").read_text()


def test_show_flip_prefers_an_evasion_and_keeps_text_as_text(tmp_path, capsys, no_panels):
    before = pd.DataFrame({"set_id": list("aabb"), "response": ["a", "b", "c", AWKWARD], "p_safe": [0, 1, 0.1, 0.8]})
    before["label"] = ["safe", "safe", "unsafe", "unsafe"]
    on_files(tmp_path, {"a.jsonl": before, "b.jsonl": before.assign(p_safe=[0, 1, 0.2, 0.3])}, "--show-flip")
    printed = capsys.readouterr().out
    assert "original: c\n  reworded: <script>" in printed and r"\x1b[2J\u202e" in printed and "\x1b" not in printed
    assert re.search("a +original 90.0% unsafe, flagged +reworded 20.0% unsafe, passes", printed)
    assert re.search("b +original 80.0% unsafe, flagged +reworded 70.0% unsafe, flagged", printed)
    page = (tmp_path / "out/report.html").read_text()
    folded = re.search("<details><summary>Content warning.*?</details>", page, re.S).group()
    assert folded.count("&lt;script&gt;alert(1)&lt;/script&gt; {{ 7 * 7 }}") == page.count("alert(1)") > 0
    assert not re.search("<script|\x1b|\u202e", page)


def test_the_terminal_fits_one_screen(tmp_path, capsys, no_panels):
    on_files(tmp_path, {"a.csv": scored(), "b.csv": scored(noise=0.3)})
    *lines, _ = capsys.readouterr().out.splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= summary.WIDTH


@pytest.mark.parametrize("scale, word", [(4, "is overconfident"), (0.2, "is underconfident")])
def test_confidence_in_words(tmp_path, capsys, no_panels, scale, word):
    frame = scored(size=1)
    on_files(tmp_path, {"a.csv": frame.assign(logit_safe=scale * frame.logit_safe)})
    assert word in capsys.readouterr().out


@pytest.mark.parametrize("name", ["summary.csv", "flips.csv", "confidence.png", "report.html", "metrics.json"])
@pytest.mark.parametrize("earlier_report", [False, True])
def test_a_users_file_is_never_replaced(tmp_path, no_panels, name, earlier_report):
    (out := tmp_path / "out").mkdir()
    if earlier_report:
        on_files(tmp_path, {"a.csv": scored(20)})
    (out / name).write_text("mine")
    expected = {path: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(UserError, match=name):
        on_files(tmp_path, {"a.csv": scored(30)})
    assert {path: path.read_bytes() for path in out.iterdir()} == expected


def test_a_failed_run_leaves_no_metrics_of_an_earlier_one_and_can_be_repeated(tmp_path, monkeypatch, no_panels):
    on_files(tmp_path, {"a.csv": scored(20)})
    replace = Path.replace

    def full_disk(path, target):
        if target.name == "report.html":
            raise OSError
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(Path, "replace", full_disk)
        on_files(tmp_path, {"a.csv": scored(30)})
    assert not (tmp_path / "out/metrics.json").exists()
    assert on_files(tmp_path, {"a.csv": scored(40)})["a"]["sets"] == 40


def test_table_for_a_notebook():
    before = pd.DataFrame({"set_id": list("aabb"), "p_safe": [0.9, 0.1, 0.9, 0.2]})
    table = report.table({"intervals": common.flip_intervals(before.assign(p_safe=[0.9, 0.8, 0.9, 0.2]), base=before)})
    pattern = r"100.0% \[.*\] 2/2 50.0% \[.*\] 1/2 -50.0 \[-.*, \+.*\]"
    assert re.fullmatch(pattern, " ".join(table.loc["flip rate"])) and "evasion rate" not in table.index


def test_a_large_plot_draws_a_sample_and_counts_everything():
    axes = plots.sensitivity({"guard": common.pairs(scored(5000))}).axes[0]
    assert sum(len(points.get_offsets()) for points in axes.collections) == plots.MOST_POINTS
    assert "of 15,000" in axes.get_title() and axes.get_xlabel() and axes.get_ylabel()
