"""Noise models. Each whitens the rows, so that the errors are independent with equal variance.

To add a noise model, subclass `Noise` or `weighted.WeightedNoise` in any module of this package,
and give it a `name`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from bayes_cardio._utils.arrays import Array
from bayes_cardio.core.predictive import Predictive, compute_normal_log_density
from bayes_cardio.io.serialization import decode_record, encode_record
from bayes_cardio.sampling import Tensor
from bayes_cardio.surrogates.linear import Method, Registry
from bayes_cardio.surrogates.linear.compression import (
    CompressedRegression,
    NoiseRows,
    compute_gram_root,
)
from bayes_cardio.surrogates.linear.posterior import Posterior, SampledPosterior

NOISES: Registry[Noise] = Registry(["noise"], sort_key=lambda model: model.__module__)


class TrainingRows(NamedTuple):
    """The training rows on one basis. They are read in blocks, and never held in full."""

    read_rows: Callable[[slice | Array], Array]  # returns those rows of [design, outputs]
    compress_root: Callable[[Array], CompressedRegression]  # takes a Gram root of such rows
    groups: Array  # (row,)
    get_covariates: Callable[[], Array]  # the inputs, with categories one-hot encoded
    term_count: int
    output_count: int

    @property
    def row_count(self) -> int:
        return len(self.groups)

    @property
    def column_count(self) -> int:
        return self.term_count + self.output_count

    def get_column_indices(self, output: int) -> Array:
        """Return the indices of the design matrix's columns, and of one `output`."""
        return np.r_[: self.term_count, self.term_count + output]

    def select_output(self, output: int) -> Self:
        """Return the rows with the output at index `output` alone."""
        columns = self.get_column_indices(output)
        return self._replace(
            read_rows=lambda rows: self.read_rows(rows)[:, columns], output_count=1
        )

    def compress_weighted(self, weights: Array | None = None) -> CompressedRegression:
        """Compress the regression, with optional `weights` over (row,)."""

        def read_weighted_rows(block: slice) -> Array:
            values = self.read_rows(block)
            return values if weights is None else values * np.sqrt(weights[block, None])

        root = compute_gram_root(read_weighted_rows, self.row_count, self.column_count)
        return self.compress_root(root)

    def attach_rows(
        self,
        regression: CompressedRegression,
        model: type[Noise],
        method: Method,
        sampler_data: Array | None,
    ) -> CompressedRegression:
        """Attach these rows to one output's `regression`, if `method` can sample the noise `model`.

        `sampler_data` is passed to `model.get_likelihood_data`. None fixes the noise parameters.
        """
        if sampler_data is None or not method.can_sample_noise(self.row_count, self.term_count):
            return regression
        noise_rows = NoiseRows(model, self.read_rows(slice(None)), sampler_data)
        return replace(regression, noise_rows=noise_rows)


@dataclass(frozen=True, eq=False)
class Noise(ABC):
    """A noise model. A subclass that defines `name` is added to `NOISES`.

    A subclass's fields are its fitted parameters, with `output` as their first dimension. Their
    declared keys also name them in posterior draws and printed tables. The methods that predict
    and draw require the noise of one output, from `select_output`.

    Attributes:
        name: Selects the model in `fit`, and identifies it in stored files.
        label: The name in reports and messages.
        is_temporal: Whether the rows of a group are consecutive time steps.
        is_auto_candidate: Whether automatic noise selection considers it. That requires a
            `WeightedNoise`.
        max_error_growth: The increase of the log leave-one-out RMSE that the RVM's noise selection
            accepts for it. The RVM's intervals are not rescaled, so they gain from a better model.
        neutral_value: The value of each parameter that gives independent normal noise.
        reported_variables: The PyMC variables whose draws a fit stores: the fields' declared keys.
        top_level_variables: The free PyMC variables whose priors a sensitivity check power-scales.
        variable_dimensions: The last dimension of each reported variable that is not a scalar.
    """

    name: ClassVar[str]
    label: ClassVar[str]
    is_temporal: ClassVar[bool] = False
    is_auto_candidate: ClassVar[bool] = False
    max_error_growth: ClassVar[float] = 0.1
    neutral_value: ClassVar[float] = 0.0
    reported_variables: ClassVar[tuple[str, ...]] = ()
    top_level_variables: ClassVar[tuple[str, ...]] = ()
    variable_dimensions: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):
            NOISES.add_class(cls.name, cls)

    @classmethod
    @abstractmethod
    def whiten_rows(
        cls, rows: TrainingRows, method: Method
    ) -> tuple[Self, list[CompressedRegression]]:
        """Estimate the noise parameters with `method`'s closed form, and whiten the `rows`.

        Returns:
            The fitted noise, and regressions that together hold all outputs, in order.
        """

    @classmethod
    def estimate_weights(
        cls,
        covariates: Array,
        compute_squared_errors: Callable[[Array], Array],
        output_count: int,
        is_large: bool = False,
    ) -> tuple[Self, Array]:
        """Estimate the noise parameters and the row weights.

        Args:
            covariates: The inputs, (row, covariate).
            compute_squared_errors: Maps weights to the squared errors of the weighted fits. Both
                are (output, row).
            output_count: The number of outputs.
            is_large: Whether the fits are so costly that fewer rounds should be run.

        Returns:
            The fitted noise, and the weights, (output, row).
        """
        return cls(), np.ones((output_count, len(covariates)))

    @classmethod
    def get_likelihood_data(cls, sampler_data: Array) -> dict[str, Array]:
        """Return the data of `add_parameters` by name, from that passed to `attach_rows`.

        ``previous``, each row's predecessor, is always available. It is -1 unless returned here.
        """
        return {}

    @classmethod
    def add_parameters(cls, data: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Add one output's noise parameters to the current PyMC model.

        They define the likelihood: ``weight * (error - correlation * error[previous])`` is
        independent and normal with the noise SD.

        Args:
            data: The model's data by name, with that of `get_likelihood_data`.

        Returns:
            The log of `weight`, (row,), and `correlation`, (row,) or a scalar.
        """
        raise NotImplementedError(
            f"noise={cls.name!r} has no PyMC likelihood. Define {cls.__name__}.add_parameters, or "
            "use a closed-form method."
        )

    @classmethod
    def stack_outputs(cls, outputs: Sequence[Self]) -> Self:
        """Combine the noise of single `outputs`. This inverts `select_output`."""
        parameters = {
            field.name: np.array([getattr(output, field.name) for output in outputs])
            for field in fields(cls)
        }
        return cls(**parameters)

    def expand_outputs(self, indices: Array, output_count: int) -> Self:
        """Place this noise at `indices` among `output_count` outputs. The others are neutral."""
        parameters = {}
        for name, values in vars(self).items():
            parameters[name] = np.full((output_count, *values.shape[1:]), self.neutral_value)
            parameters[name][indices] = values
        return replace(self, **parameters)

    def select_output(self, output: int, draws: Mapping[str, Array] | None = None) -> Self:
        """Return one output's noise. A parameter that is in `draws` lies over (chain, draw)."""
        draws = draws or {}
        parameters = {
            key: draws.get(key, values[output]) for key, values in encode_record(self).items()
        }
        return decode_record(type(self), parameters)

    def compute_relative_sd(self, covariates: Array) -> Array:
        """Return each row's noise SD divided by the fit's `noise_sd`, broadcast to (..., row)."""
        return np.ones(1)

    def add_to_predictive(self, function: Predictive, sd: float, covariates: Array) -> Predictive:
        """Add noise with the root-mean-square `sd` to the distribution of the `function`."""
        return function.add_variance((sd * self.compute_relative_sd(covariates)) ** 2)

    def compute_predictive(
        self, posterior: Posterior, design: Array, covariates: Array
    ) -> Predictive:
        """Return the distribution of new observations at the rows of `design`, (row, term)."""
        if isinstance(posterior, SampledPosterior):
            relative_sd = self._compute_mixture_sd(covariates, posterior.noise.shape)
            return posterior.compute_predictive(design, relative_sd)
        function = posterior.compute_predictive(design, noise=False)
        return self.add_to_predictive(function, posterior.noise_sd, covariates)

    def draw_errors(self, rng: np.random.Generator, sd: Array, groups: Array) -> Array:
        """Draw errors with the marginal `sd`, (..., row). `groups` labels the rows."""
        return sd * rng.standard_normal(sd.shape)

    def compute_log_likelihood(self, errors: Array, sd: Array, groups: Array) -> Array:
        """Return the log density of each of `errors`, (..., row), given the preceding rows."""
        return compute_normal_log_density(errors, sd)

    def _compute_mixture_sd(self, covariates: Array, draw_shape: tuple[int, ...]) -> Array:
        """Return the relative SDs of the normal components that mix to this noise, (..., row)."""
        return self.compute_relative_sd(covariates)


@dataclass(frozen=True, eq=False)
class IndependentNoise(Noise):
    """Independent normal errors with one variance."""

    name = "independent"
    label = "independent"

    @classmethod
    def whiten_rows(
        cls, rows: TrainingRows, method: Method
    ) -> tuple[Self, list[CompressedRegression]]:
        root = compute_gram_root(rows.read_rows, rows.row_count, rows.column_count)
        return cls(), [rows.compress_root(root)] if rows.output_count else []
