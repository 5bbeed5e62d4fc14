"""The options that several commands share, and their parsers."""

import csv
import re
import shlex
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Context, Option

from bayes_cardio.errors import BayesCardioError, require

Out = Annotated[Path, Option("--out", metavar="DIR", help="The output directory.")]
OutCsv = Annotated[
    Path | None, Option("--out", metavar="FILE", help="The CSV file to write.  [default: print]")
]
TargetsPath = Annotated[
    Path, Argument(metavar="TARGETS", help="A table with the columns output, value, sd and unit.")
]
Methods = Annotated[
    list[str],
    Option(
        "--methods",
        "--method",
        metavar="NAMES",
        help="Inference methods, such as auto, gp, ols, rvm, laplace, advi and nuts. gp-nuts is "
        "the exact counterpart of auto and gp.",
    ),
]
Degree = Annotated[str, Option(metavar="N|auto", help="The maximum total degree of a term.")]
Prob = Annotated[float, Option(help="The probability of the credible intervals.")]
Seed = Annotated[int, Option(min=0, metavar="N", help="The same seed gives the same result.")]
Bounds = Annotated[
    list[str] | None,
    Option(metavar="[NAME=]LOW:HIGH", help="A uniform input. Without NAME, all other inputs."),
]
Distributions = Annotated[
    list[str] | None,
    Option(
        "--distribution",
        metavar="[NAME=]CALL",
        help='An input distribution from scipy.stats, such as "r=norm(1, 0.1)", or a number '
        "that fixes the input.",
    ),
]
MaxRuns = Annotated[
    int | None,
    Option(
        "--runs",
        metavar="N",
        help="The maximum number of simulator runs.  [default: 2000; 4000 for a cell; 5e6 for smc]",
    ),
]
CalibrationNoise = Annotated[
    list[str] | None,
    Option(
        "--noise",
        metavar="[OUTPUT=]NAME",
        help="auto, independent, correlated, student or lognormal.  [default: auto]",
    ),
]
CalibrationMethod = Annotated[
    Literal["surrogate", "smc"],
    Option("--method", help="smc is exact, and takes 100,000 runs or more."),
]
Sigma = Annotated[float, Option(help="The prior SD of each input's logarithm.")]
Workers = Annotated[
    int | None,
    Option(
        min=1,
        metavar="N",
        help="The number of processes.  [default: every core for svzerod, otherwise 1]",
    ),
]
Timeout = Annotated[
    float | None,
    Option(metavar="SECONDS", help="Stop a run after this time, and count it as failed."),
]
AllowStale = Annotated[
    bool, Option("--allow-stale", help="Reuse finished runs even if the simulator has changed.")
]


def parse_calibration_noise(entries: list[str] | None) -> str | dict[str, str]:
    """Convert ``--noise`` of the commands that calibrate to the argument `noise`."""
    parts = (entry.rpartition("=") for entry in entries or ["auto"])
    names = {output.strip(): name.strip().casefold() for output, _, name in parts}
    if "" not in names:
        return names
    if len(entries or ()) > 1:
        raise BadParameter("Pass one NAME, or OUTPUT=NAME for each output.", param_hint="--noise")
    return names[""]


def check_noise_model(name: str | None) -> str | None:
    """Validate ``--noise`` as Typer's callback. An unregistered name is a usage error."""
    if name is None:
        return None
    from bayes_cardio.surrogates.methods import resolve_noise_model

    try:
        resolve_noise_model(name)
    except BayesCardioError as error:
        raise BadParameter(str(error)) from error
    return name


def check_prob(prob: float) -> None:
    """Validate ``--prob`` before a workflow that does not use it, as only the report does."""
    from bayes_cardio.core.labels import check_probability

    check_probability(prob)


def parse_names(texts: Sequence[str] | None, valid_names: Collection[str] = ()) -> list[str]:
    """Parse a repeatable, comma-separated option. A name in `valid_names` may contain commas."""
    names = []
    for text in texts or ():
        if text in valid_names:
            names.append(text)
        else:
            names += next(csv.reader([text], skipinitialspace=True))
    return list(dict.fromkeys(name.strip() for name in names if name.strip()))


def parse_degree(text: str) -> int | Literal["auto"]:
    """Parse ``--degree``."""
    if text.lower() == "auto":
        return "auto"
    require(text.isdecimal(), f"--degree must be a non-negative integer or auto; got {text!r}.")
    return int(text)


def parse_marginals(
    bounds: Sequence[str] | None, distributions: Sequence[str] | None, input_names: Sequence[str]
) -> dict[str, Any]:
    """Parse ``--bounds`` and ``--distribution`` into marginals by input name.

    An entry without a name applies to all inputs that have no entry of their own.
    """
    marginals: dict[str, Any] = {}
    for texts, parse_value in ((bounds, _parse_bounds), (distributions, _parse_distribution)):
        for text in texts or ():
            name, value = _split_assignment(text, input_names)
            require(name not in marginals, f"{text!r} specifies an input again. Pass each once.")
            marginals[name] = parse_value(value)
    if "" not in marginals:
        return marginals
    default = marginals.pop("")
    return dict.fromkeys(input_names, default) | marginals


def parse_thresholds(texts: Sequence[str] | None, outputs: Sequence[str]) -> dict[str, Any]:
    """Parse each ``--threshold NAME=VALUE``. NAME is optional if there is only one output.

    Returns:
        By output name, a number, or a list if the name is repeated.
    """
    levels: dict[str, list[float]] = {}
    for text in texts or ():
        name, value = _split_output_assignment(text, outputs)
        require(
            name or len(outputs) == 1, f"Write --threshold as NAME={value}, for one of {outputs}."
        )
        levels.setdefault(name or outputs[0], []).append(_parse_number("--threshold", text, value))
    return {name: values if len(values) > 1 else values[0] for name, values in levels.items()}


def parse_output_bounds(texts: Sequence[str] | None, outputs: Sequence[str]) -> dict[str, Any]:
    """Parse each ``--output-bounds [NAME=]LOW:HIGH``. Without NAME, it bounds all other outputs."""
    bounds: dict[str, tuple[float, float]] = {}
    for text in texts or ():
        name, value = _split_output_assignment(text, outputs)
        require(name not in bounds, f"{text!r} bounds an output again. Pass each once.")
        message = (
            "--output-bounds must be LOW:HIGH with LOW < HIGH, as in fraction=0:1 or volume=0:; "
            f"got {text!r}."
        )
        try:
            low, high = (end.strip() for end in re.split("[:,]", value.strip("()[]")))
            bounds[name] = float(low or "-inf"), float(high or "inf")
        except ValueError as error:
            raise BayesCardioError(message) from error
        require(bounds[name][0] < bounds[name][1], message)
    if "" not in bounds:
        return bounds
    default = bounds.pop("")
    return dict.fromkeys(outputs, default) | bounds


def parse_failed_values(texts: Sequence[str] | None, outputs: Sequence[str]) -> dict[str, Any]:
    """Parse each ``--failed-value [NAME=]VALUE`` into a list of numbers by output name."""
    markers: dict[str, list[float]] = {}
    for text in texts or ():
        name, value = _split_output_assignment(text, outputs)
        for output in [name] if name else outputs:
            markers.setdefault(output, []).append(_parse_number("--failed-value", text, value))
    return markers


def format_settings(context: Context) -> dict[str, str]:
    """Return a report's settings: the running command with every option, to reproduce it."""
    words = context.command_path.split()
    for parameter in context.command.params:
        flag = parameter.opts[0]
        argument = context.params.get(parameter.name or "")
        values = argument if isinstance(argument, list | tuple) else [argument]
        for value in values:
            if value is None or value is False:
                continue
            if value is True:
                words.append(flag)
            elif flag.startswith("-"):
                words.append(f"{flag}={value}")
            else:
                words.append(str(value))
    return {"Command": shlex.join(words)}


def _split_assignment(text: str, input_names: Sequence[str]) -> tuple[str, str]:
    """Split ``NAME=VALUE``. The name is empty if `text` is only a value."""
    # A name may contain "=" and brackets, and so may a distribution's arguments.
    matches = [name for name in input_names if re.match(rf"\s*{re.escape(name)}\s*=", text)]
    name = max(matches, key=len, default="")
    value = text.strip().removeprefix(name).lstrip(" =")
    require(
        "=" not in value.partition("(")[0],
        f"{text!r} does not start with the name of an input. They are {', '.join(input_names)}.",
    )
    return name, value


def _split_output_assignment(text: str, outputs: Sequence[str]) -> tuple[str, str]:
    """Split ``[NAME=]VALUE``, where NAME is one of `outputs`, and VALUE contains no "="."""
    from bayes_cardio.core.labels import create_unknown_name_error

    name, _, value = (part.strip() for part in text.rpartition("="))
    if name and name not in outputs:
        raise create_unknown_name_error(name, outputs, "output")
    return name, value


def _parse_number(flag: str, text: str, value: str) -> float:
    try:
        return float(value)
    except ValueError as error:
        raise BayesCardioError(f"{flag} {text!r} does not end in a number.") from error


def _parse_distribution(text: str) -> Any:
    """Parse a call of a distribution, or a number, which is an int if it is written as one."""
    from bayes_cardio.distributions.marginals import parse_distribution

    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return parse_distribution(text)


def _parse_bounds(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, re.split("[:,]", text.strip("()[]")))
    except ValueError as error:
        raise BayesCardioError(
            f"Cannot parse the bounds {text!r}. Write them as in radius=0.5:1.5. To fix an "
            "input, pass --distribution NAME=NUMBER."
        ) from error
    return low, high
