import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from bayes_cardio.core.predictive import Normal
from bayes_cardio.surrogates.gp.predictive import Mixture, Transformed
from bayes_cardio.surrogates.gp.transforms import MIN_POWER, Transform, create_link

Y = np.array([2.5])


def integrate_crps(cdf):
    return integrate.quad(lambda t: (cdf(t) - (t > Y[0])) ** 2, -20, 60, points=Y, limit=200)[0]


@pytest.mark.parametrize(("sign", "bounds"), [(1, (0, np.inf)), (-1, (-np.inf, 0))])
def test_transformed_normal_matches_lognormal(sign, bounds):
    reference = stats.lognorm(0.5, scale=np.e)
    transform = Transform(create_link(*bounds), MIN_POWER, 1.0, 0.25)
    mean = sign * np.array([reference.mean()])
    predictive = Transformed(Normal(np.zeros(1), np.full(1, 2.0)), transform, mean)
    assert predictive.sd == pytest.approx(reference.std())
    assert predictive.quantile(0.5 + 0.4 * sign) == pytest.approx(sign * reference.ppf(0.9))
    assert predictive.log_density(sign * Y) == pytest.approx(reference.logpdf(Y))
    assert np.exp(predictive.log_density(-sign * Y)) == 0
    assert predictive.crps(sign * Y) == pytest.approx(integrate_crps(reference.cdf), rel=1e-2)


@given(st.floats(0.3, 1.5), st.floats(0.02, 0.98))
def test_mixture_matches_lognormal_and_normal(sd, probability):
    references = stats.lognorm(0.5, scale=np.e), stats.norm(2, sd)
    transform = Transform(create_link(0, np.inf), np.array([[MIN_POWER], [1]]), 1.0, 1.0)
    standardised = Normal(np.zeros((2, 1)), np.array([[0.5], [sd]]))
    mixture = Mixture(Transformed(standardised, transform, np.array([2.3])))

    def compute_cdf(y):
        return np.mean([reference.cdf(y) for reference in references])

    assert compute_cdf(mixture.quantile(probability)) == pytest.approx(probability, abs=1e-3)
    density = np.mean([reference.pdf(Y) for reference in references])
    assert mixture.log_density(Y) == pytest.approx(np.log(density))
    if probability > 0.9:  # the quadrature is slow
        assert mixture.crps(Y) == pytest.approx(integrate_crps(compute_cdf), rel=2e-2)
