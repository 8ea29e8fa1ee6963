"""A decoder that is called without a key-value cache."""

from onnxprof.profiler.diagnostic import ExperimentDiagnostic

DIAGNOSTICS = [
    ExperimentDiagnostic(
        "repeated_prefix",
        "Its calls feed {detail} again from the start each time that it has grown",
        "Keep the model's keys and values, and feed only what is new. Attending to those will "
        "take back some of the gain.",
    ),
]
