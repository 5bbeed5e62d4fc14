"""The callables that simulators wrap, and their evaluation on one batch of rows.

A worker process imports this module, so it does not import pandas.
"""

import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from bayes_cardio.errors import BayesCardioError, collect_warnings, require
from bayes_cardio.simulators.fingerprint import FileAccess, FileTracker
from bayes_cardio.simulators.outputs import (
    TIME,
    Outcome,
    has_values,
    is_loaded_instance,
    parse_batch,
    parse_run,
)

if TYPE_CHECKING:
    import pandas as pd

type Batch = dict[str, Any] | pd.DataFrame  # one row, or the rows of a vectorised simulator


class RunRecord(NamedTuple):
    """A finished run. `exceeded_timeout` is the limit at which it was stopped, if it was."""

    outcome: Outcome
    warnings: Sequence[str] = ()
    exceeded_timeout: float | None = None


class BatchResult(NamedTuple):
    """A record for each row of a batch, and the files that the batch accessed."""

    records: list[RunRecord]
    file_accesses: Sequence[FileAccess] = ()


class BuiltInFunction(ABC):
    """The callable of a simulator in this package."""

    @property
    @abstractmethod
    def description(self) -> dict[str, Any]:
        """Everything that the results depend on, as values that JSON can hold, under fixed keys.

        Checkpoints are identified by it. So change it exactly when the results change.
        """

    def get_checkpoint_identity(self) -> str:
        return json.dumps(self.description, sort_keys=True, default=float)


@dataclass(frozen=True)
class Job:
    """A simulator's callable, and the tracker of its files if its runs are checkpointed."""

    function: Callable[[Any], Any]
    tracker: FileTracker | None = None

    def evaluate_batch(self, batch: Batch) -> BatchResult:
        """Run `batch`. An exception in the simulator is the cause of a failed run."""
        outcomes: Sequence[Outcome] = ()
        accesses = []
        recording = self.tracker.start_recording() if self.tracker else None
        try:
            with collect_warnings() as findings:
                if isinstance(batch, dict):
                    outcomes = [self._evaluate_row(batch)]
                else:
                    outcomes = self._evaluate_rows(batch)
        finally:
            if recording:
                has_succeeded = any(map(has_values, outcomes))
                accesses.append(recording.stop_recording(has_succeeded=has_succeeded))
        messages = list(map(str, findings))
        return BatchResult([RunRecord(outcome, messages) for outcome in outcomes], accesses)

    def _evaluate_row(self, row: dict[str, Any]) -> Outcome:
        try:
            return parse_run(self.function(row))
        except (Exception, SystemExit) as error:  # a solver's script may end with sys.exit
            return _format_exception(error)

    def _evaluate_rows(self, x: pd.DataFrame) -> list[Outcome]:
        """Run a vectorised batch. If it raises, bisect it until the failing rows are isolated."""
        order = _get_unambiguous_order(x.index)
        rows = x if order is None else x.iloc[order]
        if not x.index.is_unique:  # duplicate labels could not identify the returned rows
            rows = x.reset_index(drop=True)
        try:
            returned = self.function(rows.copy())
        except (Exception, SystemExit) as error:
            if len(x) == 1:
                return [_format_exception(error)]
            return [outcome for half in bisect_batch(x) for outcome in self._evaluate_rows(half)]
        outcomes: list[Outcome] = list(parse_batch(returned, rows))
        return outcomes if order is None else [outcomes[index] for index in np.argsort(order)]


class Script:
    """The function `name` of the file at `path`. A worker loads it again from the same `source`.

    `migrations` reads `path`, `name`, `source` and `outputs` by name, to identify old checkpoints.

    Args:
        outputs: The outputs to select from its result, or the name of its only output.
    """

    def __init__(self, path: Path, name: str, source: bytes, outputs: Sequence[str] | None) -> None:
        self.path = path
        self.name = name
        self.source = source
        self.outputs = outputs
        self._function = getattr(_load_module(path, source), name, None)
        require(callable(self._function), f"{path} has no function {name!r}.")

    @classmethod
    def from_reference(
        cls, directory: Path, reference: str, outputs: Sequence[str] | None = None
    ) -> Self:
        """Load a `reference` like ``"solver.py:simulate"``, relative to `directory`."""
        file, _, name = reference.rpartition(":")
        require(
            file.endswith(".py"),
            f'Expected a file and a function, like "solver.py:simulate"; got {reference!r}.',
        )
        path = (directory / file).resolve()
        require(path.is_file(), f"There is no file {path}.")
        return cls(path, name, path.read_bytes(), outputs)

    def __call__(self, inputs: Any) -> Any:
        returned = self._function(inputs)  # type: ignore[misc]
        if self.outputs is None:
            return returned
        is_mapping = isinstance(returned, Mapping)
        has_names = is_mapping or is_loaded_instance(returned, "pandas", "DataFrame")
        if has_names and set(self.outputs) <= set(returned):
            names = list(self.outputs)
            if is_mapping and _is_time_grid(returned.get(TIME)):
                names.append(TIME)
            return {name: returned[name] for name in names}
        require(
            len(self.outputs) == 1 and not is_mapping,
            f"{self.name} does not return a dict with the outputs {self.outputs}.",
        )
        return {self.outputs[0]: returned}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.name, self.source, self.outputs)

    def get_checkpoint_identity(self) -> Any:
        return self._function, self.outputs


def bisect_batch(x: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    return x.iloc[: len(x) // 2], x.iloc[len(x) // 2 :]


def _get_unambiguous_order(labels: pd.Index) -> np.ndarray | None:
    """Return the order that sorts `labels` if they are a permutation of 0, 1, 2, …, or else None.

    In that order, a result with a new default index has the same labels as its rows.
    """
    if labels.is_monotonic_increasing or labels.dtype.kind not in "iuf":
        return None
    order = labels.argsort()
    return order if np.array_equal(labels[order], np.arange(len(labels))) else None


def _format_exception(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _is_time_grid(value: Any) -> bool:
    return np.iterable(value) and not isinstance(value, str | bytes)


def _load_module(path: Path, source: bytes) -> ModuleType:
    module = ModuleType(f"study_{path.stem}")  # the name is part of stored fingerprints
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its sibling modules
    try:
        exec(compile(source, path, "exec"), vars(module))
    except SystemExit as error:
        raise BayesCardioError(
            f"{path} called sys.exit({error.code!r}) while it was imported. Put its command-line "
            'code under `if __name__ == "__main__":`.'
        ) from error
    except Exception as error:
        raise BayesCardioError(f"{path} cannot be loaded: {error!r}.") from error
    return module
