"""A GRU that stays in float."""

from onnxprof.profiler.diagnostic import ExperimentDiagnostic

DIAGNOSTICS = [
    ExperimentDiagnostic(
        "int8_gru",
        "The GRU in {layers} computes in float, and none of the runtime's quantisers takes it",
        "That changes the outputs a little.",
        fix="int8_gru",
        lossy=True,
    ),
]
