from functools import partial

import numpy as np

import bayes_cardio as bc
from bayes_cardio.surrogates.curves.regressors import DirectRegressor, TwoStepRegressor


def test_direct_regressor_correlates_components_of_separate_fits():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (400, 1))
    covariance = [[1, -8], [-8, 100]]
    y = x + rng.multivariate_normal([0, 0], covariance, 400)
    regressor = DirectRegressor([bc.fit(x, values, "ols", 1) for values in y.T])
    rows, held_out = regressor.predict_held_out()
    mixing = held_out.compute_error_mixing(y[rows])
    evaluate_draws = regressor.draw_functions(np.ones(4000), mixing, rng)
    draws = evaluate_draws(x[:1], rng.standard_normal((4000, 1, 2)))[:, 0]
    np.testing.assert_allclose(np.cov(draws.T), covariance, rtol=4 * np.sqrt(2 / 400))


def test_two_step_regressor_propagates_coefficient_uncertainty():
    """The reference draws the first step's coefficients, and evaluates the second on each draw."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (200, 2))
    x_test = rng.uniform(-0.5, 0.5, (5, 2))
    feature = x[:, 0] + x[:, 0] * x[:, 1]
    features = {"feature": feature + rng.normal(0, 0.1, 200)}
    y = (feature + 2)[:, None] ** 2 + rng.normal(0, 0.01, (200, 1))
    regressor = TwoStepRegressor.fit(
        x, y, features, is_chained=False, fitter=partial(bc.fit, degree=2)
    )

    feature_fit, coordinate_fit = regressor.fits
    coefficients = feature_fit.draws()["coefficient"].to_numpy().reshape(4000, -1)
    feature_draws = coefficients @ feature_fit.basis.design(x_test).T
    predictors = np.column_stack([np.tile(x_test, (4000, 1)), feature_draws.ravel()])
    estimates = coordinate_fit.predict(predictors)["estimate"].to_numpy().reshape(4000, 5)
    expected = estimates.std(axis=0)
    assert expected.min() > 0.01
    actual = np.abs(regressor.predict(x_test).model_errors[0, :, 0])
    np.testing.assert_allclose(actual, expected, rtol=0.1)
