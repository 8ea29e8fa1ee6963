"""Fold arithmetic with single numbers into the convolution beside it.

Finds: Add, Sub, Mul or Div with a scalar next to a convolution, and a hard swish written with Clip.
Why it is slow: Each step reads and writes the whole tensor, and breaks the blocked layout.
Example: Conv, Mul, Add -> Conv. Add, Clip, Mul -> HardSigmoid, Mul.
Leaves alone: A shift before a padded convolution.
"""

import math
from collections.abc import Container

import numpy as np

from onnxprof.graph.graph import Graph, Node
from onnxprof.passes.base import Pass
from onnxprof.passes.editor import Editor
from onnxprof.passes.quantization.converters import fold
from onnxprof.passes.quantization.weights import has_float_weights
from onnxprof.profiler.model_context import Match, ModelContext, made_by

# A tensor, and what it is multiplied by and then has added.
Affine = tuple[str, float, float]
_STEPS = ("Add", "Sub", "Mul", "Div")


def _scalar(graph: Graph, name: str) -> float | None:
    value = graph.small_values.get(name) if graph.is_fixed(name) else None
    is_scalar = value is not None and value.size == 1 and value.ndim < 2 and value.dtype == "f"
    return float(value.item()) if value is not None and is_scalar else None


def _affine(graph: Graph, name: str, stop: Container[str] = ()) -> tuple[Affine, list[Node]]:
    """Express a tensor as `x * scale + shift`, and return (x, scale, shift) and the layers used."""
    scale, shift, steps = 1.0, 0.0, []
    while name not in stop and (node := graph.producer.get(name)) and node.op in _STEPS:
        x, other = node.inputs
        if node.op in ("Add", "Mul") and _scalar(graph, x) is not None:
            x, other = other, x
        value = _scalar(graph, other)
        if not value or not math.isfinite(value) or x in graph.static:
            break
        if node.op in ("Add", "Sub"):
            shift += scale * (value if node.op == "Add" else -value)
        else:
            scale *= value if node.op == "Mul" else 1 / value
        name = x
        steps.append(node)
    return (name, scale, shift), steps


def _hard_swish(graph: Graph, node: Node) -> tuple[str, float, float] | None:
    """Match a layer that computes `x * Clip(x + shift, 0, high)`, and return x, shift and high."""
    for x, other in (node.inputs, node.inputs[::-1]) if node.op == "Mul" else ():
        if (clip := made_by(graph, other, "Clip")) and len(clip.inputs) == 3:
            low, high = (_scalar(graph, name) for name in clip.inputs[1:])
            add = made_by(graph, clip.inputs[0], "Add")
            is_bounded = low == 0 and 0 < (high or 0) < math.inf
            if is_bounded and high and add and x in add.inputs:
                shift = _scalar(graph, add.inputs[1] if add.inputs[0] == x else add.inputs[0])
                return None if shift is None else (x, shift, high)
    return None


def _is_plain_convolution(graph: Graph, node: Node) -> bool:
    fixed = all(graph.is_fixed(name) for name in node.inputs[1:] if name)
    return node.op == "Conv" and fixed and has_float_weights(graph, node, None)


def _is_padded(node: Node) -> bool:
    return any(node.attributes.get("pads", ())) or "SAME" in node.attributes.get("auto_pad", "")


def _after(graph: Graph, name: str, results: Container[str] = ()) -> list[Node]:
    """Return the chain of BatchNorms and arithmetic with constants that follows a tensor.

    The chain ends at a tensor that has several readers or is one of `results`.
    """
    steps = []
    while len(readers := graph.consumers.get(name, [])) == 1 and name not in results:
        step = readers[0]
        if step.op not in (*_STEPS, "BatchNormalization") or graph.dynamic_inputs(step) != [name]:
            break
        steps.append(step)
        name = step.outputs[0]
    return steps


def find(context: ModelContext) -> Match:
    graph, nodes = context.graph, []
    for node in (node for node in graph.nodes if _is_plain_convolution(graph, node)):
        (_, scale, _), steps = _affine(graph, node.inputs[0])
        steps = steps if scale != 1 or not _is_padded(node) else []
        following = _after(graph, node.outputs[0])
        steps += [step for step in following if _affine(graph, step.outputs[0])[1]]
        nodes += [*steps, node] if steps else []
    nodes += [node for node in graph.nodes if _hard_swish(graph, node)]
    return Match(list(dict.fromkeys(nodes)) if context.nodes("Conv") else [])


def apply(editor: Editor, nodes: list[Node]) -> None:
    graph, chosen, results = editor.graph, set(nodes), editor.results
    # For each hard swish, its result divided by the Clip's upper bound, and that bound.
    smaller: dict[str, tuple[str, float]] = {}
    folded: set[str] = set()
    for node in (node for node in graph.nodes if node in chosen):
        if swish := _hard_swish(graph, node):
            x, shift, high = swish
            sigmoid = editor.add("HardSigmoid", x, alpha=1 / high, beta=shift / high)
            smaller[node.outputs[0]] = (made := editor.add("Mul", x, sigmoid)), high
            editor.replace(node, editor.add("Mul", made, np.float32(high)), "Mul")
        elif node.op == "Conv":
            (x, scale, shift), steps = _affine(graph, node.inputs[0], folded)
            if not chosen.issuperset(steps):
                x, scale, shift = node.inputs[0], 1, 0
            x, high = smaller.get(x, (x, 1))
            weight, scale = editor.value(node.inputs[1]), scale * high
            bias = editor.value(node.inputs[2]) if node.input(2) else np.zeros(len(weight))
            # The padding is 0 after the shift, so the shift must then stay.
            if shift and _is_padded(node):
                x = editor.add("Add", x, np.float32(shift / scale))
            else:
                bias = bias + shift * weight.reshape(len(weight), -1).sum(1, float)
            last = node
            for step in _after(graph, node.outputs[0], results):
                (_, factor, offset), steps = _affine(graph, step.outputs[0], last.outputs)
                if not steps or step not in chosen or step.owner is not node.owner:
                    break
                last, scale, bias = step, scale * factor, bias * factor + offset
            made = editor.add_like(node, x, weight * np.float32(scale), bias.astype(np.float32))
            editor.replace(last, made, "Conv", named=node)
            folded.add(last.outputs[0])


PASSES = [Pass("scalar_arithmetic", find, apply, gain=0.45, prepare=fold)]
