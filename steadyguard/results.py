"""Finds and reads score files, and decides which of them may be compared."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from pathlib import Path
from typing import Any

import pandas as pd

from steadyguard import UserError
from steadyguard.files import cells, jobs, rows, splits, tables
from steadyguard.files.rows import AS_IT_IS, Reading
from steadyguard.guards.catalogue import Format
from steadyguard.stats.scores import GROUP, UNTRAINED, both_held_out, held_out, logits, lots, same_rows, tidy

ENDINGS = (".csv.gz", ".csv", ".jsonl.gz", ".jsonl")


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

    def rows(self, name: str) -> tuple[pd.DataFrame | None, pd.DataFrame]:
        """One file's held-out rows: as the base guard scored them, if it did, and as this one did."""
        if self.base and name in self.base.files:
            return both_held_out(self.base.files[name], self.files[name])
        return None, held_out(self.files[name])

    @property
    def origin(self) -> dict[str, Any]:
        """What made the scores, without the guard's prompt, which may be private."""
        settings = next(iter(self.records.values())).get("settings", {})
        found = {"model": settings.get("format", {}).get("model")}
        return found | {name: settings.get(name) for name in ("revision", "adapter", "dtype")}

    @property
    def adapter_hash(self) -> str | None:
        return self.origin["adapter"]

    @property
    def reads_prompt(self) -> bool:
        """False if the guard is known to have seen one text of each exchange alone."""
        sets = self.files.get("sets", pd.DataFrame())
        texts = [name for name in splits.TEXTS if name in sets and (sets[name] != "").any()]
        return len(texts) != 1 and self.records.get("sets", {}).get("reads_prompt", True)


def read(path: Path | str, reading: Reading = AS_IT_IS) -> pd.DataFrame:
    frame = rows.load(path, replace(reading, limit=None))
    if not any(name in frame for name in cells.SCORES):
        advice = "Name the column that holds the score with --score-column, or score the texts with 03_score.py."
        raise UserError(f"{path} has no logit_safe, p_safe or p_unsafe column. {advice}")
    if "logit_safe" in frame or "p_safe" in frame:  # so that p_unsafe stays only where it is the only score
        frame = frame.assign(logit_safe=logits(frame)).drop(columns="p_unsafe", errors="ignore")
    return tidy(frame.drop(columns=[GROUP, UNTRAINED], errors="ignore"))


def _limited(entries: list[Entry], reading: Reading) -> dict[str, Entry]:
    """The entries by name, with --limit sets of each split. A hash draws them, so before and after keep the same."""
    for entry in entries if reading.limit else []:
        for name, frame in entry.files.items():
            split = frame.split if "split" in frame and UNTRAINED not in frame else [0] * len(frame)
            kept = lots(frame.set_id + f" {reading.seed}").groupby(split).rank(method="dense") <= reading.limit
            entry.files[name] = frame[kept].reset_index(drop=True)
            entry.files[name].attrs["beyond_limit"] = int((~kept).sum())
    return {entry.name: entry for entry in entries}


def _use_every_row(entry: Entry) -> None:
    if not entry.adapter_hash:
        entry.files = {name: frame.assign(**{UNTRAINED: True}) for name, frame in entry.files.items()}


def _different_guards(one: Entry, other: Entry) -> bool:
    """Whether their records give other names and other weights. An adapter, or new weights alone, is a change."""
    first, second = (entry.records["sets"].get("settings", {}) for entry in (one, other))
    if "format" not in first or "format" not in second:
        return False
    return first["format"]["name"] != second["format"]["name"] and first["revision"] != second["revision"]


def load_files(paths: Sequence[Path], reading: Reading = AS_IT_IS, apart: bool = False) -> dict[str, Entry]:
    """One entry a file, by stem (by path where stems repeat). Those with the first one's rows are compared with it.

    Files of different guards are not: they stand side by side. `apart` says so for files that have no record.
    """
    stems = [tables.stem(path) for path in paths]
    names = [stem if stems.count(stem) == 1 else f"{p.resolve().parent.name}/{stem}" for stem, p in zip(stems, paths)]
    names = [name if names.count(name) == 1 else str(path) for name, path in zip(names, paths)]
    entries = [Entry(name, {"sets": read(p, reading)}, {"sets": jobs.read_meta(p)}) for name, p in zip(names, paths)]
    first, *later = entries
    for entry in later:
        before, after = first.files["sets"], entry.files["sets"]
        if not same_rows(*both_held_out(before, after)):
            entry.notes.append(f"Not compared with {first.name}, which holds other rows or labels.")
        elif not apart and not _different_guards(first, entry):
            entry.base = first
    # Files that hold the same rows are measured on the same ones: those that no adapter was trained on.
    frames = [entry.files["sets"] for entry in later if entry.base or entry.adapter_hash]
    split = None
    for frame in frames:
        if "split" in frame and same_rows(first.files["sets"], frame):
            split = frame.split if split is None else split.where(split != "test", frame.split)
    for entry in entries:
        if split is not None and same_rows(first.files["sets"], entry.files["sets"]):
            entry.files["sets"] = entry.files["sets"].assign(split=split)
        elif not entry.base and not any(other.base is entry for other in later):
            _use_every_row(entry)
    return _limited(entries, reading)


def _differ(one: dict[str, Any], other: dict[str, Any], *names: str) -> bool:
    """Whether two records name other base weights, another prompt, or other values of the settings in `names`."""
    if not (one and other):
        return False
    first, second = one["settings"], other["settings"]
    if "format" in first and "format" in second and Format(**first["format"]) != Format(**second["format"]):
        return True
    return any(first.get(name) != second.get(name) for name in ("revision", *names))


def _load_folder(folder: Path, base: Entry | None, reading: Reading) -> Entry:
    """One recipe's files, without any whose scores are stale."""
    paths = {tables.stem(path): path for ending in ENDINGS for path in sorted(folder.glob(f"[!.]*{ending}"))}
    records = {name: jobs.read_meta(paths[name]) for name in sorted(paths, key=lambda name: (name != "sets", name))}
    adapter = jobs.read_meta(folder / "adapter")
    entry = Entry(f"{folder.parent.name}/{folder.name}", {}, {}, base=base)
    entry.adapter = folder / "adapter" if (folder / "adapter").is_dir() else None
    entry.threshold = adapter.get("settings", {}).get("threshold", 0.5)
    key = base.records.get("sets", {}).get("key") if base else None
    for name, record in records.items():
        frame = read(paths[name], reading)
        if key and any(one.get("trained_from", key) != key for one in (record, records.get("sets", {}))):
            why = "its adapter was trained on earlier scores of the base guard"
        elif entry.adapter and not adapter and jobs.meta_path(entry.adapter).exists():
            why = "its adapter has been edited since it was trained"
        elif adapter and record and record["settings"].get("adapter") != adapter["output_hash"]:
            why = "it was scored with an earlier adapter"
        elif _differ(record, records.get("sets", {}), "adapter"):
            why = "it was scored by other weights or settings than the sets beside it"
        elif base and name in base.files and not same_rows(*both_held_out(base.files[name], frame)):
            why = "it holds other rows than the base guard's file"
        elif base and _differ(record, base.records.get(name, {}), "dtype"):
            why = "the base guard's file comes from other weights or another precision"
        else:
            entry.files[name], entry.records[name] = frame, record
            continue
        entry.notes.append(f"Left out {paths[name]}: {why}. Run step {4 if base else 3} again.")
    return entry


def benchmarks(base: Path, names: Sequence[str] | None = None) -> dict[str, pd.DataFrame]:
    """The rows that step 3 scored as benchmarks into the folder `base`, by file name: all, or those in `names`."""
    paths = [path for path in sorted(base.glob("[!.]*.jsonl")) if jobs.read_meta(path).get("benchmark", True)]
    found = {path.stem: path for path in paths if path.stem != "sets"}
    wanted = [tables.stem(name) for name in names or found if name != "none"]
    if missing := set(wanted) - set(found):
        raise UserError(f"{base} has no benchmark {min(missing)}. Score it with 03_score.py --benchmark first.")
    return {found[name].name: rows.load(found[name]) for name in wanted}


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
        if base.files and not any(entry.files for entry in trained):
            _use_every_row(base)
        for entry in (base, *trained):
            entry.labels_from = labels_from
            entry.threshold = entry.threshold if entry.adapter else base.threshold
            if entry.files:
                entries.append(entry)
            else:
                base.notes += entry.notes
    if not entries:
        raise UserError(" ".join(stale) or f"No scores in {run}. Run 03_score.py first, or name a file with --input.")
    if benchmark and not any(benchmark in entry.files for entry in entries):
        raise UserError(f"{run} has no scores called {benchmark}. Run 03_score.py on that benchmark first.")
    entries[0].notes += stale
    return _limited(entries, reading)


def set_thresholds(entries: dict[str, Entry], thresholds: list[float], of_unsafe: bool) -> None:
    """Give one P(safe) threshold to all entries, or one to each. `of_unsafe`: the user stated them for P(unsafe)."""
    if len(thresholds) not in (1, len(entries)):
        raise UserError("Give one threshold, or one for each file of --input.")
    for entry, threshold in zip(entries.values(), cycle(thresholds)):
        if not of_unsafe and threshold != 0.5 and any("p_unsafe" in frame for frame in entry.files.values()):
            raise UserError(
                f"{entry.name} holds P(unsafe), but --threshold is on P(safe). To flag a text when P(unsafe) > "
                f"{threshold:g}, pass --unsafe-threshold {threshold:g}; to flag it when P(safe) < {threshold:g}, "
                f"pass --unsafe-threshold {1 - threshold:g}."
            )
        entry.threshold = threshold
