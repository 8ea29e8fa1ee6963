import os

import pytest
from hypothesis import HealthCheck, settings

import onnxprof
from tests import graphs

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# The tests run side by side, which would make the machine busy for each of them.
os.environ["ONNXPROF_IGNORE_LOAD"] = "1"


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
