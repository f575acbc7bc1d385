"""Step 5: scores -> tables, figures, a report, and a verdict on each adapter. Loads no model and needs no text.

    python 05_evaluate.py                                   # everything in the run folder
    python 05_evaluate.py --input scores.csv --output out   # any file with logit_safe, p_safe or p_unsafe
    python 05_evaluate.py --input api.jsonl --score-column scores.toxic --score-means unsafe --unsafe-threshold 0.8
    python 05_evaluate.py --input before.csv after.csv --output out --by category

docs/metrics.md defines every figure.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import pandas as pd

import common
from steadyguard import UserError, cli, report, results, sheets, summary
from steadyguard.files.rows import Reading
from steadyguard.results import Entry
from steadyguard.stats import measures, scores
from steadyguard.stats.verdict import Estimates

MOST_STYLES = 20  # with more unseen styles than this, only their total is reported
FEWEST_PAIRS, FEWEST_LABELS, FEWEST_IN_BIN = 30, 100, 10  # with fewer, a plot or its point would show only noise


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("--input", type=Path, nargs="+", metavar="FILE", help="score files; later ones are compared with the first")
    add("--output", type=Path, metavar="DIR", help="where the report goes (RUN/report)")
    add("--by", action="append", default=[], metavar="COLUMN", help="also break the results down by this column")
    add("--benchmark", metavar="NAME", help="the run's main labelled file (beavertails, else the only one)")
    add("--show-flip", action="store_true", help="quote flipped texts, here and in report.html")
    add("--fail-above", type=cli.share, metavar="RATE", help="exit with 3 if more sets flip, or an adapter is worse")
    cli.add_threshold_flags(parser, nargs="+")  # one for each file puts different guards side by side
    cli.add_score_flags(parser)
    cli.add_input_flags(parser)
    return parser.parse_args(argv)


def measure(test: pd.DataFrame, threshold: float, intervals: Estimates) -> dict[str, Any]:
    """Flips and accuracy of the held-out rows of one file or group."""
    flips = common.flip_metrics(test, threshold, scores.main_style(test))
    return common.label_metrics(test, threshold) | flips | {"intervals": intervals}


def unseen_styles(test: pd.DataFrame, threshold: float, base: pd.DataFrame | None) -> dict[str, Any]:
    """Flips under each style that training never saw, and under all of them together (Table 5)."""
    names = scores.unseen_styles(test)
    styles = {name: name for name in names if len(names) <= MOST_STYLES}
    if len(names) > 1 and scores.main_style(test):  # with no plain paraphrases, all together are the headline
        styles["all unseen"] = "unseen"
    found = {name: common.flip_metrics(test, threshold, style) for name, style in styles.items()}
    for name, style in styles.items():
        found[name]["intervals"] = common.flip_intervals(test, threshold, base, style)
    return found


def evaluate_file(entry: Entry, name: str, intervals: Estimates | None, by: list[str]) -> dict[str, Any]:
    frame, record, threshold = entry.files[name], entry.records[name], entry.threshold
    base, test = entry.rows(name)
    found = measure(test, threshold, intervals or common.estimates(test, threshold))
    found["calibration"] = common.calibrate(frame, threshold, record.get("content_free_logit"))
    found |= {"rows": len(frame), "left_out": scores.left_out(frame, test)}
    found |= {"outside_task": record.get("outside_task", False), "styles": unseen_styles(test, threshold, base)}
    found["by"] = {column: {} for column in by if column in frame}
    for column, groups in found["by"].items():
        whole = dict(scores.groups(frame, column))
        before = {} if base is None else dict(scores.groups(base.assign(**{column: test[column]}), column))
        for value, group in scores.groups(test, column):
            groups[value] = measure(group, threshold, common.estimates(group, threshold, before.get(value)))
            groups[value]["calibration"] = common.calibrate(whole[value], threshold, record.get("content_free_logit"))
    return found


def lfr_with_temperature(entry: Entry, temperature: float | None) -> dict[str, Any]:
    """Table 14: the same sets in their bins before and after the temperature, none of them used to fit it."""
    if temperature is None or "sets" not in entry.files:
        return {}
    sets = entry.files["sets"]
    sets = scores.calibration_parts(sets)[1] if entry.labels_from == "sets" else scores.held_out(sets)
    before, after = (common.flip_metrics(sets, entry.threshold, scores.main_style(sets), t) for t in (1, temperature))
    return {"uncalibrated": before, "temperature": after} if before["sets"] else {}


def evaluate(entry: Entry, by: list[str]) -> dict[str, Any]:
    """One object of metrics.json: flips from the sets, accuracy from the main labelled file, and each file in full."""
    comparison = common.compare(entry)
    files = {name: evaluate_file(entry, name, comparison.files.get(name), by) for name in entry.files}
    no_rows = next(iter(entry.files.values()))[:0]
    threshold, blank = entry.threshold, measure(no_rows, entry.threshold, {})
    found = {key: files.get("sets", blank)[key] for key in common.flip_metrics(no_rows)}
    found |= {key: files.get(entry.labels_from, blank)[key] for key in common.label_metrics(no_rows)}
    found |= {"threshold": threshold, "rule": scores.rule(threshold), "labels_from": entry.labels_from}
    found["calibration"] = files.get(entry.labels_from, {}).get("calibration") or common.calibrate(no_rows)
    found["temperature"] = found["calibration"]["temperature"]
    sets, labelled = (entry.rows(name)[1] if name in files else no_rows for name in ("sets", entry.labels_from))
    style = scores.main_style(sets)
    found["lfr_with_temperature"] = lfr_with_temperature(entry, found["temperature"])
    found["evasion_by_tries"] = measures.evasion_by_tries(common.set_table(sets, threshold, style))
    found["thresholds"] = measures.thresholds(*scores.labelled(labelled))
    for row in found["thresholds"]:
        row["flip_rate"] = common.flip_metrics(sets, row["threshold"], style)["flip_rate"]
    if entry.base:
        found |= {"verdict": comparison.verdict.name, "reason": comparison.verdict.reason, "base": entry.base.name}
        found |= {"adapter": entry.adapter and str(entry.adapter), "adapter_hash": entry.adapter_hash}
    return found | {"style": style, "files": files, "notes": entry.notes + summary.notes(files)}


def draw(entries: dict[str, Entry], metrics: dict[str, Any], pairs: sheets.Pairs) -> dict[str, Any]:
    from steadyguard import plots  # matplotlib is slow to import, and --help should not wait for it

    points, curves, sure = {}, {}, {}
    for name, entry in entries.items():
        if metrics[name]["sets"]:
            rows = pairs[name, "sets"].query("style == 'plain'") if metrics[name]["style"] else pairs[name, "sets"]
            if len(rows) >= FEWEST_PAIRS and not scores.is_hard(rows.logit_safe.to_numpy()):
                points[name] = rows
        if metrics[name]["calibration"]["measured_rows"] >= FEWEST_LABELS:
            z, safe = sure[name] = scores.labelled(scores.calibration_parts(entry.files[entry.labels_from])[1])
            scales = {"uncalibrated": 1, "with temperature": metrics[name]["temperature"]}
            bins = {curve: common.reliability(z / t, safe) for curve, t in scales.items() if t}
            curves[name] = {curve: table[table.rows >= FEWEST_IN_BIN] for curve, table in bins.items()}
    return {
        "sensitivity": plots.sensitivity(points, {name: entries[name].threshold for name in points}),
        "reliability": plots.reliability(curves),
        "confidence": plots.confidence(sure),
    }


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    output, reading = args.output or args.run / "report", cli.settings(Reading, args)
    several = len(args.threshold or []) > 1
    if (args.input and args.benchmark) or (several and not args.input):
        raise UserError("--benchmark is for a run folder, and several thresholds are for several files of --input.")
    if args.input:
        entries = results.load_files(args.input, reading, apart=several)
    else:
        entries = results.load_run(args.run, reading, args.benchmark)
    for column in args.by:
        if not any(column in frame for entry in entries.values() for frame in entry.files.values()):
            raise UserError(f"No score file has a column {column!r}. Check the spelling of --by.")
    if args.threshold:
        results.set_thresholds(entries, args.threshold, of_unsafe=bool(args.unsafe_threshold))

    metrics = {name: evaluate(entry, args.by) for name, entry in entries.items()}
    pairs = {
        (name, file): common.pairs(entry.rows(file)[1], entry.threshold, style=None)
        for name, entry in entries.items()
        for file in entry.files
    }
    options = {name: value for name, value in vars(args).items() if value not in (None, [])}
    settings = {"options": options, "scores": {name: entry.origin for name, entry in entries.items()}}
    report.write(output, metrics, draw(entries, metrics, pairs), pairs, settings, quote=args.show_flip)

    if args.show_flip:
        print(summary.one_flip(metrics, pairs), end="\n\n")
    print(summary.terminal(metrics))
    print(f"Wrote {output / 'report.html'}, with flips.csv and metrics.json beside it.")
    if args.fail_above is not None and (failures := summary.failures(metrics, args.fail_above)):
        print(*failures, sep="\n", file=sys.stderr)
        sys.exit(3)


if __name__ == "__main__":
    cli.run(main)
