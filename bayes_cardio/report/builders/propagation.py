"""The report of a study, or of the propagation through one saved model."""

from collections.abc import Iterator, Mapping

import pandas as pd
import xarray as xr

from bayes_cardio.findings import Finding, FindingType, Severity
from bayes_cardio.report.formatting import format_value
from bayes_cardio.report.plots.analysis import (
    Units,
    format_with_unit,
    plot_propagation,
    plot_sobol,
    plot_sobol_over_time,
)
from bayes_cardio.report.publishing import Report, Section
from bayes_cardio.surrogates.result import Fit
from bayes_cardio.workflows.study import ModelAnalysis, StudyResult

INTERVAL_SUFFIXES = ("", "_lower", "_upper")  # of an estimate and its credible interval
INDEX_NAMES = [f"{kind}{suffix}" for kind in ("first", "total") for suffix in INTERVAL_SUFFIXES]
MAIN_INPUT_COUNT = 3  # that the verdict names for a curve

# The half-width of a credible interval, in SDs of the output, above which more runs are needed.
# A heuristic that was not fitted.
MAX_RELATIVE_HALF_WIDTH = 0.1
# The ratio of a threshold to the nearest output, above which its unit is suspect. It is below 7.5,
# the ratio of kPa to mmHg.
MAX_THRESHOLD_RATIO = 4

MORE_RUNS_NEEDED = FindingType(
    "more_runs_needed",
    Severity.WARNING,
    "More runs are needed: the quantiles of {output} are known only to ±{percent:.2g}% of its SD.",
)
RUNS_SUFFICE = FindingType(
    "runs_suffice",
    Severity.INFO,
    "The runs suffice: the least certain quantiles, of {output}, are known to ±{percent:.2g}% of "
    "its SD.",
)
CONDITIONAL_PRECISION = FindingType(
    "conditional_precision",
    Severity.INFO,
    "The least certain quantiles, of {output}, have credible intervals of ±{percent:.2g}% of its "
    "SD. These do not account for the warnings above.",
)
SD_UNCERTAIN = FindingType(
    "sd_uncertain",
    Severity.WARNING,
    "The SD of {output} is known only to ±{percent:.2g}%, although its quantiles are precise. It "
    "depends on a tail that the runs hardly reach.",
)
THRESHOLD_OUT_OF_SCALE = FindingType(
    "threshold_out_of_scale",
    Severity.ERROR,
    "The threshold of {output} is {threshold:g}, but its values range from {low:.4g} to {high:.4g}"
    '{unit}. Check that they have the same unit; for svZeroDSolver, set units, such as "cgs".',
)
EXCEEDANCE = FindingType(
    "exceedance",
    Severity.INFO,
    "{output} is above {threshold:g}{unit} with a probability of {percent:.3g}% ({lower:.3g}% to "
    "{upper:.3g}%){when}.",
)
MAIN_INPUTS = FindingType(
    "main_inputs", Severity.INFO, "By total Sobol index, {output} depends most on {inputs}."
)


def build_propagation_report(result: StudyResult) -> Report:
    """Report each model's output distributions, exceedance probabilities and Sobol indices."""
    analyses = result.analyses
    verdict: list[Finding] = []
    sections = []
    summaries = []
    for name, analysis in analyses.items():
        model, statistics, indices = analysis
        units = {key: model.unit(key) or "" for key in [*model.axes.get("output", [name]), "time"]}
        dims = statistics["output_mean"].dims
        table = _build_statistics_table(statistics)
        title = name if len(analyses) > 1 else "Outputs"
        sections.append(_build_section(title, name, analysis, table, units))
        verdict += _iterate_exceedances(name, statistics, units)
        if dims == ("time",) and indices is not None:
            verdict.append(_find_main_inputs(name, indices, units))
        if dims == ("output",):
            summaries.append(_build_summary(table, analysis, units))

    has_warnings = any(finding.severity for finding in (*result.findings, *verdict))
    verdict[:0] = _assess_precision(analyses, has_warnings)
    settings = {"Inputs": next(iter(analyses.values())).statistics.attrs["distribution"]}
    summary = pd.concat(summaries) if summaries else None
    return Report(result.title, verdict, sections, settings, summary)


def _build_section(
    title: str, name: str, analysis: ModelAnalysis, table: pd.DataFrame, units: Units
) -> Section:
    model, statistics, indices = analysis
    dims = statistics["output_mean"].dims
    tables = {f"Statistics of {name}": table}
    figures = {}
    if dims in (("output",), ("time",)):
        heading = f"Distribution of {name}" if dims == ("time",) else "Output distributions"
        figures[heading] = plot_propagation(statistics, name, units)
    if indices is not None:
        heading = f"Sobol indices of {name}"
        tables[heading] = indices[INDEX_NAMES].to_dataframe([*dims, "input"])
        if dims == ("time",):
            figures[heading] = plot_sobol_over_time(indices, units)
            overall_names = [f"overall_{index_name}" for index_name in INDEX_NAMES]
            tables[f"Overall indices of {name}"] = indices[overall_names].to_dataframe()
        else:
            figures[heading] = plot_sobol(indices)
    text = " ".join(model.notes) if isinstance(model, Fit) else ""
    return Section(title, text, tables, figures)


def _build_statistics_table(statistics: xr.Dataset) -> pd.DataFrame:
    """Tabulate each statistic and its credible interval, with a row for each output or frame."""
    columns = {}

    def add_interval(column: str, source: xr.Dataset, variable: str) -> None:
        for suffix in INTERVAL_SUFFIXES:
            columns[column + suffix] = source[variable + suffix].to_series()

    add_interval("mean", statistics, "output_mean")
    add_interval("sd", statistics, "output_sd")
    for probability in statistics["probability"].values:
        quantile = statistics.sel(probability=probability)
        add_interval(f"{100 * probability:g}%", quantile, "output_quantile")
    for number, level in enumerate(_split_threshold_levels(statistics), 1):
        level_suffix = f"_{number}" if "level" in statistics.dims else ""
        columns[f"threshold{level_suffix}"] = level["threshold"].to_series()
        add_interval(f"exceedance{level_suffix}", level, "exceedance")
    return pd.DataFrame(columns)


def _split_threshold_levels(statistics: xr.Dataset) -> list[xr.Dataset]:
    if "level" in statistics.dims:
        return [statistics.isel(level=index) for index in range(statistics.sizes["level"])]
    return [statistics] if "exceedance" in statistics else []


def _build_summary(table: pd.DataFrame, analysis: ModelAnalysis, units: Units) -> pd.DataFrame:
    summary = table.filter(regex=r"^(mean|sd|.*%)$").copy()
    if analysis.indices is not None:
        total_indices = analysis.indices["total"].to_series().unstack(sort=False)
        summary["main input"] = total_indices.idxmax(axis=1)
        summary["total Sobol index"] = total_indices.max(axis=1)
    if isinstance(analysis.model, Fit):
        summary["error, % of SD"] = 100 * analysis.model.relative_error.to_series()
    return summary.rename(lambda name: format_with_unit(name, units))


def _assess_precision(analyses: Mapping[str, ModelAnalysis], has_warnings: bool) -> list[Finding]:
    """Decide from the widest credible intervals whether more runs are needed."""
    output, half_width = _find_widest_interval(analyses, "output_quantile")
    values = {"output": output, "percent": 100 * half_width}
    if half_width > MAX_RELATIVE_HALF_WIDTH:
        return [MORE_RUNS_NEEDED.create(**values)]
    output, half_width = _find_widest_interval(analyses, "output_sd")
    if half_width > MAX_RELATIVE_HALF_WIDTH:
        sd_finding = SD_UNCERTAIN.create(output=output, percent=100 * half_width)
        return [sd_finding, CONDITIONAL_PRECISION.create(**values)]
    return [(CONDITIONAL_PRECISION if has_warnings else RUNS_SUFFICE).create(**values)]


def _find_widest_interval(
    analyses: Mapping[str, ModelAnalysis], statistic: str
) -> tuple[str, float]:
    """Return the output whose `statistic` is least certain, and that half-width in its SDs."""
    relative_widths: dict[str, float] = {}
    for name, (_, statistics, _) in analyses.items():
        half_widths = (statistics[f"{statistic}_upper"] - statistics[f"{statistic}_lower"]) / 2
        if "probability" in half_widths.dims:
            half_widths = half_widths.max("probability")
        frame_dims = [dim for dim in half_widths.dims if dim != "output"]
        variance = (statistics["output_sd"] ** 2).sum(frame_dims)
        ratio = ((half_widths**2).sum(frame_dims) / variance) ** 0.5
        if ratio.ndim:
            relative_widths |= ratio.to_series().to_dict()
        else:
            relative_widths[name] = ratio.item()
    worst_output = pd.Series(relative_widths).fillna(0).idxmax()
    return worst_output, relative_widths[worst_output]


def _iterate_exceedances(name: str, statistics: xr.Dataset, units: Units) -> Iterator[Finding]:
    for level in _split_threshold_levels(statistics):
        by_output = level.groupby("output") if "output" in level.dims else [(name, level)]
        for output, output_level in by_output:
            if output_level["threshold"].notnull().any():
                yield from _assess_threshold(str(output), output_level, units)


def _assess_threshold(output: str, level: xr.Dataset, units: Units) -> Iterator[Finding]:
    """Yield the exceedance probability of one threshold: for a curve, its maximum over time."""
    peak = level.isel(level["exceedance"].fillna(0).argmax(...))
    threshold = peak["threshold"].item()
    values = {"output": output, "threshold": threshold, "unit": _format_unit(output, units)}
    low = level["output_percentile"].min().item()
    high = level["output_percentile"].max().item()
    if _is_out_of_scale(threshold, low, high):
        yield THRESHOLD_OUT_OF_SCALE.create(low=low, high=high, **values)
    time_clause = ""
    if "time" in peak.coords:
        time_clause = f", at most, at time {_format_time(peak['time'], units)}"
    yield EXCEEDANCE.create(
        percent=100 * peak["exceedance"].item(),
        lower=100 * peak["exceedance_lower"].item(),
        upper=100 * peak["exceedance_upper"].item(),
        when=time_clause,
        **values,
    )


def _is_out_of_scale(threshold: float, low: float, high: float) -> bool:
    min_magnitude = 0 if low <= 0 <= high else min(abs(low), abs(high))
    max_magnitude = max(abs(low), abs(high))
    is_in_scale = (
        min_magnitude / MAX_THRESHOLD_RATIO <= abs(threshold) <= max_magnitude * MAX_THRESHOLD_RATIO
    )
    return threshold != 0 and not is_in_scale


def _find_main_inputs(name: str, indices: xr.Dataset, units: Units) -> Finding:
    """Name the inputs with the largest total indices of a curve, and the time of each peak."""
    descriptions = []
    overall_indices = indices["overall_total"].to_series()
    overall_indices = overall_indices[overall_indices > 0].nlargest(MAIN_INPUT_COUNT)
    for input_name, overall_index in overall_indices.items():
        over_time = indices["total"].sel(input=input_name)
        peak_time = _format_time(over_time.idxmax("time"), units)
        peak = f"{over_time.max().item():.2f} at time {peak_time}"
        descriptions.append(f"{input_name} ({overall_index:.2f}, and {peak})")
    return MAIN_INPUTS.create(output=name, inputs=", ".join(descriptions))


def _format_time(time: xr.DataArray, units: Units) -> str:
    return format_value(time.item()) + _format_unit("time", units)


def _format_unit(name: str, units: Units) -> str:
    """Return the unit with a leading space, or an empty string."""
    return f" {units[name]}" if units.get(name) else ""
