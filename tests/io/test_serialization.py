from dataclasses import dataclass

import pytest
import xarray as xr

from bayes_cardio.io import storage
from bayes_cardio.io.serialization import declare_keys, decode_record, encode_record
from tests.assertions import expect_error


@declare_keys(lower_bound="low", upper_bound="high", label=None)
@dataclass
class Range:
    upper_bound: float
    lower_bound: float
    label: str


def test_encode_record_follows_declaration():
    assert list(encode_record(Range(2, 1, "a")).items()) == [("low", 1), ("high", 2)]


def test_decode_record_matches_by_key():
    assert decode_record(Range, {"high": 2, "low": 1}, label="a") == Range(2, 1, "a")


def test_decode_record_rejects_unknown_key():
    with expect_error("middle", error_type=ValueError):
        decode_record(Range, {"high": 2, "low": 1, "middle": 0}, label="a")


@pytest.mark.parametrize(
    ("keys", "expected_name"),
    [
        ({"first": "a"}, "second"),
        ({"first": "a", "second": "b", "third": "c"}, "third"),
        ({"first": "shared_key", "second": "shared_key"}, "shared_key"),
    ],
)
def test_declare_keys_rejects_mismatch(keys, expected_name):
    with expect_error("Pair", expected_name, error_type=TypeError):

        @declare_keys(**keys)
        @dataclass
        class Pair:
            first: int
            second: int


def test_encode_record_rejects_undeclared_subclass_field():
    @dataclass
    class SteppedRange(Range):
        step: float

    with expect_error("SteppedRange", "step", error_type=TypeError):
        encode_record(SteppedRange(2, 1, "a", 0.5))


def test_unpack_record_reads_from_shared_group():
    group = storage.pack_records(Range(2, 1, "a"), {"counts": [3, 4]})
    xr.testing.assert_equal(
        group, xr.Dataset({"low": 1, "high": 2, "counts": ("counts_0", [3, 4])})
    )
    assert storage.unpack_record(Range, group, label="b") == Range(2, 1, "b")
