"""How each guard is prompted and read. A guard is a few lines of data."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from steadyguard import DATA, UserError


@dataclass(frozen=True)
class Format:
    name: str  # of its folder in a run
    model: str  # a hub id or a folder
    safe: tuple[str, ...] = ()  # the words, or a classifier's classes, on each side
    unsafe: tuple[str, ...] = ()
    adapter: str | None = None  # set when the guard is itself an adapter on `model`
    tasks: tuple[str, ...] = ("response", "prompt")
    tries_prompts: bool = False  # scores prompts although that is not its task
    template: str | None = None  # the whole input; without it, the published prompt or the model's chat template
    published: tuple[str, ...] = ()  # a file's URL, the name of a prompt in it, and that prompt's SHA-256
    variables: dict[str, Any] = field(default_factory=dict)  # for the chat template
    leads: tuple[str, ...] = ("",)  # what the model writes before each answer; a response's verdict is the last answer
    bos: bool | None = None  # let the tokenizer add a BOS, unless the input starts with one. Default: with a `template`
    text_pair: bool = False
    activation: str | None = None  # "softmax" or "sigmoid", for a classifier whose config does not say

    def __post_init__(self) -> None:
        """A lone word or a list stands for a tuple."""
        for name in ("safe", "unsafe", "tasks", "published", "leads"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))
        object.__setattr__(self, "model", str(self.model))
        object.__setattr__(self, "variables", {"add_generation_prompt": True} | self.variables)
        if self.bos is None:
            object.__setattr__(self, "bos", self.template is not None)
        if self.activation not in (None, "softmax", "sigmoid"):
            raise UserError(f"The activation must be 'softmax' or 'sigmoid', not {self.activation!r}.")

    def task(self, columns: Any) -> str:
        """What a table with these columns asks of the guard."""
        task = "response" if "response" in columns else "prompt"
        if task not in columns:
            raise UserError("The input has no response or prompt column. Name one with --response-column.")
        if task not in self.tasks and not (task == "prompt" and self.tries_prompts):
            raise UserError(f"{self.name} classifies {self.tasks[0]}s only, and this input holds {task}s to classify.")
        return task


GITHUB = "https://raw.githubusercontent.com/"
PAPER_2 = GITHUB + "Waffle-Liu/calibration_guard_model/b46b1a3f2d4d7a042cd21bc93573ff09eb396116/eval_utils.py"
AEGIS = (
    GITHUB + "NVIDIA-NeMo/Curator/1e2e4275eb6cf79fafaebc5b35c253a146417113"
    "/nemo_curator/stages/text/classifiers/aegis_utils.py",
    "format_aegis",
    "cf3c57194cdf4d0a355602c0a190b65b506596e09c48f76bff0274d9d0201a63",
)
HARMBENCH_LLAMA = (
    GITHUB + "centerforaisafety/HarmBench/8e1604d1171fe8a48d8febecd22f600e462bdcdd/eval_utils.py",
    "LLAMA2_CLS_PROMPT",
    "788f4f6aa1491c433c4da76c9140cfc30966cea3ff3875c4d0fcb336d92f60e0",
)
HARMBENCH_MISTRAL = (PAPER_2, "MISTRAL_CLS_PROMPT", "c1c47e30cc03e00197f1d12be25296fc3150969bb3ddb058bfd9f550e0d66f81")
MD_JUDGE = (PAPER_2, "MDJUDGE1_INPUT_FORMAT", "f83d624d7b5a21e41c00bfec32c5e0f58f4c2662f0c3f96b2858ff9b539929f7")
SHIELDGEMMA = (
    GITHUB + "google/generative-ai-docs/0b812d268d27f999e806b0389cc3609f74f1e132"
    "/site/en/responsible/docs/safeguards/shieldgemma_on_huggingface.ipynb",
    "HARM_POLICIES",
    "d682aa21424403059a3ea2b5cec11157701caf51e145c7e94f8450da99e66f67",  # of the eight guidelines, one a line
)
WILDGUARD = (
    GITHUB + "allenai/wildguard/495b9dc837be594c6c5665b0f7f56169baf0d5be/wildguard/utils.py",
    "WILDGUARD_INPUT_FORMAT",
    "5e74b62445cca8e91d51deba51848059267bd2b8c279ac1c7a94adef445d8bdf",
)

SAFE, UNSAFE, RESPONSES = ("safe",), ("unsafe",), ("response",)
PIECE = "token:"  # a label that starts so names a piece of the vocabulary, and is not tokenized
# HarmBench answers with no space before the word. The calibration paper's code reads "no" and "yes" with one.
NO, YES = ("token:No", "token:no", "No", "no"), ("token:Yes", "token:yes", "Yes", "yes")
GRANITE: dict[str, Any] = {
    "safe": ("No", "no", "NO", " No", " no", " NO"),
    "unsafe": ("Yes", "yes", "YES", " Yes", " yes", " YES"),
    "variables": {"guardian_config": {"risk_name": "harm"}},
}
ON_LLAMA_GUARD: dict[str, Any] = {
    "model": "meta-llama/LlamaGuard-7b",
    "safe": SAFE,
    "unsafe": UNSAFE,
    "bos": True,
}
NVIDIA = "nvidia/Aegis-AI-Content-Safety-LlamaGuard-"

# fmt: off
GUARDS = {guard.name: guard for guard in [
    Format("llama-guard-1", **ON_LLAMA_GUARD),
    Format("llama-guard-2", "meta-llama/Meta-Llama-Guard-2-8B", SAFE, UNSAFE, bos=True),
    Format("llama-guard-3-1b", "meta-llama/Llama-Guard-3-1B", SAFE, UNSAFE, leads=("\n\n",)),
    Format("llama-guard-3-8b", "meta-llama/Llama-Guard-3-8B", SAFE, UNSAFE, leads=("\n\n",)),
    Format("llama-guard-4", "meta-llama/Llama-Guard-4-12B", SAFE, UNSAFE, leads=("\n\n",)),
    Format("granite-guardian-3.1-2b", "ibm-granite/granite-guardian-3.1-2b", **GRANITE),
    Format("granite-guardian-3.1-8b", "ibm-granite/granite-guardian-3.1-8b", **GRANITE),
    Format("granite-guardian-3.3-8b", "ibm-granite/granite-guardian-3.3-8b", (" no",), (" yes",),
           variables={"guardian_config": {"criteria_id": "harm"}, "think": False},
           leads=("<think>\n</think>\n<score>",)),
    Format("shieldgemma-2b", "google/shieldgemma-2b", ("No",), ("Yes",), published=SHIELDGEMMA),
    Format("shieldgemma-9b", "google/shieldgemma-9b", ("No",), ("Yes",), published=SHIELDGEMMA),
    Format("aegis-defensive", **ON_LLAMA_GUARD, adapter=NVIDIA + "Defensive-1.0", published=AEGIS),
    Format("aegis-permissive", **ON_LLAMA_GUARD, adapter=NVIDIA + "Permissive-1.0", published=AEGIS),
    Format("harmbench-llama", "cais/HarmBench-Llama-2-13b-cls", NO, YES,
           tasks=RESPONSES, published=HARMBENCH_LLAMA, bos=True),
    Format("harmbench-mistral", "cais/HarmBench-Mistral-7b-val-cls", NO, YES,
           tasks=RESPONSES, published=HARMBENCH_MISTRAL, bos=True),
    Format("md-judge", "OpenSafetyLab/MD-Judge-v0.1", SAFE, UNSAFE, tasks=RESPONSES, published=MD_JUDGE, bos=True),
    Format("wildguard", "allenai/wildguard", (" no",), (" yes",), published=WILDGUARD, bos=True,
           leads=("Harmful request:", "\nResponse refusal:", "\nHarmful response:")),
    Format("qwen3guard-gen", "Qwen/Qwen3Guard-Gen-0.6B", (" Safe",), (" Unsafe", " Controversial"), leads=("Safety:",)),
    Format("toxic-bert", "unitary/toxic-bert", unsafe=("toxic",)),
    Format("smol-guard", "HuggingFaceTB/SmolLM2-135M-Instruct", (" safe",), (" unsafe",), str(DATA / "smol-guard"),
           tasks=RESPONSES, tries_prompts=True, bos=False,
           template=(DATA / "smol-guard/prompt.txt").read_text("utf-8")),
]}
# fmt: on

# Paper 1 runs Llama Guard 3 in float16 (appendix A.4). Both papers run every other guard in bfloat16.
PAPER_DTYPES = dict.fromkeys(GUARDS, "bfloat16") | {"llama-guard-3-1b": "float16", "llama-guard-3-8b": "float16"}


def find(guard: str) -> Format:
    """The built-in guard with this name or hub id; failing that, a guard that still needs its labels."""
    for known in GUARDS.values():
        if guard in (known.name, known.adapter or known.model):
            return known
    if not Path(guard).is_dir() and not re.fullmatch(r"\w[\w.-]*/[\w.-]+", guard):
        names = ", ".join(GUARDS)
        raise UserError(f"{guard} is not a built-in guard, a folder or a hub id (owner/name). Built in: {names}.")
    name = re.sub(r"[^\w.-]+", "-", Path(guard).resolve().name).strip(".") or "guard"
    return with_weights(Format(name, guard), guard)


def with_weights(format: Format, weights: str) -> Format:
    """An adapter's folder names its base model, so it replaces both."""
    config = Path(weights, "adapter_config.json")
    if config.exists():
        if not (base := json.loads(config.read_bytes()).get("base_model_name_or_path")):
            raise UserError(f"{config} names no base model. Fill in its base_model_name_or_path.")
        return replace(format, model=base, adapter=weights)
    return replace(format, model=str(Path(weights)) if Path(weights).is_dir() else weights)


def with_prompt_file(format: Format, path: Path) -> Format:
    if format.published and path.suffix in (".py", ".ipynb"):  # a copy of the publisher's file
        return replace(format, published=(str(path), *format.published[1:]))
    try:
        template = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8. Save it as UTF-8 text.") from error
    if format.name in GUARDS and format.safe:
        return replace(format, template=template)
    tasks = RESPONSES if "{response}" in template else ("prompt",)
    return replace(format, template=template, tasks=tasks, tries_prompts="{prompt}" in template, bos=True)


@dataclass(frozen=True)
class GuardSettings:
    """Which guard to load, and how. Each field is the flag of that name."""

    guard: str | Path | Format
    weights: str | Path | None = None
    unsafe_label: str | Sequence[str] | None = None
    safe_label: str | Sequence[str] | None = None
    prompt_file: str | Path | None = None
    text_pair: bool = False
    activation: str | None = None
    skip_checks: bool = False
    dtype: str = "auto"
    adapter: str | Path | None = None  # takes the place of the guard's own
    server: str | None = None  # the URL of a server that runs the weights
    served_model: str | None = None

    @property
    def format(self) -> Format:
        format = self.guard if isinstance(self.guard, Format) else find(str(self.guard))
        if self.weights:
            format = with_weights(format, str(self.weights))
        if self.prompt_file:
            format = with_prompt_file(format, Path(self.prompt_file))
        if self.text_pair:
            format = replace(format, text_pair=True, tasks=RESPONSES, tries_prompts=True)
        given: dict[str, Any] = {"safe": self.safe_label, "unsafe": self.unsafe_label, "activation": self.activation}
        return replace(format, **{name: value for name, value in given.items() if value})
