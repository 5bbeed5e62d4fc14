"""The statistical model of a vessel's pressure drops: its terms, their priors, and their refits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio.flow.vessel.equations import (
    MIN_RIDGE,
    Forcing,
    Regression,
    Samples,
    compute_autocorrelation_time,
    compute_rms,
    downweight_common_mode,
)
from bayes_cardio.flow.vessel.tree import (
    ELEMENTS,
    MAX_SMALL_TREE_ENDS,
    Tree,
    cluster_ends,
    compute_misfit,
    fit_elements,
    refine_tree,
    search_tree,
)
from bayes_cardio.io.serialization import declare_keys
from bayes_cardio.surrogates.basis.legendre import Legendre

# The priors were chosen on every second 3D geometry of docs/application-benchmarks.md.
ELEMENT_PRIOR_SD = 1.5  # of one element's drop, relative to the whole drop
KINETIC_PRIOR_SD = 0.5  # of an inlet's kinetic energy, relative to the whole drop
CORRECTION_PRIOR_SD = 2.0  # of one source on one branch, relative to the branches' residual

# The rest are heuristics that were not fitted.
SOURCE_DEGREE = 3  # of the Legendre terms in the inflow and its time derivative
MIN_COMMON_WEIGHT = 0.01  # see `downweight_common_mode`
MAX_MISFIT_RATIO = 1.2  # of a new tree to a reference tree, above which its search has failed
REFIT_COUNT = 16
REFIT_LOG_RIDGE_SD = 1.0  # of a refit's ridge, once per kind of element and once per element
MAX_LOG_RIDGE_RATIO = 5.0  # of the trunk's ridge to an end's, in either direction


@declare_keys(bounds="bounds", inlet_count="inlets", is_relative="relative")
@dataclass(frozen=True)
class SourceBasis:
    """The basis of the pressure sources, which depend on the inflow alone.

    The inflow is prescribed, so sources are known in advance and cannot destabilise a simulation.
    The first functions are Legendre terms in the inflow and its time derivative, which are zero at
    rest and constant outside `bounds`. The rest are each inlet's squared flow: its kinetic energy.
    """

    bounds: Array  # minimum and maximum of the inflow and of its derivative, (2, 2)
    inlet_count: int
    is_relative: bool = True  # whether the Legendre terms scale with the run's RMS inflow

    @classmethod
    def from_forcing(cls, forcing: Forcing) -> Self:
        """Build the basis whose bounds are the range of `forcing`."""
        inputs = _stack_inflow_inputs(forcing) / forcing.inflow_rms[:, None]
        return cls(np.array([inputs.min(axis=0), inputs.max(axis=0)]), forcing.inflows.shape[1])

    @cached_property
    def legendre(self) -> Legendre:
        return Legendre.learn(self.bounds, ("inflow", "rate"), SOURCE_DEGREE, constant=False)

    @property
    def labels(self) -> list[str]:
        other_inlets = [f"kinetic {number}" for number in range(2, self.inlet_count + 1)]
        return [*self.legendre.terms, "kinetic", *other_inlets]

    def __len__(self) -> int:
        return len(self.legendre.terms) + self.inlet_count

    def compute_features(self, forcing: Forcing) -> Array:
        """Evaluate the basis at `forcing`, and return (sample, source)."""
        scale = forcing.inflow_rms[:, None] if self.is_relative else 1.0
        inputs = _stack_inflow_inputs(forcing) / scale
        rest_and_inputs = np.vstack([np.zeros(2), inputs])
        values = self.legendre.design(np.clip(rest_and_inputs, *self.bounds))
        return np.hstack([scale * (values[1:] - values[0]), forcing.inflows**2])


@declare_keys(
    tree=None,
    source_basis=None,
    common_weight="common_weight",
    element_ridge="element_ridge",
    correction_ridge="correction_ridge",
    source_ridge="source_ridge",
    active_terms="kept",
)
@dataclass(frozen=True)
class Structure:
    """A tree, the regression terms on it, and their priors.

    The candidate terms are each branch's sources, then each branch's three elements. Of the
    sources, a fit uses the inlets' kinetic energy. `fit_correction` then models its residual.
    """

    tree: Tree
    source_basis: SourceBasis
    common_weight: float  # see `downweight_common_mode`
    element_ridge: float
    correction_ridge: float
    source_ridge: float
    active_terms: Array  # ascending indices into the candidate terms

    def downweight_drops(self, drops: Array) -> Array:
        """Weight `drops` (..., end) as a fit does."""
        return downweight_common_mode(drops, self.common_weight)

    def build_regression(self, samples: Samples) -> Regression:
        """Build the regression on the active terms over `samples`. It is not downweighted."""
        incidence = self.tree.incidence
        features = samples.compute_features(incidence)
        all_elements = Regression.from_branches(features, incidence, self.element_ridge)
        elements = all_elements[self._active_elements]
        branch_indices, source_indices = self._active_sources
        source_features = self.source_basis.compute_features(samples)[:, source_indices]
        return Regression(
            features=np.hstack([source_features, elements.features]),
            loadings=np.vstack([incidence.T[branch_indices], elements.loadings]),
            ridge=np.concatenate([np.full(len(source_indices), self.source_ridge), elements.ridge]),
            unconstrained_count=len(source_indices),
        )

    def fit_correction(self, source_features: Array, residual: Array) -> Array:
        """Fit what the active terms leave unexplained.

        This is ridge regression with every source on every branch, and a prior variance that is
        inversely proportional to the branch's end count. Its kernel is a Kronecker product, so two
        small eigendecompositions solve it.

        Args:
            source_features: The values of `source_basis`, (sample, source).
            residual: The drops less those of the active terms, (sample, end).

        Returns:
            The weight of each source in the drop to each end, (source, end).
        """
        norms = np.linalg.norm(source_features, axis=0)
        norms = np.where(norms > 0, norms, np.inf)
        unit_features = source_features / norms
        incidence = self.tree.incidence
        prior_covariance = incidence / incidence.sum(axis=0) @ incidence.T
        weighting = self.downweight_drops(np.eye(len(incidence)))

        source_eigenvalues, source_axes = np.linalg.eigh(unit_features.T @ unit_features)
        end_eigenvalues, end_axes = np.linalg.eigh(weighting @ prior_covariance @ weighting)
        eigenvalues = np.outer(source_eigenvalues, end_eigenvalues) + self.correction_ridge
        moments = source_axes.T @ (unit_features.T @ residual) @ weighting @ end_axes
        dual_weights = source_axes @ (moments / eigenvalues) @ end_axes.T
        return dual_weights @ weighting @ prior_covariance / norms[:, None]

    def extract_elements(self, coefficients: Array) -> Array:
        """Return the elements, (..., branch, 3), among `coefficients` (..., active term)."""
        batch_shape = coefficients.shape[:-1]
        elements = np.zeros((*batch_shape, 3 * self.tree.branch_count))
        elements[..., self._active_elements] = coefficients[..., self._active_source_count :]
        return elements.reshape(*batch_shape, self.tree.branch_count, 3)

    def extract_source_weights(self, coefficients: Array) -> Array:
        """Return the source weights, (source, end), among `coefficients` (active term,)."""
        weights = np.zeros((self.tree.branch_count, len(self.source_basis)))
        weights[self._active_sources] = coefficients[: self._active_source_count]
        return weights.T @ self.tree.incidence.T

    def label_terms(self, end_names: Sequence[str]) -> tuple[str, ...]:
        """Name each active term, like ``"resistance[left+right]"``."""
        branches = self.tree.label_branches(end_names)
        candidates = [*product(branches, self.source_basis.labels), *product(branches, ELEMENTS)]
        active_candidates = [candidates[index] for index in self.active_terms]
        return tuple(f"{name}[{branch}]" for branch, name in active_candidates)

    @property
    def _element_offset(self) -> int:
        """The index of the first element among the candidate terms."""
        return self.tree.branch_count * len(self.source_basis)

    @cached_property
    def _active_source_count(self) -> int:
        return int(np.count_nonzero(self.active_terms < self._element_offset))

    @cached_property
    def _active_sources(self) -> tuple[Array, Array]:
        """The branch index and the source index of each active source."""
        return np.divmod(self.active_terms[: self._active_source_count], len(self.source_basis))

    @cached_property
    def _active_elements(self) -> Array:
        """The index of each active element into the flattened (branch, 3)."""
        return self.active_terms[self._active_source_count :] - self._element_offset


@dataclass(frozen=True)
class BranchBasis:
    """A vessel's terms as a basis for `bc.fit`. Ends share them, so drops are one stacked output.

    A row of inputs is a sample index and an end index. The structure's weak prior enters as one
    pseudo-observation per term, with the term's index and end -1, so that all methods share it.
    """

    regression: Regression
    terms: tuple[str, ...]
    constant: bool = False
    stored_kind = "BranchBasis"

    @classmethod
    def from_structure(
        cls, structure: Structure, samples: Samples, end_names: Sequence[str]
    ) -> Self:
        """Build the basis of the active terms over `samples`."""
        regression = structure.build_regression(samples)
        return cls(
            regression.downweight_loadings(structure.common_weight),
            structure.label_terms(end_names),
        )

    def design(self, x: Array) -> Array:
        """Return the design matrix, (row, term), of `x` (row, 2)."""
        regression = self.regression
        indices, end_indices = np.asarray(x).astype(int).T
        is_prior_row = end_indices < 0
        sample_indices = np.where(is_prior_row, 0, indices)
        design = regression.features[sample_indices] * regression.loadings.T[end_indices]
        prior_rows = np.diag(np.sqrt(regression.ridge) * regression.feature_norms)
        design[is_prior_row] = prior_rows[indices[is_prior_row]]
        return design

    def build_training_data(self, drop: Array, run_index: Array) -> tuple[Array, Array, Array]:
        """Stack `drop` (sample, end), whose samples come from the runs `run_index` (sample,).

        Returns:
            `x`, `y` and `groups` for `bc.fit`. A group is one end in one run, or one prior row.
        """
        end_indices, sample_indices = np.indices(drop.T.shape).reshape(2, -1)
        term_indices = np.arange(len(self.terms))
        x = np.column_stack(
            [
                np.r_[sample_indices, term_indices],
                np.r_[end_indices, np.full_like(term_indices, -1)],
            ]
        )
        y = np.r_[drop.T.ravel(), np.zeros(len(term_indices))]
        groups = np.r_[run_index[sample_indices] * drop.shape[1] + end_indices, -1 - term_indices]
        return x, y, groups


@declare_keys(
    estimate="estimate",
    correction="correction",
    draws="draws",
    refit_children="refit_children",
    refit_elements="refit_elements",
    residual="residual",
)
@dataclass(frozen=True)
class Ensemble:
    """Passive vessels (R, S, L ≥ 0) that fit the runs.

    The posterior draws share one tree and one set of terms. The bootstrap refits represent the
    uncertainty in those, and the residual represents what no vessel of this structure explains.
    """

    estimate: Array  # (active term,)
    correction: Array  # to the estimate, (source, end)
    draws: Array  # (chain, draw, active term)
    refit_children: Array  # (refit, end - 1, 2)
    refit_elements: Array  # (refit, branch, 3)
    residual: Array  # (sample, end)

    @cached_property
    def refits(self) -> list[tuple[Tree, Array]]:
        """Each bootstrap refit's tree and elements."""
        return list(zip(map(Tree, self.refit_children), self.refit_elements, strict=True))

    @cached_property
    def pooled_draws(self) -> Array:
        """The draws, (draw, active term), with the chains interleaved so that a prefix has all."""
        return self.draws.swapaxes(0, 1).reshape(-1, len(self.estimate))


def learn_structure(
    samples: Samples, has_inlet_pressure: bool, should_refine: bool = True
) -> Structure:
    """Find the tree, scale the priors, and select the terms that a passive fit uses.

    Args:
        samples: The waveforms at the ends.
        has_inlet_pressure: Whether the drops are from the inlet, and not from the ends' mean.
        should_refine: Whether to apply `refine_tree` to each tree.
    """
    # A pilot fit gives the magnitude and the autocorrelation of the errors.
    common_weight = float(has_inlet_pressure)
    pilot_tree = search_tree(samples, common_weight, should_refine)
    elements = fit_elements(pilot_tree, samples, common_weight, MIN_RIDGE)
    residual = samples.drop - samples.compute_end_drops(pilot_tree.incidence, elements)
    if has_inlet_pressure and pilot_tree.end_count > 1:
        common_weight = _estimate_common_weight(residual)
    drop = downweight_common_mode(samples.drop, common_weight)
    residual = downweight_common_mode(residual, common_weight)
    inverse_effective_count = compute_autocorrelation_time(residual) / len(samples)
    relative_error = compute_rms(residual) / (compute_rms(drop) or 1.0)
    ridge = inverse_effective_count * (relative_error / ELEMENT_PRIOR_SD) ** 2 + MIN_RIDGE

    tree = cluster_ends(samples, ridge)
    if should_refine:
        tree = refine_tree(tree, samples, common_weight, ridge)
    tree = _select_tree(tree, pilot_tree, samples, common_weight, ridge)

    source_basis = SourceBasis.from_forcing(samples)
    # Kinetic energy is the same for every end, so it acts on the trunk. The trunk's kinetic terms
    # are the last candidates before the elements.
    kinetic_count = source_basis.inlet_count if has_inlet_pressure else 0
    element_offset = tree.branch_count * len(source_basis)
    terms = np.arange(element_offset - kinetic_count, element_offset + 3 * tree.branch_count)
    structure = Structure(
        tree=tree,
        source_basis=source_basis,
        common_weight=common_weight,
        element_ridge=ridge,
        correction_ridge=inverse_effective_count / CORRECTION_PRIOR_SD**2,
        source_ridge=ridge * (ELEMENT_PRIOR_SD / KINETIC_PRIOR_SD) ** 2,
        active_terms=terms,
    )
    regression = structure.build_regression(samples).downweight_loadings(common_weight)
    coefficients, _ = regression.solve_passive(drop)
    is_active = coefficients != 0
    is_active[-1] = True  # so that the basis is never empty
    return replace(structure, active_terms=terms[is_active])


def generate_bootstrap_refits(
    samples: Samples,
    residual: Array,
    flow_noise: float,
    structure: Structure,
    rng: np.random.Generator,
) -> Iterator[tuple[Tree, Array]]:
    """Refit the vessel to `samples` plus a circularly shifted `residual`, under random priors.

    Where the runs cannot distinguish two vessels the prior decides, so the refits disagree there.

    Args:
        samples: The waveforms, with the sources subtracted from the drops.
        residual: The errors to resample, (sample, end).
        flow_noise: The relative error of the flows. The prior is at least this strong for any
            sample count, since errors in the flows bias a fit and do not average out.
        structure: The structure of the estimate.
        rng: The generator of the priors and the shifts.

    Yields:
        `REFIT_COUNT` pairs of a tree and its elements, (branch, 3).
    """
    base_ridge = max(structure.element_ridge, flow_noise**2)
    end_count = structure.tree.end_count
    common_weight = structure.common_weight
    for log_ratio in np.linspace(-MAX_LOG_RIDGE_RATIO, MAX_LOG_RIDGE_RATIO, REFIT_COUNT):
        # Proportional flows do not determine whether impedance lies in the trunk or near the ends,
        # so the priors range from one to the other. An exponent of 1 favours neither.
        exponent = 1 + log_ratio / np.log(max(end_count, 2))
        ridge = base_ridge * np.exp(-log_ratio / 2) * rng.lognormal(0.0, REFIT_LOG_RIDGE_SD, 3)
        ridge = ridge * rng.lognormal(0.0, REFIT_LOG_RIDGE_SD, (structure.tree.branch_count, 3))
        sign = rng.choice([-1, 1])
        shift = rng.integers(len(samples))
        resampled = replace(samples, drop=samples.drop + sign * np.roll(residual, shift, axis=0))
        tree = cluster_ends(resampled, ridge, exponent)
        # A large tree is seldom found exactly, so its failed searches count as uncertainty.
        if end_count <= MAX_SMALL_TREE_ENDS:
            tree = _select_tree(tree, structure.tree, resampled, common_weight, ridge, exponent)
        yield tree, fit_elements(tree, resampled, common_weight, ridge, exponent)


def _stack_inflow_inputs(forcing: Forcing) -> Array:
    """Return the total inflow and its time derivative, (sample, 2)."""
    return np.column_stack([forcing.inflows.sum(axis=1), forcing.inflow_rate])


def _estimate_common_weight(residual: Array) -> float:
    """Return the weight that equalises the common and differential modes of `residual`."""
    common_error = compute_rms(residual.mean(axis=1)) * np.sqrt(residual.shape[1] - 1)
    differential_error = compute_rms(downweight_common_mode(residual, 0.0))
    return float(np.clip(differential_error / (common_error or 1.0), MIN_COMMON_WEIGHT, 1.0))


def _select_tree(
    candidate: Tree,
    reference: Tree,
    samples: Samples,
    common_weight: float,
    ridge: Array | float,
    ridge_exponent: float = 0.0,
) -> Tree:
    """Return `candidate`, unless its misfit is over `MAX_MISFIT_RATIO` times the reference's."""
    if candidate.is_identical(reference):
        return reference
    misfit = compute_misfit(candidate, samples, common_weight, ridge, ridge_exponent)
    reference_misfit = compute_misfit(reference, samples, common_weight, ridge, ridge_exponent)
    return reference if misfit > MAX_MISFIT_RATIO * reference_misfit else candidate
