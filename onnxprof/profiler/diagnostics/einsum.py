"""An Einsum that computes a plain MatMul.

Finds: Einsum with two inputs and no diagonal or sum over one input. Reported when the affected time
is at least 5% of a call.
Why it is slow: The runtime transposes and repacks the inputs in every call.
Example: A projection that is written as `torch.einsum("bsi,oi->bso", x, weight)`.
"""

import re
from dataclasses import dataclass

from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.shapes import Type
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext

# Stands for all the axes of an ellipsis, where their number is unknown.
REST = "."


@dataclass(frozen=True)
class EinsumMatMul:
    """An Einsum with two inputs, described as a MatMul.

    `a`, `b` and `out` are the equation's subscripts, as in `bsi,oi->bso`. `batch`, `rows`, `summed`
    and `columns` sort those letters by their role in the MatMul.
    """

    inputs: tuple[str, ...]
    a: str
    b: str
    out: str
    batch: str
    rows: str
    summed: str
    columns: str
    # For each input, whether an axis that it sums over may have a size of 1 in some call.
    may_stretch: tuple[bool, ...]


def _terms(node: Node, types: dict[str, Type]) -> list[str] | None:
    """Split an Einsum's equation into subscripts: `ij,jk->ik` gives `["ij", "jk", "ik"]`.

    An ellipsis becomes one digit for each axis that it covers. Return None without two inputs.
    """
    equation = re.sub(r"\s", "", node.attributes["equation"]).replace("...", REST)
    left, arrow, out = equation.partition("->")
    if len(terms := left.split(",")) != 2:
        return None
    if not arrow:
        once = sorted(label for label in left if label.isalpha() and left.count(label) == 1)
        out = REST * (REST in left) + "".join(once)
    ranks = [types.get(name, ("", None))[1] for name in node.inputs]
    if REST not in left or any(REST in t and r is None for t, r in zip(terms, ranks, strict=True)):
        return [*terms, out]
    pairs = zip(terms, ranks, strict=True)
    counts = [len(shape or ()) - len(term) + 1 if REST in term else 0 for term, shape in pairs]
    digits = ["9876543210"[10 - count :] for count in (*counts, max(counts))]
    return [term.replace(REST, axes) for term, axes in zip([*terms, out], digits, strict=True)]


def as_matmul(node: Node, graph: Graph, types: dict[str, Type]) -> EinsumMatMul | None:
    """Return an Einsum as a MatMul, or None if it is not one."""
    if not (terms := _terms(node, types)) or any(len(set(term)) < len(term) for term in terms):
        return None
    (a, b, out), inputs = terms, node.inputs
    # Only the second input of a MatMul is packed ahead of time.
    if inputs[0] in graph.static:
        a, b, inputs = b, a, inputs[::-1]
    batch, rows, columns = (
        "".join(label for label in out if (label in a, label in b) == where)
        for where in ((True, True), (True, False), (False, True))
    )
    summed = "".join(label for label in a if label in b and label not in out)
    if not summed.isalpha() or set(a + b) != set(out + summed):
        return None
    shapes = [types.get(name, ("", None))[1] or [] for name in inputs]
    sizes = [dict(zip(t[::-1], s[::-1], strict=False)) for t, s in zip((a, b), shapes, strict=True)]
    # Einsum stretches an axis of size 1 before it sums over it, which would be a copy in each call.
    if any(min(pair := [s.get(label, -1) for s in sizes]) == 1 < max(pair) for label in summed):
        return None
    wanted_orders = batch + rows + summed, batch + summed + columns, batch + rows + columns
    orders = zip((a, b, out), wanted_orders, strict=True)
    # Axes that cannot be counted can be neither moved nor merged.
    leading = all(given == wanted and given[0] == REST for given, wanted in orders if REST in given)
    if not leading or (REST in b and REST not in a) or (REST in rows and batch):
        return None
    may_stretch = tuple(
        any(own.get(x, -1) <= 1 and min(own.get(x, -1), other.get(x, -1)) < 0 for x in summed)
        for own, other in (sizes, sizes[::-1])
    )
    return EinsumMatMul(inputs, a, b, out, batch, rows, summed, columns, may_stretch)


def find(context: ModelContext) -> Match:
    nodes = [node for node in context.nodes("Einsum") if not context.graph.is_static(node)]
    nodes = [node for node in nodes if as_matmul(node, context.graph, context.types)]
    return Match(nodes, nodes[0].attributes["equation"] if nodes else "")


DIAGNOSTICS = [
    GraphDiagnostic(
        "einsum",
        find,
        "Einsum computes a plain MatMul ({detail}) in {layers}, and rearranges its inputs "
        "in every call",
        "Replace it with a MatMul, which gives the same outputs.",
        fix="einsum",
    )
]
