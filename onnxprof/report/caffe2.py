"""Prints a result in the format of Caffe2's `net_simple` benchmark, without the log prefixes."""

from collections.abc import Iterator
from typing import Any

from onnxprof.profiler.tables import Tables, title
from onnxprof.results.sweeps import labels
from onnxprof.text import printable

_SECTIONS = (
    ("FLOP", "flops", 1e9, "GFLOP"),
    ("Feature Memory Read", "read_bytes", 1e6, "MB"),
    ("Feature Memory Written", "written_bytes", 1e6, "MB"),
    ("Parameter Memory", "parameter_bytes", 1e6, "MB"),
)


def caffe2_text(tables: Tables) -> str:
    lines = []
    names = labels(list(tables.measured.values()), without="batch", stable=True)
    for name, (index, case) in zip(names, tables.measured.items(), strict=True):
        if name:
            lines.append(f"Case: {name}")
        if case.batch:
            lines.append(f"Batch Size={case.batch}")
        estimate, row = tables.latencies[index], tables.cases.iloc[index]
        if case.workers:
            lines.append(f"Under load: {row['status']}. These times are for back-to-back calls.")
        if call_ms := row["back_to_back_ms"] if case.workers else estimate and estimate.value:
            lines.append(
                f"Main run finished. Milliseconds per iter: {call_ms:g}. "
                f"Iters per second: {1e3 / call_ms:g}"
            )
        if index in tables.timed:
            lines += _operators(tables.kernels_of[index])
    return "\n".join(map(printable, lines))


def _operators(kernels: Any) -> Iterator[str]:
    for position, kernel in enumerate(kernels.itertuples()):
        yield f"Operator #{position} ({title(kernel)}, {kernel.op_type}) {kernel.time_ms:g} ms/iter"

    def totals(column: str) -> Any:
        by_type = kernels.groupby("op_type")[column].sum(min_count=1).dropna().astype(float)
        return by_type.sort_values(ascending=False)

    yield "Time per operator type:"
    yield from (f"{time_ms:15g} {op_type}" for op_type, time_ms in totals("time_ms").items())
    for heading, column, scale, unit in _SECTIONS:
        amounts = totals(column) / scale
        if total := amounts.sum():
            yield f"{heading} per operator type:"
            for op_type, amount in amounts.items():
                yield f"{amount:15g} {unit}. {100 * amount / total:10g}%. {op_type}"
            yield f"{total:15g} {unit} in Total"
