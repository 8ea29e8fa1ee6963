"""A Loop that does more work than its steps need."""

from onnxprof.profiler.diagnostic import ExperimentDiagnostic

DIAGNOSTICS = [
    ExperimentDiagnostic(
        "batch_steps",
        "The steps of {detail} run one after another, though none needs an earlier one",
        "That gives the same outputs, and needs more memory.",
        fix="batch_steps",
    ),
    ExperimentDiagnostic(
        "scan_outputs",
        "A Loop copies all that it has collected in every step, in {layers}",
        "That gives the same outputs.",
        fix="scan_outputs",
    ),
]
