"""Run the manual's examples and the notebooks in this process, which has the libraries loaded."""

import ast
import io
import json
from contextlib import redirect_stdout

import matplotlib.pyplot as plt
import pytest
from matplotlib.figure import Figure

from tests.examples.sources import EXAMPLES, NOTEBOOKS


@pytest.fixture(autouse=True)
def isolate_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A page's figures are built but not rasterised. tests/report checks the images.
    monkeypatch.setattr("bayes_cardio.report.style.encode_png", lambda figure: b"")
    yield
    plt.close("all")


@pytest.fixture
def run_page():
    """Run the Python blocks of a page in order, and return their variables."""

    def run_blocks(name):
        namespace = {}
        for block in EXAMPLES[name]:
            exec(compile(block, name, "exec"), namespace)
        return namespace

    return run_blocks


@pytest.fixture
def run_notebook():
    """Run a notebook and return its variables. Each cell must give the stored kinds of output."""

    def run_cells(name):
        namespace = {}
        cells = json.loads(NOTEBOOKS[name].read_bytes())["cells"]
        for index, cell in enumerate(cells):
            if cell["cell_type"] == "code":
                location = f"{name}, cell {index}"
                assert cell["execution_count"], location
                output_kinds = run_cell("".join(cell["source"]), location, namespace)
                assert output_kinds == get_stored_output_kinds(cell), location
        return namespace

    return run_cells


def run_cell(source, location, namespace):
    """Run a cell as Jupyter does, and return the kinds of output that it would show."""
    module = ast.parse(source)
    has_result = isinstance(module.body[-1], ast.Expr)
    expression = ast.Expression(module.body.pop().value if has_result else ast.Constant(None))
    with redirect_stdout(io.StringIO()) as stdout:
        exec(compile(module, location, "exec"), namespace)
        result = eval(compile(ast.fix_missing_locations(expression), location, "eval"), namespace)
    contents = {
        "stdout": stdout.getvalue(),
        "text/plain": plt.get_fignums() or (result is not None and repr(result)),
        "text/html": getattr(result, "_repr_html_", str)(),
        "image/png": plt.get_fignums() or (isinstance(result, Figure) and result.axes),
    }
    plt.close("all")
    return {kind for kind, content in contents.items() if content}


def get_stored_output_kinds(cell):
    return {kind for output in cell["outputs"] for kind in output.get("data") or [output["name"]]}
