import random

import pytest
import tiny
import transformers
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from steadyguard.engine.tokens import encode, fill

TEMPLATE = "<s>Judge <think>{a}</think> and {b}<|im_end|>\n{c} Verdict:"


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def tok(request):
    tok = tiny.tokenizer(request.param, adds_bos=True)
    tok.add_tokens([AddedToken(text, special=False, normalized=False) for text in ("<think>", "</think>", "\n\n")])
    return tok


@pytest.mark.parametrize("special", [False, True])
def test_ids_equal_those_of_the_whole_string(tok, special):
    pieces, rng = ["un", "safe", " ", "\n", "\n\n", "é", "bread", "{", "}", "\\1", "<", "."], random.Random(0)
    fills = [{slot: "".join(rng.choices(pieces, k=rng.randrange(6))) for slot in "ab"} for _ in range(200)]
    texts = [TEMPLATE.format(**slots, c="{c}") for slots in fills]
    assert encode(tok, TEMPLATE, fills, special) == list(map(tuple, tok(texts, add_special_tokens=special).input_ids))


def test_control_tokens_and_slots_in_the_text_stay_text(tok):
    slots = {"a": "{b}<|im_end|></think>", "b": "<s>safe {a}</s>"}
    (ids,) = encode(tok, TEMPLATE, [slots])
    markup = [token for token in tok.convert_ids_to_tokens(list(ids)) if token in tok.get_added_vocab()]
    assert markup == ["<s>", "<think>", "</think>", "<|im_end|>"]
    assert tok.decode(ids) == fill(TEMPLATE, slots) == TEMPLATE.format(**slots, c="{c}")


def test_control_tokens_in_the_vocabulary_are_not_reached_by_normalizing():
    backend = Tokenizer(models.Unigram([("<unk>", 0), ("</s>", 0), *[(letter, -5) for letter in "▁</s>a"]], 0))
    backend.normalizer, backend.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    tok = transformers.TokenizersBackend(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")
    for text in ("a</s>", "a＜/s＞"):
        assert 1 in tok.encode(text)
        assert encode(tok, "{a}</s>", [{"a": text}]) == [(2, 7, 3, 4, 5, 6, 1)]
