"""Joins a trace, the runtime's optimised graph and the user's graph into kernel records."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from onnxprof.attribution.costs import Cost, layer_cost
from onnxprof.attribution.fusion import Step
from onnxprof.attribution.placing import Placement, attribute, folded_layers
from onnxprof.measure.providers import short_name
from onnxprof.measure.trace import Traced, Tracing
from onnxprof.model.file import read_model
from onnxprof.model.graph import LOOPS, Graph, Node, Tensor, read_graph, sort_nodes, tensor_bytes
from onnxprof.model.names import name_tensors
from onnxprof.model.op_types import QUANTISING, VIEWS, family, is_heavy
from onnxprof.results.recording import Kernel

# These read no more of their first input than they write.
_SELECTIONS = ("Gather", "GatherND", "GatherElements", "Slice")
# An integer tensor this small is a shape or part of one.
MAX_SHAPE_ELEMENTS = 8


@dataclass(frozen=True)
class Placed:
    """A traced kernel's node in the optimised graph, if that is known, and its layers."""

    node: Node | None
    placement: Placement


@dataclass(frozen=True)
class Attributed:
    source: Graph
    optimised: Graph | None
    placed: list[Placed]
    folded: list[Node]


def read_optimised(path: Path) -> Graph:
    proto = read_model(path).graph
    name_tensors(proto)
    sort_nodes(proto)
    return read_graph(proto)


def place_kernels(source: Graph, tracing: Tracing, optimised: Graph | None) -> Attributed:
    if optimised:
        steps = {node: Step(node.key, node.op, node) for node in optimised.nodes}
        placements = attribute(source, list(steps.values()), optimised)
        placed = [
            Placed(node, placements[steps[node]] if node else Placement("unknown"))
            for node in _match(tracing.kernels, optimised)
        ]
    else:
        by_name = _steps_by_name(source, tracing)
        placements = attribute(source, [step for step in by_name if step], None)
        placed = [Placed(None, placements[s] if s else Placement("inserted")) for s in by_name]
    # A layer that was not placed may be inside a kernel that was not either.
    certain = all(placement.origin != "unknown" for placement in placements.values())
    certain &= bool(optimised) or not any(node.owner for node in source.nodes)
    folded = folded_layers(source, placements) if certain else []
    return Attributed(source, optimised, placed, folded)


def _match(kernels: list[Traced], graph: Graph) -> list[Node | None]:
    """Find each traced kernel in the saved graph: by name, and unnamed ones by their order."""
    bodies: dict[Node | None, dict[str, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for node in graph.nodes:
        bodies[node.owner][node.body].append(node)
    children: dict[int | None, list[int]] = defaultdict(list)
    for index, kernel in enumerate(kernels):
        children[kernel.parent].append(index)
    matched: list[Node | None] = [None] * len(kernels)
    for parent, indices in children.items():
        owner = None if parent is None else matched[parent]
        if parent is not None and owner is None:
            continue
        names = {kernels[index].name for index in indices}
        # Where both branches of an If have a node of one name, prefer the branch that ran.
        likeliest = sorted(
            bodies[owner].values(), key=lambda body: sum(n.key not in names for n in body if n.key)
        )
        waiting: dict[tuple[str, str], deque[Node]] = defaultdict(deque)
        for node in (node for body in likeliest for node in body):
            waiting[node.op, node.key].append(node)
        for index in indices:
            kernel = kernels[index]
            unnamed = kernel.name.removeprefix(f"{kernel.op_type}_").isdigit()
            found = waiting[kernel.op_type, kernel.name] or (
                unnamed and waiting[kernel.op_type, ""]
            )
            matched[index] = found.popleft() if found else None
    return matched


def _steps_by_name(source: Graph, tracing: Tracing) -> list[Step | None]:
    """A partition whose kernels are in the trace too gets None, as they take all its layers."""
    opened = {kernel.parent for kernel in tracing.kernels}
    compiled = [kernel for kernel in tracing.kernels if kernel.compiled]
    steps: list[Step | None] = []
    for index, kernel in enumerate(tracing.kernels):
        if not kernel.compiled:
            greedy = kernel.parent is not None and tracing.kernels[kernel.parent].compiled
            steps.append(Step(kernel.name, kernel.op_type, greedy=greedy))
        elif index in opened:
            steps.append(None)
        else:
            own = [k for k in compiled if k.provider == kernel.provider]
            parts = [names for ep, names in tracing.partitions or () if ep == kernel.provider]
            members: list[str] = []
            if len(parts) == len(own):
                # Both are numbered in the order that the provider claimed them.
                members = parts[sorted(own, key=_partition_number).index(kernel)]
            elif len(tracing.kernels) == 1:
                members = [node.key for node in source.nodes if not source.is_static(node)]
            steps.append(Step(kernel.name, kernel.op_type, members=tuple(members)))
    return steps


def _partition_number(kernel: Traced) -> int:
    digits = kernel.name.rpartition("_")[2]
    return int(digits) if digits.isdigit() else 0


def kernel_records(
    tracing: Tracing, attributed: Attributed | None, shapes: Mapping[str, Tensor]
) -> list[Kernel]:
    averages = tracing.averages
    times_us = averages.self_us.round(2).T.tolist()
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
            within=[*owner.layers, owner.name][0] if owner else "",
            calls=round(calls, 3),
            nested_calls=round(float(averages.nested_calls[index]), 3),
            from_device=traced.from_device,
            implementation=traced.implementation,
            inputs=traced.inputs,
            outputs=traced.outputs,
            shape_arithmetic=bool(traced.outputs) and all(map(_is_shape, traced.outputs)),
        )
        if attributed:
            placed = attributed.placed[index]
            record = _with_work(_with_layers(record, placed), placed.placement, shapes)
            record = _with_traffic(record, placed, attributed, shapes)
        kept[index] = record
    return list(kept.values())


def _is_shape(tensor: Tensor) -> bool:
    small = len(tensor[1]) <= 1 and sum(tensor[1]) <= MAX_SHAPE_ELEMENTS
    return small and tensor[0] in ("int64", "int32", "bool")


def _with_layers(record: Kernel, placed: Placed) -> Kernel:
    layers = placed.placement.layers
    body = f" ({placed.node.body})" if placed.node and placed.node.body else ""
    record = replace(record, origin=placed.placement.origin, within=record.within + body)
    if not layers:
        return record
    # The layer that does the work goes first, and the kernel is known by it.
    main = next((n for n in layers if family(n.op) == family(record.op_type)), None)
    main = main or next((n for n in layers if n.op not in QUANTISING), layers[0])
    ordered = [main, *(layer for layer in layers if layer is not main)]
    heavy = [layer for layer in layers if is_heavy(layer.op)]
    return replace(
        record,
        name=main.name if record.name == main.key else record.name,
        layers=[layer.name for layer in ordered],
        layer_types=[layer.op for layer in ordered],
        module=_common_module([layer.module for layer in heavy or [main]]),
    )


def _common_module(modules: list[str]) -> str:
    levels = zip(*(module.split(".") for module in modules), strict=False)
    shared = []
    for names in levels:
        if len(set(names)) > 1:
            break
        shared.append(names[0])
    return ".".join(shared)


def _with_work(record: Kernel, placement: Placement, shapes: Mapping[str, Tensor]) -> Kernel:
    if placement.origin == "unknown" or (placement.layers and not shapes):
        return record
    layers = [] if placement.continued else placement.layers
    if any(is_heavy(layer.op) for layer in layers):
        # These end up in the weights and the scales, and cost nothing at run time.
        layers = [n for n in layers if n.op not in QUANTISING | {"BatchNormalization"}]
    costs = [layer_cost(layer, shapes) for layer in layers] or [Cost(0, 0)]
    return replace(
        record,
        macs=_total([cost.macs for cost in costs], record.calls),
        flops=_total([cost.flops for cost in costs], record.calls),
    )


def _with_traffic(
    record: Kernel, placed: Placed, attributed: Attributed, shapes: Mapping[str, Tensor]
) -> Kernel:
    traffic: _Traffic | None
    if placed.node and attributed.optimised:
        traffic = _traced_traffic(record, placed.node, attributed.optimised)
    else:
        traffic = _source_traffic(placed.placement.layers, attributed.source, shapes)
    if traffic is None:
        return record
    reads, weights, writes = ([tensor_bytes(tensor) for tensor in part] for part in traffic)
    read, written = sum(reads) + sum(weights), sum(writes)
    if record.op_type in VIEWS | LOOPS | {"If"}:
        read = written = 0
    elif record.op_type in _SELECTIONS:
        read = min(read, written + min(reads, default=0))
    return replace(
        record,
        read_bytes=round(read * record.calls),
        written_bytes=round(written * record.calls),
        parameter_bytes=sum(weights),
    )


def _total(values: list[int | None], calls: float) -> int | None:
    known = [value for value in values if value is not None]
    if len(known) < len(values):
        return None
    return sum(known) * int(calls) if calls.is_integer() else round(sum(known) * calls)


_Traffic = tuple[list[Tensor], list[Tensor], list[Tensor]]


def _traced_traffic(record: Kernel, node: Node, graph: Graph) -> _Traffic:
    """Activations, weights and results. The trace omits weights that the kernel has repacked."""
    weights = [graph.constants[name] for name in node.inputs if name in graph.constants]
    constants = Counter(map(repr, weights))
    spare = len(record.inputs) - sum(bool(n) and n not in graph.constants for n in node.inputs)
    reads = []
    for tensor in reversed(record.inputs):
        if spare > 0 and constants[repr(tensor)]:
            constants[repr(tensor)] -= 1
            spare -= 1
        else:
            reads.append(tensor)
    return reads, weights, record.outputs


def _source_traffic(
    layers: list[Node], graph: Graph, shapes: Mapping[str, Tensor]
) -> _Traffic | None:
    made = {name for layer in layers for name in layer.outputs if name}
    used = {name for layer in layers for name in layer.inputs if name}
    if not layers or not all(name in shapes for name in made ^ used):
        return None
    reads, weights = (used - made) - graph.static, (used - made) & graph.static
    return (
        [shapes[n] for n in reads],
        [shapes[n] for n in weights],
        [shapes[n] for n in made - used],
    )
