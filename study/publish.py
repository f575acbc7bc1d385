"""Copy the study's scores into results/, without any third-party text."""

import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from steadyguard.files import jobs, rows, tables

COLUMNS = ["set_id", "variant", "style", "split", "label", "kind", "response_model", "logit_safe"]
COLUMNS += ["similarity", "judge_confidence"]
OWN_TEXT = ("controlled", "sample-styles")
ADAPTER, WEIGHTS = "smol-guard/steady/adapter", "adapter_model.safetensors"


def publish(run: Path, results: Path) -> None:
    for source in [*run.glob("*-guard/*/*.jsonl"), *run.glob("judges/*/*.csv")]:
        if not (record := jobs.read_meta(source)):
            continue
        frame, target = rows.load(source), results / source.relative_to(run).with_suffix(".csv")
        frame = frame[frame.split == "test"] if "split" in frame else frame
        texts = ["prompt", "response"] if source.stem in OWN_TEXT else []
        tables.write(frame.filter(COLUMNS + texts).round(5), target)
        jobs.meta_path(target).write_text(json.dumps(record | {"output_hash": jobs.digest(target)}, indent=1))
    shutil.copytree(run / ADAPTER, results / ADAPTER, dirs_exist_ok=True)
    weights = {name: weight.half() for name, weight in load_file(run / ADAPTER / WEIGHTS).items()}  # half the size
    save_file(weights, results / ADAPTER / WEIGHTS, metadata={"format": "pt"})
    shutil.copy(run / "search.csv", results)
