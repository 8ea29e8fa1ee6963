"""Asks NVIDIA's driver about its GPUs. Without a driver, no GPUs are found."""

import contextlib
import functools
import time
from dataclasses import dataclass
from typing import Any

import pynvml

from onnxprof.results.turn import GpuState

# The driver's reasons for holding the clocks down under load. Idling and settings are left out.
_THROTTLE_REASONS = {
    "power cap": pynvml.nvmlClocksThrottleReasonSwPowerCap,
    "temperature": pynvml.nvmlClocksThrottleReasonSwThermalSlowdown
    | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown,
    "hardware slowdown": pynvml.nvmlClocksThrottleReasonHwSlowdown,
}
_CLOCKS = (pynvml.NVML_CLOCK_SM, pynvml.NVML_CLOCK_MEM)
# The driver averages utilization over at most this long.
UTILIZATION_S = 1.0
# The clocks of the streaming multiprocessors (SM) and of the memory, in MHz.
Clocks = tuple[int, ...]


@functools.cache
def _handles() -> list[Any]:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    return []


def _ask(function: Any, *arguments: Any) -> Any:
    """Call an NVML function, or return None if it fails. Each card answers only some queries."""
    with contextlib.suppress(pynvml.NVMLError):
        return function(*arguments)
    return None


def gpu_names() -> list[str]:
    return [Gpu(handle).name for handle in _handles()]


@dataclass(frozen=True)
class Gpu:
    handle: Any

    @property
    def model(self) -> str:
        return str(_ask(pynvml.nvmlDeviceGetName, self.handle))

    @property
    def name(self) -> str:
        return f"{self.model} (driver {_ask(pynvml.nvmlSystemGetDriverVersion)})"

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

    def processes_mb(self) -> dict[int, float]:
        """Return the GPU memory of each process that computes on it. It is 0 where unknown."""
        running = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, self.handle) or []
        return {process.pid: (process.usedGpuMemory or 0) / 1e6 for process in running}

    def held_mb(self, pid: int, free_before_mb: float | None) -> float | None:
        """Return the MB of GPU memory that a process holds, also its peak as arenas never shrink.

        If the driver does not list `pid`, as in a container, return how far the GPU's free memory
        has dropped from `free_before_mb`.
        """
        held_mb = self.processes_mb().get(pid)
        return held_mb or max((free_before_mb or 0) - (self.free_mb() or 0), 0) or None

    def utilization(self) -> float:
        """Return the share of the last moments in which the GPU ran anyone's kernel."""
        rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, self.handle)
        return float(rates.gpu) / 100 if rates else 0.0

    def utilization_by_process(self) -> dict[int, float]:
        since_us = int((time.time() - UTILIZATION_S) * 1e6)
        samples = _ask(pynvml.nvmlDeviceGetProcessUtilization, self.handle, since_us) or []
        return {sample.pid: sample.smUtil / 100 for sample in samples}

    def clocks(self, highest: bool = False) -> Clocks:
        """Return the present clocks, or the `highest` that the GPU has. Each is 0 if unknown."""
        query = pynvml.nvmlDeviceGetMaxClockInfo if highest else pynvml.nvmlDeviceGetClockInfo
        return tuple(_ask(query, self.handle, clock) or 0 for clock in _CLOCKS)

    def energy_mj(self) -> int | None:
        """Return the energy that the whole board has used since the driver was loaded."""
        used_mj: int | None = _ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, self.handle)
        return used_mj

    def state(self) -> GpuState:
        sm_mhz, memory_mhz = self.clocks()
        reasons = _ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, self.handle) or 0
        milliwatts = _ask(pynvml.nvmlDeviceGetPowerUsage, self.handle)
        return GpuState(
            sm_mhz or None,
            memory_mhz or None,
            milliwatts and milliwatts / 1e3,
            _ask(pynvml.nvmlDeviceGetTemperature, self.handle, pynvml.NVML_TEMPERATURE_GPU),
            tuple(name for name, bits in _THROTTLE_REASONS.items() if reasons & bits),
        )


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
