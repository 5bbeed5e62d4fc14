"""An adaptive exponential integrator that advances a block of cells at once, by SIMD.

Each state is written `dy/dt = forcing - decay * y`. The decay is integrated exactly, as in the
Rush-Larsen method, and the forcing by a second-order Adams predictor and a third-order corrector.
Their difference sets the step size. Every cell takes its own steps, so its trace depends neither on
the other cells nor on the output times.

The functions are compiled with fastmath, so restructuring an expression can change the results.
"""

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio.ap.courtemanche import (
    CA,
    INITIAL_STATE,
    PARAMETERS,
    REL_V,
    STATE_COUNT,
    VOLTAGE,
    H,
    J,
    compute_derivatives,
)
from bayes_cardio.ap.simd import LANE_COUNT, compile_float32, compile_kernel, exp, log

# Step-size control. The values are heuristics; `benchmarks/ap_solver.py` measures the error that
# they give against CVODES.
INITIAL_STEP = np.float32(0.005)  # ms, after each switch of the stimulus
MAX_STEP = np.float32(5)  # ms
MIN_STEP = np.float32(1e-7)  # ms; a cell that needs a shorter step fails
STEP_SAFETY_FACTOR = np.float32(0.85)  # on the step that would just meet the tolerance
MIN_STEP_RATIO = np.float32(0.2)  # of a step to the previous one
MAX_STEP_RATIO = np.float32(2)
EXCITABILITY_WEIGHT = np.float32(6)  # the extra weight on the error of a fully excitable cell
MAX_ERROR_NORM = np.float32(1e6)
# The local error allowed in one step, in each state's units.
TOLERANCE = np.full(STATE_COUNT, 4e-4, np.float32)
TOLERANCE[VOLTAGE] = 8e-3
TOLERANCE[CA] = 4e-7

MIN_SEGMENT_DURATION = 1e-18  # ms; a shorter segment cannot be integrated in single precision
MAX_ABSOLUTE_VOLTAGE = 500.0  # mV
NO_PREVIOUS_STEP = 1e6  # ms; a previous step so long that the corrector ignores it

# Keeps concentrations positive, and products of closed gates from becoming denormal.
STATE_FLOOR = np.full(STATE_COUNT, 1e-9, np.float32)
STATE_FLOOR[VOLTAGE] = -np.inf


@compile_kernel(compute_derivatives, exp)
def integrate_cells(
    parameters: Array,
    segment_edges: Array,
    stimuli: Array,
    frame_times: Array,
    tolerance: Array,
    traces: Array,
    peaks: Array,
    completed_count: Array,
    stop_flag: Array,
) -> None:
    """Integrate each cell from the published initial state, and write its voltage to `traces`.

    Args:
        parameters: The values of `PARAMETERS`, over (cell, parameter).
        segment_edges: The times in ms that bound the segments of constant stimulus.
        stimuli: The stimulus in pA/pF from `segment_edges[i]` to `segment_edges[i + 1]`.
        frame_times: The output times in ms.
        tolerance: The local error allowed in each state.
        traces: Receives the voltage in mV, over (cell, frame).
        peaks: Receives each cell's maximum voltage after time zero, or NaN if integration fails.
        completed_count: Its one element accumulates the number of completed cells.
        stop_flag: Setting its one element from another thread ends the integration.
    """
    shape = (STATE_COUNT, LANE_COUNT)
    state = np.zeros(shape, np.float32)
    # For compensated (Kahan) summation, without which the ions' slow drift is lost to rounding.
    compensation = np.zeros(shape, np.float32)
    derivative = np.zeros(shape, np.float32)
    decay = np.zeros(shape, np.float32)
    trial = np.zeros(shape, np.float32)
    increment = np.zeros(shape, np.float32)
    new_derivative = np.zeros(shape, np.float32)
    new_decay = np.zeros(shape, np.float32)
    forcing_slope = np.zeros(shape, np.float32)  # the forcing's time derivative over the last step
    corrector_weight = np.zeros(shape, np.float32)
    lane_parameters = np.empty((len(PARAMETERS), LANE_COUNT), np.float32)
    step = np.empty(LANE_COUNT, np.float32)
    previous_step = np.empty(LANE_COUNT, np.float32)
    error = np.empty(LANE_COUNT, np.float32)
    inverse_step = np.empty(LANE_COUNT, np.float32)
    time = np.empty(LANE_COUNT)
    proposed_step = np.empty(LANE_COUNT, np.float32)
    next_frame = np.empty(LANE_COUNT, np.int64)
    is_accepted = np.empty(LANE_COUNT, np.int32)

    for first_cell in range(0, len(parameters), LANE_COUNT):
        cell_count = min(LANE_COUNT, len(parameters) - first_cell)
        for lane in range(LANE_COUNT):
            # Unused lanes repeat the last cell.
            for i in range(len(lane_parameters)):
                lane_parameters[i, lane] = parameters[first_cell + min(lane, cell_count - 1), i]
            for i in range(STATE_COUNT):
                state[i, lane] = INITIAL_STATE[i]
        next_frame[:] = 0
        compensation[:] = 0
        is_accepted[:] = False
        peaks[first_cell : first_cell + cell_count] = -np.inf

        for segment, stimulus in enumerate(stimuli):
            start, end = segment_edges[segment], segment_edges[segment + 1]
            time[:] = start
            proposed_step[:] = INITIAL_STEP
            step[:] = 0
            previous_step[:] = NO_PREVIOUS_STEP
            forcing_slope[:] = 0
            compute_derivatives(state, lane_parameters, stimulus, step, derivative, decay)

            active_count = cell_count if end - start > MIN_SEGMENT_DURATION else 0
            while active_count:
                if stop_flag[0]:
                    return
                for lane in range(LANE_COUNT):
                    step[lane] = min(proposed_step[lane], end - time[lane])
                    inverse_step[lane] = np.float32(1) / max(step[lane], np.float32(1e-20))
                    error[lane] = 0

                # Predictor: extrapolate the forcing along its last time derivative.
                for i in range(STATE_COUNT):
                    for lane in range(LANE_COUNT):
                        h = step[lane]
                        phi1, phi2, phi3 = _compute_phi_functions(decay[i, lane] * h)
                        increment[i, lane] = h * (
                            phi1 * derivative[i, lane] + h * phi2 * forcing_slope[i, lane]
                        )
                        corrector_weight[i, lane] = (
                            h * h * (h * (phi3 + phi3) + previous_step[lane] * phi2)
                        ) / (h + previous_step[lane])
                        trial[i, lane] = max(state[i, lane] + increment[i, lane], STATE_FLOOR[i])
                compute_derivatives(
                    trial, lane_parameters, stimulus, step, new_derivative, new_decay
                )

                # Corrector: use the forcing's derivative over this step.
                for i in range(STATE_COUNT):
                    for lane in range(LANE_COUNT):
                        change = trial[i, lane] - state[i, lane]
                        new_slope = (
                            new_derivative[i, lane] - derivative[i, lane] + decay[i, lane] * change
                        ) * inverse_step[lane]
                        correction = corrector_weight[i, lane] * (
                            new_slope - forcing_slope[i, lane]
                        )
                        error[lane] += (correction / tolerance[i]) ** 2
                        total = increment[i, lane] + correction + compensation[i, lane]
                        increment[i, lane] = max(total, STATE_FLOOR[i] - state[i, lane])
                        trial[i, lane] = state[i, lane] + increment[i, lane]
                compute_derivatives(
                    trial, lane_parameters, stimulus, step, new_derivative, new_decay
                )

                # The model has added the implicit opening of the release gate v to `trial`.
                for lane in range(LANE_COUNT):
                    increment[REL_V, lane] = trial[REL_V, lane] - state[REL_V, lane]
                for lane in range(LANE_COUNT):
                    error[lane] = _compute_error_norm(error[lane], state[H, lane] * state[J, lane])
                    proposed_step[lane] = _propose_step(step[lane], error[lane])

                # Accept or reject each cell's step, and write its output.
                active_count = 0
                for lane in range(cell_count):
                    cell = first_cell + lane
                    is_accepted[lane] = error[lane] <= 1 and step[lane] > 0
                    if is_accepted[lane]:
                        is_last_step = step[lane] >= np.float32(end - time[lane])
                        new_time = end if is_last_step else time[lane] + step[lane]
                        voltage, new_voltage = state[VOLTAGE, lane], trial[VOLTAGE, lane]
                        endpoints = (
                            voltage,
                            new_voltage,
                            derivative[VOLTAGE, lane],
                            new_derivative[VOLTAGE, lane],
                        )
                        next_frame[lane] = _interpolate_frames(
                            traces[cell],
                            frame_times,
                            next_frame[lane],
                            time[lane],
                            new_time,
                            endpoints,
                        )
                        if new_time > 0 and new_voltage > peaks[cell]:
                            peaks[cell] = new_voltage
                        time[lane] = new_time
                        previous_step[lane] = step[lane]
                    has_stalled = time[lane] < end and proposed_step[lane] < MIN_STEP
                    if has_stalled or abs(state[VOLTAGE, lane]) > MAX_ABSOLUTE_VOLTAGE:
                        peaks[cell] = np.nan
                        return
                    active_count += time[lane] < end

                # Advance the accepted lanes.
                for i in range(STATE_COUNT):
                    for lane in range(LANE_COUNT):
                        if is_accepted[lane]:
                            change = trial[i, lane] - state[i, lane]
                            forcing_change = (
                                new_derivative[i, lane]
                                - derivative[i, lane]
                                + new_decay[i, lane] * change
                            )
                            forcing_slope[i, lane] = forcing_change * inverse_step[lane]
                            derivative[i, lane], decay[i, lane] = (
                                new_derivative[i, lane],
                                new_decay[i, lane],
                            )
                            state[i, lane], compensation[i, lane] = (
                                trial[i, lane],
                                increment[i, lane] - change,
                            )
            completed_count[0] += (
                cell_count * (end - start) / (segment_edges[-1] - segment_edges[0])
            )


@compile_float32
def _compute_phi_functions(z: float) -> tuple[float, float, float]:
    """Compute φ₁, φ₂ and φ₃ at -z: integrals on [0, 1] of `exp(-z (1 - s))` times 1, s, s²/2."""
    if z < 0.5:  # the closed forms suffer cancellation
        phi3 = 1.0 / 6.0 - z * (1.0 / 24.0 - z * (1.0 / 120.0 - z * (1.0 / 720.0 - z / 5040.0)))
        phi2 = 0.5 - z * phi3
        return 1.0 - z * phi2, phi2, phi3
    inverse = 1.0 / z
    phi1 = (1.0 - exp(-z)) * inverse
    phi2 = (1.0 - phi1) * inverse
    return phi1, phi2, (0.5 - phi2) * inverse


@compile_float32
def _compute_error_norm(squared_error: float, excitability: float) -> float | np.float32:
    """Compute the error relative to the tolerance, weighted up where excitability amplifies it."""
    norm = np.sqrt(squared_error) * (1.0 + EXCITABILITY_WEIGHT * excitability)
    return norm if norm < MAX_ERROR_NORM else MAX_ERROR_NORM  # unlike `min`, this replaces NaN


@compile_float32
def _propose_step(step: float, error_norm: float) -> float | np.float32:
    """Propose the next step size, for a local error that grows as the cube of the step."""
    ratio = STEP_SAFETY_FACTOR * exp(-log(error_norm + 1e-6) / 3.0)
    return min(step * min(max(ratio, MIN_STEP_RATIO), MAX_STEP_RATIO), MAX_STEP)


@compile_float32
def _interpolate_frames(
    trace: Array,
    frame_times: Array,
    frame: int,
    start: float,
    end: float,
    endpoints: tuple[float, ...],
) -> int:
    """Fill `trace` from `frame` up to the time `end`, by cubic Hermite interpolation.

    `endpoints` holds the voltage at `start` and `end`, then its derivative at both. Returns the
    index of the next frame.
    """
    start_voltage, end_voltage, start_derivative, end_derivative = endpoints
    step = np.float32(end - start)
    change = end_voltage - start_voltage
    start_tangent = step * start_derivative
    end_tangent = step * end_derivative
    while frame < len(frame_times) and frame_times[frame] <= end:
        s = np.float32(frame_times[frame] - start) / step
        curvature = (1.0 - s) * (start_tangent - change) + s * (change - end_tangent)
        trace[frame] = start_voltage + s * (change + (1.0 - s) * curvature)
        frame += 1
    return frame
