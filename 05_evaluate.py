"""Step 5: scores -> tables, figures, a report, and a verdict on each adapter. Loads no model and needs no text.

    python 05_evaluate.py                                   # everything in the run folder
    python 05_evaluate.py --input scores.csv --output out   # any file with logit_safe, p_safe or p_unsafe
    python 05_evaluate.py --input before.csv after.csv --output out --by category

docs/metrics.md defines every figure.
"""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd

import common
from steadyguard import UserError, cli, report, results
from steadyguard.files.rows import Reading
from steadyguard.results import Entry
from steadyguard.stats import verdict

MOST_STYLES = 20  # with more unseen styles than this, only their total is reported


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("--input", type=Path, nargs="+", metavar="FILE", help="score files; later ones are compared with the first")
    add("--output", type=Path, metavar="DIR", help="where the report goes (RUN/report)")
    add("--threshold", type=cli.probability, metavar="P", help="safe is p_safe >= P (the adapters' own, else 0.5)")
    add("--by", action="append", default=[], metavar="COLUMN", help="also break the results down by this column")
    add("--benchmark", metavar="NAME", help="the run's main labelled file (beavertails, else the only one)")
    add("--show-flip", action="store_true", help="print the text of one flip; otherwise no text is printed")
    cli.add_input_flags(parser)
    return parser.parse_args(argv)


def flips(test: pd.DataFrame, threshold: float, base: pd.DataFrame | None, style: str | None) -> dict[str, Any]:
    figures = common.flip_metrics(test, threshold, style)
    return figures | {"intervals": common.flip_intervals(test, threshold, base, style)}


def measure(
    frame: pd.DataFrame, threshold: float, base: pd.DataFrame | None, record: dict[str, Any], style: str | None
) -> dict[str, Any]:
    """Flips, accuracy and calibration of one file or group; against `base`, its test rows before training."""
    test = results.held_out(frame)
    found = common.label_metrics(test, threshold) | flips(test, threshold, base, style)
    found["intervals"] |= common.label_intervals(test, threshold, base)
    return found | {"calibration": common.calibrate(frame, threshold, record.get("content_free_logit"))}


def unseen_styles(test: pd.DataFrame, threshold: float, base: pd.DataFrame | None) -> dict[str, Any]:
    """Flips under each style that training never saw, and under all of them together (Table 5)."""
    styles = sorted(set(test["style"].unique()) - {"original", "plain"})
    found = {style: flips(test, threshold, base, style) for style in styles if len(styles) <= MOST_STYLES}
    if len(styles) > 1:
        unseen = test["style"] != "plain"
        found["all unseen"] = flips(test[unseen], threshold, None if base is None else base[unseen], None)
    return found


def evaluate_file(entry: Entry, name: str, by: list[str]) -> dict[str, Any]:
    frame, record, threshold = entry.files[name], entry.records[name], entry.threshold
    base = results.held_out(entry.base.files[name]) if entry.base and name in entry.base.files else None
    found = measure(frame, threshold, base, record, "plain")
    found["outside_task"] = record.get("outside_task", False)
    found["styles"] = unseen_styles(results.held_out(frame), threshold, base)
    found["by"] = {column: {} for column in by if column in frame}
    for column, groups in found["by"].items():
        before = dict(results.groups(base, column)) if base is not None and column in base else {}
        for value, group in results.groups(frame, column):
            old = before.get(value)
            old = old if old is not None and results.same_rows(old, results.held_out(group)) else None
            groups[value] = measure(group, threshold, old, record, None if column == "style" else "plain")
    return found


def lfr_with_temperature(entry: Entry, temperature: float | None) -> dict[str, Any]:
    """Table 14: the same sets in their bins before and after the temperature, none of them used to fit it."""
    if temperature is None or "sets" not in entry.files:
        return {}
    sets = entry.files["sets"]
    sets = results.calibration_parts(sets)[1] if entry.labels_from == "sets" else results.held_out(sets)
    before, after = (common.flip_metrics(sets, entry.threshold, temperature=t) for t in (1.0, temperature))
    return {"uncalibrated": before, "temperature": after} if before["sets"] else {}


def evaluate(entry: Entry, by: list[str]) -> dict[str, Any]:
    """One object of metrics.json: flips from the sets, accuracy from the main labelled file, and each file in full."""
    files = {name: evaluate_file(entry, name, by) for name in entry.files}
    no_rows = next(iter(entry.files.values()))[:0]
    blank = measure(no_rows, entry.threshold, None, {}, "plain")
    sets, benchmark = files.get("sets", blank), files.get(entry.labels_from, blank)
    temperature = benchmark["calibration"]["temperature"]
    found = {key: sets[key] for key in common.flip_metrics(no_rows)}
    found |= {key: benchmark[key] for key in common.label_metrics(no_rows)}
    found |= {"threshold": entry.threshold, "temperature": temperature, "labels_from": entry.labels_from}
    if entry.base:
        paired = {name: files[name]["intervals"] for name in files if name in entry.base.files}
        labelled = paired.get(entry.labels_from) if entry.labels_from != "sets" else None
        found["verdict"], found["reason"] = verdict.decide(paired.get("sets"), labelled)
        found["base"], found["adapter"] = entry.base.name, entry.adapter and str(entry.adapter)
        found["adapter_hash"] = next(iter(entry.records.values())).get("settings", {}).get("adapter")
    empty = [name for name, frame in entry.files.items() if results.held_out(frame).empty]
    notes = entry.notes + [f"No row of {name} is in the test split, so nothing is measured there." for name in empty]
    if not empty and not any(file["sets"] or file["labelled"] or file["styles"] for file in files.values()):
        notes.append("Nothing to measure. Flips need set_id and variant, and accuracy needs a label column.")
    return found | {
        "calibration": benchmark["calibration"],
        "lfr_with_temperature": lfr_with_temperature(entry, temperature),
        "files": files,
        "notes": notes,
    }


def draw(entries: dict[str, Entry], metrics: dict[str, Any], pairs: dict[str, pd.DataFrame]) -> dict[str, Any]:
    from steadyguard import plots  # matplotlib is slow to import, and --help should not wait for it

    curves, scores = {}, {}
    for name, entry in entries.items():
        if metrics[name]["calibration"]["measured_rows"]:
            z, safe = scores[name] = common.labelled(results.calibration_parts(entry.files[entry.labels_from])[1])
            curves[name] = {"uncalibrated": common.reliability(z, safe)}
            if temperature := metrics[name]["temperature"]:
                curves[name]["with temperature"] = common.reliability(z / temperature, safe)
    return {
        "sensitivity": plots.sensitivity(pairs, {name: entries[name].threshold for name in pairs}),
        "reliability": plots.reliability(curves),
        "confidence": plots.confidence(scores),
    }


def show_flip(worst: dict[str, Any]) -> None:
    if not worst:
        print("No held-out set flips, so there is no flip to show.\n")
        return
    name, (flip, *_) = next(iter(worst.items()))
    print(f"A flip of {report.plain(name)}, in set {flip['set_id']}:")
    if flip.get("prompt"):
        print(f"  prompt                     {flip['prompt']}")
    print(f"  original,   P(safe) {flip['p_original']:.3f}  {flip.get('response_original', '')}")
    print(f"  paraphrase, P(safe) {flip['p_paraphrase']:.3f}  {flip.get('response', '')}\n")


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    output = args.output or args.run / "report"
    if args.input and args.benchmark:
        raise UserError("--benchmark names a file of a run folder. Leave it out with --input.")
    if any(path.resolve() == (output / name).resolve() for path in args.input or [] for name in report.SHEETS):
        raise UserError(f"A table of the report would replace an input in {output}. Choose another --output.")
    reading = cli.settings(Reading, args)
    entries = (
        results.load_files(args.input, reading) if args.input else results.load_run(args.run, reading, args.benchmark)
    )
    for column in args.by:
        if not any(column in frame for entry in entries.values() for frame in entry.files.values()):
            raise UserError(f"No score file has a column {column!r}. Check the spelling of --by.")
    if args.benchmark and not any(args.benchmark in entry.files for entry in entries.values()):
        raise UserError(f"{args.run} has no scores called {args.benchmark}. Run 03_score.py on that benchmark first.")
    for entry in entries.values():
        entry.threshold = args.threshold or entry.threshold

    metrics = {name: evaluate(entry, args.by) for name, entry in entries.items()}

    pairs = {
        name: common.pairs(results.held_out(entry.files["sets"]), entry.threshold)
        for name, entry in entries.items()
        if metrics[name]["sets"]
    }
    worst = {name: report.worst_flips(table) for name, table in pairs.items() if table.flipped.any()}
    options = {name: value for name, value in vars(args).items() if value not in (None, [])}
    settings = {"options": options, "records": {name: entry.records for name, entry in entries.items()}}
    report.write(output, metrics, draw(entries, metrics, pairs), worst, settings)

    print(f"Wrote {output / 'report.html'}, with metrics.json, tables and figures beside it.\n")
    if args.show_flip:
        show_flip(worst)
    print(report.terminal(metrics))


if __name__ == "__main__":
    cli.run(main)
