"""The likelihood of the measurements: a noise model for each output, and the model's own error."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import linalg

from bayes_cardio._utils.arrays import Array, iterate_row_blocks
from bayes_cardio.calibration import compiled
from bayes_cardio.calibration.forward_models import ModelError
from bayes_cardio.calibration.noise import NoiseModel
from bayes_cardio.calibration.observations import Observations
from bayes_cardio.errors import require

# The noise parameters' priors are lognormal. These constants are heuristics that were not fitted.
SD_PRIOR_MEDIAN = 0.1  # relative to an output's SD across the prior
SD_PRIOR_SIGMA = 2.0
TIMESCALE_PRIOR_SIGMA = 1.5  # its median is the geometric mean of the time step and the time span
MIN_INFERRED_SD = 1e-3  # relative to the prior median; keeps a noise-free curve's density finite


class NoiseParameter(NamedTuple):
    """An inferred noise parameter. `median` and `scale` are as in `compiled.convert_score`."""

    kind: str
    output: str | None  # None if the outputs with too few values share it
    median: float
    scale: float

    def convert_scores(self, scores: Array) -> Array:
        return np.array([compiled.convert_score(z, self.median, self.scale)[0] for z in scores])


class Residuals(NamedTuple):
    """Arrays over (row, value). Residuals are the model less the data, in logs if lognormal."""

    raw: Array
    whitened: Array  # independent and of unit scale, if the likelihood is right
    log_densities: Array  # of each value, given the earlier ones


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The density of the observations, given a model's frames and the noise parameters' scores.

    Attributes:
        observations: The measurements, with any noise SDs or covariance that were passed.
        noise_models: By output name.
        output_sds: Each output's SD across the prior, which scales the noise parameters' priors.
    """

    observations: Observations
    noise_models: Mapping[str, NoiseModel]
    output_sds: Mapping[str, float]

    @classmethod
    def from_prior_frames(cls, observations: Observations, frames: Array) -> Self:
        """Start with each output's first candidate. `frames` are runs across the prior."""
        variances = frames.var(axis=0)
        require(variances.any(), "No input changes the observed outputs. Check the inputs' names.")
        output_sds = {
            name: float(np.sqrt(variances[block].mean()) or abs(frames[0, block]).max() or 1)
            for name, block in observations.frame_slices.items()
        }
        noise_models = {name: item.candidates[0] for name, item in observations.outputs.items()}
        return cls(observations, noise_models, output_sds)

    def replace_noise_models(self, noise_models: Mapping[str, NoiseModel]) -> Self:
        return type(self)(self.observations, {**self.noise_models, **noise_models}, self.output_sds)

    @cached_property
    def parameters(self) -> list[NoiseParameter]:
        by_output = map(self._list_output_parameters, self.observations.outputs)
        return list(dict.fromkeys(item for items in by_output for item in items if item))

    @property
    def is_fixed_normal(self) -> bool:
        return not self.parameters and not self.terms.is_student.any()

    @cached_property
    def terms(self) -> compiled.Terms:
        observations = self.observations
        rows = []
        variances = []
        is_student = []
        for name, output in observations.outputs.items():
            model = self.noise_models[name]
            frames = observations.frame_slices[name]
            values = observations.value_slices[name]
            parameters = self._list_output_parameters(name)
            indices = [
                self.parameters.index(item) if item else compiled.ABSENT for item in parameters
            ]
            bounds = (frames.start, frames.stop, values.start, values.stop)
            rows.append([*bounds, model.is_smooth, *indices])
            sd: Any = 1.0 if observations.whitening.size else output.noise_sd
            if parameters[0]:
                sd = MIN_INFERRED_SD * parameters[0].median
            variances.append(np.broadcast_to(sd**2, len(output.values)))
            is_student.append(np.full(len(output.values), float(model.is_student)))
        outputs = observations.outputs.values()
        return compiled.Terms(
            np.array(rows, float),
            np.array([item[2:] for item in self.parameters], float).reshape(-1, 2),
            np.hstack([output.frame_times for output in outputs]),
            np.hstack([output.time for output in outputs]),
            observations.transformed_values,
            np.hstack(variances),
            np.hstack(is_student),
            observations.whitening,
        )

    def compute_white_variances(self, error: ModelError) -> Array:
        """Add the part of `error` that is independent between frames to `terms.variances`."""
        variances = self.observations.interpolate_variances(error.independent_variance)
        if self.observations.whitening.size:
            variances = variances @ np.square(self.observations.whitening).T
        return self.terms.variances + variances

    def compute_log_density(self, frames: Array, scores: Array, error: ModelError) -> Array:
        """Compute the log likelihood of each row of `frames`. A failed run gets minus infinity."""
        blocks = self._iterate_residuals(frames, scores, error)
        totals = np.concatenate([block.log_densities.sum(axis=1) for block in blocks])
        return np.where(np.isnan(totals), -np.inf, totals)

    def compute_residuals(self, frames: Array, scores: Array, error: ModelError) -> Residuals:
        """Evaluate `frames`, (row, frame), with noise `scores` over (row, parameter) or one row."""
        blocks = self._iterate_residuals(frames, scores, error)
        return Residuals._make(map(np.vstack, zip(*blocks, strict=True)))

    def whiten(self, frames: Array, scores: Array, error: ModelError) -> Array:
        """Whiten each row's residuals, without `error`'s sources. The map is affine in `frames`."""
        variances = self.compute_white_variances(error)[None]
        _, innovations, variance = compiled.filter_rows(
            np.ascontiguousarray(frames[None]), scores[None].copy(), variances, self.terms
        )[:, 0]
        return innovations / np.sqrt(variance)

    def whiten_changes(self, changes: Array, scores: Array, error: ModelError) -> Array:
        """Apply the linear part of `whiten` to `changes` of the frames, (row, frame)."""
        whitened = self.whiten(np.vstack([np.zeros(changes.shape[1]), changes]), scores, error)
        return whitened[1:] - whitened[0]

    def draw_replicates(
        self, frames: Array, scores: Array, error: ModelError, rng: np.random.Generator
    ) -> Array:
        """Draw new measurements in the data's units for each row of `frames`, (row, value)."""
        terms = self.terms
        shape = (len(frames), len(terms.times))
        scores = np.ascontiguousarray(scores)
        variances = np.broadcast_to(self.compute_white_variances(error), shape).copy()
        sources = rng.standard_normal((len(frames), len(error.factor)))
        frames = np.ascontiguousarray(frames + error.sd * (sources @ error.factor))
        residuals = compiled.filter_rows(frames[:, None].copy(), scores, variances, terms)[0, :, 0]
        noise = np.where(
            terms.is_student,
            rng.standard_t(compiled.STUDENT_DOF, shape),
            rng.standard_normal(shape),
        )
        compiled.invert_whitening(noise, scores, variances, terms)
        if terms.whitening.size:
            noise = linalg.solve_triangular(terms.whitening, noise.T, lower=True).T
        return self.observations.invert_transform(terms.observed + residuals + noise)

    def _iterate_residuals(
        self, frames: Array, scores: Array, error: ModelError
    ) -> Iterator[Residuals]:
        terms = self.terms
        scores = np.broadcast_to(scores, (len(frames), len(self.parameters)))
        sds = np.broadcast_to(error.sd, frames.shape)
        sources = np.vstack([np.zeros(frames.shape[1]), error.factor])
        row_size = len(sources) * max(frames.shape[1], len(terms.times))
        for rows in iterate_row_blocks(len(frames), row_size):
            variances = self.compute_white_variances(error._replace(sd=sds[rows]))
            perturbed = frames[rows, None] + sds[rows, None] * sources
            raw, innovations, variance = compiled.filter_rows(
                np.ascontiguousarray(perturbed),
                scores[rows].copy(),
                np.ascontiguousarray(variances),
                terms,
            )
            standardised = innovations / np.sqrt(variance)
            whitened = standardised[:, 0].copy()
            loadings = (standardised[:, 1:] - whitened[:, None]).mT.copy()
            log_densities = compiled.marginalise_errors(
                whitened, variance[:, 0].copy(), loadings, terms.is_student
            )
            yield Residuals(raw[:, 0], whitened, log_densities + self.observations.log_jacobians)

    def _list_output_parameters(self, name: str) -> list[NoiseParameter | None]:
        """List one output's parameters as in `compiled.Terms.outputs`, with None if unused."""
        output = self.observations.outputs[name]
        model = self.noise_models[name]
        sd = amplitude = timescale = shift = None
        if output.noise_sd is None:
            pooled = self.observations.pooled_outputs
            group = pooled if name in pooled else [name]
            median = SD_PRIOR_MEDIAN * np.sqrt(
                np.mean([self.output_sds[key] ** 2 for key in group])
            )
            sd = NoiseParameter(
                "noise_sd", None if name in pooled else name, median, SD_PRIOR_SIGMA
            )
        if model.kernel:
            median = SD_PRIOR_MEDIAN * self.output_sds[name]
            amplitude = NoiseParameter("correlated_sd", name, median, SD_PRIOR_SIGMA)
            median = np.sqrt(np.median(np.diff(np.unique(output.time))) * np.ptp(output.time))
            timescale = NoiseParameter("correlation_time", name, median, TIMESCALE_PRIOR_SIGMA)
        if model.has_shift:
            shift = NoiseParameter("time_shift", name, 0.0, output.max_shift)
        return [sd, amplitude, timescale, shift]
