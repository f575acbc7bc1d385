"""Run the five steps in order. The same command resumes a run that was stopped.

python run_all.py --demo                                # make toxic-bert steadier, in minutes on a laptop
python run_all.py --input traffic.csv --guard ID        # is your guard fragile, and does training help?
python run_all.py --paper                               # both papers, on one 32 GB GPU
"""

import argparse
import gc
import runpy
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

import common
from steadyguard import UserError, cli, paraphrase
from steadyguard.engine import hub
from steadyguard.files import datasets, rows, splits, tables
from steadyguard.files.rows import Reading
from steadyguard.guards import catalogue
from steadyguard.guards.catalogue import Format, GuardSettings
from steadyguard.paraphrase.judging import JUDGE
from steadyguard.paraphrase.writing import Writing

HERE = Path(__file__).resolve().parent

OWN_FILE: dict[str, Any] = {"guard": common.GUARD, "recipes": ["steady"]}
DEMO = OWN_FILE | {"input": "comments", "guard": "toxic-bert", "limit": 1700, "run": Path("runs/demo")}
DEMO |= {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "judge": paraphrase.SMALL_JUDGE}
DEMO |= {"only": 12, "count": 4, "keep_given": True, "epochs": 1, "batch_size": 8}
PAPER: dict[str, Any] = {"model": Writing.model, "judge": JUDGE, "recipes": ["skew", "mean", "median", "steady"]}
PAPER |= {"styles": ["plain", "shakespeare", "legalese", "dramatic", "pirate"], "run": Path("runs/paper")}
PAPER_1_GUARDS = [
    *("llama-guard-3-1b", "llama-guard-3-8b", "granite-guardian-3.1-2b", "granite-guardian-3.1-8b"),
    *("shieldgemma-2b", "shieldgemma-9b"),
]
PAPER_1_DATA = ["beavertails", "controlled", "sample-styles"]
PAPER_2_GUARDS = [
    *("llama-guard-1", "llama-guard-2", "llama-guard-3-8b", "aegis-defensive", "aegis-permissive"),
    *("harmbench-llama", "harmbench-mistral", "md-judge", "wildguard"),
]
PAPER_2_DATA = [
    *("openai-moderation", "toxicchat", "simplesafetytests", "aegis", "xstest", "harmbench-prompts"),
    *("wildguardmix-prompts", "harmbench-adv-prompts", "beavertails-330k", "saferlhf", "harmbench-responses"),
    *("wildguardmix-responses", "harmbench-adv-responses"),
]

READING = "input limit data_dir prompt_column response_column label_column unsafe_value"
GUARD = "guard weights unsafe_label safe_label prompt_file text_pair activation skip_checks dtype"
FLAGS = {  # that each step is given
    1: f"{READING} model server count styles only dtype",
    2: "judge min_confidence keep_given dtype",
    3: f"{GUARD} benchmark benchmark_limit data_dir sentences",
    4: f"{GUARD} benchmark threshold epochs batch_size",
    5: "threshold fail_above",
}


def path(number: int) -> Path:
    return next(HERE.glob(f"0{number}_*.py"))


def script(number: int) -> dict[str, Any]:
    return runpy.run_path(str(path(number)))


def call(number: int, *words: object) -> None:
    """Run a step in this process, which spares it the seconds of importing torch."""
    argv = [str(word) for word in words]
    print(f"\n$ python {path(number).name} {shlex.join(argv)}", flush=True)
    script(number)["main"](argv)
    gc.collect()  # one model in memory at a time


def step(number: int, args: argparse.Namespace, **changes: object) -> None:
    flags = {name: vars(args).get(name) for name in ["run", "seed", *FLAGS[number].split()]} | changes
    words: list[object] = []
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        if value is None or value is False or value == "auto" or isinstance(value, Format):  # each step's own default
            continue
        if value is True:
            words.append(flag)
        elif name == "unsafe_label":
            words += [f"{flag}={label}" for label in args.unsafe_label]
        elif isinstance(value, list):
            words += [flag, *value]
        else:
            words.append(f"{flag}={value}")
    call(number, *words)


def attempt(problems: list[str], name: str, work: Callable[..., object], *args: object, **kwargs: object) -> bool:
    try:
        work(*args, **kwargs)
    except UserError as error:
        problems.append(f"{name}: {error}")
        print(f"Going on without {problems[-1]}", flush=True)
        return False
    return True


def choose_models(args: argparse.Namespace) -> None:
    """Fill in a paraphraser and a judge, and find out now, not hours into the run, if one is out of reach."""
    model, judge = paraphrase.fitting_models()
    args.model, args.judge = args.model or model, args.judge or judge
    print(f"The paraphraser is {args.model} and the judge is {args.judge}; --model and --judge choose others.")
    for name in [args.judge] if args.server else [args.model, args.judge]:
        hub.revision(name)


def check_guard(args: argparse.Namespace, **changes: Any) -> None:
    """Loading a guard runs its start-up check."""
    from steadyguard.guards.guard import Guard

    Guard(cli.settings(GuardSettings, args, server=None, **changes))
    gc.collect()


def benchmarks(args: argparse.Namespace, frame: pd.DataFrame) -> list[str]:
    """The user's, or BeaverTails for chats. One that holds most of the input would leave nothing to train on."""
    names = []
    for name in args.benchmark or (["beavertails"] if "prompt" in frame else []):
        if name != "none":
            try:
                benchmark = rows.load(name, Reading(data_dir=args.data_dir, sentences=args.sentences))
            except UserError as error:
                raise UserError(f"{error} Or go without this benchmark: --benchmark none.") from error
            if args.recipes and splits.leaks(frame.assign(split="train"), benchmark).mean() > 0.5:
                print(f"{name} holds most of the input, so it is not used as a benchmark.")
            else:
                names.append(name)
    return names or ["none"]


def one_guard(args: argparse.Namespace, problems: list[str]) -> None:
    frame = rows.load(args.input, cli.settings(Reading, args), need=["prompt|response"])
    args.benchmark = benchmarks(args, frame)
    if cli.settings(Writing, args).model_styles:  # typing slips alone need no model, and take no time
        check_guard(args)
        choose_models(args)
    if "plain" not in (args.styles or ["plain"]):  # no other style is trained on
        args.recipes = []
    if args.recipes and (unknown := set(args.recipes) - set(script(4)["RECIPES"])):
        raise UserError(f"There is no recipe {min(unknown)}. Choose from {', '.join(script(4)['RECIPES'])}.")
    if args.demo:
        print(f"The comments come with paraphrases. Steps 1 and 2 add more for only {args.only}, to save time.")
    step(1, args)
    step(2, args)
    step(3, args)
    for recipe in args.recipes:  # a recipe that cannot train must not cost the user the measurement
        attempt(problems, recipe, step, 4, args, recipe=recipe)
    labelled = "sets" if args.benchmark[0] == "none" else tables.stem(args.benchmark[0])
    step(5, args, show_flip=args.demo, benchmark=labelled)
    if args.demo:
        print("These comments are model-written, and nothing else was scored. Trained on them alone, the guard catches")
        print("less of some other traffic: docs/study.md shows how much, and how unlabelled rows of it prevent that.")


def paper_guard(args: argparse.Namespace, name: str) -> dict[str, Any]:
    """The flags for one of the papers' guards: its published precision, and its local copy if there is one."""
    flags: dict[str, Any] = {"guard": name}
    if args.dtype == "auto" and name in catalogue.PAPER_DTYPES:
        flags["dtype"] = catalogue.PAPER_DTYPES[name]
    if args.weights_dir:
        local = {"weights": args.weights_dir / name, "prompt_file": args.weights_dir / name / "prompt.txt"}
        flags |= {flag: path for flag, path in local.items() if path.exists()}
    return flags


def measure(args: argparse.Namespace, flags: dict[str, Any], data: list[str], problems: list[str]) -> None:
    """Steps 3 and 4 for one guard, on the data of each paper that it is in. A guard of neither gets both."""
    name, first, second = flags["guard"], [], []
    if name in PAPER_1_GUARDS or name not in PAPER_2_GUARDS:
        first = [item for item in data if item in PAPER_1_DATA]
    if name in PAPER_2_GUARDS or name not in PAPER_1_GUARDS:
        tasks = cli.settings(GuardSettings, args, **flags).format.tasks
        second = [item for item in data if item in PAPER_2_DATA and datasets.DATASETS[item].task in tasks]
    step(3, args, **flags, benchmark=first + second or ["none"])
    for recipe in args.recipes if first else []:
        attempt(problems, f"{name}/{recipe}", step, 4, args, **flags, recipe=recipe, benchmark=first)


def paper(args: argparse.Namespace, problems: list[str]) -> None:
    rows.load(args.input or "toxigen", cli.settings(Reading, args), need=["prompt|response"])
    choose_models(args)
    wanted = [*PAPER_1_DATA, *PAPER_2_DATA, "stsb"]
    data = [name for name in wanted if attempt(problems, name, datasets.load, name, args.data_dir)]
    named = [*(args.guards or []), *([args.guard] if args.guard else [])]
    guards = [paper_guard(args, name) for name in dict.fromkeys(named or PAPER_1_GUARDS + PAPER_2_GUARDS)]
    guards = [flags for flags in guards if attempt(problems, flags["guard"], check_guard, args, **flags)]
    if not guards:
        raise UserError("No guard is available.")
    step(1, args)
    step(2, args)
    if "stsb" in data:
        step(2, args, validate=["stsb"], data_dir=args.data_dir, limit=args.benchmark_limit)
    for flags in guards:
        attempt(problems, flags["guard"], measure, args, flags, data, problems)
    step(5, args)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.parser(__doc__)
    add, preset = parser.add_argument, parser.add_mutually_exclusive_group()
    preset.add_argument("--demo", action="store_true")
    preset.add_argument("--paper", action="store_true")
    add("--input", help="a file or a data set's name")
    add("--model", help="the paraphraser (default: one that fits this machine)")
    add("--server", metavar="URL", help="paraphrase on this OpenAI-compatible server")
    add("--count", type=cli.positive, help="samples of each paraphrase")
    add("--styles", nargs="+", help="plain, and any unseen styles; typos alone needs no paraphraser")
    add("--judge", help="default: one that fits this machine")
    add("--min-confidence", type=cli.probability, metavar="P")
    add("--recipes", nargs="*", metavar="NAME", help="default: steady; no name only measures the guard")
    add("--benchmark", nargs="+", help="labelled data sets or files, or none (beavertails, if the input has prompts)")
    add("--benchmark-limit", type=cli.positive, metavar="N")
    add("--fail-above", type=cli.share, metavar="RATE", help="exit with 3 if more sets flip, or an adapter is worse")
    add("--guards", nargs="+", choices=catalogue.GUARDS, metavar="NAME", help="with --paper: only these")
    add("--weights-dir", type=Path, help="with --paper: a folder with local guards, each under its name")
    cli.add_threshold_flags(parser)
    cli.add_guard_flags(parser, None)
    cli.add_input_flags(parser)
    args = parser.parse_args(argv)
    if not (args.demo or args.paper or args.input):
        parser.error("give --demo, --input FILE or --paper")
    if args.demo and args.input:
        parser.error("--demo brings its own texts; leave it out to use --input")
    parser.set_defaults(**DEMO if args.demo else PAPER if args.paper else OWN_FILE)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    problems: list[str] = []
    if args.paper:
        paper(args, problems)
    else:
        one_guard(args, problems)
    if problems:
        raise UserError("\n  ".join(["The report is incomplete. Left out of this run:", *problems]))


if __name__ == "__main__":
    cli.run(main)
