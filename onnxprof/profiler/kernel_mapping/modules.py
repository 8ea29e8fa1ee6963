"""Maps the timings of PyTorch modules to the ONNX layers that were exported from them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence

from onnxprof.graph.graph import Graph, Node, Tensor
from onnxprof.graph.op_types import is_heavy
from onnxprof.profiler.costs import Cost, total_cost
from onnxprof.results.measurement import Kernel
from onnxprof.runtime.devices.providers import short_name
from onnxprof.runtime.timers.trace import Tracing


def _layers_of_intervals(modules: Sequence[str], graph: Graph) -> dict[int, list[Node]]:
    """Assign ONNX layers to the timed intervals of a PyTorch run, keyed by the interval's index.

    `modules` names each interval's module, in the order that they ran, which is the graph's order
    too. A layer whose own module was never called goes to the nearest parent module that was.
    """
    indices: dict[str, list[int]] = defaultdict(list)
    for index, module in enumerate(modules):
        indices[module].append(index)
    layers: dict[int, list[Node]] = defaultdict(list)
    reached = 0
    for node in graph.nodes:
        if not graph.is_static(node) and node.outputs[0] not in graph.shape_only:
            module = node.module
            while module not in indices:
                module = module.rpartition(".")[0]
            own = indices[module]
            later = own[min(bisect_left(own, reached), len(own) - 1)]
            layers[later].append(node)
            reached = max(reached, later)
    return dict(layers)


def module_kernels(tracing: Tracing, graph: Graph, shapes: Mapping[str, Tensor]) -> list[Kernel]:
    """Turn the timed intervals of PyTorch modules into `Kernel` records with their ONNX layers.

    An interval that has no layers is added to another interval of the same module.
    """
    modules = [interval.name for interval in tracing.kernels]
    layers = _layers_of_intervals(modules, graph)
    latest = {module: index for index, module in reversed(list(enumerate(modules)))}
    latest |= {modules[index]: index for index in sorted(layers, reverse=True)}
    members: dict[int, list[int]] = defaultdict(list)
    for index, module in enumerate(modules):
        latest[module] = index if index in layers else latest[module]
        members[latest[module]].append(index)
    kernels = []
    for index, intervals in sorted(members.items()):
        traced = tracing.kernels[index]
        nodes = sorted(layers.get(index, []), key=lambda node: not is_heavy(node.op))
        types = {node.op for node in nodes if is_heavy(node.op)} or {node.op for node in nodes}
        cost = total_cost(nodes, shapes) if shapes else Cost()
        # A module that never called its parts goes by its own name, not by one of theirs.
        whole = [traced] * any(is_heavy(x.op) and x.module != traced.name for x in nodes)
        kernels.append(
            Kernel(
                name=traced.name or traced.op_type,
                op_type=min(types) if len(types) == 1 else traced.op_type,
                turns_us=tracing.averages.self_us[:, intervals].sum(axis=1).round(3).tolist(),
                provider=short_name(traced.provider),
                origin="model",
                layers=[x.name or x.op_type for x in whole] + [node.name for node in nodes],
                layer_types=[x.op_type for x in whole] + [node.op for node in nodes],
                module=traced.name,
                nested_calls=len(intervals) - 1,
                macs=cost.macs,
                flops=cost.flops,
            )
        )
    return kernels
