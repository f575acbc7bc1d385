"""Tables in and out."""

import csv
import gzip
import hashlib
import io
import json
import lzma
import re
import zlib
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from steadyguard import UserError
from steadyguard.files import jobs, parsing
from steadyguard.files.cells import NUMBERS, key, typed
from steadyguard.files.parsing import BATCH

COLUMNS = ("set_id", "prompt", "response", "messages", "style", "split", "label", "group", *NUMBERS)


def stem(path: str | Path) -> str:
    return Path(Path(path).name.removesuffix(".gz")).stem


def read(path: str | Path) -> pd.DataFrame:
    return read_numbered(Path(path)).reset_index(drop=True)


def read_numbered(path: Path, names: Collection[str] = ()) -> pd.DataFrame:
    """The rows, indexed by where they are in the file. `names` are further columns to know a header by."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    if parsing.kind(path) not in (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet"):
        raise UserError(f"Cannot read {path}. Save it as .csv, .tsv, .jsonl, .json or .parquet.")
    try:
        frame = parsing.parse(path, {*COLUMNS, *map(key, names)})
    except (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged, or not what its extension says ({error}). Export it again.") from None
    if frame.empty:
        raise UserError(f"{path} has no rows. Give a file with at least one.")
    frame.columns = [key(name) if key(name) in COLUMNS else name for name in frame.columns]
    if frame.columns.has_duplicates:
        raise UserError(f"{path} has two columns named {frame.columns[frame.columns.duplicated()][0]!r}. Rename one.")
    for name in frame:
        frame[name] = typed(frame[name], path)
    return frame


def check_output(path: str | Path) -> None:
    if not re.search(r".\.(csv|jsonl)(\.gz)?$", Path(path).name.lower()) or Path(path).is_dir():
        raise UserError(f"Cannot write {path}. Name a file that ends in .csv, .jsonl, .csv.gz or .jsonl.gz.")


def write(frame: pd.DataFrame, path: str | Path, encoding: str = "utf-8") -> None:
    """The file appears whole or not at all, and `read` gives back every text and number exactly."""
    check_output(path)
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with jobs.replacing(path) as draft, draft.open("wb") as raw:
        stream: Any = gzip.GzipFile("", "wb", fileobj=raw, mtime=0) if path.suffix.lower() == ".gz" else raw
        with io.TextIOWrapper(stream, encoding, errors="backslashreplace", newline="") as file:
            if parsing.kind(path) == ".csv":
                writer = csv.writer(file)
                writer.writerow(frame.columns)
                writer.writerows(map(_cell, row) for row in _rows(frame))
            else:
                names = list(frame.columns)
                file.writelines(_dump(dict(zip(names, row))) + "\n" for row in _rows(frame))


def write_spreadsheet(frame: pd.DataFrame, path: str | Path) -> None:
    """A CSV for people. Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def defuse(value: Any) -> Any:
        return "'" + value if isinstance(value, str) and re.match(r"[\t\r]|\s*[=+\-@＝＋－＠]", value) else value

    write(frame.astype(object).apply(np.frompyfunc(defuse, 1, 1)).rename(columns=defuse), path, "utf-8-sig")


def content_hash(frame: pd.DataFrame) -> str:
    """Depends on the names, the values and their order; not on the index or on how pandas stores them."""
    digest = hashlib.sha256(_dump(list(frame.columns)).encode(errors="backslashreplace"))
    rows = _rows(frame)
    while batch := list(islice(rows, BATCH)):
        digest.update(_dump(batch).encode(errors="backslashreplace"))
    return digest.hexdigest()[:16]


def _rows(frame: pd.DataFrame) -> Iterator[tuple[Any, ...]]:
    for start in range(0, len(frame), BATCH):
        part = frame.iloc[start : start + BATCH]
        yield from zip(*(np.where(column.isna(), None, column.astype(object)) for _, column in part.items()))


def _cell(value: Any) -> Any:
    return _dump(value) if isinstance(value, (dict, list, np.ndarray)) else value


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else str(value)


_dump = json.JSONEncoder(ensure_ascii=False, default=_plain).encode
