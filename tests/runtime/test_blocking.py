"""The check of whether a provider's nodes wait for its device."""

from pathlib import Path

import pytest

from onnxprof.results.case import Case
from onnxprof.results.settings import Settings
from onnxprof.runtime.session_config import config_for
from onnxprof.runtime.timers.blocking_launches import check_blocking
from onnxprof.runtime.workers.calls import CallingWorker
from onnxprof.runtime.workers.process import Interpreter


@pytest.mark.parametrize(("call_ms", "calls"), [(1, 32), (500, 5), (2000, 3)])
def test_a_slow_device_gets_fewer_calls(call_ms, calls, monkeypatch, tmp_path):
    asked, ask = [], CallingWorker.ask

    def with_that_time(worker, action, *wait, **arguments):
        reply = ask(worker, action, *wait, **arguments)
        if action == "run":
            asked.append(arguments["calls"])
            reply["ms"] = [call_ms] * arguments["calls"]
        return reply

    monkeypatch.setattr(CallingWorker, "ask", with_that_time)
    config = config_for(Case("", "cpu", threads=1), Path(), Settings(), ())
    check_blocking(Interpreter(), config, tmp_path)
    assert sum(asked) == calls
