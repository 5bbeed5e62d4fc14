"""A short chain of Hamiltonian Monte Carlo (HMC) from a mode, at a fixed cost.

It approximates a posterior that NUTS would sample exactly. The step size adapts throughout and
convergence is not checked, so use it only where an exact counterpart exists.
"""

from collections.abc import Callable

import numpy as np

from bayes_cardio._utils.arrays import Array

# With these, prediction intervals matched those of NUTS on the development functions of
# benchmarks/few_runs.py. No other values were tried.
LEAPFROG_STEP_COUNT = 10
INITIAL_STEP_SIZE = 0.3
STEP_SIZE_JITTER = 0.4  # relative; it prevents periodic trajectories
TARGET_ACCEPT = 0.75
ADAPTATION_DELAY = 3  # the number of trajectories after which the adaptation's variance halves

PROBE_COUNT = 4  # Hessian-vector products that estimate the coordinates' scales
PROBE_LENGTH = 1e-3  # of their finite differences
MAX_ENERGY_ERROR = 50  # a trajectory beyond it has diverged, and is abandoned

# From a point, (coordinate,), to the log density and its gradient.
type LogDensity = Callable[[Array], tuple[float, Array]]


def run_short_chain(
    log_density: LogDensity, mode: Array, draw_count: int, rng: np.random.Generator
) -> Array:
    """Draw points from a posterior whose prior is standard normal.

    Args:
        log_density: The log posterior density.
        mode: The starting point, (coordinate,).
        draw_count: The number of trajectories.
        rng: The source of the momenta.

    Returns:
        The point after each trajectory, (draw, coordinate).
    """
    point = mode
    value, gradient = log_density(point)
    scales = _estimate_scales(log_density, point, gradient, rng)
    step_size = INITIAL_STEP_SIZE
    draws = np.empty((draw_count, len(point)))
    for index in range(draw_count):
        steps = scales * step_size * (1 + STEP_SIZE_JITTER * rng.uniform(-1, 1))
        momentum = rng.standard_normal(len(point))
        proposal, acceptance = _integrate_trajectory(
            log_density, point, value, gradient, momentum, steps
        )
        if rng.random() < acceptance:
            point, value, gradient = proposal
        step_size *= np.exp((acceptance - TARGET_ACCEPT) / np.sqrt(1 + index / ADAPTATION_DELAY))
        draws[index] = point
    return draws


def _estimate_scales(
    log_density: LogDensity, mode: Array, gradient: Array, rng: np.random.Generator
) -> Array:
    """Equilibrate the Hessian by its row norms (Dauphin, de Vries and Bengio 2015)."""
    probes = rng.choice([-PROBE_LENGTH, PROBE_LENGTH], (PROBE_COUNT, len(mode)))
    products = [(log_density(mode + probe)[1] - gradient) / PROBE_LENGTH for probe in probes]
    row_norms = np.sqrt(np.square(products).mean(axis=0))
    return 1 / np.sqrt(np.fmax(row_norms, 1))  # no wider than the prior


def _integrate_trajectory(
    log_density: LogDensity,
    point: Array,
    value: float,
    gradient: Array,
    momentum: Array,
    steps: Array,
) -> tuple[tuple[Array, float, Array], float]:
    """Return a trajectory's last point, value and gradient, and its acceptance probability."""
    initial_energy = momentum @ momentum / 2 - value
    for _ in range(LEAPFROG_STEP_COUNT):
        momentum = momentum + steps / 2 * gradient
        point = point + steps * momentum
        value, gradient = log_density(point)
        momentum = momentum + steps / 2 * gradient
        energy_error = momentum @ momentum / 2 - value - initial_energy
        if not energy_error < MAX_ENERGY_ERROR:
            return (point, value, gradient), 0.0
    return (point, value, gradient), np.exp(-max(energy_error, 0))
