"""The matchers for a decoder's attention decline what they do not recognize."""

import onnx.parser
import pytest

from onnxprof.graph.graph import read_graph
from onnxprof.profiler.attention_patterns import rotation

ROTARY = """
<ir_version: 8, opset_import: ["": 17]>
rotary (float[1,2,3,8] x, float[1,3,4] angles) => (float[1,2,3,8] y)
<int64[1] one = {1}, int64[N] low = {LOW}, int64[N] middle = {MIDDLE},
 int64[N] half = {HALF}, int64[N] high = {HIGH}, int64[N] axes = {AXES}> {
    both = Concat<axis = -1>(angles, angles)
    c = Cos(both)
    s = Sin(both)
    cos = Unsqueeze(c, one)
    sin = Unsqueeze(s, one)
    lower = Slice(x, low, half, axes)
    upper = Slice(x, middle, high, axes)
    negated = Neg(upper)
    rotated = Concat<axis = -1>(negated, lower)
    a = Mul(x, cos)
    b = Mul(rotated, sin)
    y = Add(a, b)
}
"""
ONE_AXIS = {"[N]": "[1]", "LOW": "0", "MIDDLE": "4", "HALF": "4", "HIGH": "8", "AXES": "3"}
TWO_AXES = {"[N]": "[2]", "LOW": "0,0", "MIDDLE": "0,4", "HALF": "3,4", "HIGH": "3,8"}
TWO_AXES["AXES"] = "2,3"


@pytest.mark.parametrize(("slices", "matches"), [(ONE_AXIS, True), (TWO_AXES, False)])
def test_a_rotary_embedding_that_slices_several_axes_is_declined(slices, matches):
    text = ROTARY
    for placeholder, value in slices.items():
        text = text.replace(placeholder, value)
    assert bool(rotation(read_graph(onnx.parser.parse_model(text)), "y")) == matches
