import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayes_cardio.report.formatting import format_table, format_value


@given(st.floats(allow_nan=False, min_value=-1e300, max_value=1e300))
def test_format_value_keeps_three_digits(value):
    assert float(format_value(value).replace(",", "")) == pytest.approx(value, rel=5e-3, abs=1e-320)


@pytest.mark.parametrize(
    ("value", "text"),
    [(np.True_, "yes"), (np.nan, "–"), (None, "–"), (1.0123, "1.012"), (99.99, "100"), (7, "7")],
)
def test_format_value_handles_special_values(value, text):
    assert format_value(value) == text


def test_format_table_shows_index_unless_it_numbers_rows():
    table = pd.DataFrame({"fit": [1.5]})
    assert format_table(table) == (["fit"], [["1.50"]], [True])
    table.index = pd.Index(["rvm"], name="fit")
    assert format_table(table) == (["fit", "fit"], [["rvm", "1.50"]], [False, True])
