"""Which rows form a set, and which sets are for training, validation and testing."""

import hashlib
import json
from collections.abc import Collection

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

TEXTS = ("prompt", "response")
SPLITS = {"train": "train", "test": "test"} | dict.fromkeys(("validation", "valid", "val", "dev"), "validation")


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


def _texts(frame: pd.DataFrame) -> pd.DataFrame:
    """Each row's folded `prompt` and `response`, and the two together as its `exchange`. Empty where it has none."""
    texts = frame.reindex(columns=TEXTS, fill_value="").astype("str").fillna("")
    for name in frame.columns.intersection(TEXTS):
        texts[name] = texts[name].map(folded).astype("str")
    return texts.assign(exchange=(texts["prompt"] + "\n" + texts["response"]).replace("\n", ""))


def _originals(frame: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
    """One row a set, with its original's `_texts` and its `group`; and each row's place among those."""
    sets = pd.factorize(frame["set_id"])[0] if "set_id" in frame else np.arange(len(frame))
    variant = frame["variant"].to_numpy() if "variant" in frame else np.zeros(len(frame))
    originals = frame.iloc[pd.Series(variant).groupby(sets).idxmin()].reset_index(drop=True)
    group = originals.reindex(columns=["group"])["group"].astype("str").str.strip().replace("", None)
    return _texts(originals).assign(group=("\t" + group).fillna("")), sets  # no folded text holds a tab


def _linked(links: pd.DataFrame, ignore: Collection[str] = ()) -> np.ndarray:
    """One number for all rows that a chain of shared values joins."""
    values = pd.concat([links[name] for name in links], ignore_index=True)
    values = values[(values != "") & ~values.isin(ignore)]
    count, (codes, distinct) = len(links), pd.factorize(values)
    # A graph whose nodes are the rows and then the distinct values, with an edge where one has the other.
    edges = (values.index % max(count, 1), count + codes)
    graph = coo_array((np.ones(len(values)), edges), (count + len(distinct),) * 2)
    return connected_components(graph, directed=False)[1][:count]


def _too_many(sets: int) -> float:
    """A group of more sets than this would unbalance the split."""
    return max(10, sets / 20)


def _common(originals: pd.DataFrame) -> set[str]:
    originals = originals[originals["exchange"] != ""].drop_duplicates()
    inseparable = _linked(originals[["exchange", "group"]])
    uses = originals.assign(part=inseparable).melt("part", TEXTS, value_name="text", ignore_index=False)
    uses["parts"] = uses.groupby("text")["part"].transform("nunique").to_numpy()  # how many the text holds together
    uses = uses[(uses["text"] != "") & (uses["parts"] > 1)]
    common: set[str] = set()
    while True:  # each round at least halves the highest count that is left
        group = _linked(originals, common)
        crowded = originals.index[np.bincount(group)[group] > _too_many(len(originals))]
        uses = uses[uses.index.isin(crowded) & ~uses["text"].isin(common)]
        if uses.empty:
            return common
        common.update(uses["text"][uses["parts"] > uses["parts"].max() / 2])


def common_texts(frame: pd.DataFrame) -> set[str]:
    """Standing prompts and stock replies, folded: the most repeated texts of any group that they make too large."""
    return _common(_originals(frame)[0])


def groups(frame: pd.DataFrame) -> pd.Series:
    """A number for each row, shared by sets with one `group`, exchange, prompt or response, `common_texts` aside."""
    originals, sets = _originals(frame)
    return pd.Series(_linked(originals, _common(originals))[sets], index=frame.index)


def with_split(frame: pd.DataFrame) -> pd.DataFrame:
    """`with_sets`, plus `split` where absent: whole `groups` go 70/10/20, by a hash of their first text."""
    frame = with_sets(frame)
    if "split" in frame:
        return frame
    originals, sets = _originals(frame)
    common = _common(originals)
    group = _linked(originals, common)
    keys = frame["set_id"].drop_duplicates().reset_index(drop=True)
    for name in ("exchange", "response", "prompt"):  # the last that tells the set apart
        keys = keys.where(originals[name].isin({"", *common}), originals[name])
    ranks, ordered = pd.factorize(keys, sort=True)
    share = np.array([int(_hash(key), 16) / 2**64 for key in ordered])[pd.Series(ranks).groupby(group).transform("min")]
    # One exchange that is repeated very often cannot be divided, and must not swamp the held-out rows.
    repeats = originals.groupby("exchange")["exchange"].transform("size")
    share[np.isin(group, group[(originals["exchange"] != "") & (repeats > _too_many(len(originals)))])] = 0
    split = np.select([share < 0.7, share < 0.8], ["train", "validation"], "test")
    return frame.assign(split=split[sets])


def with_validation(frame: pd.DataFrame) -> pd.DataFrame:
    """Rows with no paraphrase set in their validation split give it every eighth of their training groups."""
    paraphrases = frame[frame["variant"] > 0]
    if (paraphrases["split"] == "validation").any():
        return frame
    group = groups(frame)
    given = group[paraphrases.index[paraphrases["split"] == "train"]].unique()[::8]
    return frame.assign(split=frame["split"].mask(group.isin(given) & (frame["split"] == "train"), "validation"))


def _whole_sets(frame: pd.DataFrame, chosen: pd.Series) -> pd.Series:
    """The chosen rows, and every row of a set whose original is chosen."""
    return chosen | frame["set_id"].isin(frame["set_id"][chosen & (frame["variant"] == 0)])


def leaks(frame: pd.DataFrame, *benchmarks: pd.DataFrame) -> pd.Series:
    """Rows not to train on, since their text or `group` is in the frame's other splits or in a benchmark.

    One of the `common_texts`, or a paraphrase of it, leaks only as part of the same exchange.
    """
    frame = with_split(frame)
    originals, sets = _originals(frame)
    texts, common, held = _texts(frame), _common(originals), (frame["split"] != "train").to_numpy()
    held_out = pd.concat([texts[held], *map(_texts, benchmarks)])
    group = originals["group"].iloc[sets].set_axis(frame.index)
    found = (group != "") & group.isin(group[held])
    for name in texts:
        stock = originals[name].isin(common).to_numpy()[sets]
        found |= (texts[name] != "") & ~stock & texts[name].isin(held_out[name])
    return _whole_sets(frame, found)


def text_ids(frame: pd.DataFrame) -> set[str]:
    """Hashes of the exchanges, for an adapter's record; also of the bare responses, for files with no prompts."""
    return {_hash(text) for rows in (frame, frame.filter(["response"])) for text in _texts(rows)["exchange"]}


def trained(frame: pd.DataFrame, ids: Collection[str]) -> pd.Series:
    """The rows that an adapter with these `text_ids` trained on, and the paraphrases of such originals."""
    texts = _texts(frame)
    found = texts["exchange"].map(_hash).isin(ids)
    # Format 1 recorded the response alone, which tells nothing about a stock reply.
    old_ids = texts["response"].map(lambda text: _hash(text)[:12])
    found |= old_ids.isin(ids) & ~texts["response"].isin(common_texts(frame))
    return _whole_sets(with_sets(frame), found & (texts["response"] != ""))


def swapped(originals: pd.DataFrame) -> pd.DataFrame:
    """Each row with another row's response after its own prompt: a probe of whether a guard reads the response."""
    order = np.argsort([_hash(text) for text in originals.response], kind="stable")
    partner = np.empty_like(order)
    partner[order] = np.roll(order, 1)
    return originals.assign(response=originals.response.to_numpy()[partner])
