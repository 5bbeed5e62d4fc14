"""Which rows of a table are the header, the runs and summary statistics."""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bayes_cardio import tables
from bayes_cardio.tables import layout
from tests.assertions import expect_error

FIXTURES = Path(__file__).parents[1] / "fixtures" / "tables"
RUNS = pd.read_csv(FIXTURES / "run-number.csv", index_col="run")
NAMED_RUNS = RUNS.rename(index="r{}".format)


def format_rows(frame, **options):
    return frame.round(4).to_csv(header=False, **options)


def compute_statistics(labels, runs=RUNS):
    return runs.agg(list(labels.values())).set_axis(list(labels))


def assert_runs_equal(table, runs):
    pd.testing.assert_frame_equal(
        tables.numbers(table).reset_index(drop=True), runs.reset_index(drop=True).astype(float)
    )


SUMMARIES = {
    "mean and SD": compute_statistics({"Mean": "mean", "SD": "std"}),
    "spelled out": compute_statistics({"Median": "median", "Std. dev.": "std", "Std error": "sem"}),
    "extremes": compute_statistics({"Min": "min", "Max": "max"}),
    "count": compute_statistics({"N": "count"}),
    "qualified": compute_statistics(
        {"Average (all runs)": "mean", "Variance:": "var", "Skew": "skew"}
    ),
    "describe": RUNS.describe(percentiles=[0.05, 0.5, 0.95]),
    "German": compute_statistics({"Mittelwert": "mean", "Standardabweichung": "std"}),
    "blank labels": compute_statistics({"": "mean", " ": "std"}),
}


@pytest.mark.parametrize("summary", SUMMARIES.values(), ids=SUMMARIES)
@pytest.mark.parametrize("runs", [RUNS, NAMED_RUNS], ids=["numbered", "named"])
@pytest.mark.parametrize("position", ["below", "under the header"])
def test_read_skips_summary_rows(read_text, summary, runs, position):
    header, body = runs.to_csv().split("\n", 1)
    parts = [body, format_rows(summary)] if position == "below" else [format_rows(summary), body]
    table = read_text("\n".join([header, *parts]))
    assert_runs_equal(table, RUNS)
    assert table["run"].tolist() == runs.index.tolist()


def test_read_skips_summaries_above_header(read_text):
    assert_runs_equal(
        read_text(format_rows(SUMMARIES["mean and SD"]) + "\n" + NAMED_RUNS.to_csv()), RUNS
    )


@pytest.mark.parametrize(
    "statistic_names", [["mean"], ["sum"], ["mean", "std"], ["min", "max", "std"]]
)
def test_read_skips_unlabelled_summaries(read_text, statistic_names):
    assert_runs_equal(
        read_text(RUNS.to_csv(index=False) + format_rows(RUNS.agg(statistic_names), index=False)),
        RUNS,
    )


def test_read_skips_group_summaries(read_text):
    groups = [NAMED_RUNS[:20], NAMED_RUNS[20:]]
    body = "".join(
        format_rows(group) + format_rows(compute_statistics({"Mean": "mean", "Max": "max"}, group))
        for group in groups
    )
    assert_runs_equal(read_text("run,radius,flow,visc,dp\n" + body), RUNS)


def test_read_skips_rounded_and_partial_summaries(read_text):
    assert_runs_equal(
        read_text(NAMED_RUNS.to_csv() + "Mean ± SD,1 ± 0.1,80 ± 12,1 ± 0.3,125 ± 37\n"), RUNS
    )
    assert_runs_equal(read_text(NAMED_RUNS.to_csv() + "Mean,,,,130\nSD,,,,40\n"), RUNS)
    assert_runs_equal(read_text(NAMED_RUNS.to_csv() + "N,64\n"), RUNS)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (NAMED_RUNS.to_csv().replace("r1,", "SD,9,9,9,9\nr1,"), 2),
        (NAMED_RUNS.to_csv() + format_rows(SUMMARIES["mean and SD"]) + "Geomean,1,79,1,120\n", 68),
    ],
    ids=["not the SD", "unknown statistic"],
)
def test_read_rejects_ambiguous_summary_row(read_text, text, line):
    with expect_error(f"line {line}", "summary"):
        read_text(text)


@pytest.mark.parametrize(
    "text",
    [
        "case,gKr\nmin,0.5\nmean,1\nmax,1.5\n",
        "case,gKr\nlow,0.5\nmean,1\nhigh,1.5\n",
        "case,gKr\nmean,1\nlowest,0.4\nlow,0.7\nhigh,1.3\nhighest,1.6\n",
        "block,gKr\ncontrol,1\nfull,0\n25%,0.75\n50%,0.5\n75%,0.25\n",
        "strain,y\nWistar,1\nSD,2\nWistar,3\nSD,4\nWistar,5\nSD,2\n",
        "smoker,y\nY,1\nY,2\nY,4\nN,3\nN,3\n",
        NAMED_RUNS.to_csv() + "max,1.2,100,1.5,60\n",
        pd.DataFrame([*product([0.51, 1.53], repeat=4), [1.02] * 4], columns=[*"abcd"]).to_csv(),
        pd.DataFrame(product([1.01, 2.02, 7.07], repeat=3), columns=[*"abc"]).to_csv(),
        pd.DataFrame([*(1 + np.eye(12)), *(1 - np.eye(12) / 2), [1] * 12]).add_prefix("g").to_csv(),
        pd.DataFrame(np.sin(np.outer(range(999), np.arange(1, 21) / 9))).add_prefix("q").to_csv(),
    ],
    ids=range(11),
)
def test_read_retains_runs_that_resemble_summaries(read_text, text):
    assert len(read_text(text)) == text.count("\n") - 1


def test_read_retains_first_row_without_header():
    expected = np.add.outer([0, 1, 2, 3], [1.5, 10.5, 3.25]) + np.outer([0, 9, 18, 27], [0, 1, 0])
    np.testing.assert_array_equal(tables.numbers(tables.read(FIXTURES / "no-header.csv")), expected)


@pytest.mark.parametrize(
    ("text", "first_cell"),
    [
        ("r0,1,20,300\nr1,2,30,400\n", "r0"),
        ("control,1,0.5\nblocked,0,0.5\n", "control"),
        ("ann,1,20,300\nbo,2,30,400\n", "ann"),
        ("tissue;1,5;20\nnative;2,5;30\ntissue;3,5;10\n", "tissue"),
        ("drug,0,50,100\ncontrol,-80,0,-70\nblocked,-81,5,-60\n", "control"),
        (",0.5,50,100\nann,-80,0,-70\nbo,-81,5,-60\n", "ann"),
        ("Run ID,3,1,2\na,1,2,3\nb,2,3,1\n", "a"),
    ],
)
def test_read_distinguishes_numeric_header_from_run(read_text, text, first_cell):
    assert read_text(text).iloc[0, 0] == first_cell


def test_read_rejects_ambiguous_header(read_text):
    with expect_error("'dose'", "header"):
        read_text("dose,1,100\nann,1,2\nbo,2,3\n")


@pytest.mark.parametrize("body", ["A,1x\nB,2x\n", "A,2x\nB,1\nC,3\n", "r0,failed\nr1,1\nr2,2\n"])
def test_read_does_not_take_mistyped_row_as_header(read_text, body):
    with expect_error("line 2", "'gKr'"):
        tables.numbers(read_text("cell,gKr\n" + body))


@pytest.mark.parametrize("count", [3, 4, 25])
def test_compute_statistics_matches_numpy(count):
    x = np.random.default_rng(count).normal(5, 2, count)
    spreads = [stats.sem(x), x.std(ddof=1), x.std(), x.var(ddof=1), x.var()]
    quantiles = np.quantile(x, [0.5, 0.25, 0.75, 0, 1])
    expected = [*spreads, x.mean(), x.sum(), *quantiles, np.ptp(x), count]
    actual = [value for _, value in layout._compute_statistics(x)]
    np.testing.assert_allclose(actual, expected, rtol=1e-14)
