import numpy as np
import pytest
from scipy import stats

from bayes_cardio.surrogates.curves.emulator import CurveMoments, ErrorModel

SHAPE = (5000, 10)


def create_moments(rng):
    zeros = np.zeros(SHAPE)
    return CurveMoments(zeros, *rng.lognormal(size=(2, *SHAPE)), rng.normal(size=SHAPE), zeros)


def test_fit_recovers_weights_and_dof():
    rng = np.random.default_rng(0)
    moments = create_moments(rng)
    scale = np.sqrt((2 * moments.model_variance + 0.5 * moments.residual_variance) * 4 / 6)
    result = ErrorModel.fit(scale * rng.standard_t(6, SHAPE), moments, rng, fits_weights=True)
    parameters = result.model_weight, result.residual_weight, result.dof
    assert parameters == pytest.approx((2, 0.5, 6), rel=0.15)
    assert result.shift_fraction < 0.02


def test_fit_recovers_shift_without_scaling_variance():
    rng = np.random.default_rng(0)
    moments = create_moments(rng)
    variance = moments.model_variance + moments.residual_variance
    shift_sd = np.sqrt(0.6 * variance.mean())
    errors = rng.normal(0, np.sqrt(0.4 * variance)) + rng.normal(0, shift_sd, SHAPE) * moments.slope
    result = ErrorModel.fit(errors, moments, rng, fits_weights=False)
    assert (result.shift_fraction, result.shift_sd) == pytest.approx((0.6, shift_sd), rel=0.05)
    assert result.compute_variance(moments).mean() == pytest.approx(variance.mean())


def test_fit_keeps_variance_of_curves_without_slope():
    rng = np.random.default_rng(0)
    moments = create_moments(rng)._replace(slope=np.zeros(SHAPE))
    variance = moments.model_variance + moments.residual_variance
    result = ErrorModel.fit(rng.normal(0, 0.1, SHAPE), moments, rng, fits_weights=False)
    np.testing.assert_allclose(result.compute_variance(moments), variance)


def test_tail_factors_give_student_t_of_unit_sd():
    rng = np.random.default_rng(0)
    draws = rng.standard_normal(20_000) * ErrorModel(dof=5).draw_tail_factors(20_000, rng)
    assert stats.kstest(draws, stats.t(5, scale=1 / stats.t(5).std()).cdf).pvalue > 1e-6
