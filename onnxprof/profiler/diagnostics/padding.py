"""Padded positions, which cost as much as real ones."""

from onnxprof.profiler.diagnostic import ExperimentDiagnostic

DIAGNOSTICS = [
    ExperimentDiagnostic(
        "cut_padding",
        "{detail} of the positions are padding, and the mask saves none of their work",
        "Pad only to the longest row, or let tune cut the rows inside the model.",
        fix="cut_padding",
    ),
    ExperimentDiagnostic(
        "unsorted_batches",
        "Its batches mix short rows with long ones, so {detail} of their positions are padding",
        "Sort by length before batching.",
    ),
]
