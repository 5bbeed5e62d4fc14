import numpy as np


def test_choosing_a_method_page_reaches_noise_level(run_page):
    variables = run_page("choosing-a-method.md")
    assert variables["fits"]["nuts"].converged
    standard_error = 0.1 / np.sqrt(2 * 100)  # of the RMSE over 100 rows with noise of SD 0.1
    np.testing.assert_allclose(variables["comparison"]["rmse"], 0.1, atol=5 * standard_error)


def test_approximation_notebook_converges(run_notebook):
    assert run_notebook("2-approximate-against-exact.ipynb")["fits"]["nuts"].converged


def test_pymc_notebook_resists_outliers(run_notebook):
    errors = run_notebook("3-extending-the-pymc-model.ipynb")["errors"]  # with Student-t noise
    assert np.abs(errors.mean(axis=0)).max() < 0.3  # the SD of the noise
