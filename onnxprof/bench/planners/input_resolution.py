"""Finds, by untimed runs, inputs that a model accepts and a form of it that takes a batch."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxprof.bench.planners.batch_axis import follows_samples, free_batch, take, why_not_batched
from onnxprof.errors import InputError
from onnxprof.graph.graph import tensor_bytes
from onnxprof.graph.model import Model, open_model
from onnxprof.inputs.input_planner import InputPlanner
from onnxprof.inputs.memory_estimates import call_bytes, why_no_call
from onnxprof.inputs.sample_files import COUNTS_FILE
from onnxprof.inputs.workload import Guess, Point, Workload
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
    """The model to run at other batch sizes, and the reason if none passed the check."""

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


class Fitter:
    """A crash or a hang raises `WorkerError`, and a model that cannot be used `InputError`."""

    def __init__(
        self, model: Model, planner: InputPlanner, host: Host, worker: UntimedWorker
    ) -> None:
        self._model, self._planner, self._host, self._worker = model, planner, host, worker
        self.provider = CPU.name

    def config(self, model: Model, opt: str | None = None) -> SessionConfig:
        return self._host.config(model, Case(model.name, self.provider, opt=opt))

    def _load(self) -> None:
        """On the CPU, unless only another provider has the model's operators."""
        errors = []
        for provider in dict.fromkeys([self.provider, *self._host.working]):
            self.provider = provider
            try:
                return self._worker.load(self.config(self._model))
            except WorkerError as error:
                if error.fatal or error.out_of_memory:
                    raise
                errors.append(str(error))
        self.provider = CPU.name
        faults = (advice for pattern, advice in _LOAD_FAULTS if re.search(pattern, errors[0]))
        advice = next(faults, "Export it again").format(version=self._host.runtime.version)
        raise InputError(
            f"The runtime cannot load {self._model.name}. {advice}. It says: {errors[0]}"
        )

    def workload(self, point: Point) -> Workload:
        failures = []
        for guess, workload in self._planner.candidates(point):
            if workload.given_samples > 1 and not workload.fixed_batch:
                workload = self._walked(workload)
            needed = call_bytes(self._model, workload.shapes(workload.default_batch))
            if reason := why_too_large(workload, workload.default_batch) or why_no_call(needed):
                raise InputError(f"{self._model.name} cannot run: {reason}.")
            self._load()
            try:
                self._try(workload)
                return self._with_whole_frames(point, guess, workload)
            except WorkerError as error:
                if error.fatal or error.out_of_memory:
                    raise
                failures.append((workload, error))
        workload, cause = failures[0]
        tried = "; ".join(
            f"{each.name} {each.shape}, {each.values} (set with {each.flags})"
            for each in workload.describe(workload.default_batch)
        )
        others = " nor on other likely ones" if len(failures) > 1 else ""
        raise InputError(
            f"{self._model.name} does not run on these inputs{others}: {tried}. "
            f"The runtime says: {cause}"
        )

    def _walked(self, workload: Workload) -> Workload:
        """If the user's samples are too many for one call, they are run one at a time."""
        # A recorded program has made that very call.
        if (folder := self._host.settings.inputs) and Path(folder, COUNTS_FILE).is_file():
            return workload
        self._load()
        try:
            kernels = self._worker.kernels(self.config(self._model), workload.arrays(1))
        except (WorkerError, InputError):
            return workload
        count = workload.given_samples
        size = count * sum(tensor_bytes(each) for kernel in kernels for each in kernel.outputs)
        if size <= MAX_CALL_BYTES and not why_too_large(workload, count):
            return workload
        note = (
            f"The file's {count:,} samples are too many for one call, so they were run one at a "
            "time. Give --batch to run more at once."
        )
        return replace(
            workload, default_batch=1, warnings=[] if self._planner.batches() else [note]
        )

    def _try(self, workload: Workload) -> dict[str, Any]:
        arrays = workload.arrays(workload.fixed_batch or workload.default_batch)
        return self._worker.outputs(self.config(self._model), arrays)

    def _with_whole_frames(self, point: Point, guess: Guess, workload: Workload) -> Workload:
        """Lengthen a guessed signal until the first convolution's last window is full."""
        lengths = [
            size
            for feed in workload.feeds
            for axis, size in zip(feed.axes, feed.sizes, strict=True)
            if axis.role == "samples"
        ]
        convs = {node.key: node for node in self._model.graph.nodes if node.op == "Conv"}
        if not lengths or not convs:
            return workload
        config = self.config(self._model, "none")
        kernels = self._worker.kernels(config, workload.arrays(workload.default_batch))
        first = next((kernel for kernel in kernels if kernel.name in convs), None)
        if first is None or len(first.inputs) < 2 or len(first.inputs[0][1]) != 3:
            return workload
        attributes = convs[first.name].attributes
        span = first.inputs[0][1][-1] + sum(attributes.get("pads", [])) - first.inputs[1][1][-1]
        missing = -span % attributes.get("strides", [1])[0]
        longer = self._planner.workload(point, replace(guess, samples=lengths[0] + missing))
        try:
            self._try(longer)
        except WorkerError:
            return workload
        return longer

    def first_axis_is_batch(self, workload: Workload) -> bool:
        """Whether a fixed axis holds samples. If it does, reordering it reorders the results."""
        batch = workload.fixed_batch or 1
        arrays = workload.arrays(batch, distinct=True)
        order = [*range(1, batch), 0]
        before, after = (
            self._worker.outputs(self.config(self._model), each)
            for each in (arrays, take(arrays, workload.batch_axes, order))
        )
        return follows_samples(self._model, before, after, order)

    def batching(self, workload: Workload) -> Batching:
        """Check a batch against its samples run apart, on a rewritten copy if need be."""
        if not workload.batch_axes:
            return Batching(None, "none of its inputs has a batch axis")
        part = workload.fixed_batch or 1
        if reason := why_too_large(workload, PARTS * part):
            return Batching(None, reason)
        arrays = workload.arrays(PARTS * part, distinct=True)
        samples = (list(range(i * part, (i + 1) * part)) for i in range(PARTS))
        reasons, declared = [], None
        try:
            config = self.config(self._model)
            apart = [
                self._worker.outputs(config, take(arrays, workload.batch_axes, s)) for s in samples
            ]
        except WorkerError as error:
            return Batching(None, f"its samples could not be run apart to check a batch ({error})")
        for model in self._forms(workload, part):
            try:
                together = self._worker.outputs(self.config(model), arrays)
            except WorkerError as error:
                reasons.append(f"it fails on a batch, even when rewritten ({error})")
                continue
            if (reason := why_not_batched(model, together, apart)) is None:
                return Batching(model)
            reasons.insert(0, reason)
            if model is self._model and self._declares_batch(workload):
                declared = Batching(model, reason)
        # The length of an output can depend on values, so the file's own word is taken.
        return declared or Batching(None, reasons[0])

    def _declares_batch(self, workload: Workload) -> bool:
        """Unless batches were asked for, rows of data may be one sample, as in a point cloud."""
        return bool(self._planner.batches()) or workload.default_batch == 1

    def _forms(self, workload: Workload, batch: int) -> Iterator[Model]:
        model = self._model
        if not workload.fixed_batch:
            yield model
        edit = free_batch(model, workload, batch)
        yield open_model(model.source, model.name, self._host.context.scratch, edit)
