"""A file that ONNX Runtime saved after optimizing it for one processor.

Finds: Layers in a processor's blocked (NCHWc) layout. They are always reported, because a processor
with another vector width computes wrong outputs from them without an error.
Why it is slow: These layers are not slow by themselves, but they rule out two large speedups: they
cannot be quantized, or run on another provider.
Example: A ResNet saved through `optimized_model_filepath` at the highest optimization level.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import numpy_helper

from onnxprof.graph.file import all_nodes, tensors
from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.model import load_whole
from onnxprof.profiler.diagnostic import GraphDiagnostic
from onnxprof.profiler.kernel_mapping.cpu_dispatch import block_size
from onnxprof.profiler.model_context import Match, ModelContext

BLOCKED = "com.microsoft.nchwc"
# The channels in a block, with AVX and with AVX-512.
BLOCKS = (8, 16)
# Another block size is only believed if it makes the filters' norms this much more varied.
CLEARER = 1.1


def blocked_filters(
    graph: Graph, nodes: list[Node], value: Callable[[str], Any]
) -> dict[Node, tuple[Any, bool]]:
    """Map each NCHWc Conv in `nodes` to (its weights, whether its input is in NCHWc layout too)."""
    inside, blocked = set(nodes), set[str]()
    for node in graph.nodes:
        is_blocked = node in inside or blocked.intersection(node.inputs)
        if is_blocked and node.op not in ("ReorderOutput", "Shape"):
            blocked.update(node.outputs)
    return {n: (value(n.inputs[1]), n.inputs[0] in blocked) for n in nodes if n.op == "Conv"}


def plain_weights(weight: Any, block: int, both: bool) -> Any:
    """Convert Conv weights from ONNX Runtime's blocked (NCHWc) layout back to ONNX's OIHW.

    The output channels are always stored in blocks of `block`. If `both` is True, the input
    channels are too.
    """
    outputs, inputs, *size = weight.shape
    inner = block if both and inputs > 1 else 1
    blocks = weight.reshape(outputs // block, inputs // inner, *size, inner, block)
    return blocks.transpose(0, 5, 1, 4, 2, 3).reshape(weight.shape)


def file_block(filters: list[tuple[Any, bool]], native_block: int) -> int:
    """Guess the NCHWc block size that Conv weights were saved with, as the file does not say.

    Trained filters differ in norm, and unpacking with a wrong block size mixes them and makes the
    norms alike. So the size that gives the most varied norms is preferred.
    """

    def evidence(block: int) -> tuple[int, float]:
        if any(
            len(w) % block or (both and w.shape[1] > 1 and w.shape[1] % block)
            for w, both in filters
        ):
            return -1, 0
        squares = [(plain_weights(w, block, both) ** 2).sum(axis=(1, 2, 3)) for w, both in filters]
        # Only the right order keeps the filters of zeros that fill the last block apart.
        padding = sum(int(np.argmax(norms[::-1] > 0)) for norms in squares)
        # Random filters of n weights vary by 2/n, and that is no evidence.
        spreads = [np.log(s[s > 0]).var() if s.any() else 0 for s in squares]
        variety = sum(max(v, 8 / w[0].size) for v, (w, _) in zip(spreads, filters, strict=True))
        return padding, variety * (CLEARER if block == native_block else 1)

    return max(BLOCKS, key=evidence)


def find(context: ModelContext) -> Match:
    keys = {node.name for node in all_nodes(context.model.outline.graph) if node.domain == BLOCKED}
    nodes = [node for node in context.graph.nodes if node.key in keys]
    if not nodes:
        return Match([])
    stored = {tensor.name: tensor for tensor in tensors(load_whole(context.model))}
    filters = blocked_filters(context.graph, nodes, lambda x: numpy_helper.to_array(stored[x]))
    native_block = block_size(context.machine.instruction_sets)
    detail = "A processor with another vector width computes wrong outputs from it"
    if (block := file_block(list(filters.values()), native_block)) != native_block:
        detail = (
            f"Its weights look laid out in blocks of {block} channels, and this processor reads "
            f"blocks of {native_block}, so its outputs here are probably wrong"
        )
    return Match([*filters, *(node for node in nodes if node.op != "Conv")], detail)


DIAGNOSTICS = [
    GraphDiagnostic(
        "already_optimised",
        find,
        "The file was saved after ONNX Runtime had optimized it for one machine, which changed "
        "{layers}. {detail}. It also cannot be quantized, or run on another provider",
        "Start from the original file, or turn the layers back into standard ones.",
        least_share=0,
        fix="already_optimised",
    )
]
