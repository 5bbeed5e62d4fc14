import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bayes_cardio as bc
from bayes_cardio._utils import lapack
from bayes_cardio.io.caches import hash_packages
from bayes_cardio.sampling import compilation, graphs
from bayes_cardio.sampling.compilation import Density
from bayes_cardio.surrogates.ard import model as ard_model
from bayes_cardio.surrogates.ard import priors
from bayes_cardio.surrogates.linear import compression, evidence
from bayes_cardio.surrogates.noise import autoregressive
from bayes_cardio.surrogates.preparation import prepare_training


def create_regressions(row_count, input_count, output_count):
    rng = np.random.default_rng(input_count)
    x = rng.uniform(size=(row_count, input_count))
    y = x[:, :output_count] + rng.normal(size=(row_count, output_count))
    training, basis = prepare_training(x, y, bc.RVM(), 2)
    return compression.split_outputs(training.compress_rows(basis, bc.RVM()).parts)


@pytest.mark.parametrize("size", [(30, 1, 1), (8, 4, 2)])
def test_density_matches_pymc_at_any_size(size):
    outputs = create_regressions(*size)
    definition = ard_model.IntegratedModel(bc.Horseshoe(), outputs).create_definition()
    density = Density(definition)
    model = definition.build_model()
    point = density.start + np.random.default_rng(0).normal(size=len(density.start))
    initial_point = model.initial_point()
    segments = np.split(point, np.cumsum([values.size for values in initial_point.values()])[:-1])
    pymc_point = {
        name: segment.reshape(initial_point[name].shape)
        for name, segment in zip(initial_point, segments, strict=True)
    }
    value, gradient = density(point)
    assert value == pytest.approx(model.compile_logp(mode="FAST_COMPILE")(pymc_point))
    steps = 1e-6 * np.eye(len(point))
    numeric_gradient = (density(point + steps)[0] - density(point - steps)[0]) / 2e-6
    np.testing.assert_allclose(gradient, numeric_gradient, atol=1e-5)
    global_scale = density.compute_variables(point)["global_scale"]
    np.testing.assert_allclose(global_scale, np.exp(segments[0]))


@pytest.mark.parametrize(
    "module",
    [autoregressive, compression, evidence, graphs, lapack, ard_model, priors],
    ids=lambda module: module.__name__,
)
def test_density_key_changes_with_compiled_source(module, monkeypatch):
    """`compression` supplies only a constant, NOISE_FLOOR."""

    def compute_key():
        environment = compilation._describe_environment.__wrapped__()
        return environment, hash_packages(*ard_model.SOURCE_PACKAGES)

    original_key = compute_key()
    read_bytes = Path.read_bytes

    def read_edited_bytes(path):
        return b"edited" if path.samefile(module.__file__) else read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", read_edited_bytes)
    assert compute_key() != original_key


def test_density_loads_from_cache_for_another_size_without_pymc():
    x = np.linspace(0, 1, 30)
    bc.fit(x, np.sin(9 * x), "nuts", 2)
    code = """
import sys, numpy as np, bayes_cardio as bc
x = np.linspace(0, 1, 50)
assert bc.fit(x, np.sin(9 * x), "nuts", 3).converged and "pymc" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
