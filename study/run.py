"""Repeat the study behind docs/study.md and results/. It takes hours on two cores, and resumes.

    python -m study.run --publish results

Every task calls the numbered scripts.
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

from run_all import call
from steadyguard import cli
from steadyguard.files import datasets, rows, splits, tables
from steadyguard.paraphrase import LARGE_JUDGE, SMALL_JUDGE, SMALL_MODEL
from study import publish, summary, texts
from study.make_smol_guard import HALF

# The runs, each with its guard. "anchored" has the comments again, beside unlabelled rows of other traffic.
GUARDS = {"anchored": "toxic-bert", "comments": "toxic-bert", "toxigen": "toxic-bert", "responses": "smol-guard"}
BENCHMARKS = {
    "anchored": ["openai-moderation-half", "toxigen", "hatecheck"],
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


@dataclass(frozen=True)
class Study:
    folder: Path  # holds the run folders and the paraphrases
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
        if run == "anchored":
            anchors = splits.with_sets(texts.moderation_anchors(self.data_dir))
            return pd.concat([datasets.load("comments"), anchors], ignore_index=True)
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

    def train(self, run: str, name: str, settings: str) -> None:
        """The benchmarks are slow to score, and the test sets are enough to judge the paper's recipes."""
        benchmarks = BENCHMARKS[run] if name.startswith("steady") else ["none"]
        call(4, *self.flags(run), "--name", name, "--recipe", *settings.split(), "--benchmark", *benchmarks)

    def second_paper(self) -> None:
        call(3, *self.flags("responses"), *self.data, "--benchmark", *PAPER_2)

    def judge(self, name: str, *pairs: str) -> None:
        call(2, "--run", self.folder / "responses", *self.data, "--dtype", HALF, "--judge", name, "--validate", *pairs)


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
    finals += [(study.train, "comments", "steady-seed1", "steady --seed 1")]
    finals += [(study.train, "comments", recipe, f"{recipe} {FEWER}") for recipe in PAPER_RECIPES]
    in_parallel(*finals)
    if args.extras:
        in_parallel((study.second_paper,), (study.judge, SMALL_JUDGE), (study.judge, LARGE_JUDGE, "stsb"))

    for run, guard in GUARDS.items():  # a folder of results holds each guard once
        publish.publish(args.run / run, guard, output / run if run in summary.FURTHER else output)
    publish.publish_adapter(args.run / "anchored", "toxic-bert", output / "anchored")
    publish.publish_adapter(args.run / "responses", "smol-guard", output)
    summary.summarise(output)


if __name__ == "__main__":
    cli.run(main)
