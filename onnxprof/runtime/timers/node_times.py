"""Decides what a trace's node times mean, and whether a bound call waited for its device."""

from collections.abc import Mapping

from onnxprof.results.measurement import Timing
from onnxprof.runtime.devices.providers import is_cpu, provider_named
from onnxprof.runtime.timers.trace import Traced

# Nodes that each wait for the device fill the run, but for the copies at its ends. Launches
# covered a third of a public CUDA run, and under 1% on WebGPU.
WAITING_COVERAGE = 0.7
# Left-over device work shows up in the first read of the outputs, and not in the second.
UNFINISHED_SHARE = 0.1


def plain_timing(kernels: list[Traced]) -> Timing | None:
    """What the node times mean, where the trace alone tells."""
    if any(kernel.from_device for kernel in kernels):
        return "device"
    return "host" if all(is_cpu(k.provider) for k in kernels if k.provider) else None


def judge_timing(kernels: list[Traced], busy_us: float, run_us: float, blocking: bool) -> Timing:
    """For an imported trace. Its node times count if nodes can wait, and they do fill the run."""
    may_wait = blocking or not any(provider_named(k.provider).asynchronous for k in kernels)
    waits = may_wait and busy_us >= WAITING_COVERAGE * run_us
    return plain_timing(kernels) or ("synchronised" if waits else "launch")


def device_finished(check: Mapping[str, float]) -> bool:
    return check["first_read_ms"] - check["second_read_ms"] <= UNFINISHED_SHARE * check["call_ms"]
