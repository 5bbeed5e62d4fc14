"""Regression bases: the protocol that `fit` requires, and its simplest implementation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from bayes_cardio._utils.arrays import Array


@runtime_checkable
class Basis(Protocol):
    """A regression basis. Any object with these three members can be `fit`'s argument `basis`."""

    @property
    def terms(self) -> Sequence[str]:
        """A label for each column of the design matrix."""

    @property
    def constant(self) -> bool:
        """Whether the first column is all ones. Its coefficient then has a flat prior."""

    def design(self, x: Array) -> Array:
        """Evaluate the design matrix. Each of its rows must depend on that row of `x` alone.

        Args:
            x: The inputs, (row, input), in the user's units.

        Returns:
            The value of each term, (row, term).
        """


@dataclass(frozen=True)
class Columns:
    """A basis whose terms are the inputs themselves, for a precomputed design matrix.

    Args:
        names: A label for each column of `x`.
        constant: Whether to prepend a column of ones.
    """

    names: Sequence[str]
    constant: bool = True

    @property
    def terms(self) -> tuple[str, ...]:
        labels = tuple(map(str, self.names))
        return ("constant", *labels) if self.constant else labels

    def design(self, x: Array) -> Array:
        return np.column_stack([np.ones(len(x)), x]) if self.constant else x
