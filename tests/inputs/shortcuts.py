"""Ways to skip the parts of a run that a test of inputs, results or flags does not read."""

import pkgutil
from pathlib import Path

import pytest

from onnxprof.graph.model import open_model
from onnxprof.inputs.declared import declared_inputs
from onnxprof.inputs.input_planner import InputPlanner
from onnxprof.inputs.sources.model_files import resolve
from onnxprof.inputs.user_data import Reader
from onnxprof.inputs.workload import Point
from onnxprof.profiler import peaks
from onnxprof.results.settings import make_settings
from onnxprof.runtime.context import Context
from tests import graphs


@pytest.fixture
def no_peaks(monkeypatch):
    """Do not measure the machine's peak compute and bandwidth, which most tests never read."""
    monkeypatch.setattr(peaks, "_plans", lambda *_: [])


def sources_of(*models, **options):
    return resolve(models, make_settings(options), Context(Path()))


def opened(model):
    """Open a model, given as a path or as a `ModelProto`."""
    path = Path(model) if isinstance(model, str | Path) else graphs.save(model, Path("model.onnx"))
    return open_model(path, "model", Path())


def read_samples(model, path):
    return Reader(declared_inputs(opened(model))).read(Path(path))


def planner_of(model, data=None, **options):
    arrays = read_samples(model, data)[0].arrays if data else {}
    return InputPlanner(opened(model), make_settings(options), arrays)


def first_guess(model, data=None):
    """Describe the inputs that would be tried first."""
    workload = next(planner_of(model, data).candidates(Point()))
    return workload.describe(workload.default_batch)


def in_this_process(function, arguments, *_, **__):
    """Stands in for `call_in_child`. A test process imports torch anyway, which takes seconds."""
    return pkgutil.resolve_name(function)(**arguments)
