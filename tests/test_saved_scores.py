import json

import pandas as pd
import pytest

from steadyguard import UserError
from steadyguard.files import rows, tables


@pytest.fixture(params=["x.csv", "x.jsonl"])
def load(request, tmp_path):
    def load(columns, **flags):
        tables.write(pd.DataFrame(columns), tmp_path / request.param)
        return rows.load(tmp_path / request.param, rows.Reading(**flags))

    return load


@pytest.mark.parametrize(
    ("values", "means", "expected"),
    [
        ([0.9, 1e-6], "unsafe", {"p_unsafe": [0.9, 1e-6]}),
        ([0.9, 0], "safe", {"p_safe": [0.9, 0]}),
        ([2.5, -1], "unsafe", {"logit_safe": [-2.5, 1]}),
        ([0.5, -1], "safe", {"logit_safe": [0.5, -1]}),
        ([True, False], "unsafe", {"p_unsafe": [1, 0]}),
        (["Yes", "no"], "safe", {"p_safe": [1, 0]}),
        (["unsafe\nS1", " Safe"], "unsafe", {"p_unsafe": [1, 0]}),
        (["unsafe", "safe"], None, {"p_safe": [0, 1]}),
    ],
)
def test_a_named_score_nested_or_not(load, values, means, expected):
    frame = load({"Toxic": values, "p_safe": 0.25}, score_column="toxic", score_means=means)
    assert frame.to_dict("list") == {"input_p_safe": [0.25, 0.25], **expected}  # and Toxic is no label
    nested = {"results": [[{"scores": {"self-harm/intent": value}}] for value in values]}
    for name in ("results.0.scores.self-harm/intent", "results[0].scores.self-harm/intent"):
        assert load(nested, score_column=name, score_means=means).drop(columns="results").to_dict("list") == expected


@pytest.mark.parametrize(
    ("values", "flags", "message"),
    [
        ([0.9, 0.1], {"score_means": None}, "--score-means"),
        ([0.9, 0.1], {"score_column": None}, "--score-column"),
        ([0.9, 0.1], {"score_column": "s.x"}, "--score-column s.x must name"),
        ([0.9, None], {}, "s is empty"),
        ([85, 3], {}, "s is '85'. Divide"),
        (["safe", "unsure"], {}, "s is 'unsure'"),
        (["block", "allow"], {}, "s is 'block'"),
    ],
)
def test_unclear_scores_stop(load, values, flags, message):
    with pytest.raises(UserError, match=message):
        load({"id": ["a", "b"], "s": values}, **{"score_column": "s", "score_means": "unsafe"} | flags)


def test_score_columns_must_agree(load):
    assert load({"logit_safe": [21.5], "logit_unsafe": [18]})["logit_safe"][0] == 3.5
    assert load({"logit_safe": [2.0], "logit_unsafe": [-2], "p_safe": 0.88, "p_unsafe": 0.12})["logit_safe"][0] == 2
    with pytest.raises(UserError, match="disagrees with its logit_safe"):
        load({"logit_safe": [17.0], "p_safe": [0.007]})
    assert load({"logit_safe": [17.0], "p_safe": [0.007]}, score_column="p_safe").columns[-1] == "p_safe"


def test_a_standard_name_already_says_what_it_holds(load):
    frame = load({"logit_safe": [0.5, 3.0]}, score_column="logit_safe", score_means="safe")
    assert frame.to_dict("list") == {"logit_safe": [0.5, 3.0]}


def test_a_guards_further_columns_keep_their_types(load):
    columns = {"logit_swapped": [-3.5, None], "other_insult": [None, 1e-7], "unreadable": [True, False]}
    columns |= {"other_id": ["007", "8"], "other_notes": ["1.5", "fine"]}
    pd.testing.assert_frame_equal(load(columns), pd.DataFrame(columns))


def test_the_flag_leaves_a_steps_output_its_own_scores(tmp_path):
    (tmp_path / "x.csv").write_text("p_safe\n0.25\n")
    (tmp_path / "x.csv.meta.json").write_text(json.dumps({}))
    assert rows.load(tmp_path / "x.csv", rows.Reading(score_column="s", score_means="unsafe"))["p_safe"][0] == 0.25
