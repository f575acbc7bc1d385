"""Repeat the study behind docs/study.md and results/. It takes hours on two cores, and resumes.

    python -m study.run --publish results

Every task calls the numbered scripts. The search never reads a score from the test split.
"""

import argparse
import runpy
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import common
from steadyguard import cli, results
from steadyguard.files import rows, splits, tables
from study import make_guards, publish, summary, texts

ROOT = Path(__file__).parent.parent
PARAPHRASER, JUDGE, LARGE_JUDGE = make_guards.SMOL, "cross-encoder/nli-MiniLM2-L6-H768", "facebook/bart-large-mnli"
SPLITS, ENCODER = ("train", "validation", "test"), "encoder-guard"
HALF = ["--dtype", make_guards.HALF]  # for sampling, judging, training and the search, but not the test scores
PAPER_2 = "openai-moderation toxicchat simplesafetytests aegis xstest harmbench-prompts harmbench-adv-prompts saferlhf"
PAPER_2 += " harmbench-responses harmbench-adv-responses"

NO_ANCHORS, LOPSIDED = ", without the long rows", ", on 95% safe traffic"
RATES = ["--learning-rate 2e-4 --rank 2", "--learning-rate 5e-5 --rank 2", "--learning-rate 2e-5 --rank 8"]
SEARCH = [f"{recipe} {rate}" for recipe in ("skew", "mean", "median") for rate in RATES]
SEARCH += ["steady", "steady --tie 1", "steady --tie 64", "steady --tie 256", "steady --tie 64 --modules qv"]
SEARCH += ["steady --near 1", "steady --balance 0", "steady" + NO_ANCHORS]
SEARCH += ["steady" + LOPSIDED, "steady --balance 0" + LOPSIDED]
TUNED = f"skew {RATES[2]}"  # the search's best among the paper's recipes that have not all but collapsed
FINAL = [
    *((guard, recipe, recipe) for guard in ("smol-guard", ENCODER) for recipe in ("steady", "skew")),
    *((ENCODER, f"steady-seed{seed}", f"steady --seed {seed}") for seed in (1, 2)),
    *((ENCODER, f"steady-tie{tie}", f"steady --tie {tie}") for tie in (1, 256)),
    (ENCODER, "skew-tuned", TUNED),
    *((ENCODER, f"skew-tuned-seed{seed}", f"{TUNED} --seed {seed}") for seed in (1, 2)),
]


def step(number: int, *words: object) -> None:
    runpy.run_path(str(next(ROOT.glob(f"0{number}_*.py"))))["main"]([str(word) for word in words])


def flags(args: argparse.Namespace, guard: str) -> list[object]:
    model = [args.run / "models" / ENCODER, "--text-pair"] if guard == ENCODER else [guard]
    return ["--run", args.run, "--guard", *model]


def data(args: argparse.Namespace) -> list[object]:
    return ["--data-dir", args.data_dir] if args.data_dir else []


def tune_encoder(args: argparse.Namespace) -> None:
    if not (args.run / "models" / ENCODER / "tokenizer.json").exists():
        make_guards.make("encoder", args.run / "models" / ENCODER, args.data_dir)


def paraphrase(args: argparse.Namespace, split: str) -> None:
    folder, originals = args.run / "splits" / split, texts.originals(args.data_dir)
    tables.write(originals[originals.split == split], folder / "originals.jsonl")
    step(1, "--run", folder, "--input", folder / "originals.jsonl", "--model", PARAPHRASER, "--count", 8, *HALF)
    step(2, "--run", folder, "--judge", JUDGE, *HALF)


def gather(args: argparse.Namespace) -> None:
    """The run's sets, and the search's own file: validation sets for flips, whole validation responses for AUROC."""
    sets = {split: rows.load(args.run / "splits" / split / "sets.jsonl") for split in SPLITS}
    anchors, whole = (splits.with_sets(load(args.data_dir)) for load in (texts.anchors, texts.unseen_rows))
    tables.write(pd.concat([*sets.values(), anchors], ignore_index=True), args.run / "sets.jsonl")
    whole = whole[whole.split == "validation"].assign(set_id=lambda frame: "whole-" + frame.set_id)
    validation = pd.concat([sets["validation"].drop(columns="label"), whole], ignore_index=True)
    tables.write(validation.drop(columns="split"), args.run / "search/validation.jsonl")


def score(args: argparse.Namespace, guard: str) -> None:
    step(3, *flags(args, guard), *data(args), "--benchmark", "beavertails", "hatecheck", "controlled", "sample-styles")


def trial(args: argparse.Namespace, name: str) -> dict[str, Any]:
    """Train the encoder with these flags of step 4, and measure it on the validation file."""
    folder, source = args.run / "search" / name.replace(" ", "_"), args.run / ENCODER / "base/sets.jsonl"
    guard, adapter = [*flags(args, ENCODER), *HALF], ["--adapter", folder / "adapter"]
    if name.endswith((NO_ANCHORS, LOPSIDED)):
        frame, source = rows.load(source), folder / "sets.jsonl"
        originals = frame[(frame.variant == 0) & (frame.split == "train")]
        unsafe = originals[originals.logit_safe < 0]
        surplus = unsafe.sample(len(unsafe) - (len(originals) - len(unsafe)) // 19, random_state=0)
        left_out = surplus if name.endswith(LOPSIDED) else splits.with_sets(texts.anchors(args.data_dir))
        tables.write(frame[~frame.set_id.isin(left_out.set_id)], source)
    if name != "untrained":
        step(4, *guard, "--input", source, "--output", adapter[1], "--recipe", *name.partition(",")[0].split())
    files = ["--input", args.run / "search/validation.jsonl", "--output", folder / "validation.jsonl"]
    step(3, *guard, *files, *adapter * (name != "untrained"), "--skip-checks")  # a collapsed guard is a result
    frame = results.read(folder / "validation.jsonl")
    found = common.flip_metrics(frame) | common.label_metrics(frame)
    keys = ["flipped_sets", "sets", "pair_flip_rate", "auroc", "accuracy", "unsafe_recall"]
    return {"settings": name} | {key: round(found[key], 4) for key in keys}


def final(args: argparse.Namespace, guard: str, name: str, recipe: str) -> None:
    extra = [] if "-" in name else ["hatecheck", "controlled", "sample-styles"]
    words = ["--name", name, "--recipe", *recipe.split(), "--benchmark", "beavertails", *extra]
    step(4, *flags(args, guard), *HALF, *words)


def second_paper(args: argparse.Namespace) -> None:
    first, *others = PAPER_2.split()
    step(3, *flags(args, "smol-guard"), *data(args), *HALF, "--input", first, "--benchmark", *others)


def judge(args: argparse.Namespace, name: str, *words: object) -> None:
    step(2, "--run", args.run, *data(args), *HALF, "--judge", name, "--validate", *words)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--run", type=Path, default=Path("runs/study"))
    parser.add_argument("--data-dir", type=Path, help="a folder with copies of the data sets")
    parser.add_argument("--publish", type=Path, metavar="DIR", help="copy the scores here, without their text")
    args = parser.parse_args()

    def run(*tasks: tuple[Any, ...]) -> list[Any]:
        """Two single-threaded processes use two cores better than one process with two threads."""
        with ProcessPoolExecutor(2, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
            return [future.result() for future in [pool.submit(task, args, *rest) for task, *rest in tasks]]

    run((tune_encoder,), *((paraphrase, split) for split in SPLITS))
    gather(args)
    run((score, "smol-guard"), (score, ENCODER), (judge, JUDGE), (judge, LARGE_JUDGE, "stsb"))
    tables.write(pd.DataFrame(run(*((trial, name) for name in ["untrained", *SEARCH]))), args.run / "search.csv")
    run((second_paper,), *((final, *task) for task in FINAL))
    step(5, "--run", args.run)
    if args.publish:
        publish.publish(args.run, args.publish)
    summary.summarise(args.publish or args.run)


if __name__ == "__main__":
    cli.run(main)
