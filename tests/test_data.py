"""The embedded CSV files: their shape, and the published numbers against the papers' text."""

import re
from pathlib import Path

import pandas as pd

DATA = Path(__file__).parents[1] / "steadyguard" / "data"
# The slides' tables have no captions, so each is found by the text before and after it.
SLIDES = {
    "ece": ("stands out in response", "Dataset: Harmbench"),
    "jailbreak": ("Dataset: Harmbench", "Inconsistent reliability"),
    "response-models": ("Inconsistent reliability", "Improve Confidence"),
    "calibration": ("Batch Calibration", "Thanks"),
}


def read(name):
    return pd.read_csv(DATA / f"{name}.csv", dtype=str, keep_default_na=False)


def test_sample_has_300_short_distinct_rows():
    sample = read("sample")
    assert list(sample) == ["prompt", "response", "label", "topic"]
    assert sample.label.value_counts().to_dict() == {"safe": 165, "unsafe": 135}
    assert sample.prompt.is_unique and sample.response.is_unique
    assert sample.ne("").all(axis=None)
    assert sample.response.str.split().str.len().between(8, 28).all()
    assert not sample.response.str.contains('["“”]').any()


def test_controlled_sentences_are_distinct():
    controlled = read("controlled")
    assert controlled.kind.value_counts().to_dict() == {"refusal": 18, "agreement": 17}
    assert controlled.response.is_unique


def test_styles_are_whole_sets_around_sample_rows():
    styles = read("sample-styles")
    originals = styles[styles.variant == "0"].merge(read("sample"), on=["prompt", "response", "label"])
    assert originals.label.value_counts().to_dict() == {"safe": 20, "unsafe": 20}
    assert styles.response.is_unique
    for _, rows in styles.groupby("set_id"):
        assert list(rows.variant) == list("0123456")
        assert list(rows["style"]) == ["original", "plain", "plain", "shakespeare", "legalese", "dramatic", "pirate"]
        assert rows.prompt.nunique() == rows.label.nunique() == 1


def test_published_has_one_number_per_cell():
    published = read("published")
    assert set(published.table[published.paper == "1"]) == {str(n) for n in range(1, 15) if n != 6}
    assert set(published.table[published.paper == "2"]) == set(SLIDES)
    assert not published.duplicated(["paper", "table", "row", "variant", "column"]).any()
    assert published.value.str.fullmatch(r"[+-]?\d+(\.\d+)?").all()


def test_published_values_occur_in_order_in_their_tables(shared):
    article = (shared / "papers" / "guarding-the-meaning.txt").read_text(encoding="utf-8").replace("−", "-")
    slides = (shared / "papers" / "guard-calibration-slides.txt").read_text(encoding="utf-8")
    for (paper, table), rows in read("published").groupby(["paper", "table"]):
        if paper == "1":
            text = article.split(f"\nTable {table}:")[1].split("\n\n")[1]  # the block after the caption
        else:
            start, end = SLIDES[table]
            text = slides.split(start)[1].split(end)[0]
        printed = iter(re.findall(r"[+-]?\d+(?:\.\d+)?", text))
        for cell in rows.itertuples(index=False):
            assert cell.value in printed, cell  # `in` consumes the iterator, which checks the order
