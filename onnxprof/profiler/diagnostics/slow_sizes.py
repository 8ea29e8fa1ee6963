"""Sizes that cost time."""

from onnxprof.profiler.diagnostic import ExperimentDiagnostic

DIAGNOSTICS = [
    ExperimentDiagnostic(
        "fixed_sizes",
        "The model's sizes are free, so {detail} work out the same shapes in every call",
        "Export it with fixed sizes, or let tune add a branch for these.",
        fix="fixed_sizes",
    ),
    ExperimentDiagnostic(
        "awkward_sizes",
        "The runtime has a slow kernel for {layers} at these sizes",
        "Choose or pad to such sizes.",
    ),
]
