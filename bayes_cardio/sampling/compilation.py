"""Compile a PyMC model's log density to machine code, once for all data sizes.

PyTensor turns the model into Numba functions that take the data as arguments. The wrappers here are
cached on disk with those functions linked in, so a later process loads them without importing
PyMC. Only on a cache miss does Numba infer the type of `_call_function`, which builds them.
"""

import ctypes
import hashlib
import json
import threading
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
from numba import carray, cfunc, njit, types
from numba.extending import overload

from bayes_cardio import _utils, sampling
from bayes_cardio._utils.arrays import Array
from bayes_cardio.io.caches import add_cache_key, hash_packages
from bayes_cardio.sampling import ModelDefinition
from bayes_cardio.sampling.nuts import (
    CALLBACK_SIGNATURE,
    RECOVERABLE_ERROR,
    compile_inline,
    create_unpacker,
    pack_arrays,
    view_packed_data,
    write_density_result,
)

# `CALLBACK_SIGNATURE`, with integer addresses in place of pointers.
CALLBACK_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_uint64, *[ctypes.c_void_p] * 4)

# Both are by cache key, and guarded by the lock.
_function_builders: dict[str, Callable[[], dict[str, Any]]] = {}
_loaded_wrappers: dict[str, _Wrappers] = {}
_compilation_lock = threading.Lock()


class Density:
    """A compiled model. Its unconstrained variables form one vector, which is called a point.

    Attributes:
        definition: The model and its data.
        callback: The log density as a C function, for `create_nutpie_model`.
        packed_data: The data argument of `callback`.
        start: PyMC's initial point, (coordinate,).
    """

    def __init__(self, definition: ModelDefinition) -> None:
        self.definition = definition
        self._wrappers = _get_wrappers(definition)
        self.callback = self._wrappers.callback
        self.packed_data = pack_arrays(definition.data)
        self.start, lengths, ranks_json = self._wrappers.describe_model(self.packed_data[1:])
        remaining_lengths = iter(lengths.tolist())
        self._variable_shapes: dict[str, list[int]] = {}
        for name, rank in json.loads(ranks_json).items():
            self._variable_shapes[name] = [next(remaining_lengths) for _ in range(rank)]

    def __call__(self, points: Array) -> tuple[Array, Array]:
        """Return the log density at `points`, (..., coordinate), and its gradient."""
        flat_points = self._flatten_points(points)
        values = np.empty(len(flat_points))
        gradients = np.zeros_like(flat_points)
        evaluate_density = CALLBACK_PROTOTYPE(self.callback.address)
        data_address = self.packed_data.ctypes.data
        row_addresses = map(_get_row_addresses, (flat_points, gradients, values))
        for point, gradient, value in zip(*row_addresses, strict=True):
            evaluate_density(len(self.start), point, gradient, value, data_address)
        return values.reshape(points.shape[:-1]), gradients.reshape(points.shape)

    def compute_variables(self, points: Array) -> dict[str, Array]:
        """Return the reported variables at `points`, (..., coordinate), by name."""
        shapes = self._variable_shapes
        stops = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])
        flat_points = self._flatten_points(points)
        flat_values = self._wrappers.expand_points(flat_points, self.packed_data[1:], stops[-1])
        segments = np.split(flat_values, stops[:-1], axis=1)
        return {
            name: segment.copy().reshape(*points.shape[:-1], *shape)
            for (name, shape), segment in zip(shapes.items(), segments, strict=True)
        }

    def _flatten_points(self, points: Array) -> Array:
        return np.array(points, float, order="C").reshape(-1, len(self.start))


class _Wrappers(NamedTuple):
    callback: Any
    expand_points: Any
    describe_model: Any


def _get_row_addresses(array: Array) -> list[int]:
    return (array.ctypes.data + array.strides[0] * np.arange(len(array))).tolist()


def _get_wrappers(definition: ModelDefinition) -> _Wrappers:
    """Return the model's machine code from memory, from disk or by compilation."""
    description = f"{definition.cache_key} {_describe_environment()}"
    key = hashlib.sha256(description.encode()).hexdigest()[:16]

    @cache
    def build_functions() -> dict[str, Any]:
        return _build_functions(definition)

    with _compilation_lock:
        if key not in _loaded_wrappers:
            if not definition.is_cacheable:
                build_functions()  # so that an error in the model is not raised inside Numba
            _function_builders[key] = build_functions
            try:
                _loaded_wrappers[key] = _load_wrappers(key, definition.is_cacheable)
            finally:
                del _function_builders[key]
    return _loaded_wrappers[key]


def _build_functions(definition: ModelDefinition) -> dict[str, Any]:
    """Return the model's Numba functions of a point and the packed data, by role."""
    from bayes_cardio.sampling.graphs import convert_to_numba

    log_density, variables, description, ranks = convert_to_numba(definition)
    unpack_arrays = create_unpacker([array.ndim for array in definition.data.values()])
    ranks_json = json.dumps(ranks)

    @compile_inline
    def compute_log_density(point: Array, packed: Array) -> tuple[float, Array]:
        value, gradient = log_density(point, *unpack_arrays(packed))
        return value.item(), gradient

    @compile_inline
    def compute_variables(point: Array, packed: Array) -> Array:
        return variables(point, *unpack_arrays(packed))[0]

    @compile_inline
    def describe_model(point: Array, packed: Array) -> Any:
        return (*description(point, *unpack_arrays(packed)), ranks_json)

    return {
        "log_density": compute_log_density,
        "variables": compute_variables,
        "description": describe_model,
    }


def _load_wrappers(key: str, is_cacheable: bool) -> _Wrappers:
    def evaluate_density(size: int, point: Any, gradient: Any, value: Any, address: Any) -> int:
        packed = view_packed_data(address)
        try:
            result = _call_function(key, "log_density", carray(point, size), packed)
        except Exception:  # a C function that raises would return 0, which means success
            value[0] = np.nan
            return RECOVERABLE_ERROR
        return write_density_result(result, value, gradient)

    def expand_points(points: Array, packed: Array, size: int) -> Array:
        values = np.empty((len(points), size))
        for row in range(len(points)):
            row_values = _call_function(key, "variables", points[row], packed)
            for i in range(size):
                values[row, i] = row_values[i]
        return values

    def describe_model(packed: Array) -> Any:
        return _call_function(key, "description", packed, packed)  # it ignores the point

    add_key = add_cache_key(key)  # each model has its own cache files
    return _Wrappers(
        cfunc(CALLBACK_SIGNATURE, cache=is_cacheable)(add_key(evaluate_density)),
        njit("(f8[:, ::1], f8[::1], i8)", cache=is_cacheable, nogil=True)(add_key(expand_points)),
        njit("(f8[::1],)", cache=is_cacheable)(add_key(describe_model)),
    )


def _call_function(key: str, role: str, point: Array, packed: Array) -> Any:
    """Call one result of `_build_functions`. Only compiled code can, through `_link_function`."""
    raise NotImplementedError


@overload(_call_function, prefer_literal=True, strict=False)
def _link_function(key: Any, role: Any, point: Any, packed: Any) -> Any:
    if not (isinstance(key, types.Literal) and isinstance(role, types.Literal)):
        return None
    function = _function_builders[key.literal_value]()[role.literal_value]
    return lambda key, role, point, packed: function(point, packed)


@cache
def _describe_environment() -> str:
    """Identify what all models' machine code depends on. Numba checks its own version."""
    versions = [version(name) for name in ("pymc", "pytensor", "bayes_cardio")]
    return " ".join([*versions, hash_packages(_utils, sampling)])
