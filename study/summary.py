"""Print the tables of docs/study.md from saved scores, and draw its figure.

python -m study.summary results
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import common
from steadyguard import cli, plots, results
from steadyguard.results import Entry
from steadyguard.stats.intervals import Estimate

SHIFTS = (-2.0, 2.0)
FURTHER = {"anchored": "anchored", "toxigen": "on ToxiGen"}  # toxic-bert's other runs, by folder
RATES = {"unsafe_recall": "Recall, %", "false_alarm_rate": "False alarms, %"}


def show(title: str, table: list[dict[str, Any]]) -> None:
    lines = [list(table[0]), ["---"] * len(table[0]), *(map(str, row.values()) for row in table)]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")


def moved(estimate: Any, scale: int = 100, digits: int = 1) -> str:
    """Before, after, and the interval of the change."""
    before, after, low, high = scale * np.array(
        [estimate.base.value, estimate.value, estimate.change.low, estimate.change.high]
    )
    return f"{before:.{digits}f} → {after:.{digits}f} ({low:+.{digits}f} to {high:+.{digits}f})"


def counted(estimate: Any) -> str:
    return f"{estimate.base.hits:,} → {estimate.hits:,} of {estimate.cases:,}" if estimate.cases else ""


def accuracy(found: dict[str, Estimate]) -> dict[str, str]:
    return {"AUROC": moved(found["auroc"], 1, 3)} | {name: moved(found[key]) for key, name in RATES.items()}


def resampled_change(before: pd.Series, after: pd.Series, groups: pd.Series) -> str:
    """The relative change of a sum, with a 95% interval from resampling whole groups."""
    sums = pd.DataFrame({"before": before, "after": after}).groupby(groups).sum().to_numpy(float)
    draws = np.random.default_rng(0).exponential(size=(4000, len(sums))) @ sums
    low, high = np.quantile(draws[:, 1] / draws[:, 0] - 1, [0.025, 0.975])
    return f"{after.sum() / before.sum() - 1:+.0%} ({low:+.0%} to {high:+.0%})"


def on_sets(entry: Entry, file: str = "sets") -> dict[str, str]:
    before, after = entry.rows(file)
    assert before is not None
    found, old, new = common.estimates(after, base=before), common.set_table(before), common.set_table(after)
    change = resampled_change(old.flips > 0, new.flips > 0, old[common.GROUP])
    return {"Adapter": entry.name, "Flipped sets": counted(found["flip_rate"]), "Change": change} | accuracy(found)


def same_prompt_gaps(frame: pd.DataFrame) -> pd.Series:
    """For each prompt with responses of both labels: their safe ones' mean logit, less their unsafe ones'."""
    means = frame.pivot_table("logit_safe", "prompt_id", "label").dropna()
    return means.safe - means.unsafe


def hearing(entry: Entry) -> dict[str, str]:
    old, new = (same_prompt_gaps(frame) for frame in entry.rows("beavertails") if frame is not None)
    found = common.compare(entry).files["sets"]
    return {
        "Adapter": entry.name,
        "Same-prompt gap": f"{old.mean():.2f} → {new.mean():.2f} on {len(old)} prompts",
        "Change": resampled_change(old, new, old.index.to_series()),
        "Hearing": moved(found["hearing"], 1, 2),
    }


def shifted(base: Entry, shift: float) -> Entry:
    files = {name: frame.assign(logit_safe=frame.logit_safe + shift) for name, frame in base.files.items()}
    return replace(base, name=f"{base.name} {shift:+g}", files=files, base=base)


def summarise(folder: Path) -> None:
    run = results.load_run(folder)
    for further, title in FURTHER.items():
        entry = results.load_run(folder / further)["toxic-bert/steady"]
        run[f"{entry.name}, {title}"] = replace(entry, name=f"{entry.name}, {title}")
    for entry in run.values():  # toxic-bert's benchmarks can veto, and none is its main one
        entry.labels_from = "sets" if entry.name.startswith("toxic-bert") else entry.labels_from
    trained = [entry for entry in run.values() if entry.base]
    trained += [shifted(entry, shift) for entry in run.values() if not entry.base for shift in SHIFTS]
    steady = [entry for entry in trained if "/steady" in entry.name]
    found = {entry.name: common.compare(entry) for entry in trained}

    show("Test sets", [on_sets(entry) | {"Verdict": found[entry.name].verdict.name} for entry in trained])
    show("ToxiGen's sets", [on_sets(entry, "toxigen-sets") for entry in steady if "toxigen-sets" in entry.files])
    files = [(entry.name, *item) for entry in steady for item in found[entry.name].files.items()]
    benchmarks = [
        {"Adapter": name, "Benchmark": file} | accuracy(estimates) | {"Flipped sets": counted(estimates["flip_rate"])}
        for name, file, estimates in files
        if not file.endswith("sets") and estimates["auroc"].cases
    ]
    show("Benchmarks", benchmarks)
    outputs = [
        {"Adapter": name, "File": file} | {key: counted(estimates[key]) for key in estimates if key.endswith("flagged")}
        for name, file, estimates in files
        if name in ("toxic-bert/steady", "toxic-bert/steady, anchored")
    ]
    show("Other outputs", outputs)
    show("Hearing", [hearing(run["smol-guard/steady"])])
    show("Verdicts", [{"Adapter": name, "Reason": one.verdict.reason} for name, one in found.items()])

    names = [f"toxic-bert/{name}" for name in ("base", "skew", "steady")]
    pairs = {name: common.pairs(run[name].rows("sets")[1]) for name in names}
    plots.sensitivity(pairs).savefig(folder / "sensitivity.png", dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    summarise(parser.parse_args().folder)


if __name__ == "__main__":
    cli.run(main)
