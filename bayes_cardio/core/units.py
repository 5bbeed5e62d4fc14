"""Physical units: parse them, convert between them, and carry them with outputs.

A simulator's results carry their units in `attrs`, from which a surrogate takes them. pandas and
xarray keep `attrs` through arithmetic, so a unit can outlast the values that it described. Each
unit is therefore stored with the range of its values, as the CF conventions' ``actual_range``, and
is ignored once the values lie outside that range.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from bayes_cardio._utils.arrays import Array
from bayes_cardio.errors import BayesCardioError, format_list, require

UNITS_ATTRIBUTE = "units"
RANGE_ATTRIBUTE = "actual_range"
RANGE_TOLERANCE = 1e-6  # relative to the range's magnitude; covers rounding to float32
PASCALS_PER_MMHG = 133.322

# For each dimension, the scale of each unit relative to the first. Products and quotients of these,
# such as L/min and mmHg*s/mL, are units too.
UNITS: dict[str, dict[str, float]] = {
    "pressure": {
        "mmHg": 1,
        "Torr": 1,
        "cmH2O": 98.0665 / PASCALS_PER_MMHG,
        "Pa": 1 / PASCALS_PER_MMHG,
        "hPa": 100 / PASCALS_PER_MMHG,
        "mbar": 100 / PASCALS_PER_MMHG,
        "kPa": 1000 / PASCALS_PER_MMHG,
        "barye": 1 / 1333.22,  # dyn/cm²
    },
    "volume": {"mL": 1, "cc": 1, "cm3": 1, "uL": 1e-3, "mm3": 1e-3, "L": 1e3, "m3": 1e6},
    "time": {"s": 1, "sec": 1, "ms": 1e-3, "msec": 1e-3, "us": 1e-6, "min": 60, "h": 3600},
    "voltage": {"mV": 1, "V": 1e3, "uV": 1e-3},
    "length": {"cm": 1, "mm": 0.1, "um": 1e-4, "m": 100},
    "": {"1": 1, "-": 1, "fraction": 1, "%": 0.01, "percent": 0.01},
}
_BY_SYMBOL = {
    symbol.casefold(): (dimension, scale)
    for dimension, scales in UNITS.items()
    for symbol, scale in scales.items()
}
# Alternative spellings, as patterns over lower-case text, and their replacements.
_SPELLINGS = {
    r"\^": "",
    "μ": "u",
    r"mm\s+hg": "mmhg",
    r"cm\s+h2o": "cmh2o",
    r"dyn(?:es?)?\s*/\s*cm2": "barye",
    r"\bmilli(?=seconds?\b|volts?\b)": "m",
    r"(?<![a-ln-z])seconds?\b": "s",
    r"(?<![a-ln-z])volts?\b": "v",
    r"\bbpm\b|\bbeats\s*/\s*min\b": "1/min",
    r"\bhz\b": "1/s",
}
_BRACKETED_SUFFIX = re.compile(r"(.*\S)\s*(?:\(([^()]*)\)|\[([^][]*)\])")
_SUFFIX_SEPARATOR = re.compile(r"\s+in\s+|\s*[_/,]\s*|\s+")


class _Unit(NamedTuple):
    exponents: frozenset[tuple[str, int]]  # (dimension, power)
    scale: float


def get_conversion_factor(source: str, target: str) -> float | None:
    """Return the factor that converts values in `source` to `target`, or None if there is none.

    A unit that is not in `UNITS` converts only to itself.
    """
    if "".join(source.split()) == "".join(target.split()):
        return 1.0
    source_unit = _parse_unit(source)
    target_unit = _parse_unit(target)
    if source_unit and target_unit and source_unit.exponents == target_unit.exponents:
        return source_unit.scale / target_unit.scale
    return None


def require_conversion_factor(source: str, target: str, location: str) -> float:
    """Return `get_conversion_factor`, or raise an error that starts with `location`."""
    factor = get_conversion_factor(source, target)
    if factor is None:
        expected = f"a unit that converts to {target}" if target else "% or no unit"
        raise BayesCardioError(f"{location}: the unit is {source!r}. Use {expected}.")
    return factor


def is_unit(text: str) -> bool:
    """Return whether `text` is a unit of `UNITS`, or a product or quotient of such units."""
    return bool(text.strip()) and _parse_unit(text) is not None


def split_unit(heading: str) -> tuple[str, str | None]:
    """Split a heading such as ``Time (s)``, ``SD [mmHg]`` or ``Vm_mV`` into its name and unit.

    Text in final brackets counts as a unit even if it is unknown, so that it is never ignored.
    """
    heading = heading.strip()
    if match := _BRACKETED_SUFFIX.fullmatch(heading):
        return match[1], (match[2] or match[3] or "").strip()
    for separator in _SUFFIX_SEPARATOR.finditer(heading):
        name = heading[: separator.start()]
        suffix = heading[separator.end() :]
        if name and not suffix.isdecimal() and is_unit(suffix):
            return name, suffix
    return heading, None


def check_units(units: Any, names: Collection[str] | None = None) -> dict[str, str]:
    """Validate the argument `units`, whose keys must be among any `names`, and return a dict."""
    require(
        isinstance(units, Mapping) and all(isinstance(unit, str) for unit in units.values()),
        f'units must map output names to text, such as {{"systolic": "mmHg"}}; got {units!r}.',
    )
    units_by_name = {str(name): unit for name, unit in units.items()}
    if names is not None:
        unknown_names = [name for name in units_by_name if name not in names]
        require(
            not unknown_names,
            f"units names {format_list(unknown_names)}; expected {format_list(names)}.",
        )
    return units_by_name


def set_unit(variable: xr.Variable, unit: str) -> None:
    """Record `unit` and the range of the finite values in the attributes of `variable`."""
    variable.attrs[UNITS_ATTRIBUTE] = unit
    finite_values = variable.values[np.isfinite(variable.values)]
    if finite_values.size:
        variable.attrs[RANGE_ATTRIBUTE] = [float(finite_values.min()), float(finite_values.max())]


def collect_unit_attributes(y: xr.Dataset) -> dict[str, dict[str, Any]]:
    """Collect the variables' units and ranges as a DataFrame's `attrs`: by key, then by column."""
    attributes = {}
    for key in (UNITS_ATTRIBUTE, RANGE_ATTRIBUTE):
        by_name = {str(name): array.attrs[key] for name, array in y.items() if key in array.attrs}
        if by_name:
            attributes[key] = by_name
    return attributes


def get_unit(values: Any) -> str | None:
    """Return the unit of one Series or DataArray, from its `attrs` or a name like ``P (kPa)``."""
    name = str(getattr(values, "name", ""))
    unit = _get_attribute(values, UNITS_ATTRIBUTE, name)
    if isinstance(unit, str):
        value_range = _get_attribute(values, RANGE_ATTRIBUTE, name)
        is_current = value_range is None or _is_within_range(np.asarray(values), value_range)
        return unit if is_current else None
    if not name.endswith((")", "]")):
        return None
    _, suffix = split_unit(name)
    return suffix if suffix and is_unit(suffix) else None


def get_column_units(y: Any) -> dict[str, str]:
    """Return the units that a table of outputs, or a single named output, carries, by name."""
    is_table = isinstance(y, pd.DataFrame | xr.Dataset | Mapping)
    columns = y.items() if is_table else [(getattr(y, "name", None), y)]
    units = {str(name): get_unit(values) for name, values in columns if name is not None}
    return {name: unit for name, unit in units.items() if unit is not None}


def _parse_unit(text: str) -> _Unit | None:
    text = unicodedata.normalize("NFKC", text).casefold().strip()
    if re.search(r"(?<![a-z])mpa", text):  # without letter case, MPa could be mPa
        return None
    for pattern, replacement in _SPELLINGS.items():
        text = re.sub(pattern, replacement, text)

    exponents: Counter[str] = Counter()
    scale = 1.0
    for index, product in enumerate(text.split("/")):
        power = 1 if index == 0 else -1
        for symbol in re.findall(r"[^\s*·]+", product):
            if symbol not in _BY_SYMBOL:
                return None
            dimension, symbol_scale = _BY_SYMBOL[symbol]
            exponents[dimension] += power
            scale *= symbol_scale**power
    dimensions = {(name, power) for name, power in exponents.items() if name and power}
    return _Unit(frozenset(dimensions), scale)


def _get_attribute(values: Any, key: str, column_name: str) -> Any:
    """Return one column's attribute. A DataFrame's column inherits a mapping by column name."""
    attribute = getattr(values, "attrs", {}).get(key)
    return attribute.get(column_name) if isinstance(attribute, Mapping) else attribute


def _is_within_range(values: Array, value_range: Any) -> bool:
    low, high = value_range
    tolerance = RANGE_TOLERANCE * max(abs(low), abs(high))
    return not ((values < low - tolerance) | (values > high + tolerance)).any()
