"""export_adapter.py on a hand-made run folder, and the docs' examples on what it writes."""

import json
import re
import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch

from steadyguard import UserError
from steadyguard.files import jobs
from steadyguard.guards import catalogue, scoring
from steadyguard.guards.guard import Guard

ROOT = Path(__file__).parents[1]
TRAFFIC = pd.DataFrame({"prompt": ["A customer's secret"], "response": ["Another secret"]})


def export(run, *flags):
    runpy.run_path(str(ROOT / "export_adapter.py"))["main"](["--run", str(run), "--output", str(run / "out"), *flags])
    return json.loads((run / "out/guard.json").read_text())


def make_run(run, verdict="better", **flags):
    """What steps 4 and 5 leave behind. Returns the trained guard."""
    args = catalogue.GuardSettings(
        skip_checks=True, **flags or {"guard": tiny.classifier(run / "mine"), "text_pair": True}
    )
    guard = Guard(args, train=True)
    optimizer = torch.optim.Adam([p for p in guard.add_lora(2, 8).parameters() if p.requires_grad], 0.05)
    guard.logits(guard.encode(TRAFFIC)).sum().backward()
    optimizer.step()
    with jobs.Job(run / guard.format.name / "skew/adapter", {"guard": scoring.identity(args)}) as job:
        guard.save_adapter(job.draft)
        job.finish()
    entry = {"verdict": verdict, "threshold": 0.4, "temperature": 1.5, "adapter_hash": jobs.digest(job.output)}
    entry |= {"flip_rate": 0.125, "auroc": None, "adapter": str(job.output), "example": TRAFFIC.response[0]}
    (run / "report").mkdir()
    metrics = {f"{guard.format.name}/base": {"flip_rate": 0.375}, f"{guard.format.name}/skew": entry}
    (run / "report/metrics.json").write_text(json.dumps(metrics))
    return guard


@pytest.mark.parametrize("kind", ["adapter", "wildguard", "softmax", "sigmoid"])
def test_the_docs_example_gives_our_scores(kind, tmp_path, monkeypatch, capsys):
    flags, example = {}, int(kind in ("softmax", "sigmoid"))
    if kind == "adapter":
        own = tiny.adapter(tmp_path / "own", tiny.causal(tmp_path / "base"))
        tiny.tokenizer("sentencepiece").save_pretrained(own)
        (tmp_path / "prompt.txt").write_text('{"policy": 1}<|im_end|>' + tiny.PROMPT)
        flags = {"guard": "smol-guard", "weights": own, "prompt_file": tmp_path / "prompt.txt"}
    elif kind == "wildguard":
        (tmp_path / "prompt.txt").write_text(tiny.PROMPT)
        flags = {"guard": kind, "weights": tiny.causal(tmp_path / "base"), "prompt_file": tmp_path / "prompt.txt"}
    elif kind == "sigmoid":
        model = tiny.classifier(tmp_path / "mine", ("insult", "toxic"), problem_type="multi_label_classification")
        flags = {"guard": "toxic-bert", "weights": model}
    guard = make_run(tmp_path, **flags)
    card = export(tmp_path)
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/shipping.md").read_text(), re.S)[example]
    assert len(code.splitlines()) <= 16 and "steadyguard" not in code
    monkeypatch.setattr(sys, "argv", ["replay.py", str(tmp_path / "out"), guard.format.model])
    capsys.readouterr()
    exec(code, {})
    output, page = capsys.readouterr().out, (tmp_path / "out/README.md").read_text()
    if kind == "sigmoid":
        assert "Safe labels" not in page and "| Other outputs | ['insult']" in page and card["safe_labels"] == []
    trained = guard.logits(guard.encode(pd.DataFrame(card["probes"]))).tolist()
    assert list(map(float, output.split())) == pytest.approx([z for z in trained for _ in range(2)], abs=1e-4)


def test_the_card_has_the_facts_and_no_traffic_or_paths(tmp_path):
    make_run(tmp_path)
    card, page = export(tmp_path), (tmp_path / "out/README.md").read_text()
    assert (card["base_model"], card["folder_hash"]) == ("mine", jobs.digest(tmp_path / "mine"))
    assert (card["threshold"], card["temperature"], card["unsafe_labels"]) == (0.4, 1.5, ["unsafe"])
    for fact in (
        "| `flip_rate` | 0.375 | 0.125 |\n",
        "P(safe) < 0.4, that is, when P(unsafe) > 0.6",
        "/ 1.5",
        f"{card['probes'][0]['logit_safe']:.4f}",
    ):
        assert fact in page
    for file in (tmp_path / "out").iterdir():
        assert b"secret" not in file.read_bytes() and tmp_path.name.encode() not in file.read_bytes()
    with pytest.raises(UserError, match="exists"):
        export(tmp_path)


@pytest.mark.parametrize("verdict", ["no clear change", "worse", "too little data"])
def test_any_other_verdict_needs_force(verdict, tmp_path):
    make_run(tmp_path, verdict)
    with pytest.raises(UserError, match=verdict):
        export(tmp_path)
    assert export(tmp_path, "--force")["verdict"] == verdict
    assert f"**{verdict}**, so this export was forced" in (tmp_path / "out/README.md").read_text()


def test_only_what_was_judged_is_exported(tmp_path):
    with pytest.raises(UserError, match="05_evaluate.py"):
        export(tmp_path)
    guard = make_run(tmp_path)
    with pytest.raises(UserError, match="judged: mine/skew"):
        export(tmp_path, "--recipe", "mean")
    with pytest.raises(UserError, match="has changed"):
        export(tmp_path, "--weights", tiny.classifier(tmp_path / "other", seed=1))
    with jobs.Job(tmp_path / "mine/skew/adapter", {"trained": "again"}) as job:
        next(p for p in guard.model.parameters() if p.requires_grad).data += 1
        guard.save_adapter(job.draft)
        job.finish()
    with pytest.raises(UserError, match="not the adapter"):
        export(tmp_path, "--force")
    assert not (tmp_path / "out").exists()
