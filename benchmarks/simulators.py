"""Analytic simulators for the study's benchmarks and tests. Each takes a DataFrame of rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

TIME = np.linspace(0, 1, 41)

PRODUCT_INPUTS = {"early": (-1, 1), "middle": stats.norm(0, 0.5), "late": (-1, 1)}
GAINS = np.array([1.5 - TIME, 0.3 + np.sin(np.pi * TIME), 0.2 + 1.5 * TIME**2])  # (input, time)
FACTOR_VARIANCES = [1 / 2, 1 / 4, 1 / 5]  # of each g in `evaluate_product`

OUTLETS = {f"{name}{index}": stats.lognorm(0.3) for index in (1, 2) for name in ("Rp", "C", "Rd")}
INFLOW_HARMONICS = [180, 300, 150]  # the mean first
INFLOW_PEAK_TIME = 0.85

TUBE_INPUTS = {
    "flow": stats.gamma(9, scale=1 / 9),
    "viscosity": (0.7, 1.3),
    "radius": stats.lognorm(0.1),
}


def evaluate_product(x: pd.DataFrame) -> pd.DataFrame:
    """Return Π (1 + gain_i(t) g_i(x_i)) over (row, time), where each g has the mean 0."""
    factors = np.array([np.sin(np.pi * x.early / 2), x.middle, 1.5 * x.late**2 - 0.5])
    return pd.DataFrame((1 + factors[..., None] * GAINS[:, None]).prod(axis=0), x.index, TIME)


def compute_product_indices() -> tuple[np.ndarray, np.ndarray]:
    """Return the product's total indices over (time, input), and their variance-weighted means."""
    first_order_variances = (GAINS**2).T * FACTOR_VARIANCES
    second_moment = (1 + first_order_variances).prod(axis=1, keepdims=True)
    total_variances = first_order_variances * second_moment / (1 + first_order_variances)
    variance = second_moment - 1
    return total_variances / variance, total_variances.sum(axis=0) / variance.sum()


def simulate_windkessel(x: pd.DataFrame) -> pd.DataFrame:
    """Return the periodic pressure of two RCR outlets in parallel, over (row, time)."""
    derivative = 2j * np.pi * np.arange(len(INFLOW_HARMONICS))

    def compute_impedance(outlet: int) -> np.ndarray:
        proximal = x[[f"Rp{outlet}"]].values / 10
        distal = x[[f"Rd{outlet}"]].values
        capacitance = x[[f"C{outlet}"]].values
        return proximal + 1 / (1 / distal + derivative * capacitance)

    impedance = 1 / (1 / compute_impedance(1) + 1 / compute_impedance(2))
    phasors = np.exp(derivative[:, None] * (TIME - INFLOW_PEAK_TIME))
    return pd.DataFrame(((impedance * INFLOW_HARMONICS) @ phasors).real, x.index, TIME)


def simulate_systolic(x: pd.DataFrame) -> pd.Series:
    return simulate_windkessel(x).max(axis=1)


def evaluate_ishigami(x: pd.DataFrame) -> pd.Series:
    return np.sin(x.a) * (1 + 0.1 * x.c**4) + 7 * np.sin(x.b) ** 2


def evaluate_kinked(x: pd.DataFrame) -> pd.Series:
    return np.maximum(x.a, x.b) + abs(x.c) / 2 + 0.3 * x.a * x.d


def evaluate_poiseuille(x: pd.DataFrame) -> pd.Series:
    return x.flow * x.viscosity / x.radius**4 + (x.flow / x.radius**2) ** 2 / 2 - 1


def evaluate_saturating(x: pd.DataFrame) -> pd.Series:
    return np.tanh(x.a + x.b * x.c / 2) + 0.2 * x.d + 0.1 * np.cos(2 * x.e)


class CoverageCase(NamedTuple):
    """A test of the intervals of `bc.propagate`. A curve is emulated, and tested at its end."""

    function: Callable[[pd.DataFrame], pd.Series | pd.DataFrame]
    inputs: dict[str, Any]
    run_count: int
    method: str = "auto"  # of `bc.fit`, for a scalar output


COVERAGE_CASES = {
    "Windkessel, systolic": CoverageCase(simulate_systolic, OUTLETS, 64),
    "The same, by the RVM": CoverageCase(simulate_systolic, OUTLETS, 64, method="rvm"),
    "Windkessel, a frame of the waveform": CoverageCase(simulate_windkessel, OUTLETS, 64),
    "A narrowed tube": CoverageCase(evaluate_poiseuille, TUBE_INPUTS, 32),
    "A saturating response": CoverageCase(
        evaluate_saturating, dict.fromkeys("abcde", stats.norm()), 96
    ),
    "Ishigami": CoverageCase(evaluate_ishigami, dict.fromkeys("abc", (-np.pi, np.pi)), 64),
    "A maximum and a modulus": CoverageCase(
        evaluate_kinked, dict.fromkeys("abcd", stats.norm()), 64
    ),
}
