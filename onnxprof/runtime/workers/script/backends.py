"""A backend loads a worker's model, calls it and traces it. It is ONNX Runtime or PyTorch."""

import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any, Protocol

import onnxruntime as ort

from . import clock_op, sessions


class Backend(Protocol):
    # What the parent is told of the load: `load_ms`, `version`, `provider_options`, `partitions`.
    facts: dict[str, Any]
    output_names: list[str]
    # From arrays by input name to a list of arrays, with any copies to and from a device.
    call: Callable[[dict[str, Any]], list[Any]]

    def trace(self) -> Any:
        """What ran in the calls so far, if it was loaded with clocks or for profiling."""


def load_backend(config: dict[str, Any], clocks: bool = False, **profiling: Any) -> Backend:
    """With `clocks`, each call notes the times between its layers in `clock_op.stamps`."""
    if config["pytorch"]:
        from .pytorch import PyTorchBackend

        return PyTorchBackend(config["pytorch"], clocks)
    return RuntimeBackend(config, clocks, **profiling)


class RuntimeBackend:
    def __init__(self, config: dict[str, Any], clocks: bool, **profiling: Any) -> None:
        sessions.load_libraries(config["libraries"])
        start = perf_counter()
        prepare = clock_op.register if clocks else lambda options: None
        self.session = session = sessions.open_session(config, prepare=prepare, **profiling)
        self.facts = {
            "load_ms": (perf_counter() - start) * 1e3,
            "version": ort.__version__,
            "provider_options": session.get_provider_options().get(config["provider"], {}),
            "partitions": sessions.partitions(session),
        }
        self.output_names = [output.name for output in session.get_outputs()]
        names: dict[str, Any] = {"ort": ort, "session": session}
        exec(config["calling"], names)
        # A session that replays its calls has the config's own way to call it, and a binding.
        self.replayed = names.get("binding")
        self.call: Callable[[dict[str, Any]], list[Any]] = names.get("run") or functools.partial(
            session.run, None
        )

    def trace(self) -> Any:
        """The path of the profiler's file."""
        return self.session.end_profiling()
