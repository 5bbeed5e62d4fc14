"""Biomarkers of recorded traces, which contain noise and stimulus artefacts."""

import numpy as np
import pytest
from scipy import signal

import bayes_cardio as bc
from bayes_cardio.ap.biomarkers import clean_traces

BASELINE_APD90 = 307  # ms


def simulate_baseline(kilohertz=20):
    trace = bc.ap.simulate(np.ones(12), sampling=1 / kilohertz)
    return trace.to_numpy().astype(float), trace["time"].to_numpy()


def create_pulse(time, start, width):
    return ((start <= time) & (time < start + width)).astype(float)


def create_decay(time, start, time_constant):
    return (time >= start) * np.exp(-np.abs(time - start) / time_constant)


@pytest.mark.parametrize("sd", [0.1, 0.5, 1])
def test_apd90_is_within_3_ms_under_noise_at_20_kilohertz(sd):
    voltage, time = simulate_baseline()
    noisy = voltage + np.random.default_rng(0).normal(0, sd, (10, len(time)))
    np.testing.assert_allclose(bc.ap.features(noisy, time)["apd90"], BASELINE_APD90, atol=3)


@pytest.mark.parametrize(("kilohertz", "sd"), [(1, 0.5), (2, 1), (5, 1), (20, 2), (50, 2)])
def test_features_are_unbiased_under_noise(kilohertz, sd):
    voltage, time = simulate_baseline(kilohertz)
    noisy = voltage + np.random.default_rng(0).normal(0, sd, (40, len(time)))
    actual = bc.ap.features(noisy, time)
    expected = bc.ap.features(voltage, time).isel(cell=0)
    max_biases = {"apd90": 1.5, "apd60": 0.5, "apd20": 1, "v_rest": 0.2, "v_peak": sd}
    for name, max_bias in max_biases.items():
        error = actual[name].to_numpy() - expected[name].item()
        assert abs(error.mean()) < max_bias + 5 * error.std() / 40**0.5, name
        assert error.std() < 4, name


def test_features_ignore_filtered_noise_and_mains_hum():
    voltage, time = simulate_baseline()
    rng = np.random.default_rng(0)
    noise = signal.lfilter(*signal.bessel(4, 2000, fs=20_000), rng.normal(size=(20, len(time))))
    hum = 0.3 * np.sin(2 * np.pi * (time / 20 + rng.random((20, 1))))
    actual = bc.ap.features(voltage + 0.5 * noise / noise.std() + hum, time)
    np.testing.assert_allclose(actual["apd90"], BASELINE_APD90, atol=4)


ARTEFACTS = {
    "tall spike": lambda t: 150 * create_pulse(t, 10, 0.2),
    "small spike": lambda t: 30 * create_pulse(t, 10, 0.5),
    "downward spike": lambda t: -60 * create_pulse(t, 10, 0.5),
    "biphasic": lambda t: 120 * (create_pulse(t, 10, 0.2) - create_pulse(t, 10.2, 0.2)),
    "capacitive": lambda t: 100 * (create_decay(t, 10, 0.1) - create_decay(t, 12, 0.1)),
    "unbalanced bridge": lambda t: 100 * create_pulse(t, 10, 2),
    "early, with a tail": lambda t: -50 * create_decay(t, 5, 1),
    "in diastole": lambda t: 100 * create_pulse(t, 450, 0.3),
}


@pytest.mark.parametrize("artefact", ARTEFACTS.values(), ids=ARTEFACTS)
@pytest.mark.parametrize(("kilohertz", "sd"), [(20, 0), (20, 0.5), (5, 0)])
def test_features_ignore_stimulus_artefact(artefact, kilohertz, sd):
    voltage, time = simulate_baseline(kilohertz)
    recorded = voltage + artefact(time) + np.random.default_rng(0).normal(0, sd, len(time))
    actual = bc.ap.features(recorded, time).isel(cell=0)
    assert actual["apd90"] == pytest.approx(BASELINE_APD90, abs=3)
    assert actual["v_peak"] == pytest.approx(voltage.max(), abs=0.5 + 4 * sd)


def test_features_do_not_count_artefact_as_firing():
    time = np.arange(0, 200, 0.05)
    assert not bc.ap.features(-80 + 150 * create_pulse(time, 10, 0.5), time)["fired"].item()


def test_features_measure_each_noisy_beat():
    paced = bc.ap.simulate(np.ones(12), beats=3, record=3, cycle_length=600, sampling=0.05)
    artefacts = 150 * create_pulse(paced["time"].to_numpy() % 600, 10, 0.2)
    noise = np.random.default_rng(0).normal(0, 0.5, paced.shape)
    actual = bc.ap.features(paced.copy(data=paced.to_numpy() + artefacts + noise))
    np.testing.assert_allclose(actual["apd90"], bc.ap.features(paced)["apd90"], atol=3)


@pytest.mark.filterwarnings("ignore::bayes_cardio.BayesCardioWarning")
@pytest.mark.parametrize(
    "protocol",
    [
        {"sampling": 0.05},
        {"sampling": 4},
        {"amplitude": -80},
        {"amplitude": 20},
        {"beats": 6, "record": 6, "cycle_length": 200},
    ],
    ids=str,
)
@pytest.mark.parametrize("time_scale", [1, 1e-3], ids=["ms", "s"])
def test_clean_traces_preserves_simulated_traces(protocol, time_scale):
    traces = bc.ap.simulate(bc.ap.population(100, sd=0.6), **protocol)
    voltage = traces.to_numpy().astype(float)
    np.testing.assert_array_equal(
        clean_traces(voltage.copy(), time_scale * traces["time"].to_numpy()), voltage
    )
