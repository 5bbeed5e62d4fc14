import pytest

import bayes_cardio as bc
from tests.problems import MAX_Z_SCORE, create_quadratic_data


def test_ladder_matches_equivalent_fits_and_factorises_gap():
    x, y = create_quadratic_data()
    x_test, y_test = create_quadratic_data(seed=1)
    result = bc.ladder(x, y[:, 0], x_test, y_test[:, 0], degree=2)
    ratio = result.comparison.prediction_sd_ratio.squeeze().to_series()
    assert ratio["flat"] == pytest.approx(ratio["ols"], rel=MAX_Z_SCORE * 0.1 / 20)
    assert ratio["fixed"] == pytest.approx(ratio["rvm"], rel=0.01)

    def compute_width(method):
        predicted = bc.fit(x, y[:, 0], method, 2).predict(x_test)
        return float((predicted.upper - predicted.lower).mean())

    gap = result.gap.prediction_sd_ratio.squeeze().to_series()
    widened = compute_width(bc.RVM())
    unwidened = compute_width(bc.RVM(widen_noise=False))
    textbook = compute_width(bc.RVM(0))
    assert gap["widened noise"] == pytest.approx(widened / unwidened, rel=1e-3)
    assert gap["size prior"] == pytest.approx(unwidened / textbook, rel=1e-3)
    assert gap.drop("total").prod() == pytest.approx(gap["total"])
    active_fraction = result.fits["rvm"].kept.mean().item()
    assert result.gap.coefficient_sd_ratio.sel(cause="total") < 1.2 * active_fraction < 1
