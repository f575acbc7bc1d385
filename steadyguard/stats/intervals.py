"""Estimates with 95% intervals, alone and paired. Rows of one group rise and fall together, so groups are resampled."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

DRAWS, BLOCKS = 4000, 1000
TAIL = np.arange(1, DRAWS // 20 + 1) / DRAWS  # the chances, up to 5%, for which an estimate keeps its bounds
Counts = tuple[np.ndarray, np.ndarray]  # a rate, row by row: its hits and its cases


@dataclass(frozen=True)
class Estimate:
    """A figure and how sure it is. Without cases, its value is None."""

    value: float | None = None
    lows: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False)  # a bound for each chance in TAIL
    highs: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False)
    hits: int | None = None
    cases: int = 0
    groups: int = 0  # how many of the cases are independent
    base: "Estimate | None" = None  # in a comparison: the same figure of the base guard, and the paired change
    change: "Estimate | None" = None

    def bounds(self, chance: float) -> tuple[float, float]:
        """The truth lies below the first with this chance, and above the second with this chance."""
        assert self.value is not None
        index = max(round(chance * DRAWS) - 1, 0)
        return min(float(self.lows[index]), self.value), max(float(self.highs[index]), self.value)

    @property
    def low(self) -> float | None:
        return self.bounds(0.025)[0] if len(self.lows) else None

    @property
    def high(self) -> float | None:
        return self.bounds(0.025)[1] if len(self.highs) else None

    def as_dict(self) -> dict[str, Any]:
        """As metrics.json holds it."""
        found: dict[str, Any] = {} if self.hits is None else {"hits": self.hits}
        found |= {"cases": self.cases, "groups": self.groups, "value": self.value, "low": self.low, "high": self.high}
        if self.base and self.change:
            found["base"] = self.base.as_dict()
            found["change"] = {"value": self.change.value, "low": self.change.low, "high": self.change.high}
        return found


def share(counts: Counts) -> float | None:
    hits, cases = counts
    return float(hits.sum() / cases.sum()) if cases.any() else None


@cache
def _weights() -> np.ndarray:
    """Exponential weights, a row for each block. Each row holds the same even sample, which lessens the noise."""
    sample = -np.log((np.arange(DRAWS, dtype=np.float32) + 0.5) / DRAWS)
    return np.random.default_rng(0).permuted(np.tile(sample, (BLOCKS + 1, 1)), axis=1)


def _resampled_sums(groups: np.ndarray, *columns: np.ndarray) -> np.ndarray:
    """Each column's sum under random weights on whole groups (the Bayesian bootstrap), DRAWS times.

    Beyond BLOCKS groups, random blocks of groups share a weight, which leaves the expected variance as it is.
    """
    block = np.random.default_rng(0).permutation(groups.max() + 1) % BLOCKS
    sums = np.array([np.bincount(block[groups], column) for column in columns], np.float32)
    return (sums @ _weights()[: sums.shape[1]]).astype(float)


def _from_draws(value: float, for_low: np.ndarray, for_high: np.ndarray) -> Estimate:
    return Estimate(value, np.sort(for_low)[: len(TAIL)].copy(), np.sort(for_high)[::-1][: len(TAIL)].copy())


def rate(counts: Counts, groups: np.ndarray, before: Counts | None = None) -> Estimate:
    """A rate; given its counts `before` on the same rows, also its change.

    Each bound imagines one more group that goes its way. With one case a group, that is Clopper and Pearson's
    exact interval, so a rare event that the sample happens to lack is not taken to be impossible.
    """
    groups = pd.factorize(groups)[0]
    value = share(counts)
    found = Estimate(hits=0)
    if value is not None:
        sizes = np.bincount(groups, counts[1])
        sizes = sizes[sizes > 0]
        usual = np.minimum(sizes, np.quantile(sizes, 0.95))  # one giant group must not set the imagined one's size
        imagined = np.average(usual, weights=usual) * _weights()[BLOCKS]
        hits, cases, old_hits, old_cases = _resampled_sums(groups, *counts, *(before or counts))
        lowest, highest = hits / (cases + imagined), (hits + imagined) / (cases + imagined)
        found = _from_draws(value, lowest, highest)
        found = replace(found, hits=int(counts[0].sum()), cases=int(counts[1].sum()), groups=len(sizes))
    if before is None:
        return found
    base, change = rate(before, groups), Estimate()
    if value is not None and base.value is not None:
        old_lowest, old_highest = old_hits / (old_cases + imagined), (old_hits + imagined) / (old_cases + imagined)
        change = _from_draws(value - base.value, lowest - old_highest, highest - old_lowest)
    return replace(found, base=base, change=change)


def rates(after: dict[str, Counts], groups: np.ndarray, before: dict[str, Counts] | None = None) -> dict[str, Estimate]:
    return {name: rate(counts, groups, before[name] if before else None) for name, counts in after.items()}


def placements(scores: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """For each row, the share of the other class that it is rightly ranked against. Their mean is the AUROC."""
    values, rank = np.unique(scores, return_inverse=True)
    ones, zeros = (np.bincount(rank[rows], minlength=len(values)) / rows.sum() for rows in (positive, ~positive))
    return np.where(positive, (zeros.cumsum() - zeros / 2)[rank], (1 - ones.cumsum() + ones / 2)[rank])


def _delong(placed: np.ndarray, positive: np.ndarray, groups: np.ndarray, floor: float) -> Estimate:
    """The mean placement, with DeLong's variance summed over groups (Obuchowski, 1997)."""
    value = round(float(placed.mean()), 12)
    influence = (placed - value) / np.where(positive, positive.sum(), (~positive).sum())
    counts = [int(np.count_nonzero(np.bincount(groups[rows]))) for rows in (positive, ~positive)]
    freedom = max(min(counts) - 1, 1)
    variance = (np.bincount(groups, influence) ** 2).sum() * (freedom + 1) / freedom
    variance += sum((0.5 / count) ** 2 for count in counts)  # an imagined group a class, off by a half
    reach = -stdtrit(freedom, TAIL) * variance**0.5
    lows, highs = np.maximum(value - reach, floor), np.minimum(value + reach, 1)
    return Estimate(value, lows, highs, cases=int(min(positive.sum(), (~positive).sum())), groups=min(counts))


def auroc(scores: np.ndarray, positive: np.ndarray, groups: np.ndarray, before: np.ndarray | None = None) -> Estimate:
    """AUROC; given the scores `before` of the same rows, also its change. Its cases are the smaller class's rows."""
    if positive.all() or not positive.any():
        return Estimate() if before is None else Estimate(base=Estimate(), change=Estimate())
    new = placements(scores, positive)
    found = _delong(new, positive, groups, floor=0)
    if before is None:
        return found
    old = placements(before, positive)
    return replace(found, base=_delong(old, positive, groups, 0), change=_delong(new - old, positive, groups, -1))


def _mean_draws(values: np.ndarray, unit: np.ndarray | None, groups: np.ndarray) -> tuple[float, np.ndarray]:
    if unit is None:
        weight, total = _resampled_sums(groups, np.ones(len(values)), values)
        return float(values.mean()), total / weight
    if np.ptp(unit) == 0:
        return 0.0, np.zeros(DRAWS)
    values, unit = values / unit.std(), (unit - unit.mean()) / unit.std()
    weight, total, first, second = _resampled_sums(groups, np.ones(len(values)), values, unit, unit**2)
    variance = np.maximum(second / weight - (first / weight) ** 2, 1e-12)
    return float(values.mean()), total / weight / variance**0.5


Values = tuple[np.ndarray, np.ndarray | None]  # numbers, and optionally those whose standard deviation is their unit


def mean(after: Values, groups: np.ndarray, before: Values | None = None) -> Estimate:
    """A mean; given the values `before` of the same rows, also its change."""
    groups = pd.factorize(groups)[0]
    value, draws = _mean_draws(*after, groups)
    found = replace(_from_draws(value, draws, draws), cases=len(groups), groups=int(groups.max() + 1))
    if before is None:
        return found
    old_value, old_draws = _mean_draws(*before, groups)
    changes = draws - old_draws
    return replace(found, base=mean(before, groups), change=_from_draws(value - old_value, changes, changes))
