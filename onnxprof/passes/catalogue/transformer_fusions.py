"""Run ONNX Runtime's offline optimizer for transformers, and raise the opset to 17.

Finds: A model with attention, that is, with a Softmax and a MatMul of two computed tensors.
Why it is slow: A session fuses less of a transformer than the offline optimizer does.
Example: MatMul, Div, Add, Softmax, MatMul -> MultiHeadAttention.
Leaves alone: Models with a key-value cache, for which there is `decoder_attention`.
"""

from collections.abc import Sequence

import numpy as np
import onnx

from onnxprof.errors import NothingToFix
from onnxprof.graph.builder import GraphBuilder
from onnxprof.graph.file import all_nodes
from onnxprof.graph.graph import Node
from onnxprof.graph.names import name_nodes
from onnxprof.graph.op_types import SOFTMAX_OPSET
from onnxprof.graph.signature import signature_of, with_signature
from onnxprof.inputs.decoder_io import caches_of
from onnxprof.passes.base import Pass
from onnxprof.passes.control_flow import dims_of, extend_model, inputs_of, rename
from onnxprof.passes.editor import MICROSOFT, Editor
from onnxprof.profiler.attention_patterns import cone
from onnxprof.profiler.model_context import Match, ModelContext

# The optimizer writes LayerNormalization, which is no valid operator before this opset.
LAYER_NORM_OPSET = 17
# Which inputs are MultiHeadAttention's mask, and EmbedLayerNormalization's positions.
MASK, POSITIONS = 4, 8


def find(context: ModelContext) -> Match:
    """Match a transformer's layers, unless it is a decoder, whose attention has its own pass."""
    graph = context.graph
    matmuls = [node for node in context.nodes("MatMul") if len(graph.dynamic_inputs(node)) == 2]
    if not matmuls or not context.nodes("Softmax") or caches_of(context.model):
        return Match([])
    norms = context.nodes("Softmax", "LayerNormalization", "ReduceMean", "Erf", "Gelu")
    return Match(matmuls + norms)


def _fused(model: onnx.ModelProto) -> int:
    return sum(node.domain == MICROSOFT for node in all_nodes(model.graph))


def _count_softmax_axes_from_the_end(editor: Editor) -> None:
    """Write a Softmax's last axis as -1, or the opset converter hides it behind a Flatten."""
    nodes = [node for node in editor.proto.graph.node if node.op_type == "Softmax"]
    values = editor.observe(node.input[0] for node in nodes)
    for node in nodes:
        for axis in (axis for axis in node.attribute if axis.i == values[node.input[0]].ndim - 1):
            axis.i = -1


def _allow_empty_softmax(editor: Editor) -> None:
    """Let the Reshape that the opset converter puts after a Softmax take a size of 0."""
    graph = editor.graph
    for node in (node for node in graph.nodes if node.op == "Reshape" and not node.attributes):
        data, shape = (graph.producer.get(name) for name in node.inputs)
        if data and shape and "Softmax" in data.op and shape.op == "Shape":
            editor.protos[node.name].attribute.append(onnx.helper.make_attribute("allowzero", 1))


def _sources(editor: Editor, names: Sequence[str]) -> list[onnx.ValueInfoProto]:
    """Return the model's inputs whose values go into these tensors."""
    producers = (node for name in names for node in cone(editor.graph, name) if node.op != "Shape")
    read = {*names, *(name for node in producers for name in node.inputs)}
    return [value for value in inputs_of(editor.proto) if value.name in read]


def _has_padding_mask(editor: Editor, node: Node) -> bool:
    masks = node.inputs[MASK : MASK + 1] if node.op == "MultiHeadAttention" else ()
    return [len(dims_of(value)) for value in _sources(editor, masks)] == [2]


def _broadcast_rows(editor: Editor) -> None:
    """Expand inputs of batch size 1 to the full batch, as fused attention cannot broadcast."""
    attentions = [node for node in editor.graph.nodes if _has_padding_mask(editor, node)]
    for node in {node.inputs[MASK]: node for node in reversed(attentions)}.values():
        batch = dims_of(_sources(editor, [node.inputs[MASK]])[0])[0]
        inputs = [x for x in _sources(editor, node.inputs) if dims_of(x)[:1] == [batch]]
        if isinstance(batch, int) or len(inputs) < 2:
            continue
        add = GraphBuilder(editor)
        rows = add.shape(0)
        for value in inputs:
            rows = add("Expand", rows, add.sizes(value.name, 0, 1))
        whole = {}
        for value in inputs:
            shape = add("Concat", add("Shape", rows), [1] * len(dims_of(value)[1:]), axis=0)
            whole[value.name] = add("Expand", value.name, shape)
        rename(editor.proto.graph, whole)
        extend_model(editor, add)


def _broadcast_tokens(add: GraphBuilder, node: Node) -> list[str]:
    """Expand the token, segment and position ids to one shape, as the fused embedding requires."""
    ids, segments, *rest = (*node.inputs, *[""] * (POSITIONS + 1 - len(node.inputs)))
    if not (positions := rest.pop()):
        length = add("Gather", add("Shape", ids), 1)
        positions = add.cast(add("Range", 0, length, 1), np.int32)
    shape = add("Shape", segments := add("Expand", segments, add("Shape", ids)))
    return [add("Expand", ids, shape), segments, *rest, add("Expand", positions, shape)]


def _broadcast_mask(add: GraphBuilder, node: Node) -> list[str]:
    """Expand the attention mask to [batch, key length], as the fused attention kernel requires."""
    inputs = list(node.inputs)
    inputs[MASK] = add("Expand", inputs[MASK], add.sizes(inputs[1], 0, 2))
    return inputs


def apply(editor: Editor, _: list[Node]) -> None:
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    model, signature, before = editor.proto, signature_of(editor.proto), _fused(editor.proto)
    if editor.opset < SOFTMAX_OPSET:
        _count_softmax_axes_from_the_end(editor)
    if editor.opset < LAYER_NORM_OPSET:
        model = onnx.version_converter.convert_version(model, LAYER_NORM_OPSET)
        model.ir_version = max(model.ir_version, 8)
    options = FusionOptions("bert")
    # The projections then stay MatMuls, which every quantizer can take.
    options.use_multi_head_attention = True
    # Its default reads a mask as a length, which is wrong for padding on the left.
    options.use_raw_attention_mask(True)
    model = optimize_by_fusion(model, "bert", optimization_options=options).model
    if _fused(model) == before:
        raise NothingToFix("ONNX Runtime's transformer optimizer found nothing to fuse")
    name_nodes(model.graph)
    editor.open(with_signature(model, signature))
    _allow_empty_softmax(editor)
    _broadcast_rows(editor)
    for node in editor.graph.nodes:
        if node.op == "EmbedLayerNormalization" and node.inputs[1]:
            inputs = _broadcast_tokens(editor, node)
        elif _has_padding_mask(editor, node):
            inputs = _broadcast_mask(editor, node)
        else:
            continue
        editor.replace_multi(node, editor.add_like_multi(node, *inputs), node.op)


PASSES = [Pass("transformer_fusions", find, apply, gain=0.15, all_or_none=True)]
