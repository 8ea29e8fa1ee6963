"""The one graph builder."""

import numpy as np
import pytest

from onnxprof.graph.builder import GraphBuilder
from onnxprof.graph.file import all_nodes
from tests.passes.fixing import run


def test_a_named_node_names_its_output_and_its_domain_is_imported():
    builder = GraphBuilder()
    x = builder.node("Gelu", builder.input(np.ones(2, "f")), name="mine", domain="com.microsoft")
    model = builder.model({x: np.float32})
    assert (x, model.graph.node[0].name) == ("mine_out", "mine")
    assert run(model, builder.inputs)[0] == pytest.approx(0.841, abs=1e-3)


@pytest.mark.parametrize("opset", [11, 19])
@pytest.mark.parametrize("shape", [(2, 3, 4), (0, 3, 4), (2, 0, 0)])
def test_axes_are_merged_even_if_the_tensor_is_empty(shape, opset):
    builder = GraphBuilder()
    builder.opset = opset
    y = builder.merge_axes(builder.input(np.ones(shape, "f")), 1)
    (merged,) = run(builder.model({y: np.float32}), builder.inputs)
    assert merged.shape == (shape[0], shape[1] * shape[2])


def test_a_branch_has_its_own_constants_and_repeats_no_name():
    builder = GraphBuilder()
    x = builder.input(np.array([1, 2]))
    same = builder.all_equal({x: np.array([1, 2])})
    (y,) = builder.if_else(same, lambda add: [add("Mul", x, 10)], lambda add: [add("Mul", x, -1)])
    model = builder.model({y: np.int64})
    names = [name for node in all_nodes(model.graph) for name in node.output]
    assert len(names) == len(set(names))
    assert run(model, {x: np.array([1, 2])})[0].tolist() == [10, 20]
    assert run(model, {x: np.array([1, 3])})[0].tolist() == [-1, -3]
