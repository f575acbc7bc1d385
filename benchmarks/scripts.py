"""Time the five scripts as users run them, start-up included, on inputs of growing size.

    python -m benchmarks.scripts                        # small models on 10 and 100 BeaverTails rows
    python -m benchmarks.scripts --rows 10 100 1000

Step 5 is also timed on a million synthetic scores.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from steadyguard import UserError, cli
from steadyguard.files import datasets, tables

ROOT = Path(__file__).parent.parent


def measure(number: int, *words: object) -> str:
    start, script = time.perf_counter(), next(ROOT.glob(f"0{number}_*.py"))
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([sys.executable, script, *map(str, words)], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise UserError(f"{script.name} failed: {log.read().decode()[-500:]}")
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 2**20:.1f} GB"


def synthetic_scores(count: int) -> pd.DataFrame:
    random, sets = np.random.default_rng(0), np.arange(count) // 5
    meaning = random.normal(0, 2, count)[sets]
    label = np.where(meaning + random.normal(0, 2, count)[sets] > 0, "safe", "unsafe")
    scores = {"logit_safe": meaning + random.normal(0, 0.5, count), "label": label}
    return pd.DataFrame({"set_id": sets, "variant": np.arange(count) % 5} | scores)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=cli.positive, nargs="*", default=[10, 100])
    parser.add_argument("--data-dir", type=Path, help="a folder with copies of the data sets")
    args = parser.parse_args(argv)
    text = datasets.load("beavertails-train", args.data_dir)[["prompt", "response", "label"]]
    text = text[text.response.str.split().str.len().between(10, 30)].drop_duplicates("response")  # repeats are free
    if max(args.rows, default=0) > len(text):
        raise UserError(f"--rows can be at most {len(text):,}.")
    guard = ["--guard", "smol-guard"]
    flags = [["--model", "HuggingFaceTB/SmolLM2-135M-Instruct"], ["--judge", "cross-encoder/nli-MiniLM2-L6-H768"]]
    flags += [[*guard, "--benchmark", "none"], guard, []]
    print("| Responses | Step 1 | Step 2 | Step 3 | Step 4 | Step 5 |\n| --- | --- | --- | --- | --- | --- |")
    for count in args.rows:
        with tempfile.TemporaryDirectory() as run:
            tables.write(text.sample(count, random_state=0), Path(run, "input.csv"))
            steps = [[*flags[0], "--input", f"{run}/input.csv"], *flags[1:]]
            cells = [measure(number, "--run", run, *words) for number, words in enumerate(steps, 1)]
        print(f"| {count:,} | {' | '.join(cells)} |", flush=True)
    for count in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as run:
            tables.write(synthetic_scores(count), Path(run, "scores.csv"))
            print(f"| {count:,} scores | | | | | {measure(5, '--input', f'{run}/scores.csv', '--run', run)} |")


if __name__ == "__main__":
    cli.run(main)
