"""Layers that are slow because of the values in their weights or inputs."""

from onnxprof.profiler.diagnostic import ExperimentDiagnostic

DIAGNOSTICS = [
    ExperimentDiagnostic(
        "denormals_as_zero",
        "Weights so small that their products are denormal slow down {layers}",
        "Zeros in their place give the same outputs.",
        fix="denormals_as_zero",
    ),
    ExperimentDiagnostic(
        "weight_values",
        "The values of the weights are what slows down {layers} ({detail})",
        "Look for weights that are tiny, infinite or NaN.",
    ),
    ExperimentDiagnostic(
        "input_values",
        "The values of the inputs are what slows down {layers} ({detail})",
        "Look for inputs that are tiny or huge, or that the work depends on.",
    ),
]
