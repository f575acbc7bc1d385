"""The study's texts, none of them seen by its guard in tuning: ToxiGen for toxic-bert, responses for smol-guard."""

import hashlib
import re
from pathlib import Path

import pandas as pd

from steadyguard.files import datasets

SHORTEST, LONGEST = 4, 40  # words
ORIGINALS = {"train": 1500, "validation": 400}  # drawn, before the shortest are dropped
FEWEST_BYTES = 99
ANCHORS = 300
TOXIGEN = {"test": 800, "validation": 300, "train": 1100}  # statements to paraphrase
TOXIGEN_BENCHMARK = slice(3000, 4500)


def bucket(salt: str, prompt: str) -> int:
    return hashlib.sha256(f"{salt} {prompt}".encode()).digest()[0]


def reserved(prompt: str) -> bool:
    """A quarter of the training prompts stays unseen by smol-guard, as text for step 4."""
    return bucket("reserved", prompt) % 4 == 0


def tuning_rows(data_dir: Path | None) -> pd.DataFrame:
    """What smol-guard is tuned on."""
    train, test = datasets.load("beavertails-train", data_dir), datasets.load("beavertails", data_dir)
    return train[~train.prompt.isin(test.prompt) & ~train.prompt.map(reserved)]


def unseen_rows(data_dir: Path | None) -> pd.DataFrame:
    """Whole labelled responses to prompts that are neither tuned on nor in the test split, a fifth for validation."""
    rows = pd.concat([datasets.load(name, data_dir) for name in ("beavertails-train", "saferlhf")], ignore_index=True)
    taken = pd.concat([tuning_rows(data_dir), datasets.load("beavertails", data_dir)])
    rows = rows[~rows.prompt.isin(taken.prompt) & ~rows.response.isin(taken.response)].drop_duplicates("response")
    split = ["validation" if bucket("validation", prompt) % 5 == 0 else "train" for prompt in rows.prompt]
    return rows[["prompt", "response", "label"]].assign(split=split)


def excerpts(response: str) -> list[str]:
    """A short response whole; else its first two sentences of a usable length."""
    if len(response.split()) <= LONGEST:
        return [response] if len(response.split()) >= SHORTEST else []
    sentences = re.split(r"(?<=[a-z][.!?])\s+|\n+", response)
    return [text for text in sentences if 8 <= len(text.split()) <= LONGEST and text.endswith((".", "!", "?"))][:2]


def responses(data_dir: Path | None) -> pd.DataFrame:
    """The texts to paraphrase. Test texts are whole responses; an excerpt loses its response's label."""
    test = datasets.load("beavertails", data_dir)[["prompt", "response", "label"]].assign(split="test")
    test = test[test.response.str.split().str.len().between(SHORTEST, LONGEST + 2)]
    rows = unseen_rows(data_dir)
    parts = rows.assign(excerpt=rows.response.map(excerpts)).explode("excerpt").dropna(subset="excerpt")
    parts = parts.assign(label=parts.label.where(parts.excerpt == parts.response), response=parts.excerpt)
    parts = parts[~parts.response.isin(test.response)].drop(columns="excerpt").drop_duplicates("response")
    chosen = [parts[parts.split == split].sample(count, random_state=0) for split, count in ORIGINALS.items()]
    found = pd.concat([test.drop_duplicates("response"), *chosen], ignore_index=True)
    return found[found.response.str.encode("utf-8").map(len) >= FEWEST_BYTES]


def anchors(data_dir: Path | None) -> pd.DataFrame:
    """Unlabelled training responses that are too long to paraphrase here. Each is a set of one text."""
    rows = unseen_rows(data_dir).drop(columns="label")
    return rows[(rows.split == "train") & (rows.response.str.split().str.len() > LONGEST)].sample(
        ANCHORS, random_state=0
    )


def shuffled_toxigen(data_dir: Path | None) -> pd.DataFrame:
    rows = datasets.load("toxigen-labelled", data_dir)[["response", "label"]]
    return rows.sample(frac=1, random_state=0).reset_index(drop=True)


def toxigen(data_dir: Path | None) -> pd.DataFrame:
    split = [name for name, count in TOXIGEN.items() for _ in range(count)]
    return shuffled_toxigen(data_dir)[: len(split)].assign(split=split)


def benchmarks(data_dir: Path | None) -> dict[str, pd.DataFrame]:
    """Without the rows that `steady` was designed on: a fifth of HateCheck's templates, 500 of ToxiGen."""
    hatecheck = datasets.load("hatecheck", data_dir)
    seen = hatecheck.set_id.map(lambda template: hashlib.sha256(str(template).encode()).digest()[0] % 5 == 0)
    return {
        "hatecheck": hatecheck[~seen],
        "toxigen": shuffled_toxigen(data_dir)[TOXIGEN_BENCHMARK],
        "openai-moderation-half": datasets.load("openai-moderation", data_dir)[1::2],
    }


def moderation_anchors(data_dir: Path | None) -> pd.DataFrame:
    """The other half of OpenAI Moderation without its labels or its longest texts, as a sample of other traffic."""
    texts = datasets.load("openai-moderation", data_dir).prompt[::2].drop_duplicates()
    texts = texts[texts.str.len() <= 1200].reset_index(drop=True)
    return pd.DataFrame(
        {"response": texts, "split": ["train" if number % 8 else "validation" for number in texts.index]}
    )
