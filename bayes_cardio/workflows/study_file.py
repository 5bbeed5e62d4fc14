"""Read a study's TOML file. Every error names the key at fault."""

import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from bayes_cardio.analysis.propagation import check_probabilities
from bayes_cardio.ap.simulation import Cell, Protocol
from bayes_cardio.core.labels import create_unknown_name_error
from bayes_cardio.core.units import check_units
from bayes_cardio.distributions.designs import design
from bayes_cardio.distributions.marginals import (
    Categories,
    Marginal,
    parse_distribution,
    parse_marginal,
)
from bayes_cardio.errors import BayesCardioError, check_integer, require
from bayes_cardio.flow.network import Network
from bayes_cardio.io.files import FilePath, expand_path
from bayes_cardio.simulators.checkpoint import find_checkpoint_directory
from bayes_cardio.simulators.job import BuiltInFunction, Script
from bayes_cardio.simulators.runner import check_timeout
from bayes_cardio.simulators.simulator import Parametric, Simulator
from bayes_cardio.surrogates.methods import resolve_method

DEFAULT_RUN_COUNT = 128
DEFAULT_QUANTILES = (0.05, 0.5, 0.95)

type ValueType = type | tuple[type, ...]
type Schema = Mapping[str, ValueType]

NUMBER = (int, float)
NUMBERS_BY_OUTPUT = (int, float, list, dict)
TYPE_DESCRIPTIONS: dict[ValueType, str] = {
    NUMBER: "a number",
    NUMBERS_BY_OUTPUT: "a number, a list of numbers, or a table of them by output",
    int: "an integer",
    bool: "true or false",
    str: "a string",
    list: "a list",
    dict: "a table",
}
STUDY_SCHEMA: Schema = {
    "runs": int,
    "seed": int,
    "method": str,
    "timeout": NUMBER,
    "outputs": list,
    "quantiles": list,
    "simulator": dict,
    "inputs": dict,
    "thresholds": dict,
    "units": dict,
    "output_bounds": dict,
    "failed_values": NUMBERS_BY_OUTPUT,
}
SIMULATOR_SCHEMAS: dict[str, Schema] = {  # by the key that selects the kind of simulator
    "svzerod": {"svzerod": str, "units": str},
    "cell": {"cell": str, **{field.name: NUMBER for field in fields(Protocol)}},
    "function": {"function": str, "vectorised": bool},
}
LOGNORMAL_SCHEMA: Schema = {"sigma": NUMBER}


@dataclass(frozen=True)
class StudyFile:
    """A parsed study file. `read` validates the top level, and each table is validated on use."""

    path: Path
    content: dict[str, Any]

    @classmethod
    def read(cls, path: FilePath) -> Self:
        """Parse the TOML file at `path`."""
        path = expand_path(path)
        try:
            content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise BayesCardioError(f"{path} cannot be read as TOML: {error}.") from error
        # `timeout` is also accepted in [simulator], but is no argument of the simulator.
        simulator = content.get("simulator")
        if isinstance(simulator, dict) and "timeout" in simulator and "timeout" not in content:
            content["timeout"] = simulator.pop("timeout")
        study = cls(path, content)
        study._check_top_level()
        return study

    @property
    def run_count(self) -> int:
        return self.content.get("runs", DEFAULT_RUN_COUNT)

    @property
    def seed(self) -> int:
        return self.content.get("seed", 0)

    @property
    def method(self) -> str:
        """The name of the method that fits the scalar outputs."""
        return self.content.get("method", "auto")

    @property
    def timeout(self) -> float | None:
        """The time limit of one run, in seconds."""
        return self.content.get("timeout")

    @property
    def probabilities(self) -> Sequence[float]:
        """The probabilities of the output quantiles."""
        return self.content.get("quantiles", DEFAULT_QUANTILES)

    @property
    def thresholds(self) -> dict[str, Any]:
        """A number or a list for each output name. `check_output_tables` validates them."""
        return dict(_flatten_table(self.content.get("thresholds", {})))

    @property
    def output_bounds(self) -> dict[str, Any]:
        """``[low, high]`` for each output name. `check_output_tables` validates them."""
        return dict(_flatten_table(self.content.get("output_bounds", {})))

    @property
    def default_workers(self) -> int:
        """Every core for a network. The cell solver has threads, and a script may share files."""
        return -1 if isinstance(self.simulator, Network) else 1

    @property
    def outputs(self) -> list[str] | None:
        """The output names, or None if they are unknown before the first run."""
        if isinstance(self.simulator, Parametric):
            return self.simulator.outputs
        return self._listed_outputs

    @cached_property
    def declared_units(self) -> dict[str, str]:
        """The table [units], which applies to a function or to finished runs."""
        units = dict(_flatten_table(self.content.get("units", {})))
        is_built_in = bool(self.content.get("simulator", {}).keys() & {"svzerod", "cell"})
        outputs = self._listed_outputs
        with self._locate_errors("units"):
            require(
                not (units and is_built_in),
                "This simulator declares its own units. Remove the table.",
            )
            return check_units(units, None if outputs is None else [*outputs, "time"])

    @cached_property
    def simulator(self) -> Simulator | None:
        """The simulator, or None if the file has no table [simulator]."""
        if "simulator" not in self.content:
            return None
        settings = dict(self.content["simulator"])
        kind = self._get_simulator_kind(settings)
        source = settings.pop(kind)
        if "outputs" in self.content:
            settings["outputs"] = self.content["outputs"]
        with self._locate_errors(f"simulator.{kind} or outputs"):
            if kind == "svzerod":
                return Network(self.path.parent / source, **settings)
            if kind == "cell":
                require(
                    source.lower() == "courtemanche",
                    f'The only cell model is "courtemanche"; got {source!r}.',
                )
                return Cell(**settings)
            is_vectorised = settings.pop("vectorised", False)
            script = Script.from_reference(self.path.parent, source, **settings)
            return Simulator(script, is_vectorised, self.declared_units)

    @cached_property
    def inputs(self) -> dict[str, Marginal]:
        """The marginals in the file's order. A later entry overrides an earlier pattern."""
        marginals: dict[str, Marginal] = {}
        for key, value in _flatten_table(self.content.get("inputs", {}), LOGNORMAL_SCHEMA):
            with self._locate_errors(f"inputs.{key}"):
                _check_not_top_level(key, value)
                for name, distribution in self._expand_input(key, value).items():
                    marginals[name] = parse_marginal(distribution, name)
        with self._locate_errors("inputs"):
            require(marginals, "At least one input is required, such as radius = [0.8, 1.2].")
        return marginals

    def get_unit(self, name: str) -> str | None:
        """Return the unit of an output or of "time", or None if none is declared."""
        if name in self.declared_units:
            return self.declared_units[name]
        return self.simulator.unit(name) if self.simulator else None

    def get_failed_values(self, name: str) -> list[float]:
        """Return the numbers that mark a failed value of the output `name`."""
        entry = self.content.get("failed_values", [])
        if isinstance(entry, dict):
            entry = dict(_flatten_table(entry)).get(name, [])
        return entry if isinstance(entry, list) else [entry]

    def check_output_tables(self, outputs: Collection[str] | None) -> None:
        """Validate the thresholds, bounds and failed values, and with `outputs` their names."""
        tables = ["thresholds", "output_bounds"]
        if isinstance(failed_values := self.content.get("failed_values", []), dict):
            tables.append("failed_values")
        else:
            with self._locate_errors("failed_values"):
                _check_numbers(failed_values)
        for table in tables:
            check_value = _check_bounds if table == "output_bounds" else _check_numbers
            for name, value in _flatten_table(self.content.get(table, {})):
                with self._locate_errors(f"{table}.{name}"):
                    if name not in (outputs or ()):
                        _check_not_top_level(name, value)
                        if outputs is not None:
                            raise create_unknown_name_error(name, outputs, "output")
                    check_value(value)

    def check_outputs(self, outputs: Collection[str]) -> None:
        """Raise if the names `outputs` conflict with the inputs, or a table by output name."""
        self.check_output_tables(outputs)
        with self._locate_errors("units"):
            check_units(self.declared_units, [*outputs, "time"])
        with self._locate_errors("outputs"):
            if conflicts := [name for name in outputs if name in self.inputs]:
                raise BayesCardioError(
                    f"{conflicts[0]!r} is both an input and an output. Rename one of them."
                )

    def create_design(self) -> pd.DataFrame:
        """Return the design points over (run, input), with the runs numbered from 1."""
        x = design(self.inputs, self.run_count, seed=self.seed)
        return x.set_axis(pd.RangeIndex(1, len(x) + 1, name=find_unused_name("run", x)))

    def get_checkpoint_directory(self, output_directory: Path) -> Path:
        """Return the directory below `output_directory` that holds this simulator's runs."""
        if self.simulator and isinstance(self.simulator.function, BuiltInFunction):
            description = self.simulator.function.description
        else:
            table = self.content["simulator"]
            description = {"kind": "script", "simulator": table, "outputs": self.outputs}
        return find_checkpoint_directory(output_directory, description)

    @property
    def _listed_outputs(self) -> list[str] | None:
        if "outputs" not in self.content:
            return None
        return [str(name) for name in self.content["outputs"]]

    def _check_top_level(self) -> None:
        self._check_schema(self.content, STUDY_SCHEMA)
        if self.timeout is not None:
            with self._locate_errors("timeout"):
                check_timeout(self.timeout)
        with self._locate_errors("runs"):
            check_integer("The value", self.run_count, 1)
        with self._locate_errors("seed"):
            check_integer("The value", self.seed, 0)
        with self._locate_errors("method"):
            resolve_method(self.method)
        with self._locate_errors("quantiles"):
            check_probabilities(self.probabilities)

    def _get_simulator_kind(self, table: Mapping[str, Any]) -> str:
        """Validate the table [simulator], and return its key in `SIMULATOR_SCHEMAS`."""
        kinds = [kind for kind in SIMULATOR_SCHEMAS if kind in table]
        if len(kinds) == 1:
            self._check_schema(table, SIMULATOR_SCHEMAS[kinds[0]], "simulator.")
            return kinds[0]
        # A misspelt key is the likeliest cause, so report that first.
        combined_schema: dict[str, ValueType] = {}
        for schema in SIMULATOR_SCHEMAS.values():
            combined_schema.update(schema)
        self._check_schema(table, combined_schema, "simulator.")
        with self._locate_errors("simulator"):
            raise BayesCardioError(
                f"Expected exactly one of {', '.join(SIMULATOR_SCHEMAS)}; got {len(kinds)}."
            )

    def _expand_input(self, pattern: str, value: Any) -> Mapping[str, Any]:
        """Return the distribution of each input that an entry of [inputs] matches."""
        simulator = self.simulator
        if isinstance(value, dict):
            self._check_schema(value, LOGNORMAL_SCHEMA, f"inputs.{pattern}.")
            if not isinstance(simulator, Parametric):
                raise BayesCardioError(
                    "sigma requires a simulator with nominal parameter values. Write a "
                    'distribution instead, such as "lognorm(0.3, scale=2)".'
                )
            return simulator.inputs(pattern, value["sigma"])
        if isinstance(value, str):
            value = parse_distribution(value)
        elif _has_type(value, NUMBER):
            # Without known parameter names, R = { mean = 1 } would fix an input named R.mean.
            require(
                isinstance(simulator, Parametric) or pattern in self.content["inputs"],
                'Write a distribution as [low, high], "norm(1, 0.1)" or { sigma = 0.3 }. To fix an '
                f'input whose name has a dot, quote the name: "{pattern}" = {value}.',
            )
        elif not isinstance(value, list):
            raise BayesCardioError(
                'Expected a number, [low, high], "norm(1, 0.1)", a list of category names or '
                f"{{ sigma = 0.3 }}; got {value!r}."
            )
        elif value and all(isinstance(level, str) for level in value):
            value = Categories(value)
        names = simulator.matching(pattern) if isinstance(simulator, Parametric) else [pattern]
        return dict.fromkeys(names, value)

    def _check_schema(self, table: Mapping[str, Any], schema: Schema, prefix: str = "") -> None:
        for key, value in table.items():
            with self._locate_errors(prefix + key):
                if key not in schema:
                    raise create_unknown_name_error(key, schema, "key")
                require(
                    _has_type(value, schema[key]),
                    f"Expected {TYPE_DESCRIPTIONS[schema[key]]}; got {value!r}.",
                )

    @contextmanager
    def _locate_errors(self, key: str) -> Iterator[None]:
        """Prefix the block's errors with the file and `key`. The innermost block's key is kept."""
        prefix = f"{self.path}, key "
        try:
            yield
        except BayesCardioError as error:
            if str(error).startswith(prefix):
                raise
            raise BayesCardioError(f"{prefix}{key}: {error}") from error


def find_unused_name(name: str, used_names: Collection[Any]) -> str:
    """Append underscores to the name of a generated column until it is not in `used_names`."""
    while name in used_names:
        name += "_"
    return name


def _check_not_top_level(key: str, value: Any) -> None:
    """Reject a top-level setting that TOML has assigned to the table above it.

    The value's type decides, as an input may be named ``seed`` too.
    """
    is_setting = key in STUDY_SCHEMA and _has_type(value, STUDY_SCHEMA[key])
    require(
        not is_setting or isinstance(value, dict),
        f"{key} is a setting of the study. Move it to the top of the file, above the first table.",
    )


def _check_numbers(value: Any) -> None:
    items = value if isinstance(value, list) else [value]
    require(
        all(_has_type(item, NUMBER) for item in items),
        f"Expected a number or a list of numbers; got {value!r}.",
    )


def _check_bounds(value: Any) -> None:
    is_pair = isinstance(value, list) and len(value) == 2
    require(
        is_pair and all(_has_type(bound, NUMBER) for bound in value) and value[0] < value[1],
        f"Expected [low, high] with low < high, such as [0, 1] or [0, inf]; got {value!r}.",
    )


def _has_type(value: Any, expected: ValueType) -> bool:
    """Apply `isinstance`, except that a boolean is not a number."""
    return isinstance(value, expected) and isinstance(value, bool) == (expected is bool)


def _flatten_table(
    table: Mapping[str, Any], leaf_keys: Collection[str] = ()
) -> Iterator[tuple[str, Any]]:
    """Yield the entries by dotted name, since TOML parses ``left.Rd`` as a nested table.

    A nested table that has any of `leaf_keys` is yielded as one value.
    """
    for key, value in table.items():
        if isinstance(value, dict) and value.keys().isdisjoint(leaf_keys):
            for nested_key, nested_value in _flatten_table(value, leaf_keys):
                yield f"{key}.{nested_key}", nested_value
        else:
            yield key, value
