"""Describes a case's memory: its weights, its activations, and where those peak."""

from onnxprof.bench.number_format import number
from onnxprof.results.measurement import Measurement
from onnxprof.text import counted

# A tensor that is held while this many other kernels run is on a skip connection.
SKIPPED_KERNELS = 1
# It is worth naming if it is this share of the activations.
WORTH_NAMING = 0.1


def memory_figures(measurement: Measurement) -> dict[str, float | None]:
    live = [kernel.live_bytes for kernel in measurement.kernels if kernel.live_bytes is not None]
    held, weights = measurement.resident, measurement.weight_bytes
    return {
        "weights_mb": None if weights is None else weights / 1e6,
        "activations_mb": max(live) / 1e6 if live else None,
        "runtime_mb": held.runtime_mb if held else None,
        "load_spike_mb": max(held.loading_peak_mb - held.loaded_mb, 0) if held else None,
    }


def peak_text(measurement: Measurement) -> str:
    """Return sentences on where the activations peak, or "" if they are unknown."""
    if not measurement.alive:
        return ""
    peak = max(measurement.kernels, key=lambda kernel: kernel.live_bytes or 0)
    layer, alive = peak.main_layer, measurement.alive
    text = f"Activations peak at {layer}, with {counted(len(alive), 'tensor')} in memory."
    least_bytes = WORTH_NAMING * sum(tensor.bytes for tensor in alive)
    for held in alive:
        if held.held_over >= SKIPPED_KERNELS and held.read_by and held.bytes >= least_bytes:
            return (
                f"{text} A skip connection holds {held.tensor} ({number(held.bytes / 1e6)} MB) "
                f"from {held.layer} until {held.read_by}."
            )
    return text
