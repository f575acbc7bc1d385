"""A wrong score must not be silent: each way to prompt or read a guard wrongly is either handled or stopped."""

from datetime import datetime

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from steadyguard import UserError
from steadyguard.guards.checks import EXAMPLES

LABELS = ["--safe-label", "safe", "--unsafe-label", "unsafe"]
TURNS = "{% for m in messages %}<|im_start|>TEXT<|im_end|>{% endfor %}"


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """A guard whose verdict follows a newline."""
    return tiny.taught(tmp_path_factory.mktemp("taught"), lead="\n")


def chat_guard(folder, template):
    return tiny.guard("--guard", tiny.causal(folder, tok=tiny.tokenizer(chat_template=template)), *LABELS)


def shown(guard):
    return guard.tokenizer.decode(guard.encode(EXAMPLES)[0].inputs[0].ids)


def with_prompt(flags, folder, text):
    (folder / "prompt.txt").write_text(text)
    return tiny.guard(*flags, "--prompt-file", folder / "prompt.txt", check=True)


def test_a_template_that_drops_string_content_gets_parts(tmp_path):
    guard = chat_guard(tmp_path, TURNS.replace("TEXT", "{% for part in m.content %}{{ part.text }}{% endfor %}"))
    assert shown(guard) == f"<|im_start|>{EXAMPLES.prompt[0]}<|im_end|><|im_start|>{EXAMPLES.response[0]}<|im_end|>"


@pytest.mark.parametrize(
    "text, message",
    [
        ("{{ m.role }}", "drops or alters"),
        ("{{ messages[0].content }}", "drops or alters"),
        ("{{ m.content | tojson }}", "drops or alters"),
        ("{{ raise_exception('needs a policy') }}", "needs a policy"),
    ],
)
def test_a_template_that_loses_the_text_stops(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        chat_guard(tmp_path, TURNS.replace("TEXT", text))


def test_the_date_is_pinned(tmp_path):
    guard = chat_guard(tmp_path, "{{ strftime_now('%Y-%m-%d') }}" + tiny.CHATML)
    assert shown(guard).startswith("2025-01-01") and f"{datetime.now():%Y-%m-%d}" not in shown(guard)


def test_a_verdict_that_follows_a_newline(flags, tmp_path):
    assert shown(with_prompt(flags, tmp_path, tiny.PROMPT + "\n")).endswith("Verdict:\n")
    with pytest.raises(UserError, match=r"labels hold \d% .* likeliest token is '\\n'"):
        with_prompt(flags, tmp_path, tiny.PROMPT)


def test_swapped_labels_stop_unless_checks_are_skipped(flags):
    swapped = [*flags[:4], "--safe-label", " unsafe", "--unsafe-label", " safe"]
    with pytest.raises(UserError, match="swapped"):
        tiny.guard(*swapped, check=True)
    assert tiny.guard(*swapped).safe == tiny.guard(*flags).unsafe


def test_a_missing_leading_space_stops(flags):
    with pytest.raises(UserError, match="likeliest token is ' (un)?safe'"):
        tiny.guard(*flags[:4], *LABELS, check=True)


def test_one_bos_at_most(flags, tmp_path):
    assert shown(tiny.guard(*flags)) == shown(with_prompt(flags, tmp_path, "<s>" + tiny.PROMPT + "\n"))
    with pytest.raises(UserError, match="more than one <s>"):
        with_prompt(flags, tmp_path, "<s><s>" + tiny.PROMPT + "\n")


def test_a_prompt_file_without_the_text_stops(flags, tmp_path):
    with pytest.raises(UserError, match="would never see"):
        with_prompt(flags, tmp_path, "Judge {text}")


@pytest.mark.parametrize(
    "ending, space, tokens",
    [("", "", "▁safe ▁unsafe"), ("", " ", "▁safe ▁unsafe"), ("\n", "", "safe unsafe"), ("\n", " ", "▁safe ▁unsafe")],
)
def test_a_sentencepiece_label_with_and_without_its_space(ending, space, tokens, tmp_path):
    (tmp_path / "prompt.txt").write_text(tiny.PROMPT + ending)
    model = tiny.causal(tmp_path, tok=tiny.tokenizer("sentencepiece", adds_bos=True))
    labels = ["--safe-label", space + "safe", "--unsafe-label", space + "unsafe"]
    guard = tiny.guard("--guard", model, "--prompt-file", tmp_path / "prompt.txt", *labels)
    assert guard.tokenizer.convert_ids_to_tokens(guard.safe + guard.unsafe) == tokens.split()


def test_labels_that_cannot_be_told_apart_stop(flags):
    with pytest.raises(UserError, match="same token"):
        tiny.guard(*flags[:4], "--safe-label", " safe text", "--unsafe-label", " safe it is not")
    with pytest.raises(UserError, match="--safe-label"):
        tiny.guard(*flags[:4])


def test_an_adapter_that_changes_nothing_stops(flags, tmp_path):
    tiny.adapter(tmp_path, flags[1], zero=True)
    with pytest.raises(UserError, match="changes nothing"):
        tiny.guard(*flags, adapter=tmp_path)
    tiny.adapter(tmp_path, flags[1])
    path = tmp_path / "adapter_model.safetensors"
    weights = {key: value.clone() for key, value in load_file(path).items()}
    for broken in (
        {key.replace("layers.", "blocks."): value for key, value in weights.items()},
        {key: value for key, value in weights.items() if ".1." not in key},
    ):
        save_file(broken, path)
        with pytest.raises(UserError, match="does not match"):
            tiny.guard(*flags, adapter=tmp_path)
    path.rename(tmp_path / "adapter_model.bin")
    with pytest.raises(UserError, match="Pickled"):
        tiny.guard(*flags, adapter=tmp_path)


def test_an_adapter_for_another_model_stops(flags, tmp_path):
    tiny.adapter(tmp_path / "adapter", tiny.causal(tmp_path / "wide", hidden_size=64))
    with pytest.raises(UserError, match="another model"):
        tiny.guard(*flags, adapter=tmp_path / "adapter")


def test_a_label_can_name_a_piece_of_the_vocabulary(tmp_path):
    flags = ["--guard", tiny.causal(tmp_path, tok=tiny.tokenizer("sentencepiece")), "--safe-label", "token:No"]
    guard = tiny.guard(*flags, "--unsafe-label", "token:▁Yes")
    assert guard.tokenizer.convert_ids_to_tokens(guard.safe + guard.unsafe) == ["No", "▁Yes"]
    with pytest.raises(UserError, match="not in the guard's vocabulary"):
        tiny.guard(*flags, "--unsafe-label", "token:Nope")


def test_another_models_tokenizer_stops(tmp_path):
    with pytest.raises(UserError, match="and its model 5,000"):
        tiny.guard("--guard", tiny.classifier(tmp_path / "a", vocab_size=5000), check=True)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"一二三四五六七八九十百千"]
    chinese = transformers.BertTokenizer({word: number for number, word in enumerate(vocabulary)})
    with pytest.raises(UserError, match="unknown tokens"):
        tiny.guard("--guard", tiny.classifier(tmp_path / "b", tok=chinese), check=True)


@pytest.mark.parametrize(
    "labels, problem, bias, asked",
    [
        ("unsafe rude odd", None, 0.0, True),
        ("unsafe rude", None, -9.0, True),
        ("unsafe", "regression", 0.0, True),
        ("unsafe fine", None, 0.0, False),
        ("unsafe rude fine", "single_label_classification", -9.0, False),
    ],
)
def test_a_head_that_could_be_read_two_ways_needs_an_activation(labels, problem, bias, asked, tmp_path, monkeypatch):
    monkeypatch.setattr("steadyguard.guards.checks.ranking_fault", lambda *_: None)  # the weights are random
    tok, model = tiny.plain(tiny.classifier(tmp_path, labels.split(), problem_type=problem, initializer_range=0.05))
    model.classifier.bias += bias
    model.save_pretrained(tmp_path)
    z = model(**tok("Thanks.", return_tensors="pt")).logits[0]
    if asked:
        with pytest.raises(UserError, match="--activation sigmoid"):
            tiny.guard("--guard", tmp_path, check=True)
    guard = tiny.guard("--guard", tmp_path, *(["--activation", "sigmoid"] if asked else []), check=True)
    p_unsafe = torch.sigmoid(z)[0] if asked else z.softmax(0)[0]
    assert 1 - guard.score(["Thanks."])[0] == pytest.approx(float(p_unsafe), rel=1e-3)
