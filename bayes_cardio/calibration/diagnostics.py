"""Findings on a calibration's convergence, extrapolation and identifiability."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from bayes_cardio._utils.arrays import Array
from bayes_cardio.calibration.forward_models import ForwardModel
from bayes_cardio.calibration.importance_sampling import (
    PosteriorSample,
    Validation,
)
from bayes_cardio.calibration.proposals import MULTIMODAL_R_HAT
from bayes_cardio.core.model import Domain
from bayes_cardio.errors import format_list
from bayes_cardio.findings import Finding, FindingType, Severity
from bayes_cardio.sampling.diagnostics import MAX_PARETO_K

# These thresholds are heuristics that were not fitted. Posterior SDs and means are in prior SDs.
MIN_MODE_MASS = 0.005  # to be reported
MAX_DETERMINED_SD = 0.5
MIN_UNINFORMED_SD = 0.85
MAX_UNINFORMED_SHIFT = 0.5
MAX_EXTRAPOLATED_FRACTION = 0.1  # of the posterior, outside a model's training range
MIN_LOADING = 0.25  # of an input, to be shown in a combination
MAX_COMBINATIONS = 4

_WEIGHTS_TEMPLATE = (
    "{reference} was evaluated at {checked_count:,} draws of the surrogate's posterior, whose "
    "importance weights have a relative effective sample size of {relative_ess:.0%} and a Pareto k "
    "of {pareto_k:.2f}{tail_note}"
)
SEVERAL_MODES = FindingType(
    "several_modes",
    Severity.ERROR,
    "Not converged: the chains do not mix (R-hat {r_hat:.2f}), and their modes could not be "
    "weighed, so the draws do not reflect their masses. Calibrate within bounds around each, and "
    'compare their log_evidence, or use method="smc".',
)
NO_EFFECTIVE_DRAWS = FindingType(
    "no_effective_draws",
    Severity.ERROR,
    "Not converged, so these draws are only a surrogate's: at almost all validation draws, the "
    "model failed or had a very large misfit. Check the noise SDs, or narrow the priors.",
)
SURROGATE_REJECTED = FindingType(
    "surrogate_rejected",
    Severity.ERROR,
    f"Not converged, so these draws are only a surrogate's: {_WEIGHTS_TEMPLATE}. {{remedy}}",
)
CHAINS_NOT_MIXED = FindingType(
    "chains_not_mixed",
    Severity.ERROR,
    "Not converged: the chains have an R-hat of {r_hat:.3f}, an effective sample size of {ess:.0f} "
    "and {divergent_share:.1%} divergences. Narrow the priors, or raise draws= in bc.calibrate.",
)
CONVERGED = FindingType(
    "converged",
    Severity.INFO,
    f"Converged{{after_runs}}: {_WEIGHTS_TEMPLATE}. They move those draws' means by up to "
    "{mean_shift:.2f} SD and their SDs by up to {sd_change:.0%}, with a sampling error of about "
    "{sampling_error:.2f} SD. {coverage_note}",
)
SMC_CONVERGED = FindingType(
    "converged",
    Severity.INFO,
    "Converged{after_runs}: sequential Monte Carlo sampled {reference} itself. Its independent "
    "populations agree, with an R-hat of {r_hat:.3f}.",
)
MODES_WEIGHED = FindingType(
    "modes_weighed",
    Severity.INFO,
    "The posterior has {count} modes, with masses of {percentages}, so its mean and SD describe it "
    "poorly. Another measurement may distinguish them.",
)
POSTERIOR_EXTRAPOLATED = FindingType(
    "posterior_extrapolated",
    Severity.WARNING,
    "Part of the posterior lies beyond the training range, in {inputs}. The model extrapolates "
    "there. Add runs, or calibrate the simulator itself.",
)
INPUTS_DETERMINED = FindingType(
    "inputs_determined",
    Severity.INFO,
    "The data determine these inputs (posterior SD over prior SD): {inputs}.",
)
INPUTS_INFORMED = FindingType(
    "inputs_informed",
    Severity.INFO,
    "The data partly inform these inputs (posterior SD over prior SD): {inputs}.",
)
INPUTS_UNINFORMED = FindingType(
    "inputs_uninformed", Severity.INFO, "These inputs stay near their priors: {inputs}."
)
COMBINATIONS_DETERMINED = FindingType(
    "combinations_determined",
    Severity.INFO,
    "The data determine these combinations better than the individual inputs, with each input in "
    "prior SDs: {combinations}.",
)


def assess_convergence(sample: PosteriorSample, forward_model: ForwardModel) -> Finding:
    """Report on the mixing of the chains and on the importance weights."""
    validation = sample.validation
    mixing = sample.mixing
    reference = "the model" if forward_model.is_surrogate else "the simulator"
    after_runs = "" if forward_model.is_surrogate else f" after {forward_model.run_count:,} runs"
    if validation and not validation.has_passed:
        if np.isinf(validation.weights.pareto_k):
            return NO_EFFECTIVE_DRAWS.create()
        remedy = "Raise runs= (--runs), with a checkpoint to resume from, or narrow the priors."
        if forward_model.is_surrogate:
            remedy = "Try to narrow the priors."
        return SURROGATE_REJECTED.create(
            reference=reference, remedy=remedy, **_describe_weights(validation)
        )
    if validation and mixing.r_hat > MULTIMODAL_R_HAT:
        return SEVERAL_MODES.create(r_hat=mixing.r_hat)
    if not mixing.has_passed:
        return CHAINS_NOT_MIXED.create(
            r_hat=mixing.r_hat, ess=mixing.ess, divergent_share=mixing.divergent_fraction
        )
    if validation is None:
        return SMC_CONVERGED.create(after_runs=after_runs, reference=reference, r_hat=mixing.r_hat)
    weights = validation.weights
    coverage_note = (
        "The result's weights come from the refitted surrogate, and reproduce those moments."
    )
    if validation.covers_all_draws:
        coverage_note = "The result is resampled from those draws alone."
    return CONVERGED.create(
        after_runs=after_runs,
        reference=reference,
        mean_shift=validation.mean_shift,
        sd_change=validation.sd_change,
        sampling_error=float(np.linalg.norm(weights.values - weights.values.mean())),
        coverage_note=coverage_note,
        **_describe_weights(validation),
    )


def assess_modes(sample: PosteriorSample) -> Iterator[Finding]:
    """Report the masses of the modes, if there are several."""
    masses = [mass for mass in sample.mode_masses if mass >= MIN_MODE_MASS]
    if len(masses) > 1:
        percentages = format_list(masses, format_item="{:.0%}".format)
        yield MODES_WEIGHED.create(count=len(masses), masses=masses, percentages=percentages)


def assess_extrapolation(domain: Domain, draws: pd.DataFrame) -> Iterator[Finding]:
    """Report the inputs whose posterior `draws` leave the model's training range."""
    fractions = domain.find_extrapolated_values(draws.to_numpy()).mean(axis=0)
    labels = [
        f"{name} ({fraction:.0%})"
        for name, fraction in zip(draws, fractions, strict=True)
        if fraction > MAX_EXTRAPOLATED_FRACTION
    ]
    if labels:
        yield POSTERIOR_EXTRAPOLATED.create(inputs=format_list(labels, 8, str))


def assess_identifiability(scores: Array, names: Sequence[str]) -> Iterator[Finding]:
    """Report what the data determine, from the posterior's `scores`, whose prior SDs are 1."""
    sd = scores.std(axis=0)
    is_uninformed = (sd > MIN_UNINFORMED_SD) & (abs(scores.mean(axis=0)) < MAX_UNINFORMED_SHIFT)
    groups = {
        INPUTS_DETERMINED: sd < MAX_DETERMINED_SD,
        INPUTS_INFORMED: (sd >= MAX_DETERMINED_SD) & ~is_uninformed,
    }
    for finding_type, is_member in groups.items():
        if labels := [f"{names[i]} ({sd[i]:.0%})" for i in sd.argsort() if is_member[i]]:
            yield finding_type.create(inputs=format_list(labels, 15, str))
    if is_uninformed.any():
        yield INPUTS_UNINFORMED.create(
            inputs=format_list(np.compress(is_uninformed, names), 15, str)
        )
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(scores.T)))
    combinations = [
        f"{_format_combination(axis, names)} ({np.sqrt(variance):.0%})"
        for variance, axis in zip(variances, axes.T, strict=True)
        if variance < MAX_DETERMINED_SD**2 and variance < np.square(axis * sd).sum() / 2
    ]
    if combinations:
        summary = "; ".join(combinations[:MAX_COMBINATIONS])
        yield COMBINATIONS_DETERMINED.create(combinations=summary)


def _describe_weights(validation: Validation) -> dict[str, object]:
    weights = validation.weights
    tail_note = ""
    if weights.is_reliable and weights.pareto_k >= MAX_PARETO_K:
        ratio = weights.values.max() * len(weights.values)
        tail_note = f" (harmless, since no weight is over {ratio:.1f} times their mean)"
    return {
        "checked_count": len(weights.values),
        "relative_ess": float(weights.relative_ess),
        "pareto_k": float(weights.pareto_k),
        "tail_note": tail_note,
    }


def _format_combination(axis: Array, names: Sequence[str]) -> str:
    order = np.argsort(-abs(axis))
    axis = axis * np.sign(axis[order[0]])
    indices = order[: max(2, np.count_nonzero(abs(axis) > MIN_LOADING))]
    terms = (f"{'+' if axis[i] > 0 else '−'} {abs(axis[i]):.2f} {names[i]}" for i in indices)
    return " ".join(terms).removeprefix("+ ")
