"""Each file format, and the errors of files that are damaged or do not form a pair."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import svzerod

import bayes_cardio as bc
from tests.assertions import expect_error, expect_warnings

STEP_COUNT = 12
PULSE = 2 + np.sin(np.arange(STEP_COUNT))
FACES = ["root", "left", "right"]
FLOW = (PULSE[:, None] * [-10, 7, 3]).round(2)
PRESSURE = (9000 + PULSE[:, None] * [300, 200, 100]).round(1)
TIME = np.arange(1, STEP_COUNT + 1) / 100


def format_rows(values, template="{:13.4E}", end="\n"):
    return "".join("".join(map(template.format, row)) + end for row in values)


def insert_wall(values):
    return np.insert(values, 1, 0 if values[0, 0] < 0 else 9100, axis=1)


def format_general(values):
    return "    7    2   11\n" + format_rows(values)


def format_hist(values):
    return f"   {len(values)}\n" + format_rows(values)


def format_wrapped_hist(values):
    return f"   {len(values)}\n" + "".join(format_rows([row[:2], row[2:]]) for row in values)


def format_svfsi(values):
    return "root rim left right\n4.1 90.2 1.5 0.7\n\n" + format_rows(insert_wall(values)).replace(
        "E+0", "E+"
    )


def format_svmultiphysics(values):
    table = np.column_stack([TIME, insert_wall(values)])
    steps = [f" {step} {format_rows([row])}" for step, row in enumerate(table, start=1)]
    superseded = [f" {step} {format_rows([table[0]])}" for step in (6, 7)]
    header = "# results\n# face areas: [list]\n#   \nface areas:  4.1 90.2 1.5 0.7\n"
    return (
        header + "step   time  root rim left right \n" + "".join(steps[:5] + superseded + steps[5:])
    )


def format_all_results(values):
    body = (f"{10 * step:05d}\t" + format_rows([row], "{}\t") for step, row in enumerate(values))
    return "step\troot\tleft\tright\t\n" + "".join(body)


@pytest.fixture
def file_writer(tmp_path, monkeypatch):
    # Paths are relative, so that a name expected in an error cannot match the directory's.
    monkeypatch.chdir(tmp_path)

    def write_texts(**texts):
        for name, text in texts.items():
            Path(name).write_text(text)
        return [Path(name) for name in texts]

    return write_texts


def assert_equals_sample(run, faces=FACES, step_count=STEP_COUNT):
    assert run["face"].to_numpy().tolist() == faces
    np.testing.assert_array_equal(run["pressure"], PRESSURE[:step_count])
    np.testing.assert_array_equal(run["flow"], FLOW[:step_count])


@pytest.mark.parametrize(
    ("format_file", "faces"),
    [
        (format_general, ["7", "2", "11"]),
        (format_hist, ["1", "2", "3"]),
        (format_wrapped_hist, ["1", "2", "3"]),
        (format_svfsi, FACES),
        (format_svmultiphysics, FACES),
        (format_all_results, FACES),
    ],
)
@pytest.mark.parametrize(
    "convert_text", [str, lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n")]
)
def test_read_parses_each_pair_format(file_writer, format_file, faces, convert_text):
    run = bc.flow.read(
        *file_writer(
            first=convert_text(format_file(PRESSURE)), second=convert_text(format_file(FLOW))
        )
    )
    assert_equals_sample(run, faces)
    assert ("time" in run.coords) == (format_file is format_svmultiphysics)
    if format_file is format_svmultiphysics:
        np.testing.assert_array_equal(run["time"], TIME)


def test_read_matches_faces_by_id(file_writer):
    flow = "11;7;2\n" + format_rows(FLOW[:, [2, 0, 1]], "{};").replace(".", ",")
    assert_equals_sample(
        bc.flow.read(*file_writer(P=format_general(PRESSURE), Q=flow)), ["7", "2", "11"]
    )


def test_read_parses_fortran_exponent_without_letter(file_writer):
    paths = file_writer(P="3\n1.5\n2.5\n", Q="3\n -0.10000-119\n 0.25000E+01\n")
    assert bc.flow.read(*paths)["flow"].sel(face="3").to_numpy().tolist() == [-1e-120, 2.5]


@pytest.mark.parametrize("signs", [[1, 1, 1], [-1, 1, 1], [-1, -1, -1], [1, -1, -1]])
@pytest.mark.parametrize("faces", [FACES, ["inlet", "a", "b"], ["a", "outlet1", "outlet2"]])
def test_read_converts_each_sign_convention_to_outward(file_writer, signs, faces):
    header = ",".join(f"{kind}_{face}" for kind in "PQ" for face in faces)
    text = header + "\n" + format_rows(np.hstack([PRESSURE, FLOW * signs]), "{},")
    assert_equals_sample(bc.flow.read(*file_writer(table=text)), faces)


@pytest.mark.parametrize(
    ("flows", "inlets", "outward"),
    [
        ({"in": 5, "b": 5}, None, [-5, 5]),  # a pipe
        ({"out_a": 5, "out_b": 5}, None, [5, 5]),
        ({"a": 5, "b": 3, "c": 4}, None, [5, 3, 4]),  # outlets only
        ({"a": -5, "b": -3, "c": 8}, None, [-5, -3, 8]),  # a confluence
        ({"a": 5, "b": 3, "c": 8}, None, [-5, -3, 8]),
        ({"a": 5, "b": 3, "c": 6, "d": 2}, ["a", "b"], [-5, -3, 6, 2]),
    ],
)
def test_read_finds_inlets_of_other_topologies(tmp_path, flows, inlets, outward):
    table = {f"Q_{face}": flow * PULSE for face, flow in flows.items()}
    table |= {f"P_{face}": 100 - 5 * i + PULSE for i, face in enumerate(flows)}
    pd.DataFrame(table).to_csv(tmp_path / "t.csv")
    run = bc.flow.read(tmp_path / "t.csv", inlets=inlets)
    np.testing.assert_allclose(run["flow"], PULSE[:, None] * outward)


@pytest.mark.parametrize(
    "spelling",
    [("pressure:{}", "flow:{}"), ("{} Pressure (mmHg)", "{} Flow [mL/s]"), ("p_{}", "q_{}")],
)
def test_read_accepts_column_spellings(tmp_path, spelling):
    names = [template.format(face) for template in spelling for face in FACES]
    table = pd.DataFrame(np.hstack([PRESSURE, FLOW]), columns=names)
    table.assign(**{"Time (s)": TIME, "phase": "x"}).to_excel(tmp_path / "t.xlsx", index=False)
    run = bc.flow.read(tmp_path / "t.xlsx")
    assert_equals_sample(run)
    np.testing.assert_array_equal(run["time"], TIME)


@pytest.mark.parametrize(
    ("missing_length", "codes"),
    [
        (3, ["truncated_last_line", "unpaired_last_step"]),
        (6, ["truncated_last_line", "unpaired_last_step"]),
        (20, ["truncated_last_line", "unpaired_last_step"]),
        (40, ["unpaired_last_step"]),
    ],
)
def test_read_drops_only_last_step_of_killed_run(file_writer, missing_length, codes):
    paths = file_writer(P=format_general(PRESSURE), Q=format_general(FLOW)[:-missing_length])
    with expect_warnings(*codes) as findings:
        assert_equals_sample(bc.flow.read(*paths), ["7", "2", "11"], STEP_COUNT - 1)
    assert {finding.values["line"] for finding in findings} == {13}


def replace_line(text, number, line):
    lines = text.splitlines()
    lines[number - 1] = line
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("flow", "names"),
    [
        ("", ["Qgeneral", "empty"]),
        ("7 2 11\n", ["Qgeneral", "header"]),
        (replace_line(format_general(FLOW), 5, "1 NaN 3"), ["Qgeneral", "line 5", "'2'", "NaN"]),
        (
            replace_line(format_general(FLOW), 13, "1 2 Infinity"),
            ["Qgeneral", "line 13", "'11'", "finite"],
        ),
        (replace_line(format_general(FLOW), 5, "1 ***** 3"), ["Qgeneral", "line 5", "'*****'"]),
        (replace_line(format_general(FLOW), 5, "1 2"), ["Qgeneral", "line 5", 2, 3]),
        (replace_line(format_general(FLOW), 1, "7 2 12"), ["Pgeneral", "Qgeneral", 11, 12]),
        (format_rows(FLOW), ["Qgeneral", "line 1", "surface"]),
        (format_general(FLOW[:8]), ["Pgeneral", "line 10", 12, 8]),
        (format_general(PRESSURE), ["Pgeneral", "equal"]),
    ],
)
def test_read_rejects_invalid_pair(file_writer, flow, names):
    with expect_error(*names):
        bc.flow.read(*file_writer(Pgeneral=format_general(PRESSURE), Qgeneral=flow))


@pytest.mark.parametrize(
    "names",
    [
        ("QGeneral", "PGeneral"),
        ("Q_svZeroD", "P_svZeroD"),
        ("QHistRCR.dat.100", "PHistRCR.dat.100"),
        ("FlowHist.dat", "PressHist.dat"),
        ("B_NS_Velocity_flux.txt", "B_NS_Pressure_average.txt"),
        ("all_results-flows.txt", "all_results-pressures.txt"),
        ("Qgeneral", "Qgeneral"),
    ],
)
def test_read_rejects_swapped_files(names):
    with expect_error(*names, "swapped"):
        bc.flow.read(*names)


@pytest.mark.parametrize(
    ("texts", "names"),
    [
        ({"Pgeneral": format_general(PRESSURE)}, ["Pgeneral", "P_inlet", "Q_inlet"]),
        ({"P_svZeroD": "0\n1\n5.5\n6.5\n", "Q_svZeroD": "0\n1\n1.5\n2.5\n"}, ["P_svZeroD", "B_NS"]),
        (
            {"PHist": "12\n" + format_rows(PRESSURE[:8]), "QHist": format_hist(FLOW)},
            ["PHist", "line 1", 12, 24],
        ),
        ({"t": "P_a,P_b,Q_a\n1,2,3\n"}, ["flow", "'b'"]),
        ({"t": "time,P,Q\n0,5,1\n1,6,2\n0,7,3\n"}, ["line 4", "'time'"]),
        ({"t": "name,time,y\nflow:a:b,0,1\nflow:a:b,0,2\n"}, ["line 3", "name", "time"]),
        ({"t": "2 flow:a:b pressure:a:b\n0 1 2\n"}, ["a, b", "JSON"]),
        (
            {"t": "4 flow:coupling:R1 pressure:coupling:R1 flow:b:R2 pressure:b:R2\n0 1 2 3 4\n"},
            ["coupling", "R1", "R2", "JSON"],
        ),
        ({"t": "P_a (mmHg),P_b (kPa),Q_a,Q_b\n90,11,-3,3\n"}, ["P_a (mmHg)", "P_b (kPa)"]),
        ({"P": "step,a\n1,5\n3,6\n2,7\n", "Q": "step,a\n1,2\n3,2\n2,1\n"}, ["line 4", "'step'"]),
        ({"P": "step,a\n1,5\n2,6\n", "Q": "step,a\n1,2\n3,2\n"}, ["P", "Q", "line 3"]),
        ({"t": "P,Q\n5,1\n", "m.json": "{"}, ["m.json", "JSON"]),
    ],
)
def test_read_rejects_invalid_file(file_writer, texts, names):
    with expect_error(*names):
        bc.flow.read(*file_writer(**texts))


def test_read_marks_prescribed_flow_and_detects_missing_row(file_writer):
    pressure = np.column_stack([FLOW[:, 0], PRESSURE[:, 1:]])
    run = bc.flow.read(*file_writer(P=format_general(pressure), Q=format_general(FLOW)))
    assert run["prescribed"].to_numpy().tolist() == [True, False, False]
    shifted = format_general(np.vstack([FLOW[:10], FLOW[11], FLOW[0]]))
    with expect_error("line 12", "prescribed"):
        bc.flow.read(*file_writer(P=format_general(pressure), Q=shifted))


def test_read_selects_3d_faces_and_run_of_coupling_data(file_writer):
    nodes = ["heart:in_coupling", "left_coupling:RCR", "vein:heart"]
    names = " ".join(f"{kind}:{node}" for node in nodes for kind in ("flow", "pressure"))
    header = f"7 {names} pressure_c:RCR \n"
    text = f"{header}0 1 2 3 4 5 6 7\n{header}0 10 90 9 80 1 1 1\n0.5 20 95 19 85 1 1 1\n"
    (path,) = file_writer(svZeroD_data=text)
    with expect_warnings("multiple_runs_in_file") as findings:
        run = bc.flow.read(path)
    assert findings[0].values == {"path": "svZeroD_data", "run_count": 2, "line": 3}
    assert run["face"].to_numpy().tolist() == ["in_coupling", "left_coupling"]
    assert run["flow"].to_numpy().tolist() == [[-10, 9], [-20, 19]]
    assert run["time"].to_numpy().tolist() == [0, 0.5]
    assert bc.flow.read(path, run=0)["pressure"].to_numpy().tolist() == [[2, 4]]


def test_read_parses_real_aorta(shared):
    paths = shared / "aorta" / "Pgeneral", shared / "aorta" / "Qgeneral"
    run = bc.flow.read(*paths)
    np.testing.assert_array_equal(run["pressure"], np.loadtxt(paths[0], skiprows=1))
    np.testing.assert_array_equal(run["flow"], np.loadtxt(paths[1], skiprows=1))
    assert run["face"][run["prescribed"]].to_numpy().tolist() == ["8"]


def test_read_parses_real_five_face_table(shared):
    path = shared / "aorta-five-faces" / "caps.csv"
    run = bc.flow.read(path)
    expected = np.loadtxt(path, delimiter=",", skiprows=1)
    np.testing.assert_array_equal(run["time"], expected[:, 0])
    np.testing.assert_array_equal(run["pressure"], expected[:, 1:6])
    np.testing.assert_array_equal(run["flow"], expected[:, 6:] * [-1, 1, 1, 1, 1])


@pytest.mark.parametrize("name", ["rcr-history/{}HistRCR.dat.100", "coupled-cylinder/{}_svZeroD"])
def test_read_parses_real_svsolver_files(shared, name):
    paths = [shared / "solver-output" / name.format(letter) for letter in "PQ"]
    run = bc.flow.read(*paths)
    for quantity, path in zip(("pressure", "flow"), paths, strict=True):
        np.testing.assert_array_equal(run[quantity], np.loadtxt(path, skiprows=1, ndmin=2))


@pytest.mark.parametrize(
    ("directory", "header_line"), [("coupled-pipe", 1), ("coupled-cylinder", 293)]
)
def test_read_parses_real_coupling_data(shared, directory, header_line):
    path = shared / "solver-output" / directory / "svZeroD_data"
    run = bc.flow.read(path, run=-1)
    actual = np.column_stack([run["time"], run["flow"], run["pressure"]])
    np.testing.assert_array_equal(actual, np.loadtxt(path, skiprows=header_line)[:, :3])


@pytest.mark.parametrize(("name", "outlet_count"), [("five-outlets", 5), ("ten-outlets", 10)])
def test_read_parses_both_svzerod_layouts(shared, tmp_path, name, outlet_count):
    path = shared / "networks" / f"{name}.json"
    model = json.loads(path.read_text())
    for file_name, is_by_variable in [("vessel.csv", False), ("variable.csv", True)]:
        model["simulation_parameters"] |= {
            "number_of_time_pts_per_cardiac_cycle": 40,
            "output_variable_based": is_by_variable,
        }
        results = svzerod.simulate(model)
        results.to_csv(tmp_path / file_name, index=False)
    run = bc.flow.read(tmp_path / "variable.csv")
    assert run["face"].to_numpy().tolist() == ["INFLOW", *(f"RCR_{i}" for i in range(outlet_count))]
    inflow = results.loc[results["name"].str.startswith("flow:INFLOW"), "y"]
    np.testing.assert_array_equal(run["flow"].sel(face="INFLOW"), -inflow)
    assert (run["flow"][:, 1:].mean("step") > 0).all()
    assert bc.flow.read(tmp_path / "vessel.csv", path).equals(run)
    unlabelled = bc.flow.read(tmp_path / "vessel.csv")
    assert unlabelled.assign_coords(face=run["face"].to_numpy()).equals(run)
