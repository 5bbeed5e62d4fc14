import os
import signal
import threading

import joblib
import numpy as np
import pytest
import xarray as xr
from distributed import Client, LocalCluster

import bayes_cardio as bc
from bayes_cardio.analysis.comparison import assess_comparison
from bayes_cardio.sampling import nuts
from bayes_cardio.surrogates.ard import method
from tests.assertions import expect_error, expect_warnings, get_finding
from tests.problems import create_quadratic_data
from tests.surrogates.support import expect_interruption


def create_problem(output_count):
    x, y = create_quadratic_data()
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(2, output_count))
    return x, y @ mixing + rng.normal(0, 0.1, (len(x), output_count))


@pytest.fixture(scope="module")
def seeded_fit():
    return bc.fit(*create_problem(4), "nuts", 2, seed=5)


@pytest.mark.parametrize("core_count", [1, 16])
def test_nuts_draws_do_not_depend_on_core_count(seeded_fit, core_count, monkeypatch):
    monkeypatch.setattr(method, "count_available_cores", lambda: core_count)
    fit = bc.fit(*create_problem(4), "nuts", 2, seed=5)
    xr.testing.assert_equal(fit.draws(), seeded_fit.draws())


def test_nuts_draws_depend_on_seed(seeded_fit):
    assert not bc.fit(*create_problem(4), "nuts", 2, seed=6).draws().equals(seeded_fit.draws())


def test_nuts_on_dask_matches_local_draws_after_losing_worker(tmp_path, monkeypatch):
    x, y = create_problem(8)
    local_fit = bc.fit(x, y, "nuts", 2, seed=3)
    settings = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster,
        Client(cluster) as client,
        joblib.parallel_config(backend="dask"),
    ):
        worker_pids = list(client.run(os.getpid).values())

        def kill_worker(*_):
            if len(worker_pids) == 2:
                os.kill(worker_pids.pop(), signal.SIGKILL)

        monkeypatch.setattr(method, "write_checkpoint", kill_worker)  # called after each output
        monkeypatch.delattr(bc.NUTS, "sample_model")  # nothing may be sampled in this process
        remote_fit = bc.fit(x, y, "nuts", 2, seed=3)
    assert len(worker_pids) == 1
    xr.testing.assert_equal(remote_fit.draws(), local_fit.draws())


def test_nuts_resumes_from_checkpoint_without_resampling(seeded_fit, tmp_path, monkeypatch):
    x, y = create_problem(4)
    sample_model = bc.NUTS.sample_model
    initial_calls = []
    resumed_calls = []

    def interrupt_third_call(*arguments):
        initial_calls.append(None)
        if len(initial_calls) == 3:
            raise KeyboardInterrupt
        return sample_model(*arguments)

    def record_call(*arguments):
        resumed_calls.append(None)
        return sample_model(*arguments)

    monkeypatch.setattr(bc.NUTS, "sample_model", interrupt_third_call)
    monkeypatch.setattr(method, "count_available_cores", lambda: 2)
    options = bc.NUTS(checkpoint=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        bc.fit(x, y, options, 2, seed=5)
    completed_count = len([*tmp_path.glob("*.npz")])
    assert 1 <= completed_count < 4

    monkeypatch.setattr(bc.NUTS, "sample_model", record_call)
    resumed_fit = bc.fit(x, y, options, 2, seed=5)
    assert len(resumed_calls) == 4 - completed_count
    xr.testing.assert_equal(resumed_fit.draws(), seeded_fit.draws())
    xr.testing.assert_equal(resumed_fit.diagnostics, seeded_fit.diagnostics)
    bc.fit(x, y[::-1], options, 2, seed=5)
    assert len(resumed_calls) == 8 - completed_count


@pytest.mark.usefixtures("seeded_fit")  # it compiles the density
def test_nuts_stops_on_keyboard_interrupt(monkeypatch):
    x, y = create_quadratic_data()
    existing_threads = set(threading.enumerate())
    completed_posteriors = []
    monkeypatch.setattr(nuts, "compute_diagnostics", completed_posteriors.append)
    monkeypatch.setattr(method, "count_available_cores", lambda: 2)  # one thread for each output
    with (
        expect_warnings("long_sampling_time"),
        expect_interruption(method, "sample_outputs", monkeypatch),
    ):
        bc.fit(x, y, bc.NUTS(tune=10**7, draws=10, chains=1), 2)
    # A sampler that is still stopping can reset the warning filters of the next test.
    for thread in set(threading.enumerate()) - existing_threads:
        if thread.name.startswith("ThreadPoolExecutor"):
            thread.join(60)
            assert not thread.is_alive()
    assert not completed_posteriors


def test_nuts_is_not_reported_as_exact_if_unconverged(tmp_path):
    x, y = create_quadratic_data()
    with expect_warnings("nuts_not_converged") as findings:
        fit = bc.fit(x, y, bc.NUTS(draws=20, tune=20), 2)
    assert findings[0].values["outputs"] == "y0, y1"
    fit.save(tmp_path / "fit.nc")
    assert not bc.load(tmp_path / "fit.nc").converged
    comparison = bc.compare({"rvm": bc.fit(x, y, degree=2), "nuts": fit}, x, y)
    verdict = assess_comparison(comparison)
    failure = get_finding(verdict, "fit_not_converged")
    assert (failure.values["failed_count"], failure.values["output_count"]) == (2, 2)
    assert comparison.attrs["verdict"].startswith(str(failure))
    interval_findings = [finding for finding in verdict if finding.code.startswith("intervals_")]
    assert [finding.values["reference_converged"] for finding in interval_findings] == [False]


def test_check_size_warns_of_long_fit_and_rejects_too_many_terms():
    x = np.random.default_rng(0).normal(size=(5000, 20))
    with pytest.raises(bc.BayesCardioWarning) as raised:  # the suite turns warnings into errors
        bc.fit(x, x, "nuts", 3)
    assert raised.value.finding.code == "long_sampling_time"
    with expect_error("5,000", "10,626"):
        bc.fit(x, x, "nuts", 4)
