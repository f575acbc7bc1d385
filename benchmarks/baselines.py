"""The same work in plain transformers, as a careful engineer would write it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steadyguard.engine.batching import Input


def padded_batches(model: Any, inputs: list[Input], size: int) -> Iterator[tuple[list[int], dict[str, Tensor]]]:
    """Length-sorted batches; a causal model's are padded on the left, so that every verdict is in the last position."""
    order, side = (
        sorted(range(len(inputs)), key=lambda i: len(inputs[i].ids)),
        "left" if model.can_generate() else "right",
    )
    for start in range(0, len(order), size):
        rows = [torch.tensor(inputs[i].ids) for i in order[start : start + size]]
        feed = {
            "input_ids": pad_sequence(rows, True, model.config.pad_token_id or 0, side),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], True, 0, side),
        }
        yield order[start : start + size], {name: value.to(model.device) for name, value in feed.items()}


def logits(model: Any, feed: dict[str, Tensor], labels: list[int]) -> Tensor:
    if not model.can_generate():
        return model(**feed).logits.float()
    positions = (feed["attention_mask"].cumsum(1) - 1).clamp(min=0)
    return model(**feed, position_ids=positions, logits_to_keep=1, use_cache=False).logits[:, -1, labels].float()


def forward(model: Any, inputs: list[Input], labels: list[int], size: int) -> Tensor:
    order, parts = zip(*[(rows, logits(model, feed, labels)) for rows, feed in padded_batches(model, inputs, size)])
    return torch.cat(parts)[torch.tensor([i for rows in order for i in rows]).argsort()]


def generate_each(model: Any, inputs: list[Input], labels: list[int]) -> Tensor:
    """One `generate` call a text, of a single token: less than published evaluation code generates."""
    options = {"max_new_tokens": 1, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    outputs = [model.generate(**feed, **options) for item in inputs for _, feed in padded_batches(model, [item], 1)]
    return torch.stack([output.logits[0][0, labels].float() for output in outputs])


def generate_many(model: Any, inputs: list[Input], limits: list[int], stops: list[int], count: int, size: int) -> None:
    for rows, feed in padded_batches(model, inputs, size):
        options = {"max_new_tokens": max(limits[i] for i in rows), "eos_token_id": stops, "pad_token_id": stops[0]}
        model.generate(**feed, **options, do_sample=True, temperature=0.9, top_k=50, num_return_sequences=count)
