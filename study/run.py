"""Repeat the study behind docs/study.md and results/. It takes hours on two cores, and resumes.

    python -m study.run --publish results

Every task calls the numbered scripts. The search never reads a score from the test split.
"""

import argparse
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import common
from run_all import call
from steadyguard import cli, results
from steadyguard.files import datasets, rows, splits, tables
from steadyguard.paraphrase import LARGE_JUDGE, SMALL_JUDGE, SMALL_MODEL
from study import publish, summary, texts
from study.make_smol_guard import HALF

TOXIC, SMOL = "toxic-bert", "smol-guard"
BENCHMARKS = {
    TOXIC: ["toxigen", "hatecheck", "openai-moderation", "controlled"],
    SMOL: ["beavertails", "hatecheck", "controlled", "sample-styles"],
}
PAPER_2 = [
    *("openai-moderation", "toxicchat", "simplesafetytests", "aegis", "xstest", "harmbench-prompts"),
    *("harmbench-adv-prompts", "saferlhf", "harmbench-responses", "harmbench-adv-responses"),
]
PAPER_RECIPES = ("skew", "mean", "median")
FEWER = "--limit 400"  # training sets for the paper's recipes; all of them would take hours more
SEARCH = [f"--epochs 1 --learning-rate {rate} {FEWER}" for rate in ("2e-4", "4e-5")]


@dataclass(frozen=True)
class Study:
    folder: Path  # holds a run folder for each guard, the paraphrases and the search
    data_dir: Path | None = None

    @property
    def data(self) -> list[object]:
        return ["--data-dir", self.data_dir] if self.data_dir else []

    def flags(self, guard: str) -> list[object]:
        return ["--run", self.folder / guard, "--guard", guard, "--dtype", HALF]

    def paraphrase(self, name: str, originals: Callable[[Path | None], pd.DataFrame]) -> None:
        """Paraphrases are the study's data, so they outlast edits to the code. Delete their folder to draw anew."""
        folder = self.folder / "paraphrases" / name
        if not (folder / "sets.jsonl").exists():
            tables.write(originals(self.data_dir), folder / "originals.jsonl")
            flags = ["--run", folder, "--dtype", HALF]
            call(1, *flags, "--input", folder / "originals.jsonl", "--model", SMALL_MODEL, "--count", 6)
            call(2, *flags, "--judge", SMALL_JUDGE)

    def sets(self, guard: str) -> pd.DataFrame:
        if guard == TOXIC:
            parts = {"comments": datasets.load("comments")}
            parts["toxigen"] = rows.load(self.folder / "paraphrases/toxigen/sets.jsonl")
        else:
            parts = {"responses": rows.load(self.folder / "paraphrases/responses/sets.jsonl")}
            parts["long responses"] = splits.with_sets(texts.anchors(self.data_dir))
        return pd.concat([part.assign(source=name) for name, part in parts.items()], ignore_index=True)

    def score(self, guard: str) -> None:
        folder = self.folder / guard
        tables.write(self.sets(guard), folder / "sets.jsonl")
        files = {}
        for name, frame in texts.benchmarks(self.data_dir).items():
            files[name] = folder / f"{name}.jsonl"
            tables.write(frame, files[name])
        call(3, *self.flags(guard), *self.data, "--benchmark", *(files.get(name, name) for name in BENCHMARKS[guard]))

    def train(self, guard: str, name: str, settings: str, *more: object) -> None:
        """The benchmarks are slow to score, and the test sets are enough to judge the paper's recipes."""
        benchmarks = BENCHMARKS[guard] if name.startswith("steady") else ["none"]
        call(4, *self.flags(guard), "--name", name, "--recipe", *settings.split(), "--benchmark", *benchmarks, *more)

    def searched(self, settings: str) -> Path:
        return self.folder / "search" / settings.replace(" ", "_")

    def trial(self, settings: str) -> dict[str, Any]:
        """Train toxic-bert with these flags of step 4, and measure it on the validation sets."""
        folder, source = self.searched(settings), self.folder / TOXIC / TOXIC / "base"
        base = rows.load(source / "sets.jsonl").query("split == 'validation'").drop(columns="split")
        tables.write(base, folder / "before.jsonl")
        flags, adapter = [*self.flags(TOXIC), "--skip-checks"], folder / "adapter"  # a collapsed guard is a result
        call(4, *flags, "--input", source / "sets.jsonl", "--output", adapter, "--recipe", *settings.split())
        call(3, *flags, "--input", folder / "before.jsonl", "--output", folder / "after.jsonl", "--adapter", adapter)
        before, after = (results.read(folder / f"{name}.jsonl") for name in ("before", "after"))
        found = common.estimates(after, base=before)
        changes = ("flip_rate", "auroc", "unsafe_recall", "false_alarm_rate")
        return {"settings": settings} | {key: round(found[key].change.value, 4) for key in changes}  # type: ignore[union-attr, arg-type]

    def second_paper(self) -> None:
        call(3, *self.flags(SMOL), *self.data, "--benchmark", *PAPER_2)

    def judge(self, name: str, *pairs: str) -> None:
        call(2, "--run", self.folder / SMOL, *self.data, "--dtype", HALF, "--judge", name, "--validate", *pairs)


def tuned(search: pd.DataFrame, recipe: str) -> str:
    """The trial with the fewest flips that keeps recall and false alarms within 3 points; else the nearest to that."""
    trials = search[search.settings.str.startswith(recipe)]
    harm = pd.concat([-trials.unsafe_recall, trials.false_alarm_rate], axis=1).max(axis=1).clip(lower=0.03)
    return trials.assign(harm=harm).sort_values(["harm", "flip_rate"]).settings.iloc[0]


def in_parallel(*tasks: tuple[Any, ...]) -> list[Any]:
    """Two single-threaded processes use two cores better than one process with two threads."""
    with ProcessPoolExecutor(2, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        return [future.result() for future in [pool.submit(*task) for task in tasks]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--run", type=Path, default=Path("runs/study"))
    parser.add_argument("--data-dir", type=Path, help="a folder with copies of the data sets")
    parser.add_argument("--publish", type=Path, metavar="DIR", help="copy the scores here, without their text")
    parser.add_argument("--extras", action="store_true", help="also score the judges, and the second paper's data")
    args = parser.parse_args()
    study, output = Study(args.run, args.data_dir), args.publish or args.run / "results"

    in_parallel((study.paraphrase, "responses", texts.responses), (study.paraphrase, "toxigen", texts.toxigen))
    in_parallel((study.score, SMOL), (study.score, TOXIC))
    trials = [(study.trial, f"{recipe} {settings}") for recipe in PAPER_RECIPES for settings in SEARCH]
    finals = [(study.train, SMOL, "steady", "steady"), (study.train, TOXIC, "steady", "steady")]
    finals += [(study.train, TOXIC, f"steady-seed{seed}", f"steady --seed {seed}") for seed in (1, 2)]
    finals += [(study.train, TOXIC, recipe, f"{recipe} {FEWER}") for recipe in PAPER_RECIPES]
    search = pd.DataFrame(in_parallel(*finals, *trials)[len(finals) :])
    best = {f"{recipe}-tuned": tuned(search, recipe) for recipe in PAPER_RECIPES}
    reuse = {name: ["--output", study.searched(settings) / "adapter"] for name, settings in best.items()}
    in_parallel(*((study.train, TOXIC, name, settings, *reuse[name]) for name, settings in best.items()))
    if args.extras:
        in_parallel((study.second_paper,), (study.judge, SMALL_JUDGE), (study.judge, LARGE_JUDGE, "stsb"))

    for guard in BENCHMARKS:
        publish.publish(args.run / guard, output)
    tables.write(search, output / "search.csv")
    summary.summarise(output)


if __name__ == "__main__":
    cli.run(main)
