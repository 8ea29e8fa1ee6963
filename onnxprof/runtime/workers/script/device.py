"""Calls a session with its inputs and outputs bound to the device, and identifies the GPU."""

import ctypes
import statistics
import sys
import uuid
from typing import Any

from .call_timer import time_ms

CHECKS = 5


class BoundCall:
    def __init__(self, backend: Any, feed: dict[str, Any], config: dict[str, Any]) -> None:
        """Bind the inputs and outputs to the device, or reuse the binding of a CUDA graph."""
        self._session, self._feed = backend.session, feed
        self._binding = backend.replayed or self._session.io_binding()
        self._spare = self._session.io_binding()
        if not backend.replayed:
            self._copy_in(self._binding)
            for name in backend.output_names:
                self._binding.bind_output(name, config["device"], config["device_id"])

    def _copy_in(self, binding: Any) -> None:
        for name, array in self._feed.items():
            binding.bind_cpu_input(name, array)
        binding.synchronize_inputs()

    def call(self) -> None:
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()

    def finish_check(self) -> dict[str, float]:
        """Return the ms of a call and of two reads of its outputs, to detect unfinished GPU work.

        If the GPU is still working when the call returns, the first read is slower than the second.
        """
        read = self._binding.copy_outputs_to_cpu
        rounds = [[time_ms(step) for step in (self.call, read, read)] for _ in range(CHECKS)]
        # Other programs can only add time, so the least of each is the one to go by.
        least = [min(column) for column in zip(*rounds, strict=True)]
        return dict(zip(("call_ms", "first_read_ms", "second_read_ms"), least, strict=True))

    def copies_ms(self) -> list[float]:
        """Time the copy of the inputs to the device, and the copy of the outputs back."""
        steps = (lambda: self._copy_in(self._spare), self._binding.copy_outputs_to_cpu)
        return [statistics.median(time_ms(step) for _ in range(CHECKS)) for step in steps]


def gpu_uuid(device_id: int) -> str | None:
    """Return the UUID of the GPU with this CUDA device id, without creating a context on it."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        device, uuid_bytes = ctypes.c_int(), ctypes.create_string_buffer(16)
        failed = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), device_id)
        if failed or driver.cuDeviceGetUuid_v2(uuid_bytes, device):
            return None
    except (OSError, AttributeError):
        return None
    return f"GPU-{uuid.UUID(bytes=uuid_bytes.raw)}"
