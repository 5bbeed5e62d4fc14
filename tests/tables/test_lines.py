import zipfile

import openpyxl

from bayes_cardio import tables
from tests.assertions import expect_error


def read_formula_workbook(path, results, data_type="n"):
    """Write and read a workbook with three formulas in the column gKr, and these saved results."""
    workbook = openpyxl.Workbook()
    for row in [["gKr", "gNa"], *([f"={i}/2", 1] for i in range(3))]:
        workbook.active.append(row)
    workbook.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    sheet = parts["xl/worksheets/sheet1.xml"].replace("<v></v>", "<v />").replace("<v/>", "<v />")
    for result in results:
        sheet = sheet.replace("<v />", f"<v>{result}</v>", 1)
    parts["xl/worksheets/sheet1.xml"] = sheet.replace('"><f>', f'" t="{data_type}"><f>')
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return tables.read(path)


def test_read_requires_saved_formula_results(tmp_path):
    path = tmp_path / "t.xlsx"
    assert tables.numbers(read_formula_workbook(path, [0, 0.5, 1]))["gKr"].tolist() == [0, 0.5, 1]
    text_table = read_formula_workbook(path, ["ok", "", ""], data_type="str")
    assert tables.numeric_columns(text_table) == ["gNa"]
    for results, line in ([], 2), ([0, 0, 0], 2), ([1, 0.5], 4):
        with expect_error(f"line {line}", "'gKr'", "formula"):
            tables.numbers(read_formula_workbook(path, results))
