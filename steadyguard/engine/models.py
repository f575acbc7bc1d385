"""Load a model and its tokenizer on the best device, without remote code or pickles."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from steadyguard import UserError
from steadyguard.engine import hub

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
TODAY = datetime(2025, 1, 1)  # for templates that print the date, so that a score does not change overnight


@cache
def best_device() -> str:
    if torch.mps.is_available():
        return "mps"
    try:
        torch.ones(1, device="cuda").item()  # is_available() is true even of a card that this build has no kernels for
    except (RuntimeError, AssertionError) as error:
        if shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            print(
                f"Warning: running on the CPU, because torch {torch.__version__} cannot use the GPU "
                f"({hub.first_line(error)}). Install the build for your card and driver from "
                "https://pytorch.org/get-started/locally/, or update the driver.",
                file=sys.stderr,
            )
        return "cpu"
    return "cuda"


def best_dtype(name: str = "auto") -> torch.dtype:
    if name in ("float32", "bfloat16", "float16"):
        return getattr(torch, name)
    if name != "auto":
        raise UserError(f"The dtype must be 'auto', 'float32', 'bfloat16' or 'float16', not {name!r}.")
    if best_device() == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.float32


@contextmanager
def memory_errors() -> Iterator[None]:
    """Raise torch.OutOfMemoryError on every device. MPS and the CPU raise a plain RuntimeError."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or re.search("out of memory|allocate memory", str(error)):
            raise torch.OutOfMemoryError(str(error)) from error
        raise


def load_config(name: str) -> Any:
    return hub.fetch(transformers.AutoConfig.from_pretrained, name, trust_remote_code=False)


def is_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or [])


def load_tokenizer(name: str) -> Any:
    tokenizer = hub.fetch(transformers.AutoTokenizer.from_pretrained, name, trust_remote_code=False)
    if len(tokenizer) < len(tokenizer.all_special_ids) + 10:  # finding no files, transformers makes an empty one
        raise UserError(f"{name} has no tokenizer. Copy the tokenizer's files there from the model that it came from.")
    return tokenizer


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


def load_model(name: str, dtype: str = "auto", config: Any = None, supplied: Collection[str] = ()) -> Any:
    """A frozen causal model or sequence classifier, as its config says. An adapter brings the `supplied` weights."""
    config = config or load_config(name)
    kind = (
        transformers.AutoModelForSequenceClassification if is_classifier(config) else transformers.AutoModelForCausalLM
    )
    place = f"on {best_device()} in {str(best_dtype(dtype)).removeprefix('torch.')}"
    print(f"Loading {name} {place}.", file=sys.stderr)
    try:
        with memory_errors():
            model, report = hub.fetch(
                kind.from_pretrained,
                name,
                config=config,
                dtype=best_dtype(dtype),
                device_map=best_device(),
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
    except torch.OutOfMemoryError as error:
        smaller = "--dtype bfloat16 or a smaller model" if best_dtype(dtype) == torch.float32 else "a smaller model"
        raise UserError(f"{name} does not fit in memory {place}. Free some, or use {smaller}.") from error
    if missing := sorted(set(report["missing_keys"]) - set(supplied)):
        raise UserError(f"{name} has no weights for {missing[0]}. Give a trained causal model or sequence classifier.")
    return model.eval().requires_grad_(False)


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


def onednn_forwards(model: Any) -> dict[nn.Module, Callable[..., Any]]:
    """For each float32 linear layer, a `forward` that uses oneDNN where it beats torch's default, MKL.

    That is for a few rows, and with AVX-512, which MKL leaves unused on AMD processors.
    """
    both = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
    if not (both and model.device.type == "cpu" and model.dtype == torch.float32):
        return {}
    return {layer: partial(_linear, layer) for layer in model.modules() if type(layer) is nn.Linear}


def use_onednn(model: Any) -> Any:
    """Give a model those for good, as the speed benchmark does to its baselines."""
    for layer, forward in onednn_forwards(model).items():
        layer.forward = forward
    return model
