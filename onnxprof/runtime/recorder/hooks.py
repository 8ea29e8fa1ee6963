"""Patches onnxruntime's Python classes to record calls. A recording error never stops a call."""

from __future__ import annotations

import functools
import inspect
import os
import threading
import weakref
from _thread import get_ident
from pathlib import Path
from time import perf_counter
from typing import Any, Callable, Iterable
from weakref import WeakKeyDictionary

from .counters import INSIDE, LAST_AT, Counter, Session
from .log import PROCESS
from .session_description import describe
from .stack_sampler import CALL, LOAD, StackSampler
from .startup import FAULT, leave_mark
from .values import Pointer, addresses, apart_from

# These methods put things into the options that a replay cannot have.
_UNREPLAYED = (
    "add_initializer add_external_initializers add_external_initializers_from_files_in_memory"
).split()
_FREE_DIMENSIONS = [f"add_free_dimension_override_by_{key}" for key in ("name", "denotation")]
ADOPTED = "config entries that were set before the recording began"
# This config entry does what the argument `disabled_optimizers` does.
_DISABLED = "optimization.disable_specified_optimizers"
_ON_THE_HOST = {"CPUExecutionProvider", "AzureExecutionProvider"}


class Hooks:
    """Wraps the session methods of the onnxruntime module `runtime`, to record loads and calls."""

    def __init__(
        self, runtime: Any, folder: str, started_at: float, sampler: StackSampler | None
    ) -> None:
        self._runtime, self._folder, self._started_at = runtime, Path(folder), started_at
        self._undo: list[tuple[Any, str, Any]] = []
        # By the id of the program's session, since a subclass need not be hashable.
        self._configs: dict[int, dict[str, Any]] = {}
        self._extras: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
        self._bound: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
        # The addresses and sizes of the buffers to which each binding's outputs go.
        self._written: WeakKeyDictionary[Any, dict[str, range]] = WeakKeyDictionary()
        self._on, self._faulted, self._sampler = True, False, sampler
        if sampler:
            sampler.work_in = self._work_in
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forget all counters and locks, as a forked child must, since it needs its own."""
        self._counter: Any = None
        # A stand-in until there is a session, so that a program without one writes no files.
        self._counters: Any = [0.0] * len(PROCESS)
        self._opening = threading.RLock()
        self._sessions: dict[int, Session] = {}
        # The id of the session that each thread called last.
        self._called: dict[int, int] = {}

    def remove(self) -> None:
        self._on = False
        if self._sampler:
            self._sampler.stop()
        for owner, name, original in self._undo:
            setattr(owner, name, original)
        self.start_afresh()

    def _work_in(self, name: str, thread: int) -> tuple[str, Any] | None:
        """Tell the stack sampler what a thread is doing inside the recorder's function `name`.

        Return (LOAD, "") for a model load, (CALL, session id) for an inference call, or else None.
        """
        if name == "load":
            return LOAD, ""
        if name not in ("run", "call"):
            return None
        tracked = self._sessions.get(self._called.get(thread, 0))
        return CALL, (self._counter.log.name, tracked.stats.place) if tracked else ""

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
            if self._sampler:
                self._sampler.start()
            self._counters, key = self._counter.counters, id(session)
            self._sessions[key] = Session(self._counter.counters_for(self._configs[key]), fresh)
            return self._sessions[key]

    def _wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        defining = next((base for base in owner.__mro__ if name in vars(base)), None)
        if defining:
            original = getattr(defining, name)
            self._undo.append((defining, name, vars(defining)[name]))
            setattr(defining, name, functools.wraps(original)(make(original)))

    def _after(self, owner: Any, name: str, note: Callable[..., None]) -> None:
        """Wrap a method so that `note` is called with the same arguments after it returns."""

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
        for name, feed_of, outputs_of in (
            ("run_with_ort_values", _ort_values, None),
            ("run_with_ortvaluevector", _vector, _fetches),
            ("run_with_iobinding", self._bound_feed, self._bound_outputs),
        ):
            self._wrap(session, name, functools.partial(self._calling, feed_of, outputs_of))
        self._wrap(session, "run", self._running)
        self._wrap(session, "run_async", self._calling_async)
        self._wrap_bindings(self._runtime.IOBinding)
        self._wrap_options(self._runtime.C.SessionOptions)

    def _wrap_bindings(self, binding: Any) -> None:
        def by_value(instance: Any, name: str, value: Any = None, **named: Any) -> None:
            self._bound.setdefault(instance, {})[name] = next(iter(named.values()), value)

        def by_address(
            instance: Any,
            name: str,
            device_type: str,
            device_id: int,
            element_type: Any,
            shape: Any,
            buffer_ptr: int,
        ) -> None:
            pointer = Pointer(tuple(shape), element_type, buffer_ptr, device_type == "cpu")
            by_value(instance, name, pointer)

        def output_by_value(instance: Any, name: str, ortvalue: Any) -> None:
            self._written.setdefault(instance, {})[name] = addresses(ortvalue)

        def output_by_address(
            instance: Any,
            name: str,
            device_type: str = "cpu",
            device_id: int = 0,
            element_type: Any = None,
            shape: Any = None,
            buffer_ptr: int | None = None,
        ) -> None:
            pointer = buffer_ptr and Pointer(tuple(shape), element_type, buffer_ptr, False)
            self._written.setdefault(instance, {})[name] = addresses(pointer)

        self._after(binding, "bind_ortvalue_output", output_by_value)
        self._after(binding, "bind_output", output_by_address)
        self._after(binding, "bind_cpu_input", by_value)
        self._after(binding, "bind_ortvalue_input", by_value)
        self._after(binding, "bind_input", by_address)
        self._after(binding, "clear_binding_inputs", lambda key: self._bound.get(key, {}).clear())

    def _wrap_options(self, options: Any) -> None:
        def add(instance: Any, kind: str, key: str, value: Any = "") -> None:
            self._extras.setdefault(instance, {}).setdefault(kind, {})[key] = value

        def library(instance: Any, path: str) -> None:
            add(instance, "custom_ops", str(Path(path).absolute()))

        def plugin(instance: Any, devices: Any, given: Any) -> None:
            add(instance, "plugins", getattr(devices[0], "ep_name", devices), dict(given))

        def dimension(method: str, instance: Any, name: str, size: int) -> None:
            add(instance, "entries", f"{method}({name})", str(size))

        for name in ("add_provider_for_devices", "add_provider"):
            self._after(options, name, plugin)
        for name in _FREE_DIMENSIONS:
            self._after(options, name, functools.partial(dimension, name))
        self._after(options, "add_session_config_entry", lambda o, k, v: add(o, "entries", k, v))
        self._after(options, "register_custom_ops_library", library)
        for name in _UNREPLAYED:
            self._after(options, name, lambda o, *_, name=name: add(o, "unreplayed", name))

    def _bound_feed(self, session: Any, iobinding: Any, *_: Any, **__: Any) -> Any:
        feed = self._bound.get(iobinding)
        if feed and not _ON_THE_HOST.issuperset(session.get_providers()):
            unread = {k: v._replace(readable=False) for k, v in feed.items() if type(v) is Pointer}
            return {**feed, **unread}
        return feed

    def _bound_outputs(self, iobinding: Any, *_: Any, **__: Any) -> Iterable[range]:
        return self._written.get(iobinding, {}).values()

    def _forget(self, key: int) -> None:
        self._configs.pop(key, None)
        if tracked := self._sessions.pop(key, None):
            tracked.alive = False

    def _describe(
        self, session: Any, asked: Any, disabled: Any = (), adopted: bool = False
    ) -> None:
        # While a session opens, newer runtimes put a copy in the place of the program's options.
        options = getattr(session, "_sess_options_initial", session._sess_options)
        options = getattr(session, "_swapped", [options])[-1]
        unknown = {"unreplayed": {ADOPTED: ""}} if adopted else {}
        added = {} if options is None else self._extras.get(options, unknown)
        added = {kind: dict(values) for kind, values in added.items()}
        if disabled:
            entries = added.setdefault("entries", {})
            entries[_DISABLED] = ";".join(filter(None, [entries.get(_DISABLED), *sorted(disabled)]))
        defaults = self._runtime.C.SessionOptions()
        if id(session) not in self._configs:
            weakref.finalize(session, self._forget, id(session)).atexit = False
        # The program may have changed its options since it opened an adopted session.
        options = session._sess_options if adopted else options
        config = describe(session, options, self._folder, asked, added, defaults)
        self._configs[id(session)] = config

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
                if id(session) in self._configs and asked[0] is session._fallback_providers:
                    asked = self._configs[id(session)]["asked"], None
                if self._on:
                    self._describe(session, asked, kwargs.get("disabled_optimizers"))
                    stats = self._track(session, fresh=True).stats
                    self._counter.loaded(stats, start, end, before_s)
            except Exception as error:
                self._fault(error)
            return result

        return load

    def _count(
        self, session: Any, feed: Any, bound: bool, *times: float, asked: Any = None
    ) -> None:
        """Record one inference call. `feed` is its inputs, or a function that returns them.

        `times` is `start`, `end` and `before_s` of `Counter.called`. `asked` has the requested
        output names, or None for all.
        """
        try:
            if not (tracked := self._sessions.get(id(session))):
                if not self._on:
                    return
                # It was opened before the recording began, or before a fork.
                if id(session) not in self._configs:
                    self._describe(session, (None, None), adopted=True)
                    relative = not Path(os.fsdecode(session._model_path or "/")).is_absolute()
                    self._configs[id(session)]["relative"] = relative
                tracked = self._track(session, fresh=False)
            tracked.asked = asked[:] if asked.__class__ in (list, tuple) else None
            tracked.stats.note_asked(session, tuple(tracked.asked or ()))
            self._counter.called(tracked, feed() if callable(feed) else feed, *times)
            if bound:
                self._counter.count_bound(tracked)
        except Exception as error:
            self._fault(error)

    def _running(self, original: Any) -> Any:
        """Wrap `session.run` to count and time its calls, with a fast path for repeated calls."""

        def run(session: Any, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
            counters, self._called[get_ident()] = self._counters, id(session)
            before_s, start = counters[INSIDE], perf_counter()
            try:
                result = original(session, output_names, input_feed, run_options)
            except BaseException:
                self._count(session, None, False, start, perf_counter(), before_s)
                raise
            end, tracked = perf_counter(), self._sessions.get(id(session))
            seconds = end - start
            if (
                tracked
                and tracked.left
                and seconds < tracked.limit_s
                and counters[LAST_AT] == tracked.ended_at < start
                and output_names.__class__ is tracked.asked.__class__
                and output_names == tracked.asked
            ):
                tracked.left -= 1
                counters[tracked.place] += 1
                counters[tracked.place + 1] += seconds
                counters[INSIDE] += seconds
                counters[tracked.between] += start - tracked.ended_at
                counters[LAST_AT] = tracked.ended_at = end
            else:
                self._count(session, input_feed, False, start, end, before_s, asked=output_names)
            return result

        return run

    def _calling(self, feed_of: Callable[..., Any], outputs_of: Any, original: Any) -> Any:
        """Wrap a method such as `run_with_iobinding` to count and time its calls.

        `feed_of` and `outputs_of` get the inputs and the output buffers from a call's arguments.
        """
        bound = outputs_of is not None

        def call(session: Any, *args: Any, **kwargs: Any) -> Any:
            self._called[get_ident()] = id(session)
            feed: Any = functools.partial(feed_of, session, *args, **kwargs)
            try:
                if bound and (outputs := list(filter(None, outputs_of(*args, **kwargs)))):
                    tracked, feed = self._sessions.get(id(session)), feed()
                    if feed and (not tracked or self._counter.is_due(tracked, feed)):
                        feed = apart_from(feed, outputs)
            except Exception as error:
                self._fault(error)
            before_s, start = self._counters[INSIDE], perf_counter()
            try:
                result = original(session, *args, **kwargs)
            except BaseException:
                self._count(session, None, bound, start, perf_counter(), before_s)
                raise
            self._count(session, feed, bound, start, perf_counter(), before_s)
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


# These two take the arguments of one of a session's methods, and return its inputs by name.
def _ort_values(
    session: Any, output_names: Any, input_dict_ort_values: Any, *_: Any, **__: Any
) -> Any:
    return input_dict_ort_values


def _vector(session: Any, run_options: Any, feed_names: Any, feeds: Any, *_: Any, **__: Any) -> Any:
    return {name: feeds[index] for index, name in enumerate(feed_names)}


def _fetches(*args: Any, **kwargs: Any) -> list[range]:
    """Return the output buffers among the arguments of `run_with_ortvaluevector`."""
    fetches = kwargs["fetches"] if "fetches" in kwargs else args[4]
    return [addresses(fetches[index]) for index in range(len(fetches))]


def install(runtime: Any, folder: str, started_at: float, sampler: StackSampler | None) -> Hooks:
    hooks = Hooks(runtime, folder, started_at, sampler)
    hooks.wrap_all()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=hooks.start_afresh)
    return hooks
