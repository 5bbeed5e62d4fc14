"""Time and memory against the number of rows: ``python -m benchmarks.scaling``."""

import time
import tracemalloc

import numpy as np

import bayes_cardio as bc
from benchmarks.markdown import Record, print_records

ROW_COUNTS = (10_000, 100_000, 1_000_000)
INPUT_COUNT = 8
DEGREE = 3  # which gives 165 terms


def create_data(row_count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (row_count, INPUT_COUNT))
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + rng.normal(0, 0.05, row_count)
    return x, y


def measure_fits(x: np.ndarray, y: np.ndarray) -> Record:
    """Time each method. NUTS's work is also counted in gradients, which have no timing noise."""
    record = {}
    for method in ("ols", "rvm", "nuts"):
        start = time.perf_counter()
        fit = bc.fit(x, y, method, DEGREE)
        record[f"{method.upper()} fit, s"] = time.perf_counter() - start
    record["Gradients per draw"] = float(fit.sampled(0).statistics["n_steps"].mean())
    return record


def measure_prediction(x: np.ndarray, y: np.ndarray) -> Record:
    """Time the RVM's prediction of every row, and trace the memory of that and of its fit."""
    tracemalloc.start()
    fit = bc.fit(x, y, degree=DEGREE)
    start = time.perf_counter()
    predicted = fit.predict(x)
    seconds = time.perf_counter() - start
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return {
        "RVM predict, s": seconds,
        "Peak MB beyond data and result": (peak_bytes - predicted.nbytes) / 1e6,
    }


def measure_row_count(row_count: int) -> Record:
    x, y = create_data(row_count)
    return {"Rows": f"{row_count:,}"} | measure_fits(x, y) | measure_prediction(x, y)


def main() -> None:
    measure_row_count(1000)  # compile before timing
    print_records("Rows", [measure_row_count(row_count) for row_count in ROW_COUNTS])


if __name__ == "__main__":
    main()
