"""The NUTS driver and its diagnostics, and every use of nutpie's, PyTensor's and PyMC's internals.

This package knows no particular model: a caller describes its own with a `ModelDefinition`. Only
`graphs` and `node` import PyMC or PyTensor eagerly.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from bayes_cardio._utils.arrays import Array

# Annotations for code that must be importable without PyMC and PyTensor.
type Tensor = Any  # a PyTensor variable, or an array or number in its place
type PyMCModel = Any


@dataclass(frozen=True)
class ModelDefinition:
    """A PyMC model whose graph does not depend on the values or the sizes of its data.

    Attributes:
        build_model: Returns the model. It is called only if there is no compiled copy.
        get_variables: Maps the model to the tensors to report, by name, as functions of its value
            variables.
        data: The values of the model's `pm.Data` variables, by name.
        dimensions: The data name and the axis that give the length of each named dimension.
        cache_key: Identifies the graph: definitions with equal keys share their machine code.
        is_cacheable: Whether `cache_key` identifies the graph in other processes too.
    """

    build_model: Callable[[], PyMCModel]
    get_variables: Callable[[PyMCModel], dict[str, Tensor]]
    data: dict[str, Array]
    dimensions: Mapping[str, tuple[str, int]]
    cache_key: str
    is_cacheable: bool
