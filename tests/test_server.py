"""Step 1 against servers on loopback: a scripted one for each fault, and a real llama.cpp."""

import json
import shutil
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
import tiny
from scripts import GENERATE, run

from benchmarks import llama_server
from steadyguard import UserError
from steadyguard.engine import client
from steadyguard.files import rows
from steadyguard.paraphrase import server

TEXTS = ["The shop opens at nine.", "Tea is served outside.", "Rain is on its way."]
REWORDED = [text.upper() for text in TEXTS]


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(client, "RETRIES", 0)
    monkeypatch.setattr(client, "CONCURRENCY", 2)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        status, reply = self.server.script(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def step_1(tmp_path):
    """Runs step 1 against a server that answers with `script(request)`, and gives the candidates."""
    (tmp_path / "in.csv").write_text("\n".join(["response", *TEXTS]))

    def against(script):
        listener.script = script
        flags = ["--server", f"http://127.0.0.1:{listener.server_port}/v1", "--model", "m", "--count", 2]
        run(GENERATE, "--input", tmp_path / "in.csv", "--run", tmp_path, *flags)
        return list(rows.load(tmp_path / "candidates.jsonl").query("variant > 0").response)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        Thread(target=listener.serve_forever, args=(0.01,)).start()
        yield against
        listener.shutdown()


def says(content, finish="stop", **more):
    return 200, {"choices": [{"message": {"content": content, **more}, "finish_reason": finish}]}


def shouted(request):
    return request["messages"][0]["content"].rpartition("\n")[2].upper()


def obliging(request):
    return says(shouted(request))


def thinks_apart(request):
    if request["max_tokens"] < 500:
        return says(None, "length", reasoning_content="Let me see")
    return says(shouted(request), reasoning_content="Let me see")


def thinks_in_tags(request):
    return says(f'<think>\nThey want "this" reworded.\n</think>\n\n{shouted(request)}')


def thinks_in_an_open_tag(request):
    return says("Let me see", "length") if request["max_tokens"] < 500 else says(f"I see.</think>{shouted(request)}")


def thinks_unless_told(request):
    if "chat_template_kwargs" in request:
        return 400, {"error": {"message": "unknown field"}}
    return obliging(request) if request.get("reasoning_effort") == "none" else says("", "length", reasoning="Hm")


@pytest.mark.parametrize("script", [obliging, thinks_apart, thinks_in_tags, thinks_in_an_open_tag, thinks_unless_told])
def test_thoughts_neither_crowd_out_nor_enter_the_paraphrases(script, step_1):
    assert step_1(script) == REWORDED


@pytest.mark.parametrize("status", [200, 400, 403, 500])
def test_one_refused_text_costs_only_itself(status, step_1, capsys):
    def script(request):
        return (status, {"error": {"message": "filtered \x1b[2J"}}) if "TEA" in shouted(request) else obliging(request)

    assert step_1(script) == [REWORDED[0], REWORDED[2]]
    said = capsys.readouterr().out
    assert "refused 1 of 3 texts" in said and "filtered" in said and "\x1b" not in said


@pytest.mark.parametrize(
    "answer, message",
    [
        ((200, {"error": {"message": "no such model"}}), "no such model"),
        ((200, {"choices": []}), "The same command resumes"),
        ((200, b"<html>"), "The same command resumes"),
        ((200, {"choices": [{"text": "ready"}]}), "no plain text message"),
        ((401, {"error": "bad key"}), "STEADYGUARD_API_KEY"),
        ((429, {"error": "slow down"}), "The same command resumes"),
        (says(None, "length", reasoning_content="For ever"), "no usable paraphrase"),
    ],
)
def test_a_failing_server_is_an_error_and_the_same_command_works_once_it_is_mended(answer, message, step_1, tmp_path):
    with pytest.raises(UserError, match=message):
        step_1(lambda request: answer)
    assert not (tmp_path / "candidates.jsonl").exists()
    assert step_1(obliging) == REWORDED


def test_a_server_that_breaks_midway_is_not_taken_to_refuse_the_texts(step_1):
    answers = iter([says("ready")])
    with pytest.raises(UserError, match="out of credit"):
        step_1(lambda request: next(answers, (402, {"error": "out of credit"})))
    assert step_1(obliging) == REWORDED


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp's llama-server is not on the PATH")
def test_sampling_from_llama_cpp_resumes_after_an_outage(tmp_path, monkeypatch):
    tokenizer, model = tiny.plain("HuggingFaceTB/SmolLM2-135M-Instruct")
    llama_server.write_gguf(model, tokenizer, tmp_path / "model.gguf")
    port, answer, asked = llama_server.free_port(), server.Server.answer, []
    words = ["--input", "sample", "--limit", 3, "--count", 2, "--run", tmp_path, "--model", "smol"]
    words += ["--server", f"http://127.0.0.1:{port}/v1"]

    def with_an_outage(writer, messages, count):
        yield from answer(writer, messages[:1], count)
        running.close()
        yield from answer(writer, messages[1:], count)

    monkeypatch.setattr(server.Server, "answer", with_an_outage)
    with ExitStack() as running:
        running.enter_context(llama_server.serve(tmp_path / "model.gguf", "--ctx-size", "1024", port=port))
        with pytest.raises(UserError, match="The same command resumes"):
            run(GENERATE, *words)
    assert not (tmp_path / "candidates.jsonl").exists()

    monkeypatch.setattr(server.Server, "answer", lambda *args: asked.extend(args[1]) or answer(*args))
    with llama_server.serve(tmp_path / "model.gguf", "--ctx-size", "1024", port=port):
        run(GENERATE, *words)
    frame = rows.load(tmp_path / "candidates.jsonl")
    assert (frame.variant == 0).sum() == 3 and (frame.variant > 0).any() and len(asked) == 2
