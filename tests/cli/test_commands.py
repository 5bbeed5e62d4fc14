import pytest
import typer

from bayes_cardio.cli.commands import app

# Typer derives an option from its parameter's name, so renaming a parameter would change these.
RELEASED_OPTIONS = {
    "demo": "out methods method seed",
    "run": "out example results workers timeout allow-stale retry prob",
    "design": "out",
    "fit": (
        "out outputs inputs methods method degree q-norm interaction bounds distribution "
        "categories groups noise folds test prob seed"
    ),
    "predict": "out prob",
    "propagate": "out bounds distribution samples threshold quantiles prob seed",
    "calibrate": "out bounds distribution runs workers timeout allow-stale prob seed",
    "report": "test",
    "flow fit": (
        "out methods method degree period transient train-share model inlets run noise prob seed"
    ),
    "flow condense": "out method inlet time-step model noise seed",
    "flow simulate": "out steps prob seed",
    "flow export": "out",
    "flow calibrate": "units out model inputs sigma runs workers timeout allow-stale prob seed",
    "ap simulate": (
        "out cells sd amplitude start width beats cycle-length record duration sampling csv seed"
    ),
    "ap emulate": "out variant method embedding components degree members cells test prob seed",
    "ap predict": "out prob",
    "ap calibrate": (
        "out noise-sd inputs sigma amplitude start width beats cycle-length runs timeout prob seed"
    ),
}


def collect_options(group, prefix=""):
    options = {}
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            options |= collect_options(command, f"{prefix}{name} ")
        else:
            options[prefix + name] = {flag for item in command.params for flag in item.opts}
    return options


def test_commands_keep_released_options():
    options = collect_options(typer.main.get_command(app))
    for name, expected in RELEASED_OPTIONS.items():
        assert options[name] >= {f"--{option}" for option in expected.split()}, name


@pytest.mark.parametrize("name", RELEASED_OPTIONS)
def test_help_exists_for_each_command(command, name):
    assert f"Usage: bayes-cardio {name}" in command(*name.split(), "--help").out
