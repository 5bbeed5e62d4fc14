"""`compare`: scores of fits on held-out rows and against exact inference, with their findings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from bayes_cardio._utils.arrays import Array
from bayes_cardio.analysis.metrics import (
    EDGE_FRACTION,
    NOISY_FRACTION,
    ROW_SCORES,
    average_scores,
    compute_covariance_distance,
    compute_regional_coverage,
    create_input_array,
    score_rows,
)
from bayes_cardio.analysis.posterior_comparison import (
    InverseResult,
    assess_posteriors,
    compare_posteriors,
)
from bayes_cardio.core.labels import Table, parse_observed_outputs
from bayes_cardio.core.model import Model
from bayes_cardio.errors import format_list, require
from bayes_cardio.findings import Finding, FindingType, Severity
from bayes_cardio.sampling.diagnostics import MAX_PARETO_K
from bayes_cardio.surrogates.ard.nuts import NUTS
from bayes_cardio.surrogates.basis.legendre import Legendre
from bayes_cardio.surrogates.linear import format_method_name
from bayes_cardio.surrogates.linear.posterior import Posterior
from bayes_cardio.surrogates.methods import ExactGP, uses_transforms
from bayes_cardio.surrogates.pymc_model import fit_from_draws
from bayes_cardio.surrogates.result import EnsembleFit, Fit

COEFFICIENT_MEASURES = ("mean_shift", "coefficient_sd_ratio", "covariance_distance")
TEXT_VARIABLES = ("difference", "reference_fit")

# These thresholds are heuristics that were not fitted.
RATIO_TOLERANCE = 0.1  # a ratio of widths within this of 1 counts as agreement
MIN_WIDTH_RATIO = 1e-6  # keeps the logarithm of a zero width finite
MAX_COVERAGE_DEFICIT = 0.1  # below the nominal probability
MAX_REGION_Z_SCORE = 2.5  # a region's deficit must also exceed this many standard errors
MAX_CRPS_RATIO = 1.05  # to the lowest CRPS, for a fit to count as tied with the best
MAX_RELATIVE_RMSE = 0.5  # over the output's SD
BASIS_PROBE_ROW_COUNT = 20  # at which two bases are compared


class Region(NamedTuple):
    """A subset of the held-out rows whose coverage is checked separately."""

    description: str
    row_fraction: float


REGIONS = {
    "edge_coverage": Region("at the edges of the inputs", EDGE_FRACTION),
    "noisy_coverage": Region("where the noise is largest", NOISY_FRACTION),
}

# `fit` is a fit's key in the comparison, and `label` its name in messages.
_HELD_OUT_TEMPLATE = (
    "On held-out rows, {label} has an RMSE of {error_percent:g}% of the output's SD, and its "
    "{prob:.0%} intervals cover {coverage:.0%}{coverage_note}.{region_note}"
)
HELD_OUT_SCORES = FindingType("held_out_scores", Severity.INFO, _HELD_OUT_TEMPLATE)
REGIONAL_UNDERCOVERAGE = FindingType("regional_undercoverage", Severity.WARNING, _HELD_OUT_TEMPLATE)
UNDERCOVERAGE = FindingType("undercoverage", Severity.WARNING, _HELD_OUT_TEMPLATE)
INACCURATE_OUTPUT = FindingType(
    "inaccurate_output",
    Severity.WARNING,
    "{label} predicts poorly for output {output}, with an RMSE of {max_error_percent:g}%. "
    + _HELD_OUT_TEMPLATE,
)
INACCURATE_FIT = FindingType(
    "inaccurate_fit", Severity.ERROR, "{label} predicts poorly. " + _HELD_OUT_TEMPLATE
)

FIT_NOT_CONVERGED = FindingType(
    "fit_not_converged",
    Severity.ERROR,
    "{label} did not converge on {failed_count} of {output_count} outputs, so its draws are not "
    "exact.",
)
HIGH_PARETO_K = FindingType(
    "high_pareto_k",
    Severity.WARNING,
    "{label} misses part of the exact posterior on {failed_count} of {output_count} outputs: its "
    "Pareto k is up to {pareto_k:.2f}, above {max_pareto_k}.",
)
DIFFERENT_MODELS = FindingType(
    "different_models",
    Severity.INFO,
    "{label} and {reference_label} are different models, so neither validates the other's "
    "intervals: {label} has {difference}. Its prediction intervals have {prediction_ratio:.2g} "
    "times the width.",
)
_WIDTHS_TEMPLATE = "{label} prediction intervals are {prediction_width}{coefficient_note}."
INTERVALS_AGREE = FindingType("intervals_agree", Severity.INFO, _WIDTHS_TEMPLATE)
INTERVALS_TOO_NARROW = FindingType("intervals_too_narrow", Severity.WARNING, _WIDTHS_TEMPLATE)
INTERVALS_TOO_WIDE = FindingType("intervals_too_wide", Severity.WARNING, _WIDTHS_TEMPLATE)

NO_ACCURATE_FIT = FindingType(
    "no_accurate_fit",
    Severity.ERROR,
    "Use none of these fits: the best, {label}, has an RMSE of {error_percent:g}% of the output's "
    "SD.",
)
NO_VALID_INTERVALS = FindingType(
    "no_valid_intervals",
    Severity.WARNING,
    "Use {label} for point estimates only: no fit has reliable intervals on these data.",
)
ONLY_FIT_RECOMMENDED = FindingType(
    "only_fit_recommended",
    Severity.INFO,
    "Use {label} for these data: it has adequate coverage on held-out rows{reference_note}.",
)
BEST_FIT_RECOMMENDED = FindingType(
    "best_fit_recommended",
    Severity.INFO,
    "Use {label} for these data: of the fits with adequate coverage, it predicts "
    "best{reference_note}.",
)
FASTEST_FIT_RECOMMENDED = FindingType(
    "fastest_fit_recommended",
    Severity.INFO,
    "Use {label} for these data: of the fits with adequate coverage, it predicts as well as any, "
    "by the fastest method{reference_note}.",
)


def compare(
    fits: Mapping[str, Any],
    x_test: Any = None,
    y_test: Any = None,
    prob: float = 0.9,
    reference: str | None = None,
) -> xr.Dataset:
    """Score each fit on held-out rows, and compare its uncertainty with a reference's.

    Args:
        fits: Any models, by name. In place of a model you may pass PyMC's draws of `pymc_model`.
            Or calibrations, which take no held-out rows.
        x_test: The held-out inputs, over (row, input).
        y_test: The held-out outputs, over (row, output) or a curve's frames, which are pooled.
        prob: The probability of the prediction intervals.
        reference: The name of the fit to compare the others with. By default, each fit is compared
            with the last exact fit of its own kind: ``GP(inference="nuts")`` for "auto" and "gp",
            and NUTS for a finite basis. If there is none, it is compared with the last exact fit.
            For calibrations it is the last one by ``method="smc"``, or else the last one.

    Returns:
        A Dataset over (fit, output), with its `verdict` in `attrs["verdict"]`.

        `rmse`, `width` and `crps` (the continuous ranked probability score) are relative to the
        held-out output's SD. With them come `coverage`, `log_score` (higher is better) and
        `converged`. From 30 rows, `edge_coverage` is that of the outermost tenth of the inputs,
        and `noisy_coverage` that of the quarter where the other rows show the largest errors.
        If all models are fits, there are also `terms`, `terms_kept` and the whole fit's
        `seconds`, and `pareto_k` if any is by Laplace or ADVI.

        With a reference: `prediction_sd_ratio` and `coefficient_sd_ratio` (means over rows and
        over all terms, where a pruned term counts as zero), `mean_shift` (the root mean square,
        in the reference's SDs) and `covariance_distance` (0 if equal, 1 for a zero covariance).
        The ratios measure each SD by the width of the `prob` interval, so that heavy tails
        compare fairly. `difference` says how a fit's model differs from the reference's, if it
        does; the coefficients are then not compared. `attrs["reference"]` names the reference.
        If there are two, it names the last, and `reference_fit` gives that of each fit.

        For calibrations, it is over (fit, input): `estimate`, `sd`, `lower`, `upper`, `mean_shift`
        and `sd_ratio`. Over (fit,) come `converged`, `runs`, `log_evidence` and, for the same data
        as the reference's, `log_bayes_factor`.
    """
    if (
        isinstance(fits, Mapping)
        and fits
        and all(isinstance(fit, InverseResult) for fit in fits.values())
    ):
        require(
            x_test is None and y_test is None, "Calibrations take no x_test or y_test. Omit them."
        )
        return compare_posteriors(fits, prob, reference)
    require(
        isinstance(fits, Mapping)
        and fits
        and all(isinstance(fit, Model | xr.DataTree) for fit in fits.values()),
        'fits must be a dict of models by name, such as {"rvm": bc.fit(x, y)}, or of calibrations.',
    )
    require(
        x_test is not None and y_test is not None,
        "Models are compared on held-out rows. Pass x_test and y_test.",
    )
    other_fits = [fit for fit in fits.values() if isinstance(fit, Fit)]
    models = {
        name: fit if isinstance(fit, Model) else fit_from_draws(fit, other_fits)
        for name, fit in fits.items()
    }
    require(
        reference is None or reference in fits,
        f"reference must be one of {format_list(fits)}; got {reference!r}.",
    )
    rows = score_models(models, x_test, y_test, prob)
    return compare_rows(models, rows, x_test, reference)


def summarise(comparison: xr.Dataset) -> pd.DataFrame:
    """Average a comparison over its outputs, or tabulate one of calibrations.

    Args:
        comparison: A result of `compare`.

    Returns:
        A row for each fit and a column for each score. `converged` is whether all outputs did.
        For calibrations, a row for each fit and input.
    """
    if "log_evidence" in comparison:
        return comparison.to_dataframe(["fit", "input"])
    means = comparison.drop_vars(["converged", *TEXT_VARIABLES], errors="ignore").mean("output")
    return means.assign(converged=comparison.converged.all("output")).to_dataframe()


def verdict(comparison: xr.Dataset) -> list[str]:
    """State how reliable each fit's intervals are.

    Args:
        comparison: A result of `compare`.

    Returns:
        A message for each finding, with the failed checks first.
    """
    return [str(finding) for finding in assess_comparison(comparison)]


def find_reference_fit(fits: Mapping[str, Model]) -> str | None:
    """Return the name of the last fit by exact inference, or None if there is none."""
    names = [name for name, fit in fits.items() if isinstance(fit, Fit) and fit.options.is_exact]
    return names[-1] if names else None


def match_references(models: Mapping[str, Model]) -> dict[str, str]:
    """Map each model's name to that of its default reference. Empty without an exact fit."""
    if (last_exact := find_reference_fit(models)) is None:
        return {}
    references = {}
    for name, model in models.items():
        same_kind = {key: other for key, other in models.items() if type(other) is type(model)}
        counterpart = find_reference_fit(same_kind)
        references[name] = last_exact if counterpart is None else counterpart
    return references


def get_exact_method_name(fit: Fit) -> str:
    """Return the name of the exact method for the kind of model that `fit` has."""
    return ExactGP.name if isinstance(fit, EnsembleFit) else NUTS.name


def get_references(comparison: xr.Dataset) -> dict[str, str]:
    """Map the name of each fit in `comparison` to that of its reference. Empty without one."""
    if "reference_fit" in comparison:
        return comparison["reference_fit"].to_series().to_dict()
    reference = comparison.attrs["reference"]
    return dict.fromkeys(map(str, comparison.fit.values), reference) if reference else {}


def score_models(models: Mapping[str, Model], x: Any, y: Any, prob: float) -> dict[str, xr.Dataset]:
    """Apply `score_rows` to each model. Unnamed columns of `y` follow the first model's order."""
    input_orders = {model.domain.names for model in models.values()}
    input_sets = {frozenset(names) for names in input_orders}
    require(
        isinstance(x, pd.DataFrame | xr.DataArray | dict) or len(input_orders) == len(input_sets),
        "The fits have their inputs in different orders, so an array is ambiguous as x_test. "
        "Pass a DataFrame with the inputs' names.",
    )
    layouts = {
        tuple((dim, frozenset(labels)) for dim, labels in model.axes.items())
        for model in models.values()
        if model.axes
    }
    require(len(layouts) <= 1, "The fits have different outputs. Compare fits of the same outputs.")
    first_model = next(iter(models.values()))
    if list(first_model.axes) == ["output"]:
        table = first_model.parse_inputs(x, "x_test")
        y = parse_observed_outputs(table, y, first_model.axes["output"], "y_test", allow_nan=True)
    return {name: score_rows(model, x, y, prob) for name, model in models.items()}


def compare_rows(
    fits: Mapping[str, Model], rows: Mapping[str, xr.Dataset], x: Any, reference: str | None = None
) -> xr.Dataset:
    """Build the result of `compare` from each fit's `score_rows` at `x`, or from its refits'."""
    scores = {}
    for name, row_scores in rows.items():
        coverages = compute_regional_coverage(row_scores, fits[name].parse_inputs(x))
        scores[name] = average_scores(row_scores).assign(coverages)
    comparison = build_comparison(fits, concatenate_fits(scores), concatenate_fits(rows), reference)
    return comparison.assign_attrs(verdict=" ".join(verdict(comparison)))


def build_comparison(
    models: Mapping[str, Model],
    scores: xr.Dataset,
    predicted: xr.Dataset,
    reference: str | None = None,
) -> xr.Dataset:
    """Add the diagnostics and the measures against `reference` to the models' scores.

    Args:
        models: The models by name.
        scores: Their scores, over (fit, output).
        predicted: Their predictions for the scored rows, over (fit, row, ...).
        reference: The name of the model to compare all others with. None selects
            `match_references`.

    Returns:
        The result of `compare`, without its verdict.
    """
    prob = predicted.attrs["prob"]
    comparison = scores.drop_attrs().assign(converged=xr.ones_like(scores.rmse, dtype=bool))
    if reference is None:
        references = match_references(models)
        reference = find_reference_fit(models)
    else:
        references = dict.fromkeys(models, reference)
    reference_names = np.array([*map(str, references.values())], dtype=object)
    if len(set(reference_names)) > 1:
        comparison["reference_fit"] = "fit", reference_names
    if references:
        widths = predicted.upper - predicted.lower
        for name in dict.fromkeys(reference_names):
            require(
                widths.sel(fit=name).any(),
                f"The intervals of the reference {name!r} have zero width.",
            )
        baseline = widths.sel(fit=reference_names).assign_coords(fit=widths.fit)
        ratios = (widths / baseline.where(baseline > 0)).broadcast_like(comparison.rmse)
        comparison["prediction_sd_ratio"] = ratios.mean(set(ratios.dims) - {"fit", "output"})
    fits = {name: model for name, model in models.items() if isinstance(model, Fit)}
    if len(fits) == len(models):
        reference_fits = {name: fits[key] for name, key in references.items()}
        details = concatenate_fits(
            {name: _describe_fit(fit, reference_fits.get(name), prob) for name, fit in fits.items()}
        )
        if details.pareto_k.isnull().all():
            details = details.drop_vars("pareto_k")
        comparison = comparison.assign(details)
    return comparison.assign_attrs(
        prob=prob,
        reference="" if reference is None else str(reference),
        rows=predicted.extrapolated.shape[-1],
    )


def collect_predictions(
    rows: Mapping[str, xr.Dataset], x: Table, has_time_steps: bool
) -> xr.Dataset:
    """Combine each fit's `score_rows` for the figures. `has_time_steps` adds a `step` to rows."""
    predicted = concatenate_fits(rows)
    if has_time_steps:
        predicted.coords["step"] = ("row", predicted["row"].values)
    observed = predicted["observed"].isel(fit=0, drop=True)
    predicted = predicted.drop_vars(ROW_SCORES)
    return predicted.assign(observed=observed).assign(x=create_input_array(x))


def concatenate_fits(results: Mapping[str, xr.Dataset]) -> xr.Dataset:
    """Concatenate `results` along `fit`, with the outputs in the order of the first."""
    names = pd.Index([*map(str, results)], name="fit", dtype=object)
    return xr.concat(list(results.values()), names, data_vars="all", join="left")


def compute_interval_sd(posterior: Posterior, prob: float) -> Array:
    """Compute, for each coefficient, the SD of the normal with the same `prob` interval."""
    return posterior.compute_half_widths(prob) / special.ndtri((1 + prob) / 2)


def assess_comparison(comparison: xr.Dataset) -> list[Finding]:
    """Return the failed held-out checks, then `assess_inference`, then the passed checks."""
    if "log_evidence" in comparison:
        return list(assess_posteriors(comparison))
    prob = comparison.attrs["prob"]
    held_out = [
        _assess_held_out(name, scores, prob) for name, scores in _split_by_fit(comparison).items()
    ]
    return [
        *(finding for finding in held_out if finding.severity > Severity.INFO),
        *assess_inference(comparison),
        *(finding for finding in held_out if finding.severity == Severity.INFO),
    ]


def assess_inference(comparison: xr.Dataset) -> list[Finding]:
    """Check convergence, and interval widths against the reference. Needs no held-out rows."""
    fits = _split_by_fit(comparison)
    findings: list[Finding] = []
    for name, scores in fits.items():
        findings += _assess_diagnostics(name, scores)
    for name, reference in get_references(comparison).items():
        if name == reference:
            continue
        scores = fits[name]
        if "difference" in scores and (difference := scores.difference.values[0]):
            findings.append(
                DIFFERENT_MODELS.create(
                    **_identify_fit(name),
                    reference=reference,
                    reference_label=format_method_name(reference),
                    difference=str(difference),
                    prediction_ratio=float(scores.prediction_sd_ratio.median()),
                )
            )
        elif scores.prediction_sd_ratio.any():  # a simulator has no intervals
            has_converged = bool(fits[reference].converged.all())
            findings.append(_assess_widths(name, scores, reference, has_converged))
    return findings


def recommend_fit(comparison: xr.Dataset, by_cost: Sequence[str]) -> Finding:
    """Recommend the first fit in `by_cost` with valid intervals and a CRPS near the lowest.

    Measured times are not used: they vary from run to run, and may include compilation.
    """
    prob = comparison.attrs["prob"]
    fits = _split_by_fit(comparison)
    crps = {name: float(scores.crps.mean()) for name, scores in fits.items()}
    valid_names = [
        name
        for name, scores in fits.items()
        if scores.converged.all() and not _is_undercovered(scores, prob)
    ]
    best = min(valid_names or crps, key=crps.__getitem__)
    if (rmse := fits[best].rmse.mean()) >= MAX_RELATIVE_RMSE:
        return NO_ACCURATE_FIT.create(**_identify_fit(best), error_percent=_round_percent(rmse))
    if not valid_names:
        return NO_VALID_INTERVALS.create(**_identify_fit(best))

    tied_names = [name for name in valid_names if crps[name] <= MAX_CRPS_RATIO * crps[best]]
    recommended = min(tied_names, key=by_cost.index)
    if len(fits) == 1:
        finding_type = ONLY_FIT_RECOMMENDED
    elif len(tied_names) == 1:
        finding_type = BEST_FIT_RECOMMENDED
    else:
        finding_type = FASTEST_FIT_RECOMMENDED
    reference = get_references(comparison).get(recommended, "")
    coefficient_fit = recommended
    reference_note = ""
    if (
        reference in valid_names
        and abs(fits[recommended].coefficient_sd_ratio.median() - 1) > 2 * RATIO_TOLERANCE
    ):
        coefficient_fit = reference
        reference_note = f"; take intervals of coefficients from {format_method_name(reference)}"
    return finding_type.create(
        **_identify_fit(recommended), coefficient_fit=coefficient_fit, reference_note=reference_note
    )


def _describe_fit(fit: Fit, reference: Fit | None, prob: float) -> xr.Dataset:
    """Build the variables of a comparison that only a `Fit` has, over (output,)."""
    ones = xr.ones_like(fit.noise_sd, dtype=int)
    diagnostics = fit.diagnostics or xr.Dataset()
    details = xr.Dataset(
        {
            "terms": len(fit.terms) * ones,
            "terms_kept": fit.kept.sum("term"),
            "seconds": fit.seconds * ones,
            "converged": diagnostics.get("converged", ones > 0),
            "pareto_k": diagnostics.get("pareto_k", np.nan * ones),
        }
    )
    if reference is None:
        return details

    measures = np.full((len(COEFFICIENT_MEASURES), len(fit.outputs)), np.nan)
    difference = _describe_difference(fit, reference)
    if not difference:
        references = dict(zip(reference.outputs, reference.posteriors, strict=True))
        for index, (output, posterior) in enumerate(zip(fit.outputs, fit.posteriors, strict=True)):
            measures[:, index] = _compare_coefficients(posterior, references[output], prob)
    for name, values in zip(COEFFICIENT_MEASURES, measures, strict=True):
        details[name] = "output", values
    details["difference"] = "output", np.full(len(fit.outputs), difference, dtype=object)
    return details


def _describe_difference(fit: Fit, reference: Fit) -> str:
    """Describe how the model of `fit` differs from that of `reference`. Empty if it does not."""
    if isinstance(fit, EnsembleFit) != isinstance(reference, EnsembleFit):
        terms = "the GP over all terms" if isinstance(fit, EnsembleFit) else "a finite one"
        return f"another basis ({terms}, whose exact counterpart is {get_exact_method_name(fit)})"
    if (fit.terms, fit.inputs) != (reference.terms, reference.inputs):
        detail = f"{len(fit.terms):,} terms against {len(reference.terms):,}"
        if _describe_basis(fit) != _describe_basis(reference):
            detail += f", {_describe_basis(fit)} against {_describe_basis(reference)}"
        return f"another basis ({detail})"
    if not np.array_equal(np.sort(fit.x, axis=0), np.sort(reference.x, axis=0)):
        return "other training rows"
    probe = reference.x[:BASIS_PROBE_ROW_COUNT]
    if not np.allclose(fit.basis.design(probe), reference.basis.design(probe)):
        return "another basis (its inputs are scaled differently)"
    if fit.noise.name != reference.noise.name:
        return "another noise model"
    has_other_transforms = uses_transforms(fit.options) != uses_transforms(reference.options)
    if isinstance(fit, EnsembleFit) and has_other_transforms:
        return "another value of transforms"
    return ""


def _describe_basis(fit: Fit) -> str:
    return f"degree {fit.basis.truncation.degree}" if isinstance(fit.basis, Legendre) else "custom"


def _compare_coefficients(
    posterior: Posterior, reference: Posterior, prob: float
) -> tuple[float, float, float]:
    """Compute the `COEFFICIENT_MEASURES` over the terms that are uncertain in `reference`."""
    interval_sd = compute_interval_sd(reference, prob)
    terms = np.flatnonzero(interval_sd > 0)
    if not len(terms):
        return np.nan, np.nan, np.nan
    covariance = _compute_covariance(posterior)[np.ix_(terms, terms)]
    reference_covariance = _compute_covariance(reference)[np.ix_(terms, terms)]
    sd = np.sqrt(np.diag(reference_covariance))
    mean_shift = np.sqrt(np.mean(((posterior.mean - reference.mean)[terms] / sd) ** 2))
    sd_ratio = float(np.mean(compute_interval_sd(posterior, prob)[terms] / interval_sd[terms]))
    scale = np.outer(sd, sd)
    distance = compute_covariance_distance(covariance / scale, reference_covariance / scale)
    return mean_shift, sd_ratio, distance


def _compute_covariance(posterior: Posterior) -> Array:
    """Compute the covariance. For least squares it is the classical one times dof / (dof - 2)."""
    return posterior.compute_covariance() / (1 - 2 / max(posterior.dof, 3))


def _split_by_fit(comparison: xr.Dataset) -> dict[str, xr.Dataset]:
    return {str(name): comparison.sel(fit=name) for name in comparison.fit.values}


def _identify_fit(name: str) -> dict[str, str]:
    return {"fit": name, "label": format_method_name(name)}


def _assess_diagnostics(name: str, scores: xr.Dataset) -> Iterator[Finding]:
    values = {**_identify_fit(name), "output_count": scores.sizes["output"]}
    if failed_count := int((~scores.converged).sum()):
        yield FIT_NOT_CONVERGED.create(**values, failed_count=failed_count)
    if "pareto_k" in scores and (failed_count := int((scores.pareto_k > MAX_PARETO_K).sum())):
        yield HIGH_PARETO_K.create(
            **values,
            failed_count=failed_count,
            pareto_k=float(scores.pareto_k.max()),
            max_pareto_k=MAX_PARETO_K,
        )


def _assess_widths(
    name: str, scores: xr.Dataset, reference: str, reference_converged: bool
) -> Finding:
    """Compare the widths of a fit's intervals with those of a reference of the same model."""
    baseline = "exact" if reference_converged else "the unconverged draws"
    ratios = {"prediction_ratio": _compute_median_ratio(scores.prediction_sd_ratio)}
    counts = {}
    coefficient_note = ""
    if "terms" in scores and scores.coefficient_sd_ratio.notnull().any():
        ratios["coefficient_ratio"] = _compute_median_ratio(scores.coefficient_sd_ratio)
        term_count = int(scores.terms[0])
        pruned_count = term_count - round(float(scores.terms_kept.median()))
        counts = {"term_count": term_count, "pruned_count": pruned_count}
        coefficient_note = _format_coefficient_note(scores, baseline, **counts)

    discrepant = [ratio for ratio in ratios.values() if not _is_near_one(ratio)]
    if not discrepant:
        finding_type = INTERVALS_AGREE
    elif min(discrepant) < 1:
        finding_type = INTERVALS_TOO_NARROW
    else:
        finding_type = INTERVALS_TOO_WIDE
    return finding_type.create(
        **_identify_fit(name),
        **ratios,
        **counts,
        reference=reference,
        reference_converged=reference_converged,
        prediction_width=_format_ratios(scores.prediction_sd_ratio, baseline),
        coefficient_note=coefficient_note,
    )


def _compute_log_ratios(ratios: xr.DataArray) -> Array:
    return np.log(np.maximum(ratios.dropna("output").values, MIN_WIDTH_RATIO))


def _compute_median_ratio(ratios: xr.DataArray) -> float:
    return float(np.exp(np.median(_compute_log_ratios(ratios))))


def _is_near_one(ratio: float) -> bool:
    return abs(ratio - 1) <= RATIO_TOLERANCE


def _format_coefficient_note(
    scores: xr.Dataset, baseline: str, term_count: int, pruned_count: int
) -> str:
    width = _format_ratios(scores.coefficient_sd_ratio, baseline)
    if not pruned_count:
        return f"; its coefficient intervals are {width}"
    scope = " for the median output" if scores.sizes["output"] > 1 else ""
    return (
        f". It prunes {pruned_count:,} of {term_count:,} terms{scope}, whose intervals have zero "
        f"width; counting those, its coefficient intervals are on average {width}"
    )


def _format_ratios(ratios: xr.DataArray, baseline: str) -> str:
    median = _compute_median_ratio(ratios)
    if _is_near_one(median):
        text = f"within {max(1, np.ceil(100 * abs(median - 1))):.0f}% of {baseline}"
    elif median > 1:
        text = f"{median:.1f} times too wide"
    else:
        text = f"{1 / median:.1f} times too narrow"
    log_ratios = _compute_log_ratios(ratios)
    if np.ptp(log_ratios) > 2 * RATIO_TOLERANCE:  # the median alone would hide these outputs
        min_ratio, max_ratio = np.exp([log_ratios.min(), log_ratios.max()])
        text += f" (from {min_ratio:.2f} to {max_ratio:.2f} times the width, by output)"
    return text


def _assess_held_out(name: str, scores: xr.Dataset, prob: float) -> Finding:
    """Report a fit's held-out scores, under the code of the worst check that it fails."""
    is_undercovered = _is_undercovered(scores, prob)
    region_coverages = {
        region: float(scores[region].mean())
        for region in REGIONS
        if region in scores and scores[region].notnull().all()
    }
    undercovered_regions = [
        region
        for region, coverage in region_coverages.items()
        if coverage < _compute_min_coverage(REGIONS[region], scores.attrs["rows"], prob)
    ]
    values = {
        **_identify_fit(name),
        **region_coverages,
        "error_percent": _round_percent(scores.rmse.mean()),
        "prob": float(prob),
        "coverage": float(scores.coverage.mean()),
        "is_undercovered": is_undercovered,
        "undercovered_regions": undercovered_regions,
        "coverage_note": ", so they are unreliable there" if is_undercovered else "",
        "region_note": _format_region_note(region_coverages, undercovered_regions),
    }
    if scores.rmse.mean() >= MAX_RELATIVE_RMSE:
        return INACCURATE_FIT.create(**values)
    if scores.rmse.max() >= MAX_RELATIVE_RMSE:
        return INACCURATE_OUTPUT.create(
            **values,
            output=scores.rmse.idxmax().item(),
            max_error_percent=_round_percent(scores.rmse.max()),
        )
    if is_undercovered:
        return UNDERCOVERAGE.create(**values)
    if undercovered_regions:
        return REGIONAL_UNDERCOVERAGE.create(**values)
    return HELD_OUT_SCORES.create(**values)


def _is_undercovered(scores: xr.Dataset, prob: float) -> bool:
    return float(scores.coverage.mean()) < prob - MAX_COVERAGE_DEFICIT


def _compute_min_coverage(region: Region, row_count: int, prob: float) -> float:
    """Compute the lowest acceptable coverage in `region`, allowing for its binomial error."""
    standard_error = np.sqrt(prob * (1 - prob) / (region.row_fraction * row_count))
    return prob - max(MAX_COVERAGE_DEFICIT, MAX_REGION_Z_SCORE * standard_error)


def _round_percent(error: xr.DataArray) -> float:
    """Convert `error` to a percentage with two significant digits."""
    return float(f"{100 * error:.2g}")


def _format_region_note(coverages: dict[str, float], undercovered_regions: list[str]) -> str:
    if not coverages:
        return ""
    clauses = [f"{value:.0%} {REGIONS[region].description}" for region, value in coverages.items()]
    note = f" They cover {' and '.join(clauses)}"
    if undercovered_regions:
        descriptions = [REGIONS[region].description for region in undercovered_regions]
        note += f": they are unreliable {' and '.join(descriptions)}"
    return f"{note}."
