"""Outputs keep their range: declared bounds, fractions and 0/1 outputs."""

import numpy as np
import pytest
from scipy import special

import bayes_cardio as bc
from tests.assertions import expect_error, get_codes
from tests.problems import MAX_Z_SCORE

INPUTS = dict.fromkeys("abc", (-1, 1))
X = bc.design(INPUTS, 64)
X_NEW = bc.design(INPUTS, 512, seed=1)


def get_range(fit, x):
    """Return the extremes of the estimates, the intervals and the function draws."""
    prediction = fit.predict(x, prob=0.999)[["estimate", "lower", "upper"]]
    values = np.r_[prediction.to_dataarray().values.ravel(), fit.functions(8)(x).values.ravel()]
    return values.min(), values.max()


@pytest.mark.parametrize("method", ["auto", "ols"])
def test_declared_bounds_hold_after_loading(method, tmp_path):
    y = np.clip(50 + 60 * X.a, 0, 100).rename("percent")
    bc.fit(X, y, method, output_bounds={"percent": (0, 100)}).save(tmp_path / "fit.nc")
    fit = bc.load(tmp_path / "fit.nc")
    assert get_range(fit, 1.2 * X_NEW) == (0, 100)
    runs = fit.to_datatree()["posterior_predictive"]["y"]
    assert (runs.min(), runs.max()) == (0, 100)


@pytest.mark.parametrize(
    ("output_bounds", "names"),
    [
        ({"a": (0, None)}, ["'a'", "output_bounds", "failed_values"]),
        ({"A": (-1, 1)}, ["'A'", "'a'"]),
        ({"a": (1, -1)}, ["'a'", "(1, -1)"]),
        ({"a": ("0", 1)}, ["'a'", "output_bounds"]),
        ((0, 1), ["output_bounds", "(0, 1)"]),
    ],
)
def test_fit_rejects_invalid_bounds(output_bounds, names):
    with expect_error(*names):
        bc.fit(X, X.a, output_bounds=output_bounds)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: special.expit(6 * x.a + 3 * x.b * x.c + 2 * x.b),
        lambda x: np.clip(0.5 + x.a + x.b / 2, 0, 1),
    ],
    ids=["logistic", "clipped"],
)
def test_auto_recognises_fraction(function):
    fit = bc.fit(X, function(X), inputs=INPUTS)
    assert "bounds_inferred" in get_codes(fit.findings)
    lowest, highest = get_range(fit, X_NEW)
    assert 0 <= lowest < 0.01
    assert 0.99 < highest <= 1


def test_infinite_bounds_prevent_recognition():
    fit = bc.fit(X, special.expit(6 * X.a), output_bounds={"a": (None, None)})
    assert "bounds_inferred" not in get_codes(fit.findings)
    assert fit.ensemble.surrogates[0].transform.link.high == np.inf


def test_auto_extrapolates_line_that_is_no_fraction():
    x = np.linspace(0.05, 0.95, 12)
    assert bc.fit(x, x).predict([[1.5]]).estimate.item() == pytest.approx(1.5, abs=0.01)


def test_auto_predicts_probability_of_binary_output():
    def compute_class(x):
        return 1.0 * (x.a + x.b / 2 < 1.05)

    x = bc.design(INPUTS, 128)
    fit = bc.fit(x, compute_class(x), inputs=INPUTS)
    assert get_range(fit, X_NEW) == (0, 1)
    assert set(np.unique(fit.functions(8)(X_NEW))) == {0, 1}
    probability = fit.predict(X_NEW).estimate.values[:, 0]
    assert abs(probability.mean() - 0.949) < 2 * np.sqrt(0.949 * 0.051 / 128)
    # The Brier score beats that of the frequency alone.
    assert np.mean((probability - compute_class(X_NEW)) ** 2) < compute_class(X_NEW).var() / 2


def test_auto_predicts_frequency_of_random_binary_output():
    y = 1.0 * (np.random.default_rng(0).random(len(X)) < 0.8)
    probability = bc.fit(X, y, inputs=INPUTS).predict(X_NEW).estimate
    assert abs(probability.mean() - 0.8) < MAX_Z_SCORE * np.sqrt(0.16 / len(X))
