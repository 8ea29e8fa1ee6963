import pytest
from msgspec.structs import replace

import onnxprof
from onnxprof.profiler.peaks import STREAM, best_rates
from onnxprof.profiler.roofline import peak_for
from onnxprof.results.measurement import Kernel
from onnxprof.results.recording import Peak
from onnxprof.runtime.workers.case_workers import CaseWorkers
from tests import graphs
from tests.running import timed


def test_a_peak_is_the_best_turn_of_the_best_kernel():
    moved = {"layers": [STREAM], "read_bytes": 2000, "written_bytes": 1000}
    kernels = [
        Kernel("conv", "Conv", [2e4, 1e4], "cpu", flops=10**9),
        Kernel("matmul", "MatMul", [4e4, 4e4], "cpu", flops=10**9),
        Kernel("add", "Add", [1, 2], "cpu", **moved),
    ]
    peak = best_rates(replace(timed([1], provider="cpu", threads=1), kernels=kernels), 0)
    assert (peak.gflops_per_s, peak.gb_per_s) == ({"fp32": 100}, 3)


def test_a_case_is_compared_with_the_peak_of_its_own_time():
    peaks = [Peak("", "cpu", 1, {"fp32": rate}, 1, group) for group, rate in [(0, 5), (2, 9)]]
    cases = (timed([1], group=group, provider="cpu", threads=1) for group in range(4))
    assert [peak_for(peaks, case).gflops_per_s["fp32"] for case in cases] == [5, 5, 9, 9]


@pytest.mark.e2e
def test_the_peaks_are_interleaved_with_the_cases(monkeypatch):
    order, kernel_turn = [], CaseWorkers.kernel_turn

    def noted(self, number, *arguments):
        order.append((number, self.plan.case.model))
        kernel_turn(self, number, *arguments)

    monkeypatch.setattr(CaseWorkers, "kernel_turn", noted)
    result = onnxprof.profile(graphs.cnn(), provider="cpu", threads=1, runs=2)
    assert order == [(0, "net"), (0, "peaks"), (1, "peaks"), (1, "net")]
    assert result.kernels["ceiling_share"].notna().any()
