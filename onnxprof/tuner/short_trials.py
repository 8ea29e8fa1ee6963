"""Times sessions against each other for a fraction of a second, in one process that stays warm.

Most candidates gain nothing. A short trial finds that out in a fraction of the time that checking
outputs and benchmarking in new processes would take. No candidate is kept on this alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxprof.bench.statistics import INTERVAL_ROUNDS, Estimate, one_process_ratio
from onnxprof.runtime.deadline import OutOfTime
from onnxprof.runtime.devices.providers import THREADS
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.runtime.workers.process import Interpreter, WorkerError, WorkerProcess
from onnxprof.tuner.experiments.timer import STOP_SPINNING
from onnxprof.tuner.policy import POLICY


@dataclass(frozen=True)
class Contender:
    config: SessionConfig
    inputs: Sequence[Path]

    @classmethod
    def of(cls, plan: Plan) -> "Contender":
        return cls(plan.config, plan.sample_files or [plan.inputs])

    def on_one_thread(self) -> "Contender":
        options = {**self.config.session_options, THREADS: "1"}
        return replace(self, config=replace(self.config, session_options=options))

    def message(self) -> dict[str, Any]:
        config = self.config.message() | {"entries": STOP_SPINNING}
        return {"config": config, "inputs": list(map(str, self.inputs))}


@dataclass(frozen=True)
class ShortResult:
    # Each later contender's time over the first one's. Empty if the machine was too busy to tell.
    ratios: list[Estimate]
    # Whether the machine was busy, so that the times are those of a single thread.
    on_one_thread: bool = False


class ShortTrials:
    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        self._worker: WorkerProcess | None = None
        self.is_busy = False

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def run(self, contenders: Sequence[Contender], same_pool: bool = True) -> ShortResult:
        """Time the contenders, interleaved, against the first. It may raise `WorkerError`.

        On a busy machine, the threads of a pool mostly wait for each other. So if the contenders
        have the `same_pool`, they then run on one thread, whose processor time is not disturbed.
        """
        try:
            ratios = [] if self.is_busy and same_pool else self._ratios(contenders)
            if ratios or not same_pool:
                return ShortResult(ratios)
            self.is_busy = True
            return ShortResult(self._ratios(list(map(Contender.on_one_thread, contenders))), True)
        except (WorkerError, OutOfTime):
            self.close()
            raise

    def _ratios(self, contenders: Sequence[Contender]) -> list[Estimate]:
        """Return each contender's time over the first one's, or [] if most rounds are disturbed."""
        rounds, ratios, disturbed = list[list[float]](), list[Estimate](), 0
        for spent_s, times in self._rounds(contenders):
            if not all(times):
                disturbed += 1
                if disturbed > len(rounds) + len(contenders) and spent_s > POLICY.short_trial_s:
                    return []
                continue
            rounds.append(times)
            first, *others = zip(*rounds, strict=True)
            ratios = [_ratio(first, other) for other in others]
            is_close = (
                1 / POLICY.process_noise < min(ratio.value for ratio in ratios) < POLICY.worthwhile
            )
            effort = POLICY.close_factor if is_close else 1
            is_spent = spent_s > effort * POLICY.short_trial_s * len(others)
            if is_spent or len(rounds) >= effort * POLICY.short_rounds:
                break
        return ratios

    def _rounds(self, contenders: Sequence[Contender]) -> Iterator[tuple[float, list[float]]]:
        """Yield the seconds spent so far, and each round's times in ms, with 0 if disturbed."""
        worker = self._worker = self._worker or WorkerProcess(self._interpreter)
        sides, spent_s, backwards = [side.message() for side in contenders], 0.0, False
        with worker.awake():
            worker.ask("interleaved.open", sides=sides, limit=None, cut=False)
            worker.ask("interleaved.settle")
            while True:
                turns = worker.ask("interleaved.round", backwards=backwards)
                spent_s, backwards = spent_s + sum(turn["spent_s"] for turn in turns), not backwards
                yield spent_s, [turn["clean_ms"] or 0 for turn in turns]


def _ratio(first: Sequence[float], other: Sequence[float]) -> Estimate:
    estimate = one_process_ratio(first, other)
    return estimate if len(first) >= INTERVAL_ROUNDS else Estimate(estimate.value)
