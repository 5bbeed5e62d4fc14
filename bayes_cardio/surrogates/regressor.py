"""`fit` as a scikit-learn estimator."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from bayes_cardio._utils.arrays import Array
from bayes_cardio.core.labels import parse_table
from bayes_cardio.distributions.marginals import Inputs
from bayes_cardio.surrogates.fitting import fit
from bayes_cardio.surrogates.linear import Method
from bayes_cardio.surrogates.preparation import Degree
from bayes_cardio.surrogates.training import FailedValues, mask_failed_values


class Regressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """A scikit-learn regressor for pipelines and grid search. Its parameters are those of `fit`.

    Attributes:
        fit_: The resulting `Fit`, once the regressor is fitted.
    """

    def __init__(
        self,
        method: str | Method = "auto",
        degree: Degree = "auto",
        q_norm: float = 1.0,
        interaction: int | None = None,
        inputs: Inputs = None,
        seed: int = 0,
        output_bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
        failed_values: FailedValues = None,
    ) -> None:
        self.method = method
        self.degree = degree
        self.q_norm = q_norm
        self.interaction = interaction
        self.inputs = inputs
        self.seed = seed
        self.output_bounds = output_bounds
        self.failed_values = failed_values

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the surrogate.

        Args:
            X: Inputs of shape (row, input). A DataFrame may have categorical columns.
            y: Outputs of shape (row,) or (row, output), aligned with `X` by position. NaN marks a
                missing value.

        Returns:
            This regressor.
        """
        names = _get_output_names(y)
        if _has_categories(X):
            validate_data(self, X, y, skip_check_array=True)
        else:
            y_checks = {"ensure_2d": False, "ensure_all_finite": "allow-nan"}
            X, y = validate_data(
                self, X, y, validate_separately=({"ensure_min_samples": 2}, y_checks)
            )
            check_consistent_length(X, y)
            X = pd.DataFrame(X, columns=getattr(self, "feature_names_in_", None))
        # The row labels of y are dropped, because scikit-learn aligns rows by position.
        outputs = parse_table(np.asarray(y), "y", allow_nan=True)
        if names and (self.output_bounds or isinstance(self.failed_values, Mapping)):
            outputs = replace(outputs, names=names, has_names=True)
        options = {name: value for name, value in self.get_params().items() if value is not None}
        self.fit_ = fit(X, outputs, **options)
        self._output_shape = np.shape(y)[1:]
        return self

    def predict(self, X: Any, return_std: bool = False) -> Array | tuple[Array, Array]:
        """Predict the outputs.

        Args:
            X: Inputs of shape (row, input).
            return_std: Whether to return the SD too, as scikit-learn's Bayesian regressors do.

        Returns:
            The predictive mean, and optionally its SD, with the dimensions of the training `y`.
        """
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, skip_check_array=_has_categories(X))
        prediction = self.fit_.predict(X)
        mean = prediction["estimate"].values.reshape(-1, *self._output_shape)
        sd = prediction["sd"].values.reshape(-1, *self._output_shape)
        return (mean, sd) if return_std else mean

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the mean R² of the outputs, each in the rows where `y` has its value.

        Args:
            X: Inputs of shape (row, input).
            y: The true outputs, of shape (row,) or (row, output).
            sample_weight: The weight of each row.
        """
        estimates = np.asarray(self.predict(X))
        check_consistent_length(estimates, y, sample_weight)
        outputs = replace(parse_table(np.asarray(y), "y", allow_nan=True), names=self.fit_.outputs)
        observed = mask_failed_values(outputs, self.failed_values).values
        weights = np.ones(len(observed)) if sample_weight is None else np.asarray(sample_weight)
        scores = []
        for values, estimate in zip(observed.T, estimates.reshape(observed.shape).T, strict=True):
            if (rows := ~np.isnan(values)).any():
                scores.append(r2_score(values[rows], estimate[rows], sample_weight=weights[rows]))
        return float(np.mean(scores))


def _get_output_names(y: Any) -> tuple[str, ...]:
    """Return the names of a DataFrame's columns or of a Series, or else none."""
    if isinstance(y, pd.DataFrame):
        return tuple(map(str, y.columns))
    return (str(y.name),) if isinstance(y, pd.Series) and y.name is not None else ()


def _has_categories(x: Any) -> bool:
    return isinstance(x, pd.DataFrame) and x.select_dtypes(exclude=["number", "bool"]).size > 0
