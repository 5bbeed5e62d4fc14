"""The noise models, through `calibrate`: each by name, and the default's selection among them."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

import bayes_cardio as bc
from benchmarks import SHARED_DATA
from benchmarks import waveform_problems as waveforms
from tests.assertions import expect_error, expect_warnings, get_codes, get_finding
from tests.calibration.support import (
    assert_moments,
    compute_grid_posterior,
    compute_normal_posterior,
    create_linear_simulator,
    get_priors,
)

TIME = np.linspace(0, 1, 200)
GRID = np.linspace(-4, 4, 8001)
DECAY_SLOPES = np.c_[np.exp(-3 * TIME), np.ones(200)]


def get_selected_model(result):
    return get_finding(result.findings, "noise_selected").values["models"]["y"]


@pytest.mark.filterwarnings("ignore::bayes_cardio.BayesCardioWarning")
@pytest.mark.parametrize("white_sd", [None, 0.03], ids=["inferred", "on top of noise_sd"])
def test_default_widens_posterior_for_autoregressive_noise(white_sd):
    rng = np.random.default_rng(0)
    noise = 0.1 * waveforms.draw_autoregressive_noise(rng, 200) + rng.normal(0, white_sd or 0, 200)
    observed = DECAY_SLOPES @ [1, 0.3] + noise
    simulator = create_linear_simulator(DECAY_SLOPES)
    result = bc.calibrate(simulator, observed, white_sd, get_priors(2), draws=400)
    covariance = 0.1**2 * linalg.toeplitz(0.95 ** np.arange(200)) + (white_sd or 0) ** 2 * np.eye(
        200
    )
    mean, sd = compute_normal_posterior(DECAY_SLOPES, observed, covariance)
    summary = result.summary().loc[["a", "b"]]
    # Five independent stretches determine the noise only roughly. White noise gives a fifth.
    assert (abs(np.log(summary.sd / sd)) < np.log(2.5)).all()
    assert (abs(summary.estimate - mean) < 1.5 * sd).all()
    assert "correlated in time" in get_selected_model(result)
    assert get_finding(result.findings, "noise_effect").values["width_ratio"] < 0.5


def test_default_infers_shift_of_periodic_curve():
    inputs = pd.Series(waveforms.MEDIANS)
    pressure = waveforms.simulate_pressure(inputs.to_frame().T, shift=0.014).to_numpy()[0]
    observed = pressure + np.random.default_rng(0).normal(0, 0.5, 200)
    result = waveforms.calibrate_waveform(observed, draws=400)
    expected = pd.concat([inputs, pd.Series({"noise_sd": 0.5, "time_shift": 0.014})])
    summary = result.summary().loc[expected.index]
    assert (abs(summary.estimate - expected) < 5 * summary.sd).all()
    assert summary.sd["time_shift"] < 0.001
    propagated = bc.propagate(bc.Simulator(lambda x: x.sum(axis=1), vectorised=True), result)
    assert propagated.output_mean.item() == pytest.approx(summary.estimate[:3].sum(), rel=1e-3)


@pytest.mark.parametrize("time", [TIME[::25], TIME[::5]], ids=["short", "unrelated"])
def test_default_takes_array_for_numbers(time):
    slopes = time[:, None] * (1 if len(time) < 12 else (-1) ** np.arange(len(time))[:, None])
    result = bc.calibrate(
        create_linear_simulator(slopes), slopes[:, 0], 0.1, get_priors(1), draws=400
    )
    assert "noise_selected" not in get_codes(result.findings)


@pytest.mark.parametrize(
    ("noise", "code"), [("auto", "model_discrepancy"), ("independent", "residuals_autocorrelated")]
)
def test_wrong_model_does_not_match(noise, code):
    observed = np.sin(7 * TIME[::2]) + np.random.default_rng(0).normal(0, 0.05, 100)
    simulator = create_linear_simulator(DECAY_SLOPES[::2])
    with expect_warnings(code):
        result = bc.calibrate(simulator, observed, None, get_priors(2), noise=noise, draws=600)
    assert not result.matches


def test_outlier_fails_predictive_check():
    readings = [*np.linspace(0.9, 1.1, 60), 3]
    with expect_warnings("residuals_outlying"):
        result = bc.calibrate(lambda row: row["a"], readings, inputs=get_priors(1), draws=400)
    assert not result.matches


def test_student_noise_matches_quadrature_for_repeated_readings():
    readings = np.array([0.9, 1.0, 1.1, 1.05, 1.8])
    result = bc.calibrate(lambda row: row["a"], readings, 0.1, get_priors(1), noise="student")
    log_density = stats.t(4, GRID[:, None], 0.1).logpdf(readings).sum(axis=1) + stats.norm.logpdf(
        GRID
    )
    assert_moments(result.posterior, *compute_grid_posterior(GRID, log_density))


def test_noise_by_output_matches_closed_form():
    def simulate(row):
        return {"volume": np.exp(row["a"]), "gradient": row["a"] + row["b"]}

    observed = {"volume": [2.0, 2.4], "gradient": 0.1}
    noise_sd = {"volume": 0.2, "gradient": 0.3}
    result = bc.calibrate(
        simulate, observed, noise_sd, get_priors(2), noise={"volume": "lognormal"}
    )
    slopes = np.array([[1, 0], [1, 0], [1, 1]])
    values = [*np.log(observed["volume"]), 0.1]
    covariance = np.diag([0.2, 0.2, 0.3]) ** 2
    assert_moments(result.posterior, *compute_normal_posterior(slopes, values, covariance))
    expected = stats.multivariate_normal(cov=covariance + slopes @ slopes.T).logpdf(values)
    assert result.log_evidence == pytest.approx(expected - np.log(2.0 * 2.4), abs=0.05)
    assert result.groups["posterior_predictive"]["volume"].min() > 0


def test_noise_covariance_matches_closed_form():
    slopes = np.array([[1.0, 0.0], [1.0, 0.5]])
    covariance = np.array([[0.04, 0.057], [0.057, 0.09]])
    labelled = pd.DataFrame(covariance, [*"pq"], [*"pq"]).iloc[::-1, ::-1]
    result = bc.calibrate(
        lambda row: dict(zip("pq", slopes @ [*row.values()], strict=True)),
        {"p": 0.5, "q": 0.2},
        inputs=get_priors(2),
        noise_covariance=labelled,
    )
    assert_moments(result.posterior, *compute_normal_posterior(slopes, [0.5, 0.2], covariance))


def test_calibrate_infers_noise_sd_by_curve_from_recordings():
    time = TIME[::5]
    sds = {"pressure": 5.0, "flow": 0.05}
    rng = np.random.default_rng(0)
    observed = {name: sd * (20 * time + rng.normal(size=(2, 40))) for name, sd in sds.items()}
    result = bc.calibrate(
        lambda row: {name: 20 * sd * row["a"] * time for name, sd in sds.items()},
        observed,
        inputs=get_priors(1),
        noise="independent",
        draws=400,
    )
    for name, sd in sds.items():
        expected = np.sqrt(np.mean((observed[name] - 20 * sd * time) ** 2))
        assert result.posterior[f"{name}.noise_sd"].median() == pytest.approx(expected, rel=0.06)


@pytest.mark.skipif(not (SHARED_DATA / "pig-aorta").exists(), reason="needs ../shared/data")
def test_default_reconciles_recordings_of_one_pig():
    with expect_warnings("model_discrepancy"):
        results = [
            bc.calibrate(*waveforms.load_recording(n), None, waveforms.RECORDING_PRIORS, draws=600)
            for n in (2, 4)
        ]
    first, second = (result.summary().loc[list(waveforms.MEDIANS)] for result in results)
    # Under independent noise, their Rd differ by over 10 such SDs.
    assert (abs(first.estimate - second.estimate) < 2 * np.hypot(first.sd, second.sd)).all()


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"noise": "pink"}, ["noise", "'pink'", "'correlated'"]),
        ({"noise": {"P": "student"}}, ["'P'", "'p'"]),
        ({"noise": "lognormal"}, ["lognormal", "q", -2]),
        ({"noise": "correlated"}, ["correlated", "curve", "noise_covariance"]),
        ({"noise_covariance": np.eye(2)}, ["noise_covariance", "noise_sd"]),
        ({"noise_sd": None, "noise_covariance": [[1, 2], [2, 1]]}, ["positive definite", -1]),
        ({"noise_sd": None, "noise_covariance": [[1, 0.5], [0, 1]]}, ["symmetric", 0.5]),
        ({"noise_sd": None, "noise_covariance": np.eye(3)}, ["noise_covariance", 2, (3, 3)]),
        ({"noise_sd": {"p": 1, "q": None}}, ["noise_sd", "'q'", 3]),
        ({"method": "mcmc"}, ["method", "'mcmc'", "'smc'"]),
    ],
)
def test_calibrate_rejects_invalid_noise(options, names):
    arguments = {"observed": {"p": 1, "q": -2}, "noise_sd": 0.1, "inputs": get_priors(1)} | options
    with expect_error(*names):
        bc.calibrate(lambda row: dict.fromkeys("pq", row["a"]), **arguments)
