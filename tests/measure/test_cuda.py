"""Run with `pytest -m gpu` on a machine with an NVIDIA GPU."""

import pytest

import onnxprof
from onnxprof.measure import nvidia
from tests import graphs
from tests.running import quick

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


def test_cuda_is_a_default_provider():
    cases = onnxprof.profile(graphs.cnn(), runs=4).cases
    assert cases[["provider", "status"]].values.tolist() == [["cpu", "ok"], ["cuda", "ok"]]


def test_outputs_match_the_cpus():
    result = onnxprof.compare(graphs.cnn(), provider=["cpu", "cuda"], runs=4)
    # TF32 keeps ten bits of each factor.
    assert result.comparison["output_error"][0] < 1e-2


def test_the_node_sum_accounts_for_the_run(heavy):
    case = heavy.cases.iloc[0]
    assert case["timing"] in ("synchronised", "device")
    assert case["kernels_ms"] / case["without_copies_ms"] == pytest.approx(1, abs=0.25)
    assert set(heavy.kernels["provider"]) == {"cuda"}
    assert list(heavy.kernels["layers"].str[0]) == [f"dense{index}" for index in range(8)]


def test_copies_memory_and_options_are_recorded(heavy):
    case = heavy.cases.iloc[0]
    assert case["without_copies_ms"] < case["latency_ms"]
    assert case["peak_device_mb"] > 8 * 2048 * 2048 * 4 / 1e6
    options = heavy._recording.measurements[0].provider_options
    assert {"use_tf32", "cudnn_conv_algo_search"} <= options.keys()


def test_fallback_compute_is_told_from_shape_arithmetic():
    net = graphs.Net()
    x = net.dense(net.input("x", ["batch", 8]), 8, 8)
    shape = net.add("Concat", net.add("Shape", x, end=1), net.constant([1, 8]), axis=0)
    net.dense(net.add("Reshape", net.add("Hardmax", x), shape), 8, 8)
    result = quick(net.model(), provider="cuda")
    assert {"MemcpyToHost", "MemcpyFromHost"} <= set(result.kernels["op_type"])
    assert "1 compute kernel (Hardmax)" in " ".join(repr(result).split())


def test_running_out_of_device_memory_fails_one_case():
    limit = {"gpu_mem_limit": str(200_000_000)}
    model = graphs.mlp(width=256)
    cases = quick(model, provider="cuda", batch=[1, 400_000], provider_option=limit).cases
    assert list(cases["status"]) == ["ok", "failed"]
    assert "out of memory" in cases["reason"][1]
