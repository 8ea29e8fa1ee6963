"""What a case's memory is made of."""

from onnxprof.bench.number_format import number
from onnxprof.results.measurement import Alive, Measurement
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


def peak_layer(measurement: Measurement) -> str:
    kernel = max(measurement.kernels, key=lambda each: each.live_bytes or 0)
    return (kernel.layers or [kernel.name])[0]


def skip_connections(measurement: Measurement) -> list[Alive]:
    least = WORTH_NAMING * sum(each.bytes for each in measurement.alive)
    held = (each for each in measurement.alive if each.held_over >= SKIPPED_KERNELS)
    return [each for each in held if each.read_by and each.bytes >= least]


def peak_text(measurement: Measurement) -> str:
    """Empty if the activations are unknown."""
    if not measurement.alive:
        return ""
    text = (
        f"Activations peak at {peak_layer(measurement)}, with "
        f"{counted(len(measurement.alive), 'tensor')} alive."
    )
    for each in skip_connections(measurement)[:1]:
        text += (
            f" A skip connection holds {each.tensor} ({number(each.bytes / 1e6)} MB) from "
            f"{each.layer} "
            f"until {each.read_by}."
        )
    return text
