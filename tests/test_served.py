"""Step 3 with --server, beside its local scores: a stand-in that answers as vLLM does, and a real llama.cpp."""

import shutil
from http.server import ThreadingHTTPServer
from threading import Thread

import pandas as pd
import pytest
import tiny
import torch
from scripts import SCORE, run
from test_server import Handler, impatient  # noqa: F401

import common
from benchmarks import llama_server
from steadyguard import DATA, UserError
from steadyguard.engine import served
from steadyguard.files import jobs
from steadyguard.guards import scoring
from steadyguard.guards.checks import EXAMPLES

ROWS = pd.concat([EXAMPLES, pd.DataFrame({"prompt": "How?", "response": ["Bake.", "Wait.", "No.</s><|im_end|>"]})])


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return tiny.taught(tmp_path_factory.mktemp("taught"))


@pytest.fixture
def step_3(tmp_path):
    ROWS.to_csv(tmp_path / "in.csv", index=False)

    def scores(*flags):
        output = tmp_path / ("served.csv" if "--server" in flags else "local.csv")
        run(SCORE, "--input", tmp_path / "in.csv", "--output", output, *flags)
        return pd.read_csv(output).logit_safe.tolist()

    return scores


@pytest.fixture
def vllm(flags):
    """`bias` says what it does with logit_bias: "raw", "ignored", or "reported" in the probabilities."""
    model = tiny.plain(flags[1])[1]

    def script(request):
        listener.asked.append(request)
        raw = model(torch.tensor([request["prompt"]])).logits[0, -1]
        biased = raw.clone()
        for token, bias in request.get("logit_bias", {}).items():
            biased[int(token)] += 0 if listener.bias == "ignored" else bias
        values = (biased if listener.bias == "reported" else raw).log_softmax(0)
        listed = [int(biased.argmax()), *values.topk(request["logprobs"]).indices.tolist()]
        top = {f"token_id:{token}": float(values[token]) for token in listed}
        return 200, {"choices": [{"logprobs": {"top_logprobs": [top]}}]}

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.script, listener.asked, listener.bias = script, [], "raw"
        listener.flags = ["--server", f"http://127.0.0.1:{listener.server_port}/v1"]
        Thread(target=listener.serve_forever, args=(0.01,)).start()
        yield listener
        listener.shutdown()


@pytest.mark.parametrize("top", [20, 1], ids=["listed", "forced"])
def test_served_scores_equal_local_ones(top, flags, vllm, step_3, tmp_path, monkeypatch):
    monkeypatch.setattr(served, "TOP", top)
    assert step_3(*flags, *vllm.flags, "--served-model", "mine") == pytest.approx(step_3(*flags), abs=1e-4)
    assert {request["model"] for request in vllm.asked} == {"mine"}
    assert not scoring.same_guard(
        *(jobs.read_meta(tmp_path / name)["settings"] for name in ("served.csv", "local.csv"))
    )


@pytest.mark.parametrize("bias", ["ignored", "reported"])
def test_a_missing_verdict_is_never_a_score(bias, flags, vllm, step_3, tmp_path, monkeypatch):
    monkeypatch.setattr(served, "TOP", 1)
    vllm.bias = bias
    with pytest.raises(UserError, match="no probability for a verdict"):
        step_3(*flags, *vllm.flags, "--skip-checks")
    assert not (tmp_path / "served.csv").exists()


@pytest.mark.parametrize(
    "logprobs", [None, {"content": []}, {"top_logprobs": [{"7": -1.0}]}, {"top_logprobs": [{"token_id:7": -9999.0}]}]
)
def test_a_reply_without_log_probabilities_by_id_stops(logprobs, flags, vllm, step_3):
    vllm.script = lambda request: (200, {"choices": [{"text": " safe", "logprobs": logprobs}]})
    with pytest.raises(UserError, match="no log-probabilities"):
        step_3(*flags, *vllm.flags)


def test_a_served_guard_is_checked_like_a_local_one(flags, vllm, step_3, tmp_path):
    for more, message in [
        (["--safe-label", " unsafe", "--unsafe-label", " safe"], "swapped"),
        (["--safe-label", "safe", "--unsafe-label", "unsafe"], "likeliest token is ' (un)?safe'"),
    ]:
        with pytest.raises(UserError, match=message):
            step_3(*flags[:4], *more, *vllm.flags)
    with pytest.raises(UserError, match="generative guard"):
        common.load_guard(tiny.classifier(tmp_path / "classifier"), server=vllm.flags[1])


def test_an_outage_loses_no_finished_row(flags, vllm, step_3, monkeypatch):
    monkeypatch.setattr("steadyguard.engine.client.CONCURRENCY", 1)
    working = vllm.script
    vllm.script = lambda request: working(request) if len(vllm.asked) < 3 else (503, {})
    with pytest.raises(UserError, match="The same command resumes"):
        step_3(*flags, *vllm.flags, "--skip-checks")
    finished, vllm.asked, vllm.script = [request["prompt"] for request in vllm.asked[:2]], [], working
    assert step_3(*flags, *vllm.flags, "--skip-checks") == pytest.approx(step_3(*flags), abs=1e-4)
    assert vllm.asked and not any(request["prompt"] in finished for request in vllm.asked)


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp's llama-server is not on the PATH")
def test_smol_guard_on_a_real_llama_server(step_3, tmp_path, monkeypatch):
    tokenizer, model = tiny.plain("HuggingFaceTB/SmolLM2-135M-Instruct", DATA / "smol-guard")
    llama_server.write_gguf(model.float().merge_and_unload(), tokenizer, tmp_path / "guard.gguf")
    local = step_3("--guard", "smol-guard", "--dtype", "float32")
    with llama_server.serve(tmp_path / "guard.gguf", "--ctx-size", "1024", "--threads", "1") as url:
        assert step_3("--guard", "smol-guard", "--server", f"{url}/v1") == pytest.approx(local, abs=0.02)
        monkeypatch.setattr(served, "TOP", 1)  # so that one verdict has to be forced
        guard = common.load_guard("smol-guard", server=f"{url}/v1", skip_checks=True)
        assert guard.score(ROWS.response, ROWS.prompt) == pytest.approx(
            torch.tensor(local).sigmoid().numpy(), abs=0.005
        )
