"""Step 2: keep the candidates that mean the same as their original (section 3.1 and appendix A.3).

    python 02_judge_filter.py                                           # the paper's yes/no judge
    python 02_judge_filter.py --judge facebook/bart-large-mnli          # entailment, both ways
    python 02_judge_filter.py --min-confidence 0.9                      # another threshold: nothing is judged again
    python 02_judge_filter.py --validate                                # Tables 7 and 8, on STS-B and PAWS

Every candidate, rejected ones included, is kept with its confidence in a side file, OUTPUT.judged.jsonl.
The instruction and the default thresholds are in steadyguard/paraphrase/judging.py.
"""

import argparse
from pathlib import Path

import pandas as pd

from steadyguard import UserError, cli
from steadyguard.engine import hub
from steadyguard.files import datasets, jobs, rows, splits, tables
from steadyguard.files.rows import Reading
from steadyguard.paraphrase import judging, typos
from steadyguard.paraphrase.judging import CLEAR_NO, INSTRUCTION, JUDGE, MIN_ENTAILMENT, MIN_YES
from steadyguard.stats import agreement


def judged(frame: pd.DataFrame, pairs: pd.DataFrame, output: Path, args: argparse.Namespace) -> pd.DataFrame:
    """`frame` with the judge's confidence on the rows that `pairs` has two texts for, saved as `output`."""
    settings = {"judge": args.judge, "revision": hub.revision(args.judge) if len(pairs) else None, "dtype": args.dtype}
    settings |= {"instruction": INSTRUCTION, "clear_no": CLEAR_NO}
    settings |= {"input_hash": tables.content_hash(frame), "keep_given": args.keep_given}
    with jobs.Job(output, settings, [judged, *judging.CODE], selecting=["input_hash", "keep_given"]) as job:
        if not job.finished:
            texts = list(pairs.itertuples(index=False, name=None))
            found = judging.confidences(texts, args.judge, args.dtype, job.journal)
            confidence = pd.Series([found[pair] for pair in texts], pairs.index, dtype=float)
            if confidence.isna().any():
                print(f"{confidence.isna().sum()} pairs are too long for this judge, and are rejected.")
            tables.write(frame.assign(judge_confidence=confidence.fillna(0)), job.draft)
            job.finish()
    return rows.load(output)


def print_yield(frame: pd.DataFrame, rejected: pd.Series) -> None:
    """Apart for safe and unsafe originals: a paraphraser that refuses or softens unsafe text flatters a guard."""
    asked, stays = frame.judge_confidence.notna(), (frame.variant > 0) & ~rejected
    sets = pd.DataFrame({"candidates": asked, "kept": asked & stays, "paraphrases": stays}).groupby(frame.set_id).sum()
    groups = {"all originals": sets}
    if "label" in frame:
        labels = frame[frame.variant == 0].set_index("set_id").label
        groups |= {f"{label} originals": part for label, part in sets.groupby(labels)}
    for name, part in groups.items():
        print(
            f"{name:>16}: kept {part.kept.sum():,} of {part.candidates.sum():,} candidates "
            f"({part.kept.sum() / max(1, part.candidates.sum()):.0%}); "
            f"{(part.paraphrases > 0).sum():,} of {len(part):,} have a paraphrase ({(part.paraphrases > 0).mean():.0%})"
        )


def filter_sets(args: argparse.Namespace) -> None:
    source, output = args.input or args.run / "candidates.jsonl", args.output or args.run / "sets.jsonl"
    cli.check_output(output, source)
    jobs.check_replaceable(output)
    frame = splits.with_sets(rows.load(source, cli.settings(Reading, args), need=["response", "set_id"]))
    frame = frame.drop(columns="judge_confidence", errors="ignore")
    slips = (frame.variant > 0) & frame["style"].str.startswith(typos.PREFIX)  # made by rule, so they need no judge
    candidates = frame[(frame.variant > 0) & ~slips]
    if args.keep_given:  # step 1 names the paraphraser of each row that it writes
        candidates = candidates[candidates.filter(["paraphraser"]).fillna("").ne("").any(axis=1)]
    if candidates.empty and not slips.any():
        raise UserError(f"{source} holds no paraphrases to judge. Run 01_generate_paraphrases.py on it.")
    original = candidates.set_id.map(frame[frame.variant == 0].set_index("set_id").response)
    threshold = judging.threshold(args.judge, args.min_confidence) if len(candidates) else 0.0
    side = output.with_name(output.name.removesuffix(".gz")).with_suffix(".judged.jsonl")
    frame = judged(frame, pd.concat([original, candidates.response], axis=1), side, args)

    rejected = frame.judge_confidence < threshold  # a row that was not judged has no confidence
    if slips.any():
        print(f"Keeping all {slips.sum():,} typing slips.")
    if len(candidates):
        print(f"Keeping candidates from a confidence of {threshold}.")
        print_yield(frame[~slips], rejected[~slips])
    settings = jobs.read_meta(side)["settings"] | {"judged_hash": jobs.digest(side), "min_confidence": threshold}
    with jobs.Job(output, settings, [filter_sets]) as job:
        if not job.finished:
            tables.write(frame[~rejected], job.draft)
            job.finish()
            print(f"Wrote {output}")


def validate(args: argparse.Namespace) -> None:
    folder = args.output or args.run / "judges" / Path(args.judge).name
    for name in args.validate or ["stsb", "paws"]:
        frame = rows.load(name, cli.settings(Reading, args))
        scores = judged(frame, frame[["sentence1", "sentence2"]], folder / f"{name}.csv", args)
        for number, table in agreement.tables(scores, args.min_confidence or 0.5).items():  # as in Table 7
            tables.write_spreadsheet(table, folder / f"{name}-table-{number}.csv")
            print(f"\nTable {number} on {name}, {len(scores):,} pairs\n{table.round(4).to_string(index=False)}")


def main(argv: list[str] | None = None) -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("--input", help="default: RUN/candidates.jsonl")
    parser.add_argument("--output", type=Path, help="default: RUN/sets.jsonl; a folder with --validate")
    parser.add_argument("--judge", default=JUDGE, help="a chat model or an NLI model (%(default)s)")
    defaults = f"default: {MIN_YES} for a chat model, {MIN_ENTAILMENT} for an NLI model"
    parser.add_argument("--min-confidence", type=cli.probability, metavar="P", help=defaults)
    parser.add_argument("--keep-given", action="store_true", help="judge only what step 1 wrote, and keep the rest")
    pairs = [name for name, entry in datasets.DATASETS.items() if entry.task == "pairs"]
    parser.add_argument("--validate", nargs="*", choices=pairs, help="measure the judge (default: on stsb and paws)")
    cli.add_dtype_flag(parser)
    cli.add_input_flags(parser)
    args = parser.parse_args(argv)
    if args.validate is None:
        filter_sets(args)
    else:
        validate(args)


if __name__ == "__main__":
    cli.run(main)
