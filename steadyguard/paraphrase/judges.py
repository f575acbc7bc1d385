"""Two judges of whether a pair of texts means the same. Each gives a confidence between 0 and 1."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from steadyguard import UserError
from steadyguard.engine import models
from steadyguard.engine.batching import Engine, Input
from steadyguard.engine.tokens import encode

Pair = tuple[str, str]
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

    def judge(self, pairs: Sequence[Pair]) -> Iterator[dict[Pair, float | None]]:
        """Confidences, batch by batch; None for a pair that is too long to be read whole."""
        pairs = sorted(set(pairs))
        for start in range(0, len(pairs), CHUNK):
            waiting: dict[Pair, float] = {}
            for batch in self._ask(pairs[start : start + CHUNK]):
                if self.entailment:
                    waiting |= {pair: p for pair, p in batch.items() if p is not None and p >= self.clear_no}
                yield {pair: p for pair, p in batch.items() if pair not in waiting}
            for batch in self._ask(list(waiting), back=True):
                yield {pair: p and min(p, waiting[pair]) for pair, p in batch.items()}

    def encode(self, pairs: Sequence[Pair]) -> list[Input]:
        if not self.entailment:
            fills = [{"first": first, "second": second} for first, second in pairs]
            return [Input(ids) for ids in encode(self.tokenizer, self.template, fills)]
        encoded = self.tokenizer(*map(list, zip(*pairs)), split_special_tokens=True)
        types = encoded.get("token_type_ids", [()] * len(pairs))
        return [Input(tuple(ids), tuple(kinds)) for ids, kinds in zip(encoded.input_ids, types)]

    def _ask(self, pairs: Sequence[Pair], back: bool = False) -> Iterator[dict[Pair, float | None]]:
        """Whether the shorter text entails the longer is the likelier no, so it goes first; `back` is the other way."""
        ordered = [(b, a) if self.entailment and (len(a) > len(b)) != back else (a, b) for a, b in pairs]
        asked = defaultdict(list)
        for pair, item in zip(pairs, self.encode(ordered) if pairs else []):
            asked[item].append(pair)
        yield {pair: None for item in asked if len(item.ids) > self.context for pair in asked[item]}
        for batch, logits in self.engine.batches([item for item in asked if len(item.ids) <= self.context]):
            shares = torch.softmax(logits, -1)[:, self.yes].tolist()
            yield {pair: share for item, share in zip(batch, shares) for pair in asked[item]}
