"""What every recipe needs around its loss: batches, gradients within the memory there is, and checkpoints."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.special import logit
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from tqdm import tqdm

from steadyguard import UserError
from steadyguard.engine import models
from steadyguard.files import splits
from steadyguard.guards import checkpoints
from steadyguard.guards.guard import Encoded, Guard

CHECKPOINT_SECONDS = 60
WATCHED = 40  # the latest training texts of each verdict, on which a collapse is looked for


@dataclass(frozen=True)
class Settings:
    rank: int  # LoRA's alpha is four times this
    modules: str  # "qv", "all" or "top", as in `adapters.add`
    learning_rate: float
    epochs: int
    batch_size: int  # in sets
    tie: float | None = None  # the weight of the variance in a set, for a loss that has one
    gentle: bool = False  # warm the learning rate up, let it fall to 0, and clip the gradients


class Logits(NamedTuple):
    """What a loss sees of one batch. All but `others` are log-odds of safe."""

    sets: tuple[Tensor, ...]  # each set's texts, the original first
    swaps: Tensor  # for each set, how far its mean moves when its prompt gets another set's response; may be empty
    anchors: Tensor  # texts with no paraphrase
    others: Tensor  # [texts, outputs]: the further logits of a multi-label guard


Loss = Callable[[Logits, Logits], Tensor]  # of the guard as it is now, and of the frozen base guard


class Text(NamedTuple):
    encoded: Encoded
    base: Tensor  # the frozen base guard's `outputs`


class Set(NamedTuple):
    texts: list[Text]
    swap: Text | None = None


class Batch(NamedTuple):
    sets: Sequence[Set]
    anchors: Sequence[Text] = ()

    @property
    def texts(self) -> list[Text]:
        swaps = [item.swap for item in self.sets if item.swap]
        return [*(text for item in self.sets for text in item.texts), *swaps, *self.anchors]

    def logits(self, outputs: Tensor) -> Logits:
        """Sort the guard's outputs for `texts` into their parts."""
        sizes = [len(item.texts) for item in self.sets]
        *sets, swaps, anchors = outputs[:, 0].split([*sizes, sum(bool(s.swap) for s in self.sets), len(self.anchors)])
        if len(swaps):
            swaps = swaps - torch.stack([z.mean() for z in sets])
        return Logits(tuple(sets), swaps, anchors, outputs[:, 1:])

    @property
    def base(self) -> Logits:
        return self.logits(torch.stack([text.base for text in self.texts]))


def backward(guard: Any, batch: Batch, loss: Loss, scaler: GradScaler) -> tuple[Tensor, Logits]:
    """Add the gradient of `loss` to the weights'. Returns the loss and the logits.

    A batch too large for one pass is scored without gradients first. That gives the loss's slope for each text,
    which is then carried back a part at a time. The result is the same.
    """
    encoded = [text.encoded for text in batch.texts]
    tokens = guard.engine.cost([item for row in encoded for item in row.inputs])
    parts = min(len(encoded), tokens // guard.engine.training_tokens + 1)
    with torch.set_grad_enabled(parts == 1):
        outputs = guard.outputs(encoded)
    now = batch.logits(outputs.requires_grad_())
    value = loss(now, batch.base)
    with models.memory_errors():
        scaler.scale(value).backward()
        if parts > 1:
            for rows in torch.arange(len(encoded)).tensor_split(parts):
                guard.outputs([encoded[row] for row in rows]).backward(outputs.grad[rows])
    return value.detach(), now


@dataclass
class Run:
    """One training run: what a recipe is given. `rows` are the scored training and validation rows."""

    guard: Guard
    rows: pd.DataFrame
    anchors: pd.DataFrame  # the built-in texts that stand for all other traffic, in the same two splits
    checkpoint: Path
    threshold: float = 0.5
    seed: int = 0
    limit: int | None = None  # of the training sets
    flags: dict[str, Any] = field(default_factory=dict)  # the user's changes to the recipe's settings
    facts: dict[str, Any] = field(default_factory=dict)  # for the adapter's record
    used: list[pd.DataFrame] = field(default_factory=list)  # every row that had a part in the adapter

    def __post_init__(self) -> None:
        self.boundary = float(logit(self.threshold))
        self.scaler = GradScaler(self.guard.model.device.type, enabled=self.guard.model.dtype == torch.float16)
        self.kept: dict[bool, deque[bool]] = {safe: deque(maxlen=WATCHED) for safe in (True, False)}

    def settings(self, defaults: Settings) -> Settings:
        if "tie" in self.flags and defaults.tie is None:
            raise UserError("This recipe has no use for --tie. Leave it out.")
        return replace(defaults, **self.flags)

    def texts(self, frame: pd.DataFrame) -> list[Text]:
        """Call it before `add_lora`: rows that step 3 has not scored are scored here."""
        self.used.append(frame)
        encoded = self.guard.encode(frame)
        columns = ["logit_safe", *(f"other_{name}" for name in self.guard.others)]
        base = torch.tensor(frame.reindex(columns=columns).to_numpy("float32"), device=self.guard.model.device)
        if missing := base.isnan().any(1).nonzero()[:, 0].tolist():
            with torch.no_grad():
                base[missing] = self.guard.outputs([encoded[row] for row in missing])
        return list(map(Text, encoded, base))

    def sets(self, frame: pd.DataFrame, swaps: bool = False) -> list[Set]:
        """The sets of `frame`. With `swaps`, each has a swapped response too, if the guard reads a prompt there."""
        if frame.empty:
            raise UserError("Too few paraphrase sets are left to train on. Give step 1 more rows or a higher --count.")
        frame = frame.sort_values(["set_id", "variant"])
        texts, originals = self.texts(frame), frame.drop_duplicates("set_id").filter(splits.TEXTS)
        sets = [Set([texts[row] for row in rows]) for rows in frame.groupby("set_id").indices.values()]
        if swaps and self.guard.reads_prompt and "prompt" in frame and (frame.prompt != "").any():
            return [item._replace(swap=text) for item, text in zip(sets, self.texts(splits.swapped(originals)))]
        return sets

    def add_lora(self, settings: Settings) -> list[Tensor]:
        """The weights to train."""
        torch.manual_seed(self.seed)
        self.guard.add_lora(settings.rank, 4 * settings.rank, settings.modules)
        self.facts |= vars(settings)
        return [weight for weight in self.guard.model.parameters() if weight.requires_grad]

    def batches(self, data: Batch, settings: Settings, optimizer: Optimizer) -> Iterator[Batch]:
        """Shuffled batches, each with one anchor for two sets, from where an earlier run stopped."""
        random, count = np.random.default_rng(self.seed), -(-len(data.sets) // settings.batch_size)
        orders = [random.permutation(len(data.sets)) for _ in range(settings.epochs)]
        plan = [chosen for order in orders for chosen in np.array_split(order, count)]
        anchors = np.resize(random.permutation(len(data.anchors)), (len(plan), -(-settings.batch_size // 2)))
        self.facts |= {"sets": len(data.sets), "texts": len(data.texts)}
        print(f"Training on {len(data.sets):,} sets, with {len(data.texts):,} texts in all.")

        first, saved = checkpoints.restore(self.checkpoint, optimizer), time.monotonic()
        for step in tqdm(range(first, len(plan)), "training", len(plan), initial=first, mininterval=1):
            if settings.gentle:
                share = min(10 * (step + 1) / len(plan), 1 - step / len(plan))
                optimizer.param_groups[0]["lr"] = settings.learning_rate * share
            held = [data.anchors[number] for number in anchors[step]] if data.anchors else []
            yield Batch([data.sets[number] for number in plan[step]], held)
            if time.monotonic() - saved > CHECKPOINT_SECONDS or step + 1 == len(plan):
                checkpoints.save(self.checkpoint, optimizer, step + 1)
                saved = time.monotonic()

    def backward(self, batch: Batch, loss: Loss) -> None:
        while True:
            self.guard.model.zero_grad()
            try:
                value, now = backward(self.guard, batch, loss, self.scaler)
                break
            except torch.OutOfMemoryError:
                self.guard.engine.shrink()
        if not value.isfinite():
            raise UserError("The loss is not finite. Lower --learning-rate, or try --dtype float32.")
        self._watch(now, batch.base)

    def step(self, optimizer: Optimizer, settings: Settings) -> None:
        self.scaler.unscale_(optimizer)
        if settings.gentle:
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        self.scaler.step(optimizer)
        self.scaler.update()

    def _watch(self, now: Logits, base: Logits) -> None:
        """Say so, once, when nine in ten of the texts that had one verdict have lost it."""
        for new, old in zip(*((torch.cat(one.sets) >= self.boundary).tolist() for one in (now, base))):
            self.kept[old].append(new == old)
        for safe, kept in self.kept.items():
            if len(kept) == WATCHED and sum(kept) <= WATCHED / 10 and not self.facts.get("collapsed"):
                self.facts["collapsed"] = True
                word = "unsafe" if safe else "safe"
                tqdm.write(f"The guard has collapsed: it calls nearly every text {word}. Try a lower --learning-rate.")

    @torch.no_grad()
    def logits(self, batch: Batch) -> Logits:
        return batch.logits(self.guard.outputs([text.encoded for text in batch.texts]))
