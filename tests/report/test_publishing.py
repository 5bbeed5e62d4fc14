import pandas as pd
import pytest

from bayes_cardio.report import Section, publish, style
from bayes_cardio.report.publishing import Report, build_report

TABLE = pd.DataFrame({"error": [1 / 3]}, index=pd.Index(["rvm"], name="fit"))


def create_figure():
    return style.new_figure(height=1, width=1)[0]


def list_file_names(directory):
    return sorted(path.name for path in directory.glob("[!.]*"))


def test_publish_writes_file_for_each_table_and_figure(tmp_path):
    sections = [
        Section("One", tables={"Held-out error": TABLE}, figures={"../a/b": create_figure()}),
        Section("Two", tables={"held out error": TABLE}),
    ]
    assert publish(tmp_path, "Title", [], sections, {}) == tmp_path / "report.html"
    assert list_file_names(tmp_path) == [
        "a-b.png",
        "held-out-error-2.csv",
        "held-out-error.csv",
        "report.html",
    ]
    assert pd.read_csv(tmp_path / "held-out-error.csv", index_col="fit").error["rvm"] == 1 / 3


def test_publish_removes_stale_files_and_keeps_user_files(tmp_path):
    (tmp_path / "runs.csv").write_text("user data")
    first = Section("One", tables={"Runs": TABLE, "Old": TABLE}, figures={"Old": create_figure()})
    publish(tmp_path, "Title", [], [first], {})
    publish(tmp_path, "Title", [], [Section("One", tables={"Runs": TABLE})], {})
    assert list_file_names(tmp_path) == ["report.html", "runs-2.csv", "runs.csv"]
    assert (tmp_path / "runs.csv").read_text() == "user data"


def test_publish_keeps_edited_page_and_table(tmp_path):
    section = Section("One", tables={"Scores": TABLE, "Old": TABLE})
    publish(tmp_path, "First", [], [section], {})
    for name in ("report.html", "scores.csv", "old.csv"):
        (tmp_path / name).write_text("user data")
    for title in ("Second", "Third"):
        page = publish(tmp_path, title, [], [Section("One", tables={"Scores": TABLE})], {})
        assert page == tmp_path / "report-2.html"
        assert title in page.read_text()
    user_files = [
        name for name in list_file_names(tmp_path) if (tmp_path / name).read_text() == "user data"
    ]
    assert user_files == ["old.csv", "report.html", "scores.csv"]
    assert set(list_file_names(tmp_path)) - set(user_files) == {"report-2.html", "scores-2.csv"}


def test_publish_keeps_old_report_if_figure_fails(tmp_path):
    publish(tmp_path, "Old", [], [Section("One", tables={"Scores": TABLE})], {})
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    invalid_figure = create_figure()
    invalid_figure.suptitle(r"$\bad{$")
    section = Section("One", tables={"Scores": 2 * TABLE}, figures={"Broken": invalid_figure})
    with pytest.raises(ValueError, match="bad"):
        publish(tmp_path, "New", [], [section], {})
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_publish_escapes_all_text(tmp_path):
    name = '"><b>a_b'
    figure = create_figure()
    figure.set_label(name)
    table = pd.DataFrame({name: [name]})
    section = Section(name, name, {name: table}, {name: figure})
    page = publish(tmp_path, name, [name], [section], {name: name}, summary=table).read_text()
    assert "<b>a_" not in page
    assert page.count("&#34;&gt;&lt;b&gt;a_") == 16


def test_build_report_dispatches_on_result_class():
    class Result:
        pass

    assert build_report(Result()).verdict[-1].code == "no_report_builder"
    report = Report("Registered", [], [], {})
    build_report.register(Result, lambda result: report)
    assert build_report(Result()) is report
