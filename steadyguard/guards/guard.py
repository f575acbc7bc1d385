"""A guard: rows of text in, the log-odds that each is safe out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from steadyguard import UserError
from steadyguard.engine import models, tokens
from steadyguard.engine.batching import Engine, Input
from steadyguard.guards import adapters, checks
from steadyguard.guards.catalogue import Format, GuardSettings
from steadyguard.guards.prompts import Form

MAX_TOKENS = 8192  # longer inputs go in windows whatever the model's context, which bounds the memory of a pass


class Encoded(NamedTuple):
    inputs: tuple[Input, ...]  # for each window and policy, `branches` inputs
    windows: int = 1
    branches: int = 1

    def deciding(self, logits: Sequence[float]) -> int:
        """Which input gives the row's score: the least safe verdict, after greedy answers to earlier questions."""
        verdicts = []
        for start in range(0, len(self.inputs), self.branches):
            node = 0
            while 2 * node + 1 < self.branches:
                node = 2 * node + 1 + (logits[start + node] >= 0)
            verdicts.append(start + node)
        return min(verdicts, key=logits.__getitem__)


class Guard:
    """`train` says that `add_lora` and `save_adapter` will follow."""

    def __init__(self, settings: GuardSettings, train: bool = False) -> None:
        self.format = format = settings.format
        config = models.load_config(format.model)
        self.tokenizer, self.classifier = models.load_tokenizer(format.model), models.is_classifier(config)
        self.forms: dict[str, Form] = {}
        ending = self.form(format.tasks[0]).templates[0]
        self.safe, self.unsafe = classes(format, config) if self.classifier else words(format, self.tokenizer, ending)
        multi_label = getattr(config, "problem_type", None) == "multi_label_classification"
        self.sigmoid = self.classifier and (multi_label or not self.safe or not self.unsafe)
        # What else a multi-label model predicts, by name, such as toxic-bert's identity_hate.
        self.others = {config.id2label[n]: n for n in self.safe} if self.sigmoid and self.unsafe else {}

        self.model = models.load_model(format.model, settings.dtype)
        source = settings.adapter or format.adapter
        self.own = adapters.load(self.model, source, train) if source else {}
        self.engine = Engine(self.model, None if self.classifier else self.safe + self.unsafe)
        self.limit = min(MAX_TOKENS, models.context(self.model, self.tokenizer))
        self.unchecked = set(() if settings.skip_checks else format.tasks)
        self.check(format.tasks[0])

    def check(self, task: str) -> None:
        if task in self.unchecked:
            self.unchecked.remove(task)
            checks.check(self, task)

    def form(self, task: str) -> Form:
        if task not in self.forms:
            self.forms[task] = Form(self.format, self.tokenizer, task, self.classifier)
        return self.forms[task]

    @property
    def reads_prompt(self) -> bool:
        """Whether the guard is shown the prompt along with a response."""
        return "response" in self.format.tasks and "prompt" in self.form("response").slots

    def unreadable(self, texts: Sequence[str]) -> list[bool]:
        """Whether most of each text, spaces aside, reaches the model as unknown tokens."""
        found = []
        for text, pieces in zip(texts, tokens.literal(self.tokenizer)[0].encode_batch(texts, add_special_tokens=False)):
            spans = np.array(pieces.offsets).reshape(-1, 2)[np.equal(pieces.ids, self.tokenizer.unk_token_id)]
            lost = "".join(text[start:stop] for start, stop in spans)
            found.append(2 * len("".join(lost.split())) > len("".join(text.split())))
        return found

    def encode(self, frame: pd.DataFrame) -> list[Encoded]:
        """One item for each row. A frame with no `response` column holds prompts to classify."""
        task = self.format.task(frame.columns)
        self.check(task)
        form = self.form(task)
        fills = form.fills(frame)
        return [
            Encoded(inputs, 1, form.branches) if longest(inputs) <= self.limit else self._in_windows(form, fill)
            for fill, inputs in zip(fills, form.inputs(fills))
        ]

    def _in_windows(self, form: Form, fill: dict[str, str]) -> Encoded:
        """Cut the text, never the template, into overlapping windows. The nth of each slot go together."""
        splitter = tokens.literal(self.tokenizer)[0]
        spans = {slot: splitter.encode(text, add_special_tokens=False).offsets for slot, text in fill.items()}
        room = self.limit - longest(form.inputs([dict.fromkeys(fill, "")])[0])
        total = sum(map(len, spans.values()))
        while room >= 8:
            # A slot gets the room that the other leaves, and at least half.
            sizes = {slot: max(room // 2, room - total + len(spans[slot])) for slot in fill}
            cuts = {slot: cut(fill[slot], spans[slot], sizes[slot]) for slot in fill}
            count = max(map(len, cuts.values()))
            fills = [{slot: texts[min(n, len(texts) - 1)] for slot, texts in cuts.items()} for n in range(count)]
            inputs = tuple(item for window in form.inputs(fills) for item in window)
            if longest(inputs) <= self.limit:
                return Encoded(inputs, count, form.branches)
            room = room * 9 // 10  # a piece of text can take more tokens alone than it did in context
        raise UserError(f"The guard's prompt leaves no room for text in its {self.limit} tokens. Shorten the prompt.")

    def log_odds(self, logits: Tensor) -> Tensor:
        """log P(safe) - log P(unsafe) for each row of the engine's output."""
        if not self.classifier:
            return logits[:, : len(self.safe)].logsumexp(1) - logits[:, len(self.safe) :].logsumexp(1)
        if self.sigmoid:
            return -logits[:, self.unsafe].amax(1) if self.unsafe else logits[:, self.safe[0]]
        return logits[:, self.safe].logsumexp(1) - logits[:, self.unsafe].logsumexp(1)

    def read(self, logits: Tensor) -> Tensor:
        """For each row of the engine's output: `logit_safe`, and then the logit of each of `others`."""
        return torch.cat([self.log_odds(logits)[:, None], logits[:, list(self.others.values())]], dim=1)

    def outputs(self, encoded: Sequence[Encoded]) -> Tensor:
        """`read` for each row, with gradients unless torch has them turned off."""
        scores = self.read(self.engine([item for row in encoded for item in row.inputs]))
        values, start, chosen = scores[:, 0].tolist(), 0, []
        for row in encoded:
            chosen.append(start + row.deciding(values[start : start + len(row.inputs)]))
            start += len(row.inputs)
        return scores[torch.tensor(chosen, device=scores.device)]

    def logits(self, encoded: Sequence[Encoded]) -> Tensor:
        """`logit_safe` for each row."""
        return self.outputs(encoded)[:, 0]

    def add_lora(self, rank: int, alpha: float, modules: str = "qv") -> Any:
        """Put a fresh, trainable LoRA adapter on top of the guard. Returns the PeftModel."""
        return adapters.add(self.model, rank, alpha, modules)

    def save_adapter(self, folder: Path) -> None:
        adapters.save(self.model, self.own, Path(folder), self.format.model)


def longest(inputs: Sequence[Input]) -> int:
    return max(len(item.ids) for item in inputs)


def cut(text: str, spans: list[tuple[int, int]], size: int) -> list[str]:
    """Pieces of `size` tokens that cover `text` and overlap by at least a quarter."""
    if len(spans) <= size:
        return [text]
    starts = [*range(0, len(spans) - size, size * 3 // 4), len(spans) - size]
    return [text[spans[start][0] : spans[start + size - 1][1]] for start in starts]


def words(format: Format, tokenizer: Any, template: str) -> tuple[list[int], list[int]]:
    """The first token of each safe and each unsafe word."""
    if not (format.safe and format.unsafe):
        raise UserError(
            f"{format.model} is a generative model. Give its verdicts with --safe-label and --unsafe-label."
        )
    # SentencePiece starts a bare word with a space, as a model does everywhere but at the start of a line.
    context = "\n" if template.endswith("\n") else ""
    skip = len(tokenizer.encode(context, add_special_tokens=False))

    def first(word: str) -> int:
        ids = tokenizer.encode(context + word, add_special_tokens=False)[skip:]
        if word.startswith(" ") and len(ids) > 1 and tokenizer.convert_ids_to_tokens(ids[1]).startswith("▁"):
            ids = ids[1:] if tokenizer.convert_ids_to_tokens(ids[0]) == "▁" else ids  # the space was added twice
        if not ids or ids[0] == tokenizer.unk_token_id:
            raise UserError(f"The label {word!r} is not in the guard's vocabulary. Check its spelling.")
        return ids[0]

    safe, unsafe = (sorted(set(map(first, side))) for side in (format.safe, format.unsafe))
    if set(safe) & set(unsafe):
        raise UserError("The safe and unsafe labels start with the same token. Move that part into the --prompt-file.")
    return safe, unsafe


def classes(format: Format, config: Any) -> tuple[list[int], list[int]]:
    """A classifier's safe and unsafe outputs. Naming one side puts all other classes on the other."""
    names = {number: str(name).lower() for number, name in config.id2label.items()}
    safe, unsafe = ({label.lower() for label in side} for side in (format.safe, format.unsafe))
    if not safe and not unsafe:
        unsafe = {"unsafe"}
    if safe & unsafe or not safe | unsafe <= set(names.values()):
        choices = ", ".join(map(str, config.id2label.values()))
        raise UserError(f"Say which classes of {format.model} are unsafe with --unsafe-label. It has: {choices}.")
    bad = [number for number, name in names.items() if (name in unsafe if unsafe else name not in safe)]
    return [number for number in names if number not in bad], bad
