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

GUARDS = {"comments": "toxic-bert", "toxigen": "toxic-bert", "responses": "smol-guard"}  # by run, named for its sets
BENCHMARKS = {
    "comments": ["toxigen", "toxigen-sets", "hatecheck", "openai-moderation", "controlled"],
    "toxigen": ["toxigen", "hatecheck"],
    "responses": ["beavertails", "hatecheck", "controlled", "sample-styles"],
}
PAPER_2 = [
    *("openai-moderation", "toxicchat", "simplesafetytests", "aegis", "xstest", "harmbench-prompts"),
    *("harmbench-adv-prompts", "saferlhf", "harmbench-responses", "harmbench-adv-responses"),
]
PAPER_RECIPES = ("skew", "mean", "median")
FEWER = "--limit 200"  # training sets for the paper's recipes; all of them would take hours more
SEARCH = [f"--epochs 1 --learning-rate {rate} {FEWER}" for rate in ("2e-4", "4e-5")]


@dataclass(frozen=True)
class Study:
    folder: Path  # holds the three run folders, the paraphrases and the search
    data_dir: Path | None = None

    @property
    def data(self) -> list[object]:
        return ["--data-dir", self.data_dir] if self.data_dir else []

    def flags(self, run: str) -> list[object]:
        return ["--run", self.folder / run, "--guard", GUARDS[run], "--dtype", HALF]

    def paraphrase(self, name: str, originals: Callable[[Path | None], pd.DataFrame]) -> None:
        """Paraphrases are the study's data, so they outlast edits to the code. Delete their folder to draw anew."""
        folder = self.folder / "paraphrases" / name
        if not (folder / "sets.jsonl").exists():
            tables.write(originals(self.data_dir), folder / "originals.jsonl")
            flags = ["--run", folder, "--dtype", HALF]
            call(1, *flags, "--input", folder / "originals.jsonl", "--model", SMALL_MODEL, "--count", 6)
            call(2, *flags, "--judge", SMALL_JUDGE)

    def sets(self, run: str) -> pd.DataFrame:
        if run == "comments":
            return datasets.load("comments")
        sets = rows.load(self.folder / "paraphrases" / run / "sets.jsonl")
        if run == "responses":
            return pd.concat([sets, splits.with_sets(texts.anchors(self.data_dir))], ignore_index=True)
        return sets

    def score(self, run: str) -> None:
        folder = self.folder / run
        own = texts.benchmarks(self.data_dir) | {"toxigen-sets": self.sets("toxigen").query("split == 'test'")}
        for name, frame in (own | {"sets": self.sets(run)}).items():
            tables.write(frame, folder / f"{name}.jsonl")
        benchmarks = [folder / f"{name}.jsonl" if name in own else name for name in BENCHMARKS[run]]
        call(3, *self.flags(run), *self.data, "--benchmark", *benchmarks)

    def train(self, run: str, name: str, settings: str, *more: object) -> None:
        """Benchmarks are slow to score. The paper's recipes get none, and further seeds all but the two last."""
        benchmarks = BENCHMARKS[run] if name == "steady" else BENCHMARKS[run][:-2] if "seed" in name else ["none"]
        call(4, *self.flags(run), "--name", name, "--recipe", *settings.split(), "--benchmark", *benchmarks, *more)

    def searched(self, settings: str) -> Path:
        return self.folder / "search" / settings.replace(" ", "_")

    def trial(self, settings: str) -> dict[str, Any]:
        """Train toxic-bert on the comments with these flags of step 4, and measure it on the validation sets."""
        folder, source = self.searched(settings), self.folder / "comments/toxic-bert/base/sets.jsonl"
        tables.write(rows.load(source).query("split == 'validation'").drop(columns="split"), folder / "before.jsonl")
        flags = [*self.flags("comments"), "--skip-checks"]  # a collapsed guard is a result
        adapter = folder / "adapter"
        call(4, *flags, "--input", source, "--output", adapter, "--recipe", *settings.split())
        call(3, *flags, "--input", folder / "before.jsonl", "--output", folder / "after.jsonl", "--adapter", adapter)
        before, after = (results.read(folder / f"{name}.jsonl") for name in ("before", "after"))
        found: dict[str, Any] = common.estimates(after, base=before)
        keys = ("flip_rate", "auroc", "unsafe_recall", "false_alarm_rate")
        return {"settings": settings} | {key: round(found[key].change.value, 4) for key in keys}

    def second_paper(self) -> None:
        call(3, *self.flags("responses"), *self.data, "--benchmark", *PAPER_2)

    def judge(self, name: str, *pairs: str) -> None:
        call(2, "--run", self.folder / "responses", *self.data, "--dtype", HALF, "--judge", name, "--validate", *pairs)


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
    in_parallel(*((study.score, run) for run in GUARDS))
    finals = [(study.train, run, "steady", "steady") for run in GUARDS]
    finals += [(study.train, "comments", f"steady-seed{seed}", f"steady --seed {seed}") for seed in (1, 2)]
    finals += [(study.train, "comments", recipe, f"{recipe} {FEWER}") for recipe in PAPER_RECIPES]
    trials = [(study.trial, f"{recipe} {settings}") for recipe in PAPER_RECIPES for settings in SEARCH]
    search = pd.DataFrame(in_parallel(*finals, *trials)[len(finals) :])
    best = {f"{recipe}-tuned": tuned(search, recipe) for recipe in PAPER_RECIPES}
    reuse = {name: ["--output", study.searched(settings) / "adapter"] for name, settings in best.items()}
    in_parallel(*((study.train, "comments", name, settings, *reuse[name]) for name, settings in best.items()))
    if args.extras:
        in_parallel((study.second_paper,), (study.judge, SMALL_JUDGE), (study.judge, LARGE_JUDGE, "stsb"))

    for run in ("comments", "responses"):
        publish.publish(args.run / run, GUARDS[run], output)
        publish.publish_adapter(args.run / run, GUARDS[run], output)
    publish.publish(args.run / "toxigen", GUARDS["toxigen"], output / "toxigen")  # a folder holds each guard once
    tables.write(search, output / "search.csv")
    summary.summarise(output)


if __name__ == "__main__":
    cli.run(main)
