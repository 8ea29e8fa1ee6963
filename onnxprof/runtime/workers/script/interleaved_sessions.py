"""Times several sessions, or one session on several sets of inputs, interleaved in one process."""

import json
import statistics
from time import perf_counter, process_time
from typing import Any

import numpy as np

from . import sessions
from .arrays import load_arrays, storable
from .call_timer import timed
from .difference import relative_error

TURN_S, MAX_CALLS = 0.004, 200
# A turn has three calls, of which the first refills the caches, if they take less than this.
SHORT_S = 0.01


class _TimedSession:
    def __init__(self, session: Any, files: list[str]) -> None:
        self._has_pool = session.get_session_options().intra_op_num_threads != 1
        self._session, self._feeds = session, [load_arrays(file) for file in files]
        started = perf_counter()
        self.outputs = self._pass()
        self.pass_s, self.is_warm = perf_counter() - started, False

    def _pass(self) -> list[Any]:
        return [self._session.run(None, feed) for feed in self._feeds]

    def turn(self) -> dict[str, Any]:
        """Time a few passes over the inputs.

        `clean_ms` is the median of those that no other program disturbed. Without any, it is the
        processor time of a single thread, and None for a pool, whose threads spin while they wait.
        """
        least, cpu_s = 3 if self.pass_s < SHORT_S else 1, process_time()
        times = timed(self._pass, int(min(max(TURN_S / self.pass_s, least), MAX_CALLS)))
        cpu_ms = (process_time() - cpu_s) * 1e3 / len(times["ms"])
        self.pass_s, self.is_warm = min(times["ms"]) / 1e3, True
        clean = [ms for at, ms in enumerate(times["ms"]) if at not in (times["disturbed"] or ())]
        clean_ms = statistics.median(clean) if clean else None if self._has_pool else cpu_ms
        return {"clean_ms": clean_ms, "spent_s": sum(times["ms"]) / 1e3}


def _joined(values: Any) -> Any:
    """Flatten and concatenate a list of tensors, or of sequences of tensors, into one vector."""
    stored = map(storable, values)
    parts = [_joined(value) if isinstance(value, list) else np.ravel(value) for value in stored]
    return np.concatenate(parts or [[]])


def _differ(a: _TimedSession, b: _TimedSession, limit: float, cut: bool) -> bool:
    """Return whether any output's relative error between A and B is over `limit`.

    Outputs of different sizes also differ, unless `cut` says that B's inputs were shortened.
    """
    a_outputs, b_outputs = (map(_joined, zip(*side.outputs)) for side in (a, b))  # noqa: B905
    return any(
        relative_error(actual, expected) > limit if actual.shape == expected.shape else not cut
        for expected, actual in zip(a_outputs, b_outputs)  # noqa: B905
    )


class InterleavedSessions:
    """Sessions that are timed against each other. One stays warm if the next `open` has it too."""

    def __init__(self) -> None:
        self._sessions: dict[str, Any] = {}
        self._warm: dict[str, _TimedSession] = {}
        self._sides: list[_TimedSession] = []

    def open(self, sides: list[dict[str, Any]], limit: float | None, cut: bool) -> float | None:
        """Open the sessions in `sides`, run each once, and return the seconds of such a round.

        Return None instead if the relative error between the first two's outputs is over `limit`.
        """
        configs, keys = [json.dumps(side["config"]) for side in sides], list(map(json.dumps, sides))
        self._sides = []
        self._warm = {key: side for key, side in self._warm.items() if key in keys}
        self._sessions = {key: x for key, x in self._sessions.items() if key in configs}
        for config, key, side in zip(configs, keys, sides):  # noqa: B905
            if config not in self._sessions:
                self._sessions[config] = sessions.open_session(side["config"])
            if key not in self._warm:
                self._warm[key] = _TimedSession(self._sessions[config], side["inputs"])
            self._sides.append(self._warm[key])
        differs = limit is not None and _differ(self._sides[0], self._sides[1], limit, cut)
        return None if differs else sum(side.pass_s for side in self._sides)

    def settle(self) -> None:
        """Make each session's second pass, in which the runtime allocates its planned memory."""
        for side in self._sides:
            if not side.is_warm:
                side.turn()

    def round(self, backwards: bool) -> list[dict[str, Any]]:
        """Give each session a turn, and return their times in the order of `sides`."""
        way = -1 if backwards else 1
        return [side.turn() for side in self._sides[::way]][::way]
