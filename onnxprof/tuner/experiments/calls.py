"""Times the unchanged model with other batching or session options, to find what is faster."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxprof.bench.number_format import percent
from onnxprof.inputs.option_variations import Arrays
from onnxprof.inputs.samples import evenly
from onnxprof.passes.catalogue.cut_padding import lengths_of, mask_of, padded_share
from onnxprof.passes.registry import PASSES
from onnxprof.profiler.diagnostics.padding import MIN_PADDING
from onnxprof.profiler.model_context import ModelContext
from onnxprof.results.case import LEVELS
from onnxprof.results.measurement import Experiment
from onnxprof.results.program import Program, SessionStats
from onnxprof.runtime.devices.providers import THREADS
from onnxprof.runtime.output_error import ROUNDING
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.script.arrays import save_arrays
from onnxprof.text import counted, some
from onnxprof.tuner.experiments.timer import ExperimentSide, ExperimentTimer, described
from onnxprof.tuner.fixes import DEFAULTS

# One pass through an experiment's calls takes about this share of all the time.
PASS_SHARE = 1 / 25
MAX_ROWS = 256
# This many calls are merged into one, provided that a call takes less than this many ms.
MERGED, SMALL_CALL_MS = 4, 20.0
# A batch of calls that are quicker than this has not left the cache.
LARGE_CALL_MS = 5.0
# Only in a call that is quicker than this can waking the threads cost more than they give.
SHORT_CALL_MS = 2.0
# In real text, neighboring tokens differ by more than this many amounts.
MIN_VARIETY = 3
# In int8 with one scale for a call, a row's result depends this much on the others.
BATCH_ERROR = 0.05


def _rows(call: Arrays) -> list[Arrays]:
    """Split a call's inputs into batches of size 1. Return [] if their batch sizes differ."""
    counts = {np.shape(x)[:1] if isinstance(x, np.ndarray) else () for x in call.values()}
    count = sum(counts.pop()) if len(counts) == 1 else 0
    return [{name: x[at : at + 1] for name, x in call.items()} for at in range(count)]


def _trimmed_batch(rows: Sequence[Arrays], mask: str) -> Arrays:
    """Join single samples into one batch, padded only to the longest sequence among them.

    `mask` names the attention mask. An input of another length than the mask is never truncated.
    """
    length, batch = max(lengths_of(row[mask])[0] for row in rows), {}
    for name in rows[0]:
        is_covered = all(row[name].shape[1] == row[mask].shape[1] for row in rows)
        width = length if is_covered else max(row[name].shape[1] for row in rows)
        parts = [row[name][:, :width] for row in rows]
        pads = ([(0, (width - x.shape[1]) * (axis == 1)) for axis in range(x.ndim)] for x in parts)
        batch[name] = np.concatenate(list(map(np.pad, parts, pads)))
    return batch


def _grows(tokens: Sequence[Any]) -> bool:
    """Return whether most sequences in `tokens` are a prefix of another, as in text generation."""
    if not all(isinstance(x, np.ndarray) and x.dtype.kind == "i" and x.ndim for x in tokens):
        return False
    # Masks and position ids are prefixes of each other in any program.
    rows = {tuple(x.reshape(-1, x.shape[-1])[0].tolist()) for x in tokens if x.size}
    rows = {row for row in rows if len(set(np.diff(row))) > MIN_VARIETY}
    starts = sum(any(row == other[: len(row)] != other for other in rows) for row in rows)
    return starts >= max(len(rows) / 2, MERGED - 1)


class CallExperiments:
    def __init__(
        self, plan: Plan, calls: list[Arrays], call_ms: float, timer: ExperimentTimer
    ) -> None:
        self._plan, self._timer, self._call_ms, self._all = plan, timer, call_ms, calls
        self._fitting = max(int(PASS_SHARE * timer.deadline.left_s * 1e3 / call_ms), 1)
        self._calls = evenly(calls, self._fitting)
        self._mask = mask_of(plan.runs.outline)
        self._padding = padded_share(self._mask, calls)
        self._limit = ROUNDING if plan.runs.precision == "fp32" else BATCH_ERROR

    def _side(self, calls: Sequence[Arrays], **options: str) -> ExperimentSide:
        folder = Path(tempfile.mkdtemp(dir=self._plan.host.context.scratch))
        files = [folder / f"{index}.npz" for index in range(len(calls))]
        for file, call in zip(files, calls, strict=True):
            save_arrays(file, call)
        options = {**self._plan.config.session_options, **options}
        config = replace(self._plan.config, session_options=options)
        return ExperimentSide(config.message(), files, options[THREADS] != "1")

    def _regrouped(
        self, calls: list[Arrays], others: list[Arrays], same: bool = True, **fields: Any
    ) -> Experiment | None:
        """Time the model on the feeds in `calls`, and on the same data rearranged as `others`.

        An example is the same samples in smaller batches. If `same` is true, the outputs must
        match.
        """
        a, b, limit = self._side(calls), self._side(others), self._limit if same else None
        return self._timer.run(a, b, limit, calls=len(calls), **fields)

    def _with_options(self, options: dict[str, str], **fields: Any) -> Experiment | None:
        a, b = self._side(self._calls), self._side(self._calls, **options)
        return self._timer.run(a, b, self._limit, calls=len(self._calls), **fields)

    def of_model(self, context: ModelContext) -> Iterator[Experiment | None]:
        """Yield timing experiments that remove the padding, split up batches, or use one thread."""
        rows = [row for call in self._calls for row in _rows(call)]
        is_few = 0 < len(rows) <= MAX_ROWS
        if is_few and self._padding >= MIN_PADDING:
            cut = [_trimmed_batch([row], self._mask) for row in rows]
            fields = described(PASSES["cut_padding"], percent(self._padding))
            yield self._regrouped(self._calls, cut, cut=True, **fields)
        elif is_few and self._call_ms > LARGE_CALL_MS and PASSES["rows_singly"].find(context):
            size = counted(len(rows) // len(self._calls), "row")
            yield self._regrouped(self._calls, rows, **described(PASSES["rows_singly"], size))
        if self._call_ms < SHORT_CALL_MS:
            yield self._with_threads(1)

    def _with_threads(self, count: int) -> Experiment | None:
        if count == (threads := self._plan.case.threads or 1):
            return None
        change = f"with {counted(count, 'thread')} instead of {threads}"
        key = "thread_count" if count < threads else "more_threads"
        return self._with_options({THREADS: str(count)}, key=key, change=change)

    def of_program(self, program: Program, stats: SessionStats) -> Iterator[Experiment | None]:
        """Yield timing experiments that vary a program's session options, batching and threads."""
        given, cores = self._plan.config.session_options, self._plan.host.machine.cores
        defaults = {"graph_optimization_level": LEVELS["all"]}
        defaults |= {key: text for options in DEFAULTS.values() for key, text in options.items()}
        if changed := {k: v for k, v in defaults.items() if given.get(k, v) != v}:
            fields = {"key": "session_options", "change": "with the defaults"}
            yield self._with_options(changed, detail=some(changed), **fields)
        yield self._last_position()
        if not stats.has_state:
            yield self._sorted() if self._mask else None
            yield self._merged()
        # A replay has the cores to itself, so it says nothing of a program that shares them.
        if self._call_ms >= SHORT_CALL_MS and not program.shares_cores(stats):
            yield self._with_threads(cores)

    def _last_position(self) -> Experiment | None:
        growing = (name for name in self._all[0] if _grows([call.get(name) for call in self._all]))
        if not (name := next(growing, "")):
            return None

        def last(call: Arrays) -> Arrays:
            length = call[name].shape[-1]
            return {
                key: x[tuple(slice(-1 if size == length else 0, None) for size in x.shape)]
                if isinstance(x, np.ndarray)
                else x
                for key, x in call.items()
            }

        fields = {"key": "repeated_prefix", "change": "with only the last position", "detail": name}
        return self._regrouped(self._calls, list(map(last, self._calls)), False, **fields)

    def _sorted(self) -> Experiment | None:
        calls = evenly(self._all, max(self._fitting, MERGED))
        rows = [row for call in calls for row in _rows(call)]
        rows.sort(key=lambda row: lengths_of(row[self._mask])[0])
        size = math.ceil(len(rows) / len(calls))
        if size < 2 or len(calls) < 2 or self._padding < MIN_PADDING:
            return None
        groups = [rows[at : at + size] for at in range(0, len(rows), size)]
        batches = [_trimmed_batch(group, self._mask) for group in groups]
        # Where every batch is filled up to one length, sorting alone would change nothing.
        if any(lengths_of(call[self._mask]).max() < call[self._mask].shape[1] for call in calls):
            return None
        fields = {"key": "unsorted_batches", "change": "with the same rows sorted by length"}
        return self._regrouped(calls, batches, False, detail=percent(self._padding), **fields)

    def _merged(self) -> Experiment | None:
        """Time several small batches against one batch that holds them all.

        Batches of size 1 are skipped, since replaying the program's calls already batches those.
        """
        shapes = [{k: getattr(x, "shape", None) for k, x in call.items()} for call in self._all]
        usual = max(shapes, key=shapes.count)
        calls = [call for call, shape in zip(self._all, shapes, strict=True) if shape == usual]
        rows = len(_rows(calls[0]))
        if len(calls) < MERGED or rows < 2 or self._call_ms > SMALL_CALL_MS:
            return None
        calls, change = calls[:MERGED], "with several calls' rows in one batch"
        batch = {name: np.concatenate([call[name] for call in calls]) for name in calls[0]}
        size = counted(rows, "row")
        return self._regrouped(calls, [batch], key="small_batches", change=change, detail=size)
