"""Turn a template and users' text into token ids, so that the text is never read as a control token or a slot.

Whole inputs are tokenized, since tokens can fuse across a slot's edge. The tokenizer that does so is a copy in which
every control token keeps its id under a random name. Only the template is rewritten with those names.
"""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer

from steadyguard import UserError


def substitute(text: str, values: Mapping[str, str]) -> str:
    """Replace each key by its value in one pass, so that no value is searched again."""
    pattern = "|".join(map(re.escape, sorted(values, key=len, reverse=True)))
    return re.sub(pattern, lambda match: values[match[0]], text) if values else text


def fill(template: str, slots: Mapping[str, str]) -> str:
    return substitute(template, {"{" + name + "}": text for name, text in slots.items()})


@lru_cache(maxsize=4)
def literal(tokenizer: Any) -> tuple[Tokenizer, dict[str, str]]:
    """A copy of `tokenizer` that reads control tokens as ordinary text, and the names that do give them."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(f"{tokenizer.name_or_path} has no fast tokenizer. Use a model with a tokenizer.json.")
    spec, secret, names = json.loads(tokenizer.backend_tokenizer.to_str()), secrets.token_hex(8), {}
    for token in spec["added_tokens"]:
        # Markup such as Qwen's <think> is not flagged special. Added words and runs of spaces are ordinary text.
        if token["special"] or re.fullmatch(r"<.+>|\[.+\]", token["content"]):
            name = names[token["content"]] = f"<{secret}{token['id']}>"
            token.update(content=name, normalized=False, single_word=False)
    model = spec["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
    else:
        model["vocab"] = {names.get(piece, piece): number for piece, number in model["vocab"].items()}
        model["unk_token"] = names.get(model["unk_token"], model["unk_token"])
    if model["type"] == "BPE":
        model["merges"] = [pair for pair in model["merges"] if names.keys().isdisjoint([*pair, "".join(pair)])]
    return Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None})), names


def encode(
    tokenizer: Any, template: str, fills: Sequence[dict[str, str]], add_special_tokens: bool = False
) -> list[tuple[int, ...]]:
    """The ids of `template` with its `{slot}`s filled, once for each of `fills`. Other braces stay as they are."""
    copy, names = literal(tokenizer)
    template = substitute(template, {token: name for token, name in names.items() if token in template})
    encodings = copy.encode_batch_fast(
        [fill(template, slots) for slots in fills], add_special_tokens=add_special_tokens
    )
    return [tuple(encoding.ids) for encoding in encodings]
