import json
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr
from scipy import stats

import bayes_cardio as bc
from bayes_cardio.io import storage
from tests.assertions import expect_error
from tests.stored_keys import assert_stored_keys

FIXTURES = Path(__file__).parents[1] / "fixtures"
KINDS = ["fit-rvm", "fit-nuts", "emulator", "vessel"]
X = np.random.default_rng(0).uniform(0, 1, (40, 2))
Y = X[:, 0] + np.random.default_rng(1).normal(0, 0.1, 40)


def get_fixture_path(kind):
    return FIXTURES / f"{kind}-v1.nc"


@pytest.fixture(scope="module", params=KINDS)
def model(request):
    return bc.load(get_fixture_path(request.param))


def test_load_of_fit_imports_no_other_subsystem():
    program = "import sys, bayes_cardio as bc; bc.load(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", program, get_fixture_path("fit-rvm")]
    modules = subprocess.check_output(command, text=True).split()
    assert "bayes_cardio.io.storage" in modules
    unexpected_modules = {"joblib", "pymc", "pytensor", "bayes_cardio.flow", "bayes_cardio.ap"}
    assert not unexpected_modules & set(modules)


@pytest.mark.parametrize("kind", ["spreadsheet", "simulator", "Fit"])
def test_load_rejects_unknown_kind(kind, tmp_path):
    storage.write_result(xr.DataTree(), tmp_path / "result.nc", kind)
    with expect_error("result.nc", kind, "xarray.open_datatree"):
        bc.load(tmp_path / "result.nc")


def define_constant_class():
    class Constant(storage.StoredResult):
        stored_kind = "test constant"

        def to_stored(self):
            return xr.DataTree()

        @classmethod
        def from_stored(cls, tree, basis=None):
            return cls()

    return Constant


def test_load_uses_latest_definition_of_class(tmp_path):
    define_constant_class()().save(tmp_path / "result.nc")
    latest_class = define_constant_class()

    class Subclass(latest_class):
        """Inherits the kind, and so does not take it over."""

    assert type(bc.load(tmp_path / "result.nc")) is latest_class


def test_stored_result_rejects_duplicate_kind():
    define_constant_class()
    with expect_error("Duplicate", "Constant", "stored_kind", "'test constant'"):

        class Duplicate(storage.StoredResult):
            stored_kind = "test constant"


def test_save_names_missing_hook(tmp_path):
    class Incomplete(storage.StoredResult):
        pass

    with expect_error("Incomplete", "stored_kind"):
        Incomplete().save(tmp_path / "result.nc")
    assert not any(tmp_path.iterdir())


def test_load_rejects_damage_at_any_offset(model, tmp_path):
    path = tmp_path / "model.nc"
    model.save(path)
    content = path.read_bytes()
    for offset in np.linspace(0, len(content) - 100, 12, dtype=int):
        flipped = content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
        for damaged in (flipped, content[:offset], content[:offset].ljust(len(content), b"\0")):
            path.write_bytes(damaged)
            with expect_error("model.nc") as raised:
                bc.load(path)
            if damaged is flipped:
                assert "checksum" in str(raised.value)


@pytest.mark.parametrize(
    ("kind", "group"),
    [
        ("fit-rvm", "constant_data"),
        ("fit-rvm", "closed_form/factor"),
        ("fit-ols", "closed_form"),
        ("fit-nuts", "posterior"),
        ("fit-nuts", "diagnostics"),
        ("emulator", "scaling"),
        ("vessel", "fit"),
    ],
)
def test_load_rejects_missing_group(kind, group, tmp_path):
    with h5py.File(shutil.copyfile(get_fixture_path(kind), tmp_path / "model.nc"), "r+") as file:
        del file[group]
    with expect_error("model.nc", Path(group).name):
        bc.load(tmp_path / "model.nc")


def test_load_rejects_malformed_settings(tmp_path):
    with h5py.File(shutil.copyfile(get_fixture_path("fit-ols"), tmp_path / "fit.nc"), "r+") as file:
        file.attrs["options"] = "{cut"
    with expect_error("fit.nc") as raised:
        bc.load(tmp_path / "fit.nc")
    assert isinstance(raised.value.__cause__, json.JSONDecodeError)


def test_load_accepts_file_with_user_group(tmp_path):
    bc.load(get_fixture_path("fit-ols")).save(tmp_path / "fit.nc")
    xr.Dataset({"age": 61}).to_netcdf(tmp_path / "fit.nc", "a", group="patient", engine="h5netcdf")
    assert bc.load(tmp_path / "fit.nc").method == "ols"


def test_write_result_applies_variable_encoding(tmp_path):
    tree = xr.DataTree.from_dict({"group": xr.Dataset({"zeros": ("row", np.zeros(10**6))})})
    tree["group"]["zeros"].encoding = {"zlib": True}
    storage.write_result(tree, tmp_path / "small.nc", "test")
    assert (tmp_path / "small.nc").stat().st_size < 10**5
    xr.testing.assert_equal(storage.read_result(tmp_path / "small.nc"), tree)


def fit_marginals():
    histogram = stats.rv_histogram(([1, 2], [0, 0.5, 1]), density=False)
    x = np.column_stack([X, np.arange(40) % 3, np.arange(40) % 2])
    inputs = [stats.norm(0.5, 0.3), histogram, stats.randint(0, 3), bc.Categories([0, 1])]
    return bc.fit(x, Y, "ols", 1, inputs=inputs)


def emulate_with_lle():
    curves = X[:, :1] * np.exp(-np.linspace(0, 1, 10) * X[:, 1:])
    return bc.emulate(X, curves, variant="M1", embedding="lle", components=2, degree=1)


def load_vessel_with_outputs():
    model = bc.load(FIXTURES / "vessel-model-v2.nc")
    return model.vessel.under(model.conditions, outputs=["systolic"])


# Results with the records that the models of `test_models.py` do not contain.
RESULT_FACTORIES = {
    "marginals": fit_marginals,
    "columns": lambda: bc.fit(X, Y, "ols", basis=bc.Columns(["a", "b"])),
    "ar1 noise": lambda: bc.fit(X, Y, "ols", 1, noise="ar1"),
    "varying noise": lambda: bc.fit(X, Y, "ols", 1, noise="varying"),
    "student noise": lambda: bc.fit(X, Y, "ols", 1, noise="student"),
    "lle emulator": emulate_with_lle,
    "vessel outputs": load_vessel_with_outputs,
    "vessel alone": lambda: bc.load(FIXTURES / "vessel-v2.nc"),
    "calibration": lambda: bc.load(FIXTURES / "calibration-v2.nc"),
}


@pytest.mark.parametrize("case_name", RESULT_FACTORIES)
def test_save_writes_pinned_keys(case_name, tmp_path):
    RESULT_FACTORIES[case_name]().save(tmp_path / "result.nc")
    assert_stored_keys(tmp_path / "result.nc", case_name)


@pytest.mark.parametrize(
    ("prior", "keys"),
    [
        (bc.Horseshoe(), {"global_scale": 1, "kind": "Horseshoe"}),
        (
            bc.RegularisedHorseshoe(),
            {"global_scale": 1, "slab_scale": 2, "slab_freedom": 4, "kind": "RegularisedHorseshoe"},
        ),
        (bc.SharedHorseshoe(), {"global_scale": 1, "disagreement": 1, "kind": "SharedHorseshoe"}),
        (bc.GammaARD(), {"shape": 0.01, "rate": 1e-6, "kind": "GammaARD"}),
        (bc.Decay(), {"kind": "Decay"}),
        (bc.Flat(), {"kind": "Flat"}),
        (bc.FixedScales(2), {"term_cost": 2, "kind": "FixedScales"}),
    ],
)
def test_settings_use_pinned_keys(prior, keys):
    method = bc.NUTS(prior)
    assert method.to_settings()["prior"] == keys
    assert bc.NUTS.from_settings(method.to_settings()) == method


def test_advi_settings_use_pinned_keys():
    assert list(bc.ADVI().to_settings()) == ["prior", "draws", "steps"]
