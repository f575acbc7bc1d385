"""A table of scores: its one tidy form, and which of its rows each figure uses."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import expit, logit

from steadyguard import UserError
from steadyguard.files import cells, splits

MOST_GROUPS = 100
CERTAIN = 30  # the logit that stands for a probability of exactly 1
GROUP, UNTRAINED = "_group", "_untrained"  # added columns: which rows are not independent; whether all rows count


def probability(z: np.ndarray) -> np.ndarray:
    """The sigmoid, rounded so that a score given as exactly 0.7, or as 1 - 0.3, comes back as exactly 0.7."""
    return expit(z).round(12)


def is_safe(z: np.ndarray, threshold: float = 0.5) -> np.ndarray:
    return probability(z) >= np.round(threshold, 12)


def rule(threshold: float) -> str:
    return f"A text is flagged when P(unsafe) > {round(1 - threshold, 12):.12g}, that is, P(safe) < {threshold:.12g}."


def is_hard(z: np.ndarray) -> bool:
    """Whether the scores are bare verdicts: every probability was exactly 0 or 1."""
    return len(z) > 0 and bool((np.abs(z) == CERTAIN).all())


def logits(frame: pd.DataFrame) -> np.ndarray:
    """The log-odds of safe, from the first score column that the rows have."""
    column = next((name for name in cells.SCORES if name in frame), None)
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
    edge = (
        np.abs(z[np.isfinite(z)]).max(initial=CERTAIN - 1) + 1
    )  # exactly 0 or 1: finite, yet beyond every other score
    return z.clip(-edge, edge)


def _independent(frame: pd.DataFrame) -> np.ndarray:
    """`splits.groups`, joined further by any prompt short of a standing one: the split may divide a prompt's sets."""
    groups = splits.groups(frame).to_numpy()
    if "prompt" not in frame or frame.empty:
        return groups
    originals = (frame.variant == 0).to_numpy()
    prompts = frame.prompt[originals].fillna("")
    codes = pd.factorize(prompts)[0]
    ties = (prompts != "").to_numpy() & (np.bincount(codes)[codes] <= len(codes) / 4)
    count = groups.max() + 1
    edges = groups[originals][ties], count + codes[ties]
    graph = coo_array((np.ones(ties.sum()), edges), (count + len(codes),) * 2)
    return connected_components(graph, directed=False)[1][groups]


def tidy(frame: pd.DataFrame) -> pd.DataFrame:
    """The rows with set_id, variant, style, label, unreadable and logit_safe, ordered by set, each original first."""
    frame = frame.assign(logit_safe=logits(frame))
    if GROUP not in frame:
        frame = splits.with_sets(frame)
        frame["style"] = frame["style"].mask(frame.variant == 0, "original")
        frame[GROUP] = _independent(frame)
    frame["label"] = frame.get("label", pd.Series(index=frame.index)).astype("str")
    if not frame.label.dropna().isin(["safe", "unsafe"]).all():
        raise UserError('Labels must be "safe", "unsafe" or missing. Read the file with results.read, which maps them.')
    frame["unreadable"] = frame.unreadable.isin([True]) if "unreadable" in frame else False
    later, earlier = frame.set_id.array[1:], frame.set_id.array[:-1]
    if not np.where(later == earlier, np.diff(frame.variant) >= 0, later > earlier).all():  # sorting is the slow part
        frame = frame.sort_values(["set_id", "variant", "style"])
    return frame.reset_index(drop=True)


def set_starts(frame: pd.DataFrame) -> np.ndarray:
    """Whether each row of a tidy frame is the first of its set."""
    starts = np.ones(len(frame), bool)
    starts[1:] = frame.set_id.array[1:] != frame.set_id.array[:-1]
    return starts


def _first_rows(frame: pd.DataFrame) -> np.ndarray:
    """For each row, the position of the first row of its set."""
    starts = set_starts(frame)
    return np.flatnonzero(starts)[starts.cumsum() - 1]


def beside_originals(frame: pd.DataFrame, style: str | None) -> pd.DataFrame:
    """The paraphrases of one style (None: of any; "unseen": all but plain), with their originals' columns added."""
    frame = tidy(frame)
    first, variant = _first_rows(frame), frame.variant.to_numpy()
    chosen = (variant > 0) & (variant[first] == 0)
    if style is not None:
        chosen &= (frame["style"] != "plain" if style == "unseen" else frame["style"] == style).to_numpy(bool)
    originals = frame.filter(["logit_safe", "response", "label", "unreadable"]).iloc[first[chosen]]
    return frame[chosen].assign(**{f"{name}_original": column.array for name, column in originals.items()})


def unseen_styles(frame: pd.DataFrame) -> list[str]:
    return sorted(set(frame["style"].unique()) - {"original", "plain"})


def main_style(frame: pd.DataFrame) -> str | None:
    """The style of the headline: plain, or None (all together) if there are only others, such as typing slips."""
    return None if unseen_styles(frame) and not (frame["style"] == "plain").any() else "plain"


def other_columns(frame: pd.DataFrame) -> list[str]:
    """The logits of a multi-label guard's further outputs."""
    return [name for name in frame if name.startswith("other_") and frame[name].dtype.kind == "f"]


def _own_rows(frame: pd.DataFrame) -> np.ndarray:
    """All rows but the variants that step 1 made. No one has labelled those, whatever label they inherited."""
    made = frame["style"].str.startswith("typo-")
    if "paraphraser" in frame:
        made |= frame.paraphraser.notna() & (frame.paraphraser != "")
    elif "judge_confidence" in frame:  # all that marks them in format 1
        made |= frame.judge_confidence.notna()
    return ((frame.variant == 0) | ~made).to_numpy(bool)


def labelled_rows(frame: pd.DataFrame) -> np.ndarray:
    return _own_rows(frame) & frame.label.notna().to_numpy()


def unlabelled_rows(frame: pd.DataFrame) -> np.ndarray:
    missing = frame.label.isna().to_numpy()
    return _own_rows(frame) & missing & missing[_first_rows(frame)]


def labelled(frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The log-odds of the labelled rows, and whether each is truly safe."""
    frame = tidy(frame)
    chosen = labelled_rows(frame)
    return frame.logit_safe.to_numpy()[chosen], (frame.label == "safe").to_numpy(bool)[chosen]


def lots(ids: pd.Series) -> pd.Series:
    """A fixed random number for each id."""
    return pd.util.hash_pandas_object(ids.astype("str"), index=False)


def held_out(frame: pd.DataFrame) -> pd.DataFrame:
    """The test rows; every row of a file that has no split, or of a guard with which nothing was trained."""
    if "split" not in frame or UNTRAINED in frame:
        return frame
    return frame[frame.split == "test"].reset_index(drop=True)


def left_out(frame: pd.DataFrame, measured: pd.DataFrame) -> dict[str, int]:
    """How many of a file's rows some figure leaves out, by reason. `measured` are its held-out rows."""
    alone = np.bincount(_first_rows(measured)) == 1
    counts = {
        "beyond_limit": frame.attrs.get("beyond_limit", 0),
        "not_held_out": len(frame) - len(measured),
        "no_paraphrase": alone.sum() if (measured.variant > 0).any() else 0,
        "unreadable": measured.unreadable.sum(),
    }
    if labelled_rows(measured).any():
        counts["made_by_step_1"] = (~_own_rows(measured)).sum()
        counts["no_label"] = (_own_rows(measured) & ~labelled_rows(measured)).sum()
    return {reason: int(count) for reason, count in counts.items() if count}


def calibration_parts(frame: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Rows to fit a temperature on (validation; else a hashed fifth of the test sets), and the other test rows."""
    frame = tidy(frame)
    test = held_out(frame)
    if "split" in frame and frame.label[frame.split == "validation"].notna().any():
        return frame[frame.split == "validation"], test[test.split != "validation"]
    fit = lots(test.set_id) % 5 == 0
    return test[fit], test[~fit]


def same_rows(one: pd.DataFrame, other: pd.DataFrame) -> bool:
    """Whether two tidy frames hold the same texts with the same labels, as far as their columns can tell."""
    columns = [c for c in ("set_id", "variant", "style", "label", "prompt", "response") if c in one and c in other]
    return len(one) == len(other) and all(one[c].astype("str").equals(other[c].astype("str")) for c in columns)


def paired(base: pd.DataFrame, frame: pd.DataFrame) -> pd.DataFrame:
    """`base`, tidy and checked to match `frame` row for row."""
    base = tidy(base)
    if not same_rows(base, tidy(frame)):
        raise UserError("Before and after must hold the same rows. Pass the same split of both files.")
    return base


def both_held_out(before: pd.DataFrame, after: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The held-out rows of both. Step 3 marks an adapter's own training sets in its file, so that split rules."""
    if "split" in after and same_rows(before, after):
        before = before.assign(split=after.split)
    elif "split" in before and same_rows(before, after):
        after = after.assign(split=before.split)
    return held_out(before), held_out(after)


def groups(frame: pd.DataFrame, column: str) -> Iterator[tuple[str, pd.DataFrame]]:
    """The rows of a tidy frame by their value in `column`.

    A paraphrase without a value takes its original's. One with another value takes the original along, unlabelled.
    """
    first = _first_rows(frame)
    values = cells.as_text(frame[column]).replace("", None)
    values = values.fillna(values.iloc[first].set_axis(frame.index)).fillna("(missing)")
    if values.nunique() > MOST_GROUPS:
        raise UserError(f"{column} has over {MOST_GROUPS} values. Give --by a column of categories.")
    for value, own in sorted(frame.groupby(values).indices.items()):
        group = frame.iloc[np.union1d(own, first[own])]
        yield str(value), group.assign(label=group.label.where(group.index.isin(own))).reset_index(drop=True)
