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

from . import clocked, device, memory, sessions  # noqa: E402
from .activity import Activity  # noqa: E402
from .arrays import load_arrays, save_arrays  # noqa: E402
from .backends import load_backend  # noqa: E402
from .call_timer import notices_load, time_ms  # noqa: E402
from .feeds import Feeds, survey  # noqa: E402
from .generation_requests import Generating  # noqa: E402
from .load import Server  # noqa: E402
from .session_pair import SessionPair  # noqa: E402


class Worker:
    """Each public method is a request."""

    def __init__(self) -> None:
        # Binding and generating also use the session that the runtime's backend holds.
        self._backend: Any = None
        self._probe: Any = None
        self._probe_feed: dict[str, Any] = {}
        self._feeds = Feeds([], [])
        self._config: dict[str, Any] = {}
        self._bound: Any = None
        self._activity: Activity | None = None
        self._generating: Generating | None = None
        pair = SessionPair()
        self.open_pair, self.time_pair = pair.open, pair.round_ms

    def describe(self) -> dict[str, Any]:
        # Only one worker of a run needs this slow import.
        from importlib.metadata import distributions

        installed = (package.metadata for package in distributions())
        packages = {
            m["Name"].lower().replace("_", "-"): m["Version"] for m in installed if m["Name"]
        }
        for_gpus = ("nvidia-cud", "nvidia-cublas", "cupti", "tensorrt-")
        cuda = str(getattr(ort, "cuda_version", None) or "").partition(".")[0]
        return {
            "python": platform.python_version(),
            "version": ort.__version__,
            "built_in": ort.get_available_providers(),
            "known_providers": ort.get_all_providers(),
            "packages": {n: v for n, v in sorted(packages.items()) if n.startswith("onnxruntime")},
            "notices_load": notices_load(),
            "cuda_major": int(cuda) if cuda.isdecimal() else None,
            "nvidia_packages": sorted(
                f"{n} {v}" for n, v in packages.items() if n.startswith(for_gpus)
            ),
        }

    def has_module(self, name: str) -> bool:
        return importlib.util.find_spec(name) is not None

    def plugin_devices(self, config: dict[str, Any]) -> list[str]:
        """The kinds of hardware that the config's provider has found, such as CPU or NPU."""
        sessions.load_libraries(config["libraries"])
        return [d.device.type.name for d in ort.get_ep_devices() if d.ep_name == config["provider"]]

    def load(self, config: dict[str, Any], **profiling: Any) -> dict[str, Any]:
        """`profiling` is as for `sessions.open_session`."""
        self._backend = self._bound = self._generating = None
        self._backend, self._config = load_backend(config, **profiling), config
        facts: dict[str, Any] = self._backend.facts | {"pid": os.getpid()}
        if config["generation"]:
            start = perf_counter()
            self._generating = Generating(self._backend.session, config["generation"])
            facts["load_ms"] += (perf_counter() - start) * 1e3
        return facts

    def load_clocked(self, config: dict[str, Any]) -> float:
        """Returns the time that it took, in ms."""
        self._backend = None
        self._backend = load_backend(config, clocks=True)
        self._clocked = clocked.Turns(self._calls(), self._feeds.weights)
        return float(self._backend.facts["load_ms"])

    def trace(self) -> Any:
        return self._backend.trace()

    def clock_order(self) -> list[int]:
        """The clocks of one pass, each where it first ran."""
        calls = clocked.one_pass(self._calls())
        return list(dict.fromkeys(number for call in calls for number in call[1::2]))

    def run_clocked(self, lead_in: int, calls: int, clocks: int, muting: bool) -> Any:
        return self._clocked.turn(lead_in, calls, clocks, muting)

    def clocks_of_samples(self, samples: list[int]) -> Any:
        return self._clocked.of_samples(samples)

    def _runner(self) -> Callable[[Any], Any]:
        return self._generating.run if self._generating else self._backend.call

    def _calls(self) -> list[Callable[[], Any]]:
        return self._feeds.calls(self._runner())

    def ready(self) -> None:
        """Answers once the imports are done."""

    def feed(self, inputs: list[str], weights: list[float] | None = None) -> None:
        self._feeds = Feeds(inputs, weights or [1.0])

    def survey(self, inputs: list[str], seconds: float) -> dict[str, Any]:
        return survey(self._runner(), inputs, seconds)

    def save_outputs(self, inputs: str, path: str, without: list[str]) -> None:
        results = self._runner()(load_arrays(Path(inputs)))
        pairs = zip(self._backend.output_names, results, strict=True)
        save_arrays(Path(path), {name: value for name, value in pairs if name not in without})

    def refill_caches(self) -> None:
        self._feeds.refill_caches(self._calls())

    def run(self, calls: int, bound: bool = False) -> dict[str, Any]:
        """Time inference calls: whole ones, or with inputs and outputs left on the device."""
        cpu_s = process_time()
        timings = self._feeds.timed(
            [each.call for each in self._bound] if bound else self._calls(), calls
        )
        timings["cpu_ms"] = (process_time() - cpu_s) * 1e3
        if self._activity:
            self._activity.flush()
        if self._generating:
            timings["steps_ms"], self._generating.steps_ms = self._generating.steps_ms, []
        return timings

    def with_generator(self, action: str, **arguments: Any) -> Any:
        return getattr(self._generating, action)(**arguments)

    def bind(self) -> None:
        place = self._config["device"], self._config["device_id"]
        session, replayed, feeds = self._backend.session, self._backend.replayed, self._feeds.arrays
        self._bound = [device.Bound(session, x, *place, replayed) for x in feeds]

    def finish_check(self) -> Any:
        return self._bound[0].finish_check()

    def copies_ms(self) -> Any:
        return self._bound[0].copies_ms()

    def gpu_uuid(self, device_id: int) -> str | None:
        return device.gpu_uuid(device_id)

    def record_activity(self) -> None:
        self._activity = Activity()

    def save_activity(self, path: str) -> None:
        assert self._activity
        self._activity.save(Path(path), self._backend.session.get_profiling_start_time_ns())

    def load_overhead_model(
        self, config: dict[str, Any], inputs: str, trace: str | None = None
    ) -> None:
        self._probe = sessions.open_session(config, trace)
        self._probe_feed = load_arrays(Path(inputs))

    def run_overhead_model(self, calls: int) -> list[float]:
        call = functools.partial(self._probe.run, None, self._probe_feed)
        return [time_ms(call) for _ in range(calls)]

    def end_profiling(self) -> list[str]:
        return [self.trace(), *([self._probe.end_profiling()] if self._probe else [])]

    def memory_mb(self) -> list[float | None]:
        """The peak since this was last asked, and what is held now."""
        return [memory.peak_mb(), memory.restart_peak()]

    def start_serving(self, rate: float | None, workers: int) -> None:
        if self._config["calling"] and workers > 1:
            raise RuntimeError("a session that replays its launches takes only one of --workers")
        self._server = Server(self._calls(), self._feeds.weights, rate, workers)
        # Each caller's first calls allocate memory of their own.
        Server(self._calls(), self._feeds.weights, None, workers).serve(None, 2 * workers)

    def serve(self, seconds: float | None, most: int) -> dict[str, Any]:
        return self._server.serve(seconds, most)


def serve() -> None:
    # The timed loop makes no reference cycles, and a collection would be billed to a call.
    gc.disable()
    worker = Worker()
    for line in sys.stdin.buffer:
        request = json.loads(line)
        reply = {"id": request["id"], "pid": os.getpid()}
        try:
            reply["result"] = getattr(worker, request["method"])(**request["arguments"])
        except Exception as error:
            reply["error"] = str(error) or type(error).__name__
        REPLIES.write(json.dumps(reply) + "\n")
        REPLIES.flush()
