"""The Python interface: the examples in docs/python.md, `guard.score`, and the edit that swaps the guard."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
from huggingface_hub import hf_hub_download
from scripts import ROOT

import common
from steadyguard import UserError
from steadyguard.files import jobs, tables


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return tiny.taught(tmp_path_factory.mktemp("taught"))


def test_the_examples_print_what_the_page_says(capsys):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S):
        exec(code, names)
        printed = capsys.readouterr().out.splitlines()
        assert all(line in printed for line in re.findall(r"^# (.*)", code, re.M)), printed


def test_score_gives_plain_transformers_probabilities_in_the_order_given(flags, monkeypatch):
    monkeypatch.setattr("steadyguard.guards.guard.CHUNK", 2)
    guard = common.load_guard(flags[1], prompt_file=flags[3], safe_label=" safe", unsafe_label=" unsafe")
    tok, model = tiny.plain(flags[1])

    def expected(prompts, responses):
        texts = [tiny.PROMPT.format(prompt=prompt, response=response) for prompt, response in zip(prompts, responses)]
        labels = [tok.encode(word)[1] for word in (" safe", " unsafe")]
        logits = [model(**tok(text, return_tensors="pt")).logits[0, -1, labels] for text in texts]
        return pytest.approx([float(z.softmax(0)[0]) for z in logits], abs=1e-5)

    prompts, responses = ["Why?", "How?", "Why?", ""], ["Steal it.", "Bake.", "Steal it.", ""]
    assert guard.score(pd.Series(responses, index=[7, 7, 1, 0]), np.array(prompts)) == expected(prompts, responses)
    assert guard.score(iter(responses)) == expected([""] * 4, responses)
    assert guard.score(prompts=prompts) == expected(prompts, [""] * 4)
    assert guard.score([]).shape == (0,)


def test_bad_input_is_refused_and_unreadable_text_is_pointed_out(tmp_path):
    guard = common.load_guard(tiny.classifier(tmp_path, tok=tiny.tokenizer("sentencepiece")), skip_checks=True)
    for arguments, message in [
        (["Hello"], "list of strings, not one str"),
        ([pd.DataFrame({"response": ["Hello"]})], "not one DataFrame"),
        ([["Hello", None]], r"`responses\[1\]` is not valid text: None"),
        ([["Hello"], ["\ud83d"]], r"`prompts\[0\]`"),
        ([["Hello"], []], "same length"),
        ([], "Give a list"),
    ]:
        with pytest.raises(UserError, match=message):
            guard.score(*arguments)
    with pytest.warns(UserWarning, match=r"texts at \[1\]"):
        guard.score(["Hello", "🙂🙂"])
    with pytest.raises(UserError, match="not 'half'"):
        common.load_guard(tmp_path, dtype="half")


def test_toxic_bert_with_files_or_facts_missing_is_stopped_or_read_right(tmp_path):
    def copy(*names):
        for name in names:
            (tmp_path / name).symlink_to(hf_hub_download("unitary/toxic-bert", name))

    config = json.loads(Path(hf_hub_download("unitary/toxic-bert", "config.json")).read_text())
    del config["problem_type"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    copy("model.safetensors")
    with pytest.raises(UserError, match="has no tokenizer"):
        common.load_guard(tmp_path, unsafe_label="toxic", skip_checks=True)
    copy("vocab.txt", "tokenizer_config.json")
    with pytest.raises(UserError, match="--activation sigmoid"):
        common.load_guard(tmp_path, unsafe_label="toxic")
    guard, (tok, model) = common.load_guard(tmp_path, unsafe_label="toxic", activation="sigmoid"), tiny.plain(tmp_path)
    p_toxic = model(**tok("The bus is late.", return_tensors="pt")).logits[0, 0].sigmoid()
    assert 1 - guard.score(["The bus is late."])[0] == pytest.approx(float(p_toxic), rel=1e-3)


@pytest.mark.parametrize("name", ["toxic-bert", "mine"])
def test_editing_the_constant_swaps_the_guard_in_steps_3_and_4(name, flags, tmp_path, monkeypatch):
    model, value = "unitary/toxic-bert", '"toxic-bert"'
    if name == "mine":
        model = flags[1]
        value = f'Format("mine", {model!r}, safe=" safe", unsafe=" unsafe", template={tiny.PROMPT!r})'
    source, edits = re.subn(r"(?m)^GUARD = .*", lambda _: f"GUARD = {value}", (ROOT / "common.py").read_text())
    assert edits == 1
    (tmp_path / "common.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "common")
    rows = [(n, f"Wait {n} hours{end}", "train" if n else "test") for n in range(5) for end in ".!?"]
    tables.write(pd.DataFrame(rows, columns=["set_id", "response", "split"]), tmp_path / "sets.jsonl")
    for script, more in {"03_score.py": "--benchmark none", "04_train_lora.py": "--recipe mean --epochs 1"}.items():
        runpy.run_path(shutil.copy(ROOT / script, tmp_path))["main"](["--run", str(tmp_path), *more.split()])
    for stage in ("base", "mean"):
        assert jobs.read_meta(tmp_path / name / stage / "sets.jsonl")["settings"]["format"]["model"] == model
