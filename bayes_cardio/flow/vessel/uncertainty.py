"""The uncertainty of a simulation, and the next run that would reduce it most.

Every source of error is a perturbation of the pressure drop to each end: what another plausible
vessel would drop at the estimate's flows, minus what the estimate drops. The linear responses to a
few perturbations of each kind are the modes of a normal distribution.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayes_cardio._utils.arrays import Array, iterate_row_blocks
from bayes_cardio._utils.random_streams import Stream, create_rng
from bayes_cardio.errors import require
from bayes_cardio.findings import Finding, FindingType, Severity
from bayes_cardio.flow.vessel.conditions import Conditions
from bayes_cardio.flow.vessel.equations import compute_autocorrelation_time, compute_rms
from bayes_cardio.flow.vessel.outlets import ScaleGroup
from bayes_cardio.flow.vessel.solver import FLOW, PRESSURE, Coupling

if TYPE_CHECKING:
    from bayes_cardio.flow.vessel.model import Vessel

# The minimum SD over a waveform's RMS: the error of rounding to five digits. Below it, a solver's
# result depends on its tolerances and on how many cycles it ran, not on the vessel.
RESOLUTION = 3e-5

# Error modes. These and the constants of planning are heuristics that were not fitted.
DEFAULT_DRAW_COUNT = 16  # posterior draws
SEGMENT_COUNT = 16  # cycle-long segments of the residual, and of the leak
MIN_ERROR_STEPS = 40  # in a cycle from which SDs are interpolated
RESPONSE_TOLERANCE = 0.5  # bound on a response's relative error, which is usually far smaller
WORK_ARRAY_COUNT = 8  # arrays of one problem's size that should fit in cache together
MAX_VALUE_COUNT = 2**28  # 2 GB
MIN_WAVEFORM_SD_DIVISOR = 100  # a waveform's RMS over the minimum SD that errors are relative to

# Planning.
CANDIDATE_COUNT = 24
MAX_SCALE_FACTOR = 2.0  # by which a candidate multiplies or divides an outlet's parameter
PROBE_COUNT = 4  # nearby conditions over which the uncertainty is averaged
PROBE_LOG_SD = 0.3  # of the outlets' parameters in those conditions
MIN_RELATIVE_NOISE = 1e-6  # of the next run's drops

FLOW_UNCERTAINTY = FindingType(
    "plan_flow_uncertainty",
    Severity.INFO,
    "If the outlets' parameters change by about {spread:.0%}, the SD of their simulated flows is "
    "{mean_percent:.2g}% of the waveform's SD on average, and at most {max_percent:.2g}%, at "
    "{outlet}.",
)
INFORMATION_GAIN = FindingType(
    "plan_information_gain",
    Severity.INFO,
    "The expected information gain of the proposed run is {bits:.1f} bits, against "
    "{repeat_bits:.1f} for a run with unchanged outlets.",
)


@dataclass(frozen=True)
class Plan:
    """The result of `Vessel.plan`.

    Attributes:
        uncertainty: For each outlet, the SD of the simulated flow's draws over the SD of its
            waveform, when every Rp, C and Rd changes by about 30%.
        conditions: The conditions to run next.
        factors: The same, as factors on each outlet's Rp, C and Rd. A resistance counts as Rd.
        bits, repeat_bits: The expected information gain of that run, and of a run under the
            unchanged conditions.
    """

    uncertainty: pd.Series
    conditions: Conditions
    factors: pd.DataFrame
    bits: float
    repeat_bits: float

    @property
    def findings(self) -> list[Finding]:
        """The statements of `describe`, with their codes and values."""
        return [
            FLOW_UNCERTAINTY.create(
                spread=PROBE_LOG_SD,
                mean_percent=100 * float(self.uncertainty.mean()),
                max_percent=100 * float(self.uncertainty.max()),
                outlet=self.uncertainty.idxmax(),
            ),
            INFORMATION_GAIN.create(bits=self.bits, repeat_bits=self.repeat_bits),
        ]

    def describe(self) -> list[str]:
        """Return the uncertainty and the expected information gain, as sentences."""
        return [str(finding) for finding in self.findings]


def compute_error_sd(coupling: Coupling, draw_count: int, seed: int) -> Array:
    """Compute the SD of each value of `coupling.estimate`, (quantity, step, face).

    The runs show errors at their own steps only, so on a much finer grid the SD is interpolated.
    """
    coarse_count = max(2 * coupling.run_step_count, MIN_ERROR_STEPS)
    if coupling.step_count >= 2 * coarse_count:
        coarse_coupling = Coupling(coupling.vessel, coupling.conditions, coarse_count)
        coarse_sd = compute_error_sd(coarse_coupling, draw_count, seed)
        positions = np.arange(coupling.step_count) * coarse_count / coupling.step_count
        indices = positions.astype(int)
        weights = (positions - indices)[:, None]
        next_indices = (indices + 1) % coarse_count
        return (1 - weights) * coarse_sd[:, indices] + weights * coarse_sd[:, next_indices]
    modes = _compute_error_modes(coupling, draw_count, create_rng(seed, Stream.VESSEL_ERRORS))
    return coupling.restore_face_order(np.sqrt(_sum_squared_modes(modes)))


def draw_waveforms(coupling: Coupling, count: int, seed: int, is_paired: bool = False) -> Array:
    """Draw `count` simulations, (quantity, step, face, draw).

    If `is_paired`, simulation i uses the coefficients of posterior draw i.
    """
    _check_memory_limit(coupling, count)
    rng = create_rng(seed, Stream.VESSEL_ERRORS)
    modes = _compute_error_modes(coupling, 0 if is_paired else DEFAULT_DRAW_COUNT, rng)
    mode_count = modes.shape[-1]
    weights = rng.standard_normal((mode_count, count))
    draws = (modes.reshape(-1, mode_count) @ weights).reshape(*coupling.waveforms.shape, count)
    draws += coupling.waveforms[..., None]
    if is_paired:
        for block in iterate_row_blocks(count, WORK_ARRAY_COUNT * coupling.waveforms.size):
            perturbations = _compute_posterior_perturbations(coupling, block)
            draws[..., block] += _compute_responses(coupling, perturbations)
    return coupling.restore_face_order(draws)


def compute_waveform_scale(waveforms: Array, axis: int) -> Array:
    """Compute the SD along `axis` that errors are relative to, with a floor for steady flow."""
    min_sd = compute_rms(waveforms, axis=axis) / MIN_WAVEFORM_SD_DIVISOR
    return np.maximum(waveforms.std(axis=axis), min_sd)


def plan_next_run(vessel: Vessel, conditions: Conditions, seed: int) -> Plan:
    """Choose, among random scalings of `conditions`, the one with the highest information gain."""
    rng = create_rng(seed, Stream.VESSEL_PLAN)
    factor_shape = (len(conditions.outlets), len(ScaleGroup))
    relative_sds = [
        _compute_relative_flow_sd(vessel, conditions.scaled(factors), seed)
        for factors in rng.lognormal(0.0, PROBE_LOG_SD, (PROBE_COUNT, *factor_shape))
    ]
    uncertainty = compute_rms(np.array(relative_sds), axis=0)

    # Extreme factors change the flow split most, so only they are tried.
    candidates = MAX_SCALE_FACTOR ** rng.choice([-1.0, 1.0], (CANDIDATE_COUNT, *factor_shape))
    for index, outlet in enumerate(conditions.outlets.values()):
        for group in set(ScaleGroup).difference(outlet.scale_groups.values()):
            candidates[:, index, group] = 1.0
    gains = [_compute_information_gain(vessel, conditions.scaled(row)) for row in candidates]
    best_factors = candidates[np.argmax(gains)]

    face_index = pd.Index(vessel.runs.outlets, name="outlet")
    condition_index = pd.Index(list(conditions.outlets), name="outlet")
    return Plan(
        uncertainty=pd.Series(uncertainty, face_index, name="uncertainty"),
        conditions=conditions.scaled(best_factors),
        factors=pd.DataFrame(best_factors, condition_index, ["Rp", "C", "Rd"]),
        bits=max(gains),
        repeat_bits=_compute_information_gain(vessel, conditions),
    )


def _compute_error_modes(coupling: Coupling, draw_count: int, rng: np.random.Generator) -> Array:
    """Return (quantity, step, column, mode), whose sum with normal weights is the error."""
    vessel = coupling.vessel
    runs = vessel.runs
    waveforms = coupling.waveforms
    _check_memory_limit(coupling, draw_count + 3 * SEGMENT_COUNT)

    # Like a loss, the model error is assumed to grow quadratically beyond the drops of the runs.
    simulated_drop = compute_rms(runs.compute_drops(waveforms[PRESSURE]))
    growth = max(1.0, simulated_drop / compute_rms(runs.compute_drops(runs.pressure))) ** 2
    perturbations = [
        _compute_refit_perturbations(coupling),
        growth * _draw_segments(coupling, vessel.ensemble.residual, runs.pressure[:, 1:], rng),
        _compute_posterior_perturbations(coupling, slice(draw_count)),
    ]
    counts = [len(group) for group in perturbations]
    responses = _compute_responses(coupling, np.concatenate(perturbations))

    response_count = sum(counts)
    modes = np.empty((*waveforms.shape, response_count + SEGMENT_COUNT + 1))
    modes[..., :response_count] = responses / np.sqrt(np.repeat(counts, counts))
    modes[..., response_count:-1] = _draw_leak_modes(coupling, rng)

    # The last mode raises the variance to that of rounding.
    min_variance = (RESOLUTION * compute_rms(waveforms, axis=1)[:, None]) ** 2
    modes[..., -1] = np.sqrt(np.maximum(min_variance - _sum_squared_modes(modes[..., :-1]), 0))
    modes[FLOW, :, runs.is_inlet, -1] *= -1  # more outflow requires more inflow
    return modes


def _sum_squared_modes(modes: Array) -> Array:
    return np.einsum("...m,...m->...", modes, modes)


def _compute_refit_perturbations(coupling: Coupling) -> Array:
    """Return each bootstrap refit's drops minus the estimate's, (refit, step, end)."""
    vessel = coupling.vessel
    samples = coupling.samples
    refit_drops = [
        samples.compute_end_drops(tree.incidence, elements)
        for tree, elements in vessel.ensemble.refits
    ]
    estimate_drop = samples.compute_end_drops(vessel.structure.tree.incidence, vessel.elements)
    return np.array(refit_drops) - estimate_drop


def _compute_posterior_perturbations(coupling: Coupling, draws: slice) -> Array:
    """Return some posterior draws' drops minus the estimate's, (draw, step, end)."""
    ensemble = coupling.vessel.ensemble
    regression = coupling.regression
    deviations = ensemble.pooled_draws[draws] - ensemble.estimate
    return regression.features @ (deviations[:, :, None] * regression.loadings)


def _compute_responses(coupling: Coupling, perturbations: Array) -> Array:
    """Return the change in the waveforms for each of `perturbations` (batch, step, end)."""
    responses = np.empty((*coupling.waveforms.shape, len(perturbations)))
    for block in iterate_row_blocks(len(perturbations), WORK_ARRAY_COUNT * coupling.waveforms.size):
        drops = perturbations[block].transpose(2, 0, 1)
        harmonics = coupling.solver.compute_response(drops, RESPONSE_TOLERANCE)
        responses[..., block] = coupling.synthesise_waveforms(harmonics)
    return responses


def _draw_leak_modes(coupling: Coupling, rng: np.random.Generator) -> Array:
    """Distribute the runs' leak over the outlets, as (quantity, step, column, segment)."""
    runs = coupling.vessel.runs
    is_outlet = ~runs.is_inlet
    flow_sd = coupling.waveforms[FLOW].std(axis=0)
    flow_fraction = flow_sd / (flow_sd[is_outlet].sum() or 1.0)
    impedance = coupling.waveforms[PRESSURE].std(axis=0) / np.where(flow_sd > 0, flow_sd, 1.0)
    sensitivity = np.stack([np.where(is_outlet, flow_fraction, 0.0), flow_fraction * impedance])
    segments = _draw_segments(coupling, coupling.vessel.leak, runs.inflow, rng)
    leaks = segments.T / np.sqrt(SEGMENT_COUNT)
    return sensitivity[:, None, :, None] * leaks[:, None]


def _draw_segments(
    coupling: Coupling, error: Array, signal: Array, rng: np.random.Generator
) -> Array:
    """Draw cycles (segment, step, ...) of the `error` in `signal`, without its rounding part."""
    rounding_fraction = RESOLUTION * compute_rms(signal) / (compute_rms(error) or 1.0)
    starts = (np.arange(SEGMENT_COUNT) + rng.random()) * len(error) / SEGMENT_COUNT
    offsets = np.arange(coupling.step_count) * (coupling.run_step_count / coupling.step_count)
    rows = (starts[:, None] + offsets).astype(int) % len(error)
    return np.sqrt(max(0.0, 1 - rounding_fraction**2)) * error[rows]


def _check_memory_limit(coupling: Coupling, draw_count: int) -> None:
    require(
        draw_count * coupling.waveforms.size <= MAX_VALUE_COUNT,
        f"{draw_count} draws of {coupling.step_count} steps at {len(coupling.condition_names)} "
        "faces require over 2 GB. Pass fewer `steps`, or fewer `draws`.",
    )


def _compute_relative_flow_sd(vessel: Vessel, conditions: Conditions, seed: int) -> Array:
    """Return the RMS over time of each outlet flow's error SD, relative to its waveform's SD."""
    outlet_indices = [vessel.runs.faces.index(face) for face in vessel.runs.outlets]
    coupling = Coupling(vessel, conditions)
    error_sd = compute_error_sd(coupling, DEFAULT_DRAW_COUNT, seed)[FLOW][:, outlet_indices]
    flow = coupling.estimate[FLOW][:, outlet_indices]
    return compute_rms(error_sd, axis=0) / compute_waveform_scale(flow, axis=0)


def _compute_information_gain(vessel: Vessel, conditions: Conditions) -> float:
    """Return the bits expected from one cycle: the spread of the ensemble's drops against noise."""
    structure = vessel.structure
    coupling = Coupling(vessel, conditions)
    drop = coupling.regression.predict(vessel.ensemble.estimate)
    perturbations = [
        _compute_refit_perturbations(coupling),
        _compute_posterior_perturbations(coupling, slice(DEFAULT_DRAW_COUNT)),
    ]
    deviations = np.concatenate([group / len(group) ** 0.5 for group in perturbations])
    modes = structure.downweight_drops(deviations).reshape(-1, drop.size)

    residual = structure.downweight_drops(vessel.ensemble.residual)
    noise_variance = compute_autocorrelation_time(residual) * compute_rms(residual) ** 2
    noise_variance += (MIN_RELATIVE_NOISE * compute_rms(drop)) ** 2
    # The next run is assumed to be saved at the time step of the others.
    noise_variance *= coupling.step_count / coupling.run_step_count
    signal_to_noise = np.linalg.eigvalsh(modes @ modes.T).clip(0) / noise_variance
    return float(np.log2(1 + signal_to_noise).sum() / 2)
