"""Time ``bc.flow.read`` against ``numpy.loadtxt``: ``python -m benchmarks.reading``."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import bayes_cardio as bc
from benchmarks.markdown import print_table
from benchmarks.measurement import time_call

TIME_STEP = 0.001


class Layout(NamedTuple):
    """The files of one run, and the options with which `numpy.loadtxt` reads them."""

    paths: list[Path]
    options: dict[str, Any]


def write_layouts(directory: Path, step_count: int, face_count: int) -> dict[str, Layout]:
    """Write one random run in the formats of svSolver and svFSI, and as a CSV table."""
    rng = np.random.default_rng(0)
    shape = (step_count, face_count)
    histories = {"P": rng.normal(1e5, 1e4, shape), "Q": rng.normal(5, 1, shape)}
    faces = [f"cap{index}" for index in range(face_count)]
    steps = np.arange(step_count)

    svsolver_header = "".join(f"{surface_id:13d}" for surface_id in range(1, face_count + 1))
    svfsi_header = f"face areas: {'1.0 ' * face_count}\nstep time {' '.join(faces)}"
    for symbol, history in histories.items():
        np.savetxt(
            directory / f"{symbol}General",
            history,
            fmt="%13.4E",
            delimiter="",
            header=svsolver_header,
            comments="",
        )
        np.savetxt(
            directory / f"B_NS_{symbol}.txt",
            np.column_stack([steps, steps * TIME_STEP, history]),
            fmt=["%d"] + ["%.10e"] * (face_count + 1),
            header=svfsi_header,
            comments="",
        )
    csv_path = directory / "run.csv"
    csv_header = ",".join(f"{symbol}_{face}" for symbol in histories for face in faces)
    table = np.hstack(list(histories.values()))
    np.savetxt(csv_path, table, fmt="%.8g", delimiter=",", header=csv_header, comments="")
    return {
        "`PGeneral`, `QGeneral`": Layout(sorted(directory.glob("?General")), {"skiprows": 1}),
        "`B_NS_*`": Layout(sorted(directory.glob("B_NS_*")), {"skiprows": 2}),
        "one CSV": Layout([csv_path], {"skiprows": 1, "delimiter": ","}),
    }


def read_with_numpy(layout: Layout) -> list[np.ndarray]:
    return [np.loadtxt(path, **layout.options) for path in layout.paths]


def time_readers(
    layout: Layout, repeat_count: int, clock: Callable[[], float]
) -> tuple[float, float]:
    """Return the median seconds of `bc.flow.read` and of NumPy, which are called alternately."""
    our_seconds = []
    numpy_seconds = []
    for _ in range(repeat_count):
        our_seconds.append(time_call(partial(bc.flow.read, *layout.paths), clock))
        numpy_seconds.append(time_call(partial(read_with_numpy, layout), clock))
    return statistics.median(our_seconds), statistics.median(numpy_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--faces", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cpu", action="store_true", help="measure CPU time, for a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu else time.perf_counter

    rows = []
    with tempfile.TemporaryDirectory() as directory:
        layouts = write_layouts(Path(directory), arguments.steps, arguments.faces)
        for name, layout in layouts.items():
            our_seconds, numpy_seconds = time_readers(layout, arguments.repeats, clock)
            rows.append([name, our_seconds, numpy_seconds, our_seconds / numpy_seconds])
    print_table("Reading", ["Layout", "`bc.flow.read` (s)", "`numpy.loadtxt` (s)", "Ratio"], rows)


if __name__ == "__main__":
    main()
