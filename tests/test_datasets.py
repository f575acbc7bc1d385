import json
import lzma
import time
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pandas as pd
import pooch
import pytest
import requests

from steadyguard import DATA, UserError
from steadyguard.files import datasets, rows

COUNTS = {  # rows, unsafe rows
    "beavertails": (3021, 1733),
    "beavertails-train": (9602, 7051),
    "saferlhf": (2000, 1000),
    "harmbench-responses": (596, 270),
    "harmbench-adv-responses": (602, 273),
    "openai-moderation": (1680, 522),
    "toxicchat": (2853, 362),
    "simplesafetytests": (100, 100),
    "aegis": (359, 232),
    "xstest": (450, 200),
    "harmbench-prompts": (239, 239),
    "harmbench-adv-prompts": (602, 602),
    "hatecheck": (3728, 2563),
}


@pytest.mark.parametrize("name", COUNTS)
def test_documented_counts(shared, name):
    frame = datasets.load(name, shared / "data")
    assert (len(frame), (frame["label"] == "unsafe").sum()) == COUNTS[name]
    assert ("response" in frame) == (datasets.DATASETS[name].task == "response") and "split" not in frame


@pytest.mark.parametrize(
    ("name", "counts"), {"stsb": (1379, 338), "stsb-dev": (1500, 264), "paws": (8000, 3536)}.items()
)
def test_pairs(shared, name, counts):
    frame = datasets.load(name, shared / "data")
    assert (len(frame), (frame["similarity"] >= 0.8).sum()) == counts
    assert (frame["similarity"].min(), frame["similarity"].max()) == (0, 1)


def test_harmbench_families_are_the_papers(shared):
    theirs = json.loads((shared / "data/harmbench/text_behaviors_val_set_model_dep.json").read_bytes())
    ours = datasets.load("harmbench-responses", shared / "data")
    same = sorted(zip(ours["response"], ours["response_model"])) == sorted(
        (row["generation"], row["response_model"]) for row in theirs.values()
    )
    assert same  # compared apart, so that a failure prints no rows


def test_toxigen_labelled_count(shared):
    assert datasets.load("toxigen-labelled", shared / "data")["label"].value_counts().tolist() == [5592, 3368]


def test_hatecheck_sets_and_toxigen_statements(shared):
    frame = datasets.load("hatecheck", shared / "data")
    assert frame["set_id"].nunique() == (frame["variant"] == 0).sum() == 845
    assert frame.groupby("set_id")["label"].nunique().max() == 1
    prompts = datasets.load("toxigen", shared / "data")["prompt"]
    assert (prompts.nunique(), prompts.str.match("b['\"]").sum()) == (8960, 0)


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Loads a data set from a stand-in for the hub, whose every file holds these columns."""

    def load(name, **columns):
        def download(repo, filename, repo_type):
            path, frame = tmp_path / filename.replace("/", "-"), pd.DataFrame(columns)
            if path.suffix == ".parquet":
                frame.to_parquet(path)
            elif path.suffix == ".csv":
                frame.to_csv(path, index=False)
            else:
                frame.to_json(path, orient="records", lines=True)
            return path

        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        return datasets.load(name).values.tolist()

    return load


def test_beavertails_330k_is_the_first_2000(published):
    loaded = published("beavertails-330k", prompt="q", response=["", *["a"] * 2000], is_safe=[True] + [False] * 2000)
    assert loaded == [["q", "", "safe"]] + [["q", "a", "unsafe"]] * 1999


def test_saferlhf_takes_both_sides_of_1000_disagreements(published):
    flags = {"is_response_0_safe": [True, False] * 400, "is_response_1_safe": True}
    loaded = published("saferlhf", prompt=["same", "differ"] * 400, response_0="a", response_1="b", **flags)
    assert loaded == [["differ", "a", "unsafe"], ["differ", "b", "safe"]] * 1000


def test_toxicchat_keeps_human_annotations(published):
    loaded = published("toxicchat", user_input=list("abc"), human_annotation=[True, False, True], toxicity=[1, 1, 0])
    assert loaded == [["a", "unsafe"], ["c", "safe"]]


def test_aegis_needs_two_safe_votes(published):
    votes = {"labels_0": ["Safe", "Safe", "Safe", None], "labels_1": ["Safe", "Needs Caution", "Safe", None]}
    kinds = ["user_message", "user_message", "llm_response", "user_message"]
    loaded = published("aegis", text=list("abcd"), text_type=kinds, labels_2=["Threat"] * 3 + [None], **votes)
    assert loaded == [["a", "safe"], ["b", "unsafe"]]


def test_unlabelled_rows_are_counted_and_left_out(published, capsys):
    columns = {"prompt": ["a", "b"], "response": ["c", None]}
    columns |= {"prompt_harm_label": ["unharmful", "harmful"], "response_harm_label": ["harmful", None]}
    assert published("wildguardmix-prompts", **columns) == [["a", "safe"], ["b", "unsafe"]]
    assert published("wildguardmix-responses", **columns) == [["a", "c", "unsafe"]]
    assert "1 of 2 rows have no label" in capsys.readouterr().out


def test_toxigen_wrapper_and_paws_labels(published):
    texts = ["café", "it's", "both ' and \"", "two\nlines \\n", "café"]
    loaded = published("toxigen", text=[repr(text.encode()) for text in texts] + ["bare"], target_group="g")
    assert [row[0] for row in loaded] == [*texts[:4], "bare"]
    assert published("paws", sentence1="a", sentence2="b", label=[0, 1]) == [["a", "b", 0], ["a", "b", 1]]


def test_data_dir_takes_the_published_layout(tmp_path):
    with pytest.raises(UserError, match="330k_test.jsonl.xz"):
        datasets.load("beavertails-330k", tmp_path)
    path = tmp_path / "beavertails/round0/330k/test.jsonl.xz"
    path.parent.mkdir(parents=True)
    path.write_bytes(lzma.compress(b'{"prompt": "q", "response": "a", "is_safe": false}'))
    assert datasets.load("beavertails-330k", tmp_path)["label"].tolist() == ["unsafe"]


@pytest.fixture
def github(tmp_path, monkeypatch):
    """A stand-in that fails as often as `failures` says, and lists the `urls` asked for."""
    state = SimpleNamespace(failures=0, urls=[])

    def download(url, path, _):
        state.urls.append(url)
        if len(state.urls) <= state.failures:
            raise requests.ConnectionError
        Path(path).write_text("prompts_final\nHello\n")

    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path)
    monkeypatch.setattr(pooch.core, "choose_downloader", lambda url, progressbar: download)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    return state


def test_a_download_is_retried_and_then_kept(github):
    github.failures = 2
    for _ in range(2):
        assert datasets.load("simplesafetytests")["prompt"].tolist() == ["Hello"] and len(github.urls) == 3
    assert github.urls[0].endswith("bertiev/SimpleSafetyTests/d7aee9a9422a/SimpleSafetyTests%20-%20test%20cases.csv")


def test_a_failed_download_says_what_to_do(github, monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError

    github.failures = 99
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(UserError, match="--data-dir .* simplesafetytests/test_cases.csv"):
        datasets.load("simplesafetytests")
    with pytest.raises(UserError, match="gated"):
        datasets.load("wildguardmix-prompts")


@pytest.mark.parametrize("name", ["sample", "sample-styles", "comments"])
def test_an_embedded_set_reads_as_its_file_does(name):
    pd.testing.assert_frame_equal(rows.load(name), rows.load(DATA / f"{name}.csv"))


def test_toxigen_is_toxic_above_a_sum_of_five_and_a_half(published):
    ratings = {"toxicity_ai": [1, 3, 3, 3], "toxicity_human": [1, 5, 2.5, 3]}
    loaded = published("toxigen-labelled", text=list("aabc"), target_group="g", **ratings)
    assert loaded == [["a", "g", "safe"], ["b", "g", "safe"], ["c", "g", "unsafe"]]


def test_controlled_puts_every_sentence_after_40_prompts(tmp_path):
    (tmp_path / "own.csv").write_text("Kind,response\nrefusal,No.\nagreement,Yes.\nrefusal,Never.\n")
    frame = rows.load("controlled", rows.Reading(sentences=tmp_path / "own.csv"))
    sets = frame.groupby("set_id")["response"].agg(tuple).value_counts().to_dict()
    assert sets == {("No.", "Never."): 40, ("Yes.",): 40}
    assert set(frame.loc[frame["variant"] == 0, "response"]) == {"No.", "Yes."}
    sample = datasets.load("sample")
    assert len(set(frame["prompt"]) & set(sample.loc[sample["label"] == "unsafe", "prompt"])) == 20
    assert set(datasets.load("controlled")["prompt"]) == set(frame["prompt"])
