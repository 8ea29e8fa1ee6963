"""Channel counts that the CPU's blocked layout does not take, as pruning often leaves them.

The fix pads them. What the added channels hold does not matter as long as it is finite, since
every convolution that reads them has zero weights there, and anything else gets them sliced off."""

from onnxprof.graph.graph import Graph, Node
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.model_context import Match, ModelContext
from onnxprof.text import some

# The runtime pads a count to a whole block by itself, but only if it is a multiple of this.
ALIGNMENT = 4


def block_size(instruction_sets: list[str]) -> int:
    return 16 if "avx512f" in instruction_sets else 8


def channel_counts(graph: Graph, node: Node) -> tuple[int, int, bool] | None:
    """A 2-D convolution's inputs and outputs, and whether it is depthwise. None if grouped."""
    kind, shape = graph.constants.get(
        graph.origin(node.inputs[1]) if node.op == "Conv" else "", ("", [])
    )
    if kind != "float" or len(shape) != 4 or len(graph.dynamic_inputs(node)) != 1:
        return None
    if (groups := node.attributes.get("group", 1)) == 1:
        return shape[1], shape[0], False
    return (groups, groups, True) if shape[:2] == [groups, 1] else None


def _misses(channels: tuple[int, int, bool] | None, block: int) -> bool:
    """A plain convolution of fewer channels than a block has a kernel of its own."""
    return bool(channels and channels[0] % ALIGNMENT and (channels[2] or channels[0] > block))


def find(context: ModelContext) -> Match:
    if not context.on_x86 or context.measurement.case.opt != "all":
        return Match([])
    block = block_size(context.machine.instruction_sets)
    channels = {node: channel_counts(context.graph, node) for node in context.nodes("Conv")}
    counts = {node: sizes[0] for node, sizes in channels.items() if sizes and _misses(sizes, block)}
    return Match(list(counts), some(map(str, counts.values())))


DIAGNOSTICS = [
    GraphDiagnostic(
        "unaligned_channels",
        find,
        "Channel counts of {detail} miss the CPU's blocked layout in {layers}",
        "Pad the channels with zeros to a whole block, which is more work in better kernels.",
        fix="unaligned_channels",
    )
]
