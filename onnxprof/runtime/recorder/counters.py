"""Counts and times a process's session loads and inference calls, with little overhead."""

from __future__ import annotations

import json
import math
import threading
from operator import attrgetter
from pathlib import Path
from time import perf_counter
from typing import Any

from .effects import EFFECTS
from .held_inputs import HeldInputs
from .input_store import TIME_SHARE, ShapeClass, keeper_for
from .log import CLASS, MAX_CLASSES, MAX_CONFIGS, PROCESS, SESSION, Log
from .values import checksum, shape_of

INSIDE, RECORDER, FIRST_AT, LAST_AT, CHECKSUM = range(len(PROCESS))
LOADS, LOAD_S, FIRST_CALLS, FIRST_S, NEW, OVERLAPPED, CROWDED, BOUND, BETWEEN = range(len(SESSION))
# Sizes fall into this many classes for each doubling.
STEPS = 4
# This many exact shapes are remembered for each config, and then they are forgotten.
MAX_SHAPES = 1024
# After a call, a session's idle threads keep their cores for at least this long.
SPIN_S = 0.02
# Reading a call's shapes takes microseconds. So after STEADY_CALLS quick calls with one class of
# shapes, the next STREAK_CALLS are taken to have that class too, unless they are slower by SLOWER.
STEADY_CALLS, QUICK_S, STREAK_CALLS, SLOWER = 200, 0.001, 31, 1.5
FAILED, UNREAD = "failed", "unread"
_SHAPE = attrgetter("shape")


class SessionCounters:
    """The counters shared by all sessions that have the same model and options."""

    def __init__(self, log: Log, config: dict[str, Any]) -> None:
        self._log, self.place = log, log.add(SESSION, **config)
        self.keeper = keeper_for(log, config.get("sequences", []))
        self.held = HeldInputs(log, self.place)
        self.seen: dict[Any, ShapeClass] = {}
        self._classes: dict[Any, ShapeClass] = {}
        self._replayable = bool(config)
        self._asked: set[tuple[str, ...]] = set()

    def note_asked(self, session: Any, names: tuple[str, ...]) -> None:
        """Log which model outputs a call left out of its requested `names` (empty means all)."""
        if names not in self._asked and () not in self._asked:
            self._asked.add(names)
            outputs = session.get_outputs() if names else []
            unread = [output.name for output in outputs if output.name not in names]
            self._log.add((), config=self.place, unread=unread)

    def class_of(self, names: Any, shapes: Any = ()) -> ShapeClass:
        """Return the `ShapeClass` that groups calls with roughly these input shapes.

        `names` holds the input names. It is instead the constant FAILED for a call that failed, or
        UNREAD if the shapes are unknown.
        """
        sizes = tuple(
            tuple(n and round(STEPS * math.log2(n)) + 1 for n in shape) for shape in shapes
        )
        full = len(self._classes) >= MAX_CLASSES - 1 or not self._replayable
        if (key := (names, sizes)) not in self._classes and full and names != FAILED:
            key = (names := UNREAD, ())
        if key not in self._classes:
            known = names not in (FAILED, UNREAD)
            named = {name: list(map(int, shapes[i])) for i, name in enumerate(names * known)}
            facts = {"config": self.place, "shapes": named if known else None}
            place = self._log.add(CLASS, **facts, failed=names == FAILED)
            self._classes[key] = ShapeClass(place, 0 if known else math.inf)
            self.keeper.classes.append(self._classes[key])
        return self._classes[key]


class Counter:
    def __init__(self, folder: Path, started_at: float) -> None:
        self.log = Log(folder)
        self.counters, self._started_at = self.log.counters, started_at
        self._checksums = (folder / EFFECTS).exists()
        # A signal handler can make a call while this is held.
        self._lock = threading.RLock()
        self._by_config: dict[str, SessionCounters] = {}
        # The session that was called last, and when another one last ended a call.
        self._last: Session | None = None
        self._other_at = -math.inf
        # The class of the last call, and how many calls in a row have had it.
        self._steady: tuple[ShapeClass | None, int] = (None, 0)

    def counters_for(self, config: dict[str, Any]) -> SessionCounters:
        key = json.dumps({**config, "temporary": None, "opened_at": None}, sort_keys=True)
        with self._lock:
            if key not in self._by_config and len(self._by_config) >= MAX_CONFIGS:
                key, config = "", {}
            if key not in self._by_config:
                self._by_config[key] = SessionCounters(self.log, config)
            return self._by_config[key]

    def _worked(self, start: float, end: float, before_s: float) -> None:
        """Add the interval from `start` to `end` to the total seconds spent inside onnxruntime.

        Time that overlaps another thread's interval counts once. `before_s` was the total at
        `start`.
        """
        counters = self.counters
        added_s = max(end - max(start, counters[LAST_AT]), 0)
        counters[INSIDE] = max(counters[INSIDE] + added_s, before_s + end - start)
        counters[FIRST_AT] = counters[FIRST_AT] or start
        counters[LAST_AT] = max(end, counters[LAST_AT])

    def loaded(self, stats: SessionCounters, start: float, end: float, before_s: float) -> None:
        with self._lock:
            self._worked(start, end, before_s)
            self.counters[stats.place + LOADS] += 1
            self.counters[stats.place + LOAD_S] += end - start
            self.counters[RECORDER] += perf_counter() - end

    def called(
        self, session: Session, feed: Any, start: float, end: float, before_s: float
    ) -> None:
        """Count an inference call and its time, and save its inputs if they are due to be sampled.

        `feed` is None if the call failed. `before_s` is the total time spent in onnxruntime at
        `start`.
        """
        seconds, counters, stats = end - start, self.counters, session.stats
        with self._lock:
            try:
                shape_class = stats.seen[(*feed, *map(_SHAPE, feed.values()))]
            except (AttributeError, KeyError, TypeError):
                shape_class = self._class_of(stats, feed)
            counters[shape_class.place] = calls = counters[shape_class.place] + 1
            counters[shape_class.place + 1] += seconds
            ran_alone = self._place_in_time(session, start, end, before_s)
            in_a_row = self._steady[1] + 1 if ran_alone and shape_class is self._steady[0] else 0
            self._steady = shape_class, in_a_row
            mean_s = counters[shape_class.place + 1] / calls
            steady = in_a_row > STEADY_CALLS and not stats.keeper.wants_all
            if self._checksums:
                # A sum does not depend on the order of the calls, nor on which process makes them.
                counters[CHECKSUM] = (counters[CHECKSUM] + checksum(feed)) % 2**32
            elif steady and mean_s < QUICK_S and feed is not None:
                session.place, session.limit_s = shape_class.place, SLOWER * mean_s
                session.left, session.ended_at = STREAK_CALLS, end
            stats.held.calls += 1
            if stats.held.calls >= stats.held.due and feed is not None:
                stats.held.note(feed, seconds)
            if calls >= shape_class.due:
                allowed_s = TIME_SHARE * (end - self._started_at) / len(self._by_config)
                stats.keeper.offer(shape_class, feed, seconds, allowed_s)
            counters[RECORDER] += perf_counter() - end

    def _place_in_time(self, session: Session, start: float, end: float, before_s: float) -> bool:
        """Update the counters of idle time between calls and of overlapping calls, for one call.

        Return whether the call ran alone: it overlapped no other, and did not closely follow a call
        of another session.
        """
        counters, place, last_at = self.counters, session.stats.place, self.counters[LAST_AT]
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

    def is_due(self, session: Session, feed: Any) -> bool:
        """Return whether the next call is one whose inputs may be saved to disk as a sample."""
        with self._lock:
            shape_class = self._class_of(session.stats, feed)
            return self.counters[shape_class.place] + 1 >= shape_class.due

    def count_bound(self, session: Session) -> None:
        with self._lock:
            self.counters[session.stats.place + BOUND] += 1

    def _class_of(self, stats: SessionCounters, feed: Any) -> ShapeClass:
        try:
            names, shapes = tuple(feed), tuple(map(shape_of, feed.values()))
        except Exception:
            return stats.class_of(FAILED if feed is None else UNREAD)
        if (key := names + shapes) not in stats.seen:
            if len(stats.seen) >= MAX_SHAPES:
                stats.seen.clear()
            stats.seen[key] = stats.class_of(names, shapes)
            self.counters[stats.place + NEW] += 1
        return stats.seen[key]


class Session:
    """The recorder's state for one live session, which is `fresh` until its first call."""

    def __init__(self, stats: SessionCounters, fresh: bool) -> None:
        self.stats, self.fresh, self.alive = stats, fresh, True
        # For a streak: the calls left in it, its class, their limit, and when the last one ended.
        self.left, self.place, self.limit_s, self.ended_at = 0, 0, 0.0, 0.0
        self.between = stats.place + BETWEEN
        # The names of the outputs that its last call asked for.
        self.asked: Any = None
