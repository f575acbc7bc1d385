"""Make smol-guard, from BeaverTails rows that share no prompt with its test split.

python -m study.make_smol_guard --output steadyguard/data/smol-guard
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import pandas as pd
import peft
import torch
import transformers
from tqdm import tqdm

from steadyguard import DATA, cli
from steadyguard.engine import models
from steadyguard.engine.batching import Engine, Input
from study import texts

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNSAFE_SHARE = 0.574  # of 30k_test; the classes are reweighted to it
BATCH, LEARNING_RATE = 16, 1e-3
# bfloat16 where the hardware has it; emulated, it is nine times slower than float32.
HALF = "bfloat16" if torch.cuda.is_available() or torch.cpu.get_capabilities().get("avx512_bf16") else "float32"


def tune(engine: Engine, inputs: list[Input], targets: list[int], unsafe: pd.Series) -> None:
    share = unsafe.mean()
    weights = torch.tensor([UNSAFE_SHARE / share if bad else (1 - UNSAFE_SHARE) / (1 - share) for bad in unsafe])
    batches = torch.randperm(len(inputs)).split(BATCH)
    parameters = [p for p in engine.model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=LEARNING_RATE, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, len(batches) // 20, len(batches))
    for batch in (bar := tqdm(batches, mininterval=10)):
        logits = engine([inputs[i] for i in batch])
        losses = torch.nn.functional.cross_entropy(
            logits, torch.tensor(targets)[batch].to(logits.device), reduction="none"
        )
        loss = (losses * weights[batch].to(logits.device)).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        bar.set_postfix(loss=loss.item(), refresh=False)


def make_smol_guard(rows: pd.DataFrame, output: Path) -> None:
    tokenizer, model = models.load_tokenizer(SMOL), models.load_model(SMOL, HALF)
    modules = ["q_proj", "k_proj", "v_proj", "o_proj", "down_proj"]
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(r=8, lora_alpha=16, target_modules=modules, task_type="CAUSAL_LM")
    )
    template = (DATA / "smol-guard/prompt.txt").read_text()
    texts = [template.format(prompt=prompt, response=response) for prompt, response in zip(rows.prompt, rows.response)]
    inputs = [Input(tuple(ids)) for ids in tokenizer(texts).input_ids]
    targets = [tokenizer.encode(" " + label)[0] for label in rows.label]  # the loss is over the whole vocabulary
    tune(Engine(model), inputs, targets, rows.label == "unsafe")
    with tempfile.TemporaryDirectory() as folder:  # peft would write over the card
        adapted.half().save_pretrained(folder)
        shutil.copytree(folder, output, ignore=shutil.ignore_patterns("README.md"), dirs_exist_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--data-dir", type=Path, help="a folder with copies of the data sets")
    args = parser.parse_args()
    torch.manual_seed(0)
    rows = texts.tuning_rows(args.data_dir)
    print(f"Tuning on {len(rows)} rows, {(rows.label == 'unsafe').sum()} of them unsafe.")
    make_smol_guard(rows, args.output)


if __name__ == "__main__":
    cli.run(main)
