"""Layers that compute the same result in every call.

Finds: `repeated_work` reports layers that depend only on sizes or on inputs that never change, if
they take at least 3% of a call. An input counts as unchanging if it is the same in every sample
checked (at least 3, at most 32) while another input varies. Decoders are left out. `held_input`
reports layers that take 5% and depend only on inputs that a program keeps equal over a run of
calls, such as a decoder's encoder states.
Why it is slow: The runtime folds only constants, so it computes these layers in every call.
Example: A CLIP model that encodes the same prompts again for every image.
"""

from collections.abc import Iterable

from onnxprof.graph.builder import MIN_OPSET
from onnxprof.graph.graph import LOOPS, RANDOM, Graph, Node
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext
from onnxprof.text import some


def repeated_layers(graph: Graph, steady: Iterable[str], shapes_vary: bool) -> list[Node]:
    """Return the layers that compute the same result in every call.

    They depend only on the inputs named in `steady`, whose values never change, and on tensor
    shapes unless `shapes_vary` is True.
    """
    known, nodes = {*steady}, []
    for node in graph.nodes:
        if node.owner or graph.is_static(node) or node.op in LOOPS | RANDOM | {"If"}:
            continue
        is_steady_size = node.op in ("Shape", "Size") and not shapes_vary
        if is_steady_size or known.issuperset(graph.dynamic_inputs(node)):
            known.update(node.outputs)
            nodes.append(node)
    return nodes


def has_steady_sizes(context: ModelContext) -> bool:
    """Return whether tensors that depend only on input sizes could be precomputed as weights.

    They cannot in a decoder, whose input sizes change with every token.
    """
    decodes = context.generation or context.measurement.case.phase
    return not decodes and context.opset >= MIN_OPSET and not context.graph.replaceable


def find(context: ModelContext) -> Match:
    steady, graph = context.measurement.steady_inputs, context.graph
    nodes = repeated_layers(graph, steady, context.shapes_vary) if has_steady_sizes(context) else []
    cheap = {name for k in context.measurement.kernels if k.shape_arithmetic for name in k.layers}
    nodes = [n for n in nodes if n.name not in cheap and n.op not in ("Shape", "Size")]
    read = [name for name in steady if any(name in node.inputs for node in nodes)]
    source = (
        f"{some(read)}, which is the same in the samples compared" if read else "the input shapes"
    )
    return Match(nodes, source)


def _on_held_inputs(context: ModelContext) -> Match:
    held = context.measurement.held_inputs
    nodes = repeated_layers(context.graph, held, shapes_vary=True) if held else []
    read = [name for name in held if any(name in node.inputs for node in nodes)]
    return Match(nodes, f"The input {some(read)}")


DIAGNOSTICS = [
    GraphDiagnostic(
        "repeated_work",
        find,
        "Every call recomputes {layers}, though the result depends only on {detail}",
        "Store the result, and recompute it only when that changes.",
        least_share=0.03,
        fix="repeated_work",
    ),
    GraphDiagnostic(
        "held_input",
        _on_held_inputs,
        "{detail} mostly stays the same from one call to the next, yet every call computes "
        "{layers} from it",
        "Move those layers into a separate model, run it only when that input changes, and pass "
        "its results in.",
        hidden_by="repeated_work",
    ),
]
