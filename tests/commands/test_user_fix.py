"""`tune --fix FILE.py:FUNCTION`, from the search to the saved result."""

import runpy
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

import onnxprof
from onnxprof.cli import main
from onnxprof.results.storage import read_recording
from onnxprof.tuner.policy import POLICY
from tests import graphs
from tests.commands.test_fixing import NARROW
from tests.passes.fixing import layers, normal
from tests.passes.test_user_rewrite import written
from tests.running import text_of
from tests.runtime.programs import program
from tests.tuner.timing import without_benchmarks

pytestmark = pytest.mark.e2e
# This replaces the layer "square", if there is one, with an operator on its input and a constant.
REPLACE = """
open("ran.txt", "a").close()
for node in model.graph.node:
    if node.name == "square":
        model.graph.initializer.append(onnx.numpy_helper.from_array({value}, "mine"))
        node.op_type, node.input[1] = {op!r}, {other}
return model
"""


@pytest.fixture(autouse=True)
def _looked_up_times():
    with without_benchmarks():
        yield


def fix(op="Mul", value=None, file="fix.py"):
    other = "'mine'" if value else "node.input[0]"
    body = REPLACE.format(op=op, value=value or "np.zeros(1)", other=other)
    return written(body, file, "import numpy as np")


def squaring(shape=("batch", 8)):
    net = graphs.Net()
    x = net.add("Sin", net.input("x", list(shape)), name="before")
    x = net.add("Pow", x, net.constant(2, "f"), name="square")
    net.add("Einsum", x, net.weight(8, 8), equation="...i,oi->...o", name="after")
    return graphs.save(net.model(), Path("model.onnx"))


def outcomes(result):
    return dict(zip(result.fixes["fix"], result.fixes["status"], strict=True))


def square_as_mul(model):
    (node,) = (node for node in model.graph.node if node.name == "square")
    node.op_type, node.input[1] = "Mul", node.input[0]
    return model


def test_a_right_rewrite_is_kept_beside_a_built_in_one_and_needs_no_samples_for_a_limit():
    key = fix(file="My [fixes], $v2$/Fix.py")
    result = onnxprof.tune(squaring(), fix=f"no_arena,{key}", max_drop=0.01, out="out", **NARROW)
    assert outcomes(result) == {key: "kept", "no_arena": "kept"}
    assert "test inputs of other sizes" in " ".join(read_recording(Path("out")).result.passed)
    assert layers(onnx.load("out/best.onnx"))["square"] == "Mul"
    session = runpy.run_path("out/best.py", run_name="best")["session"]()
    assert session.run(None, {"x": normal(3, 8)})[0].shape == (3, 8)


def test_a_function_object_is_applied_before_a_built_in_pass():
    fixes = ["einsum", square_as_mul]
    result = onnxprof.tune(squaring(), fix=fixes, out="out", **NARROW)
    assert list(outcomes(result).values()) == ["kept"] * 2
    ops = layers(onnx.load("out/best.onnx"))
    assert ops["square"] == "Mul" and "Einsum" not in ops.values()


def test_a_wrong_rewrite_is_refused_with_the_first_layer_that_differs():
    result = onnxprof.tune(squaring(), fix=fix("Add"), out="out", **NARROW)
    assert "Your rewrite fix.py:cure was refused: it should not change the" in text_of(result)
    assert "The first layer whose output differs is square (Pow)" in result.fixes["reason"][0]
    assert not Path("out/best.onnx").exists()


@pytest.mark.parametrize("limit", [{}, {"max_error": 0.05}])
def test_a_rewrite_that_only_holds_at_the_usual_size_is_refused_even_if_it_may_be_lossy(limit):
    net = graphs.Net()
    x = net.add("Sin", net.input("x", [1, "length", 8]), name="before")
    net.add("Relu", net.add("ReduceMean", x, axes=[1], name="mean"), name="after")
    body = """
    mean, make = model.graph.node[1], onnx.helper.make_node
    model.graph.node.extend([
        make("Constant", [], ["axes"], value_ints=[1]),
        make("Constant", [], ["count"], value_float=20.0),
        make("ReduceSum", [mean.input[0], "axes"], ["sum"]),
    ])
    mean.CopyFrom(make("Div", ["sum", "count"], mean.output))
    return model
    """
    result = onnxprof.tune(net.model(), fix=written(body), dim={"length": 20}, **limit, **NARROW)
    assert list(result.fixes["status"]) == ["over the error limit"] * (1 + len(limit))
    for reason in result.fixes["reason"]:
        assert "on a test input with" in reason and "differs is mean (ReduceMean)" in reason


@pytest.mark.parametrize(("most", "status"), [(0.05, "kept"), (0.002, "over the error limit")])
def test_an_inexact_rewrite_is_held_to_the_users_limit(most, status):
    body = "model.graph.initializer[1].raw_data = (1.01 * weight(model)).tobytes()\nreturn model"
    key = written(body, top="weight = lambda m: onnx.numpy_helper.to_array(m.graph.initializer[1])")
    result = onnxprof.tune(squaring(), fix=key, max_error=most, **NARROW)
    assert outcomes(result) == {key: "over the error limit", f"{key} (lossy)": status}
    refusal = "was refused: its output error of 0.01 (on random inputs) is over 0.002. The first"
    assert (refusal in text_of(result)) == ("was refused" in text_of(result)) == (status != "kept")


def test_an_exception_gives_the_users_line_and_status_1(capsys):
    words = ["--fix", written("return {}['key']"), "--runs", "2", "--threads", "1"]
    assert main(["tune", str(squaring()), *words]) == 1
    printed = capsys.readouterr()
    assert "failed: cure failed at fix.py:3: KeyError: 'key'." in " ".join(printed.out.split())
    assert "Traceback" not in printed.out + printed.err


def test_a_saved_result_hides_the_home_folder_runs_nothing_and_resumes_if_unchanged(
    tmp_path, monkeypatch
):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "ada"))
    key = fix(file=str(file := tmp_path / "ada/fixes/token.py"))
    file.write_text(code := f"import beside\n{file.read_text()}")
    (beside := file.with_name("beside.py")).write_text("open('ran.txt', 'a').close()")
    Path("work").mkdir()
    monkeypatch.chdir("work")
    shown = str(Path("~/fixes/token.py:cure"))
    assert outcomes(onnxprof.tune(squaring(), fix=key, out="out", **NARROW)) == {shown: "kept"}
    assert outcomes(onnxprof.tune(resume="out")) == {shown: "kept"}
    assert layers(onnx.load("out/best.onnx"))["square"] == "Mul"
    saved = [path for path in Path("out").rglob("*") if path.is_file()]
    assert [path for path in saved if str(file.parent).encode() in path.read_bytes()] == []
    Path("ran.txt").unlink()
    assert main(["report", "out", "--out", "again"]) == 0
    for changed in (beside, file):
        changed.write_text(f"{(text := changed.read_text())}\n")
        with pytest.raises(ValueError, match=f"{changed.name} has changed since --fix tried it"):
            onnxprof.tune(resume="out")
        changed.write_text(text)
    assert file.read_text() == code and not Path("ran.txt").exists()
    file.unlink()
    with pytest.raises(ValueError, match=r"token\.py is not here"):
        onnxprof.tune(resume="out")
    assert f"What changed: {shown} (apply your own rewrite)" in text_of(onnxprof.load("out"))


def test_in_a_program_it_applies_to_the_models_that_it_changes(monkeypatch):
    monkeypatch.setattr(
        "onnxprof.tuner.program.models.POLICY", replace(POLICY, least_model_share=0)
    )
    squaring()
    graphs.save(graphs.mlp(width=8), Path("other.onnx"))
    words = program("""
for name in ("model.onnx", "other.onnx"):
    session = opened(name)
    for seed in range(4):
        session.run(None, {"x": np.random.default_rng(seed).random((2, 8), "f")})
""")
    result = onnxprof.tune(command=words, fix=fix(), runs=2, out="out")
    assert sorted(zip(result.fixes["status"], result.fixes["reason"].fillna(""), strict=True)) == [
        ("kept", ""),
        ("no gain", "it returned the model unchanged"),
    ]
    (best,) = Path("out/best-models").rglob("best.onnx")
    assert layers(onnx.load(best))["square"] == "Mul"
    assert sorted(onnxprof.tune(resume="out").fixes["status"]) == ["kept", "no gain"]
    wrong = fix("Add")
    with pytest.raises(ValueError, match=r"fix\.py has changed"):
        onnxprof.tune(resume="out")
    text = text_of(onnxprof.tune("out", fix=wrong, runs=2))
    assert "Your rewrite fix.py:cure was refused for " in text and "is square (Pow)" in text
