"""A session's inputs and outputs, bound to its device."""

import ctypes
import statistics
import sys
import uuid
from typing import Any

from .call_timer import time_ms

CHECKS = 5


class Bound:
    def __init__(
        self, session: Any, feed: dict[str, Any], device: str, device_id: int, replayed: Any
    ) -> None:
        """`replayed` is the binding of a session that replays its calls, and takes no other."""
        self._session, self._feed = session, feed
        self._binding, self._spare = replayed or session.io_binding(), session.io_binding()
        if not replayed:
            self._copy_in(self._binding)
            for output in session.get_outputs():
                self._binding.bind_output(output.name, device, device_id)

    def _copy_in(self, binding: Any) -> None:
        for name, array in self._feed.items():
            binding.bind_cpu_input(name, array)
        binding.synchronize_inputs()

    def call(self) -> None:
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()

    def finish_check(self) -> dict[str, float]:
        """Work that a call has left unfinished shows up in the first read of its outputs."""
        read = self._binding.copy_outputs_to_cpu
        rounds = [[time_ms(step) for step in (self.call, read, read)] for _ in range(CHECKS)]
        # Other programs can only add time, so the least of each is the one to go by.
        least = [min(column) for column in zip(*rounds, strict=True)]
        return dict(zip(("call_ms", "first_read_ms", "second_read_ms"), least, strict=True))

    def copies_ms(self) -> list[float]:
        """The time to copy the inputs to the device, and the time to copy the outputs back."""
        steps = (lambda: self._copy_in(self._spare), self._binding.copy_outputs_to_cpu)
        return [statistics.median(time_ms(step) for _ in range(CHECKS)) for step in steps]


def gpu_uuid(device_id: int) -> str | None:
    """The GPU that CUDA gives this number. Asking the driver creates no context on it."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        device, uuid_bytes = ctypes.c_int(), ctypes.create_string_buffer(16)
        failed = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), device_id)
        if failed or driver.cuDeviceGetUuid_v2(uuid_bytes, device):
            return None
    except (OSError, AttributeError):
        return None
    return f"GPU-{uuid.UUID(bytes=uuid_bytes.raw)}"
