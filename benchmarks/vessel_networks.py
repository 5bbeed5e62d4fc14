"""svZeroDSolver networks and their solutions: the ground truth for the condensed vessel.

The tests use them too. All units are cgs.
"""

import copy
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import svzerod
import xarray as xr

from benchmarks import BARYE_PER_MMHG
from benchmarks.measurement import is_within

STEPS = 200  # per cycle

VISCOSITY = 0.04
DENSITY = 1.06
TRUNK_RADIUS = 1.1
MEAN_PRESSURE = 1.2e5
OUTLET_TIME_CONSTANT = 1.3  # (Rp + Rd) C

type NetworkModel = dict[str, Any]  # the content of svZeroDSolver's JSON file


def load_network(path: Path, rigid: bool = True) -> NetworkModel:
    """Read a model file. With `rigid`, set the compliance of its vessels to zero."""
    model = json.loads(path.read_text())
    if rigid:
        for vessel in model["vessels"]:
            vessel["zero_d_element_values"]["C"] = 0.0
    return model


def create_random_tree(outlets: int, seed: int, stenosis: float = 0.0) -> NetworkModel:
    """Create a rigid tree with random branching, radii by Murray's law, and RCR outlets.

    `stenosis` is an additional pressure drop, in mmHg at peak flow, across the trunk's smallest
    daughter.
    """
    rng = np.random.default_rng(seed)
    time, inflow = _create_inflow()
    flow_fractions = rng.lognormal(0.0, 0.6, outlets)
    flow_fractions /= flow_fractions.sum()
    vessels: list[dict[str, Any]] = []
    junctions = []

    def add_subtree(members: np.ndarray) -> int:
        """Add a vessel that feeds the outlets `members`, and its descendants. Return its index."""
        index = len(vessels)
        vessels.append(_draw_vessel(index, flow_fractions[members].sum(), rng))
        if len(members) == 1:
            vessels[index]["boundary_conditions"] = {"outlet": f"RCR_{members[0]}"}
            return index
        max_cut_count = int(rng.choice([1, 1, 1, 2]))  # 2 gives a trifurcation
        cut_count = min(len(members) - 1, max_cut_count)
        cuts = np.sort(rng.choice(np.arange(1, len(members)), cut_count, replace=False))
        groups = sorted(np.split(members, cuts), key=lambda group: flow_fractions[group].sum())
        daughters = [add_subtree(group) for group in groups]
        if index == 0:
            peak_flow = inflow.max() * flow_fractions[groups[0]].sum()
            elements = vessels[daughters[0]]["zero_d_element_values"]
            elements["stenosis_coefficient"] += stenosis * BARYE_PER_MMHG / peak_flow**2
        junctions.append(
            {
                "junction_name": f"J{index}",
                "junction_type": "NORMAL_JUNCTION",
                "inlet_vessels": [index],
                "outlet_vessels": daughters,
            }
        )
        return index

    add_subtree(rng.permutation(outlets))
    vessels[0].setdefault("boundary_conditions", {})["inlet"] = "INFLOW"
    waveform = {"t": time.tolist(), "Q": inflow.tolist()}
    conditions = [{"bc_name": "INFLOW", "bc_type": "FLOW", "bc_values": waveform}]
    for outlet, flow_fraction in enumerate(flow_fractions):
        conditions.append(_create_outlet(outlet, inflow.mean() * flow_fraction))
    return {"boundary_conditions": conditions, "junctions": junctions, "vessels": vessels}


def _create_inflow() -> tuple[np.ndarray, np.ndarray]:
    """Return the times and flows of one cycle, with a systolic peak and a brief reversal."""
    time = np.linspace(0.0, 0.9, 100)
    inflow = 20 + 230 * np.exp(-(((time - 0.2) / 0.09) ** 2))
    inflow -= 45 * np.exp(-(((time - 0.4) / 0.06) ** 2))
    inflow[-1] = inflow[0]
    return time, inflow


def _draw_vessel(index: int, flow_fraction: float, rng: np.random.Generator) -> dict[str, Any]:
    radius = TRUNK_RADIUS * flow_fraction ** (1 / 3) * rng.lognormal(0.0, 0.15)
    length = rng.uniform(2.0, 9.0)
    area = np.pi * radius**2
    return {
        "vessel_id": index,
        "vessel_name": f"branch{index}_seg0",
        "vessel_length": length,
        "zero_d_element_type": "BloodVessel",
        "zero_d_element_values": {
            "R_poiseuille": 8 * VISCOSITY * length / (np.pi * radius**4),
            "L": DENSITY * length / area,
            "stenosis_coefficient": rng.uniform(0.0, 0.6) / area**2,
        },
    }


def _create_outlet(index: int, mean_flow: float) -> dict[str, Any]:
    resistance = MEAN_PRESSURE / mean_flow
    values = {
        "Rp": 0.09 * resistance,
        "C": OUTLET_TIME_CONSTANT / resistance,
        "Rd": 0.91 * resistance,
        "Pd": 0.0,
    }
    return {"bc_name": f"RCR_{index}", "bc_type": "RCR", "bc_values": values}


def vary_outlets(
    model: NetworkModel, rng: np.random.Generator, spread: float = 0.3
) -> NetworkModel:
    """Copy `model`, and multiply each Rp, C and Rd by a lognormal factor with σ = `spread`."""
    model = copy.deepcopy(model)
    for condition in model["boundary_conditions"]:
        if condition["bc_type"] == "RCR":
            for name in ("Rp", "C", "Rd"):
                condition["bc_values"][name] *= float(np.exp(spread * rng.standard_normal()))
    return model


def configure_run(
    model: NetworkModel, cycles: int, steps: int = STEPS, **settings: Any
) -> NetworkModel:
    """Return `model` with new `simulation_parameters`, to which `settings` are added."""
    defaults = {
        "number_of_cardiac_cycles": cycles,
        "number_of_time_pts_per_cardiac_cycle": steps + 1,
        "output_all_cycles": True,
        "output_variable_based": True,
    }
    return model | {"simulation_parameters": defaults | settings}


def solve_network(
    model: NetworkModel, cycles: int = 4, steps: int = STEPS, **settings: Any
) -> xr.Dataset:
    """Run svZeroDSolver, and return the run over (step, face), as `bc.flow.read` would."""
    table = svzerod.simulate(configure_run(model, cycles, steps, **settings))
    # The table lists all steps of one variable, named QUANTITY:UPSTREAM:DOWNSTREAM, then the next.
    names = np.asarray(table["name"])
    step_count = int((names == names[0]).sum())
    variables = dict(
        zip(names[::step_count], np.reshape(table["y"], (-1, step_count)), strict=True)
    )
    faces = [condition["bc_name"] for condition in model["boundary_conditions"]]
    columns: dict[str, list[np.ndarray]] = {"pressure": [], "flow": []}
    for face in faces:
        for name, values in variables.items():
            quantity, *blocks = name.split(":")
            if quantity in columns and face in blocks:
                is_inflow = quantity == "flow" and blocks[0] == face
                columns[quantity].append(-values if is_inflow else values)
    return xr.Dataset(
        {name: (("step", "face"), np.column_stack(values)) for name, values in columns.items()},
        coords={"face": faces, "time": ("step", np.asarray(table["time"])[:step_count])},
    )


def solve_periodic_cycle(
    model: NetworkModel, cycles: int = 30, steps: int = STEPS, **settings: Any
) -> xr.Dataset:
    """Return the last cycle of a run, without the end point that repeats its first step."""
    run = solve_network(model, cycles, steps, output_all_cycles=False, **settings)
    return run.isel(step=slice(-1))


def round_run(run: xr.Dataset, digits: int = 5) -> xr.Dataset:
    """Round `run` to `digits` significant digits, as a solver's text output does."""

    def round_variable(variable: xr.DataArray) -> xr.DataArray:
        return variable.copy(data=np.char.mod(f"%.{digits - 1}e", variable.values).astype(float))

    return run.map(round_variable)


class Score(NamedTuple):
    """Means over faces. The RMSE and the intervals' width are relative to each waveform's SD."""

    error: float
    coverage: float
    width: float


class Scores(NamedTuple):
    flow: Score  # at the outlets
    pressure: Score  # at the inlet


def score_cycle(result: xr.Dataset, reference: xr.Dataset) -> Scores:
    """Score a result of `Vessel.simulate` against a `reference` whose first face is the inlet."""
    result = result.sel(face=reference["face"])

    def score_quantity(name: str, faces: slice) -> Score:
        expected = reference[name].values[:, faces]
        estimate = result[name].values[:, faces]
        lower = result[f"{name}_lower"].values[:, faces]
        upper = result[f"{name}_upper"].values[:, faces]
        sd = expected.std(axis=0)
        return Score(
            error=np.mean(np.sqrt(np.mean((estimate - expected) ** 2, axis=0)) / sd),
            coverage=np.mean(is_within(expected, lower, upper)),
            width=np.mean((upper - lower) / sd),
        )

    return Scores(score_quantity("flow", slice(1, None)), score_quantity("pressure", slice(1)))
