"""Write docs/api.md from the docstrings of the public names: ``python docs/make_api.py``."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import bayes_cardio as bc

PAGE = Path(__file__).with_name("api.md")

_EMULATOR = (
    "parameters frames fits unit predict to_datatree draw_coordinates matching moments save "
    "from_stored"
)
_PARAMETRIC = "parameters inputs matching unit"
# The public methods and properties of each class, and the public functions of each module that has
# no `__all__`. A member that is not listed is private.
PUBLIC_MEMBERS = {
    "bc.Basis": "terms constant design",
    "bc.BayesCardioWarning": "finding",
    "bc.Calibration": "verdict posterior summary to_datatree save from_stored",
    "bc.Categories": "codes positions",
    "bc.Emulator": _EMULATOR,
    "bc.Finding": "from_text from_dict to_dict",
    "bc.Fit": (
        "terms log_signs estimate sampled draw_output method training_rows coefficients kept "
        "noise_sd relative_error autocorrelation covariance draws diagnostics converged "
        "convergence to_datatree save to_stored from_stored"
    ),
    "bc.Legendre": "learn relearned products_by_degree degrees design",
    "bc.Model": (
        "domain axes predictives draw_functions predict estimates unit check_observed_curve "
        "get_design_marginals functions to_datatree save to_stored from_stored"
    ),
    "bc.Regressor": "fit predict",
    "bc.RVM": "costs",
    "bc.Simulator": "domain axes check get_checkpoint_identity save",
    "bc.ap.Cell": _PARAMETRIC,
    "bc.ap.Emulator": _EMULATOR,
    "bc.ap.Protocol": "settings end frames segments",
    "bc.datasets": "aorta synthetic_aorta",
    "bc.flow.Conditions": (
        "inflows period read to_svzerod to_json save parameters with_parameters scaled table "
        "names_at"
    ),
    "bc.flow.Export": "describe save",
    "bc.flow.Inflow": "flow",
    "bc.flow.Network": f"{_PARAMETRIC} with_parameters",
    "bc.flow.RCR": "values",
    "bc.flow.Resistance": "values",
    "bc.flow.Vessel": (
        "inlet inlets outlets branches walls warning simulate saved_steps export under "
        "to_datatree plan describe save"
    ),
    "bc.flow.VesselModel": "measures domain estimates save",
    "bc.flow.Waveform": "period at to_svzerod",
    "bc.report.ap": "features modes population predictions reconstruction",
    "bc.report.vessel": "tree validation waveforms",
}

# A Google-style section: its title, then indented lines, which may hold blank lines.
SECTION = re.compile(r"^([A-Z][a-z]+):\n((?:\n* {4}.*\n)+)", re.MULTILINE)
# The start of an item in a section, such as "x, y: " or "**options: ".
ITEM = re.compile(r"^(\*{0,2}[\w.]+(?:, \*{0,2}[\w.]+)*):(?: |\n +)", re.MULTILINE)


def list_public_objects(module: ModuleType, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield each public function and class of `module`, and then of its public modules."""
    names = getattr(module, "__all__", None) or PUBLIC_MEMBERS[prefix].split()
    members = {f"{prefix}.{name}": getattr(module, name) for name in sorted(names, key=str.lower)}
    yield from ((name, value) for name, value in members.items() if callable(value))
    for name, value in members.items():
        if isinstance(value, ModuleType):
            yield from list_public_objects(value, name)


def format_signature(value: Any) -> str:
    if isinstance(value, property | cached_property):
        return ""
    if isinstance(value, type) and issubclass(value, BaseException):
        return ""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def format_docstring(name: str, docstring: str | None) -> str:
    """Convert the Google-style `docstring` of the object `name` to Markdown."""
    docstring = inspect.cleandoc(docstring or "")
    is_generated = docstring.startswith(f"{name.rpartition('.')[2]}(")  # by `dataclass`
    if not docstring or is_generated:
        raise ValueError(f"{name} has no docstring")
    return SECTION.sub(lambda match: format_section(*match.groups()), docstring + "\n").rstrip()


def format_section(title: str, body: str) -> str:
    """Format a section as a list if it consists of named items, and otherwise as prose."""
    body = textwrap.dedent(body)
    if title in ("Example", "Examples"):
        return f"*{title}:*\n\n```pycon\n{body}```\n"
    item_count = len(re.findall(r"^\S", body, re.MULTILINE))
    if len(ITEM.findall(body)) == item_count:
        items = ITEM.sub(r"- `\1`: ", body)
        return f"*{title}:*\n\n" + re.sub(r"^ {4}", "  ", items, flags=re.MULTILINE)
    separator = "\n\n" if body.startswith("- ") else " "
    return f"*{title}:*{separator}{body}"


def format_member(class_name: str, owner: type, name: str) -> str:
    """An override without a docstring takes that of its base class."""
    signature = format_signature(getattr(owner, name))
    docstrings = (getattr(base, name).__doc__ for base in owner.__mro__ if name in vars(base))
    text = format_docstring(f"{class_name}.{name}", next(filter(None, docstrings), None))
    return f"**`.{name}{signature}`** {text}"


def create_page() -> str:
    parts = ["# API reference", "Written from the docstrings by `python docs/make_api.py`."]
    for name, value in list_public_objects(bc, "bc"):
        module_heading = f"## {name.rpartition('.')[0]}"
        if module_heading not in parts:
            parts.append(module_heading)
        parts.append(f"### {name}")
        parts.append(f"`{name}{format_signature(value)}`")
        parts.append(format_docstring(name, value.__doc__))
        for member in PUBLIC_MEMBERS.get(name, "").split():
            parts.append(format_member(name, value, member))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(create_page(), encoding="utf-8")
