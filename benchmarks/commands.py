"""Time every command and the main functions at two sizes: ``python -m benchmarks.commands``.

At the small size each call is timed twice, and the commands start with an empty Numba cache.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import svzerod

import bayes_cardio as bc
from benchmarks import vessel_networks as networks
from benchmarks.markdown import print_table
from benchmarks.measurement import time_call

PROGRAM = str(Path(sys.executable).with_name("bayes-cardio"))
INPUT_COUNT = 6
STARTUP_REPEAT_COUNT = 21

# In this order, since later commands read the results of earlier ones.
COMMANDS = [
    "fit runs.csv --outputs a,b --methods rvm --out fit",
    "predict fit/rvm.nc runs.csv --out predicted.csv",
    "report fit",
    "flow fit run.csv --methods ols,rvm --out flow",
    "flow condense run.csv --out vessel",
    "flow simulate vessel model.json --out cycle",
    "flow export vessel model.json --out network.json",
    "flow calibrate vessel targets.csv --units cgs --model model.json --out outlets",
    "run --example cells --out study",
    "design study.toml --out design.csv",
    "propagate fit/rvm.nc --out spread",
    "calibrate fit/rvm.nc observed.csv --out inputs",
    "ap simulate --cells {cell_count} --out cells",
    "ap emulate cells/parameters.csv cells/traces.nc --out emulator",
    "ap predict emulator/emulator.nc cells/parameters.csv --out predicted",
    "ap calibrate features.csv --inputs gNa,gKr,gCaL --out cell",
]
COMMAND_GROUPS = ("flow", "ap")

type Call = Callable[[], object]


class Size(NamedTuple):
    row_count: int
    outlet_count: int
    cell_count: int


SMALL = Size(row_count=200, outlet_count=4, cell_count=100)
LARGE = Size(row_count=100_000, outlet_count=20, cell_count=2000)


def run_command(arguments: list[str], **environment: str) -> None:
    subprocess.run(arguments, check=True, capture_output=True, env=os.environ | environment)


def write_inputs(size: Size) -> None:
    """Write the files that `COMMANDS` read to the working directory."""
    x = bc.design({f"p{index}": (0, 1) for index in range(INPUT_COUNT)}, size.row_count)
    noise = np.random.default_rng(0).normal(0, 0.02, size.row_count)
    table = x.assign(a=np.exp(x.p0 * x.p1) + noise, b=np.sin(3 * x.p2) + noise)
    table.to_csv("runs.csv", index=False)

    tree = networks.create_random_tree(size.outlet_count, seed=size.outlet_count)
    model = networks.configure_run(tree, cycles=4)
    Path("model.json").write_text(json.dumps(model))
    svzerod.simulate(model).to_csv("run.csv", index=False)

    Path("targets.csv").write_text("output,value,sd,unit\nsystolic,125,2,mmHg\ndiastolic,70,2,mmHg")
    Path("observed.csv").write_text("output,value,sd\na,1.5,0.05\nb,0.6,0.05")
    Path("features.csv").write_text("output,value,sd,unit\napd90,300,5,ms")
    Path("study.toml").write_text(f"runs = {size.row_count}\n[inputs]\np = [0, 1]")


def list_command_calls(cell_count: int, environment: dict[str, str]) -> dict[str, Call]:
    calls: dict[str, Call] = {}
    for line in COMMANDS:
        arguments = line.format(cell_count=cell_count).split()
        name = " ".join(arguments[:2]) if arguments[0] in COMMAND_GROUPS else arguments[0]
        calls[f"bayes-cardio {name}"] = partial(run_command, [PROGRAM, *arguments], **environment)
    return calls


def list_api_calls(cell_count: int) -> dict[str, Call]:
    """Load the commands' results, and return calls on them.

    The calls are lambdas, so that the first one to use a name also times its lazy import.
    """
    table = pd.read_csv("runs.csv")
    x = table.iloc[:, :INPUT_COUNT]
    y = table.iloc[:, INPUT_COUNT:]
    fit = bc.load("fit/rvm.nc")
    run = bc.flow.read("run.csv")
    vessel = bc.load("vessel/vessel.nc")
    emulator = bc.load("emulator/emulator.nc")
    scales = bc.ap.population(cell_count)
    traces = bc.ap.simulate(scales)
    return {
        "tables.read": lambda: bc.tables.read("runs.csv"),
        "design": lambda: bc.design(fit, len(x)),
        "fit": lambda: bc.fit(x, y, "rvm"),
        "fit, auto": lambda: bc.fit(x, y, "auto"),
        "fit, laplace": lambda: bc.fit(x, y, "laplace", degree=3),
        "fit, advi": lambda: bc.fit(x, y, "advi", degree=3),
        "fit, nuts": lambda: bc.fit(x, y, "nuts", degree=3),
        "Fit.predict": lambda: fit.predict(x),
        "Fit.save": lambda: fit.save("copy.nc"),
        "load": lambda: bc.load("copy.nc"),
        "Fit.to_datatree": lambda: bc.fit(x[:5000], y[:5000], degree=3).to_datatree(),
        "compare": lambda: bc.compare({"rvm": fit}, x, y),
        "cross_validate": lambda: bc.cross_validate(x, y, "rvm"),
        "learning_curve": lambda: bc.learning_curve(x, y, x, y, degree=3),
        "propagate": lambda: bc.propagate(fit),
        "calibrate": lambda: bc.calibrate(fit, {"a": 1.5, "b": 0.6}, 0.05),
        "sbc": lambda: bc.sbc(x),
        "run": lambda: bc.run(lambda row: row["p0"], x),
        "sobol": lambda: bc.sobol(fit),
        "flow.read": lambda: bc.flow.read("run.csv"),
        "flow.study": lambda: bc.flow.study(run, methods=("ols", "rvm")),
        "Vessel.simulate": lambda: vessel.simulate("model.json"),
        "Vessel.plan": lambda: vessel.plan("model.json"),
        "Vessel.export": lambda: vessel.export("model.json"),
        "ap.simulate": lambda: bc.ap.simulate(scales),
        "ap.features": lambda: bc.ap.features(traces),
        "Emulator.predict": lambda: emulator.predict(scales),
    }


def iterate_calls(size: Size, has_empty_cache: bool) -> Iterator[tuple[str, Call]]:
    """Yield each name and call, in a temporary directory. Make each call before taking the next."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_inputs(size)
        environment = {"NUMBA_CACHE_DIR": f"{directory}/cache"} if has_empty_cache else {}
        yield from list_command_calls(size.cell_count, environment).items()
        yield from list_api_calls(size.cell_count).items()


def report_calls() -> None:
    seconds: dict[str, list[float]] = defaultdict(list)
    for name, call in iterate_calls(SMALL, has_empty_cache=True):
        seconds[name] += [time_call(call), time_call(call)]
        print("small", name, *np.round(seconds[name], 3), file=sys.stderr)
    for name, call in iterate_calls(LARGE, has_empty_cache=False):
        seconds[name].append(time_call(call))
        print("large", name, round(seconds[name][-1], 3), file=sys.stderr)
    rows = [[f"`{name}`", *times] for name, times in seconds.items()]
    print_table("Seconds", ["Call", "Small, first", "Small, second", "Large"], rows)


def report_startup() -> None:
    commands = {
        "--help": [PROGRAM, "--help"],
        "import numpy": [sys.executable, "-c", "import numpy"],
    }
    rows = []
    for name, arguments in commands.items():
        call = partial(run_command, arguments)
        rows.append([name, np.median([time_call(call) for _ in range(STARTUP_REPEAT_COUNT)])])
    print_table("Start-up", ["Call", "Seconds"], rows)


def main() -> None:
    report_calls()
    report_startup()


if __name__ == "__main__":
    main()
