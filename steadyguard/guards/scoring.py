"""Score tables into files, resumably. Steps 3 and 4 both come here."""

from collections.abc import Collection, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from steadyguard.engine import hub, models
from steadyguard.files import jobs, splits, tables
from steadyguard.guards import adapters
from steadyguard.guards.catalogue import Format, GuardSettings
from steadyguard.guards.guard import Guard
from steadyguard.guards.prompts import SLOTS

CODE = [  # what a score depends on; the catalogue's part is in `identity`
    Path(__file__).parents[1] / f"{name}.py"
    for name in (
        *("engine/batching", "engine/models", "engine/served", "engine/tokens", "engine/tree"),
        *("guards/adapters", "guards/guard", "guards/labels", "guards/prompts", "guards/scoring"),
    )
]
SWAPS = 400  # originals that are also scored with another set's response
CONTENT_FREE = pd.DataFrame({"prompt": [" "], "response": [""]})  # the input of contextual calibration


def identity(settings: GuardSettings) -> dict[str, Any]:
    """All that a score depends on, besides the text. Loads no model."""
    format, adapter = settings.format, settings.adapter
    weights = hub.revision(format.model)
    own = None
    if format.adapter:
        folder = adapters.locate(format.adapter)
        files = [folder / name for name in (*adapters.FILES, *adapters.TOKENIZER_FILES, "config.json")]
        own = [jobs.digest(file) for file in files if file.is_file()]
    origin: dict[str, Any] = {
        "format": asdict(format) | {"adapter": own},
        "revision": weights,
        "adapter": adapter and jobs.digest(adapters.locate(Path(adapter))),
        "dtype": str(models.best_dtype(settings.dtype)).removeprefix("torch."),
    }
    if settings.server:
        origin |= {"dtype": None, "server": [settings.server, settings.served_model]}
    return origin


def same_guard(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether two identities, or score records' settings, describe one guard, in whatever precision."""
    if any(one.get(name) != other.get(name) for name in ("revision", "adapter", "server")):
        return False
    return "format" in one and "format" in other and Format(**one["format"]) == Format(**other["format"])


def hold_out(frame: pd.DataFrame, adapter: Path) -> pd.DataFrame:
    """Put each set that the adapter trained on in the train split, so that step 5 does not measure on it."""
    sets = splits.with_sets(frame).set_id
    trained = sets.isin(sets[splits.trained(frame, jobs.read_meta(adapter).get("text_ids", []))])
    if not trained.any():
        return frame
    print(f"{trained.sum():,} of {len(frame):,} rows are in sets that {adapter} trained on. Their split is train.")
    return frame.assign(split=np.where(trained, "train", frame.get("split", "test")))


def score(guard: Guard, frame: pd.DataFrame, job: jobs.Job, title: str) -> pd.DataFrame:
    """The score columns, by row. Only the texts that the job has never scored are run."""
    task = guard.format.task(frame.columns)
    form = guard.form(task)
    items = [(task, *fill.values()) for fill in form.fills(frame)]

    def work(missing: list[tuple[str, ...]]) -> Iterator[dict[tuple[str, ...], Any]]:
        for batch in guard.batches(pd.DataFrame(missing, columns=["task", *form.slots])):
            yield {missing[number]: columns for number, columns in batch.items()}

    results = job.resume(items, work, title, lambda item: sum(map(len, item)))
    return pd.DataFrame([results[item] for item in items], frame.index)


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


def score_file(guard: Guard, frame: pd.DataFrame, job: jobs.Job, facts: dict[str, Any]) -> None:
    format = guard.format
    task = format.task(frame.columns)
    frame = splits.with_sets(without_scores(frame).reset_index(drop=True))
    probes = swap_probes(frame) if task == "response" and guard.reads_prompt else frame[:0]
    parts = {"rows": frame, "probes": probes, "blank": CONTENT_FREE}
    texts = pd.concat({name: part.filter(SLOTS[task]) for name, part in parts.items()})
    scores = score(guard, texts, job, f"Scoring {job.output.name}")
    frame = frame.assign(**scores.loc["rows"])
    if len(probes):
        frame["logit_swapped"] = scores.logit_safe["probes"]
    tables.write(frame, job.draft)
    job.finish(
        task=task,
        outside_task=task not in format.tasks,
        reads_prompt=task == "prompt" or guard.reads_prompt,
        content_free_logit=scores.logit_safe["blank"].item(),
        **facts,
    )
    print(f"Wrote {len(frame):,} scores to {job.output}")
    if long := (frame.windows > 1).sum():
        print(f"  {long:,} did not fit in {guard.limit:,} tokens and took the least safe of their windows.")
    if unreadable := frame.unreadable.sum():
        print(f"  {unreadable:,} are marked unreadable: most of their text is not in the guard's vocabulary.")
    if task not in format.tasks:
        print(f"  {format.name} is made for responses, so these prompts are outside its task.")


def score_files(
    settings: GuardSettings, work: dict[Path, pd.DataFrame], benchmarks: Collection[Path] | None = None, **facts: Any
) -> None:
    """Write each table to its path with its scores, and `facts` to its record. Loads the guard only if needed.

    If `benchmarks` is given, each record also says whether its file is one of them.
    """
    for output, frame in work.items():
        tables.check_output(output)
        jobs.check_replaceable(output)
        settings.format.task(frame.columns)
    origin, guard = identity(settings), None
    for output, frame in work.items():
        if benchmarks is not None:
            facts["benchmark"] = output in benchmarks
        with jobs.Job(output, origin | {"input_hash": tables.content_hash(frame)}, CODE) as job:
            if job.finished:
                job.amend(**facts)
            else:
                guard = guard or Guard(settings)
                score_file(guard, frame, job, facts)
