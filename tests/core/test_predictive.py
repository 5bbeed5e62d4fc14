import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from bayes_cardio.core.predictive import (
    Bernoulli,
    Clipped,
    Empirical,
    Normal,
    NormalMixture,
    StudentT,
)

MEAN = np.array([1.0])
SD = np.array([2.0])
Y = np.array([2.5])


@pytest.mark.parametrize(
    ("predictive", "reference"),
    [
        (Normal(MEAN, SD), stats.norm(1, 2)),
        (StudentT(MEAN, SD, 4), stats.t(4, 1, 2)),
        (StudentT(MEAN, SD, 1), stats.t(1, 1, 2)),
        (NormalMixture(MEAN, SD, np.zeros((1, 8)), np.full((1, 8), 2.0)), stats.norm(1, 2)),
        (StudentT(MEAN, SD, np.array([4.0]), classical=False), stats.t(4, 1, 2**0.5)),
    ],
)
def test_predictive_matches_scipy_and_crps_integral(predictive, reference):
    lower_integral = integrate.quad(lambda t: reference.cdf(t) ** 2, -np.inf, Y[0])[0]
    upper_integral = integrate.quad(lambda t: reference.sf(t) ** 2, Y[0], np.inf)[0]
    assert predictive.crps(Y) == pytest.approx(lower_integral + upper_integral, rel=1e-4)
    assert predictive.log_density(Y) == pytest.approx(reference.logpdf(Y))
    assert predictive.quantile(0.9) == pytest.approx(reference.ppf(0.9))


@given(st.integers(0, 100), st.floats(1e-6, 3), st.floats(0.001, 0.999))
def test_mixture_quantile_inverts_cdf(seed, noise_sd, probability):
    offsets = np.random.default_rng(seed).exponential(size=(1, 500))
    offsets -= offsets.mean()
    sd = np.hypot(offsets.std(axis=1), noise_sd)
    mixture = NormalMixture(np.zeros(1), sd, offsets, np.full((1, 500), noise_sd))
    quantile = mixture.quantile(probability)
    low = stats.norm.cdf(quantile - 3e-3 * sd, offsets, noise_sd).mean()
    high = stats.norm.cdf(quantile + 3e-3 * sd, offsets, noise_sd).mean()
    assert low - 1e-12 <= probability <= high + 1e-12


def test_clipped_matches_clipped_draws():
    predictive = Clipped(Normal(MEAN, SD), 0, 2)
    draws = np.clip(stats.norm(MEAN, SD).ppf((np.arange(10**4) + 0.5) / 10**4), 0, 2)
    for probability in (0.05, 0.5, 0.95):
        expected = np.quantile(draws, probability)
        assert predictive.quantile(probability) == pytest.approx(expected, abs=1e-3)
    y = np.array([0.5])
    assert predictive.crps(y) == pytest.approx(Empirical(draws[None]).crps(y), rel=1e-2)
    assert predictive.log_density(-y) == -np.inf


@pytest.mark.parametrize("y", [0, 1])
def test_bernoulli_matches_scipy(y):
    probability = np.array([0.02, 0.3, 0.99])
    predictive = Bernoulli(probability)
    reference = stats.bernoulli(probability)
    np.testing.assert_allclose(predictive.sd, reference.std())
    np.testing.assert_allclose(predictive.log_density(np.full(3, y)), reference.logpmf(y))
    np.testing.assert_array_equal(predictive.quantile(0.5), reference.ppf(0.5))
    assert (predictive.quantile(0.05) <= probability).all()
    assert (predictive.quantile(0.95) >= probability).all()
