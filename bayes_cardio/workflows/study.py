"""The workflows of ``design``, ``run`` and ``propagate``."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from bayes_cardio import tables
from bayes_cardio._utils.arrays import Array
from bayes_cardio.analysis.inputs import parse_samples
from bayes_cardio.analysis.propagation import propagate
from bayes_cardio.analysis.sensitivity import sobol
from bayes_cardio.core.labels import add_fixed_columns, check_probability
from bayes_cardio.core.model import Model
from bayes_cardio.core.units import get_unit, require_conversion_factor, set_unit
from bayes_cardio.distributions.marginals import Categories, get_fixed_values
from bayes_cardio.errors import BayesCardioError, format_list, require, warn
from bayes_cardio.findings import Finding, FindingType, Severity, add_finding, record_findings
from bayes_cardio.io import storage
from bayes_cardio.io.files import FilePath, OutputDirectory, write_bytes
from bayes_cardio.simulators.outputs import list_ragged_curves
from bayes_cardio.simulators.runner import Runner, RunOptions
from bayes_cardio.surrogates.curves.emulator import Emulator
from bayes_cardio.surrogates.curves.training import emulate
from bayes_cardio.surrogates.fitting import fit
from bayes_cardio.surrogates.result import Fit
from bayes_cardio.surrogates.training import MIN_VALUE_COUNT
from bayes_cardio.tables.columns import select_columns
from bayes_cardio.workflows import (
    Deferred,
    ProgressCallback,
    check_output_path,
    ignore_progress,
    load_model,
    resolve_argument,
    select_model_inputs,
)
from bayes_cardio.workflows.study_file import DEFAULT_QUANTILES, StudyFile, find_unused_name

RUNS_FILE = "runs.csv"
MODELS_DIRECTORY = "models"
STATISTICS_DIRECTORY = "statistics"
SCALAR_FIT_NAME = "numbers"  # of the one fit of all outputs that are not curves
EXAMPLE_FILES = {"aorta": ["aorta.toml", "aorta.json"], "cells": ["cells.toml"]}  # study file first

# An output whose range is below this fraction of its magnitude varies only by solver tolerance.
# A heuristic that was not fitted.
MIN_RELATIVE_RANGE = 1e-7

EXAMPLE_COPIED = FindingType("example_copied", Severity.INFO, "Study: {path}")
FITTING_STARTED = FindingType("study_fitting_started", Severity.INFO, "Fitting {run_count:,} runs.")
FAILURES_LISTED = FindingType(
    "failures_listed", Severity.INFO, "{file} gives the cause of each failed run."
)
OUTPUTS_MISSING = FindingType(
    "outputs_missing", Severity.WARNING, "No run returned {outputs}, so it is excluded."
)
OUTPUTS_TOO_SPARSE = FindingType(
    "outputs_too_sparse",
    Severity.WARNING,
    "Fewer than {min_count} runs have a value of {outputs}, so it is excluded.",
)
OUTPUTS_CONSTANT = FindingType(
    "outputs_constant", Severity.WARNING, "No input changes {outputs}, so it is excluded."
)
SOBOL_FAILED = FindingType(
    "sobol_failed", Severity.WARNING, "There are no Sobol indices of {output}. {cause}"
)


class ModelAnalysis(NamedTuple):
    """A model, its result of `propagate`, and its result of `sobol` where that applies."""

    model: Model
    statistics: xr.Dataset
    indices: xr.Dataset | None


class StudyResult(NamedTuple):
    """The result of `run_study` or `propagate_model`.

    Attributes:
        analyses: By model name: `SCALAR_FIT_NAME`, a curve's name, or a saved model's file stem.
        findings: The findings and warnings of the runs, the fits and the propagation.
    """

    directory: OutputDirectory
    title: str
    analyses: dict[str, ModelAnalysis]
    findings: list[Finding]


def create_study_design(study_path: FilePath, output_path: FilePath | None = None) -> pd.DataFrame:
    """Return a study's design, a row for each run, and write CSV to `output_path` if it is set."""
    study = StudyFile.read(study_path)
    study.check_output_tables(study.outputs)
    design = study.create_design()
    if output_path is not None:
        tables.write(design, check_output_path(output_path, "design", [study_path]))
    return design


def run_study(
    study_path: FilePath | None,
    output_directory: FilePath,
    *,
    example: str | None = None,
    results_path: FilePath | None = None,
    workers: int | None = None,
    timeout: float | None = None,
    retry: bool = False,
    allow_stale: bool = False,
    prob: float = 0.9,
    on_progress: ProgressCallback = ignore_progress,
) -> StudyResult:
    """Run a study's simulator, fit surrogates, and propagate the inputs through them.

    The runs, the surrogates and the statistics are saved. An interrupted study resumes.

    Args:
        study_path: The study's TOML file.
        example: In place of `study_path`, a key of `EXAMPLE_FILES` to copy and run.
        results_path: A table of finished runs, to use in place of the simulator.
        workers: The number of processes. By default, `StudyFile.default_workers`.
        timeout: The time limit of one run, in seconds. By default, the study file's.
        retry, allow_stale: As for `run`.
        prob: The probability of the credible intervals.
    """
    check_probability(prob)
    require((study_path is None) != (example is None), "Pass either a study file or --example.")
    directory = OutputDirectory(output_directory, "run", [study_path, results_path])
    directory.check_writable([] if results_path else [RUNS_FILE])
    with record_findings() as findings:
        study = StudyFile.read(study_path or _copy_example(str(example), directory, on_progress))
        if study.outputs:
            study.check_outputs(study.outputs)
        else:  # `check_outputs` follows once the names are known
            study.check_output_tables(study.outputs)
        if results_path:
            x, y = _read_runs(study, results_path)
        else:
            require(
                study.simulator, f"{study.path} has no [simulator]. Add one, or pass --results."
            )
            options = RunOptions(
                checkpoint=study.get_checkpoint_directory(directory.path),
                workers=workers or study.default_workers,
                timeout=study.timeout if timeout is None else timeout,
                retry=retry,
                allow_stale=allow_stale,
            )
            x, y = _simulate_runs(study, directory, options)

        on_progress(FITTING_STARTED.create(run_count=len(x)))
        models = _fit_surrogates(x, y, study)
        savers = {name: model.save for name, model in models.items()}
        _replace_netcdf_files(directory.get_subdirectory(MODELS_DIRECTORY), savers)
        analyses = {
            name: _analyse_model(
                name, model, None, study.thresholds, study.probabilities, prob, study.seed
            )
            for name, model in models.items()
        }
    _save_statistics(directory, analyses)
    return StudyResult(directory, f"Study of {study.path.name}", analyses, findings)


def propagate_model(
    model_path: FilePath,
    output_directory: FilePath,
    *,
    distributions: Deferred[Mapping[str, Any] | None] = None,
    samples_path: FilePath | None = None,
    thresholds: Deferred[Mapping[str, Any] | None] = None,
    probabilities: Sequence[float | str] = DEFAULT_QUANTILES,
    prob: float = 0.9,
    seed: int = 0,
) -> StudyResult:
    """Propagate input uncertainty through a saved model, and save the output statistics.

    Args:
        distributions: Marginals by input name. By default, the model's own.
        samples_path: In place of `distributions`, a table of inputs or a saved calibration.
        thresholds: By output name, the values whose exceedance probabilities to compute. A curve
            is named by the stem of `model_path`.
        probabilities: Those of the output quantiles.
        prob: The probability of the credible intervals.
    """
    name = Path(model_path).stem
    directory = OutputDirectory(output_directory, "propagate", [model_path, samples_path])
    with record_findings() as findings:
        model = load_model(model_path)
        inputs: Any = resolve_argument(distributions, model.domain.names) or None
        require(not (samples_path and inputs), "Pass --samples or distributions, not both.")
        directory.check_writable()
        if samples_path is not None:
            inputs = _read_samples(model, samples_path)
        levels = resolve_argument(thresholds, model.axes.get("output", [name])) or {}
        analyses = {name: _analyse_model(name, model, inputs, levels, probabilities, prob, seed)}
    _save_statistics(directory, analyses)
    title = f"Propagation through {Path(model_path).name}"
    return StudyResult(directory, title, analyses, findings)


def _copy_example(name: str, directory: OutputDirectory, on_progress: ProgressCallback) -> Path:
    """Copy the files of an example, and return the path of its study file."""
    require(
        name in EXAMPLE_FILES, f"example must be in {format_list(EXAMPLE_FILES)}; got {name!r}."
    )
    for file_name in EXAMPLE_FILES[name]:
        content = resources.files("bayes_cardio.data").joinpath(file_name).read_bytes()
        write_bytes(content, directory / file_name)
    path = directory.path / EXAMPLE_FILES[name][0]
    on_progress(EXAMPLE_COPIED.create(path=str(path)))
    return path


def _simulate_runs(
    study: StudyFile, directory: OutputDirectory, options: RunOptions
) -> tuple[pd.DataFrame, xr.Dataset]:
    """Run the design, write `RUNS_FILE`, and return the inputs and the outputs to fit."""
    x = study.create_design()
    check_outputs = None if study.outputs else study.check_outputs
    with Runner(study.simulator, options, check_outputs) as runner:
        runs = runner.run_design(x)
    y = runs.y.assign_coords(row=x.index.to_numpy())

    scalars = {str(name): output.values for name, output in y.items() if output.ndim == 1}
    table = x.assign(**scalars)
    table = table.rename_axis(find_unused_name("run", table))
    columns = {"failure": runs.failures, "incomplete": runs.incomplete, "warning": runs.warnings}
    for heading, messages in columns.items():
        if messages:
            column = [messages.get(index, "") for index in range(len(x))]
            table[find_unused_name(heading, table)] = column
    tables.write(table, directory / RUNS_FILE)

    for finding in runs.list_findings():
        add_finding(finding)
    if runs.failures:  # the runner's finding quotes only the first few causes
        add_finding(FAILURES_LISTED.create(file=RUNS_FILE))
    ragged_names = list_ragged_curves(y)
    if len(ragged_names) == len(y):
        runs.check_common_grid()
    return x, y[[name for name in y if name not in ragged_names]]


def _read_runs(study: StudyFile, path: FilePath) -> tuple[pd.DataFrame, xr.Dataset]:
    """Read the inputs and outputs of finished runs, with the outputs in the study's units."""
    table = tables.read(path)
    outputs = study.outputs
    if not outputs:
        outputs = [name for name in tables.numeric_columns(table) if name not in study.inputs]
        require(outputs, f"{path} has no output column beside the inputs. Add one.")
        study.check_outputs(outputs)
    values = tables.numbers(table, outputs, gaps=True)
    y = values.rename_axis(find_unused_name("line", outputs)).to_xarray()
    for name, column in values.items():
        table_unit = get_unit(column)
        unit = study.get_unit(str(name))
        if unit is None:
            unit = table_unit
        elif table_unit is not None:
            location = f"{path}, column {name!r}"
            y[name] = y[name] * require_conversion_factor(table_unit, unit, location)
        if unit is not None:
            set_unit(y[name].variable, unit)
    text_columns = [
        name for name, marginal in study.inputs.items() if isinstance(marginal, Categories)
    ]
    fixed_values = get_fixed_values(study.inputs)
    names = [name for name in study.inputs if name in table or name not in fixed_values]
    x = add_fixed_columns(select_columns(table, names, text_columns), fixed_values)
    return x[list(study.inputs)], y


def _read_samples(model: Model, path: FilePath) -> Any:
    if Path(path).suffix == ".nc":
        return storage.load(path)
    return select_model_inputs(model, tables.read(path))


def _fit_surrogates(x: pd.DataFrame, y: xr.Dataset, study: StudyFile) -> dict[str, Fit | Emulator]:
    """Fit one surrogate of all scalar outputs, and an emulator of each curve."""
    bounded_curves = [name for name in study.output_bounds if name in y and y[name].ndim > 1]
    require(
        not bounded_curves,
        f"{study.path}, key output_bounds: Only scalar outputs take bounds; got the curve "
        f"{format_list(bounded_curves)}. Remove its entry.",
    )
    y = y.assign({name: _mask_failed_runs(y[name], study) for name in y})
    if missing_names := [name for name in y if y[name].isnull().all()]:
        warn(OUTPUTS_MISSING.create(outputs=format_list(missing_names)))
        y = y.drop_vars(missing_names)
    if sparse_names := [name for name in y if y[name].count() < MIN_VALUE_COUNT < len(x)]:
        warn(
            OUTPUTS_TOO_SPARSE.create(min_count=MIN_VALUE_COUNT, outputs=format_list(sparse_names))
        )
        y = y.drop_vars(sparse_names)
    require(len(y), f"No output has a value in {MIN_VALUE_COUNT} runs. Check the failed runs.")
    if constant_names := [name for name in y if not _has_variation(y[name].to_numpy())]:
        require(
            len(constant_names) < len(y),
            "No output varies. Choose inputs that the outputs depend on.",
        )
        warn(OUTPUTS_CONSTANT.create(outputs=format_list(constant_names)))
        y = y.drop_vars(constant_names)

    models: dict[str, Fit | Emulator] = {}
    scalar_names = [name for name in y if y[name].ndim == 1]
    options: dict[str, Any] = {"inputs": study.inputs, "seed": study.seed}
    if scalar_names:
        bounds = {name: tuple(pair) for name, pair in study.output_bounds.items() if name in y}
        scalar_options = options | {"output_bounds": bounds} if bounds else options
        models[SCALAR_FIT_NAME] = fit(x, y[scalar_names], study.method, **scalar_options)
    for name, curves in y.drop_vars(scalar_names).items():
        require(name != SCALAR_FIT_NAME, f"A curve cannot be named {name!r}. Rename it.")
        models[str(name)] = emulate(x, curves, **options)
    return models


def _mask_failed_runs(output: xr.DataArray, study: StudyFile) -> xr.DataArray:
    """Set NaN where a run's number, or its entire curve, is one of the study's `failed_values`."""
    is_marker = output.isin(study.get_failed_values(str(output.name)))
    return output.where(~is_marker.all(output.dims[1:]))


def _has_variation(values: Array) -> bool:
    """Return whether the finite rows of `values` differ. True if there is no such row."""
    finite_rows = values[np.isfinite(values).reshape(len(values), -1).all(axis=1)]
    if not len(finite_rows):
        return True
    return np.ptp(finite_rows, axis=0).max() > MIN_RELATIVE_RANGE * abs(finite_rows).max()


def _analyse_model(
    name: str,
    model: Model,
    inputs: Any,
    thresholds: Mapping[str, Any],
    probabilities: Any,
    prob: float,
    seed: int,
) -> ModelAnalysis:
    """Propagate `inputs`, with those `thresholds` that belong to `model`, and add Sobol indices."""
    outputs = model.axes.get("output", [name])
    model_thresholds = {output: value for output, value in thresholds.items() if output in outputs}
    statistics = propagate(
        model,
        inputs,
        thresholds=model_thresholds or None,
        probabilities=probabilities,
        prob=prob,
        seed=seed,
    )
    indices = None
    if isinstance(model, Fit | Emulator) and parse_samples(inputs, model.domain) is None:
        try:
            indices = sobol(model, statistics.attrs["prob"], inputs=inputs)
        except BayesCardioError as error:
            warn(SOBOL_FAILED.create(output=name, cause=str(error)))
    return ModelAnalysis(model, statistics, indices)


def _save_statistics(directory: OutputDirectory, analyses: Mapping[str, ModelAnalysis]) -> None:
    savers = {
        name: partial(storage.write_netcdf, analysis.statistics)
        for name, analysis in analyses.items()
    }
    _replace_netcdf_files(directory.get_subdirectory(STATISTICS_DIRECTORY), savers)


def _replace_netcdf_files(
    directory: OutputDirectory, savers: Mapping[str, Callable[[Path], None]]
) -> None:
    """Call each saver with a path NAME.nc, and delete the other files of an earlier run."""
    directory.check_writable()
    earlier_paths = directory.list_owned_files()
    file_names: list[str] = []
    for name, save in savers.items():
        stem = re.sub(r"[^\w.-]", "_", name)
        file_name = directory.find_available_name(f"{stem}.nc", file_names)
        save(directory / file_name)
        file_names.append(file_name)
    for path in earlier_paths:
        if path.name not in file_names:
            path.unlink()
