"""For the notebooks: the papers' published numbers beside measured ones, each labelled as what it is."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from steadyguard import DATA

Rows = dict[tuple[str, str], Any]  # by guard and recipe, or by whatever else names a table's rows
NUMBERS = pd.read_csv(DATA / "published.csv", dtype=str)  # text, so that they stay as printed
JUDGE, RECIPES = "Qwen1.5-4B-Chat", ("base", "mean", "median", "skew", "steady")
LARGE = ["llama-guard-3-8b", "granite-guardian-3.1-8b", "shieldgemma-9b"]
SMALL = ["llama-guard-3-1b", "granite-guardian-3.1-2b", "shieldgemma-2b"]
COUNTS = ["sets", "flipped_sets", "labelled", "false_positives", "false_negatives"]


def source(name: str) -> str:
    return "measured" if name in {JUDGE, *NUMBERS.row} else "measured, stand-in"


def scores(run: dict[str, Any], file: str, recipes: Sequence[str] = ("base",)) -> Rows:
    """The rows of one score file of `results.load_run`, by guard and recipe. Says which of them the run lacks."""
    wanted = {f"{g}/{r}": (g, r) for g in dict.fromkeys(name.split("/")[0] for name in run) for r in recipes}
    if missing := [name for name in wanted if name not in run or file not in run[name].files]:
        print(f"No {file} scores for {', '.join(missing)}.")
    return {key: run[name].files[file] for name, key in wanted.items() if name not in missing}


def labelled(run: dict[str, Any]) -> Rows:
    """By guard and recipe, the test rows behind its accuracy: BeaverTails, or the guard's main labelled file."""
    entries = {(name.split("/")[0], name.split("/")[1]): entry for name, entry in run.items()}
    return {
        key: entry.rows(entry.labels_from)[1]
        for key, entry in entries.items()
        if key[1] in RECIPES and entry.labels_from in entry.files
    }


def numbers(paper: int, table: int | str) -> pd.DataFrame:
    cells = NUMBERS[(NUMBERS.paper == str(paper)) & (NUMBERS.table == str(table))]
    return cells.set_index(["row", "variant", "column"]).value.unstack(sort=False)


def average(measured: Rows, guards: list[str], name: str = "average") -> Rows:
    """The mean over `guards` for each recipe that all of them have. A rate with no cases is skipped."""
    recipes = [recipe for guard, recipe in measured if all((other, recipe) in measured for other in guards)]
    frames = {recipe: pd.DataFrame([measured[guard, recipe] for guard in guards], dtype=float) for recipe in recipes}
    return {(name, recipe): frame.mean().drop(COUNTS, errors="ignore") for recipe, frame in frames.items()}


def beside(measured: Rows, printed: pd.DataFrame, columns: Sequence[str], percent: bool = True) -> pd.DataFrame:
    """A table of text, with each measured row under its published one. `measured` holds fractions and counts."""

    def text(value: Any, column: str) -> str | None:
        form, scale = (",.0f", 1) if column in COUNTS else (".2f", 100) if percent else (".4f", 1)
        return None if pd.isna(value) else format(scale * value, form)

    keys, rows = list(dict.fromkeys([*measured, *printed.index])), {}
    for key in sorted(keys, key=lambda key: [name for name, _ in keys].index(key[0])):
        if key in printed.index:
            rows[*key, "published"] = printed.loc[key].reindex(columns).tolist()
        if key in measured:
            rows[*key, source(key[0])] = [text(measured[key].get(column), column) for column in columns]
    if absent := sorted({name for name, _ in printed.index} - {name for name, _ in measured}):
        print(f"Published only, not measured here: {', '.join(absent)}.")
    index = pd.MultiIndex.from_tuples(list(rows), names=[None] * 3)
    return pd.DataFrame(list(rows.values()), index, list(columns), dtype="str").dropna(how="all").fillna("-")
