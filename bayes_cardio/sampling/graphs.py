"""Operations on PyTensor graphs: conversion to Numba, custom kernels, and PyMC's ADVI."""

import threading
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pytensor.compile import SharedVariable
from pytensor.gradient import grad_undefined
from pytensor.graph import Apply, Op
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.link.numba.dispatch import numba_funcify
from pytensor.link.numba.dispatch.basic import register_funcify_default_op_cache_key

from bayes_cardio._utils.arrays import Array
from bayes_cardio.sampling import ModelDefinition, Tensor

# ADVI's settings. These are heuristics that were not fitted.
STAGE_COUNT = 4  # of equal length; the last two are averaged
INITIAL_LEARNING_RATE = 0.05  # Adam's rate falls geometrically from stage to stage
FINAL_LEARNING_RATE = 0.005
INITIAL_RHO = -2.0  # PyMC's SD is log(1 + exp(rho))
MAX_DRIFT = 0.5  # the RMS change of the means between the last two stages, in SDs

_optimisers: dict[tuple[Any, ...], _MeanFieldOptimiser] = {}
_optimiser_lock = threading.Lock()


class NumbaFunctions(NamedTuple):
    """A model as Numba functions of a point and the data arrays. They hold no data or sizes."""

    log_density: Any  # returns the value and the gradient
    variables: Any  # returns the reported variables, flattened and concatenated
    description: Any  # returns the initial point, and those variables' concatenated shapes
    ranks: dict[str, int]  # of those variables


class LogDensityOp(Op):
    """A Numba kernel as one operation, so that a value and its gradients share their computation.

    Args:
        kernel: Maps (*parameters, *data) to a vector of log densities, and a gradient for each
            parameter. If the vector has several elements, they are the parameters' first dimension.
        parameter_count: The number of leading arguments that have a gradient.
        batch_index: The index of a parameter that has the shape of the log densities.
        is_batched: Whether there may be several log densities.
        source_hash: A hexadecimal hash of the kernel's source. It keys PyTensor's disk cache, which
            outlives an upgrade of this package.
    """

    __props__ = ("kernel_name", "source_hash")

    def __init__(
        self,
        kernel: Callable[..., tuple[Array, ...]],
        parameter_count: int,
        batch_index: int,
        is_batched: bool,
        source_hash: str,
    ) -> None:
        self.kernel = kernel
        self.kernel_name = f"{kernel.__module__}.{kernel.__name__}"
        self.parameter_count = parameter_count
        self.batch_index = batch_index
        self.is_batched = is_batched
        self.source_hash = source_hash

    def make_node(self, *inputs: Tensor) -> Apply:
        parameters = inputs[: self.parameter_count]
        gradients = [pt.tensor(dtype="float64", shape=[None] * item.ndim) for item in parameters]
        return Apply(self, list(inputs), [pt.dvector(), *gradients])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Array]]) -> None:
        for storage, value in zip(outputs, self.kernel(*inputs), strict=True):
            storage[0] = value

    def infer_shape(self, *arguments: Any) -> list[Any]:
        input_shapes = arguments[-1]
        return [input_shapes[self.batch_index], *input_shapes[: self.parameter_count]]

    def pullback(
        self, inputs: list[Tensor], outputs: list[Tensor], cotangents: list[Tensor]
    ) -> list[Tensor]:
        gradients = []
        for gradient in outputs[1:]:
            if not self.is_batched:
                cotangent = cotangents[0][0]
            elif gradient.ndim > 1:
                cotangent = pt.shape_padright(cotangents[0], gradient.ndim - 1)
            else:
                cotangent = cotangents[0]
            gradients.append(cotangent * gradient)
        data_indices = range(self.parameter_count, len(inputs))
        return gradients + [grad_undefined(self, index, inputs[index]) for index in data_indices]


@register_funcify_default_op_cache_key(LogDensityOp)
def _get_kernel(op: LogDensityOp, **_: Any) -> Callable[..., Any]:
    return op.kernel


def convert_to_numba(definition: ModelDefinition) -> NumbaFunctions:
    """Build the model of `definition`, and convert it to functions that take the data."""
    model = definition.build_model()
    model.check_bounds = False
    data_inputs = {
        name: pt.tensor(name, shape=[None] * array.ndim) for name, array in definition.data.items()
    }
    shared_replacements = data_inputs | {
        dimension: data_inputs[name].shape[axis]
        for dimension, (name, axis) in definition.dimensions.items()
    }
    point = pt.dvector("point")
    initial_values = make_initial_point_expression(
        free_rvs=model.free_RVs,
        rvs_to_transforms=model.rvs_to_transforms,
        initval_strategies=model.rvs_to_initial_values,
        return_transformed=True,
    )
    offsets = np.cumsum([0, *(value.size for value in initial_values)])
    point_values = [
        point[start:stop].reshape(value.shape)
        for (start, stop), value in zip(pairwise(offsets), initial_values, strict=True)
    ]

    def convert_graph(outputs: list[Tensor], values: list[Tensor]) -> Any:
        """Convert `outputs`, with `values` substituted for the model's value variables."""
        substitutions = {
            variable: variable.type.filter_variable(value)
            for variable, value in zip(model.value_vars, values, strict=True)
        }
        outputs = graph_replace(outputs, substitutions, strict=False)
        substitutions = {
            variable: shared_replacements[variable.name].astype(variable.dtype)
            for variable in graph_inputs(outputs)
            if isinstance(variable, SharedVariable)
        }
        outputs = graph_replace(outputs, substitutions)
        with model:
            inputs = [point, *data_inputs.values()]
            function = pm.compile(inputs, outputs, mode="NUMBA", on_unused_input="ignore")
        # `function.vm.jit_fn` wraps this for PyTensor's cache, and LLVM would optimise the whole
        # graph again for that wrapper. `compilation` caches the result itself.
        return numba_funcify(function.maker.fgraph)

    log_density = pm.pytensorf.rewrite_pregrad(model.logp())
    variables = definition.get_variables(model)
    lengths = pt.concatenate([variable.shape for variable in variables.values()])
    gradient = _concatenate_flat(pt.grad(log_density, model.value_vars))
    return NumbaFunctions(
        log_density=convert_graph([log_density, gradient], point_values),
        variables=convert_graph([_concatenate_flat([*variables.values()])], point_values),
        description=convert_graph([_concatenate_flat(initial_values), lengths], initial_values),
        ranks={name: variable.ndim for name, variable in variables.items()},
    )


def fit_mean_field(
    definition: ModelDefinition, start: Array, step_count: int, rng: np.random.Generator
) -> tuple[Array, Array, bool]:
    """Run PyMC's mean-field ADVI. It is compiled once for each model and parameter size.

    Args:
        definition: The model and its data.
        start: The initial means of the unconstrained variables, (coordinate,).
        step_count: The number of Adam steps.
        rng: Seeds the stochastic gradients.

    Returns:
        The means and the SDs, both (coordinate,), and whether the means have converged.
    """
    lengths = [definition.data[name].shape[axis] for name, axis in definition.dimensions.values()]
    key = (definition.cache_key, len(start), *lengths)
    with _optimiser_lock:
        if key not in _optimisers:
            _optimisers[key] = _MeanFieldOptimiser(definition.build_model())
        stages = _optimisers[key].run_stages(definition.data, start, step_count, rng)
    penultimate_stage, final_stage = stages[-2:]
    mean, rho = (penultimate_stage + final_stage) / 2
    sd = np.logaddexp(0, rho)
    drift = (final_stage[0] - penultimate_stage[0]) / sd
    return mean, sd, bool(np.mean(drift**2) < MAX_DRIFT**2)


class _MeanFieldOptimiser:
    """ADVI's compiled step function, which can be restarted on other data."""

    def __init__(self, model: pm.Model) -> None:
        self.model = model
        self.learning_rate = pytensor.shared(INITIAL_LEARNING_RATE)
        inference = pm.ADVI(model=model)
        parameters = inference.approx.groups[0].shared_params
        self.mean = parameters["mu"]
        self.rho = parameters["rho"]
        adam = pm.adam(learning_rate=self.learning_rate)
        # Without the score, PyMC 6.5 loses the model's part of the gradient.
        self.take_step = inference.objective.step_function(obj_optimizer=adam, score=True)
        self.initial_state = {shared: shared.get_value() for shared in self.take_step.get_shared()}

    def run_stages(
        self, data: dict[str, Array], start: Array, step_count: int, rng: np.random.Generator
    ) -> Array:
        """Return the average mean and rho of each stage, (stage, 2, coordinate)."""
        for shared, value in self.initial_state.items():
            shared.set_value(rng.spawn(1)[0] if isinstance(value, np.random.Generator) else value)
        for name, values in data.items():
            self.model[name].set_value(values.astype(self.model[name].dtype))
        self.mean.set_value(start)
        self.rho.set_value(np.full_like(start, INITIAL_RHO))

        stage_length = step_count // STAGE_COUNT
        totals = np.zeros((STAGE_COUNT, 2, len(start)))
        learning_rates = np.geomspace(INITIAL_LEARNING_RATE, FINAL_LEARNING_RATE, STAGE_COUNT)
        for total, learning_rate in zip(totals, learning_rates, strict=True):
            self.learning_rate.set_value(learning_rate)
            for _ in range(stage_length):
                self.take_step()
                total += [self.mean.get_value(borrow=True), self.rho.get_value(borrow=True)]
        return totals / stage_length


def _concatenate_flat(tensors: list[Tensor]) -> Tensor:
    return pt.concatenate([tensor.ravel() for tensor in tensors])
