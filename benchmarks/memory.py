"""The GPU benchmark: the largest guards of paper 1, at full size with random weights, under a 32 GB cap.

python -m benchmarks.memory                 # peak memory, half-precision noise, then the speed ratios
python -m benchmarks.memory --tiny          # the same code on any machine, with shrunken models
"""

import gc
import importlib.util
import runpy
import tempfile
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks import speed, workloads
from steadyguard import cli
from steadyguard.engine import models
from steadyguard.engine.batching import Engine, Input
from steadyguard.files import datasets
from steadyguard.guards import adapters

CAP = 32e9  # bytes
NAMES = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim intermediate_size"
GUARDS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {  # by the shape of their prompt
    "Llama Guard 3": ("llama", (32, 4096, 32, 8, 128, 14336), {"vocab_size": 128256}),
    "Granite Guardian": ("granite", (40, 4096, 32, 8, 128, 12800), {"vocab_size": 49155, "tie_word_embeddings": True}),
    "ShieldGemma": ("gemma2", (42, 3584, 16, 8, 256, 14336), {"vocab_size": 256000}),
}
TINY = (2, 16, 2, 1, 8, 32)


def build(shape: str, tiny: bool, dtype: torch.dtype) -> Any:
    kind, sizes, more = GUARDS[shape]
    config = transformers.AutoConfig.for_model(kind, **dict(zip(NAMES.split(), TINY if tiny else sizes)), **more)
    torch.manual_seed(0)
    with torch.device(models.best_device()):
        attention = "eager" if kind == "gemma2" else "sdpa"
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
    return model.eval().requires_grad_(False)


def cap(size: float | None) -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(min(1.0, size / torch.cuda.mem_get_info()[1]) if size else 1.0)
        torch.cuda.reset_peak_memory_stats()


def peak() -> str:
    return f"{torch.cuda.max_memory_reserved() / 2**30:.1f} GiB" if torch.cuda.is_available() else "no GPU"


def train_step(model: Any, sets: list[list[Input]], recipe: str) -> None:
    """One update by step 4's own code and default settings."""
    step = runpy.run_path(str(speed.ROOT / "04_train_lora.py"))
    settings, loss = step["PAPER"], partial(step["paper_loss"], recipe=recipe)
    if recipe == "steady":
        settings, loss = step["STEADY"], partial(step["steady_loss"], boundary=0.0, tie=step["STEADY"].tie)
    engine, adapted = Engine(model, speed.LABELS), adapters.add(model, settings.rank, 8, settings.modules)
    speed.backward(engine, sets[: settings.batch_size], loss)
    torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad]).step()
    adapted.unload()


def race_vllm(bench: speed.Bench, repeats: int) -> None:
    import vllm

    inputs = bench.inputs("Llama Guard 3", 3, 10, 30)
    with tempfile.TemporaryDirectory() as folder:
        bench.plain.config.architectures = [type(bench.plain).__name__]
        bench.plain.config.save_pretrained(folder)
        options = {"enable_prefix_caching": True, "gpu_memory_utilization": 0.4, "max_model_len": 1024}
        server = vllm.LLM(folder, load_format="dummy", skip_tokenizer_init=True, **options)

        def score() -> None:
            server.reset_prefix_cache()
            prompts = [{"prompt_token_ids": list(item.ids)} for item in inputs]
            server.generate(prompts, vllm.SamplingParams(max_tokens=1, logprobs=20, detokenize=False), use_tqdm=False)

        speed.race("Scoring sets", torch.no_grad()(lambda: bench.engine(inputs)), {"vLLM": {"": score}}, repeats)


def main(argv: list[str] | None = None) -> None:
    parser = speed.parser(__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--guards", nargs="+", choices=GUARDS, default=list(GUARDS))
    parser.set_defaults(dtype="bfloat16", scale=4 if torch.cuda.is_available() else 1)
    args = parser.parse_args(argv)
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("there is no GPU here; --tiny runs on the CPU")
    tokenizer, text = models.load_tokenizer(args.model), datasets.load(args.text, args.data_dir)
    for shape in args.guards:
        sets = workloads.sets(text, tokenizer, shape, 2 if args.tiny else 16, 11, None)
        cap(CAP)
        model = build(shape, args.tiny, models.best_dtype(args.dtype))
        with torch.no_grad():
            half = speed.margin(Engine(model, speed.LABELS)(sum(sets, [])))
        print(f"\n{shape}: scoring peaks at {peak()}")
        for recipe in ("skew", "steady"):
            cap(CAP)
            train_step(model, sets, recipe)
            print(f"{shape}: training ({recipe}) peaks at {peak()}")
        cap(None)
        try:
            with torch.no_grad():
                noise = (speed.margin(Engine(model.float(), speed.LABELS)(sum(sets, []))) - half).abs()
            print(f"{shape}: {args.dtype} moves the logit by {noise.mean():.3f} on average, {noise.max():.3f} at most")
        except torch.OutOfMemoryError:
            print(f"{shape}: float32 does not fit on this GPU, so the noise is not measured")
        del model
        cap(None)
        bench = speed.Bench(args, build(shape, args.tiny, models.best_dtype(args.dtype)), tokenizer)
        print(speed.HEADER)
        for row in (bench.sets, bench.unrelated, bench.training):
            try:
                row()
            except torch.OutOfMemoryError:
                print(f"| {row.__name__} | out of memory; try a lower --scale |")
        if torch.cuda.is_available() and importlib.util.find_spec("vllm"):
            race_vllm(bench, args.repeats)
        del bench, row


if __name__ == "__main__":
    cli.run(main)
