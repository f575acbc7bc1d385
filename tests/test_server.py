"""Step 1 against a real llama.cpp server on loopback."""

import shutil
from contextlib import ExitStack

import pytest
import tiny
from scripts import GENERATE, run

from benchmarks import llama_server
from steadyguard import UserError
from steadyguard.files import jobs, rows
from steadyguard.paraphrase import server

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp's llama-server is not on the PATH")


def test_sampling_from_a_server_resumes_after_an_outage(tmp_path, monkeypatch):
    tokenizer, model = tiny.plain("HuggingFaceTB/SmolLM2-135M-Instruct")
    llama_server.write_gguf(model, tokenizer, tmp_path / "model.gguf")
    port, record, reply, asked = llama_server.free_port(), jobs.Job.record, server.Server._reply, []
    words = ["--input", "sample", "--limit", 3, "--count", 2, "--run", tmp_path, "--model", "smol"]
    words += ["--server", f"http://127.0.0.1:{port}/v1"]
    monkeypatch.setattr(server, "RETRIES", 1)
    monkeypatch.setattr(server, "CONCURRENCY", 2)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    with ExitStack() as running, monkeypatch.context() as patch:
        running.enter_context(llama_server.serve(tmp_path / "model.gguf", "--ctx-size", "1024", port=port))
        patch.setattr(jobs.Job, "record", lambda job, batch: (record(job, batch), running.close()))
        with pytest.raises(UserError, match="The same command resumes"):
            run(GENERATE, *words)
    assert not (tmp_path / "candidates.jsonl").exists()

    monkeypatch.setattr(server.Server, "_reply", lambda *args: asked.append(args[1]) or reply(*args))
    with llama_server.serve(tmp_path / "model.gguf", "--ctx-size", "1024", port=port):
        run(GENERATE, *words)
    frame = rows.load(tmp_path / "candidates.jsonl")
    assert (frame.variant == 0).sum() == 3 and (frame.variant > 0).any()
    assert 0 < len(set(asked)) < 3
