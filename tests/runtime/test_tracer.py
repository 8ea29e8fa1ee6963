"""How the tracer loads a model, with a stand-in for its worker."""

from pathlib import Path
from unittest import mock

from onnxprof.runtime.devices.providers import provider_named
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.runtime.timers.tracer import Tracer
from onnxprof.runtime.workers.process import WorkerError


def test_a_model_that_can_be_neither_saved_nor_bound_is_still_traced(tmp_path):
    plain_loads = []

    def ask(method, **arguments):
        if method == "bind" or "graph" in arguments:
            raise WorkerError("refused")
        plain_loads.append(method)

    plan = mock.Mock(config=SessionConfig(Path("model.onnx"), provider_named("cuda")))
    tracer = Tracer(plan, None, on_device=True)
    tracer._worker = mock.Mock(ask=ask)
    tracer._load(tmp_path)
    assert not tracer._bind(tmp_path)
    assert plain_loads == ["load", "load"]
