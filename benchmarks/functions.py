"""The cases of the default surrogate's benchmark: UQTestFuns' functions, and cardiac data sets."""

from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import openturns as ot
import uqtestfuns
from scipy import stats

import bayes_cardio as bc
from benchmarks.problems import read_cardiac_table

# The default surrogate was tuned on `TUNED`, and changed further after results on `ALSO_TUNED`.
TUNED = (
    *("Borehole", "WingWeight", "Piston", "Flood", "Sulfur", "DampedOscillator"),
    *("CantileverBeam2D", "Friedman10D", "Ishigami", "SobolG", "RobotArm", "Welch20D"),
)
ALSO_TUNED = (
    *("Dette8D", "Franke1", "SobolLevitan", "UndampedOscillator"),
    *("LimNonPoly", "RSSpeedReducerShaft"),
)
HELD_OUT = ("DetteCurved", "GenzGaussian", "Cheng2D", "OTLCircuit")
INPUT_COUNTS = {"GenzGaussian": 6, "SobolG": 8, "SobolLevitan": 6}  # where the user chooses it

CARDIAC_TRAINING_ROWS = {"passive-mechanics": 130, "atrial-cell": 200, "circulation": 210}
TEST_ROW_COUNT = 4000
SOBOL_SAMPLE_COUNT = 2**17
VARIANCE_SAMPLE_COUNT = 2**20


class UQFunction(NamedTuple):
    """A function of UQTestFuns, with its marginals in SciPy and in OpenTURNS."""

    function: Any  # maps (row, input) to (row,); `prob_input` has its own marginals
    inputs: list[Any]
    peer_marginals: list[ot.Distribution]


class Case(NamedTuple):
    """Training and test data, over (row, column).

    Attributes:
        y_true: The noise-free outputs at `x_test`.
        y_test: The same, with noise like that of `y`.
        inputs, peer_marginals: As in `UQFunction`; None and empty for a cardiac data set.
    """

    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_true: np.ndarray
    y_test: np.ndarray
    inputs: list[Any] | None
    peer_marginals: list[ot.Distribution]

    def compute_error(self, estimate: np.ndarray) -> np.ndarray:
        """Return each output's RMSE against `y_true`, relative to its SD."""
        return np.sqrt(np.mean((estimate - self.y_true) ** 2, axis=0)) / self.y_true.std(axis=0)


@cache
def load_function(name: str) -> UQFunction:
    options = {"input_dimension": INPUT_COUNTS[name]} if name in INPUT_COUNTS else {}
    function = getattr(uqtestfuns, name)(**options)
    inputs = []
    peer_marginals = []
    for marginal in function.prob_input.marginals:
        parameters = [float(value) for value in marginal.parameters]
        scipy_marginal, peer_marginal = _convert_marginal(marginal.distribution, parameters)
        inputs.append(scipy_marginal)
        peer_marginals.append(peer_marginal)
    return UQFunction(function, inputs, peer_marginals)


def _convert_marginal(kind: str, parameters: list[float]) -> tuple[Any, ot.Distribution]:
    """Return a marginal of UQTestFuns as a distribution of SciPy, and as one of OpenTURNS."""
    match kind, parameters:
        case "uniform", [low, high]:
            return stats.uniform(low, high - low), ot.Uniform(low, high)
        case "normal", [mean, sd]:
            return stats.norm(mean, sd), ot.Normal(mean, sd)
        case "lognormal", [mean, sd]:
            return stats.lognorm(sd, scale=np.exp(mean)), ot.LogNormal(mean, sd)
        case "gumbel", [mode, scale]:
            return stats.gumbel_r(mode, scale), ot.Gumbel(scale, mode)
        case "triangular", [low, high, mode]:
            distribution = stats.triang((mode - low) / (high - low), low, high - low)
            return distribution, ot.Triangular(low, mode, high)
        case "trunc-normal", [mean, sd, low, high]:
            distribution = stats.truncnorm((low - mean) / sd, (high - mean) / sd, mean, sd)
            return distribution, ot.TruncatedNormal(mean, sd, low, min(high, mean + 10 * sd))
        case "trunc-gumbel", [mode, scale, low, high]:
            gumbel = stats.make_distribution(stats.gumbel_r)() * scale + mode
            peer_marginal = ot.TruncatedDistribution(ot.Gumbel(scale, mode), ot.Interval(low, high))
            return stats.truncate(gumbel, low, high), peer_marginal
    raise ValueError(f"No conversion for a marginal of kind {kind!r} with parameters {parameters}.")


def draw_random_rows(name: str, row_count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw independent inputs of a function, (row, input), by its own marginals."""
    marginals = load_function(name).function.prob_input.marginals
    return np.column_stack([marginal.icdf(rng.random(row_count)) for marginal in marginals])


def sample_case(name: str, rows_per_input: int, relative_noise: float, seed: int) -> Case:
    """Evaluate a function on a Sobol design for training, and on random rows for testing.

    `relative_noise` is the noise SD as a fraction of the output's SD.
    """
    function, inputs, peer_marginals = load_function(name)
    rng = np.random.default_rng(seed)
    x = bc.design(inputs, rows_per_input * len(inputs), seed=seed).to_numpy()
    x_test = draw_random_rows(name, TEST_ROW_COUNT, rng)
    noise_free_y = function(x)[:, None]
    y_true = function(x_test)[:, None]
    noise_sd = relative_noise * y_true.std()
    y = rng.normal(noise_free_y, noise_sd)
    y_test = rng.normal(y_true, noise_sd)
    return Case(x, y, x_test, y_true, y_test, inputs, peer_marginals)


def load_cardiac_case(name: str, seed: int) -> Case:
    """Split a cardiac data set at random into training and test rows."""
    x, y = read_cardiac_table(name)
    order = np.random.default_rng(seed).permutation(len(x))
    train, test = np.split(order, [CARDIAC_TRAINING_ROWS[name]])
    return Case(x[train], y[train], x[test], y[test], y[test], inputs=None, peer_marginals=[])


@cache
def compute_reference_indices(name: str) -> tuple[np.ndarray, float]:
    """Return a function's total Sobol indices, by SciPy's estimator, and its variance."""
    function, inputs, _ = load_function(name)
    distributions = [
        SimpleNamespace(ppf=marginal.icdf) for marginal in function.prob_input.marginals
    ]
    indices = stats.sobol_indices(
        func=lambda x: function(x.T), n=SOBOL_SAMPLE_COUNT, dists=distributions, rng=0
    )
    variance = function(bc.design(inputs, VARIANCE_SAMPLE_COUNT).to_numpy()).var()
    return indices.total_order, variance
