"""Asks NVIDIA's driver about its GPUs. Without a driver, no GPUs are found."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import pynvml

# For each CUDA version: the oldest driver, and the oldest generation of cards, that it runs on.
NEEDS = {12: (525, (5, 0)), 13: (580, (7, 5))}


@functools.cache
def _handles() -> list[Any]:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    return []


def _ask(function: Any, *arguments: Any) -> Any:
    """Call an NVML function, or return None if it fails. Memory queries fail on integrated GPUs."""
    with contextlib.suppress(pynvml.NVMLError):
        return function(*arguments)
    return None


def gpu_names() -> list[str]:
    return [Gpu(handle).name for handle in _handles()]


@dataclass(frozen=True)
class Gpu:
    handle: Any

    @property
    def name(self) -> str:
        driver = _ask(pynvml.nvmlSystemGetDriverVersion)
        return f"{_ask(pynvml.nvmlDeviceGetName, self.handle)} (driver {driver})"

    @property
    def capability(self) -> tuple[int, int] | None:
        version = _ask(pynvml.nvmlDeviceGetCudaComputeCapability, self.handle)
        return (version[0], version[1]) if version else None

    @property
    def exclusive(self) -> bool:
        """Whether only one process at a time may use the GPU."""
        mode = _ask(pynvml.nvmlDeviceGetComputeMode, self.handle)
        return bool(mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)

    def free_mb(self) -> float | None:
        memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, self.handle)
        return float(memory.free) / 1e6 if memory else None

    def held_mb(self, pid: int, free_before_mb: float | None) -> float | None:
        """Return the MB of GPU memory that a process holds, also its peak as arenas never shrink.

        If the driver does not list `pid`, as in a container, return how far the GPU's free memory
        has dropped from `free_before_mb`.
        """
        running = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, self.handle) or []
        held: int = sum(process.usedGpuMemory or 0 for process in running if process.pid == pid)
        return held / 1e6 or max((free_before_mb or 0) - (self.free_mb() or 0), 0) or None


def find_gpu(uuid: str | None) -> Gpu | None:
    """Look a GPU up by its UUID, since CUDA and the driver number GPUs differently."""
    if not _handles():
        return None
    if uuid and (handle := _ask(pynvml.nvmlDeviceGetHandleByUUID, uuid)):
        return Gpu(handle)
    return Gpu(_handles()[0]) if len(_handles()) == 1 else None


def driver_cuda() -> int | None:
    """Return the newest major version of CUDA that the driver supports."""
    version = _ask(pynvml.nvmlSystemGetCudaDriverVersion) if _handles() else None
    return version // 1000 if version else None


def why_too_old(gpu: Gpu | None, cuda: int | None) -> str | None:
    """Explain why the GPU or its driver is too old for this major CUDA version, if either is."""
    if cuda is None or cuda not in NEEDS:
        return None
    driver, oldest = NEEDS[cuda]
    instead = 'install "onnxruntime-gpu<1.27", which is built for CUDA 12'
    otherwise = f", or {instead}, and pass it with --python" if cuda > 12 else ""
    if gpu and gpu.capability and gpu.capability < oldest:
        has, needs = (".".join(map(str, version)) for version in (gpu.capability, oldest))
        return (
            f"{gpu.name} is too old: it has compute capability {has}, and CUDA {cuda} needs "
            f"{needs}. Use a newer card{otherwise}"
        )
    if (supported := driver_cuda()) and supported < cuda:
        return (
            f"the driver is too old: it supports CUDA {supported}, and this onnxruntime needs "
            f"CUDA {cuda}. Install driver {driver} or later{otherwise}"
        )
    return None
