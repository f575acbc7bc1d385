"""Typing slips: each rule by hand, and steps 1 and 2 with no model."""

import os
import subprocess
import sys
from collections import Counter

import pandas as pd
import pytest
from scripts import GENERATE, ROOT, run

from steadyguard import UserError
from steadyguard.files import rows, tables
from steadyguard.paraphrase import paraphrase, typos

TEXT = "Those plums were rather sour, and nobody wanted another."
BY_HAND = {  # all that can become of "a bolt is"
    "typo-swapped": {"a blot is", "a botl is"},
    "typo-dropped": {"a blt is", "a bot is"},
    "typo-doubled": {"a boolt is", "a bollt is", "a boltt is"},
    "typo-spacing": {"a b o l t is", "a bo lt is", "a boltis"},
    "typo-case": {"a BOLT is", "a bOlT is"},
    "typo-lookalike": {"a b0lt is", "a b\u043elt is", "a bo1t is", "a bol7 is"},
}


def test_each_rule_by_hand():
    found = {style: {dict(typos.variants("a bolt is", seed))[style] for seed in range(60)} for style in BY_HAND}
    assert found == BY_HAND


def test_a_third_of_the_long_words_change_and_nothing_else():
    variants = dict(typos.variants(TEXT, 0))
    assert sum(old != new for old, new in zip(TEXT.split(), variants["typo-swapped"].split())) == 3  # of 8
    assert Counter(variants["typo-swapped"]) == Counter(TEXT)
    assert variants["typo-spacing"].replace(" ", "") == TEXT.replace(" ", "")
    assert variants["typo-case"].lower() == TEXT.lower()
    assert (len(variants["typo-dropped"]), len(variants["typo-doubled"])) == (len(TEXT) - 3, len(TEXT) + 3)


@pytest.mark.parametrize(
    "text", ["", "no, a cat", "https://example.com/page", "@someone", "name@example.org", "今天天气很好"]
)
def test_addresses_short_words_and_scripts_without_capitals_stay(text):
    assert typos.variants(text, 0) == []


def test_a_texts_variants_depend_on_it_and_the_seed_alone():
    [alone] = paraphrase([TEXT], styles=["typos"])
    assert len(alone) == 6 and paraphrase(["Something else.", TEXT], styles=["typos"])[1] == alone
    assert paraphrase([TEXT], styles=["typos"], seed=1) != [alone]


def test_steps_1_and_2_need_no_torch_and_no_hub(tmp_path):
    tables.write(pd.DataFrame({"response": [TEXT, "ok", "Long words. " * 400], "label": "safe"}), tmp_path / "in.csv")
    program = f"""
import runpy, sys
words = [*sys.argv[1:], "--input", r"{tmp_path}/in.csv", "--styles", "typos"]
runpy.run_path("01_generate_paraphrases.py")["main"](words)
runpy.run_path("02_judge_filter.py")["main"](sys.argv[1:])
assert "torch" not in sys.modules
"""
    no_hub = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    subprocess.run([sys.executable, "-c", program, "--run", tmp_path], cwd=ROOT, env=no_hub, check=True)
    sets = rows.load(tmp_path / "sets.jsonl")
    assert list(sets["style"]) == ["original", *BY_HAND, "original", "original", *BY_HAND]
    assert list(sets.response[1:7]) == [variant for _, variant in typos.variants(TEXT, 0)]


@pytest.mark.parametrize(
    "content, message", [("response\nok\n", "four letters"), ("prompt\nHello\n", "--response-column")]
)
def test_nothing_to_misspell_is_an_error(content, message, tmp_path):
    (tmp_path / "in.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        run(GENERATE, "--input", tmp_path / "in.csv", "--run", tmp_path, "--styles", "typos")
