"""A recurrent layer that was exported as many small nodes.

Finds: An LSTM, GRU or RNN cell in a Loop, or unrolled 16 times or more. Reported when the affected
time is at least 5% of a call.
Why it is slow: Every step dispatches a dozen tiny kernels, where the fused operator needs one call.
Example: A PyTorch model that calls `nn.LSTMCell` in a Python loop.
"""

from collections import Counter, defaultdict

from onnxprof.graph.graph import Graph, Node
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext

_MATMULS = ("MatMul", "Gemm")
_GATES = ("Sigmoid", "HardSigmoid", "Tanh")
_MOVES = "Concat Identity Reshape Squeeze Unsqueeze Cast Transpose".split()
# A loop that holds one of these is a search or a decoder, or has its recurrent operator already.
_OTHERS = {"Softmax", "LogSoftmax", "ArgMax", "TopK", "Conv", "LSTM", "GRU", "RNN"}
# One weight that is used this many times is a sign of an unrolled loop.
UNROLLED = 16


def _reads_state(graph: Graph, node: Node, inputs: set[str]) -> bool:
    """Return whether a node reads an input of its loop's body, which no node produces."""
    for name in graph.dynamic_inputs(node):
        if (producer := graph.producer.get(name)) is None:
            if name not in inputs:
                return True
        elif producer.op in _MOVES and _reads_state(graph, producer, inputs):
            return True
    return False


def _operator(cell: list[Node], steps: int) -> str:
    """Return "LSTM", "GRU" or "RNN" if the nodes look like `steps` steps of that cell, or ""."""
    ops = Counter(node.op for node in cell)
    if not ops["Tanh"] or ops.keys() & _OTHERS:
        return ""
    return "LSTM" if ops["Tanh"] >= 2 * steps else "GRU" if ops.keys() & _GATES[:2] else "RNN"


def find(context: ModelContext) -> Match:
    graph, inside = context.graph, defaultdict(list)
    inputs = {value.name for value in context.model.outline.graph.input}
    for node in graph.nodes:
        inside[node.owner].append(node)
    recurrent: dict[Node, str] = {}
    for loop in context.nodes("Loop", "Scan"):
        recurs = any(n.op in _MATMULS and _reads_state(graph, n, inputs) for n in inside[loop])
        if recurs and (op := _operator(inside[loop], 1)):
            recurrent |= dict.fromkeys([loop, *inside[loop]], op)
    if recurrent:
        return Match(list(recurrent), f"{next(iter(recurrent.values()))} is written as a Loop")
    top = inside[None]
    weights = {
        index: graph.origin(node.inputs[1], "Transpose", "Cast")
        for index, node in enumerate(top)
        if node.op in _MATMULS and node.inputs[1] in graph.static
    }
    uses = Counter(weights.values())
    indices = [index for index, weight in weights.items() if uses[weight] >= UNROLLED]
    cell = top[indices[0] : indices[-1] + 1] if indices else []
    op = _operator(cell, max(uses.values(), default=1) - 1)
    return Match(cell if op else [], f"{op} is unrolled into a chain")


DIAGNOSTICS = [
    GraphDiagnostic(
        "recurrent_loop",
        find,
        "A recurrent layer that looks like {detail} of small nodes, in {layers}",
        "Export it as ONNX's own LSTM, GRU or RNN operator. torch.nn.LSTM exports that way, and "
        "LSTMCell does not. Then test the two files with onnxprof compare.",
    )
]
