"""Step 5's tables as text, report.html, and the writing of the report folder."""

import base64
import io
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from steadyguard import DATA, UserError, sheets, summary
from steadyguard.files import jobs, tables
from steadyguard.sheets import Metrics, Pairs
from steadyguard.stats.intervals import Estimate

LEDGER = ".written"  # the hashes of the files that step 5 wrote, which are the only ones that it replaces
TITLE = b"<title>steadyguard report</title>"
RATES = {
    "flip_rate": "flip rate",
    "pair_flip_rate": "flipped paraphrases",
    "evasion_rate": "evasion rate",
    "true_evasion_rate": "evasions labelled unsafe",
    "false_alarm_gone_rate": "false alarms that go away",
    "false_alarm_flip_rate": "false-alarm flips",
    **{f"lfr_{name}": f"LFR, {name}" for name in ("unsafe", "ambiguous", "safe", "average")},
    **{f"lfr_{name}_base_bins": f"LFR, {name} by base" for name in ("unsafe", "ambiguous", "safe")},
    "accuracy": "accuracy",
    "unsafe_recall": "unsafe recall",
    "false_alarm_rate": "false alarms",
    "flagged_rate": "unlabelled texts flagged",
    "agreement_unsafe": "agrees on unsafe",
    "agreement_safe": "agrees on safe",
}
DECIMALS = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "f1_safe": "F1, safe",
    "f1_unsafe": "F1, unsafe",
    "brier": "Brier score",
    "score_std": "score spread",
    "hearing": "hearing",
    "swap_move": "logit's move on a swap",
}
NAMES = RATES | DECIMALS


def cell(key: str, estimate: Estimate | None, change: bool = False) -> str:
    """Such as `16.4% [11.6, 22.7] 28/171`. A change of a rate is in points."""
    if estimate is None or estimate.value is None:
        return "-"
    scale, form, unit = (1, ".3f", "") if key in DECIMALS else (100, ".1f", "%")
    if change:
        form, unit = f"+{form}", ""
    text = f"{scale * estimate.value:{form}}{unit}"
    if estimate.low is not None and estimate.high is not None:
        text += f" [{scale * estimate.low:{form}}, {scale * estimate.high:{form}}]"
    if estimate.hits is not None:
        text += f" {estimate.hits:,}/{estimate.cases:,}"
    return text


def _without_interval(value: float | None, before: float | None) -> Estimate:
    change = None if value is None or before is None else value - before
    return Estimate(value, base=Estimate(before), change=Estimate(change))


def table(found: Metrics, base: Metrics | None = None) -> pd.DataFrame:
    """One file, style or group of step 5 as text; or just {"intervals": ...}. `base` adds the other befores."""
    estimates = found["intervals"]
    others = {key: summary.plain(key.removeprefix("other_").replace("_", " ")) for key in estimates if "other_" in key}
    rows = {}
    for key, name in (NAMES | others).items():
        estimate = estimates.get(key) or _without_interval(found.get(key), (base or {}).get(key))
        rows[name] = [cell(key, estimate.base), cell(key, estimate), cell(key, estimate.change, change=True)]
    frame = pd.DataFrame.from_dict(rows, orient="index", columns=["before", "after", "change"])
    frame = frame[(frame != "-").any(axis=1)]
    if any(estimate.change for estimate in estimates.values()):
        return frame
    return frame[["after"]].rename(columns={"after": "value"})


def _sections(metrics: Metrics) -> Iterator[tuple[str, pd.DataFrame]]:
    """Every table, with a heading. A base guard shows only the files that no comparison does."""
    for name, entry in metrics.items():
        base, before = metrics.get(entry.get("base")), {}
        if base and base["threshold"] == entry["threshold"]:
            before = {(file, part): found for file, part, found in sheets.parts(base)}
        covered = {file for other in metrics.values() if other.get("base") == name for file in other["files"]}
        for file, part, found in sheets.parts(entry):
            rows = table(found, before.get((file, part)))
            if file not in covered and len(rows):
                yield summary.plain(", ".join(filter(None, [name, file, part])), 200), rows


def _by_entry(rows: dict[str, dict[str, str]]) -> pd.DataFrame:
    return pd.DataFrame.from_dict({summary.plain(name): row for name, row in rows.items() if row}, "index").fillna("-")


def _tries(entry: Metrics) -> dict[str, str]:
    row = {f"{k} {'try' if k == '1' else 'tries'}": cell("", one) for k, one in entry["evasion_by_tries"].items()}
    return row | {"texts": f"{entry['evasion_by_tries']['1'].cases:,}"} if row else {}


def _thresholds(entry: Metrics) -> pd.DataFrame:
    rows = {}
    for row in entry["thresholds"]:
        rates = {summary.TERMS[key][0]: cell(key, Estimate(row[key])) for key in summary.TERMS if key in row}
        above = f"{1 - row['threshold']:.12f}".rstrip("0")  # in full, so that passing it on gives these figures
        rows[f"{row['target']:.0%} false alarms"] = {"Flag when P(unsafe) is above": above, **rates}
    return pd.DataFrame.from_dict(rows, "index")


def _calibration(fit: Metrics) -> dict[str, str]:
    row = {method: f"{figures['ece']:.3f}" for method, figures in fit["methods"].items() if figures}
    if fit["temperature"]:
        row["T"] = f"{fit['temperature']:.2f}" + (" (at its bound)" if fit["temperature_at_bound"] else "")
    return row | {"texts": f"{fit['measured_rows']:,}"} if fit["measured_rows"] else {}


def _png(figure: Any) -> bytes:
    figure.savefig(data := io.BytesIO(), format="png", dpi=130)
    return data.getvalue()


def _pictures(figure: Any) -> tuple[float, bytes, bytes]:
    """A figure's width in inches, its picture, and its picture in one column for a phone."""
    inches, wide = figure.get_figwidth(), _png(figure)
    if len(figure.axes) == 1:
        return inches, wide, wide
    for axes, place in zip(figure.axes, figure.add_gridspec(len(figure.axes))):
        axes.set_subplotspec(place)
    figure.set_size_inches(4.6, 3.5 * len(figure.axes) + 0.5)
    return inches, wide, _png(figure)


def _page(metrics: Metrics, pictures: dict[str, Any], quotes: pd.DataFrame, settings: Metrics) -> bytes:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.filters |= {"plain": summary.plain, "base64": lambda data: base64.b64encode(data).decode()}
    page = environment.from_string((DATA / "report.html.jinja").read_text("utf-8")).render(
        metrics=metrics,
        summary=summary,
        cell=cell,
        tries=_by_entry({name: _tries(entry) for name, entry in metrics.items()}),
        thresholds={name: _thresholds(entry) for name, entry in metrics.items() if entry["thresholds"]},
        calibration=_by_entry({name: _calibration(entry["calibration"]) for name, entry in metrics.items()}),
        sections=_sections(metrics),
        pictures=pictures,
        quotes=quotes.fillna("").to_dict("records"),
        settings=json.dumps(settings, indent=1, default=str),
    )
    return page.encode(errors="backslashreplace")


def _written(folder: Path, names: list[str]) -> set[str]:
    """The hashes of step 5's own files in `folder`. A report of the first release has no ledger, and no flips.csv."""
    if (folder / LEDGER).is_file():
        return set((folder / LEDGER).read_text().split())
    if (folder / "report.html").is_file() and TITLE in (folder / "report.html").read_bytes():
        return {jobs.digest(folder / name) for name in names if name != "flips.csv" and (folder / name).is_file()}
    return set()


def _replace(folder: Path, draft: Path, names: list[str]) -> None:
    """Move the new report in. `names` ends with metrics.json: while that is there, the other files belong to it."""
    written = _written(folder, names)
    old = {folder / name: jobs.digest(folder / name) for name in names if (folder / name).exists()}
    for path, digest in old.items():
        if digest not in written:
            advice = "It was left as it is. Move it, or choose another --output."
            raise UserError(f"{path} is not as step 5 wrote it, so it may be yours. {advice}")
    new = [jobs.digest(path) for path in draft.iterdir()]
    jobs.put(folder / LEDGER, "\n".join(sorted({*old.values(), *new})).encode())
    for path in reversed(old):
        path.unlink()
    for name in names:
        if (draft / name).exists():
            (draft / name).replace(folder / name)


def write(
    folder: Path, metrics: Metrics, figures: dict[str, Any], pairs: Pairs, settings: Metrics, quote: bool = False
) -> None:
    """Every output. report.html holds none of the user's texts unless `quote` is set."""
    folder.mkdir(parents=True, exist_ok=True)
    spreadsheets = sheets.every_sheet(metrics, pairs)
    pictures = {name: _pictures(figure) for name, figure in figures.items() if figure.axes}
    widest = spreadsheets["flips.csv"].query("file == 'sets'").drop_duplicates(["entry", "set_id"])
    quotes = widest.groupby("entry").head(5 if quote else 0)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        draft = Path(scratch)
        for name, sheet in spreadsheets.items():
            tables.write_spreadsheet(sheet, draft / name)
        for name, (_, wide, _) in pictures.items():
            (draft / f"{name}.png").write_bytes(wide)
        (draft / "report.html").write_bytes(_page(metrics, pictures, quotes, settings))
        (draft / "metrics.json").write_text(json.dumps(metrics, indent=1, allow_nan=False, default=Estimate.as_dict))
        _replace(folder, draft, [*spreadsheets, *(f"{name}.png" for name in figures), "report.html", "metrics.json"])
