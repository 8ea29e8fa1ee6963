"""Times two sessions, or one session on two sets of inputs, interleaved in this one process."""

import json
import statistics
from time import perf_counter
from typing import Any

import numpy as np

from . import sessions
from .arrays import load_arrays, storable
from .call_timer import timed
from .difference import relative_error

TURN_S, MOST_CALLS = 0.004, 200
# A turn has three calls, of which the first refills the caches, if they take less than this.
SHORT_S = 0.01


class _TimedSession:
    def __init__(self, session: Any, files: list[str]) -> None:
        self._session, self._feeds = session, [load_arrays(file) for file in files]
        started = perf_counter()
        self.outputs = self._pass()
        self.pass_s = perf_counter() - started

    def _pass(self) -> list[Any]:
        return [self._session.run(None, feed) for feed in self._feeds]

    def turn_ms(self) -> float | None:
        """Return the median time of a few passes over the inputs. None if all were disturbed."""
        least = 3 if self.pass_s < SHORT_S else 1
        times = timed(self._pass, int(min(max(TURN_S / self.pass_s, least), MOST_CALLS)))
        self.pass_s = min(times["ms"]) / 1e3
        clean = [ms for at, ms in enumerate(times["ms"]) if at not in (times["disturbed"] or ())]
        return statistics.median(clean) if clean else None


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


class SessionPair:
    """The two sessions of an A/B timing. A session stays open if the next pair uses it too."""

    def __init__(self) -> None:
        self._open: dict[str, Any] = {}
        self._pair: list[_TimedSession] = []

    def open(self, sides: list[dict[str, Any]], limit: float | None, cut: bool) -> float | None:
        """Open the two sessions in `sides`, run each once, and return those runs' total seconds.

        Return None instead if the relative error between their outputs is over `limit`.
        """
        keys, self._pair = [json.dumps(side["config"]) for side in sides], []
        self._open = {key: session for key, session in self._open.items() if key in keys}
        for key, side in zip(keys, sides):  # noqa: B905
            self._open[key] = self._open.get(key) or sessions.open_session(json.loads(key))
            self._pair.append(_TimedSession(self._open[key], side["inputs"]))
        differs = limit is not None and _differ(self._pair[0], self._pair[1], limit, cut)
        return None if differs else sum(side.pass_s for side in self._pair)

    def round_ms(self, b_first: bool) -> list[float | None]:
        """Time a few runs of session A and of session B, and return each one's median ms."""
        way = -1 if b_first else 1
        return [side.turn_ms() for side in self._pair[::way]][::way]
