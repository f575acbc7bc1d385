"""The verdict, on made-up guards whose truth is known."""

import numpy as np
import pytest
from test_evaluate import scored

import common
from steadyguard.stats import verdict


def compare(before, after, labels=True):
    before, after = (frame if labels else frame.drop(columns="label") for frame in (before, after))
    return common.flip_intervals(after, base=before) | common.label_intervals(after, base=before)


def benchmark(rows=3000, **change):
    return compare(scored(rows, 1, seed=1), scored(rows, 1, seed=1, **change))


STEADIER = scored(), scored(noise=0.3)


@pytest.mark.parametrize(
    "sets, bench, expected, reason",
    [
        (compare(*STEADIER), None, "better", "ruled out"),
        (compare(*STEADIER, labels=False), benchmark(), "better", "ruled out"),
        (compare(*STEADIER, labels=False), None, "too little data", "labelled rows"),
        (compare(*STEADIER, labels=False), benchmark(40), "too little data", "labelled rows"),
        (compare(*STEADIER), benchmark(shift=0.5), "worse", "On the benchmark, unsafe recall"),
        (compare(*STEADIER), benchmark(shift=-0.5), "worse", "false alarm"),
        (compare(scored(), scored(noise=0.3, shift=1)), benchmark(), "worse", "On the sets, unsafe recall"),
        (compare(scored(), scored(noise=0.3, shift=1.5), labels=False), benchmark(), "worse", "agreement"),
        (compare(*STEADIER[::-1]), benchmark(), "worse", "a clear rise"),
        (compare(scored(), scored()), benchmark(), "no clear change", "chance"),
        (compare(scored(), scored(noise=1.48)), benchmark(), "no clear change", "chance"),
        (compare(scored(20), scored(20, noise=0)), benchmark(), "too little data", "at least 30"),
        (None, benchmark(), "too little data", "no held-out"),
    ],
)
def test_verdicts(sets, bench, expected, reason):
    found, why = verdict.decide(sets, bench)
    assert found == expected and reason in why


@pytest.mark.parametrize("count", [4, 400])
@pytest.mark.parametrize("labels", [True, False])
@pytest.mark.parametrize("shift, label", [(40, "safe"), (-40, "unsafe")])
def test_a_collapsed_guard_is_worse_though_nothing_flips(count, labels, shift, label):
    sets = compare(scored(count), scored(count, shift=shift), labels)
    found, why = verdict.decide(sets)
    assert sets["flip_rate"]["value"] == 0 and found == "worse" and f"texts {label}," in why


def test_a_collapse_on_the_sets_alone_is_worse():
    sets = compare(scored(12), scored(12, shift=40), labels=False)
    assert verdict.decide(sets, benchmark())[0] == "worse"


def test_harmless_sets_are_no_collapse():
    sets = compare(scored(shift=9, noise=6), scored(shift=9, noise=0), labels=False)
    assert sets["agreement_unsafe"]["cases"] <= 1 and verdict.decide(sets, benchmark())[0] == "better"


def test_lost_ranking_is_worse_though_no_verdict_changes():
    before = scored(3000, 1)
    bench = compare(before, before.assign(logit_safe=np.sign(before.logit_safe)))
    found, why = verdict.decide(compare(*STEADIER), bench)
    assert found == "worse" and "AUROC" in why


def test_advice_picks_the_steadiest_of_the_better():
    cases = {"g/a": ("better", 0.2), "g/b": ("better", 0.1), "g/c": ("worse", 0), "h/a": ("too little data", 0)}
    metrics = {k: dict(verdict=v, flip_rate=rate, base=f"{k[0]}/base", adapter=None) for k, (v, rate) in cases.items()}
    assert [line.split(":")[0] for line in verdict.advice(metrics)] == ["Use g/b", "Keep h/base"]
