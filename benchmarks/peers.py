"""The RVM's peers. Each fits one output, and returns a function that predicts it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import openturns as ot
from fastrvm._sparsebayes_bindings import Likelihood, SparseBayes
from sklearn.linear_model import ARDRegression

from benchmarks.problems import Problem

ot.Log.Show(ot.Log.NONE)


class Rows(NamedTuple):
    """A peer's inputs, which are computed outside its timing."""

    scaled_x: np.ndarray  # over (row, input), mapped to [-1, 1]
    design: np.ndarray  # over (row, term), with the constant first


type Predictor = Callable[[Rows], np.ndarray]
type Peer = Callable[[Rows, np.ndarray], Predictor]


def prepare_rows(problem: Problem, x: np.ndarray) -> Rows:
    basis = problem.create_basis()
    low, high = np.transpose([marginal.support for marginal in basis.maps])
    return Rows(2 * (x - low) / (high - low) - 1, basis.design(x))


def fit_fastrvm(train: Rows, y: np.ndarray) -> Predictor:
    """Fit by fastrvm's C++ core, with the defaults of `fastrvm.RVR`."""
    core = SparseBayes(Likelihood.Gaussian, 10_000, False, False, False, True, False, None)
    result = core.inference(train.design, y)
    return lambda test: test.design[:, result["relevant_idx"].ravel()] @ result["mean"].ravel()


def fit_ard(train: Rows, y: np.ndarray) -> Predictor:
    """Fit by scikit-learn's `ARDRegression`, which adds its own intercept."""
    model = ARDRegression().fit(train.design[:, 1:], y)
    return lambda test: model.predict(test.design[:, 1:])


def fit_lars(train: Rows, y: np.ndarray) -> Predictor:
    """Fit by OpenTURNS' LARS with corrected leave-one-out selection. It builds its own design."""
    input_count = train.scaled_x.shape[1]
    term_count = train.design.shape[1]
    basis = ot.OrthogonalProductPolynomialFactory([ot.LegendreFactory()] * input_count)
    selection = ot.LeastSquaresMetaModelSelectionFactory(ot.LARS(), ot.CorrectedLeaveOneOut())
    algorithm = ot.FunctionalChaosAlgorithm(
        train.scaled_x,
        y[:, None],
        ot.JointDistribution([ot.Uniform()] * input_count),
        ot.FixedStrategy(basis, term_count),
        ot.LeastSquaresStrategy(selection),
    )
    algorithm.run()
    return lambda test: np.ravel(algorithm.getResult().getMetaModel()(test.scaled_x))


PEERS: dict[str, Peer] = {
    "fastrvm": fit_fastrvm,
    "ARDRegression": fit_ard,
    "OpenTURNS LARS": fit_lars,
}
