"""`calibrate`: the posterior of a model's inputs, given measurements of its outputs."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, Literal

import numpy as np

from bayes_cardio._utils.parallel import limit_blas_threads, propagate_interrupts, show_progress
from bayes_cardio._utils.random_streams import Stream, create_rng
from bayes_cardio.analysis.inputs import resolve_marginals
from bayes_cardio.calibration import diagnostics, model_checks
from bayes_cardio.calibration.adaptive_design import AdaptiveDesign
from bayes_cardio.calibration.forward_models import (
    SimulatorForwardModel,
    SurrogateForwardModel,
)
from bayes_cardio.calibration.importance_sampling import PosteriorSample
from bayes_cardio.calibration.inference_data import build_groups
from bayes_cardio.calibration.noise import check_noise_names
from bayes_cardio.calibration.priors import Priors
from bayes_cardio.calibration.result import Calibration
from bayes_cardio.calibration.rounds import ROUND_DRAW_COUNT, VALIDATION_DRAW_COUNT
from bayes_cardio.calibration.smc_method import sample_by_smc
from bayes_cardio.calibration.surrogate_method import sample_by_surrogate
from bayes_cardio.core.labels import CHAIN_COUNT, check_array_size
from bayes_cardio.distributions.marginals import Inputs
from bayes_cardio.errors import check_integer, format_list, require, warn
from bayes_cardio.findings import Finding, Severity, record_findings, sort_findings
from bayes_cardio.io.files import FilePath
from bayes_cardio.simulators.runner import Runner, RunOptions
from bayes_cardio.simulators.simulator import Simulator, as_model

DEFAULT_RUN_COUNTS = {"surrogate": 2000, "smc": 5_000_000}  # by method

# The other constants are heuristics that were not fitted.
PRIOR_RUNS_PER_INPUT = 8
PRIOR_RUN_BOUNDS = (48, 400)
ROUND_RUNS_PER_INPUT = 5
ROUND_RUN_BOUNDS = (40, 200)
SURROGATE_RUN_FACTOR = 4  # a fitted model is evaluated at this multiple of a simulator's rows
MAX_SURROGATE_ROUNDS = 8


def calibrate(
    model: Any,
    observed: Any,
    noise_sd: Any = None,
    inputs: Inputs = None,
    *,
    noise: str | Mapping[str, str] = "auto",
    noise_covariance: Any = None,
    method: Literal["surrogate", "smc"] = "surrogate",
    runs: int | None = None,
    draws: int = 1000,
    checkpoint: FilePath | None = None,
    workers: int | None = None,
    timeout: float | None = None,
    allow_stale: bool = False,
    seed: int = 0,
    progress: bool | None = None,
) -> Calibration:
    """Infer the posterior of a model's inputs from measurements of its outputs.

    NUTS samples a local Gaussian process surrogate that is refined where the posterior lies.
    Importance weights from the model itself then validate and correct the draws.

    Args:
        model: A simulator; or a fit, an emulator or a vessel under conditions, whose own error is
            then added to the noise.
        observed: A dict by output name, or an array in the outputs' order, in the model's units.
            A curve is an array over its frames, or a Series over any times. Repeated readings are
            a list of numbers, or an array over (recording, frame). NaN marks a value that was not
            measured.
        noise_sd: The SD of the independent noise: one number, or the same layout as `observed`, in
            the same units. It is the scale for "student", and the SD of the logarithm for
            "lognormal". Where it is None, each curve's is inferred, and one for all single numbers.
        inputs: The priors, as for `fit`; a number fixes an input. A fitted model's own
            distributions are the default.
        noise: "independent", "correlated" (in time), "student", "lognormal", "auto", or a dict of
            them by output. For a curve, "auto" selects by the evidence among independent,
            Student-t and correlated errors, each with or without a shift in time. For other
            outputs it is "independent".
        noise_covariance: The covariance matrix of normal noise, over the values of `observed` in
            their order, or a DataFrame labelled by output. It replaces `noise_sd` and `noise`.
        method: "surrogate", or its exact counterpart "smc": sequential Monte Carlo on the model
            itself, which takes 100,000 runs or more.
        runs: The maximum number of simulator runs: by default 2,000, or 5 million for "smc".
        draws: The number of draws in each of four chains.
        checkpoint: As for `run`: the same call then resumes, also with more `runs`.
        workers: The number of processes, as for `run`.
        timeout: The seconds after which a run is stopped, as for `run`.
        allow_stale: Whether to use the checkpoint's runs even if the simulator has changed.
        seed: The same seed gives the same result.
        progress: Whether to show a bar; by default on a terminal only.

    Returns:
        A `Calibration`, whose `posterior` has each input over (chain, draw). If validation fails,
        a warning is issued and its `converged` is False.
    """
    model = as_model(model)
    rng = create_rng(seed, Stream.CALIBRATION)
    priors = Priors(resolve_marginals(model.domain, inputs, is_prior=True))
    _check_options(noise_sd, noise, noise_covariance, method)
    prior_run_count = int(np.clip(PRIOR_RUNS_PER_INPUT * len(priors.names), *PRIOR_RUN_BOUNDS))
    round_run_count = int(np.clip(ROUND_RUNS_PER_INPUT * len(priors.names), *ROUND_RUN_BOUNDS))
    runs = DEFAULT_RUN_COUNTS[method] if runs is None else runs
    check_integer("runs", runs, prior_run_count + round_run_count + VALIDATION_DRAW_COUNT)
    check_integer("draws", draws, 2 * ROUND_DRAW_COUNT)
    options = RunOptions(checkpoint, workers, timeout, allow_stale=allow_stale, progress=progress)
    design_run_count = min(runs, DEFAULT_RUN_COUNTS["surrogate"]) if method == "smc" else runs
    if not isinstance(model, Simulator):
        prior_run_count *= SURROGATE_RUN_FACTOR
        max_round_run_count = CHAIN_COUNT * ROUND_DRAW_COUNT - VALIDATION_DRAW_COUNT
        round_run_count = min(SURROGATE_RUN_FACTOR * round_run_count, max_round_run_count)
        design_run_count = prior_run_count + MAX_SURROGATE_ROUNDS * round_run_count

    with (
        record_findings() as recorded_findings,
        propagate_interrupts(),
        limit_blas_threads(),
        Runner(model, options, show_bar=False)
        if isinstance(model, Simulator)
        else nullcontext() as runner,
        show_progress("Calibrating", runs, progress) as advance_progress,
    ):
        forward_model = (
            SimulatorForwardModel(model, runner) if runner else SurrogateForwardModel(model)
        )
        data = (observed, noise_sd, noise, noise_covariance)
        design = AdaptiveDesign.from_prior_runs(forward_model, priors, data, prior_run_count, rng)
        observations = design.likelihood.observations
        check_array_size(CHAIN_COUNT * draws * len(design.error.sd))
        advance_progress(prior_run_count)
        # SMC takes the noise models, and a fitted model's correlations, from the default method.
        if method != "smc" or observations.selectable_outputs or forward_model.is_surrogate:
            sample = sample_by_surrogate(
                design, round_run_count, design_run_count, draws, advance_progress
            )
        if method == "smc":
            sample = sample_by_smc(design, draws, runs, advance_progress)
        return _build_result(design, sample, method, list(recorded_findings))


def _check_options(noise_sd: Any, noise: Any, noise_covariance: Any, method: Any) -> None:
    check_noise_names(noise)
    require(
        noise_covariance is None or (noise_sd is None and noise == "auto"),
        "noise_covariance describes all of the noise. Omit noise_sd and noise, or omit it.",
    )
    require(
        isinstance(method, str) and method in DEFAULT_RUN_COUNTS,
        f"method must be one of {format_list(DEFAULT_RUN_COUNTS)}; got {method!r:.60}.",
    )


def _build_result(
    design: AdaptiveDesign, sample: PosteriorSample, method: str, recorded_findings: list[Finding]
) -> Calibration:
    priors = design.priors
    forward_model = design.forward_model
    points = np.concatenate(sample.points)
    if sample.validation:
        best_point, best_outputs = design.find_best_run()
    else:
        index = design.compute_log_posterior(points, sample.outputs).argmax()
        best_point, best_outputs = points[index], sample.outputs.select_rows(index[None])
    agreement = model_checks.assess_agreement(design, sample, best_point, best_outputs)
    convergence = diagnostics.assess_convergence(sample, forward_model)
    is_matched = agreement[0].severity == Severity.INFO
    # A mismatch comes first, since it often causes the failure to converge.
    findings = [convergence, *agreement] if is_matched else [*agreement, convergence]
    x = priors.convert_to_inputs(points)
    findings += diagnostics.assess_extrapolation(forward_model.model.domain, x)
    for finding in findings:
        if finding.severity > Severity.INFO:
            warn(finding)
    findings += forward_model.list_findings()
    findings += model_checks.describe_noise(design, sample, best_point, best_outputs)
    findings += diagnostics.assess_modes(sample)
    findings += diagnostics.assess_identifiability(points[:, : len(priors.names)], priors.names)
    (most_probable,) = priors.convert_to_inputs(best_point[None]).to_dict("records")
    weights = sample.validation.weights if sample.validation else None
    return Calibration(
        groups=build_groups(design, sample),
        converged=sample.has_converged,
        matches=is_matched,
        runs=forward_model.run_count,
        findings=sort_findings([*recorded_findings, *findings]),
        most_probable={str(name): value for name, value in most_probable.items()},
        effective_share=float(weights.relative_ess) if weights else 1.0,
        pareto_k=weights.pareto_k if weights else np.nan,
        log_evidence=sample.log_evidence,
        method=method,
    )
