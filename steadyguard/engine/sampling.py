"""Sample many continuations of many prompts as one growing prefix tree.

A prompt is run once for all its samples, samples share their tokens until they diverge, and a finished sample
costs nothing more. Each sample is still an independent draw from the model's top-k distribution.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steadyguard.engine.batching import Engine
from steadyguard.engine.tree import Ids, Memory, Plan, Tree, front

TOP_K = 50  # the default of transformers' generate


def draw(logits: Tensor, rows: Tensor, temperature: float, generator: torch.Generator) -> Tensor:
    """One token for each entry of `rows`, from that row of `logits`."""
    values, tokens = (part.cpu()[rows] for part in logits.topk(min(TOP_K, logits.shape[1])))
    return tokens.gather(1, torch.multinomial((values / temperature).softmax(-1), 1, generator=generator))[:, 0]


@torch.inference_mode()
def sample(
    engine: Engine,
    prompts: Sequence[Ids],
    limits: Sequence[int],
    stops: Tensor,
    count: int,
    temperature: float,
    seed: int,
) -> list[list[list[int]]]:
    """`count` token lists for each prompt. A list ends at the limit, or with a token marked in that row of `stops`."""
    generator, memory, distinct = torch.Generator().manual_seed(seed), Memory(), sorted(set(prompts))
    tree = Tree(distinct)
    with engine.shortcuts():
        logits, depth = engine.head(tree.run(engine.model, memory)), tree.depth
    order = torch.tensor([distinct.index(prompt) for prompt in prompts])
    # Everything below is [prompt, sample, ...]. `nodes` lists what each prompt's samples may attend to.
    nodes = pad_sequence([torch.tensor(tree.paths[i]) for i in order], batch_first=True, padding_value=-1)
    visible = (nodes >= 0)[:, None].repeat(1, count, 1)
    lengths, limit = torch.tensor(list(map(len, prompts)))[:, None], torch.tensor(limits)[:, None]
    row = order[:, None].repeat(1, count)  # each sample's row of `logits`
    live = torch.ones_like(row, dtype=torch.bool)
    written = torch.full((len(prompts), count, max(limits)), -1)
    for step in range(max(limits)):
        token = written[..., step]
        token[live] = draw(logits, row[live], temperature, generator)
        live &= ~stops.gather(1, token.clamp(min=0)) & (step + 1 < limit)
        if not live.any():
            break
        # Samples of a prompt that still agree follow the first of them, which alone is run.
        same = (row[..., None] == row[:, None]) & (token[..., None] == token[:, None])
        leader = same.int().argmax(-1)
        leads = live & (leader == torch.arange(count))
        row = (leads.flatten().cumsum(0) - 1).view_as(leads).gather(1, leader).clamp(min=0)
        start, depth = len(depth), torch.cat([depth, (lengths + step).expand_as(leads)[leads]])
        nodes = torch.cat([nodes, start + row], dim=1)
        visible = torch.cat([visible, leader[..., None] == torch.arange(count)], dim=2)

        active = live.any(1)
        rows = front(leads[active])
        seen = (visible & leads[..., None])[active].take_along_dim(rows[..., None], dim=1)
        columns = front(seen.any(1))
        plan = Plan(
            queries=row[active].gather(1, rows),
            keys=nodes[active].gather(1, columns).clamp(min=0),
            visible=seen.take_along_dim(columns[:, None], dim=2),
            places=leads[active].gather(1, rows).flatten().nonzero()[:, 0],
            depth=depth,
            start=start,
            memory=memory,
        )
        with engine.shortcuts():
            logits = engine.head(plan.run(engine.model, token[leads]))
    return [[[token for token in ids if token >= 0] for ids in samples] for samples in written.tolist()]
