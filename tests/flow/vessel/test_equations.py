import numpy as np
import pytest

from bayes_cardio.flow.vessel.equations import compute_spline_derivative


@pytest.mark.parametrize(("row_count", "tolerance"), [(20, 1e-3), (21, 1e-3), (33, 2e-2)])
def test_spline_derivative_is_accurate_at_cycle_ends(row_count, tolerance):
    phase = 2 * np.pi * np.arange(row_count)[:, None] / 20 + [0, 1]
    derivative = compute_spline_derivative(np.sin(phase)) * 10 / np.pi
    np.testing.assert_allclose(derivative, np.cos(phase), atol=tolerance)
