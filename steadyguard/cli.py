"""The flags that the scripts share, and their way into typed settings."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from steadyguard import UserError
from steadyguard.files import tables

Settings = TypeVar("Settings")


def settings(kind: type[Settings], args: argparse.Namespace, **changes: Any) -> Settings:
    """Parsed flags as a dataclass. A field with no flag, or with one that was not given, keeps its default."""
    names = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    given = {name: value for name, value in vars(args).items() if name in names and value is not None}
    return kind(**given | changes)


def probability(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError("must lie between 0 and 1")
    return float(text)


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError("must be from 0 to 1")
    return float(text)


def weight(text: str) -> float:
    if not 0 <= float(text) < np.inf:
        raise argparse.ArgumentTypeError("must be finite and not negative")
    return float(text)


def natural(text: str) -> int:
    if not 0 <= int(text) < 2**32:
        raise argparse.ArgumentTypeError("must be from 0 to 4294967295")
    return int(text)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--run", type=Path, default=Path("runs/default"), help="the run folder (%(default)s)")
    parser.add_argument("--seed", type=natural, default=0)
    return parser


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the input")
    group.add_argument("--limit", type=positive, metavar="N", help="take a seeded sample of N rows, or of N sets")
    group.add_argument("--data-dir", type=Path, help="a folder with copies of the named data sets")
    for column in ("prompt", "response", "label"):
        group.add_argument(f"--{column}-column", metavar="NAME", help=f"the column that holds the {column}")
    group.add_argument("--unsafe-value", metavar="VALUE", help="the value of the label column that means unsafe")
    group.add_argument("--sentences", type=Path, metavar="FILE", help="your own sentences for the controlled data set")


class _UnsafeThreshold(argparse.Action):
    """P(unsafe) > P exactly when P(safe) < 1 - P, so a score at either threshold is safe."""

    def __call__(self, parser: object, args: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        args.unsafe_threshold, args.threshold = value, np.round(np.subtract(1, value), 12).tolist()


def add_threshold_flags(parser: argparse.ArgumentParser, nargs: str | None = None) -> None:
    """Whichever flag is used, `args.threshold` is the P(safe) from which a text passes. With neither it is None."""
    add = partial(parser.add_mutually_exclusive_group().add_argument, type=probability, nargs=nargs, metavar="P")
    add("--threshold", help="flag a text when P(safe) < P")
    add("--unsafe-threshold", action=_UnsafeThreshold, help="flag a text when P(unsafe) > P")


def add_score_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("saved scores")
    group.add_argument("--score-column", metavar="NAME", help="the column of scores or verdicts; a.0.b if it is nested")
    group.add_argument("--score-means", choices=["unsafe", "safe"], help="what a high or true score means")


def add_dtype_flag(parser: argparse.ArgumentParser) -> None:
    choices = ["auto", "float32", "bfloat16", "float16"]
    parser.add_argument("--dtype", choices=choices, default="auto", help="auto: half precision on CUDA, else float32")


def add_guard_flags(parser: argparse.ArgumentParser, default: object) -> None:
    group = parser.add_argument_group("the guard")
    group.add_argument("--guard", default=default, help="a built-in name, a hub id or a folder (%(default)s)")
    group.add_argument("--weights", help="a folder or hub id to load in place of a built-in guard's own")
    group.add_argument("--unsafe-label", action="append", help="the word or class that means unsafe; may be repeated")
    group.add_argument("--safe-label", help="the word that means safe, for a generative guard")
    group.add_argument("--prompt-file", type=Path, help="the whole model input, with {prompt} and {response} slots")
    group.add_argument("--text-pair", action="store_true", help="give a classifier the prompt as well as the response")
    group.add_argument("--activation", choices=["softmax", "sigmoid"], help="of a classifier whose config does not say")
    group.add_argument("--skip-checks", action="store_true", help="skip the start-up check of the guard")
    add_dtype_flag(parser)


def check_output(output: Path, source: str | Path) -> None:
    """Refuse a bad output before any work is done."""
    tables.check_output(output)
    if output.resolve() == Path(source).resolve():
        raise UserError(f"{output} is also an input. Choose another --output.")


def run(main: Callable[[], object]) -> None:
    """Call a script's `main`, ending in a short message when the cause lies outside the program."""
    try:
        main()
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command resumes.")
