"""Batches that are too large or too small.

Finds: `rows_singly` reports a batch that is slower than its rows are one by one. `small_batches`
reports a program whose calls are faster when four are joined, unless its model has a state. Each
needs an experiment that saves 3% of a call.
Why it is slow: A large batch outgrows the cache. A small one pays a call's overhead for little
work.
Example: A segmentation model at batch 32, or a script that embeds two sentences at a time.
"""

from onnxprof.profiler.diagnostic import ExperimentDiagnostic

DIAGNOSTICS = [
    ExperimentDiagnostic(
        "rows_singly",
        "A batch of {detail} is slower than running its samples one at a time, which can happen "
        "when it outgrows the CPU cache",
        "Use a smaller batch, or let onnxprof tune loop over the samples inside the model.",
        fix="rows_singly",
    ),
    ExperimentDiagnostic(
        "small_batches",
        "The program's batches of {detail} are too small to keep the runtime busy",
        "Use a larger batch.",
    ),
]
