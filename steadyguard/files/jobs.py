"""Outputs that survive a kill: one writer at a time, a journal of finished batches, and a record of what made them.

Beside `x.jsonl` lie `x.jsonl.meta.json` (the record) and `x.jsonl.work/` (the lock, the journals, and any earlier
output made with other settings or code, which comes back when those do). Nothing of the user's ever goes there.
"""

import hashlib
import json
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from steadyguard import UserError
from steadyguard.files import journal, source
from steadyguard.files.journal import Item, Work, fingerprint

FORMAT = 1
MODEL_FILES = (  # what transformers and peft load from a folder
    *("*.safetensors", "*.bin", "*.index.json", "config.json", "*_config.json", "chat_template.*", "tokenizer.json"),
    *("*.model", "*.tiktoken", "*.codes", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
)


def digest(path: Path) -> str:
    """A hash of a file or a folder. Stray files in a model's or an adapter's folder do not count."""
    if path.is_dir():
        return fingerprint({file.name: digest(file) for file in _counted(path)})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def unchanged(path: Path, recorded: str | None) -> bool:
    """Whether `path` still has the digest in a record. The first release also counted a model's README and licence."""
    if digest(path) == recorded:
        return True
    files = [*_visible(path), path / ".gitattributes"] if path.is_dir() else []
    return fingerprint({file.name: digest(file) for file in files if file.is_file()}) == recorded


def _visible(folder: Path) -> list[Path]:
    """All but what file managers leave behind."""
    return [path for path in sorted(folder.glob("[!.]*")) if path.name.lower() not in ("thumbs.db", "desktop.ini")]


def _counted(folder: Path) -> list[Path]:
    files = [path for path in _visible(folder) if path.is_file()]
    return [file for file in files if any(map(file.match, MODEL_FILES))] or files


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
    return meta if unchanged(output, meta.get("output_hash")) else {}


def check_replaceable(output: Path) -> None:
    """Refuse an output path that holds anything of the user's."""
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return
    advice = "It was left as it is. Choose another output, or rename or delete it."
    if not meta_path(output).exists():
        raise UserError(f"{output} is in use: steadyguard did not write it. {advice}")
    if not read_meta(output):
        raise UserError(f"{output} has been edited since steadyguard wrote it. {advice}")
    if output.is_dir() and (strays := set(_visible(output)) - set(_counted(output))):
        raise UserError(f"{output} must be made again, and {min(strays)} is not steadyguard's. Move that out first.")


class Job:
    """Makes one file or folder, which depends on `settings` (the input's hash included) and on `code`.

    Inside `with Job(...) as job`, and unless `job.finished`: write to `job.draft`, then call `job.finish()`.
    The settings named in `selecting` choose which items there are, and do not change any one item's result.
    """

    def __init__(
        self,
        output: Path,
        settings: dict[str, Any],
        code: Sequence[source.Code] = (),
        selecting: Collection[str] = ("input_hash",),
    ) -> None:
        self.output, self.settings, self.code_hash = output, settings, fingerprint(source.read(code))
        self.key = fingerprint([settings, self.code_hash] if code else settings)
        self.work = output.with_name(output.name + ".work")
        self.folder = self.work / f"unfinished-{self.key}"
        self.draft = self.folder / output.name
        method = {name: value for name, value in settings.items() if name not in selecting}
        self.journal = self.work / f"journal-{fingerprint([method, self.code_hash])}.sqlite"
        self.lock = FileLock(self.work / "lock", blocking=False)

    def __enter__(self) -> Self:
        if not self._matches(self.output):
            check_replaceable(self.output)
        self.work.mkdir(parents=True, exist_ok=True)
        try:
            self.lock.acquire()
        except Timeout:
            raise UserError(
                f"Another process is writing {self.output}. Wait for it, or choose another output."
            ) from None
        self.finished = self._matches(self.output)
        if not self.finished:
            if read_meta(self.output):
                aside = Path(tempfile.mkdtemp(prefix="earlier-", dir=self.work)) / self.output.name
                _move(self.output, aside)
                print(f"{self.output} came from another input, other settings or other code. It is kept as {aside}")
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
        if isinstance(error, sqlite3.DatabaseError):
            raise UserError(f"{self.journal} is damaged ({error}). Delete it, and its work will be done again.")

    def _matches(self, output: Path) -> bool:
        return read_meta(output).get("key") == self.key

    def resume(
        self, items: Iterable[Item], work: Work[Item], title: str, size: Callable[[Item], int]
    ) -> dict[Item, Any]:
        """`journal.resume`, with all that was ever done for this output under these settings and this code."""
        return journal.resume(self.journal, items, work, title, size)

    def finish(self, **facts: Any) -> None:
        """Put the draft in place, with a record of the settings and of `facts`."""
        versions = {name: version(name) for name in ("torch", "transformers", "peft", "numpy", "pandas")}
        meta = {"format": FORMAT, "key": self.key, "settings": self.settings, "code_hash": self.code_hash, **facts}
        meta |= {"versions": versions, "output_hash": digest(self.draft)}
        meta_path(self.draft).write_text(json.dumps(meta, indent=1, default=str))
        check_replaceable(self.output)  # the work may have taken hours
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
