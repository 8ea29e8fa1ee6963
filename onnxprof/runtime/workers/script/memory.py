"""Reads this process's memory use in MB. A figure is None where the system does not report it."""

import contextlib
import sys
from pathlib import Path


def _status_mb(key: str) -> float | None:
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split(key)[1].split()[0]) * 1024 / 1e6
    return None


def peak_and_held_mb() -> list[float | None]:
    """Return this process's peak memory since this function last ran, and its current memory."""
    if sys.platform == "darwin":
        import resource

        return [resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, None]
    # On Linux, getrusage's peak would start from the parent's.
    peak_mb = _status_mb("VmHWM:")
    with contextlib.suppress(OSError):
        # This resets the peak to the memory that the process holds now.
        Path("/proc/self/clear_refs").write_text("5")
        return [peak_mb, _status_mb("VmRSS:")]
    return [peak_mb, None]
