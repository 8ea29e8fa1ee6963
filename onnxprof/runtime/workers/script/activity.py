"""Collects what the GPU did from CUPTI, through NVIDIA's own bindings."""

import contextlib
import ctypes
import json
import time
from pathlib import Path
from typing import Any

BUFFER_BYTES = 8 << 20
OFFSET_READINGS = 20


class CuptiActivity:
    """A recorder of every CUDA launch and all device work in this process, from its creation on."""

    def __init__(self) -> None:
        from importlib import metadata

        # The bindings only find CUPTI if it is on the library path or has been loaded already.
        for package in ("nvidia-cuda-cupti", "nvidia-cuda-cupti-cu12"):
            with contextlib.suppress(metadata.PackageNotFoundError):
                for file in metadata.files(package) or []:
                    if file.name.startswith("libcupti.so"):
                        ctypes.CDLL(str(file.locate()), ctypes.RTLD_GLOBAL)
                break
        from cupti import cupti

        self._cupti, kinds = cupti, cupti.ActivityKind
        self._launching = (kinds.RUNTIME, kinds.DRIVER)
        self._unnamed = {kinds.MEMCPY: "memcpy", kinds.MEMSET: "memset"}
        self._calls: list[tuple[int, int]] = []
        self._work: list[tuple[int, int, int, int, str]] = []
        self._offsets: list[tuple[int, int]] = []
        cupti.activity_register_callbacks(lambda: (BUFFER_BYTES, 0), self._take)
        for kind in (kinds.DRIVER, kinds.CONCURRENT_KERNEL, *self._unnamed):
            cupti.activity_enable(kind)
        # The bindings for CUDA 12 only record the driver's calls.
        if int(metadata.version("cupti-python").partition(".")[0]) > 12:
            cupti.activity_enable(kinds.RUNTIME)

    def _take(self, records: list[Any]) -> None:
        for record in records:
            if record.kind in self._launching:
                self._calls.append((record.correlation_id, record.start))
            else:
                name = self._unnamed.get(record.kind) or record.name
                span = record.start, record.end
                self._work.append((record.correlation_id, *span, record.stream_id, name))

    def flush(self) -> None:
        """Fetch CUPTI's buffered records, and note its clock's offset from the system clock."""
        readings = []
        for _ in range(OFFSET_READINGS):
            before, cupti_ns, after = time.time_ns(), self._cupti.get_timestamp(), time.time_ns()
            readings.append((after - before, cupti_ns, (before + after) // 2))
        self._offsets.append(min(readings)[1:])
        self._cupti.activity_flush_all(1)

    def save(self, path: Path, trace_start_ns: int) -> None:
        """Write the records as JSON, in the format of `timers.device_times.Records`."""
        self.flush()
        clocks = [(cupti_ns, wall - trace_start_ns) for cupti_ns, wall in self._offsets]
        path.write_text(json.dumps({"calls": self._calls, "work": self._work, "clocks": clocks}))
