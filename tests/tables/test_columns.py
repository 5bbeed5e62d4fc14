"""Which columns of a table are numbers, categories or row labels."""

from pathlib import Path

import pandas as pd
import pytest

from bayes_cardio import tables
from tests.assertions import expect_error

RUNS = pd.read_csv(Path(__file__).parents[1] / "fixtures/tables/run-number.csv", index_col="run")


@pytest.mark.parametrize(
    "name",
    ["run", "Run #", "run_id", "Cell ID", "CellID", "case", "Sim. No.", "index", "mesh_id", "seed"],
)
@pytest.mark.parametrize("ids", [range(1, 65), range(7000, 6360, -10)], ids=["counts", "gaps"])
def test_numeric_columns_exclude_ids_unless_requested(read_text, name, ids):
    table = read_text(RUNS.assign(**{name: ids}).to_csv(index=False))
    assert tables.numeric_columns(table) == list(RUNS)
    assert tables.numbers(table, [name])[name].tolist() == list(ids)


@pytest.mark.parametrize(
    ("name", "values", "is_label"),
    [
        ("patient", [3, 3, 8, 8], True),
        ("run", [1, 2, "2b", 3], True),
        ("design point", [1, 2, 3, 4], True),
        ("heart rate", [60, 61, 62, 63], False),
        ("stents", [1, 2, 3, 4], False),
        ("step", [0, 1, 2, 3], False),
        ("run", [0, 1, 1, 0], False),
        ("valve_id", [1, 2, 1, 2], False),
        ("ID", [2.5, 3, 3.5, 4], False),
        ("Reynolds number", [100, 200, 300, 400], False),
        ("cells", [1000, 2000, 4000, 8000], False),
    ],
)
def test_label_detection_uses_name_and_values(read_text, name, values, is_label):
    table = read_text(pd.DataFrame({name: values, "y": [0.3, 0.1, 0.7, 0.2]}).to_csv(index=False))
    assert tables.numeric_columns(table) == (["y"] if is_label else [name, "y"])


def test_category_columns_select_repeated_text(read_text):
    columns = {
        "who": [f"r{i}" for i in range(6)],
        "valve": ["mechanical", "tissue", "native"] * 2,
        "model": ["0D", "3D"] * 3,
        "stent": ["none", "bare"] * 3,
        "patient": ["ann", "bo"] * 3,
        "day": ["2024-05-01", "2024-05-02"] * 3,
        "Tag": ["01.05.2024", "02.05.2024"] * 3,
        "mesh": ["a.vtu", "b.vtu"] * 3,
        "notes": ["ok", "rerun"] * 3,
        "log": ["ran again after the crash", "fine"] * 3,
        "solver": ["svFSI"] * 6,
        "dose": ["1x", "0.5x"] * 3,
        "y": [3, 1, 4, 1, 5, 9],
    }
    table = read_text(pd.DataFrame(columns).to_csv(index=False))
    assert tables.category_columns(table) == ["valve", "model", "stent"]
    assert tables.numeric_columns(table) == ["dose", "y"]


@pytest.mark.parametrize(
    "cells",
    [
        ["1x", "2x", "3x"],
        ["x0.5", "x1", "x2"],
        ["3mm", "4mm", "5mm"],
        ["~1", "<0.1", "≥2"],
        ["1/2", "1/4", "3/4"],
        ["1.2±0.1", "1.4±0.1", "1.1±0.2"],
        ["=A1*2", "=A2*2", "=A3*2"],
        ["#REF!", "#REF!", "#REF!"],
        ["failed", "failed", "failed", "1.5", "2.5"],
    ],
    ids=lambda cells: cells[0],
)
def test_numbers_rejects_column_of_quantities(read_text, cells):
    with expect_error("line 2", "'gKr'"):
        tables.numbers(read_text("gNa,gKr\n" + "".join(f"1.5,{cell}\n" for cell in cells)))
