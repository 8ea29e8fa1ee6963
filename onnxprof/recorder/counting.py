"""Counts one process's loads and calls. This runs around every call, so it does little."""

from __future__ import annotations

import json
import math
import threading
from operator import attrgetter
from pathlib import Path
from time import perf_counter
from typing import Any

from .keeping import TIME_SHARE, Keeper, ShapeClass
from .log import CLASS, MAX_CLASSES, MAX_SETUPS, PROCESS, SETUP, Log
from .values import shape_of

INSIDE, RECORDER, FIRST_AT, LAST_AT = range(len(PROCESS))
LOADS, LOAD_S, FIRST_CALLS, FIRST_S, NEW, OVERLAPPED, CROWDED, BOUND, BETWEEN = range(len(SETUP))
# Sizes fall into this many classes for each doubling.
STEPS = 4
# A setup remembers this many exact shapes, and then starts again.
MAX_SHAPES = 1024
# After a call, a session's idle threads keep their cores for at least this long.
SPIN_S = 0.02
# Reading a call's shapes takes microseconds. So after STEADY_CALLS quick calls with one class of
# shapes, the next STREAK_CALLS are taken to have that class too, unless they are slower by SLOWER.
STEADY_CALLS, QUICK_S, STREAK_CALLS, SLOWER = 200, 0.001, 31, 1.5
FAILED, UNREAD = "failed", "unread"
_SHAPE = attrgetter("shape")


class Setup:
    """A model with its options. Every session of it is counted here."""

    def __init__(self, log: Log, description: dict[str, Any]) -> None:
        self._log, self.place = log, log.add(SETUP, **description)
        self.keeper = Keeper(log, description.get("sequences", []))
        self.seen: dict[Any, ShapeClass] = {}
        self._classes: dict[Any, ShapeClass] = {}
        self._replayable = bool(description)

    def class_of(self, names: Any, shapes: Any = ()) -> ShapeClass:
        """In the place of names, FAILED and UNREAD give the classes that are only counted."""
        sizes = tuple(tuple(n and round(STEPS * math.log2(n)) + 1 for n in own) for own in shapes)
        full = len(self._classes) >= MAX_CLASSES - 1 or not self._replayable
        if (key := (names, sizes)) not in self._classes and full and names != FAILED:
            key = (names := UNREAD, ())
        if key not in self._classes:
            known = names not in (FAILED, UNREAD)
            named = {name: list(map(int, shapes[i])) for i, name in enumerate(names * known)}
            facts = {"setup": self.place, "shapes": named if known else None}
            place = self._log.add(CLASS, **facts, failed=names == FAILED)
            self._classes[key] = ShapeClass(place, 0 if known else math.inf)
            self.keeper.classes.append(self._classes[key])
        return self._classes[key]


class Counter:
    def __init__(self, folder: Path, started_at: float) -> None:
        self.log = Log(folder)
        self.counters, self._started_at = self.log.counters, started_at
        # A signal handler can make a call while this is held.
        self._lock = threading.RLock()
        self._setups: dict[str, Setup] = {}
        # The session that was called last, and when another one last ended a call.
        self._last: Session | None = None
        self._other_at = -math.inf
        # The class of the last call, and how many calls in a row have had it.
        self._steady: tuple[ShapeClass | None, int] = (None, 0)

    def setup(self, description: dict[str, Any]) -> Setup:
        key = json.dumps({**description, "temporary": None}, sort_keys=True)
        with self._lock:
            if key not in self._setups and len(self._setups) >= MAX_SETUPS:
                key, description = "", {}
            if key not in self._setups:
                self._setups[key] = Setup(self.log, description)
            return self._setups[key]

    def _worked(self, start: float, end: float, before_s: float) -> None:
        """Time in which several calls run counts once. `before_s` was the count at `start`."""
        counters = self.counters
        added_s = max(end - max(start, counters[LAST_AT]), 0)
        counters[INSIDE] = max(counters[INSIDE] + added_s, before_s + end - start)
        counters[FIRST_AT], counters[LAST_AT] = (
            counters[FIRST_AT] or start,
            max(end, counters[LAST_AT]),
        )

    def loaded(self, setup: Setup, start: float, end: float, before_s: float) -> None:
        with self._lock:
            self._worked(start, end, before_s)
            self.counters[setup.place + LOADS] += 1
            self.counters[setup.place + LOAD_S] += end - start
            self.counters[RECORDER] += perf_counter() - end

    def called(
        self, session: Session, feed: Any, start: float, end: float, before_s: float
    ) -> None:
        """`feed` is None if the call failed."""
        seconds, counters, setup = end - start, self.counters, session.setup
        with self._lock:
            try:
                own = setup.seen[(*feed, *map(_SHAPE, feed.values()))]
            except (AttributeError, KeyError, TypeError):
                own = self._class_of(setup, feed)
            counters[own.place] = calls = counters[own.place] + 1
            counters[own.place + 1] += seconds
            calm = self._place_in_time(session, start, end, before_s)
            self._steady = own, self._steady[1] + 1 if calm and own is self._steady[0] else 0
            mean_s = counters[own.place + 1] / calls
            if self._steady[1] > STEADY_CALLS and mean_s < QUICK_S and feed is not None:
                session.place, session.limit_s = own.place, SLOWER * mean_s
                session.left, session.ended_at = STREAK_CALLS, end
            if calls >= own.due:
                allowed_s = TIME_SHARE * (end - self._started_at) / len(self._setups)
                setup.keeper.offer(own, feed, seconds, allowed_s)
            counters[RECORDER] += perf_counter() - end

    def _place_in_time(self, session: Session, start: float, end: float, before_s: float) -> bool:
        """Returns whether no other call was near this one."""
        counters, place, last_at = self.counters, session.setup.place, self.counters[LAST_AT]
        if session is not self._last:
            self._other_at = last_at if self._last and self._last.alive else -math.inf
            self._last = session
        crowded = start - self._other_at <= SPIN_S
        if session.fresh:
            session.fresh = False
            counters[place + FIRST_CALLS] += 1
            counters[place + FIRST_S] += end - start
        elif last_at:
            counters[place + BETWEEN] += max(start - last_at, 0)
            counters[place + CROWDED] += crowded
        counters[place + OVERLAPPED] += last_at > start
        self._worked(start, end, before_s)
        return not crowded and last_at <= start

    def count_bound(self, session: Session) -> None:
        with self._lock:
            self.counters[session.setup.place + BOUND] += 1

    def _class_of(self, setup: Setup, feed: Any) -> ShapeClass:
        try:
            names, shapes = tuple(feed), tuple(map(shape_of, feed.values()))
        except Exception:
            return setup.class_of(FAILED if feed is None else UNREAD)
        if (key := names + shapes) not in setup.seen:
            if len(setup.seen) >= MAX_SHAPES:
                setup.seen.clear()
            setup.seen[key] = setup.class_of(names, shapes)
            self.counters[setup.place + NEW] += 1
        return setup.seen[key]


class Session:
    def __init__(self, setup: Setup, fresh: bool) -> None:
        """It is `fresh` until its first call."""
        self.setup, self.fresh, self.alive = setup, fresh, True
        # For a streak: the calls left in it, its class, their limit, and when the last one ended.
        self.left, self.place, self.limit_s, self.ended_at = 0, 0, 0.0, 0.0
        self.between = setup.place + BETWEEN
