"""Keep the files of earlier releases usable: upgrade stored results, and reproduce old hashes.

`upgrade_tree` converts a stored result to the current format, so that readers handle only that
format. It uses only the tree and its JSON attributes, and the constants here describe old files:
they must not follow later changes to the models. Entries were also added within a format version,
so each step tests for its entry, and does nothing to a current file.

`hash_with_stand_ins` reproduces the `joblib.hash` of objects whose classes have since been moved
or renamed. That hash includes each object's module path, class name and attribute names. A
stand-in pickles with the released ones, so file names that derive from the hash stay valid.
"""

import json
import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import xarray as xr

MAX_TREE_DEPTH = 10  # of NUTS in formats 1 and 2
# Legendre polynomials of the CDF, which format 1 used for every input that is not uniform.
CDF_FAMILY = {"variable": "cdf", "centre": 0.5, "scale": 0.5, "origin": 0.0, "recurrence": None}
# A vessel's source terms: 2 linear and 7 nonlinear Legendre terms, then the inlet's kinetic energy.
SOURCE_TERM_COUNT = 10
NONLINEAR_SOURCE_TERMS = range(2, 9)
LOG_POWER = 1e-14  # of a Box-Cox transform that is a logarithm to rounding error
ABSENT = -100.0  # the logarithm of a GP hyperparameter that has no effect


def upgrade_tree(tree: xr.DataTree) -> None:
    """Upgrade `tree` in place. Its `format_version` remains that of the file."""
    match tree.attrs["kind"]:
        case "fit":
            _upgrade_fit(tree)
        case "emulator":
            _upgrade_emulator(tree)
        case "calibration":
            _upgrade_calibration(tree)
        case "vessel":
            _upgrade_vessel(tree)
        case "vessel model":
            _upgrade_vessel(tree)
            tree.attrs.setdefault("steps", 0)  # format 2 simulated on the time steps of the runs


def create_stand_in(module: str, class_name: str, state: Mapping[str, Any]) -> Any:
    """Create a stand-in for a ``bayes_cardio.<module>.<class_name>`` with this `state`."""
    instance = _get_stand_in_class(module, class_name, _StandIn)()
    vars(instance).update(state)
    return instance


def create_tuple_stand_in(module: str, class_name: str, items: Iterable[Any]) -> Any:
    """Create a stand-in for the named tuple ``bayes_cardio.<module>.<class_name>(*items)``."""
    return _get_stand_in_class(module, class_name, _TupleStandIn)(items)


def hash_with_stand_ins(value: Any) -> str:
    """Return the `joblib.hash` that `value` would have with the originals of its stand-ins."""
    from joblib.hashing import NumpyHasher  # loading a result must not import joblib

    class StandInHasher(NumpyHasher):
        def save(self, item: Any) -> None:
            is_stand_in_class = isinstance(item, type) and issubclass(item, _StandIn)
            if is_stand_in_class and id(item) not in self.memo:  # pickle would try to import it
                self.write(pickle.GLOBAL + f"{item.__module__}\n{item.__name__}\n".encode())
                self.memoize(item)
            else:
                super().save(item)

    return StandInHasher().hash(value)


def _upgrade_fit(fit: xr.DataTree) -> None:
    constant_data = fit.children["constant_data"]
    if "noise" not in fit.attrs:  # format 1
        fit.attrs["noise"] = "ar1" if constant_data["autocorrelation"].any() else "independent"
    fit.attrs.setdefault("notes", "[]")
    fit.attrs.setdefault("output_units", "{}")
    fit.attrs.setdefault("output_bounds", "{}")
    with _edit_json(constant_data, "basis") as basis:
        _upgrade_basis(basis)

    closed_form = fit.children.get("closed_form")
    if closed_form is not None and "factor_index" not in closed_form:
        # Format 1 has one factor for each output.
        closed_form["factor_index"] = xr.Variable("output", np.arange(closed_form.sizes["output"]))

    statistics = fit.children.get("sample_stats")
    if statistics and "depth" in statistics and "reached_max_treedepth" not in statistics:
        statistics["reached_max_treedepth"] = statistics["depth"] >= MAX_TREE_DEPTH
    if "rvm" in fit.children:
        _upgrade_fit(fit.children["rvm"])
    if "mix" in fit.children and "spread" in fit.children["mix"]:
        _upgrade_ensemble(fit)
    if "mix" in fit.children and "sd_factor" not in fit.children["mix"]:
        mix = fit.children["mix"]
        gp = fit.children["gp"]
        mix["sd_factor"] = xr.Variable("output", np.ones(mix.sizes["output"]))
        gp["max_sd_slope"] = xr.Variable("process", np.full(gp.sizes["process"], np.inf))


def _upgrade_ensemble(fit: xr.DataTree) -> None:
    """Express an ensemble of format 2 or 3 as one process without a rough part.

    Its factor on the SD, `spread`, moves into each output's scale. That divides the standardised
    values and hence the means, and leaves the standardised variances as they are.
    """
    mix = {name: variable.values for name, variable in fit.children["mix"].data_vars.items()}
    log_sign = mix["log_sign"]
    scale = mix["scale"] * mix["spread"]
    by_component = {
        "power": np.where(log_sign, LOG_POWER, 1.0),
        "shift": mix["shift"],
        "scale": scale,
        "lower": np.full(len(scale), -np.inf),
        "upper": np.full(len(scale), np.inf),
        "ceiling": (mix["ceiling"] - mix["shift"]) / scale,
    }
    by_output = {
        "link_low": np.where(log_sign > 0, 0, -np.inf),
        "link_high": np.where(log_sign < 0, 0, np.inf),
        "link_unit": np.ones(len(scale)),
        "rvm_weight": 1 - mix["gp_weight"],
        "error": mix["error"],
        "threshold": np.full(len(scale), np.nan),
    }
    fit["mix"] = xr.Dataset(
        {name: (("output", "component"), values[:, None]) for name, values in by_component.items()}
        | {name: ("output", values) for name, values in by_output.items()}
    )
    if "rvm" in fit.children:
        closed_form = fit.children["rvm"].children["closed_form"]
        closed_form["mean"] = closed_form.dataset["mean"] / mix["spread"][:, None]

    gp = fit.children["gp"].to_dataset(inherit=False)
    blocks, scalars = np.split(gp["parameters"].values, [-3], axis=1)
    process_count = len(blocks)
    rough_blocks = np.full((process_count, 2 * gp.sizes["input"]), ABSENT)
    # The group SD, the power, and the two orders of the rough part.
    other_scalars = np.tile([ABSENT, 0, 0, 0], (process_count, 1))
    parameters = np.hstack([blocks, rough_blocks, scalars, other_scalars])
    y = mix["shift"] + mix["scale"] * gp["y"].values
    y[:, log_sign != 0] = log_sign[log_sign != 0] * np.exp(y[:, log_sign != 0])
    row_indices = "gp_row", np.arange(len(y))
    fit["gp"] = gp.drop_vars(["parameters", "parameter"], errors="ignore").assign(
        parameters=(("process", "component", "parameter"), parameters[:, None]),
        y=(("gp_row", "output"), y),
        term_tolerance=("process", np.zeros(process_count)),
        row_index=row_indices,
        group=row_indices,
    )


def _upgrade_basis(basis: dict[str, Any]) -> None:
    if basis["kind"] == "custom":
        basis.setdefault("probe", None)
    elif basis["kind"] == "Legendre":
        families = [None if entry["kind"] == "Interval" else CDF_FAMILY for entry in basis["maps"]]
        basis.setdefault("families", families)
        basis.setdefault("highest", None)
        basis.setdefault("aliased", [])


def _upgrade_emulator(emulator: xr.DataTree) -> None:
    with _edit_json(emulator, "emulator") as metadata:
        # Format 1 stored only cell emulators, without input distributions.
        cell_names = {"row_dim": "cell", "input_dim": "parameter", "quantity": "voltage"}
        metadata.setdefault("names", cell_names)
        # No format stores the default units: the quantity implies them.
        is_voltage = metadata["names"]["quantity"] == "voltage"
        metadata["default_units"] = {"curve": "mV", "time": "ms"} if is_voltage else {}
        for key in ("marginals", "seen", "output_units"):
            metadata.setdefault(key, {})
        if "freedom" in metadata["bands"]:
            metadata["bands"]["dof"] = metadata["bands"].pop("freedom")
        # Formats 1 to 3 have independent components, and no shift or gain.
        for key in ("shift_fraction", "shift_sd", "gain_sd"):
            metadata["bands"].setdefault(key, 0.0)
    if "span" not in emulator:
        identity = np.eye(metadata["settings"]["components"])
        emulator["error_mixing"] = xr.Variable(("error_source", "coordinate"), identity)
        emulator["mean_curve"] = xr.Variable("time", np.zeros(emulator.sizes["time"]))
        emulator["span"] = xr.Variable(("span_axis", "time"), np.zeros((1, emulator.sizes["time"])))
    for index in range(metadata["fits"]):
        _upgrade_fit(emulator.children[f"fit{index}"])


def _upgrade_calibration(calibration: xr.DataTree) -> None:
    summary: dict[str, Any] = {"log_evidence": np.nan, "method": "surrogate"}
    summary |= json.loads(calibration.attrs["calibration"])
    calibration.attrs["calibration"] = json.dumps(summary)
    if "findings" in calibration.attrs:
        return
    findings = [
        {"code": "message", "severity": "INFO", "values": {"message": message}, "message": message}
        for message in summary["verdict"]
    ]
    calibration.attrs["findings"] = json.dumps(findings)


def _upgrade_vessel(vessel: xr.DataTree) -> None:
    if "schemes" not in vessel.attrs:
        if "structure" not in vessel.children:
            _upgrade_vessel_to_format_2(vessel)
        _upgrade_vessel_to_format_3(vessel)
    _upgrade_fit(vessel.children["fit"])


def _upgrade_vessel_to_format_2(vessel: xr.DataTree) -> None:
    runs = vessel["runs"].to_dataset().rename(time_step="time_steps")
    vessel["runs"] = runs.assign(
        inlet=str(runs["column"].values[0]), timed=bool(runs.attrs["timed"])
    )
    structure = vessel["form"].to_dataset()
    vessel["structure"] = structure.rename(children="tree", common="common_weight")
    del vessel["form"]
    ensemble = vessel["ensemble"].to_dataset()
    vessel["ensemble"] = ensemble.rename(
        rival_children="refit_children", rival_elements="refit_elements"
    )


def _upgrade_vessel_to_format_3(vessel: xr.DataTree) -> None:
    """Upgrade a rigid vessel with one inlet, whose elements include nonlinear source terms."""
    runs = vessel.children["runs"]
    face_count = runs["faces"].size
    runs["is_inlet"] = xr.Variable("is_inlet_0", np.arange(face_count) == 0)
    runs["compliance"] = xr.Variable("compliance_0", np.zeros(face_count))

    branch_count = 2 * face_count - 3
    branch_offsets = np.arange(branch_count) * SOURCE_TERM_COUNT
    source_terms = np.add.outer(branch_offsets, NONLINEAR_SOURCE_TERMS)
    element_terms = branch_count * SOURCE_TERM_COUNT + np.arange(3 * branch_count)
    structure = vessel.children["structure"]
    term_indices = np.append(source_terms, element_terms)[structure.dataset["kept"].values]
    structure["kept"] = xr.Variable("kept_0", term_indices)
    structure["inlets"] = 1
    structure["relative"] = False
    structure["source_ridge"] = structure["correction_ridge"]

    correction = np.zeros((SOURCE_TERM_COUNT, face_count - 1))
    ensemble = vessel.children["ensemble"]
    ensemble["correction"] = xr.Variable(("correction_0", "correction_1"), correction)

    scheme = {
        "radius": float(vessel.attrs.pop("spectral_radius")),
        "stage_pressure": False,
        "rings": bool(vessel.attrs.pop("rings")),
    }
    vessel.attrs["schemes"] = json.dumps([scheme] * runs["time_steps"].size)


@contextmanager
def _edit_json(node: xr.DataTree, attribute: str) -> Iterator[dict[str, Any]]:
    """Yield the parsed JSON `attribute` of `node`, and write it back afterwards."""
    content = json.loads(node.attrs[attribute])
    yield content
    node.attrs[attribute] = json.dumps(content)


class _StandIn:
    pass


class _TupleStandIn(_StandIn, tuple[Any, ...]):
    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)


@cache  # pickle writes a repeated class as a back-reference, so its identity affects the hash
def _get_stand_in_class(module: str, class_name: str, base: type) -> Any:
    return type(class_name, (base,), {"__module__": f"bayes_cardio.{module}"})
