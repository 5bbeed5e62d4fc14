"""Select each output's noise model by its evidence, under Laplace's approximation."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio.calibration.density import Density, Mode
from bayes_cardio.calibration.likelihood import Likelihood
from bayes_cardio.calibration.noise import NoiseModel

# The scores from which a new correlation time is optimised: it may have several maxima.
TIMESCALE_STARTS = (-0.5, 1.0)
# A shift partly mimics the inputs, so one too small for the evidence to favour still biases them.
# It is kept from this many standard errors, and its prior then averages over no shift and some. On
# the linearised Windkessel of benchmarks/waveform_problems.py, that is the lowest threshold at
# which intervals under white noise widen by a fifth on average.
MIN_SHIFT_Z_SCORE = 1.15


class Candidate(NamedTuple):
    """A density with some choice of noise models, and its largest mode."""

    density: Density
    mode: Mode


def select_noise_models(current: Candidate) -> Candidate:
    """Give each output in turn its most probable noise model, with the others' held fixed."""
    for name, output in current.density.likelihood.observations.outputs.items():
        if len(output.candidates) > 1:
            candidates = [replace_noise_models(current, {name: item}) for item in output.candidates]
            current = max(candidates, key=partial(_score_candidate, name))
    return current


def replace_noise_models(current: Candidate, noise_models: Mapping[str, NoiseModel]) -> Candidate:
    """Find the mode under other `noise_models`, starting from the `current` one."""
    previous = current.density.likelihood
    likelihood = previous.replace_noise_models(noise_models)
    density = replace(current.density, likelihood=likelihood)
    starts = [
        _transfer_point(current.mode.point, previous, likelihood, timescale)
        for timescale in TIMESCALE_STARTS
    ]
    return Candidate(density, density.find_modes(np.unique(starts, axis=0))[0])


def _score_candidate(name: str, candidate: Candidate) -> float:
    """Return the log posterior odds of the noise model of the output `name`, up to a constant."""
    likelihood = candidate.density.likelihood
    score = candidate.mode.log_mass + likelihood.noise_models[name].log_prior
    for index, parameter in enumerate(likelihood.parameters, -len(likelihood.parameters)):
        if (parameter.kind, parameter.output) == ("time_shift", name):
            # This undoes the integration over the shift, and leaves the evidence at its best value.
            score -= np.log(candidate.mode.covariance[index, index]) / 2 + MIN_SHIFT_Z_SCORE**2 / 2
    return score


def _transfer_point(
    point: Array, previous: Likelihood, likelihood: Likelihood, timescale: float
) -> Array:
    input_count = len(point) - len(previous.parameters)
    scores = dict(zip(previous.parameters, point[input_count:], strict=True))
    noise_scores = [
        scores.get(parameter, timescale if parameter.kind == "correlation_time" else 0.0)
        for parameter in likelihood.parameters
    ]
    return np.r_[point[:input_count], noise_scores]
