import json
from collections import Counter

import pytest

from onnxprof.errors import InputError
from onnxprof.runtime.timers.trace import TracedKernel, classify_timing, device_finished
from onnxprof.runtime.timers.trace_reader import read_trace
from tests.running import FIXTURES

TRACES = FIXTURES / "traces"


def write(path, events):
    path.write_text("[\n" + ",\n".join(map(json.dumps, events)) + "\n]\n")
    return path


def node(name, start, duration, op="Conv", provider="CUDAExecutionProvider"):
    arguments = {"op_name": op, "provider": provider}
    return {
        "cat": "Node",
        "name": f"{name}_kernel_time",
        "ts": start,
        "dur": duration,
        "args": arguments,
    }


def run(start, duration):
    return {"cat": "Session", "name": "model_run", "ts": start, "dur": duration}


def self_times(trace):
    averages = trace.average([range(len(trace.run_us))], trimmed=False)
    return dict(zip(range(len(trace.kernels)), averages.self_us[0], strict=True)), averages


@pytest.mark.parametrize("name", ["cpu-1.20.1-loop.json", "cpu-1.32.0-loop.json"])
def test_a_loop_is_not_billed_for_its_body(name):
    events = json.loads((TRACES / name).read_text())
    runs = sum(event["name"] == "model_run" for event in events)
    totals, counts = Counter(), Counter()
    for event in events:
        if event["name"].endswith("_kernel_time"):
            totals[event["args"]["op_name"]] += event["dur"] / runs
            counts[event["args"]["op_name"]] += 1 / runs
    trace = read_trace(TRACES / name)
    times, averages = self_times(trace)
    (loop,) = (i for i, kernel in enumerate(trace.kernels) if kernel.op_type == "Loop")
    body = [i for i, kernel in enumerate(trace.kernels) if kernel.parent is not None]
    assert times[loop] + sum(times[i] for i in body) == pytest.approx(totals["Loop"])
    assert 0 < times[loop] < totals["Loop"]
    assert averages.calls.sum() == pytest.approx(sum(counts.values()))
    assert averages.calls[body].max() > 1
    assert averages.body_gap_us[0] > 0


def test_openvinos_kernels_lie_inside_their_partition():
    trace = read_trace(TRACES / "openvino-plugin-1.8.1-ort-1.32.0.json")
    partition, *inner = trace.kernels
    assert partition.compiled
    assert {(kernel.parent, kernel.from_device) for kernel in inner} == {(0, True)}
    assert any("jit" in kernel.implementation for kernel in inner)


def test_a_quote_is_read_if_escaped_and_named_as_the_cause_if_not():
    assert any('"' in k.name for k in read_trace(TRACES / "cpu-1.32.0-quote-in-name.json").kernels)
    with pytest.raises(InputError, match="has a quote or backslash"):
        read_trace(TRACES / "cpu-1.26.0-quote-in-name.json")


def test_cuda_kernels_go_to_the_node_before_them_whenever_they_ran(tmp_path):
    def kernel(parent, start, duration):
        arguments = {"parent_name": f"{parent}_kernel_time", "op_name": "Conv"}
        return {"cat": "Kernel", "name": "gemm", "ts": start, "dur": duration, "args": arguments}

    events = [node("a", 0, 5), kernel("a", 12, 300), kernel("a", 312, 100), node("view", 6, 2)]
    trace = read_trace(
        write(tmp_path / "t.json", [*events, node("b", 10, 5), kernel("b", 412, 50), run(0, 470)])
    )
    assert list(self_times(trace)[0].values()) == [400, 0, 50]
    assert classify_timing(trace.kernels, 15, 470) == "device"


def test_a_cut_off_trace_keeps_its_complete_runs(tmp_path):
    path = write(tmp_path / "t.json", [node("a", 0, 5), run(0, 6), node("a", 7, 99), run(7, 100)])
    path.write_text(path.read_text()[:-30])
    trace = read_trace(path)
    assert (trace.truncated, list(trace.event_self_us)) == (True, [5])


def test_a_reformatted_trace_reads_the_same(tmp_path):
    original = TRACES / "cpu-1.32.0-loop.json"
    (tmp_path / "t.json").write_text(json.dumps(json.loads(original.read_text()), indent=2))
    assert self_times(read_trace(tmp_path / "t.json"))[0] == self_times(read_trace(original))[0]


@pytest.mark.parametrize(
    ("provider", "busy_us", "expected"),
    [
        ("CPU", 10, "host"),
        ("CUDA", 95, "launch"),
        ("CoreML", 95, "synchronised"),
        ("CoreML", 5, "launch"),
    ],
)
def test_node_times_count_only_if_they_fill_the_run(provider, busy_us, expected):
    kernels = [TracedKernel("a", "Conv", f"{provider}ExecutionProvider", [], [])]
    assert classify_timing(kernels, busy_us, 100) == expected


def test_work_left_for_the_first_read_means_that_the_call_did_not_wait():
    assert device_finished({"call_ms": 200, "first_read_ms": 1.2, "second_read_ms": 1})
    assert not device_finished({"call_ms": 0.3, "first_read_ms": 215, "second_read_ms": 1})
