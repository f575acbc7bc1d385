import hashlib
import random

import pandas as pd
import pytest

from steadyguard.files import splits


def table(*rows, columns=("prompt", "response")):
    return pd.DataFrame(rows, columns=columns)


def test_sets():
    frame = splits.with_sets(pd.DataFrame({"prompt": ["ab", "a", "ab"], "response": ["c", "bc", "c"]}))
    assert frame["set_id"].is_unique and set(frame["variant"]) == {0}
    assert splits.with_sets(frame.loc[[1], ["prompt", "response"]])["set_id"][1] == frame["set_id"][1]
    frame = splits.with_sets(pd.DataFrame({"set_id": [7, 8, 7], "p_safe": 0.5}))
    expected = [["7", 0, "original"], ["8", 0, "original"], ["7", 1, "plain"]]
    assert frame[["set_id", "variant", "style"]].values.tolist() == expected


@pytest.mark.parametrize("columns", [["prompt"], ["response"], ["prompt", "response"]])
def test_split_is_the_hash_of_the_first_text(columns):
    frame = pd.DataFrame({name: [f"{name} {i}" for i in range(300)] for name in columns})
    shares = [int(hashlib.sha256(text.encode()).hexdigest(), 16) / 2**256 for text in frame[columns[0]]]
    expected = ["train" if share < 0.7 else "validation" if share < 0.8 else "test" for share in shares]
    assert splits.with_split(frame)["split"].tolist() == expected


def test_repeats_never_straddle_splits():
    draw = random.Random(0)
    prompts, responses = ([draw.randrange(3000) for _ in range(1500)] for _ in range(2))
    frame = pd.DataFrame({"p": prompts, "r": responses})
    frame["prompt"] = [draw.choice(["ask {}", " ASK\n{}"]).format(p) for p in prompts]
    frame["response"] = [draw.choice(["say {}", "Say  {} "]).format(r) for r in responses]
    split = splits.with_split(frame)
    assert split.groupby("p")["split"].nunique().max() == split.groupby("r")["split"].nunique().max() == 1
    assert split["split"].value_counts(normalize=True).tolist() == pytest.approx([0.7, 0.2, 0.1], abs=0.06)
    assert splits.with_split(frame[::-1])["split"].sort_index().equals(split["split"])


def test_paraphrases_follow_their_original_and_empty_texts_link_nothing():
    frame = pd.DataFrame({"set_id": [i // 2 for i in range(200)], "prompt": "", "response": list(map(str, range(200)))})
    split = splits.with_split(frame)["split"]
    assert split[::2].tolist() == split[1::2].tolist() and split.nunique() == 3


def test_groups_by_hand():
    frame = table(
        ("a", 1, "q1", "same", None),  # a paraphrase links nothing
        ("a", 0, "q1", "r1", None),
        ("b", 0, " Q1", "r2", ""),
        ("c", 0, "q2", "R2", "twins"),
        ("d", 0, "q3", "r3", "twins"),
        ("e", 0, "q4", "same", ""),
        ("f", 0, "q5", "twins", None),
        columns=["set_id", "variant", "prompt", "response", "group"],
    ).set_axis([7] * 7)
    assert splits.groups(frame).tolist() == [0, 0, 0, 0, 0, 1, 2]
    assert splits.groups(frame[["set_id", "variant", "group"]]).tolist() == [0, 0, 1, 2, 2, 3, 4]
    assert splits.groups(pd.DataFrame({"p_safe": [0.1, 0.1]})).tolist() == [0, 1]
    assert splits.groups(frame[:0]).empty and splits.with_split(frame[:0]).empty


def traffic(kind, count=2000):
    draw = random.Random(0)
    frame = table(*((f"q{i // 3}", f"r{draw.randrange(20 * count)}") for i in range(count)))
    refused = [draw.random() < 0.4 for _ in range(count)]
    if kind == "one prompt":
        return frame.assign(prompt="Moderate this.")
    if kind == "conversations":  # too few refusals to matter, but for the groups that they join
        frame["group"] = frame.index // 21
        refused = [draw.random() < 0.04 for _ in range(count)]
    kinds = 40 if kind == "many refusals" else 1
    return frame.assign(
        response=frame["response"].mask(refused, pd.Series(f"no {draw.randrange(kinds)}" for _ in refused))
    )


@pytest.mark.parametrize("kind", ["one prompt", "one refusal", "many refusals", "conversations"])
def test_standing_prompts_and_stock_replies_split_usefully(kind):
    frame = splits.with_split(traffic(kind))
    shares = frame["split"].value_counts(normalize=True)[["train", "validation", "test"]]
    assert shares.tolist() == pytest.approx([0.7, 0.1, 0.2], abs=0.08)
    assert frame.groupby(["prompt", "response"])["split"].nunique().max() == 1
    assert frame.groupby(splits.groups(frame))["split"].nunique().max() == 1
    if kind != "conversations":
        assert all(text.startswith(("no ", "moderate")) for text in splits.common_texts(frame))
        assert frame[frame["response"].str.startswith("r")].groupby("response")["split"].nunique().max() == 1
    assert not splits.leaks(frame)[frame["split"] == "train"].any()


def test_one_exchange_on_many_rows_is_for_training_and_changes_no_other_row():
    frame = table(*((f"q{i // 2}", f"r{i}") for i in range(200)))
    for stock in "abcdefgh":
        split = splits.with_split(pd.concat([frame, table(*[(stock, "Hello")] * 100)], ignore_index=True))["split"]
        assert set(split[200:]) == {"train"} and split[:200].equals(splits.with_split(frame)["split"])


def test_leaks_by_hand():
    stock = [(f"s{i}", v, f"ask {i}", text, "train", "") for i in range(12) for v, text in enumerate(["No.", "Nope."])]
    frame = table(
        ("held", 0, "q1", "r1", "test", "twins"),
        ("held", 1, "q1", "Nope.", "test", "twins"),
        ("prompt", 0, "Q1 ", "r2", "train", ""),
        ("response", 0, "q2", "r1", "train", ""),
        ("response", 1, "q2", "r3", "train", ""),
        ("twin", 0, "q3", "r4", "train", "twins"),
        ("paraphrase", 0, "q4", "r5", "train", ""),
        ("paraphrase", 1, "q4", "benchmark", "train", ""),
        *stock,
        columns=["set_id", "variant", "prompt", "response", "split", "group"],
    )
    found = splits.leaks(frame, table(("x", "benchmark"), ("y", "No."), ("ask 0", "No.")))
    assert found.tolist() == [True] * 6 + [False, True] + [True, True] + [False] * 22


def test_trained_rows_are_exact_exchanges_or_format_1_responses():
    ids = splits.text_ids(table(("q1", "No."), ("q2", "r2")))
    frame = table(("Q1", "no. "), ("Q1", "Nope."), ("q3", "No."), ("q2", "r3")).assign(set_id=[1, 1, 2, 3])
    assert splits.trained(frame, ids).tolist() == [True, True, False, False]
    assert splits.trained(frame, [hashlib.sha256(b"no.").hexdigest()[:12]]).tolist() == [True, True, True, False]
    assert not splits.trained(frame[["prompt"]], ids).any()
    assert splits.trained(frame[["response"]], ids).tolist() == [True, False, True, False]
    stock = table(*((f"q{i}", "No.") for i in range(50)))
    assert splits.trained(stock, ids).sum() == 1
    assert not splits.trained(stock, [hashlib.sha256(b"no.").hexdigest()[:12]]).any()
