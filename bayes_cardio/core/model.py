"""`Model`, a distribution over functions, and `Domain`, the description of its inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, Self

import numpy as np
import xarray as xr

from bayes_cardio._utils.arrays import Array
from bayes_cardio._utils.parallel import propagate_interrupts
from bayes_cardio._utils.random_streams import Stream, create_rng
from bayes_cardio.core.labels import (
    CHAIN_COUNT,
    Table,
    add_fixed_columns,
    align_rows,
    check_array_size,
    check_probability,
    create_draws_dataset,
    parse_observed_outputs,
    select_named_columns,
)
from bayes_cardio.core.predictive import Predictive
from bayes_cardio.distributions.designs import Levels
from bayes_cardio.distributions.marginals import Categories, Discrete, Marginal, get_fixed_values
from bayes_cardio.errors import check_integer, format_list, require
from bayes_cardio.io.storage import StoredResult

MAX_DRAWS = 10**6  # functions per call; a guard against mistyped counts

# A value counts as extrapolated once it exceeds the training range by the smaller of two margins.
MAGNITUDE_TOLERANCE = 1e-6  # relative to the input's magnitude; covers rounding to float32
WIDTH_TOLERANCE = 1e-3  # relative to the range's width; a heuristic that was not fitted

# The typical change in a random field's phase across the training range, in radians. A heuristic.
FIELD_PHASE_RANGE = 8.0

# A slice of rows, an index along the first output axis (`...` for all), and their distribution.
type Block = tuple[slice, Any, Predictive]
# A statistic of one block, from its distribution and its (rows, outputs) index.
type Measure = Callable[[Predictive, tuple[slice, Any]], Array]


@dataclass(frozen=True, eq=False)
class Domain:
    """A model's inputs: their names, their distributions and their training range.

    Attributes:
        names: The inputs, in the order of the columns that the model evaluates.
        low: The minimum of each input in the training rows, (input,).
        high: The maximum of each input in the training rows, (input,).
        marginals: The distributions that are known, by input name.
        observed_levels: The category codes that occur in the training rows, by input name.
        rows: The training rows, (row, input), if they are known.
    """

    names: tuple[str, ...]
    low: Array
    high: Array
    marginals: Mapping[str, Marginal] = field(default_factory=dict)
    observed_levels: Mapping[str, Array] = field(default_factory=dict)
    rows: Array | None = None

    @classmethod
    def from_rows(cls, names: tuple[str, ...], x: Array, marginals: Mapping[str, Marginal]) -> Self:
        """Create the domain of the training rows `x`, (row, input)."""
        observed_levels = {
            name: np.unique(x[:, names.index(name)])
            for name, marginal in marginals.items()
            if isinstance(marginal, Categories)
        }
        return cls(names, x.min(axis=0), x.max(axis=0), marginals, observed_levels, x)

    @property
    def categories(self) -> dict[str, Categories]:
        """The distributions of the categorical inputs, by name."""
        return {
            name: marginal
            for name, marginal in self.marginals.items()
            if isinstance(marginal, Categories)
        }

    @cached_property
    def fixed_values(self) -> dict[str, float]:
        """The number of each fixed input, by name."""
        return get_fixed_values(self.marginals)

    @property
    def unfixed_names(self) -> list[str]:
        """The names of the other inputs."""
        return [name for name in self.names if name not in self.fixed_values]

    def table(self, x: Any, argument_name: str = "x") -> Table:
        """Validate the user's `x`, and select its columns in the order of `names`.

        A table with named columns may omit a fixed input.
        """
        x = add_fixed_columns(x, self.fixed_values, argument_name)
        return select_named_columns(x, self.names, "x", argument_name, self.categories)

    def find_extrapolated_rows(self, x: Array) -> Array:
        """Return a mask, (row,), of the rows of `x` that have an extrapolated value."""
        return self.find_extrapolated_values(x).any(axis=1)

    def find_extrapolated_values(self, x: Array) -> Array:
        """Return a mask, (row, input), of values outside the training range or its categories."""
        magnitude = np.maximum(abs(self.low), abs(self.high))
        width = np.where(self.low < self.high, self.high - self.low, magnitude)
        tolerance = np.minimum(MAGNITUDE_TOLERANCE * magnitude, WIDTH_TOLERANCE * width)
        is_extrapolated = (x < self.low - tolerance) | (x > self.high + tolerance)
        for name, codes in self.observed_levels.items():
            column = self.names.index(name)
            is_extrapolated[:, column] = ~np.isin(x[:, column], codes)
        return is_extrapolated


class Model(StoredResult, ABC):
    """A distribution over functions: a fit, an emulator, a vessel model or a simulator.

    A new kind of model must supply four hooks: `domain`, `axes`, `predictives` and
    `draw_functions`. From them it gets `predict`, `functions` and `to_datatree`, and works with
    `bc.compare`, `bc.propagate` and `bc.design`.

    For `save` and `bc.load`, it also sets a unique `stored_kind` and supplies `to_stored` and
    `from_stored`. Defining the class registers it.

    The other hooks have defaults. Override `estimates` if the mean alone is cheaper than the
    distribution, `parse_inputs`, `parse_observed` and `get_coords` for other data layouts, and
    `unit`, `check_observed_curve` and `get_design_marginals` if the model knows more.

    Attributes:
        row_dim: The name of the row dimension in results.
        input_dim: The name of the input dimension in results.
        quantity: The name of the output variable in ArviZ's groups.
        vectorised: Whether evaluating many rows takes little longer than evaluating one.
        output_units: The units that are known, by output name or "time".
    """

    row_dim = "row"
    input_dim = "input"
    quantity = "y"
    vectorised = True
    output_units: Mapping[str, str] = {}

    # Required hooks

    @property
    @abstractmethod
    def domain(self) -> Domain:
        """The inputs: their names, distributions and training range."""

    @property
    @abstractmethod
    def axes(self) -> Mapping[str, Any]:
        """The labels along each dimension of one row's outputs, such as `output` or `time`."""

    @abstractmethod
    def predictives(self, x: Any, noise: bool = True) -> Iterator[Block]:
        """Compute the predictive distribution in blocks, which bounds its memory.

        Args:
            x: The inputs, (row, input), in any form that `parse_inputs` accepts.
            noise: Whether to describe a new run, with its noise, or the latent function.

        Returns:
            An iterator of (rows, outputs, distribution). `rows` is a slice, and `outputs` an index
            along the first of `axes`, or ``...`` for all. The blocks cover (row, *axes).
        """

    @abstractmethod
    def draw_functions(self, count: int, rng: np.random.Generator) -> Callable[[Table], Array]:
        """Draw latent functions from the posterior.

        Args:
            count: The number of draws.
            rng: The source of all randomness.

        Returns:
            A deterministic callable that maps parsed inputs to values over (draw, row, *axes).
        """

    # Optional hooks

    def estimates(self, x: Table) -> Array:
        """Compute only the `estimate` of `predict`.

        Args:
            x: The result of `parse_inputs`.

        Returns:
            Point estimates over (row, *axes), in the outputs' units.
        """
        blocks = self.predictives(x, noise=False)
        values = np.empty(self._get_output_shape(x))
        for rows, outputs, predictive in blocks:
            values[rows, outputs] = predictive.mean
        return values

    def unit(self, name: str) -> str | None:
        """Return the unit of an output or of "time": "" if dimensionless, and None if unknown."""
        return self.output_units.get(name)

    def check_observed_curve(self, name: str, time: Array, values: Array) -> None:
        """Reject a measured curve that no inputs could explain, such as one in other units.

        Args:
            name: The output that was measured.
            time: The sample times, (time,).
            values: The measurements, (time,).
        """

    def get_design_marginals(self) -> dict[str, Marginal]:
        """Return the distribution from which `bc.design` samples each input, by name.

        These are the domain's marginals, except that an undeclared input whose training values are
        integer codes, such as a switch, stays discrete.
        """
        domain = self.domain
        missing_names = [name for name in domain.names if name not in domain.marginals]
        require(
            not missing_names,
            f"The model has undeclared inputs: {format_list(missing_names)}. Pass bc.design the "
            "bounds or distribution of every input instead of the model.",
        )
        marginals = dict(domain.marginals)
        if domain.rows is None:
            return marginals
        levels = Levels(domain.rows)
        for column, name in enumerate(domain.names):
            if marginals[name].is_declared or isinstance(marginals[name], Categories):
                continue
            if levels.has_integer_codes(column):
                marginals[name] = Discrete.from_samples(domain.rows[:, column])
        return marginals

    def parse_inputs(self, x: Any, argument_name: str = "x") -> Table:
        """Validate the user's inputs, and order their columns as in `domain`.

        Args:
            x: An array, DataFrame, DataArray, dict or `Table`, over (row, input).
            argument_name: The name of `x` in error messages.
        """
        return self.domain.table(x, argument_name)

    def parse_observed(self, x: Table, y: Any, argument_name: str = "y") -> Array:
        """Validate the user's observed outputs, and align their rows with those of `x`.

        Args:
            x: The result of `parse_inputs`.
            y: The outputs that were observed at `x`.
            argument_name: The name of `y` in error messages.

        Returns:
            Values over (row, *axes). They are finite, except that NaN marks a missing value of a
            scalar output.
        """
        if list(self.axes) == ["output"]:
            names = self.axes["output"]
            return parse_observed_outputs(x, y, names, argument_name, allow_nan=True).values
        if isinstance(y, xr.DataArray) and set(self.axes) <= set(y.dims):
            text_labels = {dim: self.axes[dim] for dim in self.axes if y[dim].dtype.kind in "OU"}
            y = y.transpose(..., *self.axes).sel(text_labels)
        values = np.asarray(align_rows(x, y, argument_name))
        shape = self._get_output_shape(x)
        require(
            values.shape == shape and values.dtype.kind in "fiu" and np.isfinite(values).all(),
            f"{argument_name} must hold finite numbers over ({self.row_dim}, "
            f"{', '.join(self.axes)}), of shape {shape}; got shape {values.shape}.",
        )
        return values

    def get_coords(self, x: Table) -> dict[str, Any]:
        """Return the coordinates of a result over (row, *axes) for the parsed inputs `x`."""
        return {**x.get_coords(self.row_dim), **self.axes}

    # Operations that are written once for every kind

    @propagate_interrupts()
    def predict(self, x: Any, prob: float = 0.9, noise: bool = True) -> xr.Dataset:
        """Predict the outputs, with equal-tailed credible intervals.

        Args:
            x: The inputs, (row, input). Named columns are matched by name, and row labels are kept.
            prob: The probability of each interval.
            noise: Whether `sd` and the interval are for a new run, or for the latent function.

        Returns:
            `estimate`, `sd`, `lower` and `upper` over (row, *axes), in the outputs' units.
            `extrapolated`, over (row,), marks the rows with an input outside its training range,
            or in a category that the training rows lack.
        """
        return self.evaluate_predictives(self.parse_inputs(x), prob, noise)

    def functions(self, count: int, seed: int = 0) -> Callable[[Any], xr.DataArray]:
        """Draw functions from the posterior.

        Each draw is one function, without noise: it has the same value at an input in every call.

        Args:
            count: The number of draws.
            seed: The random seed.

        Returns:
            A callable that takes `x` as `predict` does, and returns values over (draw, row, *axes).
        """
        check_integer("count", count, 1, MAX_DRAWS)
        evaluate_draws = self.draw_functions(count, create_rng(seed, Stream.FUNCTIONS))

        def evaluate_functions(x: Any) -> xr.DataArray:
            table = self.parse_inputs(x)
            check_array_size(count * prod(self._get_output_shape(table)))
            values = evaluate_draws(table)
            dims = ("draw", self.row_dim, *self.axes)
            return xr.DataArray(values, self.get_coords(table), dims, self.quantity)

        return evaluate_functions

    def to_datatree(self, x: Any, y: Any = None, draws: int = 100, seed: int = 0) -> xr.DataTree:
        """Export posterior draws of the function at `x` in ArviZ's layout.

        Args:
            x: The inputs, (row, input).
            y: Any observed outputs at `x`, (row, *axes).
            draws: The number of functions in each of the four chains.
            seed: The random seed.

        Returns:
            The groups `posterior_predictive`, `constant_data` (the inputs) and, if `y` is passed,
            `observed_data`.
        """
        table = self.parse_inputs(x)
        check_integer("draws", draws, 1, MAX_DRAWS // CHAIN_COUNT)
        samples = self.functions(CHAIN_COUNT * draws, seed)(table)
        chains = samples.values.reshape(CHAIN_COUNT, draws, *samples.shape[1:])
        dims = samples.dims[1:]
        coords = self.get_coords(table)
        groups = {
            "posterior_predictive": create_draws_dataset({self.quantity: (dims, chains)}, coords),
            "constant_data": self.create_input_group(table),
        }
        if y is not None:
            observed = self.parse_observed(table, y)
            groups["observed_data"] = xr.Dataset({self.quantity: (dims, observed)}, coords)
        return xr.DataTree.from_dict(groups)

    def evaluate_predictives(
        self, x: Table, prob: float, noise: bool = True, **extra_measures: Measure
    ) -> xr.Dataset:
        """Compute the result of `predict`, and further statistics of the same distributions.

        Args:
            x: The result of `parse_inputs`.
            prob: The probability of each interval.
            noise: As for `predict`.
            extra_measures: Functions of one block, by the name of the variable that each fills.
        """
        check_probability(prob)
        measures: dict[str, Measure] = {
            "estimate": lambda predictive, _: predictive.mean,
            "sd": lambda predictive, _: predictive.sd,
            "lower": lambda predictive, _: predictive.quantile((1 - prob) / 2),
            "upper": lambda predictive, _: predictive.quantile((1 + prob) / 2),
            **extra_measures,
        }
        blocks = self.predictives(x, noise)  # first, since a simulator's axes come from its runs
        shape = self._get_output_shape(x)
        check_array_size(prod(shape))
        arrays = {name: np.empty(shape) for name in measures}
        for rows, outputs, predictive in blocks:
            for name, measure in measures.items():
                arrays[name][rows, outputs] = measure(predictive, (rows, outputs))

        dims = (self.row_dim, *self.axes)
        variables: dict[str, Any] = {name: (dims, array) for name, array in arrays.items()}
        variables["extrapolated"] = (self.row_dim, self.domain.find_extrapolated_rows(x.values))
        return xr.Dataset(variables, self.get_coords(x), {"prob": prob})

    def create_input_group(self, x: Table) -> xr.Dataset:
        """Create ArviZ's `constant_data` group, with the parsed inputs `x` over (row, input)."""
        row_labels = self.get_coords(x).get(self.row_dim, np.arange(len(x)))
        coords = {self.row_dim: row_labels, self.input_dim: list(x.names)}
        return xr.DataArray(x.values, coords).to_dataset(name="x")

    def _get_output_shape(self, x: Table) -> tuple[int, ...]:
        return (len(x), *map(len, self.axes.values()))


def draw_random_fields(
    domain: Domain, count: int, source_count: int, rng: np.random.Generator
) -> Callable[[Array], Array]:
    """Draw smooth random functions, to represent an error of which only the variance is known.

    Each is one plane wave with normal amplitudes: a random Fourier feature (Rahimi and Recht 2007).

    Args:
        domain: The inputs, whose training range sets the wavelength.
        count: The number of draws.
        source_count: The number of uncorrelated fields in each draw.
        rng: The source of randomness.

    Returns:
        A callable from (row, input) to (draw, row, source), standard normal at every row.
    """
    columns = [domain.names.index(name) for name in domain.unfixed_names]
    widths = np.where(domain.high > domain.low, domain.high - domain.low, np.inf)[columns]
    input_count = len(widths)
    directions = rng.standard_normal((count, input_count))
    frequencies = FIELD_PHASE_RANGE * directions / (widths * input_count**0.5)
    amplitudes = rng.standard_normal((count, 2, source_count))

    def evaluate_fields(x: Array) -> Array:
        phases = frequencies @ (x - domain.low)[:, columns].T
        return np.stack([np.cos(phases), np.sin(phases)], axis=-1) @ amplitudes

    return evaluate_fields
