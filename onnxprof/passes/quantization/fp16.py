"""Convert an fp32 model to fp16, and keep in fp32 the layers that overflow or err too much.

Finds: A model with float weights, on a provider or an Arm processor that computes in fp16. It has
    not run on a real GPU or on real Arm hardware.
Why it is slow: fp32 takes twice the memory traffic, and does not use a GPU's fp16 tensor cores.
Example: The whole model is tried first, with fp32 inputs and outputs. If that breaks the limit,
    `fp16_mixed` rounds each layer's inputs and output to fp16 on your samples, and leaves in fp32
    the layers that add the most error, such as a Pow whose result passes 65,504. It cannot keep a
    layer with several outputs in fp32. It is not tried on a provider that compiles the graph, which
    picks each layer's precision itself.
Leaves alone: Layers that read an input with a default value, which stay in fp32.
"""

import contextlib

import numpy as np
import onnx

from onnxprof.graph.file import all_nodes, graphs
from onnxprof.graph.graph import LOOPS, RANDOM, Graph, Node, sort_nodes
from onnxprof.graph.model import without_weights
from onnxprof.graph.shapes import Type
from onnxprof.graph.signature import signature_of, with_signature
from onnxprof.passes.base import Quantizer
from onnxprof.passes.editor import Editor
from onnxprof.passes.quantization.converters import settable_layers
from onnxprof.passes.quantization.whole_model import float_layers
from onnxprof.profiler.model_context import Match, ModelContext
from onnxprof.runtime.devices.providers import provider_named

# `quantize_layer` cannot run a second copy of these.
NOT_COPIED = ("If", *LOOPS, *RANDOM)
LARGEST = np.float32(np.finfo(np.float16).max)


def _is_float(graph: Graph, types: dict[str, Type], name: str) -> bool:
    kind, _ = graph.constants.get(name) or types.get(name) or ("", None)
    return kind == "float"


def find(context: ModelContext) -> Match:
    """Match each layer that computes one float tensor."""
    provider, graph = provider_named(context.measurement.case.provider), context.graph
    has = context.machine.instruction_sets
    # A provider that runs on the processor only gains if that computes in fp16.
    computes = provider.asynchronous or "asimdhp" in has or "avx512_fp16" in has
    real = "asimdhp" in has if context.on_cpu else "fp16" in provider.precisions and computes
    if not real or not (heavy := float_layers(context, "Conv", "MatMul", "Gemm")):
        return Match([])
    names = {node.name for node in heavy}

    def computes_float(node: Node) -> bool:
        is_plain = len(node.outputs) == 1 and node.op not in NOT_COPIED
        return is_plain and _is_float(graph, context.types, node.outputs[0])

    return Match([node for node in graph.nodes if node.name in names or computes_float(node)])


def quantize_layer(editor: Editor, node: Node) -> str:
    """Add a copy of a layer that computes in fp32, but whose inputs and output are rounded to fp16.

    That shows its error on any processor, since the CPU provider would run it in fp32 anyway.
    """

    def rounded(name: str) -> str:
        # The converter clips a constant to fp16's range, where a computed value overflows.
        if name in editor.graph.constants:
            name = editor.add("Max", editor.add("Min", name, LARGEST), -LARGEST)
        return editor.cast(editor.cast(name, np.float16), np.float32)

    types = editor.context.types
    inputs = [rounded(x) if _is_float(editor.graph, types, x) else x for x in node.inputs]
    return rounded(editor.add_like(node, *inputs))


def _skip_round_trips(model: onnx.ModelProto, original: set[str]) -> None:
    """Connect neighboring fp32 layers directly. The converter casts to fp16 between them."""
    added = [n for n in all_nodes(model.graph) if n.op_type == "Cast" and n.name not in original]
    narrowing = [cast for cast in added if cast.attribute[0].i == onnx.TensorProto.FLOAT16]
    sources = {cast.output[0]: cast.input[0] for cast in narrowing}
    for cast in added:
        if cast.attribute[0].i == onnx.TensorProto.FLOAT and cast.input[0] in sources:
            cast.op_type, cast.input[0] = "Identity", sources[cast.input[0]]
            del cast.attribute[:]


def _fp32_constants(editor: Editor, kept: set[str]) -> set[str]:
    """Name the Constant nodes that only the `kept` layers read, which must not be clipped."""
    names = set()
    # They are not among the editor's layers, and may have no name yet.
    for constant in (node for node in editor.proto.graph.node if node.op_type == "Constant"):
        readers = editor.graph.consumers.get(constant.output[0])
        if readers and all(reader.name in kept for reader in readers):
            constant.name = constant.name or editor.new_name("Constant")
            names.add(constant.name)
    return names


def apply(editor: Editor, _: list[Node]) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model, graph, signature = editor.proto, editor.graph, signature_of(editor.proto)
    kept = {*editor.context.excluded, *settable_layers(graph)}
    kept |= _fp32_constants(editor, kept)
    # The converter's own shape inference would serialise the model, which fails above 2 GB.
    weightless = without_weights(model)
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        weightless = onnx.shape_inference.infer_shapes(weightless)
    for scope, other in zip(graphs(model.graph), graphs(weightless.graph), strict=True):
        del scope.value_info[:]
        scope.value_info.extend(other.value_info)
    original = {node.name for node in all_nodes(model.graph)}
    model = convert_float_to_float16(
        model, keep_io_types=True, disable_shape_infer=True, node_block_list=sorted(kept)
    )
    _skip_round_trips(model, original)
    sort_nodes(model.graph)
    editor.proto = with_signature(model, signature)


PASSES = [Quantizer("fp16", find, apply, precision="fp16", quantize_layer=quantize_layer)]
