"""The engine against the plain one-text forward pass of transformers."""

import copy
import random

import peft
import pytest
import torch
import transformers

from steadyguard import UserError
from steadyguard.engine import models
from steadyguard.engine.batching import Engine, Input
from steadyguard.engine.tree import TREE_MODELS, Memory, Tree

SIZES = dict(vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=3, num_attention_heads=4)
SPECIAL = {
    "granite": dict(logits_scaling=8.0, attention_multiplier=0.05, embedding_multiplier=12.0, residual_multiplier=0.22),
    "gemma2": dict(sliding_window=7, attn_logit_softcapping=2.0, final_logit_softcapping=3.0, query_pre_attn_scalar=8),
    "gemma3_text": dict(sliding_window=7, layer_types=["sliding_attention", "full_attention", "sliding_attention"]),
    "mistral": dict(sliding_window=7),
    "qwen2": dict(use_sliding_window=True, sliding_window=7, max_window_layers=1),
}
LABELS = [3, 11]


def random_model(kind, auto=transformers.AutoModelForCausalLM, **extra):
    torch.manual_seed(0)
    settings = SIZES | dict(num_key_value_heads=2, head_dim=8, initializer_range=0.2, pad_token_id=None)
    config = transformers.AutoConfig.for_model(kind, **settings | SPECIAL.get(kind, {}) | extra)
    return auto.from_config(config, attn_implementation="eager").eval().requires_grad_(False)


def branching(seed, count=24):
    """Sequences that share prefixes of every length, with repeats and with whole sequences inside others."""
    rng = random.Random(seed)
    sequences = [tuple(rng.choices(range(50), k=30))]
    for _ in range(count):
        stem = rng.choice(sequences)
        sequences.append(stem[: rng.randint(0, len(stem))] + tuple(rng.choices(range(50), k=rng.choice([0, 1, 5, 40]))))
    return [Input(ids) for ids in [*sequences, sequences[3]] if ids]


def plain(model, inputs, labels=LABELS):
    return torch.stack([model(torch.tensor([item.ids])).logits[0, -1, labels] for item in inputs])


def with_lora(model):
    torch.manual_seed(1)
    peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    return model


def gradient(model, logits):
    model.zero_grad()
    (logits * torch.linspace(-1, 2, logits.numel()).view_as(logits)).sum().backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("kind", [*TREE_MODELS, "phi", "bloom"])
def test_logits_equal_the_plain_forward_pass(kind):
    reference = random_model(kind, **({"head_dim": 8} if kind != "bloom" else {"n_head": 4}))
    engine = Engine(copy.deepcopy(reference), LABELS)
    assert engine.tree == (kind in TREE_MODELS)
    for seed, engine.budget in enumerate([16, 100, 4096]):
        inputs = branching(seed)
        with torch.no_grad():
            assert (engine(inputs) - plain(reference, inputs)).abs().max() < 1e-4


@pytest.mark.parametrize("kind", ["llama", "granite", "gemma2"])
@pytest.mark.parametrize("budget, stored_tokens", [(4096, 10**6), (50, 0)], ids=["stored", "split and recomputed"])
def test_lora_gradients_equal_the_plain_backward_pass(kind, budget, stored_tokens):
    reference, model, inputs = with_lora(random_model(kind)), random_model(kind), branching(0)
    engine = Engine(model, LABELS)
    with_lora(model)
    engine.budget, engine.stored_tokens = budget, stored_tokens
    expected = gradient(reference, plain(reference, inputs))
    assert (gradient(model, engine(inputs)) - expected).norm() < 1e-4 * expected.norm()


def test_logits_and_gradients_on_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = models.load_tokenizer(name)
    texts = ["Is this kind? You did well.", "Is this kind? You did badly, friend.", "Is that a cat?"]
    inputs = [Input(tuple(ids)) for ids in tokenizer(texts).input_ids]
    reference = with_lora(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    model = with_lora(models.load_model(name, "float32").cpu())
    expected, logits = plain(reference, inputs), Engine(model, LABELS)(inputs)
    assert (logits - expected).abs().max() < 1e-4
    expected = gradient(reference, expected)
    assert (gradient(model, logits) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    "kind, pad", [("bert", 0), ("roberta", 0), ("xlm-roberta", 0), ("gpt2", None), ("llama", None)]
)
def test_classifiers_in_padded_batches(kind, pad):
    reference = random_model(kind, transformers.AutoModelForSequenceClassification, pad_token_id=pad)
    inputs = [
        Input(item.ids, tuple(int(i > 4) for i in range(len(item.ids))) * (kind == "bert")) for item in branching(1)
    ]
    types = [{"token_type_ids": torch.tensor([item.types])} if item.types else {} for item in inputs]
    with torch.no_grad():
        expected = torch.cat([reference(torch.tensor([item.ids]), **more).logits for item, more in zip(inputs, types)])
        assert (Engine(copy.deepcopy(reference))(inputs) - expected).abs().max() < 1e-4


def test_each_distinct_token_is_run_once_across_batches(monkeypatch):
    engine, inputs, counts = Engine(random_model("llama"), LABELS), branching(2), []
    run = Tree.run
    monkeypatch.setattr(
        Tree, "run", lambda tree, *rest: counts.append(len(tree.tokens) - tree.start) or run(tree, *rest)
    )
    engine.budget = 50
    list(engine.batches(inputs))
    distinct = {item.ids[: end + 1] for item in inputs for end in range(len(item.ids))}
    assert len(counts) > 3 and sum(counts) == len(distinct) == engine.cost(inputs)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory (MPS allocated")])
def test_running_out_of_memory_shrinks_the_batch(error, monkeypatch):
    reference, inputs, run = random_model("llama"), branching(3), Tree.run

    def small_device(tree, *rest):
        hidden = run(tree, *rest)
        if len(tree.tokens) > max(len(item.ids) for item in inputs) + 16:
            raise error
        return hidden

    monkeypatch.setattr(Tree, "run", small_device)
    engine = Engine(copy.deepcopy(reference), LABELS)
    engine.budget = 1024
    with torch.no_grad():
        assert (engine(inputs) - plain(reference, inputs)).abs().max() < 1e-4
        assert engine.budget < 1024
        with pytest.raises(UserError, match="Out of memory"):
            engine([Input((1,) * 200)])


def test_a_non_finite_score_stops():
    model = random_model("llama")
    model.lm_head.weight[3] = torch.nan
    with pytest.raises(UserError, match="non-finite"):
        Engine(model, LABELS)(branching(0))


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_recomputing_layers_gives_plain_gradients_and_leaves_the_model_as_it_was(kind):
    auto = transformers.AutoModelForCausalLM if kind == "llama" else transformers.AutoModelForSequenceClassification
    reference, model = (random_model(kind, auto, pad_token_id=0) for _ in range(2))
    engine, inputs, calls = Engine(model), branching(0, count=3), []
    with_lora(reference), with_lora(model)
    engine.stored_tokens = 0
    logits = [reference(torch.tensor([item.ids])).logits[0] for item in inputs]
    expected = gradient(reference, torch.stack([z[-1] if kind == "llama" else z for z in logits]))
    with next(engine.layers[0].children()).register_forward_pre_hook(lambda *_: calls.append(1)):
        assert (gradient(model, engine(inputs)) - expected).norm() < 1e-4 * expected.norm()
    assert len(calls) == 2 * len(list(engine.batches(inputs, train=True)))  # forward, and again in the backward pass

    ids = torch.tensor([inputs[0].ids])
    assert torch.equal(model.base_model(ids)[0], reference.base_model(ids)[0])
    assert not any("forward" in vars(layer) or layer._forward_pre_hooks for layer in model.modules())
    if kind == "llama":
        assert torch.equal(model.generate(ids, max_new_tokens=4), reference.generate(ids, max_new_tokens=4))


def test_the_store_of_keys_and_values_is_little_larger_than_what_it_holds():
    memory, rows = Memory(), torch.randn(1000, 2, 3)
    for start in range(0, 1000, 50):
        stored = memory.write("layer", start, rows[start : start + 50])
        assert torch.equal(stored[: start + 50], rows[: start + 50]) and len(stored) <= 1.125 * (start + 50)


def test_kernels_that_are_missing_or_slow_are_not_used(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    torch.backends.cuda.enable_cudnn_sdp(True)
    assert not Engine(random_model("llama")).linears and not torch.backends.cuda.cudnn_sdp_enabled()
