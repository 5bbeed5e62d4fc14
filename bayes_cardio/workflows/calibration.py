"""The workflows of ``calibrate``, ``flow calibrate`` and ``ap calibrate``."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from bayes_cardio.ap.simulation import Cell, Protocol, check_duration
from bayes_cardio.calibration.calibrate import calibrate
from bayes_cardio.calibration.noise import NoiseNames
from bayes_cardio.calibration.result import Calibration
from bayes_cardio.core.model import Model
from bayes_cardio.errors import BayesCardioError, format_list, require, warn
from bayes_cardio.findings import (
    Finding,
    FindingType,
    Severity,
    add_finding,
    merge_findings,
    record_findings,
)
from bayes_cardio.flow import schema
from bayes_cardio.flow.cycles import Outputs, Units
from bayes_cardio.flow.network import Network, NetworkFunction, extend_until_periodic
from bayes_cardio.flow.vessel.conditions import Conditions, infer_conditions
from bayes_cardio.flow.vessel.model import Vessel
from bayes_cardio.io.files import FilePath, OutputDirectory, expand_path, write_bytes
from bayes_cardio.simulators.checkpoint import find_checkpoint_directory
from bayes_cardio.simulators.simulator import create_lognormal_inputs
from bayes_cardio.workflows import Deferred, load_model, resolve_argument
from bayes_cardio.workflows.ap import read_trace
from bayes_cardio.workflows.study_file import StudyFile
from bayes_cardio.workflows.targets import Targets
from bayes_cardio.workflows.vessel import load_vessel

CALIBRATION_FILE = "calibration.nc"
CALIBRATED_MODEL_FILE = "calibrated.json"
CELL_RUN_COUNT = 4000  # the default budget, since a cell is cheap to run

# The relative difference between an output of the written model and its calibrated value, above
# which a warning is recorded. A heuristic that was not fitted.
MAX_OUTPUT_DIFFERENCE = 5e-3

SAMPLES_UNUSED = FindingType(
    "samples_unused",
    Severity.INFO,
    "Samples before the first simulated frame, at {time:g} ms, are not used: {count} of them.",
)
MODEL_EXPORTED = FindingType(
    "model_exported", Severity.INFO, "The most probable model is the vessel, exported as a network."
)
MODEL_IS_USER_NETWORK = FindingType(
    "model_is_user_network",
    Severity.INFO,
    "The most probable model is your own network, with the outlets that were calibrated on the "
    "vessel. For the vessel as a network, use flow export.",
)
MODEL_REPRODUCES = FindingType(
    "model_reproduces_outputs",
    Severity.INFO,
    "Run as written, for {cycle_count} cycles, the most probable model reproduces the calibrated "
    "outputs within {difference:.2%}.",
)
MODEL_DIFFERS = FindingType(
    "model_differs",
    Severity.WARNING,
    "Run as written, for {cycle_count} cycles, the most probable model gives {output} = "
    "{actual:.4g}, and the calibration {expected:.4g}: a difference of {difference:.1%}.",
)
MODEL_NOT_RUN = FindingType(
    "model_not_run", Severity.WARNING, "The most probable model could not be verified: {cause}"
)


class CalibrationResult(NamedTuple):
    """The result of a calibration workflow.

    Attributes:
        findings: All that the workflow recorded. Unlike `calibration.findings`, these include the
            verification of the file at `model_path`.
        model_path: For `calibrate_outlets`, the svZeroDSolver file of the most probable model.
    """

    directory: OutputDirectory
    title: str
    calibration: Calibration
    findings: list[Finding]
    model_path: Path | None = None


class _OutletProblem(NamedTuple):
    """A model, its priors, and a function from input values to an svZeroDSolver file's content."""

    model: Any
    priors: dict[str, Any]
    create_content: Callable[[Mapping[str, float]], schema.Content]


def calibrate_model(
    model_path: FilePath,
    targets_path: FilePath,
    output_directory: FilePath,
    *,
    priors: Deferred[Mapping[str, Any] | None] = None,
    workers: int | None = None,
    timeout: float | None = None,
    **options: Any,
) -> CalibrationResult:
    """Infer a model's inputs from a table of measured outputs, and save the posterior.

    Args:
        model_path: A saved model, or a study's TOML file.
        priors: Marginals by input name, which override the model's or the study's.
        workers: The number of processes for a study's simulator.
        timeout: The time limit of one run, in seconds. By default, the study file's.
        options: Further arguments of `calibrate`.
    """
    model_path = Path(model_path)
    directory = OutputDirectory(output_directory, "calibrate", [model_path, targets_path])
    with record_findings() as findings:
        targets = Targets.read(targets_path)
        model: Model
        inputs: Mapping[str, Any] | None
        if model_path.suffix.lower() == ".toml":
            study = StudyFile.read(model_path)
            if study.simulator is None:
                raise BayesCardioError(
                    f"{model_path} has no [simulator]. Add one, or pass a saved model."
                )
            model = study.simulator
            overrides = resolve_argument(priors, list(study.inputs))
            inputs = {**study.inputs, **(overrides or {})}
            options["checkpoint"] = study.get_checkpoint_directory(directory.path)
            options["workers"] = workers or study.default_workers
            if timeout is None:
                timeout = study.timeout
        else:
            model = load_model(model_path)
            inputs = resolve_argument(priors, model.domain.names)
        options |= targets.to_arguments(model.unit, options.get("noise", "auto"))
        calibration = _run_calibration(
            directory, findings, model, inputs, timeout=timeout, **options
        )
    return CalibrationResult(directory, f"Calibration of {model_path.name}", calibration, findings)


def calibrate_outlets(
    model_path: FilePath,
    targets_path: FilePath,
    output_directory: FilePath,
    units: Units,
    *,
    conditions_path: FilePath | None = None,
    patterns: Sequence[str] = (),
    sigma: float = 0.5,
    workers: int | None = None,
    **options: Any,
) -> CalibrationResult:
    """Infer outlet parameters from clinical targets. Save the posterior and its mode as a model.

    Args:
        model_path: An svZeroDSolver JSON file, or a saved vessel.
        units: The unit system of that model.
        conditions_path: For a vessel, the JSON file of its inflow and outlets. By default they are
            inferred from its first run.
        patterns: The parameters to calibrate. By default, each outlet's resistances and
            capacitances.
        sigma: The prior SD of each parameter's logarithm.
        workers: The number of processes for svZeroDSolver. By default, every core.
        options: Further arguments of `calibrate`.
    """
    model_path = expand_path(model_path)
    input_paths = [model_path, targets_path, conditions_path]
    directory = OutputDirectory(output_directory, "flow calibrate", input_paths)
    with record_findings() as findings:
        targets = Targets.read(targets_path, is_clinical=True)
        if model_path.suffix.lower() == ".json":
            require(conditions_path is None, "--model applies only to a vessel. Omit it.")
            problem = _create_network_problem(model_path, targets.outputs, units, patterns, sigma)
            description = problem.model.function.description
            options["checkpoint"] = find_checkpoint_directory(directory.path, description)
            options["workers"] = workers or -1
        else:
            problem = _create_vessel_problem(
                load_vessel(model_path), conditions_path, targets.outputs, units, patterns, sigma
            )
        options |= targets.to_arguments(problem.model.unit, options.get("noise", "auto"))
        calibration = _run_calibration(
            directory, findings, problem.model, problem.priors, **options
        )
        content = problem.create_content(calibration.most_probable)
    file_name = directory.find_available_name(CALIBRATED_MODEL_FILE)
    write_bytes(json.dumps(content, indent=2).encode(), directory / file_name)
    title = f"Outlets of {model_path.name}"
    return CalibrationResult(directory, title, calibration, findings, directory.path / file_name)


def calibrate_cell(
    data_path: FilePath,
    output_directory: FilePath,
    *,
    protocol: Mapping[str, Any] | None = None,
    noise_sd: float | None = None,
    patterns: Sequence[str] = (),
    sigma: float = 0.3,
    **options: Any,
) -> CalibrationResult:
    """Infer an atrial cell's conductances from its trace or its features, and save the posterior.

    Args:
        data_path: A trace in ms and mV, or a table of targets.
        protocol: Stimulus settings of `ap.Cell`, such as `start` and `beats`.
        noise_sd: The noise SD of a trace, in mV. By default it is inferred.
        patterns: The scale factors to calibrate. By default, all.
        sigma: The prior SD of each factor's logarithm.
        options: Further arguments of `calibrate`.
    """
    data_path = Path(data_path)
    directory = OutputDirectory(output_directory, "ap calibrate", [data_path])
    with record_findings() as findings:
        if data_path.suffix != ".nc" and Targets.has_header(data_path):
            require(noise_sd is None, "--noise-sd applies to a trace. Give features a column sd.")
            cell, data = _create_feature_problem(
                data_path, protocol or {}, options.get("noise", "auto")
            )
        else:
            cell, trace = _create_trace_problem(data_path, protocol or {})
            data = {"observed": trace, "noise_sd": noise_sd}
        priors = cell.inputs(list(patterns) or "*", sigma)
        if options.get("runs") is None and options.get("method") != "smc":
            options["runs"] = CELL_RUN_COUNT
        calibration = _run_calibration(directory, findings, cell, priors, **data, **options)
    title = f"Conductances from {data_path.name}"
    return CalibrationResult(directory, title, calibration, findings)


def _run_calibration(
    directory: OutputDirectory,
    findings: Sequence[Finding],
    model: Model,
    priors: Mapping[str, Any] | None,
    **options: Any,
) -> Calibration:
    """Calibrate and save. The verdict gains `findings`, those so far on the model and the data."""
    directory.check_writable([CALIBRATION_FILE])
    setup_findings = list(findings)
    calibration = calibrate(model, inputs=dict(priors) if priors else None, **options)
    verdict = merge_findings(calibration.findings, setup_findings)
    calibration = replace(calibration, findings=verdict)
    calibration.save(directory / CALIBRATION_FILE)
    return calibration


def _create_feature_problem(
    path: Path, protocol: Mapping[str, Any], noise: NoiseNames
) -> tuple[Cell, dict[str, Any]]:
    targets = Targets.read(path, normalise_names=True)
    cell = Cell(targets.outputs, **protocol)
    data = targets.to_arguments(cell.unit, noise)
    require(data["noise_sd"], f"{path} has no column sd. Give each feature its SD.")
    return cell, data


def _create_trace_problem(path: Path, protocol: Mapping[str, Any]) -> tuple[Cell, pd.Series]:
    trace = read_trace(path)
    end_time = trace.index.max()
    check_duration(end_time, protocol.get("start", Protocol.start))
    cell = Cell(duration=float(math.ceil(end_time)), **protocol)
    first_frame_time = cell.protocol.sampling
    is_early = trace.index < first_frame_time
    if is_early.any():
        add_finding(SAMPLES_UNUSED.create(count=int(is_early.sum()), time=first_frame_time))
    return cell, trace[~is_early].rename(None)


def _create_network_problem(
    path: Path, outputs: Sequence[str], units: Units, patterns: Sequence[str], sigma: float
) -> _OutletProblem:
    network = Network(path, outputs, units)
    require(not network.measures.curves, "A target must be a scalar, such as mean_pressure.")
    outlets = network.function.model.outlets
    priors = network.inputs(patterns or _list_outlet_elements(network.parameters, outlets), sigma)

    def create_content(values: Mapping[str, float]) -> schema.Content:
        return _verify_content(network.with_parameters(values), network, network.measures, values)

    return _OutletProblem(network, priors, create_content)


def _create_vessel_problem(
    vessel: Vessel,
    conditions_path: FilePath | None,
    outputs: Sequence[str],
    units: Units,
    patterns: Sequence[str],
    sigma: float,
) -> _OutletProblem:
    if conditions_path is None:
        require(vessel.runs.has_time, "The vessel's runs have no times. Pass --model.")
        conditions = infer_conditions(vessel)
    else:
        conditions = Conditions.read(conditions_path)
    parameters = conditions.parameters
    patterns = patterns or _list_outlet_elements(parameters, list(conditions.outlets))
    priors = create_lognormal_inputs(parameters, patterns, sigma)
    model = vessel.under(conditions, list(priors), outputs, units)
    assert model.measures
    inlet_condition = conditions.names_at(vessel.runs.columns)[0]
    measures = model.measures.rename_location(vessel.runs.inlet, inlet_condition)

    def create_content(values: Mapping[str, float]) -> schema.Content:
        """Return the user's network if `conditions` is one, and otherwise the exported vessel."""
        calibrated = conditions.with_parameters(values)
        if schema.is_whole_model(calibrated.model):
            add_finding(MODEL_IS_USER_NETWORK.create())
            return _verify_content(json.loads(calibrated.to_json()), model, measures, values)
        export = vessel.export(calibrated)
        for finding in [MODEL_EXPORTED.create(), *export.findings]:
            add_finding(finding)
        if export.solver_difference is None:
            return export.model
        return _verify_content(export.model, model, measures, values)

    return _OutletProblem(model, priors, create_content)


def _verify_content(
    content: schema.Content, model: Model, measures: Outputs, values: Mapping[str, float]
) -> schema.Content:
    """Extend `content` until it is periodic, and compare its outputs with `model`'s at `values`."""
    try:
        solver_model = schema.SolverModel.parse(content)
        content, cycle = extend_until_periodic(solver_model)
    except BayesCardioError as error:
        warn(MODEL_NOT_RUN.create(cause=str(error)))
        return content
    actual = pd.Series(NetworkFunction(solver_model, measures).measure_beats(cycle[None])).map(sum)
    estimates = model.estimates(model.parse_inputs(pd.DataFrame([values])))
    expected = pd.Series(estimates[0], model.axes["output"])
    differences = (actual / expected - 1).abs().fillna(0)
    worst_output = differences.idxmax()
    finding_type = MODEL_DIFFERS if differences.max() > MAX_OUTPUT_DIFFERENCE else MODEL_REPRODUCES
    add_finding(
        finding_type.create(
            cycle_count=content[schema.SETTINGS][schema.CYCLE_COUNT],
            output=worst_output,
            actual=float(actual[worst_output]),
            expected=float(expected[worst_output]),
            difference=float(differences.max()),
        )
    )
    return content


def _list_outlet_elements(parameters: Mapping[str, float], outlets: Sequence[str]) -> list[str]:
    """List the names of the positive resistances and capacitances of `outlets`."""
    positive_names = [name for name, value in parameters.items() if value > 0]
    element_names = []
    for name in positive_names:
        block, _, element = name.rpartition(".")
        if block in outlets and element.startswith(("R", "C")):
            element_names.append(name)
    require(
        element_names,
        "The model has no outlet with a resistance or a capacitance, which are calibrated by "
        f"default. Name the parameters in --inputs, from {format_list(positive_names, 12)}.",
    )
    return element_names
