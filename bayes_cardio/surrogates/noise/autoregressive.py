"""AR(1) noise within groups, whitened by the Prais-Winsten transformation of compressed rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio.core.predictive import compute_normal_log_density
from bayes_cardio.errors import require
from bayes_cardio.io.serialization import declare_keys
from bayes_cardio.sampling import Tensor
from bayes_cardio.surrogates.linear import Method
from bayes_cardio.surrogates.linear.compression import CompressedRegression, compute_gram_root
from bayes_cardio.surrogates.linear.posterior import ClosedFormPosterior
from bayes_cardio.surrogates.noise import Noise, TrainingRows

# Both are heuristics that were not fitted.
CORRELATION_GRID = np.tanh(np.linspace(-3.8, 3.8, 1521))  # spans ±0.999, and is finest near ±1
MAX_EM_ITERATIONS = 50


@declare_keys(autocorrelation="autocorrelation")
@dataclass(frozen=True, eq=False)
class AR1Noise(Noise):
    """Within a group, each error is `autocorrelation` times the previous one plus an innovation."""

    autocorrelation: Array  # (output,)

    name = "ar1"
    label = "AR(1)"
    is_temporal = True
    reported_variables = ("autocorrelation",)
    top_level_variables = ("autocorrelation",)

    @classmethod
    def whiten_rows(
        cls, rows: TrainingRows, method: Method
    ) -> tuple[Self, list[CompressedRegression]]:
        previous = find_previous_rows(rows.groups)
        roots = LaggedRoots.from_rows(rows, previous)

        def solve_root(root: Array) -> ClosedFormPosterior:
            return method.solve(rows.compress_root(root))[0]

        correlations = np.zeros(rows.output_count)
        regressions = []
        for output in range(rows.output_count):
            output_roots = roots.select_columns(rows.get_column_indices(output))
            correlations[output] = output_roots.estimate_correlation(solve_root)
            whitened_root = output_roots.compute_whitened_root(correlations[output])
            regression = rows.compress_root(whitened_root)
            output_rows = rows.select_output(output)
            regressions.append(output_rows.attach_rows(regression, cls, method, previous))
        return cls(correlations), regressions

    @classmethod
    def get_likelihood_data(cls, sampler_data: Array) -> dict[str, Array]:
        return {"previous": sampler_data}

    @classmethod
    def add_parameters(cls, data: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        import pymc as pm
        import pytensor.tensor as pt

        autocorrelation = pm.Uniform("autocorrelation", CORRELATION_GRID[0], CORRELATION_GRID[-1])
        correlation = autocorrelation * (data["previous"] >= 0)
        return -pt.log1p(-(correlation**2)) / 2, correlation

    def draw_errors(self, rng: np.random.Generator, sd: Array, groups: Array) -> Array:
        previous = find_previous_rows(groups)
        correlation = self._compute_row_correlations(previous)
        errors = super().draw_errors(rng, sd, groups) * np.sqrt(1 - correlation**2)
        for row in np.flatnonzero(previous >= 0):
            errors[..., row] += correlation[..., row] * errors[..., previous[row]]
        return errors

    def compute_log_likelihood(self, errors: Array, sd: Array, groups: Array) -> Array:
        previous = find_previous_rows(groups)
        correlation = self._compute_row_correlations(previous)
        innovations = errors - correlation * errors[..., previous]
        return compute_normal_log_density(innovations, sd * np.sqrt(1 - correlation**2))

    def _compute_row_correlations(self, previous: Array) -> Array:
        """Return each row's correlation with its predecessor, (..., row); zero if it has none."""
        return np.multiply.outer(self.autocorrelation, previous >= 0)


@dataclass(frozen=True)
class LaggedRoots:
    """Gram roots of ``[design, outputs]`` that whiten at any correlation without the rows."""

    current: Array  # of the rows that have a predecessor
    lagged: Array  # of those predecessors, factorised jointly with `current`
    initial: Array  # of each group's first row
    row_count: int
    group_count: int

    @classmethod
    def from_rows(cls, rows: TrainingRows, previous: Array) -> Self:
        """Compress `rows`. `previous` is the result of `find_previous_rows`."""
        successors = np.flatnonzero(previous >= 0)
        initial_rows = np.flatnonzero(previous < 0)
        require(
            len(successors),
            f'noise="ar1" requires groups of several rows; each of the {len(initial_rows):,} '
            "groups has one. Give one label per run.",
        )

        def read_pairs(block: slice) -> Array:
            indices = successors[block]
            return np.hstack([rows.read_rows(indices), rows.read_rows(previous[indices])])

        def read_initial_rows(block: slice) -> Array:
            return rows.read_rows(initial_rows[block])

        width = rows.column_count
        pairs = compute_gram_root(read_pairs, len(successors), 2 * width)
        initial = compute_gram_root(read_initial_rows, len(initial_rows), width)
        return cls(pairs[:, :width], pairs[:, width:], initial, rows.row_count, len(initial_rows))

    def select_columns(self, indices: Array) -> Self:
        """Return the roots of the columns at `indices`."""
        return replace(
            self,
            current=self.current[:, indices],
            lagged=self.lagged[:, indices],
            initial=self.initial[:, indices],
        )

    def compute_whitened_root(self, correlation: float) -> Array:
        """Return a root whose noise is independent, with the AR(1) noise's marginal variance."""
        innovations = (self.current - correlation * self.lagged) / np.sqrt(1 - correlation**2)
        return np.vstack([self.initial, innovations])

    def estimate_correlation(self, solve_root: Callable[[Array], ClosedFormPosterior]) -> float:
        """Maximise one output's marginal likelihood over the correlation, by EM.

        `solve_root` maps a whitened root to its posterior.
        """
        correlation = 0.0
        visited: set[float] = set()
        while correlation not in visited and len(visited) < MAX_EM_ITERATIONS:
            visited.add(correlation)
            posterior = solve_root(self.compute_whitened_root(correlation))
            correlation = self._maximise_expected_likelihood(posterior)
        return correlation

    def _maximise_expected_likelihood(self, posterior: ClosedFormPosterior) -> float:
        # The expected squares include the posterior covariance, or the estimate would be too low.
        residual_map = np.zeros((posterior.term_count + 1, posterior.factor.shape[1] + 1))
        residual_map[-1, 0] = -1.0
        residual_map[posterior.active_terms, 0] = posterior.active_mean
        residual_map[posterior.active_terms, 1:] = posterior.noise_sd * posterior.factor
        current = (self.current @ residual_map).ravel()
        lagged = (self.lagged @ residual_map).ravel()
        initial = (self.initial @ residual_map).ravel()

        grid = CORRELATION_GRID
        innovation_variance = 1 - grid**2
        rss = current @ current + innovation_variance * (initial @ initial)
        rss += grid * (grid * (lagged @ lagged) - 2 * current @ lagged)
        objective = self.group_count * np.log(innovation_variance) - self.row_count * np.log(rss)
        return float(grid[objective.argmax()])


def find_previous_rows(groups: Array) -> Array:
    """Return the index of each row's predecessor in its group, or -1, (row,)."""
    order = np.argsort(groups, kind="stable")
    previous = np.full(len(groups), -1)
    is_successor = groups[order[1:]] == groups[order[:-1]]
    previous[order[1:][is_successor]] = order[:-1][is_successor]
    return previous
