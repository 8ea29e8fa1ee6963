"""Times the two versions that an experiment compares, in a process with the user's ONNX Runtime."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from onnxprof.bench.comparison import compare
from onnxprof.bench.samplers import from_times
from onnxprof.bench.statistics import one_process_ratio
from onnxprof.passes.base import Pass
from onnxprof.results.measurement import Experiment
from onnxprof.runtime.deadline import Deadline, OutOfTime
from onnxprof.runtime.workers.process import Interpreter, WorkerError, WorkerProcess
from onnxprof.tuner.policy import POLICY

# Without this, the idle session's threads would keep the cores from the one that is timed.
STOP_SPINNING = {"session.force_spinning_stop": "1"}


@dataclass(frozen=True)
class ExperimentSide:
    """One of the two versions that an experiment compares: a session config and its input files."""

    config: dict[str, Any]
    inputs: Sequence[Path | str]
    # Whether the session has a pool of threads.
    has_pool: bool

    def of(self, model: Path) -> Self:
        return replace(self, config=self.config | {"model": str(model)})


class ExperimentTimer:
    def __init__(self, interpreter: Interpreter, deadline: Deadline) -> None:
        self._interpreter, self.deadline = interpreter, deadline
        self._worker: WorkerProcess | None = None

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def run(
        self,
        a: ExperimentSide,
        b: ExperimentSide,
        limit: float | None,
        cut: bool = False,
        **fields: Any,
    ) -> Experiment | None:
        """Time `b` against `a`. Return None if either fails, the outputs differ, or time runs out.

        `limit` is the largest output error allowed, or None to skip the comparison. If `cut` is
        true, the outputs of `b` may omit the positions of padding tokens.
        """
        if self.deadline.left_s <= 0:
            return None
        entries = STOP_SPINNING if a.has_pool and b.has_pool and a.config != b.config else {}
        sides = [
            {"config": side.config | {"entries": entries}, "inputs": list(map(str, side.inputs))}
            for side in (a, b)
        ]
        experiment = Experiment(before_ms=[], after_ms=[], **fields)
        times = self._rounds(sides=sides, limit=limit, cut=cut)
        sampler = from_times(times, one_process_ratio, experiment.before_ms, experiment.after_ms)
        try:
            with self.deadline.enforced():
                ratio = compare(sampler, POLICY.experiment_stops, POLICY.experiment_rounds)
        except (WorkerError, OutOfTime) as error:
            if getattr(error, "fatal", True):
                self.close()
            return None
        return experiment if ratio.rounds >= 2 else None

    def _rounds(self, **request: Any) -> Iterator[tuple[float, float]]:
        """Yield both versions' times in ms for each round that no other process disturbed."""
        worker = self._worker = self._worker or WorkerProcess(self._interpreter)
        worker.ask("ready")
        until = self.deadline.within(POLICY.one_experiment_share * self.deadline.left_s)
        round_s = worker.ask("interleaved.open", **request)
        for number in range(2 * POLICY.experiment_rounds):
            if round_s is None or round_s > until.left_s:
                return
            turns = worker.ask("interleaved.round", backwards=bool(number % 2))
            a_ms, b_ms = (turn["clean_ms"] for turn in turns)
            if a_ms and b_ms:
                yield round(a_ms, 4), round(b_ms, 4)


def described(rewrite: Pass, detail: str) -> dict[str, Any]:
    """Return the keyword arguments that label an `Experiment` as a test of the pass `rewrite`."""
    assert rewrite.screening
    change, effect = rewrite.screening.change, "exact" if rewrite.effect.is_exact else "lossy"
    return {"key": rewrite.key, "change": change, "effect": effect, "detail": detail}
