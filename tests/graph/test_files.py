import gzip
import pickle

import numpy as np
import onnx
import pytest
from onnx import helper

from onnxprof.errors import InputError
from tests import graphs
from tests.running import quick


def layers(result):
    return {layer for names in result.kernels["layers"] for layer in names}


def changed(edit):
    model = graphs.mlp()
    edit(model)
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (graphs.mlp().SerializeToString()[:5000], "truncated"),
        (b"hello, world", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(60), "PyTorch checkpoint"),
        (pickle.dumps({"weight": 1}), "PyTorch checkpoint"),
        (gzip.compress(b"model", mtime=0), "gzip"),
        (changed(lambda m: setattr(m.opset_import[0], "version", 99)), "too new"),
        (changed(lambda m: setattr(m.graph.node[1], "op_type", "Frob")), "does not know.*Frob"),
    ],
    ids=range(9),
)
def test_an_unusable_file_gets_its_cause(content, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InputError, match=message):
        quick(tmp_path / "model.onnx")


def with_external_data(model, folder):
    folder.mkdir()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    return folder / "model.onnx"


@pytest.mark.e2e
@pytest.mark.parametrize("names", [("first", "second"), ("", "")])
def test_external_data_in_a_read_only_folder_with_an_odd_name_is_left_alone(names, tmp_path):
    path = with_external_data(graphs.mlp(names), tmp_path / "mes modèles")
    path.parent.chmod(0o555)
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    result = quick(path, precision=["fp32", "int8"])
    assert list(result.cases["status"]) == ["ok", "ok"]
    assert list(result.cases["macs"]) == [2 * 64 * 64] * 2
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


@pytest.mark.e2e
def test_external_data_may_be_a_link_as_in_a_hubs_cache(tmp_path):
    path = with_external_data(graphs.mlp(), tmp_path / "snapshot")
    (path.parent / "weights.bin").rename(tmp_path / "blob")
    with pytest.raises(InputError, match=r"weights\.bin, which is missing"):
        quick(path)
    (path.parent / "weights.bin").symlink_to(tmp_path / "blob")
    assert quick(path).cases["status"][0] == "ok"


@pytest.mark.e2e
def test_repeated_empty_and_hostile_names_each_get_their_own_row():
    result = quick(graphs.mlp(["same", "same", "", *graphs.HOSTILE_NAMES]))
    assert layers(result) >= {"same", "same#2", "matmul4_out", *graphs.HOSTILE_NAMES}


@pytest.mark.e2e
def test_an_old_model_with_weights_listed_as_inputs():
    model = graphs.mlp()
    model.ir_version, model.opset_import[0].version = 3, 7
    model.graph.input.extend(
        helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in model.graph.initializer
    )
    assert [given.name for given in quick(model)._recording.measurements[0].inputs] == ["x"]


@pytest.mark.e2e
def test_a_model_with_no_default_opset():
    net = graphs.Net()
    net.add("Scaler", net.input("x", ["n", 2]), domain="ai.onnx.ml", scale=[2.0], offset=[0.0])
    model = net.model()
    model.opset_import[0].CopyFrom(helper.make_opsetid("ai.onnx.ml", 1))
    kernels = quick(model).kernels
    assert list(kernels["op_type"]) == ["Scaler"]
    assert kernels["flops"].isna().all()


@pytest.mark.e2e
def test_local_functions_are_named_after_their_call():
    inner = [
        helper.make_node("MatMul", ["a", "b"], ["c"], "product"),
        helper.make_node("Sin", ["c"], ["d"], "wave"),
    ]
    net = graphs.Net()
    x = net.input("x", [2, 8])
    for name in ("one", "two"):
        x = net.add(
            "Block", x, net.constant(np.eye(8) + len(net.nodes), np.float32), name=name, domain="my"
        )
    model = net.model()
    opsets = list(model.opset_import)
    model.functions.append(helper.make_function("my", "Block", ["a", "b"], ["d"], inner, opsets))
    model.opset_import.append(helper.make_opsetid("my", 1))
    assert layers(quick(model)) == {"one/product", "one/wave", "two/product", "two/wave"}
