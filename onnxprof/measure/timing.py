"""Decides what a trace's node times mean, and whether a bound call waited for its device."""

from collections.abc import Mapping

from onnxprof.measure.providers import is_cpu, provider_named
from onnxprof.measure.trace import Traced
from onnxprof.results.recording import Timing

# Nodes that each wait for the device fill the run, but for the copies at its ends. Launches
# covered a third of a public CUDA run, and under 1% on WebGPU.
WAITING_COVERAGE = 0.7
# Left-over device work shows up in the first read of the outputs, and not in the second.
UNFINISHED_SHARE = 0.1


def judge_timing(kernels: list[Traced], busy_us: float, run_us: float, blocking: bool) -> Timing:
    """Node times on a device count as costs only if nodes can wait for it and do fill the run."""
    providers = {kernel.provider for kernel in kernels} - {""}
    if any(kernel.from_device for kernel in kernels):
        return "device"
    if all(map(is_cpu, providers)):
        return "host"
    may_wait = blocking or not any(provider_named(name).asynchronous for name in providers)
    return "synchronised" if may_wait and busy_us >= WAITING_COVERAGE * run_us else "launch"


def device_finished(check: Mapping[str, float]) -> bool:
    return check["first_read_ms"] - check["second_read_ms"] <= UNFINISHED_SHARE * check["call_ms"]
