"""What a fit's function draws leave out: its noise and, for a finite basis, its lack of fit.

The GP over all terms integrates over its hyperparameters, and with them over the division between
function and noise. A finite basis treats whatever it cannot represent as noise.
"""

from collections.abc import Callable

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.random_streams import create_rng
from bayes_cardio.core.labels import Table
from bayes_cardio.core.model import draw_random_fields
from bayes_cardio.surrogates.missing import group_equal_columns
from bayes_cardio.surrogates.result import EnsembleFit, Fit

# The part of a finite basis's noise that may be a function of the inputs. Heuristics, not fitted.
MAX_NEIGHBOUR_ROWS = 1500
NEIGHBOUR_COVARIANCE_FACTOR = 2  # times the covariance of neighbouring rows' residuals
POSTERIOR_VARIANCE_FACTOR = 10.0  # times the function's posterior variance

# The SD of each random trend in a finite basis's error, in standard errors of such a trend. A
# heuristic: docs/benchmarks.md gives the coverage of the resulting intervals.
TREND_SCALE = 2.4
# The fraction of the unresolved variance that is a function of the inputs is uniform on this
# range, clipped to [0, 1] so that both extremes have mass. A heuristic that was not fitted.
UNRESOLVED_FRACTION_RANGE = (-0.25, 1.25)

# From a count and a generator, errors over (draw, row, output).
type ErrorSampler = Callable[[int, np.random.Generator], Array]


def create_error_sampler(fit: Fit, x: Table, estimates: Array, has_noise: bool) -> ErrorSampler:
    """Create a sampler of the errors to add to function draws, correlated between the outputs.

    For a finite basis, up to the unresolved variance is a smooth function of the inputs. Random
    linear and quadratic trends in the output stand for the shape of its tails.

    Args:
        fit: The model.
        x: The rows at which the functions are evaluated.
        estimates: The fit's estimates at `x`, (row, output).
        has_noise: Whether to add the rest of the noise, which is independent between rows.
    """
    output_count = len(fit.outputs)
    noise_variance = _compute_noise_variance(fit, x) if has_noise else None
    has_finite_basis = not isinstance(fit, EnsembleFit)
    if has_finite_basis:
        unresolved_variance = estimate_unresolved_variance(fit)
        trends = _compute_trends(fit, estimates)

    def correlate_outputs(scores: Array) -> Array:
        if output_count > 1:
            outputs = fit.coupling.outputs
            scores[..., outputs] = fit.coupling.mix_scores(scores[..., outputs])
        return scores

    def draw_errors(count: int, rng: np.random.Generator) -> Array:
        errors = np.zeros((count, len(x), output_count))
        smooth_variance = np.zeros(1)
        if has_finite_basis:
            fractions = np.clip(rng.uniform(*UNRESOLVED_FRACTION_RANGE, (count, 1, 1)), 0, 1)
            smooth_variance = unresolved_variance * fractions
            fields = draw_random_fields(fit.domain, count, output_count, rng)(x.values)
            errors += np.sqrt(smooth_variance) * correlate_outputs(fields)
            slopes = correlate_outputs(rng.standard_normal((count, len(trends), output_count)))
            errors += np.einsum("dko,kro->dro", slopes, trends)
        if noise_variance is not None:
            noise_sd = np.sqrt(np.maximum(noise_variance - smooth_variance, 0))
            errors += noise_sd * correlate_outputs(rng.standard_normal(errors.shape))
        return errors

    return draw_errors


def estimate_unresolved_variance(fit: Fit) -> Array:
    """Bound the variance of each output that is a function of the inputs, but that `fit` lacks.

    For a GP, it is the held-out squared error less the noise variance. An ensemble has that of
    each member, in proportion to its weight.

    Returns:
        A variance in each output's squared units, over (output,).
    """
    if not isinstance(fit, EnsembleFit):
        return _bound_lack_of_fit(fit)
    gp_weights = np.array([surrogate.gp_weight for surrogate in fit.ensemble.surrogates])
    rmse = fit.relative_error.values * np.nanstd(fit.y, axis=0)
    variance = gp_weights * np.maximum(rmse**2 - fit.noise_sd.values**2, 0)
    if (gp_weights < 1).any():
        variance += (1 - gp_weights) * _bound_lack_of_fit(fit)
    return variance


def _bound_lack_of_fit(fit: Fit) -> Array:
    """Bound the part of each output's noise variance that may be a function of the inputs.

    Such a part appears as a covariance between the residuals of neighbouring rows. Where the rows
    are too sparse to show that, the bound grows with the posterior variance of the function.
    """
    from scipy.spatial import KDTree

    rows = create_rng(0).permutation(len(fit.x))[:MAX_NEIGHBOUR_ROWS]
    x = fit.x[rows]
    residuals = fit.y[rows]
    posterior_variance = np.zeros((len(x), len(fit.outputs)))
    for block, output, predictive in fit.iterate_predictives(x, noise=False):
        residuals[block, output] -= predictive.mean
        posterior_variance[block, output] = predictive.sd**2
    sd = fit.x.std(axis=0)
    scaled = x / np.where(sd > 0, sd, 1)
    covariance = np.full(len(fit.outputs), np.inf)  # where too few values bound it
    for outputs in group_equal_columns(np.isnan(residuals)):
        has_value = ~np.isnan(residuals[:, outputs[0]])
        if has_value.sum() > 1:
            pairs = KDTree(scaled[has_value]).query(scaled[has_value], 2)[1]
            values = residuals[np.ix_(has_value, outputs)]
            covariance[outputs] = np.maximum((values[pairs[:, 0]] * values[pairs[:, 1]]).mean(0), 0)
    bound = NEIGHBOUR_COVARIANCE_FACTOR * covariance
    bound += POSTERIOR_VARIANCE_FACTOR * posterior_variance.mean(axis=0)
    return np.minimum(bound, fit.noise_sd.values**2)


def _compute_trends(fit: Fit, estimates: Array) -> Array:
    """Compute the linear and the quadratic trend at one SD, over (trend, row, output)."""
    output_sd = np.maximum(np.nanstd(fit.y, axis=0), np.finfo(float).tiny)
    scores = (estimates - np.nanmean(fit.y, axis=0)) / output_sd
    standard_error = output_sd * fit.relative_error.values / np.sqrt((~np.isnan(fit.y)).sum(axis=0))
    return TREND_SCALE * standard_error * np.stack([scores, (scores**2 - 1) / np.sqrt(2)])


def _compute_noise_variance(fit: Fit, x: Table) -> Array:
    """Compute the predictive variance less that of the function, over (row, output)."""
    variance = np.zeros((len(x), len(fit.outputs)))
    for rows, output, predictive in fit.predictives(x, noise=True):
        variance[rows, output] += predictive.sd**2
    for rows, output, predictive in fit.predictives(x, noise=False):
        variance[rows, output] -= predictive.sd**2
    return variance
