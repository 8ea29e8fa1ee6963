import functools
import os
import sys
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

import onnxprof
from onnxprof.measure import host, process
from onnxprof.measure.process import Interpreter
from tests import graphs
from tests.forking import Forked

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# The tests run side by side, which would make the machine busy for each of them.
os.environ["ONNXPROF_IGNORE_LOAD"] = "1"
# The tests start thousands of processes, in each of which numpy's pool would spin for 0.1 s.
os.environ["OPENBLAS_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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


@pytest.fixture(scope="session", autouse=True)
def unforked_start():
    """Has plain workers forked, and gives the product's own way to start one."""
    usual = process.start_worker

    def start(python, env, log):
        if env or python != sys.executable or sys.platform != "linux":
            return usual(python, env, log)
        return Forked(str(process.WORKER_SCRIPT), process.child_environment({}), log)

    with mock.patch.object(process, "start_worker", start):
        yield usual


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
