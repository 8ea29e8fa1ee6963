"""Opens a session by running a config's code, on exactly the provider that was asked for."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import onnxruntime as ort


@functools.cache
def load_libraries(code: str) -> None:
    """Once in a process: registering a plugin again is an error."""
    exec(code, {"ort": ort})


def open_session(
    config: dict[str, Any],
    trace: str | None = None,
    graph: str | None = None,
    weights_apart: bool = False,
    prepare: Callable[[Any], None] = lambda options: None,
) -> Any:
    """With `trace` the session is profiled, and with `graph` it saves its optimised graph there."""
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
    prepare(options)
    session = ort.InferenceSession(
        config["model"], options, names["providers"], enable_fallback=False
    )
    session.disable_fallback()
    # With a library missing, the runtime quietly gives the CPU. Only the live session shows that.
    if config["provider"] not in session.get_providers():
        raise RuntimeError(f"the runtime could not start {config['provider']}")
    return session


def partitions(session: Any) -> list[tuple[str, list[str]]] | None:
    """Each provider's groups of node names, where the runtime can tell (from 1.24)."""
    with contextlib.suppress(Exception):
        return [
            (part.ep_name, [node.name for node in part.get_nodes()])
            for part in session.get_provider_graph_assignment_info()
        ]
    return None
