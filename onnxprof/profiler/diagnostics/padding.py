"""Padded positions in batches of sequences.

Finds: `cut_padding` reports calls in which 10% of the positions or more are padding.
`unsorted_batches` reports a program whose rows need less padding when sorted by length, unless its
model has a state. Each needs an experiment that saves 3% of a call.
Why it is slow: A mask only hides the padded positions. They cost as much as real ones.
Example: A BERT model whose tokenizer is called with `padding="max_length"`.
"""

from onnxprof.profiler.diagnostic import ExperimentDiagnostic

DIAGNOSTICS = [
    ExperimentDiagnostic(
        "cut_padding",
        "{detail} of the positions are padding, and the mask saves none of their work",
        "Pad only to the longest row, or let tune cut the rows inside the model.",
        fix="cut_padding",
    ),
    ExperimentDiagnostic(
        "unsorted_batches",
        "Its batches mix short rows with long ones, so {detail} of their positions are padding",
        "Sort by length before batching.",
    ),
]
