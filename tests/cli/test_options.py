import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayes_cardio.cli import options
from tests.assertions import expect_error
from tests.cli.support import assert_error

finite_floats = st.floats(allow_nan=False, allow_infinity=False)


def test_parse_names_accepts_lists_repeats_and_quotes():
    assert options.parse_names(["a, b", "c", "a,"]) == ["a", "b", "c"]
    assert options.parse_names(['"p, mean",q']) == ["p, mean", "q"]
    assert options.parse_names(["p, mean"], valid_names=["p, mean"]) == ["p, mean"]


@given(
    st.text("ab=(), é$", min_size=1).filter(lambda name: name == name.strip()),
    finite_floats,
    finite_floats,
)
def test_parse_marginals_round_trips_bounds_for_any_name(name, low, high):
    marginals = options.parse_marginals([f"{name}={low!r}:{high!r}"], [], [name, "other"])
    assert marginals == {name: (low, high)}


def test_parse_marginals_applies_unnamed_entry_to_other_inputs():
    marginals = options.parse_marginals(["-1:2"], ["b = lognorm(s=0.3, scale=2)"], "abc")
    assert marginals["a"] == marginals["c"] == (-1, 2)
    assert marginals["b"].median() == pytest.approx(2)


@pytest.mark.parametrize(
    ("bounds", "distributions", "names"),
    [
        (["z=0:1"], [], ["'z=0:1'", "a, b"]),
        (["a=0"], [], ["bounds", "'0'"]),
        (["a=0,5:1,5"], [], ["bounds", "'0,5:1,5'"]),
        (["a=0:1"], ["a=norm()"], ["'a=norm()'"]),
        ([], ["a=describe(3)"], ["'describe(3)'", "scipy.stats"]),
        ([], ["a=beta()"], ["'beta()'"]),
        ([], ["a=norm(abs(-1))"], ["'norm(abs(-1))'"]),
        ([], ["a=norm(1"], ["'norm(1'"]),
    ],
)
def test_parse_marginals_rejects_malformed_entries(bounds, distributions, names):
    with expect_error(*names):
        options.parse_marginals(bounds, distributions, ["a", "b"])


@pytest.mark.parametrize("arguments", ["fit runs.csv", "flow fit run.csv"])
def test_noise_option_rejects_unknown_name_as_usage_error(command, arguments):
    result = command(*arguments.split(), "--out=out", "--noise=pink", status=2)
    assert_error(result, "--noise", "'pink'", "'ar1'")
