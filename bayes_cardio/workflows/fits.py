"""The workflows of ``fit``, ``flow fit``, ``demo``, ``predict`` and ``report``."""

import hashlib
import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from bayes_cardio import datasets, flow, tables
from bayes_cardio.analysis.comparison import (
    build_comparison,
    collect_predictions,
    compare_rows,
    concatenate_fits,
    score_models,
)
from bayes_cardio.analysis.metrics import METRICS, REGION_METRICS, cross_validate
from bayes_cardio.analysis.sensitivity import sobol
from bayes_cardio.core.labels import check_probability, parse_table
from bayes_cardio.errors import BayesCardioError, require, warn
from bayes_cardio.findings import Finding, FindingType, Severity, sort_findings
from bayes_cardio.flow.studies import Study
from bayes_cardio.io import storage
from bayes_cardio.io.files import FIT_WRITER, FilePath, OutputDirectory
from bayes_cardio.surrogates import fitting
from bayes_cardio.surrogates.ard.nuts import NUTS
from bayes_cardio.surrogates.diagnostics import find_determined_column
from bayes_cardio.surrogates.linear import Method, format_method_name
from bayes_cardio.surrogates.linear.posterior import SampledPosterior
from bayes_cardio.surrogates.methods import resolve_method
from bayes_cardio.surrogates.result import Fit
from bayes_cardio.surrogates.training import FailedValues, mask_failed_values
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

SCORES_FILE = "findings.h5"  # netCDF too, but named so that *.nc matches only the fits
CHECKPOINT_DIRECTORY = ".checkpoints"
PREDICTION_VARIABLES = ["estimate", "sd", "lower", "upper", "extrapolated"]
DEFAULT_FLOW_METHODS = ("ols", "rvm", "nuts")

# Heuristics that were not fitted.
MAX_SCORED_TRAINING_ROWS = 2000  # bounds the time to score fits that have no test rows
MAX_EXPLAINED_RMSE = 0.95  # in SDs of the output; a constant predictor has 1
MAX_TEST_OVERLAP = 0.5  # the fraction of test rows that may equal training rows by chance
FLOW_MIN_ESS = 1000  # the effective sample size that NUTS must reach in a flow study

RUN_RESUMED = FindingType(
    "run_resumed",
    Severity.INFO,
    "An earlier run was interrupted. The outputs that it finished are reused.",
)
FLOW_RUN_READ = FindingType(
    "flow_run_read", Severity.INFO, "Faces: {face_count}. Steps: {step_count:,}."
)
FIT_SAVED = FindingType(
    "fit_saved", Severity.INFO, "Saved {path} ({term_count:,} terms, {seconds:.1f} s)"
)
CROSS_VALIDATION_STARTED = FindingType(
    "cross_validation_started", Severity.INFO, "Cross-validating {method}."
)
ROWS_READ = FindingType(
    "table_rows_read", Severity.INFO, "{row_count:,} rows were read. The inputs are {inputs}."
)
COLUMNS_UNUSED = FindingType("table_columns_unused", Severity.INFO, "Columns not used: {columns}.")
SYNTHETIC_DATA = FindingType(
    "synthetic_data",
    Severity.INFO,
    "The data are synthetic: a 0D network with added noise, not a patient.",
)
OUTPUTS_UNEXPLAINED = FindingType(
    "outputs_unexplained",
    Severity.INFO,
    "{method} predicts no better than a constant, so it gives no Sobol indices, for: {outputs}.",
)
SOBOL_NOT_APPLICABLE = FindingType("sobol_not_applicable", Severity.INFO, "{cause}")
TEST_ROWS_IN_TRAINING = FindingType(
    "test_rows_in_training",
    Severity.WARNING,
    "{count:,} of the {row_count:,} test rows equal training rows, which makes the scores "
    "optimistic. Pass rows that were held out from training.",
)
FIT_NOT_CONVERGED = FindingType("saved_fit_not_converged", Severity.WARNING, "{diagnostics}")
ROWS_EXTRAPOLATED = FindingType(
    "predicted_rows_extrapolated",
    Severity.WARNING,
    "{count:,} of {row_count:,} rows lie outside the training range.",
)


class ReportMetadata(NamedTuple):
    """The provenance of some fits, as their report shows it, and their tables' failed values."""

    title: str
    notes: list[str]
    settings: dict[str, str]
    failed_values: FailedValues = None


@dataclass(frozen=True, eq=False)
class ScoredFits:
    """Fits of the same training rows, with their scores: all that their report is built from.

    Attributes:
        comparison: The scores, over (fit, output).
        predicted: The predictions for the scored rows, over (fit, row, output).
        scored_on: A phrase that identifies those rows, such as "by 5-fold cross-validation".
        is_held_out: Whether those rows were held out from training.
        study: The pressure-to-flow study, if the fits belong to one.
    """

    metadata: ReportMetadata
    fits: dict[str, Fit]
    comparison: xr.Dataset
    predicted: xr.Dataset
    scored_on: str
    is_held_out: bool = True
    study: Study | None = None

    @classmethod
    def from_study(cls, study: Study, title: str, settings: Mapping[str, str]) -> Self:
        """Take the scores of a pressure-to-flow study, which are on its held-out steps."""
        metadata = ReportMetadata(title, study.notes, dict(settings))
        scored_on = f"on {len(study.test):,} held-out steps"
        return cls(metadata, study.fits, study.comparison, study.predicted, scored_on, study=study)

    @classmethod
    def from_test_rows(
        cls, metadata: ReportMetadata, fits: dict[str, Fit], rows: pd.DataFrame, prob: float
    ) -> Self:
        """Score `fits` on held-out `rows`, which have both the input and the output columns."""
        comparison, predicted = _score_fits(fits, rows, rows, prob)
        return cls(metadata, fits, comparison, predicted, f"on {len(rows):,} held-out rows")

    @classmethod
    def from_cross_validation(
        cls, metadata: ReportMetadata, fits: dict[str, Fit], validations: dict[str, xr.Dataset]
    ) -> Self:
        """Take the scores of `validations`, the result of `cross_validate` for each fit."""
        joined = concatenate_fits(validations)
        first = next(iter(validations.values()))
        predicted = joined[PREDICTION_VARIABLES].assign(first[["observed", "x"]])
        comparison = build_comparison(fits, joined[METRICS + REGION_METRICS], predicted)
        if first.attrs["notes"]:
            metadata = metadata._replace(notes=[*metadata.notes, first.attrs["notes"]])
        scored_on = f"by {int(first['fold'].max()) + 1}-fold cross-validation"
        return cls(metadata, fits, comparison, predicted, scored_on)

    @classmethod
    def from_training_rows(
        cls, metadata: ReportMetadata, fits: dict[str, Fit], prob: float
    ) -> Self:
        """Score `fits` on their own training rows, for lack of held-out ones."""
        fit = next(iter(fits.values()))
        rows = fit.training_rows()[:: math.ceil(len(fit.x) / MAX_SCORED_TRAINING_ROWS)]
        x = rows.iloc[:, : len(fit.inputs)]
        y = rows.iloc[:, len(fit.inputs) :]
        comparison, predicted = _score_fits(fits, x, y, prob)
        return cls(metadata, fits, comparison, predicted, "on the training rows", is_held_out=False)

    @cached_property
    def sensitivity(self) -> tuple[dict[str, xr.Dataset], list[Finding]]:
        """The Sobol indices by fit, and findings that explain the missing ones."""
        indices = {}
        findings = []
        for name, fit in self.fits.items():
            explained = self._list_explained_outputs(name)
            if unexplained := [output for output in fit.outputs if output not in explained]:
                method = format_method_name(name)
                outputs = ", ".join(unexplained)
                findings.append(OUTPUTS_UNEXPLAINED.create(method=method, outputs=outputs))
            if not explained:
                continue
            try:
                indices[name] = sobol(fit, self.comparison.attrs["prob"], outputs=explained)
            except BayesCardioError as error:
                findings.append(SOBOL_NOT_APPLICABLE.create(cause=str(error)))
        return indices, sort_findings(findings)

    def save(self, directory: OutputDirectory) -> None:
        """Write `SCORES_FILE`. The fits are saved beside it as NAME.nc, and not by this method."""
        groups = {"comparison": self.comparison, "predicted": self.predicted}
        stored: dict[str, Any] = {
            "about": [self.metadata.title, self.metadata.notes, self.metadata.settings],
            "failed_values": self.metadata.failed_values,
            "scored_on": self.scored_on,
            "fits": {name: _compute_fingerprint(fit) for name, fit in self.fits.items()},
        }
        if study := self.study:
            groups["run"] = study.run
            groups["study"] = xr.Dataset(
                {
                    "x": xr.DataArray(study.x, dims=("step", "input")),
                    "y": xr.DataArray(study.y, dims=("step", "output")),
                    "train": study.train,
                    "test": study.test,
                }
            )
            stored["cycles"] = {"period": study.period, "transient": study.transient}
        tree = xr.DataTree.from_dict(groups)
        tree.attrs["text"] = json.dumps(stored)
        storage.write_result(tree, directory / SCORES_FILE, "report's findings")

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read what `save` wrote. Raises if a fit has been replaced since it was scored."""
        tree = storage.read_result(directory / SCORES_FILE)
        stored = json.loads(tree.attrs["text"])
        fits = {
            name: _load_scored_fit(directory / f"{name}.nc", fingerprint)
            for name, fingerprint in stored["fits"].items()
        }
        comparison = tree["comparison"].to_dataset()
        predicted = tree["predicted"].to_dataset()
        if tree.attrs["format_version"] == 1:  # its SD ratios omitted pruned terms
            comparison = build_comparison(fits, comparison[METRICS], predicted)
        title, notes, settings = stored["about"]
        study = None
        if "study" in tree.children:
            rows = tree["study"].to_dataset()
            study = Study(
                run=tree["run"].to_dataset(),
                fits=fits,
                comparison=comparison,
                x=rows["x"].to_pandas(),
                y=rows["y"].to_pandas(),
                train=rows["train"].values,
                test=rows["test"].values,
                notes=notes,
                predicted=predicted,
                period=stored["cycles"]["period"],
                transient=stored["cycles"]["transient"],
            )
        metadata = ReportMetadata(title, notes, settings, stored.get("failed_values"))
        return cls(metadata, fits, comparison, predicted, stored["scored_on"], study=study)

    def _list_explained_outputs(self, name: str) -> list[str]:
        fit = self.fits[name]
        is_explained = fit.coefficients["estimate"][:, int(fit.basis.constant) :].any("term")
        # Terms that were fitted to noise have indices too, which only held-out rows reveal.
        is_explained &= self.comparison["rmse"].sel(fit=name) < MAX_EXPLAINED_RMSE
        return is_explained["output"].values[is_explained.values].tolist()


class FitResult(NamedTuple):
    """The result of a fitting workflow, and the directory that holds its files."""

    directory: OutputDirectory
    scored: ScoredFits


def fit_table(
    table_path: FilePath,
    output_directory: FilePath,
    *,
    outputs: Deferred[Sequence[str]] = (),
    inputs: Deferred[Sequence[str]] = (),
    categories: Deferred[Sequence[str]] = (),
    distributions: Deferred[Mapping[str, Any] | None] = None,
    output_bounds: Deferred[Mapping[str, Any] | None] = None,
    failed_values: Deferred[Mapping[str, Any] | None] = None,
    group_column: str | None = None,
    methods: Sequence[str] = ("rvm", "auto"),
    fold_count: int = 5,
    test_path: FilePath | None = None,
    prob: float = 0.9,
    settings: Mapping[str, str] | None = None,
    on_progress: ProgressCallback = ignore_progress,
    **fit_options: Any,
) -> FitResult:
    """Fit columns of a table by each method, and save the fits and their held-out scores.

    Args:
        outputs: The columns to predict. By default, every numeric column that is not an input.
        inputs: The columns to predict from. By default, every column that is not an output.
        categories: The numeric inputs that are categorical.
        distributions: The `inputs` argument of `fit`.
        output_bounds, failed_values: As for `fit`, by output name. Failed values are not scored.
        group_column: A column of run labels. Cross-validation holds out each run whole.
        test_path: A table of held-out rows to score on, in place of cross-validation.
        prob: The probability of the intervals.
        settings: Text for the report's list of settings.
        fit_options: Further arguments of `fit`, such as `degree`, `noise` and `seed`.
    """
    check_probability(prob)
    directory = OutputDirectory(output_directory, FIT_WRITER, [table_path, test_path])
    resolved_methods = _resolve_methods(methods, directory)
    table = tables.read(table_path)
    groups = None if group_column is None else _get_group_labels(table, group_column, table_path)
    input_names = resolve_argument(inputs, list(table))
    output_names = resolve_argument(outputs, list(table))
    x, y, findings = _split_columns(table, input_names, output_names, group_column)
    markers = resolve_argument(failed_values, list(y)) or None
    y = _mask_failed_cells(y, list(y), markers)
    test_rows = None
    if test_path is not None:
        test_rows = _select_test_rows(tables.read(test_path), x.join(y), list(y), markers)
    x = _convert_to_categories(x, resolve_argument(categories, list(table)))
    marginals = resolve_argument(distributions, list(x.select_dtypes("number")))
    if not input_names:
        _check_no_output_among_inputs(x)
    fit_options |= {"inputs": marginals or None, "groups": groups}
    if bounds := resolve_argument(output_bounds, list(y)):
        fit_options["output_bounds"] = bounds

    _prepare_directory(directory, on_progress)
    fits = {}
    validations = {}
    for name, method in resolved_methods.items():
        fits[name] = fitting.fit(x, y, method, **fit_options)
        _save_fit(directory, on_progress, name, fits[name])
        if test_rows is None:
            on_progress(CROSS_VALIDATION_STARTED.create(method=format_method_name(name)))
            validations[name] = _cross_validate_fit(x, y, method, fold_count, prob, fit_options)

    title = f"Surrogate of {Path(table_path).name}"
    notes = [str(finding) for finding in findings]
    metadata = ReportMetadata(title, notes, dict(settings or {}), markers)
    if test_rows is None:
        scored = ScoredFits.from_cross_validation(metadata, fits, validations)
    else:
        scored = ScoredFits.from_test_rows(metadata, fits, test_rows, prob)
    return _save_scores(directory, scored)


def fit_flow(
    pressure_path: FilePath,
    flow_path: FilePath | None,
    output_directory: FilePath,
    *,
    model_path: FilePath | None = None,
    inlets: Sequence[str] = (),
    run_index: int | None = None,
    **study_options: Any,
) -> FitResult:
    """Fit each face's flow to the pressures of one run, and save the fits and their scores.

    Args:
        flow_path: None if `pressure_path` holds the flows too.
        model_path, inlets, run_index: The `model`, `inlets` and `run` of `flow.read`.
        study_options: Arguments of `flow.study`, and `fit_table`'s `settings` and `on_progress`.
    """
    run = flow.read(pressure_path, flow_path, model=model_path, inlets=list(inlets), run=run_index)
    input_paths = [pressure_path, flow_path, model_path]
    directory = OutputDirectory(output_directory, FIT_WRITER, input_paths)
    title = f"Flow from pressure: {Path(pressure_path).name}"
    return _run_flow_study(run, directory, title, **study_options)


def run_demo(output_directory: FilePath, **study_options: Any) -> FitResult:
    """Do the work of `fit_flow` on the packaged synthetic aorta."""
    run = flow.read(*datasets.synthetic_aorta())
    run.attrs["notes"] = str(SYNTHETIC_DATA.create())
    directory = OutputDirectory(output_directory, FIT_WRITER)
    title = "Flow from pressure in a synthetic aorta"
    return _run_flow_study(run, directory, title, **study_options)


def save_flow_study(study: Study, output_directory: FilePath, title: str) -> FitResult:
    """Save a finished `flow.study` as `fit_flow` would."""
    directory = OutputDirectory(output_directory, FIT_WRITER)
    _check_fits_writable(directory, study.fits)
    for name, fit in study.fits.items():
        fit.save(directory / f"{name}.nc")
    scored = ScoredFits.from_study(study, title, {})
    scored.save(directory)
    return FitResult(directory, scored)


def predict_table(
    fit_path: FilePath, table_path: FilePath, output_path: FilePath | None = None, prob: float = 0.9
) -> pd.DataFrame:
    """Predict each row of a table with a saved fit, and write CSV to `output_path` if it is set.

    Returns:
        The table, with ``extrapolated`` and each output's ``_estimate``, ``_sd``, ``_lower`` and
        ``_upper`` appended. These replace any columns of an earlier prediction.
    """
    fit = load_model(fit_path)
    if not isinstance(fit, Fit):
        raise BayesCardioError(
            f"{fit_path} is not a fit. Use `ap predict` for an emulator, and `flow simulate` for "
            "a vessel."
        )
    if output_path is not None:
        output_path = check_output_path(output_path, "predict", [fit_path, table_path])
    table = tables.read(table_path)
    predicted = fit.predict(select_model_inputs(fit, table), prob)
    if not fit.converged:
        warn(FIT_NOT_CONVERGED.create(diagnostics=fit.convergence))
    if extrapolated_count := int(predicted["extrapolated"].sum()):
        warn(ROWS_EXTRAPOLATED.create(count=extrapolated_count, row_count=len(table)))
    table = _append_predictions(table, predicted)
    if output_path is not None:
        tables.write(table, output_path)
    return table


def load_scored_fits(directory: Path, test: pd.DataFrame | None) -> ScoredFits:
    """Load the results of a fitting workflow. With `test`, score the fits on those rows instead."""
    with storage.translate_load_errors(directory / SCORES_FILE):
        scored = ScoredFits.load(directory)
    if test is None:
        return scored
    return _score_on_table(scored.metadata, scored.fits, test, scored.comparison.attrs["prob"])


def score_saved_fits(
    fits: Mapping[str, Fit], title: str, test: pd.DataFrame | None, prob: float = 0.9
) -> list[ScoredFits]:
    """Score `fits` on `test`, or else on their training rows.

    Returns:
        A record for each distinct set of training rows, as only fits that share one are comparable.
    """
    groups: dict[object, dict[str, Fit]] = {}
    for name in sorted(fits, key=lambda name: fits[name].options.cost_rank):
        fit = fits[name]
        training_key = fit.inputs, fit.outputs, fit.x.tobytes(), fit.y.tobytes()
        groups.setdefault(training_key, {})[name] = fit
    metadata = ReportMetadata(title, [], {})
    if test is None:
        return [ScoredFits.from_training_rows(metadata, group, prob) for group in groups.values()]
    return [_score_on_table(metadata, group, test, prob) for group in groups.values()]


def load_saved_results(directory: Path) -> tuple[dict[str, Any], list[str]]:
    """Load the results in `directory`.

    Returns:
        The results by file stem, and the error message of each netCDF file that is not a result.
    """
    results = {}
    errors = []
    for path in list_netcdf_files(directory):
        try:
            results[path.stem] = storage.load(path)
        except BayesCardioError as error:
            errors.append(f"{path.name}: {error}")
    return results, errors


def list_netcdf_files(directory: Path, excluded_stems: Collection[str] = ()) -> list[Path]:
    """List the netCDF files in `directory`, except hidden ones, which are unfinished writes."""
    return sorted(path for path in directory.glob("[!.]*.nc") if path.stem not in excluded_stems)


def _run_flow_study(
    run: xr.Dataset,
    directory: OutputDirectory,
    title: str,
    methods: Sequence[str] = DEFAULT_FLOW_METHODS,
    settings: Mapping[str, str] | None = None,
    on_progress: ProgressCallback = ignore_progress,
    **study_options: Any,
) -> FitResult:
    resolved_methods = _resolve_methods(methods, directory, min_ess=FLOW_MIN_ESS)
    _prepare_directory(directory, on_progress)
    on_progress(FLOW_RUN_READ.create(face_count=run.sizes["face"], step_count=run.sizes["step"]))
    study = flow.study(
        run,
        methods=list(resolved_methods.values()),
        on_fit=partial(_save_fit, directory, on_progress),
        **study_options,
    )
    return _save_scores(directory, ScoredFits.from_study(study, title, settings or {}))


def _resolve_methods(
    names: Sequence[str], directory: OutputDirectory, **nuts_options: Any
) -> dict[str, Method]:
    """Resolve `names` in the order to fit them, and check that their results can be written."""
    methods = {name.lower(): resolve_method(name) for name in names}
    require(methods, "--methods is empty. Name at least one method, such as rvm.")
    _check_fits_writable(directory, methods)
    nuts = methods.pop("nuts", None)
    if isinstance(nuts, NUTS):  # moved to the end, as it is the slowest
        directory.get_subdirectory(CHECKPOINT_DIRECTORY).check_writable()
        methods["nuts"] = replace(nuts, checkpoint=directory / CHECKPOINT_DIRECTORY, **nuts_options)
    return methods


def _check_fits_writable(directory: OutputDirectory, names: Collection[str]) -> None:
    directory.check_writable([*(f"{name}.nc" for name in names), SCORES_FILE])


def _prepare_directory(directory: OutputDirectory, on_progress: ProgressCallback) -> None:
    directory.path.mkdir(parents=True, exist_ok=True)
    if directory.get_subdirectory(CHECKPOINT_DIRECTORY).list_owned_files():
        on_progress(RUN_RESUMED.create())


def _save_fit(
    directory: OutputDirectory, on_progress: ProgressCallback, name: str, fit: Fit
) -> None:
    path = directory / f"{name}.nc"
    fit.save(path)
    on_progress(FIT_SAVED.create(path=str(path), term_count=len(fit.terms), seconds=fit.seconds))


def _save_scores(directory: OutputDirectory, scored: ScoredFits) -> FitResult:
    """Save `scored`, and delete the checkpoints that its fits make obsolete."""
    scored.save(directory)
    if NUTS.name in scored.fits:  # the only method that writes checkpoints
        directory.get_subdirectory(CHECKPOINT_DIRECTORY).remove_owned_files()
    return FitResult(directory, scored)


def _get_group_labels(table: pd.DataFrame, column: str, path: FilePath) -> pd.Series:
    require(column in table, f"{path} has no column {column!r}. It has {', '.join(table)}.")
    is_missing = table[column].isna()
    require(
        not is_missing.any(),
        f"{path}, line {is_missing.idxmax()}, column {column!r} is empty. Give every row a group.",
    )
    return table[column]


def _split_columns(
    table: pd.DataFrame, inputs: Sequence[str], outputs: Sequence[str], group_column: str | None
) -> tuple[pd.DataFrame, pd.DataFrame, list[Finding]]:
    """Return the input columns, the output columns, and findings that list them."""
    require(inputs or outputs, f"Name the columns to predict in --outputs: {', '.join(table)}.")
    numeric_columns = tables.numeric_columns(table)
    usable_columns = {*numeric_columns, *tables.category_columns(table)}
    unassigned = usable_columns - {*inputs, *outputs, group_column}
    inputs = list(inputs) or [name for name in table if name in unassigned]
    outputs = list(outputs) or [name for name in table if name in unassigned & {*numeric_columns}]
    require(
        inputs and outputs,
        "No numeric column remains for the other role. Name fewer columns in --inputs or "
        "--outputs.",
    )
    y = tables.numbers(table, outputs, gaps=True)
    overlap = ", ".join(name for name in inputs if name in outputs)
    require(not overlap, f"--inputs and --outputs both name {overlap}. Give each column one role.")

    findings = [ROWS_READ.create(row_count=len(table), inputs=", ".join(inputs))]
    if unused := [name for name in table if name not in (*inputs, *outputs, group_column)]:
        findings.append(COLUMNS_UNUSED.create(columns=", ".join(unused)))
    text_columns = [name for name in table.select_dtypes("string") if name not in numeric_columns]
    return select_columns(table, inputs, text_columns), y, findings


def _convert_to_categories(x: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    require(set(names) <= set(x), f"--categories must name inputs, which are {', '.join(x)}.")
    return x.astype(dict.fromkeys(names, "category"))


def _check_no_output_among_inputs(x: pd.DataFrame) -> None:
    if determined := find_determined_column(x):
        name, relative_residual = determined
        raise BayesCardioError(
            f"The other inputs determine {name} to within {100 * relative_residual:.2g}% of its "
            "SD, so one of them may be another output. Name the inputs with --inputs, from: "
            f"{', '.join(x)}."
        )


def _cross_validate_fit(
    x: pd.DataFrame,
    y: pd.DataFrame,
    method: Method,
    fold_count: int,
    prob: float,
    fit_options: Mapping[str, Any],
) -> xr.Dataset:
    try:
        return cross_validate(x, y, method, min(fold_count, len(x)), prob=prob, **fit_options)
    except BayesCardioError as error:
        raise BayesCardioError(
            f"The fit is saved, but cross-validation, which holds out rows, failed: {error} "
            "More --folds hold out fewer rows, and --test holds out none."
        ) from error


def _score_fits(
    fits: Mapping[str, Fit], x: pd.DataFrame, y: pd.DataFrame, prob: float
) -> tuple[xr.Dataset, xr.Dataset]:
    """Return the `comparison` and the `predicted` of a `ScoredFits`."""
    row_scores = score_models(fits, x, y, prob)
    comparison = compare_rows(fits, row_scores, x)
    inputs = next(iter(fits.values())).parse_inputs(x)
    return comparison, collect_predictions(row_scores, inputs, y.index.name == "step")


def _score_on_table(
    metadata: ReportMetadata, fits: dict[str, Fit], test: pd.DataFrame, prob: float
) -> ScoredFits:
    fit = next(iter(fits.values()))
    rows = _select_test_rows(test, fit.training_rows(), fit.outputs, metadata.failed_values)
    return ScoredFits.from_test_rows(metadata, fits, rows, prob)


def _mask_failed_cells(
    table: pd.DataFrame, outputs: Sequence[str], failed_values: FailedValues
) -> pd.DataFrame:
    """Return `table` with NaN in place of the `failed_values` of the columns `outputs`."""
    y = parse_table(table[list(outputs)], "y", allow_nan=True)
    masked = table.copy()
    masked[list(outputs)] = mask_failed_values(y, failed_values).values
    return masked


def _select_test_rows(
    table: pd.DataFrame, training: pd.DataFrame, outputs: Sequence[str], failed_values: FailedValues
) -> pd.DataFrame:
    """Select the columns of `training` from `table`, and check that the rows are held out."""
    inputs = [name for name in training if name not in outputs]
    x = select_columns(table, inputs, set(training.select_dtypes(exclude="number")))
    rows = x.join(tables.numbers(table, outputs, gaps=True))[training.columns]
    rows = _mask_failed_cells(rows, outputs, failed_values)
    # Single precision identifies a copy that a spreadsheet has rounded.
    dtypes: dict[Any, type] = dict.fromkeys(training, str)
    dtypes |= dict.fromkeys(training.select_dtypes("number"), np.float32)
    test_hashes = pd.util.hash_pandas_object(rows.astype(dtypes), index=False)
    training_hashes = pd.util.hash_pandas_object(training.astype(dtypes), index=False)
    if overlap_count := int(test_hashes.isin(training_hashes).sum()):
        finding = TEST_ROWS_IN_TRAINING.create(count=overlap_count, row_count=len(rows))
        require(overlap_count <= MAX_TEST_OVERLAP * len(rows), str(finding))
        warn(finding)
    return rows


def _append_predictions(table: pd.DataFrame, predicted: xr.Dataset) -> pd.DataFrame:
    columns = {
        f"{output}_{name}": predicted[name].sel(output=output).values
        for output in predicted["output"].values
        for name in ("estimate", "sd", "lower", "upper")
    }
    columns["extrapolated"] = predicted["extrapolated"].values
    other_columns = table.drop(columns=list(columns), errors="ignore")
    return pd.concat([other_columns, pd.DataFrame(columns, table.index)], axis=1)


def _compute_fingerprint(fit: Fit) -> str:
    """Hash the training rows and the posterior. Saving and loading preserve the hash."""
    coefficients = [
        posterior.coefficient if isinstance(posterior, SampledPosterior) else posterior.mean
        for posterior in fit.posteriors
    ]
    arrays = (np.ascontiguousarray(array, float) for array in (fit.x, fit.y, *coefficients))
    return hashlib.sha256(b"".join(arrays)).hexdigest()


def _load_scored_fit(path: Path, fingerprint: str) -> Fit:
    fit = storage.load(path) if path.is_file() else None
    if not isinstance(fit, Fit) or _compute_fingerprint(fit) != fingerprint:
        raise BayesCardioError(
            f"{path} was removed or replaced after it was scored, perhaps by an interrupted run. "
            f"Finish that run, or delete {path.with_name(SCORES_FILE)} to report on the fits that "
            "are there now."
        )
    return fit
