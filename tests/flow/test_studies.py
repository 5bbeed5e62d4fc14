import numpy as np
import pytest
import statsmodels.api as sm

import bayes_cardio as bc
from benchmarks import vessel_networks as networks
from tests.assertions import expect_error, get_codes, get_finding

pytestmark = pytest.mark.slow_file


@pytest.fixture(scope="module")
def run():
    return bc.flow.read(*bc.datasets.synthetic_aorta())


def test_study_makes_and_reports_default_choices(run):
    reported_fits = []
    study = bc.flow.study(
        run, methods=["ols", bc.RVM()], on_fit=lambda *fit: reported_fits.append(fit)
    )
    assert reported_fits == list(study.fits.items())
    assert list(study.fits) == study.comparison["fit"].to_numpy().tolist() == ["ols", "rvm"]
    assert (study.period, study.transient) == (80, 240)
    assert study.train.tolist() == list(range(240, 480))
    assert study.test.tolist() == list(range(480, 560))
    assert list(study.x) == ["Q_1", *(f"P_{face}" for face in range(2, 21))]
    assert list(study.y) == [str(face) for face in range(2, 21)]
    values = {finding.code: finding.values for finding in study.findings}
    assert values["prescribed_flow"] == {"face": "1"}
    assert values["period_detected"] == {"period": 80}
    assert values["transient_detected"] == {"transient": 240}
    assert values["last_cycle_split"] == {"train_count": 240, "test_count": 80}
    assert "periodic_state_not_reached" not in values
    assert " ".join(study.notes) == " ".join(map(str, study.findings))
    assert all(note in repr(study) for note in study.notes)


@pytest.mark.parametrize("outlet_count", [2, 4, 5])
def test_study_noise_selection_preserves_accuracy_on_exact_network(outlet_count):
    # The polynomial's residuals peak in systole, which heteroscedastic noise would downweight.
    run = networks.solve_network(networks.create_random_tree(outlet_count, seed=outlet_count))
    selected_rmse, independent_rmse = (
        bc.flow.study(run, methods="ols", noise=noise).comparison.rmse.mean()
        for noise in (None, "independent")
    )
    assert selected_rmse < 1.15 * independent_rmse


def test_study_held_out_error_matches_statsmodels(run):
    study = bc.flow.study(run, methods="ols", noise="independent")
    x = sm.add_constant(run["pressure"].to_numpy())
    y = run["flow"].sel(face="5").to_numpy()
    error = sm.OLS(y[240:480], x[240:480]).fit().predict(x[480:]) - y[480:]
    actual = study.comparison["rmse"].sel(fit="ols", output="5").item()
    assert actual == pytest.approx(np.sqrt(np.mean(error**2)) / y[480:].std(), rel=0.01)


def test_study_fit_is_independent_of_held_out_flows(run):
    changed = run.copy(deep=True)
    changed["flow"][480:, 1:] *= 1.01
    first, second = (bc.flow.study(data, methods="rvm").fits["rvm"] for data in (run, changed))
    assert first.coefficients.equals(second.coefficients)


@pytest.mark.parametrize("noise", ["independent", "ar1"])
def test_study_random_split_is_determined_by_seed(run, noise):
    first, repeated, other = (
        bc.flow.study(run, methods="ols", train_share=0.67, transient=260, noise=noise, seed=seed)
        for seed in (0, 0, 1)
    )
    assert len(first.train) == 201
    assert sorted([*first.train, *first.test]) == list(range(260, 560))
    assert first.train.tolist() == repeated.train.tolist() != other.train.tolist()


def test_study_cross_validates_single_cycle_in_blocks(run):
    study = bc.flow.study(run.isel(step=slice(-81, None)).drop_vars("prescribed"), methods="rvm")
    assert (study.period, study.transient) == (None, 0)
    assert study.test.tolist() == study.train.tolist() == list(range(81))
    test_steps = np.r_[0:9, 41:49]
    train_steps = np.setdiff1d(study.train, test_steps)
    refit = bc.fit(
        study.x.iloc[train_steps],
        study.y.iloc[train_steps],
        "rvm",
        1,
        groups=train_steps > 41,
        noise="ar1",
    )
    expected = refit.predict(study.x.iloc[test_steps]).estimate
    np.testing.assert_allclose(study.predicted.estimate.sel(fit="rvm", row=test_steps), expected)
    assert study.fits["rvm"].autocorrelation.any()


def test_study_reports_run_without_periodic_state(run):
    study = bc.flow.study(run.isel(step=slice(240)), methods="ols", period=80)
    assert "periodic_state_not_reached" in get_codes(study.findings)


def test_study_numbers_repeated_method(run):
    study = bc.flow.study(run, methods=["rvm", bc.RVM(term_cost=0)])
    assert list(study.fits) == ["rvm", "rvm_2"]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"methods": ["ols", "nut"]}, ["method", "'nut'"]),
        ({"methods": []}, ["methods"]),
        ({"period": 0.9}, ["period", 0.9]),
        ({"period": 561}, ["period", 561, 560]),
        ({"transient": -1}, ["transient", -1]),
        ({"transient": 557}, [3, "steps"]),
        ({"train_share": 67}, ["train", 67]),
        ({"prob": 90}, ["prob", 90]),
    ],
)
def test_study_rejects_invalid_options_before_fitting(run, options, names):
    with expect_error(*names):
        bc.flow.study(run, on_fit=lambda name, fit: pytest.fail(f"fitted {name}"), **options)


def test_study_rejects_path_as_run():
    with expect_error("bc.flow.read"):
        bc.flow.study("Pgeneral")


def test_study_intervals_cover_real_single_cycle(shared):
    run = bc.flow.read(shared / "aorta-five-faces/caps.csv")
    study = bc.flow.study(run, methods=["ols", "rvm"])
    assert (study.comparison["coverage"].mean("output") >= 0.83).all()
    assert (study.comparison["rmse"].mean("output") < 0.5).all()


def test_study_is_accurate_on_real_aorta(shared):
    study = bc.flow.study(bc.flow.read(shared / "aorta/Pgeneral", shared / "aorta/Qgeneral"))
    assert (study.period, study.transient, study.y.shape[1]) == (100, 401, 19)
    error = study.comparison["rmse"]
    coverage = study.comparison["coverage"].mean("output")
    assert (error.mean("output") <= 0.055).all()
    assert ((coverage >= 0.83) & (coverage <= 0.96)).all()
    assert (error <= 1.15 * error.sel(fit="ols")).all()
    diagnostics = study.fits["nuts"].diagnostics
    assert diagnostics["r_hat"].max() <= 1.01
    assert diagnostics["ess"].min() >= 1000
    assert diagnostics["divergences"].sum() == 0
    assert get_finding(study.findings, "study_noise_selected").values["noise"] == "varying"
    observed = study.y.values[study.test]
    for name, independent_rmse in {"ols": 0.0485, "rvm": 0.0483, "nuts": 0.0480}.items():
        predicted = study.fits[name].predict(study.x.iloc[study.test])
        is_covered = (predicted.lower.values <= observed) & (observed <= predicted.upper.values)
        coverage_by_quarter = is_covered.reshape(4, -1).mean(axis=1)
        assert ((coverage_by_quarter >= 0.8) & (coverage_by_quarter <= 0.99)).all()
        assert error.sel(fit=name).mean() <= independent_rmse
