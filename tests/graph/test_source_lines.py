"""The source lines that PyTorch's exporters leave in a user's own ONNX file."""

from pathlib import Path

import pytest
from onnx import helper

from onnxprof.graph.source_lines import STACK_KEY, recorded_lines

INSIDE_TORCH = """  File "/env/site-packages/torch/nn/modules/conv.py", line 5, in forward
    return self._conv_forward(input)"""


def with_stack(file, code="y = self.conv(x)"):
    node = helper.make_node("Conv", [], [])
    stack = (
        f'File "outer.py", line 1, in forward\n    a()\n  File "{file}", line 7, in f\n    {code}'
    )
    node.metadata_props.add(key=STACK_KEY, value=f"{stack}\n{INSIDE_TORCH}")
    return node


@pytest.mark.parametrize(
    ("file", "place"),
    [
        ("/projects/torch/net.py", "/projects/torch/net.py:7"),
        (r"C:\env\Lib\site-packages\timm\models\vit.py", "timm/models/vit.py:7"),
        (Path.home() / "far" / "net.py", str(Path("~/far/net.py:7"))),
        ("<eval_with_key>.3", "outer.py:1"),
    ],
)
def test_the_innermost_frame_outside_pytorch_is_taken(file, place):
    assert recorded_lines(with_stack(file))[0][0] == place


def test_a_credential_is_masked_and_an_argument_is_not():
    for code, shown in (("f(key=k)", "f(key=k)"), ("f(password='hunter22')", "f(password='***')")):
        assert recorded_lines(with_stack("net.py", code)) == (("net.py:7", shown),)


def test_a_credential_in_a_comment_is_masked():
    assert (
        recorded_lines(with_stack("net.py", "x  # password=hunter22"))[0][1] == "x  # password=***"
    )


def test_the_home_folder_is_not_spelt_out_from_above_it(monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: Path.cwd() / "alice")
    assert recorded_lines(with_stack(Path.home() / "net.py"))[0][0] == str(Path("~/net.py:7"))


def test_no_file_that_a_model_names_is_read():
    Path("private.py").write_text("mine = 1\n")
    frames = (
        f"/env/site-packages/torch/nn/x.py(3): f\n{Path('private.py').absolute()}(1): forward\n"
    )
    assert recorded_lines(helper.make_node("Abs", [], [], doc_string=frames)) == (
        ("private.py:1", ""),
    )
