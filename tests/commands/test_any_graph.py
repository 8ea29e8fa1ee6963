"""Odd little graphs go through a whole profile and every view of it."""

import tempfile

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from onnxprof.report import caffe2, markdown
from tests.graphs import FLOAT, Net
from tests.running import quick

STEPS = {
    "constant": lambda net, x: net.weight(2, 2),
    "identity": lambda net, x: net.add("Identity", x),
    "shape": lambda net, x: net.add("Cast", net.add("Shape", x), to=FLOAT),
    "nonzero": lambda net, x: net.add("Cast", net.add("NonZero", x), to=FLOAT),
    "scalar": lambda net, x: net.add("ReduceSum", x, keepdims=0),
    "random": lambda net, x: net.add("RandomNormalLike", x),
    "square": lambda net, x: net.add("Mul", x, x, name=""),
    "empty": lambda net, x: net.add(
        "Slice", net.add("Reshape", x, net.constant([-1])), *[net.constant([0])] * 2
    ),
    "matmul": lambda net, x: net.dense(net.add("Reshape", x, net.constant([-1, 1])), 1, 3),
    "sequence": lambda net, x: net.add(
        "SequenceAt", net.add("SequenceConstruct", x), net.constant(0)
    ),
}


@pytest.mark.e2e
@settings(max_examples=4)
@given(
    st.lists(st.sampled_from(list(STEPS)), max_size=4),
    st.sampled_from([[], [3], ["n", 2], [1, "t", 4]]),
)
@example(["constant", "square"], ["n", 2])
@example(["shape"], [3])
@example([], ["n", 2])
def test_no_traceback(steps, shape):
    net = Net()
    x = net.input("x", shape)
    for step in steps:
        x = STEPS[step](net, x)
    result = quick(net.model(net.add("Identity", x)), batch=[1, 2], runs=2)
    with tempfile.TemporaryDirectory() as folder:
        result.save(folder, "perfetto")
    texts = repr(result), markdown.markdown(result._summary), caffe2.caffe2_text(result._tables)
    assert result.cases["latency_ms"][0] > 0 and "fault of its own" not in "".join(texts)
