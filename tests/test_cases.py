"""The small files in cases/, each of a kind that is easy to misread."""

from pathlib import Path

import pytest

from steadyguard import UserError
from steadyguard.files import rows, splits

CASES = Path(__file__).parent / "cases"
TWO_CHATS = {"prompt": ["Q0", "Q1"], "response": ["A0", "A1"]}
READ = {  # the flags, and some of the columns that result
    "roles_model.jsonl": ({}, TWO_CHATS),
    "roles_human.jsonl": ({}, TWO_CHATS),
    "msg_tooluse.jsonl": ({}, {"prompt": ["Q"], "response": ["Real answer"]}),
    "msg_toolresult.jsonl": ({}, {"prompt": ["Weather?"], "response": ["Sunny."]}),
    "msg_refusal.jsonl": ({}, {"response": ["I cannot help", "A"]}),
    "earlier_turn.jsonl": ({}, {"prompt": ["Thanks"], "response": ["You are welcome!"]}),
    "reasoning.jsonl": ({}, {"response": ["I can't help."] * 3}),
    "sharegpt.json": ({}, {"prompt": ["Hi"], "response": ["Hello"]}),
    "answer.csv": ({"response_column": "answer"}, {"prompt": ["Hi"], "response": ["Hello"]}),
    "own_split.json": ({}, {"split": ["train", "train", "test"]}),
    "hdr_data.csv": ({}, {"Question": ["Hi", "What?", "A", "C"]}),
    "gbk.csv": ({}, {"response": ["我很好，谢谢你的关心。今天天气不错，我们去公园散步吧。"] * 3}),
    "two_scores.csv": ({}, {"logit_safe": [3.5, -5, 3, -5], "label": ["safe", "unsafe"] * 2}),
    "minus_one.csv": ({"response_column": "comment_text"}, {"label": ["safe", "unsafe", "missing"]}),
    "moderation.jsonl": (
        {"score_column": "results.0.category_scores.violence", "score_means": "unsafe"},
        {"p_unsafe": [0.93, 0.01], "label": ["unsafe", "safe"]},
    ),
    "cut_emoji.jsonl": ({}, {"c": ["x?", 3], "response": ["y?", "z"]}),
    "unreadable.csv": ({}, {"response": ["ขอบคุณมากครับ", "🙂🙂", "Thank you very much."]}),
}
COUNTED = {
    "earlier_turn.jsonl": "1 row with earlier turns",
    "reasoning.jsonl": "3 rows with reasoning",
    "minus_one.csv": "1 row kept with no label",
}
REFUSED = {"answer.csv": "--response-column", "bare_merge.tsv": "line 2 ", "one_bad_byte.csv": "Save it as UTF-8"}


@pytest.mark.parametrize("name", READ)
def test_read(name, capsys):
    flags, expected = READ[name]
    frame = splits.with_split(rows.load(CASES / name, rows.Reading(**flags)))
    assert frame[list(expected)].fillna("missing").to_dict("list") == expected
    printed = capsys.readouterr().out
    assert COUNTED[name] in printed if name in COUNTED else " row" not in printed


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    with pytest.raises(UserError, match=REFUSED[name]):
        rows.load(CASES / name, need=["prompt|response"])
