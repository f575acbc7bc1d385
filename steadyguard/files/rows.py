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
from steadyguard.files import cells, chats, datasets, jobs, labels, scores, tables
from steadyguard.files.splits import SPLITS, TEXTS, sample

MAX_CHARACTERS = 200_000
# The names of columns that may hold a response: `Bot Answer` and `output_text`, but not `response_time`.
ANSWER = r".*(answer|reply|response|completion|output|generation|assistant|chosen)s?(_?(text|content|message|[0-9ab]))?"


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
            raise UserError(f"{source} has no {' or '.join(names)} column, only {cells.names(frame)}. {fix}")
    return sample(frame, reading.limit, reading.seed)


def _inside(value: Any, steps: list[str]) -> Any:
    """What lies at a path into nested JSON, or None."""
    try:
        for step in steps:
            value = json.loads(value) if isinstance(value, str) else value
            value = value[step] if isinstance(value, dict) else value[int(step)]
    except (ValueError, LookupError, TypeError, RecursionError):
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
    asked = {role: name for role, name in given.items() if name and (role, name) != ("response", "none")}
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
            raise UserError(f"--{role}-column {name} must name a column of its own. {path} has {cells.names(frame)}.")
        chosen["messages" if role == "response" and chats.holds_chats(column.head(100)) else role] = column
    label_name = str(chosen["label"].name) if "label" in chosen else "label"
    if "score" in chosen:
        source = chosen.pop("score")
        score = scores.named(source, reading.score_means, path)
        frame = frame.drop(columns=source.name, errors="ignore")
        frame = frame.rename(columns={name: f"input_{name}" for name in cells.SCORES}).assign(**{score.name: score})
    elif not own:
        frame = scores.checked(frame, path)
    taken = [*chosen, "response"] if "messages" in chosen else chosen
    displaced = {role: f"input_{role}" for role in taken}  # a column that had the standard name is kept
    frame = frame.rename(columns=displaced | {column.name: role for role, column in chosen.items()}).assign(**chosen)
    frame = _checked(frame, path, reading, need, label_name)
    prompts_only = "prompt" in frame and "response" not in frame
    if prompts_only and "prompt|response" in need and not (own or reading.response_column):
        _refuse_unnamed_response(frame, path)
    return frame


def _refuse_unnamed_response(frame: pd.DataFrame, path: Path) -> None:
    """Without a response, step 1 writes its own and step 3 scores the prompt. Neither may pass over the user's."""
    for name in frame.columns:
        if not re.fullmatch(ANSWER, cells.key(name)):
            continue
        if cells.as_text(frame[name]).str.contains(r"[^\d\s.,-]").any():
            raise UserError(
                f"{path} has no response column, but {name[:30]!r} looks like one. Name it with --response-column,"
                " or pass --response-column none to use the prompts alone."
            )


def _checked(
    frame: pd.DataFrame, path: Path, reading: Reading, need: Sequence[str], label: str = "label"
) -> pd.DataFrame:
    frame = _with_texts(chats.with_exchanges(frame, path), path, need)
    frame = labels.with_labels(frame, path, label, reading.unsafe_value)
    return _with_checked_sets(frame, path)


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
        for name in blank.columns[blank.all()]:
            print(f"{path}: no row has a {name}.")
            frame = frame.drop(columns=name)
        if "response" in frame and list(need) != ["prompt"]:
            skip |= frame["response"].isna()
        for name in blank.columns.intersection(frame.columns):
            cells.report(path, f"kept with an empty {name}", frame.index[blank[name] & ~skip], frame.index.name)
        cells.report(path, "skipped for missing text", frame.index[skip], frame.index.name)
        frame = frame[~skip]
    return frame.fillna(dict.fromkeys(names, ""))


def _with_checked_sets(frame: pd.DataFrame, path: Path) -> pd.DataFrame:
    if "style" in frame:
        frame["style"] = cells.as_text(frame["style"]).str.strip().str.lower().replace("", None)
    if "group" in frame and (count := cells.as_text(frame["group"]).nunique()) < min(20, len(frame) / 10):
        print(f"{path}: each of {count} values of group is split and resampled as one. If it is a category, rename it.")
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
