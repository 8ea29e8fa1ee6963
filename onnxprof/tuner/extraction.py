"""The job of `onnxprof extract`, which runs in a child process: cuts layers out and checks them."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import helper

from onnxprof.errors import InputError
from onnxprof.graph.builder import typed
from onnxprof.graph.dependencies import layers_between, region_inputs
from onnxprof.graph.file import all_nodes, bodies, tensors
from onnxprof.graph.graph import RANDOM, SCOPES_KEY, Node, tensor_bytes, type_name
from onnxprof.graph.model import read_whole, save_whole
from onnxprof.inputs.array_files import write_archive
from onnxprof.inputs.option_variations import Arrays
from onnxprof.passes.editor import Editor, PassContext, open_session
from onnxprof.runtime.output_error import agreement
from onnxprof.runtime.workers.script.arrays import storable
from onnxprof.text import some
from onnxprof.tuner.experiments.subgraph import extract, region_outputs

MODEL_FILE, INPUTS_FILE = "model.onnx", "inputs.npz"


class Written(msgspec.Struct):
    """What the job wrote. The lists hold names."""

    layers: list[str]
    inputs: list[str]
    weight_bytes: int
    has_external_data: bool
    # The outputs' relative error against the whole model's tensors. None if their shapes differ.
    error: float | None
    # The layers that draw random numbers, and those left out between the extracted ones.
    random: list[str]
    between: list[str]
    # The loops that stand for layers in their bodies, and layers in branches that were not taken.
    loops: list[str]
    not_run: list[str]


def write_layers(
    source: dict[str, Any], layers: list[str], call: str, folder: str, options: dict[str, Any]
) -> Any:
    """Save these layers and their inputs for `call` in the folder, run them, and return `Written`.

    `options` are those of `open_session`.
    """
    editor, asked = Editor(read_whole(**source), PassContext(Path(folder), call=call)), set(layers)
    while branching := [n for n in _region(editor, asked) if n.op == "If" and n.name not in asked]:
        _inline_taken_branches(editor, branching, options)
    if not (region := _region(editor, asked)):
        raise InputError(
            f"In this call, the model does not take the branch that holds {some(layers)}. Choose "
            "the branch with --value or --inputs."
        )
    outputs = region_outputs(editor, region)
    seen = editor.observe([*region_inputs(editor.graph, region), *outputs], **options)
    model, feed = _standalone(editor, region, seen)
    sizes = [tensor_bytes((type_name(x.data_type), list(x.dims))) for x in tensors(model)]
    random = [node.name for node in all_nodes(model.graph) if node.op_type in RANDOM]
    *data, path = save_whole(model, Path(folder, MODEL_FILE))
    write_archive(Path(folder, INPUTS_FILE), feed)
    results = open_session(path, level="DISABLE_ALL", **options).run(outputs, feed)
    actual, expected = (
        {name: storable(x) for name, x in zip(outputs, values, strict=True) if x is not None}
        for values in (results, map(seen.__getitem__, outputs))
    )
    agreed = agreement([(actual, expected)])
    written = Written(
        layers=[node.name for node in region],
        inputs=list(feed),
        weight_bytes=sum(sizes),
        has_external_data=bool(data),
        error=agreed.error if agreed else None,
        random=random,
        between=[node.name for node in layers_between(editor.graph, region)],
        loops=[node.name for node in region if node.name not in asked],
        not_run=[name for name in layers if name not in editor.protos],
    )
    return msgspec.to_builtins(written)


def _region(editor: Editor, names: set[str]) -> list[Node]:
    """Return the top-level layers that have these names, or whose bodies hold such a layer."""

    def outermost(node: Node) -> Node:
        return outermost(node.owner) if node.owner else node

    return list(dict.fromkeys(outermost(n) for n in editor.graph.nodes if n.name in names))


def _inline_taken_branches(editor: Editor, branching: list[Node], options: dict[str, Any]) -> None:
    """Replace each If with the branch that it takes, whose tensors can then be observed."""
    seen = editor.observe((node.inputs[0] for node in branching), **options)
    root = editor.proto.graph
    for node in branching:
        proto = editor.protos[node.name]
        branch = dict(bodies(proto))["then_branch" if seen[node.inputs[0]] else "else_branch"]
        root.node.extend(branch.node)
        root.initializer.extend(branch.initializer)
        for result, output in zip(branch.output, node.outputs, strict=True):
            editor.add_multi("Identity", result.name, outputs=[output])
        root.node.extend(editor.pop_nodes(node.name))
        root.node.remove(proto)
    editor.open(editor.proto)


def _standalone(editor: Editor, region: list[Node], seen: Arrays) -> tuple[onnx.ModelProto, Arrays]:
    """Return the region as a valid model that is fit to share, and its inputs."""
    subgraph, whole = extract(editor, region, seen), editor.proto.graph
    for name, value in subgraph.feed.items():
        if value is None or (isinstance(value, list) and not value):
            raise InputError(
                f"{name} is empty in this call, which {INPUTS_FILE} cannot hold. Add the layer "
                "that computes it to --layers, or give other --inputs."
            )
    graph = subgraph.proto.graph
    known = {value.name: value for value in (*whole.value_info, *whole.input, *whole.output)}
    graph.input.extend(_declaration(name, seen[name], known) for name in subgraph.feed)
    for output in graph.output:
        output.CopyFrom(_declaration(output.name, seen[output.name], known))
    _strip(subgraph.proto)
    return subgraph.proto, subgraph.feed


def _declaration(
    name: str, value: Any, known: dict[str, onnx.ValueInfoProto]
) -> onnx.ValueInfoProto:
    """Declare an input or an output with the type and the shape of its observed value."""
    declared = known.get(name) or helper.make_empty_tensor_value_info(name)
    if declared.type.HasField("optional_type"):
        return declared
    if isinstance(value, np.ndarray):
        return typed(name, value.dtype, value.shape)
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        kind = helper.np_dtype_to_tensor_dtype(value[0].dtype)
        ranks = {item.ndim for item in value}
        shape = [None] * value[0].ndim if len(ranks) == 1 else None
        return helper.make_tensor_sequence_value_info(name, kind, shape)
    return declared


def _strip(message: Any) -> None:
    """Remove all doc strings and metadata, where exporters leave paths and lines of source code.

    Only the names of the modules that a layer belongs to stay.
    """
    for field in message.DESCRIPTOR.fields:
        if field.name == "doc_string":
            message.ClearField(field.name)
        elif field.name == "metadata_props":
            for index in reversed(range(len(message.metadata_props))):
                if message.metadata_props[index].key != SCOPES_KEY:
                    del message.metadata_props[index]
        elif field.message_type:
            value = getattr(message, field.name)
            if not isinstance(value, Message):
                for item in value:
                    _strip(item)
            elif message.HasField(field.name):
                _strip(value)
