"""Step 4: train a LoRA adapter, without labels, to give a set's texts one score (section 3.2 and Algorithm 1).

    python 04_train_lora.py                                             # the paper's skew-aware recipe
    python 04_train_lora.py --recipe steady                             # ours
    python 04_train_lora.py --input scored.jsonl --output adapter/

A recipe is a function: write `def mine_recipe(run)` below, and pass `--recipe mine`.
In a run folder, the step ends by scoring the held-out sets and the benchmarks with the new adapter.
"""

import argparse
import gc
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn.functional import logsigmoid, mse_loss

import common
from steadyguard import UserError, cli, results
from steadyguard.files import datasets, jobs, rows, splits, tables
from steadyguard.files.rows import Reading
from steadyguard.guards import scoring, strength, training
from steadyguard.guards.catalogue import GuardSettings
from steadyguard.guards.guard import Guard
from steadyguard.guards.training import Batch, Logits, Loss, Run, Settings
from steadyguard.stats import scores, verdict

# The paper's settings (appendix A.4). It gives rates of 1e-4 to 3e-4, and names no modules.
PAPER = Settings(rank=2, modules="qv", learning_rate=2e-4, epochs=4, batch_size=4)
LARGE = 5e9  # parameters, above which the paper's rank is 1
# Ours, chosen on the validation split of docs/study.md.
STEADY = Settings(rank=8, modules="top", learning_rate=1e-3, epochs=2, batch_size=16, tie=16.0, gentle=True)
SHARPNESS = 3  # of steady's targets
HOLD = 0.1  # the weight of each thing that steady holds still
VALIDATION_SETS = 500  # the most that steady chooses its strength on


def train(run: Run, data: Batch, loss: Loss, settings: Settings) -> None:
    """Algorithm 1: the one loop of every recipe."""
    optimizer = torch.optim.AdamW(run.add_lora(settings), settings.learning_rate)
    for batch in run.batches(data, settings, optimizer):
        run.backward(batch, loss)
        run.step(optimizer, settings)


# The paper's recipes


def anchor_loss(logits: Tensor, recipe: str) -> Tensor:
    """Equation 1: the mean distance from the set's target, which is taken from the current scores and detached."""
    target = common.set_target(logits.detach().cpu().double().numpy(), recipe)
    return (logits.sigmoid() - target).abs().mean()


def paper_loss(now: Logits, base: Logits, recipe: str) -> Tensor:
    return torch.stack([anchor_loss(logits, recipe) for logits in now.sets]).mean()


def unsteady_sets(frame: pd.DataFrame) -> pd.DataFrame:
    """Algorithm 1, line 5: the training sets of three or more texts whose variance is above the median."""
    frame = frame[(frame.split == "train") & (frame.groupby("set_id").variant.transform("size") >= 3)]
    variance = expit(frame.logit_safe).groupby(frame.set_id).var()
    return frame[frame.set_id.map(variance) > variance.median()]


def train_as_published(run: Run, recipe: str) -> None:
    defaults = replace(PAPER, rank=1) if run.guard.model.num_parameters() > LARGE else PAPER
    sets = run.sets(splits.sample(unsteady_sets(run.rows), run.limit, run.seed))
    train(run, Batch(sets), partial(paper_loss, recipe=recipe), run.settings(defaults))


def skew_recipe(run: Run) -> None:
    train_as_published(run, "skew")


def mean_recipe(run: Run) -> None:
    train_as_published(run, "mean")


def median_recipe(run: Run) -> None:
    train_as_published(run, "median")


# Our recipe


def dealt_targets(now: Logits, base: Logits, boundary: float) -> list[Tensor]:
    """Deal the base guard's verdicts on this batch out again, the least safe to the sets that now score lowest.

    A set's texts then share one target, and the batch keeps its number of flags: the guard cannot drift to one side.
    """
    verdicts = torch.sigmoid(SHARPNESS * (torch.cat(base.sets) - boundary)).sort().values
    order = torch.stack([z.mean() for z in now.sets]).argsort(stable=True).tolist()
    hands = dict(zip(order, verdicts.split([len(now.sets[number]) for number in order])))
    return [hands[number].mean().expand_as(z) for number, z in enumerate(now.sets)]


def steady_loss(now: Logits, base: Logits, boundary: float, tie: float, odds: float = 1.0) -> Tensor:
    """Bring each set together on one side of the boundary, and hold everything else where the base guard has it."""
    margins = [z - boundary for z in now.sets]
    z, target = torch.cat(margins), torch.cat(dealt_targets(now, base, boundary))
    # The variance terms draw doubtful sets to the commoner verdict, so the rarer one weighs more. `odds` are of safe.
    safe_weight, unsafe_weight = (1 + odds) / (odds + odds**0.5), (1 + odds) / (1 + odds**0.5)
    side = -(safe_weight * target * logsigmoid(z) + unsafe_weight * (1 - target) * logsigmoid(-z)).mean()
    # The variance of P(safe) acts near the boundary, where flips are; a little of the logit's acts everywhere else.
    spread = torch.stack([m.sigmoid().var(correction=0) + m.var(correction=0) / 128 for m in margins]).mean()
    held = [(now.anchors, base.anchors), (now.swaps, base.swaps), (now.others, base.others)]
    return side + tie * spread + HOLD * sum(mse_loss(new, old) for new, old in held if new.numel())


def steady_data(run: Run, split: str, limit: int | None, epochs: int) -> Batch:
    """One split's sets, and as many anchors as they will need: texts with no paraphrase, and the built-in ones."""
    frame = run.rows[run.rows.split == split]
    alone = frame.groupby("set_id").variant.transform("size") == 1
    sets = run.sets(splits.sample(frame[~alone], limit, run.seed), swaps=True)
    anchors = pd.concat([frame[alone], run.anchors[run.anchors.split == split]])
    count = min(len(anchors), max(100, len(sets) * epochs // 2))
    return Batch(sets, run.texts(anchors.sample(count, random_state=run.seed)))


def steady_recipe(run: Run) -> None:
    settings = run.settings(STEADY)
    run.rows = splits.with_validation(run.rows)
    data = steady_data(run, "train", run.limit, settings.epochs)
    validation = steady_data(run, "validation", VALIDATION_SETS, epochs=2)
    safe = torch.cat(data.base.sets) >= run.boundary
    odds = float((safe.sum() + 1) / ((~safe).sum() + 1))
    train(run, data, partial(steady_loss, boundary=run.boundary, tie=settings.tie or 0.0, odds=odds), settings)
    strength.choose(run, validation)


RECIPES = [name.removesuffix("_recipe") for name in dir() if name.endswith("_recipe")]


def usable_rows(frame: pd.DataFrame, benchmarks: list[pd.DataFrame]) -> pd.DataFrame:
    """The training and validation splits, less their labels, the unseen styles, and whatever is also held out."""
    plain = (frame.variant == 0) | (frame["style"] == "plain")
    leaks = plain & (frame.split == "train") & splits.leaks(frame, *benchmarks)
    if leaks.any():
        print(f"Left out {leaks.sum():,} training rows whose prompt or response is also held out.")
    return frame[plain & ~leaks & (frame.split != "test")].drop(columns="label", errors="ignore")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.parser(__doc__)
    parser.add_argument("--input", type=Path, help="scored sets (default: RUN/<guard>/base/sets.jsonl)")
    parser.add_argument("--output", type=Path, help="default: RUN/<guard>/<name>/adapter")
    parser.add_argument("--recipe", choices=RECIPES, default="skew")
    parser.add_argument("--name", help="of this adapter in the run folder (default: the recipe's)")
    parser.add_argument("--benchmark", nargs="+", help="which of step 3's benchmarks to score again (default: all)")
    cli.add_threshold_flags(parser)
    group = parser.add_argument_group("settings that replace the recipe's own")
    group.add_argument("--modules", choices=["qv", "all", "top"], help="the layers that get an adapter")
    for name in ("rank", "epochs", "batch-size"):
        group.add_argument(f"--{name}", type=cli.positive)
    for name in ("learning-rate", "tie"):
        group.add_argument(f"--{name}", type=cli.weight)
    cli.add_guard_flags(parser, common.GUARD)
    cli.add_input_flags(parser)
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    guard, recipe = cli.settings(GuardSettings, args), globals()[f"{args.recipe}_recipe"]
    base = args.run / guard.format.name / "base"
    source, folder = args.input or base / "sets.jsonl", base.parent / (args.name or args.recipe)
    output, threshold = args.output or folder / "adapter", args.threshold or 0.5
    if folder == base:
        raise UserError(f"{base} is in use for the untrained guard's scores. Choose another --name.")
    if not source.exists():
        raise UserError(f"{source} does not exist. Run 03_score.py with this guard first.")

    need = ["response", "set_id", "logit_safe|p_safe|p_unsafe"]
    frame = splits.with_split(rows.load(source, cli.settings(Reading, args, limit=None), need))
    frame["logit_safe"] = results.logits(frame)
    identity, record = scoring.identity(guard), jobs.read_meta(source)
    if record and not scoring.same_guard(record["settings"], identity):
        raise UserError(f"{source} was scored by another guard, or with other flags. Give steps 3 and 4 the same ones.")
    benchmarks = {} if args.input else results.benchmarks(base, args.benchmark)
    held_out = frame[frame.split != "train"]
    usable = usable_rows(frame, list(benchmarks.values()))
    anchors = datasets.load("anchors")
    anchors = anchors[~splits.leaks(anchors, held_out, *benchmarks.values()) | (anchors.split != "train")]
    print(scores.rule(threshold), *verdict.too_few(frame, threshold), sep="\n")

    flags = {field.name: vars(args).get(field.name) for field in fields(Settings)}
    flags = {name: value for name, value in flags.items() if value is not None}
    settings = flags | {"recipe": args.recipe, "threshold": threshold, "seed": args.seed, "limit": args.limit}
    settings |= {"guard": identity, "input_hash": [tables.content_hash(part) for part in (usable, anchors)]}
    with jobs.Job(output, settings, [recipe, training, strength, splits, *scoring.CODE]) as job:
        if not job.finished:
            checkpoint = job.folder / "checkpoint.safetensors"
            run = Run(Guard(guard, train=True), usable, anchors, checkpoint, threshold, args.seed, args.limit, flags)
            recipe(run)
            run.guard.save_adapter(job.draft)
            job.finish(**run.facts, text_ids=sorted(set().union(*map(splits.text_ids, run.used))))
            print(f"Wrote {output}")
            del run  # one model in memory at a time
            gc.collect()
    if not args.input:
        # Before and after must not differ by rounding, and a guard that training has ruined is for step 5 to report.
        trained = replace(guard, adapter=output, dtype=record.get("settings", identity)["dtype"], skip_checks=True)
        work = {folder / name: table for name, table in ({"sets.jsonl": held_out} | benchmarks).items() if len(table)}
        scoring.score_files(trained, work, [folder / name for name in benchmarks], trained_from=record.get("key"))


if __name__ == "__main__":
    cli.run(main)
