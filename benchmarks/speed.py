"""Time each kind of work against its alternatives: same model, inputs, dtype and threads; alternating repeats; medians.

    python -m benchmarks.speed                          # every row; llama.cpp too, if llama-server is on the PATH
    python -m benchmarks.speed --rows sets training
    python -m benchmarks.speed --rows profile           # where the engine's time goes

Each baseline is first run at several batch sizes, and keeps its fastest. "with oneDNN" gives a baseline this kit's
CPU matrix kernel, so that its ratio shows the gain from sharing alone.
"""

import argparse
import copy
import runpy
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd
import peft
import torch
import transformers
from torch import Tensor

from benchmarks import baselines, workloads
from steadyguard import cli
from steadyguard.engine import models
from steadyguard.engine.batching import Engine, Input
from steadyguard.files import datasets
from steadyguard.guards import training
from steadyguard.guards.guard import Encoded
from steadyguard.paraphrase.judges import Judge
from steadyguard.paraphrase.judging import CLEAR_NO, INSTRUCTION
from steadyguard.paraphrase.messages import request
from steadyguard.paraphrase.writer import Writer

ROOT = Path(__file__).parent.parent
LABELS = [100, 200]  # any two tokens
Work = Callable[[], Tensor | None]


def timed(work: Work) -> tuple[float, Tensor | None]:
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def race(title: str, ours: Work, others: dict[str, dict[str, Work]], repeats: int, note: str = "") -> float:
    """Print a row for each alternative, given as its settings to try, and return our time."""
    ours()
    seconds: dict[str, list[float]] = {"": []}
    works, results = {"": ours}, {}
    for name, settings in others.items():
        trials = {setting: timed(work) for setting, work in settings.items()}
        best = min(trials, key=lambda setting: trials[setting][0])
        name = f"{name} {best}".strip()
        works[name], seconds[name], results[name] = settings[best], [trials[best][0]], trials[best][1]
    for _ in range(repeats):
        for name, work in works.items():
            if len(seconds[name]) < repeats:  # a baseline's best trial counts as its first repeat
                elapsed, results[name] = timed(work)
                seconds[name].append(elapsed)
    mine, expected = statistics.median(seconds.pop("")), results[""]
    for name, times in seconds.items():
        theirs, result = statistics.median(times), results[name]
        gap = "" if expected is None or result is None else f"{(result.cpu() - expected.cpu()).abs().max():.0e}"
        print(f"| {title} | {name} | {mine:.2f} | {theirs:.2f} | {theirs / mine:.1f}x | {gap} | {note} |", flush=True)
    return mine


def margin(logits: Tensor) -> Tensor:
    return logits[:, 0] - logits[:, 1]


def backward(engine: Engine, sets: list[list[Input]], loss: training.Loss) -> None:
    """Step 4's own backward pass, on token ids."""
    guard = SimpleNamespace(engine=engine, outputs=lambda texts: margin(engine([t.inputs[0] for t in texts]))[:, None])
    base = torch.zeros(1, device=engine.model.device)
    batch = [training.Set([training.Text(Encoded((item,)), base) for item in items]) for items in sets]
    training.backward(guard, training.Batch(batch), loss, torch.amp.GradScaler(enabled=False))


class Bench:
    def __init__(self, args: argparse.Namespace, plain: Any, tokenizer: Any) -> None:
        """`plain` is the model as transformers runs it. Its copies share its weights."""
        self.args, self.plain, self.tokenizer = args, plain.eval().requires_grad_(False), tokenizer
        self.text = datasets.load(args.text, args.data_dir)
        self.engine, self.onednn = Engine(self.twin(), LABELS), models.use_onednn(self.twin())
        self.sizes = [size * args.scale for size in (2, 4, 16)]

    def twin(self) -> Any:
        return copy.deepcopy(self.plain, {id(weight): weight for weight in self.plain.parameters()})

    def inputs(self, shape: str, count: int, size: int, words: int | None) -> list[Input]:
        return sum(workloads.sets(self.text, self.tokenizer, shape, count * self.args.scale, size, words), [])

    def padded(self, work: Callable[..., Any], model: Any, sizes: list[int] | None = None) -> dict[str, Work]:
        return {f"(batch {size})": partial(work, model, size) for size in sizes or self.sizes}

    @torch.no_grad()
    def score(self, title: str, inputs: list[Input], sizes: list[int], **more: dict[str, Work]) -> float:
        def forward(model: Any, size: int) -> Tensor:
            return margin(baselines.forward(model, inputs, LABELS, size))

        others = {"padded": self.padded(forward, self.plain, sizes)} | more
        if self.plain.device.type == "cpu" and len(sizes) > 1:
            others["padded with oneDNN"] = self.padded(forward, self.onednn, sizes[:2])
        sharing = f"{sum(len(item.ids) for item in inputs) / self.engine.cost(inputs):.1f}"
        return race(title, lambda: margin(self.engine(inputs)), others, self.args.repeats, sharing)

    def sets(self) -> None:
        inputs = self.inputs("Llama Guard 3", 3, 10, 30)
        more: dict[str, dict[str, Work]] = {
            "generate": {"": lambda: margin(baselines.generate_each(self.plain, inputs, LABELS))}
        }
        with ExitStack() as stack:
            if shutil.which("llama-server") and self.plain.device.type == "cpu" and self.plain.name_or_path:
                more["llama.cpp"] = self.llama_cpp(inputs, stack)
            seconds = self.score("Scoring sets", inputs, self.sizes, **more)
        layers = [layer for layer in self.engine.model.base_model.modules() if isinstance(layer, torch.nn.Linear)]
        skipped = sum(weight.numel() for weight in self.plain.base_model.layers[-1].mlp.parameters())
        rate = 2 * (sum(layer.weight.numel() for layer in layers) - skipped) * self.engine.cost(inputs) / seconds / 1e9
        widest = max(layers, key=lambda layer: layer.out_features)
        x = widest.weight.new_ones(self.engine.budget, widest.in_features)
        peak = (
            2 * widest.weight.numel() * len(x) / statistics.median(timed(lambda: widest(x))[0] for _ in range(50)) / 1e9
        )
        print(f"| Matrix products, GFLOP/s | a bare product | {rate:.0f} | {peak:.0f} | {rate / peak:.0%} | | |")

    @torch.no_grad()
    def profile(self) -> None:
        """Where the engine's time goes when it scores sets."""
        inputs = self.inputs("Llama Guard 3", 3, 10, 30)
        self.engine(inputs)
        with torch.profiler.profile() as recorded:
            seconds = timed(lambda: self.engine(inputs))[0]
        for event in sorted(recorded.key_averages(), key=lambda event: -event.self_cpu_time_total)[:8]:
            print(f"{event.self_cpu_time_total / 1e6 / seconds:4.0%}  {event.key}")

    def llama_cpp(self, inputs: list[Input], stack: ExitStack) -> dict[str, Work]:
        from benchmarks import llama_server

        weights = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "model.gguf"
        llama_server.write_gguf(self.plain, self.tokenizer, weights)
        ask = {"n_predict": 1, "n_probs": 2, "post_sampling_probs": True, "cache_prompt": True, "temperature": 1.0}
        ask |= {"samplers": ["top_k"], "top_k": 2, "logit_bias": [[label, 100] for label in LABELS]}  # type: ignore[dict-item]

        def score(url: str) -> Tensor:
            replies = [llama_server.call(f"{url}/completion", ask | {"prompt": item.ids}) for item in inputs]
            tops = [{p["id"]: p["prob"] for p in r["completion_probabilities"][0]["top_probs"]} for r in replies]
            return margin(torch.tensor([[top[label] for label in LABELS] for top in tops]).log())

        # --cache-ram 0 keeps the prefix cache but stops a repeat from finding whole texts of the one before.
        fixed = f"--threads {torch.get_num_threads()} --parallel 1 --ctx-size 1024 --cache-ram 0 -ctk f32 -ctv f32 -fa"
        urls = {
            flash: stack.enter_context(llama_server.serve(weights, *fixed.split(), flash)) for flash in ("on", "off")
        }
        return {f"(flash attention {flash})": partial(score, url) for flash, url in urls.items()}

    def unrelated(self) -> None:
        self.score("Scoring unrelated rows", self.inputs("Llama Guard 3", 16, 1, 30), self.sizes[:2])

    def long(self) -> None:
        for shape, count, size in zip(workloads.SHAPES, (2, 2, 1, 1), (6, 6, 4, 6)):
            self.score(f"Scoring full-length sets, {shape}", self.inputs(shape, count, size, None), self.sizes[:1])

    def training(self) -> None:
        inputs, size = self.inputs("Llama Guard 3", 2, 8, 30), 8

        def adapted(model: Any) -> Any:
            torch.manual_seed(0)
            peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=8, target_modules=["q_proj", "v_proj"]))
            return model

        def gradient(model: Any) -> Tensor:
            """Scaled to a largest entry of 1, and then cleared."""
            values = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])
            model.zero_grad()
            return values / values.abs().max()

        def epoch(model: Any, sets_at_once: int) -> Tensor:
            for start in range(0, len(inputs), sets_at_once * size):
                part = inputs[start : start + sets_at_once * size]
                p = margin(baselines.forward(model, part, LABELS, size // 2 * sets_at_once)).sigmoid().view(-1, size)
                (p - p.detach().mean(1, keepdim=True)).abs().mean(1).sum().backward()
            return gradient(model)

        def ours() -> Tensor:
            """Step 4's own function, on the same loss."""
            sets = [inputs[start : start + size] for start in range(0, len(inputs), size)]
            backward(engine, sets, partial(step["paper_loss"], recipe="mean"))
            return gradient(engine.model)

        step = runpy.run_path(str(ROOT / "04_train_lora.py"))
        engine = Engine(adapted(self.twin()), LABELS)
        plain, onednn = adapted(self.twin()), adapted(models.use_onednn(self.twin()))
        others: dict[str, dict[str, Work]] = {"padded": {f"(batch {4 * n})": partial(epoch, plain, n) for n in (1, 2)}}
        if self.plain.device.type == "cpu":
            others["padded with oneDNN"] = {"(batch 4)": partial(epoch, onednn, 1)}
        sharing = f"{sum(len(item.ids) for item in inputs) / engine.cost(inputs):.1f}"
        race("A LoRA epoch", ours, others, self.args.repeats, sharing)

    def short_responses(self, count: int) -> pd.Series:
        short = self.text.response[self.text.response.str.split().str.len().between(4, 30)]
        return short[~short.str.contains('"')].sample(count * self.args.scale, random_state=0)

    def sampling(self) -> None:
        messages = [request(text, "plain") for text in self.short_responses(8)]
        writer = Writer(self.args.model, self.args.dtype, 0.9, seed=0)
        texts = [writer.template.replace("{message}", message.text) + '"' for message in messages]
        inputs = [Input(tuple(ids)) for ids in self.tokenizer(texts, add_special_tokens=False).input_ids]
        limits, stops = [message.limit for message in messages], writer.stops[1].nonzero()[:, 0].tolist()

        def ours() -> None:
            list(writer.answer(messages, 10))

        def generate(model: Any, size: int) -> None:
            torch.manual_seed(0)
            baselines.generate_many(model, inputs, limits, stops, 10, size)

        others = {"generate": self.padded(generate, self.plain, self.sizes[:2])}
        race("Sampling 10 paraphrases", ours, others, self.args.repeats)

    @torch.no_grad()
    def judging(self) -> None:
        writer = Writer(self.args.model, self.args.dtype, 0.9, seed=0)
        asked = {request(text, "plain"): text for text in self.short_responses(16)}
        replies = {key: texts for batch in writer.answer(list(asked), 10) for key, texts in batch.items()}
        pairs = sorted({(text, r.text) for m, text in asked.items() for r in replies[m.key] if r.whole and r.text})
        for title, name, some in [("yes/no", self.args.model, pairs[:32]), ("entailment", self.args.entailment, pairs)]:
            judge = Judge(name, self.args.dtype, INSTRUCTION, CLEAR_NO)
            plain = self.plain
            if judge.entailment:
                plain = type(judge.engine.model).from_pretrained(name, dtype=plain.dtype).to(plain.device)

            def ours(judge: Judge = judge, some: list[tuple[str, str]] = some) -> Tensor:
                found = {pair: p for batch in judge.judge(some) for pair, p in batch.items()}
                return torch.tensor([found[pair] for pair in some]).clamp(min=judge.clear_no * judge.entailment)

            def padded(model: Any, size: int, judge: Judge = judge, some: list[tuple[str, str]] = some) -> Tensor:
                inputs = judge.encode(some + [(b, a) for a, b in some] * judge.entailment)
                shares = baselines.forward(model, inputs, list(judge.engine.labels or []), size).softmax(-1)
                return shares[:, judge.yes].view(-1, len(some)).amin(0).clamp(min=judge.clear_no * judge.entailment)

            race(f"Judging, {title}", ours, {"padded": self.padded(padded, plain, [8, 32])}, self.args.repeats)


ROWS = ["sets", "unrelated", "long", "training", "sampling", "judging"]
HEADER = (
    "| Work | Against | Ours, s | Theirs, s | Ratio | Largest difference | Total / distinct tokens |\n"
    "| --- | --- | --- | --- | --- | --- | --- |"
)


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", default="beavertails", help="a data set of prompts and responses")
    parser.add_argument("--data-dir", type=Path, help="a folder with copies of the data sets")
    parser.add_argument("--repeats", type=cli.positive, default=3)
    parser.add_argument("--scale", type=cli.positive, default=1, help="multiplies workloads and batch sizes")
    cli.add_dtype_flag(parser)
    return parser


def main(argv: list[str] | None = None) -> None:
    flags = parser(__doc__)
    flags.add_argument("--rows", nargs="+", choices=[*ROWS, "profile"], default=ROWS)
    flags.add_argument("--entailment", default="cross-encoder/nli-MiniLM2-L6-H768")
    args = flags.parse_args(argv)
    plain = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=models.best_dtype(args.dtype))
    bench = Bench(args, plain.to(models.best_device()), models.load_tokenizer(args.model))
    print(f"{args.model}, {plain.dtype}, {plain.device}, {torch.get_num_threads()} threads\n\n{HEADER}")
    for row in args.rows:
        getattr(bench, row)()


if __name__ == "__main__":
    cli.run(main)
