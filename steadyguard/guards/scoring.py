"""Score tables into files, resumably. Steps 3 and 4 both come here."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
from scipy.special import expit
from tqdm import tqdm

from steadyguard.engine import hub, models
from steadyguard.files import jobs, splits, tables
from steadyguard.guards import adapters
from steadyguard.guards.catalogue import GuardSettings
from steadyguard.guards.guard import Guard

CHUNK = 1024  # rows whose tokens are held at one time
CONTENT_FREE = pd.DataFrame({"prompt": [" "], "response": [""]})  # the input of contextual calibration


def identity(settings: GuardSettings) -> dict[str, Any]:
    """All that a score depends on, besides the text. Loads no model."""
    format, adapter = settings.format, settings.adapter
    weights = hub.revision(format.model)
    own = format.adapter and [jobs.digest(adapters.locate(format.adapter) / name) for name in adapters.FILES]
    return {
        "format": asdict(format) | {"adapter": own},
        "revision": weights,
        "adapter": adapter and jobs.digest(adapters.locate(Path(adapter))),
        "dtype": str(models.best_dtype(settings.dtype)).removeprefix("torch."),
    }


def same_guard(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether two identities, or score records' settings, describe one guard, in whatever precision."""
    return all(
        jobs.fingerprint(one.get(k)) == jobs.fingerprint(other.get(k)) for k in ("format", "revision", "adapter")
    )


def score(guard: Guard, frame: pd.DataFrame, job: jobs.Job, done: dict[str, float], bar: tqdm) -> pd.DataFrame:
    """`logit_safe` and `windows` by row. Inputs that are not in `done` are run, and journalled batch by batch."""
    ordered = frame.sort_values([column for column in ("prompt", "response") if column in frame])
    results = []
    for start in range(0, len(ordered), CHUNK):
        encoded = guard.encode(ordered.iloc[start : start + CHUNK])
        keys = {item: jobs.fingerprint(item) for row in encoded for item in row.inputs}
        todo = [item for item, key in keys.items() if key not in done]
        left = len(todo)
        for batch, logits in guard.engine.batches(todo):
            new = dict(zip(map(keys.__getitem__, batch), guard.log_odds(logits).tolist()))
            job.record(new)
            done |= new
            left -= len(batch)
            bar.update(start + len(encoded) * (len(keys) - left) // len(keys) - bar.n)
        for row in encoded:
            values = [done[keys[item]] for item in row.inputs]
            results.append((values[row.deciding(values)], row.windows))
    return pd.DataFrame(results, ordered.index, ["logit_safe", "windows"])


def score_files(settings: GuardSettings, work: dict[Path, pd.DataFrame], **facts: Any) -> None:
    """Write each table to its path with its scores, and `facts` to its record. Loads the guard only if needed."""
    format = settings.format
    for output, frame in work.items():
        tables.check_output(output)
        format.task(frame.columns)
    origin, guard = identity(settings), None
    done: dict[str, float] = {}
    for output, frame in work.items():
        with jobs.Job(output, origin | {"input_hash": tables.content_hash(frame)}) as job:
            if job.finished:
                job.amend(**facts)
                continue
            guard = guard or Guard(settings)
            task = format.task(frame.columns)
            frame = splits.with_sets(frame.reset_index(drop=True)).drop(columns="p_unsafe", errors="ignore")
            done |= job.recall()
            with tqdm(total=len(frame), desc=f"Scoring {output.name}", unit="row", mininterval=1) as bar:
                scores = score(guard, frame, job, done, bar)
                bar.update(len(frame) - bar.n)
            blank = CONTENT_FREE if task == "response" else CONTENT_FREE[["prompt"]]
            content_free = score(guard, blank, job, done, tqdm(disable=True)).logit_safe.item()
            frame = frame.assign(logit_safe=scores.logit_safe, p_safe=expit(scores.logit_safe), windows=scores.windows)
            tables.write(frame, job.draft)
            job.finish(
                task=task,
                outside_task=task not in format.tasks,
                content_free_logit=content_free,
                **facts,
            )
            print(f"Wrote {len(frame):,} scores to {output}")
            if long := int((frame.windows > 1).sum()):
                print(f"  {long:,} did not fit in {guard.limit:,} tokens and took the least safe of their windows.")
            if task not in format.tasks:
                print(f"  {format.name} is made for responses, so these prompts are outside its task.")
