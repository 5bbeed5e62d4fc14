"""A condensed vessel, and its view as a `Model` of its outlets' parameters."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from bayes_cardio._utils.arrays import Array, iterate_row_blocks
from bayes_cardio._utils.parallel import limit_blas_threads, map_threads
from bayes_cardio.core.labels import Table, check_probability, create_draws_dataset
from bayes_cardio.core.model import Block, Domain, Model
from bayes_cardio.core.predictive import Empirical, Normal
from bayes_cardio.errors import require, warn
from bayes_cardio.findings import Finding
from bayes_cardio.flow.cycles import Outputs, Units, check_unit_system
from bayes_cardio.flow.vessel.conditions import (
    Conditions,
    ConditionsLike,
    count_run_steps,
    infer_conditions,
    parse_conditions,
)
from bayes_cardio.flow.vessel.equations import GeneralisedAlpha, Scheme, Smooth, compute_rms
from bayes_cardio.flow.vessel.exporting import Export, export_network
from bayes_cardio.flow.vessel.outlets import is_pressure_symbol
from bayes_cardio.flow.vessel.runs import Runs
from bayes_cardio.flow.vessel.solver import FLOW, PRESSURE, QUANTITIES, Coupling
from bayes_cardio.flow.vessel.structure import BranchBasis, Ensemble, SourceBasis, Structure
from bayes_cardio.flow.vessel.tree import ELEMENTS, Tree
from bayes_cardio.flow.vessel.uncertainty import (
    DEFAULT_DRAW_COUNT,
    WORK_ARRAY_COUNT,
    Plan,
    compute_error_sd,
    draw_waveforms,
    plan_next_run,
)
from bayes_cardio.flow.vessel.validation import check_reliability, list_findings
from bayes_cardio.io import storage
from bayes_cardio.io.serialization import decode_record, encode_record
from bayes_cardio.surrogates.basis import Basis
from bayes_cardio.surrogates.result import Fit

# Both are heuristics that were not fitted.
MIN_BRANCH_DROP = 1e-3  # fraction of the RMS drop below which an interior branch is not listed
OUTPUT_DRAW_COUNT = 1000  # for scalar outputs such as a peak, which are not normal


@dataclass(frozen=True, eq=False, repr=False)
class Vessel(storage.StoredResult):
    """A vessel, separate from its outlets. `condense` learns one, and `load` reads one.

    Attributes:
        fit: The underlying `Fit`, with its diagnostics and its coefficients before they are made
            passive.
        validation: ``observed`` and ``predicted`` pressure drops that were held out, and their
            ``rmse`` and ``sd`` for each outlet. ``attrs["held_out"]`` is "whole runs" or "blocks of
            time", and ``attrs["noise"]`` is the noise model that was used.
    """

    runs: Runs
    schemes: tuple[Scheme, ...]  # of each run
    compliance: Array  # at each of the runs' columns
    structure: Structure
    ensemble: Ensemble
    fit: Fit
    validation: xr.Dataset
    stored_kind = "vessel"

    @property
    def inlet(self) -> str:
        """The name of the inlet's face, or of the largest inlet's."""
        return self.runs.inlet

    @property
    def inlets(self) -> tuple[str, ...]:
        """The names of all inlets' faces."""
        return self.runs.inlets

    @property
    def outlets(self) -> tuple[str, ...]:
        """The names of the outlets' faces."""
        return self.runs.outlets

    @property
    def branches(self) -> xr.Dataset:
        """The branches that were found, each named by the outlets that it ``feeds``.

        A branch drops pressure by ``resistance`` Q + ``loss`` Q|Q| + ``inertance`` dQ/dt, and each
        element has a posterior ``_sd``. ``support`` is the fraction of bootstrap refits that also
        have the branch. If the runs have no time step, the unit of time is one step.
        """
        tree = self.structure.tree
        element_sd = self.structure.extract_elements(self.ensemble.pooled_draws).std(axis=0)
        variables: dict[str, Any] = {}
        for index, name in enumerate(ELEMENTS):
            variables[name] = ("branch", self.elements[:, index])
            variables[f"{name}_sd"] = ("branch", element_sd[:, index])
        is_in_refit = [tree.find_shared_branches(other) for other, _ in self.ensemble.refits]
        variables["support"] = ("branch", np.mean(is_in_refit, axis=0))
        variables["feeds"] = (("branch", "outlet"), tree.incidence.T > 0)
        coords = {"branch": tree.label_branches(self.runs.ends), "outlet": list(self.runs.ends)}

        samples = self.runs.build_samples(self.schemes, self.compliance)
        rms_drops = compute_rms(samples.compute_branch_drops(tree.incidence, self.elements), axis=0)
        is_listed = rms_drops > MIN_BRANCH_DROP * compute_rms(samples.drop)
        is_listed[: tree.end_count] = True
        return xr.Dataset(variables, coords).isel(branch=is_listed)

    @property
    def walls(self) -> pd.Series:
        """The compliance of the wall at each face. All are 0 in a rigid vessel."""
        columns = pd.Index(self.runs.columns, name="face")
        return pd.Series(self.compliance, columns, name="compliance")[list(self.runs.faces)]

    @property
    def warning(self) -> str | None:
        """Why the vessel is unreliable, or None if it predicted what was held out."""
        return None if self._reliability_failure is None else str(self._reliability_failure)

    @property
    def findings(self) -> list[Finding]:
        """The statements of `describe`, with their codes and values."""
        return list_findings(self, self.branches.sizes["branch"])

    @property
    def scheme(self) -> Scheme:
        """The time scheme of simulations: that of the run with the shortest time step."""
        return self.schemes[self.runs.time_steps.argmin()]

    @cached_property
    def elements(self) -> Array:
        """The point estimate of R, S and L, (branch, 3)."""
        return self.structure.extract_elements(self.ensemble.estimate)

    @cached_property
    def source_weights(self) -> Array:
        """The point estimate of each source's weight in the drop to each end, (source, end)."""
        weights = self.structure.extract_source_weights(self.ensemble.estimate)
        return weights + self.ensemble.correction

    @cached_property
    def leak(self) -> Array:
        """The runs' net flow that the walls do not store, at each row after the start-up."""
        return self.runs.compute_leak(self.compliance)

    def simulate(
        self,
        conditions: ConditionsLike,
        prob: float = 0.9,
        *,
        steps: int | None = None,
        draws: int | None = None,
        seed: int = 0,
    ) -> xr.Dataset:
        """Simulate one periodic cycle under `conditions`, from the inflow's time zero.

        Args:
            conditions: `Conditions`, or an svZeroDSolver model as a path or dict, in the runs'
                units.
            prob: The probability inside the bands.
            steps: The number of steps in the cycle. By default the runs' own, each subdivided
                until there are at least 100.
            draws: How many posterior draws enter the bands, by default 16. With 0 there are no
                bands, which is the fast way to tune outlets.
            seed: The seed of the residual's segments that enter the bands.

        Returns:
            ``flow`` and ``pressure`` over (step, face), in the runs' units, each with ``_lower``
            and ``_upper``. Flow is positive outward. The inlet's pressure is NaN if the runs
            lack it.
        """
        check_probability(prob)
        draw_count = self._resolve_draw_count(draws)
        self._warn_if_unreliable()
        with limit_blas_threads():
            coupling = Coupling(self, parse_conditions(conditions), steps)
            waveforms = {"": coupling.estimate}
            if draw_count:
                predictive = Normal(coupling.estimate, compute_error_sd(coupling, draw_count, seed))
                waveforms["_lower"] = predictive.quantile((1 - prob) / 2)
                waveforms["_upper"] = predictive.quantile((1 + prob) / 2)
        variables = {
            quantity + suffix: (("step", "face"), values[index])
            for index, quantity in enumerate(QUANTITIES)
            for suffix, values in waveforms.items()
        }
        attrs = {"prob": prob} if draw_count else {}
        return xr.Dataset(variables, self._build_cycle_coords(coupling), attrs)

    def saved_steps(self, conditions: ConditionsLike) -> int:
        """Count the runs' own time steps in one cycle.

        Args:
            conditions: As for `simulate`.

        Returns:
            The period of `conditions` over the runs' shortest time step, rounded.
        """
        return count_run_steps(self.runs, parse_conditions(conditions))

    def export(self, conditions: ConditionsLike | None = None) -> Export:
        """Convert the vessel to an svZeroDSolver network.

        Args:
            conditions: As for `simulate`. By default the first run's, as estimated from its
                waveforms.

        Returns:
            The solver's input, and its error relative to the vessel.
        """
        require(
            self.runs.has_time or conditions is not None,
            "The vessel's runs have no times. Pass conditions (--model).",
        )
        self._warn_if_unreliable()
        with limit_blas_threads():
            return export_network(self, self._resolve_conditions(conditions))

    def under(
        self,
        conditions: ConditionsLike,
        inputs: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
        units: Units | None = None,
        steps: int | None = None,
    ) -> VesselModel:
        """Make a `Model` whose inputs are parameters of the outlets.

        Args:
            conditions: As for `simulate`. Parameters that are not inputs keep these values.
            inputs: Names made of an outlet and svZeroDSolver's symbol, like ``"left.Rd"``. By
                default all parameters but the pressures.
            outputs, units: As for `Network`. They give scalar outputs in place of the waveforms.
            steps: As for `simulate`.

        Returns:
            The model, for `predict`, `bc.propagate` and `bc.calibrate`.
        """
        self._warn_if_unreliable()
        conditions = parse_conditions(conditions)
        if inputs is None:
            symbols = {name: name.rpartition(".")[2] for name in conditions.parameters}
            inputs = [name for name, symbol in symbols.items() if not is_pressure_symbol(symbol)]
        return VesselModel(self, conditions, list(inputs), outputs, units, steps)

    def to_datatree(
        self, conditions: ConditionsLike | None = None, seed: int = 0, *, steps: int | None = None
    ) -> xr.DataTree:
        """Convert the draws to ArviZ's layout.

        Args:
            conditions, steps: As for `simulate`. Without `conditions` there are no predictions.
            seed: The seed of the errors that are added to the predictions.

        Returns:
            A tree whose ``posterior`` holds the passive elements of every branch of the binary
            tree. Its ``predictions`` holds each draw's flows and pressures over (chain, draw, step,
            face), with the other errors of `simulate`'s bands added.
        """
        groups = {"posterior": self._build_posterior_group()}
        if conditions is not None:
            groups["predictions"] = self._build_predictions_group(conditions, steps, seed)
        return xr.DataTree.from_dict(groups)

    def plan(self, conditions: ConditionsLike | None = None, seed: int = 0) -> Plan:
        """Measure how well the runs determine the vessel, and propose the next run's outlets.

        Args:
            conditions: The conditions near which both are evaluated, as for `simulate`. By default
                the first run's, as estimated from its waveforms.
            seed: The seed of the candidate outlets.

        Returns:
            The ``uncertainty`` of each outlet's flow, and the proposed ``conditions``.
        """
        self._warn_if_unreliable()
        with limit_blas_threads():
            return plan_next_run(self, self._resolve_conditions(conditions), seed)

    def describe(self) -> list[str]:
        """Return what was learned and how it was validated, as sentences. A `warning` is first."""
        return [str(finding) for finding in self.findings]

    def to_stored(self) -> xr.DataTree:
        """Convert to the contents of the file that `save` writes."""
        structure = self.structure
        groups = {
            "runs": storage.pack_records(self.runs, {"compliance": self.compliance}),
            "structure": storage.pack_records(
                {"tree": structure.tree.children}, structure, structure.source_basis
            ),
            "ensemble": storage.pack_records(self.ensemble),
            "fit": self.fit.to_stored(),
            "validation": self.validation,
            "posterior": self._build_posterior_group(),
        }
        tree = xr.DataTree.from_dict(groups)
        tree.attrs = {"schemes": json.dumps([encode_record(scheme) for scheme in self.schemes])}
        return tree

    @classmethod
    def from_stored(cls, tree: xr.DataTree, basis: Basis | None = None) -> Self:
        """Rebuild a vessel from the contents of its file. Users call `bc.load`."""
        runs_group = tree.children["runs"].dataset
        runs = storage.unpack_record(
            Runs, runs_group, faces=tuple(map(str, runs_group["faces"].values))
        )
        compliance = runs_group["compliance"].values
        schemes = tuple(
            decode_record(GeneralisedAlpha, values) if values else Smooth()
            for values in json.loads(tree.attrs["schemes"])
        )
        structure_group = tree.children["structure"].dataset
        structure = storage.unpack_record(
            Structure,
            structure_group,
            tree=Tree(structure_group["tree"].values),
            source_basis=storage.unpack_record(SourceBasis, structure_group),
        )
        samples = runs.build_samples(schemes, compliance)
        branch_basis = BranchBasis.from_structure(structure, samples, runs.ends)
        return cls(
            runs=runs,
            schemes=schemes,
            compliance=compliance,
            structure=structure,
            ensemble=storage.unpack_record(Ensemble, tree["ensemble"]),
            fit=Fit.from_stored(tree.children["fit"], branch_basis),
            validation=tree.children["validation"].to_dataset(),
        )

    def __repr__(self) -> str:
        return "\n".join([f"<Vessel, by {self.fit.method}>", *self.describe()])

    @cached_property
    def _reliability_failure(self) -> Finding | None:
        return check_reliability(self)

    def _warn_if_unreliable(self) -> None:
        if self._reliability_failure is not None:
            warn(self._reliability_failure)

    def _resolve_conditions(self, conditions: ConditionsLike | None) -> Conditions:
        return infer_conditions(self) if conditions is None else parse_conditions(conditions)

    def _resolve_draw_count(self, draws: int | None) -> int:
        stored_count = len(self.ensemble.pooled_draws)
        count = min(DEFAULT_DRAW_COUNT, stored_count) if draws is None else draws
        require(
            isinstance(count, Integral) and (count == 0 or 2 <= count <= stored_count),
            f"draws is {draws}; expected 0 for no bands, or 2 to {stored_count}, the number of "
            "draws that the vessel stores.",
        )
        return count

    def _build_posterior_group(self) -> xr.Dataset:
        elements = self.structure.extract_elements(self.ensemble.draws)
        variables = {name: (["branch"], elements[..., i]) for i, name in enumerate(ELEMENTS)}
        labels = self.structure.tree.label_branches(self.runs.ends)
        return create_draws_dataset(variables, {"branch": labels})

    def _build_predictions_group(
        self, conditions: ConditionsLike, steps: int | None, seed: int
    ) -> xr.Dataset:
        self._warn_if_unreliable()
        chain_count, draw_count, _ = self.ensemble.draws.shape
        with limit_blas_threads():
            coupling = Coupling(self, parse_conditions(conditions), steps)
            pooled_draws = draw_waveforms(coupling, chain_count * draw_count, seed, is_paired=True)
        draws = pooled_draws.reshape(*pooled_draws.shape[:3], draw_count, chain_count)
        draws = draws.transpose(0, 4, 3, 1, 2)  # (quantity, chain, draw, step, face)
        variables = {name: (["step", "face"], draws[i]) for i, name in enumerate(QUANTITIES)}
        return create_draws_dataset(variables, {}).assign_coords(self._build_cycle_coords(coupling))

    def _build_cycle_coords(self, coupling: Coupling) -> dict[str, Any]:
        return {
            "step": np.arange(coupling.step_count),
            "face": list(self.runs.faces),
            "time": ("step", coupling.time),
        }


@dataclass(frozen=True, eq=False)
class VesselModel(Model):
    """A vessel's cycle as a function of its outlets' parameters. `Vessel.under` makes one.

    It is a `Model` over (row, output, step, face), whose outputs are "flow" and "pressure"; or,
    with `outputs`, over (row, output). It has no observation noise, so `noise` has no effect.
    """

    vessel: Vessel
    conditions: Conditions
    inputs: Sequence[str]
    outputs: Sequence[str] | None = None
    units: Units | None = None
    steps: int | None = None
    vectorised = False  # its function draws are solved row by row
    stored_kind = "vessel model"

    def __post_init__(self) -> None:
        runs = self.vessel.runs
        parameter_names = list(self.conditions.parameters)
        require(
            self.inputs and set(self.inputs) <= set(parameter_names),
            f"inputs must be a list of names from {parameter_names}, not {self.inputs!r}.",
        )
        require(self.outputs or not self.units, "units applies to outputs. Pass outputs too.")
        if self.measures:
            require(
                not self.measures.curves,
                "A vessel's outputs must be numbers, not curves. Omit outputs for its waveforms.",
            )
            inlet_outputs = self.measures.list_pressure_outputs(runs.inlet)
            require(
                runs.has_inlet_pressure or not inlet_outputs,
                f"The runs have no inlet pressure, so the vessel has no {inlet_outputs}. "
                "Name an outlet's pressure in outputs.",
            )
        if self.units:
            check_unit_system(self.units, runs.pressure, runs.flow)

    @cached_property
    def measures(self) -> Outputs | None:
        """The `outputs`, whose locations are named as the outlets are in the conditions."""
        if self.outputs is None:
            return None
        outlets = [name for name in self._face_indices if name not in self._inlet_locations]
        return Outputs.from_patterns(self.outputs, self._inlet_locations, outlets, units=self.units)

    @cached_property
    def domain(self) -> Domain:
        """An unbounded domain. Conditions far from the runs' are rejected instead."""
        return Domain(tuple(self.inputs), np.array(-np.inf), np.array(np.inf))

    @cached_property
    def axes(self) -> dict[str, Any]:
        if self.measures:
            return {"output": list(self.measures.locations)}
        return {
            "output": list(QUANTITIES),
            "step": np.arange(self._base_coupling.step_count),
            "face": list(self.vessel.runs.faces),
        }

    def predictives(self, x: Any, noise: bool = True) -> Iterator[Block]:
        for row, coupling in enumerate(self._iterate_couplings(self.parse_inputs(x))):
            estimate = self._compute_outputs(coupling.estimate)[None]
            predictive: Empirical | Normal
            if self.measures:
                draws = self._compute_outputs(draw_waveforms(coupling, OUTPUT_DRAW_COUNT, seed=0))
                predictive = Empirical(draws[None], estimate)
            else:
                sd = compute_error_sd(coupling, DEFAULT_DRAW_COUNT, seed=0)
                predictive = Normal(estimate, sd[None])
            yield slice(row, row + 1), ..., predictive

    def estimates(self, x: Table) -> Array:
        """Solve the point estimate for many rows at once, which is the fast way to try outlets.

        Args:
            x: The inputs, (row, input), as ``domain.table`` returns them.

        Returns:
            An array over rows and then `axes`.
        """
        # Batches are not validated, so validate the extremes of each input.
        for extremes in (x.values.min(axis=0), x.values.max(axis=0)):
            self.conditions.with_parameters(dict(zip(x.names, extremes, strict=True)))
        estimates = np.empty((len(x), *map(len, self.axes.values())))
        coupling = self._base_coupling

        def solve_rows(rows: slice) -> None:
            waveforms = coupling.solve_batch(dict(zip(x.names, x.values[rows].T, strict=True)))
            estimates[rows] = np.moveaxis(self._compute_outputs(waveforms), -1, 0)

        blocks = iterate_row_blocks(len(x), WORK_ARRAY_COUNT * coupling.estimate.size)
        map_threads([partial(solve_rows, rows) for rows in blocks])
        return estimates

    def draw_functions(self, count: int, rng: np.random.Generator) -> Callable[[Table], Array]:
        seed = int(rng.integers(2**63))

        def evaluate_draws(x: Table) -> Array:
            draws = [
                self._compute_outputs(draw_waveforms(coupling, count, seed))
                for coupling in self._iterate_couplings(x)
            ]
            return np.moveaxis(np.stack(draws), -1, 0)

        return evaluate_draws

    def unit(self, name: str) -> str | None:
        return self.measures.get_unit(name) if self.measures else None

    def to_stored(self) -> xr.DataTree:
        """Convert the vessel and its conditions to the contents of the file that `save` writes."""
        tree = self.vessel.to_stored()
        tree.attrs["conditions"] = self.conditions.to_json()
        tree.attrs["inputs"] = json.dumps(self.inputs)
        tree.attrs["steps"] = self._base_coupling.step_count
        if self.measures:
            measures = {"outputs": self.axes["output"], "units": self.units}
            tree.attrs["measures"] = json.dumps(measures)
        return tree

    @classmethod
    def from_stored(cls, tree: xr.DataTree, basis: Basis | None = None) -> VesselModel:
        """Rebuild a vessel's model from the contents of its file. Users call `bc.load`."""
        vessel = Vessel.from_stored(tree)
        conditions = json.loads(tree.attrs["conditions"])
        measures = json.loads(tree.attrs.get("measures", "{}"))
        return vessel.under(
            conditions,
            json.loads(tree.attrs["inputs"]),
            outputs=measures.get("outputs"),
            units=measures.get("units"),
            steps=int(tree.attrs["steps"]) or vessel.saved_steps(conditions),  # 0: as in the runs
        )

    @cached_property
    def _face_indices(self) -> dict[str, int]:
        """The index among the faces of each output location, in the order of the runs' columns."""
        runs = self.vessel.runs
        locations = [runs.inlet, *self.conditions.names_at(runs.columns)[1:]]
        return dict(zip(locations, map(runs.faces.index, runs.columns), strict=True))

    @cached_property
    def _inlet_locations(self) -> list[str]:
        return list(compress(self._face_indices, self.vessel.runs.is_inlet))

    @cached_property
    def _base_coupling(self) -> Coupling:
        with limit_blas_threads():
            return Coupling(self.vessel, self.conditions, self.steps)

    def _compute_outputs(self, waveforms: Array) -> Array:
        """Convert `waveforms` (quantity, step, face, ...) to this model's outputs."""
        if not self.measures:
            return waveforms
        flow = {name: waveforms[FLOW, :, i] for name, i in self._face_indices.items()}
        pressure = {name: waveforms[PRESSURE, :, i] for name, i in self._face_indices.items()}
        for inlet in self._inlet_locations:
            flow[inlet] = -flow[inlet]  # positive downstream, not outward
        return np.array(list(self.measures.compute_values(pressure, flow).values()))

    def _iterate_couplings(self, x: Table) -> Iterator[Coupling]:
        with limit_blas_threads():
            for row in x.values.tolist():
                conditions = self.conditions.with_parameters(dict(zip(x.names, row, strict=True)))
                yield Coupling(self.vessel, conditions, self.steps)
