"""Makes the cases of an operator benchmark, and checks each one's result before it is timed."""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import structs

from onnxprof.errors import InputError, choices
from onnxprof.graph.op_types import is_heavy
from onnxprof.profiler.kernel_mapping.profile_kernels import tensor_shapes
from onnxprof.profiler.opbench import graphs
from onnxprof.profiler.opbench.model_shapes import extract_entries, suite_name
from onnxprof.profiler.opbench.shapes import ADD_DTYPES, Addition, Entry
from onnxprof.results.case import Case
from onnxprof.results.measurement import Fault, Measurement, Operator
from onnxprof.runtime.devices.machine import available_bytes
from onnxprof.runtime.host import Host
from onnxprof.runtime.plan import Plan, built_plan
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.runtime.workers.untimed import UntimedWorker

# Each element is held as float32 by this process, the check and both workers.
BYTES_PER_ELEMENT = 16


def at_batch(entry: Entry, batch: int) -> Entry:
    if not batch or not entry.shape:
        return entry
    return replace(entry, shape=replace(entry.shape, batch=batch))


def matching(entries: list[Entry], pattern: str | None) -> list[Entry]:
    glob = f"*{pattern or ''}*".lower()
    chosen = [e for e in entries if any(fnmatchcase(n.lower(), glob) for n in (e.name, *e.layers))]
    if not chosen:
        hint = choices(pattern or "", [entry.name for entry in entries])
        raise InputError(f"--match {pattern} matches no shape. {hint}")
    return chosen


def model_entries(plans: list[Plan]) -> list[Entry]:
    """Return a benchmark `Entry` for each distinct convolution and MatMul in the plans' model.

    Plans with different inputs, such as two batch sizes, each get entries of their own.
    """
    entries: list[Entry] = []
    for plan in {plan.inputs: plan for plan in plans if plan.measurement.may_run}.values():
        graph = plan.source.graph
        layers = [node for node in graph.nodes if is_heavy(node.op) and not graph.is_static(node)]
        shapes = tensor_shapes(plan, layers)
        # A layer of a branch that is not taken has no shapes.
        ran = [layer for layer in layers if not layer.owner or layer.outputs[0] in shapes]
        entries += extract_entries(suite_name(plan.case), graph, ran, shapes, plan.case.batch or 1)
    if not entries:
        reason = next((p.measurement.reason for p in plans if not p.measurement.may_run), None)
        raise InputError(reason or "The model has no convolution or MatMul to time alone.")
    return entries


def cases(
    entry: Entry, passes: Sequence[str], dtypes: Sequence[str], host: Host
) -> Iterator[Measurement]:
    """Yield an empty `Measurement` for each case in which to benchmark one operator shape.

    The cases combine `passes` (forward or backward), `dtypes` and the swept runtime settings. A
    case that cannot run is already marked as skipped or failed, with the reason.
    """
    shape = entry.shape
    dtypes = dtypes or (ADD_DTYPES if isinstance(shape, Addition) else [entry.dtype])
    batch, flops = (entry.batch or shape.batch, shape.flops) if shape else (entry.batch, None)
    for pass_, dtype in itertools.product(passes or ["forward"], dtypes):
        operator = Operator(entry.suite, entry.name, pass_, dtype, flops, layers=entry.layers)
        for case in host.sweep(Case(entry.name, batch=batch, precision=dtype, pass_=pass_)):
            measurement = Measurement(case, operator=operator)
            if reason := host.providers[case.provider or ""]:
                yield measurement.failed(reason)
            else:
                reason = _why_skipped(entry, pass_, dtype)
                yield measurement.skipped(reason) if reason else measurement


def _why_skipped(entry: Entry, pass_: str, dtype: str) -> str | None:
    if entry.shape is None:
        return "only convolutions and MatMuls of known shape can be extracted"
    if reason := graphs.why_unavailable(entry.shape, pass_, dtype):
        return reason
    if entry.shape.elements * BYTES_PER_ELEMENT > available_bytes():
        return "its tensors do not fit in memory; use a smaller --batch"
    return None


def checked_plans(
    entry: Entry, pending: list[Measurement], host: Host, worker: UntimedWorker, scratch: Path
) -> Iterator[Plan]:
    """Build the operator's model for each `pending` case, and yield the plan for timing it.

    The output is first checked against a reference, and a wrong one marks the case as failed.
    """
    by_graph = itertools.groupby(pending, lambda m: (m.case.pass_, m.case.precision))
    for (pass_, dtype), same in by_graph:
        assert entry.shape and dtype
        built = graphs.build(entry.shape, pass_, dtype)
        folder = Path(tempfile.mkdtemp(dir=scratch))
        shared = built_plan(Case(entry.name), host, built.model, built.inputs, folder)
        for measurement in same:
            plan = replace(shared, measurement=measurement, least_bytes=2 * built.bytes)
            yield plan.knowing(_checked(plan, built, worker))


def _checked(plan: Plan, built: graphs.Benchmark, worker: UntimedWorker) -> Measurement:
    try:
        (output,) = worker.outputs(plan.config, plan.inputs).values()
    except WorkerError as failure:
        return plan.measurement.failed(str(failure), failure.fault)
    assert plan.measurement.operator
    error = built.error(output)
    operator = structs.replace(plan.measurement.operator, bytes=built.bytes, error=error)
    checked = structs.replace(plan.measurement, operator=operator)
    if error <= built.tolerance:
        return checked
    return checked.failed(f"wrong result: off by {error:.2g}, over {built.tolerance:g}")


def unless_lacking(measurement: Measurement) -> Measurement:
    """Mark a case as skipped if its provider has no kernel for the benchmarked operator.

    Otherwise the time of the CPU fallback would be shown as that provider's.
    """
    provider = measurement.case.provider
    elsewhere = any("operator" in k.layers and k.provider != provider for k in measurement.kernels)
    if measurement.operator and (elsewhere or measurement.fault is Fault.NO_KERNEL):
        reason = f"{provider} has no kernel for this operator in this type"
        untimed = structs.replace(measurement, turns=[], kernels=[], overheads=[], clockings=[])
        return untimed.skipped(reason)
    return measurement
