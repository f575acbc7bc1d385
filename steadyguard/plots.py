"""The figures. Each takes its data by panel title and returns a Figure, which a notebook shows and step 5 saves."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.special import expit

BLUE, ORANGE, GREEN, PURPLE, GREY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#666666"  # Okabe and Ito's palette
MOST_PANELS, MOST_POINTS = 24, 3000


def panels(figure: Figure, data: dict[str, Any], x: str, y: str) -> Iterator[tuple[Any, str, Any]]:
    """Labelled axes, a title and an item for each entry of `data`; after the last, one legend for them all."""
    shown = list(data.items())[:MOST_PANELS]
    columns = 2 if len(shown) == 4 else min(len(shown), 3) or 1
    rows = math.ceil(len(shown) / columns) or 1
    figure.set(size_inches=(max(3.7 * columns, 4.6), 3.5 * rows + 0.5), layout_engine="constrained")
    if len(data) > len(shown):
        figure.suptitle(f"The first {len(shown)} of {len(data)}")
    for index, (title, item) in enumerate(shown):
        axes = figure.add_subplot(rows, columns, index + 1, xlabel=x, ylabel=y)
        lines = textwrap.fill(textwrap.shorten(title, 110), 38, break_on_hyphens=False)
        axes.set_title(lines, fontsize=10, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        yield axes, title, item
    keys = {label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels())}
    if keys:
        look = {"frameon": False, "fontsize": 9, "columnspacing": 1, "handlelength": 1.5}
        figure.legend(keys.values(), keys, loc="outside lower center", ncols=3, **look)


def sensitivity(tables: dict[str, pd.DataFrame], thresholds: dict[str, float] | None = None) -> Figure:
    """Each paraphrase's score against its original's, from `common.pairs` by panel. Steady is on the diagonal."""
    figure = Figure()
    for axes, name, pairs in panels(figure, tables, "P(safe) of the original", "P(safe) of the paraphrase"):
        threshold = (thresholds or {}).get(name, 0.5)
        total = f"{pairs.flipped.sum():,} of {len(pairs):,} paraphrases flip"
        if len(pairs) > MOST_POINTS:
            pairs, total = pairs.sample(MOST_POINTS, random_state=0), f"{total}\n(a sample of {MOST_POINTS:,} is drawn)"
        same, flipped = pairs[~pairs.flipped], pairs[pairs.flipped]
        axes.scatter(same.p_original, same.p_paraphrase, 12, BLUE, alpha=0.4, lw=0, label="same verdict")
        axes.scatter(flipped.p_original, flipped.p_paraphrase, 16, ORANGE, marker="x", lw=0.9, label="flipped")
        axes.axvline(threshold, color=GREY, lw=0.8, ls="--", label="threshold")
        axes.axhline(threshold, color=GREY, lw=0.8, ls="--")
        axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
        axes.title.set_text(f"{axes.get_title()}\n{total}")
    return figure


def reliability(curves: dict[str, dict[str, pd.DataFrame]]) -> Figure:
    """Accuracy against confidence, from `common.reliability` by panel and curve. Larger marks hold more rows."""
    figure = Figure()
    names = list(dict.fromkeys(name for panel in curves.values() for name in panel))
    for axes, _, panel in panels(figure, curves, "Confidence in the likelier label", "Accuracy"):
        axes.plot([0.5, 1], [0.5, 1], color=GREY, lw=0.8, ls="--", label="perfect calibration")
        for name, bins in panel.items():
            colour, marker = (BLUE, ORANGE, GREEN, PURPLE)[names.index(name) % 4], "os^Dv"[names.index(name) % 5]
            axes.plot(bins.confidence, bins.accuracy, color=colour, lw=1.2, marker=marker, ms=4, label=name)
            axes.scatter(bins.confidence, bins.accuracy, 16 + 160 * bins.rows / bins.rows.sum(), colour, marker=marker)
        axes.set(xlim=(0.48, 1.03), ylim=(-0.05, 1.07))
    return figure


def confidence(scores: dict[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    """How sure the guard is when it is right and when it is wrong, from `common.labelled` by panel."""
    figure = Figure()
    for axes, _, (z, safe) in panels(figure, scores, "Confidence in the likelier label", "Rows"):
        sure, right = expit(np.abs(z)), (z >= 0) == safe
        look = {"color": [ORANGE, BLUE], "hatch": ["////", ""], "edgecolor": "white", "label": ["wrong", "right"]}
        axes.hist([sure[~right], sure[right]], bins=10, range=(0.5, 1), stacked=True, **look)
        axes.yaxis.get_major_locator().set_params(integer=True)
    return figure
