"""The peers of the default surrogate. Each fits one output of a case, and predicts its test rows.

With `wide_search`, a peer tries more settings. Errors are measured with it, and times without.
"""

import warnings
from typing import NamedTuple

import numpy as np
import openturns as ot
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from benchmarks import functions
from benchmarks.functions import Case

# The search over the degree of a polynomial chaos expansion ends at any of these limits.
MAX_DEGREE = 14
MAX_TERMS = 3100
MAX_STALLED_DEGREES = 2

ot.Log.Show(ot.Log.NONE)
ot.TBB.SetThreadsNumber(1)


class ChaosFit(NamedTuple):
    expansion: ot.FunctionalChaosResult
    error: float  # corrected leave-one-out


def predict_with_gp(case: Case, output: int, wide_search: bool) -> np.ndarray:
    """Fit an ARD Matérn 5/2 kernel plus white noise. `wide_search` adds two optimiser restarts."""
    mean = case.x.mean(axis=0)
    sd = case.x.std(axis=0)
    matern = kernels.Matern(np.full(len(sd), 4.0), (0.1, 1e4), nu=2.5)
    kernel = kernels.ConstantKernel(1, (1e-2, 1e6)) * matern + kernels.WhiteKernel(1e-3, (1e-10, 1))
    model = GaussianProcessRegressor(
        kernel, normalize_y=True, n_restarts_optimizer=2 if wide_search else 0, random_state=0
    )
    with warnings.catch_warnings(action="ignore"):
        model.fit((case.x - mean) / sd, case.y[:, output])
    return model.predict((case.x_test - mean) / sd)


def predict_with_chaos(case: Case, output: int, wide_search: bool) -> np.ndarray:
    """Fit a sparse polynomial chaos expansion. `wide_search` also tries hyperbolic truncation."""
    q_norms = [1.0, 0.7] if wide_search else [1.0]
    y = case.y[:, [output]]
    fits = [fit_sparse_chaos(case.x, y, case.peer_marginals, q_norm) for q_norm in q_norms]
    best_fit = min(fits, key=lambda fit: fit.error)
    return np.ravel(best_fit.expansion.getMetaModel()(case.x_test))


def fit_sparse_chaos(
    x: np.ndarray, y: np.ndarray, marginals: list[ot.Distribution], q_norm: float
) -> ChaosFit:
    """Fit `y` (row, 1) by LARS at increasing degrees, and return the fit with the lowest error."""
    families = [ot.StandardDistributionPolynomialFactory(marginal) for marginal in marginals]
    if q_norm == 1:
        enumeration = ot.LinearEnumerateFunction(len(families))
    else:
        enumeration = ot.HyperbolicAnisotropicEnumerateFunction(len(families), q_norm)
    basis = ot.OrthogonalProductPolynomialFactory(families, enumeration)
    selection = ot.LeastSquaresMetaModelSelectionFactory(ot.LARS(), ot.CorrectedLeaveOneOut())

    best_fit = ChaosFit(None, np.inf)
    stalled_count = 0
    for degree in range(1, MAX_DEGREE + 1):
        term_count = enumeration.getBasisSizeFromTotalDegree(degree)
        if term_count > MAX_TERMS or stalled_count == MAX_STALLED_DEGREES:
            break
        algorithm = ot.FunctionalChaosAlgorithm(
            x,
            y,
            ot.JointDistribution(marginals),
            ot.FixedStrategy(basis, term_count),
            ot.LeastSquaresStrategy(selection),
        )
        algorithm.run()
        error = min(algorithm.getResult().getErrorHistory())
        if error < best_fit.error:
            best_fit = ChaosFit(algorithm.getResult(), error)
            stalled_count = 0
        else:
            stalled_count += 1
    return best_fit


PEERS = {"GP": predict_with_gp, "chaos": predict_with_chaos}


def compute_peer_errors(
    name: str, rows_per_input: int, relative_noise: float, seed: int
) -> dict[str, float]:
    """Return each peer's error on the case that `functions.sample_case` gives."""
    case = functions.sample_case(name, rows_per_input, relative_noise, seed)
    errors = {}
    for peer, predict in PEERS.items():
        estimate = predict(case, output=0, wide_search=True)
        errors[peer] = case.compute_error(estimate[:, None])[0]
    return errors


def compute_cardiac_gp_errors(name: str, seed: int) -> np.ndarray:
    """Return the GP's error for each output of a cardiac data set."""
    case = functions.load_cardiac_case(name, seed)
    output_count = case.y.shape[1]
    estimates = [predict_with_gp(case, output, wide_search=True) for output in range(output_count)]
    return case.compute_error(np.column_stack(estimates))
