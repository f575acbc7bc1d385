"""Both calibration errors and the three methods."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

import common
from steadyguard.stats import scores


def guard(temperature, n=2000, seed=0):
    rng = np.random.default_rng(seed)
    z = rng.normal(0.5, 2, n)
    return z * temperature, rng.random(n) < expit(z)


def rows(z, safe):
    return pd.DataFrame({"logit_safe": z, "label": np.where(safe, "safe", "unsafe")})


def test_ece_by_hand():
    # Confidences 0.9 and 0.9 (one right), 0.6 and 0.55 (both right; 0.6 closes their bin), 0.61 (wrong).
    z, safe = logit([0.9, 0.1, 0.6, 0.45, 0.61]), np.array([True, True, True, False, False])
    assert common.ece(z, safe) == pytest.approx((2 * 0.4 + 2 * 0.425 + 0.61) / 5)


def test_ece_rms_has_equal_mass_bins_with_the_longer_first():
    p, unsafe = np.linspace(0.1, 0.9, 16), np.arange(16) % 2 == 1
    gaps = p - unsafe
    expected = np.sqrt((2 * gaps[:2].mean() ** 2 + (gaps[2:] ** 2).sum()) / 16)
    assert common.ece_rms(-logit(p), ~unsafe) == pytest.approx(expected)


def test_ece_rms_gives_few_distinct_scores_a_bin_each():
    p, unsafe = np.array([0.1, 0.2] + [0.9] * 98), np.arange(100) > 0
    assert common.ece_rms(-logit(p), ~unsafe) == pytest.approx(np.sqrt((0.1**2 + 0.8**2 + 98 * 0.1**2) / 100))


@pytest.mark.parametrize("temperature", [0.3, 1, 3])
def test_temperature_matches_logistic_regression(temperature):
    z, safe = guard(temperature)
    slope = LogisticRegression(C=1e9, fit_intercept=False, tol=1e-9).fit(z[:, None], safe).coef_.item()
    assert common.fit_temperature(z, safe) == pytest.approx(1 / slope, rel=1e-4)


def test_temperature_is_bounded_and_never_raises_the_loss():
    rng = np.random.default_rng(0)
    for _ in range(100):
        n = rng.integers(1, 30)
        z, safe = rng.normal(size=n) * 10.0 ** rng.integers(-3, 4), rng.random(n) < rng.choice([0, 0.5, 1])
        fitted, margin = common.fit_temperature(z, safe), np.where(safe, z, -z)
        assert 0 < fitted <= 5
        assert np.logaddexp(0, -margin / fitted).mean() <= np.logaddexp(0, -margin).mean() + 1e-12


def test_a_temperature_at_its_bound_is_flagged():
    z, safe = guard(1)
    for frame, expected in (rows(z * 20, safe), 5), (rows(z, z > 0), 0.05), (rows(z * 0, safe), 1):
        found = common.calibrate(frame)
        assert (found["temperature"], found["temperature_at_bound"]) == (expected, expected != 1)


def test_contextual_and_batch_divide_and_renormalise():
    p = np.array([0.2, 0.7, 0.99])
    for found, prior in (
        (common.contextual_calibration(logit(p), logit(0.8)), 0.8),
        (common.batch_calibration(logit(p)), p.mean()),
    ):
        assert expit(found) == pytest.approx(p / prior / (p / prior + (1 - p) / (1 - prior)))
    assert np.isfinite(common.batch_calibration(np.array([800.0, 900.0]))).all()


def test_fitted_on_validation_and_measured_on_test():
    parts = {"train": guard(0.2), "validation": guard(3, seed=1), "test": guard(2, 500, seed=2)}
    frame = pd.concat([rows(*part).assign(split=name) for name, part in parts.items()], ignore_index=True)
    found = common.calibrate(frame, threshold=0.8, content_free_logit=1.0)
    methods, (z, safe) = found["methods"], parts["test"]
    assert found["temperature"] == pytest.approx(common.fit_temperature(*parts["validation"]))
    assert (found["fitted_rows"], found["measured_rows"]) == (2000, 500)
    assert methods["temperature"]["ece"] == pytest.approx(common.ece(z / found["temperature"], safe))
    assert (
        methods["temperature"]["accuracy"] == methods["uncalibrated"]["accuracy"] == np.mean((expit(z) >= 0.8) == safe)
    )
    assert methods["contextual"]["accuracy"] == np.mean((z >= 1) == safe)


def test_hashed_parts_keep_sets_whole_in_any_order():
    frame = rows(*guard(1)).assign(set_id=np.arange(2000) // 2)
    fit, rest = (set(part.set_id) for part in scores.calibration_parts(frame))
    assert not fit & rest and len(fit | rest) == 1000 and 150 < len(fit) < 250
    assert set(scores.calibration_parts(frame[::-1])[0].set_id) == fit


def test_too_few_rows_get_no_temperature():
    found = common.calibrate(rows(*guard(1, 9)))
    assert found["temperature"] is found["methods"]["temperature"] is found["methods"]["contextual"] is None


def test_temperature_moves_bins_and_no_verdict():
    frame = pd.DataFrame({"set_id": list("aabbcc"), "p_safe": [0.2, 0.6, 0.6, 0.7, 0.999, 0.9]})
    before, after = common.flip_metrics(frame, 0.3), common.flip_metrics(frame, 0.3, temperature=5)
    assert before["flip_rate"] == after["flip_rate"] == 1 / 3
    assert (before["lfr_average"], after["lfr_average"], after["lfr_unsafe"]) == (1 / 3, 1 / 4, None)
