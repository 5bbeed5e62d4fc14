import numpy as np
import pytest

from bayes_cardio.flow import Inflow
from tests.assertions import expect_error, expect_warnings


def test_inflow_repeats_from_nonzero_start_time():
    with expect_warnings("nonzero_start_time") as findings:
        inflow = Inflow([2, 2.5, 3], [1, 3, 1])
    assert findings[0].values["start_time"] == 2
    np.testing.assert_allclose(inflow.at(np.array([0, 0.25, 1.5, 7.75])), [1, 2, 3, 2])


@pytest.mark.parametrize(
    ("time", "flow", "names"),
    [
        ([0, 1], [1], ["inflow", "numbers"]),
        ([0], [1], ["inflow", "time"]),
        ([0, 1], [1, np.nan], ["inflow", "finite"]),
        ([1, 0], [1, 1], ["inflow", "time"]),
        ([0, 1], [0, 0], ["inflow", "zero"]),
        ([0, 1], [-1, -1], ["inflow", "negative"]),
    ],
)
def test_inflow_rejects_invalid_waveform(time, flow, names):
    with expect_error(*names):
        Inflow(time, flow)
