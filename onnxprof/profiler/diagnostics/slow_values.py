"""Layers that are slow because of the values in their weights or inputs.

Finds: `denormals_as_zero` reports weights under 1e-30. `weight_values` and `input_values` report
layers that are faster with random values of the same shape. Each needs an experiment that saves 3%
of a call.
Why it is slow: Many Intel processors compute denormal numbers very slowly, and the work of some
operators depends on their data.
Example: A CNN in which weight decay has driven unused filters almost to zero.
"""

from onnxprof.profiler.diagnostic import ExperimentDiagnostic

DIAGNOSTICS = [
    ExperimentDiagnostic(
        "denormals_as_zero",
        "Tiny weights lead to denormal numbers, which slow down {layers}",
        "Replacing those weights with zeros gives the same outputs.",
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
