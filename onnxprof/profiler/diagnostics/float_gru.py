"""A GRU that stays in float.

Finds: `int8_gru` reports a GRU for which an experiment in int8 saves 3% of a call.
Why it is slow: None of ONNX Runtime's quantizers handles GRU, so it keeps its float weights.
Example: A speech enhancement model with a large GRU, even after `quantize_dynamic`.
"""

from onnxprof.profiler.diagnostic import ExperimentDiagnostic

DIAGNOSTICS = [
    ExperimentDiagnostic(
        "int8_gru",
        "The GRU in {layers} computes in float, and ONNX Runtime's quantizers do not support it",
        "Quantizing it changes the outputs a little.",
        fix="int8_gru",
        lossy=True,
    ),
]
