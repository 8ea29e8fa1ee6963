"""Measures prepared cases, and ties their traces to the layers of the user's model."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnxprof.attribution.costs import has_rule, layer_cost
from onnxprof.attribution.kernels import Attributed, kernel_records, place_kernels, read_optimised
from onnxprof.errors import InputError
from onnxprof.measure.case_workers import Task
from onnxprof.measure.host import Host
from onnxprof.measure.process import WorkerError
from onnxprof.measure.turns import Bench, Schedule, measure
from onnxprof.model.graph import Node, Tensor
from onnxprof.model.model import Model
from onnxprof.model.shapes import infer_shapes
from onnxprof.results.recording import Measurement
from onnxprof.text import some


@dataclass
class Job:
    """A case, and how to run it. Without a task, its measurement says why it cannot run."""

    measurement: Measurement
    host: Host
    # The model whose layers are reported, and the one that runs: the same, or a converted copy.
    source: Model
    runs: Model
    input_shapes: dict[str, list[int]] = field(default_factory=dict)
    task: Task | None = None


def run_jobs(jobs: Sequence[Job], schedule: Schedule, bench: Bench) -> None:
    try:
        measure([job.task for job in jobs if job.task], schedule, bench)
    finally:
        shapes: dict[tuple[Path, Path], dict[str, Tensor]] = {}
        for position, job in enumerate(jobs):
            if job.task and job.task.tracing:
                bench.progress("Finding each kernel's layers", position / len(jobs))
                _add_kernels(job, job.task, shapes)


def _add_kernels(job: Job, task: Task, known: dict[tuple[Path, Path], dict[str, Tensor]]) -> None:
    tracing, task.tracing = task.tracing, None
    assert tracing
    optimised = None
    with contextlib.suppress(InputError):
        optimised = read_optimised(tracing.graph) if tracing.graph else None
    attributed = place_kernels(job.source.graph, tracing, optimised)
    key = (job.source.path, task.inputs)
    if key not in known:
        layers = [layer for each in attributed.placed for layer in each.placement.layers]
        known[key] = tensor_shapes(job, layers)
    job.measurement.kernels = kernel_records(tracing, attributed, known[key])
    job.measurement.folded = [(layer.name, layer.op) for layer in attributed.folded]
    job.measurement.notes += _branches(attributed)


def tensor_shapes(job: Job, layers: list[Node]) -> dict[str, Tensor]:
    """Inferred, and where that leaves gaps, read from an unoptimised run on the same inputs."""
    shapes = infer_shapes(job.source.outline, job.input_shapes)
    assert job.task
    if not any(has_rule(n.op) and layer_cost(n, shapes).flops is None for n in layers):
        return shapes
    with job.host.trial() as trial:
        try:
            kernels = trial.kernels(replace(job.host.spec(job.source), opt="none"), job.task.inputs)
        except (WorkerError, InputError):
            return shapes
    nodes = {node.key: node for node in job.source.graph.nodes}
    seen: dict[str, Tensor] = {}
    for kernel in kernels:
        names = (
            [name for name in nodes[kernel.name].outputs if name] if kernel.name in nodes else []
        )
        if len(names) == len(kernel.outputs):
            seen |= zip(names, kernel.outputs, strict=True)
    return infer_shapes(job.source.outline, job.input_shapes, seen)


def _branches(attributed: Attributed) -> list[str]:
    """Which branch each outermost If took."""
    taken: dict[str, None] = {}
    for placed in attributed.placed:
        for layer in placed.placement.layers:
            while layer.owner and layer.owner.owner:
                layer = layer.owner
            if layer.owner and layer.owner.op == "If":
                taken[f"{layer.body} of {layer.owner.name}"] = None
    return [f"Only this was run of the model's If nodes: {some(taken)}."] if taken else []
