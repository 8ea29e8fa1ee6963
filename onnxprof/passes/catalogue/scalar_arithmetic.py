"""Arithmetic with single numbers around convolutions. Each step is a pass over a tensor."""

import math
from collections.abc import Container

import numpy as np

from onnxprof.graph.graph import Graph, Node
from onnxprof.passes.base import Pass
from onnxprof.passes.editor import Editor
from onnxprof.passes.quantization.converters import fold
from onnxprof.passes.quantization.weights import has_float_weights
from onnxprof.profiler.model_context import Match, ModelContext

# A tensor, and what it is multiplied by and then has added.
Affine = tuple[str, float, float]
_STEPS = ("Add", "Sub", "Mul", "Div")


def _scalar(graph: Graph, name: str) -> float | None:
    value = graph.small_values.get(name) if graph.is_fixed(name) else None
    is_scalar = value is not None and value.size == 1 and value.ndim < 2 and value.dtype == "f"
    return float(value.item()) if value is not None and is_scalar else None


def _affine(graph: Graph, name: str, stop: Container[str] = ()) -> tuple[Affine, list[Node]]:
    """What the tensor was made from by such steps alone, and those steps."""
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


def _hard_swish(graph: Graph, node: Node) -> tuple[Affine, float] | None:
    """For x times a Clip of x from 0: what is clipped, and the ceiling."""
    for x, other in (node.inputs, node.inputs[::-1]) if node.op == "Mul" else ():
        clip = graph.producer.get(other)
        if clip and clip.op == "Clip" and len(clip.inputs) == 3:
            low, high = (_scalar(graph, name) for name in clip.inputs[1:])
            step = graph.producer.get(clip.inputs[0])
            if (
                low == 0
                and high
                and 0 < high < math.inf
                and step
                and step.op == "Add"
                and x in step.inputs
            ):
                shift = _scalar(graph, step.inputs[step.inputs[0] == x])
                return None if shift is None else ((x, 1, shift), high)
    return None


def _is_plain_convolution(graph: Graph, node: Node) -> bool:
    fixed = all(graph.is_fixed(name) for name in node.inputs[1:] if name)
    return node.op == "Conv" and fixed and has_float_weights(graph, node, None)


def _is_padded(node: Node) -> bool:
    return any(node.attributes.get("pads", ())) or "SAME" in node.attributes.get("auto_pad", "")


def _after(graph: Graph, name: str, results: Container[str] = ()) -> list[Node]:
    """The steps with constants that follow a tensor, for as long as nothing else reads between."""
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
    for node in (each for each in graph.nodes if _is_plain_convolution(graph, each)):
        (_, scale, _), steps = _affine(graph, node.inputs[0])
        steps = steps if scale != 1 or not _is_padded(node) else []
        following = _after(graph, node.outputs[0])
        steps += [step for step in following if _affine(graph, step.outputs[0])[1]]
        nodes += [*steps, node] if steps else []
    nodes += [node for node in graph.nodes if _hard_swish(graph, node)]
    return Match(list(dict.fromkeys(nodes)) if context.nodes("Conv") else [])


def apply(editor: Editor, nodes: list[Node]) -> None:
    graph, chosen, results = editor.graph, set(nodes), editor.results
    # For each hard swish, its result divided by the ceiling, and that ceiling.
    smaller: dict[str, tuple[str, float]] = {}
    folded: set[str] = set()
    for node in (each for each in graph.nodes if each in chosen):
        if swish := _hard_swish(graph, node):
            (x, _, shift), ceiling = swish
            gate = editor.add("HardSigmoid", x, alpha=1 / ceiling, beta=shift / ceiling)
            smaller[node.outputs[0]] = (made := editor.add("Mul", x, gate)), ceiling
            editor.replace(node, editor.add("Mul", made, np.float32(ceiling)), "Mul")
        elif node.op == "Conv":
            (x, scale, shift), steps = _affine(graph, node.inputs[0], folded)
            x, scale, shift = (
                (x, scale, shift) if chosen.issuperset(steps) else (node.inputs[0], 1, 0)
            )
            x, ceiling = smaller.get(x, (x, 1))
            weight, scale = editor.value(node.inputs[1]), scale * ceiling
            bias = editor.value(node.inputs[2]) if any(node.inputs[2:]) else np.zeros(len(weight))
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
