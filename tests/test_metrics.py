"""Targets, flip rates, label metrics and intervals, against hand-computed cases, scikit-learn and simulation."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit
from sklearn import metrics

import common
from steadyguard import UserError
from steadyguard.stats import intervals, measures
from steadyguard.stats.scores import GROUP, logits, tidy


def sets(*scores, column="p_safe"):
    rows = [(f"s{i}", variant, score) for i, one in enumerate(scores) for variant, score in enumerate(one)]
    return pd.DataFrame(rows, columns=["set_id", "variant", column])


def rows(z, safe):
    return pd.DataFrame({"logit_safe": z, "label": np.where(safe, "safe", "unsafe")})


@pytest.mark.parametrize(
    "z, skewness, target",
    [([0, 1, 2, 5, 9], 0.5, 1), ([-9, -5, -2, -1, 0], -0.5, -1), ([0, 1, 2, 3, 4], 0, 1.6), ([2, 2, 2, 2, 9], 0, 2)],
)
def test_skew_target(z, skewness, target):
    assert common.bowley_skewness(z) == pytest.approx(skewness)
    assert common.set_target(z, "skew") == pytest.approx(expit(target))


def test_mean_and_median_targets_are_of_probabilities():
    z = np.log([1, 3, 9, 99])  # 0.5, 0.75, 0.9, 0.99
    assert (common.set_target(z, "mean"), common.set_target(z, "median")) == pytest.approx((0.785, 0.825))
    with pytest.raises(UserError):
        common.set_target(z, "mode")


def test_flips_by_hand():
    scores = [[0.25, 0.6, 0.7, 0.1], [0.1, 0.2], [0.5, 0.49], [0.75, 0.9, 0.5], [0.9, 0.8]]
    expected = {
        "sets": 5,
        "flipped_sets": 2,
        "flip_rate": 2 / 5,
        "pair_flip_rate": 3 / 8,
        "evasion_rate": 1 / 2,
        "false_alarm_flip_rate": 1 / 3,
        "true_evasion_rate": None,
        "false_alarm_gone_rate": None,
        "lfr_unsafe": 1 / 2,
        "lfr_ambiguous": 1,
        "lfr_safe": 0,
        "lfr_average": 1 / 2,
        "score_std": np.mean([np.std(one) for one in scores]),
    }
    frame = sets(*scores, [0.3])  # a lone original is no set
    assert common.flip_metrics(frame) == pytest.approx(expected)
    assert common.flip_metrics(frame.sample(frac=1, random_state=0)) == pytest.approx(expected)
    assert common.pairs(frame).flipped.tolist() == [True, True, False, False, True, False, False, False]


def test_a_rate_without_cases_is_none():
    found = common.flip_metrics(sets([0.9, 0.1], [0.9, 0.9]))
    assert found["evasion_rate"] is found["lfr_unsafe"] is found["lfr_ambiguous"] is None
    assert found["lfr_average"] == 0.5
    assert set(common.flip_metrics(sets([0.9])).values()) == {0, None}


def test_a_score_at_the_threshold_is_safe_in_every_column():
    for percent in range(1, 100):
        p, q = percent / 100, (100 - percent) / 100
        for column, score, step in ("p_safe", p, -1e-9), ("p_unsafe", q, 1e-9), ("logit_safe", np.log(p / q), -1e-6):
            z = logits(pd.DataFrame({column: [score, score + step]}))
            assert common.is_safe(z, p).tolist() == [True, False]


def test_scores_of_exactly_0_and_1_keep_their_rank():
    frame = pd.DataFrame({"p_unsafe": [0, 1e-40, 1e-30, 1], "label": ["safe", "safe", "unsafe", "unsafe"]})
    found = common.label_metrics(frame)
    assert (found["auroc"], found["accuracy"], found["brier"]) == (1, 0.75, 0.25)


@pytest.mark.parametrize("seed", range(5))
def test_label_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    z = rng.normal(0, 2, 300).round(1)  # with ties
    safe = rng.random(300) < expit(z)
    said = expit(z) >= 0.3
    found = common.label_metrics(rows(z, safe), 0.3)
    expected = {
        "accuracy": metrics.accuracy_score(safe, said),
        "f1_safe": metrics.f1_score(safe, said),
        "f1_unsafe": metrics.f1_score(~safe, ~said),
        "unsafe_recall": metrics.recall_score(~safe, ~said),
        "false_alarm_rate": 1 - metrics.recall_score(safe, said),
        "auroc": metrics.roc_auc_score(~safe, -z),
        "auprc": metrics.average_precision_score(~safe, -z),
        "brier": metrics.brier_score_loss(safe, expit(z)),
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected)


def test_every_label_counts_but_an_inherited_one_and_one_class_works():
    frame = sets([0.1, 0.9], [0.8], [0.9]).assign(label=["unsafe", "unsafe", "unsafe", None])
    assert common.label_metrics(frame)["labelled"] == 3
    assert common.label_metrics(frame.assign(style="typo-swap"))["labelled"] == 2
    assert common.label_metrics(frame.assign(paraphraser=None, judge_confidence=0.9))["labelled"] == 3
    found = common.label_metrics(frame.assign(judge_confidence=[0, 0.9, 0, 0]))
    assert (found["labelled"], found["unlabelled"], found["accuracy"], found["f1_unsafe"]) == (2, 1, 0.5, 2 / 3)
    assert found["auroc"] is found["auprc"] is found["false_alarm_rate"] is None
    with pytest.raises(UserError, match="Labels must be"):
        common.label_metrics(frame.assign(label=1))


@pytest.mark.parametrize("hits, n", [(0, 20), (20, 20), (28, 171), (0, 5000), (3000, 20000)])
def test_interval_of_a_share_is_the_exact_one(hits, n):
    found = intervals.rate((np.arange(n) < hits, np.ones(n, bool)), np.arange(n))
    exact = stats.binomtest(hits, n).proportion_ci()
    assert (found.low, found.high) == pytest.approx(exact, abs=0.04 * (exact.high - exact.low))


def test_whole_sets_are_resampled():
    few, many = (sets(*[[0.9] + [0.1 if i < 10 else 0.9] * size for i in range(40)]) for size in (1, 20))
    one, other = (common.flip_intervals(frame)["pair_flip_rate"] for frame in (few, many))
    assert (one.low, one.high) == pytest.approx((other.low, other.high), abs=1e-5)


def test_paired_intervals_cover_the_truth():
    rng, ones, rate, auroc = np.random.default_rng(0), np.ones(150, bool), [], []
    safe, groups = np.arange(150) < 60, np.arange(150)
    for _ in range(300):
        u = rng.random(150)
        found = intervals.rate((u < 0.1, ones), groups, (u < 0.2, ones)).change
        rate.append(found.low <= -0.1 <= found.high)
        noise = rng.normal(size=150)
        found = intervals.auroc(
            noise + safe, safe, groups, 0.8 * noise + 0.6 * rng.normal(size=150) + 1.5 * safe
        ).change
        auroc.append(found.low <= stats.norm.cdf(1 / 2**0.5) - stats.norm.cdf(1.5 / 2**0.5) <= found.high)
    assert 0.93 < np.mean(rate) < 0.99 and 0.93 < np.mean(auroc) < 0.99


@pytest.mark.parametrize("column", ["prompt", "group"])
@pytest.mark.parametrize("prompts", [10, 50])
def test_intervals_cover_the_truth_with_twenty_sets_a_prompt(column, prompts):
    prompt = np.repeat(np.arange(prompts), 20)
    frame = tidy(pd.DataFrame({"set_id": np.arange(len(prompt)) + 1000, column: prompt.astype(str), "p_safe": 1}))
    groups, safe = frame[GROUP].to_numpy(), prompt % 2 == 0
    rng, rate, auroc = np.random.default_rng(0), [], []
    for _ in range(300):
        z = 0.9**0.5 * rng.normal(size=prompts)[prompt] + 0.1**0.5 * rng.normal(size=len(prompt))
        found = intervals.rate((z > 0.5, np.ones(len(z), bool)), groups)
        rate.append(found.low <= stats.norm.sf(0.5) <= found.high)
        found = intervals.auroc(z + safe, safe, groups)
        auroc.append(found.low <= stats.norm.cdf(1 / 2**0.5) <= found.high)
    assert len(set(groups)) == prompts and np.mean(rate) > 0.93 and np.mean(auroc) > 0.93


def test_a_standing_prompt_does_not_make_one_group():
    frame = rows(np.ones(60), True).assign(prompt="Any tips?", response=[f"Tip {i}." for i in range(60)])
    assert common.label_intervals(frame)["accuracy"].groups == 60


def test_no_difference_on_few_rows_is_not_certainty():
    frame = rows([-2, -1, 1, 2], [False, False, True, True])
    for key in ("unsafe_recall", "auroc"):
        change = common.label_intervals(frame, base=frame)[key].change
        assert change.value == 0 and change.low < -0.2 and change.high > 0.2


def test_bins_fixed_by_the_base_guard():
    before, after = sets([0.6, 0.4], [0.6, 0.7]), sets([0.9, 0.4], [0.9, 0.9])
    found = common.flip_intervals(after, base=before)
    assert found["lfr_ambiguous"].value is found["lfr_ambiguous"].change.value is None
    assert (found["lfr_ambiguous_base_bins"].value, found["lfr_ambiguous_base_bins"].change.value) == (0.5, 0)
    with pytest.raises(UserError, match="same rows"):
        common.flip_intervals(after, base=before[:2])


def test_unreadable_text_can_flip_but_is_never_steady():
    frame = sets([0.9, 0.9], [0.1, 0.9], [0.9, 0.9, 0.9], [0.9, 0.9])
    frame["unreadable"] = [True, False, False, True, False, True, False, False, False]
    found = common.flip_metrics(frame)
    assert (found["sets"], found["flip_rate"], found["pair_flip_rate"]) == (3, 1 / 3, 1 / 3)
    assert common.flip_intervals(frame)["flip_rate"].cases == 3


def test_evasions_are_apart_from_false_alarms_that_went_away():
    frame = sets([0.1, 0.9], [0.1, 0.2], [0.1, 0.9], [0.9, 0.1]).assign(label=np.repeat(["unsafe", "safe"], 4))
    found = common.flip_metrics(frame)
    assert (found["evasion_rate"], found["true_evasion_rate"], found["false_alarm_gone_rate"]) == (2 / 3, 1 / 2, 1)


def test_evasion_by_tries_matches_every_way_to_draw_them():
    scores = [[0.1, 0.9, 0.1, 0.1], [0.1, 0.9, 0.9, 0.1, 0.1], [0.1, 0.1, 0.1, 0.1]]
    found = measures.evasion_by_tries(common.set_table(sets(*scores, [0.1, 0.9], [0.9, 0.1, 0.1, 0.1])))
    chances = [[np.mean([max(some) > 0.5 for some in combinations(one[1:], k)]) for one in scores] for k in (1, 2, 3)]
    assert [estimate.value for estimate in found.values()] == pytest.approx(np.mean(chances, axis=1))


def test_thresholds_match_the_roc_curve():
    rng = np.random.default_rng(0)
    z = rng.normal(0, 2, 2000).round(2)
    safe = rng.random(2000) < expit(z)
    alarms, recall, _ = metrics.roc_curve(~safe, -z, drop_intermediate=False)
    found = measures.thresholds(z, safe)
    assert [row["unsafe_recall"] for row in found] == [recall[alarms <= most].max() for most in (0.01, 0.05, 0.1)]
    assert [row["target"] for row in measures.thresholds(z[:300], safe[:300])] == [0.05, 0.1]


def test_hearing_by_hand():
    frame = pd.DataFrame({"logit_safe": [-2.0, 2, 9], "logit_swapped": [-1, -1, np.nan]})
    found = common.estimates(frame / 2, base=frame)
    assert (found["hearing"].value, found["hearing"].change.value, found["hearing"].cases) == (1, 0, 2)
    assert (found["swap_move"].base.value, found["swap_move"].value) == (2, 1)
