"""The regression problems of the inference benchmarks. The tests use some of them too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy import stats

from bayes_cardio.surrogates.basis.legendre import Legendre
from benchmarks import SHARED_DATA
from benchmarks.measurement import is_within

type Bounds = Sequence[tuple[float, float]]  # (low, high) for each input

TEST_ROW_COUNT = 2000

AORTA_STEP_COUNT = 302  # the last steps of the run, after its transient
AORTA_TRAINING_ROWS = 202
AORTA_INLET_COLUMN = 7

SPARSE_TERM_COUNT = 30
SPARSE_RELATIVE_NOISE = 0.05  # of the signal's SD

ISHIGAMI_BOUNDS = [(-np.pi, np.pi)] * 3
CIRCUIT_BOUNDS = [(50, 150), (25, 70), (0.5, 3), (1.2, 2.5), (0.25, 1.2), (50, 300)]
BOREHOLE_BOUNDS = [
    (0.05, 0.15),
    (100, 50_000),
    (63_070, 115_600),
    (990, 1110),
    (63.1, 116),
    (700, 820),
    (1120, 1680),
    (9855, 12_045),
]
BOREHOLE_INPUTS = [
    stats.norm(0.1, 0.0161812),
    stats.lognorm(1.0056, scale=np.exp(7.71)),
    *BOREHOLE_BOUNDS[2:],
]


@dataclass(frozen=True)
class Problem:
    """Training and test data over (row, column), with the basis's degree and any input bounds."""

    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    degree: int
    inputs: Bounds | None = None

    def create_basis(self) -> Legendre:
        return _create_basis(self.x, self.degree, self.inputs)

    def compute_error(self, estimate: np.ndarray) -> float:
        """Return the held-out RMSE relative to each output's SD, averaged over outputs."""
        rmse = np.sqrt(np.square(estimate - self.y_test).mean(axis=0))
        return float((rmse / self.y_test.std(axis=0)).mean())

    def compute_coverage(self, lower: np.ndarray, upper: np.ndarray) -> float:
        return float(is_within(self.y_test, lower, upper).mean())


def _create_basis(x: np.ndarray, degree: int, bounds: Bounds | None) -> Legendre:
    names = [f"x{index}" for index in range(x.shape[1])]
    return Legendre.learn(x, names, degree, inputs=bounds)


def load_aorta(degree: int, seed: int) -> Problem:
    """Regress the 3D aorta's 19 outlet flows on its pressures, with a random split of the steps."""
    pressure = np.loadtxt(SHARED_DATA / "aorta" / "Pgeneral")[-AORTA_STEP_COUNT:]
    flow = np.loadtxt(SHARED_DATA / "aorta" / "Qgeneral")[-AORTA_STEP_COUNT:]
    flow = np.delete(flow, AORTA_INLET_COLUMN, axis=1)
    order = np.random.default_rng(seed).permutation(AORTA_STEP_COUNT)
    train, test = np.split(order, [AORTA_TRAINING_ROWS])
    return Problem(pressure[train], flow[train], pressure[test], flow[test], degree)


def read_cardiac_table(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Read the inputs and the outputs of one of Strocchi and colleagues' data sets."""
    x = pd.read_csv(SHARED_DATA / "cardiac" / f"{name}-parameters.csv")
    y = pd.read_csv(SHARED_DATA / "cardiac" / f"{name}-outputs.csv")
    return x.to_numpy(), y.to_numpy()


def sample_problem(
    function: Callable[[np.ndarray], np.ndarray],
    bounds: Bounds,
    row_count: int,
    degree: int,
    seed: int,
) -> Problem:
    """Evaluate `function` at `row_count` uniform random rows, and at `TEST_ROW_COUNT` more."""
    low, high = np.transpose(bounds)
    x = np.random.default_rng(seed).uniform(low, high, (row_count + TEST_ROW_COUNT, len(bounds)))
    y = function(x)[:, None]
    return Problem(x[:row_count], y[:row_count], x[row_count:], y[row_count:], degree, bounds)


def create_sparse_problem(row_count: int, input_count: int, degree: int, seed: int) -> Problem:
    """Sample a noisy polynomial with randomly chosen terms and standard normal coefficients."""
    rng = np.random.default_rng([seed, 1])
    bounds = [(-1.0, 1.0)] * input_count

    def evaluate_polynomial(x: np.ndarray) -> np.ndarray:
        design = _create_basis(x, degree, bounds).design(x)
        active_terms = 1 + rng.choice(design.shape[1] - 1, SPARSE_TERM_COUNT, replace=False)
        signal = design[:, active_terms] @ rng.normal(size=SPARSE_TERM_COUNT)
        return signal + SPARSE_RELATIVE_NOISE * signal.std() * rng.normal(size=len(x))

    return sample_problem(evaluate_polynomial, bounds, row_count, degree, seed)


def evaluate_ishigami(x: np.ndarray) -> np.ndarray:
    return np.sin(x[:, 0]) * (1 + 0.1 * x[:, 2] ** 4) + 7 * np.sin(x[:, 1]) ** 2


def evaluate_borehole(x: np.ndarray) -> np.ndarray:
    """Return the flow of water through a borehole, with the inputs in their usual symbols."""
    r_w, r, t_u, h_u, t_l, h_l, length, k_w = x.T
    log_ratio = np.log(r / r_w)
    resistance = 1 + 2 * length * t_u / (log_ratio * r_w**2 * k_w) + t_u / t_l
    return 2 * np.pi * t_u * (h_u - h_l) / (log_ratio * resistance)


def evaluate_circuit(x: np.ndarray) -> np.ndarray:
    """Return the midpoint voltage of a push-pull circuit (Ben-Ari and Steinberg 2007)."""
    r_b1, r_b2, r_f, r_c1, r_c2, gain = x.T
    load = gain * (r_c2 + 9)
    base_voltage = 12 * r_b2 / (r_b1 + r_b2)
    return ((base_voltage + 0.74) * load + 11.35 * r_f + 0.74 * r_f * load / r_c1) / (load + r_f)


def evaluate_corner_peak(x: np.ndarray) -> np.ndarray:
    """Return Genz's corner peak integrand."""
    input_count = x.shape[1]
    weights = 0.3 / np.arange(1, input_count + 1)
    return (1 + x @ weights) ** -(input_count + 1.0)


# Each problem is a function of the seed. Its name gives rows × terms.
PROBLEMS: dict[str, Callable[[int], Problem]] = {
    "aorta, degree 1": partial(load_aorta, 1),
    "aorta, degree 2": partial(load_aorta, 2),
    "sparse 1,000 × 455": partial(create_sparse_problem, 1000, 12, 3),
    "sparse 1,000 × 1,820": partial(create_sparse_problem, 1000, 12, 4),
    "sparse 50,000 × 165": partial(create_sparse_problem, 50_000, 8, 3),
    "Ishigami 150 × 455": partial(sample_problem, evaluate_ishigami, ISHIGAMI_BOUNDS, 150, 12),
    "borehole 100 × 495": partial(sample_problem, evaluate_borehole, BOREHOLE_BOUNDS, 100, 4),
    "borehole 300 × 495": partial(sample_problem, evaluate_borehole, BOREHOLE_BOUNDS, 300, 4),
}
# These were not used to tune the RVM.
HELD_OUT: dict[str, Callable[[int], Problem]] = {
    "circuit 120 × 462": partial(sample_problem, evaluate_circuit, CIRCUIT_BOUNDS, 120, 5),
    "corner peak 200 × 462": partial(sample_problem, evaluate_corner_peak, [(0, 1)] * 5, 200, 6),
}
