"""Runs a few lines of Python under the recorder."""

import sys
import tempfile
import textwrap
from pathlib import Path

from onnxprof.profiler.program.launcher import run_program
from onnxprof.profiler.program.sessions import read_recorded
from tests import graphs

PRELUDE = """
import os, sys, time, numpy as np, onnxruntime as ort
def opened(model="mlp.onnx", providers=("CPUExecutionProvider",), threads=1):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    return ort.InferenceSession(model, options, providers=list(providers))
def feed(rows=1, value=1):
    return {"x": np.full((rows, 8), value, "f")}
"""


def program(code):
    graphs.save(graphs.mlp(width=8, rows="rows"), Path("mlp.onnx"))
    Path("app.py").write_text(PRELUDE + textwrap.dedent(code))
    return [sys.executable, "app.py"]


def recorded(code, status=0):
    folder = Path(tempfile.mkdtemp(dir=".")).absolute()
    assert run_program(program(code), folder).status == status
    return read_recorded(folder, folder / "kept")
