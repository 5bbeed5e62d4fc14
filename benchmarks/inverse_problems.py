"""Calibration problems, each with a simulator that is fast enough to sample directly."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import ndimage, special, stats

import bayes_cardio as bc
from bayes_cardio.errors import collect_warnings
from benchmarks import FIVE_OUTLETS
from benchmarks import vessel_networks as networks

PRIOR_SIGMA = 0.3  # the SD of each input's logarithm
QUADRATURE_NODES = np.linspace(-5, 5, 1501)
QUADRATURE_DRAW_COUNT = 20_000
MODE_LOG_DEPTH = 7


class Problem(NamedTuple):
    """An inverse problem with lognormal priors. `scores` are its inputs as standard normal scores.

    Attributes:
        medians: The prior median of each input.
        function: Maps a DataFrame over (row, input) to an array over (row, output).
        noise_sd: The SD of each output's measurement noise.
    """

    medians: dict[str, float]
    function: Callable[[pd.DataFrame], np.ndarray]
    noise_sd: np.ndarray

    @property
    def priors(self) -> dict[str, Any]:
        return {
            name: stats.lognorm(PRIOR_SIGMA, scale=median) for name, median in self.medians.items()
        }

    def compute_outputs(self, scores: np.ndarray) -> np.ndarray:
        """Run the simulator at `scores`, which are one row or (row, input)."""
        values = np.exp(PRIOR_SIGMA * np.atleast_2d(scores)) * list(self.medians.values())
        with collect_warnings():
            return self.function(pd.DataFrame(values, columns=list(self.medians)))

    def compute_scores(self, calibration: bc.Calibration) -> np.ndarray:
        """Return the posterior draws as scores, over (draw, input)."""
        draws = calibration.posterior[list(self.medians)].to_dataframe().to_numpy()
        return np.log(draws / list(self.medians.values())) / PRIOR_SIGMA

    def draw_patient(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw prior scores at which the run succeeds, and return them with its noisy outputs."""
        rng = np.random.default_rng([seed, 14])
        while True:
            scores = rng.normal(size=len(self.medians))
            outputs = self.compute_outputs(scores)[0]
            if not np.isnan(outputs).any():
                return scores, outputs + rng.normal(0, self.noise_sd)

    def compute_log_likelihood(self, scores: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """Return each row's log likelihood up to a constant, or -inf if its run fails."""
        residuals = (self.compute_outputs(scores) - observed) / self.noise_sd
        return np.nan_to_num(-np.square(residuals).sum(axis=1) / 2, nan=-np.inf)

    def calibrate(self, observed: np.ndarray, seed: int) -> bc.Calibration:
        simulator = bc.Simulator(self.function, vectorised=True)
        with collect_warnings():
            return bc.calibrate(simulator, observed, self.noise_sd, self.priors, seed=seed)


def create_trace_problem() -> Problem:
    """Infer a cell's 12 scale factors from 31 frames of its trace, with 1 mV of noise."""

    def simulate_voltage(x: pd.DataFrame) -> np.ndarray:
        return bc.ap.simulate(x, sampling=15, duration=465).to_numpy().astype(float)

    return Problem(dict.fromkeys(bc.ap.PARAMETERS, 1.0), simulate_voltage, np.ones(31))


def create_features_problem() -> Problem:
    """Infer a cell's 12 scale factors from two voltages and three durations."""
    noise_sd = {"v_peak": 1.0, "v_rest": 1.0, "apd20": 5.0, "apd40": 5.0, "apd60": 5.0}

    def simulate_features(x: pd.DataFrame) -> np.ndarray:
        return bc.ap.features(bc.ap.simulate(x))[list(noise_sd)].to_dataframe().to_numpy()

    medians = dict.fromkeys(bc.ap.PARAMETERS, 1.0)
    return Problem(medians, simulate_features, np.array(list(noise_sd.values())))


@cache
def create_outlets_problem() -> Problem:
    """Infer a condensed vessel's 15 outlet parameters from two pressures and four flow shares."""
    network = networks.load_network(FIVE_OUTLETS)
    vessel = bc.flow.condense(networks.solve_network(network, steps=100))
    outputs = ["systolic", "diastolic", "RCR_[0-3].flow_share"]
    model = vessel.under(network, outputs=outputs, units="cgs")
    medians = {name: model.conditions.parameters[name] for name in model.inputs}
    noise_sd = np.array([2, 2, 0.01, 0.01, 0.01, 0.01])
    return Problem(medians, lambda x: model.estimates(model.domain.table(x)), noise_sd)


PROBLEMS: dict[str, Callable[[], Problem]] = {
    "trace": create_trace_problem,
    "features": create_features_problem,
    "outlets": create_outlets_problem,
}


class Shape(NamedTuple):
    """An inverse problem in two standard normal inputs, with a non-Gaussian posterior."""

    function: Callable[[np.ndarray, np.ndarray], np.ndarray]  # returns (row, output)
    observed: list[float]
    noise_sd: float

    def calibrate(self, **options: Any) -> bc.Calibration:
        simulator = bc.Simulator(lambda x: self.function(x.a.values, x.b.values), vectorised=True)
        priors = dict.fromkeys("ab", stats.norm())
        return bc.calibrate(simulator, self.observed, self.noise_sd, priors, **options)


SHAPES = {
    "banana": Shape(lambda a, b: np.stack([b - a**2], -1), [0], 0.1),
    "ring": Shape(lambda a, b: np.stack([np.hypot(a, b)], -1), [1.5], 0.05),
    "two modes": Shape(lambda a, b: np.stack([a**2 + 0.3 * a, b + a / 3], -1), [1.5, 0.5], 0.15),
    "a minor mode": Shape(lambda a, b: np.stack([(a - 0.8) ** 2, a * b], -1), [1.5, 0.3], 0.05),
    "a narrow mode": Shape(
        lambda a, b: np.stack([a - 4 * np.exp(-8 * (a - 1.5) ** 2), b], -1), [-1, 0], 0.1
    ),
}


def _create_bump(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.stack([a + 3 * np.exp(-(((a + 1) / 0.15) ** 2)), b], -1)


# The first five guided the method's development, and the others did not.
MULTIMODAL_SHAPES = {
    **{name: SHAPES[name] for name in ("two modes", "a minor mode", "a narrow mode")},
    "a distant mode": Shape(lambda a, b: np.stack([(a + 1.2) ** 2, b], -1), [1, 0], 0.05),
    "a bump": Shape(_create_bump, [1.9, 0], 0.1),
    "four corners": Shape(
        lambda a, b: np.stack([(a - 0.3) ** 2, (b + 0.2) ** 2], -1), [1, 1.4], 0.1
    ),
    "a cubic": Shape(lambda a, b: np.stack([a**3 - 2 * a, a + b], -1), [0.4, 0.3], 0.08),
    "exchangeable": Shape(
        lambda a, b: np.stack([np.exp(a) + np.exp(b + 0.4), (a * (b + 0.4))], -1), [3.5, -0.6], 0.05
    ),
    "a phase": Shape(lambda a, b: np.stack([np.sin(2.5 * a), b - a / 2], -1), [0.5, 0], 0.08),
    "two arcs": Shape(lambda a, b: np.stack([(b - a**2 / 3) ** 2, a / 10], -1), [0.8, 0], 0.08),
}


class Quadrature(NamedTuple):
    """A shape's posterior on the grid of `QUADRATURE_NODES`.

    Attributes:
        masses: Over (b, a). They sum to one.
        modes: The index of the nearest mode, over (b, a). A mode is a connected region whose
            density is within `MODE_LOG_DEPTH` of the highest.
    """

    masses: np.ndarray
    modes: np.ndarray
    log_evidence: float

    @classmethod
    def from_shape(cls, shape: Shape) -> Self:
        a, b = np.meshgrid(QUADRATURE_NODES, QUADRATURE_NODES)
        residuals = (shape.function(a, b) - shape.observed) / shape.noise_sd
        log_density = -(np.square(residuals).sum(axis=-1) + a**2 + b**2) / 2 - np.log(2 * np.pi)
        log_density -= len(shape.observed) * np.log(np.sqrt(2 * np.pi) * shape.noise_sd)
        regions, _ = ndimage.label(log_density > log_density.max() - MODE_LOG_DEPTH)
        nearest = ndimage.distance_transform_edt(
            regions == 0, return_distances=False, return_indices=True
        )
        log_evidence = special.logsumexp(log_density) + 2 * np.log(a[0, 1] - a[0, 0])
        return cls(special.softmax(log_density), regions[*nearest] - 1, log_evidence)

    @property
    def mode_masses(self) -> np.ndarray:
        return np.bincount(self.modes.ravel(), self.masses.ravel())

    def count_mode_fractions(self, draws: np.ndarray) -> np.ndarray:
        """Return the fraction of `draws`, (draw, input), in each mode."""
        columns, rows = QUADRATURE_NODES[:-1].searchsorted(draws.T)
        return np.bincount(self.modes[rows, columns], minlength=self.modes.max() + 1) / len(draws)

    def sample_draws(self) -> np.ndarray:
        """Return draws over (draw, input), by systematic sampling."""
        probabilities = (np.arange(QUADRATURE_DRAW_COUNT) + 0.5) / QUADRATURE_DRAW_COUNT
        indices = self.masses.cumsum().searchsorted(probabilities)
        return QUADRATURE_NODES[np.transpose(np.unravel_index(indices, self.masses.shape)[::-1])]
