"""Sends requests to a worker process, and turns its failures into `WorkerError`."""

import contextlib
import json
import math
import os
import queue
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from onnxprof.results.measurement import Fault
from onnxprof.runtime.deadline import OutOfTime, may_wait_s
from onnxprof.runtime.workers.launcher import launch
from onnxprof.system import Pausable

REASON_CHARS = 400
SLICE_S = 0.5

_COLOR = re.compile(r"\x1b\[[0-9;]*m")
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|^\S+ \S+ \[[EWF]:onnxruntime[^\]]*\] "
    r"|\S*/\S+\.(?:cc|h|cu|cpp):\d+ "
    r"(?:[^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^\]]*\])? )?"
    r"|Load model from .*? failed:"
    r"|Non-zero status code returned while running "
)
# The runtime reports every failure as text, so this is where text becomes a fault.
_FAULTS = {
    Fault.OUT_OF_MEMORY: r"std::bad_alloc|^MemoryError$|Failed to allocate memory for requested"
    r"|Unable to allocate [\d.]+ \w*B|Available memory of \d+ is smaller|_STATUS_ALLOC_FAILED"
    r"|CUDA failure 2:|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation",
    Fault.NO_KERNEL_IMAGE: r"no kernel image is available",
    Fault.NO_KERNEL: r"Could not find an implementation|not supported",
    Fault.NO_DEVICE: r"offers no device",
}


def fault_in(message: str) -> Fault | None:
    # A node's name is the user's text, and says nothing about the fault.
    message = re.sub(r"Name:'.*?' Status", "", message)
    return next((fault for fault, text in _FAULTS.items() if re.search(text, message)), None)


class WorkerError(Exception):
    """Raised when a request to a worker fails. It is `fatal` if the process crashed or hung."""

    def __init__(self, reason: str, fatal: bool = False, fault: Fault | None = None) -> None:
        self.fatal, self.fault = fatal, fault
        self.out_of_memory = self.fault is Fault.OUT_OF_MEMORY
        if self.out_of_memory and not fatal:
            reason = f"out of memory; try a smaller --batch ({reason})"
        super().__init__(reason)

    @property
    def recoverable(self) -> bool:
        """Whether the worker is still alive and has the memory to try something else."""
        return not (self.fatal or self.out_of_memory)


@dataclass(frozen=True)
class Interpreter:
    """The Python, the environment variables and the timeout with which workers are started."""

    python: str = sys.executable
    env: Mapping[str, str] = field(default_factory=dict)
    timeout_s: float = 300.0


def tidy(message: str) -> str:
    """Shorten a runtime error to one line, without C++ signatures and source paths."""
    text = " ".join(_NOISE.sub("", " ".join(_COLOR.sub("", message).split())).split())
    return text if len(text) <= REASON_CHARS else text[: REASON_CHARS - 1] + "…"


class WorkerProcess:
    """A worker process that takes one request at a time, and is paused between requests."""

    def __init__(self, interpreter: Interpreter, env: Mapping[str, str] | None = None) -> None:
        self._timeout_s = interpreter.timeout_s
        self._replies: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._requests = self._awake = 0
        # The id by which the worker knows itself, once it has replied.
        self.pid: int | None = None
        self._process, self._log = launch(interpreter.python, {**interpreter.env, **(env or {})})
        self._pausable = Pausable(self._process)
        threading.Thread(target=self._read_replies, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read_replies(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                # An interpreter's start-up hooks may print before the worker takes stdout over.
                if line.startswith(b'{"id"') and line.endswith(b"\n"):
                    self._replies.put(json.loads(line))
        self._replies.put(None)

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        """Keep the worker running across several requests."""
        self._pausable.resume()
        self._awake += 1
        try:
            yield
        finally:
            self._awake -= 1
            if not self._awake:
                self._pausable.pause()

    def ask(self, method: str, wait_s: float | None = None, **arguments: Any) -> Any:
        """Call a method of `script.serve.Worker` in the process, and return its result."""
        self._requests += 1
        request = {"id": self._requests, "method": method, "arguments": arguments}
        wait_s = wait_s or self._timeout_s
        assert self._process.stdin
        with self.awake():
            with contextlib.suppress(OSError):
                os.write(self._process.stdin.fileno(), json.dumps(request).encode() + b"\n")
            try:
                # An interrupt can leave the reply to an earlier request unread.
                while (reply := self._next_reply(wait_s)) and reply["id"] < self._requests:
                    pass
                if reply:
                    self.pid = reply["pid"]
                    self._pausable.set_worker_pid(reply["pid"])
            except queue.Empty:
                self._pausable.kill()
                reason = f"timed out after {wait_s:g} s; raise --timeout if it is only slow"
                raise WorkerError(reason, fatal=True) from None
            except OutOfTime:
                self._pausable.kill()
                raise
        if reply is None:
            self._replies.put(None)
            raise self._cause_of_death()
        if "error" in reply:
            raise WorkerError(tidy(reply["error"]), fault=fault_in(reply["error"]))
        return reply["result"]

    def _next_reply(self, wait_s: float) -> dict[str, Any] | None:
        """Wait for a reply in short slices, so that time suspended by Ctrl-Z hardly counts."""
        for _ in range(math.ceil(wait_s / SLICE_S)):
            with contextlib.suppress(queue.Empty):
                return self._replies.get(timeout=may_wait_s(min(wait_s, SLICE_S)))
        return self._replies.get_nowait()

    def output(self) -> list[str]:
        """Return the lines that the worker and its native libraries printed."""
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        return [text for line in lines if (text := tidy(line))]

    def _cause_of_death(self) -> WorkerError:
        self._pausable.resume()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        self._pausable.kill()
        code = self._process.returncode
        if code == -9:
            reason = "the worker was killed (SIGKILL), by someone or for being out of memory"
            return WorkerError(reason, fatal=True, fault=Fault.OUT_OF_MEMORY)
        how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        return WorkerError(": ".join([f"the worker {how}", *self.output()[-1:]]), fatal=True)

    def close(self) -> None:
        self._pausable.kill()
        assert self._process.stdin
        self._process.stdin.close()
        self._log.close()
