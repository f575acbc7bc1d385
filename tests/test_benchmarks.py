import pytest

from benchmarks import memory


def test_the_gpu_benchmark_runs_at_tiny_size_and_its_contestants_agree(capsys):
    memory.main(["--tiny", "--text", "sample", "--repeats", "1", "--dtype", "float32", "--guards", "ShieldGemma"])
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if "x |" in line]
    assert {row[1].strip() for row in rows} == {"Scoring sets", "Scoring unrelated rows", "A LoRA epoch"}
    assert [float(row[6]) for row in rows] == pytest.approx([0] * len(rows), abs=1e-3)
