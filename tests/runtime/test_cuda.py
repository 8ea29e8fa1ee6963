"""What only a real card can show. Run with `pytest -m gpu` on a machine that has one."""

import pytest

import onnxprof
from onnxprof.runtime.devices import nvidia
from tests import graphs
from tests.running import command, quick

# With a GPU, a CUDA provider that does not work is a failure and not a reason to skip.
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not nvidia.gpu_names(), reason="needs a GPU")]


@pytest.fixture(scope="module")
def heavy():
    """Enough work that launching it is a small part of the time."""
    net = graphs.Net()
    x = net.input("x", ["batch", 2048])
    for index in range(8):
        x = net.dense(x, 2048, 2048, f"dense{index}")
    return quick(net.model(), provider="cuda", batch=8192, runs=40, warmup=3)


def test_outputs_match_the_cpus():
    result = onnxprof.compare(graphs.cnn(), provider=["cpu", "cuda"], runs=4)
    # TF32 keeps ten bits of each factor.
    assert result.comparison["output_error"][0] < 1e-2


def test_the_node_sum_accounts_for_the_run(heavy):
    case = heavy.cases.iloc[0]
    assert case["timing"] == "device"
    assert case["kernels_ms"] / case["without_copies_ms"] == pytest.approx(1, abs=0.25)
    assert set(heavy.kernels["provider"]) == {"cuda"}
    assert list(heavy.kernels["layers"].str[0]) == [f"dense{index}" for index in range(8)]


def test_the_driver_knows_the_gpu_that_cuda_chose_and_what_a_worker_holds(heavy):
    case = heavy.cases.iloc[0]
    assert case["without_copies_ms"] < case["latency_ms"]
    assert case["peak_device_mb"] > 8 * 2048 * 2048 * 4 / 1e6


def test_doctor_finds_nothing_wrong():
    assert command("doctor", "--provider", "cuda").returncode == 0


def test_a_cuda_graph_gives_the_same_outputs():
    options = {"b:enable_cuda_graph": "1"}
    result = onnxprof.compare(graphs.mlp(), provider="cuda", provider_option=options, runs=4)
    assert result.comparison["output_error"][0] < 1e-3


def test_single_operators_give_the_right_results():
    assert set(onnxprof.benchmark_ops(graphs.cnn(), provider="cuda", runs=4).ops["status"]) == {
        "ok"
    }
