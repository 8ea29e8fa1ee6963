"""Tensor sizes that cost time.

Finds: `fixed_sizes` reports a model that is faster with the samples' sizes built in.
`awkward_sizes` reports layers that are faster with their sizes rounded up. Each needs an experiment
that saves 3% of a call.
Why it is slow: Dynamic dimensions keep shape arithmetic from being folded, and sizes that are not
round numbers miss the fast kernels.
Example: A vision transformer that has dynamic axes, but is always fed 224×224 images.
"""

from onnxprof.profiler.diagnostic import ExperimentDiagnostic

DIAGNOSTICS = [
    ExperimentDiagnostic(
        "fixed_sizes",
        "The model has dynamic axes, so {detail} recompute the same shapes in every call",
        "Export it with fixed sizes, or let onnxprof tune add a branch for these sizes.",
        fix="fixed_sizes",
    ),
    ExperimentDiagnostic(
        "awkward_sizes",
        "The runtime has a slow kernel for {layers} at these sizes",
        "Change the layers to the faster sizes, or pad them.",
    ),
]
