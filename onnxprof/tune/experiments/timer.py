"""Times the two sides of an experiment, in a worker that has the user's runtime."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from onnxprof.passes.registry import RULES
from onnxprof.results.experiment import Experiment
from onnxprof.runtime.deadline import Deadline, OutOfTime
from onnxprof.runtime.workers.process import Interpreter, WorkerError, WorkerProcess

# One experiment may take this share of the time that is left.
SHARE = 0.6
# Without this, the idle session's threads would keep the cores from the one that is timed.
_STOP_SPINNING = {"session.force_spinning_stop": "1"}


@dataclass(frozen=True)
class Side:
    # A session config's message, and the calls of one pass.
    config: dict[str, Any]
    inputs: Sequence[Path | str]
    # Whether it has a pool of threads.
    pooled: bool

    def of(self, model: Path) -> Self:
        return replace(self, config=self.config | {"model": str(model)})

    def on(self, inputs: Sequence[Path | str]) -> Self:
        return replace(self, inputs=inputs)


class Timer:
    def __init__(self, interpreter: Interpreter, deadline: Deadline) -> None:
        self._interpreter, self.deadline = interpreter, deadline
        self._worker: WorkerProcess | None = None

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def race(
        self, key: str, a: Side, b: Side, limit: float | None, **fields: Any
    ) -> Experiment | None:
        """None if a side fails, their outputs differ by over `limit`, or there is no time."""
        if self.deadline.left_s <= 0:
            return None
        self._worker = self._worker or WorkerProcess(self._interpreter)
        entries = _STOP_SPINNING if a.pooled and b.pooled and a.config != b.config else {}
        sides = [
            {"config": side.config | {"entries": entries}, "inputs": list(map(str, side.inputs))}
            for side in (a, b)
        ]
        try:
            with self.deadline.enforced():
                self._worker.ask("ready")
                seconds = SHARE * self.deadline.left_s
                rounds = self._worker.ask(
                    "race", sides=sides, seconds=seconds, limit=limit, cut=RULES[key].cuts_padding
                )
        except (WorkerError, OutOfTime) as error:
            if getattr(error, "fatal", True):
                self.close()
            return None
        if len(rounds) < 2:
            return None
        before, after = ([round(ms, 4) for ms in side] for side in zip(*rounds, strict=True))
        return Experiment(key, before, after, **fields)
