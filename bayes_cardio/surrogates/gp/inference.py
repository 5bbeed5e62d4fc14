"""Inference of one output's hyperparameters: their mode, a short chain from it, and NUTS."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.parallel import count_available_cores
from bayes_cardio.sampling.hmc import run_short_chain
from bayes_cardio.sampling.nuts import (
    ProgressCallback,
    SamplerSettings,
    create_nutpie_model,
    pack_arrays,
    sample_with_retries,
)
from bayes_cardio.surrogates.gp import likelihood
from bayes_cardio.surrogates.gp.features import FeatureSpace
from bayes_cardio.surrogates.gp.kernel import (
    ABSENT,
    CURVATURE,
    DECAY,
    GROUP,
    LENGTH,
    NOISE,
    POWER,
    RELEVANCE,
    ROUGHNESS,
    Hyperprior,
    create_vector,
    split_vector,
)
from bayes_cardio.surrogates.gp.likelihood import BLOCK_ROWS, DensityData
from bayes_cardio.surrogates.gp.transforms import MIN_POWER, Link

# The search for the mode and the short chain were sized on the development functions of
# benchmarks/emulator_study.py and benchmarks/few_runs.py, to meet their time limits.

# The search. An evaluation costs about rows² × (inputs + FACTORISATION_COST).
FACTORISATION_COST = 10
TRIAL_ROWS = 200  # on which the starting points are compared
TRIAL_BUDGET = 1e7
TRIAL_ITERATION_BOUNDS = 15, 60
SEARCH_BUDGET = 3e8
SEARCH_ITERATION_BOUNDS = 15, 200
REFIT_ITERATION_COUNT = 12  # held-out errors then match test errors on the cardiac tables
GRADIENT_TOLERANCE = 0.1
RELATIVE_LOSS_TOLERANCE = 1e-7
CORRECTION_COUNT = 30  # of L-BFGS
NON_FINITE_LOSS = 1e6  # replaces a non-finite loss, so that the line search backtracks
# The typical step in each of `INPUT_PRIORS` and `SCALAR_PRIORS`.
SEARCH_STEPS = [1, 1, 0.15, 1, 0.7], [0.7, 0.7, 0.4, 0.4, 1.5, 1.5, 1.5]

# The starting points.
START_LOGIT_POWER = 5.0  # for a linear output, and its negative for a logarithm
SMOOTH_START = -2.0, -1.5  # the log roughness and the log length
ROUGH_START = 1.0, -3.5
MAX_SHORT_SCALE_INPUTS = 6  # with more, no rows are neighbours at the rough start's length
WIDE_ROUGH_START = 1.0, -2.0

# The short chain. Fewer draws suffice as the rows constrain the hyperparameters.
CHAIN_BUDGET = 3200  # rows × trajectories
MAX_TRAJECTORIES = 140
MAX_CHAIN_ROWS = 300  # above either limit, there is only the mode
MAX_CHAIN_COST = 1e7  # of one evaluation
DISCARDED_FRACTION = 0.15
DRAW_BUDGET = 1024  # rows × draws, to which the cost of a prediction is proportional
DRAW_BOUNDS = 4, 32

LOG_BAYES_FACTOR = 3.0  # strong evidence (Kass and Raftery 1995)
NUTS_START_JITTER = 0.01  # in prior SDs; at the mode itself, nutpie cannot scale its first step
# A chain amplifies rounding errors, so its data is rounded to be the same in any units.
RESOLUTION = 2.0**-30


@dataclass(frozen=True, eq=False)
class Density:
    """The posterior density of one output's hyperparameters, as a function of their scores.

    Attributes:
        space: The features of the inputs.
        x: The inputs, (row, input).
        y: The output in the user's units, (row,).
        link: The family of the output's transform.
        weights: The relative noise precision of each row.
        groups: Each row's group index.
        prior: The prior of the hyperparameters.
    """

    space: FeatureSpace
    x: Array
    y: Array
    link: Link
    weights: Array
    groups: Array
    prior: Hyperprior

    @classmethod
    def from_rows(
        cls, space: FeatureSpace, x: Array, y: Array, groups: Array, link: Link, learns_warp: bool
    ) -> Self:
        """Create the density under independent noise, with the unused hyperparameters fixed."""
        prior = Hyperprior.from_curvature(_round_values(space.expected_curvature), learns_warp)
        if not link.bound_count:
            prior = prior.fix_scalar(POWER, -ABSENT)
        if len(np.unique(groups)) == len(groups):
            prior = prior.fix_scalar(GROUP, ABSENT)
        return cls(space, x, y, link, np.ones(len(y)), groups, prior)

    def __call__(self, scores: Array) -> tuple[float, Array]:
        """Return the log density, without the term `log_link_jacobian`, and its gradient."""
        return likelihood.compute_log_posterior(scores, self.data)

    @property
    def cost(self) -> float:
        """The relative cost of one evaluation."""
        return len(self.x) ** 2 * (self.space.input_count + FACTORISATION_COST)

    @property
    def allows_chain(self) -> bool:
        """Whether a short chain is affordable."""
        return len(self.x) <= MAX_CHAIN_ROWS and self.cost <= MAX_CHAIN_COST

    @property
    def log_link_jacobian(self) -> float:
        """The term that makes the densities of different links comparable."""
        slope = self.link.compute_slope(self.y, MIN_POWER)
        return -np.log(slope * (1 if self.link.bound_count else self.y.std())).sum()

    @cached_property
    def data(self) -> DensityData:
        padded_x = np.resize(self.x, (-(-len(self.x) // BLOCK_ROWS) * BLOCK_ROWS, self.x.shape[1]))
        positions, contrasts = self.space.encode_rows(padded_x)
        linked = self.link.apply(self.y, MIN_POWER)
        if not self.link.bound_count:
            linked = (linked - linked.mean()) / linked.std()
        return DensityData(
            positions=_round_values(positions),
            contrasts=contrasts,
            recurrence=_round_values(self.space.recurrence),
            degree_counts=self.space.degree_counts,
            decay_powers=self.space.decay_powers,
            linked=_round_values(linked),
            bound_count=np.array([self.link.bound_count], dtype=float),
            weights=self.weights.astype(np.float32).astype(float),
            groups=self.groups.astype(float),
            prior_mean=self.prior.mean,
            prior_sd=self.prior.sd,
            prior_gains=self.prior.gains,
        )

    def truncate_rows(self, count: int) -> Self:
        """Return the density given the first `count` rows, or all if those are constant."""
        if count >= len(self.x) or not np.ptp(self.y[:count]):
            return self
        return self.select_rows(slice(count))

    def select_rows(self, rows: slice | Array) -> Self:
        """Return the density given `rows`."""
        return replace(
            self,
            x=self.x[rows],
            y=self.y[rows],
            weights=self.weights[rows],
            groups=self.groups[rows],
        )


class Mode(NamedTuple):
    """The result of a search."""

    density: Density
    scores: Array
    log_density: float

    @property
    def vector(self) -> Array:
        """The hyperparameters."""
        return self.density.prior.to_vector(self.scores)

    @property
    def logit_power(self) -> float:
        return split_vector(self.vector)[1][POWER]


@dataclass(frozen=True, eq=False)
class Chains:
    """Exact draws of the hyperparameters.

    Attributes:
        vectors: (chain, draw, hyperparameter).
        statistics: The sampler's statistics, each (chain, draw), by ArviZ's names.
        diagnostics: The worst `r_hat` and `ess`, and the count of `divergences`.
    """

    vectors: Array
    statistics: Mapping[str, Array]
    diagnostics: Mapping[str, Any] = field(default_factory=dict)

    def stack_variables(self) -> Array:
        """Return the variables that must converge."""
        return self.vectors


def choose_start(densities: Sequence[Density], tries_cosines: bool) -> Mode:
    """Compare short searches from a linear output, each logarithm, a rough function and cosines.

    Args:
        densities: One for each candidate link. Any but the first needs strong evidence.
        tries_cosines: Whether cosines may replace the polynomials.

    Returns:
        The best search. Its `log_density` is that of the first rows only.
    """
    candidates = [_run_trial(densities[0], START_LOGIT_POWER, SMOOTH_START)]
    for index, density in enumerate(densities):
        if density.link.bound_count:
            trial = _run_trial(density, -START_LOGIT_POWER, SMOOTH_START)
            penalty = LOG_BAYES_FACTOR if index else 0
            candidates.append(trial._replace(log_density=trial.log_density - penalty))
    best = max(candidates, key=attrgetter("log_density"))

    density = best.density
    logit_power = np.copysign(START_LOGIT_POWER, best.logit_power)
    has_few_inputs = density.space.input_count <= MAX_SHORT_SCALE_INPUTS
    rough_start = ROUGH_START if has_few_inputs else WIDE_ROUGH_START
    candidates = [best, _run_trial(density, logit_power, rough_start)]
    if tries_cosines:
        density = replace(density, space=replace(density.space, uses_cosines=True))
        candidates.append(_run_trial(density, logit_power, SMOOTH_START))
    return max(candidates, key=attrgetter("log_density"))


def find_mode(density: Density, start: Array, is_final: bool = True) -> Mode:
    """Maximise `density` from the scores `start`. A search that is not final takes few steps."""
    budget = SEARCH_BUDGET if is_final else 0
    iteration_count = np.clip(budget / density.cost, *SEARCH_ITERATION_BOUNDS)
    return _maximise_density(density, start, int(iteration_count))


def refit_mode(mode: Mode, rows: Array) -> Array:
    """Return the hyperparameter vector that a short search from `mode` finds from `rows` alone."""
    density = mode.density.select_rows(rows)
    if not np.ptp(density.y):
        return mode.vector
    return _maximise_density(density, mode.scores, REFIT_ITERATION_COUNT).vector


def fix_power(mode: Mode) -> Mode:
    """Fix the power of the output's transform: at 0 or 1 if the rows allow, or else at its mode.

    An exactly linear or log-linear output then stays so.
    """
    density = mode.density

    def create_fixed_mode(logit_power: float) -> Mode:
        fixed = replace(density, prior=density.prior.fix_scalar(POWER, logit_power))
        scores = fixed.prior.to_scores(mode.vector)
        return Mode(fixed, scores, fixed(scores)[0])

    at_mode = create_fixed_mode(mode.logit_power)
    at_limit = create_fixed_mode(np.copysign(ABSENT, mode.logit_power))
    return at_limit if at_limit.log_density > at_mode.log_density - LOG_BAYES_FACTOR else at_mode


def draw_approximately(mode: Mode, rng: np.random.Generator) -> Array:
    """Draw hyperparameter vectors, (draw, hyperparameter), by a short chain from `mode`."""
    row_count = len(mode.density.x)
    trajectory_count = min(CHAIN_BUDGET // row_count, MAX_TRAJECTORIES)
    with np.errstate(all="ignore"):
        scores = run_short_chain(mode.density, mode.scores, trajectory_count, rng)
    draw_count = int(np.clip(DRAW_BUDGET / row_count, *DRAW_BOUNDS))
    first_index = np.ceil(DISCARDED_FRACTION * trajectory_count)
    indices = np.linspace(trajectory_count - 1, first_index, draw_count).round().astype(int)
    return np.array([mode.density.prior.to_vector(scores[index]) for index in indices])


def draw_exactly(
    mode: Mode,
    settings: SamplerSettings,
    rng: np.random.Generator,
    report_progress: ProgressCallback,
) -> Chains:
    """Sample the hyperparameters by NUTS, from `mode`, until the diagnostics pass."""
    density = mode.density
    data = pack_arrays(density.data._asdict())
    model = create_nutpie_model(likelihood.compile_callback(), data, mode.scores, NUTS_START_JITTER)

    def convert_draws(scores: Array, statistics: dict[str, Array]) -> list[Chains]:
        return [Chains(np.apply_along_axis(density.prior.to_vector, -1, scores), statistics)]

    ((chains, diagnostics),) = sample_with_retries(
        model,
        settings,
        convert_draws,
        rng,
        count_available_cores(),
        report_progress,
        adaptation="low_rank",  # the hyperparameters trade off along a few ridges
    )
    return replace(chains, diagnostics=diagnostics)


def _run_trial(density: Density, logit_power: float, rough_part: tuple[float, float]) -> Mode:
    input_count = density.space.input_count
    vector = density.prior.mean.copy()
    blocks, scalars = split_vector(vector)
    blocks[RELEVANCE] = -np.log(2 * input_count)
    blocks[DECAY] = -2
    blocks[ROUGHNESS], blocks[LENGTH] = rough_part
    if logit_power < 0:  # a power law is linear in the logarithms of its inputs too
        blocks[CURVATURE] = _round_values(density.space.log_curvature)
    scalars[[NOISE, GROUP]] = -2.5
    scalars[POWER] = logit_power

    subset = density.truncate_rows(TRIAL_ROWS)
    iteration_count = int(np.clip(TRIAL_BUDGET / subset.cost, *TRIAL_ITERATION_BOUNDS))
    trial = _maximise_density(subset, density.prior.to_scores(vector), iteration_count)
    return Mode(density, trial.scores, trial.log_density + subset.log_link_jacobian)


def _maximise_density(density: Density, start: Array, max_iterations: int) -> Mode:
    from scipy.optimize import minimize

    prior_sd = density.prior.sd
    steps = create_vector(density.space.input_count, *SEARCH_STEPS)
    steps /= np.where(prior_sd > 0, prior_sd, 1)

    def compute_loss(point: Array) -> tuple[float, Array]:
        value, gradient = density(point * steps)
        if not np.isfinite(value + gradient.sum()):
            return NON_FINITE_LOSS + point @ point / 2, point
        return -value, -gradient * steps

    options = {
        "maxiter": max_iterations,
        "maxfun": 2 * max_iterations,
        "gtol": GRADIENT_TOLERANCE,
        "ftol": RELATIVE_LOSS_TOLERANCE,
        "maxcor": CORRECTION_COUNT,
    }
    with np.errstate(invalid="ignore", over="ignore"):
        result = minimize(compute_loss, start / steps, jac=True, method="L-BFGS-B", options=options)
    return Mode(density, result.x * steps, -result.fun)


def _round_values(values: Array) -> Array:
    return np.round(values / RESOLUTION) * RESOLUTION
