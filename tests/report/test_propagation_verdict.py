import pytest

import bayes_cardio as bc
from bayes_cardio.report.builders.propagation import build_propagation_report
from bayes_cardio.workflows.study import ModelAnalysis, StudyResult
from tests.assertions import get_codes


@pytest.mark.parametrize(
    ("imprecise_bound", "codes"),
    [
        ("output_mean_upper", ["runs_suffice"]),
        ("output_quantile_upper", ["more_runs_needed"]),
        ("output_sd_upper", ["sd_uncertain", "conditional_precision"]),
    ],
)
def test_verdict_names_imprecise_statistic(imprecise_bound, codes):
    inputs = {"a": (0, 1)}
    x = bc.design(inputs, 16)
    fit = bc.fit(x, x.a, "ols", 1, inputs=inputs)
    statistics = bc.propagate(fit, samples=4096, draws=20)
    statistics[imprecise_bound] = statistics[imprecise_bound] + statistics.output_sd
    result = StudyResult(None, "Title", {"y": ModelAnalysis(fit, statistics, None)}, [])
    assert get_codes(build_propagation_report(result).verdict) == codes
