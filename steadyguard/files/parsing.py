"""CSV, TSV, JSON and Parquet files as frames whose index says where each row lies in the file."""

import csv
import gzip
import io
import json
import lzma
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from steadyguard import UserError
from steadyguard.files.cells import as_text, key, report, whole_characters
from steadyguard.files.splits import SPLITS

MAX_BYTES, MAX_ROWS = 2**30, 5_000_000
BATCH = 20_000  # rows held as Python objects at one time
BLOCK = 2**20  # bytes read at one time
ENCODINGS = ["utf_16", "cp1252", "gb18030", "big5", "cp932", "euc_jp", "cp949"]

Records = Iterator[tuple[int, Any]]  # (line number, row)


def parse(path: Path, known: set[str]) -> pd.DataFrame:
    """`known` holds the column names to know a header by."""
    if kind(path) == ".parquet":
        return _parquet(path)
    if kind(path) == ".json":
        return _frame(_json(path), "row")
    if kind(path) in (".jsonl", ".ndjson"):
        return _frame(_json_lines(path), "line")
    return _delimited(path, known)


def kind(path: Path) -> str:
    return Path(re.sub(r"\.[gx]z$", "", path.name.lower())).suffix


def _check_size(path: Path, size: int, rows: int) -> None:
    if size > MAX_BYTES or rows > MAX_ROWS:
        raise UserError(f"{path} is over the limit of {MAX_BYTES:,} bytes or {MAX_ROWS:,} rows (lines). Split it.")


def _open(path: Path) -> io.TextIOWrapper:
    _check_size(path, path.stat().st_size, 0)
    opener: Any = {".gz": gzip.open, ".xz": lzma.open}.get(path.suffix.lower(), open)
    with opener(path, "rb") as file:
        data = b"".join(islice(iter(partial(file.read, BLOCK), b""), MAX_BYTES // BLOCK + 1))
    _check_size(path, len(data), data.count(b"\n"))
    try:
        data.decode()  # valid UTF-8 is never guessed at: look-alike letters and symbols would pass for a code page
    except UnicodeDecodeError:
        match = charset_normalizer.from_bytes(data, cp_isolation=ENCODINGS, preemptive_behaviour=False).best()
        if match is None:
            raise UserError(f"{path} is in an unknown encoding, or mixes two. Save it as UTF-8.") from None
        print(f"{path} is not UTF-8, and is read as {match.encoding}. If that is wrong, save it as UTF-8.")
        data = match.output()
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", newline="")


def _parquet(path: Path) -> pd.DataFrame:
    with pq.ParquetFile(path) as file:
        size = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
        _check_size(path, size, file.metadata.num_rows)
        frame = file.read().to_pandas(integer_object_nulls=True, ignore_metadata=True)
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="row"))


def _joined(whole: dict[str, Any]) -> list[Any]:
    """The rows of an object's lists. Their names become the `split`, or else, if there are several, a `list` column."""
    lists = {name: rows for name, rows in whole.items() if isinstance(rows, list)}
    lists = {name: rows for name, rows in lists.items() if any(isinstance(row, dict) for row in rows)}
    column = "split" if SPLITS.keys() & map(key, lists) else "list"
    if column == "list" and len(lists) == 1:
        return lists.popitem()[1]
    return [{column: name} | row if isinstance(row, dict) else row for name, rows in lists.items() for row in rows]


def _json(path: Path) -> Records:
    try:
        rows = json.load(_open(path))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). If it has one object a line, name it .jsonl.") from None
    if isinstance(rows, dict):  # such as {"data": [...]}
        rows = _joined(rows)
    if not isinstance(rows, list) or not rows or not all(isinstance(row, dict) for row in rows):
        raise UserError(f'{path} has no rows. It should hold a list of objects, as in [{{"response": "..."}}].')
    _check_size(path, 0, len(rows))
    return enumerate(rows, 1)


def _json_lines(path: Path) -> Records:
    empty = []
    for number, line in enumerate(_open(path), 1):
        try:
            row = {} if line.isspace() else json.loads(line)
        except ValueError:
            row = None
        if not isinstance(row, dict):
            raise UserError(f"{path}, line {number} is not one whole JSON object. Repair or remove that line.")
        if row:
            yield number, row
        else:
            empty.append(number)
    report(path, "skipped as empty", empty)


def _width(cells: list[str]) -> int:
    return max((i for i, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _header(lines: list[str], delimiters: str, known: set[str]) -> tuple[int, str, list[str]] | None:
    """The first line that names a known column, or else the first with anything on it: (number, delimiter, cells)."""
    first = None
    above = dict.fromkeys(delimiters, 0)  # the widest line since the last empty one
    for number, line in enumerate(lines, 1):
        if not line.strip(delimiters + "\r\n "):
            above = dict.fromkeys(delimiters, 0)
            continue
        readings = [(number, delimiter, next(csv.reader([line], delimiter=delimiter))) for delimiter in delimiters]
        readings.sort(key=lambda reading: -len(reading[2]))
        first = first or readings[0]
        for _, delimiter, cells in readings:
            # One known word under a line as wide is a value, such as `prompt` in a column of types.
            named = len(known.intersection(map(key, cells)))
            if named > 1 or (named and _width(cells) > above[delimiter]):
                return number, delimiter, cells
            above[delimiter] = max(above[delimiter], _width(cells))
    return first


def _swallows_rows(cells: list[str]) -> bool:
    """In a TSV that was written without quoting, a `"` at the start of a text runs on to the next `"`."""
    lines = [line for line in re.split(r"[\r\n]", "\t".join(cells)) if line]
    return len(lines) > 1 and len(cells) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines)


def _delimited(path: Path, known: set[str]) -> pd.DataFrame:
    csv.field_size_limit(MAX_BYTES)
    file = _open(path)
    header = _header(list(islice(file, 20)), "\t,;|" if kind(path) == ".tsv" else ",;\t|", known)
    if header is None:
        return pd.DataFrame()
    first, delimiter, cells = header
    report(path, "skipped above the header", range(1, first))
    file.seek(0)
    spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])  # typed as `a, b, c`
    reader = csv.reader(islice(file, first - 1, None), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    records = _cells(path, reader, first)
    names = [name or f"Unnamed: {i}" for i, name in enumerate(next(records)[1])]
    return _frame(records, "line", names)


def _cells(path: Path, reader: Any, first: int) -> Records:
    """The header, then every row that holds something."""
    line, empty, repeats = first, [], []
    try:
        header = next(reader)
        width = max(_width(header), 1)
        yield line, header[:width]
        line = first + reader.line_num
        for cells in reader:
            if not "".join(cells).strip():
                empty.append(line)
            elif cells == header and width > 1:
                repeats.append(line)
            elif len(cells) < width or any(cells[width:]):
                raise csv.Error(f"{len(cells)} cells under a header of {width}")
            elif reader.dialect.delimiter == "\t" and _swallows_rows(cells):
                raise csv.Error("its quotation mark takes in the rows below")
            else:
                yield line, cells[:width]
            line = first + reader.line_num
    except csv.Error as error:
        advice = "Complete the row, put quotes around text that holds separators or quotes, and double those inside."
        raise UserError(f"{path}, line {line} is not a whole row ({error}). {advice}") from None
    report(path, "skipped as empty", empty)
    report(path, "skipped for repeating the header", repeats)


def _frame(records: Records, unit: str, names: list[str] | None = None) -> pd.DataFrame:
    """Collect rows with no change of type: pandas left alone would make floats of integers beside a gap."""
    parts = []
    while batch := dict(islice(records, BATCH)):
        part = pd.DataFrame(list(batch.values()), index=np.fromiter(batch, int), columns=names, dtype=object)
        parts.append(part.apply(lambda column: as_text(column) if _holds(column, "string") else column))
    frame = pd.concat(parts) if parts else pd.DataFrame()
    for name in frame.columns[frame.dtypes == "object"]:
        if _holds(frame[name], "string", "floating") or (
            _holds(frame[name], "integer", "boolean") and not frame[name].hasnans
        ):
            frame[name] = frame[name].infer_objects()
        else:
            frame[name] = pd.Series(map(whole_characters, frame[name]), frame.index, object)
    return frame.rename_axis(unit)


def _holds(column: pd.Series, *kinds: str) -> bool:
    return pd.api.types.infer_dtype(column, skipna=True) in kinds
