"""Answers the parent's requests, one JSON object a line."""

import functools
import gc
import importlib.util
import json
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter, process_time
from typing import Any

# The runtime and its libraries print to stdout, so replies get a descriptor of their own.
REPLIES = os.fdopen(os.dup(1), "w", encoding="utf-8")
os.dup2(2, 1)

import onnxruntime as ort  # noqa: E402

from . import clock_op, clocked, device, memory, sessions  # noqa: E402
from .activity import Activity  # noqa: E402
from .arrays import load_arrays, save_arrays  # noqa: E402
from .feeds import Feeds, survey  # noqa: E402
from .generating import Generating  # noqa: E402
from .load import Server  # noqa: E402
from .timing import time_ms  # noqa: E402


class Worker:
    """Each public method is a request."""

    def __init__(self) -> None:
        self._session: Any = None
        self._probe: Any = None
        self._probe_feed: dict[str, Any] = {}
        self._feeds = Feeds([], [])
        self._recipe: dict[str, Any] = {}
        # For a session that replays its calls: the recipe's own way to call it, and its binding.
        self._run: Any = None
        self._replayed: Any = None
        self._bound: Any = None
        self._activity: Activity | None = None
        self._generating: Generating | None = None

    def describe(self) -> dict[str, Any]:
        # Only one worker of a run needs this slow import.
        from importlib.metadata import distributions

        found = (package.metadata for package in distributions())
        packages = {m["Name"].lower().replace("_", "-"): m["Version"] for m in found if m["Name"]}
        for_gpus = ("nvidia-cud", "nvidia-cublas", "cupti", "tensorrt-")
        cuda = str(getattr(ort, "cuda_version", None) or "").partition(".")[0]
        return {
            "python": platform.python_version(),
            "version": ort.__version__,
            "built_in": ort.get_available_providers(),
            "known_providers": ort.get_all_providers(),
            "packages": sorted(name for name in packages if name.startswith("onnxruntime")),
            "cuda_major": int(cuda) if cuda.isdecimal() else None,
            "nvidia_packages": sorted(
                f"{n} {v}" for n, v in packages.items() if n.startswith(for_gpus)
            ),
        }

    def has_module(self, name: str) -> bool:
        return importlib.util.find_spec(name) is not None

    def load(
        self,
        recipe: dict[str, Any],
        trace: str | None = None,
        graph: str | None = None,
        weights_apart: bool = False,
    ) -> dict[str, Any]:
        self._session = self._run = self._replayed = self._bound = self._generating = None
        sessions.load_libraries(recipe["libraries"])
        start = perf_counter()
        self._session = sessions.open_session(recipe, trace, graph, weights_apart)
        if recipe["loop"]:
            self._generating = Generating(self._session, recipe["loop"])
        load_ms, self._recipe = (perf_counter() - start) * 1e3, recipe
        names: dict[str, Any] = {"ort": ort, "session": self._session}
        exec(recipe["calling"], names)
        self._run, self._replayed = names.get("run"), names.get("binding")
        return {
            "load_ms": load_ms,
            "pid": os.getpid(),
            "version": ort.__version__,
            "provider_options": self._session.get_provider_options().get(recipe["provider"], {}),
            "partitions": sessions.partitions(self._session),
        }

    def load_clocked(self, recipe: dict[str, Any]) -> float:
        """Returns the time that it took, in ms."""
        self._session = None
        start = perf_counter()
        self._session = sessions.open_session(recipe, prepare=clock_op.register)
        self._clocked = clocked.Turns(self._calls(), self._feeds.weights)
        return (perf_counter() - start) * 1e3

    def clock_order(self) -> list[int]:
        """The clocks of one pass, each where it first ran."""
        calls = clocked.one_pass(self._calls())
        return list(dict.fromkeys(number for call in calls for number in call[1::2]))

    def run_clocked(self, lead_in: int, calls: int, clocks: int, muting: bool) -> Any:
        return self._clocked.turn(lead_in, calls, clocks, muting)

    def clocks_of_samples(self, samples: list[int]) -> Any:
        return self._clocked.of_samples(samples)

    def _runner(self) -> Callable[[Any], Any]:
        if self._generating:
            return self._generating.run
        return self._run or functools.partial(self._session.run, None)

    def _calls(self) -> list[Callable[[], Any]]:
        return self._feeds.calls(self._runner())

    def ready(self) -> None:
        """Answers once the imports are done."""

    def feed(self, inputs: list[str], weights: list[float] | None = None) -> None:
        self._feeds = Feeds(inputs, weights or [1.0])

    def survey(self, inputs: list[str], seconds: float) -> dict[str, Any]:
        return survey(self._runner(), inputs, seconds)

    def save_outputs(self, inputs: str, path: str) -> None:
        names = [output.name for output in self._session.get_outputs()]
        results = self._runner()(load_arrays(Path(inputs)))
        save_arrays(Path(path), dict(zip(names, results, strict=True)))

    def refill_caches(self) -> None:
        self._feeds.refill_caches(self._calls())

    def run(self, calls: int, bound: bool = False) -> dict[str, Any]:
        """Time inference calls: whole ones, or with inputs and outputs left on the device."""
        cpu_s = process_time()
        found = self._feeds.timed([self._bound.call] if bound else self._calls(), calls)
        found["cpu_ms"] = (process_time() - cpu_s) * 1e3
        if self._activity:
            self._activity.flush()
        if self._generating:
            found["steps_ms"], self._generating.steps_ms = self._generating.steps_ms, []
        return found

    def with_generator(self, action: str, **arguments: Any) -> Any:
        return getattr(self._generating, action)(**arguments)

    def bind(self) -> None:
        place = self._recipe["device"], self._recipe["device_id"]
        self._bound = device.Bound(self._session, self._feeds.arrays[0], *place, self._replayed)

    def finish_check(self) -> Any:
        return self._bound.finish_check()

    def copies_ms(self) -> Any:
        return self._bound.copies_ms()

    def gpu_uuid(self, device_id: int) -> str | None:
        return device.gpu_uuid(device_id)

    def record_activity(self) -> None:
        self._activity = Activity()

    def save_activity(self, path: str) -> None:
        assert self._activity
        self._activity.save(Path(path), self._session.get_profiling_start_time_ns())

    def load_probe(self, recipe: dict[str, Any], inputs: str, trace: str | None = None) -> None:
        self._probe = sessions.open_session(recipe, trace)
        self._probe_feed = load_arrays(Path(inputs))

    def run_probe(self, calls: int) -> list[float]:
        call = functools.partial(self._probe.run, None, self._probe_feed)
        return [time_ms(call) for _ in range(calls)]

    def end_profiling(self) -> list[str]:
        return [session.end_profiling() for session in (self._session, self._probe) if session]

    def memory_mb(self) -> list[float | None]:
        """The peak since this was last asked, and what is held now."""
        return [memory.peak_mb(), memory.restart_peak()]

    def start_serving(self, rate: float | None, workers: int) -> None:
        if self._run and workers > 1:
            raise RuntimeError("a session that replays its launches takes only one of --workers")
        self._server = Server(self._calls(), self._feeds.weights, rate, workers)
        # Each caller's first calls allocate memory of their own.
        Server(self._calls(), self._feeds.weights, None, workers).spell(None, 2 * workers)

    def serve(self, seconds: float | None, most: int) -> dict[str, Any]:
        return self._server.spell(seconds, most)


def serve() -> None:
    # The timed loop makes no reference cycles, and a collection would be billed to a call.
    gc.disable()
    worker = Worker()
    for line in sys.stdin.buffer:
        request = json.loads(line)
        reply = {"id": request["id"]}
        try:
            reply["result"] = getattr(worker, request["method"])(**request["arguments"])
        except Exception as error:
            reply["error"] = str(error) or type(error).__name__
        REPLIES.write(json.dumps(reply) + "\n")
        REPLIES.flush()
