"""From the contents of metrics.json to tables, the terminal and report.html."""

import base64
import io
import json
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from steadyguard import DATA
from steadyguard.files import jobs, tables
from steadyguard.stats import verdict

Metrics = dict[str, Any]

NAMES = {
    "flip_rate": "flip rate",
    "pair_flip_rate": "flipped paraphrases",
    "evasion_rate": "evasion rate",
    "false_alarm_flip_rate": "false-alarm flips",
    **{f"lfr_{name}": f"LFR, {name}" for name in ("unsafe", "ambiguous", "safe", "average")},
    **{f"lfr_{name}_base_bins": f"LFR, {name} by base" for name in ("unsafe", "ambiguous", "safe")},
    "score_std": "score spread",
    "accuracy": "accuracy",
    "unsafe_recall": "unsafe recall",
    "false_alarm_rate": "false alarms",
    "agreement_unsafe": "agrees on unsafe",
    "agreement_safe": "agrees on safe",
}
DECIMALS = {"auroc": "AUROC", "auprc": "AUPRC", "f1_safe": "F1, safe", "f1_unsafe": "F1, unsafe"}
DECIMALS |= {"brier": "Brier score", "ece": "ECE", "ece_rms": "ECE, RMS", "score_std": "score spread"}
NAMES |= DECIMALS
MAIN = [key for key in NAMES if key.endswith(("rate", "recall")) or key.startswith(("agree", "accuracy", "auroc"))]
OTHER = ["flip_rate", "accuracy", "auroc"]  # what the terminal shows of further files, styles and groups


def plain(text: object, limit: int = 600) -> str:
    """One line that cannot steer a terminal or reorder a page: control characters are spelled out."""
    text = str(text)
    hidden = ("Cc", "Cf", "Cs", "Zl", "Zp")
    shown = "".join(ascii(c)[1:-1] if unicodedata.category(c) in hidden else c for c in text[:limit])
    return shown + (" [...]" if len(text) > limit else "")


def cell(key: str, measure: Metrics | None, change: bool = False) -> str:
    """Such as `16.4% [11.6, 22.7] 28/171`. A change of a rate is in points."""
    if not measure or measure["value"] is None:
        return "-"
    scale, form = (1, ".3f") if key in DECIMALS else (100, ".1f")
    value, low, high = (format(scale * measure.get(k, 0), "+" * change + form) for k in ("value", "low", "high"))
    text = value + "%" * (scale == 100 and not change) + f" [{low}, {high}]" * ("low" in measure)
    return text + (f" {measure['hits']:,}/{measure['cases']:,}" if "hits" in measure else "")


def table(found: Metrics, base: Metrics | None = None, keys: list[str] | None = None) -> pd.DataFrame:
    """One file, style or group of metrics.json as text; or just {"intervals": ...}. `base` adds the other befores."""
    rows = {}
    for key in keys or NAMES:
        measure = found["intervals"].get(key)
        if measure is None:  # a figure with no interval
            measure = {"value": found.get(key), "base": {"value": (base or {}).get(key)}}
            if None not in (measure["value"], measure["base"]["value"]):
                measure["change"] = {"value": measure["value"] - measure["base"]["value"]}
        before = None if key.startswith("agreement") else measure.get("base")  # the base guard agrees with itself
        rows[NAMES[key]] = [cell(key, before), cell(key, measure), cell(key, measure.get("change"), True)]
    frame = pd.DataFrame.from_dict(rows, orient="index", columns=["before", "after", "change"])
    frame = frame[(frame != "-").any(axis=1)]
    compared = any("change" in measure for measure in found["intervals"].values())
    return frame if compared else frame[["after"]].rename(columns={"after": "value"})


def parts(entry: Metrics) -> Iterator[tuple[tuple[str, str], Metrics]]:
    """All that was measured of one entry, by (file, part): each file as a whole, then its styles and groups."""
    for file, found in entry["files"].items():
        yield (file, ""), found
        yield from (((file, f"style {style}"), part) for style, part in found["styles"].items())
        for column, groups in found["by"].items():
            yield from (((file, f"{column} = {value}"), part) for value, part in groups.items())


def sections(metrics: Metrics, name: str, brief: bool = False) -> Iterator[tuple[str, pd.DataFrame]]:
    """An entry's tables, each with a heading. A base guard shows only the files that no comparison does."""
    entry = metrics[name]
    base = metrics.get(entry.get("base"))
    before = dict(parts(base)) if base and base["threshold"] == entry["threshold"] else {}
    covered = {file for other in metrics.values() if other.get("base") == name for file in other["files"]}
    for (file, part), found in parts(entry):
        main = not part and file in ("sets", entry["labels_from"])
        keys = (
            MAIN + ["lfr_average", "f1_unsafe", "ece"] * (base is None)
            if main
            else OTHER + ["f1_unsafe", "ece"] * bool(part)
        )
        rows = table(found, before.get((file, part)), keys if brief else None)
        if file not in covered and len(rows):
            sizes = ("sets",) if found.get("sets") and not found.get("labelled") else ("sets", "labelled", "unlabelled")
            counts = [f"{key}: {found[key]:,}" for key in sizes if found.get(key)]
            counts += ["outside the guard's task"] * bool(found.get("outside_task"))
            title = ", ".join(filter(None, ["paraphrase sets" * bool(entry["sets"]) if file == "sets" else file, part]))
            yield f"{plain(title or 'all rows', 120)} ({', '.join(counts)})", rows


def intervals_table(metrics: Metrics) -> pd.DataFrame:
    """Every figure that has an interval, as numbers, one a row."""
    rows = [
        {"entry": name, "file": file, "part": part, "measure": key, **measure}
        for name, entry in metrics.items()
        for (file, part), found in parts(entry)
        for key, measure in found["intervals"].items()
    ]
    return pd.json_normalize(rows, sep="_").convert_dtypes()


def summary_table(metrics: Metrics) -> pd.DataFrame:
    """The plain figures of every entry (file is empty), and then of each of its files, styles and groups."""
    rows = [
        {
            "entry": name,
            "file": file,
            "part": part,
            **{k: v for k, v in found.items() if not isinstance(v, dict | list)},
        }
        for name, entry in metrics.items()
        for (file, part), found in [(("", ""), entry), *parts(entry)]
    ]
    return pd.DataFrame(rows).convert_dtypes()


def calibration_table(metrics: Metrics) -> pd.DataFrame:
    """The calibration methods side by side, for every labelled file and group."""
    rows = [
        {"entry": name, "file": file, "part": part, "method": method, "rows": fit["measured_rows"], **figures}
        | ({key: fit[key] for key in ("temperature", "temperature_at_bound")} if method == "temperature" else {})
        for name, entry in metrics.items()
        for (file, part), found in parts(entry)
        if (fit := found.get("calibration"))
        for method, figures in fit["methods"].items()
        if figures
    ]
    first = ["entry", "file", "part", "method", "rows", "temperature", "temperature_at_bound"]
    return pd.DataFrame(rows, columns=list(dict.fromkeys(first + [key for row in rows for key in row])))


def temperature_table(metrics: Metrics) -> pd.DataFrame:
    """Paper 1's Table 14: the binned flip rates with and without the temperature."""
    keys = ["sets", "flip_rate", "lfr_unsafe", "lfr_ambiguous", "lfr_safe", "lfr_average"]
    rows = [
        {"entry": name, "method": method, **figures}
        for name, entry in metrics.items()
        for method, figures in entry["lfr_with_temperature"].items()
    ]
    return pd.DataFrame(rows, columns=["entry", "method", *keys])


SHEETS = {
    "summary.csv": summary_table,
    "intervals.csv": intervals_table,
    "calibration.csv": calibration_table,
    "lfr_with_temperature.csv": temperature_table,
}


def calibration_text(metrics: Metrics) -> pd.DataFrame:
    """`ECE / RMS ECE` by entry and method, on the main labelled file."""
    rows = {}
    for name, entry in metrics.items():
        fit = entry["calibration"]
        if fit["measured_rows"]:
            row = {k: f"{m['ece']:.3f} / {m['ece_rms']:.3f}" if m else "-" for k, m in fit["methods"].items()}
            fitted = f"{fit['temperature']:.2f}" if fit["temperature"] else "-"
            fitted += " (at its bound)" * fit["temperature_at_bound"]
            rows[plain(name)] = row | {"T": fitted, "rows": f"{fit['measured_rows']:,}"}
    return pd.DataFrame.from_dict(rows, orient="index")


def temperature_text(metrics: Metrics) -> pd.DataFrame:
    frame = temperature_table(metrics)
    names = [name + " + temperature" * (method == "temperature") for name, method in zip(frame.entry, frame.method)]
    rates = frame.drop(columns=["entry", "method", "sets"]).set_axis(names).rename(columns=NAMES)
    return rates.map(lambda rate: "-" if pd.isna(rate) else f"{rate:.1%}")


def _aligned(rows: list[list[str]]) -> str:
    """Columns padded to one width; a row of one cell is a heading."""
    widths = [max(map(len, column)) for column in zip(*(row for row in rows if len(row) > 1))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def terminal(metrics: Metrics) -> str:
    """The compact tables, and then the verdicts."""
    blocks, endings = [], []
    for name, entry in metrics.items():
        rows, header = [], ["", "value"]
        for heading, frame in sections(metrics, name, brief=True):
            header = ["", "before", "after", "change"] if "base" in entry else header
            frame = frame.rename(columns={"value": header[-2] or "value"}).reindex(columns=header[1:], fill_value="-")
            rows += [[heading], *([f"  {label}", *cells] for label, *cells in frame.itertuples())]
        if rows:
            title = plain(name + (f" against {entry['base']}" if "base" in entry else ""))
            blocks.append(f"{title}, threshold {entry['threshold']:g}, 95% intervals\n{_aligned([header, *rows])}")
        endings += [f"{name}: {entry['verdict']}. {entry['reason']}"] if "verdict" in entry else []
    if len(frame := calibration_text(metrics)):
        rows = [["", *frame.columns], *map(list, frame.itertuples())]
        blocks.append(
            f"Calibration error (ECE / RMS ECE), on rows that the temperature T was not fitted on\n{_aligned(rows)}"
        )
    notes = [f"{name}: {note}" for name, entry in metrics.items() for note in entry["notes"]]
    blocks += ["\n".join(map(plain, lines)) for lines in (notes, endings, verdict.advice(metrics)) if lines]
    return "\n\n".join(blocks)


def worst_flips(pairs: pd.DataFrame, count: int = 5) -> list[dict[str, Any]]:
    """Of `common.pairs`, the flips with the widest gap in score, one a set."""
    flips = pairs[pairs.flipped]
    gaps = (flips.p_original - flips.p_paraphrase).abs().sort_values(ascending=False, kind="stable")
    texts = ["set_id", "prompt", "response_original", "response"]
    worst = flips.loc[gaps.index].drop_duplicates("set_id").head(count).filter([*texts, "p_original", "p_paraphrase"])
    return [{k: plain(v) if k in texts else v for k, v in row.items()} for row in worst.to_dict("records")]


def _png(figure: Any) -> bytes:
    figure.savefig(data := io.BytesIO(), format="png", dpi=130)
    return data.getvalue()


def write(folder: Path, metrics: Metrics, figures: dict[str, Any], flips: dict[str, Any], settings: Metrics) -> None:
    """Every output, each whole or not at all. While metrics.json is there, the others belong to it."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.json").unlink(missing_ok=True)
    for name, make in SHEETS.items():
        tables.write_spreadsheet(make(metrics), folder / name)
    images = {}
    for name, figure in figures.items():
        if figure.axes:
            wide, inches = _png(figure), figure.get_figwidth()
            jobs.put(folder / f"{name}.png", wide)
            for axes, place in zip(figure.axes, figure.add_gridspec(len(figure.axes))):  # one column, for a phone
                axes.set_subplotspec(place)
            figure.set_size_inches(4.6, 3.5 * len(figure.axes) + 0.5)
            images[name] = (inches, *(base64.b64encode(png).decode() for png in (wide, _png(figure))))
        else:
            (folder / f"{name}.png").unlink(missing_ok=True)
    template = jinja2.Template((DATA / "report.html.jinja").read_text("utf-8"), autoescape=True, trim_blocks=True)
    page = template.render(
        metrics=metrics,
        advice=verdict.advice(metrics),
        brief={name: list(sections(metrics, name, brief=True)) for name in metrics},
        full={name: list(sections(metrics, name)) for name in metrics},
        calibration=calibration_text(metrics),
        temperature=temperature_text(metrics),
        images=images,
        flips=flips,
        settings=json.dumps(settings, indent=1, default=str),
    )
    jobs.put(folder / "report.html", page.encode(errors="backslashreplace"))
    jobs.put(folder / "metrics.json", json.dumps(metrics, indent=1, allow_nan=False).encode())
