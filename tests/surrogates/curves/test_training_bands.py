"""The coverage of an emulator's bands, on curves whose features move."""

import numpy as np
import pytest

import bayes_cardio as bc

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cardio.BayesCardioWarning")

TIME = np.linspace(0, 1, 100)
INPUTS = dict.fromkeys("abc", (0, 1))
X_TEST = bc.design(INPUTS, 256, seed=99)


def simulate_front(x):
    a, b, c = x.to_numpy().T[..., None]
    return (1 + 0.5 * b) / (1 + np.exp(-(TIME - 0.25 - 0.4 * a - 0.1 * b * c) / 0.01))


def simulate_pulse(x):
    a, b, c = x.to_numpy().T[..., None]
    return (1 + b) * np.exp(-(((TIME - 0.3 - 0.4 * a) / (0.04 + 0.04 * c)) ** 2))


def measure_coverage(emulator, simulate):
    """Return the coverage at frames that vary between runs, and where each curve is steep."""
    expected = simulate(X_TEST)
    prediction = emulator.predict(X_TEST)
    is_covered = ((prediction.lower <= expected) & (expected <= prediction.upper)).values
    sd = expected.std(axis=0)
    slope = abs(np.gradient(expected, axis=1))
    is_steep = slope > slope.max(axis=1, keepdims=True) / 4
    return is_covered[:, sd > sd.max() / 10].mean(), is_covered[is_steep].mean()


@pytest.fixture(scope="module")
def front_emulator():
    x = bc.design(INPUTS, 40)
    return bc.emulate(x, simulate_front(x), inputs=INPUTS)


def test_direct_bands_cover_moving_front(front_emulator):
    # Coverage has an SD of about 0.06 between designs.
    assert min(measure_coverage(front_emulator, simulate_front)) > 0.75


def test_propagated_sd_interval_covers_moving_front(front_emulator):
    result = bc.propagate(front_emulator, samples=2048, draws=60)
    expected = simulate_front(bc.design(INPUTS, 2**14)).std(axis=0)
    is_covered = (result.output_sd_lower <= expected) & (expected <= result.output_sd_upper)
    assert is_covered[expected > expected.max() / 10].mean() > 0.75


def test_direct_draws_match_bands_at_front(front_emulator):
    x = X_TEST[:16]
    draws = front_emulator.functions(1000)(x).values
    prediction = front_emulator.predict(x)
    is_covered = (prediction.lower.values <= draws) & (draws <= prediction.upper.values)
    is_front = abs(prediction.estimate.values - 0.6) < 0.3
    coverage = is_covered.mean(axis=0)
    assert (coverage.mean(), coverage[is_front].mean()) == pytest.approx((0.9, 0.9), abs=0.04)


@pytest.mark.parametrize(
    ("simulate", "row_count", "variant"), [(simulate_pulse, 8, "auto"), (simulate_front, 40, "M1")]
)
def test_bands_cover_moving_feature_on_average(simulate, row_count, variant):
    coverages = []
    for seed in range(5):
        x = bc.design(INPUTS, row_count, seed=seed)
        emulator = bc.emulate(x, simulate(x), inputs=INPUTS, variant=variant)
        coverages.append(measure_coverage(emulator, simulate))
    assert np.mean(coverages, axis=0) == pytest.approx([0.9, 0.9], abs=0.09)


def test_direct_bands_do_not_depend_on_whether_coordinates_lie_below_one():
    x = bc.design(INPUTS, 12)
    curves = np.outer(1 / (1 + np.exp(4 - 8 * x.a)), [0.6, 0.8])
    fraction, percentage = (
        bc.emulate(x, scale * curves, embedding="pca", components=1) for scale in (1, 128)
    )
    assert fraction.fits[0].output_bounds == {}
    for name in ("estimate", "sd"):
        expected = percentage.predict(X_TEST)[name]
        np.testing.assert_allclose(128 * fraction.predict(X_TEST)[name], expected, rtol=0.01)


def test_emulate_selects_direct_variant_for_few_runs_of_many_inputs():
    x = bc.design(dict.fromkeys("abcdefgh", (0, 1)), 8)
    assert (
        bc.emulate(x, simulate_front(x.iloc[:, :3]), components=1).settings["variant"] == "direct"
    )
