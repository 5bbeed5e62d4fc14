import json
from pathlib import Path

import numpy as np

import bayes_cardio as bc
from bayes_cardio.workflows.study_file import StudyFile


def test_study_file_expands_patterns_of_aorta_example():
    study = StudyFile.read(Path(bc.datasets.synthetic_aorta()[0]).with_name("aorta.toml"))
    model = json.loads(study.path.with_suffix(".json").read_text())
    x = study.create_design()
    assert x.shape == (128, 9)
    nominal = model["boundary_conditions"][-1]["bc_values"]["Rd"]
    np.testing.assert_allclose(x["descending.Rd"].median(), nominal, rtol=0.01)
    study.check_output_tables(study.outputs)
    assert study.thresholds == {"systolic": 150}
