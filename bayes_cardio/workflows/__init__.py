"""The work of each command, as a Python function.

A workflow takes plain arguments, writes its result files through an `OutputDirectory`, and returns
a record. It prints nothing: `report` turns the record into a page, and `cli` into terminal output.
This module holds what several workflows share.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

from bayes_cardio import tables
from bayes_cardio.core.model import Model
from bayes_cardio.errors import BayesCardioError, require
from bayes_cardio.findings import Finding
from bayes_cardio.io.files import FilePath, OutputDirectory, expand_path
from bayes_cardio.io.storage import load
from bayes_cardio.tables.columns import select_columns

type ProgressCallback = Callable[[Finding], object]
# An argument, or a function that computes it from the names that are valid in it. Those names are
# known only once the workflow has read its table or model.
type Deferred[Value] = Value | Callable[[Sequence[str]], Value]


def ignore_progress(finding: Finding) -> None:
    """Do nothing. This is the default `ProgressCallback`."""


def resolve_argument[Value](argument: Deferred[Value], valid_names: Sequence[str]) -> Value:
    """Return the value of a `Deferred` argument."""
    return argument(valid_names) if callable(argument) else argument


def load_model(path: FilePath) -> Model:
    """Load a saved `Model`, and raise if `path` holds another kind of result."""
    file = expand_path(path)
    if file.is_dir():
        candidates = ", ".join(map(str, sorted(file.glob("*.nc")))) or "it contains none"
        raise BayesCardioError(f"{file} is a directory. Pass the file of one model: {candidates}.")
    model = load(file)
    require(
        isinstance(model, Model),
        f"{file} holds a {type(model).__name__}; expected a model of inputs. For a vessel, use the "
        "`flow` commands.",
    )
    return model


def select_model_inputs(model: Model, table: pd.DataFrame) -> pd.DataFrame:
    """Select the input columns: by name, or by position if `table` or `model` has no names."""
    names = model.domain.names
    has_header = table.attrs["header"]
    has_default_names = names == tuple(f"x{index}" for index in range(len(names)))
    omitted_names = model.domain.fixed_values.keys() - set(table)  # the model fills these in
    names = tuple(name for name in names if name not in omitted_names)
    if set(names) <= set(table) or (has_header and not has_default_names):
        categories = model.domain.categories
        text_columns = [name for name in categories if categories[name].has_text_levels]
        return select_columns(table, names, text_columns)
    values = tables.numbers(table)
    return values if has_header else values.set_axis(range(values.shape[1]), axis=1)


def check_output_path(path: FilePath, writer: str, input_paths: Sequence[FilePath | None]) -> Path:
    """Check that `writer` may write the single file `path`, and return the path to save to."""
    file = expand_path(path)
    directory = OutputDirectory(file.parent, writer, input_paths)
    directory.check_writable([file.name])
    return directory / file.name
