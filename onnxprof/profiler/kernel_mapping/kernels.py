"""Joins a trace, the runtime's optimized graph and the user's graph into kernel records."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress, takewhile

from msgspec.structs import replace

from onnxprof.graph.graph import Graph, Node, Tensor
from onnxprof.graph.op_types import QUANTIZING, family, is_heavy
from onnxprof.profiler.costs import NO_WORK, total_cost
from onnxprof.profiler.kernel_mapping.conversion_causes import cause_of
from onnxprof.profiler.kernel_mapping.descriptions import described
from onnxprof.profiler.kernel_mapping.fusion import KernelNode
from onnxprof.profiler.kernel_mapping.layer_mapping import MappedKernel, map_to_layers
from onnxprof.profiler.traffic import Traffic, source_traffic, traced_traffic
from onnxprof.results.measurement import Kernel
from onnxprof.runtime.devices.providers import short_name
from onnxprof.runtime.timers.optimized_graph import match_kernels
from onnxprof.runtime.timers.trace import TracedKernel, Tracing


@dataclass(frozen=True)
class KernelMapping:
    """Which layers each traced kernel computes, with the user's graph and the optimized graph."""

    source: Graph
    optimized: Graph | None
    kernels: list[MappedKernel]
    # The layers that no kernel computes: constants, no-ops and repeats.
    folded: list[Node]


def map_kernels(source: Graph, tracing: Tracing) -> KernelMapping:
    if optimized := tracing.graph:
        nodes = {node: KernelNode(node.key, node.op, node) for node in optimized.nodes}
        layers_of = map_to_layers(source, list(nodes.values()), optimized)
        mapped = [
            dataclasses.replace(layers_of[nodes[node]], node=node)
            if node
            else MappedKernel("unknown")
            for node in match_kernels(tracing.kernels, optimized)
        ]
    else:
        by_name = _nodes_from_trace(source, tracing)
        layers_of = map_to_layers(source, [kernel for kernel in by_name if kernel], None)
        mapped = [layers_of[kernel] if kernel else MappedKernel("inserted") for kernel in by_name]
    # A layer that was not mapped may be inside a kernel that was not either.
    certain = all(kernel.origin != "unknown" for kernel in layers_of.values())
    certain &= bool(optimized) or not any(node.owner for node in source.nodes)
    computed = {layer for kernel in layers_of.values() for layer in kernel.layers}
    folded = [layer for layer in source.nodes if certain and layer not in computed]
    return KernelMapping(source, optimized, mapped, folded)


def _nodes_from_trace(source: Graph, tracing: Tracing) -> list[KernelNode | None]:
    """Build a `KernelNode` for each traced kernel from the trace alone, without an optimized graph.

    A subgraph that a provider compiled gets None if the kernels inside it were traced separately.
    """
    opened = {kernel.parent for kernel in tracing.kernels}
    compiled = [kernel for kernel in tracing.kernels if kernel.compiled]
    nodes: list[KernelNode | None] = []
    for index, kernel in enumerate(tracing.kernels):
        if not kernel.compiled:
            greedy = kernel.parent is not None and tracing.kernels[kernel.parent].compiled
            nodes.append(KernelNode(kernel.name, kernel.op_type, greedy=greedy))
        elif index in opened:
            nodes.append(None)
        else:
            of_provider = [k for k in compiled if k.provider == kernel.provider]
            parts = [names for ep, names in tracing.partitions or () if ep == kernel.provider]
            members: list[str] = []
            if len(parts) == len(of_provider):
                # Both are numbered in the order that the provider claimed them.
                members = parts[sorted(of_provider, key=_partition_number).index(kernel)]
            elif len(tracing.kernels) == 1:
                members = [node.key for node in source.nodes if not source.is_static(node)]
            nodes.append(KernelNode(kernel.name, kernel.op_type, members=tuple(members)))
    return nodes


def _partition_number(kernel: TracedKernel) -> int:
    digits = kernel.name.rpartition("_")[2]
    return int(digits) if digits.isdigit() else 0


def kernel_records(
    tracing: Tracing, mapping: KernelMapping | None, shapes: Mapping[str, Tensor]
) -> list[Kernel]:
    """Convert a trace to `Kernel` records. A `mapping` adds their layers, FLOPs and bytes."""
    averages = tracing.averages
    times_us = averages.self_us.round(3).T.tolist()
    kept: dict[int, Kernel] = {}
    for index, traced in enumerate(tracing.kernels):
        calls = float(averages.calls[index])
        if not calls:
            continue
        owner = None if traced.parent is None else kept.get(traced.parent)
        record = Kernel(
            name=traced.name,
            op_type="Partition" if traced.compiled else traced.op_type,
            turns_us=times_us[index],
            provider=short_name(traced.provider) or None,
            within=owner.main_layer if owner else "",
            calls=round(calls, 6),
            nested_calls=round(float(averages.nested_calls[index]), 3),
            from_device=traced.from_device,
            implementation=traced.implementation,
            device_kernels=list(traced.device_kernels),
            inputs=traced.inputs,
            outputs=traced.outputs,
            shape_arithmetic=traced.shape_arithmetic,
            shapes_vary=traced.growth != 1,
        )
        if tracing.extremes_us is not None:
            quickest, slowest = tracing.extremes_us[:, index].clip(0).round(3).tolist()
            record = replace(record, extremes_us=(quickest, slowest))
        if mapping:
            mapped = mapping.kernels[index]
            record = _with_layers(record, mapped)
            if traced.growth:
                record = _with_work(record, mapped, shapes, calls * traced.growth)
            # Weights are read in full however the other tensors grow, so bytes have no one factor.
            if traced.growth == 1:
                record = _with_traffic(record, mapped, mapping, shapes)
            record = replace(record, weights=_weights(mapped.layers, mapping.source))
        kept[index] = record
    if not mapping:
        return list(kept.values())
    kernels = _with_causes(list(kept.values()), executed_nodes(tracing, mapping), mapping.optimized)
    return described(kernels, mapping.source, shapes)


def executed_nodes(tracing: Tracing, mapping: KernelMapping) -> list[Node | None]:
    """Return the node in the optimized graph, if it is known, for each of `kernel_records`."""
    return [mapped.node for mapped in compress(mapping.kernels, tracing.averages.calls)]


def _with_causes(
    kernels: list[Kernel], nodes: list[Node | None], graph: Graph | None
) -> list[Kernel]:
    kernel_of = {node: kernel for node, kernel in zip(nodes, kernels, strict=True) if node}
    return [
        replace(kernel, caused_by=cause_of(node, kernel_of, graph))
        if graph and node and kernel.origin == "inserted"
        else kernel
        for kernel, node in zip(kernels, nodes, strict=True)
    ]


def _with_layers(record: Kernel, mapped: MappedKernel) -> Kernel:
    layers = mapped.layers
    body = f" ({mapped.node.body})" if mapped.node and mapped.node.body else ""
    record = replace(record, origin=mapped.origin, within=record.within + body)
    if not layers:
        return record
    # The layer that does the work goes first, and the kernel is known by it.
    main = next((n for n in layers if family(n.op) == family(record.op_type)), None)
    main = main or next((n for n in layers if n.op not in QUANTIZING), layers[0])
    ordered = [main, *(layer for layer in layers if layer is not main)]
    heavy = [layer for layer in layers if is_heavy(layer.op)]
    levels = zip(*(layer.module.split(".") for layer in heavy or [main]), strict=False)
    common = takewhile(lambda names: len(set(names)) == 1, levels)
    return replace(
        record,
        name=main.name if record.name == main.key else record.name,
        layers=[layer.name for layer in ordered],
        layer_types=[layer.op for layer in ordered],
        module=".".join(names[0] for names in common),
    )


def _weights(layers: list[Node], graph: Graph) -> list[Tensor]:
    """Return the layers' weights in the user's file, leaving out scalars, axes and shapes."""
    made = {name for layer in layers for name in layer.outputs}
    read = (name for layer in layers for name in layer.inputs if name not in made)
    through = "Transpose", "Cast", "DequantizeLinear"
    names = dict.fromkeys(graph.origin(name, *through) for name in read)
    tensors = (graph.constants[name] for name in names if name in graph.constants)
    return [(kind, shape) for kind, shape in tensors if kind != "int64" and math.prod(shape) > 1]


def _with_work(
    record: Kernel, mapped: MappedKernel, shapes: Mapping[str, Tensor], calls: float
) -> Kernel:
    if mapped.origin == "unknown" or (mapped.layers and not shapes):
        return record
    layers = [] if mapped.continued else mapped.layers
    if any(is_heavy(layer.op) for layer in layers):
        # These end up in the weights and the scales, and cost nothing at run time.
        layers = [n for n in layers if n.op not in QUANTIZING | {"BatchNormalization"}]
    cost = total_cost(layers, shapes, calls)
    return replace(record, macs=cost.macs, flops=cost.flops)


def _with_traffic(
    record: Kernel, mapped: MappedKernel, mapping: KernelMapping, shapes: Mapping[str, Tensor]
) -> Kernel:
    traffic: Traffic | None
    if mapped.node and mapping.optimized:
        traffic = traced_traffic(record, mapped.node, mapping.optimized)
    else:
        traffic = source_traffic(mapped.layers, mapping.source, shapes)
    if traffic is None:
        return record
    calls = 0 if record.op_type in NO_WORK else record.calls
    return replace(
        record,
        read_bytes=round(traffic.read * calls),
        written_bytes=round(traffic.written * calls),
        parameter_bytes=traffic.parameters,
    )
