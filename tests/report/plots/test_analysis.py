import numpy as np

from bayes_cardio import report


def test_plot_legendre_matches_normalised_numpy_polynomials():
    x, y = report.plot_legendre(3).axes[0].lines[3].get_data()
    np.testing.assert_allclose(y, np.sqrt(7) * np.polynomial.Legendre.basis(3)(x), atol=1e-12)
