import os
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

import onnxprof
from onnxprof.results.case import Case
from onnxprof.results.settings import Settings
from onnxprof.runtime.context import Context
from onnxprof.runtime.host import Host
from onnxprof.runtime.plan import built_plan
from onnxprof.runtime.timers.node_clocks import NodeClocks
from onnxprof.runtime.timers.trace_reader import read_trace
from onnxprof.runtime.workers.calls import CallingWorker
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.runtime.workers.script import call_timer
from onnxprof.runtime.workers.script.call_timer import disturbed_stretches
from tests import graphs
from tests.graphs import Net
from tests.running import quick, text_of
from tests.runtime.injection import skip_peaks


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


@pytest.mark.e2e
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


def test_each_of_several_independent_branches_is_billed_its_own_time(tmp_path):
    net, names = Net(), ["p0", "p1", "p2"]
    ends = [net.dense(net.input(f"x{name}", [2, 2]), 2, 2, name) for name in names]
    inputs = {f"x{name}": np.ones((2, 2), "f") for name in names}
    host = Host(Settings(), Context(tmp_path))
    plan = built_plan(Case("m", "cpu", threads=1), host, net.model(*ends), inputs, tmp_path)
    timer = NodeClocks(plan, restarts=True)
    with CallingWorker(host.interpreter) as worker:
        timer.start(worker)
        # The runtime's own trace of the model with clocks shows which node each clock follows.
        order = timer._load(timer._copy, trace=str(tmp_path / "trace"))
        ran = read_trace(Path(worker.ask("end_profiling")[0])).kernels
    clocks = [index for index, kernel in enumerate(ran) if kernel.op_type in ("Clock", "Mark")]
    clock_after = {ran[at - 1].name: n for at, n in zip(clocks, order[1:], strict=False) if at}
    planted_us = dict(zip(names, [100, 20_000, 300], strict=True))
    us = np.zeros(timer._clocks)
    us[[clock_after[name] for name in names]] = list(planted_us.values())
    timer._run = lambda *_: {"typical": {"us": us, "counts": np.ones(len(us))}, "quickest": None}
    timer.turn(0, 0, 1)
    _, tracing = timer.finish(plan.measurement, None)
    billed = zip(tracing.kernels, tracing.averages.self_us[0], strict=True)
    assert {kernel.name: time_us for kernel, time_us in billed if time_us} == planted_us


@pytest.mark.e2e
def test_external_weights_are_clocked_too(tmp_path):
    onnx.save(graphs.cnn(), tmp_path / "m.onnx", save_as_external_data=True, location="w")
    assert quick(tmp_path / "m.onnx").cases["method"][0] == "clocks"


@pytest.mark.e2e
def test_the_trace_stands_in_where_clocks_cannot_go_and_says_why():
    net = Net()
    rows = net.add("SplitToSequence", net.input("x", [4, 8]))
    net.add("ConcatFromSequence", rows, axis=0)
    result = quick(net.model())
    assert list(result.cases.iloc[0][["status", "method"]]) == ["ok", "trace"]
    assert len(result.kernels.dropna(subset="time_ms")) == 2
    assert "because onnxprof's own timing nodes failed" in text_of(result)


@pytest.mark.e2e
@pytest.mark.parametrize("method", ["clockings", "overheads"])
def test_a_comparison_times_kernels_in_every_block(method):
    parallel = {"execution_mode": "ORT_PARALLEL", "inter_op_num_threads": "1"}
    options = {"provider": "cpu", "threads": 1, "runs": 3, "warmup": 0}
    options["session_option"] = parallel if method == "overheads" else {}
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


@pytest.mark.parametrize(("waited_ms", "disturbed"), [(0, []), (5, [1])])
def test_a_wait_in_the_schedulers_figures_marks_its_call(waited_ms, disturbed, monkeypatch):
    monkeypatch.delenv("ONNXPROF_IGNORE_LOAD")
    (figures := Path("tasks", str(os.getpid()), "schedstat")).parent.mkdir(parents=True)
    figures.write_text("1 0 0")
    monkeypatch.setattr(call_timer, "TASKS", Path("tasks"))
    made = []
    fake_time = mock.Mock(perf_counter=lambda: len(made) * 0.01)
    monkeypatch.setattr(call_timer, "time", fake_time)

    def call():
        made.append(None)
        figures.write_text(f"{len(made) * 10**7} {waited_ms * 10**6 * (len(made) > 1)} 0")

    assert call_timer.timed(call, 3) == {"ms": pytest.approx([10] * 3), "disturbed": disturbed}


def test_without_the_schedulers_figures_preemptions_are_counted(monkeypatch, tmp_path):
    monkeypatch.delenv("ONNXPROF_IGNORE_LOAD")
    made = []
    monkeypatch.setattr(call_timer, "TASKS", tmp_path)
    monkeypatch.setattr(call_timer, "time", mock.Mock(perf_counter=lambda: len(made) * 0.003))
    monkeypatch.setattr(call_timer, "_counts_only_preemptions", lambda: True)
    monkeypatch.setattr(call_timer, "_preemptions", lambda: int(len(made) > 2))
    assert call_timer.timed(lambda: made.append(None), 4)["disturbed"] == [2]


@pytest.mark.e2e
def test_the_cases_of_a_sweep_share_one_copy_with_clocks_and_keep_their_own_shapes(monkeypatch):
    saved = []
    build = NodeClocks._build
    monkeypatch.setattr(NodeClocks, "_build", lambda *given: saved.append(build(*given)))
    cases = quick(graphs.mlp(), batch=[1, 2, 8]).cases
    assert (len(saved), set(cases["method"])) == (1, {"clocks"})
    assert list(cases["macs"] / cases["macs"][0]) == [1, 2, 8]
    assert cases["load_ms"].nunique() == 1 and cases["peak_rss_mb"].notna().all()


@pytest.mark.e2e
def test_a_failure_to_time_the_kernels_keeps_the_latency(monkeypatch):
    monkeypatch.setattr(NodeClocks, "turn", mock.Mock(side_effect=WorkerError("it hung", True)))
    result = quick(graphs.mlp())
    assert (result.cases["status"][0], result.cases["calls"][0]) == ("ok", 3)
    assert "No kernel times: it hung." in text_of(result)


@pytest.mark.e2e
@pytest.mark.usefixtures("no_report")
def test_an_interrupt_before_the_first_kernel_turn_leaves_a_file_that_opens(monkeypatch):
    skip_peaks(monkeypatch)
    monkeypatch.setattr(NodeClocks, "turn", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        onnxprof.profile(graphs.mlp(), provider="cpu", runs=2, out="out")
    assert onnxprof.load("out").cases["latency_ms"][0] > 0
