"""The worker's main loop, which answers the parent's requests, one JSON object a line."""

import functools
import gc
import importlib.util
import json
import os
import platform
import sys
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from time import perf_counter, process_time
from typing import Any

# The runtime and its libraries print to stdout, so replies get a descriptor of their own.
REPLIES = os.fdopen(os.dup(1), "w", encoding="utf-8")
os.dup2(2, 1)

import numpy as np  # noqa: E402
import onnxruntime as ort  # noqa: E402

from . import memory, sessions  # noqa: E402
from .activity import CuptiActivity  # noqa: E402
from .arrays import load_arrays, save_arrays  # noqa: E402
from .call_timer import notices_load, time_ms  # noqa: E402
from .clocked import ClockedCalls  # noqa: E402
from .device import BoundCall, gpu_uuid  # noqa: E402
from .feeds import Feeds, survey  # noqa: E402
from .generation_requests import GenerationRunner  # noqa: E402
from .interleaved_sessions import InterleavedSessions  # noqa: E402
from .load import Server  # noqa: E402

# An input with so few values may be a size or a setting, whose order matters.
SETTING_VALUES = 8


class Worker:
    """Handles the parent's requests. Each names a method, such as `load` or `clocks.turn`."""

    def __init__(self) -> None:
        self.backend: Any = None
        self._overhead_session: Any = None
        self._feeds = Feeds([], [])
        # A bound call for each sample, and the first of them.
        self._bound: Any = None
        self.binding: BoundCall | None = None
        self._activity: CuptiActivity | None = None
        self.generation: GenerationRunner | None = None
        self.gpu_uuid, self.memory_mb = gpu_uuid, memory.peak_and_held_mb
        self.interleaved = InterleavedSessions()

    def describe(self) -> dict[str, Any]:
        """Describe this interpreter and its runtime, with the fields of `Runtime`."""
        # Only one worker of a run needs this slow import.
        from importlib.metadata import Distribution

        # Reading every package's metadata would take longer than a small model's whole profile.
        folders = (found for entry in sys.path for found in Path(entry).glob("*-info"))
        wanted = ("onnxruntime", "nvidia", "cupti", "tensorrt_")
        installed = (Distribution.at(f).metadata for f in folders if f.name.startswith(wanted))
        packages = {
            m["Name"].lower().replace("_", "-"): m["Version"] for m in installed if m["Name"]
        }
        for_gpus = ("nvidia-cud", "nvidia-cublas", "cupti", "tensorrt-")
        nvidia = (f"{name} {packages[name]}" for name in packages if name.startswith(for_gpus))
        cuda = str(getattr(ort, "cuda_version", None) or "").partition(".")[0]
        return {
            "python": platform.python_version(),
            "version": ort.__version__,
            "built_in": ort.get_available_providers(),
            "known_providers": ort.get_all_providers(),
            "packages": {n: v for n, v in sorted(packages.items()) if n.startswith("onnxruntime")},
            "notices_load": notices_load(),
            "cuda_major": int(cuda) if cuda.isdecimal() else None,
            "nvidia_packages": sorted(nvidia),
        }

    def has_module(self, name: str) -> bool:
        return importlib.util.find_spec(name) is not None

    def pytorch_for_cuda(self) -> str:
        """Return PyTorch's version, or raise an error that says why it cannot use an NVIDIA GPU."""
        from .pytorch import check_cuda

        check_cuda()
        return str(sys.modules["torch"].__version__)

    def plugin_devices(self, config: dict[str, Any]) -> list[str]:
        """Return the kinds of hardware that the config's provider has found, such as CPU or NPU."""
        sessions.load_libraries(config["libraries"])
        return [d.device.type.name for d in ort.get_ep_devices() if d.ep_name == config["provider"]]

    def load(self, config: dict[str, Any], clocks: bool = False, **tracing: Any) -> dict[str, Any]:
        """Load a model, and return its load time, runtime version, provider options and partitions.

        With `clocks`, kernels are timed by timestamps. That needs an earlier `feed` request for
        inputs.
        """
        self.backend = self.binding = self._bound = self.generation = self.clocks = None
        if config["pytorch"]:
            from .pytorch import PyTorchBackend

            self.backend = PyTorchBackend(config["pytorch"], clocks)
        else:
            self.backend = sessions.RuntimeBackend(config, clocks, **tracing)
        self._config = config
        self.clocks = ClockedCalls(self._calls(), self._feeds.weights) if clocks else None
        facts: dict[str, Any] = self.backend.facts
        if config["generation"]:
            start = perf_counter()
            self.generation = GenerationRunner(self.backend.session, config["generation"])
            facts["load_ms"] += (perf_counter() - start) * 1e3
        return facts

    def _call_on(self, feed: dict[str, Any]) -> Callable[[], Any]:
        if self.generation:
            return functools.partial(self.generation.run, feed)
        return functools.partial(self.backend.call, self.backend.prepared(feed))

    def _calls(self) -> list[Callable[[], Any]]:
        return list(map(self._call_on, self._feeds.arrays))

    def ready(self) -> None:
        """Do nothing. The reply tells the parent that the worker's imports are done."""

    def feed(self, inputs: list[str], weights: list[float] | None = None) -> None:
        self._feeds = Feeds(inputs, weights or [1.0])
        if isinstance(self.backend, sessions.RuntimeBackend):
            self._feeds.arrays = list(map(self.backend.placed, self._feeds.arrays))

    def survey(self, inputs: list[str], seconds: float) -> dict[str, Any]:
        return survey(self._call_on, inputs, seconds)

    def save_outputs(self, inputs: str, path: str, without: list[str]) -> None:
        feed = load_arrays(inputs)
        if self._config["replays"]:
            self._record_graph(feed)
        if self._config["calling"]:
            feed = self.backend.placed(feed, briefly=True)
        results = self.backend.arrays(self._call_on(feed)())
        pairs = zip(self.backend.output_names, results, strict=True)
        save_arrays(path, {name: value for name, value in pairs if name not in without})

    def _record_graph(self, feed: dict[str, Any]) -> None:
        """Record a CUDA graph for these shapes on other values, so that a stale replay is wrong."""
        shapes = {name: (array.shape, array.dtype) for name, array in feed.items()}
        if self.backend.recorded not in ({}, shapes):
            self.load(self._config)
        if not self.backend.recorded:
            rolled = {name: np.roll(x, 1) for name, x in feed.items() if x.size > SETTING_VALUES}
            self.backend.call(feed | rolled)

    def refill_caches(self) -> None:
        self._feeds.refill_caches(self._calls())

    def run(self, calls: int, bound: bool = False) -> dict[str, Any]:
        """Time inference calls. With `bound`, the inputs and outputs stay on the device."""
        functions = [binding.call for binding in self._bound] if bound else self._calls()
        cpu_s = process_time()
        timings = self._feeds.timed(functions, calls)
        timings["cpu_ms"] = (process_time() - cpu_s) * 1e3
        if self._activity:
            self._activity.flush()
        if self.generation:
            timings["steps_ms"], self.generation.steps_ms = self.generation.steps_ms, []
        return timings

    def bind(self) -> None:
        self._bound = [BoundCall(self.backend, feed, self._config) for feed in self._feeds.arrays]
        self.binding = self._bound[0]

    def record_activity(self) -> None:
        self._activity = CuptiActivity()

    def save_activity(self, path: str) -> None:
        assert self._activity
        self._activity.save(Path(path), self.backend.session.get_profiling_start_time_ns())

    def load_overhead_model(self, config: dict[str, Any], inputs: str, trace: str | None) -> None:
        self._overhead_session = sessions.open_session(config, trace)
        self._overhead_feed = load_arrays(inputs)

    def run_overhead_model(self, calls: int) -> list[float]:
        call = functools.partial(self._overhead_session.run, None, self._overhead_feed)
        return [time_ms(call) for _ in range(calls)]

    def end_profiling(self) -> list[str]:
        """Stop profiling, and return the trace paths: the model's, then any calibration model's."""
        profiled = (self.backend.session, self._overhead_session)
        return [session.end_profiling() for session in profiled if session]

    def start_serving(self, rate: float | None, workers: int) -> None:
        if self._config["replays"] and workers > 1:
            raise RuntimeError("a session that replays a captured graph supports only --workers 1")
        self.server = Server(self._calls(), self._feeds.weights, rate, workers)
        # Each caller's first calls allocate memory of their own.
        Server(self._calls(), self._feeds.weights, None, workers).serve(None, 2 * workers)


def serve() -> None:
    # The timed loop makes no reference cycles, and a collection would be billed to a call.
    gc.disable()
    worker = Worker()
    for line in sys.stdin.buffer:
        request = json.loads(line)
        reply = {"id": request["id"], "pid": os.getpid()}
        try:
            reply["result"] = attrgetter(request["method"])(worker)(**request["arguments"])
        except Exception as error:
            reply["error"] = str(error) or type(error).__name__
        REPLIES.write(json.dumps(reply) + "\n")
        REPLIES.flush()
