"""`onnxprof tune MODEL`"""

from typing import Annotated

from cyclopts import Group, Parameter

from onnxprof.cli.console import GATE_TRIPPED, INCOMPLETE, INTERRUPTED
from onnxprof.cli.options import Measuring, Output, one, quantity

GOAL = Group("Goal and limits", sort_key=-1)
MILLISECONDS = {"": 1.0, "ms": 1.0, "s": 1e3, "us": 1e-3, "µs": 1e-3}

MEGABYTES = {"": 1.0, "kb": 1e-3, "m": 1.0, "mb": 1.0, "g": 1e3, "gb": 1e3}
MEGABYTES |= {"mi": 1.048576, "mib": 1.048576, "gi": 1073.741824, "gib": 1073.741824}


def tune(
    model: Annotated[str, Parameter(help="A torchvision name, an .onnx file or a hub address.")],
    /,
    *,
    goal: Annotated[
        str,
        one(GOAL, "throughput (default), latency, or capacity: the highest rate within --max-p99."),
    ] = "throughput",
    max_p95: Annotated[
        str | None, one(GOAL, "The limit on a call's 95th percentile, as in 50ms.")
    ] = None,
    max_error: Annotated[
        str | None, one(GOAL, "The limit on output error, as in 0.05. Lets precision change.")
    ] = None,
    max_p99: Annotated[
        str | None, one(GOAL, "For --goal capacity, the limit on the 99th percentile, as in 50ms.")
    ] = None,
    max_memory: Annotated[
        str | None, one(GOAL, "The limit on the process's peak memory, as in 500MB.")
    ] = None,
    measuring: Measuring = Measuring(),
    output: Output = Output(),
) -> int:
    """Try fixes and settings, and save the fastest model within your limits."""
    search_for = {
        "goal": goal,
        "max_p95_ms": quantity("--max-p95", max_p95, MILLISECONDS, "50ms"),
        "max_error": quantity("--max-error", max_error, {"": 1, "%": 0.01}, "0.05"),
        "max_p99_ms": quantity("--max-p99", max_p99, MILLISECONDS, "50ms"),
        "max_memory_mb": quantity("--max-memory", max_memory, MEGABYTES, "500MB"),
    }
    settings = measuring.settings()
    from onnxprof.cli.finishing import perform
    from onnxprof.commands import tune as command

    view, status = perform(lambda run: command.tune(run, model, settings, search_for), output)
    search = view.recording.search
    assert search
    if status == INTERRUPTED:
        return status
    if search.best is None:
        return INCOMPLETE if search.nearest_miss is None else GATE_TRIPPED
    # A setting that the search itself thought of was not asked for, so it may fail.
    asked = settings.provider or settings.batch or settings.precision
    failed = any(
        not (m.may_run or m.case.tweaks or m.case.fixes) for m in view.recording.measurements
    )
    return INCOMPLETE if asked and failed else 0
