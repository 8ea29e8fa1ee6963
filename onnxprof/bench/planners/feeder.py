"""Chooses the inputs that a benchmark is timed on: generated, or the user's weighted samples."""

import random
import statistics
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from msgspec.structs import replace as with_fields

from onnxprof.errors import InputError
from onnxprof.inputs.samples import MAX_CALLS, MIN_TIMED, Call, Row, Samples, timed_weights
from onnxprof.inputs.workload import Workload
from onnxprof.results.measurement import Sample
from onnxprof.runtime.devices.machine import available_bytes
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.runtime.workers.script.arrays import save_arrays
from onnxprof.runtime.workers.untimed import UntimedWorker

# Every sample is run once for at most this long, or for the user's --budget if that is longer.
SURVEY_S = 60.0
# Each worker holds all the timed samples, in at most this share of the available memory.
MEMORY_SHARE = 1 / 32
# Samples of one shape do the same work if their rough times are within this factor.
ALIKE = 1.6
# The rough time of each of the user's samples in ms, which decides those that are timed.
Costs = dict[Row, float]


@dataclass
class Feeder:
    workload: Workload
    samples: Samples | None
    worker: UntimedWorker
    # Feeders that share these costs time the same samples.
    costs: Costs
    # The time limit for running each sample once. Commands that are short of time set it, which
    # also allows a single typical sample to be timed in place of them all.
    survey_s: float | None
    _generated: dict[int, Path] = field(default_factory=dict)

    def fed(self, plan: Plan, original: SessionConfig, pass_s: float) -> Plan:
        """Return the plan with its input files: as many samples as run in about `pass_s` seconds.

        During tuning, a `pass_s` of 0 selects the one sample whose run time is most typical.
        """
        workload, samples = self.workload, self.samples
        if samples is None:
            batch = plan.case.batch or workload.default_batch
            if batch not in self._generated:
                path = Path(tempfile.mkdtemp(dir=plan.host.context.scratch)) / "inputs.npz"
                save_arrays(self._generated.setdefault(batch, path), workload.arrays(batch))
            plan = replace(plan, inputs=self._generated[batch], input_shapes=workload.shapes(batch))
            return replace(plan, least_bytes=plan.runs.weight_bytes + workload.size_bytes(batch))
        timed = calls = samples.calls(plan.case.batch)
        measurement = with_fields(plan.measurement, given_samples=samples.count)
        if len(calls) > 1:
            calls = self._surveyed(samples, calls, original, plan)
            weights = self._weights(samples, calls, pass_s, bool(plan.host.settings.runs))
            timed = [call for call, weight in zip(calls, weights, strict=True) if weight]
            names = [call.name for call in calls]
            records = list(map(Sample, names, samples.shape_texts(calls), weights))
            measurement = with_fields(measurement, samples=records if len(timed) > 1 else [])
        return replace(
            plan,
            measurement=measurement.noting_method(*_notes(samples, calls, len(timed))),
            inputs=samples.file(timed[0]),
            sample_files=tuple(map(samples.file, timed)) if len(timed) > 1 else (),
            input_shapes=samples.shapes(timed[0]),
            least_bytes=plan.runs.weight_bytes + sum(map(samples.size_bytes, timed)),
        )

    def _surveyed(
        self, samples: Samples, calls: list[Call], original: SessionConfig, plan: Plan
    ) -> list[Call]:
        """Return those of `calls` that have a rough timing, or all of them if none has.

        The first use takes these timings, by running each call once until a time limit is reached.
        """
        if not self.costs:
            plan.host.context.progress(f"Running each of {samples.count:,} samples", None)
            # If time runs out, those that ran are a random sample.
            order = random.Random(0).sample(calls, len(calls))
            seconds = self.survey_s or max(SURVEY_S, plan.host.settings.budget or 0)
            times_ms, error = self.worker.survey(original, list(map(samples.file, order)), seconds)
            if error:
                raise InputError(
                    f"{plan.source.name} does not run on the sample {order[len(times_ms)].name}. "
                    f"Correct it or take it out. The runtime says: {error}"
                )
            for call, time_ms in zip(order, times_ms, strict=False):
                self.costs |= dict.fromkeys(call.rows, time_ms / (call.batch or len(call.rows)))
        return [call for call in calls if self.costs.keys() & call.rows] or calls

    def _weights(
        self, samples: Samples, calls: list[Call], pass_s: float, every: bool
    ) -> list[float]:
        costs = []
        for call in calls:
            known = [self.costs[row] for row in call.rows if row in self.costs]
            costs.append(statistics.fmean(known or [1.0]) * (call.batch or len(call.rows)))
        in_time = len(calls) if every else int(pass_s * 1e3 / statistics.fmean(costs))
        in_memory = int(MEMORY_SHARE * available_bytes() / max(1, *map(samples.size_bytes, calls)))
        most = max(min(in_time, in_memory), MIN_TIMED)
        weights = [call.weight for call in calls]
        if self.survey_s is not None and in_time < MIN_TIMED:
            low, high = np.percentile(costs, [10, 90])
            alike = len({str(samples.shapes(call)) for call in calls}) == 1 and high < ALIKE * low
            if alike or not pass_s:
                # Half of the time goes on calls that are cheaper than this one.
                order = np.argsort(costs)
                spent = np.cumsum(np.multiply(costs, weights)[order])
                middle = order[np.searchsorted(spent, spent[-1] / 2)]
                return [float(index == middle) for index in range(len(calls))]
        return timed_weights(weights, costs, most)


def _notes(samples: Samples, calls: list[Call], timed: int) -> list[str]:
    notes = []
    if (ran := sum(len(call.rows) for call in calls)) < samples.count:
        notes.append(
            f"Only {ran:,} of the {samples.count:,} samples were run to find how long each takes. "
            f"That step stops after {MAX_CALLS:,} calls, or after a time that grows with --budget."
        )
    if timed == 1 < len(calls):
        notes.append(f"Your samples make {len(calls):,} calls, and a typical one was timed.")
    elif timed < len(calls):
        notes.append(
            f"Your samples make {len(calls):,} calls, and {timed} were timed: the fastest, the "
            "slowest, and others that represent calls of similar cost. Raise --budget to time more."
        )
    if samples.files > 1 and any(len(call.rows) < (call.batch or 0) for call in calls):
        notes.append("A batch holds samples of one shape, repeated to fill it. Nothing is padded.")
    return notes
