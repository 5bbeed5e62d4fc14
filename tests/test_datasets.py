import numpy as np
import pooch
import pytest

import bayes_cardio as bc
from bayes_cardio.io import caches
from data import make_synthetic_aorta
from tests.assertions import expect_error


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    def fail_download(url, *args, **kwargs):
        raise OSError("no network")

    monkeypatch.setattr(pooch.core, "stream_download", fail_download)


def test_aorta_uses_configured_directory(shared, monkeypatch):
    monkeypatch.setenv("BAYES_CARDIO_DATA", str(shared / "aorta"))
    directory = (shared / "aorta").resolve()
    assert bc.datasets.aorta() == (directory / "Pgeneral", directory / "Qgeneral")


def test_aorta_reports_failed_download_with_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("BAYES_CARDIO_DATA", str(tmp_path))
    with expect_error("no network", "BAYES_CARDIO_DATA"):
        bc.datasets.aorta()


def test_aorta_preserves_other_file_of_same_name(tmp_path, monkeypatch):
    monkeypatch.setenv("BAYES_CARDIO_DATA", str(tmp_path))
    (tmp_path / "Qgeneral").write_text("my run")
    with expect_error("Qgeneral", "checksum"):
        bc.datasets.aorta()
    assert (tmp_path / "Qgeneral").read_text() == "my run"


def test_aorta_falls_back_to_private_directory(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # even root cannot create a directory below it
    monkeypatch.delenv("BAYES_CARDIO_DATA", raising=False)
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "file" / name)
    monkeypatch.setattr(pooch, "retrieve", lambda url, checksum, fname, path: path / fname)
    assert all(path.is_relative_to(caches.get_private_directory()) for path in bc.datasets.aorta())


def test_synthetic_aorta_matches_generator_script(tmp_path):
    make_synthetic_aorta.main(tmp_path)
    for packaged_path in bc.datasets.synthetic_aorta():
        generated = np.loadtxt(tmp_path / packaged_path.name)
        np.testing.assert_allclose(np.loadtxt(packaged_path), generated, rtol=1e-3, atol=1e-3)


def test_synthetic_aorta_is_physiological():
    run = bc.flow.read(*bc.datasets.synthetic_aorta()).isel(step=slice(-80, None))
    assert run["prescribed"].to_numpy().tolist() == [True] + [False] * 19
    pressure_mmhg = run["pressure"].to_numpy()[:, 1:] / 1333.22
    flow = run["flow"].to_numpy()
    assert 60 < pressure_mmhg.min() < pressure_mmhg.max() < 140
    assert flow[:, 1:].sum() == pytest.approx(-flow[:, 0].sum(), rel=0.01)
