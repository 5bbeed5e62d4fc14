import numpy as np

import bayes_cardio as bc
from bayes_cardio.workflows.fits import fit_table, predict_table
from tests.assertions import expect_error, get_codes


def test_fit_table_takes_plain_arguments_and_prints_nothing(tmp_path, capsys):
    x = bc.design({"a": (0, 1), "b": (0, 1)}, 16)
    table_path = tmp_path / "runs.csv"
    x.assign(y=2 * x.a + x.b).to_csv(table_path, index=False)
    progress = []
    result = fit_table(
        table_path,
        tmp_path / "out",
        outputs=["y"],
        distributions={"a": (0, 1)},
        methods=["ols"],
        degree=1,
        on_progress=progress.append,
    )
    assert get_codes(progress) == ["fit_saved", "cross_validation_started"]
    assert result.scored.comparison["rmse"].item() < 1e-6
    assert {path.name for path in result.directory.list_owned_files()} == {"ols.nc", "findings.h5"}

    predicted = predict_table(tmp_path / "out/ols.nc", table_path)
    np.testing.assert_allclose(predicted["y_estimate"], predicted["y"], atol=1e-6)
    with expect_error("overwrite", table_path, "input"):
        predict_table(tmp_path / "out/ols.nc", table_path, table_path)
    assert capsys.readouterr() == ("", "")
