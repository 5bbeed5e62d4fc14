"""Export a vessel as an svZeroDSolver network."""

import json
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayes_cardio._utils.arrays import Array
from bayes_cardio.errors import BayesCardioError, warn
from bayes_cardio.findings import Finding, FindingType, Severity
from bayes_cardio.flow import network, schema
from bayes_cardio.flow.cycles import count_transient_cycles
from bayes_cardio.flow.vessel.conditions import Conditions
from bayes_cardio.flow.vessel.equations import GeneralisedAlpha, compute_rms
from bayes_cardio.flow.vessel.solver import QUANTITIES, Coupling, PeriodicSolver
from bayes_cardio.flow.vessel.tree import build_branch_regression
from bayes_cardio.flow.vessel.uncertainty import compute_waveform_scale
from bayes_cardio.io.files import FilePath, write_bytes

if TYPE_CHECKING:
    from bayes_cardio.flow.vessel.model import Vessel

ELEMENT_SYMBOLS = ("R_poiseuille", "stenosis_coefficient", "L")

# All are heuristics that were not fitted.
SMOOTH_STEP_COUNT = 500  # per cycle, if the runs' scheme is not one that svZeroDSolver has
REFIT_RIDGE = 1e-3  # the penalty on an element's change from the vessel's
SOLVER_TOLERANCE = 1e-9  # relative to the peak pressure or flow
MAX_SOLVER_DIFFERENCE = 5e-3  # see `Export.solver_difference`; a larger one gives a warning

_NOT_REPRODUCED = "svZeroDSolver does not reproduce the exported network's predicted cycle: "
SOLVER_DIFFERS = FindingType(
    "export_not_reproduced",
    Severity.WARNING,
    _NOT_REPRODUCED + "it differs by up to {difference:.1%} of the peak.",
)
SOLVER_FAILED = FindingType("export_solver_failed", Severity.WARNING, _NOT_REPRODUCED + "{cause}")
NETWORK_REFITTED = FindingType(
    "export_refitted",
    Severity.INFO,
    "The network has {vessel_count} vessels. It has no counterpart of the inlet's kinetic energy "
    "or of the correction, so its elements are refitted to compensate.",
)
NETWORK_ERROR = FindingType(
    "export_error",
    Severity.INFO,
    "Under these conditions it differs from the vessel in flow by at most {flow[max_percent]:.2g}% "
    "of its SD, at {flow[face]} ({flow[mean_percent]:.2g}% on average), and in pressure by at most "
    "{pressure[max_percent]:.2g}% of its SD, at {pressure[face]} ({pressure[mean_percent]:.2g}% on "
    "average).",
)
SOLVER_NOT_RUN = FindingType(
    "export_not_verified", Severity.INFO, "svZeroDSolver has not run this file."
)
SOLVER_COMPARED = FindingType(
    "export_solver_difference",
    Severity.INFO,
    "svZeroDSolver reproduces that cycle within {difference:.2%}.",
)


@dataclass(frozen=True)
class Export:
    """The result of `Vessel.export`.

    Attributes:
        model: svZeroDSolver's input.
        errors: For each face, the RMS difference of the network's ``flow`` and ``pressure`` from
            the vessel's, over the waveform's SD, under the exported conditions.
        solver_difference: The maximum difference of svZeroDSolver's last cycle from the one that
            `errors` uses, over the peak pressure or flow. None if the solver did not run.
    """

    model: dict[str, Any]
    errors: pd.DataFrame
    solver_difference: float | None = None

    @property
    def findings(self) -> list[Finding]:
        """The statements of `describe`, with their codes and values."""
        summaries = {
            str(quantity): {
                "max_percent": 100 * float(errors.max()),
                "mean_percent": 100 * float(errors.mean()),
                "face": errors.idxmax(),
            }
            for quantity, errors in self.errors.items()
        }
        solver_check = SOLVER_NOT_RUN.create()
        if self.solver_difference is not None:
            solver_check = SOLVER_COMPARED.create(difference=self.solver_difference)
        return [
            NETWORK_REFITTED.create(vessel_count=len(self.model["vessels"])),
            NETWORK_ERROR.create(**summaries),
            solver_check,
        ]

    def describe(self) -> list[str]:
        """Return the network's difference from the vessel, as sentences."""
        return [str(finding) for finding in self.findings]

    def save(self, path: FilePath) -> None:
        """Write `model` as JSON.

        Args:
            path: The file to write.
        """
        write_bytes(json.dumps(self.model, indent=2).encode(), path)


def export_network(vessel: Vessel, conditions: Conditions) -> Export:
    """Refit `vessel` as a network under `conditions`, and run that if the solver is installed."""
    if isinstance(vessel.scheme, GeneralisedAlpha):
        coupling = Coupling(vessel, conditions)
        scheme = GeneralisedAlpha(vessel.scheme.spectral_radius)
    else:
        coupling = Coupling(vessel, conditions, SMOOTH_STEP_COUNT)
        scheme = GeneralisedAlpha(0.0)  # damps the oscillation at each kink of the inflow
    elements = _refit_elements(coupling)
    model = _build_model(coupling, elements, scheme)

    waveforms = _predict_network_waveforms(coupling, elements, scheme)
    scale = compute_waveform_scale(coupling.estimate, axis=1)
    errors = compute_rms(waveforms - coupling.estimate, axis=1) / np.where(scale > 0, scale, 1.0)
    error_table = pd.DataFrame(errors.T, pd.Index(vessel.runs.faces, name="face"), list(QUANTITIES))

    if not network.is_solver_installed():
        return Export(model, error_table)
    try:
        periodic_model, difference = _compare_with_solver(model, coupling, waveforms)
    except BayesCardioError as error:
        warn(SOLVER_FAILED.create(cause=str(error)))
        return Export(model, error_table)
    if difference > MAX_SOLVER_DIFFERENCE:
        warn(SOLVER_DIFFERS.create(difference=difference))
    return Export(periodic_model, error_table, difference)


def _refit_elements(coupling: Coupling) -> Array:
    """Return the elements, (branch, 3), that best reproduce the vessel's drops with its sources."""
    common_weight = float(coupling.vessel.runs.has_inlet_pressure)
    regression = build_branch_regression(
        coupling.circuit.tree.incidence, coupling.samples, common_weight, REFIT_RIDGE
    )
    change = regression.solve_unconstrained(coupling.source_drop)
    return regression.make_passive(coupling.circuit.elements.ravel() + change).reshape(-1, 3)


def _predict_network_waveforms(
    coupling: Coupling, elements: Array, scheme: GeneralisedAlpha
) -> Array:
    """Return the periodic state that svZeroDSolver should reach, (quantity, step, face)."""
    vessel = replace(coupling.vessel, schemes=(scheme,) * len(coupling.vessel.schemes))
    network_coupling = Coupling(vessel, coupling.conditions, coupling.step_count)
    circuit = replace(network_coupling.circuit, elements=elements)
    solution = PeriodicSolver(circuit, np.zeros_like(network_coupling.solver.source_drop)).solution
    waveforms = network_coupling.synthesise_waveforms(solution.face_harmonics)[..., 0]
    return network_coupling.restore_face_order(waveforms)


def _compare_with_solver(
    content: dict[str, Any], coupling: Coupling, expected: Array
) -> tuple[dict[str, Any], float]:
    """Return `content` with enough cycles, and its last cycle's relative error from `expected`."""
    model = schema.SolverModel.parse(content)
    periodic_content, cycle = network.extend_until_periodic(model)
    runs = coupling.vessel.runs
    condition_names = dict(zip(runs.columns, coupling.condition_names, strict=True))
    blocks = [model.blocks[condition_names[face]] for face in runs.faces]
    face_values = cycle[:, [model.nodes.index(block.pressure_node) for block in blocks]]
    outward_signs = np.array([1 if block.upstream else -1 for block in blocks])
    flow = face_values[network.FLOW].T * outward_signs
    actual = np.array([flow, face_values[network.PRESSURE].T])
    peaks = abs(actual).max(axis=(1, 2), keepdims=True)
    return periodic_content, float(np.nanmax(abs(actual - expected) / peaks))


def _build_model(coupling: Coupling, elements: Array, scheme: GeneralisedAlpha) -> dict[str, Any]:
    """Return svZeroDSolver's input."""
    vessel = coupling.vessel
    conditions = coupling.conditions
    # If the runs have no times, the vessel's unit of time is their step.
    time_unit = 1.0 if vessel.runs.has_time else conditions.period / coupling.run_step_count
    blocks = _build_blocks(coupling, elements * [1, 1, time_unit], vessel.compliance * time_unit)

    time_constant = max(outlet.time_constant for outlet in conditions.outlets.values())
    time_constant += vessel.compliance.sum() / coupling.circuit.outlet_conductance
    settings = {
        schema.CYCLE_COUNT: count_transient_cycles(time_constant, conditions.period),
        schema.POINT_COUNT: coupling.step_count + 1,
        "rho_infty": scheme.spectral_radius,
        "absolute_tolerance": SOLVER_TOLERANCE * float(np.nanmax(np.abs(coupling.estimate))),
        "output_variable_based": True,
    }
    return {schema.SETTINGS: settings, schema.CONDITIONS: conditions.to_svzerod(), **blocks}


def _build_blocks(coupling: Coupling, elements: Array, compliance: Array) -> dict[str, Any]:
    """Create a vessel for each branch, and one with only a capacitance at each compliant face."""
    tree = coupling.circuit.tree
    vessels: list[dict[str, Any]] = []
    junctions: list[dict[str, Any]] = []

    def add_vessel(values: dict[str, float]) -> int:
        vessels.append(schema.create_vessel(len(vessels), values))
        return len(vessels) - 1

    def add_junction(upstream: list[int], downstream: list[int]) -> None:
        junctions.append(schema.create_junction(len(junctions), upstream, downstream))

    for values in elements.tolist():
        add_vessel(dict(zip(ELEMENT_SYMBOLS, values, strict=True)))

    # A prescribed flow is positive into its vessel, so such a branch points inward.
    has_inflow = [name in coupling.conditions.inflows for name in coupling.condition_names]
    inward_branches = {end for end in range(tree.end_count) if has_inflow[end + 1]}
    for parent, pair in enumerate(tree.children.tolist(), tree.end_count):
        inward_children = [child for child in pair if child in inward_branches]
        outward_children = [child for child in pair if child not in inward_branches]
        add_junction([parent, *inward_children], outward_children)

    trunk = tree.branch_count - 1
    for column, vessel_id in enumerate([trunk, *range(tree.end_count)]):
        if compliance[column]:
            wall_id = add_vessel({"R_poiseuille": 0.0, "C": float(compliance[column])})
            if has_inflow[column]:
                add_junction([wall_id], [vessel_id])
            else:
                add_junction([vessel_id], [wall_id])
            vessel_id = wall_id
        side = "inlet" if has_inflow[column] else "outlet"
        vessel_conditions = vessels[vessel_id].setdefault(schema.CONDITIONS, {})
        vessel_conditions[side] = coupling.condition_names[column]
    return {"junctions": junctions, "vessels": vessels}
