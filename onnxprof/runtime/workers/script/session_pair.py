"""Times two sessions, or two sets of inputs, in turns within this one process."""

import json
import statistics
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from . import sessions
from .arrays import load_arrays, storable
from .call_timer import timed

TURN_S, MOST_CALLS = 0.004, 200
# A turn has three calls, of which the first refills the caches, if they take less than this.
SHORT_S = 0.01


class _TimedSession:
    def __init__(self, session: Any, files: list[str]) -> None:
        self._session, self._feeds = session, [load_arrays(Path(file)) for file in files]
        started = perf_counter()
        self.outputs = self._pass()
        self.pass_s = perf_counter() - started

    def _pass(self) -> list[Any]:
        return [self._session.run(None, feed) for feed in self._feeds]

    def turn_ms(self) -> float | None:
        """None if other programs disturbed all its calls."""
        least = 3 if self.pass_s < SHORT_S else 1
        times = timed(self._pass, int(min(max(TURN_S / self.pass_s, least), MOST_CALLS)))
        self.pass_s = min(times["ms"]) / 1e3
        clean = [ms for at, ms in enumerate(times["ms"]) if at not in (times["disturbed"] or ())]
        return statistics.median(clean) if clean else None


def _error(first: _TimedSession, second: _TimedSession, cut: bool) -> float:
    """The largest relative one. Where the second's rows are `cut`, outputs may be smaller."""
    errors = [0.0]
    for columns in zip(*(zip(*side.outputs) for side in (first, second))):  # noqa: B905
        a, b = (np.concatenate(list(map(_flat, column))) for column in columns)
        if a.shape != b.shape:
            errors.append(0 if cut else np.inf)
        elif a.dtype.kind in "biuf":
            a, b = (np.nan_to_num(x.astype(float), nan=1, posinf=2, neginf=3) for x in (a, b))
            errors.append(float(np.linalg.norm(a - b) / (np.linalg.norm(a) or 1)))
        else:
            errors.append(float(np.mean(a != b)))
    return max(errors)


def _flat(output: Any) -> Any:
    value = storable(output)
    return (
        np.concatenate([[], *map(np.ravel, value)]) if isinstance(value, list) else np.ravel(value)
    )


class SessionPair:
    """A's session stays open, as the next comparison usually has it too."""

    def __init__(self) -> None:
        self._open: dict[str, Any] = {}
        self._pair: list[_TimedSession] = []

    def open(self, sides: list[dict[str, Any]], limit: float | None, cut: bool) -> float | None:
        """Return the seconds that a round takes, or None if the outputs differ by over `limit`."""
        keys, self._pair = [json.dumps(side["config"]) for side in sides], []
        self._open = {key: session for key, session in self._open.items() if key in keys}
        for key, side in zip(keys, sides):  # noqa: B905
            self._open[key] = self._open.get(key) or sessions.open_session(json.loads(key))
            self._pair.append(_TimedSession(self._open[key], side["inputs"]))
        differs = limit is not None and _error(self._pair[0], self._pair[1], cut) > limit
        return None if differs else sum(side.pass_s for side in self._pair)

    def round_ms(self, b_first: bool) -> list[float | None]:
        """Time one turn of A and one of B."""
        way = -1 if b_first else 1
        return [side.turn_ms() for side in self._pair[::way]][::way]
