"""`onnxprof extract`: the files that it writes, and what it says about them."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper

import onnxprof
from onnxprof.cli import main
from onnxprof.graph.graph import SCOPES_KEY
from onnxprof.graph.source_lines import STACK_KEY
from tests import graphs
from tests.commands.test_any_file import ort_file, vectorizing  # noqa: F401
from tests.graphs import Net
from tests.passes.fixing import normal
from tests.running import quick, text_of

pytestmark = pytest.mark.e2e
EXACTLY = "reproduces the whole model's tensors exactly"


def extracted(model, *layers, **options):
    return onnxprof.extract(model, layers=layers, **{"threads": 1, "out": "out"} | options)


def run(model, feed):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    source = model if isinstance(model, Path) else model.SerializeToString()
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"]).run(None, dict(feed))


def timed_layers(profile):
    assert list(profile.cases["status"]) == ["ok"]
    return {name for layers in profile.kernels["layers"] for name in layers}


def profiled(result):
    """Profile the files as the printed command does, and return the names of the timed layers."""
    inputs = result.inputs if "--inputs" in result.command else None
    return timed_layers(quick(result.model, inputs=inputs))


def test_a_module_reproduces_its_tensors_on_the_users_data_and_the_command_runs(capsys, no_report):
    path = graphs.save(model := graphs.cnn(), Path("cnn.onnx"))
    np.savez("data.npz", x=(x := normal(2, 3, 16, 16)))
    words = ["--inputs", "data.npz", "--batch", "2", "--threads", "1", "--out", "it's [b]"]
    assert main(["extract", str(path), "--layers", "BLOCK", *words]) == 0
    printed = capsys.readouterr().out
    text = " ".join(printed.split())
    assert "Extracted 7 layers of cnn" in text and EXACTLY in text
    assert "derived from your data (data.npz" in text and "holds these layers' weights" in text
    onnx.checker.check_model(part := onnx.load("it's [b]/model.onnx"), full_check=True)
    assert {node.name.partition(".")[0] for node in part.graph.node} == {"block"}
    model.graph.output.extend([*part.graph.input, *part.graph.output])
    _, entering, leaving = run(model, {"x": x})
    with np.load("it's [b]/inputs.npz") as feed:
        np.testing.assert_allclose(feed[part.graph.input[0].name], entering, atol=1e-4)
        np.testing.assert_allclose(run(part, feed)[0], leaving, atol=1e-4)
    program, *arguments = shlex.split(printed.splitlines()[-1])
    assert program == "onnxprof" and "--inputs" in arguments
    assert main([*arguments, "--runs", "2", "--threads", "1", "--out", "profile"]) == 0
    assert timed_layers(onnxprof.load("profile")) == {node.name for node in part.graph.node}


def test_what_a_gap_computes_becomes_an_input_of_the_given_size():
    result = extracted(graphs.encoder(), "attention.q", "ff.up", dim={"sequence": 5}, batch=3)
    with np.load(result.inputs) as feed:
        assert [x.shape for x in feed.values()] == [(3, 5, 32)] * 2
    assert "There is a gap of 14 layers between the extracted ones: attention.scores" in text_of(
        result
    )
    assert "generated data" in text_of(result) and "your data" not in text_of(result)
    assert profiled(result) == {"attention.q", "ff.up"}


def nested_branches():
    net, then, otherwise, deep, dead = (Net(prefix) for prefix in ("", "t_", "e_", "d_", "n_"))
    x = net.add("Sin", net.input("x", [2, 8]), name="before")
    outer = net.add("Neg", net.weight(8, 8), name="constant")
    test = net.add("Less", net.add("ReduceSum", x, keepdims=0), net.constant(1e9, "f"), name="test")
    y = then.dense(x, 8, 8, "inner.first")
    inner = {
        "then_branch": deep.graph(deep.add("MatMul", y, outer, name="inner.second")),
        "else_branch": dead.graph(dead.add("Cos", y)),
    }
    branches = {
        "then_branch": then.graph(then.add("If", test, **inner)),
        "else_branch": otherwise.graph(otherwise.add("Cos", "x", name="inner.other")),
    }
    net.add("Relu", net.add("If", test, name="choose", **branches))
    return net.model()


def test_an_if_brings_its_branches_and_what_they_read_from_outside():
    result = extracted(nested_branches(), "choose")
    assert result.layers == ["choose"] and EXACTLY in text_of(result)
    with np.load(result.inputs) as feed:
        assert set(feed) == {"less3_out", "sin0_out", "x"}
    assert "inner.second" in profiled(result)


def test_layers_are_taken_out_of_the_branches_that_the_call_takes():
    result = extracted(nested_branches(), "inner")
    assert result.layers == ["inner.first", "inner.second"] and EXACTLY in text_of(result)
    assert "1 matching layer in a branch that this call does not take: inner.other" in text_of(
        result
    )
    assert [value.name for value in onnx.load(result.model).graph.input] == ["sin0_out"]
    assert set(result.layers) <= profiled(result)
    with pytest.raises(ValueError, match=r"does not take the branch that holds inner\.other"):
        extracted(nested_branches(), "inner.other", out="other")


def test_a_layer_in_a_loop_brings_the_whole_loop():
    result = extracted(graphs.looping(), "step")
    assert EXACTLY in text_of(result) and "so all of repeat is included" in text_of(result)
    assert "step" in profiled(result)


def test_a_sequence_can_enter_and_leave_and_a_tensor_can_have_any_name():
    net = Net()
    parts = net.add("SplitToSequence", net.add("Sin", net.input("file", [12, 4])))
    more = net.add("SequenceInsert", parts, net.add("Cos", "file", name=""), name="more")
    net.add("ConcatFromSequence", more, axis=0)
    result = extracted(net.model(), "more", "cos2_out")
    assert result.layers == ["cos2_out", "more"] and EXACTLY in text_of(result)
    with np.load(result.inputs) as feed:
        assert list(feed) == ["file", *(f"{parts}[{index}]" for index in range(12))]
    assert "more" in profiled(result)


def test_a_map_can_enter():
    result = extracted(vectorizing(["a", "b", "c"]), "vectorize")
    assert EXACTLY in text_of(result) and profiled(result) == {"vectorize"}


def test_a_layer_of_a_local_function_with_external_weights_leaks_no_source_path():
    net, secret = Net(), 'File "/home/ada/secret/net.py", line 3, in forward'
    net.add("Block", net.input("x", [2, 64]), net.weight(64, 64), name="call", domain="mine")
    inner = helper.make_node("MatMul", ["a", "b"], ["c"], "product", doc_string=secret)
    helper.set_metadata_props(inner, {STACK_KEY: secret, SCOPES_KEY: "['', 'head', 'matmul']"})
    nodes, model = [inner, helper.make_node("Sin", ["c"], ["d"])], net.model()
    model.functions.append(
        helper.make_function("mine", "Block", ["a", "b"], ["d"], nodes, model.opset_import)
    )
    model.opset_import.add(domain="mine", version=1)
    model.ir_version, model.doc_string, model.graph.initializer[0].doc_string = 10, secret, secret
    onnx.save(model, "mine.onnx", save_as_external_data=True, location="weights")
    result = extracted("mine.onnx", "head")
    Path("weights").unlink()
    assert result.layers == ["call/product"] == [*profiled(result)]
    assert b"secret" not in result.model.read_bytes() and b"head" in result.model.read_bytes()


def test_an_ort_file_is_extracted_to_onnx_in_a_new_folder(ort_file):  # noqa: F811
    result = extracted(ort_file, "second", out=None)
    assert result.model.parent.parent == Path("reports") and profiled(result) == {"second"}


def test_random_layers_and_layers_without_inputs_are_said_to_be_so():
    net = Net()
    x = net.add("Sin", net.input("x", [4, 8]))
    noisy = net.add("Add", x, net.add("RandomNormalLike", x, name="noise"), name="noisy")
    net.add("MatMul", noisy, net.add("Neg", net.weight(8, 8), name="constant"))
    assert "because noise draws random numbers" in text_of(extracted(net.model(), "nois*"))
    result = extracted(net.model(), "constant", out="other")
    assert "inputs.npz is empty" in text_of(result) and "--inputs" not in result.command
    assert run(result.model, {})[0].shape == (8, 8)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Name the layers to extract"),
        ("--layers first secnd", "--layers secnd matches no layer or module"),
        ("--layers first --batch 1 2", "Give one value for --batch"),
        ("--layers first --out mlp.onnx", "Cannot write to mlp.onnx"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_folder(mlp_file, words, message, capsys):
    assert main(["extract", "mlp.onnx", "--threads", "1", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert list(Path().iterdir()) == [Path("mlp.onnx")]


def test_a_sweep_and_an_option_for_measuring_are_refused():
    with pytest.raises(ValueError, match=r"has 2 workloads\. Give one value for each --dim"):
        extracted(graphs.encoder(), "embed", dim={"sequence": [4, 8]})
    with pytest.raises(ValueError, match="extract does not take --precision"):
        extracted(graphs.encoder(), "embed", precision="int8")
    assert not Path("out").exists()


def test_no_file_of_the_users_is_changed_or_moved():
    before = graphs.save(graphs.mlp(), Path("model.onnx")).read_bytes()
    with pytest.raises(ValueError, match=r"model\.onnx already exists, and is never overwritten"):
        extracted("model.onnx", "first", out=".")
    assert Path("model.onnx").read_bytes() == before
    Path("out").mkdir()
    Path("out/best.py").write_text("mine")
    extracted("model.onnx", "first")
    assert {file.name for file in Path("out").iterdir()} == {"best.py", "model.onnx", "inputs.npz"}
