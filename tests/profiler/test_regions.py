"""Which findings lead, and which command follows from them, on recordings with known times."""

import random

import pytest
from msgspec.structs import replace

from onnxprof.profiler.findings import findings_table
from onnxprof.profiler.regions import slow_regions
from onnxprof.results.measurement import Cause, Experiment, Kernel, Padding
from onnxprof.results.recording import Peak, Source
from tests.running import recorded, text_of, timed

# In 1 ms, these peaks allow 100 MFLOP, 10 MB, or a million values of a Sigmoid.
PEAKS = [Peak("", "cpu", threads, {"fp32": 100}, 10, 0, 1) for threads in (1, 2)]


def kernel(name, op, time_ms, at_peak_ms, line=None, **more):
    is_heavy = op in ("Conv", "MatMul")
    work = {"flops": round(at_peak_ms * 1e8) * is_heavy, "macs": round(at_peak_ms * 5e7) * is_heavy}
    work |= {"read_bytes": 0 if is_heavy else round(at_peak_ms * 1e7), "written_bytes": 0}
    lines = ((f"net.py:{line}", f"code of {line}"),) if line else ()
    return Kernel(
        name,
        op,
        [time_ms * 1e3] * 4,
        "cpu",
        "model",
        [name],
        [op],
        source_lines=lines,
        **work | more,
    )


def case(kernels, threads=1, batch=1, **more):
    total_ms = sum(k.turns_us[0] for k in kernels) / 1e3
    measurement = timed([total_ms] * 12, batch, provider="cpu", threads=threads, precision="fp32")
    return replace(measurement, kernels=kernels, timing="host", **more)


def result_of(*cases):
    result = recorded(*cases, peaks=PEAKS)
    result._tables.recording.sources[:] = [Source("model", "model.onnx")]
    return result


def efficient(count=6):
    return [kernel(f"conv{i}", "Conv", 10, 9.5, line=i + 1) for i in range(count)]


def test_what_could_be_saved_leads_what_merely_takes_long():
    thin = kernel("thin", "Conv", 25, 2, 9, implementation_note="it has only 1 output channel")
    first, second = result_of(case([*efficient(), thin])).findings
    assert first.startswith("In convolutions, 1 of 7 such kernels takes 25.0")
    assert "Reaching the peak would save 23.0 ms" in first
    assert "Likely cause: it has only 1" in first
    assert first.endswith("Source net.py:9 (it takes 29%): code of 9")
    assert second.startswith("60.0 ms (71% of kernel time) is spent in convolutions, at 95%")
    assert "Another 25.0 ms is in 1 less efficient kernel of the same kind." in second


def test_one_line_at_the_peak_leads_a_small_loss():
    kernels = [*efficient(2), kernel("norm", "Div", 5, 0.5, 8), kernel("all", "MatMul", 30, 29, 9)]
    first, second = result_of(case(kernels)).findings
    assert "net.py:9" in first and "needs int8, a smaller input or a smaller model" in first
    assert "net.py:8" in second


def test_a_small_cause_does_not_hide_a_large_region_and_a_large_one_does():
    def causes(covered):
        kernels = [kernel("slow", "Conv", 50, 1), kernel("small", "Einsum", 5, 5), *efficient(1)]
        result = result_of(case(kernels, causes=[Cause("unaligned_channels", [covered])]))
        return list(findings_table(result._tables)["cause"])

    assert causes("small") == ["under_ceiling", "unaligned_channels"]
    assert causes("slow") == ["unaligned_channels"]


@pytest.mark.parametrize("seed", range(20))
def test_no_kernel_is_in_two_regions_and_no_fast_convolution_in_any(seed):
    pick = random.Random(seed).choice
    kernels = [
        kernel(
            f"k{i}",
            pick(["Conv", "Add", "Transpose", "TopK"]),
            1,
            pick([0.1, 0.9]),
            pick([0, 1, 2]),
        )
        for i in range(30)
    ]
    frame = result_of(case(kernels))._tables.kernels_of[0]
    places = [place for region in slow_regions(frame) for place in region.index]
    assert places and len(places) == len(set(places))
    assert not any(kernels[i].op_type == "Conv" and kernels[i].flops > 5e7 for i in places)


@pytest.mark.parametrize(("op", "bound"), [("Sigmoid", "compute"), ("Abs", "neither")])
def test_a_function_that_costs_many_instructions_is_not_called_memory_bound(op, bound):
    only = kernel("only", op, 1.25, 0.2, outputs=[("float", [1_000_000])])
    assert list(result_of(case([only])).kernels["bound"]) == [bound]


def test_the_layers_that_do_not_scale_are_named_and_the_command_takes_the_faster_count():
    one = case([kernel("conv", "Conv", 20, 19), kernel("copy", "Transpose", 5, 4)])
    two = case([kernel("conv", "Conv", 10, 9), kernel("copy", "Transpose", 5, 4)], threads=2)
    result = result_of(one, two)
    recording = result._tables.recording
    recording.settings = replace(recording.settings, threads=(1, 2))
    assert list(result.kernels["thread_speedup"]) == pytest.approx([1, 1, 2, 1])
    assert "from threads, mostly in data movement (Transpose)" in text_of(result)
    assert "--threads 2" in result._summary.steps[0].code


def test_a_command_whose_goal_is_latency_takes_the_smallest_batch():
    result = result_of(*(case([kernel("conv", "Conv", 9 * n, 9 * n)], batch=n) for n in (1, 8)))
    recording = result._tables.recording
    recording.settings = replace(recording.settings, batch=(1, 8))
    assert "--goal latency --batch 1 " in result._summary.steps[0].code


@pytest.mark.parametrize(
    ("past_longest", "is_fixed", "advice"),
    [
        (0.3, False, "only to the length"),
        (0, False, "already end"),
        (0.3, True, "dynamic sequence"),
    ],
)
def test_padding_is_reported_without_an_experiment_with_true_advice(past_longest, is_fixed, advice):
    padding = Padding("mask", 9, 0.6, 0.54, 0.73, past_longest, is_fixed)
    first = result_of(case(efficient(), padding=padding)).findings[0]
    assert "9 sampled calls, mask marks 60% of the positions as padding (54% to 73% in" in first
    assert advice in first.rpartition("of a call.")[2]


@pytest.mark.parametrize("peaks", [PEAKS, []])
def test_work_that_merely_takes_long_never_leads_a_cause(peaks):
    padded = case([kernel("all", "MatMul", 30, 29)], padding=Padding("mask", 1, *[0.1] * 4, False))
    assert "as padding" in recorded(padded, peaks=peaks).findings[0]


def test_a_measured_rewrite_replaces_the_description_of_its_layers():
    tried = Experiment("plain_arithmetic", "so", [50.0] * 8, [35.0] * 8, "exact", ["lrn"], ["lrn"])
    result = result_of(case([kernel("lrn", "LRN", 50, 1)], experiments=[tried]))
    assert list(findings_table(result._tables)["cause"]) == ["plain_arithmetic"]


def test_a_kernel_at_the_peak_is_given_no_cause_of_slowness():
    only = kernel("conv", "Conv", 10, 9, implementation_note="it is odd")
    assert "Likely cause" not in result_of(case([only])).findings[0]


def test_inserted_kernels_are_paired_across_thread_counts_by_their_cause():
    def reorders(*causes, threads):
        inserted = [
            Kernel(
                f"token_{i}",
                "ReorderOutput",
                [cause * 1e3] * 4,
                "cpu",
                "inserted",
                caused_by=str(cause),
            )
            for i, cause in enumerate(causes)
        ]
        return case(inserted, threads)

    result = result_of(reorders(1, 8, threads=1), reorders(8, 1, threads=2))
    assert list(result.kernels["thread_speedup"]) == pytest.approx([1] * 4)
