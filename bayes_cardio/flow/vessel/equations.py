"""The branch equations of a vessel: their time discretisation, and passive least squares for them.

At 200 steps per cycle, another scheme changes svZeroDSolver's inlet pressure by a tenth of its SD.
So a run that holds every step is discretised in its solver's scheme, and any other run is treated
as samples of smooth waveforms.

A vessel is passive if its elements R, S and L are non-negative, so that it cannot supply energy.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular
from scipy.optimize import nnls

from bayes_cardio._utils.arrays import Array
from bayes_cardio.io.serialization import declare_keys

SPLINE_DEGREE = 3  # degree 5 and the Fourier derivative predict 3D runs no better

# When a series counts as one closed cycle. Both are heuristics that were not fitted.
MAX_WRAP_CURVATURE_RATIO = 2.0  # second difference across its ends, over the largest elsewhere
REPEATED_ROW_TOLERANCE = 0.1  # distance of its last row from its first, over the adjacent steps

type Scheme = Smooth | GeneralisedAlpha

MIN_RIDGE = 1e-12  # keeps the normal equations positive definite in double precision
NNLS_ITERATIONS_PER_TERM = 50  # iteration limit; a heuristic that was not fitted


class Stencils(NamedTuple):
    """A run's discrete equations: each drop is a weighted mean of the branch law at two stages."""

    stage_flows: Array  # (2, sample, face)
    flow_rate: Array  # change of flow per step, (sample, face)
    drop: Array  # (sample, face)


class TransferFunctions(NamedTuple):
    """The factors that a scheme applies to each harmonic of the values at its stages."""

    derivative: Array  # gives the change per step
    flow: Array  # this and the next two give the values that the solver prints
    pressure: Array
    inlet_pressure: Array


@dataclass(frozen=True)
class Smooth:
    """The scheme of runs whose saved steps are samples of smooth waveforms."""

    value_weight = 0.0
    label = "smooth waveforms"

    def build_stencils(self, flow: Array, drop: Array) -> Stencils:
        """Discretise `flow` and `drop`, both (step, face), with one sample per step."""
        return Stencils(np.stack([flow, flow]), compute_spline_derivative(flow), drop)

    def compute_transfer_functions(self, step_count: int) -> TransferFunctions:
        """Compute the factors for the harmonics of a cycle of `step_count` steps."""
        # Fourth-order differences: the exact derivative would ring at each kink of the inflow.
        angle = 2 * np.pi * np.fft.rfftfreq(step_count)
        derivative = 1j * (8 * np.sin(angle) - np.sin(2 * angle)) / 6
        identity = np.ones(len(angle))
        return TransferFunctions(derivative, identity, identity, identity)


@declare_keys(
    spectral_radius="radius", has_stage_pressure="stage_pressure", has_inlet_ringing="rings"
)
@dataclass(frozen=True)
class GeneralisedAlpha:
    """The SimVascular solvers' scheme, which solves the equations at a stage between two steps.

    Jansen, Whiting and Hulbert, Comput. Methods Appl. Mech. Engrg. 190, 2000.

    Attributes:
        spectral_radius: The solvers' rho_infty: 0 is BDF2, and 1 the midpoint rule.
        has_stage_pressure: Whether the printed pressure is the stage's, as in svSolver, and not
            the step's.
        has_inlet_ringing: If False, the step-to-step oscillation of the inlet pressure is
            smoothed, which files of formats 1 and 2 may specify.
    """

    spectral_radius: float = 0.5
    has_stage_pressure: bool = False
    has_inlet_ringing: bool = True

    @property
    def label(self) -> str:
        """The scheme's description in a verdict."""
        prefix = "svSolver's" if self.has_stage_pressure else "the"
        return (
            f"{prefix} generalised-alpha scheme, with a spectral radius of {self.spectral_radius:g}"
        )

    @property
    def value_weight(self) -> float:
        """The new step's weight in a stage's value. It is both alpha_f and gamma."""
        return 1 / (1 + self.spectral_radius)

    @property
    def rate_weight(self) -> float:
        """The new step's weight in a stage's time derivative, alpha_m."""
        return (3 - self.spectral_radius) / (2 + 2 * self.spectral_radius)

    def build_stencils(self, flow: Array, drop: Array) -> Stencils:
        """Discretise `flow` and `drop`, both (step, face), with one sample per three steps.

        The derivative at one stage depends on the solver's hidden state. A weighted mean of two
        stages depends on three consecutive steps alone, and holds exactly for the printed values.
        """
        stage_flows = _interpolate_steps(flow, self.value_weight)
        if self.has_stage_pressure:
            stage_drops = drop[1:]
        else:
            stage_drops = _interpolate_steps(drop, self.value_weight)
        return Stencils(
            stage_flows=np.stack([stage_flows[:-1], stage_flows[1:]]),
            flow_rate=_interpolate_steps(np.diff(flow, axis=0), self.rate_weight),
            drop=_interpolate_steps(stage_drops, self.value_weight),
        )

    def compute_transfer_functions(self, step_count: int) -> TransferFunctions:
        """Compute the factors for the harmonics of a cycle of `step_count` steps."""
        shift = np.exp(2j * np.pi * np.fft.rfftfreq(step_count))
        to_stage = 1 + self.value_weight * (shift - 1)
        pressure = 1 / (shift if self.has_stage_pressure else to_stage)
        return TransferFunctions(
            derivative=(shift - 1) * (1 + self.rate_weight * (shift - 1)) / to_stage**2,
            flow=1 / to_stage,
            pressure=pressure,
            inlet_pressure=pressure if self.has_inlet_ringing else to_stage.conj(),
        )


@dataclass(frozen=True, kw_only=True)
class Forcing:
    """The prescribed flows at each sample."""

    inflows: Array  # positive inward, (sample, inlet)
    inflow_rate: Array  # time derivative of their sum, (sample,)
    inflow_rms: Array  # RMS of their sum over the sample's run, (sample,)

    @staticmethod
    def from_inflows(inflows: Array, inflow_rate: Array) -> Forcing:
        """Build the forcing of one run."""
        inflow_rms = np.full(len(inflow_rate), compute_rms(inflows.sum(axis=1)) or 1.0)
        return Forcing(inflows=inflows, inflow_rate=inflow_rate, inflow_rms=inflow_rms)


@dataclass(frozen=True, kw_only=True)
class Samples(Forcing):
    """Instants of a cycle, at which each branch's equation is linear in its elements.

    Flows and drops are those at the tree's ends: every face but the first inlet.
    """

    stage_flows: Array  # (sample, 2, end)
    stage_weight: Array  # of the second stage, (sample,)
    flow_rate: Array  # dQ/dt, (sample, end)
    drop: Array  # from the inlet, or from the ends' mean if it has no pressure, (sample, end)
    run_index: Array  # (sample,)

    @classmethod
    def from_stencils(
        cls,
        stencils: Stencils,
        stage_weight: float,
        is_inlet: Array,
        time_step: float,
        run_index: int,
    ) -> Self:
        """Build one run's samples from `stencils` over all faces, which `is_inlet` masks."""
        stage_flows = stencils.stage_flows.swapaxes(0, 1)
        flow_rate = stencils.flow_rate / time_step
        inflows = -(
            (1 - stage_weight) * stage_flows[:, 0, is_inlet]
            + stage_weight * stage_flows[:, 1, is_inlet]
        )
        forcing = Forcing.from_inflows(inflows, -flow_rate[:, is_inlet].sum(axis=1))
        return cls(
            inflows=forcing.inflows,
            inflow_rate=forcing.inflow_rate,
            inflow_rms=forcing.inflow_rms,
            stage_flows=stage_flows[..., 1:],
            stage_weight=np.full(len(flow_rate), stage_weight),
            flow_rate=flow_rate[:, 1:],
            drop=stencils.drop,
            run_index=np.full(len(flow_rate), run_index),
        )

    @classmethod
    def from_parts(cls, parts: Sequence[Self]) -> Self:
        """Concatenate `parts` along the samples."""
        arrays = {}
        for field in fields(cls):
            arrays[field.name] = np.concatenate([getattr(part, field.name) for part in parts])
        return cls(**arrays)

    def __len__(self) -> int:
        return len(self.run_index)

    def __getitem__(self, rows: Array | slice) -> Self:
        return type(self)(**{field.name: getattr(self, field.name)[rows] for field in fields(self)})

    def thin_to(self, max_count: int) -> Self:
        """Select at most `max_count` evenly spaced samples."""
        if len(self) <= max_count:
            return self
        return self[np.linspace(0, len(self) - 1, max_count).astype(int)]

    def compute_features(self, incidence: Array) -> Array:
        """Compute Q, Q|Q| and dQ/dt, (sample, branch, 3), for `incidence` (end, branch)."""
        first = self.stage_flows[:, 0] @ incidence
        second = self.stage_flows[:, 1] @ incidence
        weight = self.stage_weight[:, None]
        features = np.empty((*first.shape, 3))
        features[..., 0] = first + weight * (second - first)
        features[..., 1] = (1 - weight) * first * np.abs(first) + weight * second * np.abs(second)
        features[..., 2] = self.flow_rate @ incidence
        return features

    def compute_branch_drops(self, incidence: Array, elements: Array) -> Array:
        """Compute the drop along each branch, (sample, branch), for `elements` (branch, 3)."""
        return np.einsum("sbe,be->sb", self.compute_features(incidence), elements)

    def compute_end_drops(self, incidence: Array, elements: Array) -> Array:
        """Compute the drop to each end, (sample, end), for `elements` (branch, 3)."""
        return self.compute_branch_drops(incidence, elements) @ incidence.T


def compute_spline_derivative(series: Array) -> Array:
    """Differentiate `series` (step, face) per step, by a spline that is periodic if it closes."""
    from scipy.interpolate import make_interp_spline

    steps = np.arange(len(series))
    cycle = series[:-1] if has_repeated_first_row(series) else series
    curvature = np.linalg.norm(np.diff(np.vstack([cycle, cycle[:2]]), 2, axis=0), axis=1)
    if curvature[-2:].max() > MAX_WRAP_CURVATURE_RATIO * curvature[:-2].max():
        return make_interp_spline(steps, series, SPLINE_DEGREE)(steps, 1)
    closed_cycle = np.vstack([cycle, cycle[:1]])
    knots = np.arange(len(closed_cycle))
    return make_interp_spline(knots, closed_cycle, SPLINE_DEGREE, bc_type="periodic")(steps, 1)


def has_repeated_first_row(series: Array, tolerance: float = REPEATED_ROW_TOLERANCE) -> bool:
    """Test whether `series` (step, face) ends at its start, to `tolerance` times a step there."""
    differences = series[[1, -1, -1]] - series[[0, -2, 0]]
    first_step, last_step, gap = np.linalg.norm(differences, axis=1)
    return bool(gap <= tolerance * min(first_step, last_step))


def _interpolate_steps(series: Array, weight: float) -> Array:
    """Interpolate between consecutive rows, with `weight` on the later one."""
    return series[:-1] + weight * np.diff(series, axis=0)


@dataclass(frozen=True)
class Regression:
    """Ridge regression on terms that each add one waveform to the drops of some ends.

    The normal matrix is the elementwise product of a factor over samples and a factor over ends,
    so the design matrix is never formed.

    Attributes:
        features: Each term's waveform, (sample, term).
        loadings: Each term's weight in the drop to each end, (term, end).
        ridge: Each term's penalty, for a feature of unit norm, (term,).
        unconstrained_count: The number of leading coefficients that may be negative.
    """

    features: Array
    loadings: Array
    ridge: Array
    unconstrained_count: int = 0

    @classmethod
    def from_branches(
        cls, features: Array, incidence: Array, ridge: Array | float, ridge_exponent: float = 0.0
    ) -> Self:
        """Build the regression on the three elements of each branch.

        Args:
            features: Q, Q|Q| and dQ/dt, (sample, branch, 3).
            incidence: 1 where a branch feeds an end, (end, branch).
            ridge: The penalty, broadcast to (branch, 3).
            ridge_exponent: A branch's penalty is multiplied by its end count to this power.
        """
        ridge_scale = incidence.sum(axis=0)[:, None] ** ridge_exponent
        branch_ridge = np.broadcast_to(ridge, features.shape[1:]) * ridge_scale
        return cls(
            features=features.reshape(len(features), -1),
            loadings=incidence.T.repeat(3, axis=0),
            ridge=np.maximum(branch_ridge, MIN_RIDGE).ravel(),
        )

    @cached_property
    def feature_norms(self) -> Array:
        """The norm of each feature, or 1 where it is zero, (term,)."""
        norms = np.linalg.norm(self.features, axis=0)
        return np.where(norms > 0, norms, 1.0)

    @cached_property
    def cholesky_factor(self) -> Array:
        """The upper Cholesky factor of the normal matrix, for features of unit norm."""
        unit_features = self.features / self.feature_norms
        gram = (unit_features.T @ unit_features) * (self.loadings @ self.loadings.T)
        return cholesky(gram + np.diag(self.ridge), check_finite=False)

    def __getitem__(self, term_indices: Array | Sequence[int]) -> Self:
        """Select the terms at `term_indices`, which must be ascending."""
        return type(self)(
            features=self.features[:, term_indices],
            loadings=self.loadings[term_indices],
            ridge=self.ridge[term_indices],
            unconstrained_count=int(np.sum(np.asarray(term_indices) < self.unconstrained_count)),
        )

    def downweight_loadings(self, common_weight: float) -> Self:
        """Return the regression for drops that `downweight_common_mode` has scaled."""
        return replace(self, loadings=downweight_common_mode(self.loadings, common_weight))

    def predict(self, coefficients: Array) -> Array:
        """Return the drops, (sample, end), for `coefficients` (term,)."""
        return self.features @ (coefficients[:, None] * self.loadings)

    def solve_passive(self, drop: Array) -> tuple[Array, float]:
        """Fit `drop` (sample, end) with passive coefficients.

        Returns:
            The coefficients, (term,), and the misfit: their penalised sum of squares.
        """
        right_side, lower_bound = self._project_drop(drop)
        coefficients, residual_norm = self._solve_nnls(right_side)
        return coefficients, lower_bound + residual_norm**2

    def solve_passive_below(self, drop: Array, max_misfit: float) -> tuple[Array, float] | None:
        """Return what `solve_passive` does, or None if the misfit is not below `max_misfit`."""
        right_side, lower_bound = self._project_drop(drop)
        if lower_bound >= max_misfit:  # skips NNLS, which dominates the cost
            return None
        coefficients, residual_norm = self._solve_nnls(right_side)
        misfit = lower_bound + residual_norm**2
        return (coefficients, misfit) if misfit < max_misfit else None

    def solve_unconstrained(self, drop: Array) -> Array:
        """Return the coefficients of any sign, (term,), that best fit `drop` (sample, end)."""
        moments = self._compute_moments(drop)
        scaled_coefficients = cho_solve((self.cholesky_factor, False), moments, check_finite=False)
        return scaled_coefficients / self.feature_norms

    def compute_unconstrained_misfit(self, drop: Array) -> float:
        """Return the penalised sum of squares of `solve_unconstrained`."""
        coefficients = self.solve_unconstrained(drop)
        residual = drop - self.predict(coefficients)
        penalty = self.ridge @ (coefficients * self.feature_norms) ** 2
        return float(np.vdot(residual, residual) + penalty)

    def compute_gains(self, candidates: Self, drop: Array, is_passive: bool = False) -> Array:
        """Compute how far each term of `candidates`, added alone, would lower the misfit.

        Signs are not constrained, but if `is_passive`, a term that would be negative gains 0.

        Returns:
            The gain of each candidate, (term,).
        """
        unit_features = self.features / self.feature_norms
        cross_products = unit_features.T @ (candidates.features / candidates.feature_norms)
        cross_gram = cross_products * (self.loadings @ candidates.loadings.T)
        projection = solve_triangular(self.cholesky_factor, cross_gram, "T")
        right_side = solve_triangular(self.cholesky_factor, self._compute_moments(drop), "T")
        # The quality and sparsity factors of sparse Bayesian learning.
        quality = candidates._compute_moments(drop) - right_side @ projection
        sparsity = np.square(candidates.loadings).sum(axis=1) - np.square(projection).sum(axis=0)
        if is_passive:
            quality = quality.clip(0)
        return np.square(quality) / (sparsity.clip(0) + candidates.ridge)

    def make_passive(self, coefficients: Array) -> Array:
        """Return the passive coefficients whose drops are nearest to those of `coefficients`.

        Clipping at zero is not enough: terms are nearly collinear, so the others must compensate.
        """
        if (coefficients[self.unconstrained_count :] >= 0).all():
            return coefficients
        return self._solve_nnls(self.cholesky_factor @ (coefficients * self.feature_norms))[0]

    def _compute_moments(self, drop: Array) -> Array:
        """Return the right-hand side of the normal equations, for features of unit norm."""
        return np.einsum("to,to->t", self.features.T @ drop, self.loadings) / self.feature_norms

    def _project_drop(self, drop: Array) -> tuple[Array, float]:
        """Return the right-hand side for `cholesky_factor`, and the unconstrained misfit."""
        moments = self._compute_moments(drop)
        right_side = solve_triangular(self.cholesky_factor, moments, trans="T", check_finite=False)
        return right_side, np.vdot(drop, drop) - right_side @ right_side

    def _solve_nnls(self, right_side: Array) -> tuple[Array, float]:
        """Return the passive solution of the triangular system, and its residual norm."""
        # The factor is triangular, so the unconstrained coefficients can satisfy their rows exactly
        # for any values of the others.
        factor = self.cholesky_factor
        head = slice(self.unconstrained_count)
        tail = slice(self.unconstrained_count, None)
        max_iterations = NNLS_ITERATIONS_PER_TERM * len(right_side)
        solution, residual_norm = nnls(factor[tail, tail], right_side[tail], maxiter=max_iterations)
        if self.unconstrained_count:
            remainder = right_side[head] - factor[head, tail] @ solution
            solution = np.concatenate([solve_triangular(factor[head, head], remainder), solution])
        return solution / self.feature_norms, residual_norm


def downweight_common_mode(values: Array, common_weight: float) -> Array:
    """Scale the mean of `values` (..., end) over the ends by `common_weight`.

    The inlet's pressure is in every drop, and so are its errors. With a weight of 0, only the
    differences between ends remain.
    """
    return values - (1 - common_weight) * values.mean(axis=-1, keepdims=True)


def compute_rms(values: Array, axis: int | None = None) -> Any:
    """Compute the root mean square: a number, or an array if `axis` is given."""
    return np.sqrt(np.mean(np.square(values), axis=axis))


def compute_autocorrelation(residual: Array) -> float:
    """Compute the lag-1 autocorrelation of `residual` (sample, end), pooled over the ends."""
    return float(np.vdot(residual[1:], residual[:-1]) / (np.vdot(residual, residual) or 1.0))


def compute_autocorrelation_time(residual: Array) -> float:
    """Compute the samples per independent sample of `residual` (sample, end), under AR(1)."""
    autocorrelation = compute_autocorrelation(residual)
    return float(np.clip((1 + autocorrelation) / (1 - autocorrelation), 1.0, len(residual)))
