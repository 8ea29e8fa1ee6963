"""Channel counts that miss the CPU's blocked layout.

Finds: 2-D convolutions on x86 whose channel count is no multiple of 4. Reported when the affected
time is at least 5% of a call.
Why it is slow: The fast kernels work on blocks of 8 or 16 channels. The runtime pads a multiple of
4 to a whole block, but runs other counts in slower kernels.
Example: A pruned MobileNet with 57 channels in a layer.
"""

from onnxprof.graph.graph import Graph, Node
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.kernel_mapping.cpu_dispatch import ALIGNMENT, block_size
from onnxprof.profiler.model_context import Match, ModelContext
from onnxprof.text import some


def channel_counts(graph: Graph, node: Node) -> tuple[int, int, bool] | None:
    """Return a 2-D Conv's input and output channels and whether it is depthwise, or None."""
    weight = graph.origin(node.inputs[1]) if node.op == "Conv" else ""
    kind, shape = graph.constants.get(weight, ("", []))
    if kind != "float" or len(shape) != 4 or len(graph.dynamic_inputs(node)) != 1:
        return None
    if (groups := node.attributes.get("group", 1)) == 1:
        return shape[1], shape[0], False
    return (groups, groups, True) if shape[:2] == [groups, 1] else None


def _misses(channels: tuple[int, int, bool] | None, block: int) -> bool:
    """Return whether a Conv's input channel count keeps it out of the fast NCHWc layout.

    A Conv with fewer channels than `block` has a kernel of its own, unless it is depthwise.
    """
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
        "Channel counts of {detail} do not fit the block size of the CPU's fast (NCHWc) "
        "convolution kernels, in {layers}",
        "Pad the channels with zeros to a multiple of the block size. That adds arithmetic, but "
        "lets the faster kernels run.",
        fix="unaligned_channels",
    )
]
