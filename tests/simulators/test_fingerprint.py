import json
from importlib.resources import files

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayes_cardio as bc
from bayes_cardio.simulators.fingerprint import compute_fingerprint, hash_description


def create_network():
    return bc.flow.Network(files("bayes_cardio.data") / "aorta.json", ["systolic"], "cgs")


@pytest.mark.parametrize(
    ("create_value", "expected"),
    [
        (lambda: bc.ap.Cell(["apd90"], beats=2).function, "2e381bdc755360107818"),
        (lambda: create_network().function, "1961d91f5e9a8d59acad"),
        # The rest are what a user's function may refer to.
        (lambda: bc.ap.Cell(["apd90"], beats=2), "4f6abbbac361fe4b8db0"),
        (create_network, "d08e48e34f672df64dd4"),
        (lambda: bc.Simulator(len), "9e3ccb39ef4d877f36f1"),
        (lambda: bc.ap, "37c2313e18acd633905f"),
        (lambda: bc.ap.simulate, "7d7b8d709a72194c82b4"),
        (lambda: bc.flow.Network, "d4f9dd595f8adc85cf73"),
        (lambda: bc.flow.RCR(1, 2, 3), "c6179b35eca2bf84465e"),
    ],
)
def test_fingerprint_matches_stored_checkpoints(create_value, expected):
    """Another digest would make the runs in users' checkpoints stale."""
    assert compute_fingerprint(create_value()).components == {"the simulator": expected}


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.text(max_size=2), children)
    ),
    max_leaves=6,
)


@given(JSON, JSON)
def test_hash_description_is_equal_exactly_for_equal_values(first, second):
    first, second, copy = (json.loads(json.dumps(value)) for value in (first, second, first))
    assert hash_description(first) == hash_description(copy)
    is_equal = json.dumps(first) == json.dumps(second)
    assert (hash_description(first) == hash_description(second)) == is_equal
