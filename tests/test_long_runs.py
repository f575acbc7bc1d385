"""Kills, full disks, second processes and changed settings, with real processes."""

import os
import resource
import signal
import time
from multiprocessing import get_context

import pytest
import tiny
from scripts import GENERATE, JUDGE, SCORE, TRAIN, run
from test_jobs import make

from steadyguard import UserError
from steadyguard.engine.batching import Engine
from steadyguard.files import datasets, jobs, rows, splits, tables
from steadyguard.guards import strength, training

STEPS = {"generate": GENERATE, "judge": JUDGE, "score": SCORE, "train": TRAIN}
PROCESSES = get_context("forkserver")
PROCESSES.set_forkserver_preload(["steadyguard.guards.scoring", "transformers.models.llama.modeling_llama", "common"])


def small_batches(setattr, after_pass):
    """Make a step work in many batches, and call `after_pass` after each run of the model."""
    start, head = Engine.__init__, Engine.head

    def init(engine, *args):
        start(engine, *args)
        engine.budget = 64

    def counted(engine, hidden):
        after_pass()
        return head(engine, hidden)

    setattr(Engine, "__init__", init)
    setattr(Engine, "head", counted)
    setattr(strength, "harm", lambda *_: None)  # on a handful of sets it is a matter of chance


def child(step, words, kill_at=None, file_size=None):
    passes = iter(range(1, 10**6))
    small_batches(setattr, lambda: next(passes) == kill_at and os.kill(os.getpid(), signal.SIGKILL))
    training.CHECKPOINT_SECONDS = 0
    if file_size:  # as on a full disk, writes fail
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size, file_size))
    try:
        run(STEPS[step], *words)
    except (UserError, OSError):
        os._exit(7)


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    guard = [*tiny.taught(folder / "tiny"), "--skip-checks"]
    tables.write(splits.with_split(datasets.load("sample-styles").head(70)), folder / "sets.jsonl")
    run(SCORE, *guard, "--input", folder / "sets.jsonl", "--output", folder / "scored.jsonl")
    return {
        "generate": [
            "--input",
            "sample",
            "--limit",
            6,
            "--count",
            16,
            "--model",
            tiny.causal(folder / "chat", "qwen2"),
        ],
        "judge": ["--input", folder / "sets.jsonl", "--judge", folder / "tiny"],
        "score": ["--input", folder / "sets.jsonl", *guard],
        "train": ["--input", folder / "scored.jsonl", "--recipe", "steady", "--batch-size", 2, "--epochs", 12, *guard],
    }


@pytest.mark.parametrize("failure", ["kill", "full disk"])
@pytest.mark.parametrize("step", STEPS)
def test_the_same_command_resumes(step, failure, commands, tmp_path, monkeypatch):
    passes = []
    small_batches(monkeypatch.setattr, lambda: passes.append(1))
    whole, broken = (tmp_path / name / ("adapter" if step == "train" else "out.jsonl") for name in ("whole", "broken"))
    run(STEPS[step], *commands[step], "--output", whole)
    total, words = len(passes), [*commands[step], "--output", broken]

    how = {"kill_at": total * 3 // 4} if failure == "kill" else {"file_size": 9000}
    process = PROCESSES.Process(target=child, args=(step, words), kwargs=how)
    process.start()
    process.join()
    assert process.exitcode == (-signal.SIGKILL if failure == "kill" else 7) and not broken.exists()

    passes.clear()
    run(STEPS[step], *words)
    assert failure != "kill" or 0 < len(passes) < total * 0.6
    if step == "train":
        assert jobs.digest(broken) == jobs.digest(whole)
    else:
        expected, found = rows.load(whole), rows.load(broken)
        numbers = list(expected.select_dtypes(float))
        assert found.drop(columns=numbers).equals(expected.drop(columns=numbers))
        assert not ((found[numbers] - expected[numbers]).abs() > 1e-4).any(axis=None)


def hold(output):
    with jobs.Job(output, {}):
        (output.parent / "held").touch()
        time.sleep(60)


def test_a_second_process_is_turned_away_and_a_dead_one_leaves_no_lock(tmp_path):
    process = PROCESSES.Process(target=hold, args=(tmp_path / "out.csv",))
    process.start()
    while process.is_alive() and not (tmp_path / "held").exists():
        time.sleep(0.05)
    with pytest.raises(UserError, match="Another process"):
        make(tmp_path / "out.csv", {}, "second")
    process.kill()
    process.join()
    assert make(tmp_path / "out.csv", {}, "second") == "second"
