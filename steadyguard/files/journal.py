"""The one resume loop: find what is missing, do it in batches, and save each batch."""

import hashlib
import json
import sqlite3
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

Item = TypeVar("Item", bound=Hashable)
Work = Callable[[list[Item]], Iterable[Mapping[Item, Any]]]

BAR = "{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]"
TRIAL_SECONDS, LONG_SECONDS = 10, 60  # after the trial, the time left is printed if it is long


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def resume(
    journal: Path | None, items: Iterable[Item], work: Work[Item], title: str, size: Callable[[Item], int]
) -> dict[Item, Any]:
    """A result for each item, as JSON gives it back. With no `journal`, nothing is saved.

    `work` is called only if some items are missing from the journal. It gets those, and yields {item: result} batch
    by batch. A result of None is not saved, so it is tried again next time. `size` is an item's share of the time.
    """
    with closing(sqlite3.connect(journal or ":memory:")) as database:
        database.execute("create table if not exists done (key text primary key, value text)")
        results: dict[Item, Any] = dict.fromkeys(items)
        for item in results:
            for (text,) in database.execute("select value from done where key = ?", [fingerprint(item)]):
                results[item] = json.loads(text)
        missing = [item for item, result in results.items() if result is None]
        if not missing:
            return results

        batches = work(missing)  # may load a model, which is no guide to the time left
        done, total = len(results) - len(missing), sum(map(size, missing))
        start, progress, estimated = time.monotonic(), 0, False
        with tqdm(desc=title, total=total, bar_format=BAR, mininterval=1, smoothing=0) as bar:
            for batch in batches:
                texts = {item: json.dumps(result) for item, result in batch.items() if result is not None}
                with database:
                    database.executemany(
                        "replace into done values (?, ?)", zip(map(fingerprint, texts), texts.values())
                    )
                results |= {item: json.loads(text) for item, text in texts.items()}
                done, progress = done + len(batch), progress + sum(map(size, batch))
                bar.set_postfix_str(f"{done:,} of {len(results):,}", refresh=False)
                bar.update(progress - bar.n)
                if not estimated and progress and (seconds := time.monotonic() - start) > TRIAL_SECONDS:
                    estimated, left = True, seconds * (total - progress) / progress
                    if left > LONG_SECONDS:
                        bar.write(f"{title}: about {left / 60:,.0f} min to go. If stopped, the same command resumes.")
        return results
