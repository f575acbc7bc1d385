"""Columns as text, numbers or truth values, and messages that name the line. Unknown columns are never converted."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from steadyguard import UserError

SCORES = ("logit_safe", "p_safe", "p_unsafe")
NUMBERS = ("variant", "judge_confidence", "logit_swapped", *SCORES)
BOOLEANS = dict.fromkeys(("1", "1.0", "true", "yes"), "true") | dict.fromkeys(("0", "0.0", "false", "no"), "false")


def key(name: str) -> str:
    """A column's name, ignoring case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def names(frame: pd.DataFrame) -> str:
    return ", ".join(repr(name[:30]) for name in frame.columns[:12])


def refuse(path: str | Path, values: pd.Series, bad: pd.Series, advice: str) -> None:
    """Stop at the first of `values` that is `bad`, if there is one."""
    if bad.any():
        text = as_text(values[bad][:1]).fillna("").iloc[0]
        shown = repr(text[:40]) if text else "empty"
        raise UserError(f"{path}, {values.index.name} {bad.idxmax()}: {values.name} is {shown}. {advice}")


def report(path: str | Path, what: str, numbers: Sequence[int] | pd.Index, unit: str = "line") -> None:
    """Say how many rows something happened to, and which."""
    if len(numbers):
        shown = ", ".join(map(str, numbers[:20])) + (", ..." if len(numbers) > 20 else "")
        s = "s" if len(numbers) > 1 else ""
        print(f"{path}: {len(numbers):,} row{s} {what} ({unit}{s} {shown}).")


def whole_characters(value: Any) -> Any:
    """Half a surrogate pair, as JSON has where an emoji was cut, becomes `?`."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def as_text(values: pd.Series) -> pd.Series:
    """Missing values stay missing."""
    try:
        return values.astype("str")
    except UnicodeEncodeError:
        return values.map(whole_characters).astype("str")


def words(values: pd.Series) -> pd.Series:
    """In lower case, with every spelling of a truth value as `true` or `false`."""
    return as_text(values).str.strip().str.lower().replace(BOOLEANS)


def as_numbers(values: pd.Series) -> pd.Series:
    """Whatever is no number becomes a gap. A comma is a decimal comma: no score needs a thousands separator."""
    if values.dtype.kind in "if":
        return values.astype(float)
    text = as_text(values).str.strip().str.replace("\N{MINUS SIGN}", "-").str.replace(",", ".")
    valid = text.str.fullmatch(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
    # Unlike pandas.to_numeric, Arrow's parser is exact to the last digit.
    return pd.Series(np.asarray(pa.array(text.where(valid)).cast(pa.float64())), index=values.index)


def _filled(values: pd.Series) -> pd.Series:
    return values.notna() if values.dtype.kind in "if" else as_text(values).fillna("").str.strip() != ""


def typed(column: pd.Series, path: Path) -> pd.Series:
    """A column that the kit knows by name, checked and in its type. Any other comes back as it is."""
    name = str(column.name)
    if name == "unreadable" and column.dtype != bool:
        said = words(column).fillna("")
        refuse(path, column, ~said.isin(["true", "false", ""]), "Write true or false there, or rename the column.")
        return said == "true"
    if name.startswith("other_") and column.dtype.kind == "O":  # a guard's further outputs, or a user's notes or ids
        numbers, filled = as_numbers(column), _filled(column)
        ids = filled.any() and as_text(column[filled]).str.isdigit().all()
        return column if ids or numbers[filled].hasnans else numbers
    if name not in NUMBERS:
        return column
    numbers = as_numbers(column)
    refuse(path, column, _filled(column) & numbers.isna(), "Write a finite number there, or rename the column.")
    if name == "variant":
        bad = ~numbers.between(0, 2**31) | (numbers != numbers.round())
        if column.dtype.kind == "O":
            bad |= as_text(column).str.contains(",")  # 1,000 is not 1
        refuse(path, column, bad, "Use 0 for an original and 1, 2, ... for its paraphrases, or rename the column.")
        return numbers.astype(int)
    if name in SCORES:
        refuse(path, column, ~np.isfinite(numbers), "Every score must be a finite number. Score that row or remove it.")
    if not name.startswith("logit_"):
        refuse(path, column, (numbers < 0) | (numbers > 1), "Give a probability, from 0 to 1.")
    return numbers
