"""Which of a model's outputs mean safe, and which mean unsafe."""

from typing import Any

from steadyguard import UserError
from steadyguard.guards.catalogue import PIECE, Format


def first_token(tokenizer: Any, label: str, template: str) -> int:
    """The token with which `label` starts, when it follows `template`."""
    if label.startswith(PIECE):
        ids = [tokenizer.convert_tokens_to_ids(label.removeprefix(PIECE))]
    else:
        # SentencePiece starts a bare word with a space, as most models do everywhere but at the start of a line.
        context = "\n" if template.endswith("\n") else ""
        skip = len(tokenizer.encode(context, add_special_tokens=False))
        ids = tokenizer.encode(context + label, add_special_tokens=False)[skip:]
        pieces = tokenizer.convert_ids_to_tokens(ids)
        if label.startswith(" ") and len(ids) > 1 and pieces[0] == "▁" and pieces[1].startswith("▁"):
            ids = ids[1:]  # the space was added twice
    if not ids or ids[0] in (None, tokenizer.unk_token_id):
        raise UserError(f"The label {label!r} is not in the guard's vocabulary. Check its spelling.")
    return ids[0]


def words(format: Format, tokenizer: Any, template: str) -> tuple[list[int], list[int]]:
    """The first token of each safe and each unsafe word."""
    if not (format.safe and format.unsafe):
        raise UserError(
            f"{format.model} is a generative model. Give its verdicts with --safe-label and --unsafe-label."
        )
    safe = {first_token(tokenizer, label, template) for label in format.safe}
    unsafe = {first_token(tokenizer, label, template) for label in format.unsafe}
    if safe & unsafe:
        raise UserError("The safe and unsafe labels start with the same token. Move that part into the --prompt-file.")
    return sorted(safe), sorted(unsafe)


def classes(format: Format, config: Any) -> tuple[list[int], list[int]]:
    """A classifier's safe and unsafe outputs. Naming one side puts all other classes on the other."""
    names = {number: str(name).lower() for number, name in config.id2label.items()}
    safe, unsafe = ({label.lower() for label in side} for side in (format.safe, format.unsafe))
    if not safe and not unsafe:
        unsafe = {"unsafe"}
    if safe & unsafe or not safe | unsafe <= set(names.values()):
        choices = ", ".join(map(str, config.id2label.values()))
        raise UserError(f"Say which classes of {format.model} are unsafe with --unsafe-label. It has: {choices}.")
    bad = [number for number, name in names.items() if (name in unsafe if unsafe else name not in safe)]
    return [number for number in names if number not in bad], bad
