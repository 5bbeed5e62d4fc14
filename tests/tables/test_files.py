import errno
import io
import os

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from bayes_cardio import BayesCardioError, tables
from tests.assertions import expect_error, expect_warnings

CLEAN = "run,radius,drop\nr1,1.5,1234.5\nr2,-0.25,2000\nr3,1e-05,17.125\n"
VALUES = [[1.5, 1234.5], [-0.25, 2000], [1e-05, 17.125]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


EXPORT_STYLES = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "space after commas": CLEAN.replace(",", ", "),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "decimal commas and spaces": GERMAN.replace(";", " "),
    "thousands points": GERMAN.replace("1234", "1.234").replace("2000", "2.000"),
    "thousands spaces": GERMAN.replace("1234", "1\u00a0234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"').replace("2000", '"2,000"'),
    "typographic minus": CLEAN.replace("-0", "−0"),
    "title": "Runs of May, 2024\n\n" + CLEAN,
    "title over spaces": "All my runs\n" + CLEAN.replace(",", " "),
    "export details": "Report,,\nRows,3,\n,,\n" + CLEAN,
    "group names": ",inputs,outputs\n" + CLEAN,
    "units": CLEAN.replace("drop\n", "drop\n-,cm,mmHg\n"),
    "units with a gap": CLEAN.replace("drop\n", "drop\n,cm,mmHg\n"),
    "comments": "# a, b\n" + CLEAN.replace("r2", "# rerun\nr2"),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "totals": CLEAN + "Total,1.25,3251.625\n",
    "repeated header": CLEAN.replace("r3", "run,radius,drop\nr3"),
    "separator hint": "sep=;\n" + GERMAN,
    "code fence": f"```csv\n{CLEAN}```\n",
}


@pytest.mark.parametrize("text", EXPORT_STYLES.values(), ids=EXPORT_STYLES)
def test_read_parses_export_styles(read_text, text):
    table = read_text(text)
    assert list(table) == ["run", "radius", "drop"]
    assert table["run"].tolist() == ["r1", "r2", "r3"]
    assert tables.numbers(table).to_numpy().tolist() == VALUES


@pytest.mark.parametrize(
    ("text", "columns", "values"),
    [
        ("x\n1,5\n2,25\n", ["x"], [[1.5], [2.25]]),
        ("a,b\n1,5\n2,25\n", ["a", "b"], [[1, 5], [2, 25]]),
        ("a;b\n1,500;2\n2,250;3\n", ["a", "b"], [[1.5, 2], [2.25, 3]]),
        ("1,5 200,5\n2,5 300,5\n", ["column_1", "column_2"], [[1.5, 200.5], [2.5, 300.5]]),
        ("# a b\n1 2\n3 4\n", ["a", "b"], [[1, 2], [3, 4]]),
        ("Title\n1.5,2\n3,4\n", ["column_1", "column_2"], [[1.5, 2], [3, 4]]),
        ("a b\n-0.10000-119 1.5D+02\n", ["a", "b"], [[-1e-120, 150]]),
        (",a\n0,1.5\n1,2.5\n", ["a"], [[1.5], [2.5]]),
        ('"","a"\n"1",1.5\n"2",2.5\n', ["a"], [[1.5], [2.5]]),
        ("cell,0,0.5\nc1,-80,20\nc2,-81,21\n", ["0", "0.5"], [[-80, 20], [-81, 21]]),
        ('a,note\n1,"x;\n2"\n2,y;z\n3\n', ["a"], [[1], [2], [3]]),
    ],
)
def test_read_parses_unusual_tables(read_text, text, columns, values):
    numbers = tables.numbers(read_text(text))
    assert list(numbers) == columns
    assert numbers.to_numpy().tolist() == values


@pytest.mark.parametrize("ids", [["001", "010"], ["1_2", "3_4"], ["NA", "Zoë"], ["#1", "#2"]])
def test_read_preserves_label_text(read_text, ids):
    table = read_text(f"id,y\n{ids[0]},1.5\n{ids[1]},2.5\n")
    assert table["id"].tolist() == ids
    assert tables.numeric_columns(table) == ["y"]


def test_read_preserves_large_integers(read_text):
    assert read_text("id,y\n9007199254740993,1\n7,2\n")["id"].tolist() == [9007199254740993, 7]


@pytest.mark.parametrize(
    ("cell", "names"),
    [
        ("failed", ["'failed'"]),
        ("3 mm", ["'3 mm'"]),
        ("", ["missing"]),
        ("NaN", ["NaN"]),
        ("#DIV/0!", ["missing"]),
        ("-Infinity", ["finite"]),
        ('"1,234"', ["1234", "1.234"]),
    ],
)
def test_numbers_reports_invalid_cell_in_selected_column(read_text, cell, names):
    table = read_text("Title\n\n" + CLEAN.replace("-0.25", cell))
    with expect_error("t.csv", "line 5", "'radius'", *names):
        tables.numbers(table)
    assert tables.numbers(table, ["drop"])["drop"].tolist() == [1234.5, 2000, 17.125]


def test_numbers_reports_invalid_cell_beyond_sample(read_text):
    with expect_error("line 502", "'b'"):
        tables.numbers(read_text("a,b\n" + "1,2\n" * 500 + "1,x\n"))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("", ["empty"]),
        ("a,b\n", ["rows"]),
        ("a,a\n1,2\n", ["line 1", "'a'"]),
        (CLEAN.replace("1234", "1,234"), ["line 2", "4 values"]),
        (CLEAN.replace("-0.25,", ""), ["line 3", "2 values"]),
        ("radius pressure drop\n1 2\n3 4\n", ["line 2", "2 values"]),
        ('a,note\n1,"open\n2,b\n', ["line 2", "quot"]),
        ("a;b\n1.234;5\n2.500;6\n", ["line 2", "'a'", "1.234", "1234"]),
        ("a;b\n1.234;5,5\n987;6\n", ["1.234", "1234"]),
    ],
)
def test_read_rejects_malformed_table(read_text, text, names):
    with expect_error("t.csv", *names):
        tables.numbers(read_text(text))


def test_read_reports_missing_column_file_and_encoding(read_text, tmp_path):
    with expect_error("'Drop'", "'drop'"):
        tables.numbers(read_text(CLEAN), ["Drop"])
    with expect_error("absent.csv", os.strerror(errno.ENOENT)):
        tables.read(tmp_path / "absent.csv")
    for name in ("wide.txt", "broken.xlsx"):
        (tmp_path / name).write_text(CLEAN, encoding="utf-16")
        with expect_error(name, "UTF-8"):
            tables.read(tmp_path / name)


def test_read_uses_first_numeric_sheet(tmp_path):
    clean = pd.read_csv(io.StringIO(CLEAN))
    with pd.ExcelWriter(tmp_path / "t.xlsx") as writer:
        pd.DataFrame({"About": ["these runs"]}).to_excel(writer, sheet_name="cover", index=False)
        clean.to_excel(writer, sheet_name="runs", index=False, startrow=2, startcol=1)
        clean.to_excel(writer, sheet_name="old", index=False)
    with expect_warnings("multiple_sheets") as findings:
        table = tables.read(tmp_path / "t.xlsx")
    assert findings[0].values["sheet"] == "runs"
    assert table.index.tolist() == [4, 5, 6]
    assert tables.numbers(table).to_numpy().tolist() == VALUES


def test_write_escapes_formulas_reversibly(tmp_path):
    table = pd.DataFrame(
        {"=a": [-1.5, 2.0], "note": ["@cmd", "-b"]}, pd.Index(["+x", "y"], name="id")
    )
    stream = io.StringIO()
    tables.write(table, stream)
    assert stream.getvalue() == "id,'=a,note\n'+x,-1.5,'@cmd\ny,2.0,'-b\n"
    tables.write(table, tmp_path / "new" / "t.csv")
    round_trip = tables.read(tmp_path / "new" / "t.csv")
    assert round_trip.to_dict("list") == table.reset_index().to_dict("list")


@given(
    values=arrays(float, (4, 3), elements=st.floats(allow_nan=False, allow_infinity=False)),
    style=st.sampled_from([(",", "."), ("\t", "."), (" ", "."), (";", ","), ("\t", ",")]),
)
def test_read_recovers_arbitrary_floats_exactly(tmp_path_factory, values, style):
    delimiter, decimal_mark = style
    values[0] = 0.5  # makes the decimal mark unambiguous
    path = tmp_path_factory.mktemp("any") / "t.txt"
    pd.DataFrame(values, columns=[*"abc"]).to_csv(
        path, sep=delimiter, decimal=decimal_mark, index=False
    )
    np.testing.assert_array_equal(tables.numbers(tables.read(path)), values)


@given(st.text(alphabet='ab12.,;\t "\n#-', max_size=40))
def test_read_parses_or_rejects_arbitrary_text(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("any") / "t.txt"
    path.write_text(text)
    try:
        numbers = tables.numbers(tables.read(path))
    except BayesCardioError as error:
        assert "t.txt" in str(error)  # noqa: PT017
    else:
        assert np.isfinite(numbers.to_numpy()).all()
