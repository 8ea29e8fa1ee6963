"""Files that the runtime loads, although they are no plain ONNX graph of numpy tensors."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper

import onnxprof
from onnxprof.cli import main
from onnxprof.graph import model as graph_model
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.runtime.workers.process import Interpreter
from onnxprof.runtime.workers.untimed import UntimedWorker
from tests import graphs
from tests.graphs import BOOL, FLOAT, INT64, Net
from tests.inputs.shortcuts import no_peaks  # noqa: F401
from tests.running import quick, text_of
from tests.runtime.programs import program

pytestmark = [pytest.mark.e2e, pytest.mark.usefixtures("no_peaks", "no_report")]
INT32 = TensorProto.INT32


@pytest.fixture
def ort_file():
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = "mobile.ort"
    ort.InferenceSession(graphs.mlp().SerializeToString(), options, ["CPUExecutionProvider"])
    return Path("mobile.ort")


@pytest.mark.parametrize("name", ["copy.ort", "recorded.onnx"])
def test_an_ort_file_has_a_latency_and_layers_whatever_it_is_called(ort_file, name):
    result = quick(shutil.copy(ort_file, name), batch=[1, 4])
    assert list(result.cases["macs"]) == [2 * 64 * 64, 4 * 2 * 64 * 64]
    assert {"first", "second"} <= set(result.kernels["kernel"])


def test_an_ort_file_is_not_changed_and_a_damaged_one_is_refused(ort_file):
    with pytest.raises(ValueError, match=r"Tune the \.onnx file"):
        onnxprof.tune(ort_file)
    ort_file.write_bytes(ort_file.read_bytes()[:200])
    with pytest.raises(ValueError, match=r"cannot load mobile\.ort"):
        quick(ort_file)


def vectorizing(vocabulary):
    net, is_text = Net(), isinstance(vocabulary[0], str)
    values = helper.make_tensor_type_proto(FLOAT, [])
    kind = helper.make_map_type_proto(TensorProto.STRING if is_text else INT64, values)
    net.inputs.append(helper.make_value_info("record", kind))
    words = {"string_vocabulary" if is_text else "int64_vocabulary": vocabulary}
    row = net.add("DictVectorizer", "record", domain="ai.onnx.ml", name="vectorize", **words)
    model = net.model(net.dense(row, len(vocabulary), 2, "score"))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return model


@pytest.mark.parametrize("vocabulary", [["a", "größe", "c"], [5, 70, 9]])
def test_a_map_input_is_made_up_from_the_models_vocabulary(vocabulary):
    result = quick(vectorizing(vocabulary))
    assert result.cases["latency_ms"][0] > 0
    assert list(result.kernels["kernel"]) == ["vectorize", "score"]


def test_a_program_that_feeds_maps_is_replayed_on_them():
    graphs.save(vectorizing(["a", "b", "c"]), Path("map.onnx"))
    app = program("opened('map.onnx').run(None, {'record': {'a': 1.5, 'c': 2.0}})")
    assert main(["run", "--runs", "2", "--out", "out", "--", *app]) == 0
    assert onnxprof.load("out").cases["latency_ms"][0] > 0
    (kept,) = Path("out").rglob("*.npz")
    assert dict(np.load(kept)["record"].tolist()) == {"a": 1.5, "c": 2.0}


def test_bfloat16_inputs_and_outputs_keep_their_values(tmp_path):
    net, narrow = Net(), TensorProto.BFLOAT16
    negated = net.add("Neg", net.add("Cast", net.input("x", ["batch", 2], narrow), to=FLOAT))
    model = net.model(result := net.add("Cast", negated, to=narrow), kinds=[narrow])
    path = graphs.save(model, tmp_path / "m.onnx")
    assert quick(path).cases["latency_ms"][0] > 0
    with UntimedWorker(Interpreter(), tmp_path) as worker:
        outputs = worker.outputs(SessionConfig(path), {"x": np.array([[1.5, -256]], "f")})
    assert outputs[result].tolist() == [[-1.5, 256]]


def beam_search(width=32, words=50):
    body, net = Net("body_"), Net()
    for name in ("input_ids", "position_ids", "attention_mask"):
        body.input(name, ["batch", f"{name}_length"], INT32)
    past = body.input("past_0", [2, "batch", 4, "past", width // 4])
    x = body.add("Gather", body.weight(words, width), "input_ids")
    inputs = [x, body.weight(width, 3 * width), body.weight(3 * width), "attention_mask", past]
    attention = {"domain": "com.microsoft", "num_heads": 4, "unidirectional": 1}
    body.nodes.append(helper.make_node("Attention", inputs, ["y", "present_0"], **attention))
    body.nodes.append(
        helper.make_node("MatMul", ["y", body.weight(width, words)], ["logits"], "head")
    )
    decoder = body.graph()
    decoder.output.append(helper.make_tensor_value_info("logits", FLOAT, ["batch", "n", words]))
    shape = [2, "batch", 4, "total", width // 4]
    decoder.output.append(helper.make_tensor_value_info("present_0", FLOAT, shape))
    settings = ["max_length", "min_length", "num_beams", "num_return_sequences"]
    fed = [net.input("input_ids", ["batch", "sequence"], INT32)]
    fed += [net.input(name, [1], INT32) for name in settings]
    fed += [net.input(name, [1]) for name in ("length_penalty", "repetition_penalty")]
    tokens = {"eos_token_id": 0, "pad_token_id": 1, "model_type": 0}
    net.add("BeamSearch", *fed, domain="com.microsoft", decoder=decoder, **tokens)
    model = net.model(kinds=[INT32])
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def test_a_beam_search_runs_and_its_body_is_billed_for_each_step_at_its_own_shape():
    result = quick(beam_search(), dim={"sequence": 10})
    (head,) = result.kernels[result.kernels["kernel"] == "head"].itertuples()
    # Four beams take the prompt's 10 tokens, and then one token in each further step.
    assert head.calls > 10 and head.macs == 4 * (10 + head.calls - 1) * 32 * 50
    assert result.cases["method"][0] == "clocks" and "your file ran" not in text_of(result)


def test_work_that_grows_unevenly_in_a_loop_is_unknown_and_not_wrong():
    body, net = Net("body_"), Net()
    body.input("turn", [], INT64)
    going = body.add("Identity", body.input("going", [], BOOL))
    rows = body.add("Concat", body.input("rows", ["n", 4]), body.weight(1, 4), axis=0)
    pairs = body.add("MatMul", rows, body.add("Transpose", rows), name="pairs")
    graph = body.graph(going, rows, body.add("ReduceSum", pairs, keepdims=0), kinds=[BOOL])
    fed = [net.constant(5), net.constant(True, bool), net.input("x", [1, 4])]
    net.nodes.append(helper.make_node("Loop", fed, ["all", "sums"], body=graph))
    kernels = quick(net.model(), opt="none").kernels.set_index("kernel")
    assert kernels["calls"]["pairs"] == 5 and kernels["macs"].isna()["pairs"]


def test_the_original_runs_if_the_runtime_refuses_our_copy(monkeypatch):
    def break_the_copy(graph):
        graph.node[0].op_type = "NoSuchOperator"
        return True

    monkeypatch.setattr(graph_model, "name_tensors", break_the_copy)
    onnx.save(graphs.mlp(), "mlp.onnx")
    result = quick("mlp.onnx")
    assert result.cases["latency_ms"][0] > 0 and "your file ran as it is" in text_of(result)
