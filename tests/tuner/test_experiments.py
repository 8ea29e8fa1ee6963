"""Experiments on the real runtime. Which side was quicker is set by the tests, never measured."""

import shlex
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime as ort
import pytest
from msgspec.structs import replace

import onnxprof
from onnxprof.commands import run as run_command
from onnxprof.profiler.experiments import no_gain_text, winners
from onnxprof.profiler.findings import findings_table
from onnxprof.profiler.tables import Tables
from onnxprof.report.result import wrap
from onnxprof.results.measurement import Experiment
from onnxprof.tuner.experiments import child, schedule
from onnxprof.tuner.experiments.timer import ExperimentTimer
from tests import graphs
from tests.passes.fixing import normal
from tests.passes.test_cut_padding import POOLED, batch, encoder, scorer
from tests.passes.test_structures import STEPS, looped
from tests.running import quick, text_of
from tests.runtime.programs import program
from tests.tuner.timing import faster_with, injected_times, without_benchmarks

# The calls are counted, and the experiments end long before their share of this.
AMPLY = {"runs": 6, "budget": 600}


@contextmanager
def timed_here(ratio=1.0):
    """Run the experiments in this process, with calls of 1 ms and this ratio for each change."""
    rounds = ExperimentTimer._rounds

    def injected(timer, **request):
        return ((1.0, ratio) for _ in rounds(timer, **request))

    with (
        mock.patch.object(schedule, "call_in_child", lambda _, job: child.run(**job)),
        mock.patch.object(ExperimentTimer, "_rounds", injected),
        # However small a share of a program's time its calls took, they get experiments.
        mock.patch.object(run_command, "MIN_EFFECT", 0),
        injected_times(lambda _: 1.0),
    ):
        yield


def tried(result):
    return {found.key: found for found in result._recording.measurements[0].experiments}


def timed_as(experiment, ratio, rounds=6):
    return replace(experiment, before_ms=[1000.0] * rounds, after_ms=[1000.0 * ratio] * rounds)


def as_if(result, **ratios):
    """Its findings by cause, had those experiments given these ratios and all others no gain."""
    first, *rest = result._recording.measurements
    experiments = [timed_as(found, ratios.get(found.key, 1)) for found in first.experiments]
    recording = replace(
        result._recording, measurements=[replace(first, experiments=experiments), *rest]
    )
    return findings_table(wrap(with_kernel_times(recording))._tables).set_index("cause")


def with_kernel_times(recording):
    """Have each call of a Conv or MaxPool take 900 µs, and that of any other kernel 2 µs."""
    first, *rest = recording.measurements
    turns, slow_us = len(first.kernels[0].turns_us), {"Conv": 900, "MaxPool": 900}
    kernels = [
        replace(kernel, turns_us=[slow_us.get(kernel.op_type, 2) * kernel.calls] * turns)
        for kernel in first.kernels
    ]
    clockings = [replace(clocking, clock_us=0.0) for clocking in first.clockings]
    total_ms = sum(kernel.turns_us[0] for kernel in kernels) / 1e3
    calls = [replace(turn, calls_ms=[total_ms] * len(turn.calls_ms)) for turn in first.turns]
    first = replace(first, kernels=kernels, clockings=clockings, turns=calls)
    return replace(recording, measurements=[first, *rest])


@pytest.fixture(autouse=True)
def _experiments_follow_the_injected_kernel_times(monkeypatch):
    monkeypatch.setattr(schedule, "Tables", lambda recording: Tables(with_kernel_times(recording)))


def pooling():
    net = graphs.Net()
    x = net.add("Sin", net.input("x", [1, 20, 100, 100]))
    net.add("MaxPool", x, kernel_shape=[15, 15], name="pool")
    return graphs.save(net.model(), Path("pool.onnx"))


@pytest.mark.e2e
@injected_times(lambda _: 1.0)
def test_a_costly_kernel_is_extracted_and_varied_and_only_a_gain_is_a_finding():
    result = quick(pooling(), threads=2, **AMPLY)
    on_pool = {
        x.key for x in result._recording.measurements[0].experiments if x.extracted == ["pool"]
    }
    assert "pool_by_axis" in on_pool and "Experiments" in result.save("out").read_text()
    finding = as_if(result, pool_by_axis=0.25).iloc[0]
    assert (
        "takes 1,000 ms unchanged, and 250 ms written as one pool for each axis" in finding["text"]
    )
    assert finding["layers"] == ["pool"] and shlex.split(finding["command"])[1:3] == [
        "tune",
        "pool.onnx",
    ]
    assert "pool_by_axis" not in as_if(result, pool_by_axis=0.95).index
    assert tried(onnxprof.load("out")) == tried(result)


@pytest.mark.e2e
def test_counted_calls_without_a_budget_get_no_experiments():
    assert not tried(quick(pooling()))


@pytest.mark.e2e
@timed_here()
def test_a_kernel_that_no_rewrite_speeds_up_has_its_values_sizes_and_threads_varied():
    net = graphs.Net()
    weight = np.where(abs(values := normal(20, 20, 3, 3)) < 1, 1e-39, values)
    net.add("Conv", net.input("x", [1, 20, 50, 50]), net.constant(weight, "f"), name="conv")
    result = quick(net.model(), threads=2, **AMPLY)
    assert {"denormals_as_zero", "input_values", "one_thread"} < tried(result).keys()
    assert "of them are denormal" in tried(result)["weight_values"].detail
    assert "32 for 20" in tried(result)["awkward_sizes"].detail
    causes = as_if(result, denormals_as_zero=0.1, weight_values=0.09).index
    assert causes[0] == "denormals_as_zero" and "weight_values" not in causes


def test_noise_is_no_win_and_no_failure():
    noisy = Experiment("axis_last", "", [1.0] * 3, [0.3, 0.8, 1.4], "exact", ["a"], ["a", "b"])
    same = timed_as(replace(noisy, key="input_values", effect=""), 1)
    assert winners([noisy, same]) == [] and no_gain_text([noisy, same], "a") == ""
    assert "no faster with other input values" in no_gain_text([same], "a")
    assert no_gain_text([same], "b") == ""


@pytest.mark.e2e
@timed_here()
def test_a_loop_is_one_finding_with_its_steps():
    np.savez("data.npz", x=normal(300, 2, 6), y=normal(2, 6))
    model = graphs.save(looped(STEPS[:1], "Scan"), Path("m.onnx"))
    result = quick(model, inputs="data.npz", **AMPLY)
    described, rewritten = as_if(result), as_if(result, batch_steps=0.1)
    assert "runs 300 steps" in described["text"]["loop"] and "tiny_kernels" not in described.index
    assert "(300 in a call)" in rewritten["text"]["batch_steps"] and "loop" not in rewritten.index


@pytest.mark.e2e
@timed_here()
def test_copies_of_a_subgraph_are_one_finding():
    net = graphs.Net()
    x = net.input("x", [1, 8])
    net.add("Concat", *(net.add("Sin", net.dense(x, 8, 8)) for _ in range(100)), axis=1)
    result = quick(net.model(), **AMPLY)
    assert "100 times each" in as_if(result)["text"]["copies"]
    assert "100 copies of 2 layers (MatMul, Sin)" in as_if(result, merge_copies=0.2)["text"].iloc[0]


@pytest.mark.e2e
@timed_here()
def test_padding_is_named_with_its_share():
    np.savez("data.npz", **(call := batch(0)))
    result = quick(encoder(POOLED), inputs="data.npz", batch=len(call["attention_mask"]), **AMPLY)
    assert "of the positions are padding" in as_if(result, cut_padding=0.5)["text"].iloc[0]


@pytest.mark.e2e
@timed_here()
def test_padding_is_named_beside_an_input_that_the_mask_does_not_cover():
    np.savez("data.npz", **batch(0), query=normal(6, 20, 4))
    result = quick(scorer("query_length", "length"), inputs="data.npz", batch=6, **AMPLY)
    assert "of the positions are padding" in as_if(result, cut_padding=0.5)["text"].iloc[0]


@pytest.mark.e2e
@timed_here()
def test_an_output_that_joins_pixels_and_scores_is_named():
    net = graphs.Net()
    x = net.dense(net.input("x", [64, 16]), 16, 16)
    net.add("Concat", net.add("Mul", x, net.constant(300, "f")), net.add("Sigmoid", x), axis=1)
    assert "One 8-bit scale" in text_of(quick(net.model(), **AMPLY))
    net.nodes[-1].input[0] = x
    assert "One 8-bit scale" not in text_of(quick(net.model(), **AMPLY))


@pytest.mark.e2e
@pytest.mark.parametrize("ratio", [0.2, 1.0])
def test_tune_tries_a_rewrite_only_where_its_experiment_won(ratio):
    narrow = {"goal": "latency", "runs": 2, "threads": 1, "provider": "cpu", "opt": "all"}
    with timed_here(ratio), without_benchmarks(faster_with(), profiled=True):
        rows = onnxprof.tune(pooling(), **narrow).fixes.set_index("fix")
    assert ("pool_by_axis" in rows.index) == (ratio < 1)
    if ratio < 1:
        assert list(rows.loc["pool_by_axis", ["layers", "output_error"]]) == [["pool"], 0]


def recorded(code, **options):
    """Every call is kept, where otherwise their number would depend on the machine's speed."""
    words = program(code)
    with onnxprof.record(for_tuning=True) as recording:
        exec(Path(words[1]).read_text(), {})
    return recording.profile(**AMPLY | options)


@pytest.mark.e2e
@timed_here()
def test_a_program_is_told_of_its_options_and_its_batches():
    result = recorded("""
        options = ort.SessionOptions()
        options.enable_cpu_mem_arena, options.intra_op_num_threads = False, 1
        session = ort.InferenceSession("mlp.onnx", options)
        for value in range(40):
            session.run(None, feed(2, value))
    """)
    assert tried(result)["session_options"].detail == "enable_cpu_mem_arena"
    assert tried(result)["small_batches"].calls == 4
    assert "Use a larger batch" in as_if(result, small_batches=0.5)["text"]["small_batches"]


@pytest.mark.e2e
@timed_here()
@pytest.mark.parametrize("grows", [True, False])
def test_unsorted_batches_and_growing_prefixes_are_tried_on_the_recorded_calls(grows):
    graphs.save(encoder(POOLED), Path("encoder.onnx"))
    with onnxprof.record(for_tuning=True) as recording:
        session = ort.InferenceSession("encoder.onnx")
        for length in range(8, 16):
            ids = np.random.default_rng(0 if grows else length).integers(1, 9, (length, 2)).T
            mask = np.arange(length) < [[length], [length if grows else 2]]
            session.run(None, {"ids": ids, "attention_mask": mask.astype(np.int64)})
    keys = tried(recording.profile(**AMPLY)).keys() & {"repeated_prefix", "unsorted_batches"}
    assert keys == {"repeated_prefix" if grows else "unsorted_batches"}
