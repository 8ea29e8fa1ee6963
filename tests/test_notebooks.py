"""The notebooks, executed with a few runs in place of their own budget."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
SMALL = """
OPTIONS |= {"runs": 2, "warmup": 0}
if isinstance(OPTIONS.get("batch"), list):
    OPTIONS["batch"] = [1, 2]
"""


def shown(notebook):
    """Return, for each code cell, the MIME types of the value that it displays."""
    return [
        {kind for out in cell.outputs if out.output_type == "execute_result" for kind in out.data}
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]


@pytest.mark.parametrize(
    "path",
    [NOTEBOOKS[0], *(pytest.param(path, marks=pytest.mark.slow) for path in NOTEBOOKS[1:])],
    ids=lambda path: path.stem,
)
def test_a_notebook_runs_and_shows_what_was_committed(path):
    notebook = nbformat.read(path, as_version=4)
    committed = shown(notebook)
    (parameters,) = (c for c in notebook.cells if "parameters" in c.metadata.get("tags", ()))
    parameters.source += SMALL
    NotebookClient(notebook, timeout=600).execute()
    assert shown(notebook) == committed
    assert {"text/html", "image/png"} <= set().union(*committed)


def test_a_source_line_in_a_notebook_is_named_after_its_cell():
    code = "import inspect; from onnxprof.graph.source_lines import innermost"
    where = "print(innermost([(inspect.currentframe().f_code.co_filename, 7, 'x')])[0][0])"
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, (code, where))))
    NotebookClient(notebook).execute()
    assert notebook.cells[1].outputs[0].text == "In[2]:7\n"
