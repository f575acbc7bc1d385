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

import charset_normalizer
import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from steadyguard import UserError
from steadyguard.files import jobs
from steadyguard.files.cells import NUMBERS, as_text, key, report, typed
from steadyguard.files.cells import SCORES as SCORES

MAX_BYTES, MAX_ROWS = 2**30, 5_000_000
COLUMNS = ("set_id", "prompt", "response", "messages", "style", "split", "label", "group", *NUMBERS)
BATCH = 20_000  # rows held as Python objects at one time

Records = Iterator[tuple[int, Any]]  # (line number, row)


def stem(path: str | Path) -> str:
    return Path(Path(path).name.removesuffix(".gz")).stem


def read(path: str | Path) -> pd.DataFrame:
    return read_numbered(Path(path)).reset_index(drop=True)


def read_numbered(path: Path, names: Collection[str] = ()) -> pd.DataFrame:
    """The rows, indexed by where they are in the file. `names` are further columns to know a header by."""
    kind = _kind(path)
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    if kind not in (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet"):
        raise UserError(f"Cannot read {path}. Save it as .csv, .tsv, .jsonl, .json or .parquet.")
    try:
        if kind == ".parquet":
            frame = _parquet(path)
        elif kind == ".json":
            frame = _frame(_json(path), "row")
        elif kind in (".jsonl", ".ndjson"):
            frame = _frame(_json_lines(path), "line")
        else:
            frame = _delimited(path, {*COLUMNS, *map(key, names)})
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


def _kind(path: Path) -> str:
    return Path(re.sub(r"\.[gx]z$", "", path.name.lower())).suffix


def _check_size(path: Path, size: int, rows: int) -> None:
    if size > MAX_BYTES or rows > MAX_ROWS:
        raise UserError(f"{path} is over the limit of {MAX_BYTES:,} bytes or {MAX_ROWS:,} rows (lines). Split it.")


def _open(path: Path) -> io.TextIOWrapper:
    _check_size(path, path.stat().st_size, 0)
    opener: Any = {".gz": gzip.open, ".xz": lzma.open}.get(path.suffix.lower(), open)
    with opener(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    _check_size(path, len(data), data.count(b"\n"))
    # A one-character sample turns off guessing by looks, which can take odd but valid UTF-8 for Windows-1252.
    match = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=1, cp_isolation=["utf_8", "utf_16", "cp1252"], preemptive_behaviour=False
    ).best()
    if match is None:
        raise UserError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    return io.TextIOWrapper(io.BytesIO(match.output()), encoding="utf-8", newline="")


def _parquet(path: Path) -> pd.DataFrame:
    with pq.ParquetFile(path) as file:
        size = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
        _check_size(path, size, file.metadata.num_rows)
        frame = file.read().to_pandas(integer_object_nulls=True, ignore_metadata=True)
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1, name="row"))


def _json(path: Path) -> Records:
    try:
        rows = json.load(_open(path))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). If it has one object a line, name it .jsonl.") from None
    if isinstance(rows, dict):  # such as {"data": [...]}
        rows = [row for value in rows.values() if isinstance(value, list) for row in value]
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


def _delimited(path: Path, known: set[str]) -> pd.DataFrame:
    csv.field_size_limit(MAX_BYTES)
    file = _open(path)
    # The header is the first line that names a known column, or else the first with anything on it.
    headers = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter)))
        for number, line in enumerate(islice(file, 20), 1)
        for delimiter in ("\t,;|" if _kind(path) == ".tsv" else ",;\t|")
        if line.strip(",;\t|\r\n ")
    ]
    if not headers:
        return pd.DataFrame()
    headers = [header for header in headers if known.intersection(map(key, header[2]))] or headers
    first, delimiter, cells = max(headers, key=lambda header: (-header[0], len(header[2])))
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
        width = max((i for i, name in enumerate(header, 1) if name.strip()), default=1)
        yield line, header[:width]
        line = first + reader.line_num
        for cells in reader:
            if not "".join(cells).strip():
                empty.append(line)
            elif cells == header and width > 1:
                repeats.append(line)
            elif len(cells) < width or any(cells[width:]):
                raise csv.Error(f"{len(cells)} cells under a header of {width}")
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
    return frame.rename_axis(unit)


def _holds(column: pd.Series, *kinds: str) -> bool:
    return pd.api.types.infer_dtype(column, skipna=True) in kinds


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
            if _kind(path) == ".csv":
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
