import numpy as np
import pytest
from scipy import special

from bayes_cardio.ap import simd


@pytest.mark.parametrize(
    ("approximation", "exact_function", "points"),
    [
        (simd.exp, np.exp, np.linspace(-20, 20, 999)),
        (simd.log, np.log, np.geomspace(1e-9, 1e9, 999)),
        (simd.linoid, lambda x: 1 / special.exprel(-x), np.r_[np.linspace(-9, 9, 999), 0, 1e-6]),
    ],
)
def test_approximation_matches_exact_function(approximation, exact_function, points):
    points = points.astype(np.float32)
    expected = exact_function(points.astype(float))
    np.testing.assert_allclose([approximation(x) for x in points], expected, rtol=3e-6)


def test_sigmoid_saturates_without_overflow():
    assert simd.sigmoid(np.float32(1e9)) == 1
    assert 0 < simd.sigmoid(np.float32(-1e9)) < 1e-20


def test_compile_float32_keeps_literals_in_single_precision():
    simd.linoid(np.float32(1))
    return_types = [str(signature.return_type) for signature in simd.linoid.nopython_signatures]
    assert return_types == ["float32"]
