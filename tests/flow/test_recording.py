"""Files that a restart appended to, or whose steps are uneven or out of order."""

import numpy as np
import pytest

import bayes_cardio as bc
from bayes_cardio.flow.vessel.runs import join_runs
from benchmarks import vessel_networks as networks
from tests.assertions import expect_error, expect_warnings, get_finding

IDS = "1\t2\t3"
RESISTANCES = [20.0, 60.0, 150.0]
INERTANCES = [1.0, 3.0, 8.0]


@pytest.fixture(scope="module")
def run():
    model = networks.vary_outlets(
        networks.create_random_tree(2, seed=3), np.random.default_rng(0), spread=1
    )
    for vessel, resistance, inertance in zip(
        model["vessels"], RESISTANCES, INERTANCES, strict=True
    ):
        vessel["zero_d_element_values"] = {"R_poiseuille": resistance, "L": inertance}
    return networks.solve_network(model, cycles=4, steps=200)


@pytest.fixture
def run_writer(tmp_path):
    def write_files(run, header, clock=(), clock_format=(), value_format="%.4E"):
        for name in ("pressure", "flow"):
            formats = [*clock_format, *[value_format] * run.sizes["face"]]
            values = np.column_stack([*clock, run[name]])
            np.savetxt(tmp_path / name, values, formats, "\t", header=header, comments="")
        return tmp_path / "pressure", tmp_path / "flow"

    return write_files


def list_dropped_lines(findings):
    return [(finding.values["first_line"], finding.values["last_line"]) for finding in findings]


def get_used_steps(findings):
    values = get_finding(findings, "uneven_steps").values
    return values["first_step"], values["last_step"], values["interval"]


def assert_matches_model(vessel, tolerance):
    for name, expected in (("resistance", RESISTANCES), ("inertance", INERTANCES)):
        np.testing.assert_allclose(np.sort(vessel.branches[name]), expected, rtol=tolerance)


@pytest.mark.parametrize(
    "rows",
    [
        np.r_[:437, 400:801],
        np.r_[:441, 440:801],
        np.r_[:650, 300:801],
        np.r_[:333, :801],
        np.r_[:801, :801],
        np.r_[:230, 200:470, 400:801],
        np.r_[:700, 400:601],
    ],
    ids=["once", "one row", "over a cycle", "rerun", "run twice", "two restarts", "ends earlier"],
)
def test_read_drops_steps_repeated_by_restart(run, run_writer, rows):
    with expect_warnings("restart_detected"):
        actual = bc.flow.read(*run_writer(run.isel(step=rows), IDS))
    expected = run.isel(step=slice(rows[-1] + 1))
    for name in ("pressure", "flow"):
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4)


def test_condense_recovers_vessel_when_restart_differs_in_last_digit(run, run_writer):
    spliced = run.isel(step=np.r_[:437, 400:801])
    spliced *= np.where(np.arange(838) < 437, 1, 1.00005)[:, None]
    with expect_warnings("restart_detected") as findings:
        vessel = bc.flow.condense(run_writer(spliced, IDS), time_step=0.0045)
    assert list_dropped_lines(findings) == [(402, 438)]
    assert_matches_model(vessel, 0.02)


def test_read_rejects_restart_without_repeated_row(run, run_writer):
    spliced = run.isel(step=np.r_[:437, 420:801])
    spliced["pressure"][437:] *= 1.3
    with expect_error("line 439"):
        bc.flow.read(*run_writer(spliced, IDS))


@pytest.mark.parametrize("stride", [1, 8])
@pytest.mark.parametrize("cycle_count", [2, 5])
def test_read_keeps_exactly_periodic_cycles(run, run_writer, stride, cycle_count):
    rows = np.tile(np.roll(np.arange(600, 800, stride), -24 // stride), cycle_count)
    assert bc.flow.read(*run_writer(run.isel(step=rows), IDS)).sizes["step"] == len(rows)


def test_read_drops_repeated_steps_of_real_run(shared, tmp_path):
    for name in ("Pgeneral", "Qgeneral"):
        lines = (shared / "aorta" / name).read_text().splitlines(keepends=True)
        (tmp_path / name).write_text("".join(lines[:538] + lines[501:]))
    with expect_warnings("restart_detected") as findings:
        actual = bc.flow.read(tmp_path / "Pgeneral", tmp_path / "Qgeneral")
    assert list_dropped_lines(findings) == [(502, 538)]
    expected = np.loadtxt(shared / "aorta" / "Qgeneral", skiprows=1)
    np.testing.assert_array_equal(actual["flow"], expected)


@pytest.mark.parametrize(
    "superseded_steps", [np.r_[1:801], np.r_[1:801, 501:751]], ids=["one restart", "two restarts"]
)
def test_read_ends_numbered_run_at_last_restart(run, run_writer, superseded_steps):
    steps = np.r_[superseded_steps, 401:601]
    spliced = run.isel(step=steps)
    spliced["pressure"][len(superseded_steps) :] += 1000
    header = "face areas: 1 1 1\nstep\ttime\troot\ta\tb"
    actual = bc.flow.read(*run_writer(spliced, header, [steps, spliced["time"]], ["%d", "%.6e"]))
    assert actual["solver_step"].values.tolist() == list(range(1, 601))
    expected = spliced["pressure"][np.r_[:400, -200:0]]
    np.testing.assert_allclose(actual["pressure"], expected, rtol=1e-4)


def write_all_results(run_writer, run, steps):
    order = np.argsort([f"{step:05d}" for step in steps])
    return run_writer(run.isel(step=order), "step\troot\ta\tb", [steps[order]], ["%05d"], "%.6f")


def test_read_reorders_steps_sorted_as_text(run, run_writer):
    steps = 90_000 + 25 * np.arange(801)
    paths = write_all_results(run_writer, run, steps)
    actual = bc.flow.read(*paths)
    np.testing.assert_array_equal(actual["solver_step"], steps)
    np.testing.assert_allclose(actual["flow"], run["flow"], atol=1e-6)
    assert_matches_model(bc.flow.condense(paths, time_step=0.0045), 1e-3)


@pytest.mark.parametrize(
    ("rows", "expected_steps"),
    [
        (np.r_[:400:4, 400:801], (4000, 8000, 10)),
        (np.r_[:500, 530:801], (0, 4990, 10)),
    ],
    ids=["finer at the end", "a gap"],
)
def test_condense_recovers_vessel_when_save_interval_changes(run, run_writer, rows, expected_steps):
    paths = write_all_results(run_writer, run.isel(step=rows), 10 * rows)
    assert bc.flow.read(*paths).sizes["step"] == len(rows)
    with expect_warnings("uneven_steps") as findings:
        assert_matches_model(bc.flow.condense(paths, time_step=0.0045), 1e-3)
    assert get_used_steps(findings) == expected_steps


def test_join_runs_applies_time_step_to_shortest_interval(run, run_writer):
    rows = np.r_[:700:2, 700:801]
    actual = bc.flow.read(*write_all_results(run_writer, run.isel(step=rows), 10 * rows))
    with expect_warnings("uneven_steps") as findings:
        joined = join_runs([actual], None, 0.0045)
    assert get_used_steps(findings) == (0, 8000, 20)
    np.testing.assert_allclose(joined.time_steps, [0.009])
    np.testing.assert_allclose(joined.flow, run["flow"][::2], atol=1e-6)


def test_condense_rejects_common_time_step_for_different_intervals(run, run_writer):
    runs = [
        bc.flow.read(
            *write_all_results(run_writer, run.thin(step=stride), np.arange(0, 801, stride))
        )
        for stride in (1, 2)
    ]
    with expect_error("time", "interval"):
        bc.flow.condense(runs, time_step=0.0045)
