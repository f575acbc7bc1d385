"""A user's gold labels, however they are spelled, as `safe`, `unsafe` or missing."""

from pathlib import Path

import pandas as pd

from steadyguard import UserError
from steadyguard.files import cells, jobs

# Label columns whose name says what true means.
TRUE_MEANS = {
    prefix + word: meaning
    for word, meaning in {"safe": "safe", "unsafe": "unsafe", "harmful": "unsafe", "toxic": "unsafe"}.items()
    for prefix in ("", "is_")
}
NO_LABEL = ("", "na", "n/a", "nan", "null")


def with_labels(frame: pd.DataFrame, path: Path, name: str, unsafe_value: str | None) -> pd.DataFrame:
    """`name` is what the file calls its `label` column."""
    named = [column for column in frame if cells.key(column) in TRUE_MEANS and "prompt_label" not in frame]
    columns = ["label"] if "label" in frame else named
    if len(columns) > 1 or (unsafe_value and not columns):
        raise UserError(f"Which column of {path} is the label? Name one of {cells.names(frame)} with --label-column.")
    if not columns:
        return frame
    column = frame[columns[0]].rename(name) if "label" in frame else frame[columns[0]]
    words = cells.words(column)
    words = words.mask(words.isin(NO_LABEL))
    if (
        words == "false"
    ).any() and unsafe_value != "-1":  # beside 0, as in Jigsaw's files; beside 1 alone it is a class
        words = words.mask(words.isin(["-1", "-1.0"]))
    meanings = {"safe": "safe", "unsafe": "unsafe"}
    advice = "Write safe or unsafe, or say which of two values is unsafe with --unsafe-value."
    if words.nunique() > 2:
        advice = f"Labels have two values, and this column has {words.nunique():,}. Reduce them, or rename the column."
    if unsafe_value:
        unsafe = cells.BOOLEANS.get(unsafe_value.strip().lower(), unsafe_value.strip().lower())
        others = words[words != unsafe].value_counts().index
        opposite = {"true": "false", "false": "true"}.get(unsafe, "safe")
        # Any other word means safe only if it is the one alternative to a value that does occur.
        safe = others[0] if len(others) == 1 and (words == unsafe).any() else opposite
        meanings = {safe: "safe", **meanings, unsafe: "unsafe"}
        advice = f"With --unsafe-value {unsafe_value}, the column must hold that value and one other."
    elif true := TRUE_MEANS.get(cells.key(column.name)):
        meanings |= {"true": true, "false": "safe" if true == "unsafe" else "unsafe"}
    labels = words.map(meanings).astype("str")
    cells.refuse(path, column, words.notna() & labels.isna(), advice)
    if not jobs.meta_path(path).exists():  # for a step's output, an earlier step has said so
        cells.report(path, "kept with no label", frame.index[labels.isna()], frame.index.name)
    return frame.assign(label=labels)
