"""The interface of the fitting methods, and the registry that resolves their names.

To add a method, subclass `Method` in any module of `linear`, `gp` or `ard`, and give it a `name`.
"""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from bayes_cardio.errors import BayesCardioError
from bayes_cardio.findings import Finding, FindingType, Severity
from bayes_cardio.io.serialization import decode_record, encode_record
from bayes_cardio.surrogates.linear.compression import CompressedRegression
from bayes_cardio.surrogates.linear.posterior import ClosedFormPosterior, Posterior

CLOSED_FORM = FindingType("closed_form", Severity.INFO, "There are no chains to check.")


class Registry[Base](Mapping[str, type[Base]]):
    """Subclasses by name. Each adds itself when it is defined.

    Args:
        subpackages: The parts of `bayes_cardio.surrogates` that define the built-in subclasses.
            The first lookup imports all their modules, so none of those may import PyMC eagerly.
        sort_key: Orders the subclasses, so that iteration does not depend on the import order.
    """

    def __init__(self, subpackages: Sequence[str], sort_key: Callable[[type[Base]], Any]) -> None:
        self._pending_subpackages = subpackages
        self._sort_key = sort_key
        self._classes: dict[str, type[Base]] = {}

    def add_class(self, name: str, subclass: type[Base]) -> None:
        """Register `subclass`. Only a new definition of the same class may take over a `name`."""
        registered = self._classes.get(name, subclass)
        if repr(registered) != repr(subclass):  # a class's repr is its module and qualified name
            raise TypeError(
                f"{subclass.__qualname__} has the name {name!r}, which {registered.__qualname__} "
                "already has. Choose another name."
            )
        self._classes[name] = subclass

    def __getitem__(self, name: str) -> type[Base]:
        return self._discover_classes()[name]

    def __iter__(self) -> Iterator[str]:
        classes = self._discover_classes()
        return iter(sorted(classes, key=lambda name: self._sort_key(classes[name])))

    def __len__(self) -> int:
        return len(self._discover_classes())

    def _discover_classes(self) -> dict[str, type[Base]]:
        for subpackage in self._pending_subpackages:
            package = importlib.import_module(f"bayes_cardio.surrogates.{subpackage}")
            for module in pkgutil.iter_modules(getattr(package, "__path__", [])):
                importlib.import_module(f"{package.__name__}.{module.name}")
        self._pending_subpackages = ()
        return self._classes


METHODS: Registry[Method] = Registry(
    ["linear", "gp", "ard", "methods"], sort_key=lambda method: method.cost_rank
)


class TooFewRowsError(BayesCardioError):
    """Least squares has too few rows. A study of many fits catches it, and skips that fit."""


@dataclass(frozen=True)
class Method(ABC):
    """An algorithm that maps compressed regressions to posteriors.

    A subclass's fields are its options. One that defines `name` is added to `METHODS`.

    Attributes:
        name: Selects the method in `fit`, and identifies it in stored files.
        title: The name in reports and messages. The default is the class name.
        cost_rank: Orders methods by run time: 10 for OLS, 20 for the RVM, 70 for NUTS.
        is_selectable: Whether `name` is registered.
        is_sampled: Whether the posteriors are draws.
        is_exact: Whether the method is a reference for the others.
        is_empirical_bayes: Whether the prior is tuned on the training rows (empirical Bayes).
    """

    name: ClassVar[str]
    title: ClassVar[str]
    cost_rank: ClassVar[int] = 30
    is_selectable: ClassVar[bool] = True
    is_sampled: ClassVar[bool] = False
    is_exact: ClassVar[bool] = False
    is_empirical_bayes: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "title" not in vars(cls):
            cls.title = cls.__name__
        if "name" in vars(cls) and cls.is_selectable:
            METHODS.add_class(cls.name, cls)

    @abstractmethod
    def solve(self, data: CompressedRegression) -> list[ClosedFormPosterior]:
        """Return each output's closed-form posterior. Degree and noise selection use it too."""

    @property
    @abstractmethod
    def max_auto_terms(self) -> int:
        """The largest term count that ``degree="auto"`` tries."""

    @property
    def has_flat_prior(self) -> bool:
        """Whether the coefficients have a flat prior, and so require more rows than terms."""
        return False

    @property
    def is_joint(self) -> bool:
        """Whether all outputs form one model, which requires a value of each in every row."""
        return False

    @property
    def closed_form(self) -> Method:
        """The fast method that selects the degree for this one."""
        return self

    def check_size(
        self, row_count: int, term_count: int, output_count: int, row_noun: str = "rows", /
    ) -> None:
        """Reject a regression that is too small or too large, before any computation.

        Args:
            row_count: The number of training rows.
            term_count: The number of terms, with the constant.
            output_count: The number of outputs to fit.
            row_noun: What the error message calls the rows.
        """
        if self.has_flat_prior and row_count <= term_count:
            raise TooFewRowsError(
                f"Least squares requires more {row_noun} than terms to estimate the noise; got "
                f'{row_count} {row_noun} for {term_count} terms. Use method="rvm", a lower degree, '
                f"or more {row_noun}."
            )

    def can_sample_noise(self, row_count: int, term_count: int) -> bool:
        """Return whether the noise model's parameters are sampled, or fixed at their estimates."""
        return False

    def compute_posteriors(
        self, parts: list[CompressedRegression], seed: int, progress: bool | None
    ) -> Sequence[Posterior]:
        """Fit every output.

        Args:
            parts: Regressions that together hold all outputs, in order.
            seed: The seed of a sampled method.
            progress: Whether to show a progress bar; None decides by the terminal.

        Returns:
            One posterior for each standardised output.
        """
        return [posterior for part in parts for posterior in self.solve(part)]

    def convert_posterior(
        self, fitted: Sequence[Posterior], posterior: ClosedFormPosterior, seed: int
    ) -> Posterior:
        """Convert the `posterior` of a constant output to the form of the `fitted` posteriors."""
        return posterior

    def get_diagnostics(self, posterior: Any) -> dict[str, Any]:
        """Return one output's diagnostics by name, with `converged`. A closed form has none."""
        return {}

    def assess_convergence(self, diagnostics: Any) -> Finding:
        """Summarise the `diagnostics`, a Dataset over `output`, in one finding."""
        return CLOSED_FORM.create()

    def format_convergence(self, diagnostics: Any) -> str:
        """Format the finding of `assess_convergence`."""
        return str(self.assess_convergence(diagnostics))

    def to_settings(self) -> dict[str, Any]:
        """Convert the options to values that JSON can hold, for a stored fit."""
        return encode_record(self)

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """Rebuild the method from its stored options."""
        return decode_record(cls, settings)


def format_method_name(name: str) -> str:
    """Return the title of the method `name`. Any other name, such as a fit's, is unchanged."""
    return METHODS[name].title if name in METHODS else name
