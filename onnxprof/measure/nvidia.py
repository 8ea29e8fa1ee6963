"""What NVIDIA's driver says about its GPUs. Without a driver there are none."""

import contextlib
import functools
from typing import Any

import pynvml


@functools.cache
def _handles() -> list[Any]:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    return []


def gpu_names() -> list[str]:
    return [
        f"{pynvml.nvmlDeviceGetName(gpu)} (driver {pynvml.nvmlSystemGetDriverVersion()})"
        for gpu in _handles()
    ]


def free_bytes() -> list[int]:
    """Free memory on each GPU. Integrated GPUs do not report any."""
    with contextlib.suppress(pynvml.NVMLError):
        return [int(pynvml.nvmlDeviceGetMemoryInfo(gpu).free) for gpu in _handles()]
    return []


def held_mb(pid: int, free_before: list[int]) -> float | None:
    """What a worker holds on the device. The runtime's arena never shrinks, so that is its peak."""
    if not free_before:
        return None
    taken = max(before - now for before, now in zip(free_before, free_bytes(), strict=True))
    held = _process_bytes(pid) or taken
    return held / 1e6 if held > 0 else None


def _process_bytes(pid: int) -> int | None:
    """None in a container, because the driver knows processes by their ids outside it."""
    with contextlib.suppress(pynvml.NVMLError):
        running = [
            p for gpu in _handles() for p in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
        ]
        return sum(p.usedGpuMemory or 0 for p in running if p.pid == pid) or None
    return None
