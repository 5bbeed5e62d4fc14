"""Whether the model matches the data, and what the noise model does to the estimates."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from bayes_cardio._utils.arrays import Array
from bayes_cardio.calibration.adaptive_design import AdaptiveDesign
from bayes_cardio.calibration.compiled import STUDENT_DOF
from bayes_cardio.calibration.forward_models import Outputs
from bayes_cardio.calibration.importance_sampling import PosteriorSample
from bayes_cardio.calibration.likelihood import Likelihood
from bayes_cardio.calibration.noise import INDEPENDENT
from bayes_cardio.calibration.noise_selection import Candidate, replace_noise_models
from bayes_cardio.errors import format_list
from bayes_cardio.findings import Finding, FindingType, Severity

# These constants are heuristics that were not fitted.
MIN_P_VALUE = 1e-3
CHECKED_DRAW_COUNT = 200
# The SD of correlated errors over that of the white noise, beyond which they are a discrepancy of
# the model: if they are smooth, or else if the noise SD was passed.
MAX_SMOOTH_ERROR_RATIO = 1.0
MAX_UNDECLARED_ERROR_RATIO = 2.0

NOISE_INFERRED = FindingType(
    "noise_inferred",
    Severity.INFO,
    "The best run has an RMS residual of {rmse:.3g} in {outputs}. The noise SD was inferred, so it "
    "absorbs any model discrepancy that looks like noise.",
)
DATA_MISMATCH = FindingType(
    "data_mismatch",
    Severity.ERROR,
    "The model cannot match the data within these priors: its best run has a residual of "
    "{residual:.1f} noise SDs in {output} (χ² = {misfit:,.0f} for {value_count} values). Check the "
    "values, their units and their SDs. The posterior is only a compromise.",
)
PRIOR_CONFLICT = FindingType(
    "prior_conflict",
    Severity.ERROR,
    "The model matches the data only in the tails of the priors: {input} lies {score:.1f} prior "
    "SDs from its median. Check the units, or widen the priors.",
)
MODEL_DISCREPANCY = FindingType(
    "model_discrepancy",
    Severity.WARNING,
    "The model misses {output} systematically: the residuals have a correlated part of SD "
    "{correlated_sd:.3g}, beside noise of SD {noise_sd:.3g}. The intervals allow for it. Look at "
    "the residuals for what the model lacks.",
)
RESIDUALS_AUTOCORRELATED = FindingType(
    "residuals_autocorrelated",
    Severity.WARNING,
    "The posterior predictive check fails: the whitened residuals of {output} have a lag-1 "
    "autocorrelation of {autocorrelation:.2f}, so the model or its noise model is wrong, and the "
    "intervals may be too narrow.{remedy}",
)
RESIDUALS_OUTLYING = FindingType(
    "residuals_outlying",
    Severity.WARNING,
    "The posterior predictive check fails: the whitened residual in {output} is {residual:.1f} "
    'SDs. Check that value, or pass noise="student".',
)
DATA_MATCH = FindingType(
    "data_match",
    Severity.INFO,
    "The model matches the data: it passes the posterior predictive checks, and the largest "
    "residual of its best run is {residual:.1f} noise SDs, in {output}.",
)
NOISE_SELECTED = FindingType(
    "noise_selected",
    Severity.INFO,
    "The evidence selected the noise model: {selections}. No noise model recovers a discrepancy "
    "that mimics a change of the inputs.",
)
NOISE_EFFECT = FindingType(
    "noise_effect",
    Severity.INFO,
    "Independent normal noise would move {input} the most: to about {independent:.4g} from "
    "{estimate:.4g}, or {shift:.1f} posterior SDs. Its intervals would be about {width_ratio:.2g} "
    "times as wide, and its log evidence lower by {log_bayes_factor:.0f}.",
)
SIMULATOR_RANDOM = FindingType(
    "simulator_random",
    Severity.INFO,
    "The simulator is random: runs at the same inputs have an SD of {sd:.3g} in {output}. That "
    "randomness is counted, beside the noise.",
)


def compute_misfit(design: AdaptiveDesign, point: Array, outputs: Outputs) -> tuple[float, int]:
    """Return one run's chi-squared over the values whose noise SD is known, and their number."""
    scores = _compute_residual_scores(design, point[None], outputs)[0]
    observations = design.likelihood.observations
    blocks = [
        scores[observations.value_slices[name]]
        for name, output in observations.outputs.items()
        if output.noise_sd is not None
    ]
    return float(sum(block @ block for block in blocks)), sum(map(len, blocks))


def assess_agreement(
    design: AdaptiveDesign, sample: PosteriorSample, best_point: Array, best_outputs: Outputs
) -> list[Finding]:
    """Test the most probable run and the posterior predictive distribution against the data.

    For a correct linear model, that run's misfit and squared scores sum to a chi-squared variable
    with a degree of freedom for each observed value.
    """
    labels = design.likelihood.observations.labels
    residuals = abs(_compute_residuals(design, best_point[None], best_outputs)[1][0])
    largest = {"output": labels[residuals.argmax()], "residual": float(residuals.max())}
    misfit, value_count = compute_misfit(design, best_point, best_outputs)
    if value_count and special.chdtrc(value_count, misfit) < MIN_P_VALUE:
        return [DATA_MISMATCH.create(misfit=misfit, value_count=value_count, **largest)]

    findings = []
    scores = abs(best_point[: len(design.priors.names)])
    p_values = [special.chdtrc(len(scores), scores @ scores)]
    if value_count == len(labels):
        p_values.append(special.chdtrc(value_count, misfit + scores @ scores))
    if min(p_values) < MIN_P_VALUE:
        name = design.priors.names[scores.argmax()]
        findings.append(PRIOR_CONFLICT.create(input=name, score=float(scores.max())))
    findings += [*_assess_discrepancy(design, sample)] or _assess_predictive(design, sample)
    return findings or [DATA_MATCH.create(**largest)]


def describe_noise(
    design: AdaptiveDesign, sample: PosteriorSample, best_point: Array, best_outputs: Outputs
) -> Iterator[Finding]:
    """Report what was inferred of the noise and selected for it, and any randomness."""
    likelihood = design.likelihood
    observations = likelihood.observations
    if inferred := [name for name, item in observations.outputs.items() if item.noise_sd is None]:
        raw = _compute_residuals(design, best_point[None], best_outputs)[0][0]
        groups = [[name] for name in inferred if name not in observations.pooled_outputs]
        for names in filter(None, [*groups, observations.pooled_outputs]):
            residuals = np.hstack([raw[observations.value_slices[name]] for name in names])
            rmse = float(np.sqrt(np.mean(residuals**2)))
            yield NOISE_INFERRED.create(rmse=rmse, outputs=format_list(names, 5, str))
    if selected := observations.selectable_outputs:
        models = {name: str(likelihood.noise_models[name]) for name in selected}
        selections = "; ".join(f"for {name}, {model}" for name, model in models.items())
        yield NOISE_SELECTED.create(selections=selections, models=models)
    if any(likelihood.noise_models[name] != INDEPENDENT for name in selected):
        yield _compare_with_independent(design, sample, best_point)
    if design.has_randomness:
        sds = np.sqrt(np.square(design.replicate_errors).mean(axis=0))
        by_output = {name: sds[frames].mean() for name, frames in observations.frame_slices.items()}
        name = max(by_output, key=lambda key: by_output[key] / likelihood.output_sds[key])
        yield SIMULATOR_RANDOM.create(output=name, sd=float(by_output[name]))


def _compare_with_independent(
    design: AdaptiveDesign, sample: PosteriorSample, best_point: Array
) -> Finding:
    """Approximate the posterior under independent noise by Laplace's method, on the local GP."""
    density = design.build_density()
    selected = Candidate(density, density.find_modes(best_point[None])[0])
    names = design.likelihood.observations.selectable_outputs
    independent = replace_noise_models(selected, dict.fromkeys(names, INDEPENDENT)).mode
    inputs = slice(len(design.priors.names))
    scores = np.concatenate(sample.points)[:, inputs]
    median = np.median(scores, axis=0)
    shifts = abs(independent.point[inputs] - median) / scores.std(axis=0)
    name = design.priors.names[shifts.argmax()]
    values = design.priors.convert_to_inputs(np.array([independent.point[inputs], median]))[name]
    width_ratios = np.sqrt(independent.covariance.diagonal()[inputs]) / scores.std(axis=0)
    return NOISE_EFFECT.create(
        input=name,
        independent=float(values[0]),
        estimate=float(values[1]),
        shift=float(shifts.max()),
        width_ratio=float(np.median(width_ratios)),
        log_bayes_factor=float(selected.mode.log_mass - independent.log_mass),
    )


def _compute_residuals(
    design: AdaptiveDesign, points: Array, outputs: Outputs
) -> tuple[Array, Array]:
    noise_scores = points[:, len(design.priors.names) :]
    error = outputs.get_error(design.error)
    return design.likelihood.compute_residuals(outputs.frames, noise_scores, error)[:2]


def _compute_residual_scores(design: AdaptiveDesign, points: Array, outputs: Outputs) -> Array:
    """Compute residuals that are independent standard normal if the likelihood is right."""
    whitened = _compute_residuals(design, points, outputs)[1]
    is_student = design.likelihood.terms.is_student > 0
    tails = special.stdtr(STUDENT_DOF, -abs(whitened[:, is_student]))
    whitened[:, is_student] = np.copysign(special.ndtri(tails), whitened[:, is_student])
    return whitened


def _get_posterior_medians(likelihood: Likelihood, points: Array, name: str) -> dict[str, float]:
    """Return the posterior median of each of an output's noise parameters, by kind."""
    scores = np.median(points, axis=(0, 1))[points.shape[2] - len(likelihood.parameters) :]
    return {
        parameter.kind: parameter.convert_scores(score[None]).item()
        for parameter, score in zip(likelihood.parameters, scores, strict=True)
        if parameter.output == name
    }


def _assess_discrepancy(design: AdaptiveDesign, sample: PosteriorSample) -> Iterator[Finding]:
    """Report correlated errors that the measurement noise cannot explain."""
    likelihood = design.likelihood
    for name, output in likelihood.observations.outputs.items():
        model = likelihood.noise_models[name]
        if not model.kernel or (output.noise_sd is None and not model.is_smooth):
            continue
        medians = _get_posterior_medians(likelihood, sample.points, name)
        noise_sd = medians["noise_sd"] if output.noise_sd is None else np.mean(output.noise_sd)
        max_ratio = MAX_SMOOTH_ERROR_RATIO if model.is_smooth else MAX_UNDECLARED_ERROR_RATIO
        if medians["correlated_sd"] > max_ratio * noise_sd:
            yield MODEL_DISCREPANCY.create(
                output=name, correlated_sd=medians["correlated_sd"], noise_sd=float(noise_sd)
            )


def _assess_predictive(design: AdaptiveDesign, sample: PosteriorSample) -> Iterator[Finding]:
    """Test each draw's whitened residuals against a replicate's, whose distribution is known."""
    observations = design.likelihood.observations
    points = np.concatenate(sample.points)
    rows = np.linspace(0, len(points) - 1, CHECKED_DRAW_COUNT).astype(int)
    scores = _compute_residual_scores(design, points[rows], sample.outputs.select_rows(rows))
    scores = np.nan_to_num(scores)
    curves = [name for name, output in observations.outputs.items() if np.ptp(output.time)]
    for name in curves:
        block = scores[:, observations.value_slices[name]]
        # The statistic is not normalised, so residuals far below the noise never fail.
        products = (block[:, 1:] * block[:, :-1]).sum(axis=1)
        p_value = special.ndtr(-products / np.sqrt(block.shape[1] - 1)).mean()
        if p_value < MIN_P_VALUE / len(curves):
            has_kernel = design.likelihood.noise_models[name].kernel
            yield RESIDUALS_AUTOCORRELATED.create(
                output=name,
                autocorrelation=float(products.sum() / np.square(block).sum()),
                remedy="" if has_kernel else ' Pass noise="correlated".',
            )
    if (scores.shape[1] * 2 * special.ndtr(-abs(scores).max(axis=1))).mean() < MIN_P_VALUE:
        magnitudes = abs(scores).mean(axis=0)
        label = observations.labels[magnitudes.argmax()]
        yield RESIDUALS_OUTLYING.create(output=label, residual=float(magnitudes.max()))
