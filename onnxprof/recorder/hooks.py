"""Wraps the runtime's Python classes. Whatever fails in here, the program's own call is made."""

from __future__ import annotations

import functools
import inspect
import os
import threading
import weakref
from pathlib import Path
from time import perf_counter
from typing import Any, Callable
from weakref import WeakKeyDictionary

from .counting import INSIDE, LAST_AT, Counter, Session
from .describing import describe
from .log import PROCESS
from .startup import FAULT, leave_mark
from .values import Pointer

# These methods put things into the options that a replay cannot have.
_UNREPLAYED = (
    "add_initializer add_external_initializers add_external_initializers_from_files_in_memory "
    "add_free_dimension_override_by_name add_free_dimension_override_by_denotation"
).split()
_ADOPTED = "config entries that were set before the recording began"


class Hooks:
    def __init__(self, runtime: Any, folder: str, started_at: float) -> None:
        """`runtime` is the module that defines InferenceSession."""
        self._runtime, self._folder, self._started_at = runtime, Path(folder), started_at
        self._undo: list[tuple[Any, str, Any]] = []
        # By the id of the program's session, since a subclass need not be hashable.
        self._descriptions: dict[int, dict[str, Any]] = {}
        self._extras: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
        self._bound: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
        self._on, self._faulted = True, False
        self.start_afresh()

    def start_afresh(self) -> None:
        """A forked child needs files and locks of its own."""
        self._counter: Any = None
        # A stand-in until there is a session, so that a program without one writes no files.
        self._counters: Any = [0.0] * len(PROCESS)
        self._opening = threading.RLock()
        self._sessions: dict[int, Session] = {}

    def remove(self) -> None:
        self._on = False
        for owner, name, original in self._undo:
            setattr(owner, name, original)
        self.start_afresh()

    def _fault(self, error: Exception) -> None:
        if not self._faulted:
            self._faulted = True
            leave_mark(str(self._folder), FAULT, ascii(error))

    def _track(self, session: Any, fresh: bool) -> Session:
        with self._opening:
            try:
                self._counter = self._counter or Counter(self._folder, self._started_at)
            except Exception:
                self._on = False
                raise
            self._counters, key = self._counter.counters, id(session)
            self._sessions[key] = Session(
                self._counter.setup(self._descriptions[id(session)]), fresh
            )
            return self._sessions[key]

    def _wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        defining = next((each for each in owner.__mro__ if name in vars(each)), None)
        if defining:
            original = getattr(defining, name)
            self._undo.append((defining, name, vars(defining)[name]))
            setattr(defining, name, functools.wraps(original)(make(original)))

    def _after(self, owner: Any, name: str, note: Callable[..., None]) -> None:
        """`note` gets the method's arguments once it has returned."""

        def make(original: Any) -> Any:
            def method(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                try:
                    note(*args, **kwargs)
                except Exception as error:
                    self._fault(error)
                return result

            return method

        self._wrap(owner, name, make)

    def wrap_all(self) -> None:
        session = self._runtime.InferenceSession
        for name in ("__init__", "set_providers"):
            self._wrap(session, name, self._loading)
        for name, feed_of, bound in (
            ("run_with_ort_values", _ort_values, False),
            ("run_with_ortvaluevector", _vector, True),
            ("run_with_iobinding", self._bound_feed, True),
        ):
            self._wrap(session, name, functools.partial(self._calling, feed_of, bound))
        self._wrap(session, "run", self._running)
        self._wrap(session, "run_async", self._calling_async)
        self._wrap_bindings(self._runtime.IOBinding)
        self._wrap_options(self._runtime.C.SessionOptions)

    def _wrap_bindings(self, binding: Any) -> None:
        def by_value(own: Any, name: str, value: Any = None, **named: Any) -> None:
            self._bound.setdefault(own, {})[name] = next(iter(named.values()), value)

        def by_address(
            own: Any,
            name: str,
            device_type: str,
            device_id: int,
            element_type: Any,
            shape: Any,
            buffer_ptr: int,
        ) -> None:
            by_value(
                own, name, Pointer(tuple(shape), element_type, buffer_ptr, device_type == "cpu")
            )

        self._after(binding, "bind_cpu_input", by_value)
        self._after(binding, "bind_ortvalue_input", by_value)
        self._after(binding, "bind_input", by_address)
        self._after(binding, "clear_binding_inputs", lambda own: self._bound.get(own, {}).clear())

    def _wrap_options(self, options: Any) -> None:
        def add(own: Any, kind: str, key: str, value: str = "") -> None:
            self._extras.setdefault(own, {}).setdefault(kind, {})[key] = value

        def library(own: Any, path: str) -> None:
            add(own, "custom_ops", str(Path(path).absolute()))

        self._after(options, "add_session_config_entry", lambda o, k, v: add(o, "entries", k, v))
        self._after(options, "register_custom_ops_library", library)
        for name in _UNREPLAYED:
            self._after(options, name, lambda own, *_, name=name: add(own, "unreplayed", name))

    def _bound_feed(self, session: Any, iobinding: Any, *_: Any, **__: Any) -> Any:
        feed = self._bound.get(iobinding)
        if feed and len(self._descriptions[id(session)]["providers"]) > 1:
            unread = {k: v._replace(readable=False) for k, v in feed.items() if type(v) is Pointer}
            return {**feed, **unread}
        return feed

    def _forget(self, key: int) -> None:
        self._descriptions.pop(key, None)
        if own := self._sessions.pop(key, None):
            own.alive = False

    def _describe(self, session: Any, asked: Any, extras: dict[str, Any]) -> None:
        options = session._sess_options
        own = {} if options is None else self._extras.get(options, extras)
        own = {kind: dict(values) for kind, values in own.items()}
        defaults = self._runtime.C.SessionOptions()
        if id(session) not in self._descriptions:
            weakref.finalize(session, self._forget, id(session)).atexit = False
        self._descriptions[id(session)] = describe(session, self._folder, asked, own, defaults)

    def _loading(self, original: Any) -> Any:
        signature = inspect.signature(original)

        def load(session: Any, *args: Any, **kwargs: Any) -> Any:
            before_s, start = self._counters[INSIDE], perf_counter()
            result = original(session, *args, **kwargs)
            end = perf_counter()
            try:
                given = signature.bind(session, *args, **kwargs).arguments
                asked = given.get("providers"), given.get("provider_options")
                # After a failed call, the runtime itself moves the session to another provider.
                if id(session) in self._descriptions and asked[0] is session._fallback_providers:
                    asked = self._descriptions[id(session)]["asked"], None
                if self._on:
                    self._describe(session, asked, {})
                    setup = self._track(session, fresh=True).setup
                    self._counter.loaded(setup, start, end, before_s)
            except Exception as error:
                self._fault(error)
            return result

        return load

    def _count(self, session: Any, feed: Any, bound: bool, *times: float) -> None:
        """`feed` may be a function that returns it. `times` are as for `Counter.called`."""
        try:
            if not (own := self._sessions.get(id(session))):
                if not self._on:
                    return
                # It was opened before the recording began, or before a fork.
                if id(session) not in self._descriptions:
                    self._describe(session, (None, None), {"unreplayed": {_ADOPTED: ""}})
                    relative = not Path(os.fsdecode(session._model_path or "/")).is_absolute()
                    self._descriptions[id(session)]["relative"] = relative
                own = self._track(session, fresh=False)
            self._counter.called(own, feed() if callable(feed) else feed, *times)
            if bound:
                self._counter.count_bound(own)
        except Exception as error:
            self._fault(error)

    def _running(self, original: Any) -> Any:
        """The model has just pushed this code out of the caches, so every step in it is slow."""

        def run(session: Any, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
            counters = self._counters
            before_s, start = counters[INSIDE], perf_counter()
            try:
                result = original(session, output_names, input_feed, run_options)
            except BaseException:
                self._count(session, None, False, start, perf_counter(), before_s)
                raise
            end, own = perf_counter(), self._sessions.get(id(session))
            seconds = end - start
            if (
                own
                and own.left
                and seconds < own.limit_s
                and counters[LAST_AT] == own.ended_at < start
            ):
                own.left -= 1
                counters[own.place] += 1
                counters[own.place + 1] += seconds
                counters[INSIDE] += seconds
                counters[own.between] += start - own.ended_at
                counters[LAST_AT] = own.ended_at = end
            else:
                self._count(session, input_feed, False, start, end, before_s)
            return result

        return run

    def _calling(self, feed_of: Callable[..., Any], bound: bool, original: Any) -> Any:
        def call(session: Any, *args: Any, **kwargs: Any) -> Any:
            before_s, start = self._counters[INSIDE], perf_counter()
            try:
                result = original(session, *args, **kwargs)
            except BaseException:
                self._count(session, None, bound, start, perf_counter(), before_s)
                raise
            end, feed = perf_counter(), functools.partial(feed_of, session, *args, **kwargs)
            self._count(session, feed, bound, start, end, before_s)
            return result

        return call

    def _calling_async(self, original: Any) -> Any:
        def call(
            session: Any, output_names: Any, input_feed: Any, callback: Any, *args: Any, **kw: Any
        ) -> Any:
            before_s, start = self._counters[INSIDE], perf_counter()

            def done(outputs: Any, user_data: Any, error: str) -> Any:
                feed = None if error else input_feed
                self._count(session, feed, False, start, perf_counter(), before_s)
                return callback(outputs, user_data, error)

            return original(session, output_names, input_feed, done, *args, **kw)

        return call


# Each of these takes the arguments of one of a session's methods, and returns its inputs by name.
def _ort_values(
    session: Any, output_names: Any, input_dict_ort_values: Any, *_: Any, **__: Any
) -> Any:
    return input_dict_ort_values


def _vector(session: Any, run_options: Any, feed_names: Any, feeds: Any, *_: Any, **__: Any) -> Any:
    return {name: feeds[index] for index, name in enumerate(feed_names)}


def install(runtime: Any, folder: str, started_at: float) -> Hooks:
    hooks = Hooks(runtime, folder, started_at)
    hooks.wrap_all()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=hooks.start_afresh)
    return hooks
