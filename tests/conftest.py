import functools
import os
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

import onnxprof
from onnxprof.report import page
from onnxprof.runtime import host
from onnxprof.runtime.workers.process import Interpreter
from tests import graphs
from tests.null_gpu.fixtures import measured, measured_here, on_null_device, preload  # noqa: F401

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# The tests run side by side, which would make the machine busy for each of them.
os.environ["ONNXPROF_IGNORE_LOAD"] = "1"
# The tests start thousands of processes, in each of which numpy's pool would spin for 0.1 s.
os.environ["OPENBLAS_NUM_THREADS"] = "1"


# A test with one of these fixtures, or in one of these files, needs a browser, a notebook's kernel,
# a compiler or a package beyond the runtime. `make quick` leaves it out.
EXTRA_FIXTURES = {"browser", "preload", "old_python", "webgpu", "intel_python", "node", "headers"}
EXTRA_FILES = {"test_notebooks.py", "test_cluster.py", "test_export.py"}
EXTRA_FILES |= {"test_windows.py", "test_arm.py", "test_slim.py", "test_qnn.py"}
SLOWEST_FILES = {"test_windows.py", "test_guides.py", "test_null_device.py", "test_tune_program.py"}
SLOWEST_FILES |= {"test_on_gpu.py"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # These few take longest, and would otherwise be left to run alone at the end.
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)
    for item in items:
        if EXTRA_FIXTURES.intersection(item.fixturenames) or item.path.name in EXTRA_FILES:
            item.add_marker("extra")
        # To stay under 20 minutes, CI runs only test_exploring.py in Firefox as well as Chromium.
        if "[firefox" in item.name and item.path.name != "test_exploring.py":
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_report(monkeypatch):
    """Leave report.html empty, for a test that saves a result and never reads the page."""
    monkeypatch.setattr(page, "report_html", lambda _: "")


@pytest.fixture(scope="session", autouse=True)
def export_cache(tmp_path_factory):
    """One cache for all test processes, so that a model is exported once."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "models"
    os.environ["ONNXPROF_MODELS"] = str(folder)
    return folder


@pytest.fixture(scope="session", autouse=True)
def _this_runtime_is_asked_once():
    """Other interpreters, and every command that runs in a process of its own, still ask."""
    find, own = host.find_runtime, functools.cache(lambda: find(Interpreter()))
    with mock.patch.object(
        host, "find_runtime", lambda i: own() if i == Interpreter() else find(i)
    ):
        yield


@pytest.fixture
def mlp_file(tmp_path):
    return graphs.save(graphs.mlp(), tmp_path / "mlp.onnx")


@pytest.fixture(scope="session")
def swept(tmp_path_factory):
    """The folder of a small network's profile at three batch sizes."""
    folder = tmp_path_factory.mktemp("swept")
    model = graphs.save(graphs.cnn(size=64), folder / "cnn.onnx")
    onnxprof.profile(model, batch=[1, 2, 8], provider="cpu", threads=1, runs=24, out=folder / "out")
    return folder / "out"
