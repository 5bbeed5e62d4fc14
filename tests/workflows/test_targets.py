import numpy as np
import pandas as pd
import pytest

import bayes_cardio as bc
from bayes_cardio.findings import record_findings
from bayes_cardio.workflows.targets import Targets
from tests.assertions import expect_error, expect_warnings

HEADER = "output,value,sd,unit\n"
TARGETS = "output,value,sd,unit\nsystolic,135,2,mmHg\ncarotid.flow_share,0.1,0.005,\n"
UNITS = {"systolic": "mmHg", "carotid.flow_share": "", "mean_flow": "mL/s"}


def get_unit(output):
    suffixes = {"flow_share": "", "mean_flow": "mL/s", "unknown": None}
    return suffixes.get(output.rpartition(".")[2], "mmHg")


@pytest.fixture
def read_targets(tmp_path):
    def read_text(text):
        (tmp_path / "targets.csv").write_text(text)
        targets = Targets.read(tmp_path / "targets.csv", normalise_names=True)
        arguments = targets.to_arguments(get_unit)
        sds = arguments["noise_sd"]
        return {name: (value, sds[name]) for name, value in arguments["observed"].items()}

    return read_text


@pytest.mark.parametrize(
    ("text", "name", "value", "sd"),
    [
        ("vessel,output,value,sd,unit\nleft,systolic,120,2,mmHg", "left.systolic", 120, 2),
        ("output,value,stdev,unit\nsystolic,120,2,mmHg", "systolic", 120, 2),
        ("Output,Value,SD (mmHg),Unit\nsystolic,16,2,kPa", "systolic", 120.01, 2),
        ("output,Value [kPa],Std. Dev.\nsystolic,16,0.3", "systolic", 120.01, 2.2502),
        ("output,value,sd\n,kPa,mmHg\nsystolic,16,2", "systolic", 120.01, 2),
        (",output,value,sd,notes\n0,systolic,120,2,cuff", "systolic", 120, 2),
        ("output;value;sd\nsystolic;16,0 kPa;5%", "systolic", 120.01, 6.0005),
        (HEADER + "a.flow_share,65%,2%,", "a.flow_share", 0.65, 0.02),
        (HEADER + "a.flow_share,65 %,2,%", "a.flow_share", 0.65, 0.02),
        (HEADER + "mean_flow,80,4,ml/sec", "mean_flow", 80, 4),
        (HEADER + "mean_flow,80,4,cc/s", "mean_flow", 80, 4),
        (HEADER + "systolic,120,2,Torr", "systolic", 120, 2),
        (HEADER + "systolic,100,2,cmH2O", "systolic", 73.556, 1.4711),
        (HEADER + "systolic,1.6e5,2666.44,dynes/cm2", "systolic", 120.01, 2),
        (HEADER + "unknown,3,1,", "unknown", 3, 1),
    ],
)
def test_read_uses_every_column_and_unit(read_targets, text, name, value, sd):
    assert read_targets(text) == {name: pytest.approx((value, sd), rel=1e-4)}


def test_read_keeps_repeated_readings(read_targets):
    readings = read_targets(HEADER + "systolic,118,3,mmHg\nsystolic,16,0.4,kPa")["systolic"]
    np.testing.assert_allclose(readings, [[118, 120.01], [3, 3]], rtol=1e-4)


def test_to_arguments_gives_lognormal_noise_relative_sd(tmp_path):
    (tmp_path / "targets.csv").write_text(HEADER + "systolic,120,6,mmHg\nmean_flow,80,4,mL/s")
    targets = Targets.read(tmp_path / "targets.csv")
    arguments = targets.to_arguments(get_unit, {"systolic": "lognormal"})
    assert arguments["noise_sd"] == pytest.approx({"systolic": 0.05, "mean_flow": 4})


@pytest.mark.parametrize("index", range(9))
def test_read_keeps_row_named_mean(read_targets, index):
    rows = [f"face{number}.systolic,93,2,mmHg" for number in range(8)]
    rows.insert(index, "mean,93,2,mmHg")
    assert read_targets(HEADER + "\n".join(rows))["mean_pressure"] == (93, 2)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("patient,output,value,sd\nA,systolic,120,2", ["'patient'"]),
        ("output,value,error\nsystolic,120,2", ["'error'"]),
        ("output,value,sd\nsystolic,120,2,kPa", ["column 4"]),
        ("output,value,sd,sigma\nsystolic,120,2,3", ["'sd'", "'sigma'"]),
        ("output,value (psi),sd\nsystolic,2,1", ["line 2", "'psi'"]),
        ("output,value (kPa),sd,unit\nsystolic,120,2,mmHg", ["line 2", "'kPa'", "'mmHg'"]),
        (HEADER + "unknown,16,0.3,kPa", ["line 2", "'kPa'", "[units]"]),
        (HEADER + "systolic,120,2,", ["line 2", "''", "mmHg"]),
        (HEADER + "systolic,,,\ndiastolic,80,2,mmHg", ["line 2", "'value'"]),
        (HEADER + "systolic,120/80,2,mmHg", ["line 2", "'value'", "120/80"]),
        (HEADER + ",120,2,mmHg", ["line 2", "output"]),
        ("output,value,time\npressure,80,0\npressure,90,", ["line 3", "time", "pressure"]),
    ],
)
def test_read_rejects_unusable_content_by_name(read_targets, text, names):
    with expect_error(*names):
        read_targets(text)


def test_read_reports_comments_and_contradictory_readings(read_targets):
    text = "Heart rate,72\noutput,value,sd,note\nsystolic,100,2,a\nsystolic,140,2,b"
    with record_findings() as findings, expect_warnings("readings_disagree"):
        read_targets(text)
    assert findings[0].values["parts"] == "line 1, column 'note'"
    assert findings[-1].code == "readings_disagree"


def test_to_arguments_passes_time_unit_to_calibration(tmp_path):
    time = np.arange(0, 500.0, 10)
    table = pd.DataFrame({"output": "v", "Time (s)": time[::5] / 1000, "sd": 0.01})
    table.assign(value=np.exp(-time[::5] / 100)).to_csv(tmp_path / "t.csv", index=False)

    def run_calibration(units):
        simulator = bc.Simulator(
            lambda row: pd.Series(np.exp(-time / row["tau"]), time), units=units
        )
        arguments = Targets.read(tmp_path / "t.csv").to_arguments(simulator.unit)
        return bc.calibrate(simulator, inputs={"tau": (20, 300)}, **arguments)

    assert run_calibration({"time": "ms"}).most_probable["tau"] == pytest.approx(100, rel=0.01)
    with expect_error("0.45 s", "[units]"):
        run_calibration({})


@pytest.mark.parametrize(
    "text",
    [
        TARGETS,
        "Patient 7\n\nQuantity;Face;Value;SD;Units\nSystolic pressure;;135;2;mm Hg\n"
        "Flow split;carotid;10;0,5;%\n",
        "unit\tsd\ttarget\tvalue\nkPa\t0.266644\tSYSTOLIC\t17.99847\n-\t0.005\tcarotid.share\t0.1\n",
    ],
)
def test_read_accepts_clinical_spellings(text, tmp_path):
    (tmp_path / "targets.csv").write_text(text)
    arguments = Targets.read(tmp_path / "targets.csv", is_clinical=True).to_arguments(UNITS.get)
    assert arguments["observed"] == pytest.approx({"systolic": 135, "carotid.flow_share": 0.1})
    assert arguments["noise_sd"] == pytest.approx({"systolic": 2, "carotid.flow_share": 0.005})


def test_read_keeps_clinical_target_named_mean(tmp_path):
    rows = (
        "systolic,120,2,mmHg\ndiastolic,80,2,mmHg\nMean pressure,100,2,mmHg\nmean flow,6,1,L/min\n"
    )
    (tmp_path / "targets.csv").write_text("output,value,sd,unit\n" + rows)
    arguments = Targets.read(tmp_path / "targets.csv", is_clinical=True).to_arguments(
        lambda name: UNITS.get(name, "mmHg")
    )
    assert [*arguments["observed"].items()][2:] == [("mean_pressure", 100), ("mean_flow", 100)]
