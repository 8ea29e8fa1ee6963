"""Summarizes what NVIDIA's driver said of a GPU while a case ran on it."""

import statistics
from collections.abc import Iterable
from typing import Any

from onnxprof.bench.number_format import percent
from onnxprof.results.measurement import Measurement
from onnxprof.text import some

# Throttling is only worth a note if it holds the SM clock under this share of the highest.
THROTTLED = 0.9


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def gpu_figures(measurement: Measurement) -> dict[str, Any]:
    """Return a case's GPU columns in `cases`."""
    use, states = measurement.gpu, measurement.gpu_states
    return {
        "gpu": use and use.model,
        "gpu_sm_mhz": _median(state.sm_mhz for state in states),
        "gpu_temperature_c": _median(state.temperature_c for state in states),
        "gpu_power_w": use and use.power_w,
        "energy_mj": use and use.energy_mj,
    }


def throttling_note(measurement: Measurement) -> str:
    """Say that the GPU held its clock down in most of a case's turns, or return ""."""
    highest_mhz, states = measurement.gpu and measurement.gpu.highest_sm_mhz, measurement.gpu_states
    slow = [
        state
        for state in states
        if state.throttled_by and state.sm_mhz and state.sm_mhz < THROTTLED * (highest_mhz or 0)
    ]
    if not slow or 2 * len(slow) < len(states):
        return ""
    # Every case should get the same words, so that the note is only shown once.
    causes = some(sorted({cause for state in slow for cause in state.throttled_by}))
    return (
        f"The GPU was throttled ({causes}), and ran below {THROTTLED:.0%} of its highest SM clock "
        f"of {highest_mhz:,} MHz. Without throttling, it may be faster."
    )


def other_jobs_sentence(measurements: Iterable[Measurement]) -> str:
    """Say how much of the GPU other programs used, or return "" if they did not disturb it."""
    shares = [state.other_jobs for m in measurements for state in m.gpu_states if state.other_jobs]
    if not shares:
        return ""
    return (
        f"Another job was using the GPU, at {percent(statistics.median(shares))} utilization. Stop "
        "it, or choose a free GPU with --provider-option device_id=N."
    )
