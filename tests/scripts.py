"""The numbered scripts' names, and a way to call a script without starting a process."""

import runpy
from pathlib import Path

ROOT = Path(__file__).parent.parent


def load(pattern):
    return runpy.run_path(str(next(ROOT.glob(pattern))))["main"].__globals__


def run(script, *words):
    script["main"]([str(word) for word in words])


GENERATE, JUDGE, SCORE, TRAIN = (load(f"0{number}_*.py") for number in range(1, 5))
