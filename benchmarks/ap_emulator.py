"""Every emulator variant against its peers, on one core: ``python -m benchmarks.ap_emulator``.

All are trained on the 1,000 reference training cells, and scored on the 500 test cells and on
3,000 newly simulated ones. The peers in R need ``Rscript`` and the package ``earth``.
"""

import argparse
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from joblib import parallel_config
from sklearn.base import BaseEstimator
from sklearn.cross_decomposition import PLSRegression
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.neural_network import MLPRegressor
from threadpoolctl import threadpool_limits

import bayes_cardio as bc
from bayes_cardio.ap.biomarkers import PUBLISHED_FEATURES
from benchmarks.ap_common import load_cells
from benchmarks.markdown import Record, print_frame

NEW_CELL_COUNT = 3000
NEW_CELL_SEED = 2027
VARIANTS = ("M1", "M2", "M3", "M4")

DEFAULT_LABEL = "**Learned inputs, RVM (the default)**"
BEST_PUBLISHED_LABEL = "R's `ppr`, M4 (the published best)"
NEW_RMSE_HEADING = "RMSE on new cells, mV"
SECONDS_HEADING = "Fit, s"

# The published two-step method. Only the regressions are timed, which favours the peer.
# Its arguments are the data directory, the variant, and the regression as an expression in x and y.
TWO_STEP_SCRIPT = """
arguments <- commandArgs(TRUE)
setwd(arguments[1])
variant <- arguments[2]
regress <- eval(parse(text = paste("function(x, y)", arguments[3])))
if (grepl("earth", arguments[3])) invisible(loadNamespace("earth"))

read_matrix <- function(name) as.matrix(read.table(name))
x <- read_matrix("x")
x_test <- read_matrix("x_test")
features <- read_matrix("features")
y <- read_matrix("y")
seconds <- 0

predict_target <- function(target) {
  is_known <- !is.na(target)
  timing <- system.time(model <- regress(x[is_known, ], target[is_known]), gcFirst = FALSE)
  seconds <<- seconds + timing[["elapsed"]]
  list(train = c(predict(model, x)), test = c(predict(model, x_test)))
}
append_input <- function(prediction) {
  standardise <- function(values) (values - mean(prediction$train)) / sd(prediction$train)
  x <<- cbind(x, standardise(prediction$train))
  x_test <<- cbind(x_test, standardise(prediction$test))
  colnames(x) <<- colnames(x_test) <<- paste0("V", seq_len(ncol(x)))
}

if (variant %in% c("M2", "M4"))
  for (prediction in apply(features, 2, predict_target)) append_input(prediction)
predicted <- apply(y, 2, function(target) {
  prediction <- predict_target(target)
  if (variant %in% c("M3", "M4")) append_input(prediction)
  prediction$test
})
write.table(predicted, "predicted", row.names = FALSE, col.names = FALSE)
cat(seconds)
"""
PPR = "ppr(x, y, nterms = 10)"
PPR_WITH_SPLINES = "ppr(x, y, nterms = 10, sm.method = 'spline')"
MARS = "earth::earth(x, y, degree = 2)"

type Prediction = xr.Dataset | np.ndarray  # over (cell, time); a peer gives no intervals
# Maps (training scales, training traces, test scales) to the prediction and the seconds to fit.
type Method = Callable[[np.ndarray, xr.DataArray, np.ndarray], tuple[Prediction, float]]


def emulate_with_bayes_cardio(
    scales: np.ndarray, traces: xr.DataArray, test_scales: np.ndarray, **options: Any
) -> tuple[Prediction, float]:
    emulator = bc.ap.emulate(scales, traces, **options)
    return emulator.predict(test_scales), emulator.seconds


def emulate_with_r(
    scales: np.ndarray, traces: xr.DataArray, test_scales: np.ndarray, variant: str, regression: str
) -> tuple[Prediction, float]:
    """Run `TWO_STEP_SCRIPT` on 15 principal components of the frames' z-scores."""
    embedding = bc.ap.embed(traces, "pca-z", 15)
    x, x_test = standardise_inputs(scales, test_scales)
    tables = {
        "x": x,
        "x_test": x_test,
        "y": embedding.encode(traces),
        "features": bc.ap.features(traces)[list(PUBLISHED_FEATURES)].to_pandas(),
    }
    with tempfile.TemporaryDirectory() as directory:
        for name, values in tables.items():
            np.savetxt(Path(directory, name), values)
        script_path = Path(directory, "two_step.R")
        script_path.write_text(TWO_STEP_SCRIPT)
        command = ["Rscript", str(script_path), directory, variant, regression]
        seconds = float(subprocess.check_output(command))
        return embedding.decode(np.loadtxt(Path(directory, "predicted"))), seconds


def emulate_with_sklearn(
    scales: np.ndarray,
    traces: xr.DataArray,
    test_scales: np.ndarray,
    models: Sequence[BaseEstimator],
) -> tuple[Prediction, float]:
    """Average `models`, each of which maps the log scale factors to 20 principal components."""
    embedding = bc.ap.embed(traces, "pca", 20)
    x, x_test = standardise_inputs(np.log(scales, dtype=float), np.log(test_scales))
    y = embedding.encode(traces)
    output_sd = y.std()
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fitted_models = [model.fit(x, y / output_sd) for model in models]
    seconds = time.perf_counter() - start
    mean = np.mean([model.predict(x_test) for model in fitted_models], axis=0)
    return embedding.decode(output_sd * mean), seconds


def standardise_inputs(x: np.ndarray, x_test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Standardise both arrays by the mean and SD of each column of `x`."""
    mean = x.mean(axis=0)
    sd = x.std(axis=0)
    return (x - mean) / sd, (x_test - mean) / sd


def list_bayes_cardio_methods() -> dict[str, Method]:
    options: dict[str, dict[str, Any]] = {
        DEFAULT_LABEL: {},
        "Learned inputs, OLS": {"method": "ols"},
    }
    for variant in VARIANTS:
        options[f"{variant}, RVM, PCA"] = {"variant": variant}
    for variant in VARIANTS:
        options[f"{variant}, RVM, LLE"] = {"variant": variant, "embedding": "lle"}
    for variant in ("M1", "M2"):
        options[f"{variant}, OLS, PCA"] = {"variant": variant, "method": "ols"}
    options["M1, RVM, PCA, degree 2"] = {"variant": "M1", "degree": 2}
    options["M1, NUTS, PCA, degree 2"] = {"variant": "M1", "degree": 2, "method": "nuts"}
    return {
        label: partial(emulate_with_bayes_cardio, **arguments)
        for label, arguments in options.items()
    }


def list_r_methods() -> dict[str, Method]:
    settings = {
        "R's `ppr`, M1": ("M1", PPR),
        "R's `ppr`, M2": ("M2", PPR),
        "R's `ppr`, M3": ("M3", PPR),
        BEST_PUBLISHED_LABEL: ("M4", PPR),
        "R's `ppr`, M4, spline smoother": ("M4", PPR_WITH_SPLINES),
        "R's `earth` (MARS), M4": ("M4", MARS),
    }
    return {
        label: partial(emulate_with_r, variant=variant, regression=regression)
        for label, (variant, regression) in settings.items()
    }


def list_sklearn_methods() -> dict[str, Method]:
    kernel = ConstantKernel() * RBF(np.full(12, 5.0)) + WhiteKernel(0.01)
    neural_networks = [
        MLPRegressor(
            hidden_layer_sizes=(48, 48, 48),
            activation="tanh",
            solver="lbfgs",
            alpha=0.1,
            max_iter=2000,
            tol=0,
            random_state=seed,
        )
        for seed in range(3)
    ]
    ensembles = {
        "scikit-learn partial least squares": [PLSRegression(12)],
        "scikit-learn Gaussian process": [GaussianProcessRegressor(kernel)],
        "scikit-learn network, 3 × 48, mean of 3": neural_networks,
    }
    return {
        label: partial(emulate_with_sklearn, models=models) for label, models in ensembles.items()
    }


def select_cells(predicted: Prediction, cells: slice) -> Prediction:
    if isinstance(predicted, np.ndarray):
        return predicted[cells]
    return predicted.isel(cell=cells).drop_vars("cell")


def create_record(test_scores: pd.Series, new_scores: pd.Series, seconds: float) -> Record:
    return {
        "RMSE, mV": test_scores["rmse"],
        "Median cell, mV": test_scores["median_rmse"],
        "apd60 error, %": 100 * test_scores["apd60_error"],
        "Lowest feature R²": f"{test_scores.filter(like='r2_').min():.3f}",
        "90% coverage, %": 100 * test_scores.get("coverage", np.nan),
        NEW_RMSE_HEADING: new_scores["rmse"],
        SECONDS_HEADING: seconds,
    }


def report_methods(scales: np.ndarray, traces: xr.DataArray, label_filter: str) -> None:
    """Train and score each method whose label contains `label_filter`."""
    test_scales, test_traces = load_cells("test")
    new_scales = bc.ap.population(NEW_CELL_COUNT, seed=NEW_CELL_SEED).to_numpy()
    new_traces = bc.ap.simulate(new_scales)
    held_out_scales = np.vstack([test_scales, new_scales])
    test_cells = slice(len(test_scales))
    new_cells = slice(len(test_scales), None)
    bc.ap.emulate(scales[:100], traces[:100], members=2, steps=100)  # compile before timing

    records = {}
    scores = {}
    methods = list_bayes_cardio_methods() | list_r_methods() | list_sklearn_methods()
    for label, emulate in methods.items():
        if label_filter not in label:
            continue
        with threadpool_limits(1), parallel_config(n_jobs=1):
            predicted, seconds = emulate(scales, traces, held_out_scales)
        test_scores = bc.ap.score(select_cells(predicted, test_cells), test_traces)
        new_scores = bc.ap.score(select_cells(predicted, new_cells), new_traces)
        records[label] = create_record(test_scores, new_scores, seconds)
        scores[label] = {"Test cells": test_scores, "New cells": new_scores}
    print_frame("Method", pd.DataFrame(records).T)

    if DEFAULT_LABEL in records and BEST_PUBLISHED_LABEL in records:
        default = records[DEFAULT_LABEL]
        published = records[BEST_PUBLISHED_LABEL]
        error_ratio = default[NEW_RMSE_HEADING] / published[NEW_RMSE_HEADING]
        time_ratio = default[SECONDS_HEADING] / published[SECONDS_HEADING]
        print(
            f"New cells: the default has {error_ratio:.2f} times the RMSE of ppr, "
            f"and takes {time_ratio:.1f} times as long.\n"
        )
        print_frame("The default", pd.DataFrame(scores[DEFAULT_LABEL]).map("{:.4g}".format))


def report_embeddings(traces: xr.DataArray) -> None:
    _, test_traces = load_cells("test")
    kinds = ("pca", "pca-z", "pca-weighted", "lle")
    errors = bc.ap.reconstruction_error(traces, test_traces, kinds, [15])
    print_frame("15 components", errors.squeeze(drop=True).to_pandas().map("{:.5g}".format))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=1000, help="the number of training cells")
    parser.add_argument("--only", default="", help="run the methods whose label contains this text")
    arguments = parser.parse_args()
    scales, traces = load_cells("train")
    training_cells = slice(arguments.cells)
    report_methods(scales[training_cells], traces[training_cells], arguments.only)
    report_embeddings(traces[training_cells])


if __name__ == "__main__":
    main()
