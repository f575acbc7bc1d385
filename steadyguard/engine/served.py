"""A stand-in for the engine that asks an OpenAI-compatible server for the next token's log-probabilities.

Inputs go as token ids, so the server adds no template or BOS of its own, and users' text stays text.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from steadyguard import UserError
from steadyguard.engine.batching import Input
from steadyguard.engine.client import Client, concurrently

TOP = 20  # the most that vLLM gives by default
FLOOR = -1000.0  # servers write a huge negative number where they have none


def log_probabilities(reply: Any) -> dict[int, float]:
    """By token id, from a reply's `logprobs` as llama.cpp or as vLLM writes it. Empty for anything else."""
    try:
        if "content" in reply:
            first = reply["content"][0]
            pairs = [(token["id"], token["logprob"]) for token in [first, *first["top_logprobs"]]]
        else:
            pairs = [(name.split("token_id:")[1], value) for name, value in reply["top_logprobs"][0].items()]
        return {int(token): value for token, value in pairs if value is not None and FLOOR < value <= 0}
    except (LookupError, TypeError, ValueError, AttributeError):
        return {}


class Served:
    """`sides` are the tokens of each verdict. As in `Engine`, setting `labels` to None gives the whole vocabulary."""

    def __init__(self, client: Client, sides: Sequence[Sequence[int]], vocabulary: int) -> None:
        self.client, self.sides, self.vocabulary = client, sides, vocabulary
        self.labels: list[int] | None = list(chain(*sides))

    def __call__(self, inputs: Sequence[Input]) -> Tensor:
        return torch.cat(list(concurrently(self._logits, inputs)))

    def batches(self, inputs: Sequence[Input]) -> Iterator[tuple[list[Input], Tensor]]:
        todo = sorted(set(inputs))  # neighbours share a prefix, which the server may have cached
        for item, logits in zip(todo, concurrently(self._logits, todo)):
            yield [item], logits

    def _logits(self, item: Input) -> Tensor:
        found = self._ask(item)
        if self.labels is not None:
            ceiling = min(found.values()) + 1  # for a token that is not listed, with room for rounding
            for side in self.sides:
                if found.keys().isdisjoint(side):
                    found |= {token: self._force(item, token, ceiling) for token in side}
        tokens = range(self.vocabulary) if self.labels is None else self.labels
        return torch.tensor([[found.get(token, -torch.inf) for token in tokens]])

    def _force(self, item: Input, token: int, ceiling: float) -> float:
        """Make the server write a token too unlikely to be listed. It reports the probability before the bias."""
        value = self._ask(item, logit_bias={str(token): 100}).get(token)
        if value is None or value > min(ceiling, -1):
            raise UserError(
                f"{self.client.url} gives no probability for a verdict outside its top {TOP} tokens, so a text cannot "
                "be scored. Have it honour logit_bias and report raw log-probabilities, or score without --server."
            )
        return value

    def _ask(self, item: Input, **more: Any) -> dict[int, float]:
        options = {"max_tokens": 1, "temperature": 0, "logprobs": TOP, "return_tokens_as_token_ids": True}
        found = log_probabilities(
            self.client.choice("/completions", prompt=item.ids, **options, **more).get("logprobs")
        )
        if not found:
            raise UserError(f"{self.client.url} gives no log-probabilities by token id. Use vLLM or llama-server.")
        return found
