import subprocess
import sys
from unittest import mock

import numpy as np
import onnx
import psutil
import pytest

import onnxprof
from onnxprof.runtime.timers.clocks import Clocks
from onnxprof.runtime.workers.script import call_timer
from onnxprof.runtime.workers.script.call_timer import disturbed_stretches
from tests import graphs
from tests.graphs import Net
from tests.running import need, quick, text_of


def scanning(steps=6):
    body, net = Net("body_"), Net()
    total = body.add("Add", body.input("sum", [8]), body.input("row", [8]), name="step")
    inputs = net.input("start", [8]), net.input("rows", [steps, 8])
    net.add("Scan", *inputs, name="scan", num_scan_inputs=1, body=body.graph(total))
    return net.model()


def nested():
    """A loop inside a branch."""
    taken, other, net = Net("taken_"), Net("other_"), Net()
    loop = graphs.looping(turns=3).graph
    net.inputs, net.weights = list(loop.input), list(loop.initializer)
    taken.nodes = list(loop.node)
    branches = {
        "then_branch": taken.graph(loop.output[0].name),
        "else_branch": other.graph(other.add("Neg", "x")),
    }
    net.add("If", net.input("flag", [], graphs.BOOL), name="choose", **branches)
    return net.model()


def old_version():
    model = graphs.mlp(rows=1)
    model.ir_version, model.opset_import[0].version = 3, 8
    for tensor in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    return model


@pytest.mark.parametrize(
    ("build", "calls"),
    [
        (graphs.branching, {"choose": 1, "wide": 1}),
        (graphs.looping, {"repeat": 1, "step": 5}),
        (scanning, {"scan": 1, "step": 6}),
        (nested, {"choose": 1, "repeat": 1, "step": 3}),
        (old_version, {"first": 1}),
    ],
)
def test_clocks_reach_every_kernel(build, calls):
    result = quick(build())
    assert result.cases["method"][0] == "clocks"
    assert calls.items() <= dict(result.kernels[["kernel", "calls"]].to_numpy()).items()
    assert (result.kernels["raw_time_ms"] > 0).all()


@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_heavy_branch_is_billed_to_its_own_kernel(position):
    net = Net()
    sizes = [1024 if index == position else 2 for index in range(3)]
    ends = [net.dense(net.input(f"x{i}", [n, n]), n, n, f"p{i}") for i, n in enumerate(sizes)]
    result = quick(net.model(*ends), runs=6)
    assert result.cases["method"][0] == "clocks"
    assert result.kernels.set_index("kernel")["share"][f"p{position}"] > 0.9


def test_external_weights_are_clocked_too(tmp_path):
    onnx.save(graphs.cnn(), tmp_path / "m.onnx", save_as_external_data=True, location="w")
    assert quick(tmp_path / "m.onnx").cases["method"][0] == "clocks"


def test_the_trace_stands_in_where_clocks_cannot_go_and_says_why():
    net = Net()
    rows = net.add("SplitToSequence", net.input("x", [4, 8]))
    net.add("ConcatFromSequence", rows, axis=0)
    result = quick(net.model())
    assert list(result.cases.iloc[0][["status", "method"]]) == ["ok", "trace"]
    assert len(result.kernels.dropna(subset="time_ms")) == 2
    assert "as clock nodes failed" in text_of(result)


@pytest.mark.parametrize("method", ["clockings", "overheads"])
def test_a_comparison_times_kernels_in_every_block(method):
    parallel = {"execution_mode": "ORT_PARALLEL"} if method == "overheads" else {}
    options = {"provider": "cpu", "threads": 1, "runs": 3, "session_option": parallel}
    result = onnxprof.compare(graphs.mlp(), opt=["none", "all"], **options)
    for measurement in result._recording.measurements:
        assert [turn.restart for turn in getattr(measurement, method)] == [0, 1, 2]
        assert len(measurement.kernels[0].turns_us) == 3


def readings(waits_ms, running=(1, 1)):
    """For stretches of 2 ms and the moment after them: each thread's wait in each."""
    spent = [[(2e-3 * r, w / 1e3) for r, w in zip(running, row, strict=True)] for row in waits_ms]
    ends = list(np.arange(len(waits_ms)) * 2e-3)
    return ends, np.cumsum([np.zeros((2, 2)), *spent], axis=0).tolist()


@pytest.mark.parametrize(
    ("waits_ms", "expected"),
    [
        ([(0, 0), (0.05, 0.05), (0, 0), (0, 0)], []),
        ([(0, 0), (1, 0), (0, 0), (0, 0)], [1]),
        # Another thread's wait is only reported when it ends.
        ([(0, 0), (0, 0), (0, 0), (0, 3), (0, 0), (0, 0)], [1, 2, 3]),
        ([(0, 0), (0, 0), (0, 0), (0, 1.5)], [2]),
    ],
)
def test_a_wait_marks_the_stretches_that_it_can_have_touched(waits_ms, expected):
    assert disturbed_stretches(*readings(waits_ms)) == expected


def test_a_thread_that_takes_no_part_disturbs_nothing():
    assert disturbed_stretches(*readings([(0, 0.3), *[(0, 0)] * 9], running=(1, 0))) == []


@pytest.fixture
def one_busy_core(monkeypatch):
    """This process, and so its workers, share a core with a program that never sleeps."""
    me = psutil.Process()
    need(hasattr(me, "cpu_affinity"), "processor affinity")
    monkeypatch.delenv("ONNXPROF_IGNORE_LOAD")
    cores = me.cpu_affinity()
    me.cpu_affinity(cores[:1])
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        yield
        neighbour.kill()
    me.cpu_affinity(cores)


@pytest.mark.usefixtures("one_busy_core")
def test_long_calls_beside_a_busy_program_give_no_layer_and_are_ranked_by_processor_time():
    model = graphs.mlp(width=1024, rows=1024)
    result = quick(model, runs=4)
    assert result.cases["busy_share"][0] > 0.9
    assert result.findings[0].startswith("The machine was busy")
    assert result.kernels["time_ms"].isna().all()
    tuned = onnxprof.tune(model, goal="latency", fix="weights_8bit", max_error=1, runs=4, warmup=0)
    assert tuned.best and tuned.findings[0].startswith("The machine was busy")
    assert tuned.fixes["ratio"][0] > 0
    assert "disturbed" in tuned.save("out").read_text()


@pytest.mark.usefixtures("one_busy_core")
def test_without_the_schedulers_figures_preemptions_are_counted(monkeypatch, tmp_path):
    monkeypatch.setattr(call_timer, "TASKS", tmp_path)
    monkeypatch.setattr(call_timer, "PREEMPTION_S", 1.0)
    assert call_timer.timed(lambda: sum(range(10**7)), 1)["disturbed"] == [0]


def test_an_interrupt_before_the_first_kernel_turn_leaves_a_file_that_opens(monkeypatch):
    monkeypatch.setattr(Clocks, "turn", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        onnxprof.profile(graphs.mlp(), provider="cpu", runs=2, out="out")
    assert onnxprof.load("out").cases["latency_ms"][0] > 0
