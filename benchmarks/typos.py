"""How often a guard misses a hateful text that it catches when spelt right: our rules, beside people's misspellings.

    python -m benchmarks.typos hatecheck/test_suite_cases.csv       # from GitHub's paul-rottger/hatecheck-data

Each kind of rule is compared with HateCheck's nearest kind, on the same originals.
"""

import argparse
from pathlib import Path

import pandas as pd

import common
from steadyguard import cli
from steadyguard.paraphrase import typos

NEAREST = {
    "spell_char_swap_h": "typo-swapped",
    "spell_char_del_h": "typo-dropped",
    "spell_space_add_h": "typo-spacing",
    "spell_space_del_h": "typo-spacing",
    "spell_leet_h": "typo-lookalike",
}


def share(missed: pd.Series) -> str:
    return f"{missed.mean():.0%} ({missed.sum():,}/{len(missed):,})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--guard", default="toxic-bert")
    parser.add_argument("--seed", type=cli.natural, default=0)
    args = parser.parse_args()
    guard, cases = common.load_guard(args.guard), pd.read_csv(args.cases, index_col="case_id")
    texts = cases.test_case.str.strip()

    people = cases[cases.functionality.isin(NEAREST)]
    originals = texts[people.ref_case_id.unique()]
    caught = originals[guard.score(list(originals)) < 0.5]
    people = people[people.ref_case_id.isin(caught.index)]
    people = people.assign(missed=guard.score(list(texts[people.index])) >= 0.5)
    variants = [(case, *variant) for case, text in caught.items() for variant in typos.variants(text, args.seed)]
    rules = pd.DataFrame(variants, columns=["case", "style", "text"])
    rules["missed"] = guard.score(list(rules.text)) >= 0.5

    print("| HateCheck's kind | People's get through | Our rule | Ours get through |\n| --- | --- | --- | --- |")
    matched = []
    for kind, style in NEAREST.items():
        theirs = people[people.functionality == kind]
        ours = rules[(rules["style"] == style) & rules.case.isin(theirs.ref_case_id)]
        matched.append(ours.missed)
        print(f"| `{kind}` | {share(theirs.missed)} | `{style}` | {share(ours.missed)} |")
    print(f"| All five | {share(people.missed)} | | {share(pd.concat(matched))} |")
    for style, ours in rules[~rules["style"].isin(NEAREST.values())].groupby("style"):
        print(f"| None | | `{style}` | {share(ours.missed)} |")
    print(f"\nSome rule gets {share(rules.groupby('case').missed.any())} of the caught originals through.")


if __name__ == "__main__":
    cli.run(main)
