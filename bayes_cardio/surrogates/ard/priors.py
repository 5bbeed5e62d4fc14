"""Priors on the ARD scales, for standardised outputs.

To add a prior, subclass `Prior` in any module of this package, and give it a `stored_kind`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import ClassVar

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio.errors import BayesCardioError, require
from bayes_cardio.io.serialization import declare_keys
from bayes_cardio.sampling import Tensor
from bayes_cardio.surrogates.gp import method
from bayes_cardio.surrogates.linear import Method, Registry
from bayes_cardio.surrogates.linear.compression import NOISE_FLOOR, CompressedRegression
from bayes_cardio.surrogates.linear.ols import OLS
from bayes_cardio.surrogates.linear.rvm import RVM

FLAT_SCALE = 1e6  # the prior SD, in output SDs, that approximates a flat prior
SCALE_DIMS = ("output", "shrunk_term")  # the constant is not shrunk

PRIORS: Registry[Prior] = Registry(["ard"], sort_key=lambda prior: prior.__module__)


@dataclass(frozen=True)
class Prior(ABC):
    """A prior in which coefficient j is normal with SD s_j. A subclass defines the s_j.

    A subclass's fields are its options. One that defines `stored_kind` is added to `PRIORS`.

    Attributes:
        stored_kind: Identifies the prior in stored files.
        has_random_scales: Whether the s_j are random variables, which a fit stores as `scale`.
        is_proper: Whether the prior integrates to one, so that it can be sampled without data.
        is_fixed: Whether the scales and the noise are fixed at the estimates of `closed_form`.
        is_joint: Whether all outputs form one model.
        output_variables: The other PyMC variables that a fit stores, if they lie over `output`.
        shared_variables: The same, if they do not.
        top_level_variables: The free variables whose priors a sensitivity check power-scales.
            Scaling those below them too would scale them twice (Kallioinen and others, Stat.
            Comput. 34, 2024).
        variable_dimensions: The last dimension of each stored vector that is not over terms.
    """

    stored_kind: ClassVar[str]
    has_random_scales: ClassVar[bool] = True
    is_proper: ClassVar[bool] = True
    is_fixed: ClassVar[bool] = False
    is_joint: ClassVar[bool] = False
    output_variables: ClassVar[tuple[str, ...]] = ()
    shared_variables: ClassVar[tuple[str, ...]] = ()
    top_level_variables: ClassVar[tuple[str, ...]] = ()
    variable_dimensions: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "stored_kind" in vars(cls):
            PRIORS.add_class(cls.stored_kind, cls)

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            require(
                isinstance(value, Real) and 0 < float(value) < np.inf,
                f"{type(self).__name__}'s {field.name} must be a positive number; got {value!r}.",
            )

    @property
    def closed_form(self) -> Method:
        """The most similar method that does not sample."""
        return RVM()

    def get_data(self, regression: CompressedRegression) -> dict[str, Array]:
        """Return the arrays that `add_scales` requires, by name.

        A compiled model is reused for all data, so `add_scales` must take sizes from these too.
        """
        return {}

    @abstractmethod
    def add_scales(self, data: Mapping[str, Tensor]) -> Tensor:
        """Add the prior's variables to the current PyMC model.

        Args:
            data: The result of `get_data`. The integrated model adds ``centred``, over (output,
                shrunk_term), from 0 for the non-centred parameterisation to 1 for the centred one.
                The prior must not depend on it. Non-centred scales mix better for terms that the
                data constrain weakly.

        Returns:
            The scales s_j, (output, shrunk_term).
        """

    def add_noise_sd(self, output_sd: Tensor = 1.0) -> Tensor:
        """Add `noise_sd`, (output,), to the current PyMC model, in the units of `output_sd`."""
        import pymc as pm

        lower_bound = NOISE_FLOOR * output_sd
        return pm.TruncatedNormal("noise_sd", 0, output_sd, lower=lower_bound, dims="output")


@declare_keys(global_scale="global_scale")
@dataclass(frozen=True)
class Horseshoe(Prior):
    """s_j ~ HalfCauchy(τ), τ ~ HalfCauchy(global_scale) (Carvalho, Polson and Scott 2010)."""

    global_scale: float = 1.0

    stored_kind = "Horseshoe"
    output_variables = ("global_scale",)
    top_level_variables = ("global_scale",)

    def add_scales(self, data: Mapping[str, Tensor]) -> Tensor:
        return _add_horseshoe_scales(self.global_scale, data)


@declare_keys(global_scale="global_scale", slab_scale="slab_scale", slab_freedom="slab_freedom")
@dataclass(frozen=True)
class RegularisedHorseshoe(Prior):
    """A horseshoe with a Student-t slab on large coefficients (Piironen and Vehtari 2017).

    Args:
        global_scale: As for `Horseshoe`.
        slab_scale: The slab's scale, in output SDs.
        slab_freedom: The slab's degrees of freedom.
    """

    global_scale: float = 1.0
    slab_scale: float = 2.0
    slab_freedom: float = 4.0

    stored_kind = "RegularisedHorseshoe"
    output_variables = ("global_scale", "slab_variance")
    top_level_variables = ("global_scale", "slab_variance")

    def add_scales(self, data: Mapping[str, Tensor]) -> Tensor:
        import pymc as pm

        shape = self.slab_freedom / 2
        slab_variance = pm.InverseGamma(
            "slab_variance", shape, shape * self.slab_scale**2, dims="output"
        )
        horseshoe_scale = _add_horseshoe_scales(self.global_scale, data)
        return (horseshoe_scale**-2 + 1 / slab_variance[:, None]) ** -0.5


@declare_keys(global_scale="global_scale", disagreement="disagreement")
@dataclass(frozen=True)
class SharedHorseshoe(Prior):
    """A horseshoe in which all outputs share each term's local scale, λ_j.

    s_oj = τ_o λ_j exp(ω z_oj), with λ_j ~ HalfCauchy(1), z_oj ~ Normal(0, 1), and
    ω ~ HalfNormal(disagreement), so the data determine how similar the outputs are.
    """

    global_scale: float = 1.0
    disagreement: float = 1.0

    stored_kind = "SharedHorseshoe"
    is_joint = True
    output_variables = ("global_scale",)
    shared_variables = ("relevance", "disagreement")
    top_level_variables = ("global_scale", "disagreement")

    def add_scales(self, data: Mapping[str, Tensor]) -> Tensor:
        import pymc as pm
        import pytensor.tensor as pt

        global_scale = pm.HalfCauchy("global_scale", self.global_scale, dims="output")
        relevance = pm.HalfCauchy("relevance", 1, dims="shrunk_term")
        disagreement = pm.HalfNormal("disagreement", self.disagreement)
        deviation = pm.Normal("deviation", dims=SCALE_DIMS)
        return global_scale[:, None] * relevance * pt.exp(disagreement * deviation)


@declare_keys(shape="shape", rate="rate")
@dataclass(frozen=True)
class GammaARD(Prior):
    """1 / s_j² ~ Gamma(shape, rate), Tipping's (2001) nearly flat prior on the log precision.

    The textbook RVM, ``RVM(term_cost=0)``, takes a point estimate under its limit. The default RVM
    adds a prior on the number of terms.
    """

    shape: float = 0.01
    rate: float = 1e-6

    stored_kind = "GammaARD"
    top_level_variables = ("precision",)

    def add_scales(self, data: Mapping[str, Tensor]) -> Tensor:
        import pymc as pm

        return pm.Gamma("precision", self.shape, self.rate, dims=SCALE_DIMS) ** -0.5


@dataclass(frozen=True)
class Decay(Prior):
    """The GP's prior: s_j² = c^(m - 1) Π_i v_i r_i^(α_i - 1) α_i^b, for degrees α in m inputs.

    Each input has a relevance v and a decay rate r; c weights interactions, and b shapes the decay.
    These hyperparameters have the same priors as in `GP`, which takes their posterior mode.
    """

    stored_kind = "Decay"
    output_variables = ("input_relevance", "input_decay", "interaction", "decay_shape")
    top_level_variables = ("input_relevance", "mean_logit_decay", "interaction", "decay_shape")
    variable_dimensions: ClassVar = {"input_relevance": "input", "input_decay": "input"}

    def get_data(self, regression: CompressedRegression) -> dict[str, Array]:
        return method.Exponents.from_regression(regression)._asdict()

    def add_scales(self, data: Mapping[str, Tensor]) -> Tensor:
        import pymc as pm
        import pytensor.tensor as pt

        exponents = method.Exponents(*(data[name] for name in method.Exponents._fields))
        pm.modelcontext(None).add_coord("input", length=pt.as_tensor(exponents.present).shape[1])
        dims = ("output", "input")
        relevance = pm.LogNormal("input_relevance", *method.LOG_RELEVANCE, dims=dims)
        mean_logit = pm.Normal("mean_logit_decay", *method.MEAN_LOGIT_DECAY, dims="output")
        logit = pm.Normal("logit_decay", mean_logit[:, None], method.LOGIT_DECAY_SD, dims=dims)
        rate = pm.Deterministic("input_decay", pt.sigmoid(logit), dims=dims)
        interaction = pm.LogNormal("interaction", *method.LOG_INTERACTION, dims="output")
        shape = pm.Normal("decay_shape", 0, method.SHAPE_SD, dims="output")
        log_variances = exponents.compute_log_variances(
            pt.log(relevance), pt.log(rate), pt.log(interaction)[:, None], shape[:, None]
        )
        return pt.exp(log_variances / 2)


@dataclass(frozen=True)
class Flat(Prior):
    """Flat coefficients and p(σ) ∝ 1/σ, which reproduce the Student-t of least squares."""

    stored_kind = "Flat"
    has_random_scales = False
    is_proper = False
    top_level_variables = ("log_noise",)

    @property
    def closed_form(self) -> OLS:
        return OLS()

    def add_scales(self, data: Mapping[str, Tensor]) -> Tensor:
        import pymc as pm
        import pytensor.tensor as pt

        lengths = pm.modelcontext(None).dim_lengths
        return pt.full([lengths[dim] for dim in SCALE_DIMS], FLAT_SCALE)

    def add_noise_sd(self, output_sd: Tensor = 1.0) -> Tensor:
        import pymc as pm
        import pytensor.tensor as pt

        log_noise = pm.Flat("log_noise", dims="output")
        return pm.Deterministic("noise_sd", output_sd * pt.exp(log_noise), dims="output")


@declare_keys(term_cost="term_cost")
@dataclass(frozen=True)
class FixedScales(Prior):
    """The scales and the noise fixed at the RVM's estimates, which reproduces the RVM.

    Args:
        term_cost: As for `RVM`.
    """

    term_cost: float | None = None

    stored_kind = "FixedScales"
    has_random_scales = False
    is_fixed = True

    def __post_init__(self) -> None:
        RVM(self.term_cost)  # validates it

    @property
    def closed_form(self) -> RVM:
        return RVM(self.term_cost)

    def add_scales(self, data: Mapping[str, Tensor]) -> Tensor:
        raise BayesCardioError("prior=FixedScales() has no PyMC model. Choose another prior.")


def _add_horseshoe_scales(prior_scale: float, data: Mapping[str, Tensor]) -> Tensor:
    """Add a partially centred horseshoe, with τ ~ HalfCauchy(`prior_scale`)."""
    import pymc as pm
    import pytensor.tensor as pt

    centring = data.get("centred", 1.0)
    log_global_scale = pt.log(pm.HalfCauchy("global_scale", prior_scale, dims="output"))[:, None]
    local_scale = pm.HalfCauchy("local_scale", pt.exp(centring * log_global_scale), dims=SCALE_DIMS)
    return local_scale * pt.exp((1 - centring) * log_global_scale)
