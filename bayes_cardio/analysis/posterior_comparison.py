"""`compare` for calibrations: their posteriors and their evidence, side by side."""

from collections.abc import Iterator, Mapping
from typing import Protocol, runtime_checkable

import numpy as np
import pandas as pd
import xarray as xr

from bayes_cardio.analysis.inputs import is_noise_parameter
from bayes_cardio.errors import format_list, require
from bayes_cardio.findings import Finding, FindingType, Severity

# The accuracy that benchmarks/inverse.py requires of every method.
MAX_MEAN_SHIFT = 0.2  # in the reference's SDs
MAX_SD_CHANGE = 0.15

_DIFFERENCES = (
    "its means are within {mean_shift:.2f} SD of the reference's (the furthest is {input}), and "
    "its SDs are {min_ratio:.2f} to {max_ratio:.2f} times as large."
)
POSTERIORS_AGREE = FindingType(
    "posteriors_agree", Severity.INFO, "{fit} agrees with {reference}: " + _DIFFERENCES
)
POSTERIORS_DIFFER = FindingType(
    "posteriors_differ", Severity.WARNING, "{fit} differs from {reference}: " + _DIFFERENCES
)
BAYES_FACTOR = FindingType(
    "bayes_factor",
    Severity.INFO,
    "The log Bayes factor of {fit} against {reference} is {log_bayes_factor:+.2f}.",
)
CALIBRATION_NOT_CONVERGED = FindingType(
    "calibration_not_converged", Severity.ERROR, "{fit} did not converge, so it is not reliable."
)


@runtime_checkable
class InverseResult(Protocol):
    """What is compared of a `Calibration`, whose package imports this one."""

    @property
    def groups(self) -> Mapping[str, xr.Dataset]: ...
    @property
    def log_evidence(self) -> float: ...
    @property
    def converged(self) -> bool: ...
    @property
    def runs(self) -> int: ...
    @property
    def method(self) -> str: ...

    def summary(self, prob: float) -> pd.DataFrame: ...


def compare_posteriors(
    results: Mapping[str, InverseResult], prob: float, reference: str | None
) -> xr.Dataset:
    """Build the result of `compare` for calibrations, over (fit, input)."""
    if reference is None:
        exact_names = [name for name, result in results.items() if result.method == "smc"]
        reference = (exact_names or list(results))[-1]
    require(
        reference in results, f"reference must be one of {format_list(results)}; got {reference!r}."
    )
    summaries = {
        name: result.summary(prob).loc[_list_inputs(result), ["estimate", "sd", "lower", "upper"]]
        for name, result in results.items()
    }
    table = pd.concat(summaries, names=["fit"])
    comparison = table.to_xarray().reindex(fit=list(results), input=table.index.unique("input"))
    baseline = comparison.sel(fit=reference, drop=True)
    comparison["mean_shift"] = (comparison.estimate - baseline.estimate) / baseline.sd
    comparison["sd_ratio"] = comparison.sd / baseline.sd
    for attribute in ("log_evidence", "converged", "runs"):
        comparison[attribute] = "fit", [getattr(result, attribute) for result in results.values()]
    data = results[reference].groups["observed_data"]
    has_same_data = [result.groups["observed_data"].equals(data) for result in results.values()]
    differences = comparison.log_evidence - results[reference].log_evidence
    comparison["log_bayes_factor"] = differences.where(np.array(has_same_data))
    comparison.attrs = {"prob": prob, "reference": str(reference)}
    return comparison.assign_attrs(verdict=" ".join(map(str, assess_posteriors(comparison))))


def assess_posteriors(comparison: xr.Dataset) -> Iterator[Finding]:
    """State how each calibration of a `compare_posteriors` differs from the reference."""
    reference = comparison.attrs["reference"]
    for name in comparison.fit.values[~comparison.converged.values]:
        yield CALIBRATION_NOT_CONVERGED.create(fit=str(name))
    for name in comparison.fit.values:
        if str(name) == reference:
            continue
        row = comparison.sel(fit=name).dropna("input", subset=["mean_shift"])
        names = {"fit": str(name), "reference": reference}
        if row.sizes["input"]:  # two models may share no input
            shifts = abs(row.mean_shift)
            agrees = shifts.max() <= MAX_MEAN_SHIFT and abs(row.sd_ratio - 1).max() <= MAX_SD_CHANGE
            yield (POSTERIORS_AGREE if agrees else POSTERIORS_DIFFER).create(
                **names,
                input=shifts.idxmax().item(),
                mean_shift=float(shifts.max()),
                min_ratio=float(row.sd_ratio.min()),
                max_ratio=float(row.sd_ratio.max()),
            )
        if row.log_bayes_factor.notnull():
            yield BAYES_FACTOR.create(**names, log_bayes_factor=float(row.log_bayes_factor))


def _list_inputs(result: InverseResult) -> list[str]:
    variables = result.groups["posterior"].items()
    return [str(name) for name, variable in variables if not is_noise_parameter(variable)]
