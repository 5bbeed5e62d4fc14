"""The report of scored fits: its verdict, summary, settings and sections."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from bayes_cardio.analysis.comparison import (
    TEXT_VARIABLES,
    assess_comparison,
    assess_inference,
    get_exact_method_name,
    get_references,
    recommend_fit,
    summarise,
)
from bayes_cardio.findings import Finding, FindingType, Severity
from bayes_cardio.report.formatting import format_fit_name, format_value
from bayes_cardio.report.plots import analysis as analysis_plots
from bayes_cardio.report.plots import errors as error_plots
from bayes_cardio.report.plots import find_varying_outputs
from bayes_cardio.report.plots import flow as flow_plots
from bayes_cardio.report.plots import posterior as posterior_plots
from bayes_cardio.report.publishing import Report, Section
from bayes_cardio.surrogates.basis.legendre import Legendre
from bayes_cardio.surrogates.result import Fit
from bayes_cardio.workflows.fits import ScoredFits

# The column in medians-against-exact.csv of each variable of `compare`.
REFERENCE_COLUMN_LABELS = {
    "prediction_sd_ratio": "prediction SD / exact",
    "coefficient_sd_ratio": "coefficient SD / exact",
    "mean_shift": "shift of means, in SDs",
    "covariance_distance": "covariance distance",
}
REFERENCE_DESCRIPTIONS = {  # by the name of the exact method
    "nuts": "It samples the hierarchical model, and so integrates over the uncertainty in which "
    "terms are relevant. On a finite basis, OLS, the RVM and the GP give their intervals in closed "
    "form, and Laplace and ADVI by a normal approximation.",
    "gp-nuts": "It samples the hyperparameters of the GP over all terms by NUTS. The GP and auto "
    "take a few draws of them from one short chain, or with many rows their mode.",
}

# Heuristics that were not fitted.
MAX_DIAGNOSTIC_ROWS = 5000  # bounds the memory of figures that hold every draw at every row
MAX_OUTPUT_ERROR_RATIO = 1.5  # to the mean over outputs; above it, the worst output is named
MIN_HELD_OUT_SD_RATIO = 0.5  # to the training SD; below it, the error is given relative to both

SINGLE_RUN = FindingType(
    "fits_describe_single_run",
    Severity.INFO,
    "These fits describe this run's boundary conditions, not the vessel alone. For a model that "
    "runs under new conditions, use the command bayes-cardio flow condense.",
)
NO_HELD_OUT_ROWS = FindingType(
    "no_held_out_rows",
    Severity.INFO,
    "The directory has no held-out rows, so the error and coverage of the fits are unknown: "
    "scores on the training rows are optimistic. Pass a table to bayes-cardio report with --test.",
)
NO_EXACT_REFERENCE = FindingType(
    "no_exact_reference",
    Severity.INFO,
    "To compare the intervals of {fits} with those of exact inference, add {method} to the "
    "methods.",
)
FIT_NOTES = FindingType("fit_notes", Severity.INFO, "{method}: {notes}")
UNEVEN_OUTPUT_ERRORS = FindingType(
    "uneven_output_errors",
    Severity.INFO,
    "Those are means over outputs. The largest error of {method} is {percent}%, on output "
    "{output}.",
)
HELD_OUT_VARIANCE_LOW = FindingType(
    "held_out_variance_low",
    Severity.INFO,
    "The SD of the held-out rows is only {sd_ratio:.0%} of that of the training rows. Relative to "
    "the training SD, the error of {method} is {percent}%.",
)


def build_fits_report(scored: ScoredFits) -> Report:
    """Build the page of `scored`, with the sections that apply to it."""
    candidates = [
        _build_quality_section(scored),
        _build_coverage_section(scored),
        _build_reference_section(scored),
        _build_diagnostics_section(scored),
        _build_sensitivity_section(scored),
        _build_coefficients_section(scored),
        _build_run_section(scored),
    ]
    sections = [section for section in candidates if section is not None]
    # As text, so that the page keeps the recommendation first and does not sort by severity.
    verdict = [str(finding) for finding in build_verdict(scored)]
    title = scored.metadata.title
    return Report(title, verdict, sections, _collect_settings(scored), build_summary(scored))


def build_verdict(scored: ScoredFits) -> list[Finding]:
    """List the recommended fit, the checks of accuracy and coverage, and their caveats."""
    comparison = scored.comparison
    if not scored.is_held_out:
        return [NO_HELD_OUT_ROWS.create(), *assess_inference(comparison)]
    names_by_cost = sorted(scored.fits, key=lambda name: scored.fits[name].options.cost_rank)
    verdict = [
        recommend_fit(comparison, names_by_cost),
        *assess_comparison(comparison),
        *_iterate_caveats(scored),
    ]
    for name, fit in scored.fits.items():
        if fit.notes:
            notes = " ".join(fit.notes)
            verdict.append(FIT_NOTES.create(method=format_fit_name(name), notes=notes))
    verdict += _list_missing_references(scored.fits)
    if scored.study:
        verdict.append(SINGLE_RUN.create())
    return verdict


def build_summary(scored: ScoredFits) -> pd.DataFrame:
    """Tabulate the mean scores over outputs, a row for each fit."""
    means = summarise(scored.comparison)
    prob = scored.comparison.attrs["prob"]
    prefix = "" if scored.is_held_out else "training "
    table = pd.DataFrame(
        {
            f"{prefix}error, % of SD": 100 * means["rmse"],
            f"{prefix}coverage of {100 * prob:g}%": 100 * means["coverage"],
            "width, % of SD": 100 * means["width"],
            f"{prefix}CRPS, % of SD": 100 * means["crps"],
            f"{prefix}log score": means["log_score"],
            "terms kept": means["terms_kept"],
            "seconds": means["seconds"],
        }
    )
    return table.rename(index=format_fit_name)


def _list_missing_references(fits: dict[str, Fit]) -> list[Finding]:
    """Name the exact method for each kind of model that has no exact fit."""
    names_by_method: dict[str, list[str]] = {}
    for name, fit in fits.items():
        names_by_method.setdefault(get_exact_method_name(fit), []).append(name)
    return [
        NO_EXACT_REFERENCE.create(method=method, fits=", ".join(map(format_fit_name, names)))
        for method, names in names_by_method.items()
        if not any(fits[name].options.is_exact for name in names)
    ]


def _iterate_caveats(scored: ScoredFits) -> Iterator[Finding]:
    """Yield the ways in which the mean error of the most accurate fit may mislead."""
    rmse = scored.comparison["rmse"]
    best_name = rmse.mean("output").to_series().idxmin()
    method = format_fit_name(best_name)
    errors = rmse.sel(fit=best_name).to_series()
    if errors.max() > MAX_OUTPUT_ERROR_RATIO * errors.mean():
        yield UNEVEN_OUTPUT_ERRORS.create(
            method=method, percent=format_value(100 * errors.max()), output=str(errors.idxmax())
        )

    fit = scored.fits[best_name]
    training_sds = pd.DataFrame(fit.y, columns=fit.outputs).std(ddof=0)[find_varying_outputs(fit)]
    sd_ratios = (scored.predicted["observed"].std("row").to_series() / training_sds).dropna()
    if len(sd_ratios) and 0 < sd_ratios.median() < MIN_HELD_OUT_SD_RATIO:
        yield HELD_OUT_VARIANCE_LOW.create(
            sd_ratio=float(sd_ratios.median()),
            method=method,
            percent=format_value(100 * (errors * sd_ratios).mean()),
        )


def _collect_settings(scored: ScoredFits) -> dict[str, object]:
    """Collect the settings that reproduce the fits."""
    first_fit = next(iter(scored.fits.values()))
    settings: dict[str, object] = {
        **scored.metadata.settings,
        "Training rows": len(first_fit.x),
        "Inputs": first_fit.inputs,
        "Outputs": first_fit.outputs,
    }
    for name, fit in scored.fits.items():
        basis = type(fit.basis).__name__
        if isinstance(fit.basis, Legendre):
            basis = str(fit.basis.truncation)
        settings[f"Fit {name}"] = (
            f"{fit.options!r}; {basis}, {len(fit.terms):,} terms; {fit.noise.label} noise; "
            f"seed {fit.seed}. {' '.join(fit.notes)}"
        ).strip()
    return settings


def _build_quality_section(scored: ScoredFits) -> Section:
    predicted = scored.predicted
    text = (
        f"Scores are {scored.scored_on}. Error (RMSE), interval width and the continuous ranked "
        "probability score (CRPS) are relative to each output's SD over those rows. Lower is "
        "better, except for the log score."
    )
    extrapolated_count = int(predicted["extrapolated"].any("fit").sum())
    if scored.is_held_out and extrapolated_count:
        text += f" {extrapolated_count:,} of the rows lie outside the training range."
    figures = {"Scores by output": error_plots.plot_scores(scored.comparison)}
    if scored.study is None:
        text = "\n\n".join([" ".join(scored.metadata.notes), text])
        figures["Predictions"] = error_plots.plot_parity(predicted)
    else:
        figures["Predictions"] = error_plots.plot_predictions(predicted)
        figures["Reconstructed loops"] = flow_plots.plot_reconstructed_loops(scored.study)
    heading = "Comparison" if scored.is_held_out else "Comparison on training rows"
    return Section("Fit quality", text, {heading: _convert_to_table(scored.comparison)}, figures)


def _build_coverage_section(scored: ScoredFits) -> Section | None:
    if not scored.is_held_out:
        return None
    predicted = scored.predicted
    prob = predicted.attrs["prob"]
    row_count = predicted.sizes["row"]
    standard_error = np.sqrt(prob * (1 - prob) / row_count)
    text = (
        f"A {prob:.0%} predictive interval should contain {prob:.0%} of the observations. With "
        f"{row_count:,} rows, one output's coverage has a standard error of about "
        f"{100 * standard_error:.1f} percentage points, and more where errors are correlated."
    )
    figures = {
        "Calibration curve": error_plots.plot_calibration(predicted),
        "Errors within their bands": error_plots.plot_residuals(predicted),
    }
    if "x" in predicted:  # absent from the files of formats 1 and 2
        figures["Errors by input"] = error_plots.plot_residuals_by_input(predicted)
    if loo_fits := [fit for fit in scored.fits.values() if _has_loo_pit(fit)]:
        fit = max(loo_fits, key=lambda fit: fit.options.is_exact)
        figures[f"LOO-PIT of {format_fit_name(fit.method)}"] = posterior_plots.plot_loo_pit(fit)
    return Section("Coverage", text, figures=figures)


def _has_loo_pit(fit: Fit) -> bool:
    if fit.options.is_empirical_bayes or fit.noise.is_temporal:
        return False
    return len(fit.x) <= MAX_DIAGNOSTIC_ROWS and bool(find_varying_outputs(fit).any())


def _build_reference_section(scored: ScoredFits) -> Section | None:
    references = get_references(scored.comparison)
    names_by_reference: dict[str, list[str]] = {}
    for name, reference in references.items():
        if name != reference:
            names_by_reference.setdefault(reference, []).append(name)
    if not names_by_reference:
        return None

    paragraphs = [
        "A ratio below 1 is narrower than exact. The covariance distance is 0 for equal matrices, "
        f"and 1 for no uncertainty at all. Predictions are those scored {scored.scored_on}."
    ]
    figures = {"Uncertainty": posterior_plots.plot_uncertainty(scored.fits, scored.predicted)}
    for reference, names in names_by_reference.items():
        label = format_fit_name(reference)
        exact_fit = scored.fits[reference]
        text = f"{label} is the reference for {', '.join(map(format_fit_name, names))}. "
        text += REFERENCE_DESCRIPTIONS[get_exact_method_name(exact_fit)]
        if not exact_fit.converged:
            text += f" {label} did not converge, so this comparison is not against exact inference."
        paragraphs.append(text)
        heading = "Covariance" if len(names_by_reference) == 1 else f"Covariance against {label}"
        fits = {name: scored.fits[name] for name in [*names, reference]}
        figures[heading] = posterior_plots.plot_covariance(fits, _select_median_output(scored))

    approximations = scored.comparison.drop_sel(fit=list(set(references.values())))
    table = approximations[list(REFERENCE_COLUMN_LABELS)].to_dataframe()
    table = table.groupby("fit", sort=False).median()
    table = table.rename(columns=REFERENCE_COLUMN_LABELS, index=format_fit_name)
    tables = {"Medians against exact": table}
    return Section("Closed form against exact", "\n\n".join(paragraphs), tables, figures)


def _build_diagnostics_section(scored: ScoredFits) -> Section | None:
    paragraphs = []
    tables = {}
    figures = {}
    for name, fit in scored.fits.items():
        if fit.diagnostics is None:
            continue
        label = format_fit_name(name)
        paragraphs.append(fit.convergence if name == fit.method else f"{name}: {fit.convergence}")
        tables[f"Diagnostics of {label}"] = _convert_to_table(fit.diagnostics)
        for heading, figure in _plot_sampler_checks(fit).items():
            figures[f"{heading} of {label}"] = figure
    if not paragraphs:
        return None
    return Section("Sampler diagnostics", "\n\n".join(paragraphs), tables, figures)


def _plot_sampler_checks(fit: Fit) -> dict[str, Figure]:
    if not fit.options.is_exact:
        return {}
    figures = {"Convergence": posterior_plots.plot_diagnostics(fit)}
    posterior = fit.sampled(0)
    if "energy" in posterior.statistics:
        figures["Ranks and energy"] = posterior_plots.plot_chains(fit)
    if posterior.log_priors and len(fit.x) <= MAX_DIAGNOSTIC_ROWS:
        figures["Prior sensitivity"] = posterior_plots.plot_prior_sensitivity(fit)
    return figures


def _build_sensitivity_section(scored: ScoredFits) -> Section:
    indices, findings = scored.sensitivity
    messages = [str(finding) for finding in findings]
    if not indices:
        return Section("Sensitivity", "\n\n".join(messages))
    distributions = dict.fromkeys(result.attrs["distribution"] for result in indices.values())
    paragraphs = [
        "A first-order Sobol index is the fraction of an output's variance that one input explains "
        "alone. A total index includes its interactions. Both are the surrogate's, so check its "
        "error first.",
        *(f"The inputs are {distribution}." for distribution in distributions),
        *messages,
    ]
    joined = xr.concat(indices.values(), pd.Index(indices, name="fit", dtype=object), join="outer")
    index_names = [name for name in joined if "input" in joined[name].dims]
    tables = {
        "Sobol indices": _convert_to_table(joined[index_names]).dropna(),
        "Output mean and variance": _convert_to_table(joined.drop_dims("input")).dropna(),
    }
    figures = {"Sobol indices": analysis_plots.plot_sobol(indices)}
    return Section("Sensitivity", "\n\n".join(paragraphs), tables, figures)


def _build_coefficients_section(scored: ScoredFits) -> Section:
    output = _select_median_output(scored)
    figures = {
        "Coefficient sizes": posterior_plots.plot_coefficient_sizes(scored.fits),
        "Largest coefficients": posterior_plots.plot_coefficients(scored.fits, output),
    }
    text = ""
    if any(isinstance(fit.basis, Legendre) for fit in scored.fits.values()):
        text = (
            "In the polynomial chaos expansion, P2(a) is the polynomial of degree 2 that is "
            "orthonormal for the distribution of input a: Legendre's for a uniform one. C(a=b) "
            "contrasts category b with those listed before it."
        )
    return Section("Coefficients", text, figures=figures)


def _build_run_section(scored: ScoredFits) -> Section | None:
    if scored.study is None:
        return None
    figures = {
        "Histories": flow_plots.plot_histories(scored.study),
        "Pressure-flow loops": flow_plots.plot_loops(scored.study),
    }
    return Section("The run", " ".join(scored.metadata.notes), figures=figures)


def _select_median_output(scored: ScoredFits) -> str:
    """Return the output with the median error, among those that vary if any does."""
    fit = next(iter(scored.fits.values()))
    errors = scored.comparison["rmse"].mean("fit").sel(output=list(fit.outputs)).to_series()
    is_varying = find_varying_outputs(fit)
    if is_varying.any():
        errors = errors[is_varying]
    return str(errors.sort_values().index[len(errors) // 2])


def _convert_to_table(dataset: xr.Dataset) -> pd.DataFrame:
    dims = [dim for dim in ("fit", "output", "input") if dim in dataset.dims]
    return dataset.drop_vars(TEXT_VARIABLES, errors="ignore").to_dataframe(dims)
