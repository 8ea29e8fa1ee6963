"""Finds the tensors that are alive during each kernel, from the order and the shapes that ran."""

from collections.abc import Collection
from itertools import compress

from msgspec.structs import replace

from onnxprof.graph.graph import Node, tensor_bytes
from onnxprof.graph.liveness import Buffer, buffers_of, live_bytes
from onnxprof.graph.op_types import ACTIVATIONS, CONVERSIONS
from onnxprof.profiler.kernel_mapping.kernels import KernelMapping
from onnxprof.results.measurement import Alive, Measurement
from onnxprof.runtime.devices.providers import is_cpu
from onnxprof.runtime.timers.trace import Tracing

# The input that a kernel may overwrite. A fused convolution adds its result to its fourth.
_IN_PLACE = dict.fromkeys(ACTIVATIONS, 0) | {"Conv": 3, "FusedConv": 3}
# On the CPU these add their bias in a buffer of their own, which is as large as their result.
_WITH_SCRATCH = ("BiasGelu", "FastGelu")


def with_memory(
    measurement: Measurement, tracing: Tracing, mapping: KernelMapping, results: Collection[str]
) -> Measurement:
    """Return the measurement with its activation memory filled in.

    That is the bytes in use during each kernel, and the tensors that are held at the peak. Both
    stay unknown unless every kernel was found in the optimized graph.
    """
    ran = list(compress(mapping.kernels, tracing.averages.calls))
    mapped_of = {mapped.node: mapped for mapped in ran if mapped.node}
    if not mapping.optimized or not ran or len(mapped_of) < len(ran):
        return measurement
    kernel_of = dict(zip(mapped_of, measurement.kernels, strict=True))
    order, producer = _bodies_first(list(kernel_of)), mapping.optimized.producer
    sizes = {
        name: tensor_bytes(tensor)
        for node, kernel in kernel_of.items()
        for name, tensor in zip(filter(None, node.outputs), kernel.outputs, strict=False)
    }
    in_place = {node: _IN_PLACE[node.op] for node in order if node.op in _IN_PLACE}
    buffers = buffers_of(order, sizes, results, in_place)
    buffers += [
        Buffer("(scratch)", sizes.get(node.outputs[0], 0), index, index)
        for index, node in enumerate(order)
        if node.op in _WITH_SCRATCH and any(node.inputs[1:]) and is_cpu(kernel_of[node].provider)
    ]
    live = live_bytes(buffers, len(order))
    live_of, peak = dict(zip(order, live, strict=True)), live.index(max(live))

    def layers_behind(node: Node) -> list[Node]:
        """Return a kernel's layers. A kernel without any gets those of its input's producer."""
        parent = producer.get(node.input(0))
        if not mapped_of[node].layers and parent and parent in mapped_of:
            return layers_behind(parent)
        return mapped_of[node].layers

    def title(node: Node) -> str:
        return [*kernel_of[node].layers, *(n.name for n in layers_behind(node)), node.name][0]

    alive = []
    for buffer in (b for b in buffers if b.first <= peak <= b.last and b.size):
        writer, end = order[buffer.first], max(buffer.readers, default=buffer.first)
        name, layers = buffer.tensor, layers_behind(writer)
        # A tensor that the runtime renamed is shown under its name in the user's model.
        if layers and name in sizes and name not in mapping.source.producer:
            name = layers[-1].outputs[0]
        between = (node for node in order[buffer.first + 1 : end] if node.op not in CONVERSIONS)
        held_over = sum(not kernel_of[node].shape_arithmetic for node in between)
        reader = title(order[end]) if buffer.readers else ""
        alive.append(Alive(name, title(writer), buffer.size, reader, held_over))
    kernels = [replace(kernel, live_bytes=live_of[node]) for node, kernel in kernel_of.items()]
    return replace(measurement, kernels=kernels, alive=sorted(alive, key=lambda a: -a.bytes))


def _bodies_first(started: list[Node]) -> list[Node]:
    """Reorder nodes from start order to finish order, so that a Loop or an If follows its body."""
    ended: list[Node] = []
    running: list[Node] = []
    for node in started:
        while running and running[-1] is not node.owner:
            ended.append(running.pop())
        running.append(node)
    return ended + running[::-1]
