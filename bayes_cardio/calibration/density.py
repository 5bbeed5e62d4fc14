"""The posterior density under the local GP: its evaluation, its chains and its modes.

A point holds the normal scores of the inputs, and then those of the noise parameters.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import optimize

from bayes_cardio._utils.arrays import Array
from bayes_cardio.calibration import compiled
from bayes_cardio.calibration.forward_models import ModelError
from bayes_cardio.calibration.likelihood import Likelihood
from bayes_cardio.calibration.local_gp import LocalGP
from bayes_cardio.sampling.nuts import (
    Chains,
    pack_arrays,
    sample_density,
)

# These constants are heuristics that were not fitted.
FINITE_DIFFERENCE_STEP = 1e-6  # in normal scores
OPTIMISER_OPTIONS = {"ftol": 1e-8, "gtol": 1e-3, "maxcor": 20, "maxfun": 400}
FIRST_STEP = 0.1  # in normal scores; L-BFGS would take one of 1, and leave a narrow basin
BARRIER_FRACTIONS = np.array([0, 0.1, 0.3, 0.5, 0.7, 0.9, 1])  # of the segment between two maxima
MIN_BARRIER = 0.5  # in log density; maxima with a lower one between them count as one mode


class Mode(NamedTuple):
    """A local maximum, with Laplace's approximation there."""

    point: Array
    log_mass: float
    covariance: Array


@dataclass(frozen=True, eq=False)
class Density:
    """The prior times the likelihood of the frames that `gp` predicts.

    Attributes:
        gp: The local GP.
        likelihood: That of the observations.
        error: The typical error of the model itself. Only its independent part is used here.
        success_logits: As in `Surrogate`. The density falls where runs are likely to fail.
    """

    gp: LocalGP
    likelihood: Likelihood
    error: ModelError
    success_logits: Array

    def add_errors(self, error_factor: Array, noise_scores: Array) -> Self:
        """Allow for errors of the frames with the covariance ``error_factorᵀ error_factor``.

        The residuals are shrunk along those errors. At the given `noise_scores`, that equals adding
        their covariance to the noise's, and it costs the sampler nothing.
        """
        gp = self.gp
        arguments = (noise_scores, self.error)
        whitened = self.likelihood.whiten_changes(error_factor, *arguments)
        left, sds, axes = np.linalg.svd(whitened, full_matrices=False)
        inflation = np.hypot(1, sds)
        corrections = (sds / (inflation * (1 + inflation)))[:, None] * (left.T @ error_factor)
        offset = self.likelihood.whiten(gp.offset[None], *arguments)[0]
        components = self.likelihood.whiten_changes(gp.components, *arguments)
        shrunk = replace(
            gp,
            offset=gp.offset - offset @ axes.T @ corrections,
            components=gp.components - components @ axes.T @ corrections,
        )
        return replace(self, gp=shrunk)

    def evaluate_with_gradient(self, point: Array) -> tuple[float, Array]:
        """Return the log density at one point, and its gradient."""
        return compiled.compute_log_density(point, *self._arrays)

    def evaluate_rows(self, points: Array) -> Array:
        """Return the log density at each row of `points`."""
        values = compiled.compute_log_densities(np.ascontiguousarray(points), *self._arrays)
        return np.where(np.isnan(values), -np.inf, values)

    def sample_chains(
        self,
        starts: Array,
        draw_count: int,
        tune_count: int,
        target_accept: float,
        rng: np.random.Generator,
    ) -> Chains:
        """Run a NUTS chain from each row of `starts`."""
        surrogate, terms = self._arrays
        data = pack_arrays(surrogate._asdict() | terms._asdict())
        callback = compiled.compile_callback()
        return sample_density(callback, data, starts, draw_count, tune_count, target_accept, rng)

    def find_modes(self, starts: Array) -> list[Mode]:
        """Return the distinct local maxima reached from `starts`, in descending order of mass."""
        maxima: list[Array] = []
        for _, point in sorted(map(self._find_maximum, starts), key=lambda item: -item[0]):
            if all(self.has_barrier(point, higher_point) for higher_point in maxima):
                maxima.append(point)
        return sorted(map(self._approximate_mode, maxima), key=lambda mode: -mode.log_mass)

    def has_barrier(self, point: Array, other_point: Array) -> bool:
        """Return whether the density between two points falls below that at both."""
        values = self.evaluate_rows(point + BARRIER_FRACTIONS[:, None] * (other_point - point))
        return bool(values.min() < min(values[0], values[-1]) - MIN_BARRIER)

    def _find_maximum(self, start: Array) -> tuple[float, Array]:
        """Return the log density and the point of the maximum that is nearest to `start`."""

        def compute_loss(scaled: Array) -> tuple[float, Array]:
            value, gradient = compiled.compute_log_density(FIRST_STEP * scaled, *arrays)
            return (-value, -FIRST_STEP * gradient) if math.isfinite(value) else (1e300, scaled)

        arrays = self._arrays
        result = optimize.minimize(
            compute_loss, start / FIRST_STEP, jac=True, method="L-BFGS-B", options=OPTIMISER_OPTIONS
        )
        return -result.fun, FIRST_STEP * result.x

    def _approximate_mode(self, point: Array) -> Mode:
        """Apply Laplace's approximation, with the prior's curvature as a lower bound."""
        value, gradient = self.evaluate_with_gradient(point)
        neighbours = point + FINITE_DIFFERENCE_STEP * np.eye(len(point))
        gradients = np.array([self.evaluate_with_gradient(row)[1] for row in neighbours])
        hessian = np.nan_to_num((gradient - gradients) / FINITE_DIFFERENCE_STEP)
        curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
        variances = 1 / np.maximum(curvatures, 1)
        log_mass = np.nan_to_num(value, nan=-np.inf) + np.log(2 * np.pi * variances).sum() / 2
        return Mode(point, log_mass, axes * variances @ axes.T)

    @cached_property
    def _arrays(self) -> tuple[compiled.Surrogate, compiled.Terms]:
        gp = self.gp
        terms = self.likelihood.terms
        terms = terms._replace(variances=self.likelihood.compute_white_variances(self.error))
        components = gp.components
        offset = gp.offset
        constant = self.likelihood.observations.log_jacobians.sum()
        if self.likelihood.is_fixed_normal:
            # The whitened residuals then span few dimensions, however many values there are.
            arguments = (np.empty(0), self.error)
            whitened = np.vstack(
                [
                    self.likelihood.whiten_changes(components, *arguments),
                    self.likelihood.whiten(offset[None], *arguments),
                ]
            )
            reduced = np.linalg.qr(whitened.T, mode="r").T
            components = reduced[:-1]
            offset = reduced[-1]
            constant += compiled.NORMAL_CONSTANT * (len(terms.times) - len(offset))
            constant -= np.log(terms.variances).sum() / 2
            terms = _create_standard_terms(len(offset))
        arrays = (gp.is_bounded, gp.hyperparameters.metric, gp.centres, gp.weights, gp.slopes)
        arrays += (components, offset, self.success_logits, [constant])  # type: ignore[assignment]
        return compiled.Surrogate._make(
            np.array(array, float, order="C") for array in arrays
        ), terms


def compute_log_prior(points: Array) -> Array:
    """Compute the standard normal log density of each row."""
    return (compiled.NORMAL_CONSTANT - np.square(points) / 2).sum(axis=1)


def _create_standard_terms(count: int) -> compiled.Terms:
    """Create the likelihood of `count` standard normal frames."""
    outputs = np.array([[0, count, 0, count, False, *[compiled.ABSENT] * 4]], float)
    times = np.arange(count, dtype=float)
    zeros = np.zeros(count)
    return compiled.Terms(
        outputs, np.empty((0, 2)), times, times, zeros, np.ones(count), zeros, np.empty((0, 0))
    )
