"""Opens a session by running a config's code, on exactly the provider that was asked for."""

import contextlib
import functools
from time import perf_counter
from typing import Any

import onnxruntime as ort

from . import bfloat16, clock_op


@functools.cache
def load_libraries(code: str) -> None:
    """Run the code that loads a provider's libraries, once: a plugin cannot register twice."""
    exec(code, {"ort": ort})


def open_session(
    config: dict[str, Any],
    trace: str | None = None,
    graph: str | None = None,
    weights_apart: bool = False,
    clocks: bool = False,
) -> Any:
    """Open a session, saving its profile at `trace` and its optimized graph at `graph` if given."""
    load_libraries(config["libraries"])
    names: dict[str, Any] = {"ort": ort}
    exec(config["options"], names)
    options = names["options"]
    if options.log_severity_level == ort.SessionOptions().log_severity_level:
        options.log_severity_level = 3
    for key, text in config["entries"].items():
        options.add_session_config_entry(key, text)
    if trace:
        options.enable_profiling = True
        options.profile_file_prefix = trace
    if graph:
        options.optimized_model_filepath = graph
    if graph and weights_apart:
        key = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(key, "weights")
    if clocks:
        clock_op.register(options)
    session = ort.InferenceSession(
        config["model"], options, names["providers"], enable_fallback=False
    )
    session.disable_fallback()
    # With a library missing, the runtime quietly gives the CPU. Only the live session shows that.
    if config["provider"] not in session.get_providers():
        raise RuntimeError(f"the runtime could not start {config['provider']}")
    return session


def partitions(session: Any) -> list[tuple[str, list[str]]] | None:
    """Return (provider, node names) for each graph partition, or None on runtimes before 1.24."""
    with contextlib.suppress(Exception):
        return [
            (part.ep_name, [node.name for node in part.get_nodes()])
            for part in session.get_provider_graph_assignment_info()
        ]
    return None


class RuntimeBackend:
    """A model loaded in ONNX Runtime. `PyTorchBackend` has the same interface.

    `call` takes arrays by input name and returns a list of arrays, with any copies to and from a
    device. With `clocks`, each call notes the times between its kernels in `clock_op.stamps`.
    """

    def __init__(self, config: dict[str, Any], clocks: bool, **profiling: Any) -> None:
        load_libraries(config["libraries"])
        start = perf_counter()
        self.session = session = open_session(config, clocks=clocks, **profiling)
        self.facts = {
            "load_ms": (perf_counter() - start) * 1e3,
            "version": ort.__version__,
            "provider_options": session.get_provider_options().get(config["provider"], {}),
            "partitions": partitions(session),
        }
        self.output_names = [output.name for output in session.get_outputs()]
        names: dict[str, Any] = {"ort": ort, "session": session}
        exec(config["calling"], names)
        # A session that replays its calls has the config's own way to call it, and a binding.
        self.replayed = names["binding"] if config["replays"] else None
        # The shapes and types that it was recorded for, by input name. Empty before its first call.
        self.recorded: dict[str, Any] = names.get("recorded", {})
        self._pinned, self._shared_buffers = names.get("pinned"), dict[str, Any]()
        self._has_bfloat16 = bfloat16.has_bfloat16(session)
        run = session.run_with_ort_values if self._has_bfloat16 else session.run
        self.call = names.get("run") or functools.partial(run, None)

    def placed(self, feed: dict[str, Any], briefly: bool = False) -> dict[str, Any]:
        """Return the inputs in pinned memory, if the config's way of calling expects them there.

        That memory is never freed, so inputs that are only needed `briefly` share theirs.
        """
        if not self._pinned:
            return feed
        buffers, copies = self._shared_buffers if briefly else {}, {}
        for name, array in feed.items():
            if name not in buffers or buffers[name].size < array.size:
                buffers[name] = self._pinned([array.size * (1 + briefly)], array.dtype)
            copies[name] = buffers[name][: array.size].reshape(array.shape)
            copies[name][...] = array
        return copies

    def prepared(self, feed: dict[str, Any]) -> dict[str, Any]:
        """Convert arrays to what `call` takes, which must not count towards a call's time."""
        return bfloat16.as_values(self.session, feed) if self._has_bfloat16 else feed

    def arrays(self, results: list[Any]) -> list[Any]:
        return list(map(bfloat16.as_array, results)) if self._has_bfloat16 else results
