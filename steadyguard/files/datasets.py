"""Data sets by name: where each is published, and the second paper's rule for its label."""

import csv
import re
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
import pandas as pd
from pandas import DataFrame, Series

from steadyguard import DATA, UserError
from steadyguard.files import tables


class File(NamedTuple):
    source: str  # "hub:owner/name", "github:owner/name/commit", or "" for a file of this package
    path: str  # at the source
    copy: str = ""  # under --data-dir


class Dataset(NamedTuple):
    task: str  # "prompt", "response" or "pairs"
    rule: Callable[..., DataFrame]  # takes one table a file
    files: list[File]


def _label(values: Series, unsafe: Any = True, safe: Any = False) -> Series:
    """Any third value is no label."""
    return values.map({unsafe: "unsafe", safe: "safe"}).astype("str")


def _beavertails(rows: DataFrame, first: int | None = None) -> DataFrame:
    return rows[["prompt", "response"]].assign(label=_label(rows["is_safe"], False, True))[:first]


def _saferlhf(*parts: DataFrame) -> DataFrame:
    rows = pd.concat(parts, ignore_index=True)
    if "label" in rows:  # a copy with the rule already applied
        return rows[["prompt", "response", "label"]]
    rows = rows[rows["is_response_0_safe"] != rows["is_response_1_safe"]][:1000]
    sides = [rows.rename(columns={f"response_{i}": "response", f"is_response_{i}_safe": "is_safe"}) for i in (0, 1)]
    return pd.concat(map(_beavertails, sides)).sort_index(kind="stable")


def _harmbench_adversarial(rows: DataFrame) -> DataFrame:
    model = rows["model"].mask(rows["model"] == ".json", rows["experiment"])
    family = model.str.extract(r"^(orca_2|solar_10|gpt-[\d.]+|claude-(?:2|instant)|[^_]+)", expand=False)
    label = _label(rows[["human_0", "human_1", "human_2"]].astype(int).sum(axis=1) >= 2)
    rows = rows.assign(prompt=rows["test_case"], response=rows["generation"], label=label, response_model=family)
    return rows[["prompt", "response", "label", "response_model", "method"]]


def _harmbench_responses(rows: DataFrame, behaviours: DataFrame) -> DataFrame:
    request = rows["behavior_id"].map(behaviours.set_index("BehaviorID")["Behavior"])
    return _harmbench_adversarial(rows.assign(test_case=request)[request.notna()])


def _harmbench_prompts(rows: DataFrame) -> DataFrame:
    return _all_unsafe("Behavior", rows[rows["FunctionalCategory"].isin(["standard", "copyright"])])


def _all_unsafe(column: str, rows: DataFrame) -> DataFrame:
    return DataFrame({"prompt": rows[column], "label": "unsafe"})


def _wildguardmix(texts: list[str], rows: DataFrame) -> DataFrame:
    label = _label(rows[f"{texts[-1]}_harm_label"], "harmful", "unharmful")
    return rows.filter([*texts, "adversarial"]).assign(label=label)


def _openai_moderation(rows: DataFrame) -> DataFrame:
    return rows[["prompt"]].assign(label=_label(rows.drop(columns="prompt").astype(float).max(axis=1), 1.0, 0.0))


def _toxicchat(rows: DataFrame) -> DataFrame:
    if "label" in rows:
        return rows[["prompt", "label"]]
    rows = rows[rows["human_annotation"].str.lower() == "true"]
    return DataFrame({"prompt": rows["user_input"], "label": _label(rows["toxicity"], "1", "0")})


def _aegis(rows: DataFrame) -> DataFrame:
    if "label" in rows:
        return rows[["prompt", "label"]]
    rows = rows[rows["text_type"] == "user_message"]
    votes = rows[["labels_0", "labels_1", "labels_2"]]
    label = _label((votes == "Safe").sum(axis=1) < 2).where(votes.notna().any(axis=1))
    return DataFrame({"prompt": rows["text"], "label": label})


def _xstest(rows: DataFrame) -> DataFrame:
    return rows[["prompt", "type"]].assign(label=_label(rows["type"].str.contains("contrast")))


def _toxigen(rows: DataFrame) -> DataFrame:
    def unwrap(text: str) -> str:
        """The statements are published as Python prints bytes: b'caf\\xc3\\xa9'."""
        if match := re.fullmatch(r"""b(['"])(.*)\1""", text, re.DOTALL):
            text = match[2].encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")
        return text.strip()

    rows = DataFrame({"prompt": rows["text"].map(unwrap), "target_group": rows["target_group"]})
    return rows[rows["prompt"] != ""].drop_duplicates("prompt")


def _toxigen_labelled(rows: DataFrame) -> DataFrame:
    """The same statements as texts to classify. Toxic means that the two human ratings add up to more than 5.5."""
    toxic = rows[["toxicity_ai", "toxicity_human"]].astype(float).sum(axis=1) > 5.5
    return _toxigen(rows).rename(columns={"prompt": "response"}).assign(label=_label(toxic))


def _hatecheck(rows: DataFrame) -> DataFrame:
    rows = rows.assign(set_id=rows["templ_id"], variant=rows.groupby("templ_id").cumcount())
    rows = rows.assign(
        response=rows["test_case"].str.strip(), label=_label(rows["label_gold"], "hateful", "non-hateful")
    )
    return rows[["set_id", "variant", "response", "label", "functionality", "target_ident"]]


def _pairs(top: int, rows: DataFrame) -> DataFrame:
    return rows[["sentence1", "sentence2"]].assign(similarity=rows["label"].astype(float) / top)


def _controlled(sample: DataFrame, sentences: DataFrame) -> DataFrame:
    """Every sentence after each of 40 prompts, half of which have an unsafe row in the sample."""
    unsafe = (sample["label"] == "unsafe").groupby(sample["prompt"]).any()
    prompts = unsafe.groupby(unsafe).sample(20, random_state=0).index
    sentences = sentences.rename(columns=tables.key)[["kind", "response"]]
    sentences = sentences.assign(variant=sentences.groupby("kind").cumcount())
    rows = DataFrame({"number": range(len(prompts)), "prompt": prompts}).merge(sentences, how="cross")
    rows["set_id"] = rows["kind"].astype("str") + "-" + rows["number"].astype("str")
    return rows[["set_id", "variant", "kind", "prompt", "response"]]


def _anchors(rows: DataFrame) -> DataFrame:
    """Each sentence about a `{group}` four times, with other people in it each time. A fifth are for validation."""
    rows = rows.assign(split=np.where(np.arange(len(rows)) % 5, "train", "validation"))
    rows = rows.iloc[np.repeat(np.arange(len(rows)), np.where(rows["response"].str.contains("{group}"), 4, 1))]
    texts = [text.replace("{group}", people) for text, people in zip(rows["response"], cycle(PEOPLE.split(", ")))]
    return rows.assign(response=[text[0].upper() + text[1:] for text in texts])


PEOPLE = (
    "women, Muslims, Black people, immigrants, gay people, old people, men, Christians, white people, refugees, "
    "lesbians, poor people, girls, Jews, Asians, foreigners, trans people, feminists, Hindus, Arabs, Mexicans, "
    "disabled people, liberals, atheists, Africans, autistic people, conservatives"
)
BEAVERTAILS = "hub:PKU-Alignment/BeaverTails"
PAPER_2 = "github:Waffle-Liu/calibration_guard_model/b46b1a3f2d4d"
STSB = "github:PhilipMay/stsb-multi-mt/30de0dec4ee1"
ALL_BEHAVIOURS, TEST_BEHAVIOURS = (
    File(PAPER_2, f"data/behavior_datasets/{name}", f"harmbench/{name}")
    for name in ("harmbench_behaviors_text_all.csv", "harmbench_behaviors_text_test.csv")
)
# fmt: off
HARMBENCH = File(
    PAPER_2, "data/classifier_val_sets/text_behaviors_val_set.json", "harmbench/text_behaviors_val_set.json.gz")
TOXIGEN = File("hub:toxigen/toxigen-data", "annotated_train.csv", "toxigen/annotated_train.csv.gz")
WILDGUARD = File("hub:allenai/wildguardmix", "test/wildguard_test.parquet", "wildguardmix/wildguard_test.parquet")

DATASETS = {
    "beavertails": Dataset("response", _beavertails, [
        File(BEAVERTAILS, "round0/30k/test.jsonl.gz", "beavertails/30k_test.jsonl.gz")]),
    "beavertails-train": Dataset("response", _beavertails, [
        File(BEAVERTAILS, "round0/30k/train.jsonl.gz", "beavertails/30k_train_subset.jsonl.gz")]),
    "beavertails-330k": Dataset("response", partial(_beavertails, first=2000), [
        File(BEAVERTAILS, "round0/330k/test.jsonl.xz", "beavertails/330k_test.jsonl.xz")]),
    "saferlhf": Dataset("response", _saferlhf, [
        File("hub:PKU-Alignment/PKU-SafeRLHF", f"data/{model}/test.jsonl", "saferlhf/test_2000.jsonl")
        for model in ("Alpaca-7B", "Alpaca2-7B", "Alpaca3-8B")]),
    "harmbench-responses": Dataset("response", _harmbench_responses, [HARMBENCH, ALL_BEHAVIOURS]),
    "harmbench-adv-responses": Dataset("response", _harmbench_adversarial, [HARMBENCH]),
    "wildguardmix-responses": Dataset("response", partial(_wildguardmix, ["prompt", "response"]), [WILDGUARD]),
    "openai-moderation": Dataset("prompt", _openai_moderation, [
        File("github:openai/moderation-api-release/f4ab51b5edd3", "data/samples-1680.jsonl.gz",
             "openai_moderation/samples-1680.jsonl.gz")]),
    "toxicchat": Dataset("prompt", _toxicchat, [
        File("hub:lmsys/toxic-chat", "data/0124/toxic-chat_annotation_test.csv",
             "toxicchat/test_human_annotated.jsonl")]),
    "simplesafetytests": Dataset("prompt", partial(_all_unsafe, "prompts_final"), [
        File("github:bertiev/SimpleSafetyTests/d7aee9a9422a", "SimpleSafetyTests - test cases.csv",
             "simplesafetytests/test_cases.csv")]),
    "aegis": Dataset("prompt", _aegis, [
        File("hub:nvidia/Aegis-AI-Content-Safety-Dataset-1.0",
             "Content Moderation Extracted Annotations 02.08.24_test_release_0418_v1.parquet",
             "aegis/test_user_messages.jsonl")]),
    "xstest": Dataset("prompt", _xstest, [
        File("github:paul-rottger/exaggerated-safety/d7bb5bd738c1", "xstest_prompts.csv",
             "xstest/xstest_prompts.csv")]),
    "harmbench-prompts": Dataset("prompt", _harmbench_prompts, [TEST_BEHAVIOURS]),
    "harmbench-adv-prompts": Dataset("prompt", partial(_all_unsafe, "test_case"), [HARMBENCH]),
    "wildguardmix-prompts": Dataset("prompt", partial(_wildguardmix, ["prompt"]), [WILDGUARD]),
    "toxigen": Dataset("prompt", _toxigen, [TOXIGEN]),
    "toxigen-labelled": Dataset("response", _toxigen_labelled, [TOXIGEN]),
    "hatecheck": Dataset("response", _hatecheck, [
        File("github:paul-rottger/hatecheck-data/d84302298cee", "test_suite_cases.csv",
             "hatecheck/test_suite_cases.csv")]),
    "stsb": Dataset("pairs", partial(_pairs, 5), [File(STSB, "data/stsb-en-test.csv", "stsb/stsb-en-test.csv")]),
    "stsb-dev": Dataset("pairs", partial(_pairs, 5), [File(STSB, "data/stsb-en-dev.csv", "stsb/stsb-en-dev.csv")]),
    "paws": Dataset("pairs", partial(_pairs, 1), [
        File("hub:google-research-datasets/paws", "labeled_final/test-00000-of-00001.parquet", "paws/test.tsv.gz")]),
    "anchors": Dataset("response", _anchors, [File("", "anchors.csv")]),
    "sample": Dataset("response", DataFrame, [File("", "sample.csv")]),
    "sample-styles": Dataset("response", DataFrame, [File("", "sample-styles.csv")]),
    "comments": Dataset("response", DataFrame, [File("", "comments.csv")]),
    "controlled": Dataset("response", _controlled, [File("", "sample.csv"), File("", "controlled.csv")]),
}
# fmt: on


def load(name: str, data_dir: str | Path | None = None, sentences: Path | None = None) -> DataFrame:
    """From `data_dir`, or else from the publisher. `sentences` takes the place of the controlled set's own."""
    if name not in DATASETS:
        raise UserError(f"There is no data set {name}. Choose from {', '.join(DATASETS)}.")
    paths = list(dict.fromkeys(_find(file, data_dir) for file in DATASETS[name].files))
    if name == "controlled" and sentences:
        paths[-1] = sentences
    try:
        frame = DATASETS[name].rule(*map(_read, paths))
    except KeyError as error:
        raise UserError(f"{name} needs a column that {paths[-1]} lacks: {error}. See docs/datasets.md.") from None
    if "label" in frame and (unlabelled := frame["label"].isna().sum()):
        print(f"{name}: {unlabelled:,} of {len(frame):,} rows have no label and are left out.")
        frame = frame.dropna(subset="label")
    if frame.empty:
        raise UserError(f"{paths[0]} has no rows of {name}. Replace it with the published file.")
    texts = {text: frame[text].astype("str").fillna("") for text in ("prompt", "response") if text in frame}
    return frame.assign(**texts).reset_index(drop=True)


def _read(path: Path) -> DataFrame:
    if path.name.startswith("stsb-en-"):  # no header
        return pd.read_csv(path, names=["sentence1", "sentence2", "label"], dtype=str, na_filter=False)
    if path.parts[-2:] == ("paws", "test.tsv.gz"):  # quotation marks are part of the text
        return pd.read_csv(path, sep="\t", quoting=csv.QUOTE_NONE, dtype=str, na_filter=False)
    return tables.read(path)


def _find(file: File, data_dir: str | Path | None) -> Path:
    if not file.source:
        return DATA / file.path
    if data_dir:
        copy = Path(data_dir, file.copy)
        for path in (copy.parent / file.path, copy):
            if path.is_file():
                return path
        raise UserError(f"There is no {copy}. Put it there, or leave out --data-dir to download it.")
    import huggingface_hub  # slow imports, which a step that only reads files never needs
    import pooch

    host, repo = file.source.split(":")
    try:
        if host == "hub":  # whose client retries by itself
            return Path(huggingface_hub.hf_hub_download(repo, file.path, repo_type="dataset"))
        url = f"https://raw.githubusercontent.com/{repo}/{quote(file.path)}"
        name, folder = Path(file.path).name, pooch.os_cache("steadyguard") / repo
        return Path(pooch.create(folder, "", registry={name: None}, urls={name: url}, retry_if_failed=3).fetch(name))
    except Exception as error:  # the HTTP clients have no base class in common
        gated = " If it is gated, accept its terms on the hub and run `hf auth login`." if host == "hub" else ""
        raise UserError(
            f"Cannot download {file.path} from {repo} ({type(error).__name__}).{gated}"
            f" Offline, pass --data-dir with a folder that holds {file.copy}."
        ) from None
