"""Attention over a prefix tree: every distinct token is run once, and sees exactly its own ancestors.

A model's own layers do all the work except attention, which is replaced by `attend`. Queries are cut into blocks,
and each block gathers only the keys that it can see, so the cost grows with a text's depth, not the batch's size.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

Ids = tuple[int, ...]

# Architectures whose only link between positions is the attention call. Each is tested against plain transformers.
TREE_MODELS = ("llama", "mistral", "granite", "gemma2", "gemma3_text", "qwen2", "qwen3", "gpt2")


def shared_length(a: Ids, b: Ids) -> int:
    return len(commonprefix([a, b]))  # type: ignore[type-var]


def front(wanted: Tensor) -> Tensor:
    """For each row, the columns where it is true, in order, filled up with others to a common width."""
    return (~wanted).to(torch.int8).argsort(stable=True)[:, : int(wanted.sum(1).max())]


class Memory:
    """Keys and values of tokens that have been run, by layer and node number."""

    def __init__(self) -> None:
        self.layers: dict[nn.Module, Tensor] = {}

    def write(self, layer: nn.Module, start: int, new: Tensor) -> Tensor:
        stored, stop = self.layers.get(layer, new[:0]), start + len(new)
        if len(stored) < stop:
            larger = new.new_empty(stop + stop // 8, *new.shape[1:])  # a little spare, so that growing is rare
            larger[:start] = stored[:start]
            stored = self.layers[layer] = larger
        stored[start:stop] = new
        return stored

    def keep(self, nodes: Tensor) -> None:
        """Renumber `nodes` as 0, 1, 2..."""
        for stored in self.layers.values():
            stored[: len(nodes)] = stored[nodes.to(stored.device)]


@dataclass
class Plan:
    """Who attends to whom in one forward pass. The tokens of the pass are nodes `start`, `start + 1`..."""

    queries: Tensor  # [blocks, rows] index into the tokens of this pass
    keys: Tensor  # [blocks, columns] node numbers
    visible: Tensor  # [blocks, rows, columns]
    places: Tensor  # for each token of this pass, its place in queries.flatten()
    depth: Tensor  # position id of each node
    start: int
    memory: Memory | None
    masks: dict[int | None, Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, groups: int, dtype: torch.dtype) -> Tensor:
        if window not in self.masks:
            visible = self.visible
            if window:
                visible = visible & (
                    self.depth[self.start + self.queries, None] - window < self.depth[self.keys][:, None]
                )
            mask = torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)
            self.masks[window] = mask.repeat_interleave(groups, dim=1)[:, None]
        return self.masks[window]

    def run(self, model: Any, tokens: Tensor) -> Tensor:
        """The last hidden state of each token of this pass."""
        for name in ("queries", "keys", "visible", "places", "depth"):
            setattr(self, name, getattr(self, name).to(model.device))
        positions = self.depth[None, self.start : self.start + len(tokens)]
        return model.base_model(tokens[None].to(model.device), position_ids=positions, use_cache=False, plan=self)[0][0]


def attend(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, *, plan: Plan, **options: Any
) -> tuple[Tensor, None]:
    (blocks, rows), (_, heads, _, size), kv_heads = plan.queries.shape, query.shape, key.shape[1]
    pairs = torch.stack([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=1)
    if plan.memory:
        pairs = plan.memory.write(layer, plan.start, pairs)
    k, v = pairs.index_select(0, plan.keys.flatten()).view(blocks, -1, 2, kv_heads, size).transpose(1, 3).unbind(2)
    # Query heads that share a key head become extra rows, so that keys are never repeated.
    q = query[0].transpose(0, 1).index_select(0, plan.queries.flatten()).view(blocks, rows, kv_heads, -1, size)
    q = q.transpose(1, 2).reshape(blocks, kv_heads, -1, size)
    mask, scale = plan.mask(options.get("sliding_window"), heads // kv_heads, q.dtype), options["scaling"]
    # The fused kernel has no soft cap, and on a CPU it is the slower one in half precision.
    if (cap := options.get("softcap")) or (q.is_cpu and q.dtype != torch.float32):
        scores = (q * scale) @ k.contiguous().mT
        out = ((torch.tanh(scores / cap) * cap if cap else scores) + mask).softmax(-1) @ v
    else:
        out = nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    out = out.view(blocks, kv_heads, rows, -1, size).transpose(1, 2).reshape(-1, heads, size)
    return out.index_select(0, plan.places)[None], None


AttentionInterface.register("prefix_tree", attend)


class Tree:
    """Sorted sequences merged into nodes, numbered depth first. The `known` prefix is already in memory."""

    def __init__(self, sequences: Sequence[Ids], known: Ids = ()) -> None:
        self.start = min(shared_length(known, sequences[0]), len(sequences[0]) - 1)
        previous, path = known[: self.start], list(range(self.start))
        tokens, depth = list(previous), list(path)
        self.paths: list[list[int]] = []  # the nodes of each sequence
        last: list[int] = [0] * self.start  # the last node of each node's subtree
        for ids in sequences:
            shared = shared_length(previous, ids)
            for node in path[shared:]:
                last[node] = len(tokens) - 1
            path = path[:shared] + list(range(len(tokens), len(tokens) + len(ids) - shared))
            tokens += ids[shared:]
            depth += range(shared, len(ids))
            last += [0] * (len(ids) - shared)
            self.paths.append(path)
            previous = ids
        self.tokens, self.depth, self.last = torch.tensor(tokens), torch.tensor(depth), torch.tensor(last)
        self.last[path] = len(tokens) - 1

    def run(self, model: Any, memory: Memory | None = None) -> Tensor:
        """The last hidden state of each sequence."""
        count, nodes = len(self.tokens) - self.start, torch.arange(len(self.tokens))
        rows = min(count, max(64 if model.device.type == "cpu" else 128, int(self.depth.max()) // 8))
        queries = torch.arange(count + -count % rows).clamp(max=count - 1).view(-1, rows)
        own = queries + self.start
        keys = front((nodes <= own[:, -1:]) & (self.last >= own[:, :1]))
        visible = (keys[:, None] <= own[..., None]) & (own[..., None] <= self.last[keys][:, None])
        plan = Plan(queries, keys, visible, torch.arange(count), self.depth, self.start, memory)
        ends = torch.tensor([path[-1] - self.start for path in self.paths], device=model.device)
        with nullcontext() if torch.is_grad_enabled() else only_at(ends, count, model):
            return plan.run(model, self.tokens[self.start :])[ends]


@contextmanager
def only_at(ends: Tensor, count: int, model: Any) -> Iterator[None]:
    """Nothing attends to the last MLP's output, so run it only for the `ends` of a pass of `count` tokens."""
    mlp = [layer.mlp for layer in model.modules() if hasattr(layer, "mlp")][-1]
    with (
        mlp.register_forward_pre_hook(lambda _, states: states[0][:, ends]),
        mlp.register_forward_hook(lambda _, __, out: out.new_zeros(1, count, out.shape[2]).index_copy(1, ends, out)),
    ):
        yield
