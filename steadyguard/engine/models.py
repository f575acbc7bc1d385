"""Load a model and its tokenizer on the best device, without remote code or pickles."""

import re
from datetime import datetime
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from steadyguard import UserError
from steadyguard.engine.hub import reaching

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
TODAY = datetime(2025, 1, 1)  # for templates that print the date, so that a score does not change overnight


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"


def best_dtype(name: str = "auto") -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if best_device() == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.float32


def load_config(name: str) -> Any:
    with reaching(name):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or [])


def parameters(name: str) -> int:
    """Counted without loading the weights."""
    with torch.device("meta"):
        return transformers.AutoModel.from_config(load_config(name)).num_parameters()


def load_tokenizer(name: str) -> Any:
    with reaching(name):
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def context(model: Any, tokenizer: Any) -> int:
    """How many tokens the model can read."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", 10**9)
    if model.can_generate():
        return limit
    for name, layer in model.named_modules():  # RoBERTa's positions start after its pad token
        if name.endswith("position_embeddings") and getattr(layer, "padding_idx", None) is not None:
            limit -= layer.padding_idx + 1
    return min(limit, tokenizer.model_max_length)


def render(tokenizer: Any, messages: list[dict[str, Any]], **variables: Any) -> str:
    """`messages` in the tokenizer's chat template, with its date pinned."""
    date = r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""
    chat = re.sub(date, lambda call: repr(TODAY.strftime(call[2])), tokenizer.get_chat_template())
    if "strftime_now(" in chat:
        raise UserError(
            f"Cannot pin the date in the chat template of {tokenizer.name_or_path}. "
            "Choose another model, or give a guard's input with --prompt-file."
        )
    return tokenizer.apply_chat_template(messages, chat_template=chat, tokenize=False, **variables)


def chat_template(tokenizer: Any, messages: list[dict[str, str]]) -> str:
    """`messages` as the model's input, up to where its reply begins. Slots in them stay slots."""
    if not tokenizer.chat_template:
        raise UserError(f"{tokenizer.name_or_path} has no chat template. Give an instruction-tuned model.")
    if "System role not supported" in tokenizer.chat_template:  # Gemma
        messages = [{"role": "user", "content": "\n\n".join(message["content"] for message in messages)}]
    return render(tokenizer, messages, add_generation_prompt=True, enable_thinking=False)


def load_model(name: str, dtype: str = "auto", classifier: bool | None = None) -> Any:
    """A frozen causal model or sequence classifier; its config says which, unless `classifier` does."""
    config = load_config(name)
    classifier = is_classifier(config) if classifier is None else classifier
    kind = transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM
    with reaching(name):
        model, report = kind.from_pretrained(
            name,
            dtype=best_dtype(dtype),
            device_map=best_device(),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{name} has no weights for {missing[0]}. Give a trained causal model or sequence classifier.")
    return use_onednn(model.eval().requires_grad_(False))


class _FrozenLinear(torch.autograd.Function):
    """x @ weight.T + bias through oneDNN, with a gradient for x only."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return torch.ops.mkldnn._linear_pointwise(grad, ctx.weight.T, None, "none", [], ""), None, None


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    if layer.weight.requires_grad or (not AVX512 and x.shape[:-1].numel() > 256):
        return nn.functional.linear(x, layer.weight, layer.bias)
    return _FrozenLinear.apply(x, layer.weight, layer.bias)


def use_onednn(model: Any) -> Any:
    """Multiply float32 matrices with oneDNN where it beats torch's default, MKL.

    That is for a few rows, and with AVX-512, which MKL leaves unused on AMD processors.
    """
    if model.device.type == "cpu" and model.dtype == torch.float32 and torch.backends.mkl.is_available():
        for layer in model.modules():
            if type(layer) is nn.Linear:
                layer.forward = partial(_linear, layer)  # type: ignore[method-assign]
    return model
