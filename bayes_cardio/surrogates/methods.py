"""The default method, and the lookup of methods and noise models by name."""

from dataclasses import asdict, dataclass
from typing import Literal

from bayes_cardio.errors import format_list, require
from bayes_cardio.surrogates.ard.nuts import NUTS
from bayes_cardio.surrogates.ard.priors import PRIORS, Decay
from bayes_cardio.surrogates.gp.method import GP
from bayes_cardio.surrogates.linear import METHODS, Method
from bayes_cardio.surrogates.linear.rvm import RVM, RVMFallback
from bayes_cardio.surrogates.noise import NOISES, IndependentNoise, Noise


@dataclass(frozen=True)
class Auto(RVMFallback):
    """The GP, joined by the RVM where that lowers the held-out error."""

    name = "auto"
    title = "auto"
    cost_rank = 40
    is_selectable = True
    is_empirical_bayes = True


@dataclass(frozen=True)
class ExactGP(GP):
    """``GP(inference="nuts")`` under a name of its own, for commands, file names and labels."""

    inference: Literal["approximate", "nuts"] = "nuts"

    name = "gp-nuts"
    title = "GP-NUTS"
    cost_rank = 80


def resolve_method(method: str | Method) -> Method:
    """Return the method of that name (in any case) with default options, or `method` itself.

    A GP is converted to the class whose name matches its `inference`.
    """
    if isinstance(method, GP) and type(method) in (GP, ExactGP):
        return (ExactGP if method.is_exact else GP)(**asdict(method))
    if isinstance(method, Method):
        return method
    require(
        isinstance(method, str) and method.lower() in METHODS,
        f"method must be one of {format_list(METHODS)}, or an instance such as bc.RVM(...) or "
        f"bc.NUTS(...); got {method!r}.",
    )
    return METHODS[method.lower()]()


def get_finite_basis_method(method: Method) -> Method:
    """Return the method that stands for `method` on a basis that the user specifies."""
    if isinstance(method, Auto):
        return RVM()
    if isinstance(method, GP) and method.is_exact:
        return NUTS(prior=Decay(), draws=method.draws, tune=method.tune)
    return method


def uses_transforms(method: Method) -> bool:
    """Return whether the GP of `method` warps its inputs and transforms its outputs."""
    return not isinstance(method, GP) or method.transforms


def resolve_noise_model(name: str | None) -> type[Noise]:
    """Return the noise model with this `name`. None selects independent noise."""
    if name is None:
        return IndependentNoise
    require(
        isinstance(name, str) and name in NOISES,
        f"noise must be one of {format_list(NOISES)}; got {name!r}.",
    )
    return NOISES[name]


def get_variable_dimensions() -> dict[str, str]:
    """Return the last dimension of each prior or noise variable that does not lie over terms."""
    dimensions: dict[str, str] = {}
    for prior in PRIORS.values():
        dimensions |= prior.variable_dimensions
    for noise_model in NOISES.values():
        dimensions |= noise_model.variable_dimensions
    return dimensions
