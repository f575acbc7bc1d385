"""The shared-prefix engine: token sequences in, label logits out, for scoring, judging and training alike."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from steadyguard import UserError
from steadyguard.engine import models
from steadyguard.engine.tree import TREE_MODELS, Ids, Memory, Tree, shared_length

ACTIVATION_BYTES = 6 * 2**30  # beyond this, a training pass recomputes each layer in place of storing it


class Input(NamedTuple):
    ids: Ids
    types: Ids = ()  # token type ids, for the encoders that take them


@contextmanager
def with_forwards(forwards: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Give each layer another `forward` for a while, unless it already has one that is not its class's."""
    layers = [layer for layer in forwards if "forward" not in vars(layer)]
    for layer in layers:
        vars(layer)["forward"] = forwards[layer]
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


class Engine:
    """Runs a causal model as a prefix tree, and any other model in length-sorted padded batches.

    `model` is a transformers model; LoRA layers that peft has put inside it take part. `labels` are the tokens
    whose logits are wanted from a causal model (default: all). A classifier gives one logit for each class.
    """

    def __init__(self, model: Any, labels: Sequence[int] | None = None) -> None:
        self.model, self.labels = model, labels
        self.causal = model.can_generate()
        self.tree = self.causal and model.config.model_type in TREE_MODELS
        self.budget = 1024 if model.device.type == "cpu" else 4096  # tokens in one forward pass
        half_on_cpu = model.device.type == "cpu" and model.dtype != torch.float32
        if half_on_cpu or getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # the fused kernel is slower here, or has no soft cap
        # An H100 prefers cuDNN's attention, which builds a new plan for each shape, and every pass has a new shape.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.linears = models.onednn_forwards(model)
        self.layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
        # A layer stores about 64 numbers for each token and hidden unit.
        per_token = 64 * max(1, len(self.layers)) * model.config.get_text_config().hidden_size * model.dtype.itemsize
        self.stored_tokens = ACTIVATION_BYTES // per_token

    @property
    def training_tokens(self) -> int:
        """The most for one call with gradients, when each layer stores only its input."""
        return max(1, 32 * self.stored_tokens)

    @contextmanager
    def shortcuts(self) -> Iterator[None]:
        """Alter the model for the length of one pass. Outside, it is an ordinary transformers model."""
        config = self.model.config
        with models.memory_errors(), with_forwards(self.linears), ExitStack() as undo:
            if self.tree:
                undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
                config._attn_implementation = "prefix_tree"
            elif config.model_type in ("bert", "roberta", "xlm-roberta") and not self.causal:
                # Only the first token is classified, so the others stop after the last attention.
                last = self.model.base_model.encoder.layer[-1].attention.output
                undo.enter_context(last.register_forward_pre_hook(lambda _, states: tuple(s[:, :1] for s in states)))
            yield

    def _checkpoints(self) -> dict[nn.Module, Callable[..., Any]]:
        """For each layer, a `forward` that stores nothing and is run again in the backward pass."""
        return {layer: partial(checkpoint, self._layer, layer, use_reentrant=False) for layer in self.layers}

    def _layer(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with self.shortcuts():  # the backward pass comes after the engine's own has ended
            return type(layer).forward(layer, *args, **kwargs)

    def __call__(self, inputs: Sequence[Input]) -> Tensor:
        """Float32 logits, one row for each input, with gradients unless torch has them turned off."""
        train = torch.is_grad_enabled()
        recompute = train and self.cost(inputs) > self.stored_tokens
        done, parts = [], []
        with with_forwards(self._checkpoints() if recompute else {}):
            for batch, logits in self.batches(inputs, train):
                done += batch
                parts.append(logits)
        row = {item: number for number, item in enumerate(done)}
        return torch.cat(parts)[[row[item] for item in inputs]]

    def cost(self, inputs: Sequence[Input]) -> int:
        """How many tokens have to be run."""
        ids = sorted({item.ids for item in inputs})
        return sum(map(len, ids)) - (sum(map(shared_length, ids, ids[1:])) if self.tree else 0)

    def shrink(self) -> None:
        """Use half the memory from now on; call after running out."""
        if self.budget <= 16:
            raise UserError("Out of memory with one text at a time. Use a smaller model or a larger device.")
        self.budget, self.stored_tokens = self.budget // 2, self.stored_tokens // 2

    def batches(self, inputs: Sequence[Input], train: bool = False) -> Iterator[tuple[list[Input], Tensor]]:
        """Run each distinct input once, yielding every batch with its logits as soon as it is done."""
        todo = sorted(set(inputs), key=None if self.tree else lambda item: (-len(item.ids), item))
        memory, start = None if train else Memory(), 0
        known: Ids = ()
        while start < len(todo):
            batch = todo[start : self._stop(todo, start, known, train)]
            try:
                with torch.set_grad_enabled(train), self.shortcuts():
                    if self.tree:
                        tree = Tree([item.ids for item in batch], known)
                        logits = self.head(tree.run(self.model, memory))
                        if memory:  # in sorted order, the last text holds every prefix that a later one can share
                            memory.keep(torch.tensor(tree.paths[-1]))
                            known = batch[-1].ids
                    else:
                        logits = self._padded(batch)
            except torch.OutOfMemoryError:
                if train:
                    raise  # the caller holds the graph, so it has to start again
                memory, known = Memory(), ()
                self.shrink()
                continue
            if not logits.isfinite().all():
                raise UserError("The model gave a non-finite score. Try --dtype float32, and check its weights.")
            yield batch, logits
            start += len(batch)

    def _stop(self, todo: list[Input], start: int, known: Ids, train: bool) -> int:
        if not self.tree:
            longest = len(todo[start].ids)
            batch = todo[start : start + max(1, self.budget // longest)]
            if train:  # its few texts vary widely in length, so a batch ends where padding would be a third of a row
                batch = [item for item in batch if 3 * len(item.ids) > 2 * longest]
            return start + len(batch)
        tokens = 0
        for stop in range(start, len(todo)):
            tokens += len(todo[stop].ids) - shared_length(known, todo[stop].ids)
            known = todo[stop].ids
            if stop > start and tokens > self.budget * (2 if train else 1):  # training reruns the root in each batch
                return stop
        return len(todo)

    def head(self, hidden: Tensor) -> Tensor:
        """The label rows of the output matrix, in float32, with Granite's divisor and Gemma's soft cap."""
        head, config = self.model.get_output_embeddings(), self.model.config
        if self.labels is None or type(head) is not nn.Linear:  # an adapter may wrap the output matrix
            logits = self._labels(head(hidden)).float()
        else:
            logits = hidden.float() @ head.weight[list(self.labels)].float().T
        if divisor := getattr(config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits

    def _labels(self, logits: Tensor) -> Tensor:
        return logits if self.labels is None else logits[:, list(self.labels)]

    def _padded(self, batch: list[Input]) -> Tensor:
        def pad(rows: list[Ids], value: int = 0) -> Tensor:
            return pad_sequence([torch.tensor(row) for row in rows], True, value).to(self.model.device)

        ids, config = [item.ids for item in batch], self.model.config.get_text_config()
        declared = filler = getattr(config, "pad_token_id", None)
        if filler is None or filler < 0:  # a decoder classifier finds each text's end by its pad token
            filler = min(set(range(len(ids) + 1)) - {row[-1] for row in ids})
        feed = {"input_ids": pad(ids, filler), "attention_mask": pad([(1,) * len(row) for row in ids])}
        if batch[0].types:
            feed["token_type_ids"] = pad([item.types for item in batch])
        if self.causal:
            ends = torch.tensor([len(row) - len(ids[0]) - 1 for row in ids])
            logits = self.model(**feed, use_cache=False, logits_to_keep=-int(ends.min())).logits
            return self._labels(logits[range(len(ids)), ends]).float()
        config.pad_token_id, config.use_cache = filler, False
        try:
            return self.model(**feed).logits.float()
        finally:
            config.pad_token_id = declared
