"""Puts layers, or a whole model, into the body of a Loop or an If."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxprof.graph.builder import GraphBuilder, typed
from onnxprof.graph.file import all_nodes, graphs
from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.op_types import QUANTIZING, is_integer
from onnxprof.passes.editor import Editor
from onnxprof.runtime.output_error import ROUNDING
from onnxprof.runtime.workers.script.difference import relative_error


def dims_of(value: onnx.ValueInfoProto) -> list[int | str]:
    """Return the declared size or name of each axis, or "" for an axis that has neither."""
    return [dim.dim_value or dim.dim_param for dim in value.type.tensor_type.shape.dim]


def inputs_of(proto: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Return the model's inputs, leaving out the weights that are listed among them."""
    weights = {tensor.name for tensor in proto.graph.initializer}
    return [value for value in proto.graph.input if value.name not in weights]


def typed_like(name: str, value: onnx.ValueInfoProto, dims: Any = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, value.type.tensor_type.elem_type, dims)


def is_same_row(graph: Graph, alone: Any, in_batch: Any) -> bool:
    """Return whether a sample's output when run `alone` matches its output `in_batch`.

    For a quantized or fp16 model only shapes are compared, as its rounding depends on the batch.
    """
    quantized = any(is_integer(n.op) or n.op in {*QUANTIZING, "MatMulNBits"} for n in graph.nodes)
    is_coarse = quantized or any(kind == "float16" for kind, _ in graph.constants.values())
    same_shape = alone.shape == in_batch.shape
    return same_shape and (is_coarse or relative_error(alone, in_batch) <= ROUNDING)


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Rename tensors in a graph and its subgraphs. `graph.input` and `graph.output` are kept."""
    for scope in graphs(graph):
        for node in scope.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        outputs = () if scope is graph else scope.output
        value: Any
        for value in (*scope.initializer, *scope.value_info, *outputs):
            value.name = names.get(value.name, value.name)


def copied(editor: Editor, layers: Iterable[Node], results: Mapping[str, Any]) -> onnx.GraphProto:
    """Return an If branch that holds renamed copies of these layers.

    `results` maps each tensor that the branch returns to its numpy type.
    """
    body = helper.make_graph([editor.protos[layer.name] for layer in layers], "body", [], [])
    names = rename_copy(editor, body)
    body.output.extend(typed(names[name], dtype) for name, dtype in results.items())
    return body


def rename_copy(editor: Editor, body: onnx.GraphProto) -> dict[str, str]:
    """Rename a copied graph's nodes and tensors, and return a map of old to new tensor names."""
    old = [tensor.name for scope in graphs(body) for tensor in scope.initializer]
    old += [name for node in body.node for name in node.output if name]
    rename(body, names := {name: editor.new_name("general") for name in old})
    for node in all_nodes(body):
        node.name = editor.new_name(node.name)
    return names


def inline_model(editor: Editor, body: GraphBuilder, inputs: Mapping[str, str]) -> list[str]:
    """Add all the model's nodes to the subgraph `body`, and return the names of their outputs.

    `inputs` maps each model input to the tensor that takes its place.
    """
    graph = editor.proto.graph
    # An output can also be an input or a weight.
    names = {value.name: editor.new_name("result") for value in graph.output} | dict(inputs)
    rename(graph, names)
    body.nodes += graph.node
    body.initializers.extend(graph.initializer)
    return [body("Identity", names[value.name]) for value in graph.output]


def replace_model(editor: Editor, builder: GraphBuilder) -> None:
    """Replace all the model's nodes and constants with `builder`'s. Inputs and outputs stay."""
    graph = editor.proto.graph
    del graph.node[:], graph.initializer[:], graph.value_info[:]
    extend_model(editor, builder)


def extend_model(editor: Editor, builder: GraphBuilder) -> None:
    """Add a builder's nodes and constants to the model, and reopen the model in the editor."""
    editor.include(builder)
    editor.proto.graph.node.extend(editor.pop_nodes())
    editor.open(editor.proto)


def run_in_parts(
    editor: Editor,
    outer: GraphBuilder,
    splits: str,
    steps: str,
    axes: Mapping[str, int],
    cut: Callable[[GraphBuilder, str], list[str]],
    join: Callable[[GraphBuilder, str], str],
    pad: Callable[[GraphBuilder, str, list[str]], list[str]] = lambda _, step, results: results,
) -> None:
    """Wrap the model in a Loop that splits a call's inputs, and runs one part in each iteration.

    `splits` and `steps` name tensors that `outer` computes: whether to split this call at all, and
    the number of iterations. `cut` makes one iteration's inputs, and `axes` says along how many
    axes each is cut. `pad` gives all iterations' outputs one shape, and `join` merges the stacked
    outputs.
    """
    graph, inputs, inner = editor.proto.graph, inputs_of(editor.proto), GraphBuilder(editor)
    step, cond = editor.new_name("step"), editor.new_name("going")
    parts = inner.if_else(splits, lambda branch: cut(branch, step), lambda _: axes)
    results = pad(inner, step, inline_model(editor, inner, dict(zip(axes, parts, strict=True))))
    outputs = [typed(inner("Identity", cond), bool, []), *map(typed_like, results, graph.output)]
    body = inner.body(outputs, inputs=[typed(step, np.int64, []), typed(cond, bool, [])])
    for part, value in zip(parts, inputs, strict=True):
        # Some fusions need to know which inputs have the same sizes, so those share a name.
        dims, count = dims_of(value), axes[value.name]
        dims = [f"part_of_{dim}" if dim else "" for dim in dims[:count]] + dims[count:]
        body.value_info.append(typed_like(part, value, [dim or None for dim in dims]))
    stacks = outer.add_multi("Loop", outer.reshape(steps), "", outputs=len(results), body=body)
    results = outer.if_else(
        splits,
        lambda branch: [join(branch, stack) for stack in stacks],
        lambda branch: [branch("Gather", stack, 0) for stack in stacks],
    )
    for value, result in zip(graph.output, results, strict=True):
        outer.add_multi("Identity", result, outputs=[value.name])
    replace_model(editor, outer)
