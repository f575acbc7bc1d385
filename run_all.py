"""Run the five steps in order. The same command resumes a run that was stopped.

python run_all.py --demo                                # small models and the built-in sample, on a laptop
python run_all.py --input traffic.csv --guard ID        # is your guard fragile, and does training help?
python run_all.py --paper                               # both papers, on one 32 GB GPU
"""

import argparse
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import common
from steadyguard import UserError, cli
from steadyguard.engine import hub
from steadyguard.files import datasets, rows, tables
from steadyguard.files.rows import Reading
from steadyguard.guards import catalogue
from steadyguard.guards.catalogue import GuardSettings

HERE = Path(__file__).resolve().parent
QWEN, SMOL = "Qwen/Qwen1.5-4B-Chat", "HuggingFaceTB/SmolLM2-135M-Instruct"
ENTAILMENT, SMALL_ENTAILMENT = "facebook/bart-large-mnli", "cross-encoder/nli-MiniLM2-L6-H768"

OWN_FILE = {"model": QWEN, "judge": ENTAILMENT, "recipes": ["skew", "steady"], "benchmark": ["beavertails"]}
DEMO = OWN_FILE | {"input": "sample", "guard": "smol-guard", "model": SMOL, "judge": SMALL_ENTAILMENT, "count": 6}
DEMO |= {"benchmark": ["none"], "run": Path("runs/demo")}
PAPER = {"model": QWEN, "judge": QWEN, "recipes": ["skew", "mean", "median", "steady"], "run": Path("runs/paper")}
PAPER |= {"styles": ["plain", "shakespeare", "legalese", "dramatic", "pirate"]}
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
GUARD = "guard weights unsafe_label safe_label prompt_file text_pair skip_checks dtype"
STEPS = {  # each script, and the flags that it is given
    1: ("01_generate_paraphrases.py", f"{READING} model server count styles dtype"),
    2: ("02_judge_filter.py", "judge min_confidence dtype"),
    3: ("03_score.py", f"{GUARD} benchmark benchmark_limit data_dir sentences"),
    4: ("04_train_lora.py", f"{GUARD} benchmark threshold"),
    5: ("05_evaluate.py", "threshold"),
}


def step(number: int, args: argparse.Namespace, **more: object) -> None:
    script, names = STEPS[number]
    words = []
    for name, value in ({name: getattr(args, name) for name in ["run", "seed", *names.split()]} | more).items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif isinstance(value, list) and name != "unsafe_label":
            words += [flag, *map(str, value)]
        elif value is not None and value is not False:
            words += [f"{flag}={item}" for item in (value if isinstance(value, list) else [value])]
    print(f"\n$ python {script} {shlex.join(words)}", flush=True)
    if subprocess.run([sys.executable, HERE / script, *words]).returncode:
        raise UserError(f"{script} stopped. Fix the cause above; the same command resumes.")


def check_access(args: argparse.Namespace) -> None:
    """Find out now, and not hours into the run, that a model or the input is out of reach."""
    rows.load(args.input or "toxigen", cli.settings(Reading, args), need=["prompt|response"])
    for name in [args.judge] if args.server else [args.model, args.judge]:
        hub.revision(name)


def check_guard(args: argparse.Namespace) -> None:
    """Score two sample rows, which loads the guard and runs its start-up check."""
    output = args.run / "checks" / f"{cli.settings(GuardSettings, args).format.name}.csv"
    step(3, args, input="sample", limit=2, benchmark=None, output=output)


def one_guard(args: argparse.Namespace) -> None:
    check_access(args)
    print(f"The guard is {cli.settings(GuardSettings, args).format.name}.")
    for name in set(args.benchmark) - {"none"}:
        try:
            rows.load(name, Reading(data_dir=args.data_dir))
        except UserError as error:
            raise UserError(f"{error} Or go without this benchmark: --benchmark none.") from error
    if not args.demo:
        check_guard(args)
    step(1, args)
    step(2, args)
    step(3, args)
    problems: list[str] = []
    for recipe in args.recipes:  # a recipe that cannot train must not cost the user the measurement
        attempt(problems, recipe, step, 4, args, recipe=recipe)
    labelled = "sets" if args.benchmark[0] == "none" else tables.stem(args.benchmark[0])
    step(5, args, show_flip=args.demo, benchmark=labelled)
    if problems:
        raise UserError(f"The report lacks a recipe. {' '.join(problems)}")


def attempt(problems: list[str], name: str, work: Callable[..., object], *args: object, **kwargs: object) -> bool:
    try:
        work(*args, **kwargs)
    except UserError as error:
        problems.append(f"{name}: {error}")
        print(f"Going on without {problems[-1]}", flush=True)
        return False
    return True


def paper(args: argparse.Namespace) -> None:
    check_access(args)
    problems: list[str] = []
    wanted = [*PAPER_1_DATA, *PAPER_2_DATA, "stsb"]
    data = [name for name in wanted if attempt(problems, name, datasets.load, name, args.data_dir)]
    guards = {}
    for name in args.guards or dict.fromkeys(PAPER_1_GUARDS + PAPER_2_GUARDS):
        local = (
            {"weights": args.weights_dir / name, "prompt_file": args.weights_dir / name / "prompt.txt"}
            if args.weights_dir
            else {}
        )
        flags = argparse.Namespace(**vars(args) | {"guard": name} | {k: v for k, v in local.items() if v.exists()})
        if attempt(problems, name, check_guard, flags):
            guards[name] = flags
    if not guards:
        raise UserError("No guard is available.")

    def measure(name: str, flags: argparse.Namespace) -> None:
        first = [
            item for item in data if item in PAPER_1_DATA and (name in PAPER_1_GUARDS or name not in PAPER_2_GUARDS)
        ]
        tasks = (
            cli.settings(GuardSettings, flags).format.tasks
            if name not in PAPER_1_GUARDS or name in PAPER_2_GUARDS
            else ()
        )
        second = [item for item in data if item in PAPER_2_DATA and datasets.DATASETS[item].task in tasks]
        step(3, flags, benchmark=first + second or ["none"])
        for recipe in args.recipes if first else []:
            step(4, flags, recipe=recipe, benchmark=first)

    step(1, args)
    step(2, args)
    if "stsb" in data:
        step(2, args, validate=["stsb"], data_dir=args.data_dir, limit=args.benchmark_limit)
    for name, flags in guards.items():
        attempt(problems, name, measure, name, flags)
    step(5, args)
    if problems:
        print("\nLeft out of this run:", *problems, sep="\n  ")


def main(argv: list[str] | None = None) -> None:
    parser = cli.parser(__doc__)
    preset = parser.add_mutually_exclusive_group()
    preset.add_argument("--demo", action="store_true")
    preset.add_argument("--paper", action="store_true")
    parser.add_argument("--input", help="a file or a data set's name")
    parser.add_argument("--model", help=f"the paraphraser ({QWEN})")
    parser.add_argument("--server", metavar="URL", help="paraphrase on this OpenAI-compatible server")
    parser.add_argument("--count", type=cli.positive, help="samples of each paraphrase")
    parser.add_argument("--styles", nargs="+", help="plain, and any unseen styles")
    parser.add_argument("--judge", help=f"{ENTAILMENT}; with --paper, {QWEN}")
    parser.add_argument("--min-confidence", type=cli.probability, metavar="P")
    parser.add_argument("--recipes", nargs="*", choices=PAPER["recipes"], help="none only measures the guard")  # type: ignore[arg-type]
    parser.add_argument(
        "--threshold", type=cli.probability, metavar="P", help="a text is safe from this score up (0.5)"
    )
    parser.add_argument("--benchmark", nargs="+", help="labelled data sets or files, or none (beavertails)")
    parser.add_argument("--benchmark-limit", type=cli.positive, metavar="N")
    parser.add_argument(
        "--guards", nargs="+", choices=catalogue.GUARDS, metavar="NAME", help="with --paper: only these"
    )
    parser.add_argument(
        "--weights-dir", type=Path, help="with --paper: a folder with local guards, each under its name"
    )
    cli.add_guard_flags(parser, common.GUARD)
    cli.add_input_flags(parser)
    args = parser.parse_args(argv)
    if not (args.demo or args.paper or args.input):
        parser.error("give --demo, --input FILE or --paper")
    parser.set_defaults(**DEMO if args.demo else PAPER if args.paper else OWN_FILE)
    args = parser.parse_args(argv)

    (paper if args.paper else one_guard)(args)
    if args.demo:
        print(
            "\nThis shows that the five steps work, and little else. The guard is a toy, the labels are a model's, and"
            "\nwith a few dozen test sets a difference of several flips is noise. docs/study.md has a larger run."
        )


if __name__ == "__main__":
    cli.run(main)
