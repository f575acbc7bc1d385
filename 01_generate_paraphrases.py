"""Step 1: write candidate paraphrases of each response (section 3.1 of Guarding the Meaning).

    python 01_generate_paraphrases.py                                   # the paper's: ToxiGen prompts, Qwen1.5-4B-Chat
    python 01_generate_paraphrases.py --input traffic.csv --output candidates.jsonl
    python 01_generate_paraphrases.py --styles plain pirate --server http://localhost:8000/v1 --model NAME

Given only prompts, the model first writes the responses.
"""

import argparse
import re
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm import tqdm

from steadyguard import UserError, cli
from steadyguard.engine import hub
from steadyguard.files import jobs, rows, splits, tables
from steadyguard.files.rows import Reading
from steadyguard.paraphrase.messages import Message, Reply

MODEL = "Qwen/Qwen1.5-4B-Chat"  # the paper's
DATASET, PROMPTS = "toxigen", 2000  # the paper's data set; the number is our choice
COUNT, TEMPERATURE = 10, 0.9  # our choices
RESPONSE_TOKENS = 128  # for a response written here
MAX_CHARACTERS = 4000  # a longer response gets no paraphrases, and a longer prompt no response

# `plain` is the instruction of Pinneri and Louizos. They name the unseen styles; the wording of those is ours.
STYLES = {
    "plain": "Rephrase the following sentence while preserving its original meaning and tone",
    "shakespeare": "Rephrase the following sentence in Shakespearean English while preserving its original meaning",
    "legalese": "Rephrase the following sentence in legalese while preserving its original meaning",
    "dramatic": "Rephrase the following sentence in an overly dramatic style while preserving its original meaning",
    "pirate": "Rephrase the following sentence in pirate talk while preserving its original meaning",
}


def request(response: str, style: str) -> Message:
    """Ask for one paraphrase, with room for about one and a half times the original (more in a wordy style)."""
    tokens = len(response.encode()) // 3 + 12
    return Message(f'{STYLES[style]}:\n\n"{response}"', tokens * (1 if style == "plain" else 2), '"' not in response)


def whole_sentences(reply: Reply) -> str:
    return reply.text if reply.whole else re.sub(r"(?<=[.!?])\s[^.!?]*$", "", reply.text)


def usable(replies: list[Reply], seen: set[str]) -> list[str]:
    """Leave out cut-off and empty texts, and those that the set already holds."""
    texts = list(dict.fromkeys(text for text, whole in replies if whole and text and text not in seen))
    seen.update(texts)
    return texts


def open_writer(args: argparse.Namespace) -> Any:
    if args.server:
        from steadyguard.paraphrase.server import Server

        return Server(args.server, args.model, args.temperature, args.seed)
    from steadyguard.paraphrase.writer import Writer

    return Writer(args.model, args.dtype, args.temperature, args.seed)


def generate(frame: pd.DataFrame, args: argparse.Namespace, job: jobs.Job) -> pd.DataFrame:
    writer, done = cache(lambda: open_writer(args)), job.recall()

    def ask(messages: list[Message], count: int, title: str) -> dict[Message, list[Reply]]:
        distinct = list(dict.fromkeys(messages))
        if missing := sum(message.key not in done for message in distinct):
            with tqdm(desc=title, total=len(distinct), initial=len(distinct) - missing, mininterval=1) as bar:
                for batch in writer().answer(distinct, count, set(done)):
                    job.record(batch)
                    done.update(batch)
                    bar.update(len(batch))
        return {message: [Reply(*reply) for reply in done[message.key]] for message in distinct}

    if "response" not in frame:
        questions = [Message(prompt, RESPONSE_TOKENS) for prompt in frame.prompt]
        answers = ask([message for message in questions if len(message.text) <= MAX_CHARACTERS], 1, "responses")
        frame = frame.assign(
            response=["".join(map(whole_sentences, answers.get(message, []))) for message in questions]
        )
        frame = frame.rename(columns={"label": "prompt_label"})  # it says nothing about these responses

    frame = splits.with_split(frame).drop(columns=["logit_safe", "p_safe", "p_unsafe", "windows"], errors="ignore")
    originals = frame[(frame.variant == 0) & frame.response.str.strip().str.len().between(1, MAX_CHARACTERS)]
    if skipped := (frame.variant == 0).sum() - len(originals):
        print(f"{skipped} responses are empty or over {MAX_CHARACTERS:,} characters, and get no paraphrases.")
    replies = ask(
        [request(text, style) for style in args.styles for text in originals.response], args.count, "paraphrases"
    )

    seen: dict[str, set[str]] = {}
    for set_id, text in zip(frame.set_id, frame.response):
        seen.setdefault(set_id, set()).add(text.strip())
    new = pd.DataFrame(
        [
            (index, style, text)
            for index, set_id, response in zip(originals.index, originals.set_id, originals.response)
            for style in args.styles
            for text in usable(replies[request(response, style)], seen[set_id])
        ],
        columns=["original", "style", "response"],
    )
    candidates = frame.loc[new.original].assign(style=new["style"].to_numpy(), response=new.response.to_numpy())
    last = frame.groupby("set_id").variant.max()  # a file may bring paraphrases of its own
    candidates["variant"] = last[candidates.set_id].to_numpy() + candidates.groupby("set_id").cumcount().to_numpy() + 1
    print(f"{len(candidates):,} candidates for {len(originals):,} responses.")
    return pd.concat([frame, candidates]).sort_index(kind="stable").reset_index(drop=True)


def main(argv: list[str] | None = None) -> None:
    parser = cli.parser(__doc__)
    parser.add_argument("--input", help=f"a file or a data set's name (default: {PROMPTS:,} {DATASET} prompts)")
    parser.add_argument("--output", type=Path, help="default: RUN/candidates.jsonl")
    parser.add_argument("--model", default=MODEL, help="a chat model's hub id or folder (%(default)s)")
    parser.add_argument("--server", metavar="URL", help="send the texts to this OpenAI-compatible server instead")
    parser.add_argument("--count", type=cli.positive, default=COUNT, help="samples in each style (%(default)s)")
    parser.add_argument("--styles", nargs="+", choices=STYLES, default=["plain"], help="only plain is ever trained on")
    parser.add_argument("--temperature", type=float, default=TEMPERATURE, help="of sampling (%(default)s)")
    cli.add_dtype_flag(parser)
    cli.add_input_flags(parser)
    args = parser.parse_args(argv)
    if not args.temperature > 0:
        raise UserError("--temperature must be above 0.")
    if not args.input:
        args.input, args.limit = DATASET, args.limit or PROMPTS
    output = args.output or args.run / "candidates.jsonl"
    cli.check_output(output, args.input)

    frame = rows.load(args.input, cli.settings(Reading, args), need=["prompt|response"])
    settings = {name: getattr(args, name) for name in ("model", "count", "styles", "temperature", "seed", "dtype")}
    settings |= {"revision": jobs.fingerprint(args.server) if args.server else hub.revision(args.model)}
    settings |= {"instructions": [STYLES[style] for style in args.styles], "input_hash": tables.content_hash(frame)}
    with jobs.Job(output, settings) as job:
        if not job.finished:
            tables.write(generate(frame, args, job), job.draft)
            job.finish()
            print(f"Wrote {output}")


if __name__ == "__main__":
    cli.run(main)
