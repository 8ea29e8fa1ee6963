"""Run a GRU in int8, which changes the outputs a little.

Finds: A float GRU. A profile reports it only if an experiment shows the gain.
Why it is slow: The runtime's quantizers leave a GRU in float.
Example: GRU -> DynamicQuantizeMatMul, Scan(DynamicQuantizeMatMul, Sigmoid, Tanh).
Leaves alone: A GRU with sequence lengths, or with a state of fewer than 64 values.
"""

from typing import Any

import numpy as np
import onnx

from onnxprof.graph.builder import GraphBuilder, typed
from onnxprof.graph.graph import Graph, Node
from onnxprof.passes.base import Effect, Pass, Screening
from onnxprof.passes.editor import MICROSOFT, Editor
from onnxprof.passes.quantization.converters import DYNAMIC_OPSET, has_wide_accumulators
from onnxprof.profiler.model_context import Match, ModelContext

# In a smaller state, each step's extra nodes cost more than its MatMul saves.
MIN_STATE = 64


def _is_plain(graph: Graph, node: Node) -> bool:
    """Return whether a GRU is large enough, and has float weights and no unusual options."""
    weights, lengths = node.inputs[1:4], node.inputs[4:5]
    attributes, activations = node.attributes, node.attributes.get("activations", ())
    return (
        set(activations[::2]) <= {b"Sigmoid"}
        and set(activations[1::2]) <= {b"Tanh"}
        and all(graph.is_fixed(name) for name in weights if name)
        and graph.constants.get(weights[0], ("float",))[0] == "float"
        and not (any(lengths) or "clip" in attributes or attributes.get("layout"))
        and attributes.get("hidden_size", 0) >= MIN_STATE
    )


def find(context: ModelContext) -> Match:
    nodes = context.nodes("GRU") if context.on_cpu and context.opset >= DYNAMIC_OPSET else []
    return Match([node for node in nodes if _is_plain(context.graph, node)])


def _matmul(add: GraphBuilder, top: int, x: str, weight: Any, bias: Any) -> str:
    """Compute `x @ weight.T + bias` in int8, with the weights quantized to the range ±`top`."""
    scales = np.maximum(abs(weight).max(1), 1e-30) / np.float32(top)
    integers = np.round(weight.T / scales).astype(np.int8)
    return add("DynamicQuantizeMatMul", x, integers, scales, "", bias, domain=MICROSOFT)


def _step(add: GraphBuilder, top: int, node: Node, weight: Any, bias: Any) -> onnx.GraphProto:
    """Build one GRU time step as a Scan body, whose inputs are the hidden state and `x @ W.T`."""
    size, state, projected = weight.shape[1], add.new_name("state"), add.new_name("input")

    def gates(x: str, first: int, end: int) -> str:
        return add.slice(x, 1, first * size, end * size)

    reset_last = node.attributes.get("linear_before_reset")
    rows = slice(3 * size if reset_last else 2 * size)
    old = _matmul(add, top, state, weight[rows], bias[rows])
    both = add("Sigmoid", add("Add", gates(projected, 0, 2), gates(old, 0, 2)))
    update, reset = gates(both, 0, 1), gates(both, 1, 2)
    if reset_last:
        kept = add("Mul", reset, gates(old, 2, 3))
    else:
        kept = _matmul(add, top, add("Mul", reset, state), weight[2 * size :], bias[2 * size :])
    new = add("Tanh", add("Add", gates(projected, 2, 3), kept))
    following = add("Add", new, add("Mul", update, add("Sub", state, new)))
    outputs = [typed(name, np.float32) for name in (following, add("Identity", following))]
    return add.body(outputs, node.name, [typed(name, np.float32) for name in (state, projected)])


def apply(editor: Editor, nodes: list[Node]) -> None:
    top = 127 if has_wide_accumulators(editor.context.instruction_sets) else 63
    for node in nodes:
        x, biases, start = node.inputs[0], node.input(3), node.input(5)
        # W and R, as ONNX calls the weights of the input and those of the hidden state.
        w, r = map(editor.value, node.inputs[1:3])
        size, scans = r.shape[2], []
        bias = editor.value(biases) if biases else np.zeros((len(r), 6 * size), np.float32)
        for direction in range(len(r)):
            if start:
                state = editor.add("Gather", start, direction)
            else:
                state = editor.add("ConstantOfShape", editor.shape(editor.sizes(x, 1, 2), size))
            back = [int(direction or node.attributes.get("direction") == "reverse")]
            xw = _matmul(editor, top, x, w[direction], bias[direction, : 3 * size])
            step = _step(GraphBuilder(editor), top, node, r[direction], bias[direction, 3 * size :])
            how = {"scan_input_directions": back, "scan_output_directions": back, "body": step}
            scans += [editor.add_multi("Scan", state, xw, outputs=2, num_scan_inputs=1, **how)]
        last = editor.add("Concat", *(editor.unsqueeze(y, 0) for y, _ in scans), axis=0)
        every = editor.add("Concat", *(editor.unsqueeze(y, 1) for _, y in scans), axis=1)
        editor.replace_multi(node, [every, last], "Scan")


_SCREENING = Screening("as a Scan of int8 MatMuls", on_layers=True)
PASSES = [Pass("int8_gru", find, apply, Effect.LOSSY, screening=_SCREENING)]
