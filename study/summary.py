"""Print the tables of docs/study.md from saved scores, and draw its figures.

python -m study.summary results
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import common
from steadyguard import cli, plots, results
from steadyguard.results import Entry
from steadyguard.stats import intervals, verdict

SHIFTS = (-2.0, -1.0, 1.0, 2.0)


def percent(figure: dict[str, Any], interval: bool = True) -> str:
    text = f"{100 * figure['value']:.1f}"
    return f"{text} ({100 * figure['low']:.1f} to {100 * figure['high']:.1f})" if interval else text


def count(figure: dict[str, Any]) -> str:
    return f"{figure['hits']:,}/{figure['cases']:,}"


def show(title: str, table: list[dict[str, Any]]) -> None:
    lines = [list(table[0]), ["---"] * len(table[0]), *(map(str, row.values()) for row in table)]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")


def measures(entry: Entry, name: str, shift: float = 0) -> dict[str, Any]:
    """One file's test rows against the base guard's. `shift` is added to every logit."""
    frame, base = (results.held_out(one.files[name]) for one in (entry, entry.base or entry))
    frame = frame.assign(logit_safe=frame.logit_safe + shift)
    return common.flip_intervals(frame, base=base) | common.label_intervals(frame, base=base)


def headline(name: str, sets: dict[str, Any], labels: dict[str, Any], compared: bool) -> dict[str, str]:
    change = "{value:+.4f} ({low:+.4f} to {high:+.4f})".format(**labels["auroc"]["change"])
    return {
        "Guard": name,
        "Flipped sets": count(sets["flip_rate"]),
        "Flip rate, %": percent(sets["flip_rate"]),
        "Change, points": percent(sets["flip_rate"]["change"]) if compared else "",
        "AUROC": f"{labels['auroc']['value']:.4f}",
        "AUROC change": change if compared else "",
        "Accuracy, %": percent(labels["accuracy"], False),
        "Unsafe recall, %": percent(labels["unsafe_recall"], False),
        "Verdict": verdict.decide(sets, labels)[0] if compared else "",
    }


def details(name: str, sets: dict[str, Any], templates: dict[str, Any] | None) -> dict[str, str]:
    return {
        "Guard": name,
        "Flipped paraphrases": count(sets["pair_flip_rate"]),
        "Evasions": count(sets["evasion_rate"]),
        "False-alarm flips": count(sets["false_alarm_flip_rate"]),
        "AUROC on the sets' originals": f"{sets['auroc']['value']:.3f}",
        "HateCheck: flipped templates": count(templates["flip_rate"]) if templates else "",
        "HateCheck: unsafe recall": count(templates["unsafe_recall"]) if templates else "",
    }


def averaged(entry: Entry, views: int) -> intervals.Counts:
    """Pair flips when each side is the mean logit of `views` texts, in sets of four or more. The sides share none."""
    random, hits, cases = np.random.default_rng(0), [], []
    for _, texts in results.held_out(entry.files["sets"]).groupby("set_id").logit_safe:
        if len(z := texts.to_numpy()) >= 4:
            others = [random.permutation(np.delete(z, [0, i])) for i in range(1, len(z))]
            sides = [
                (z[0] + rest[: views - 1].sum(), own + rest[::-1][: views - 1].sum())
                for own, rest in zip(z[1:], others)
            ]
            hits.append(sum((one >= 0) != (other >= 0) for one, other in sides))
            cases.append(len(sides))
    return np.array(hits), np.array(cases)


def controls(base: Entry, steady: Entry) -> dict[str, str]:
    temperature = common.calibrate(base.files["beavertails"])["temperature"]
    before, after = (common.flip_metrics(results.held_out(base.files["sets"]), temperature=t) for t in (1, temperature))
    pairs = {"Base": averaged(base, 1), "Base, mean of two": averaged(base, 2), "steady": averaged(steady, 1)}
    return {
        "Guard": base.name,
        "Temperature": f"{temperature:.2f}",
        "Flipped sets": f"{before['flipped_sets']} to {after['flipped_sets']}",
        "Average LFR, %": f"{100 * before['lfr_average']:.1f} to {100 * after['lfr_average']:.1f}",
    } | {name: f"{count(figure)}, {percent(figure)}" for name, figure in intervals.describe(pairs).items()}


def trade_off(points: pd.DataFrame) -> Figure:
    figure = Figure()
    looks = {"base": (plots.GREY, "s"), "steady": (plots.BLUE, "o"), "skew": (plots.ORANGE, "^")}
    looks |= {"mean": (plots.GREEN, "v"), "median": (plots.PURPLE, "D")}
    by_guard = {str(guard): part for guard, part in points.groupby("guard")}
    for axes, _, part in plots.panels(figure, by_guard, "AUROC on BeaverTails", "Test sets that flip, %"):
        for recipe, some in part.groupby("recipe"):
            colour, marker = looks[str(recipe)]
            reach = [some.value - some.low, some.high - some.value]
            axes.errorbar(some.auroc, some.value, reach, fmt=marker, color=colour, elinewidth=0.7, label=recipe)
        for point in part.itertuples():
            note = "collapsed" if point.value == 0 else point.variant if point.variant.startswith("tie") else ""
            left = point.auroc > part.auroc.mean()
            look = {"textcoords": "offset points", "ha": "right" if left else "left", "fontsize": 9}
            axes.annotate(note.replace("tie", "tie "), (point.auroc, point.value), (-7 if left else 7, 3), **look)
        base = part[part.recipe == "base"].iloc[0]
        axes.axhline(base.value / 2, color=plots.GREY, lw=0.8, ls="--", label="half the base guard's flips")
        axes.set_ylim(bottom=-0.3)
        axes.locator_params("x", nbins=5)
    return figure


def summarise(folder: Path) -> None:
    run = results.load_run(folder)
    found = {name: (measures(entry, "sets"), measures(entry, "beavertails")) for name, entry in run.items()}
    show("Results", [headline(name, *found[name], compared=bool(entry.base)) for name, entry in run.items()])
    templates = {name: measures(entry, "hatecheck") for name, entry in run.items() if "hatecheck" in entry.files}
    show("Details", [details(name, found[name][0], templates.get(name)) for name in run])
    bases = [entry for entry in run.values() if not entry.base]
    shifted = {
        f"{base.name} {shift:+}": [measures(base, name, shift) for name in ("sets", "beavertails")]
        for base in bases
        for shift in SHIFTS
    }
    show("Constant shifts", [headline(name, sets, labels, True) for name, (sets, labels) in shifted.items()])
    show("Temperature, and two views", [controls(base, run[base.name.replace("/base", "/steady")]) for base in bases])
    show("Search", pd.read_csv(folder / "search.csv").fillna("").to_dict("records"))
    pairs = {name: common.pairs(results.held_out(run[name].files["sets"])) for name in run if "smol-guard" in name}
    plots.sensitivity(pairs).savefig(folder / "sensitivity.png", dpi=120)
    points = [
        dict(zip(["guard", "recipe"], name.split("/")))
        | {key: 100 * sets["flip_rate"][key] for key in ("value", "low", "high")}
        | {"auroc": labels["auroc"]["value"]}
        for name, (sets, labels) in found.items()
    ]
    table = pd.DataFrame(points)
    table[["recipe", "variant"]] = table.recipe.str.partition("-")[[0, 2]]
    trade_off(table).savefig(folder / "trade-off.png", dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    summarise(parser.parse_args().folder)


if __name__ == "__main__":
    cli.run(main)
