"""Collects what the GPU did from CUPTI, through NVIDIA's own bindings."""

import contextlib
import ctypes
import json
import time
from pathlib import Path
from typing import Any

BUFFER_BYTES = 8 << 20
OFFSET_READINGS = 20


class Activity:
    """Once it is made, every launch and every piece of device work in this process is recorded."""

    def __init__(self) -> None:
        from importlib import metadata

        # The bindings only find CUPTI if it is on the library path or has been loaded already.
        for package in ("nvidia-cuda-cupti", "nvidia-cuda-cupti-cu12"):
            with contextlib.suppress(metadata.PackageNotFoundError):
                files = metadata.files(package) or []
                for file in (each for each in files if each.name.startswith("libcupti.so")):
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
        for kind in (*self._launching, kinds.CONCURRENT_KERNEL, *self._unnamed):
            cupti.activity_enable(kind)

    def _take(self, records: list[Any]) -> None:
        for each in records:
            if each.kind in self._launching:
                self._calls.append((each.correlation_id, each.start))
            else:
                name = self._unnamed.get(each.kind) or each.name
                self._work.append((each.correlation_id, each.start, each.end, each.stream_id, name))

    def flush(self) -> None:
        """Call it before the process is paused. It also reads both clocks, as they can drift."""
        readings = []
        for _ in range(OFFSET_READINGS):
            before, cupti_ns, after = time.time_ns(), self._cupti.get_timestamp(), time.time_ns()
            readings.append((after - before, cupti_ns, (before + after) // 2))
        self._offsets.append(min(readings)[1:])
        self._cupti.activity_flush_all(1)

    def save(self, path: Path, trace_start_ns: int) -> None:
        """In the format of `measure.timing.device_times.Records`."""
        self.flush()
        clocks = [(cupti_ns, wall - trace_start_ns) for cupti_ns, wall in self._offsets]
        path.write_text(json.dumps({"calls": self._calls, "work": self._work, "clocks": clocks}))
