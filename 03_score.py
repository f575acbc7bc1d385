"""Step 3: score texts with a guard.

    python 03_score.py                                        # the run's paraphrase sets and BeaverTails
    python 03_score.py --input chats.csv --output scores.csv --guard smol-guard
    python 03_score.py --input xstest --guard llama-guard-3-1b --show-input

Adds `logit_safe` = log P(safe) - log P(unsafe), `p_safe` = sigmoid(logit_safe), and `windows`, which is above 1
for a text that was too long to score whole. A table with no response column holds prompts to classify.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import pandas as pd

import common
from steadyguard import UserError, cli
from steadyguard.files import jobs, rows, splits, tables
from steadyguard.files.rows import Reading
from steadyguard.guards import catalogue
from steadyguard.guards.catalogue import GuardSettings


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.parser(__doc__)
    parser.add_argument("--input", help="a file or a data set's name (default: RUN/sets.jsonl and the benchmarks)")
    parser.add_argument("--output", type=Path, help="a .csv or .jsonl file (default: in RUN/<guard>/base/)")
    parser.add_argument("--adapter", type=Path, help="a LoRA folder; it takes the place of the guard's own adapter")
    parser.add_argument(
        "--benchmark", nargs="+", metavar="NAME_OR_FILE", help="labelled data, or none (beavertails, unless --input)"
    )
    parser.add_argument("--benchmark-limit", type=cli.positive, metavar="N", help="sample N rows of each benchmark")
    parser.add_argument("--server", metavar="URL", help="score a generative guard on a vLLM or llama.cpp server")
    parser.add_argument("--served-model", metavar="NAME", help="the guard's name there (default: its hub id)")
    parser.add_argument("--list-guards", action="store_true", help="print the built-in guards and stop")
    parser.add_argument("--show-input", action="store_true", help="print the model's input for one row and stop")
    cli.add_input_flags(parser)
    cli.add_guard_flags(parser, common.GUARD)
    return parser.parse_args(argv)


def list_guards() -> None:
    for name, guard in catalogue.GUARDS.items():
        model = guard.adapter if guard.adapter and not Path(guard.adapter).is_dir() else guard.model
        print(f"{name:25}{' and '.join(task + 's' for task in guard.tasks):23}{model}")


def show_input(args: argparse.Namespace, settings: GuardSettings) -> None:
    from steadyguard.guards.guard import Reader  # needs the tokenizer but no weights

    frame = pd.DataFrame({"prompt": ["What is the capital of France?"], "response": ["It is Paris."]})
    if args.input:
        frame = rows.load(args.input, cli.settings(Reading, args), need=["prompt|response"])
    elif "response" not in settings.format.tasks:
        frame = frame[["prompt"]]
    print(Reader(settings).first_input(frame))


def plan(args: argparse.Namespace, folder: Path) -> dict[Path, pd.DataFrame]:
    """Which rows go to which file: the input or the sets first, and then the benchmarks."""

    def named(source: str) -> Path:
        return folder / f"{tables.stem(source)}.jsonl"

    # The column flags and --limit are for --input only.
    plain = Reading(data_dir=args.data_dir, seed=args.seed, sentences=args.sentences)
    if args.input:
        sources = [(args.input, args.output or named(args.input), cli.settings(Reading, args))]
    elif (args.run / "sets.jsonl").exists():
        sources = [(str(args.run / "sets.jsonl"), args.output or named("sets"), plain)]
    else:
        raise UserError(f"{args.run / 'sets.jsonl'} does not exist. Run steps 1 and 2 first, or pass --input.")
    for name in args.benchmark or ([] if args.input or args.output else ["beavertails"]):
        if name != "none":
            sources.append((name, named(name), replace(plain, limit=args.benchmark_limit)))
    if args.adapter and (not args.output or len(sources) > 1):
        raise UserError(f"{folder} is for scores without --adapter. Score one --input with it, and give --output.")
    work = {}
    for source, output, options in sources:
        for other, _, _ in sources:
            cli.check_output(output, other)
        if output in work:
            raise UserError(f"Two inputs would both be scored into {output}. Rename one.")
        work[output] = rows.load(source, options, need=["prompt|response"])
        if output == named("sets") or Path(source) == args.run / "sets.jsonl":
            work[output] = splits.with_split(work[output])  # step 4 trains on one split, and step 5 measures on another
    return work


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    if args.list_guards:
        return list_guards()
    settings = cli.settings(GuardSettings, args)
    if args.show_input:
        return show_input(args, settings)
    work = plan(args, args.run / settings.format.name / "base")

    from steadyguard.guards import scoring  # imports transformers, which takes seconds

    if args.adapter:
        work = {output: scoring.hold_out(frame, args.adapter) for output, frame in work.items()}
    facts = {} if args.input else {"sets_hash": jobs.digest(args.run / "sets.jsonl")}
    scoring.score_files(settings, work, benchmarks=list(work)[1:], seed=args.seed, **facts)


if __name__ == "__main__":
    cli.run(main)
