"""Loading: the device, memory, tokenizers and downloads."""

import io
import json
from pathlib import Path
from unittest.mock import Mock

import pytest
import sentencepiece
import tiny
import torch
import transformers
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

from steadyguard import UserError
from steadyguard.engine import hub, models, tokens


def test_a_load_names_its_device_and_precision_once(tmp_path, capsys):
    models.load_model(tiny.causal(tmp_path), "bfloat16")
    assert capsys.readouterr().err.count(f"Loading {tmp_path} on {models.best_device()} in bfloat16.") == 1


@pytest.mark.parametrize("visible, warned", [("0", True), ("", False)])
def test_a_gpu_that_torch_cannot_use_is_explained_unless_it_is_hidden(visible, warned, monkeypatch, capsys):
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError("no kernel image is available\nmore")))
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert models.best_device.__wrapped__() == "cpu"
    assert ("(no kernel image is available). Install the build" in capsys.readouterr().err) == warned


@pytest.mark.parametrize(
    "error", [RuntimeError("CUDA out of memory"), RuntimeError("can't allocate memory"), MemoryError]
)
def test_a_model_that_does_not_fit_gets_a_message(error, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", Mock(side_effect=error))
    with pytest.raises(UserError, match="does not fit in memory .* --dtype bfloat16"):
        models.load_model(tiny.causal(tmp_path), "float32")


def test_a_download_is_tried_again_only_when_the_hub_is_at_fault(monkeypatch):
    monkeypatch.setattr(hub, "WAITS", (0, 0))
    busy, wrapped = HfHubHTTPError("busy", response=Mock(status_code=503, headers={})), OSError("from transformers")
    wrapped.__cause__ = busy
    assert hub.fetch(Mock(side_effect=[busy, wrapped, "weights"]), "a/b") == "weights"
    gated = GatedRepoError("no", response=Mock(status_code=403, headers={}))
    for error, tries, message in [(busy, 3, "Cannot load"), (gated, 1, "is gated"), (OSError(), 1, "Cannot load")]:
        load = Mock(side_effect=error)
        with pytest.raises(UserError, match=message):
            hub.fetch(load, "a/b")
        assert load.call_count == tries


@pytest.mark.parametrize("architecture", ["bert", "roberta", "gpt2", "llama", "qwen2"])
def test_a_folder_with_no_tokenizer_stops(architecture, tmp_path):
    transformers.AutoConfig.for_model(architecture).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="tokenizer"):
        models.load_tokenizer(str(tmp_path))


def test_a_model_that_ships_only_a_sentencepiece_file_is_tokenized_as_sentencepiece_does(tmp_path):
    file, settings = io.BytesIO(), {"model_type": "bpe", "byte_fallback": True, "vocab_size": 400, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(tiny.TEXTS), model_writer=file, **settings)
    transformers.AutoConfig.for_model("mistral").save_pretrained(tmp_path)
    Path(tmp_path, "tokenizer.model").write_bytes(file.getvalue())
    Path(tmp_path, "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    text = "Give the café dough time to rise."
    (ids,) = tokens.encode(models.load_tokenizer(str(tmp_path)), "[INST] {text} [/INST]", [{"text": text}])
    assert list(ids) == sentencepiece.SentencePieceProcessor(model_proto=file.getvalue()).encode(
        f"[INST] {text} [/INST]"
    )
