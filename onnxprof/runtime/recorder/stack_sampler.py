"""Notes the program's Python stacks many times a second, from a thread of its own.

Each line of its file is a Python literal: the stacks that are new, the seconds that each stack has
had since the last line, and the standard library's folder. This module is imported as the program
starts, so it imports only what is built in.
"""

from __future__ import annotations

import _thread
import atexit
import gc
import os
import sys
import time
from _operator import attrgetter
from itertools import accumulate, repeat, takewhile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

# A file with this name in the recorder's folder turns the sampling on.
SAMPLE = "sample"
# It is not a round number, which avoids aliasing with the program's own loops.
INTERVAL_S = 0.0097
# Once there are this many samples, shares are known well, and the interval grows up to the longest.
SAMPLES, LONGEST_S = 200, 0.047
# The file is written this often at first, and later after this share of the time so far.
WRITE_S, WRITE_SHARE = 0.25, 0.02
MAX_STACKS, MAX_DEPTH = 20_000, 200
# A thread keeps the interpreter for 5 ms after another has asked for it. By then a short function
# has ended, so while the program has one thread, that wait is cut to this.
SWITCH_S = 0.00005
# A thread that used less than this share of a core is waiting.
WORKING = 0.1
# Every program that uses the runtime imports these.
NEEDED = ("onnxruntime", "numpy")
IMPORT, COMPILE, CALL, LOAD = "import", "compile", "call", "load"
IMPORTING = (IMPORT, COMPILE)
# The program may replace these later, as mocks and libraries for green threads do.
_sleep, _clock, _start, _open = time.sleep, time.perf_counter, _thread.start_new_thread, open
_PLACE = attrgetter("f_code", "f_lineno", "f_globals", "f_lasti")
# From Python 3.11, every function starts with this instruction, and a generator resumes with it.
_RESUME = (lambda: 0).__code__.co_code[0] if sys.version_info >= (3, 11) else None
_RECORDER, _STANDARD = os.path.dirname(__file__), os.path.dirname(os.__file__)


class StackSampler:
    def __init__(self, folder: str) -> None:
        self._folder, self._pid, self._on, self._paused_gc = folder, 0, False, False
        # For a function of the recorder's and its thread: the kind of work, and what that is for.
        self.work_in: Callable[[str, int], tuple[str, Any] | None] = lambda *_: None
        self._usual_switch_s = self._switch_s = sys.getswitchinterval()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._restore)

    def _restore(self) -> None:
        """Undo the sampler's changes to Python's thread switch interval and garbage collector."""
        self._set_switch(self._usual_switch_s)
        if self._paused_gc:
            self._paused_gc = False
            gc.enable()

    def start(self) -> None:
        """Start the sampling thread unless it runs already. A forked child must call this again."""
        if self._pid != os.getpid():
            self._pid, self._on, self._lock = os.getpid(), True, _thread.allocate_lock()
            self._numbers: dict[Any, int] = {}
            self._new: list[Any] = []
            self._seconds: dict[int, float] = {}
            self._progress: dict[int, Any] = {}
            self._file = f"{self._pid}-{os.urandom(4).hex()}.stacks"
            self._main = _thread.get_ident()
            atexit.register(self.stop)
            _start(self._run, ())

    def stop(self) -> None:
        if self._on and self._pid == os.getpid():
            with self._lock:
                self._on = False
                self._restore()
                self._write()

    def _set_switch(self, seconds: float) -> None:
        """Set Python's thread switch interval, unless the program has set one itself."""
        if sys.getswitchinterval() == self._switch_s != seconds:
            sys.setswitchinterval(seconds)
            self._switch_s = sys.getswitchinterval()

    def _run(self) -> None:
        try:
            # Signals must go on reaching the threads that the program expects them in.
            signals = __import__("_signal")
            if hasattr(signals, "pthread_sigmask"):
                signals.pthread_sigmask(signals.SIG_BLOCK, signals.valid_signals())
            started = last = written = _clock()
            interval_s = INTERVAL_S
            while self._on:
                _sleep(interval_s)
                # A collection would run the program's finalisers on this thread. So no container
                # may be made while the collector is on, and `with` would make one.
                self._lock.acquire()
                try:
                    if not self._on:
                        return
                    self._paused_gc = gc.isenabled()
                    gc.disable()
                    alone = self._sample((now := _clock()) - last)
                    if (last := now) - written > max(WRITE_S, WRITE_SHARE * (now - started)):
                        self._write()
                        written = now
                    interval_s = min(max(INTERVAL_S, (now - started) / SAMPLES), LONGEST_S)
                    self._restore()
                    if alone and self._on:
                        self._set_switch(SWITCH_S)
                finally:
                    self._lock.release()
        except Exception:
            self._on = False
            self._restore()

    def _sample(self, seconds: float) -> bool:
        """Take one sample of the busy threads' stacks, and credit each with a share of `seconds`.

        Return whether the program has only one thread.
        """
        frames = _places()
        threads = self._working(frames, seconds) if len(frames) > 1 else list(frames)
        for thread in threads:
            stack = self._stack(thread, frames[thread])
            if stack not in self._numbers and len(self._numbers) >= MAX_STACKS:
                stack = ((), *stack[1:])
            if stack not in self._numbers:
                self._numbers[stack] = len(self._numbers)
                self._new.append(stack)
            number = self._numbers[stack]
            self._seconds[number] = self._seconds.get(number, 0) + seconds / len(threads)
        return len(frames) == 1

    def _working(self, frames: dict[int, Any], seconds: float) -> list[int]:
        """Return the threads that worked since the last sample, or else the main thread."""
        before, now = self._progress, _progress(frames)
        self._progress = now
        least = WORKING * seconds
        working = [ident for ident, at in now.items() if abs(at - before.get(ident, at)) > least]
        return working or [self._main if self._main in frames else min(frames)]

    def _stack(self, thread: int, frames: list[Any]) -> Any:
        """Return a thread's (stack, activity, subject), with the stack's outermost frame first.

        The activity is an import, a model load, an inference call or "". The subject is the package
        being imported or the session being called.
        """
        places: list[Any] = []
        imported, package, installed = -1, "", False
        # A thread only lets the sampler run at a few points, and a function's start is one. The
        # time until then was spent in the caller, for example on an operator of a large array.
        code, _, _, offset = frames[0]
        has_just_begun = offset < 0 or code.co_code[offset] == _RESUME
        frames = frames[has_just_begun:] or frames
        is_compiling = any(code.co_name == "source_to_code" for code, *_ in frames[:2])
        for code, line, names, _ in reversed(frames):
            if code.co_filename.startswith("<frozen importlib"):
                # The user's own modules stay in the stack, so that it ends at the import's line.
                imported = imported if installed else len(places)
            elif code.co_filename.startswith(_RECORDER):
                if work := self.work_in(code.co_name, thread):
                    return tuple(places[:MAX_DEPTH]), *work
            else:
                if imported >= 0 and code.co_name == "<module>":
                    # The first installed package counts, unless it imports one that all must.
                    inner = str(names.get("__name__")).partition(".")[0]
                    package = inner if not installed or inner in NEEDED else package
                    file = code.co_filename
                    installed |= "-packages" in file or file.startswith(_STANDARD)
                name = getattr(code, "co_qualname", code.co_name)
                places.append((name, code.co_filename, code.co_firstlineno, line or 0))
        if imported >= 0:
            return tuple(places[: min(imported, MAX_DEPTH)]), IMPORTING[is_compiling], package
        return tuple(places[:MAX_DEPTH]), "", ""

    def _write(self) -> None:
        line = ascii((self._new, self._seconds, _STANDARD))
        self._new, self._seconds = [], {}
        try:
            with _open(os.path.join(self._folder, self._file), "a") as file:
                file.write(line + "\n")
        except OSError:
            self._on = False


def _places() -> dict[int, Any]:
    """Return each other thread's stack as (code, line, globals, offset) tuples, innermost first.

    Holding a frame would keep its variables alive. So the frames are read at once, by loops in C
    that the program cannot interrupt.
    """
    own = _thread.get_ident()
    return {
        thread: list(
            map(_PLACE, takewhile(bool, accumulate(repeat("f_back"), getattr, initial=frame)))
        )
        for thread, frame in sys._current_frames().items()
        if thread != own
    }


def _progress(frames: dict[int, Any]) -> dict[int, float]:
    """Map each thread's id to a number that changes while it runs: on Linux, its CPU seconds."""
    if sys.platform == "linux":
        # The kernel numbers a thread's clock after its id. Python's own way to that number would
        # read freed memory if the thread had just ended.
        threads = list(getattr(sys.modules.get("threading"), "_active", {}).values())
        natives = {thread.ident: getattr(thread, "native_id", None) for thread in threads}
        return {ident: _processor_s(natives[ident]) for ident in frames if natives.get(ident)}
    return {
        thread: _clock() if "onnxruntime" in code.co_filename else hash((code.co_name, line))
        for thread, ((code, line, *_), *_) in frames.items()
    }


def _processor_s(native_id: Any) -> float:
    try:
        return time.clock_gettime(~native_id << 3 | 6)
    except OSError:
        return 0.0


def started(folder: str) -> StackSampler | None:
    """Start and return a stack sampler if a marker file `sample` in `folder` asks for one."""
    if not os.path.exists(os.path.join(folder, SAMPLE)):
        return None
    (sampler := StackSampler(folder)).start()
    return sampler
