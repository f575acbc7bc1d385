"""Weaken a trained adapter until it does no harm on the validation split. No label is read."""

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from steadyguard import UserError
from steadyguard.guards.training import Batch, Logits, Run

STRENGTHS = (1.0, 0.75, 0.5, 0.25)  # multiples of the trained change in the weights
TOLERATED, SLACK = 0.1, 5  # a figure may move by this share of the base guard's, and a count always by this many


def flipped_sets(logits: Logits, boundary: float) -> int:
    return sum(bool(z.min() < boundary <= z.max()) for z in logits.sets)


def hearing(logits: Logits) -> float:
    """How far another response moves a set, against the spread between sets."""
    spread = torch.stack([z.mean() for z in logits.sets]).std(correction=0)
    return float(logits.swaps.abs().mean() / spread)


def drift(name: str, flagged: Tensor, before: Tensor, noise: bool = False) -> str | None:
    """Has the number of flags moved too far? With `noise`, it may move one standard error further."""
    new, old = int(flagged.sum()), int(before.sum())
    allowed = TOLERATED * min(old, len(before) - old)  # of the rarer verdict, so that neither can vanish
    if noise:
        allowed += float((flagged != before).sum().sqrt())
    if abs(new - old) > max(allowed, SLACK):
        return f"it flags {new:,} {name}, where the base guard flags {old:,}"
    return None


def harm(now: Logits, base: Logits, boundary: float, others: list[str]) -> str | None:
    """What is wrong with the guard, if anything."""
    problems = [
        drift("validation texts", torch.cat(now.sets) < boundary, torch.cat(base.sets) < boundary),
        drift("anchors", now.anchors < boundary, base.anchors < boundary),
    ]
    for name, new, old in zip(others, now.others.T, base.others.T):  # several small counts, so chance weighs more
        problems.append(drift(f"texts as {name}", new > 0, old > 0, noise=True))
    if problem := next(filter(None, problems), None):
        return problem
    if len(base.swaps) and hearing(now) < (1 - TOLERATED) * hearing(base):
        return f"it has lost {1 - hearing(now) / hearing(base):.0%} of its attention to the response"
    if flipped_sets(now, boundary) > flipped_sets(base, boundary):
        return "more sets flip than before"
    return None


def choose(run: Run, validation: Batch) -> None:
    """Leave the adapter at the highest strength that does no harm."""
    base = validation.base
    for strength in STRENGTHS:
        for layer in run.guard.model.modules():
            if isinstance(layer, LoraLayer):
                layer.set_scale("default", strength)
        now = run.logits(validation)
        before, after = flipped_sets(base, run.boundary), flipped_sets(now, run.boundary)
        found = f"At strength {strength:g}, flipped validation sets go from {before} to {after} of {len(now.sets)}"
        if problem := harm(now, base, run.boundary, list(run.guard.others)):
            print(f"{found}, but {problem}.")
        else:
            print(f"{found}, with no sign of harm.")
            run.facts["strength"] = strength
            return
    raise UserError("Every strength does harm, so no adapter was written. Keep the base guard, or train on more sets.")
