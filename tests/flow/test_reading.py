"""Sign conventions, walls, and the notes about them."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayes_cardio as bc
from bayes_cardio.findings import record_findings
from bayes_cardio.flow.reading import parse_notes
from tests.assertions import expect_error, expect_warnings, get_codes, get_finding

PHASE = np.linspace(0, 4 * np.pi, 80, endpoint=False)
LEFT = 30 + 40 * np.sin(PHASE) + 9 * np.sin(2 * PHASE)
RIGHT = 20 + 25 * np.sin(PHASE - 0.4)
TOTAL = LEFT + RIGHT
SHARE = 0.35 + 0.05 * np.cos(PHASE)
WALL_FLOW = 20 * np.cos(PHASE)  # of a moving wall
BIFURCATION = np.column_stack([-TOTAL, LEFT, RIGHT])
FONTAN = np.column_stack([-SHARE * TOTAL, (SHARE - 1) * TOTAL, LEFT, RIGHT])


@pytest.fixture
def table_writer(tmp_path):
    def write_table(faces, outward, signs=1, resistance=10):
        """Write a run in which each face is joined to one junction by a resistance."""
        pressure = 1e5 + 1e4 * np.sin(PHASE)[:, None] - resistance * outward
        columns = [f"{kind}_{face}" for kind in "PQ" for face in faces]
        values = np.hstack([pressure, outward * signs])
        pd.DataFrame(values, columns=columns).to_csv(tmp_path / "run.csv", index=False)
        return tmp_path / "run.csv"

    return write_table


@pytest.mark.parametrize(
    ("name", "signs"),
    [("internal-iliac", [1, 1, 1]), ("two-inlets", [-1, -1, 1, 1]), ("lateral-wall", [-1, 1, 1])],
)
def test_read_balances_all_faces_despite_misleading_names(shared, name, signs):
    path = shared / "faults" / f"{name}.csv"
    flow = bc.flow.read(path)["flow"]
    np.testing.assert_allclose(flow, pd.read_csv(path).filter(regex="^Q_") * signs)
    np.testing.assert_allclose(flow.sum("face"), 0, atol=1e-9)


@pytest.mark.parametrize("signs", [[1, 1, 1], [-1, 1, 1], [-1, -1, -1], [1, -1, 1]])
@pytest.mark.parametrize("name", ["in_iliac", "lateral_wall", "wall"])
def test_read_ignores_anatomical_names(table_writer, signs, name):
    run = bc.flow.read(table_writer(["aorta", "ex_iliac", name], BIFURCATION, signs))
    np.testing.assert_allclose(run["flow"], BIFURCATION)


@pytest.mark.parametrize("faces", [["aorta", "a", "inflow_graft"], ["lv_outflow", "a", "b"]])
def test_read_changes_no_sign_for_name_that_contradicts_data(table_writer, faces):
    np.testing.assert_allclose(bc.flow.read(table_writer(faces, BIFURCATION))["flow"], BIFURCATION)
    downstream = table_writer(faces, BIFURCATION, [-1, 1, 1])
    with expect_error("inlets", *faces):
        bc.flow.read(downstream)
    np.testing.assert_allclose(bc.flow.read(downstream, inlets=faces[:1])["flow"], BIFURCATION)


@pytest.mark.parametrize("signs", [1, -1, [-1, -1, 1, 1], [1, 1, -1, -1]])
@pytest.mark.parametrize(
    ("first_face", "inlets"), [("svc", None), ("inlet", None), ("svc", ["svc"])]
)
def test_read_finds_second_inlet_by_mass_conservation(table_writer, signs, first_face, inlets):
    run = bc.flow.read(
        table_writer([first_face, "ivc", "lpa", "rpa"], FONTAN, signs), inlets=inlets
    )
    np.testing.assert_allclose(run["flow"], FONTAN)


@pytest.mark.parametrize(
    ("faces", "outward", "signs", "resistance"),
    [
        ("ab", np.column_stack([-LEFT, LEFT]), [-1, 1], 10),
        ("abc", np.column_stack([-TOTAL - WALL_FLOW, LEFT, RIGHT]), [-1, 1, 1], 10),
        ("abc", BIFURCATION, 1, -10),
        (["inlet", "b"], BIFURCATION[:, :2], [-1, 1], 10),
    ],
    ids=["pipe or two outlets", "moving walls", "pressure recovers", "a face is missing"],
)
def test_read_requires_inlets_for_ambiguous_signs(table_writer, faces, outward, signs, resistance):
    path = table_writer(faces, outward, signs, resistance)
    with expect_error("inlets", ", ".join(faces)):
        bc.flow.read(path)
    np.testing.assert_allclose(bc.flow.read(path, inlets=[faces[0]])["flow"], outward)


def test_condense_reads_table_with_specified_inlet(table_writer):
    path = table_writer("ab", np.column_stack([-LEFT, LEFT]), [-1, 1])
    resistance = bc.flow.condense(path, inlet="a").branches["resistance"]
    assert resistance.item() == pytest.approx(20, rel=1e-3)


def test_read_rejects_inconsistent_inlets(table_writer):
    with expect_error("inlets", "svc", "lpa", "balance"):
        bc.flow.read(table_writer(["svc", "ivc", "lpa", "rpa"], FONTAN), inlets=["svc", "lpa"])


@pytest.mark.parametrize(
    "wall", [WALL_FLOW, 1e-5 * TOTAL, 0 * TOTAL], ids=["moves", "leaks", "rigid"]
)
def test_read_excludes_wall(table_writer, wall):
    outward = np.column_stack([-TOTAL - wall, LEFT, RIGHT, wall])
    run = bc.flow.read(table_writer(["root", "a", "b", "wall_aorta"], outward))
    np.testing.assert_allclose(run["flow"], outward[:, :3])
    assert get_finding(parse_notes(run), "walls_excluded").values == {"faces": "wall_aorta"}


@pytest.mark.parametrize(
    ("outward", "signs", "expected"),
    [
        (BIFURCATION, 1, {}),
        (BIFURCATION, [-1, 1, 1], {"signs_reversed": {"faces": "a"}}),
        (BIFURCATION, -1, {"all_signs_reversed": {}}),
        (np.column_stack([LEFT, RIGHT, 4 * TOTAL]), 1, {"signs_assumed_outward": {}}),
    ],
)
def test_read_notes_sign_changes(table_writer, outward, signs, expected):
    run = bc.flow.read(table_writer("abc", outward, signs))
    assert {note.code: note.values for note in parse_notes(run)} == expected


def test_parse_notes_recognises_saved_notes():
    notes = [
        "Left out as walls: rim, stent.",
        "The flows do not balance, so they are taken as positive outward.",
        "Changed the sign of the flow at inlet, to be positive outward.",
        "Changed the sign of the flow at every face: the flows balance as written, but would then "
        "run from low to high pressure. To keep their signs, name the inlets, or give the model.",
    ]
    codes = get_codes(parse_notes(xr.Dataset(attrs={"notes": "\n".join(notes)})))
    assert codes == [
        "walls_excluded",
        "signs_assumed_outward",
        "signs_reversed",
        "all_signs_reversed",
    ]


def test_condense_reports_notes_with_source(table_writer):
    run = bc.flow.read(table_writer("abc", BIFURCATION, -1))
    run.attrs["notes"] += "\nSegmented at {0.5} mm."
    with record_findings() as findings, expect_warnings("all_signs_reversed"):
        bc.flow.condense(run)
    assert get_codes(findings) == ["all_signs_reversed", "message"]
    assert all("run.csv" in str(finding) for finding in findings)
    assert "Segmented at {0.5} mm." in str(findings[1])


@pytest.mark.parametrize("name", ["0003_0001", "0080_0001", "0107_1001", "0119_0001", "0158_0001"])
def test_read_converts_real_anatomies_from_each_convention(shared, tmp_path, name):
    original = pd.read_csv(shared / "anatomies" / f"{name}.csv")
    outward = original.filter(regex="^Q_")
    for signs in (1, -1, np.sign(outward.mean())):
        original.assign(**(outward * signs)).to_csv(tmp_path / "run.csv", index=False)
        np.testing.assert_allclose(bc.flow.read(tmp_path / "run.csv")["flow"], outward)
