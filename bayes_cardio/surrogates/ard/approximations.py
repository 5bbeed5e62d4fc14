"""Normal approximations to the integrated model: Laplace's method and ADVI."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio.errors import check_integer, require
from bayes_cardio.findings import Finding, FindingType, Severity
from bayes_cardio.io.serialization import declare_keys
from bayes_cardio.sampling.compilation import Density
from bayes_cardio.sampling.diagnostics import (
    MAX_PARETO_K,
    ImportanceWeights,
    format_unconverged_outputs,
)
from bayes_cardio.sampling.nuts import ProgressCallback
from bayes_cardio.surrogates.ard.method import HierarchicalMethod
from bayes_cardio.surrogates.ard.model import IntegratedModel
from bayes_cardio.surrogates.linear import format_method_name
from bayes_cardio.surrogates.linear.compression import CompressedRegression
from bayes_cardio.surrogates.linear.posterior import SampledPosterior

# These are heuristics that were not fitted.
DIFFERENCE_STEP = 1e-4  # of the central differences that give the Hessian
MIN_CURVATURE = 1e-2  # bounds the SD in any direction by 10, on the log scale
MAX_NEWTON_STEP = 0.1  # the distance from the mode, in SDs, that counts as converged
LBFGS_OPTIONS = {"ftol": 1e-13, "maxcor": 30}
MIN_LOG_DENSITY = -1e300  # replaces NaN and -inf, so that the line search backtracks

_PARETO_K = "Its Pareto k against the exact density is {qualifier}{pareto_k:.2f}"
NOT_CONVERGED = FindingType(
    "approximation_not_converged",
    Severity.WARNING,
    f"{{method}} did not reach its optimum for {{outputs}}. {_PARETO_K}. Use NUTS.",
)
UNRELIABLE = FindingType(
    "approximation_unreliable",
    Severity.WARNING,
    f"{{method}} is not a reliable approximation. {_PARETO_K}, over {MAX_PARETO_K}: check it by "
    "NUTS.",
)
USABLE = FindingType(
    "approximation_usable",
    Severity.INFO,
    f"{{method}} is a usable approximation. {_PARETO_K}, under {MAX_PARETO_K}.",
)


class Gaussian(NamedTuple):
    """A normal distribution over the unconstrained variables."""

    mean: Array  # (coordinate,)
    factor: Array  # the root of the covariance; a vector if that is diagonal
    has_converged: bool


@dataclass(frozen=True)
class Approximation(HierarchicalMethod):
    """A normal posterior for the scales and the noise, which importance weights check."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not self.prior.is_fixed,
            f"prior={self.prior!r} leaves no variable to approximate. Choose another prior.",
        )

    @abstractmethod
    def fit_gaussian(self, density: Density, rng: np.random.Generator) -> Gaussian:
        """Fit a normal distribution to `density`."""

    def sample_model(
        self,
        outputs: list[CompressedRegression],
        rng: np.random.Generator,
        core_count: int,
        report_progress: ProgressCallback,
    ) -> list[SampledPosterior]:
        require(
            outputs[0].term_count,
            f"{format_method_name(self.name)} requires a term besides the constant; got none.",
        )
        model = IntegratedModel(self.prior, outputs)
        density = Density(model.create_definition())
        mean, factor, has_converged = self.fit_gaussian(density, rng)
        normal = rng.standard_normal((*self.draw_shape, len(mean)))
        deviations = normal * factor if factor.ndim == 1 else normal @ factor.T
        points = mean + deviations

        log_density, _ = density(points)
        log_weights = log_density + np.square(normal).sum(axis=-1) / 2
        pareto_k = ImportanceWeights.from_log_weights(log_weights.ravel()).pareto_k
        diagnostics = {"pareto_k": np.array(pareto_k), "optimum": np.array(has_converged)}
        posteriors = model.draw_posteriors(density, points, {}, rng, core_count)
        return [replace(posterior, diagnostics=diagnostics) for posterior in posteriors]

    def get_diagnostics(self, posterior: SampledPosterior) -> dict[str, Any]:
        diagnostics: dict[str, Any] = posterior.diagnostics
        if not diagnostics:  # a constant output, which is not approximated
            diagnostics = {"pareto_k": 0.0, "optimum": True}
        return diagnostics | {"converged": diagnostics["optimum"]}

    def assess_convergence(self, diagnostics: Any) -> Finding:
        pareto_k = float(diagnostics.pareto_k.max())
        values = {
            "method": format_method_name(self.name),
            "pareto_k": pareto_k,
            "qualifier": "up to " if diagnostics.pareto_k.size > 1 else "",
        }
        if not diagnostics.converged.all():
            return NOT_CONVERGED.create(outputs=format_unconverged_outputs(diagnostics), **values)
        if pareto_k > MAX_PARETO_K:
            return UNRELIABLE.create(**values)
        return USABLE.create(**values)


@dataclass(frozen=True)
class Laplace(Approximation):
    """The normal distribution at the mode of the integrated PyMC model, in the log scales.

    Args:
        prior: The prior on the ARD scales.
        draws: The number of draws in each of four chains. They are independent.
    """

    name = "laplace"
    cost_rank = 50

    def fit_gaussian(self, density: Density, rng: np.random.Generator) -> Gaussian:
        mode = _find_mode(density)
        steps = DIFFERENCE_STEP * np.eye(len(mode))
        _, backward_gradients = density(mode - steps)
        _, forward_gradients = density(mode + steps)
        precision = (backward_gradients - forward_gradients) / (2 * DIFFERENCE_STEP)
        curvatures, eigenvectors = np.linalg.eigh((precision + precision.T) / 2)
        factor = eigenvectors / np.sqrt(np.maximum(curvatures, MIN_CURVATURE))
        _, gradient = density(mode)
        return Gaussian(mode, factor, np.linalg.norm(gradient @ factor) < MAX_NEWTON_STEP)


@declare_keys(steps="steps")
@dataclass(frozen=True)
class ADVI(Approximation):
    """PyMC's mean-field variational inference (Kucukelbir and others 2017) on the integrated model.

    Args:
        prior: The prior on the ARD scales.
        draws: The number of draws in each of four chains. They are independent.
        steps: The number of Adam steps, starting at the mode. The last half are averaged.
    """

    steps: int = 3000

    name = "advi"
    cost_rank = 60

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("steps", self.steps, 100)

    def fit_gaussian(self, density: Density, rng: np.random.Generator) -> Gaussian:
        from bayes_cardio.sampling.graphs import fit_mean_field

        return Gaussian(*fit_mean_field(density.definition, _find_mode(density), self.steps, rng))


def _find_mode(density: Density) -> Array:
    from scipy.optimize import minimize

    def compute_loss(point: Array) -> tuple[Array, Array]:
        value, gradient = density(point)
        value = np.nan_to_num(value, nan=MIN_LOG_DENSITY, neginf=MIN_LOG_DENSITY)
        return -value, -np.nan_to_num(gradient)

    result = minimize(
        compute_loss, density.start, jac=True, method="L-BFGS-B", options=LBFGS_OPTIONS
    )
    return result.x
