"""The pass that runs the user's own function, and the ways in which that can go wrong."""

import sys
import textwrap
from pathlib import Path

import onnx
import pytest
from onnx import helper

from onnxprof.errors import InputError, NothingToFix
from onnxprof.graph.file import all_nodes
from onnxprof.graph.model import load_arguments, open_model
from onnxprof.passes.child import FIXED, apply_pass
from onnxprof.passes.editor import open_session
from onnxprof.results.settings import Settings
from onnxprof.tuner.fixes import FIXES
from onnxprof.tuner.request import make_request
from onnxprof.tuner.user_fixes import split_fixes
from tests import graphs
from tests.graphs import Net

SWAP = "model.graph.node[1].op_type = 'Cos'"


def written(body, file="fix.py", top=""):
    """Write a function with this body, and return the text for --fix."""
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    code = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    Path(file).write_text(f"import onnx; {top}\ndef cure(model):\n{code}\n", encoding="utf-8")
    return f"{file}:cure"


def applied(key, model=None, **context):
    opened = open_model(graphs.save(model or graphs.mlp(), Path("in.onnx")), "in", Path())
    apply_pass(key, source=load_arguments(opened), layers=[], context={"folder": "."} | context)
    return onnx.load(FIXED)


def checked_mlp():
    return onnx.shape_inference.infer_shapes(graphs.mlp())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x = 1\nreturn x / 0", r"cure failed at fix\.py:4: ZeroDivisionError: division by zero"),
        ("return onnx.load('absent')", r"cure failed at fix\.py:3: FileNotFoundError"),
        ("raise SystemExit", r"cure failed at fix\.py:3: SystemExit\. Correct"),
        ("return (model", r"Importing fix\.py failed at fix\.py:3: SyntaxError"),
        ("import absent", "No module named 'absent'. Install it"),
        (SWAP, "it returned None. It must take an onnx.ModelProto and return one"),
        ("return model.graph", r"it returned a .*GraphProto\. It must"),
        ("return [model]", "it returned a list"),
        ("return onnx.ModelProto()", "lacks the input x"),
        ("model.graph.output.add(name='sin1_out')\nreturn model", "has the new output sin1_out"),
        ("del model.graph.node[1]\nreturn model", "invalid model: no node computes sin1_out"),
        ("model.graph.node[0].input[0] = 'sin1_out'\nreturn model", "invalid model: .* a cycle"),
        ("model.graph.node[1].op_type = 'Sine'\nreturn model", "invalid model: No Op .* Sine"),
    ],
)
def test_a_mistake_gets_its_cause_and_its_line(body, message):
    with pytest.raises(InputError, match=message):
        applied(written(body), checked_mlp())


def test_a_missing_function_and_wrong_parameters_are_named():
    Path("fix.py").write_text("def cure(model, more): ...")
    with pytest.raises(InputError, match=r"fix\.py has no function cuer\. Did you mean cure\?"):
        applied("fix.py:cuer")
    with pytest.raises(InputError, match=r"cannot be called \(missing a required .*'more'"):
        applied("fix.py:cure")


def test_neighbors_are_imported_afresh_and_nothing_is_left_behind():
    body = "import os, kind; os.chdir('..')\nmodel.graph.node[1].op_type = kind.OP\nreturn model"
    key, path, folder = written(body, "My fixes, v2/Fix.py"), sys.path.copy(), Path.cwd()
    for op in ("Cos", "Tan"):
        Path("My fixes, v2/kind.py").write_text(f"OP = {op!r}")
        assert applied(key).graph.node[1].op_type == op
    assert (sys.path, Path.cwd()) == (path, folder) and not list(Path().rglob("*.pyc"))
    Path("My fixes, v2/kind.py").write_text("\nOP = 1 / 0")
    with pytest.raises(InputError, match=r"at My fixes, v2.kind\.py:2: ZeroDivisionError"):
        applied(key)


def test_the_function_sees_the_users_own_names():
    net, branches = Net(), {}
    x = net.add("Sin", net.input("x", [4]), name='a "quoted" layer')
    x = net.nodes[0].output[0] = 'a "quoted" tensor'
    for name in ("then_branch", "else_branch"):
        branch = Net()
        branches[name] = branch.graph(branch.add("Cos", x, name="in both"))
    net.add("If", net.constant(True, bool), name="choose", **branches)
    body = "onnx.save(model, 'seen.onnx')\nmodel.graph.node[0].op_type = 'Tan'\nreturn model"
    result = applied(written(body), model := net.model())
    assert all_nodes(onnx.load("seen.onnx").graph) == all_nodes(model.graph)
    assert open_session(result, intra_op_num_threads=1).get_inputs()[0].name == "x"


def test_a_rewriter_that_matches_nothing_has_nothing_to_fix():
    body = """
    rule = rewriter.pattern.RewriteRule(lambda op, x: op.Tan(x), lambda op, x: op.Cos(x))
    return rewriter.rewrite(model, [rule])
    """
    with pytest.raises(NothingToFix, match="returned the model unchanged"):
        applied(written(body, top="from onnxscript import rewriter"), graphs.encoder())


def test_a_changed_weight_is_a_change_and_must_not_be_in_a_skipped_layer():
    key = written("model.graph.initializer[1].raw_data = bytes(4 * 64 * 64)\nreturn model")
    assert not any(applied(key, excluded=["first"]).graph.initializer[1].raw_data)
    with pytest.raises(InputError, match="it changes second, which --only-layers or --skip"):
        applied(key, excluded=["second"])


def test_lost_metadata_repeated_names_disorder_and_stale_shapes_are_repaired():
    body = """
    nodes, make = model.graph.node, onnx.helper.make_node
    nodes.extend([make("Transpose", [x], [y], "turn") for x, y in (("t", "sin1_out"), ("s", "t"))])
    nodes[1].output[0] = "s"
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("t", 1, [7]))
    return onnx.helper.make_model(model.graph, opset_imports=model.opset_import, ir_version=8)
    """
    helper.set_model_props(model := checked_mlp(), {"rate": "16000"})
    onnx.checker.check_model(result := applied(written(body), model), full_check=True)
    assert result.metadata_props == model.metadata_props
    assert [node.name for node in result.graph.node][2:4] == ["turn#2", "turn"]


@pytest.mark.parametrize("file", ["fix.py", "My fixes, v2/Fix.PY", "stft old/fix.py", r"C:\A\b.py"])
def test_a_path_keeps_its_spelling_among_built_in_names(file):
    if file.startswith("C:") and sys.platform == "win32":
        file = str(Path("b.py").absolute())
    key = next(split_fixes(written("", file), FIXES))
    assert key.endswith(f"{Path(file).name}:cure") and FIXES[key].key == key
    found = split_fixes(f"Einsum,no_arena {file}:cure, STFT {file}:cure", FIXES)
    assert list(found) == ["einsum", "no_arena", key, "stft", key]


@pytest.mark.parametrize(
    ("fix", "message"),
    [
        ("stft,absent.py:cure", "--fix absent.py does not exist"),
        ("fix.py", "--fix fix.py names no function. Give it as FILE.py:FUNCTION"),
        ("fix.py:", "names no function"),
        ("fix.py:other", "fix.py has no function other"),
        ("crash.py:cure", "--fix crash.py:cure could not be imported: it crashed"),
        ("script.py:cure", "starts a search when it is imported.* under if __name__"),
        (lambda model: model, "cannot import <lambda>. Define it at the top level"),
    ],
)
def test_what_cannot_be_loaded_is_refused_before_anything_runs(fix, message):
    written("return model")
    written("return model", "crash.py", "import os; os._exit(1)")
    written(
        "return model", "script.py", "import onnxprof; onnxprof.tune('m', fix='script.py:cure')"
    )
    with pytest.raises(InputError, match=message):
        make_request(Settings(), "latency", fix)
