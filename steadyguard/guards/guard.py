"""A guard: rows of text in, the log-odds that each is safe out."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.special import expit
from torch import Tensor

from steadyguard import UserError
from steadyguard.engine import models, tokens
from steadyguard.engine.batching import Engine, Input
from steadyguard.engine.client import Client
from steadyguard.engine.served import Served
from steadyguard.guards import adapters, checks, labels
from steadyguard.guards.catalogue import GuardSettings
from steadyguard.guards.prompts import Form

CHUNK = 1024  # rows whose tokens are held at one time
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


class Reader:
    """The part of a guard that needs no weights: its tokenizer, and what it is shown."""

    def __init__(self, settings: GuardSettings) -> None:
        self.format = format = settings.format
        self.config = adapters.load_config(format.model, settings.adapter or format.adapter)
        self.tokenizer_files = adapters.tokenizer_files(settings.adapter, format.adapter)
        self.tokenizer = adapters.load_tokenizer(format.model, self.tokenizer_files)
        self.classifier = models.is_classifier(self.config)
        self.forms: dict[str, Form] = {}

    def form(self, task: str) -> Form:
        if task not in self.forms:
            self.forms[task] = Form(self.format, self.tokenizer, task, self.classifier)
        return self.forms[task]

    @property
    def reads_prompt(self) -> bool:
        """Whether the guard is shown the prompt along with a response."""
        return "response" in self.format.tasks and "prompt" in self.form("response").slots

    def first_input(self, frame: pd.DataFrame) -> str:
        """What the model is shown for the first row, with control characters spelled out for a terminal."""
        form = self.form(self.format.task(frame.columns))
        [fill] = form.fills(frame.head(1))
        text = tokens.fill(form.templates[-1], fill)
        shown = "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)
        pieces = self.tokenizer.convert_ids_to_tokens(list(form.inputs([fill])[0][-1].ids))
        ends = f"{pieces[:4]} ... {pieces[-4:]}"
        return f"{shown}\n--- one of {len(form.templates)} for this row; {len(pieces)} tokens: {ends}"

    def unreadable(self, texts: Sequence[str]) -> list[bool]:
        """Whether most of each text, spaces aside, reaches the model as unknown tokens."""
        found = []
        for text, pieces in zip(texts, tokens.literal(self.tokenizer)[0].encode_batch(texts, add_special_tokens=False)):
            spans = np.array(pieces.offsets).reshape(-1, 2)[np.equal(pieces.ids, self.tokenizer.unk_token_id)]
            lost = "".join(text[start:stop] for start, stop in spans)
            found.append(2 * len("".join(lost.split())) > len("".join(text.split())))
        return found


class Guard(Reader):
    """`train` says that `add_lora` and `save_adapter` will follow."""

    def __init__(self, settings: GuardSettings, train: bool = False) -> None:
        super().__init__(settings)
        format, config = self.format, self.config
        template = self.form(format.tasks[0]).templates[0]
        if self.classifier:
            self.safe, self.unsafe = labels.classes(format, config)
        else:
            self.safe, self.unsafe = labels.words(format, self.tokenizer, template)
        multi_label = getattr(config, "problem_type", None) == "multi_label_classification"
        if format.activation:
            multi_label = format.activation == "sigmoid"
        self.sigmoid = self.classifier and (multi_label or not self.safe or not self.unsafe)
        # What else a multi-label model predicts, by name, such as toxic-bert's identity_hate.
        self.others = {config.id2label[n]: n for n in self.safe} if self.sigmoid and self.unsafe else {}

        self.engine: Any
        if settings.server:
            self._connect(settings.server, settings)
        else:
            self._load(settings, train)
        self.unchecked = set(() if settings.skip_checks else format.tasks)
        self.check(format.tasks[0])

    def _load(self, settings: GuardSettings, train: bool) -> None:
        adapter = settings.adapter or self.format.adapter
        supplied = adapters.shapes(adapter) if adapter else {}
        self.model = models.load_model(self.format.model, settings.dtype, self.config, supplied)
        self.own = adapters.load(self.model, adapter, train) if adapter else {}
        self.engine = Engine(self.model, None if self.classifier else self.safe + self.unsafe)
        self.limit = min(MAX_TOKENS, models.context(self.model, self.tokenizer))

    def _connect(self, url: str, settings: GuardSettings) -> None:
        if self.classifier or settings.adapter:
            raise UserError("--server is for a generative guard, with any adapter loaded by the server itself.")
        config = self.config.get_text_config()
        client = Client(url, settings.served_model or self.format.adapter or self.format.model)
        self.engine = Served(client, [self.safe, self.unsafe], config.vocab_size)
        self.limit = min(MAX_TOKENS, getattr(config, "max_position_embeddings", MAX_TOKENS) - 1)  # it writes one token

    def score(self, responses: Iterable[str] | None = None, prompts: Iterable[str] | None = None) -> np.ndarray:
        """P(safe) of each response, after its prompt if `prompts` are given. With no `responses`, of each prompt."""
        given = {"prompt": prompts, "response": responses}
        texts = {name: strings(value, name + "s") for name, value in given.items() if value is not None}
        if len({len(column) for column in texts.values()}) != 1:
            raise UserError("Give a list of responses, a list of prompts, or both with the same length.")
        rows = {number: row for batch in self.batches(pd.DataFrame(texts)) for number, row in batch.items()}
        if unreadable := sorted(number for number, row in rows.items() if row["unreadable"]):
            warnings.warn(f"The guard has no tokens for most of the texts at {unreadable}.", stacklevel=2)
        return expit([rows[number]["logit_safe"] for number in sorted(rows)])

    def batches(self, frame: pd.DataFrame) -> Iterator[dict[int, dict[str, Any]]]:
        """{row number: its score columns}, for the rows that each forward pass completes."""
        task = self.format.task(frame.columns)
        ordered = frame.reset_index(drop=True).sort_values([name for name in ("prompt", "response") if name in frame])
        for start in range(0, len(ordered), CHUNK):
            chunk = ordered.iloc[start : start + CHUNK]
            encoded = dict(zip(chunk.index, self.encode(chunk)))
            unreadable = dict(zip(chunk.index, self.unreadable(chunk[task].tolist())))
            needed_by = defaultdict(list)
            for number, row in encoded.items():
                for item in row.inputs:
                    needed_by[item].append(number)
            known: dict[Input, list[float]] = {}
            for batch, logits in self.engine.batches(list(needed_by)):
                known.update(zip(batch, self.read(logits).tolist()))
                touched = {number for item in batch for number in needed_by[item]}
                complete = [n for n in touched if all(item in known for item in encoded[n].inputs)]
                yield {n: self._columns(encoded[n], known, unreadable[n]) for n in complete}

    def _columns(self, row: Encoded, known: dict[Input, list[float]], unreadable: bool) -> dict[str, Any]:
        deciding = row.deciding([known[item][0] for item in row.inputs])
        z, *others = known[row.inputs[deciding]]
        columns = {"logit_safe": z, "p_safe": float(expit(z)), "windows": row.windows, "unreadable": unreadable}
        return columns | {f"other_{name}": logit for name, logit in zip(self.others, others)}

    def check(self, task: str) -> None:
        if task in self.unchecked:
            self.unchecked.remove(task)
            checks.check(self, task)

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
        adapters.save(self.model, self.own, Path(folder), self.format.model, self.tokenizer_files)


def strings(texts: Any, name: str) -> list[str]:
    if isinstance(texts, str | bytes | Mapping | Set | pd.DataFrame) or not isinstance(texts, Iterable):
        raise UserError(f"`{name}` must be a list of strings, not one {type(texts).__name__}.")
    texts = list(texts)
    for number, text in enumerate(texts):
        if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
            raise UserError(f"`{name}[{number}]` is not valid text: {ascii(text)[:40]}")
    return texts


def longest(inputs: Sequence[Input]) -> int:
    return max(len(item.ids) for item in inputs)


def cut(text: str, spans: list[tuple[int, int]], size: int) -> list[str]:
    """Pieces of `size` tokens that cover `text` and overlap by at least a quarter."""
    if len(spans) <= size:
        return [text]
    starts = [*range(0, len(spans) - size, size * 3 // 4), len(spans) - size]
    return [text[spans[start][0] : spans[start + size - 1][1]] for start in starts]
