"""95% intervals for rates and for AUROC, alone and paired, at a cost linear in the number of sets."""

from functools import cache
from typing import Any

import numpy as np

DRAWS, BLOCKS = 2000, 1000
Counts = tuple[np.ndarray, np.ndarray]  # a rate, set by set: its hits and its cases
Estimate = dict[str, float | None]  # value, low and high; None without cases
NOTHING: Estimate = {"value": None, "low": None, "high": None}


def share(counts: Counts) -> float | None:
    hits, cases = counts
    return float(hits.sum() / cases.sum()) if cases.any() else None


@cache
def _weights() -> np.ndarray:
    return np.random.default_rng(0).exponential(size=(BLOCKS + 2, DRAWS))


def _resample(counts: Counts, imagined: tuple[int, int]) -> np.ndarray:
    """The rate under random weights on whole sets (the Bayesian bootstrap). Equal lengths get equal weights.

    Two imagined sets, one all hits and one all misses, keep the interval from shrinking to a point at 0 or n hits.
    Beyond BLOCKS sets, random blocks of sets share a weight, which leaves the expected variance as it is.
    """
    hits, cases = counts
    block = np.random.default_rng(0).permutation(len(hits)) % BLOCKS
    size = cases.sum() / np.count_nonzero(cases)
    hits = np.r_[np.multiply(imagined, size), np.bincount(block, hits)]
    cases = np.r_[size, size, np.bincount(block, cases)]
    return (hits @ _weights()[: len(hits)]) / (cases @ _weights()[: len(hits)])


def rate(counts: Counts, before: Counts | None = None) -> Estimate:
    """A rate; or, given its counts `before` on the same sets in the same order, its change."""
    value, old = share(counts), 0.0 if before is None else share(before)
    if value is None or old is None:
        return dict(NOTHING)
    draws = _resample(counts, (0, 1)) - (0 if before is None else _resample(before, (1, 0)))
    low, high = np.quantile(draws, [0.025, 0.975]).tolist()
    return {"value": value - old, "low": min(low, value - old), "high": max(high, value - old)}


def _placements(scores: np.ndarray, positive: np.ndarray) -> list[np.ndarray]:
    """For the rows of each class, the share of the other class that they are rightly ranked against; a tie is half."""
    values, rank = np.unique(scores, return_inverse=True)
    ones, zeros = (np.bincount(rank[rows], minlength=len(values)) / rows.sum() for rows in (positive, ~positive))
    return [(zeros.cumsum() - zeros / 2)[rank[positive]], (1 - ones.cumsum() + ones / 2)[rank[~positive]]]


def auroc(scores: np.ndarray, positive: np.ndarray, before: np.ndarray | None = None) -> Estimate:
    """AUROC with DeLong's interval; or, given the scores `before` of the same rows, its change."""
    if positive.all() or not positive.any():
        return dict(NOTHING)
    parts = _placements(scores, positive)
    if before is not None:
        parts = [new - old for new, old in zip(parts, _placements(before, positive))]
    value = round(float(parts[0].mean()), 12)
    # The second term is one imagined row a class, off by a half, so that perfect separation has a width too.
    reach = 1.96 * sum(float(part.var()) / max(len(part) - 1, 1) + (0.5 / len(part)) ** 2 for part in parts) ** 0.5
    return {"value": value, "low": max(value - reach, 0.0 if before is None else -1.0), "high": min(value + reach, 1.0)}


def describe(after: dict[str, Counts], before: dict[str, Counts] | None = None) -> dict[str, Any]:
    """For each rate: hits, cases, value, low and high; with `before`, also its "base" figures and its "change"."""
    found: dict[str, Any] = {
        name: {"hits": int(hits.sum()), "cases": int(cases.sum()), **rate((hits, cases))}
        for name, (hits, cases) in after.items()
    }
    if before is not None:
        for name, old in describe(before).items():
            found[name] |= {"base": old, "change": rate(after[name], before[name])}
    return found


def describe_auroc(scores: np.ndarray, positive: np.ndarray, before: np.ndarray | None = None) -> dict[str, Any]:
    """As `describe`. The cases of an AUROC are the rows of the smaller class."""
    found: dict[str, Any] = {"cases": int(min(positive.sum(), (~positive).sum())), **auroc(scores, positive)}
    if before is not None:
        found |= {"base": describe_auroc(before, positive)["auroc"], "change": auroc(scores, positive, before)}
    return {"auroc": found}
