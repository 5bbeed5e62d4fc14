import pytest

import bayes_cardio as bc
from bayes_cardio import report


@pytest.fixture(scope="session")
def predicted(three_fits, rows):
    return report.predictions(three_fits, rows[0][60:], rows[1][60:])


@pytest.fixture(scope="session")
def comparison(three_fits, rows):
    return bc.compare(three_fits, rows[0][60:], rows[1][60:])
