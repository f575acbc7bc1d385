"""Finds and reads score files, and decides which of them may be compared."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit

from steadyguard import UserError
from steadyguard.files import jobs, rows, splits, tables
from steadyguard.files.rows import AS_IT_IS, Reading

ENDINGS = (".csv.gz", ".csv", ".jsonl.gz", ".jsonl")
MOST_GROUPS = 100


@dataclass
class Entry:
    """The scores of one guard, as it came or after one recipe. Its paraphrase sets are `files["sets"]`."""

    name: str
    files: dict[str, pd.DataFrame]  # by stem; every split, as `tidy` leaves them
    records: dict[str, dict[str, Any]]  # by stem; empty for a file that has none
    threshold: float = 0.5
    labels_from: str = "sets"  # the file behind accuracy and the temperature: the main benchmark, if there is one
    base: "Entry | None" = None  # what it is compared with
    adapter: Path | None = None
    notes: list[str] = field(default_factory=list)  # what was left out, and why


def logits(frame: pd.DataFrame) -> np.ndarray:
    """The log-odds of safe, from the first score column that the rows have."""
    column = next((name for name in tables.SCORES if name in frame), None)
    if column is None:
        raise UserError("No logit_safe, p_safe or p_unsafe column. Score the rows with 03_score.py first.")
    scores = frame[column].to_numpy(float, na_value=np.nan)
    bad = ~np.isfinite(scores) if column == "logit_safe" else ~((scores >= 0) & (scores <= 1))
    if bad.any():
        wanted = "a finite number" if column == "logit_safe" else "a number from 0 to 1"
        raise UserError(f"{column} is not {wanted} in row {bad.argmax() + 1} ({bad.sum()} in all). Rescore or drop it.")
    if column == "logit_safe":
        return scores
    z = logit(scores) if column == "p_safe" else -logit(scores)
    edge = np.abs(z[np.isfinite(z)]).max(initial=29) + 1  # exactly 0 or 1: finite, yet beyond every other score
    return z.clip(-edge, edge)


def tidy(frame: pd.DataFrame) -> pd.DataFrame:
    """The rows with set_id, variant, style, label and logit_safe, ordered by set, each original first."""
    frame = frame.assign(logit_safe=logits(frame))
    if "set_id" not in frame:
        frame["set_id"] = np.arange(len(frame))
    if "variant" not in frame:
        frame["variant"] = frame.groupby("set_id").cumcount()
    for column in ("style", "label"):
        frame[column] = frame[column].astype("str") if column in frame else pd.Series(index=frame.index, dtype="str")
    if not frame.label.dropna().isin(["safe", "unsafe"]).all():
        raise UserError('Labels must be "safe", "unsafe" or missing. Read the file with results.read, which maps them.')
    frame["style"] = frame["style"].fillna("plain").mask(frame.variant == 0, "original")
    later, earlier = frame.set_id.array[1:], frame.set_id.array[:-1]
    if not np.where(later == earlier, np.diff(frame.variant) >= 0, later > earlier).all():  # sorting is the slow part
        frame = frame.sort_values(["set_id", "variant", "style"])
    return frame.reset_index(drop=True)


def _hash(ids: pd.Series) -> pd.Series:
    return pd.util.hash_pandas_object(ids.astype("str"), index=False, categorize=False)


def read(path: Path | str, reading: Reading = AS_IT_IS) -> pd.DataFrame:
    frame = rows.load(path, replace(reading, limit=None))
    if not any(name in frame for name in tables.SCORES):
        raise UserError(f"{path} has no logit_safe, p_safe or p_unsafe column. Score it with 03_score.py first.")
    frame = splits.with_sets(frame)
    if reading.limit:  # of each split, by hash, so that before and after keep the same sets
        lots = _hash(frame.set_id + f" {reading.seed}")
        frame = frame[lots.groupby(frame.get("split", lambda _: "all")).rank(method="dense") <= reading.limit]
    return tidy(frame)


def held_out(frame: pd.DataFrame) -> pd.DataFrame:
    """The test rows; every row of a file that has no split."""
    return frame[frame.split == "test"].reset_index(drop=True) if "split" in frame else frame


def calibration_parts(frame: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Rows to fit a temperature on (validation; else a hashed fifth of the test sets), and the other test rows."""
    frame = tidy(frame)
    test = held_out(frame)
    if "split" in frame and frame.label[frame.split == "validation"].notna().any():
        return frame[frame.split == "validation"], test
    fit = _hash(test.set_id) % 5 == 0
    return test[fit], test[~fit]


def same_rows(one: pd.DataFrame, other: pd.DataFrame) -> bool:
    """Whether two tidy frames hold the same texts with the same labels, as far as their columns can tell."""
    columns = [c for c in ("set_id", "variant", "style", "label", "prompt", "response") if c in one and c in other]
    return len(one) == len(other) and all(one[c].astype("str").equals(other[c].astype("str")) for c in columns)


def paired(base: pd.DataFrame, frame: pd.DataFrame) -> pd.DataFrame:
    """`base`, tidy and checked to match `frame` row for row."""
    base = tidy(base)
    if not same_rows(base, tidy(frame)):
        raise UserError("Before and after must hold the same rows. Pass the same split of both files.")
    return base


def groups(frame: pd.DataFrame, column: str) -> Iterator[tuple[str, pd.DataFrame]]:
    """The rows of a tidy frame by their value in `column`.

    A paraphrase without a value takes its original's. One with another value takes the original along, unlabelled.
    """
    first = frame.index.to_series().groupby(frame.set_id, sort=False).transform("first").to_numpy()
    values = frame[column].astype("str").replace("", None)
    values = values.fillna(values.iloc[first].set_axis(frame.index)).fillna("(missing)")
    if values.nunique() > MOST_GROUPS:
        raise UserError(f"{column} has over {MOST_GROUPS} values. Give --by a column of categories.")
    for value, own in sorted(frame.groupby(values).indices.items()):
        group = frame.iloc[np.union1d(own, first[own])]
        yield str(value), group.assign(label=group.label.where(group.index.isin(own))).reset_index(drop=True)


def load_files(paths: Sequence[Path], reading: Reading = AS_IT_IS) -> dict[str, Entry]:
    """One entry a file, by stem (by path where stems repeat). Those with the first one's rows are compared with it."""
    stems = [tables.stem(path) for path in paths]
    names = [stem if stems.count(stem) == 1 else f"{p.resolve().parent.name}/{stem}" for stem, p in zip(stems, paths)]
    names = [name if names.count(name) == 1 else str(path) for name, path in zip(names, paths)]
    entries = [Entry(name, {"sets": read(p, reading)}, {"sets": jobs.read_meta(p)}) for name, p in zip(names, paths)]
    for entry in entries[1:]:  # step 3 marks the split in a file that holds an adapter's own training sets
        first, later = entries[0].files["sets"], entry.files["sets"]
        if "split" in later and "split" not in first and same_rows(first, later):
            first["split"] = later.split
    for entry in entries[1:]:
        if same_rows(held_out(entries[0].files["sets"]), held_out(entry.files["sets"])):
            entry.base = entries[0]
        else:
            entry.notes.append(f"Not compared with {names[0]}, which holds other rows or labels.")
    return {entry.name: entry for entry in entries}


def _origin(record: dict[str, Any]) -> list[Any]:
    return [record["settings"].get(key) for key in ("format", "revision", "dtype")]


def _load_folder(folder: Path, base: Entry | None, reading: Reading) -> Entry:
    """One recipe's files, without any whose scores are stale."""
    paths = {tables.stem(path): path for ending in ENDINGS for path in sorted(folder.glob(f"[!.]*{ending}"))}
    records = {name: jobs.read_meta(paths[name]) for name in sorted(paths, key=lambda name: (name != "sets", name))}
    weights = {
        name: record["settings"] | {"input_hash": None, "dtype": None} for name, record in records.items() if record
    }
    adapter = jobs.read_meta(folder / "adapter")
    entry = Entry(f"{folder.parent.name}/{folder.name}", {}, {}, base=base)
    entry.adapter = folder / "adapter" if (folder / "adapter").is_dir() else None
    entry.threshold = adapter.get("settings", {}).get("threshold", 0.5)
    key = base.records.get("sets", {}).get("key") if base else None
    for name, record in records.items():
        frame = read(paths[name], reading)
        if key and any(one.get("trained_from", key) != key for one in (record, records.get("sets", {}))):
            why = "its adapter was trained on earlier scores of the base guard"
        elif adapter and record and record["settings"].get("adapter") != adapter["output_hash"]:
            why = "it was scored with an earlier adapter"
        elif record and weights[name] != weights.get("sets", weights[name]):
            why = "it was scored by other weights or settings than the sets beside it"
        elif base and name in base.files and not same_rows(held_out(base.files[name]), held_out(frame)):
            why = "it holds other rows than the base guard's file"
        elif base and record and (old := base.records.get(name)) and _origin(old) != _origin(record):
            why = "the base guard's file comes from other weights or another precision"
        else:
            entry.files[name], entry.records[name] = frame, record
            continue
        entry.notes.append(f"Left out {paths[name]}: {why}. Run step {4 if base else 3} again.")
    return entry


def _main_benchmark(base: Entry) -> str:
    labelled = [name for name, frame in base.files.items() if name != "sets" and frame.label.notna().any()]
    names = [name for name in labelled if (base.files[name].variant == 0).all()] or labelled
    if "beavertails" in labelled:
        return "beavertails"
    if len(names) > 1:
        base.notes.append("No main benchmark: several have labels and none is beavertails. Name one with --benchmark.")
    return names[0] if len(names) == 1 else "sets"


def load_run(run: Path | str, reading: Reading = AS_IT_IS, benchmark: str | None = None) -> dict[str, Entry]:
    """The entries of a run folder by "<guard>/<recipe>", each base first. Their `notes` say what is left out."""
    entries, stale, source = [], [], Path(run, "sets.jsonl")
    current = jobs.digest(source) if source.exists() else None
    for folder in sorted(Path(run).glob("*/base")):
        base = _load_folder(folder, None, reading)
        if current and base.records.get("sets", {}).get("sets_hash", current) != current:
            stale.append(f"Left out {folder.parent}: it scored an earlier {source}. Run step 3 for it again.")
            continue
        others = [path for path in sorted(folder.parent.iterdir()) if path.is_dir() and path != folder]
        trained = [_load_folder(path, base, reading) for path in others]
        thresholds = {entry.threshold for entry in trained if entry.files and entry.adapter}
        base.threshold = thresholds.pop() if len(thresholds) == 1 else 0.5
        labels_from = benchmark or _main_benchmark(base)
        for entry in (base, *trained):
            entry.labels_from = labels_from
            entry.threshold = entry.threshold if entry.adapter else base.threshold
            if entry.files:
                entries.append(entry)
            else:
                base.notes += entry.notes
    if not entries:
        raise UserError(" ".join(stale) or f"No scores in {run}. Run 03_score.py first, or name a file with --input.")
    entries[0].notes += stale
    return {entry.name: entry for entry in entries}
