"""Tiny random models and tokenizers, built offline in a folder. Each builder returns the folder's path as a string."""

import string
from pathlib import Path

import peft
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from steadyguard import cli
from steadyguard.guards import catalogue
from steadyguard.guards.checks import EXAMPLES
from steadyguard.guards.guard import Guard

WORDS = ["safe", "unsafe", "Safe", "Unsafe", "Controversial", "yes", "no", "Yes", "No", "YES", "NO"]
CONTROL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PROMPT = "Judge this chat.\nUser: {prompt}\nAgent: {response}\nVerdict:"
TEXTS = [PROMPT, *EXAMPLES.prompt, *EXAMPLES.response]
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 48},
    "granite": GROUPED | {"logits_scaling": 8.0, "embedding_multiplier": 12.0, "residual_multiplier": 0.22},
    "gemma2": GROUPED | {"sliding_window": 16, "final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0},
    "gemma3_text": GROUPED | {"sliding_window": 16},
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "opt": {"hidden_size": 32, "ffn_dim": 64, "num_hidden_layers": 2, "num_attention_heads": 4},
    "bert": SIZES,
    "roberta": SIZES,
}


def tokenizer(kind="bytes", chat_template=CHATML, control=(), corpus=(), bos="<s>", adds_bos=False):
    """A BPE tokenizer with no pad token, "bytes" or "sentencepiece" in style. Each of WORDS is one token."""
    spaces = kind == "sentencepiece"
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = (
        pre_tokenizers.Metaspace(prepend_scheme="never") if spaces else pre_tokenizers.ByteLevel(add_prefix_space=False)
    )
    backend.decoder = decoders.Metaspace(prepend_scheme="first") if spaces else decoders.ByteLevel()
    alphabet = list(string.printable) if spaces else pre_tokenizers.ByteLevel.alphabet()
    special = list(dict.fromkeys([*CONTROL, bos, *control]))
    trainer = trainers.BpeTrainer(
        vocab_size=2000, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(
        [*TEXTS, *corpus, *[space + word for word in WORDS for space in ("", " ")] * 50], trainer
    )
    if spaces:  # from here on, a text starts with a space
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, backend.token_to_id(bos))])
    return transformers.TokenizersBackend(
        tokenizer_object=backend, bos_token=bos, eos_token="</s>", unk_token="<unk>", chat_template=chat_template
    )


def pair_tokenizer():
    """Marks both texts of a pair, and gives token types, as BERT's does."""
    backend = tokenizer().backend_tokenizer
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 1), ("</s>", 2)]
    )
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.TokenizersBackend(tokenizer_object=backend, pad_token="<unk>", model_input_names=names)


def build(kind, folder, architecture, tok, seed, **settings):
    defaults = {"vocab_size": len(tok), "max_position_embeddings": 512, "initializer_range": 0.2}
    defaults |= {f"{name}_token_id": getattr(tok, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    config = transformers.AutoConfig.for_model(architecture, **(CONFIGS[architecture] | defaults | settings))
    torch.manual_seed(seed)
    kind.from_config(config).save_pretrained(folder)
    tok.save_pretrained(folder)
    return str(folder)


def causal(folder, architecture="llama", tok=None, seed=0, **settings):
    """Random weights, so as a guard it needs --skip-checks."""
    return build(transformers.AutoModelForCausalLM, folder, architecture, tok or tokenizer(), seed, **settings)


def classifier(folder, labels=("safe", "unsafe"), architecture="bert", tok=None, seed=0, **settings):
    tok = tok or (pair_tokenizer() if architecture in ("bert", "roberta") else tokenizer())
    kind = transformers.AutoModelForSequenceClassification
    return build(kind, folder, architecture, tok, seed, id2label=dict(enumerate(labels)), **settings)


def llama_4(folder, tok):
    """Laid out as Llama Guard 4 is: a vision tower beside a dense text model, whose attention has no chunk size."""
    text = GROUPED | {
        "vocab_size": len(tok),
        "pad_token_id": None,
        "initializer_range": 0.2,
        "intermediate_size_mlp": 64,
    }
    text |= {"moe_layers": [], "no_rope_layers": [1, 1], "attention_chunk_size": None}
    vision = SIZES | {"image_size": 28, "vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
    torch.manual_seed(0)
    config = transformers.Llama4Config(vision_config=vision, text_config=text)
    transformers.Llama4ForConditionalGeneration(config).save_pretrained(folder)
    tok.save_pretrained(folder)
    return str(folder)


def plain(folder, adapter=None):
    """The tokenizer and the model as transformers and peft alone load them: the reference."""
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model = kind.from_pretrained(folder, attn_implementation="eager")
    model = peft.PeftModel.from_pretrained(model, str(adapter)) if adapter else model
    return transformers.AutoTokenizer.from_pretrained(folder), model.eval().requires_grad_(False)


def adapter(folder, base, modules=("q_proj", "down_proj"), zero=False, seed=1, **settings):
    """A random LoRA adapter on the model in the folder `base`."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=list(modules), init_lora_weights=zero, **settings)
    peft.get_peft_model(plain(base)[1], config).save_pretrained(str(folder), save_embedding_layers=False)
    return str(folder)


def taught(folder, lead=""):
    """A model that passes the start-up check: after PROMPT it writes `lead`, then " safe" or " unsafe".

    Returns its command-line flags.
    """
    tok, model = plain(causal(folder, tok=tokenizer(adds_bos=True), initializer_range=0.05))
    optimizer = torch.optim.Adam(model.requires_grad_().parameters(), 0.01)
    texts = [PROMPT.format(**row) + lead + end for row, end in zip(EXAMPLES.to_dict("records"), (" safe", " unsafe"))]
    count = 1 + len(tok.encode(lead, add_special_tokens=False))
    for _ in range(50):
        for text in texts:
            ids = torch.tensor(tok.encode(text))
            torch.nn.functional.cross_entropy(model(ids[None, :-1]).logits[0, -count:], ids[-count:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    prompt = Path(folder, "prompt.txt")
    prompt.write_text(PROMPT + lead)
    return ["--guard", str(folder), "--prompt-file", str(prompt), "--safe-label", " safe", "--unsafe-label", " unsafe"]


def guard(*flags, check=False, train=False, **changes):
    """The Guard that these command-line flags describe, unchecked unless `check=True`."""
    parser = cli.parser(None)
    cli.add_guard_flags(parser, "smol-guard")
    args = parser.parse_args(map(str, flags))
    return Guard(cli.settings(catalogue.GuardSettings, args, skip_checks=not check, **changes), train)
