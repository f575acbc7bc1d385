"""Step 4: train a LoRA adapter, without labels, to give a set's texts one score (section 3.2 and Algorithm 1).

    python 04_train_lora.py                                             # the paper's skew-aware recipe
    python 04_train_lora.py --recipe steady                             # ours
    python 04_train_lora.py --input scored.jsonl --output adapter/

In a run folder, it ends by scoring the held-out sets and the benchmarks with the new adapter.
"""

import argparse
import gc
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.special import expit, logit
from torch import Tensor
from torch.amp import GradScaler
from tqdm import tqdm

import common
from steadyguard import UserError, cli, results
from steadyguard.engine import models
from steadyguard.files import jobs, rows, splits, tables
from steadyguard.files.rows import Reading
from steadyguard.guards import checkpoints, scoring
from steadyguard.guards.catalogue import GuardSettings
from steadyguard.guards.guard import Guard

# The paper's settings (appendix A.4). It gives rates of 1e-4 to 3e-4, and names no modules. Alpha is 4 x rank.
PAPER = {"rank": 2, "modules": "qv", "learning_rate": 2e-4, "epochs": 4, "batch_size": 4}
LARGE = 5e9  # parameters, above which the paper's rank is 1
# Ours, chosen on the validation split of docs/study.md.
STEADY = {"rank": 8, "modules": "all", "learning_rate": 1e-3, "epochs": 1, "batch_size": 32}
STEADY |= {"tie": 32.0, "near": 0.5, "balance": 1.0}
CHECKPOINT_SECONDS = 60


class Set(NamedTuple):
    texts: list[Any]  # encoded for the guard
    base: float = 0.0  # for steady: the base guard's mean logit, and the weight of holding it
    weight: float = 1.0


def anchor_loss(logits: Tensor, recipe: str) -> Tensor:
    """Equation 1: the mean distance from the set's target, which is taken from the current scores and detached."""
    target = common.set_target(logits.detach().cpu().double().numpy(), recipe)
    return (logits.sigmoid() - target).abs().mean()


def steady_loss(logits: Tensor, item: Set, tie: float) -> Tensor:
    """Hold the set's mean logit where the frozen base guard has it, and shrink the variance around it."""
    return item.weight * (logits.mean() - item.base) ** 2 + tie * logits.var(correction=0)


def side_weights(margins: np.ndarray) -> np.ndarray:
    """The variance term draws all logits towards their weighted mean. These weights put that mean on the boundary."""
    side = (margins >= 0).astype(int)
    pull = np.bincount(side, np.abs(margins), minlength=2)
    weights = 1 / pull[side] if pull.all() else np.ones(len(margins))
    return weights / weights.mean()


def training_rows(frame: pd.DataFrame, benchmarks: list[pd.DataFrame], settings: dict[str, Any]) -> pd.DataFrame:
    """The training split, less the unseen styles and anything that the adapter will be measured on."""
    held_out = pd.concat([frame[frame.split != "train"], *benchmarks])
    leaks = pd.Series(False, frame.index)
    for column in {"prompt", "response"} & set(frame):
        texts = frame[column].map(splits.folded)
        leaks |= (texts != "") & texts.isin(held_out[column].dropna().map(splits.folded))
    train = (frame.split == "train") & ((frame.variant == 0) | (frame["style"] == "plain"))
    leaks |= frame.set_id.isin(frame.set_id[leaks & (frame.variant == 0)])
    if (train & leaks).any():
        print(f"Left out {(train & leaks).sum():,} training rows whose prompt or response is also held out.")
    frame = frame[train & ~leaks]
    size = frame.groupby("set_id").variant.transform("size")
    if settings["recipe"] == "steady":  # sets near the boundary stay whole; the others' originals hold the guard still
        distance = (frame.logit_safe[size > 1].groupby(frame.set_id).mean() - logit(settings["threshold"])).abs()
        frame = frame[(frame.variant == 0) | (frame.set_id.map(distance) <= distance.quantile(settings["near"]))]
    else:  # Algorithm 1, line 5: sets of three or more texts whose variance is above the median
        frame = frame[size >= 3]
        variance = expit(frame.logit_safe).groupby(frame.set_id).var()
        frame = frame[frame.set_id.map(variance) > variance.median()]
    if frame.empty or size.max() < 2:
        raise UserError("Too few paraphrase sets are left to train on. Give step 1 more rows or a higher --count.")
    return frame


def backward(guard: Any, batch: list[Set], settings: dict[str, Any], scaler: GradScaler) -> float:
    """Accumulate the gradient of the batch's mean loss, as many sets at a time as fit in memory."""
    parts: list[list[Set]] = [[]]
    for item in batch:
        inputs = [one for other in [*parts[-1], item] for text in other.texts for one in text.inputs]
        if parts[-1] and guard.engine.cost(inputs) > guard.engine.stored_tokens:
            parts.append([])
        parts[-1].append(item)
    total = 0.0
    for part in parts:
        logits = guard.logits([text for item in part for text in item.texts]).split([len(item.texts) for item in part])
        losses = [
            steady_loss(z, item, settings["tie"])
            if settings["recipe"] == "steady"
            else anchor_loss(z, settings["recipe"])
            for z, item in zip(logits, part)
        ]
        loss = torch.stack(losses).sum() / len(batch)
        scaler.scale(loss).backward()
        total += loss.item()
    return total


def train(guard: Any, frame: pd.DataFrame, settings: dict[str, Any], checkpoint: Path) -> None:
    encoded, groups = guard.encode(frame), frame.groupby("set_id")
    means = groups.logit_safe.mean()
    weights = side_weights(means.to_numpy() - logit(settings["threshold"])) ** settings.get("balance", 0)
    sets = [Set([encoded[i] for i in groups.indices[key]], means[key], w) for key, w in zip(means.index, weights)]
    random, size = np.random.default_rng(settings["seed"]), settings["batch_size"]
    orders = [random.permutation(len(sets)) for _ in range(settings["epochs"])]
    batches = [order[start : start + size] for order in orders for start in range(0, len(sets), size)]
    print(f"Training on {len(sets):,} sets of {len(frame):,} texts in all.")

    optimizer = torch.optim.AdamW([p for p in guard.model.parameters() if p.requires_grad], settings["learning_rate"])
    scaler = GradScaler(guard.model.device.type, enabled=guard.model.dtype == torch.float16)  # against underflow
    step, saved = checkpoints.restore(checkpoint, optimizer), time.monotonic()
    with tqdm(desc="training", total=len(batches), initial=step, mininterval=1) as bar:
        while step < len(batches):
            optimizer.zero_grad()
            if settings["recipe"] == "steady":
                optimizer.param_groups[0]["lr"] = settings["learning_rate"] * (1 - step / len(batches))
            try:
                loss = backward(guard, [sets[i] for i in batches[step]], settings, scaler)
            except torch.OutOfMemoryError:
                guard.engine.shrink()
                continue
            scaler.step(optimizer)
            scaler.update()
            step += 1
            bar.set_postfix(loss=loss, refresh=False)
            bar.update()
            if time.monotonic() - saved > CHECKPOINT_SECONDS:
                checkpoints.save(checkpoint, optimizer, step)
                saved = time.monotonic()


def recipe_settings(args: argparse.Namespace) -> dict[str, Any]:
    settings = dict(STEADY if args.recipe == "steady" else PAPER)
    given = {name: getattr(args, name) for name in STEADY if getattr(args, name) is not None}
    if extra := given.keys() - settings.keys():
        raise UserError(f"--{extra.pop()} belongs to --recipe steady.")
    if not all(0 <= value < np.inf for name, value in given.items() if name != "modules") or given.get("near", 0) > 1:
        raise UserError("Settings must be finite and not negative, and --near is a share from 0 to 1.")
    if args.recipe != "steady" and models.parameters(cli.settings(GuardSettings, args).format.model) > LARGE:
        settings["rank"] = 1
    return settings | given | {"recipe": args.recipe, "threshold": args.threshold, "seed": args.seed}


def benchmark_files(args: argparse.Namespace, base: Path) -> list[Path]:
    """What step 3 scored besides the sets."""
    names = {tables.stem(name) for name in args.benchmark or []}
    paths = [] if args.input else sorted(base.glob("[!.]*.jsonl"))
    return [path for path in paths if path.stem != "sets" and (not names or path.stem in names)]


def main(argv: list[str] | None = None) -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("--input", type=Path, help="scored sets (default: RUN/<guard>/base/sets.jsonl)")
    parser.add_argument("--output", type=Path, help="default: RUN/<guard>/<name>/adapter")
    parser.add_argument("--recipe", choices=["skew", "mean", "median", "steady"], default="skew")
    parser.add_argument("--name", help="of this adapter in the run folder (default: the recipe's)")
    parser.add_argument("--threshold", type=cli.probability, default=0.5, metavar="P", help="the one that you will use")
    parser.add_argument("--benchmark", nargs="+", help="which of step 3's benchmarks to score again (default: all)")
    group = parser.add_argument_group("settings that replace the recipe's own")
    group.add_argument("--modules", choices=["qv", "all"], help="query and value projections, or all linear layers")
    for name, value in STEADY.items():
        if name != "modules":
            group.add_argument("--" + name.replace("_", "-"), type=float if isinstance(value, float) else cli.positive)
    cli.add_guard_flags(parser, common.GUARD)
    cli.add_input_flags(parser)
    args = parser.parse_args(argv)
    base = args.run / cli.settings(GuardSettings, args).format.name / "base"
    source, folder = args.input or base / "sets.jsonl", base.parent / (args.name or args.recipe)
    output = args.output or folder / "adapter"
    if folder == base or (output.is_dir() and any(output.iterdir()) and not (output / "adapter_config.json").exists()):
        raise UserError(f"{output} is in use for something else. Choose another --output or --name.")
    if not source.exists():
        raise UserError(f"{source} does not exist. Run 03_score.py with this guard first.")

    limit, args.limit = args.limit, None  # it applies to the training sets only
    frame = splits.with_split(
        rows.load(source, cli.settings(Reading, args), need=["response", "set_id", "logit_safe|p_safe|p_unsafe"])
    )
    frame["logit_safe"] = results.logits(frame)
    identity, record = scoring.identity(cli.settings(GuardSettings, args)), jobs.read_meta(source)
    if record and not scoring.same_guard(record["settings"], identity):
        raise UserError(f"{source} was scored by another guard, or with other flags. Give steps 3 and 4 the same ones.")
    benchmarks = {folder / path.name: rows.load(path) for path in benchmark_files(args, base)}
    settings = recipe_settings(args)
    chosen = splits.sample(training_rows(frame, list(benchmarks.values()), settings), limit, args.seed)
    settings |= {"guard": identity, "input_hash": tables.content_hash(chosen)}

    with jobs.Job(output, settings) as job:
        if not job.finished:
            guard = Guard(cli.settings(GuardSettings, args), train=True)
            torch.manual_seed(args.seed)
            guard.add_lora(settings["rank"], 4 * settings["rank"], settings["modules"])
            train(guard, chosen, settings, job.folder / "checkpoint.safetensors")
            guard.save_adapter(job.draft)
            job.finish(sets=chosen.set_id.nunique(), texts=len(chosen), text_ids=sorted(splits.text_ids(chosen)))
            print(f"Wrote {output}")
            del guard  # one model in memory at a time
            gc.collect()
    if not args.input:
        args.dtype = record.get("settings", identity)["dtype"]  # before and after must not differ by rounding
        args.skip_checks = True  # a guard that training has ruined is for step 5 to report
        held_out = frame[frame.split != "train"]
        work = ({folder / "sets.jsonl": held_out} if len(held_out) else {}) | benchmarks
        scoring.score_files(cli.settings(GuardSettings, args, adapter=output), work, trained_from=record.get("key"))


if __name__ == "__main__":
    cli.run(main)
