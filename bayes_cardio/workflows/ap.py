"""The workflows of ``ap simulate``, ``ap emulate`` and ``ap predict``, and their file formats."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from bayes_cardio import ap, tables
from bayes_cardio._utils.random_streams import create_rng
from bayes_cardio.ap.biomarkers import parse_voltage_traces
from bayes_cardio.ap.courtemanche import PARAMETERS
from bayes_cardio.core.labels import check_probability, parse_table
from bayes_cardio.core.units import (
    get_conversion_factor,
    get_unit,
    require_conversion_factor,
    split_unit,
)
from bayes_cardio.errors import require
from bayes_cardio.findings import FindingType, Severity
from bayes_cardio.io import storage
from bayes_cardio.io.files import FilePath, OutputDirectory
from bayes_cardio.surrogates.curves.emulator import Emulator
from bayes_cardio.surrogates.curves.traces import align_traces, get_time_axis
from bayes_cardio.surrogates.splits import draw_test_mask
from bayes_cardio.workflows import ProgressCallback, ignore_progress

PARAMETERS_FILE = "parameters.csv"
FEATURES_FILE = "features.csv"
FLAGS_FILE = "flags.csv"
TRACE_FILES = {"netcdf": "traces.nc", "csv": "traces.csv"}
BAND_FILES = {"estimate": "estimate.csv", "lower": "lower.csv", "upper": "upper.csv"}
TIME_HEADINGS = ("t", "time")

MIN_TEST_CELL_COUNT = 5  # whatever the test fraction; a heuristic that was not fitted

FITTING_STARTED = FindingType(
    "emulator_fitting_started", Severity.INFO, "Fitting {name} to {cell_count:,} cells."
)


class PopulationResult(NamedTuple):
    """The result of `simulate_population`: `traces` over (cell, time) in mV, and their features."""

    directory: OutputDirectory
    protocol: ap.Protocol
    traces: xr.DataArray
    features: xr.Dataset
    traces_path: Path
    features_path: Path


class EmulationResult(NamedTuple):
    """The result of `fit_emulators`.

    Attributes:
        emulators: By "VARIANT-METHOD".
        paths: Their files, in the same order.
        comparison: Their scores on the test cells, from `ap.compare`.
        test_parameters: The inputs of the test cells, over (cell, parameter).
        test_traces, training_traces: Over (cell, time), in mV.
    """

    directory: OutputDirectory
    emulators: dict[str, Emulator]
    paths: list[Path]
    comparison: xr.Dataset
    test_parameters: pd.DataFrame
    test_traces: xr.DataArray
    training_traces: xr.DataArray


def simulate_population(
    scales_path: FilePath | None,
    output_directory: FilePath,
    *,
    cell_count: int = 1000,
    sd: float = 0.3,
    seed: int = 0,
    use_csv: bool = False,
    **protocol_settings: Any,
) -> PopulationResult:
    """Simulate atrial cells, and save their parameters, traces and features.

    Args:
        scales_path: A table of scale factors, a row for each cell. If None, they are sampled.
        cell_count, sd, seed: The arguments of `ap.population`, for that sample.
        use_csv: Write the traces as CSV in place of netCDF.
        protocol_settings: The fields of `ap.Protocol`.
    """
    directory = OutputDirectory(output_directory, "ap simulate", [scales_path])
    scales = read_parameters(scales_path) if scales_path else ap.population(cell_count, sd, seed)
    protocol = ap.Protocol(**protocol_settings)
    traces_file = TRACE_FILES["csv" if use_csv else "netcdf"]
    # `ap emulate` pairs the traces with the parameters, so neither may take a numbered name.
    reads_parameters_file = directory.is_input(PARAMETERS_FILE)
    directory.check_writable([traces_file])
    if not reads_parameters_file:
        directory.check_writable([PARAMETERS_FILE])

    traces = ap.simulate(scales, **protocol.settings)
    features = ap.features(traces)
    write_traces(traces, directory / traces_file)
    # An earlier run's traces in the other format would not match the new parameters.
    directory.remove_owned_file(TRACE_FILES["netcdf" if use_csv else "csv"])
    if not reads_parameters_file:
        tables.write(scales.rename_axis("cell"), directory / PARAMETERS_FILE)
    features_file = directory.find_available_name(FEATURES_FILE)
    tables.write(features.to_dataframe(), directory / features_file)
    return PopulationResult(
        directory,
        protocol,
        traces,
        features,
        traces_path=directory.path / traces_file,
        features_path=directory.path / features_file,
    )


def fit_emulators(
    parameters_path: FilePath | None,
    traces_path: FilePath | None,
    output_directory: FilePath,
    *,
    variants: Sequence[str] = ("learned",),
    methods: Sequence[str] = ("rvm",),
    cell_count: int = 1250,
    test_fraction: float = 0.2,
    prob: float = 0.9,
    seed: int = 0,
    on_progress: ProgressCallback = ignore_progress,
    **emulate_options: Any,
) -> EmulationResult:
    """Fit and save an emulator for each variant and method, and score them on held-out cells.

    Args:
        parameters_path, traces_path: As for `read_population`. If None, cells are simulated.
        cell_count: The number of cells to simulate in that case.
        test_fraction: The fraction of the cells that is held out.
        prob: The probability of the credible bands.
        emulate_options: Further arguments of `ap.emulate`.
    """
    require(
        bool(parameters_path) == bool(traces_path),
        "Pass both the parameters and the traces, or neither.",
    )
    require(
        0 < test_fraction < 1,
        f"--test must be a fraction between 0 and 1, such as 0.2; got {test_fraction}.",
    )
    check_probability(prob)
    configurations = {"-".join(pair): pair for pair in product(variants, methods)}
    file_names = {
        name: f"emulator-{name}.nc" if len(configurations) > 1 else "emulator.nc"
        for name in configurations
    }
    directory = OutputDirectory(output_directory, "ap emulate", [parameters_path, traces_path])
    directory.check_writable(file_names.values())

    if parameters_path and traces_path:
        x, traces = read_population(parameters_path, traces_path)
    else:
        x = ap.population(cell_count, seed=seed)
        traces = ap.simulate(x)
    test_count = max(test_fraction * len(x), MIN_TEST_CELL_COUNT)
    is_test = draw_test_mask(len(x), test_count, create_rng(seed))
    training_x, test_x = x[~is_test], x[is_test]
    training_traces, test_traces = traces[~is_test], traces[is_test]

    emulators = {}
    for name, (variant, method) in configurations.items():
        on_progress(FITTING_STARTED.create(name=name, cell_count=len(training_x)))
        emulators[name] = ap.emulate(
            training_x,
            training_traces,
            variant=variant,
            method=method,
            seed=seed,
            **emulate_options,
        )
        emulators[name].save(directory / file_names[name])
    comparison = ap.compare(emulators, test_x, test_traces, prob)
    paths = [directory.path / file_name for file_name in file_names.values()]
    return EmulationResult(
        directory, emulators, paths, comparison, test_x, test_traces, training_traces
    )


def predict_traces(
    emulator_path: FilePath,
    parameters_path: FilePath,
    output_directory: FilePath,
    prob: float = 0.9,
) -> xr.Dataset:
    """Predict traces with a saved emulator, and write their bands and flags as CSV.

    Returns:
        The result of `Emulator.predict`, whose bands have the probability `prob`.
    """
    emulator = storage.load(emulator_path)
    require(
        isinstance(emulator, Emulator),
        f"{emulator_path} is not an emulator. Pass a file that `ap emulate` wrote.",
    )
    directory = OutputDirectory(output_directory, "ap predict", [emulator_path, parameters_path])
    directory.check_writable([*BAND_FILES.values(), FLAGS_FILE])
    predicted = emulator.predict(read_parameters(parameters_path), prob)
    for name, file_name in BAND_FILES.items():
        write_traces(predicted[name], directory / file_name)
    tables.write(predicted[["unsure", "extrapolated"]].to_dataframe(), directory / FLAGS_FILE)
    return predicted


def read_parameters(path: FilePath) -> pd.DataFrame:
    """Read a table over (cell, parameter). Its index is named "cell" if the file has labels."""
    return _parse_cell_rows(tables.read(path))


def read_population(
    parameters_path: FilePath, traces_path: FilePath
) -> tuple[pd.DataFrame, xr.DataArray]:
    """Read parameters and traces, and align their rows: by label if both files have labels.

    Args:
        traces_path: A netCDF file; or a table with a row for each cell below a header of times; or
            one with a first column "time" and a column for each cell.

    Returns:
        The parameters over (cell, parameter), and the traces over (cell, time), in mV and ms.
    """
    x = read_parameters(parameters_path)
    traces = _read_traces(traces_path, len(x))
    has_labels = x.index.name == "cell" and "cell" in traces.coords
    if has_labels:  # as text, so that 0, 1, 2 are matched as labels and not as positions
        x.index = x.index.astype(str)
        traces["cell"] = traces.indexes["cell"].astype(str)
    traces = align_traces(parse_table(x if has_labels else x.to_numpy(), "x"), traces)
    return x, traces.assign_coords(cell=x.index.to_numpy())


def read_trace(path: FilePath) -> pd.Series:
    """Read one cell's voltage in mV, indexed by time in ms, in any layout of `read_population`."""
    traces = _read_traces(path, 1)
    require(len(traces) == 1, f"{path} holds {len(traces):,} traces; expected one cell's.")
    require("time" in traces.coords, f'{path} has no times. Add a first column "time", in ms.')
    return traces[0].to_series()


def write_traces(traces: xr.DataArray, path: Path) -> None:
    """Write netCDF if `path` ends in .nc, and otherwise CSV with a row for each cell."""
    if path.suffix == ".nc":
        storage.write_netcdf(traces, path)
        return
    cell_dim = traces.dims[0]
    cells = pd.Index(traces[cell_dim], name=cell_dim)
    times = [f"{time:.12g}" for time in get_time_axis(traces)]
    tables.write(pd.DataFrame(traces.to_numpy().astype(np.float32), cells, times), path)


def _read_traces(path: FilePath, expected_cell_count: int) -> xr.DataArray:
    if Path(path).suffix == ".nc":
        return _read_netcdf_traces(path)
    table = tables.read(path)
    first_heading, _ = split_unit(table.columns[0])
    if first_heading.casefold() in TIME_HEADINGS:
        return _parse_trace_columns(table)
    return _parse_trace_rows(table, expected_cell_count)


def _parse_cell_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return the numeric columns of a table with a row for each cell, indexed by any labels."""
    numeric_columns = tables.numeric_columns(table)
    # An omitted factor would default to 1, so one that is empty or text must raise an error.
    value_columns = {*numeric_columns, *PARAMETERS}
    values = tables.numbers(table, [name for name in table if name in value_columns])
    values.index = pd.RangeIndex(len(values))

    leading_text = [name for name in table.columns[:1] if name not in numeric_columns]
    candidates = leading_text + tables.label_columns(table)
    label_columns = [name for name in candidates if table[name].is_unique] + leading_text
    if label_columns:
        labels = table[label_columns[0]].convert_dtypes()  # 3, and not 3.0
        values.index = pd.Index(labels.tolist(), name="cell")

    # pandas heads the columns of a saved array 0, 1, 2...
    has_default_header = list(values) == [str(index) for index in range(values.shape[1])]
    if has_default_header or not table.attrs["header"]:
        values.columns = pd.RangeIndex(values.shape[1])
    return values


def _parse_trace_rows(table: pd.DataFrame, expected_cell_count: int) -> xr.DataArray:
    frame = _parse_cell_rows(table)
    # A header of numeric times is read as one more data row.
    has_extra_row = not table.attrs["header"] and len(frame) == expected_cell_count + 1
    if has_extra_row and frame.iloc[0].is_monotonic_increasing:
        return parse_voltage_traces(frame.to_numpy()[1:], frame.iloc[0])
    if frame.columns.dtype.kind != "i":
        frame.columns = frame.columns.str.replace(",", ".")  # times with decimal commas
    traces = parse_voltage_traces(frame)
    return traces if frame.index.name == "cell" else traces.drop_vars("cell")


def _parse_trace_columns(table: pd.DataFrame) -> xr.DataArray:
    """Convert a column of times and a column for each cell to traces in ms and mV."""
    unit_row = table.attrs.get("units", {})
    values = tables.numbers(table, table.columns)
    for index, heading in enumerate(table.columns):
        is_time = index == 0
        expected_unit = "ms" if is_time else "mV"
        unit = unit_row.get(heading) or split_unit(heading)[1]
        # A cell's label may only resemble a name with a unit: "left_m", "cell 3 (control)".
        is_explicit = is_time or get_unit(table[heading]) is not None
        if unit and (is_explicit or get_conversion_factor(unit, expected_unit)):
            location = f"{table.attrs['source']}, column {heading!r}"
            values[heading] *= require_conversion_factor(unit, expected_unit, location)
    return parse_voltage_traces(values.set_index(table.columns[0]).T)


def _read_netcdf_traces(path: FilePath) -> xr.DataArray:
    error_message = (
        f"Cannot read traces from {path}. Expected a netCDF-4 file with one variable over "
        "(cell, time), as `ap simulate` writes."
    )
    traces = storage.read_netcdf(xr.load_dataarray, path, error_message)
    voltage_unit = get_unit(traces)
    if voltage_unit and voltage_unit != "mV":
        factor = require_conversion_factor(voltage_unit, "mV", str(path))
        traces = (traces * factor).drop_attrs(deep=False)
    time_unit = get_unit(traces.coords.get("time"))
    if time_unit and time_unit != "ms":
        factor = require_conversion_factor(time_unit, "ms", f"{path}, time")
        traces = traces.assign_coords(time=traces["time"].to_numpy() * factor)
    return parse_voltage_traces(traces)
