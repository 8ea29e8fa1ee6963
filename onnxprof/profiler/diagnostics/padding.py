"""Padded positions in batches of sequences.

Finds: `padding` reports your own inputs if their attention mask marks 10% of the positions or more
as padding. `cut_padding` replaces it once an experiment without the padding saves 3% of a call.
`unsorted_batches` reports a program whose rows are 3% faster when sorted by length, unless its
model has a state.
Why it is slow: A mask only hides the padded positions. They cost as much as real ones.
Example: A BERT model whose tokenizer is called with `padding="max_length"`.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from onnxprof.bench.number_format import number, percent
from onnxprof.profiler.diagnostic import ExperimentDiagnostic, Finding, Role, TimingDiagnostic
from onnxprof.results.measurement import Measurement
from onnxprof.text import counted

if TYPE_CHECKING:
    from onnxprof.profiler.tables import Tables

# With less padding than this, cutting it costs about what it saves.
MIN_PADDING = 0.1


def _advice(measurement: Measurement) -> str:
    padding = measurement.padding
    if not padding:
        return ""
    if padding.is_fixed_length:
        return "The model takes only this length, so export it with a dynamic sequence axis first."
    if padding.past_longest >= MIN_PADDING / 2:
        return 'Pad each batch only to the length of its longest row, as padding="longest" does.'
    return "The batches already end at their longest row, so batch rows of similar length together."


def _cutting_advice(measurement: Measurement) -> str:
    also = "onnxprof tune can also trim the padding inside the model."
    return f"{_advice(measurement)} {also}".strip()


def _padding(tables: "Tables", index: int) -> Iterator[Finding]:
    measurement, latency = tables.measurements[index], tables.latencies[index]
    if latency and (padding := measurement.padding) and padding.share >= MIN_PADDING:
        ends = dict.fromkeys(map(percent, (padding.least, padding.most)))
        spread = f" ({' to '.join(ends)} in a call)" * (len(ends) > 1)
        text = (
            f"In {counted(padding.batches, 'sampled call')}, {padding.mask} marks "
            f"{percent(padding.share)} of the positions as padding{spread}. They cost as much as "
            f"real ones, which is about {number(padding.share * latency.value)} ms of a call. "
            f"{_advice(measurement)}"
        )
        yield Finding(padding.share * latency.value, text)


DIAGNOSTICS = [
    TimingDiagnostic("padding", _padding, False, role=Role.CAUSE, hidden_by="cut_padding"),
    ExperimentDiagnostic(
        "cut_padding",
        "{detail} of the positions are padding, and the mask saves none of their work",
        _cutting_advice,
        fix="cut_padding",
    ),
    ExperimentDiagnostic(
        "unsorted_batches",
        "The batches mix short rows with long ones, so {detail} of their positions are padding",
        "Sort by length before batching.",
    ),
]
