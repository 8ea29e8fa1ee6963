"""Corrections and findings, on recordings with known contents."""

import pytest
from msgspec.structs import replace

from onnxprof.results.measurement import Kernel, ProfilerOverhead
from onnxprof.results.recording import Peak
from tests.running import recorded, timed

SHAPES = {"inputs": [("float", [4])], "outputs": [("float", [4])]}


def kernel(name, op_type, time_us, origin="model", **more):
    layers = ([name], [op_type]) if origin == "model" else ([], [])
    return Kernel(name, op_type, [time_us] * 4, "cpu", origin, *layers, **SHAPES, **more)


def traced(latency_ms, kernels, cost_us=0.0):
    measurement = timed([latency_ms] * 12, provider="cpu", threads=1)
    overheads = [ProfilerOverhead(turn, cost_us, cost_us, 3, 3, 3) for turn in range(4)]
    return replace(measurement, kernels=kernels, timing="host", overheads=overheads)


def test_the_profilers_cost_is_subtracted_and_nothing_is_rescaled():
    kernels = [kernel("big", "MatMul", 1005), kernel("tiny", "Abs", 5.5), kernel("x", "Abs", 4)]
    found = recorded(traced(2.0, kernels, cost_us=5))
    assert list(found.kernels["time_ms"]) == pytest.approx([1, 0.0005, 0])
    assert list(found.kernels["raw_time_ms"]) == pytest.approx([1.005, 0.0055, 0.004])
    assert list(found.kernels["resolved"]) == [True, False, False]
    assert found.cases["remainder_ms"][0] == pytest.approx(0.9995)
    assert "Trust the latency" in " ".join(repr(found).split())


def test_the_profilers_cost_grows_with_rank_and_with_cold_caches():
    wide = {"inputs": [("float", [1] * 4)] * 2, "outputs": [("float", [1] * 4)]}
    kernels = [kernel("flat", "Abs", 100), replace(kernel("deep", "Add", 100), **wide)]
    # The chains cost 2 and 5 µs a node, and the model's gaps are 4 times as long as theirs.
    overheads = [ProfilerOverhead(turn, 2, 5, 3, 12, 0) for turn in range(4)]
    found = recorded(replace(traced(0.2, kernels), overheads=overheads))
    assert list(found.kernels["time_ms"]) == pytest.approx([0.092, 0.080])


def test_waiting_for_a_launch_is_only_subtracted_from_nodes_that_launch():
    kernels = [kernel("c", "Conv", 100), kernel("r", "Reshape", 100), kernel("h", "Hardmax", 100)]
    kernels[:2] = [replace(launched, provider="cuda") for launched in kernels[:2]]
    overheads = [ProfilerOverhead(turn, 2, 2, 3, 3, 0, launch_us=8) for turn in range(4)]
    found = recorded(replace(traced(0.3, kernels), overheads=overheads, timing="synchronised"))
    assert list(found.kernels["time_ms"]) == pytest.approx([0.090, 0.098, 0.098])


def test_a_loop_pays_for_recording_its_body():
    kernels = [kernel("loop", "Loop", 45, nested_calls=10), kernel("step", "Abs", 150, calls=10)]
    # 45 - 5 - 10 x 3, and 150 - 10 x 5.
    assert list(recorded(traced(0.11, kernels, 5)).kernels["time_ms"]) == pytest.approx([0.01, 0.1])


def test_the_roofline_gives_each_kernel_its_bound_and_its_loss():
    moved = {"read_bytes": 1_000_000, "written_bytes": 1_000_000}
    kernels = [
        kernel("slow", "Conv", 8000, flops=100_000_000, **moved),
        kernel("copy", "Add", 250, flops=1000, **moved),
        kernel("odd", "Frob", 10),
    ]
    found = recorded(traced(8.26, kernels), peaks=[Peak("", "cpu", 1, {"fp32": 100}, 10)])
    rows = found.kernels
    assert list(rows["bound"][:2]) == ["neither", "memory"]
    assert list(rows["lost_ms"][:2]) == pytest.approx([7, 0.05])
    assert rows[["bound", "lost_ms", "flops"]].iloc[2].isna().all()
    assert found.findings[0] == (
        "In convolutions, 1 kernel takes 8.00 ms (97% of kernel time), at only 12% of this "
        "machine's measured peak compute. That kernel is slow (Conv: 4). Reaching the peak would "
        "save 7.00 ms, so look for a faster way to write this part of the model."
    )


@pytest.mark.parametrize(("time_us", "beaten"), [(950, False), (800, True)])
def test_a_peak_that_a_kernel_beats_is_not_passed_off_as_one(time_us, beaten):
    # 100 MFLOP take 1,000 µs at this peak.
    measurement = traced(1, [kernel("fast", "Conv", time_us, flops=100_000_000)])
    found = recorded(measurement, peaks=[Peak("", "cpu", 1, {"fp32": 100}, 10)])
    assert ("faster than this machine's measured peak" in " ".join(repr(found).split())) == beaten


@pytest.mark.parametrize(
    ("flops", "read_bytes", "said"),
    [
        # In 1 ms, the peaks allow 100 MFLOP and 10 MB.
        (90_000_000, 1000, "at 90% of this machine's measured peak compute"),
        (1000, 9_000_000, "at 90% of this machine's measured peak bandwidth"),
        (1000, 20_000_000, "at or above this machine's measured peak bandwidth"),
    ],
)
def test_a_layer_near_a_peak_is_told_which(flops, read_bytes, said):
    matmul = kernel("fc", "MatMul", 1000, flops=flops, read_bytes=read_bytes, written_bytes=0)
    found = recorded(traced(1, [matmul]), peaks=[Peak("", "cpu", 1, {"fp32": 100}, 10)])
    need = "less memory traffic" if "bandwidth" in said else "a smaller input or a smaller model"
    assert f"{said}." in found.findings[0] and f"speed-up needs {need}" in found.findings[0]


def test_findings_are_ranked_by_the_affected_time():
    kernels = [kernel(f"k{i}", "Abs", 5) for i in range(100)]
    kernels += [kernel("r", "ReorderInput", 900, "inserted"), kernel("c", "Conv", 800)]
    conversions, conv, tiny = recorded(traced(2.2, kernels)).findings
    assert "(ReorderInput) cost 0.900 ms (41% of kernel time)" in conversions
    assert tiny.startswith("100 kernel calls") and "is spent in convolutions." in conv


@pytest.mark.parametrize(
    ("latencies", "expected"),
    [
        ((10, 40, 160), "Batching does not help"),
        ((10, 20, 78), "levels off at batch 4"),
        ((10, 20, 40), "try a larger --batch"),
    ],
)
def test_batching(latencies, expected):
    cases = [timed([ms] * 12, batch) for ms, batch in zip(latencies, (1, 4, 16), strict=True)]
    (finding,) = recorded(*cases).findings
    assert expected in finding


def test_noise_is_the_only_finding_when_it_hides_the_rest():
    (finding,) = recorded(timed([5, 20] * 6), timed([40, 10] * 6, batch=2)).findings
    assert finding.startswith("batch 1: The timings are noisy, here and in 1 other configuration")


def test_the_noisiest_case_is_named():
    (finding,) = recorded(timed([9, 11] * 6), timed([40, 10] * 6, batch=2)).findings
    assert finding.startswith("batch 2:") and "a 95% interval of 10.0–40.0 ms" in finding


def test_the_batch_at_which_one_provider_overtakes_another():
    times = {"cpu": (1, 4, 16), "cuda": (3, 5, 6)}
    cases = [
        timed([ms] * 12, batch, provider=provider)
        for provider, own in times.items()
        for ms, batch in zip(own, (1, 4, 16), strict=True)
    ]
    found = recorded(*cases)
    assert " ".join(found.findings).startswith(
        "cuda overtakes cpu at batch 16, with 6.00 ms a call instead of 16.0. At batch 4, cpu is "
        "still faster, with 4.00 ms a call instead of 5.00."
    )
    assert [text.get_text().strip() for text in found.plot.latency().legends[0].texts][:2] == list(
        times
    )
