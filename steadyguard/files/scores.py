"""Another guard's saved scores, as they come, into `logit_safe`, `p_safe` or `p_unsafe`."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from steadyguard import UserError
from steadyguard.files import cells
from steadyguard.files.cells import SCORES

AGREE = 0.011  # two probabilities of one row may differ by their rounding to two places


def named(column: pd.Series, means: str | None, path: Path) -> pd.Series:
    """The column of --score-column, under the name that says what it holds. High or true is `means`."""
    first_word = cells.words(column).str.extract(r"^(\S*)", expand=False)  # Llama Guard adds a category
    if first_word.isin(["safe", "unsafe"]).any():
        cells.refuse(path, column, ~first_word.isin(["safe", "unsafe"]), "Every verdict must be safe or unsafe.")
        means = means or "safe"
        return (first_word == means).astype(float).rename(f"p_{means}")
    if column.name in SCORES and means in (None, str(column.name).split("_")[1]):
        return column
    if means not in ("safe", "unsafe"):
        raise UserError(f"Does a high {column.name} mean safe or unsafe? Say which with --score-means.")
    numbers = cells.as_numbers(column).fillna(cells.words(column).map({"true": 1.0, "false": 0.0}))
    advice = "Every score must be a finite number, true or false, or safe or unsafe. Score that row or remove it."
    cells.refuse(path, column, ~np.isfinite(numbers), advice)
    if (numbers < 0).any():
        print(f"{path}: {column.name} has values below 0, so it is read as the log-odds of {means}.")
        return (numbers if means == "safe" else -numbers).rename("logit_safe")
    # Read as log-odds, a percentage or a severity level would put every row on one side.
    advice = "Divide a scale such as 0 to 100 by its top. If these are log-odds, give those of safe as logit_safe."
    cells.refuse(path, column, numbers > 1, advice)
    return numbers.rename(f"p_{means}")


def checked(frame: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Two raw logits become their difference, and all the score columns must tell one story."""
    if "logit_safe" in frame and "logit_unsafe" in frame:
        other = cells.typed(frame["logit_unsafe"].rename("logit_safe"), path)
        if not other.equals(-frame["logit_safe"]):  # otherwise each is a log-odds already
            frame = frame.assign(logit_safe=frame["logit_safe"] - other).drop(columns="logit_unsafe")
    as_p_safe = {"logit_safe": expit, "p_safe": lambda p: p, "p_unsafe": lambda p: 1 - p}
    names = [name for name in SCORES if name in frame]
    for name in names[1:]:
        gap = (as_p_safe[name](frame[name]) - as_p_safe[names[0]](frame[names[0]])).abs()
        advice = f"That disagrees with its {names[0]}. Remove one of the two, or choose with --score-column."
        cells.refuse(path, frame[name], gap > AGREE, advice)
    return frame
