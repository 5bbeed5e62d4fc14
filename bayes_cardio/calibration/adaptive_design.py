"""The runs of a calibration, their local GP, and the estimates of its error and the model's own."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio.calibration.density import Density, compute_log_prior
from bayes_cardio.calibration.forward_models import ForwardModel, ModelError, Outputs
from bayes_cardio.calibration.likelihood import Likelihood
from bayes_cardio.calibration.local_gp import LocalGP
from bayes_cardio.calibration.observations import Observations
from bayes_cardio.calibration.priors import Priors
from bayes_cardio.errors import require

# These constants are heuristics that were not fitted. docs/mathematics.md gives the algorithm.
PILOT_RUN_COUNT = 8  # after which the arguments can be checked against the outputs
MAX_PRIOR_FAILED_FRACTION = 0.625  # a boundary through the prior's centre stays below it
MAX_LOG_MASS_GAP = 6.0  # a mode within this of the largest is sampled

# The local GP's error. Variances are summed over the values, in units of the noise's.
ERROR_INFLATION = 1.2  # of its SD, since a proposal must be wide rather than narrow
ERROR_NORM_QUANTILE = 0.9
MAX_EXPECTED_GAIN = 20.0  # in log likelihood; a run at a spurious mode must not count as a match
NEGLIGIBLE_VARIANCE = 0.2  # in the final weights

# A fitted model's error.
BEST_RUN_COUNT = 16  # at which it is first estimated
TAIL_SD_FRACTION = 0.9  # of its largest SD in the posterior, which the local GP's density assumes
MAX_ERROR_SD_RATIO = 1.5  # between the assumed error and that at the draws

# The boundary of the runs that fail.
CLASSIFIER_PRIOR_PRECISION = 1e-4  # of the success logit's slopes
MAX_LOGIT_SD = 12.0  # across the draws; a sharper boundary would make NUTS diverge
LOGIT_MARGIN = 1.5  # moves the boundary into the failures, which bounds the weights

# Random simulators.
PILOT_REPLICATE_COUNT = 2  # of the runs across the prior
REPLICATE_OFFSET = 1e-12  # in normal scores; a checkpoint would return the same run otherwise
MIN_RANDOM_VARIANCE = 2e-3
MIN_RANDOM_FRACTION = 0.4  # of the variance of the local GP's leave-one-out errors
RANDOM_MISFIT_SCALE = 20.0  # times the root of the input count; see `LocalGP.fit`


@dataclass
class AdaptiveDesign:
    """The state of a calibration. A point holds the inputs' scores, and then the noise's.

    Attributes:
        scores: The runs' inputs as normal scores, (run, input).
        outputs: Their outputs.
        replicate_errors: Differences between runs at the same inputs over √2, (row, frame).
        noise_scores: Those of the likelihood's parameters at the latest mode.
        draw_scores: The inputs of the latest draws from the posterior, (draw, input).
        mode_scores: The inputs of the latest modes, (mode, input).
        error: The typical error of a fitted model or of a random simulator, near the posterior.
        is_random: Whether the simulator's randomness dominates the local GP's error. The GP's mean
            then stands for the simulator's, and `error` for the randomness.
    """

    forward_model: ForwardModel
    priors: Priors
    likelihood: Likelihood
    rng: np.random.Generator
    scores: Array
    outputs: Outputs
    replicate_errors: Array
    noise_scores: Array = field(init=False)
    draw_scores: Array = field(init=False)
    mode_scores: Array = field(init=False)
    error: ModelError = field(init=False)
    is_random: bool = field(init=False, default=False)
    local_gp: LocalGP = field(init=False)

    def __post_init__(self) -> None:
        self.noise_scores = np.zeros(len(self.likelihood.parameters))
        self.draw_scores = self.scores
        self.mode_scores = self.scores[:0]
        self.error = ModelError.create_zero(self.outputs.frames.shape[1])
        if self.forward_model.is_surrogate:
            best_runs = np.argsort(-self.compute_run_densities())[:BEST_RUN_COUNT]
            self.error = self._estimate_fitted_error(best_runs)
        self.fit_local_gp()

    @classmethod
    def from_prior_runs(
        cls,
        forward_model: ForwardModel,
        priors: Priors,
        data: tuple[Any, Any, Any, Any],
        run_count: int,
        rng: np.random.Generator,
    ) -> Self:
        """Run the model across the prior. `data` is for `Observations.from_arguments`."""
        scores = priors.draw_scores(run_count, rng)
        pilot_x = priors.convert_to_inputs(scores[:PILOT_RUN_COUNT])
        pilot = forward_model.evaluate_dataset(pilot_x)
        observations = Observations.from_arguments(*data, pilot, forward_model.model)
        outputs = forward_model.evaluate_outputs(pilot_x, observations, pilot)
        originals = outputs.has_failed.argsort(stable=True)[:PILOT_REPLICATE_COUNT]
        replicates = np.arange(run_count)[-PILOT_REPLICATE_COUNT:]
        scores[replicates] = scores[originals] + REPLICATE_OFFSET
        remaining_x = priors.convert_to_inputs(scores[PILOT_RUN_COUNT:])
        outputs = outputs.append_rows(forward_model.evaluate_outputs(remaining_x, observations))

        causes = " ".join(map(str, forward_model.list_findings()))
        require(
            outputs.has_failed.mean() <= MAX_PRIOR_FAILED_FRACTION,
            f"The model fails over most of the prior: in {outputs.has_failed.sum()} of {run_count} "
            "runs. Narrow the priors, or fix the simulator. "
            + (causes or "Its outputs must be finite, and positive for lognormal noise."),
        )
        likelihood = Likelihood.from_prior_frames(observations, outputs.frames[~outputs.has_failed])
        replicate_errors = _compute_replicate_errors(outputs, originals, replicates)
        return cls(forward_model, priors, likelihood, rng, scores, outputs, replicate_errors)

    @property
    def input_count(self) -> int:
        return self.scores.shape[1]

    @property
    def plausible_gap(self) -> float:
        """How far a log density may lie below the draws' median, and still hold mass."""
        return MAX_LOG_MASS_GAP + np.sqrt(self.input_count + len(self.noise_scores)) - 1

    @property
    def has_randomness(self) -> bool:
        """Whether replicates differ by more than a negligible fraction of the noise."""
        return self._sum_variances(self.replicate_errors) > MIN_RANDOM_VARIANCE

    # Runs

    def evaluate_outputs(self, points: Array) -> Outputs:
        """Evaluate the model, without adding the runs to the design."""
        x = self.priors.convert_to_inputs(points)
        return self.forward_model.evaluate_outputs(x, self.likelihood.observations)

    def add_runs(self, points: Array) -> Array:
        """Run the model at `points`, and return the runs' indices."""
        self.outputs = self.outputs.append_rows(self.evaluate_outputs(points))
        self.scores = np.vstack([self.scores, points[:, : self.input_count]])
        return np.arange(len(self.scores) - len(points), len(self.scores))

    def add_replicates(self, runs: Array) -> None:
        """Repeat `runs`, to measure the simulator's randomness there."""
        replicates = self.add_runs(self.scores[runs] + REPLICATE_OFFSET)
        self.replicate_errors = _compute_replicate_errors(self.outputs, runs, replicates)

    def get_outputs(self, runs: Array | slice = slice(None)) -> Outputs:
        """Return the outputs of `runs`; for a random simulator, their estimated means."""
        outputs = self.outputs.select_rows(runs)
        if not self.is_random:
            return outputs
        means = self.local_gp.predict(self.scores[runs])
        return Outputs(np.where(outputs.has_failed[:, None], np.nan, means))

    # The exact posterior

    def append_noise_scores(self, scores: Array) -> Array:
        """Complete the inputs' `scores`, (row, input), to points."""
        return np.hstack([scores, np.tile(self.noise_scores, (len(scores), 1))])

    def compute_log_posterior(self, points: Array, outputs: Outputs) -> Array:
        """Compute the log of the prior times the likelihood, from the `outputs` at `points`."""
        noise_scores = points[:, self.input_count :]
        error = outputs.get_error(self.error)
        log_likelihood = self.likelihood.compute_log_density(outputs.frames, noise_scores, error)
        return compute_log_prior(points) + log_likelihood

    def compute_run_densities(self) -> Array:
        return self.compute_log_posterior(self.append_noise_scores(self.scores), self.get_outputs())

    def find_best_run(self) -> tuple[Array, Outputs]:
        """Return the point and the outputs of the run with the highest posterior density."""
        runs = self.compute_run_densities().argmax(keepdims=True)
        return self.append_noise_scores(self.scores[runs])[0], self.get_outputs(runs)

    # The local GP

    def fit_local_gp(self) -> None:
        """Fit it to all runs, starting from its last hyperparameters."""
        frames = self.outputs.frames
        error = self.outputs.get_error(self.error)
        log_likelihood = self.likelihood.compute_log_density(frames, self.noise_scores, error)
        warm_start = getattr(self, "local_gp", None)
        if warm_start:
            # A run also counts where the last GP expected a match. Without those that missed, the
            # lucky runs of a rough simulator would flatten the GP.
            predicted = warm_start.predict(self.scores)
            expected = self.likelihood.compute_log_density(predicted, self.noise_scores, error)
            log_likelihood = np.clip(expected, log_likelihood, log_likelihood + MAX_EXPECTED_GAIN)
        misfit = -2 * log_likelihood
        whitened = self.likelihood.whiten(frames, self.noise_scores, self.error)
        # The mean of a random simulator takes all of the runs in the posterior.
        min_scale = RANDOM_MISFIT_SCALE * np.sqrt(self.input_count) if self.is_random else 0
        self.local_gp = LocalGP.fit(
            self.scores, frames, whitened, misfit, self.priors.is_bounded, warm_start, min_scale
        )

    def predict_outputs(self, points: Array, runs: Array) -> Outputs:
        """Predict with the local GP, with its error at `runs`, such as a solver's roughness."""
        frames = self.local_gp.predict(points)
        errors = _clip_norms(self._compute_loo_errors(runs))
        if self.is_random or len(errors) < 2 or self._sum_variances(errors) < NEGLIGIBLE_VARIANCE:
            return Outputs(frames)
        sd, factor = ModelError.from_samples(errors)
        return Outputs(frames, np.broadcast_to(sd, frames.shape), factor)

    def build_density(self, held_out_errors: Array | None = None) -> Density:
        """Build the local GP's posterior, allowing for its error and for the model's own.

        `held_out_errors`, (row, frame), replace its leave-one-out errors, which are optimistic with
        many inputs, since the same runs fitted its metric.
        """
        gp = self.local_gp
        factor = self.error.sd * self.error.factor
        if held_out_errors is not None and not np.isnan(held_out_errors).all():
            errors = _clip_norms(held_out_errors[~np.isnan(held_out_errors[:, 0])])
            factor = ERROR_INFLATION * errors / np.sqrt(len(errors))
        elif not self.is_random:
            errors = _clip_norms(gp.loo_errors[: max(len(gp.loo_errors) // 3, 1)])
            errors *= ERROR_INFLATION / np.sqrt(len(errors))
            factor = np.vstack([factor, np.linalg.qr(errors, mode="r") @ gp.components])
        density = Density(gp, self.likelihood, self.error, self._fit_success_logits())
        return density.add_errors(factor, self.noise_scores)

    def update_error(self, runs: Array) -> bool:
        """Estimate the model's own error at the draws `runs`; return whether it is as assumed."""
        assumed = self.error
        was_random = self.is_random
        if self.forward_model.is_surrogate:
            estimated = self._estimate_fitted_error(runs)
            # Without this damping, large errors and distant draws would alternate.
            self.error = estimated._replace(sd=np.sqrt(assumed.sd * estimated.sd))
        else:
            errors = self._compute_loo_errors(runs)
            min_variance = MIN_RANDOM_FRACTION * self._sum_variances(errors)
            self.is_random = (
                self.has_randomness
                and len(errors) > 1
                and self._sum_variances(self.replicate_errors) > min_variance
            )
            no_error = ModelError.create_zero(len(assumed.sd))
            self.error = estimated = ModelError.from_samples(errors) if self.is_random else no_error
        previous, latest = (1 + self._sum_variances(item.sd[None]) for item in (assumed, estimated))
        is_stable = abs(np.log(latest / previous)) < 2 * np.log(MAX_ERROR_SD_RATIO)
        return is_stable and self.is_random == was_random

    def _fit_success_logits(self) -> Array:
        """Fit a linear boundary between the runs that succeeded and those that failed."""
        has_failed = self.outputs.has_failed
        if not has_failed.any():
            return np.empty(0)
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(alpha=CLASSIFIER_PRIOR_PRECISION, solver="newton-cholesky")
        model.fit(self.scores, ~has_failed)
        logit_sd = model.decision_function(self.draw_scores).std()
        logits = np.r_[model.coef_[0], model.intercept_] / max(logit_sd / MAX_LOGIT_SD, 1)
        logits[-1] += LOGIT_MARGIN
        return logits

    def _sum_variances(self, errors: Array) -> float:
        """Return the mean squared norm of `errors`, (row, frame), in units of the noise."""
        no_error = ModelError.create_zero(errors.shape[1])
        whitened = self.likelihood.whiten_changes(errors, self.noise_scores, no_error)
        return float(np.square(whitened).sum() / max(len(errors), 1))

    def _estimate_fitted_error(self, runs: Array) -> ModelError:
        """Estimate a fitted model's error at `runs`, wide enough for the posterior's tails."""
        x = self.priors.convert_to_inputs(self.scores[runs])
        factor = self.forward_model.estimate_error_factor(x, self.likelihood.observations, self.rng)
        assert self.outputs.sd is not None
        densities = self.compute_run_densities()
        is_plausible = densities >= np.median(densities[runs]) - self.plausible_gap
        tail_sd = np.nanmax(self.outputs.sd[is_plausible], axis=0)
        sd = np.nanmedian(self.outputs.sd[runs], axis=0)
        return ModelError(np.clip(TAIL_SD_FRACTION * tail_sd, sd, MAX_ERROR_SD_RATIO * sd), factor)

    def _compute_loo_errors(self, runs: Array) -> Array:
        """Compute the local GP's leave-one-out errors at those `runs` that it was fitted to."""
        gp = self.local_gp
        is_selected = np.isin(gp.run_indices, runs)
        centred = self.outputs.frames[gp.run_indices[is_selected]] - gp.offset
        # The GP predicts nothing outside the span of its components.
        projection = centred @ np.linalg.pinv(gp.components)
        return centred + (gp.loo_errors[is_selected] - projection) @ gp.components


def _compute_replicate_errors(outputs: Outputs, runs: Array, replicates: Array) -> Array:
    differences = (outputs.frames[runs] - outputs.frames[replicates]) / np.sqrt(2)
    return differences[~np.isnan(differences[:, 0])]


def _clip_norms(errors: Array) -> Array:
    """Shrink the largest rows of `errors`, so that a discontinuity does not dominate them."""
    norms = np.linalg.norm(errors, axis=1, keepdims=True) + np.finfo(float).tiny
    max_norm = np.quantile(norms, ERROR_NORM_QUANTILE) if len(errors) else 0
    return errors * np.minimum(max_norm / norms, 1)
