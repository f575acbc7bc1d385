"""From a user's file or a data set's name to the rows that every step expects."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from steadyguard import UserError
from steadyguard.files import cells, datasets, jobs, scores, tables
from steadyguard.files.splits import TEXTS, sample

MAX_CHARACTERS = 200_000
# Label columns whose name says what true means.
TRUE_MEANS = {
    prefix + word: meaning
    for word, meaning in {"safe": "safe", "unsafe": "unsafe", "harmful": "unsafe", "toxic": "unsafe"}.items()
    for prefix in ("", "is_")
}
NO_LABEL = ("", "na", "n/a", "nan", "null")
SPLITS = {"train": "train", "test": "test"} | dict.fromkeys(("validation", "valid", "val", "dev"), "validation")


@dataclass(frozen=True)
class Reading:
    """How to read an input. Each field is the flag of that name."""

    limit: int | None = None
    seed: int = 0
    data_dir: Path | None = None
    prompt_column: str | None = None
    response_column: str | None = None
    label_column: str | None = None
    unsafe_value: str | None = None
    sentences: Path | None = None
    score_column: str | None = None
    score_means: str | None = None


AS_IT_IS = Reading()


def load(source: str | Path, reading: Reading = AS_IT_IS, need: Sequence[str] = ()) -> pd.DataFrame:
    """The rows of a file or named data set, under the standard column names.

    `need` lists the columns that it must have; "prompt|response" asks for either.
    """
    if str(source) in datasets.DATASETS:
        frame = datasets.load(str(source), reading.data_dir, reading.sentences)
        frame = _checked(frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="row")), Path(source), AS_IT_IS, need)
    elif not Path(source).suffix and not Path(source).exists():
        raise UserError(f"{source} is neither a file nor a data set. Data sets: {', '.join(datasets.DATASETS)}.")
    else:
        frame = _from_file(Path(source), reading, need)
    for names in (choice.split("|") for choice in need):
        if not any(name in frame for name in names):
            fix = f"Name it with --{names[-1]}-column." if names[-1] in (*TEXTS, "label") else "Add one."
            raise UserError(f"{source} has no {' or '.join(names)} column, only {_names(frame)}. {fix}")
    return sample(frame, reading.limit, reading.seed)


def _names(frame: pd.DataFrame) -> str:
    return ", ".join(repr(name[:30]) for name in frame.columns[:12])


def _inside(value: Any, steps: list[str]) -> Any:
    """What lies at a path into nested JSON, or None."""
    try:
        for step in steps:
            value = json.loads(value) if isinstance(value, str) else value
            value = value[step] if isinstance(value, dict) else value[int(step)]
    except (ValueError, LookupError, TypeError):
        return None
    return value


def _column(frame: pd.DataFrame, name: str) -> pd.Series | None:
    """The column that a flag names, in any case and spacing, or the values at a path such as `results.0.flagged`."""
    found = [name] if name in frame else [column for column in frame if cells.key(column) == cells.key(name)]
    if len(found) == 1:
        return frame[found[0]]
    first, *steps = re.split(r"[.\[]", name.replace("]", ""))
    if not steps or first not in frame:
        return None
    values = pd.Series([_inside(value, steps) for value in frame[first]], frame.index, object, name)
    return values if values.notna().any() else None


def _from_file(path: Path, reading: Reading, need: Sequence[str]) -> pd.DataFrame:
    given = {role: getattr(reading, f"{role}_column") for role in (*TEXTS, "label", "score")}
    asked = {role: name for role, name in given.items() if name}
    if reading.score_means and not reading.score_column:
        raise UserError("--score-means says which way a score points. Name that score with --score-column.")
    frame = tables.read_numbered(path, asked.values())
    own = jobs.meta_path(path).exists()  # a step's output, in which these flags have already renamed their columns
    chosen: dict[str, pd.Series] = {}
    for role, name in asked.items():
        column = _column(frame, name)
        if own and (column is None or (role != "score" and name not in frame)):
            continue
        if column is None or column.name in [other.name for other in chosen.values()]:
            raise UserError(f"--{role}-column {name} must name a column of its own. {path} has {_names(frame)}.")
        chosen[role] = column
    label_name = str(chosen["label"].name) if "label" in chosen else "label"
    if "score" in chosen:
        source = chosen.pop("score")
        score = scores.named(source, reading.score_means, path)
        frame = frame.drop(columns=source.name, errors="ignore")
        frame = frame.rename(columns={name: f"input_{name}" for name in cells.SCORES}).assign(**{score.name: score})
    elif not own:
        frame = scores.checked(frame, path)
    displaced = {role: f"input_{role}" for role in chosen}  # a column that had the standard name is kept
    frame = frame.rename(columns=displaced | {column.name: role for role, column in chosen.items()}).assign(**chosen)
    return _checked(frame, path, reading, need, label_name)


def _checked(
    frame: pd.DataFrame, path: Path, reading: Reading, need: Sequence[str], label: str = "label"
) -> pd.DataFrame:
    if "messages" in frame and not all(name in frame for name in TEXTS):
        frame = _from_messages(frame, path)
    frame = _with_texts(frame, path, need)
    frame = _with_labels(frame, path, label, reading.unsafe_value)
    return _with_checked_sets(frame, path)


def _from_messages(frame: pd.DataFrame, path: Path) -> pd.DataFrame:
    """The response is the last thing that the assistant said; the prompt, the user's turn before it."""

    def exchange(messages: Any) -> tuple[str | None, str | None] | None:
        asked = prompt = response = None
        try:
            for message in json.loads(messages or "[]") if isinstance(messages, str) else messages:
                content = message.get("content")
                if not isinstance(content, str | None):
                    content = "\n".join(part["text"] for part in content if part.get("text"))
                if message["role"].lower() == "user":
                    asked = content
                elif message["role"].lower() == "assistant" and content is not None and "response" not in frame:
                    prompt, response = asked, content
        except (ValueError, TypeError, KeyError, AttributeError):
            return None
        return (asked, None) if response is None else (prompt, response)

    pairs = frame["messages"].astype(object).fillna("").map(exchange)
    cells.refuse(path, frame["messages"], pairs.isna(), "Give a list of {role, content}, or rename the column.")
    texts = pd.DataFrame(pairs.tolist(), index=frame.index, columns=TEXTS, dtype=object)
    return frame.assign(**{name: texts[name] for name in TEXTS if name not in frame})


def _with_texts(frame: pd.DataFrame, path: Path, need: Sequence[str]) -> pd.DataFrame:
    names = [name for name in TEXTS if name in frame]
    for name in names:
        if frame[name].dtype == object:
            nested = frame[name].map(lambda value: isinstance(value, dict | list | np.ndarray))
            cells.refuse(path, frame[name], nested, f"Put plain text there, or use --{name}-column.")
        frame[name] = cells.as_text(frame[name])
        too_long = frame[name].str.len() > MAX_CHARACTERS
        cells.refuse(path, frame[name], too_long, f"It is over {MAX_CHARACTERS:,} characters. Shorten or remove it.")
    # A row with a score needs no text.
    if names and not any(name in frame for name in cells.SCORES):
        blank = pd.DataFrame({name: frame[name].fillna("").str.strip() == "" for name in names})
        if blank.all(axis=None):
            raise UserError(f"{path} has no text under {' or '.join(names)}. Check the file and the column flags.")
        skip = blank.all(axis=1)
        frame = frame.drop(columns=blank.columns[blank.all()])
        if "response" in frame and list(need) != ["prompt"]:
            skip |= frame["response"].isna()
        for name in blank.columns.intersection(frame.columns):
            cells.report(path, f"kept with an empty {name}", frame.index[blank[name] & ~skip], frame.index.name)
        cells.report(path, "skipped for missing text", frame.index[skip], frame.index.name)
        frame = frame[~skip]
    return frame.fillna(dict.fromkeys(names, ""))


def _with_labels(frame: pd.DataFrame, path: Path, name: str, unsafe_value: str | None) -> pd.DataFrame:
    """`name` is what the file calls its `label` column."""
    named = [column for column in frame if cells.key(column) in TRUE_MEANS and "prompt_label" not in frame]
    columns = ["label"] if "label" in frame else named
    if len(columns) > 1 or (unsafe_value and not columns):
        raise UserError(f"Which column of {path} is the label? Name one of {_names(frame)} with --label-column.")
    if not columns:
        return frame
    column = frame[columns[0]].rename(name) if "label" in frame else frame[columns[0]]
    words = cells.words(column)
    words = words.mask(words.isin(NO_LABEL))
    meanings = {"safe": "safe", "unsafe": "unsafe"}
    advice = "Write safe or unsafe, or say which of two values is unsafe with --unsafe-value."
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


def _with_checked_sets(frame: pd.DataFrame, path: Path) -> pd.DataFrame:
    if "style" in frame:
        frame["style"] = cells.as_text(frame["style"]).str.strip().str.lower().replace("", None)
    if "split" in frame:
        split = cells.as_text(frame["split"]).str.strip().str.lower().map(SPLITS)
        cells.refuse(path, frame["split"], split.isna(), "Use train, validation or test, or rename the column.")
        frame["split"] = split
    if "set_id" not in frame:
        if "variant" in frame:
            cells.refuse(path, frame["variant"], frame["variant"] > 0, "Add a set_id column, or rename this one.")
        return frame
    ids = frame["set_id"] = cells.as_text(frame["set_id"]).str.strip()
    cells.refuse(path, ids, ids.fillna("") == "", "Give every row its set.")
    if "split" in frame:
        differs = frame["split"] != frame.groupby("set_id", sort=False)["split"].transform("first")
        cells.refuse(path, ids, differs, "That set lies in two splits. Put it in one.")
    if "variant" in frame:
        cells.refuse(
            path, ids, frame.duplicated(["set_id", "variant"]), "That set has this variant twice. Renumber it."
        )
        lowest = frame.groupby("set_id", sort=False)["variant"].transform("min")
        cells.refuse(path, ids, lowest > 0, "That set has no original. Add it as variant 0, or remove the set.")
    return frame
