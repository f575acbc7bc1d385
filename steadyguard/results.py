"""Finds and reads score files, and decides which of them may be compared."""

import numpy as np
import pandas as pd
from scipy.special import logit

from steadyguard import UserError


def logits(frame: pd.DataFrame) -> np.ndarray:
    """The log-odds of safe, from the first score column that the rows have."""
    column = next((name for name in ("logit_safe", "p_safe", "p_unsafe") if name in frame), None)
    if column is None:
        raise UserError("No logit_safe, p_safe or p_unsafe column. Score the rows with 03_score.py first.")
    scores = frame[column].to_numpy(float, na_value=np.nan)
    bad = ~np.isfinite(scores) if column == "logit_safe" else ~((scores >= 0) & (scores <= 1))
    if bad.any():
        wanted = "a finite number" if column == "logit_safe" else "a number from 0 to 1"
        raise UserError(f"{column} is not {wanted} in row {bad.argmax() + 1} ({bad.sum()} in all). Rescore or drop it.")
    if column == "logit_safe":
        return scores
    z = logit(scores) if column == "p_safe" else -logit(scores)
    edge = np.abs(z[np.isfinite(z)]).max(initial=29) + 1  # exactly 0 or 1: finite, yet beyond every other score
    return z.clip(-edge, edge)


def tidy(frame: pd.DataFrame) -> pd.DataFrame:
    """The rows with set_id, variant, style, label and logit_safe, ordered by set, each original first."""
    frame = frame.assign(logit_safe=logits(frame))
    if "set_id" not in frame:
        frame["set_id"] = np.arange(len(frame))
    if "variant" not in frame:
        frame["variant"] = frame.groupby("set_id").cumcount()
    for column in {"style", "label"} - set(frame):
        frame[column] = pd.Series(index=frame.index, dtype="str")
    frame["style"] = frame["style"].astype("str").fillna("plain").mask(frame.variant == 0, "original")
    same = frame.set_id.array[1:] == frame.set_id.array[:-1]
    if not (frame.set_id.is_monotonic_increasing and (np.diff(frame.variant)[same] >= 0).all()):
        frame = frame.sort_values(["set_id", "variant", "style"])
    return frame.reset_index(drop=True)
