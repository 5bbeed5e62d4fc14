"""`GP` as a fitting method, and its closed-form posterior on a finite basis.

Under the `Decay` prior, a polynomial term with degrees α in m inputs has the prior variance
``c^(m - 1) Π_i v_i r_i^(α_i - 1) α_i^b``. v is an input's relevance, r its decay rate, and c the
interaction factor. The shape b is negative for a non-smooth function, and positive for an
oscillatory one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from scipy import special

from bayes_cardio._utils.arrays import Array
from bayes_cardio.errors import BayesCardioError, check_integer, require
from bayes_cardio.findings import Finding
from bayes_cardio.io.serialization import declare_keys
from bayes_cardio.sampling.diagnostics import MIN_ESS, assess_chains
from bayes_cardio.surrogates.linear import Method
from bayes_cardio.surrogates.linear.compression import NOISE_FLOOR, CompressedRegression
from bayes_cardio.surrogates.linear.evidence import compute_log_evidence
from bayes_cardio.surrogates.linear.posterior import ClosedFormPosterior
from bayes_cardio.surrogates.linear.rvm import RVM

MAX_FINITE_TERMS = 5000  # of a finite basis; a heuristic that was not fitted

# The normal hyperpriors for a standardised output, as (mean, SD) or SD. docs/mathematics.md
# tabulates them. They were set on benchmarks/functions.py; no separate fit is recorded.
LOG_RELEVANCE = -4.0, 3.0
MEAN_LOGIT_DECAY = -2.0, 2.0
LOGIT_DECAY_SD = 0.8  # of each input's logit about that mean
LOG_INTERACTION = 0.5, 1.5
LOG_NOISE = -4.0, 4.0
SHAPE_SD = 2.0

# The BFGS search. These are heuristics that were not fitted.
MAX_ITERATIONS = 200
GRADIENT_TOLERANCE = 0.2
NON_FINITE_LOSS = 1e10  # replaces a non-finite loss, so that the line search backtracks


@declare_keys(transforms="transforms", inference="inference", draws="draws", tune="tune")
@dataclass(frozen=True)
class GP(Method):
    """A Gaussian process whose kernel sums over all polynomial terms and a Matérn part.

    Its credible intervals integrate over the hyperparameters, and are widened if cross-validation
    shows that they are too narrow. With `degree`, `q_norm`, `interaction` or `basis`, it has the
    `Decay` prior on those terms alone: at the mode of the hyperparameters, or with
    ``inference="nuts"`` as ``NUTS(prior=Decay())``.

    Args:
        transforms: Whether to infer a warp of each input and a power transform of each output.
        inference: "approximate" runs a short Hamiltonian chain from the mode of the
            hyperparameters, for up to 300 rows. "nuts" samples them until the diagnostics pass,
            for up to 500. It is the exact counterpart of "auto" and "gp".
        draws: The number of draws in each of the four chains of "nuts".
        tune: The number of warm-up steps of each of those chains.
    """

    transforms: bool = True
    inference: Literal["approximate", "nuts"] = "approximate"
    draws: int = 500
    tune: int = 300

    name = "gp"
    max_auto_terms = 500

    # The other `SamplerSettings`. The posterior has steep walls, which require small steps.
    chains = 4
    target_accept = 0.9
    min_ess = MIN_ESS
    retries = 3

    def __post_init__(self) -> None:
        require(
            self.inference in ("approximate", "nuts"),
            f'inference must be "approximate" or "nuts"; got {self.inference!r}.',
        )
        check_integer("draws", self.draws, 10)
        check_integer("tune", self.tune, 10)

    @property
    def is_exact(self) -> bool:  # type: ignore[override]
        return self.inference == "nuts"

    @property
    def is_empirical_bayes(self) -> bool:  # type: ignore[override]
        return not self.is_exact

    @property
    def closed_form(self) -> Method:
        return RVM()

    def check_size(
        self, row_count: int, term_count: int, output_count: int, row_noun: str = "rows", /
    ) -> None:
        require(
            term_count <= MAX_FINITE_TERMS,
            f"The GP accepts a finite basis of at most {MAX_FINITE_TERMS:,} terms; got "
            f"{term_count:,}. Omit degree, so that its kernel sums over all terms.",
        )

    def solve(self, data: CompressedRegression) -> list[ClosedFormPosterior]:
        """Return the posterior of each output on the terms of `data`."""
        return solve_regression(data) if data.term_count else RVM().solve(data)

    def assess_convergence(self, diagnostics: Any) -> Finding:
        if diagnostics is None:
            return super().assess_convergence(diagnostics)
        return assess_chains(diagnostics, "Raise draws or tune in bc.GP(...).")


class Hyperparameters(NamedTuple):
    """The hyperparameters on their unconstrained scales, or a gradient with respect to them."""

    log_relevance: Array  # (input,)
    logit_decay: Array  # (input,)
    log_interaction: float
    shape: float
    log_noise: float

    @classmethod
    def from_vector(cls, vector: Array) -> Self:
        """Invert `vector`."""
        log_relevance, logit_decay = vector[:-3].reshape(2, -1)
        return cls(log_relevance, logit_decay, *vector[-3:])

    @property
    def vector(self) -> Array:
        """The flattened values."""
        return np.hstack(self)

    @property
    def decay(self) -> Array:
        return special.expit(self.logit_decay)

    @property
    def noise_variance(self) -> float:
        return NOISE_FLOOR**2 + np.exp(2 * self.log_noise)


class Exponents(NamedTuple):
    """The exponent of each hyperparameter in the prior variances of a finite basis.

    The field names are also those of data variables in the PyMC model.
    """

    present: Array  # (term, input), of v: 1 if the term contains the input
    excess: Array  # (term, input), of r: the degree above 1
    further: Array  # (term,), of c: the number of inputs minus 1
    log_degrees: Array  # (term,), of e^b: the sum of the logarithms of the degrees

    @classmethod
    def from_regression(cls, regression: CompressedRegression) -> Self:
        """Read the exponents from the degrees of the terms of `regression`."""
        if regression.term_factors is None:
            raise BayesCardioError(
                "The GP and the Decay prior require a polynomial basis; got a custom basis. "
                "Omit basis=, or use the RVM."
            )
        degrees = np.zeros((regression.term_count, regression.term_factors.input_count))
        for term_degrees, factors in zip(degrees, regression.term_factors.terms, strict=True):
            for input_index, degree in factors:
                term_degrees[input_index] = degree
        is_present = np.minimum(degrees, 1)
        return cls(
            present=is_present,
            excess=degrees - is_present,
            further=is_present.sum(axis=1) - 1,
            log_degrees=np.log(np.maximum(degrees, 1)).sum(axis=1),
        )

    def compute_log_variances(
        self, log_relevance: Any, log_decay: Any, log_interaction: Any, shape: Any
    ) -> Any:
        """Return the log prior variances, of shape (..., term), from arrays or PyTensor tensors."""
        input_factors = log_relevance @ self.present.T + log_decay @ self.excess.T
        return input_factors + log_interaction * self.further + shape * self.log_degrees


# From hyperparameters to the log marginal likelihood and its gradient.
type LogEvidence = Callable[[Hyperparameters], tuple[float, Hyperparameters]]


def solve_regression(data: CompressedRegression) -> list[ClosedFormPosterior]:
    """Return each output's coefficient posterior at the posterior mode of its hyperparameters."""
    exponents = Exponents.from_regression(data)
    regression = data.triangularise_root()
    columns = np.ascontiguousarray(regression.root.T)
    gram = columns @ columns.T
    return [
        _solve_output(regression, output, exponents, columns, gram)
        for output in range(len(regression.target))
    ]


def create_start(input_count: int) -> Hyperparameters:
    """Return the starting point of the search: equal relevances and low noise."""
    ones = np.ones(input_count)
    return Hyperparameters(-np.log(2 * input_count) * ones, -2 * ones, -1.0, 0.0, -2.5)


def compute_log_prior(parameters: Hyperparameters) -> tuple[float, Array]:
    """Return the unnormalised log hyperprior and its gradient, with the mean decay marginalised."""
    input_count = len(parameters.logit_decay)
    decay_mean, decay_mean_sd = MEAN_LOGIT_DECAY
    offset = Hyperparameters(
        parameters.log_relevance - LOG_RELEVANCE[0],
        parameters.logit_decay - decay_mean,
        parameters.log_interaction - LOG_INTERACTION[0],
        parameters.shape,
        parameters.log_noise - LOG_NOISE[0],
    )
    shared_offset = offset.logit_decay.sum() / (input_count + (LOGIT_DECAY_SD / decay_mean_sd) ** 2)
    gradient = -Hyperparameters(
        offset.log_relevance / LOG_RELEVANCE[1] ** 2,
        (offset.logit_decay - shared_offset) / LOGIT_DECAY_SD**2,
        offset.log_interaction / LOG_INTERACTION[1] ** 2,
        offset.shape / SHAPE_SD**2,
        offset.log_noise / LOG_NOISE[1] ** 2,
    ).vector
    return offset.vector @ gradient / 2, gradient


def _find_mode(log_evidence: LogEvidence, input_count: int) -> Hyperparameters:
    """Maximise the posterior density of the hyperparameters by BFGS."""
    from scipy.optimize import minimize

    def compute_loss(vector: Array) -> tuple[float, Array]:
        parameters = Hyperparameters.from_vector(vector)
        log_prior, prior_gradient = compute_log_prior(parameters)
        with np.errstate(all="ignore"):
            log_likelihood, likelihood_gradient = log_evidence(parameters)
            gradient = prior_gradient + likelihood_gradient.vector
        if not np.isfinite(log_likelihood + gradient.sum()):
            return NON_FINITE_LOSS - log_prior, -prior_gradient
        return -log_likelihood - log_prior, -gradient

    ones = np.ones(input_count)
    step_variances = Hyperparameters(ones, ones, 0.5, 0.5, 0.1).vector / 2
    options = {
        "hess_inv0": np.diag(step_variances),
        "gtol": GRADIENT_TOLERANCE,
        "maxiter": MAX_ITERATIONS,
    }
    start = create_start(input_count).vector
    result = minimize(compute_loss, start, jac=True, method="BFGS", options=options)
    return Hyperparameters.from_vector(result.x)


def _solve_output(
    regression: CompressedRegression, output: int, exponents: Exponents, columns: Array, gram: Array
) -> ClosedFormPosterior:
    target = regression.target[output].copy()
    residual_squares = regression.residual_sum_of_squares[output]
    data = columns, gram, target, residual_squares, float(regression.row_count)

    def compute_log_scales(parameters: Hyperparameters) -> Array:
        log_variances = exponents.compute_log_variances(
            parameters.log_relevance,
            np.log(parameters.decay),
            parameters.log_interaction,
            parameters.shape,
        )
        return log_variances / 2

    def evaluate_log_evidence(parameters: Hyperparameters) -> tuple[float, Hyperparameters]:
        log_noise_sd = np.log(parameters.noise_variance) / 2
        value, scale_gradient, noise_gradient = compute_log_evidence(
            compute_log_scales(parameters), log_noise_sd, *data
        )
        return value, Hyperparameters(
            log_relevance=scale_gradient @ exponents.present / 2,
            logit_decay=scale_gradient @ exponents.excess / 2 * (1 - parameters.decay),
            log_interaction=scale_gradient @ exponents.further / 2,
            shape=scale_gradient @ exponents.log_degrees / 2,
            log_noise=noise_gradient * (1 - NOISE_FLOOR**2 / parameters.noise_variance),
        )

    parameters = _find_mode(evaluate_log_evidence, exponents.present.shape[1])
    noise_sd = np.sqrt(parameters.noise_variance)
    relative_scales = np.exp(compute_log_scales(parameters)) / noise_sd
    augmented = np.vstack([regression.root * relative_scales, np.eye(regression.term_count)])
    orthogonal, triangle = np.linalg.qr(augmented)
    factor = relative_scales[:, None] * np.linalg.inv(triangle)
    mean = factor @ (target @ orthogonal[: len(target)])
    terms = np.arange(regression.term_count)
    return ClosedFormPosterior.from_compressed(regression, output, terms, mean, factor, noise_sd)
