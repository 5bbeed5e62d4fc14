"""NUTS checkpoints survive corruption and write errors, and those of release 0.1.0 still resume.

The fixtures were written by commit 3882309, from `CASES` and with `split_reproducibly` in place.
"""

import errno
import json
import shutil
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import bayes_cardio as bc
from bayes_cardio.surrogates.ard import method
from bayes_cardio.surrogates.linear.compression import (
    CompressedRegression,
    NoiseRows,
    TermFactors,
    split_outputs,
)
from bayes_cardio.surrogates.noise.autoregressive import AR1Noise
from tests.assertions import expect_error, expect_warnings
from tests.problems import compress_design, create_quadratic_data

FIXTURES = Path(__file__).parents[2] / "fixtures" / "nuts-checkpoints-0.1.0"
X, Y = create_quadratic_data(30)
SHORT_CHAINS = {"draws": 10, "tune": 20, "chains": 2, "retries": 0}
CASES = {  # the options of NUTS, and the arguments of fit
    "default": ({}, {}),
    "options": ({**SHORT_CHAINS, "target_accept": 0.9, "min_ess": 5.0}, {"seed": 7}),
    "regularised": ({"prior": bc.RegularisedHorseshoe(0.5, 3, 5.0)}, {}),
    "joint": ({"prior": bc.SharedHorseshoe()}, {}),
    "gamma": ({"prior": bc.GammaARD()}, {}),
    "decay": ({"prior": bc.Decay()}, {}),
    "flat": ({"prior": bc.Flat()}, {}),
    "fixed": ({"prior": bc.FixedScales()}, {}),
    "ar1": ({}, {"noise": "ar1"}),
    "varying": ({}, {"noise": "varying"}),
    "student": ({}, {"noise": "student"}),
    "many_terms": ({}, {"degree": 8}),
}


class CheckpointRequestedError(Exception):
    pass


def fit_with_checkpoint(directory):
    return bc.fit(*create_quadratic_data(), bc.NUTS(checkpoint=directory), 2)


def split_reproducibly(parts):
    """Call `split_outputs`, and round the result so that its hash does not depend on the BLAS.

    Arrays are rounded in place, since their strides are hashed too.
    """
    outputs = split_outputs(
        replace(part, mean_variance=part.mean_variance.round(4)) for part in parts
    )
    for output in outputs:
        for value in [*vars(output).values(), *(output.noise_rows or ())]:
            if isinstance(value, np.ndarray):
                value[...] = value.round(3) + 0  # adding 0 turns -0.0 into 0.0
    return outputs


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def expected_draws(checkpoint_directory):
    """The draws of the fit that fills `checkpoint_directory`."""
    return fit_with_checkpoint(checkpoint_directory).draws()


@pytest.fixture
def release_record(monkeypatch):
    monkeypatch.setattr(method, "split_outputs", split_reproducibly)
    return json.loads((FIXTURES / "expected.json").read_text())


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda data: b"", lambda data: data[:5000], lambda data: data[:5000] + b"?" + data[5001:]],
    ids=["empty", "truncated", "one byte"],
)
def test_fit_resamples_only_corrupt_checkpoint(
    checkpoint_directory, expected_draws, tmp_path, monkeypatch, corrupt_bytes
):
    shutil.copytree(checkpoint_directory, tmp_path, dirs_exist_ok=True)
    path = next(tmp_path.glob("*.npz"))
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    sample_model = bc.NUTS.sample_model
    calls = []

    def record_call(*arguments):
        calls.append(None)
        return sample_model(*arguments)

    monkeypatch.setattr(bc.NUTS, "sample_model", record_call)
    for _ in range(2):
        xr.testing.assert_equal(fit_with_checkpoint(tmp_path).draws(), expected_draws)
    assert len(calls) == 1


@pytest.mark.usefixtures("expected_draws")
def test_read_checkpoint_ignores_archive_with_missing_member(checkpoint_directory, tmp_path):
    with np.load(next(checkpoint_directory.glob("*.npz"))) as archive:
        members = {name: archive[name] for name in archive if name != "diagnostics.r_hat"}
        assert len(members) < len(archive)
    np.savez(tmp_path / "incomplete.npz", **members)
    assert method.read_checkpoint(tmp_path / "incomplete.npz") == []


def test_fit_continues_when_disk_is_full(expected_draws, tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", raise_disk_full)
    with expect_warnings("nuts_checkpoint_write_failed") as findings:
        xr.testing.assert_equal(fit_with_checkpoint(tmp_path).draws(), expected_draws)
    assert "No space left on device" in findings[0].values["cause"]
    assert not list(tmp_path.iterdir())


def test_fit_rejects_file_as_checkpoint_directory_before_sampling(tmp_path, monkeypatch):
    (tmp_path / "notes").write_text("user data")
    monkeypatch.delattr(bc.NUTS, "sample_model")
    with expect_error(tmp_path / "notes"):
        fit_with_checkpoint(tmp_path / "notes")


def test_checkpoint_directory_expands_tilde(checkpoint_directory, expected_draws, monkeypatch):
    monkeypatch.setenv("HOME", str(checkpoint_directory.parent))
    monkeypatch.delattr(bc.NUTS, "sample_model")
    fit = fit_with_checkpoint(f"~/{checkpoint_directory.name}")
    xr.testing.assert_equal(fit.draws(), expected_draws)


@pytest.mark.parametrize("case", CASES)
def test_checkpoint_name_matches_release(case, release_record, tmp_path, monkeypatch):
    def stop_at_read(path):
        raise CheckpointRequestedError(path.name)

    monkeypatch.setattr(method, "read_checkpoint", stop_at_read)
    options, arguments = CASES[case]
    with pytest.raises(CheckpointRequestedError) as raised:
        bc.fit(X, Y, bc.NUTS(**options, checkpoint=tmp_path), **{"degree": 2} | arguments)
    assert str(raised.value) == release_record["file_names"][case]


def test_checkpoint_of_release_resumes_without_sampling(release_record, tmp_path, monkeypatch):
    for path in FIXTURES.glob("*.npz"):
        shutil.copy(path, tmp_path)
    monkeypatch.delattr(bc.NUTS, "sample_model")
    with expect_warnings("nuts_not_converged"):
        fit = bc.fit(X, Y, bc.NUTS(**SHORT_CHAINS, checkpoint=tmp_path), 2)
    groups = {
        "draws": fit.draws(),
        "diagnostics": fit.diagnostics,
        "sample_stats": fit.to_datatree()["sample_stats"],
    }
    for group, variables in release_record["results"].items():
        for name, values in variables.items():
            np.testing.assert_allclose(groups[group][name], values, rtol=1e-9, err_msg=name)


def test_checkpoint_members_match_release(tmp_path):
    released_path = min(FIXTURES.glob("*.npz"))
    rewritten_path = shutil.copy(released_path, tmp_path / "copy.npz")
    method.write_checkpoint(rewritten_path, method.read_checkpoint(rewritten_path))
    with np.load(released_path) as expected, np.load(rewritten_path) as actual:
        np.testing.assert_equal(dict(actual), dict(expected))


def test_checkpoint_name_depends_on_every_field(tmp_path):
    """A field that the explicit keys omit would let a fit resume from another fit's draws."""
    output = compress_design(np.column_stack([np.ones(len(X)), X]), Y[:, 0])
    options = bc.NUTS(checkpoint=tmp_path)
    changes = {
        "term_factors": TermFactors((), 1),
        "noise_rows": NoiseRows(AR1Noise, X, Y),
        "prior": bc.Horseshoe(2.0),
        "target_accept": 0.9,
    }

    def replace_field(instance, name):
        value = changes[name] if name in changes else getattr(instance, name) + 1
        return replace(instance, **{name: value})

    variants = [(output, options)]
    for field in fields(CompressedRegression):
        variants.append((replace_field(output, field.name), options))
    for field in fields(options):
        if field.name != "checkpoint":
            variants.append((output, replace_field(options, field.name)))
    jobs = [method.Job([output], options, seed=0, index=0) for output, options in variants]
    assert len({job.compute_checkpoint_path() for job in jobs}) == len(variants)
