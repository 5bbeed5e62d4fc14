import base64
import json
import re
import shutil
from pathlib import Path

import h5py
import pandas as pd
import pytest

import bayes_cardio as bc
from tests.assertions import expect_error, get_codes
from tests.report.support import capture_findings, filter_findings, read_page, replace_figures

FIXTURES = Path(__file__).parents[1] / "fixtures"
SECTION_FIGURES = [  # the first of each section
    "scores-by-output.png",
    "calibration-curve.png",
    "uncertainty.png",
    "convergence-of-nuts.png",
    "sobol-indices.png",
    "coefficient-sizes.png",
]
OFFLINE_BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def read_without_timestamp(page):
    return re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d UTC", "", page.read_text())


def test_build_reproduces_study_report_and_rejects_replaced_fit(flow_study, tmp_path):
    original = read_without_timestamp(bc.report.save_study(flow_study, tmp_path))
    for pattern in ("*.html", "*.png", "*.csv"):
        for path in tmp_path.glob(pattern):
            path.unlink()
    assert read_without_timestamp(bc.report.build(tmp_path)) == original

    bc.fit(flow_study.x, flow_study.y, degree=1).save(tmp_path / "rvm.nc")
    with expect_error("rvm.nc", "findings.h5"):
        bc.report.build(tmp_path)


def test_save_study_keeps_fit_saved_by_user(flow_study, tmp_path):
    flow_study.fits["ols"].save(tmp_path / "rvm.nc")
    with expect_error("overwrite", "rvm.nc"):
        bc.report.save_study(flow_study, tmp_path)
    assert [bc.load(path).method for path in tmp_path.iterdir()] == ["ols"]


def test_build_rejects_scores_file_with_missing_group(flow_study, tmp_path):
    with replace_figures():
        bc.report.save_study(flow_study, tmp_path)
    with h5py.File(tmp_path / "findings.h5", "r+") as file:
        del file["predicted"]
    with expect_error("findings.h5", "predicted"):
        bc.report.build(tmp_path)


def test_save_study_keeps_released_keys(flow_study, tmp_path):
    with replace_figures():
        bc.report.save_study(flow_study, tmp_path, "Title")
    with h5py.File(tmp_path / "findings.h5") as file:
        assert set(file) == {"comparison", "predicted", "run", "study"}
        metadata = json.loads(file.attrs["text"])
    assert set(metadata) == {"about", "scored_on", "fits", "cycles", "failed_values"}
    assert metadata["about"] == ["Title", flow_study.notes, {}]
    assert metadata["cycles"] == {"period": 80, "transient": flow_study.transient}


def test_build_groups_fits_by_training_rows_without_held_out_scores(rows, tmp_path):
    x, y = rows
    bc.fit(x[:60], y[:60], "ols", degree=1).save(tmp_path / "few.nc")
    bc.fit(x.values, y.values[:, 0], degree=1).save(tmp_path / "all.nc")
    (tmp_path / "other.nc").write_text("not a fit")
    with capture_findings() as findings:
        page = read_page(bc.report.build(tmp_path))
    assert get_codes(filter_findings(findings, page)) == ["no_held_out_rows"]
    assert not (tmp_path / "comparison.csv").exists()  # the name of held-out scores
    assert not (tmp_path / "calibration-curve.png").exists()
    with expect_error("other.nc") as raised:
        bc.load(tmp_path / "other.nc")
    assert str(raised.value) in page
    tables = [set(pd.read_csv(path).fit) for path in sorted(tmp_path.glob("comparison*.csv"))]
    assert tables == [{"all"}, {"few"}]


@pytest.mark.parametrize(
    ("kind", "code"), [("vessel", "vessel_summary"), ("emulator", "emulator_unscored")]
)
def test_build_reports_model_and_keeps_newer_page(kind, code, tmp_path):
    shutil.copyfile(FIXTURES / f"{kind}-v1.nc", tmp_path / f"{kind}.nc")
    with capture_findings() as findings:
        page = bc.report.build(tmp_path)
    assert code in get_codes(filter_findings(findings, read_page(page)))
    page.write_text("with held-out scores")
    assert bc.report.build(tmp_path).read_text() == "with held-out scores"


def test_build_rejects_directory_without_fits(tmp_path):
    with expect_error(tmp_path, ".nc"):
        bc.report.build(tmp_path)
    with expect_error(tmp_path / "absent", "--out"):
        bc.report.build(tmp_path / "absent")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_build_writes_page_that_works_offline_in_browser(three_fits, rows, tmp_path):
    from playwright.sync_api import sync_playwright

    for name, fit in three_fits.items():
        fit.save(tmp_path / "results" / f"{name}.nc")
    page_path = bc.report.build(tmp_path / "results", pd.concat(rows, axis=1)[60:])
    copied_page = Path(shutil.copy(page_path, tmp_path))  # without the files beside it

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=OFFLINE_BROWSER_FLAGS
        )
        page = browser.new_context(offline=True).new_page()
        requests = []
        console_messages = []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: console_messages.append(message.text))
        page.goto(copied_page.as_uri())

        assert [url for url in requests if not url.startswith("data:")] == [copied_page.as_uri()]
        assert not console_messages
        headings = page.locator("h2").all_inner_texts()
        assert headings == page.locator("nav a").all_inner_texts()
        assert len(headings) == len(SECTION_FIGURES) + 2  # the verdict and the settings
        for index, name in enumerate(SECTION_FIGURES, 1):
            source = page.locator(f"#section-{index} img").first.get_attribute("src")
            assert (
                base64.b64decode(source.partition(",")[2]) == (page_path.parent / name).read_bytes()
            )
        widths = page.locator("img").evaluate_all("images => images.map(i => i.naturalWidth)")
        assert len(widths) == len(list(page_path.parent.glob("*.png")))
        assert min(widths) > 500
        assert page.locator("script, i").count() == 0
        for name in (*rows[0], *rows[1]):
            assert name in page.locator("#settings").inner_text()

        collapsed = page.locator("details", has_text="sobol-indices.csv")
        assert not collapsed.locator("table").is_visible()
        collapsed.locator("summary").click()
        assert collapsed.locator("table").is_visible()
        page.get_by_role("link", name=headings[4], exact=True).click()
        assert 0 <= page.locator("h2").nth(4).bounding_box()["y"] < 100
        for width in (1400, 390):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        browser.close()
