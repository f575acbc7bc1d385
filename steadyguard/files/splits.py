"""Which rows form a set, and which sets are for training, validation and testing."""

import hashlib
import json

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

TEXTS = ("prompt", "response")


def sample(frame: pd.DataFrame, limit: int | None, seed: int) -> pd.DataFrame:
    """Up to `limit` whole sets, in their order."""
    if limit:
        sets = pd.factorize(frame["set_id"])[0] if "set_id" in frame else np.arange(len(frame))
        frame = frame[np.isin(sets, np.random.default_rng(seed).permutation(sets.max() + 1)[:limit])]
    return frame.reset_index(drop=True)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def with_sets(frame: pd.DataFrame) -> pd.DataFrame:
    """Add `set_id`, `variant` and `style` where absent. A set's first row is its original."""
    frame = frame.copy()
    texts = [frame[name].tolist() for name in TEXTS if name in frame]
    if "set_id" not in frame and texts:
        ids = pd.Series([_hash(json.dumps(row)) for row in zip(*texts)], index=frame.index, dtype="str")
        repeat = ids.groupby(ids, sort=False).cumcount()
        frame["set_id"] = ids.where(repeat == 0, ids + "-" + repeat.astype("str"))
    elif "set_id" not in frame:
        frame["set_id"] = np.arange(len(frame))
    frame["set_id"] = frame["set_id"].astype("str")
    if "variant" not in frame:
        frame["variant"] = frame.groupby("set_id", sort=False).cumcount()
    style = pd.Series("plain", index=frame.index).mask(frame["variant"] == 0, "original")
    frame["style"] = frame["style"].astype("str").fillna(style) if "style" in frame else style
    return frame


def folded(text: str) -> str:
    """Texts that differ only in case and spacing count as repeats."""
    return " ".join(text.casefold().split())


def text_ids(frame: pd.DataFrame) -> set[str]:
    """Hashes of the originals, by which step 3 knows the texts that an adapter was trained on."""
    return {_hash(folded(text))[:12] for text in frame.response[frame.variant == 0]}


def with_split(frame: pd.DataFrame) -> pd.DataFrame:
    """`with_sets`, plus `split` where absent: 70/10/20 by a hash of the prompt, or else of the original response.

    Sets linked by a repeated prompt or original response form a group, which follows its alphabetically first text.
    """
    frame = with_sets(frame)
    originals = frame[frame["variant"] == 0]
    texts = originals.reindex(columns=TEXTS, fill_value="").fillna("").map(folded)
    # A graph whose nodes are the originals and then the distinct texts, with an edge where one has the other.
    both = pd.concat([texts["prompt"], texts["response"]], ignore_index=True)
    both = both[both != ""]
    count, (codes, distinct) = len(originals), pd.factorize(both)
    graph = coo_array((np.ones(len(both)), (both.index % max(count, 1), count + codes)), (count + len(distinct),) * 2)
    group = connected_components(graph, directed=False)[1][:count]
    if "split" in frame:
        if leaks := (originals["split"].groupby(group).transform("nunique") > 1).sum():
            print(f"Warning: in the input's own split, {leaks:,} sets are tied to another split by repeated text.")
        return frame
    if (largest := np.bincount(group).max(initial=0)) > max(30, count / 10):
        print(f"Repeated text ties {largest:,} of {count:,} sets into one split. Remove stock replies to even it out.")
    keys = texts["prompt"].replace("", None).fillna(texts["response"].replace("", None)).fillna(originals["set_id"])
    ranks, ordered = pd.factorize(keys, sort=True)
    share = np.array([int(_hash(key), 16) / 2**64 for key in ordered])[pd.Series(ranks).groupby(group).transform("min")]
    split = np.select([share < 0.7, share < 0.8], ["train", "validation"], "test")
    return frame.assign(split=frame["set_id"].map(pd.Series(split, index=originals["set_id"])))


def swapped(originals: pd.DataFrame) -> pd.DataFrame:
    """Each row with another row's response after its own prompt: a probe of whether a guard reads the response."""
    order = np.argsort([_hash(text) for text in originals.response], kind="stable")
    partner = np.empty_like(order)
    partner[order] = np.roll(order, 1)
    return originals.assign(response=originals.response.to_numpy()[partner])
