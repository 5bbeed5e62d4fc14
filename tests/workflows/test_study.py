import pytest

from bayes_cardio.workflows.study import run_study
from tests.assertions import get_finding


@pytest.mark.filterwarnings("ignore::bayes_cardio.BayesCardioWarning")
def test_run_study_returns_findings_and_statistics(tmp_path):
    (tmp_path / "solver.py").write_text(
        "def simulate(row):\n    assert not 1.5 < row['a'] < 1.5625\n    return 2 * row['a']\n"
    )
    (tmp_path / "study.toml").write_text(
        'runs = 32\n[simulator]\nfunction = "solver.py:simulate"\n[inputs]\na = [1, 2]\n'
    )
    result = run_study(tmp_path / "study.toml", tmp_path / "out")
    assert get_finding(result.findings, "runs_failed").values["run_count"] == 32
    assert get_finding(result.findings, "failures_listed").values == {"file": "runs.csv"}
    assert result.analyses["numbers"].statistics["output_mean"].item() == pytest.approx(3, rel=1e-3)
    assert (tmp_path / "out/statistics/numbers.nc").is_file()
