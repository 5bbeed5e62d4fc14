"""A simulator as a model: a distribution over functions that is a point mass."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayes_cardio._utils.arrays import Array
from bayes_cardio.core.labels import (
    Table,
    convert_to_frame,
    create_unknown_name_error,
    match_names,
    parse_input_table,
)
from bayes_cardio.core.model import Block, Domain, Model
from bayes_cardio.core.predictive import Empirical
from bayes_cardio.core.units import check_units
from bayes_cardio.distributions.marginals import decode_categories
from bayes_cardio.errors import BayesCardioError, require, warn
from bayes_cardio.io.files import FilePath
from bayes_cardio.simulators.runner import Runner, RunOptions

# Up to this many rows show no progress bar, as a sampler makes many small calls. A heuristic.
MAX_QUIET_ROWS = 128


class Simulator(Model):
    """Your own function, wherever a model is accepted. Its intervals have zero width.

    Args:
        function: Takes one row as a dict by input name. Returns a number, a dict of numbers, or a
            curve: a 1-D array, or a Series or DataArray over time.
        vectorised: Whether `function` takes a whole DataFrame instead, and returns a row for each.
        units: The unit of each output by name, and of "time". Measurements are converted to them.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        vectorised: bool = False,
        units: Mapping[str, str] | None = None,
    ) -> None:
        if not callable(function):
            raise BayesCardioError(f"A simulator must be a function; got {function!r}.")
        self.function = function
        self.vectorised = vectorised
        self.output_units = check_units(units or {})
        self._axes: Mapping[str, Any] = {}

    @property
    def domain(self) -> Domain:
        """An unbounded domain: a simulator never extrapolates."""
        return Domain((), np.array(-np.inf), np.array(np.inf))

    @property
    def axes(self) -> Mapping[str, Any]:
        """The output axes of the latest results; empty before the first run."""
        return self._axes

    def check(self, inputs: Sequence[str]) -> None:
        """Raise if the simulator does not accept one of the names `inputs`. Nothing is run."""

    def get_checkpoint_identity(self) -> Any:
        """Return what the results depend on, for when another simulator calls this one."""
        if type(self).__module__.startswith("bayes_cardio."):
            return self.function, self.vectorised
        return type(self), {name: value for name, value in vars(self).items() if name != "_axes"}

    def predictives(self, x: Any, noise: bool = True) -> Iterator[Block]:
        values = self.estimates(self.parse_inputs(x))
        return iter([(slice(None), ..., Empirical(values[..., None]))])

    def estimates(self, x: Table) -> Array:
        rows = decode_categories(pd.DataFrame(x.values, columns=x.names), x.categories)
        rows = rows.astype(dict.fromkeys(x.integer_names, int))
        progress = None if len(x) > MAX_QUIET_ROWS else False
        with Runner(self, RunOptions(progress=progress)) as runner:
            results = runner.run_design(rows)
        results.check_common_grid()
        if results.errors:
            row, cause = next(iter(results.errors.items()))
            raise BayesCardioError(
                f"The simulator failed in row {row}: {cause}. Use bc.run, which continues after "
                "a failed run."
            )
        for finding in results.list_findings():
            warn(finding)
        y = results.y
        require(
            len({output.ndim for output in y.values()}) == 1,
            "The simulator returns both numbers and curves. Return only one kind, or use bc.run.",
        )
        values = y.to_dataarray("output").transpose("row", ...)
        if "time" in y.dims and len(y) == 1:
            values = values.squeeze("output")
        self._axes = {str(dim): values[dim].values.tolist() for dim in values.dims[1:]}
        return values.to_numpy()

    def save(self, path: FilePath) -> None:
        """Raise: a simulator cannot be saved. This tells a loop over models why."""
        raise BayesCardioError("A simulator is code, and code is never stored. Save its results.")

    def draw_functions(self, count: int, rng: np.random.Generator) -> Callable[[Table], Array]:
        return lambda x: self.estimates(x)[None].repeat(count, axis=0)

    def parse_inputs(self, x: Any, argument_name: str = "x") -> Table:
        table = parse_input_table(x, require_repeated_text=False)
        if isinstance(x, Table):
            return table
        dtypes = convert_to_frame(x).dtypes
        integer_names = tuple(name for name in table.names if dtypes[name].kind in "iu")
        return replace(table, integer_names=integer_names)


class Parametric(Simulator):
    """A simulator with named parameters. Any that is not an input keeps its nominal value."""

    outputs: list[str]  # the output names

    @property
    @abstractmethod
    def parameters(self) -> Mapping[str, float]:
        """The nominal value of each parameter that can vary."""

    def check(self, inputs: Sequence[str]) -> None:
        for name in inputs:
            if name not in self.parameters:
                raise create_unknown_name_error(name, self.parameters, "parameter")

    def matching(self, patterns: str | Sequence[str]) -> list[str]:
        """Select parameters by name or pattern.

        Args:
            patterns: Names, or patterns like ``"*.Rd"``. A pattern matches only parameters whose
                nominal value is positive.

        Returns:
            The names of the matching parameters.
        """
        return _match_parameters(self.parameters, patterns)

    def inputs(self, patterns: str | Sequence[str], sigma: float = 0.3) -> dict[str, Any]:
        """Create lognormal input distributions whose medians are the nominal values.

        Args:
            patterns: The parameters to vary, as for `matching`.
            sigma: The standard deviation of each parameter's logarithm.

        Returns:
            A frozen SciPy distribution for each parameter, by name.
        """
        return create_lognormal_inputs(self.parameters, patterns, sigma)


def as_model(model: Any) -> Model:
    """Return `model`, with a plain function wrapped as a `Simulator`."""
    if isinstance(model, Model):
        return model
    if callable(model):
        return Simulator(model)
    raise BayesCardioError(
        "model must be a fit, an emulator, vessel.under(conditions) or a simulator; "
        f"got {model!r:.60}."
    )


def create_lognormal_inputs(
    parameters: Mapping[str, float], patterns: str | Sequence[str], sigma: float
) -> dict[str, Any]:
    """Create lognormal distributions for the matching `parameters`, as `Parametric.inputs` does."""
    from scipy import stats

    require(
        isinstance(sigma, Real) and 0 < float(sigma) < np.inf,
        f"sigma must be a positive number, such as 0.3; got {sigma!r}.",
    )
    medians = {name: parameters[name] for name in _match_parameters(parameters, patterns)}
    for name, value in medians.items():
        require(value > 0, f"{name} is {value:g}, so it cannot be lognormal. Give it bounds.")
    return {name: stats.lognorm(sigma, scale=value) for name, value in medians.items()}


def _match_parameters(parameters: Mapping[str, float], patterns: str | Sequence[str]) -> list[str]:
    positive = [name for name, value in parameters.items() if value > 0]
    return match_names(patterns, parameters, "parameter", pattern_candidates=positive)
