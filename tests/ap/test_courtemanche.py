import numpy as np
import pytest
from scipy import optimize, special

from bayes_cardio.ap import courtemanche


@pytest.mark.parametrize("feedback", [0, 0.5, 30, 1e3, 1e6])
@pytest.mark.parametrize("drive", [-300, -5, 0, 3, 20, 50, 400])
def test_feedback_gate_matches_bracketing_solver(drive, feedback):
    expected = optimize.brentq(lambda s: s - special.expit(drive - feedback * s), 0, 1, xtol=1e-14)
    actual = courtemanche._solve_feedback_gate(np.float32(drive), np.float32(feedback))
    assert actual == pytest.approx(expected, rel=0.01, abs=1e-7)
