"""Outputs that survive a kill: one writer at a time, a journal of finished batches, and a record of what made them.

Beside `x.jsonl` lie `x.jsonl.meta.json` (the record) and `x.jsonl.work/` (the lock, unfinished work, and any
earlier output made with other settings, which comes back when those settings do).
"""

import hashlib
import json
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from steadyguard import UserError

FORMAT = 1


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def digest(path: Path) -> str:
    """A hash of a file, or of the files directly in a folder."""
    if path.is_dir():
        return fingerprint({file.name: digest(file) for file in path.iterdir() if file.is_file()})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def meta_path(output: Path) -> Path:
    return output.with_name(output.name + ".meta.json")


def read_meta(output: Path) -> dict[str, Any]:
    """The record beside `output`; empty if there is none, or if the output has changed since."""
    if not (output.exists() and meta_path(output).exists()):
        return {}
    try:
        meta = json.loads(meta_path(output).read_bytes())
    except ValueError as error:
        raise UserError(f"{meta_path(output)} is damaged. Restore it or delete it.") from error
    if meta.get("format", 0) > FORMAT:
        raise UserError(f"{output} was written by a newer steadyguard. Upgrade to read it.")
    return meta if meta.get("output_hash") == digest(output) else {}


class Job:
    """Makes one file or folder. `settings` holds everything that the result depends on, the input's hash included.

    Inside `with Job(...) as job`, and unless `job.finished`: write to `job.draft`, then call `job.finish()`.
    """

    def __init__(self, output: Path, settings: dict[str, Any]) -> None:
        self.output, self.settings, self.key = output, settings, fingerprint(settings)
        self.work = output.with_name(output.name + ".work")
        self.folder = self.work / f"unfinished-{self.key}"
        self.draft = self.folder / output.name
        self.lock = FileLock(self.work / "lock", blocking=False)

    def __enter__(self) -> Self:
        self.work.mkdir(parents=True, exist_ok=True)
        try:
            self.lock.acquire()
        except Timeout:
            raise UserError(
                f"Another process is writing {self.output}. Wait for it, or choose another output."
            ) from None
        self.finished = self._matches(self.output)
        if not self.finished:
            if self.output.exists():
                aside = Path(tempfile.mkdtemp(prefix="earlier-", dir=self.work)) / self.output.name
                _move(self.output, aside)
                print(f"{self.output} came from another input or other settings. It is kept as {aside}")
            for earlier in self.work.glob("earlier-*"):
                if not self.finished and self._matches(earlier / self.output.name):
                    _move(earlier / self.output.name, self.output)
                    shutil.rmtree(earlier)
                    self.finished = True
        if self.finished:
            print(f"{self.output} is up to date.")
        else:
            self.folder.mkdir(exist_ok=True)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.lock.release()
        if isinstance(error, sqlite3.OperationalError):
            raise UserError(f"Cannot save progress in {self.work} ({error}). Fix that; the same command resumes.")

    def _matches(self, output: Path) -> bool:
        return read_meta(output).get("key") == self.key

    def _journal(self) -> closing[sqlite3.Connection]:
        database = sqlite3.connect(self.folder / "journal.sqlite")
        database.execute("create table if not exists done (key text primary key, value text)")
        return closing(database)

    def recall(self) -> dict[str, Any]:
        """Everything recorded so far, by this process or by one that was stopped."""
        with self._journal() as database:
            return {key: json.loads(value) for key, value in database.execute("select * from done")}

    def record(self, results: dict[str, Any]) -> None:
        with self._journal() as database, database:
            database.executemany("replace into done values (?, ?)", [(k, json.dumps(v)) for k, v in results.items()])

    def finish(self, **facts: Any) -> None:
        """Put the draft in place, with a record of the settings and of `facts`."""
        versions = {name: version(name) for name in ("torch", "transformers", "peft", "numpy", "pandas")}
        meta = {"format": FORMAT, "key": self.key, "settings": self.settings, **facts, "versions": versions}
        meta_path(self.draft).write_text(json.dumps(meta | {"output_hash": digest(self.draft)}, indent=1, default=str))
        _move(self.draft, self.output)
        shutil.rmtree(self.folder)

    def amend(self, **facts: Any) -> None:
        """Bring the facts in a finished output's record up to date."""
        put(meta_path(self.output), json.dumps(read_meta(self.output) | facts, indent=1).encode())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which then takes the place of `path`: a file appears whole or not at all."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def put(path: Path, data: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(data)


def _move(source: Path, target: Path) -> None:
    """The record goes first, so that an output never appears without it."""
    if meta_path(source).exists():
        put(meta_path(target), meta_path(source).read_bytes())
    source.replace(target)
    meta_path(source).unlink(missing_ok=True)
