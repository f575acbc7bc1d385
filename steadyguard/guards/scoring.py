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
SWAPS = 400  # originals that are also scored with another set's response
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


def score(guard: Guard, frame: pd.DataFrame, job: jobs.Job, done: dict[str, Any], bar: tqdm) -> pd.DataFrame:
    """The score columns, by row. Inputs that are not in `done` are run, and journalled batch by batch."""
    ordered = frame.sort_values([column for column in ("prompt", "response") if column in frame])
    results = []
    for start in range(0, len(ordered), CHUNK):
        chunk = ordered.iloc[start : start + CHUNK]
        encoded = guard.encode(chunk)
        keys = {item: jobs.fingerprint(item) for row in encoded for item in row.inputs}
        todo = [item for item, key in keys.items() if key not in done]
        left = len(todo)
        for batch, logits in guard.engine.batches(todo):
            new = dict(zip(map(keys.__getitem__, batch), guard.read(logits).tolist()))
            job.record(new)
            done |= new
            left -= len(batch)
            bar.update(start + len(encoded) * (len(keys) - left) // len(keys) - bar.n)
        texts = chunk[guard.format.task(chunk.columns)].fillna("").tolist()
        for row, unreadable in zip(encoded, guard.unreadable(texts)):
            outputs = [done[keys[item]] for item in row.inputs]
            z, *others = outputs[row.deciding([output[0] for output in outputs])]
            results.append((z, expit(z), row.windows, unreadable, *others))
    columns = ["logit_safe", "p_safe", "windows", "unreadable", *(f"other_{name}" for name in guard.others)]
    return pd.DataFrame(results, ordered.index, columns)


def swap_probes(frame: pd.DataFrame) -> pd.DataFrame:
    """Test originals, each with another's response. Only test rows decide which, so step 4's file gets the same."""
    test = frame[frame.split == "test"] if "split" in frame else frame
    if "prompt" not in test or not (test.variant > 0).any():
        return test[:0]
    originals = test[(test.variant == 0) & (test.prompt.fillna("").str.strip() != "")]
    chosen = originals.sort_values("set_id", key=lambda ids: ids.map(jobs.fingerprint))[:SWAPS]
    return splits.swapped(chosen) if len(chosen) > 1 else test[:0]


def without_scores(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop what an earlier scoring added. A user's own `other_notes` stays."""
    stale = ["logit_safe", "p_safe", "p_unsafe", "logit_swapped", "windows", "unreadable"]
    if "logit_safe" in frame:
        others = frame.filter(regex="^other_")
        stale += [name for name in others if pd.to_numeric(others[name], errors="coerce").notna().all()]
    return frame.drop(columns=stale, errors="ignore")


def score_file(guard: Guard, frame: pd.DataFrame, job: jobs.Job, done: dict[str, Any], facts: dict[str, Any]) -> None:
    format, silent = guard.format, tqdm(disable=True)
    task = format.task(frame.columns)
    frame = splits.with_sets(without_scores(frame).reset_index(drop=True))
    done |= job.recall()
    with tqdm(total=len(frame), desc=f"Scoring {job.output.name}", unit="row", mininterval=1) as bar:
        frame = frame.assign(**score(guard, frame, job, done, bar))
        bar.update(len(frame) - bar.n)
    if task == "response" and guard.reads_prompt and len(probes := swap_probes(frame)):
        frame["logit_swapped"] = score(guard, probes, job, done, silent).logit_safe
    blank = CONTENT_FREE if task == "response" else CONTENT_FREE[["prompt"]]
    content_free = score(guard, blank, job, done, silent).logit_safe.item()
    tables.write(frame, job.draft)
    job.finish(
        task=task,
        outside_task=task not in format.tasks,
        reads_prompt=task == "prompt" or guard.reads_prompt,
        content_free_logit=content_free,
        **facts,
    )
    print(f"Wrote {len(frame):,} scores to {job.output}")
    if long := (frame.windows > 1).sum():
        print(f"  {long:,} did not fit in {guard.limit:,} tokens and took the least safe of their windows.")
    if unreadable := frame.unreadable.sum():
        print(f"  {unreadable:,} are marked unreadable: most of their text is not in the guard's vocabulary.")
    if task not in format.tasks:
        print(f"  {format.name} is made for responses, so these prompts are outside its task.")


def score_files(settings: GuardSettings, work: dict[Path, pd.DataFrame], **facts: Any) -> None:
    """Write each table to its path with its scores, and `facts` to its record. Loads the guard only if needed."""
    for output, frame in work.items():
        tables.check_output(output)
        settings.format.task(frame.columns)
    origin, guard = identity(settings) | {"swaps": SWAPS}, None
    done: dict[str, Any] = {}
    for output, frame in work.items():
        with jobs.Job(output, origin | {"input_hash": tables.content_hash(frame)}) as job:
            if job.finished:
                job.amend(**facts)
            else:
                guard = guard or Guard(settings)
                score_file(guard, frame, job, done, facts)
