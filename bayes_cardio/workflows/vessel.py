"""The workflows of ``flow condense``, ``flow simulate`` and ``flow export``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import xarray as xr

from bayes_cardio import tables
from bayes_cardio.errors import require
from bayes_cardio.flow.vessel.conditions import Conditions
from bayes_cardio.flow.vessel.exporting import Export
from bayes_cardio.flow.vessel.fitting import condense, read_runs
from bayes_cardio.flow.vessel.model import Vessel
from bayes_cardio.flow.vessel.uncertainty import Plan
from bayes_cardio.io import storage
from bayes_cardio.io.files import FilePath, OutputDirectory, expand_path
from bayes_cardio.workflows import check_output_path

VESSEL_FILE = "vessel.nc"
NEXT_RUN_FILE = "next-run.json"
CYCLE_FILE = "cycle.csv"
DRAWS_FILE = "draws.nc"
WAVEFORM_FILES = {"flow": "cycle-flow.png", "pressure": "cycle-pressure.png"}


class CondensationResult(NamedTuple):
    """The result of `condense_runs`.

    Attributes:
        plan: The proposed boundary conditions of the next run.
        next_run_path: The JSON file of those conditions, or None if they have no time unit.
    """

    directory: OutputDirectory
    vessel: Vessel
    plan: Plan
    next_run_path: Path | None


class SimulationResult(NamedTuple):
    """The result of `simulate_vessel`. `cycle` is that of `Vessel.simulate`."""

    directory: OutputDirectory | None
    vessel: Vessel
    cycle: xr.Dataset


class ExportResult(NamedTuple):
    """The result of `export_vessel`."""

    vessel: Vessel
    export: Export


def condense_runs(
    run_paths: Sequence[FilePath],
    output_directory: FilePath,
    *,
    model_path: FilePath | None = None,
    inlets: Sequence[str] = (),
    seed: int = 0,
    **condense_options: Any,
) -> CondensationResult:
    """Fit a vessel to runs, and save it with the boundary conditions of the proposed next run.

    Args:
        run_paths: For each run, its file, or its pressure file and then its flow file.
        model_path: An svZeroDSolver file that names the faces, and that the proposal starts from.
        inlets: The inlet faces. By default, those of `model_path`, or else they are detected.
        condense_options: Further arguments of `flow.condense`.
    """
    directory = OutputDirectory(output_directory, "flow condense", [*run_paths, model_path])
    directory.check_writable([VESSEL_FILE])
    conditions = None if model_path is None else Conditions.read(model_path)
    inlets = list(inlets)
    runs = read_runs(run_paths, model_path, inlets)
    if conditions and not inlets and set(conditions.inflows) <= set(runs[0]["face"].values):
        inlets = list(conditions.inflows)
    vessel = condense(runs, inlet=inlets, seed=seed, **condense_options)
    vessel.save(directory / VESSEL_FILE)

    plan = vessel.plan(conditions, seed)
    if conditions is None and not vessel.runs.has_time:
        # The inferred capacitances would be in steps, so only the plan's factors are usable.
        return CondensationResult(directory, vessel, plan, None)
    file_name = directory.find_available_name(NEXT_RUN_FILE)  # `model_path` may have this name
    plan.conditions.save(directory / file_name)
    return CondensationResult(directory, vessel, plan, directory.path / file_name)


def simulate_vessel(
    vessel_path: FilePath,
    model_path: FilePath,
    output_directory: FilePath | None = None,
    *,
    step_count: int | None = None,
    prob: float = 0.9,
    seed: int = 0,
) -> SimulationResult:
    """Run a saved vessel to its periodic state under the boundary conditions of `model_path`.

    Args:
        output_directory: Where to save the cycle and its draws. `WAVEFORM_FILES` are checked to be
            writable there too, for the caller's figures.
        step_count: The number of time steps in the cycle.
        prob: The probability of the credible bands.
    """
    vessel = load_vessel(vessel_path)
    directory = None
    if output_directory is not None:
        directory = OutputDirectory(output_directory, "flow simulate", [vessel_path, model_path])
        directory.check_writable([CYCLE_FILE, DRAWS_FILE, *WAVEFORM_FILES.values()])
    cycle = vessel.simulate(model_path, prob, steps=step_count, seed=seed)
    if directory is not None:
        tables.write(cycle.to_dataframe().reset_index(), directory / CYCLE_FILE)
        draws = vessel.to_datatree(model_path, seed, steps=step_count)
        storage.write_netcdf(draws, directory / DRAWS_FILE)
    return SimulationResult(directory, vessel, cycle)


def export_vessel(
    vessel_path: FilePath, output_path: FilePath, model_path: FilePath | None = None
) -> ExportResult:
    """Write a saved vessel as an svZeroDSolver network.

    Args:
        model_path: A JSON file of boundary conditions. By default, those of the vessel's first run.
    """
    vessel = load_vessel(vessel_path)
    output_path = check_output_path(output_path, "flow export", [vessel_path, model_path])
    export = vessel.export(model_path)
    export.save(output_path)
    return ExportResult(vessel, export)


def load_vessel(path: FilePath) -> Vessel:
    """Load a vessel from its file, or from the output directory of `condense_runs`."""
    path = expand_path(path)
    vessel = storage.load(path / VESSEL_FILE if path.is_dir() else path)
    require(
        isinstance(vessel, Vessel),
        f"{path} does not hold a vessel. Pass the {VESSEL_FILE} that `flow condense` wrote.",
    )
    return vessel
