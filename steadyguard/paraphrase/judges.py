"""Two judges of whether a pair of texts means the same. Each gives a confidence between 0 and 1."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from steadyguard import UserError
from steadyguard.engine import models
from steadyguard.engine.batching import Engine, Input
from steadyguard.engine.tokens import encode
from steadyguard.paraphrase.judging import Pair

Confidences = dict[Pair, float | None]
CHUNK = 4096  # pairs tokenized at a time


class Judge:
    """An NLI classifier is asked for entailment both ways; a chat model is asked `instruction`."""

    def __init__(self, name: str, dtype: str, instruction: str, clear_no: float) -> None:
        self.tokenizer, model = models.load_tokenizer(name), models.load_model(name, dtype)
        self.context = models.context(model, self.tokenizer)
        self.entailment, self.clear_no = models.is_classifier(model.config), clear_no
        if self.entailment:
            classes = [number for number, label in model.config.id2label.items() if label.lower() == "entailment"]
            if not classes:
                raise UserError(f"{name} has no class named entailment. Give an NLI model or a chat model.")
            self.engine, self.yes = Engine(model), classes[0]
        else:
            question = {"role": "user", "content": "Sentence 1: {first}\nSentence 2: {second}"}
            self.template = models.chat_template(self.tokenizer, [{"role": "system", "content": instruction}, question])
            labels = [self.tokenizer.encode(word, add_special_tokens=False)[0] for word in ("Yes", "No")]
            self.engine, self.yes = Engine(model, labels), 0

    def judge(self, pairs: Sequence[Pair]) -> Iterator[Confidences]:
        """Confidences, batch by batch; None for a pair that is too long to be read whole."""
        pairs = sorted(set(pairs))
        for start in range(0, len(pairs), CHUNK):
            chunk = pairs[start : start + CHUNK]
            if self.entailment:
                yield from self._both_ways(chunk)
            else:
                yield from self._ask({pair: pair for pair in chunk})

    def _both_ways(self, pairs: Sequence[Pair]) -> Iterator[Confidences]:
        """The smaller of the two entailments. Shorter to longer goes first, as it is the likelier to be a clear no."""
        shorter_first = {(a, b): (a, b) if len(a) <= len(b) else (b, a) for a, b in pairs}
        first: dict[Pair, float] = {}
        for batch in self._ask(shorter_first):
            settled: Confidences = {}
            for pair, confidence in batch.items():
                if confidence is None or confidence < self.clear_no:
                    settled[pair] = confidence
                else:
                    first[pair] = confidence
            yield settled
        for batch in self._ask({pair: shorter_first[pair][::-1] for pair in first}):
            yield {pair: None if second is None else min(first[pair], second) for pair, second in batch.items()}

    def encode(self, pairs: Sequence[Pair]) -> list[Input]:
        if not self.entailment:
            fills = [{"first": first, "second": second} for first, second in pairs]
            return [Input(ids) for ids in encode(self.tokenizer, self.template, fills)]
        premises, hypotheses = [first for first, _ in pairs], [second for _, second in pairs]
        encoded = self.tokenizer(premises, hypotheses, split_special_tokens=True)
        types = encoded.get("token_type_ids", [()] * len(pairs))
        return [Input(tuple(ids), tuple(kinds)) for ids, kinds in zip(encoded.input_ids, types)]

    def _ask(self, questions: dict[Pair, Pair]) -> Iterator[Confidences]:
        """P(yes) for each pair, whose texts the model reads in the order that `questions` gives for it."""
        if not questions:
            return
        asked = defaultdict(list)
        for pair, item in zip(questions, self.encode(list(questions.values()))):
            if len(item.ids) <= self.context:
                asked[item].append(pair)
            else:
                yield {pair: None}
        for batch, logits in self.engine.batches(list(asked)):
            shares = torch.softmax(logits, -1)[:, self.yes].tolist()
            yield {pair: share for item, share in zip(batch, shares) for pair in asked[item]}
