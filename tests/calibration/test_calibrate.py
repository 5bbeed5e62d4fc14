import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import special, stats

import bayes_cardio as bc
from benchmarks.inverse_problems import SHAPES
from tests.assertions import expect_error, expect_warnings, get_codes, get_finding
from tests.calibration.support import NORMAL_PRIORS, assert_moments, compute_normal_posterior

SLOPES = np.array([[1.0, 1.0, 0.0], [0.5, -0.2, 0.0]])
OBSERVED = {"sum": 1.0, "dP/dt": 0.2}
TIME = np.linspace(0, 1, 60)


def simulate_linear(row):
    return dict(zip(OBSERVED, SLOPES @ [row[name] for name in "abc"], strict=True))


@pytest.fixture(scope="module")
def simulated_rows():
    """The rows at which the `linear_result` fixture ran its simulator."""
    return []


@pytest.fixture(scope="module")
def linear_result(simulated_rows):
    def record_row(row):
        simulated_rows.append(tuple(row.values()))
        return simulate_linear(row)

    return bc.calibrate(record_row, OBSERVED, {"dP/dt": 0.5, "sum": 0.05}, NORMAL_PRIORS)


def test_calibrate_matches_closed_form_for_linear_simulator(linear_result):
    mean, sd = compute_normal_posterior(SLOPES, [1.0, 0.2], np.diag([0.05, 0.5]) ** 2)
    assert linear_result.converged
    assert linear_result.matches
    assert linear_result.runs < 400
    assert_moments(linear_result.posterior, mean, sd)
    np.testing.assert_allclose([*linear_result.most_probable.values()], mean, atol=0.02)


def test_calibrate_reports_identifiability(linear_result):
    assert linear_result.findings[0].code == "converged"
    assert str(linear_result.runs) in linear_result.verdict[0]
    assert get_finding(linear_result.findings, "inputs_uninformed").values["inputs"] == "c"
    combinations = get_finding(linear_result.findings, "combinations_determined").values[
        "combinations"
    ]
    assert "0.71 a + 0.71 b (" in combinations.replace("0.71 b + 0.71 a", "0.71 a + 0.71 b")
    assert combinations.split(";")[0].endswith(("(3%)", "(4%)"))  # 0.05 / √2


def test_calibration_round_trips_and_propagates(linear_result, tmp_path):
    linear_result.save(tmp_path / "calibration.nc")
    tree = az.from_netcdf(tmp_path / "calibration.nc")
    loaded = bc.load(tmp_path / "calibration.nc")
    assert {"posterior", "prior", "posterior_predictive", "observed_data"} <= {*tree.children}
    assert [*az.summary(tree).index] == [*"abc"]
    assert repr(loaded) == repr(linear_result)
    for name, group in linear_result.groups.items():
        xr.testing.assert_equal(loaded.groups[name], group)
    # The data fix the sum, so its predictive variance is twice the noise variance.
    assert tree.posterior_predictive["sum"].std() == pytest.approx(0.05 * np.sqrt(2), rel=0.15)
    for draws in (loaded, tree):
        propagated = bc.propagate(bc.Simulator(lambda x: x.a + x.b, vectorised=True), draws)
        assert propagated.output_sd.item() == pytest.approx(0.05, rel=0.15)
    page = bc.report.build(tmp_path).read_text()
    assert page.count("<img") == 3  # the marginals, the pairs and the posterior predictive


def test_calibrate_resumes_from_checkpoint(linear_result, simulated_rows, tmp_path):
    calls = []

    def record_call(row):
        calls.append(row)
        return simulate_linear(row)

    def list_simulated_rows(checkpoint):
        calls.clear()
        resumed = bc.calibrate(
            record_call, [1.0, 0.2], [0.05, 0.5], NORMAL_PRIORS, checkpoint=checkpoint
        )
        xr.testing.assert_equal(resumed.posterior, linear_result.posterior)
        return [tuple(row.values()) for row in calls]

    assert len(simulated_rows) == linear_result.runs
    # A draw that NUTS repeats may be read from the checkpoint.
    assert set(list_simulated_rows(tmp_path)) == set(simulated_rows)
    assert not list_simulated_rows(tmp_path)


def test_calibrate_matches_quadrature_for_skewed_and_bounded_priors():
    inputs = {"R": stats.gamma(4, scale=0.25), "C": (0.5, 2)}

    def simulate_decay(x):
        return pd.DataFrame(np.exp(-TIME / (x.R * x.C).to_numpy()[:, None]), columns=TIME)

    observed = pd.Series([0.72, 0.45], [0.4, 0.95])  # between frames
    result = bc.calibrate(bc.Simulator(simulate_decay, vectorised=True), observed, 0.03, inputs)
    rows = bc.design(inputs, 2**17)
    residuals = (
        np.exp(-observed.index.values / (rows.R * rows.C).to_numpy()[:, None]) - observed.values
    )
    weights = stats.norm.pdf(residuals / 0.03).prod(axis=1)
    mean = np.average(rows, axis=0, weights=weights)
    sd = np.average((rows - mean) ** 2, 0, weights) ** 0.5
    assert_moments(result.posterior, mean, sd, tolerance=0.02)


def test_calibrate_infers_noise_sd_from_residuals():
    observed = 0.5 + TIME + np.random.default_rng(0).normal(0, 0.1, 60)
    result = bc.calibrate(lambda row: row["a"] + row["b"] * TIME, observed, inputs=NORMAL_PRIORS)
    squares = np.polyfit(TIME, observed, 1, full=True)[1].item()
    expected = np.sqrt(squares / stats.chi2(58).median())  # under flat priors
    assert result.posterior.noise_sd.median().item() == pytest.approx(expected, rel=0.03)


def test_calibrate_matches_quadrature_on_banana():
    result = SHAPES["banana"].calibrate()
    assert result.converged

    # In the coordinates a and b - a², the posterior is smooth and the Jacobian is 1. The SD of
    # that residual shows whether the draws follow the ridge, which the moments of a and b do not.
    a, residual = np.meshgrid(np.linspace(-4, 4, 201), np.linspace(-0.8, 0.8, 201))
    b = a**2 + residual
    weights = special.softmax(-(a**2 + b**2 + (residual / 0.1) ** 2) / 2)
    values = np.array([a, b, residual])
    mean = np.tensordot(values, weights)
    sd = np.sqrt(np.tensordot(values**2, weights) - mean**2)
    posterior = result.posterior.assign(residual=lambda draws: draws.b - draws.a**2)
    assert_moments(posterior, mean, sd, tolerance=0.02)


def test_calibrate_rejects_inaccurate_local_gp():
    def simulate_rough(x):
        return x.a + x.b + 0.5 * np.sin(1e4 * x.a * x.b)

    with expect_warnings("surrogate_rejected"):
        result = bc.calibrate(
            bc.Simulator(simulate_rough, True), 0, 0.1, NORMAL_PRIORS, runs=300, draws=200
        )
    assert not result.converged
    assert result.runs <= 300


@pytest.mark.parametrize(
    ("observed", "code"), [([1, -1], "data_mismatch"), ([6, 6], "prior_conflict")]
)
def test_calibrate_reports_data_that_model_cannot_match(observed, code):
    with expect_warnings(code):
        result = bc.calibrate(lambda row: [row["a"]] * 2, observed, 0.1, {"a": stats.norm()})
    assert not result.matches
    assert result.findings[0].code == code


def test_calibrate_adds_fit_error_to_noise():
    x = bc.design(NORMAL_PRIORS, 4096)
    rng = np.random.default_rng(0)
    fit = bc.fit(x, (x.a + rng.normal(0, 0.4, 4096)).rename("p"), "ols", 1, inputs=NORMAL_PRIORS)
    result = bc.calibrate(fit, {"p": 0.5}, 0.3)
    assert (result.runs, result.converged) == (0, True)
    expected = compute_normal_posterior(np.eye(1, 3), [0.5], [[0.4**2 + 0.3**2]])
    assert_moments(result.posterior, *expected, tolerance=0.1)


def test_calibrate_correlates_emulator_error_across_frames():
    """Its error is a constant offset, so more frames determine the slope but not the level."""
    x = bc.design(NORMAL_PRIORS, 2048)
    rng = np.random.default_rng(0)
    curves = (x.a + rng.normal(0, 0.3, 2048)).to_numpy()[:, None] + np.outer(x.b, TIME - 0.5)
    emulator = bc.emulate(x, curves, inputs=NORMAL_PRIORS, degree=1, embedding="pca", components=2)
    observed = 0.5 + 0.2 * (TIME - 0.5)
    slopes = np.c_[np.ones(60), TIME - 0.5, np.zeros(60)]
    expected = compute_normal_posterior(slopes, observed, 0.3**2 + 0.1**2 * np.eye(60))
    assert_moments(bc.calibrate(emulator, observed, 0.1).posterior, *expected, tolerance=0.25)


def test_calibrate_warns_of_extrapolation():
    x = bc.design({"a": (0, 1)}, 16)
    with expect_warnings("posterior_extrapolated") as findings:
        bc.calibrate(bc.fit(x, 2 * x.a, "ols", 1), 4, 0.1, {"a": (0, 3)})
    assert findings[0].values["inputs"] == "a (100%)"


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"observed": {"Sum": 1}}, ["'Sum'", "'sum'"]),
        ({"observed": [1, 2, 3]}, ["observed", 3, "'sum'", "'dP/dt'"]),
        ({"observed": {"sum": "high"}}, ["observed", "sum", "'high'"]),
        ({"observed": {"sum": np.nan}}, ["observed", "20,000"]),
        ({"noise_sd": 0}, ["noise", "sum", 0]),
        ({"noise_sd": [1, -1]}, ["noise", "dP/dt", -1]),
        ({"noise_sd": {"sum": 1}}, ["noise_sd", "'dP/dt'"]),
        ({"noise_sd": None}, ["noise_sd"]),
        ({"inputs": None}, ["simulator", "inputs"]),
        ({"inputs": NORMAL_PRIORS | {"c": stats.poisson(2)}}, ["continuous", "'c'"]),
        ({"runs": 50}, ["runs", 50]),
        ({"model": lambda row: simulate_linear(row) if row["a"] > 0.5 else 1 / 0}, ["prior", 48]),
        ({"model": lambda row: 1 / 0}, ["ZeroDivisionError"]),
        ({"model": lambda row: TIME, "observed": TIME[:5]}, ["observed", 60, 5]),
        ({"model": lambda row: TIME, "observed": pd.Series([1], [70.0])}, ["time", 70]),
    ],
)
def test_calibrate_rejects_invalid_arguments(options, names):
    arguments = {
        "model": simulate_linear,
        "observed": OBSERVED,
        "noise_sd": 0.1,
        "inputs": NORMAL_PRIORS,
    }
    with expect_error(*names):
        bc.calibrate(**arguments | options)


def test_calibrate_corrects_inaccurate_local_gp_by_exact_weights():
    inputs = {f"p{i}": stats.norm() for i in range(24)}
    x = bc.design(inputs, 512)
    y = (x + 0.1 * x**3).sum(axis=1).rename("y")
    fit = bc.fit(x, y, "ols", 3, interaction=1, inputs=inputs)
    result = bc.calibrate(fit, {"y": 8}, noise_sd=0.8)
    assert result.converged
    assert result.effective_share < 0.7

    # The inputs are exchangeable, so their moments are pooled over a weighted prior sample.
    prior = np.random.default_rng(0).normal(size=(200_000, 24))
    weights = stats.norm.pdf((prior + 0.1 * prior**3).sum(axis=1), 8, 0.8)
    mean, square = (np.average((prior**n).mean(axis=1), weights=weights) for n in (1, 2))
    assert_moments(result.posterior, [mean] * 24, [np.sqrt(square - mean**2)] * 24)


@pytest.mark.filterwarnings("ignore::bayes_cardio.BayesCardioWarning")
def test_calibrate_reports_no_effective_draws():
    simulator = bc.Simulator(lambda x: x.a + x.b + 0.5 * np.sin(1e4 * x.a * x.b), vectorised=True)
    result = bc.calibrate(simulator, 0, 1e-6, NORMAL_PRIORS, runs=300, draws=200)
    assert "no_effective_draws" in get_codes(result.findings)
    assert 0 < result.effective_share < 0.1
