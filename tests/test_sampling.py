"""The tree sampler against plain transformers."""

import copy

import pytest
import torch
from test_engine import branching, random_model

from steadyguard.engine import sampling
from steadyguard.engine.batching import Engine


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen2"])
def test_every_token_is_drawn_from_the_plain_models_logits(kind, monkeypatch):
    reference, prompts, used = random_model(kind), [item.ids for item in branching(0, count=5)], []
    draw = sampling.draw
    monkeypatch.setattr(
        sampling, "draw", lambda logits, rows, *rest: used.append(logits[rows]) or draw(logits, rows, *rest)
    )
    limits, stops = [4 + 2 * i for i in range(len(prompts))], (torch.arange(50) < 5).repeat(len(prompts), 1)
    samples = sampling.sample(Engine(copy.deepcopy(reference)), prompts, limits, stops, 6, 0.4, seed=0)

    flat = [(prompt, limit, ids) for prompt, limit, lists in zip(prompts, limits, samples) for ids in lists]
    assert len(flat) == 6 * len(prompts) and len({len(ids) for *_, ids in flat}) > 3
    for _, limit, ids in flat:
        assert min(ids[:-1], default=5) >= 5 and (ids[-1] < 5 or len(ids) == limit)
    logits = [reference(torch.tensor([[*prompt, *ids[:-1]]])).logits[0, len(prompt) - 1 :] for prompt, _, ids in flat]
    for step, actual in enumerate(used):
        assert (actual - torch.stack([z[step] for z in logits if len(z) > step])).abs().max() < 1e-4


def test_samples_that_share_a_prefix_are_still_independent_draws():
    reference, prompt = random_model("llama"), (7, 8, 9)
    never = torch.zeros(40, 50, dtype=torch.bool)
    samples = sampling.sample(Engine(copy.deepcopy(reference)), [prompt] * 40, [2] * 40, never, 50, 0.5, seed=0)
    first = (reference(torch.tensor([prompt])).logits[0, -1] / 0.5).softmax(-1)
    second = (reference(torch.tensor([[*prompt, token] for token in range(50)])).logits[:, -1] / 0.5).softmax(-1)
    seen = torch.tensor(samples).flatten(0, 1)
    for place, expected in enumerate([first, first @ second]):
        assert (seen[:, place].bincount(minlength=50) / len(seen) - expected).abs().max() < 0.035
