"""Convert an fp16 model to fp32, which changes the outputs a little.

Finds: An fp16 model on a provider that has no fp16 kernels for it.
Why it is slow: The provider casts to fp32 and back around the kernels.
Example: Cast, MatMul, Cast -> MatMul. The model's inputs and outputs keep their types.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxprof.graph.file import graphs, tensors
from onnxprof.graph.graph import Node
from onnxprof.graph.names import rename_tensors
from onnxprof.passes.base import Effect, Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.fp16_in_fp32 import find

HALF, FULL = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT


def apply(editor: Editor, _: list[Node]) -> None:
    root = editor.proto.graph
    for tensor in tensors(editor.proto):
        if tensor.data_type == HALF:
            wide = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
    weights = {tensor.name for tensor in root.initializer}
    inputs, outputs = (
        [v.name for v in values if v.type.tensor_type.elem_type == HALF and v.name not in weights]
        for values in (root.input, root.output)
    )
    inner = {name: f"{name}_in_fp32" for name in inputs + outputs}
    for position, scope in enumerate(graphs(root)):
        del scope.value_info[:]
        rename_tensors(scope, inner)
        for attribute in (field for node in scope.node for field in node.attribute):
            if attribute.name in ("to", "dtype") and attribute.i == HALF:
                attribute.i = FULL
        for value in (*scope.input, *scope.output):
            if value.type.tensor_type.elem_type == HALF and (position or value.name in weights):
                value.type.tensor_type.elem_type = FULL
    # The model's own inputs and outputs keep their names and their type.
    for value in (*root.input, *root.output):
        value.name = next((old for old, new in inner.items() if new == value.name), value.name)
    for name in inputs:
        root.node.insert(0, helper.make_node("Cast", [name], [inner[name]], to=FULL))
    for name in (name for name in outputs if name not in inputs):
        root.node.append(helper.make_node("Cast", [inner[name]], [name], to=HALF))


PASSES = [Pass("fp16_in_fp32", find, apply, Effect.LOSSY, all_or_none=True)]
