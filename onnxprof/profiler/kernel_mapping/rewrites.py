"""Lists the ways in which ONNX Runtime renames, fuses and merges layers."""

import re
from collections.abc import Iterable

from onnxprof.graph.graph import Graph
from onnxprof.graph.op_types import ELEMENTWISE

# What the runtime, its quantizer and OpenVINO add to a layer's name.
DECORATIONS = re.compile(
    r"_token_\d+$|/\w*(Fusion|Transformer|Elimination)\w*/?$|^fused |_quant$|/WithoutBiases$"
    r"|/duplicated$|_MatMul$|^_?if_(then|else)_branch_|_new_reshape$|/sink_port_0$|_fused$"
)
# Put before a tensor's name where the CPU computes an fp16 layer in fp32.
WIDENED = "InsertedPrecisionFreeCast_"
BLOCKED = re.compile(rf"(?:{WIDENED})?(.+?)(_bn|_mul)?_nchwc(_token_\d+)?")
# The tensors inside an expanded layer are named after its type, and numbered after the first.
EXPANDED = re.compile(rf"(?:{WIDENED})?_inlfunc_([A-Za-z0-9]+)(_token_\d+)?")
# In a blocked layout an expanded layer's tensors lose those names. It is then known by the type of
# its first kernel, and it ends with one of the last types.
FIRST_PARTS = {"HardSigmoid": "HardSwish", "Sigmoid": "Swish", "QuickGelu": "Swish"}
LAST_PARTS = ("Mul", "QuickGelu")
NO_OPS = ("Identity", "Dropout")
INTO_WEIGHTS = frozenset({"BatchNormalization", "Add", "Mul", "Div"})
# Of what comes before it, a convolution or a MatMul can fuse only these.
INTO_INPUTS = frozenset({"Pad", "Transpose", "Cast", "Mul", "Div"})
# What a kernel can fuse while it stays the same kind of operator as its seed.
ABSORBS = {
    "Conv": ELEMENTWISE | {"BatchNormalization", "Pad"},
    "ConvTranspose": ELEMENTWISE | {"BatchNormalization"},
    "MatMul": ELEMENTWISE | {"BatchNormalization", "Transpose", "Cast"},
    "MaxPool": frozenset({"Pad"}),
    "AveragePool": frozenset({"Pad"}),
    "Reshape": frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten"}),
    "Transpose": frozenset({"Transpose"}),
    "Where": frozenset({"Not"}),
    "Div": frozenset({"Mul"}),
    "Clip": frozenset({"Relu"}),
    "QuantizeLinear": frozenset({"Relu", "Clip"}),
}


def expansion(names: Iterable[str]) -> tuple[str, ...]:
    """Identify the layer that the runtime split into several kernels, from their tensors' names.

    `_inlfunc_Gelu_token_3` gives `("Gelu", "_token_3")`. Return () if no name matches.
    """
    match = next(filter(None, map(EXPANDED.match, names)), None)
    return match.groups("") if match else ()


def value_numbers(graph: Graph) -> dict[str, str]:
    """Map each tensor's name to the name of the first tensor that is sure to have the same value.

    This mirrors the runtime's common subexpression elimination.
    """
    same: dict[str, str] = {}
    first: dict[object, str] = {}
    for name, value in graph.small_values.items():
        same[name] = first.setdefault((value.dtype, value.shape, repr(value.tolist())), name)
    for node in graph.nodes:
        inputs = tuple(same.get(name, name) for name in node.inputs)
        if node.op in NO_OPS:
            same[node.outputs[0]] = inputs[0]
        elif inputs and None not in node.attributes.values():
            config = (node.op, inputs, repr(node.attributes), node.owner, node.body)
            for index, name in enumerate(node.outputs):
                same[name] = first.setdefault((config, index), name)
    return same
