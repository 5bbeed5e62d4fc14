"""`run`: a simulator over a design, in parallel, with each result stored as it finishes."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from math import ceil
from numbers import Real
from typing import Any, NamedTuple, Self

import pandas as pd
import xarray as xr
from joblib import parallel_config

from bayes_cardio._utils.arrays import check_memory_limit
from bayes_cardio._utils.parallel import count_configured_workers, show_progress
from bayes_cardio.core.labels import convert_to_frame
from bayes_cardio.core.units import collect_unit_attributes, set_unit
from bayes_cardio.errors import BayesCardioError, check_integer, format_list, require, warn
from bayes_cardio.findings import Finding, FindingType, Severity
from bayes_cardio.io.files import FilePath, expand_path
from bayes_cardio.simulators import outputs
from bayes_cardio.simulators.checkpoint import Resumption
from bayes_cardio.simulators.job import Batch, RunRecord
from bayes_cardio.simulators.pool import Executor

# The batches of a vectorised simulator. These are heuristics that were not fitted.
BATCHES_PER_WORKER = 8
MIN_BATCH_ROWS = 16
MAX_BATCH_ROWS = 4096

BYTES_PER_RUN = 940  # growth of peak RSS over 2¹⁷ and 2¹⁹ runs with one input and one output
MAX_TIMEOUT = 10**9  # seconds; excludes infinity, and values that would overflow a timer

RUNS_FAILED = FindingType(
    "runs_failed",
    Severity.WARNING,
    "{count:,} of {run_count:,} runs failed, and hold NaN: {causes}",
)
RUNS_INCOMPLETE = FindingType(
    "runs_incomplete",
    Severity.WARNING,
    "{count:,} of {run_count:,} runs lack some outputs, and keep the others: {causes}",
)
RUNS_WARNED = FindingType(
    "runs_warned", Severity.WARNING, "{count:,} of {run_count:,} runs warned. The first is {first}"
)
RAGGED_CURVES = FindingType(
    "ragged_curves",
    Severity.WARNING,
    "The curves {names} differ in shape or times between runs or outputs, so no surrogate can take "
    "them. bc.run returns them over (row, frame), with their times in NAME_time. Interpolate them "
    "to one grid.",
)


def run(
    simulator: Any,
    x: Any,
    checkpoint: FilePath | None = None,
    *,
    workers: int | None = None,
    timeout: float | None = None,
    retry: bool = False,
    allow_stale: bool = False,
    progress: bool | None = None,
) -> pd.DataFrame | xr.DataArray | xr.Dataset:
    """Run `simulator` at each row of `x`.

    A run that raises or returns NaN does not stop the rest. With `workers` or `timeout`, neither
    does one that crashes or hangs. Its row holds NaN, which fits exclude. A run that lacks only
    some outputs has not failed, and fits use its other values.

    Args:
        simulator: A `Simulator`, or a function of one row as a dict by input name. It returns a
            number, a curve (a 1-D array, or a Series over time), or a dict of numbers and curves.
        x: The design, over (row, input).
        checkpoint: A directory that stores each run as it finishes. A later call runs only the
            rows that it lacks. If the simulator's code, values or files have changed, its rows
            are run again; the earlier runs stay in the directory.
        workers: The number of processes, or -1 for all cores. By default `joblib.parallel_config`
            decides, and without it the runs are made in this process.
        timeout: The seconds after which a run is stopped, with the programs that it started.
        retry: Whether to run again the rows that failed before.
        allow_stale: Whether to use the checkpoint's runs even if the simulator has changed.
        progress: Whether to show a bar; by default on a terminal only. False also hides the
            number of runs that were reused.

    Returns:
        A DataFrame over (row, output) for numbers, a DataArray over (row, time) for one curve, and
        otherwise a Dataset. `attrs["failures"]` lists the cause of each failure. Any runs that
        lack some outputs are in `attrs["incomplete"]`, any warnings of runs in `attrs["warnings"]`,
        and any declared units in `attrs["units"]`.
    """
    x = convert_to_frame(x)
    options = RunOptions(checkpoint, workers, timeout, retry, allow_stale, progress)
    with Runner(simulator, options) as runner:
        results = runner.run_design(x)
    for finding in results.list_findings():
        warn(finding)
    y = results.y.assign_coords(row=x.index.to_flat_index().to_numpy())
    result: Any = y
    if len(y.dims) == 1:
        result = pd.DataFrame({name: values.values for name, values in y.items()}, x.index)
        result.attrs |= collect_unit_attributes(y)
    elif len(y) == 1:
        (result,) = y.values()
    result.attrs["failures"] = results.format_rows(results.failures)
    if results.incomplete:
        result.attrs["incomplete"] = results.format_rows(results.incomplete)
    if results.warnings:
        result.attrs["warnings"] = results.format_rows(results.warnings)
    return result


@dataclass(frozen=True)
class RunOptions:
    """The arguments of `run` after `x`."""

    checkpoint: FilePath | None = None
    workers: int | None = None
    timeout: float | None = None
    retry: bool = False
    allow_stale: bool = False
    progress: bool | None = None

    def __post_init__(self) -> None:
        if self.workers not in (None, -1):
            check_integer("workers", self.workers, 1)
        if self.timeout is not None:
            check_timeout(self.timeout)


def check_timeout(timeout: Any) -> None:
    """Reject the argument `timeout` unless it is a positive number of seconds."""
    is_number = isinstance(timeout, Real) and not isinstance(timeout, bool)
    require(
        is_number and 0 < timeout <= MAX_TIMEOUT,
        f"timeout must be a positive number of seconds; got {timeout!r}.",
    )


class RunResults(NamedTuple):
    """The outputs over `row`, and messages by row index.

    Attributes:
        failures: The cause for each run that has no output.
        incomplete: The cause for each run that lacks some outputs, but not all.
    """

    y: xr.Dataset
    failures: dict[int, str]
    incomplete: dict[int, str]
    warnings: dict[int, str]
    labels: pd.Index

    @property
    def errors(self) -> dict[int, str]:
        """The cause for each run that lacks any output, for a caller that requires them all."""
        return dict(sorted((self.failures | self.incomplete).items()))

    def format_rows(self, messages: Mapping[int, str]) -> list[str]:
        return [f"row {self.labels[index]}: {message}" for index, message in messages.items()]

    def list_findings(self) -> list[Finding]:
        findings = summarise_runs(
            len(self.labels), self.format_rows(self.failures), self.format_rows(self.warnings)
        )
        if self.incomplete:
            finding = RUNS_INCOMPLETE.create(
                count=len(self.incomplete),
                run_count=len(self.labels),
                causes=format_list(self.format_rows(self.incomplete), 3, str),
            )
            findings.append(finding)
        if names := outputs.list_ragged_curves(self.y):
            findings.append(RAGGED_CURVES.create(names=format_list(names)))
        return findings

    def check_common_grid(self) -> None:
        """Raise if the curves have no common time grid."""
        if names := outputs.list_ragged_curves(self.y):
            raise BayesCardioError(str(RAGGED_CURVES.create(names=format_list(names))))


def summarise_runs(run_count: int, failures: list[str], warnings: list[str]) -> list[Finding]:
    """Return a finding for the runs that failed, and one for those that warned, if any did."""
    findings = []
    if failures:
        causes = format_list(failures, 3, str)
        findings.append(RUNS_FAILED.create(count=len(failures), run_count=run_count, causes=causes))
    if warnings:
        first = warnings[0]
        findings.append(RUNS_WARNED.create(count=len(warnings), run_count=run_count, first=first))
    return findings


class Runner:
    """Runs designs of one simulator. As a context, it holds the workers and the checkpoint.

    Args:
        check_outputs: Called with the output names of the first run that succeeds, so that it can
            reject them before the other runs are made.
        show_bar: False if the caller shows a progress bar of its own.
    """

    def __init__(
        self,
        simulator: Any,
        options: RunOptions,
        check_outputs: Callable[[list[str]], None] | None = None,
        show_bar: bool = True,
    ) -> None:
        function = getattr(simulator, "function", simulator)
        if not callable(function):
            raise BayesCardioError(f"simulator must be a function; got {simulator!r}.")
        self._simulator = simulator
        self._options = options
        self._check_outputs = check_outputs
        self._progress = options.progress if show_bar else False
        self._executor = Executor(function, options.timeout)
        self._resumption: Resumption | None = None
        self._resources = ExitStack()
        self._has_checked_outputs = False

    def __enter__(self) -> Self:
        if self._options.workers:
            self._resources.enter_context(parallel_config(n_jobs=self._options.workers))
        self._resources.callback(self._executor.close)
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def run_design(self, x: pd.DataFrame) -> RunResults:
        """Run each row of the design `x` (row, input) that the checkpoint does not supply."""
        self._check_design(x)
        records: dict[int, RunRecord] = {}
        groups = [list(range(len(x)))]
        if resumption := self._open_checkpoint():
            records, groups = resumption.plan_design(x)
        self._check_names(records.values())
        with show_progress("Running", len(x) - len(records), self._progress) as advance_progress:
            for indices in filter(None, groups):
                self._run_rows(x, indices, records, advance_progress)

        outcomes = [records[index].outcome for index in range(len(x))]
        y, causes, has_output = outputs.stack_outcomes(outcomes)
        failures = {index: cause for index, cause in causes.items() if not has_output[index]}
        incomplete = {index: cause for index, cause in causes.items() if has_output[index]}
        if get_unit := getattr(self._simulator, "unit", None):
            for name, variable in y.variables.items():
                if (unit := get_unit(name)) is not None:
                    set_unit(variable, unit)
        warned = sorted(index for index, record in records.items() if record.warnings)
        warnings = {index: " ".join(records[index].warnings) for index in warned}
        return RunResults(y, failures, incomplete, warnings, x.index)

    def _check_design(self, x: pd.DataFrame) -> None:
        require(x.size, "The design is empty. Pass a row for each run, as `design` does.")
        require(x.notna().all(axis=None), "The design has an empty cell or NaN. Set every input.")
        check_memory_limit(
            BYTES_PER_RUN * len(x), f"Running {len(x):,} rows", "Run fewer rows at a time."
        )
        if check_inputs := getattr(self._simulator, "check", None):
            check_inputs(list(x.columns))

    def _open_checkpoint(self) -> Resumption | None:
        options = self._options
        if self._resumption is None and options.checkpoint is not None:
            self._resumption = Resumption(
                expand_path(options.checkpoint),
                self._executor,
                retry=options.retry,
                allow_stale=options.allow_stale,
                is_quiet=options.progress is False,
            )
            self._resources.callback(self._resumption.close)
        return self._resumption

    def _run_rows(
        self,
        x: pd.DataFrame,
        indices: list[int],
        records: dict[int, RunRecord],
        advance_progress: Callable[[float], None],
    ) -> None:
        """Add the rows at `indices` to `records` and to the checkpoint, as they finish."""
        batch_rows, batches = self._create_batches(x, indices)
        resumption = self._resumption

        def mark_started(batch_index: int) -> None:
            if resumption:
                resumption.mark_started(batch_rows[batch_index])

        if resumption:
            resumption.prepare_rows(indices)
        with closing(self._executor.map_batches(batches, mark_started)) as results:
            for batch_index, result in results:
                records.update(zip(batch_rows[batch_index], result.records, strict=True))
                if resumption:
                    resumption.add_result(batch_rows[batch_index], result)
                self._check_names(result.records)
                advance_progress(len(result.records))

    def _create_batches(
        self, x: pd.DataFrame, indices: list[int]
    ) -> tuple[list[list[int]], list[Batch]]:
        """Return the row indices of each batch, and the simulator's argument for it."""
        if not getattr(self._simulator, "vectorised", False):
            rows = x if len(indices) == len(x) else x.iloc[indices]
            return [[index] for index in indices], rows.to_dict("records")
        size = ceil(len(indices) / (BATCHES_PER_WORKER * count_configured_workers()))
        size = min(max(size, MIN_BATCH_ROWS), MAX_BATCH_ROWS)
        batch_rows = [indices[start : start + size] for start in range(0, len(indices), size)]
        return batch_rows, [x.iloc[batch_indices] for batch_indices in batch_rows]

    def _check_names(self, records: Iterable[RunRecord]) -> None:
        """Check the output names of the first run that has any."""
        if self._has_checked_outputs:
            return
        for record in records:
            if not isinstance(record.outcome, str):
                self._has_checked_outputs = True
                names = outputs.list_output_names(record.outcome)
                if self._check_outputs:
                    self._check_outputs(names)
                return
