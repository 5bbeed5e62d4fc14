"""`Fit`: the posterior over functions that every method returns.

Each output's functions are drawn separately. At each row, their standardised errors are then mixed
by the symmetric root of the correlation matrix of the errors at the training rows. That leaves each
output's variance unchanged.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from html import escape
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from bayes_cardio._utils.arrays import Array, iterate_row_blocks
from bayes_cardio._utils.parallel import limit_blas_threads, map_threads
from bayes_cardio._utils.random_streams import create_rng
from bayes_cardio.core.labels import CHAIN_COUNT, Table
from bayes_cardio.core.model import Block, Domain, Model
from bayes_cardio.core.predictive import Clipped
from bayes_cardio.distributions.marginals import decode_categories, encode_one_hot
from bayes_cardio.errors import require
from bayes_cardio.findings import Finding
from bayes_cardio.io import storage
from bayes_cardio.io.files import FilePath
from bayes_cardio.io.serialization import encode_record
from bayes_cardio.sampling.diagnostics import MIN_ESS, has_converged
from bayes_cardio.surrogates import inference_data
from bayes_cardio.surrogates.basis import Basis, aliasing
from bayes_cardio.surrogates.basis.legendre import Legendre
from bayes_cardio.surrogates.bounds import UNBOUNDED, Bounds
from bayes_cardio.surrogates.ensemble import Ensemble, decode_ensemble, encode_ensemble
from bayes_cardio.surrogates.gp.kernel import compute_noise_variance, name_hyperparameters
from bayes_cardio.surrogates.gp.process import FunctionDraws
from bayes_cardio.surrogates.gp.transforms import IDENTITY, Transform
from bayes_cardio.surrogates.inference_data import CLOSED_FORM_DRAWS
from bayes_cardio.surrogates.linear import Method, format_method_name
from bayes_cardio.surrogates.linear.posterior import (
    MAX_MIXTURE_COMPONENTS,
    Posterior,
    SampledPosterior,
)
from bayes_cardio.surrogates.noise import Noise

MIN_ROWS_PER_THREAD = 256  # for a further thread to repay its overhead; a heuristic
MAX_COUPLING_ROWS = 2000  # whose errors give the outputs' correlations, to about 0.02
MAX_LOG_POWER = 0.5  # a transform with a lower power is nearer to a logarithm than to a line
MAX_DISPLAYED_OUTPUTS = 30
ALL_TERMS = slice(None)

SPREAD_PROBABILITIES = special.ndtr([-1, 1])  # of the quantiles at one SD from a normal mean


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Model):
    """A fitted surrogate, in the user's units. `fit` and `load` create one.

    It is a `Model` whose predictions have shape (row, output).

    Attributes:
        options: The method, with its options.
        basis: The terms of the expansion.
        inputs: The names of the inputs.
        outputs: The names of the outputs.
        x: The training inputs, of shape (row, input), with numeric codes for categories.
        y: The training outputs, of shape (row, output), with NaN for a missing value.
        groups: Each row's group index, or None.
        noise: The noise model, with its fitted parameters.
        posteriors: The posterior of each output's coefficients.
        seed: The seed of every random draw from this fit.
        seconds: The duration of the fit.
        notes: The messages of `findings`.
        output_units: The unit of each output that has one, by name.
        output_bounds: The `(low, high)` that predictions keep to, by output name: those that were
            declared, and those that the default method inferred.
        findings: What the method selected, held fixed or excluded.
    """

    options: Method
    basis: Basis
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    x: Array
    y: Array
    groups: Array | None
    noise: Noise
    posteriors: Sequence[Posterior]
    seed: int
    seconds: float = 0.0
    notes: tuple[str, ...] = ()
    output_units: Mapping[str, str] = field(default_factory=dict)
    output_bounds: Mapping[str, Bounds] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()

    stored_kind = "fit"

    @property
    def method(self) -> str:
        """The method's name: "auto", "gp", "gp-nuts", "ols", "rvm", "laplace", "advi", "nuts"."""
        return self.options.name

    @property
    def terms(self) -> tuple[str, ...]:
        """The labels of the basis terms."""
        return tuple(map(str, self.basis.terms))

    @cached_property
    def domain(self) -> Domain:
        marginals = {}
        if isinstance(self.basis, Legendre):
            marginals = dict(zip(self.inputs, self.basis.maps, strict=True))
        return Domain.from_rows(self.inputs, self.x, marginals)

    @property
    def axes(self) -> dict[str, list[str]]:
        return {"output": list(self.outputs)}

    @property
    def log_signs(self) -> Array:
        """For each output, ±1 if ±y was fitted on a nearly logarithmic scale, and otherwise 0."""
        return np.zeros(len(self.outputs))

    @property
    def coefficients(self) -> xr.Dataset:
        """`estimate` and `sd`, of shape (output, term). Both are zero for a pruned term."""
        estimate = self._label_values([posterior.mean for posterior in self.posteriors])
        sd = self._label_values([posterior.sd for posterior in self.posteriors])
        return xr.Dataset({"estimate": estimate, "sd": sd})

    @property
    def kept(self) -> xr.DataArray:
        """Whether each term is active, rather than pruned, of shape (output, term)."""
        terms = np.arange(len(self.terms))
        is_active = [np.isin(terms, posterior.active_terms) for posterior in self.posteriors]
        return self._label_values(is_active)

    @property
    def noise_sd(self) -> xr.DataArray:
        """The SD of the noise in one row, of shape (output,)."""
        noise_sds = [posterior.noise_sd for posterior in self.posteriors]
        return self._label_values(noise_sds).rename("noise_sd")

    @property
    def relative_error(self) -> xr.DataArray:
        """The held-out RMSE for "auto" and the GP, or else the noise SD, over the output's SD."""
        output_sd = np.nanstd(self.y, axis=0)
        return self._label_values(self.noise_sd.values / np.where(output_sd > 0, output_sd, np.inf))

    @property
    def autocorrelation(self) -> xr.DataArray:
        """The lag-1 autocorrelation of the noise, of shape (output,); 0 if it is independent."""
        values = inference_data.get_noise_parameters(self)["autocorrelation"]
        return self._label_values(values).rename("autocorrelation")

    @cached_property
    def diagnostics(self) -> xr.Dataset | None:
        """The worst `r_hat` and bulk `ess`, `divergences` and `converged`, of shape (output,).

        Laplace and ADVI have `pareto_k` and `converged`. The closed-form methods have None.
        """
        records = self._list_diagnostics()
        if not records[0]:
            return None
        diagnostics = xr.Dataset()
        for name in records[0]:
            diagnostics[name] = self._label_values([record[name] for record in records])
        return diagnostics

    @property
    def converged(self) -> bool:
        """Whether every output has R-hat ≤ 1.01, enough effective draws and no divergences."""
        return self.diagnostics is None or bool(self.diagnostics.converged.all())

    @property
    def convergence(self) -> str:
        """A one-sentence summary of `diagnostics`."""
        return self.options.format_convergence(self.diagnostics)

    def training_rows(self) -> pd.DataFrame:
        """Return the inputs and outputs that were fitted, as the columns of one table."""
        x = decode_categories(pd.DataFrame(self.x, columns=self.inputs), self.domain.categories)
        return pd.concat([x, pd.DataFrame(self.y, columns=self.outputs)], axis=1)

    def covariance(self, output: Any = None) -> xr.DataArray:
        """Return the posterior covariance of one output's coefficients.

        Args:
            output: The name of the output. It may be omitted if there is only one.

        Returns:
            The matrix, of shape (term, other_term).
        """
        name = self.outputs[0] if output is None and len(self.outputs) == 1 else str(output)
        require(name in self.outputs, f"output must be one of {self.outputs}; got {output!r}.")
        matrix = self.posteriors[self.outputs.index(name)].compute_covariance()
        coords = {"term": list(self.terms), "other_term": list(self.terms)}
        return xr.DataArray(matrix, coords, name="covariance")

    def draws(self) -> xr.Dataset:
        """Return posterior draws of `coefficient`, `noise_sd` and, for NUTS, the prior's scales."""
        return inference_data.create_posterior_group(self, inference_data.sample_outputs(self))

    def sampled(self, output: int, draws: int = CLOSED_FORM_DRAWS) -> SampledPosterior:
        """Return the posterior draws of one output, as arrays of shape (chain, draw, ...).

        Args:
            output: The index of the output.
            draws: The number of draws in each chain, for a closed-form posterior.
        """
        return self.posteriors[output].sample(create_rng(self.seed, output), (CHAIN_COUNT, draws))

    def estimate(self, x: Array, output: int) -> Array:
        """Return the posterior mean of one output, of shape (row,).

        Args:
            x: An array of shape (row, input), with numeric codes for categories.
            output: The index of the output.
        """
        return np.clip(self._compute_unclipped_estimate(x, output), *self.get_bounds(output))

    def get_bounds(self, output: int) -> Bounds:
        """Return the `(low, high)` of the output at this index, which may be infinite."""
        return self.output_bounds.get(self.outputs[output], UNBOUNDED)

    def estimates(self, x: Table) -> Array:
        tasks = [partial(self.estimate, x.values, output) for output in range(len(self.outputs))]
        max_threads = 1 + len(x) // MIN_ROWS_PER_THREAD
        with limit_blas_threads():
            return np.column_stack(map_threads(tasks, max_threads=max_threads))

    def predictives(self, x: Any, noise: bool = True) -> Iterator[Block]:
        return self.iterate_predictives(self.parse_inputs(x).values, noise)

    def iterate_predictives(self, x: Array, noise: bool) -> Iterator[Block]:
        """Yield the blocks of `predictives` for an array `x` that is already parsed."""
        for rows, output, predictive in self._iterate_unclipped_predictives(x, noise):
            if (bounds := self.get_bounds(output)) != UNBOUNDED:
                predictive = Clipped(predictive, *bounds)
            yield rows, output, predictive

    def draw_output(self, output: int, count: int, rng: np.random.Generator) -> FunctionDraws:
        """Draw posterior functions of one output.

        Args:
            output: The index of the output.
            count: The number of functions.
            rng: The source of the draws.

        Returns:
            A function from an array of shape (row, input) to values of shape (row, draw).
        """
        evaluate = self._draw_unclipped_output(output, count, rng)
        bounds = self.get_bounds(output)
        return evaluate if bounds == UNBOUNDED else lambda x: np.clip(evaluate(x), *bounds)

    def draw_functions(self, count: int, rng: np.random.Generator) -> Callable[[Table], Array]:
        outputs = range(len(self.outputs))
        functions = [self._draw_unclipped_output(output, count, rng) for output in outputs]
        low, high = np.transpose([self.get_bounds(output) for output in outputs])

        def evaluate_draws(x: Table) -> Array:
            draws = np.stack([evaluate(x.values).T for evaluate in functions], axis=-1)
            if len(outputs) > 1:
                self._correlate_draws(x.values, draws)
            return np.clip(draws, low, high, out=draws) if self.output_bounds else draws

        return evaluate_draws

    @cached_property
    def coupling(self) -> Coupling:
        """The correlations between the outputs' errors, which joint draws reproduce."""
        errors = np.nan_to_num(self.compute_error_scores())
        return Coupling.from_errors(errors * (np.nanmax(self.y, 0) > np.nanmin(self.y, 0)))

    def draw_expansions(
        self, output: int, count: int, rng: np.random.Generator, sd_factor: float = 1.0
    ) -> FunctionDraws:
        """Draw sums of the basis terms for one output, with `sd_factor` times the posterior SD."""
        posterior = self.posteriors[output]
        coefficients = posterior.draw_coefficients(rng, count)
        coefficients = coefficients + (sd_factor - 1) * (coefficients - posterior.mean)
        active_coefficients = coefficients[:, posterior.active_terms].T
        unresolved_scores = sd_factor * rng.standard_normal((len(self._unresolved_terms), count))

        def evaluate_draws(x: Array) -> Array:
            values = self.evaluate_expansions(x, active_coefficients, posterior.active_terms)
            for term, scores in zip(self._unresolved_terms, unresolved_scores, strict=True):
                values += np.outer(term.compute_error(x)[:, output], scores)
            return values

        return evaluate_draws

    def evaluate_expansions(
        self, x: Array, coefficients: Array, terms: Array | slice = ALL_TERMS
    ) -> Array:
        """Sum the `terms` with `coefficients` of shape (..., term, n), to shape (..., row, n)."""
        blocks = [
            self.basis.design(x[rows])[:, terms] @ coefficients
            for rows in iterate_row_blocks(len(x), len(self.terms))
        ]
        return np.concatenate(blocks, axis=-2)

    def draw_runs(
        self,
        output: int,
        draws: SampledPosterior,
        thinning: int,
        x_new: Array | None,
        rng: np.random.Generator,
    ) -> tuple[Array, Array | None]:
        """Draw runs of one output, without its bounds, for every `thinning`-th of `draws`.

        Returns:
            The runs at `x_new`, or else at the training rows. There, also the log likelihood of
            their values, if the fit has one. Both are (chain, draw, row).
        """
        draws = draws.thin_draws(thinning)
        x = self.x if x_new is None else x_new
        mean = self.evaluate_expansions(x, draws.coefficient.mT).mT
        noise = self.noise.select_output(output, draws.scales)
        relative_sd = noise.compute_relative_sd(self._encode_covariates(x))
        grid_variance = self._compute_grid_variance(x)[:, output]
        sd = np.sqrt((draws.noise[..., None] * relative_sd) ** 2 + grid_variance)
        if x_new is not None:  # new rows have no known order, so their noise is independent
            return mean + noise.draw_errors(rng, sd, np.arange(len(x))), None
        groups = np.zeros(len(x)) if self.groups is None else self.groups
        runs = mean + noise.draw_errors(rng, sd, groups)
        return runs, noise.compute_log_likelihood(self.y[:, output] - mean, sd, groups)

    def to_datatree(self, x_new: Any = None, y_new: Any = None) -> xr.DataTree:  # type: ignore[override]
        """Build every ArviZ group, reproducibly from the seed.

        ArviZ's plots and diagnostics expect one output: use ``tree.sel(output=label)``. The RVM,
        "gp" and "auto" have no ``log_likelihood``: score them with `cross_validate`, or fit
        ``GP(inference="nuts")``, which has one.

        Args:
            x_new: Inputs of shape (row, input), which add the predictions groups.
            y_new: The observed outputs at `x_new`, of shape (row, output).

        Returns:
            The tree of groups.
        """
        require(y_new is None or x_new is not None, "y_new requires x_new; got x_new=None.")
        predictions = {}
        if x_new is not None:
            predictions = inference_data.create_prediction_groups(self, x_new, y_new)
        return self._create_tree(inference_data.create_full_groups(self) | predictions)

    def save(self, path: FilePath, full: bool = False) -> None:
        """Write one netCDF file, which ArviZ and xarray can open without this package.

        Args:
            path: The file to write.
            full: Whether to store every draw. By default, the draws that `load` can regenerate are
                thinned and stored in single precision.
        """
        if full:
            groups = inference_data.create_full_groups(self)
        else:
            groups = inference_data.create_thinned_groups(self)
        storage.write_result(self._create_tree(groups), path, self.stored_kind)

    def to_stored(self) -> xr.DataTree:
        """Return the minimal tree that `from_stored` needs, to nest in a larger result."""
        groups = {"posterior": self.draws()} if self.options.is_sampled else {}
        return self._create_tree(groups, includes_covariance=False)

    @classmethod
    def from_stored(cls, tree: xr.DataTree, basis: Basis | None = None) -> Fit:
        """Rebuild a fit.

        Args:
            tree: The result of `to_stored` or `to_datatree`, or the contents of a saved file.
            basis: The custom basis of the fit, if it has one. Code is never stored.
        """
        fields = inference_data.decode_fit_fields(tree, basis)
        if "gp" not in tree.children:
            return Fit(**fields)
        rvm = Fit.from_stored(tree.children["rvm"]) if "rvm" in tree.children else None
        ensemble = decode_ensemble(tree, fields["basis"], fields["x"], fields["noise"], rvm)
        return EnsembleFit(**fields, ensemble=ensemble)

    def __repr__(self) -> str:
        table = self._create_summary().to_string(
            max_rows=MAX_DISPLAYED_OUTPUTS, float_format="{:.4g}".format
        )
        return "\n".join([self._format_title(), *self.notes, table])

    def _repr_html_(self) -> str:
        table = self._create_summary().to_html(
            max_rows=MAX_DISPLAYED_OUTPUTS, float_format="{:.4g}".format, border=0
        )
        return f"<p><b>{escape(self._format_title())}</b> {escape(' '.join(self.notes))}</p>{table}"

    def _list_diagnostics(self) -> list[dict[str, Any]]:
        return [self.options.get_diagnostics(posterior) for posterior in self.posteriors]

    def _compute_unclipped_estimate(self, x: Array, output: int) -> Array:
        posterior = self.posteriors[output]
        terms = posterior.active_terms
        return self.evaluate_expansions(x, posterior.mean[terms, None], terms)[:, 0]

    def _iterate_unclipped_predictives(self, x: Array, noise: bool) -> Iterator[Block]:
        column_count = len(self.terms)
        if self.options.is_sampled:
            column_count += MAX_MIXTURE_COMPONENTS
        for rows in iterate_row_blocks(len(x), column_count):
            design = np.asarray(self.basis.design(x[rows]), dtype=float)
            covariates = self._encode_covariates(x[rows])
            grid_variance = self._compute_grid_variance(x[rows]) if self._unresolved_terms else None
            for output, posterior in enumerate(self.posteriors):
                if noise:
                    noise_draws = getattr(posterior, "scales", None)
                    output_noise = self.noise.select_output(output, noise_draws)
                    predictive = output_noise.compute_predictive(posterior, design, covariates)
                else:
                    predictive = posterior.compute_predictive(design, noise=False)
                if grid_variance is not None:
                    predictive = predictive.add_variance(grid_variance[:, output])
                yield rows, output, predictive

    def _draw_unclipped_output(
        self, output: int, count: int, rng: np.random.Generator
    ) -> FunctionDraws:
        return self.draw_expansions(output, count, rng)

    def compute_error_scores(self) -> Array:
        """Return the errors at some training rows, (row, output), each output's in any units."""
        rows = create_rng(0).permutation(len(self.x))[:MAX_COUPLING_ROWS]
        return self.y[rows] - self.estimates(Table(self.x[rows], self.inputs, True))

    def _get_error_transform(self, output: int) -> Transform:
        """Return the scale on which the errors of `output` are nearest to normal."""
        return IDENTITY

    def _correlate_draws(self, x: Array, draws: Array) -> None:
        """Correlate the outputs of `draws`, (draw, row, output), in place."""
        quantiles = np.empty((2, len(self.outputs), len(x)))
        for rows, output, predictive in self._iterate_unclipped_predictives(x, noise=False):
            quantiles[:, output, rows] = [*map(predictive.quantile, SPREAD_PROBABILITIES)]
        transforms = [*map(self._get_error_transform, range(len(self.outputs)))]
        self.coupling.correlate_draws(draws, quantiles, transforms)

    def _format_title(self) -> str:
        terms = f"{len(self.terms):,} terms"
        if isinstance(self.basis, Legendre):
            terms += f" of degree {self.basis.truncation.degree}"
        return (
            f"{format_method_name(self.method)} fit: {len(self.x):,} rows, "
            f"{len(self.inputs)} inputs, {terms}, {self.seconds:.2g} s"
        )

    def _create_summary(self) -> pd.DataFrame:
        """Return the table that is printed, with one row for each output."""
        summary = xr.Dataset({"terms_kept": self.kept.sum("term"), "noise_sd": self.noise_sd})
        for name, values in encode_record(self.noise).items():
            if values.ndim == 1:
                summary[name] = self._label_values(values)
        return summary.assign(self.diagnostics or {}).to_dataframe()

    def _create_tree(
        self, groups: dict[str, xr.Dataset], includes_covariance: bool = True
    ) -> xr.DataTree:
        if self.diagnostics is not None:
            groups = groups | {"diagnostics": self.diagnostics.drop_vars("converged")}
        tree = inference_data.encode_fit(self, groups, includes_covariance)
        tree.attrs["convergence"] = self.convergence
        tree.attrs["findings"] = inference_data.encode_findings(self.findings)
        return tree

    def _label_values(self, values: Any) -> xr.DataArray:
        """Label `values` of shape (output,) or (output, term)."""
        coords = self.axes
        if np.ndim(values) > 1:
            coords = coords | {"term": list(self.terms)}
        return xr.DataArray(np.array(values), coords)

    def _encode_covariates(self, x: Array) -> Array:
        return encode_one_hot(x, self.inputs, self.domain.categories)

    def _compute_grid_variance(self, x: Array) -> Array:
        """Return the variance between the levels of a grid, of shape (row, output)."""
        zeros = np.zeros((len(x), len(self.outputs)))
        return sum((term.compute_error(x) ** 2 for term in self._unresolved_terms), zeros)

    @cached_property
    def _unresolved_terms(self) -> list[aliasing.UnresolvedTerm]:
        """For each gridded input, the lowest polynomial that its levels cannot determine."""
        if not isinstance(self.basis, Legendre):
            return []
        coefficients = np.array([posterior.mean for posterior in self.posteriors])
        return aliasing.find_unresolved_terms(self.basis, self.x, coefficients)


@dataclass(frozen=True, eq=False, repr=False)
class EnsembleFit(Fit):
    """A `Fit` that predicts with an `Ensemble`. Its coefficients are those of the leading terms."""

    ensemble: Ensemble = field(kw_only=True)

    @property
    def log_signs(self) -> Array:
        links = [surrogate.transform.link for surrogate in self.ensemble.surrogates]
        signs = np.array([link.direction * (link.bound_count == 1) for link in links])
        return np.where(self._get_values("power") < MAX_LOG_POWER, signs, 0.0)

    @property
    def kept(self) -> xr.DataArray:
        return self._label_values(np.ones((len(self.outputs), len(self.terms)), dtype=bool))

    @property
    def noise_sd(self) -> xr.DataArray:
        return self._get_values("noise_sd").rename("noise_sd")

    @property
    def relative_error(self) -> xr.DataArray:
        return self._get_values("relative_error")

    def sampled(self, output: int, draws: int = CLOSED_FORM_DRAWS) -> SampledPosterior:
        surrogate = self.ensemble.surrogates[output]
        if surrogate.chains is None:
            return super().sampled(output, draws)
        vectors = surrogate.chains.vectors
        posterior = self.posteriors[output].sample(create_rng(self.seed, output), vectors.shape[:2])
        hyperparameters = name_hyperparameters(vectors)
        noise_variance = compute_noise_variance(vectors)
        noise_sd = surrogate.noise_sd * np.sqrt(noise_variance / np.median(noise_variance))
        return SampledPosterior(
            posterior.coefficient,
            noise_sd,
            {name: hyperparameters[name] for name in self._sampled_hyperparameters},
            dict(surrogate.chains.statistics),
        )

    def draw_runs(
        self,
        output: int,
        draws: SampledPosterior,
        thinning: int,
        x_new: Array | None,
        rng: np.random.Generator,
    ) -> tuple[Array, Array | None]:
        surrogate = self.ensemble.surrogates[output]
        shape = (*draws.noise[:, ::thinning].shape, -1)
        if x_new is not None or surrogate.chains is None:
            x = self.x if x_new is None else x_new
            return surrogate.draw_runs(x, shape[0] * shape[1], rng).reshape(shape), None
        vectors = np.concatenate(surrogate.chains.vectors[:, ::thinning])
        # A row that only repeats another is certain, given the others.
        runs = np.tile(self.y[:, output], (len(vectors), 1))
        if (is_missing := np.isnan(self.y[:, output])).any():
            runs[:, is_missing] = surrogate.draw_runs(self.x[is_missing], len(vectors), rng)
        log_likelihood = np.zeros(runs.shape)
        rows = surrogate.rows
        runs[:, rows], log_likelihood[:, rows] = surrogate.draw_conditional_runs(vectors, rng)
        return runs.reshape(shape), log_likelihood.reshape(shape)

    @cached_property
    def _sampled_hyperparameters(self) -> list[str]:
        """The names of the hyperparameters that vary for some output."""
        vectors = np.array(
            [item.chains.vectors for item in self.ensemble.surrogates if item.chains]
        )
        ranges = name_hyperparameters(np.ptp(vectors, axis=(1, 2)))
        return [name for name, values in ranges.items() if values.any()]

    def _get_values(self, attribute: str) -> xr.DataArray:
        """Label an `attribute` of each output's surrogate."""
        return self._label_values([getattr(item, attribute) for item in self.ensemble.surrogates])

    def _list_diagnostics(self) -> list[dict[str, Any]]:
        return [
            {**chains.diagnostics, "converged": has_converged(chains.diagnostics, MIN_ESS)}
            if chains
            else {}
            for chains in (surrogate.chains for surrogate in self.ensemble.surrogates)
        ]

    def _compute_unclipped_estimate(self, x: Array, output: int) -> Array:
        return self.ensemble.compute_estimate(x, output)

    def _iterate_unclipped_predictives(self, x: Array, noise: bool) -> Iterator[Block]:
        return self.ensemble.iterate_predictives(x, noise)

    def _draw_unclipped_output(
        self, output: int, count: int, rng: np.random.Generator
    ) -> FunctionDraws:
        return self.ensemble.surrogates[output].draw_functions(count, rng)

    def compute_error_scores(self) -> Array:
        scores = np.zeros((len(self.x), len(self.outputs)))
        for output, surrogate in enumerate(self.ensemble.surrogates):
            if not surrogate.is_binary:  # its draws must stay 0 or 1
                predictive = surrogate.create_held_out_predictive()
                errors = surrogate.transform.link.direction * surrogate.held_out.errors[:, 0]
                scores[surrogate.rows, output] = errors / predictive.standardised.sd
        return scores[scores.any(axis=1)]

    def _get_error_transform(self, output: int) -> Transform:
        # The highest power is defined wherever any process's draws lie.
        transform = self.ensemble.surrogates[output].transform
        return transform.select_processes(int(np.argmax(transform.power)))

    def _create_summary(self) -> pd.DataFrame:
        columns = {
            "gp_weight": self._get_values("gp_weight"),
            "power": self._get_values("power"),
            "sd_factor": self._get_values("sd_factor"),
            "cv_error": self.relative_error,
            "noise_sd": self.noise_sd,
        }
        return xr.Dataset(columns).assign(self.diagnostics or {}).to_dataframe()

    def _create_tree(
        self, groups: dict[str, xr.Dataset], includes_covariance: bool = True
    ) -> xr.DataTree:
        tree = super()._create_tree(groups, includes_covariance)
        labels = inference_data.get_dimension_labels(self)
        for name, group in encode_ensemble(self.ensemble, labels).items():
            tree[name] = group
        return tree


class Coupling(NamedTuple):
    """The root ``vectors.T @ diag(singular_values) @ vectors`` of the errors' correlation matrix.

    Attributes:
        outputs: The indices of the outputs that have errors.
        singular_values: (rank,).
        vectors: (rank, output of `outputs`).
    """

    outputs: Array
    singular_values: Array
    vectors: Array

    @classmethod
    def from_errors(cls, errors: Array) -> Self:
        """Estimate the correlations from `errors`, (row, output), which are 0 where unknown."""
        norms = np.linalg.norm(errors, axis=0)
        outputs = np.flatnonzero(norms)
        normalised = errors[:, outputs] / norms[outputs]
        _, singular_values, vectors = np.linalg.svd(normalised, full_matrices=False)
        return cls(outputs, singular_values, vectors)

    def mix_scores(self, scores: Array) -> Array:
        """Correlate independent `scores` of equal variance, (..., output of `outputs`)."""
        return (scores @ self.vectors.T * self.singular_values) @ self.vectors

    def correlate_draws(
        self, draws: Array, quantiles: Array, transforms: Sequence[Transform]
    ) -> None:
        """Correlate the errors of `draws`, (draw, row, output), in place.

        Args:
            draws: Independent draws of each output.
            quantiles: Those of their distributions at `SPREAD_PROBABILITIES`, (2, output, row).
            transforms: The scale on which each output's errors are mixed.
        """
        scales = []
        scores = np.empty((*draws.shape[:2], len(self.outputs)))
        for index, output in enumerate(self.outputs):
            lower, upper = transforms[output].apply(quantiles[:, output])
            centre = (lower + upper) / 2
            spread = (upper - lower) / 2  # negative if the transform decreases
            scales.append((centre, spread))
            deviations = transforms[output].apply(draws[..., output]) - centre
            scores[..., index] = deviations / np.where(spread, spread, np.inf)
        scores = self.mix_scores(scores)
        for index, (output, (centre, spread)) in enumerate(zip(self.outputs, scales, strict=True)):
            draws[..., output] = transforms[output].invert(centre + spread * scores[..., index])
