import contextlib
import os
import signal

import psutil
import pytest

from onnxprof.bench import scheduler
from onnxprof.bench.samplers import HeldWorker
from onnxprof.bench.scheduler import Schedule
from onnxprof.errors import InputError
from onnxprof.graph.builder import layered_model
from onnxprof.results.case import Case
from onnxprof.results.measurement import Fault
from onnxprof.results.settings import make_settings
from onnxprof.runtime.context import Context
from onnxprof.runtime.devices import machine
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.runtime.devices.runtime import Runtime, failure_cause, find_runtime
from onnxprof.runtime.host import working_host
from onnxprof.runtime.plan import built_plan
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.runtime.workers.process import Interpreter, WorkerError, WorkerProcess, fault_in, tidy
from tests import graphs
from tests.running import quick, wait_for


def test_a_worker_has_telemetry_off_and_is_paused_between_requests(mlp_file, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    with WorkerProcess(Interpreter()) as worker:
        worker.ask("load", config=SessionConfig(mlp_file).message())
        process = psutil.Process(worker.pid)
        assert process.environ()["ORT_DISABLE_TELEMETRY"] == "1"
        wait_for(lambda: process.status() == psutil.STATUS_STOPPED, "the pause")
    assert not process.is_running()


def test_a_crash_is_named(mlp_file):
    with WorkerProcess(Interpreter()) as worker:
        worker.ask("load", config=SessionConfig(mlp_file).message())
        os.kill(worker.pid, signal.SIGSEGV)
        with pytest.raises(WorkerError, match="Segmentation fault") as caught:
            worker.ask("describe")
    assert caught.value.fatal


@pytest.mark.e2e
def test_a_hang_fails_the_case(monkeypatch):
    ask, timeouts = WorkerProcess.ask, []

    def impatient(worker, method, wait_s=None, **arguments):
        """Give up on a call of the model at once, and leave starting and loading their time."""
        if method in ("run", "save_outputs", "survey"):
            timeouts.append(wait_s or worker._timeout_s)
            wait_s = 0.1
        return ask(worker, method, wait_s, **arguments)

    monkeypatch.setattr(WorkerProcess, "ask", impatient)
    (case,) = quick(graphs.looping(turns=10**12), timeout=77).cases.itertuples()
    assert (case.status, "--timeout" in case.reason, timeouts[0]) == ("failed", True, 77)


@pytest.mark.e2e
def test_running_out_of_memory_costs_one_case():
    cases = quick(graphs.greedy_for_memory(), batch=[1, 8, 10**12]).cases
    assert list(cases["status"]) == ["ok", "failed", "skipped"]
    assert "out of memory" in cases["reason"][1]
    assert "its inputs alone take" in cases["reason"][2]
    assert cases["latency_ms"][1:].isna().all()


@pytest.mark.e2e
def test_cases_that_do_not_fit_together_run_in_groups_and_say_so(monkeypatch):
    monkeypatch.setattr(scheduler, "available_bytes", lambda: 0)
    result = quick(graphs.mlp(), batch=[1, 2])
    assert list(result.cases["status"]) == ["ok", "ok"]
    assert "batch 1 | batch 2" in " ".join(repr(result).split())


@pytest.mark.e2e
def test_session_options_reach_the_runtime_and_wrong_ones_are_refused():
    options = {"optimization.disable_specified_optimizers": "NchwcTransformer;ConvActivationFusion"}
    assert "Relu" in set(
        quick(graphs.cnn(), opt="extended", session_option=options).kernels.op_type
    )
    with pytest.raises(InputError, match="refuses a --session-option"):
        quick(graphs.mlp(), session_option={"no_such_field": "1"})


def test_an_interpreter_without_the_runtime_is_refused():
    with pytest.raises(InputError, match="cannot run a worker"):
        find_runtime(Interpreter("false"))


def test_a_containers_quota_limits_the_threads(tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text("150000 100000")
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    assert machine.usable_cores() == 1


def test_causes_are_read_from_what_the_runtime_prints(mlp_file):
    config = SessionConfig(mlp_file, provider_named("OpenVINOExecutionProvider"))
    assert failure_cause(
        config, WorkerError(""), ["libtbb.so.12: cannot open shared object"]
    ).startswith("libtbb.so.12")
    packages = {"onnxruntime": "1.32.0", "onnxruntime-gpu": "1.32.0"}
    both = Runtime(Interpreter(), "3.11", "1.32.0", [], [], packages)
    assert "pip uninstall onnxruntime onnxruntime-gpu" in both.clash()
    noisy = "[ONNXRuntimeError] : 1 : FAIL : /src/model.cc:18 onnxruntime::Load(int) \x1b[1mbad"
    assert tidy(noisy) == "bad"


@pytest.mark.parametrize(
    ("message", "out_of_memory"),
    [
        ("CUDA failure 2: out of memory ; GPU=0", True),
        ("CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED", True),
        ("Failed to allocate memory for requested buffer of size 64", True),
        ("Gather node. Name:'std::bad_alloc' Status Message: index out of range", False),
        ("CUDA failure 700: an illegal memory access; this is not out of memory", False),
        ("Load model from /data/MemoryError/m.onnx failed", False),
    ],
)
def test_only_a_failed_allocation_counts_as_out_of_memory(message, out_of_memory):
    assert (fault_in(message) is Fault.OUT_OF_MEMORY) == out_of_memory


def test_fixed_memory_is_not_multiplied_by_the_batch():
    # 500 MB are fixed and each sample takes 10. A further 100 only appear in the first call.
    assert scheduler.expected_mb([(1, 500, 510)], 16) == 660
    assert scheduler.expected_mb([(1, 500, 610), (2, 500, 620)], 16) == 760
    assert scheduler.expected_mb([(8, 500, 680)], 1) == 680


@pytest.mark.e2e
def test_a_held_worker_that_had_to_be_closed_keeps_no_old_times(tmp_path):
    context = Context(tmp_path)
    host = working_host(make_settings({"provider": "cpu", "threads": 1}), context)
    model, inputs = layered_model({"block": 1}, 1, side=4)
    plan = built_plan(Case("model", "cpu", 1, 1), host, model, inputs, tmp_path)
    with contextlib.closing(HeldWorker()) as holder:
        for _ in range(2):
            with holder.holding(plan, 0) as held:
                # As on a GPU that takes one process at a time.
                held.stays_loaded = False
                scheduler.measure([held], Schedule(1, runs=2, traced=False), context)
            assert len(held.measurement.turns) == 2
