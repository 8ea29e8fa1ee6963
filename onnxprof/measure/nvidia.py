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


def process_bytes(pid: int) -> int | None:
    """The device memory a process holds. None in containers, whose process ids the driver lacks."""
    with contextlib.suppress(pynvml.NVMLError):
        running = [
            p for gpu in _handles() for p in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
        ]
        return sum(p.usedGpuMemory or 0 for p in running if p.pid == pid) or None
    return None
