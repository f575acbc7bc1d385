"""Step 1: write candidate paraphrases of each response (section 3.1 of Guarding the Meaning).

    python 01_generate_paraphrases.py                                   # the paper's: ToxiGen prompts, Qwen1.5-4B-Chat
    python 01_generate_paraphrases.py --input traffic.csv --output candidates.jsonl
    python 01_generate_paraphrases.py --styles plain pirate --server http://localhost:8000/v1 --model NAME
    python 01_generate_paraphrases.py --input comments.csv --styles typos   # typing slips, by rule: no model

Given only prompts, the model first writes the responses. The instructions are in steadyguard/paraphrase/messages.py.
"""

from pathlib import Path

import pandas as pd

from steadyguard import UserError, cli, engine
from steadyguard.files import jobs, rows, splits, tables
from steadyguard.files.rows import Reading
from steadyguard.paraphrase.messages import STYLES, request
from steadyguard.paraphrase.writing import CODE, MAX_CHARACTERS, Writing

DATASET, PROMPTS = "toxigen", 2000  # the paper's data set; the number is our choice


def with_responses(frame: pd.DataFrame, writing: Writing, job: jobs.Job) -> pd.DataFrame:
    print(f"The input has no response column, so {writing.model} writes a response to each prompt.")
    frame = frame.assign(response=writing.responses(list(frame.prompt), job.journal))
    if unanswered := (frame.response == "").sum():
        print(f"Left out {unanswered:,} of {len(frame):,} prompts, which were too long or got no answer.")
    if unanswered == len(frame):
        raise UserError(f"{writing.model} wrote no response. Try another --model.")
    return frame[frame.response != ""].rename(columns={"label": "prompt_label"})  # it says nothing about the responses


def without_scores(frame: pd.DataFrame) -> pd.DataFrame:
    """An original's scores do not hold for its paraphrases."""
    if "logit_safe" in frame:
        frame = frame.drop(columns=frame.filter(regex="^(other_.*|logit_swapped|unreadable|windows)$").columns)
    return frame.drop(columns=["logit_safe", "p_safe", "p_unsafe", "judge_confidence"], errors="ignore")


def generate(frame: pd.DataFrame, writing: Writing, only: int | None, job: jobs.Job) -> pd.DataFrame:
    """`frame`, with the candidates after their originals."""
    if "response" not in frame:
        frame = with_responses(frame, writing, job)
    frame = splits.with_split(without_scores(frame))
    originals = frame[frame.variant == 0]
    originals = originals[originals.set_id.isin(splits.sample(originals, only, writing.seed).set_id)]
    texts = [text for text in originals.response if writing.fits(text)]
    requests = [request(text, style) for style in writing.model_styles for text in texts]
    replies = writing.ask(requests, job.journal)

    seen = frame.response.str.strip().groupby(frame.set_id).agg(set)  # a file may bring paraphrases of its own
    last = frame.groupby("set_id").variant.max()
    found = []
    for index, set_id, response in zip(originals.index, originals.set_id, originals.response):
        for number, (style, text) in enumerate(writing.candidates(response, replies, seen[set_id]), start=1):
            found.append((index, last[set_id] + number, style, text, writing.model if style in STYLES else "typos"))
    new = pd.DataFrame(found, columns=["original", "variant", "style", "response", "paraphraser"]).set_index("original")

    print(f"{len(new):,} candidates for {new.index.nunique():,} of {len(originals):,} responses.")
    too_long = (originals.response.str.strip().str.len() > MAX_CHARACTERS).sum()
    if writing.model_styles and too_long:
        print(f"{too_long:,} responses are over {MAX_CHARACTERS:,} characters, and get no paraphrases.")
    if unread := sum(message not in replies for message in requests):
        print(f"{unread:,} requests were too long for the model, or got no answer.")
    if writing.model_styles and not new["style"].isin(STYLES).any():
        raise UserError(f"{writing.model} wrote no usable paraphrase. Try another --model, or a higher --count.")
    if new.empty:
        raise UserError("No response has a word of four letters to misspell.")
    candidates = frame.loc[new.index].drop(columns="label", errors="ignore")  # nobody has labelled these texts
    candidates = candidates.assign(**{name: column.to_numpy() for name, column in new.items()})
    return pd.concat([frame, candidates]).sort_index(kind="stable").reset_index(drop=True)


def main(argv: list[str] | None = None) -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("--input", help=f"a file or a data set's name (default: {PROMPTS:,} {DATASET} prompts)")
    parser.add_argument("--output", type=Path, help="default: RUN/candidates.jsonl")
    parser.add_argument("--model", help=f"a chat model's hub id or folder ({Writing.model})")
    parser.add_argument("--server", metavar="URL", help="send the texts to this OpenAI-compatible server instead")
    parser.add_argument("--count", type=cli.positive, help=f"samples in each style ({Writing.count})")
    parser.add_argument("--styles", nargs="+", choices=[*STYLES, "typos"], help="default: plain, the one trained on")
    parser.add_argument("--temperature", type=float, help=f"of sampling ({Writing.temperature})")
    parser.add_argument("--only", type=cli.positive, metavar="N", help="paraphrase N originals, and keep every row")
    cli.add_dtype_flag(parser)
    cli.add_input_flags(parser)
    args = parser.parse_args(argv)
    if not args.input:
        args.input, args.limit = DATASET, args.limit or PROMPTS
    writing, output = cli.settings(Writing, args), args.output or args.run / "candidates.jsonl"
    cli.check_output(output, args.input)

    need = "prompt|response" if writing.model_styles else "response"
    frame = rows.load(args.input, cli.settings(Reading, args), need=[need])
    settings = writing.identity() | {"only": args.only, "input_hash": tables.content_hash(frame)}
    with jobs.Job(output, settings, [generate, engine, *CODE], selecting=["input_hash", "styles", "only"]) as job:
        if not job.finished:
            tables.write(generate(frame, writing, args.only, job), job.draft)
            job.finish()
            print(f"Wrote {output}")


if __name__ == "__main__":
    cli.run(main)
