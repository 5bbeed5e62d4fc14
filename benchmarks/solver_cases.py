"""`Network` against long runs of svZeroDSolver without extrapolation, on a directory of models.

``python -m benchmarks.solver_cases DIRECTORY``, where that is ``tests/cases`` of the solver's
source. The models run in worker processes, so that a crash fails only one of them.
"""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import svzerod

import bayes_cardio as bc
from bayes_cardio.flow import schema
from benchmarks.markdown import print_frame

REFERENCE_CYCLE_COUNT = 400
TIMEOUT = 1800  # seconds for one model
MAX_SINGLE_BLOCKS = 3  # boundary conditions that are also requested alone
MIN_PEAK = 1e-9  # avoids dividing by the peak of a zero waveform
QUANTITIES = ("pressure", "flow")


def run_reference(content: schema.Content) -> svzerod.Solver:
    settings = content[schema.SETTINGS] | {
        schema.CYCLE_COUNT: REFERENCE_CYCLE_COUNT,
        "use_cycle_to_cycle_error": False,
        "output_all_cycles": False,
        "output_interval": 1,
    }
    solver = svzerod.Solver(content | {schema.SETTINGS: settings})
    solver.run()
    return solver


def get_waveform(solver: svzerod.Solver, block: schema.Block, quantity: str) -> np.ndarray:
    """Return the last cycle at `block`, including both of its end points."""
    if quantity == "pressure":
        return solver.get_single_result(f"pressure:{block.pressure_node}")
    return np.asarray(sum(solver.get_single_result(f"flow:{node}") for node in block.flow_nodes))


def list_block_sets(blocks: dict[str, schema.Block]) -> list[list[str]]:
    """List all blocks together and some alone, since the outputs decide when a run converges."""
    conditions = [name for name, block in blocks.items() if block.section == schema.CONDITIONS]
    single_blocks = conditions[:MAX_SINGLE_BLOCKS] or list(blocks)[:1]
    return [list(blocks), *([name] for name in single_blocks)]


def compute_error(row: dict[str, str]) -> float:
    """Return the largest difference in any waveform of a model, relative to the waveform's peak."""
    content = json.loads(Path(row["path"]).read_text())
    blocks = schema.SolverModel.parse(content).blocks

    # `Network` runs first, so that an invalid model fails with its error and not the solver's.
    waveforms = []
    for names in list_block_sets(blocks):
        outputs = {
            f"{name}.{quantity}": (blocks[name], quantity)
            for name in names
            for quantity in QUANTITIES
        }
        with warnings.catch_warnings(action="ignore"):
            result = bc.flow.Network(content, list(outputs)).function({})
        waveforms += [(*location, result[output]) for output, location in outputs.items()]

    solver = run_reference(content)
    errors = []
    for block, quantity, actual in waveforms:
        expected = get_waveform(solver, block, quantity)
        errors.append(abs(actual - expected[:-1]).max() / max(abs(expected).max(), MIN_PEAK))
    return float(np.max(errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    paths = [path for path in sorted(directory.rglob("*.json")) if "results" not in path.parts]
    x = pd.DataFrame({"path": map(str, paths)}, index=[path.stem for path in paths])
    with warnings.catch_warnings(action="ignore"):
        errors: pd.DataFrame = bc.run(compute_error, x, workers=-1, timeout=TIMEOUT)
    print_frame("Model", (100 * errors.dropna()).set_axis(["Largest difference, %"], axis=1))
    print(*errors.attrs["failures"], sep="\n")


if __name__ == "__main__":
    main()
