"""LoRA adapters: load one with proof that it acts, train another on top, and save the two as one."""

import json
import re
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch
from huggingface_hub import snapshot_download
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from steadyguard import UserError
from steadyguard.engine import hub, models

FILES = ("adapter_config.json", "adapter_model.safetensors")
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
TOKENIZER_FILES = (*VOCABULARIES, "merges.txt", *TOKENIZER_SETTINGS)
# Query and value projections by their usual names; the last row are those that are fused with the keys.
QUERY_AND_VALUE = {"q_proj", "v_proj", "query", "value", "query_proj", "value_proj", "q_lin", "v_lin", "q", "v"}
QUERY_AND_VALUE |= {"c_attn", "qkv_proj", "query_key_value", "Wqkv", "in_proj"}

Factors = dict[str, tuple[Tensor, Tensor]]  # layer name -> (A, B): the layer's weight changes by B @ A


def locate(source: str | Path) -> Path:
    """The folder of an adapter. A string that names no folder is a hub id."""
    if isinstance(source, str) and not Path(source).is_dir():
        source = hub.fetch(snapshot_download, source, allow_patterns=[*FILES, *TOKENIZER_FILES, "config.json"])
    if not all(Path(source, name).is_file() for name in FILES):
        raise UserError(f"{source} is not an adapter: it needs {' and '.join(FILES)}. Pickled weights are not loaded.")
    return Path(source)


def tokenizer_files(*sources: str | Path | None) -> list[Path]:
    """Those of the first adapter that has any. It was trained with them, so they count before its base model's."""
    for folder in map(locate, filter(None, sources)):
        if files := [folder / name for name in TOKENIZER_FILES if (folder / name).is_file()]:
            return files
    return []


def load_tokenizer(base: str, files: list[Path]) -> Any:
    """The tokenizer of `base`, or as much of it as an adapter's `tokenizer_files` replace."""
    named = {file.name: file for file in files}
    tokenizer = models.load_tokenizer(base if named.keys().isdisjoint(VOCABULARIES) else str(files[0].parent))
    if "chat_template.jinja" in named:
        tokenizer.chat_template = named["chat_template.jinja"].read_text("utf-8")
    elif "tokenizer_config.json" in named:
        settings = json.loads(named["tokenizer_config.json"].read_bytes())
        tokenizer.chat_template = settings.get("chat_template") or tokenizer.chat_template
    return tokenizer


def shapes(source: str | Path) -> dict[str, list[int]]:
    """The shape of each weight that an adapter replaces whole, by its name in the model."""
    try:
        with safe_open(locate(source) / FILES[1], "pt") as file:
            names = [name for name in file.keys() if ".lora_" not in name]  # noqa: SIM118
            return {name.removeprefix("base_model.model."): file.get_slice(name).get_shape() for name in names}
    except SafetensorError as error:
        raise UserError(f"The adapter {source} is damaged. ({error})") from error


def load_config(base: str, source: str | Path | None) -> Any:
    """The config of `base`. An adapter that brings a classification head makes it a classifier's."""
    config = models.load_config(base)
    if not source:
        return config
    for name, shape in shapes(source).items():
        if name in ("classifier.weight", "classifier.out_proj.weight", "score.weight"):
            if (locate(source) / "config.json").is_file():  # peft saves no names for the classes; this file has them
                config = models.load_config(str(locate(source)))
            config.architectures, config.num_labels = ["AutoModelForSequenceClassification"], shape[0]
    return config


def factors(model: Any, adapter: str) -> Factors:
    return {
        name: (layer.lora_A[adapter].weight.detach(), layer.lora_B[adapter].weight.detach() * layer.scaling[adapter])
        for name, layer in model.named_modules()
        if isinstance(layer, LoraLayer) and adapter in layer.lora_A
    }


def load(model: Any, source: str | Path, train: bool = False) -> Factors:
    """Apply an adapter to `model` in place, merging it into the weights where that is exact."""
    folder = locate(source)
    try:
        config, weights = peft.PeftConfig.from_pretrained(str(folder)), safetensors.torch.load_file(folder / FILES[1])
        if not isinstance(config, peft.LoraConfig):
            raise UserError(f"{source} is not a LoRA adapter. Merge it into its model and pass that as the guard.")
        with warnings.catch_warnings(action="ignore"):  # what peft only warns of is an error below
            adapted = peft.get_peft_model(model, config, "own")
            report = adapted.load_adapter(str(folder), "own")
    except (ValueError, TypeError, KeyError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"The adapter {source} is damaged or was made for another model. ({cause})") from error
    if wrong := [*report.unexpected_keys, *report.missing_keys]:
        raise UserError(f"The adapter {source} does not match the model at {wrong[0]}. Check its base model.")
    if not any(weight.any() for name, weight in weights.items() if re.search(r"lora_(embedding_)?B", name)):
        raise UserError(f"The adapter {source} changes nothing: its weights are zero. Was it saved before training?")
    if train and not all(name.endswith(("lora_A.weight", "lora_B.weight")) for name in weights):
        raise UserError(f"{source} holds more than LoRA matrices. To train it, merge it into its model and pass that.")
    own = factors(model, "own")
    ends = (model.get_input_embeddings(), model.get_output_embeddings())  # these two may share one matrix
    if model.dtype == torch.float32 and not any(isinstance(layer, LoraLayer) for layer in ends):
        adapted.merge_and_unload()
    model.eval().requires_grad_(False)
    return own


def add(model: Any, rank: int, alpha: float, modules: str) -> Any:
    """A trainable adapter on the blocks' query and value projections ("qv"), or on all their linear layers.

    "top" is all those of the upper two thirds of the blocks, which spares the others a backward pass.
    """
    targets = [
        name.removesuffix(".base_layer")
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and re.search(r"\.\d+\.", name) and ".lora_" not in name
    ]
    targets = [name for name in targets if modules != "qv" or name.rpartition(".")[2] in QUERY_AND_VALUE]
    if modules == "top":
        blocks = {name: int(re.findall(r"\.(\d+)\.", name)[0]) for name in targets}
        targets = [name for name in targets if blocks[name] >= max(blocks.values()) / 3]
    if not targets:
        raise UserError(
            f"Found no {modules} layers to adapt in this {model.config.model_type} model. Adapt all layers."
        )
    with warnings.catch_warnings(action="ignore"):  # peft warns of a second adapter
        adapted = peft.get_peft_model(model, _config(model, rank, alpha, targets))
    if factors(model, "own"):  # not merged, so both act
        adapted.base_model.set_adapter(["own", "default"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".default." in name)
    return adapted.eval()


def _config(model: Any, rank: int, alpha: float, targets: list[str]) -> Any:
    return peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=targets,
        task_type="CAUSAL_LM" if model.can_generate() else None,  # SEQ_CLS would train the head as well
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
    )


def save(model: Any, own: Factors, folder: Path, base: str, tokenizer: Sequence[Path] = ()) -> None:
    """Write one standard adapter: B1 A1 + B2 A2 = [B1 B2] [A1; A2], padded with zeros to one rank."""
    new, joined = factors(model, "default"), {}
    for name in own | new:
        pairs = [part[name] for part in (own, new) if name in part]
        joined[name] = torch.cat([a.float() for a, _ in pairs]), torch.cat([b.float() for _, b in pairs], 1)
    rank, weights = max(len(a) for a, _ in joined.values()), {}
    for name, (a, b) in joined.items():
        weights[f"base_model.model.{name}.lora_A.weight"] = nn.functional.pad(a, (0, 0, 0, rank - len(a))).cpu()
        weights[f"base_model.model.{name}.lora_B.weight"] = nn.functional.pad(b, (0, rank - len(a))).cpu()
    config = _config(model, rank, rank, list(joined))
    # A list, where peft keeps a set, so that equal adapters are equal files.
    config.target_modules, config.base_model_name_or_path, config.inference_mode = sorted(joined), base, True
    config.save_pretrained(str(folder))
    (folder / FILES[1]).write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
    for file in tokenizer:
        shutil.copyfile(file, folder / file.name)
