from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from onnxruntime.quantization import quantize_dynamic

import onnxprof
from onnxprof.cli import main
from onnxprof.profiler import peaks
from onnxprof.profiler.opbench import graphs as operator_graphs
from onnxprof.profiler.opbench.table import extracted_times
from onnxprof.runtime.devices.machine import usable_cores
from tests import graphs

BRIEFLY = {"provider": "cpu", "runs": 3, "warmup": 0}


@pytest.fixture
def no_peaks(monkeypatch):
    monkeypatch.setattr(peaks, "_plans", lambda *_: [])


@pytest.fixture
def table():
    Path("mine.csv").write_text("name;in_channels;out_channels;size;kernel\nsmall;32;32;34x34;3\n")
    return "mine.csv"


@pytest.mark.e2e
def test_passes_and_types_from_the_command_line(table):
    options = "--pass forward backward-data --dtype fp32 int8 --batch 2 --threads 1 --runs 3"
    assert main(["ops", table, *options.split(), "--provider", "cpu", "--out", "out"]) == 1
    rows = pd.read_csv("out/ops.csv")
    assert list(rows["status"]) == ["ok", "ok", "ok", "skipped"]
    assert "no quantised ConvTranspose" in rows["reason"][3]
    assert set(rows["flops"]) == {2 * (2 * 32 * 32 * 32) * (32 * 9)}
    timed = rows[:3]
    assert list(timed["gflops_per_s"]) == pytest.approx(
        list(timed["flops"] / timed["time_ms"] / 1e6)
    )
    assert rows["speedup_vs_fp32"][1] == pytest.approx(rows["time_ms"][0] / rows["time_ms"][1])
    assert "QLinearConv" in rows["kernels"][1]
    assert timed["ceiling_share"].notna().all()


@pytest.mark.e2e
def test_a_wrong_graph_fails_and_gets_no_speed(table, monkeypatch, no_peaks):
    build = operator_graphs.build

    def flipped(shape, pass_, dtype):
        built = build(shape, pass_, dtype)
        return replace(built, inputs={name: x[..., ::-1] for name, x in built.inputs.items()})

    monkeypatch.setattr(operator_graphs, "build", flipped)
    (row,) = onnxprof.benchmark_ops(table, **BRIEFLY).ops.itertuples()
    assert (row.status, row.reason.startswith("wrong result")) == ("failed", True)
    assert pd.isna(row.time_ms)
    assert pd.isna(row.gflops_per_s)


@pytest.mark.e2e
def test_more_threads_than_cores_are_marked(table, no_peaks):
    result = onnxprof.benchmark_ops(table, threads=[1, usable_cores() + 1], **BRIEFLY)
    assert list(result.ops["oversubscribed"]) == [False, True]
    assert result.ops["thread_speedup"][0] == 1
    assert "more threads than cores" in str(result.plot.threads().legends[0].texts)


@pytest.mark.e2e
def test_a_models_distinct_layers_are_extracted():
    result = onnxprof.benchmark_ops(graphs.cnn(), threads=1, **BRIEFLY)
    rows = result.ops
    assert list(rows["layers"]) == [["stem.conv"], ["block.conv1", "block.conv2"], ["fc"]]
    assert (rows["flops"] * rows["layers"].map(len)).sum() == 2 * result.cases["macs"][0]
    assert set(rows["status"]) == {"ok"}
    assert "4 layers" in result.findings[0]


def test_the_suites_are_listed(capsys):
    assert main(["ops", "--list"]) == 0
    assert "MegEngine" in capsys.readouterr().out
    assert main(["ops", "conv-resnet"]) == 2
    assert "Did you mean conv-resnet50" in capsys.readouterr().err


@pytest.mark.e2e
def test_a_layer_in_a_loop_counts_for_each_of_its_calls(no_peaks):
    result = onnxprof.benchmark_ops(graphs.looping(turns=50, width=256), threads=1, **BRIEFLY)
    (sums,) = extracted_times(result._tables)
    assert sums["alone"] == pytest.approx(50 * result.ops["time_ms"][0])


@pytest.mark.e2e
def test_quantized_layers_are_timed_in_their_own_type(no_peaks):
    quantize_dynamic(graphs.mlp(), "dynamic.onnx")
    result = onnxprof.benchmark_ops("dynamic.onnx", threads=1, **BRIEFLY)
    assert list(result.ops["dtype"]) == ["int8-int32"]
    assert "2 layers" in result.findings[0]
