"""Decides what a trace's node times mean, and whether a bound call waited for its device."""

from collections.abc import Mapping

from onnxprof.results.measurement import Timing
from onnxprof.runtime.devices.providers import is_cpu, provider_named
from onnxprof.runtime.timers.trace import TracedKernel

# Nodes that each wait for the device fill the run, but for the copies at its ends. Launches
# covered a third of a public CUDA run, and under 1% on WebGPU.
WAITING_COVERAGE = 0.7
# Left-over device work shows up in the first read of the outputs, and not in the second.
UNFINISHED_SHARE = 0.1


def plain_timing(kernels: list[TracedKernel]) -> Timing | None:
    """Return "device" or "host" if the kernels alone show what their times mean, or else None."""
    if any(kernel.from_device for kernel in kernels):
        return "device"
    return "host" if all(is_cpu(kernel.provider) for kernel in kernels if kernel.provider) else None


def judge_timing(
    kernels: list[TracedKernel], busy_us: float, run_us: float, blocking: bool
) -> Timing:
    """Decide what the node times of an imported trace mean.

    On a device they are real costs only if the nodes can wait for it, and they fill the run.
    """
    asynchronous = any(provider_named(kernel.provider).asynchronous for kernel in kernels)
    waits = (blocking or not asynchronous) and busy_us >= WAITING_COVERAGE * run_us
    return plain_timing(kernels) or ("synchronised" if waits else "launch")


def device_finished(check: Mapping[str, float]) -> bool:
    """Return whether the device had finished when a bound call returned. See `finish_check`."""
    return check["first_read_ms"] - check["second_read_ms"] <= UNFINISHED_SHARE * check["call_ms"]
