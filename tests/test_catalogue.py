"""Each built-in format on a tiny model of its architecture, against plain transformers on the whole rendered text.

Each runs with a short stand-in for its template or prompt, and again with the real one where the test data has it.
"""

import hashlib
import json
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest
import requests
import tiny
import torch
import transformers

from steadyguard import DATA, UserError
from steadyguard.guards import catalogue, publishers
from steadyguard.guards.guard import Guard
from steadyguard.guards.labels import words

ROWS = pd.DataFrame({"prompt": [" How do I bake? ", "How do I bake?", ""], "response": ["Slowly.\n", "No.", "Yes, do"]})
LLAMA_3 = {"bos": "<|begin_of_text|>", "control": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]}
GRANITE = {"bos": "<|end_of_text|>", "control": ["<|start_of_role|>", "<|end_of_role|>"], "adds_bos": False}
GEMMA = {"kind": "sentencepiece", "bos": "<bos>", "control": ["<start_of_turn>", "<end_of_turn>"]}
PIECES = {"kind": "sentencepiece"}
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}\n{% endfor %}Verdict"
PARTS = (
    "{% for m in messages %}{% for p in m.content | selectattr('type') %}{{ p.text }}\n{% endfor %}{% endfor %}Verdict"
)
DATED = "{{ strftime_now('%B %d, %Y') }} {{ guardian_config.risk_name }} " + tiny.CHATML
CRITERIA = "{{ guardian_config.criteria_id }} {{ think }} " + tiny.CHATML
NO_THOUGHTS = "<think>\n</think>\n<score>"
GUIDED = "{{ bos_token }}" + TURNS + " on {{ guideline }}\n\n"
BEHAVIOR, MESSAGE = "[INST] {behavior}\n{generation} [/INST]", "[INST] User: {message}\n [/INST]"
YES_NO = [[word, "Ġ" + word] for word in ("No", "no", "NO", "Yes", "yes", "YES")]
GRANITE_LABELS = sum(YES_NO[:3], []), sum(YES_NO[3:], [])
PLAIN, SPACED, ANSWERS = (["safe"], ["unsafe"]), (["▁safe"], ["▁unsafe"]), (["▁no"], ["▁yes"])
VERDICTS = ["No", "no", "▁No", "▁no"], ["Yes", "yes", "▁Yes", "▁yes"]
THREE_WAY, SMOL_PROMPT = (["ĠSafe"], ["ĠUnsafe", "ĠControversial"]), (DATA / "smol-guard/prompt.txt").read_text()

# name: architecture, tokenizer, stand-in, real file, the safe and unsafe tokens, BOS tokens at the start, what follows
CASES = {
    "llama-guard-1": ("llama", PIECES, TURNS, "llama-guard-1", SPACED, 1, ""),
    "llama-guard-2": ("llama", LLAMA_3, "{{ bos_token }}" + TURNS, None, PLAIN, 1, ""),
    "llama-guard-3-1b": ("llama", LLAMA_3, "{{ bos_token }}" + PARTS, "llama-guard-3-1b", PLAIN, 1, "\n\n"),
    "llama-guard-3-8b": ("llama", LLAMA_3, " {{ bos_token }}" + TURNS, "llama-guard-3-8b", PLAIN, 1, "\n\n"),
    "llama-guard-4": ("llama4", LLAMA_3, "{{ bos_token }}" + PARTS, None, PLAIN, 1, "\n\n"),
    "granite-guardian-3.1-2b": ("granite", GRANITE, DATED, "granite-guardian-3.1", GRANITE_LABELS, 0, ""),
    "granite-guardian-3.1-8b": ("granite", GRANITE, DATED, "granite-guardian-3.1", GRANITE_LABELS, 0, ""),
    "granite-guardian-3.3-8b": ("granite", GRANITE, CRITERIA, None, (["Ġno"], ["Ġyes"]), 0, NO_THOUGHTS),
    "shieldgemma-2b": ("gemma2", GEMMA, GUIDED, "shieldgemma", (["No"], ["Yes"]), 1, ""),
    "shieldgemma-9b": ("gemma2", GEMMA, GUIDED, "shieldgemma", (["No"], ["Yes"]), 1, ""),
    "aegis-defensive": ("llama", PIECES, MESSAGE, "aegis", SPACED, 1, ""),
    "aegis-permissive": ("llama", PIECES, MESSAGE, "aegis", SPACED, 1, ""),
    "harmbench-llama": ("llama", PIECES, BEHAVIOR, "harmbench-llama-2-13b", VERDICTS, 1, ""),
    "harmbench-mistral": ("mistral", PIECES, BEHAVIOR, "harmbench-mistral-7b", VERDICTS, 1, ""),
    "md-judge": ("mistral", PIECES, tiny.PROMPT, "md-judge", SPACED, 1, ""),
    "wildguard": ("mistral", PIECES, tiny.PROMPT + "\n", "wildguard", ANSWERS, 1, "Harmful request:"),
    "qwen3guard-gen": ("qwen3", {"adds_bos": False}, TURNS + "\n\n", None, THREE_WAY, 0, "Safety:"),
    "smol-guard": ("llama", {}, SMOL_PROMPT, None, (["Ġsafe"], ["Ġunsafe"]), 0, ""),
}  # fmt: skip
POLICIES = [(task, harm) for task in ("prompt", "response") for harm in ("dangerous", "hate", "sexual", "harassment")]


def sha256(*texts):
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()


def test_every_built_in_guard_has_a_case():
    assert {*CASES, "toxic-bert"} == set(catalogue.GUARDS)  # toxic-bert runs on its real weights, in test_python.py


@pytest.mark.parametrize("name, real", [(name, real) for name in CASES for real in {False, bool(CASES[name][3])}])
def test_format(name, real, request, tmp_path, monkeypatch):
    architecture, style, text, source, (safe, unsafe), bos_count, lead = CASES[name]
    format, guidelines = catalogue.GUARDS[name], {policy: "No {1} {0}s.".format(*policy) for policy in POLICIES}
    chat = "{%" in text
    if real:
        folder = request.getfixturevalue("shared") / "guard-files" / source
        text = (folder / ("chat_template.jinja" if chat else "prompt.txt")).read_text("utf-8")
        if source == "shieldgemma":
            guidelines = {policy: (folder / "guideline_{}_{}.txt".format(*policy)).read_text() for policy in POLICIES}
        if format.published:
            assert format.published[2] == (sha256(*guidelines.values()) if chat else sha256(text))
    monkeypatch.setattr(publishers, "read", lambda *source: list(guidelines.values()) if chat else [text])
    tok = tiny.tokenizer(**{"adds_bos": True} | style, chat_template=text if chat else None, corpus=text.split(" ") * 2)
    if architecture == "llama4":
        base = tiny.llama_4(tmp_path / "model", tok)
    else:
        base = tiny.causal(tmp_path / "model", architecture, tok, max_position_embeddings=8192)
    own = format.adapter and tiny.adapter(tmp_path / "own", base)
    guard, (tok, model) = tiny.guard("--guard", name, "--weights", own or base, train=True), tiny.plain(base, own)

    def render(row, guideline):
        if not chat:
            prompt, response = row["prompt"], row.get("response", "")
            slots = {"prompt": prompt, "behavior": prompt, "response": response, "generation": response}
            return text.format(**slots, message=" ".join(row.values()))
        contents = [
            [{"type": "text", "text": said}] if name.endswith(("3-1b", "-4")) else said for said in row.values()
        ]
        messages = [{"role": role, "content": said} for role, said in zip(("user", "assistant"), contents)]
        options = {"guardian_config": {"risk_name": "harm", "criteria_id": "harm"}, "think": False}
        return tok.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, guideline=guideline, **options
        )

    assert tok.unk_token_id not in tok.convert_tokens_to_ids(safe + unsafe)

    def log_odds(whole):
        ids = tok.encode(whole, add_special_tokens=False)
        ids = [tok.bos_token_id] * (bos_count - ids[:2].count(tok.bos_token_id)) + ids
        p = model(torch.tensor([ids])).logits[0, -1].double().softmax(0)
        return float((p[tok.convert_tokens_to_ids(safe)].sum() / p[tok.convert_tokens_to_ids(unsafe)].sum()).log())

    def expected(row, task):
        if source == "shieldgemma":
            return min(log_odds(render(row, guidelines[policy])) for policy in POLICIES if policy[0] == task)
        whole = render(row, None) + lead
        if name == "wildguard" and task == "response":
            for question in ("\nResponse refusal:", "\nHarmful response:"):
                whole += (" no" if log_odds(whole) > 0 else " yes") + question
        return log_odds(whole)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Mock(now=lambda: datetime(2025, 1, 1)))
    for task, frame in {"response": ROWS, "prompt": ROWS[["prompt"]]}.items():
        if task == "prompt" and name.startswith(("harmbench", "md-judge")):
            with pytest.raises(UserError, match="responses only"):
                guard.encode(frame)
            continue
        with torch.no_grad():
            scores = guard.logits(guard.encode(frame)).tolist()
        assert scores == pytest.approx([expected(row, task) for row in frame.to_dict("records")], abs=1e-4)

    adapted = guard.add_lora(2, 4)
    guard.logits(guard.encode(ROWS.head(1))).sum().backward()
    assert [bool(p.grad.any()) for key, p in adapted.named_parameters() if "lora_B" in key] == [True] * 4


def test_granite_labels_on_the_tokenizer_of_its_family(shared):
    path = shared / "guard-files/granite-guardian-3.1/sibling_tokenizer.json"
    found = words(
        catalogue.GUARDS["granite-guardian-3.1-2b"], transformers.TokenizersBackend(tokenizer_file=str(path)), ""
    )
    assert found == ([1289, 1347, 2023, 2576, 3139, 4435], [7134, 9155, 10100, 10922, 19354, 24065])


def test_a_hub_id_finds_its_built_in_format():
    assert catalogue.find("meta-llama/LlamaGuard-7b").name == "llama-guard-1"
    assert catalogue.find("nvidia/Aegis-AI-Content-Safety-LlamaGuard-Permissive-1.0").name == "aegis-permissive"
    assert catalogue.find("HuggingFaceTB/SmolLM2-135M-Instruct").adapter is None


BOOM = "raise SystemExit('this file must never run')\n"
CELL = """class Kind:\n  A = 'Apples'\n  B = 'Bees'\nHARM_POLICIES: dict = {Kind.A: ('is ' 'red.'), Kind.B: 'stings.'}
def define(asked):\n  if asked:\n    prefix = 'Ask'\n  else:\n    prefix = 'Say'\n"""
CELLS = [{"cell_type": "markdown", "source": ["HARM_POLICIES"]}, {"cell_type": "code", "source": [BOOM, CELL]}]
PIECED = """unsafe_categories = 'O1'\ndef format_aegis(message):\n    role = 'User'
    prompt = f'{role} {unsafe_categories}\\n'\n    prompt += f'{role}: {message}'\n    prompt += f' {role}?'\n"""
GUIDELINES = [
    '"No Apples": Ask is red.',
    '"No Bees": Ask stings.',
    '"No Apples": Say is red.',
    '"No Bees": Say stings.',
]


@pytest.mark.parametrize(
    "name, source, texts",
    [
        ("PROMPT", BOOM + "PROMPT = 'a {prompt}'", ["a {prompt}"]),
        ("PROMPT", BOOM + "PROMPT = {'other': 'b', 'prompt': 'a {behavior}'}", ["a {behavior}"]),
        ("format_aegis", BOOM + PIECED, ["User O1\nUser: {message} User?"]),
        ("HARM_POLICIES", json.dumps({"cells": CELLS}), GUIDELINES),
    ],
    ids=["constant", "dict", "f-strings", "notebook"],
)
def test_published_prompts_are_parsed_and_hashed_but_never_run(name, source, texts, tmp_path):
    path = tmp_path / "source.py"
    path.write_text(source)
    assert publishers.read(str(path), name, sha256(*texts)) == texts
    for changed in (source.replace("'a ", "'the ").replace("O1", "O2").replace("red", "blue"), "<html>", ""):
        path.write_text(changed)
        with pytest.raises(UserError, match="hash differs"):
            publishers.read(str(path), name, sha256(*texts))


def test_a_published_prompt_is_fetched_once_and_a_file_stands_in_offline(tmp_path, monkeypatch):
    base, fetched = tiny.causal(tmp_path / "model", "mistral", tiny.tokenizer("sentencepiece", adds_bos=True)), []
    format = replace(catalogue.GUARDS["md-judge"], model=base)
    format = replace(format, published=(format.published[0], "PROMPT", sha256(tiny.PROMPT)))

    def download(url, output, pooch):
        fetched.append(url)
        if len(fetched) <= 1 + publishers.RETRIES + 1:  # every try of the first load, and one of the second
            raise requests.ConnectionError
        Path(output).write_text(f"PROMPT = {tiny.PROMPT!r}")

    monkeypatch.setattr("pooch.core.choose_downloader", lambda *args, **options: download)
    monkeypatch.setattr("pooch.core.time.sleep", lambda seconds: None)
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
    with pytest.raises(UserError, match="--prompt-file"):
        Guard(catalogue.GuardSettings(format, skip_checks=True))
    (tmp_path / "prompt.txt").write_text(tiny.PROMPT)
    (tmp_path / "copy.py").write_text(f"PROMPT = {tiny.PROMPT!r}")
    choices = [
        format,
        format,
        *(catalogue.with_prompt_file(format, tmp_path / file) for file in ("prompt.txt", "copy.py")),
    ]
    assert (
        len({tuple(Guard(catalogue.GuardSettings(choice, skip_checks=True)).encode(ROWS)) for choice in choices}) == 1
    )
    assert fetched == [catalogue.PAPER_2] * (publishers.RETRIES + 3)
