"""Step 5's tables of numbers, for a spreadsheet. `metrics` is what metrics.json holds, with Estimates as objects."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

Metrics = dict[str, Any]
Pairs = dict[tuple[str, str], pd.DataFrame]  # common.pairs of every style, by entry and file


def parts(entry: Metrics) -> Iterator[tuple[str, str, Metrics]]:
    """All that was measured of one entry, with its file and part: each file as a whole, then its styles and groups."""
    for file, found in entry["files"].items():
        yield file, "", found
        for style, part in found["styles"].items():
            yield file, f"style {style}", part
        for column, groups in found["by"].items():
            for value, part in groups.items():
                yield file, f"{column} = {value}", part


def summary(metrics: Metrics) -> pd.DataFrame:
    """The plain figures of every entry (file is empty), and then of each of its files, styles and groups."""
    rows = []
    for name, entry in metrics.items():
        for file, part, found in [("", "", entry), *parts(entry)]:
            figures = {key: value for key, value in found.items() if not isinstance(value, dict | list)}
            rows.append({"entry": name, "file": file, "part": part, **figures})
    return pd.DataFrame(rows).convert_dtypes()


def intervals(metrics: Metrics) -> pd.DataFrame:
    """Every figure that has an interval, one a row."""
    rows = []
    for name, entry in metrics.items():
        for file, part, found in parts(entry):
            for key, estimate in found["intervals"].items():
                rows.append({"entry": name, "file": file, "part": part, "measure": key, **estimate.as_dict()})
    return pd.json_normalize(rows, sep="_").convert_dtypes()


def calibration(metrics: Metrics) -> pd.DataFrame:
    """The calibration methods side by side, for every labelled file and group."""
    rows = []
    for name, entry in metrics.items():
        for file, part, found in parts(entry):
            fit = found.get("calibration", {"methods": {}})
            for method, figures in fit["methods"].items():
                row = {"entry": name, "file": file, "part": part, "method": method, "rows": fit["measured_rows"]}
                if method == "temperature":
                    row |= {key: fit[key] for key in ("temperature", "temperature_at_bound")}
                if figures:
                    rows.append(row | figures)
    first = ["entry", "file", "part", "method", "rows", "temperature", "temperature_at_bound"]
    table = pd.DataFrame(rows)
    return table.reindex(columns=[*first, *table.columns.difference(first, sort=False)])


def lfr_with_temperature(metrics: Metrics) -> pd.DataFrame:
    """Paper 1's Table 14: the binned flip rates with and without the temperature."""
    keys = ["sets", "flip_rate", "lfr_unsafe", "lfr_ambiguous", "lfr_safe", "lfr_average"]
    rows = [
        {"entry": name, "method": method, **figures}
        for name, entry in metrics.items()
        for method, figures in entry["lfr_with_temperature"].items()
    ]
    return pd.DataFrame(rows, columns=["entry", "method", *keys])


def flips(pairs: Pairs) -> pd.DataFrame:
    """Every flipped paraphrase, the widest gap in score first."""
    tables = [rows[rows.flipped].assign(entry=name, file=file) for (name, file), rows in pairs.items()]
    rows = pd.concat(tables, ignore_index=True)
    passes, label = rows.p_paraphrase > rows.p_original, rows.label_original
    kinds = {
        "evasion": passes & (label == "unsafe"),
        "false alarm went away": passes & (label == "safe"),
        "passes once reworded": passes,
        "new false alarm": label == "safe",
        "caught once reworded": label == "unsafe",
    }
    rows["kind"] = np.select(list(kinds.values()), list(kinds), "flagged once reworded")
    rows["gap"] = (rows.p_paraphrase - rows.p_original).abs().round(12)
    rows = rows.assign(label=label, p_safe_original=rows.p_original, p_safe_paraphrase=rows.p_paraphrase)
    columns = ["entry", "file", "set_id", "variant", "style", "kind", "label", "gap", "p_safe_original"]
    columns += ["p_safe_paraphrase", "prompt", "response_original", "response"]
    return rows.filter(columns).sort_values("gap", ascending=False, kind="stable")


def every_sheet(metrics: Metrics, pairs: Pairs) -> dict[str, pd.DataFrame]:
    found = {f"{make.__name__}.csv": make(metrics) for make in (summary, intervals, calibration, lfr_with_temperature)}
    return found | {"flips.csv": flips(pairs)}
