"""The results that are alive during each kernel, from the order and the shapes that ran."""

from collections.abc import Collection

from msgspec.structs import replace

from onnxprof.graph.graph import Node, tensor_bytes
from onnxprof.graph.liveness import Buffer, buffers_of, live_bytes
from onnxprof.graph.op_types import ACTIVATIONS, CONVERSIONS
from onnxprof.profiler.kernel_mapping.kernels import Attributed
from onnxprof.results.measurement import Alive, Measurement
from onnxprof.runtime.devices.providers import is_cpu
from onnxprof.runtime.timers.trace import Tracing

# The input that a kernel may overwrite. A fused convolution adds its result to its fourth.
_IN_PLACE = dict.fromkeys(ACTIVATIONS, 0) | {"Conv": 3, "FusedConv": 3}
# On the CPU these add their bias in a buffer of their own, which is as large as their result.
_WITH_SCRATCH = ("BiasGelu", "FastGelu")


def with_memory(
    measurement: Measurement, tracing: Tracing, attributed: Attributed, results: Collection[str]
) -> Measurement:
    """It stays unknown unless every kernel was found in the optimised graph."""
    ran = [index for index, calls in enumerate(tracing.averages.calls) if calls]
    nodes = {node: place for place, i in enumerate(ran) if (node := attributed.placed[i].node)}
    if not nodes or len(nodes) < len(ran):
        return measurement
    kernels, order = measurement.kernels, _bodies_first(list(nodes))
    sizes = {
        name: tensor_bytes(tensor)
        for node, place in nodes.items()
        for name, tensor in zip(filter(None, node.outputs), kernels[place].outputs, strict=False)
    }
    in_place = {node: _IN_PLACE[node.op] for node in order if node.op in _IN_PLACE}
    buffers = buffers_of(order, sizes, results, in_place)
    buffers += [
        Buffer("(scratch)", sizes.get(node.outputs[0], 0), place, place)
        for place, node in enumerate(order)
        if node.op in _WITH_SCRATCH
        and any(node.inputs[1:])
        and is_cpu(kernels[nodes[node]].provider)
    ]
    live = live_bytes(buffers, len(order))
    live_of, peak = dict(zip(order, live, strict=True)), live.index(max(live))

    def layers_behind(node: Node) -> list[Node]:
        """A kernel that only converts stands for the layer whose result it converts."""
        assert attributed.optimised
        while not (layers := attributed.placed[ran[nodes[node]]].placement.layers):
            if (maker := attributed.optimised.producer.get([*node.inputs, ""][0])) not in nodes:
                break
            assert maker
            node = maker
        return layers

    def title(node: Node) -> str:
        return (
            kernels[nodes[node]].layers
            or [each.name for each in layers_behind(node)]
            or [node.name]
        )[0]

    alive = []
    for each in (each for each in buffers if each.first <= peak <= each.last and each.size):
        maker, end = order[each.first], max(each.readers, default=each.first)
        layers, known = (
            layers_behind(maker),
            each.tensor in attributed.source.producer or each.tensor not in sizes,
        )
        between = order[each.first + 1 : end]
        held_over = sum(
            node.op not in CONVERSIONS and not kernels[nodes[node]].shape_arithmetic
            for node in between
        )
        name = each.tensor if known or not layers else layers[-1].outputs[0]
        alive.append(
            Alive(
                name, title(maker), each.size, title(order[end]) if each.readers else "", held_over
            )
        )
    return replace(
        measurement,
        kernels=[
            replace(kernels[place], live_bytes=live_of[node]) for node, place in nodes.items()
        ],
        alive=sorted(alive, key=lambda each: -each.bytes),
    )


def _bodies_first(started: list[Node]) -> list[Node]:
    """From the order in which nodes started to that in which they ended."""
    ended: list[Node] = []
    running: list[Node] = []
    for node in started:
        while running and running[-1] is not node.owner:
            ended.append(running.pop())
        running.append(node)
    return ended + running[::-1]
