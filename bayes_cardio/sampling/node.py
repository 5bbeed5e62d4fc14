"""Wrap any model as a differentiable node of a PyMC model."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph import Apply, Op

from bayes_cardio._utils.arrays import Array
from bayes_cardio.core.labels import Table, create_unknown_name_error
from bayes_cardio.core.model import Model
from bayes_cardio.errors import format_list, require
from bayes_cardio.sampling import Tensor
from bayes_cardio.simulators.simulator import Simulator, as_model

# The finite-difference step, relative to an input's training range or else to its magnitude. It is
# a heuristic that was not fitted.
RELATIVE_STEP = 1e-4


def pymc_node(model: Model | Callable[..., Any], x: Any) -> Tensor:
    """Express the model's `estimate` as a PyTensor function of `x`, with a gradient.

    The gradient is by central differences, from one call of the model at 2 × inputs + 1 rows. A
    categorical input takes its integer code, and has no gradient.

    Args:
        model: A fit, an emulator or a simulator.
        x: A dict of tensors and numbers by input name, or a tensor over (..., input), in the
            inputs' own units.

    Returns:
        A tensor with the model's outputs or frames in place of the input axis. It excludes the
        model's own error, so add that to your noise.
    """
    model = as_model(model)
    x, names = _stack_inputs(x, model.domain.names)
    # The operation is a Python function, which PyTensor would warn of at each compilation.
    warnings.filterwarnings("ignore", f"Numba will use object mode to run {EstimateOp.__name__}")
    estimates, _ = EstimateOp(model, names)(x.reshape((-1, len(names))))
    output_shape = [-1] if isinstance(model, Simulator) else [*map(len, model.axes.values())]
    return estimates.reshape((*tuple(x.shape)[:-1], *output_shape))


class EstimateOp(Op):
    """Maps (row, input) to the estimates, (row, output), and the Jacobian, (row, input, output)."""

    def __init__(self, model: Model, input_names: tuple[str, ...]) -> None:
        domain = model.domain
        self.model = model
        self.input_names = input_names
        self.input_ranges = np.broadcast_to(domain.high - domain.low, len(input_names))
        self.is_continuous = np.array([name not in domain.categories for name in input_names])

    def make_node(self, x: Tensor) -> Apply:
        return Apply(self, [pt.as_tensor(x)], [pt.dmatrix(), pt.dtensor3()])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Array]]) -> None:
        (x,) = inputs
        has_range = np.isfinite(self.input_ranges) & (self.input_ranges > 0)
        magnitude = np.where(x == 0, 1, abs(x))
        step = RELATIVE_STEP * np.where(has_range, self.input_ranges, magnitude)
        offsets = step[:, None] * np.diag(self.is_continuous)
        points = x[:, None] + np.concatenate([0 * offsets[:, :1], offsets, -offsets], axis=1)
        table = Table(points.reshape(-1, x.shape[1]), self.input_names, True)
        estimates = self.model.estimates(table).reshape(*points.shape[:2], -1)
        forward, backward = np.split(estimates[:, 1:], 2, axis=1)
        outputs[0][0] = estimates[:, 0].copy()
        outputs[1][0] = (forward - backward) / (2 * step[..., None])

    def pullback(
        self, inputs: list[Tensor], outputs: list[Tensor], cotangents: list[Tensor]
    ) -> list[Tensor]:
        if not isinstance(cotangents[1].type, DisconnectedType):
            raise NotImplementedError("pymc_node has no second derivatives.")
        return [(outputs[1] * cotangents[0][:, None]).sum(axis=-1)]


def _stack_inputs(x: Any, names: tuple[str, ...]) -> tuple[Tensor, tuple[str, ...]]:
    """Return `x` over (..., input), and the input names: `names`, or else the keys of `x`."""
    if isinstance(x, Mapping):
        names = names or tuple(x)
        for name in x:
            if name not in names:
                raise create_unknown_name_error(name, names, "input")
        missing_names = [name for name in names if name not in x]
        require(not missing_names, f"x lacks the inputs {format_list(missing_names)}.")
        x = [x[name] for name in names]
    if isinstance(x, list | tuple):
        columns = [pt.as_tensor(column).astype("float64") for column in x]
        x = pt.stack(pt.broadcast_arrays(*columns), -1)
    x = pt.atleast_1d(pt.as_tensor(x)).astype("float64")
    require(names, "A simulator takes its inputs by name. Pass x as a dict.")
    input_count = x.type.shape[-1]
    require(
        input_count in (None, len(names)),
        f"The last axis of x must hold the inputs {format_list(names)}; its length is "
        f"{input_count}.",
    )
    return x, names
