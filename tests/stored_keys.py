"""Compare the names in a stored file with `fixtures/stored-keys.json`, which pins format 4.

A difference is a change of the file format. It needs a migration and a new fixture.
"""

import json
import re
from pathlib import Path

import xarray as xr

EXPECTED_KEYS_PATH = Path(__file__).parent / "fixtures" / "stored-keys.json"
TAG_KEYS = ("kind", "name", "method", "noise")  # their values select a class
OPAQUE_ATTRIBUTES = ("conditions", "findings")  # svZeroDSolver's schema; values that vary by code


def assert_stored_keys(path, case_name):
    assert list_stored_keys(path) == json.loads(EXPECTED_KEYS_PATH.read_text())[case_name]


def list_stored_keys(path):
    """Return the variables, dimensions and attributes of each group, in the order of the file."""
    layout = {}
    with xr.open_datatree(path, engine="h5netcdf") as tree:
        for node in tree.subtree:
            group = node.to_dataset(inherit=False)
            entries = [f"{name}({','.join(array.dims)})" for name, array in group.variables.items()]
            entries += [f"@{_format_attribute(key, value)}" for key, value in node.attrs.items()]
            # fit0, fit1 and so on have the same layout.
            layout.setdefault(re.sub(r"\d+", "N", node.path), " ".join(entries))
    return layout


def _format_attribute(key, value):
    is_json = isinstance(value, str) and value.startswith(("{", "["))
    if is_json and key not in OPAQUE_ATTRIBUTES:
        value = json.loads(value)
    return _format_entry(key, value)


def _format_entry(key, value):
    if key in TAG_KEYS and isinstance(value, str):
        return f"{key}={value}"
    if isinstance(value, dict):
        return f"{key}{{{','.join(_format_entry(*item) for item in value.items())}}}"
    if isinstance(value, list):
        records = [_format_entry("", item) for item in value if isinstance(item, dict)]
        return key + "".join(dict.fromkeys(records))
    return key
