"""`tune` with fixes, from the search to the files that it exports."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from msgspec.structs import replace

import onnxprof
from onnxprof.results.tune import TuneRequest
from onnxprof.tuner.limits import excess
from tests import graphs
from tests.passes.fixing import layers, normal
from tests.running import text_of, timed
from tests.slow_models import written
from tests.tuner.timing import faster_with, without_benchmarks

pytestmark = pytest.mark.usefixtures("no_report")
NARROW = {"goal": "latency", "provider": "cpu", "threads": 1, "opt": "all", "runs": 2}


@pytest.mark.e2e
@without_benchmarks(faster_with("stft"), profiled=True)
def test_the_faster_rewrite_is_kept_and_best_py_opens_it_from_anywhere(tmp_path):
    path, inputs = written("stft", tmp_path)
    onnx.helper.set_model_props(model := onnx.load(path), {"rate": "16000"})
    graphs.save(model, path)
    result = onnxprof.tune(path.name, out="out", env={"MINE": "it's"}, **NARROW)
    fixes = pd.read_csv("out/fixes.csv", index_col="fix")
    assert list(fixes)[:7] == "layers status reason ratio ratio_low ratio_high output_error".split()
    assert fixes.loc["stft", "status"] == "kept" and fixes.loc["stft", "output_error"] < 1e-3
    assert {"no_arena", "no_memory_pattern", "denormals_as_zero"} < set(fixes.index)
    assert result.findings[1] == "Its outputs match the original's on random inputs."
    best = onnx.load("out/best.onnx")
    assert (best.graph.input, best.graph.output) == (model.graph.input, model.graph.output)
    assert (best.metadata_props, layers(best)["stft1"]) == (model.metadata_props, "Conv")
    code = (
        f"import os, sys, numpy; sys.path.append({str(tmp_path / 'out')!r}); import best; "
        f"print(best.session().run(None, dict(numpy.load({str(inputs)!r})))[0].shape, "
        "os.environ['MINE'], 'onnxprof' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd="/", capture_output=True, text=True)
    assert done.stdout == "(1, 298, 201) it's False\n", done.stderr
    assert onnxprof.load("out").save("again").with_name("best.py").is_file()


@pytest.mark.e2e
@without_benchmarks(faster_with("all_logits"), profiled=True)
def test_what_changes_the_outputs_is_listed_and_never_kept_unasked(tmp_path):
    result = onnxprof.tune(written("all_logits", tmp_path)[0], out="out", **NARROW)
    fixes = result.fixes.set_index("fix")
    assert fixes.loc["all_logits", "status"] == "over the error limit"
    assert fixes.loc["all_logits", "ratio"] > 0
    assert list(fixes.loc["int8_per_token", ["status", "reason"]]) == [
        "not tried",
        "needs --max-error or --max-drop",
    ]
    assert not Path("out/best.onnx").exists()
    assert repr(str(tmp_path / "all_logits.onnx")) in Path("out/best.py").read_text()


@pytest.mark.e2e
@without_benchmarks(faster_with())
def test_the_layer_that_causes_the_error_is_found_and_kept_in_float():
    net = graphs.Net()
    x = net.input("x", ["batch", 16, 128])
    results = [net.dense(x, 128, 128, f"fine{index}") for index in range(5)]
    # Its result is a small difference of two large numbers.
    offset, weight = net.constant(np.full(128, 50), "f"), net.weight(128, 128, fan_in=128)
    large = net.add("MatMul", net.add("Add", x, offset), weight, name="touchy")
    net.add("Sum", *results, net.add("Sub", large, net.add("MatMul", offset, weight)))
    np.savez("data.npz", x=normal(12, 16, 128))
    asked = {"fix": ["int8_per_token", "int8_smoothed"], "max_error": 0.03, "inputs": "data.npz"}
    result = onnxprof.tune(net.model(), **asked, **NARROW)
    fixes = result.fixes.set_index("fix")
    assert fixes.loc["int8_per_token", "status"] == "over the error limit"
    for name in ("int8_per_token_mixed", "int8_smoothed_mixed"):
        assert "touchy" in fixes.loc[name, "layers"] and len(fixes.loc[name, "layers"]) < 6
    mixed = fixes.loc["int8_per_token_mixed"]
    assert mixed["output_error"] <= 0.03 and mixed["error_samples"] == 3
    assert "random inputs" not in text_of(result)


def test_an_unknown_error_is_not_taken_for_zero():
    search = TuneRequest("latency", max_error=0.05)
    assert excess(timed([1.0], provider="cpu"), search) == 0
    for case in ({"provider": "openvino"}, {"provider": "cpu", "fixes": ("einsum",)}):
        assert excess(unknown := timed([1.0], **case), search) > 1
        assert excess(replace(unknown, output_error=0.01), search) < 1


@pytest.mark.e2e
@without_benchmarks()
def test_a_random_model_is_checked_on_the_same_random_numbers():
    net = graphs.Net()
    x = net.add("Einsum", net.input("x", ["batch", 64]), net.weight(64, 64), equation="bi,oi->bo")
    net.add("Add", x, net.add("RandomNormalLike", x, name="", scale=9.0))
    np.savez("data.npz", x=normal(3, 64))
    fixes = onnxprof.tune(
        net.model(), inputs="data.npz", fix=["einsum", "no_arena"], **NARROW
    ).fixes
    assert list(fixes["status"]) == ["kept"] * 2 and fixes["output_error"].max() < 1e-5
