"""Completes a measurement with its kernels, each tied to the layers of the user's model."""

from pathlib import Path

from msgspec.structs import replace

from onnxprof.errors import InputError
from onnxprof.graph.graph import Node, Tensor
from onnxprof.graph.op_types import VIEWS
from onnxprof.graph.shapes import infer_shapes
from onnxprof.profiler.costs import has_cost, layer_cost
from onnxprof.profiler.kernel_mapping.cpu_dispatch import Executed, block_size, dispatch
from onnxprof.profiler.kernel_mapping.descriptions import described
from onnxprof.profiler.kernel_mapping.edges import with_layer_edges, with_runtime_edges
from onnxprof.profiler.kernel_mapping.kernels import (
    KernelMapping,
    executed_nodes,
    kernel_records,
    map_kernels,
)
from onnxprof.profiler.kernel_mapping.memory import with_memory
from onnxprof.profiler.kernel_mapping.modules import module_kernels
from onnxprof.profiler.model_context import ModelContext
from onnxprof.results.case import Case
from onnxprof.results.measurement import Kernel, Measurement
from onnxprof.runtime.devices.providers import is_cpu
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.timers.trace import Tracing
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.text import some

# Tensor shapes by model and inputs. Cases that share both need them worked out only once.
KnownShapes = dict[tuple[Path, Path], dict[str, Tensor]]


def with_kernels(plan: Plan, tracing: Tracing, known: KnownShapes) -> Measurement:
    interface = plan.runs.outline.graph
    if plan.module:
        shapes = _shapes(plan, plan.source.graph.nodes, known, {})
        kernels = module_kernels(tracing, plan.source.graph, shapes)
        kernels = described(kernels, plan.source.graph, shapes, are_modules=True)
        kernels = with_layer_edges(kernels, plan.source.graph, shapes, interface)
        return replace(plan.measurement, kernels=kernels)
    mapping = map_kernels(plan.source.graph, tracing)
    layers = [layer for mapped in mapping.kernels for layer in mapped.layers]
    shapes = _shapes(plan, layers, known, _traced(tracing, mapping))
    kernels, nodes = kernel_records(tracing, mapping, shapes), executed_nodes(tracing, mapping)
    kernels = list(map(_without_work, kernels)) if plan.measurement.shapes_vary else kernels
    kernels = _with_implementations(plan, kernels, nodes, mapping)
    if mapping.optimized:
        kernels = with_runtime_edges(kernels, nodes, mapping.optimized, interface)
    else:
        kernels = with_layer_edges(kernels, mapping.source, shapes, interface)
    joined = replace(
        plan.measurement.noting(*_branches(mapping)),
        kernels=kernels,
        folded=[(layer.name, layer.op) for layer in mapping.folded],
    )
    results = {value.name for value in interface.output}
    return joined if joined.shapes_vary else with_memory(joined, tracing, mapping, results)


def _with_implementations(
    plan: Plan, kernels: list[Kernel], nodes: list[Node | None], mapping: KernelMapping
) -> list[Kernel]:
    instruction_sets = plan.host.machine.instruction_sets
    block = block_size(instruction_sets) if "avx" in instruction_sets else 0
    opset = ModelContext(plan.runs, plan.measurement, plan.host.machine).opset

    def inferred(kernel: Kernel, node: Node | None) -> Kernel:
        if not (node and mapping.optimized and is_cpu(kernel.provider)):
            return kernel
        executed = Executed(kernel, node, mapping.optimized, block, plan.case.opt, opset)
        name, note = dispatch(executed)
        # Outside convolutions, most causes lie in sizes that the next call may not have.
        note = "" if kernel.shapes_vary and not kernel.kind.endswith("conv") else note
        return replace(kernel, inferred_implementation=name, implementation_note=note)

    return list(map(inferred, kernels, nodes))


def _traced(tracing: Tracing, mapping: KernelMapping) -> dict[str, Tensor]:
    """Return the traced shapes of the views, such as a Reshape, at which inference often stops.

    A view counts only if the runtime left it as it is in the user's graph.
    """
    return {
        node.outputs[0]: kernel.outputs[0]
        for kernel, mapped in zip(tracing.kernels, mapping.kernels, strict=True)
        if (node := mapped.node) and node.op in VIEWS and len(kernel.outputs) == 1
        if (layer := mapping.source.producer.get(node.outputs[0])) and layer.op == node.op
    }


def _shapes(
    plan: Plan, layers: list[Node], known: KnownShapes, traced: dict[str, Tensor]
) -> dict[str, Tensor]:
    if plan.measurement.shapes_vary:
        # The times are means over many shapes, so the work of any one of them would not match.
        return {}
    if (key := (plan.source.path, plan.inputs)) not in known:
        known[key] = tensor_shapes(plan, layers, traced if plan.runs is plan.source else {})
    return known[key]


def _without_work(kernel: Kernel) -> Kernel:
    unknown = dict.fromkeys(["macs", "flops", "read_bytes", "written_bytes"])
    return replace(kernel, shapes_vary=True, **unknown)


def tensor_shapes(
    plan: Plan, layers: list[Node], traced: dict[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """Return the shapes of a model's tensors, from shape inference and those already `traced`.

    If that is not enough to count the FLOPs of `layers`, the model is run once without graph
    optimization to observe the missing shapes.
    """
    shapes = infer_shapes(plan.source.outline, plan.input_shapes, traced)
    if not any(has_cost(n.op) and layer_cost(n, shapes).flops is None for n in layers):
        return shapes
    unoptimized = Case("", opt="none")
    with plan.host.untimed_worker() as worker:
        try:
            kernels = worker.kernels(plan.host.config(plan.source, unoptimized), plan.inputs)
        except (WorkerError, InputError):
            return shapes
    outputs_of = {node.key: node.outputs for node in plan.source.graph.nodes}
    seen: dict[str, Tensor] = {}
    for kernel in kernels:
        names = list(filter(None, outputs_of.get(kernel.name, ())))
        if len(names) == len(kernel.outputs):
            seen |= zip(names, kernel.outputs, strict=True)
    return infer_shapes(plan.source.outline, plan.input_shapes, seen)


def _branches(mapping: KernelMapping) -> list[str]:
    """Return a note on the branch that each outermost If took, where it only took one."""
    taken: dict[str, set[str]] = {}
    for mapped in mapping.kernels:
        for layer in mapped.layers:
            while layer.owner and layer.owner.owner:
                layer = layer.owner
            if layer.owner and layer.owner.op == "If":
                taken.setdefault(layer.owner.name, set()).add(layer.body)
    only = [f"{min(bodies)} of {name}" for name, bodies in taken.items() if len(bodies) == 1]
    text = f"These inputs ran only {some(only)}, so the other branch of that If was not timed."
    return [text] if only else []
