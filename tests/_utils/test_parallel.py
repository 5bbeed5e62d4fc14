from contextlib import ExitStack

import joblib
import numpy as np
import pytest
from distributed import Client, LocalCluster

import bayes_cardio as bc
from bayes_cardio._utils.parallel import count_configured_workers, use_default_workers
from tests.assertions import expect_error
from tests.problems import create_quadratic_data


@pytest.mark.parametrize(
    "call",
    [lambda x, y: bc.cross_validate(x, y, degree=1), lambda x, y: bc.fit(x, y, "nuts", 1)],
    ids=["folds", "outputs"],
)
def test_map_workers_rejects_backend_without_streaming(call):
    with (
        joblib.parallel_config(backend="multiprocessing", n_jobs=2),
        expect_error("backend", "loky"),
    ):
        call(*create_quadratic_data())


@pytest.mark.parametrize("backend", ["loky", "threading", "dask"])
def test_map_workers_matches_serial_results(backend, tmp_path):
    expected = bc.cross_validate(*create_quadratic_data(), "ols", degree=1)["rmse"].values
    settings = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with ExitStack() as stack:
        if backend == "dask":
            cluster = LocalCluster(n_workers=2, threads_per_worker=1, **settings)
            stack.enter_context(Client(stack.enter_context(cluster)))
        stack.enter_context(joblib.parallel_config(backend=backend, n_jobs=2))
        actual = bc.cross_validate(*create_quadratic_data(), "ols", degree=1)["rmse"].values
    assert actual == pytest.approx(expected)


def test_emulator_on_workers_matches_serial_result(monkeypatch):
    monkeypatch.setattr("bayes_cardio.surrogates.curves.training.MIN_PROCESS_WORKLOAD", 0)
    x = bc.design({"a": (1, 2), "b": (0, 1)}, 40)
    curves = np.sin(np.outer(x.a, np.arange(8)) + x[["b"]].values)

    def train_and_predict():
        return bc.emulate(x, curves, variant="learned", members=3, steps=20).predict(x).estimate

    with joblib.parallel_config(n_jobs=1):
        serial_estimate = train_and_predict()
    assert train_and_predict().equals(serial_estimate)


def test_default_workers_defer_to_user_configuration():
    with use_default_workers(2):
        assert count_configured_workers() == min(2, joblib.cpu_count())
    with joblib.parallel_config(n_jobs=1), use_default_workers(2):
        assert count_configured_workers() == 1
