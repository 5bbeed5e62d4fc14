"""The study's analysis in OpenTURNS: Karhunen-Loève modes, each by LARS on Hermite polynomials.

It takes the logarithms of inputs and outputs, which nearly halves its error.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import joblib
import numpy as np
import openturns as ot
import pandas as pd
import xarray as xr

from benchmarks.surrogate_peers import fit_sparse_chaos

TRUNCATED_VARIANCE = 1e-5  # a fraction; it keeps as many modes as `bc.emulate` does

# These match `bc.propagate` for the study's curves.
SAMPLE_COUNT = 2**14
RESAMPLE_COUNT = 200
ROWS_PER_RESAMPLE = 512
PROBABILITIES = [0.05, 0.5, 0.95]

# Maps new rows to the systolic pressure over (row,) and the waveform over (row, time).
type Predictor = Callable[[pd.DataFrame], tuple[np.ndarray, np.ndarray]]


class Surrogate(NamedTuple):
    """An expansion of each *target*: the log systolic pressure, and then each mode's coordinate.

    Its *outputs* are the systolic pressure, and then each frame of the waveform.
    """

    expansions: list[ot.FunctionalChaosResult]
    mean_log_curve: np.ndarray  # over (time,)
    modes: np.ndarray  # over (mode, time)

    def decode_targets(self, targets: np.ndarray) -> np.ndarray:
        """Map (row, target) to (row, output)."""
        log_curves = self.mean_log_curve + targets[:, 1:] @ self.modes
        return np.exp(np.column_stack([targets[:, 0], log_curves]))

    def compute_outputs(self, log_x: np.ndarray) -> np.ndarray:
        targets = [expansion.getMetaModel()(log_x) for expansion in self.expansions]
        return self.decode_targets(np.column_stack(targets))

    def predict(self, x: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        outputs = self.compute_outputs(np.log(x.to_numpy()))
        return outputs[:, 0], outputs[:, 1:]


def list_analyses(
    inputs: dict[str, Any], x: pd.DataFrame, y: xr.Dataset, threshold: float
) -> dict[str, Callable[[], Predictor]]:
    """Let OpenTURNS use all cores, and return its analysis without and with intervals."""
    ot.TBB.SetThreadsNumber(joblib.cpu_count())
    analyse = partial(_analyse_runs, inputs, x, y, threshold)
    return {
        "OpenTURNS, no intervals": partial(analyse, with_intervals=False),
        "OpenTURNS, bootstrap intervals": partial(analyse, with_intervals=True),
    }


def _analyse_runs(
    inputs: dict[str, Any], x: pd.DataFrame, y: xr.Dataset, threshold: float, with_intervals: bool
) -> Predictor:
    """Fit the surrogate. Its statistics and indices are computed only for their time."""
    marginals = [
        ot.Normal(np.log(lognormal.median()), lognormal.args[0]) for lognormal in inputs.values()
    ]
    log_x = np.log(x.to_numpy())
    surrogate, targets = _fit_surrogate(log_x, y, marginals)
    expansions = surrogate.expansions
    distribution = ot.JointDistribution(marginals)
    experiment = ot.LowDiscrepancyExperiment(ot.SobolSequence(), distribution, SAMPLE_COUNT)
    samples = np.array(experiment.generate())

    compute_total_indices = _create_index_function(surrogate)
    _compute_statistics(surrogate.compute_outputs(samples), threshold)
    compute_total_indices([np.ravel(expansion.getCoefficients()) for expansion in expansions])
    if not with_intervals:
        return surrogate.predict

    # The fastest kind of bootstrap: least squares on the terms that were already selected.
    training_designs = [_build_design(expansion, log_x) for expansion in expansions]
    sample_designs = [
        _build_design(expansion, samples[:ROWS_PER_RESAMPLE]) for expansion in expansions
    ]
    for rows in np.random.default_rng(0).integers(len(x), size=(RESAMPLE_COUNT, len(x))):
        coefficients = [
            np.linalg.lstsq(design[rows], target[rows])[0]
            for design, target in zip(training_designs, targets.T, strict=True)
        ]
        sampled_targets = np.column_stack(
            [design @ values for design, values in zip(sample_designs, coefficients, strict=True)]
        )
        _compute_statistics(surrogate.decode_targets(sampled_targets), threshold)
        compute_total_indices(coefficients)
    return surrogate.predict


def _fit_surrogate(
    log_x: np.ndarray, y: xr.Dataset, marginals: list[ot.Distribution]
) -> tuple[Surrogate, np.ndarray]:
    """Return the surrogate, and its training targets over (row, target)."""
    log_curves = np.log(y["pressure"].values)
    mean_log_curve = log_curves.mean(axis=0)
    grid = ot.RegularGrid(0, y["time"].values[1], log_curves.shape[1])
    sample = ot.ProcessSample(grid, 0, 1)
    for curve in log_curves - mean_log_curve:
        sample.add(ot.Sample(curve[:, None]))
    algorithm = ot.KarhunenLoeveSVDAlgorithm(sample, TRUNCATED_VARIANCE)
    algorithm.run()
    decomposition = algorithm.getResult()
    modes = np.array(decomposition.getScaledModesAsProcessSample())[..., 0]

    targets = np.column_stack([np.log(y["systolic"]), decomposition.project(sample)])
    expansions = [
        fit_sparse_chaos(log_x, targets[:, [index]], marginals, q_norm=1.0).expansion
        for index in range(targets.shape[1])
    ]
    return Surrogate(expansions, mean_log_curve, modes), targets


def _compute_statistics(outputs: np.ndarray, threshold: float) -> tuple[np.ndarray, ...]:
    """Return each column's mean, SD, exceedance and quantiles, by NumPy, which is the faster."""
    values = np.sort(outputs.T)
    ranks = [int(probability * values.shape[1]) for probability in PROBABILITIES]
    exceedance = (values > threshold).mean(axis=1)
    return values.mean(axis=1), values.std(axis=1), exceedance, values[:, ranks]


def _create_index_function(surrogate: Surrogate) -> Callable[[list[np.ndarray]], np.ndarray]:
    """Return a function from each expansion's coefficients to the log outputs' total indices."""
    expansions = surrogate.expansions
    terms = sorted({term for expansion in expansions for term in expansion.getIndices()})
    get_multi_index = expansions[0].getOrthogonalBasis().getEnumerateFunction()
    has_input = np.array([get_multi_index(term) for term in terms]) > 0  # (term, input)

    def compute_total_indices(coefficients: list[np.ndarray]) -> np.ndarray:
        matrix = np.zeros((len(terms), len(expansions)))
        for column, expansion, values in zip(matrix.T, expansions, coefficients, strict=True):
            column[np.searchsorted(terms, list(expansion.getIndices()))] = values
        variances = np.column_stack([matrix[:, 0], matrix[:, 1:] @ surrogate.modes]) ** 2
        return has_input.T @ variances / (has_input.any(axis=1) @ variances)

    return compute_total_indices


def _build_design(expansion: ot.FunctionalChaosResult, log_x: np.ndarray) -> np.ndarray:
    """Evaluate the selected terms of `expansion`, over (row, term)."""
    scores = expansion.getTransformation()(log_x)
    return np.column_stack([term(scores) for term in expansion.getReducedBasis()])
