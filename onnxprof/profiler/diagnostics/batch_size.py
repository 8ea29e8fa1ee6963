"""A batch that is too large for the cache, or too small to keep the runtime busy."""

from onnxprof.profiler.diagnostic import ExperimentDiagnostic

DIAGNOSTICS = [
    ExperimentDiagnostic(
        "rows_singly",
        "A batch of {detail} is slower than its rows are one by one, as when it outgrows the cache",
        "Use a smaller batch, or let tune loop over the rows inside the model.",
        fix="rows_singly",
    ),
    ExperimentDiagnostic(
        "small_batches",
        "Its batches of {detail} are too small to keep the runtime busy",
        "Use a larger batch.",
    ),
]
