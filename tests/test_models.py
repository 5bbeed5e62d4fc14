"""The contract that every kind of model satisfies."""

import warnings
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import bayes_cardio as bc
from bayes_cardio.core.model import Domain
from bayes_cardio.core.predictive import Normal
from benchmarks import vessel_networks as networks
from tests.assertions import expect_error
from tests.stored_keys import assert_stored_keys

TIME = np.linspace(0, 3, 40)
DRAW_COUNT = 1000
FALSE_FAILURE_RATE = 1e-6  # of a statistical check on a correct model


@dataclass(frozen=True, eq=False)
class UncertainPlane(bc.Model):
    """A kind of model that the package does not know: a plane with independent normal slopes."""

    slope_mean: np.ndarray
    slope_sd: np.ndarray

    stored_kind = "uncertain plane"

    @property
    def domain(self):
        return Domain(("gain", "lag"), low=np.array([1, 0.5]), high=np.array([2, 1.5]))

    @property
    def axes(self):
        return {"output": ["height"]}

    def predictives(self, x, noise=True):
        rows = self.parse_inputs(x).values
        sd = np.sqrt(rows**2 @ self.slope_sd**2)
        yield slice(None), 0, Normal(rows @ self.slope_mean, sd)

    def draw_functions(self, count, rng):
        slopes = rng.normal(self.slope_mean, self.slope_sd, (count, 2))
        return lambda x: (slopes @ x.values.T)[..., None]

    def to_stored(self):
        slopes = {"mean": ("input", self.slope_mean), "sd": ("input", self.slope_sd)}
        return xr.DataTree(xr.Dataset(slopes))

    @classmethod
    def from_stored(cls, tree, basis=None):
        return cls(tree["mean"].values, tree["sd"].values)


class Case(NamedTuple):
    model: bc.Model
    x: pd.DataFrame  # test rows, with labels
    y: Any  # their true outputs, over (row, *axes)


def create_case(model, x, y):
    labels = [f"run {index}" for index in reversed(range(len(x)))]
    return Case(model, x.set_axis(pd.Index(labels)), y)


def sample_rows(count, seed):
    return bc.design({"gain": (1, 2), "lag": (0.5, 1.5)}, count, "lhs", seed=seed)


def compute_scalars(x):
    return pd.DataFrame({"peak": 100 + x.gain * x.lag**2, "mean": np.exp(x.gain) - x.lag})


def compute_curves(x):
    return pd.DataFrame(80 + x.gain.values[:, None] * np.exp(-TIME / x.lag.values[:, None]))


def build_fit_case(scale, method, degree):
    x = sample_rows(60, seed=0)
    y = compute_scalars(x) + np.random.default_rng(0).normal(0, 0.02, (60, 2))
    fit = bc.fit(x, scale * y, method, degree)
    x_test = sample_rows(5, seed=1)
    return create_case(fit, x_test, scale * compute_scalars(x_test).values)


def build_emulator_case(scale, variant):
    x = sample_rows(80, seed=0)
    curves = scale * compute_curves(x)
    emulator = bc.emulate(x, curves, time=TIME, variant=variant, components=5, members=3)
    x_test = sample_rows(5, seed=1)
    return create_case(emulator, x_test, scale * compute_curves(x_test).values)


@cache
def solve_network():
    """Return a network's training run, its conditions, test inputs and their true outputs."""
    network = networks.create_random_tree(2, seed=11)
    run = networks.round_run(networks.solve_network(network, steps=50))
    conditions = bc.flow.Conditions.read(network)
    names = [f"{outlet}.Rd" for outlet in conditions.outlets]
    nominal_values = np.array([conditions.parameters[name] for name in names])
    x_test = pd.DataFrame(nominal_values * [[0.8, 1.1], [1.2, 1.0], [1.0, 0.9]], columns=names)
    y_test = []
    for row in x_test.to_dict("records"):
        overrides = {"boundary_conditions": conditions.with_parameters(row).to_svzerod()}
        cycle = networks.solve_periodic_cycle(network | overrides, steps=50)[["flow", "pressure"]]
        y_test.append(cycle.to_dataarray().transpose("variable", "step", "face").values)
    return run, conditions, x_test, np.array(y_test)


def build_vessel_case(scale):
    run, conditions, x_test, y_test = solve_network()
    # Flow and pressure are scaled alike, which leaves the outlets' parameters unchanged.
    inflow = bc.flow.Inflow(conditions.inflow.time, scale * conditions.inflow.flow)
    scaled_conditions = bc.flow.Conditions(inflow, conditions.outlets)
    model = bc.flow.condense(run * scale).under(scaled_conditions, list(x_test), steps=50)
    return create_case(model, x_test, scale * y_test)


def build_simulator_case(scale):
    simulator = bc.Simulator(lambda x: scale * compute_scalars(x), vectorised=True)
    x_test = sample_rows(5, seed=1)
    return create_case(simulator, x_test, scale * compute_scalars(x_test).values)


def build_custom_case(scale):
    model = UncertainPlane(scale * np.array([2.01, -0.99]), scale * np.array([0.01, 0.02]))
    x_test = sample_rows(5, seed=1)
    return create_case(model, x_test, scale * x_test.values @ [[2], [-1]])


# Each builder takes a scale factor for the outputs, which stands for a change of their unit.
CASE_BUILDERS = {
    "ols": partial(build_fit_case, method="ols", degree=3),
    "rvm": partial(build_fit_case, method="rvm", degree=3),
    "gp": partial(build_fit_case, method="gp", degree="auto"),
    "auto": partial(build_fit_case, method="auto", degree="auto"),
    "nuts": partial(build_fit_case, method="nuts", degree=3),
    "direct emulator": partial(build_emulator_case, variant="direct"),
    "learned emulator": partial(build_emulator_case, variant="learned"),
    "chained emulator": partial(build_emulator_case, variant="M3"),
    "vessel": build_vessel_case,
    "simulator": build_simulator_case,
    "custom": build_custom_case,
}
pytestmark = pytest.mark.parametrize("kind", CASE_BUILDERS)


# These have no default for `scale`, since `cache` would treat an omitted one as another key.
@cache
def build_case(kind, scale):
    return CASE_BUILDERS[kind](scale)


@cache
def predict_case(kind, scale):
    model, x, _ = build_case(kind, scale)
    return model.predict(x)


@cache
def score_case(kind, scale):
    model, x, y = build_case(kind, scale)
    return bc.compare({kind: model}, x, y)


def compute_mean_width(predicted):
    return float((predicted.upper - predicted.lower).mean())


def test_model_preserves_labels_and_matches_columns_by_name(kind):
    model, x, _ = build_case(kind, 1.0)
    predicted = predict_case(kind, 1.0)
    samples = model.functions(3)(x)
    assert predicted.estimate.dims == ("row", *model.axes)
    assert samples.dims == ("draw", *predicted.estimate.dims)
    for result in (predicted, samples):
        assert list(result.row.values) == list(x.index)
        for dim, labels in model.axes.items():
            np.testing.assert_array_equal(result[dim], labels)
    shuffled = model.predict(x.iloc[::-1, ::-1])
    xr.testing.assert_allclose(shuffled.sel(row=predicted.row), predicted)


def test_functions_agree_with_predictive_distribution(kind):
    model, x, _ = build_case(kind, 1.0)
    predicted = model.predict(x, prob=0.6, noise=False)
    samples = model.functions(DRAW_COUNT, seed=3)(x)
    rounding_error = 1e-12 * abs(predicted.estimate)
    # A predicted quantile has Monte Carlo error too if it comes from draws: a few hundred for NUTS.
    standard_error = np.sqrt(0.2 * 0.8 * (1 / DRAW_COUNT + 1 / 200))
    tolerance = standard_error * stats.norm.isf(FALSE_FAILURE_RATE / (4 * predicted.estimate.size))
    for bound, probability in ((predicted.lower, 0.2), (predicted.upper, 0.8)):
        assert ((samples < bound - rounding_error).mean("draw") < probability + tolerance).all()
        assert ((samples <= bound + rounding_error).mean("draw") > probability - tolerance).all()


def test_functions_are_deterministic_and_continuous(kind):
    model, x, _ = build_case(kind, 1.0)
    functions = model.functions(20, seed=1)
    values = functions(x).values
    repeated_values = functions(x.iloc[[1, 0, 1]].reset_index(drop=True)).values
    np.testing.assert_allclose(repeated_values, values[:, [1, 0, 1]], rtol=1e-9, atol=1e-9)
    np.testing.assert_array_equal(model.functions(20, seed=1)(x), values)
    perturbed_values = functions(x * (1 + 1e-7)).values
    assert abs(perturbed_values - values).max() < 1e-4 * abs(values).max()
    assert (values != model.functions(20, seed=2)(x).values).any() == (kind != "simulator")


def test_load_reproduces_predictions_and_draws(kind, tmp_path):
    model, x, _ = build_case(kind, 1.0)
    path = tmp_path / "model.nc"
    if kind == "simulator":
        with expect_error("simulator"):
            model.save(path)
        assert not any(tmp_path.iterdir())
        return
    model.save(path)
    if kind != "custom":
        assert_stored_keys(path, kind)
    loaded = bc.load(path)
    assert type(loaded) is type(model)
    xr.testing.assert_allclose(loaded.predict(x), predict_case(kind, 1.0), rtol=1e-10)
    xr.testing.assert_allclose(loaded.functions(5)(x), model.functions(5)(x), rtol=1e-10)


def test_datatree_is_readable_by_arviz(kind, tmp_path):
    model, x, y = build_case(kind, 1.0)
    model.to_datatree(x, y).to_netcdf(tmp_path / "draws.nc", engine="h5netcdf")
    tree = az.from_netcdf(tmp_path / "draws.nc")
    if isinstance(model, bc.Fit):  # its standard groups hold the training rows
        draws_group = "predictions"
        observed_group = "predictions_constant_data"
    else:
        draws_group = "posterior_predictive"
        observed_group = "observed_data"
    assert tree[draws_group]["y"].dims == ("chain", "draw", "row", *model.axes)
    assert list(tree[draws_group]["row"].values) == list(x.index)
    np.testing.assert_array_equal(tree[observed_group]["y"], y)
    predicted = predict_case(kind, 1.0)
    median = az.extract(tree, draws_group, keep_dataset=True).y.median("sample")
    assert ((predicted.lower <= median) & (median <= predicted.upper)).all()


def test_propagate_agrees_with_predictions(kind):
    model, x, _ = build_case(kind, 1.0)
    with warnings.catch_warnings(action="ignore"):  # one of the five rows may be extrapolated
        propagated = bc.propagate(model, x, [0.5], draws=20)
        predicted = predict_case(kind, 1.0)
    assert propagated.output_quantile.dims == ("probability", *model.axes)
    error = abs(propagated.output_mean - predicted.estimate.mean("row"))
    assert (error <= 5 * predicted.sd.max("row") + 1e-9 * abs(propagated.output_mean)).all()


@pytest.mark.parametrize("scale", [1.0, 2.0**-20])
def test_predictions_scale_with_units_and_scores_do_not(kind, scale):
    y = build_case(kind, scale).y
    predicted = predict_case(kind, scale)
    assert abs(predicted.estimate - y).max() < 0.1 * np.ptp(y, axis=0).max()
    expected_width = compute_mean_width(predict_case(kind, 1.0))
    assert compute_mean_width(predicted) / scale == pytest.approx(expected_width, rel=0.2)
    scores = score_case(kind, scale)
    assert (scores.rmse < 0.1).all()
    np.testing.assert_allclose(scores.rmse, score_case(kind, 1.0).rmse, rtol=0.2)
