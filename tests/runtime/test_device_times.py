"""The join of CUPTI's records to the nodes of a trace."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxprof.runtime.timers.device_times import Records, join
from onnxprof.runtime.timers.trace_reader import read_trace
from onnxprof.runtime.workers.process import WorkerError

RUNS, RUN_US = range(3), 1000
# Each node's start and length on the host. It launches its work 2 µs in, and that runs much later.
NODES = {"conv": (10, 20), "view": (40, 5), "matmul": (50, 20)}
WORK = [("conv", "fprop", 100, 400), ("conv", "bias", 400, 420), ("matmul", "gemm", 500, 700)]


def trace_in(folder):
    events = []
    for start in (run * 2 * RUN_US for run in RUNS):
        for name, (at, length) in NODES.items():
            arguments = {"op_name": name, "provider": "CUDAExecutionProvider"}
            times = {"ts": start + at, "dur": length}
            events.append(
                {"cat": "Node", "name": f"{name}_kernel_time", **times, "args": arguments}
            )
        events.append({"cat": "Session", "name": "model_run", "ts": start, "dur": RUN_US})
    (folder / "t.json").write_text("[\n" + ",\n".join(map(json.dumps, events)) + "\n]\n")
    return read_trace(folder / "t.json")


def records(work=WORK, offset_ns=10**18, rate=1.0, streams=(7, 7, 7)):
    def on_cupti(us):
        return offset_ns + round(us * 1e3 * rate)

    found = Records([], [], [(on_cupti(us), us * 1000) for us in (0, 6000)])
    for start in (run * 2 * RUN_US for run in RUNS):
        for (node, name, begins, ends), stream in zip(work, streams, strict=True):
            number = len(found.work) + 1
            found.calls.append((number, on_cupti(start + NODES[node][0] + 2)))
            found.work.append(
                (number, on_cupti(start + begins), on_cupti(start + ends), stream, name)
            )
    return found


def times_us(trace, busy_us):
    return list(trace.average([sorted(busy_us)]).self_us[0])


@given(offset_ns=st.integers(10**7, 2 * 10**18), rate=st.floats(0.99, 1.01), order=st.randoms())
def test_work_goes_to_the_node_that_launched_it_whatever_the_clock(
    offset_ns, rate, order, tmp_path
):
    found = records(offset_ns=offset_ns, rate=rate)
    order.shuffle(found.work)
    trace, busy_us = join(trace_in(tmp_path), found, list(RUNS))
    assert times_us(trace, busy_us) == pytest.approx([320, 0, 200], abs=0.01)
    launched = [list(kernel.device_kernels) for kernel in trace.kernels]
    assert launched == [["fprop", "bias"], [], ["gemm"]]
    assert list(busy_us.values()) == pytest.approx([520] * 3, abs=0.01)


def test_a_sample_with_fewer_records_than_the_others_has_lost_none(tmp_path):
    found = records()
    del found.work[1]
    assert list(join(trace_in(tmp_path), found, list(RUNS))[1]) == [1, 2]
    assert list(join(trace_in(tmp_path), found, list(RUNS), samples=3)[1]) == [0, 1, 2]


def test_streams_that_overlap_may_add_up_to_more_than_the_run(tmp_path):
    work = [("conv", "fprop", 100, 900), ("matmul", "gemm", 200, 950)]
    trace, busy_us = join(trace_in(tmp_path), records(work, streams=(7, 13)), list(RUNS))
    assert (times_us(trace, busy_us), busy_us[0]) == ([800, 0, 750], 850)
    with pytest.raises(WorkerError, match="more than the run took"):
        join(trace_in(tmp_path), records(work, streams=(7, 7)), list(RUNS))


@pytest.mark.parametrize("lost", [[], [(4, 0, 0, 7, "fprop")]], ids=["missing", "untimed"])
def test_a_run_that_lost_a_record_is_left_out(lost, tmp_path):
    found = records()
    found.work[3:4] = lost
    trace, busy_us = join(trace_in(tmp_path), found, list(RUNS))
    assert (sorted(busy_us), times_us(trace, busy_us)) == ([0, 2], [320, 0, 200])


def test_records_that_do_not_fit_the_trace_are_refused(tmp_path):
    uncalled, shifted, trace = records(), records(), trace_in(tmp_path)
    del uncalled.calls[::3]
    shifted.clocks = [(own, since + 25_000) for own, since in shifted.clocks]
    for found, reason in [
        (uncalled, "only 42%"),
        (shifted, "could be matched"),
        (Records([], [], []), "no work"),
    ]:
        with pytest.raises(WorkerError, match=reason):
            join(trace, found, list(RUNS))
