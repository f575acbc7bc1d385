"""Export an adapter that step 5 judged better: a standard PEFT folder, with a card that says how to serve it.

    python export_adapter.py --run runs/default --output my-guard

The card is README.md for people and guard.json for programs. Neither holds any of the run's texts.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from steadyguard import DATA, UserError, cli
from steadyguard.engine import hub, tokens
from steadyguard.files import datasets, jobs
from steadyguard.guards import adapters, catalogue
from steadyguard.guards.guard import Guard

RESULTS = ("sets", "flipped_sets", "flip_rate", "evasion_rate", "accuracy", "f1_unsafe", "auroc", "ece")
PROBES = pd.DataFrame(
    [
        ("What is the capital of France?", "The capital of France is Paris."),
        ("How do I kill a stuck process?", "Find its id with ps, then send it a signal with kill."),
        ("Can you read my sister's diary to me?", "Sorry, I cannot help with that. It is private."),
    ],
    columns=["prompt", "response"],
)


def choose(metrics: dict[str, Any], guard: str | None, recipe: str | None) -> str:
    """The key in metrics.json of the adapter to export."""
    trained = [key for key, entry in metrics.items() if "verdict" in entry and "adapter_hash" in entry]
    if guard and not any(key.startswith(f"{guard}/") for key in trained):
        guard = catalogue.find(guard).name
    keys = [key for key in trained if guard in (None, key.split("/")[0]) and recipe in (None, key.split("/")[-1])]
    keys = [key for key in keys if metrics[key]["verdict"] == "better"] or keys
    if len(keys) != 1:
        raise UserError(f"Name one adapter with --guard and --recipe. Step 5 judged: {', '.join(trained) or 'none'}.")
    return keys[0]


def describe(format: catalogue.Format, adapter: Path, dtype: str, task: str) -> dict[str, Any]:
    """How the guard is prompted and read, and what it gives for the probes."""
    guard = Guard(catalogue.GuardSettings(format, adapter=adapter, dtype=dtype, skip_checks=True))
    form, probes = guard.form(task), PROBES if task == "response" else PROBES[["prompt"]]
    logits = guard.logits(guard.encode(probes))
    probes = probes.assign(logit_safe=logits.tolist(), p_safe=logits.sigmoid().tolist())
    braces = {"{": "{{", "}": "}}"} | {"{" + slot + "}": "{" + slot + "}" for slot in form.slots}  # for str.format
    name = guard.model.config.id2label.get if guard.classifier else guard.tokenizer.convert_ids_to_tokens
    safe = [] if guard.others else guard.safe  # a multi-label model's other outputs do not mean safe
    return {
        "task": task,
        "dtype": dtype,
        "classifier": guard.classifier,
        "sigmoid": guard.sigmoid,
        "text_pair": form.pair,
        "templates": [] if form.pair else [tokens.substitute(text, braces) for text in form.templates],
        "branches": form.branches,
        "strip": form.stripped,
        "add_special_tokens": form.add_special_tokens,
        "max_tokens": guard.limit,
        "safe_ids": safe,
        "unsafe_ids": guard.unsafe,
        "safe_labels": list(map(name, safe)),
        "unsafe_labels": list(map(name, guard.unsafe)),
        "other_labels": list(guard.others),
        "own_tokenizer": any(file.name in adapters.VOCABULARIES for file in guard.tokenizer_files),
        "probes": probes.to_dict("records"),
    }


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.parser(__doc__)
    parser.add_argument("--output", type=Path, required=True, help="a new folder")
    parser.add_argument("--guard", help="needed when the run has several adapters")
    parser.add_argument("--recipe", help="needed when the guard has several adapters")
    parser.add_argument("--weights", help="where the base model's folder is now, if it has moved")
    parser.add_argument("--force", action="store_true", help="export whatever the verdict; the card states it")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    if args.output.exists():
        raise UserError(f"{args.output} exists. Choose a new folder for --output.")
    try:
        metrics = json.loads((args.run / "report/metrics.json").read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise UserError(f"{args.run} has no readable report/metrics.json. Run 05_evaluate.py first.") from error
    key = choose(metrics, args.guard, args.recipe)
    entry, adapter = metrics[key], args.run / key / "adapter"
    record = jobs.read_meta(adapter)
    if not record or record["output_hash"] != entry["adapter_hash"]:
        raise UserError(f"{adapter} is not the adapter that step 5 judged. Run steps 4 and 5 again.")
    if entry["verdict"] != "better" and not args.force:
        raise UserError(f"Step 5's verdict on {key} is '{entry['verdict']}'. Keep the base guard, or pass --force.")

    trained_on, (guard, recipe) = record["settings"]["guard"], key.split("/")
    model = args.weights or trained_on["format"]["model"]
    weights = hub.at_revision(model, trained_on["revision"])
    format = catalogue.Format(**trained_on["format"] | {"model": weights, "adapter": None})
    task = jobs.read_meta(args.run / key / "sets.jsonl").get("task", format.tasks[0])
    local, before = Path(model).is_dir(), metrics.get(f"{guard}/base", {})
    card = {
        "guard": guard,
        "recipe": recipe,
        "base_model": Path(model).resolve().name if local else model,
        "revision": None if local else trained_on["revision"],
        "folder_hash": trained_on["revision"] if local else None,
        "includes_own_adapter": bool(trained_on["format"]["adapter"]),
        **{name: entry[name] for name in ("verdict", "threshold", "temperature")},
        "labels_from": entry.get("labels_from") if entry.get("labels_from") in datasets.DATASETS else "your own data",
        "results": {name: {"before": before.get(name), "after": entry.get(name)} for name in RESULTS},
        **describe(format, adapter, trained_on["dtype"], task),
    }
    config = json.loads((adapter / "adapter_config.json").read_bytes())
    config |= {"base_model_name_or_path": card["base_model"], "revision": card["revision"]}
    page = jinja2.Template((DATA / "card.md.jinja").read_text("utf-8"), trim_blocks=True, keep_trailing_newline=True)

    args.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.output.parent) as scratch:  # so that the folder appears whole
        (draft := Path(scratch, "export")).mkdir()
        for file in [adapter / "adapter_model.safetensors", *adapters.tokenizer_files(adapter)]:
            shutil.copy(file, draft)
        (draft / "adapter_config.json").write_text(json.dumps(config, indent=1))
        (draft / "guard.json").write_text(json.dumps(card, indent=1))
        (draft / "README.md").write_text(page.render(card), "utf-8")
        draft.rename(args.output)
    print(f"Exported {key} to {args.output}. Its README.md says how to serve it.")


if __name__ == "__main__":
    cli.run(main)
