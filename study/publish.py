"""Copy the study's test scores into results/, without any third-party text."""

import json
import shutil
from pathlib import Path

import pandas as pd
from safetensors.torch import load_file, save_file

from steadyguard import results
from steadyguard.files import jobs, rows, tables
from steadyguard.stats import scores

COLUMNS = ["set_id", "variant", "style", "split", "label", "group", "prompt_id", "kind", "response_model"]
COLUMNS += ["logit_safe", "logit_swapped", "unreadable", "similarity", "judge_confidence"]
OWN_TEXT = ("controlled", "sample-styles")
WEIGHTS = "adapter_model.safetensors"


def without_text(source: Path) -> pd.DataFrame:
    """The test rows. Numbers stand for the texts that they share, which the intervals need."""
    frame = scores.held_out(results.read(source))
    frame["group"] = frame[scores.GROUP]
    if source.stem == "beavertails":
        frame["prompt_id"] = pd.factorize(frame.prompt)[0]
    others = scores.other_columns(frame)
    texts = ["prompt", "response"] if source.stem in OWN_TEXT else []
    return frame.filter(COLUMNS + others + texts).round(5).round(dict.fromkeys(others, 4))


def publish(run: Path, guard: str, folder: Path) -> None:
    for source in [*run.glob(f"{guard}/*/*.jsonl"), *run.glob("judges/*/*.csv")]:
        if record := jobs.read_meta(source):
            frame = without_text(source) if source.suffix == ".jsonl" else rows.load(source).filter(COLUMNS).round(5)
            target = folder / source.relative_to(run).with_suffix(".csv")
            tables.write(frame, target)
            jobs.meta_path(target).write_text(json.dumps(record | {"output_hash": jobs.digest(target)}, indent=1))


def publish_adapter(run: Path, guard: str, folder: Path) -> None:
    adapter = Path(guard, "steady/adapter")
    shutil.copytree(run / adapter, folder / adapter, dirs_exist_ok=True)
    weights = {name: weight.half() for name, weight in load_file(run / adapter / WEIGHTS).items()}  # half the size
    save_file(weights, folder / adapter / WEIGHTS, metadata={"format": "pt"})
