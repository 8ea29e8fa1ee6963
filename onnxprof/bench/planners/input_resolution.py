"""Finds inputs that a model accepts by trial runs, and a copy of the model that can be batched."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxprof.bench.planners.batch_axis import follows_samples, free_batch, take, why_not_batched
from onnxprof.errors import InputError
from onnxprof.graph.file import is_ort_format
from onnxprof.graph.graph import tensor_bytes
from onnxprof.graph.model import Model, open_model
from onnxprof.inputs.input_planner import InputPlanner
from onnxprof.inputs.memory_estimates import call_bytes, why_no_call
from onnxprof.inputs.sample_files import COUNTS_FILE
from onnxprof.inputs.workload import Point, Workload
from onnxprof.results.case import Case
from onnxprof.runtime.devices.machine import available_bytes
from onnxprof.runtime.devices.providers import CPU
from onnxprof.runtime.host import Host
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.runtime.workers.untimed import UntimedWorker

# A batch is checked in this many parts. With only two, a swap and a reversal would look alike.
PARTS = 3
# Inputs are held by this process and by both of a case's workers.
INPUT_COPIES = 4
# Unless it is asked for, no call is made whose kernels' results add up to more than this.
MAX_CALL_BYTES = 4e9
_LOAD_FAULTS = (
    (
        r"under development|Unsupported model IR version|official support|till opset",
        "Its opset or IR version is too new for onnxruntime {version}. Upgrade the runtime, or "
        "export with a lower opset",
    ),
    (
        r"is not a registered function/op|No Op registered|No opset import for domain",
        "It has an operator that the runtime does not know. Pass its library with --custom-ops, "
        "or export without it",
    ),
    (
        r"Failed to construct locale",
        "It needs a locale that this system lacks. Install that locale",
    ),
    (
        r"Could not find an implementation",
        "The provider has no kernel for one of its operators in that type or opset. Try another "
        "--provider, or export it in fp32 with a newer opset",
    ),
)


@dataclass(frozen=True)
class Batching:
    """The result of checking whether a model can run at other batch sizes.

    `model` is the model or the rewritten copy that can, or None. `reason` says why a check failed.
    """

    model: Model | None
    reason: str = ""


def why_too_large(workload: Workload, batch: int) -> str | None:
    size, available = workload.size_bytes(batch), available_bytes()
    if size * INPUT_COPIES <= available:
        return None
    return (
        f"its inputs alone take {size / 1e9:,.1f} GB, too much for the {available / 1e9:.1f} GB of "
        "memory available; use a smaller --batch or --dim"
    )


@dataclass
class InputResolver:
    """Runs a model on guessed inputs until some work, and checks how it handles a batch.

    It raises `WorkerError` on a crash or a hang, and `InputError` if the model cannot be used.
    """

    model: Model
    planner: InputPlanner
    host: Host
    worker: UntimedWorker
    provider: str = CPU.name

    def config(self, model: Model, opt: str | None = None) -> SessionConfig:
        return self.host.config(model, Case(model.name, self.provider, opt=opt))

    def _load(self) -> None:
        """Load the model on the CPU, or else on the first provider that has its operators."""
        errors = []
        for provider in dict.fromkeys([self.provider, *self.host.working]):
            self.provider = provider
            try:
                return self.worker.load(self.config(self.model))
            except WorkerError as error:
                if not error.recoverable:
                    raise
                errors.append(str(error))
        self.provider = CPU.name
        faults = (advice for pattern, advice in _LOAD_FAULTS if re.search(pattern, errors[0]))
        advice = next(faults, "Export it again").format(version=self.host.runtime.version)
        name = self.model.name
        raise InputError(f"The runtime cannot load {name}. {advice}. It says: {errors[0]}")

    def workload(self, point: Point) -> Workload:
        failures = []
        for workload in self.planner.candidates(point):
            if workload.given_samples > 1 and not workload.fixed_batch:
                workload = self._singly_if_large(workload)
            needed = call_bytes(self.model, workload.shapes(workload.default_batch))
            if reason := why_too_large(workload, workload.default_batch) or why_no_call(needed):
                raise InputError(f"{self.model.name} cannot run: {reason}.")
            self._load()
            try:
                self._outputs(workload.arrays(workload.fixed_batch or workload.default_batch))
                return self._with_whole_frames(point, workload)
            except WorkerError as error:
                if not error.recoverable:
                    raise
                failures.append((workload, error))
        workload, cause = failures[0]
        tried = "; ".join(
            f"{fed.name} {fed.shape}, {fed.values} (set with {fed.flags})"
            for fed in workload.describe(workload.default_batch)
        )
        others = " or on other likely ones" if len(failures) > 1 else ""
        raise InputError(
            f"{self.model.name} does not run on these inputs{others}: {tried}. "
            f"The runtime says: {cause}"
        )

    def _singly_if_large(self, workload: Workload) -> Workload:
        """Make the default batch 1 if the user's samples are too many for one call."""
        # A recorded program has made that very call.
        if (folder := self.host.settings.inputs) and Path(folder, COUNTS_FILE).is_file():
            return workload
        self._load()
        try:
            kernels = self.worker.kernels(self.config(self.model), workload.arrays(1))
        except (WorkerError, InputError):
            return workload
        count = workload.given_samples
        size = count * sum(tensor_bytes(output) for kernel in kernels for output in kernel.outputs)
        if size <= MAX_CALL_BYTES and not why_too_large(workload, count):
            return workload
        note = (
            f"The file's {count:,} samples are too many for one call, so they were run one at a "
            "time. Give --batch to run more at once."
        )
        return replace(workload, default_batch=1, warnings=[] if self.planner.batches() else [note])

    def _outputs(self, arrays: dict[str, Any]) -> dict[str, Any]:
        return self.worker.outputs(self.config(self.model), arrays)

    def _with_whole_frames(self, point: Point, workload: Workload) -> Workload:
        """Lengthen a generated audio input so that the first Conv's last window ends at its end."""
        lengths = [
            size
            for feed in workload.feeds
            for axis, size in zip(feed.axes, feed.sizes, strict=True)
            if axis.role == "samples"
        ]
        convs = {node.key: node for node in self.model.graph.nodes if node.op == "Conv"}
        if not lengths or not convs:
            return workload
        config = self.config(self.model, "none")
        kernels = self.worker.kernels(config, workload.arrays(workload.default_batch))
        first = next((kernel for kernel in kernels if kernel.name in convs), None)
        if first is None or len(first.inputs) < 2 or len(first.inputs[0][1]) != 3:
            return workload
        attributes = convs[first.name].attributes
        span = first.inputs[0][1][-1] + sum(attributes.get("pads", [])) - first.inputs[1][1][-1]
        missing = -span % attributes.get("strides", [1])[0]
        longer = self.planner.workload(point, replace(workload.guess, samples=lengths[0] + missing))
        try:
            self._outputs(longer.arrays(longer.fixed_batch or longer.default_batch))
        except WorkerError:
            return workload
        return longer

    def first_axis_is_batch(self, workload: Workload) -> bool:
        """Tell whether a fixed first axis is a batch: permuting it must permute the outputs too."""
        batch = workload.fixed_batch or 1
        arrays = workload.arrays(batch, distinct=True)
        order = [*range(1, batch), 0]
        before, after = map(self._outputs, (arrays, take(arrays, workload.batch_axes, order)))
        return follows_samples(self.model, before, after, order)

    def batching(self, workload: Workload) -> Batching:
        """Check that the model, or else a rewritten copy, gives correct outputs for a batch.

        The outputs are correct if they equal those of the batch's samples run separately.
        """
        if not workload.batch_axes:
            return Batching(None, "none of its inputs has a batch axis")
        part = workload.fixed_batch or 1
        if reason := why_too_large(workload, PARTS * part):
            return Batching(None, reason)
        arrays = workload.arrays(PARTS * part, distinct=True)
        samples = (list(range(i * part, (i + 1) * part)) for i in range(PARTS))
        reasons, declared = [], None
        try:
            apart = [self._outputs(take(arrays, workload.batch_axes, rows)) for rows in samples]
        except WorkerError as error:
            return Batching(None, f"its samples could not be run apart to check a batch ({error})")
        for model in self._models_to_try(workload, part):
            try:
                together = self.worker.outputs(self.config(model), arrays)
            except WorkerError as error:
                reasons.append(f"it fails on a batch, even when rewritten ({error})")
                continue
            if (reason := why_not_batched(model, together, apart)) is None:
                return Batching(model)
            reasons.insert(0, reason)
            # Unless batches were asked for, rows of data may be one sample, as in a point cloud.
            if model is self.model and (self.planner.batches() or workload.default_batch == 1):
                declared = Batching(model, reason)
        # The length of an output can depend on values, so a declared dynamic batch is trusted.
        return declared or Batching(None, [*reasons, "an .ort file cannot be rewritten"][0])

    def _models_to_try(self, workload: Workload, batch: int) -> Iterator[Model]:
        if not workload.fixed_batch:
            yield self.model
        if is_ort_format(self.model.source):
            return
        edit = free_batch(self.model, workload, batch)
        yield open_model(self.model.source, self.model.name, self.host.context.scratch, edit)
