"""Describes a selection of rows from the table of kernels, for use in findings."""

from typing import Any

from onnxprof.bench.number_format import number, percent
from onnxprof.profiler.tables import title
from onnxprof.results.case import Case
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.text import some

# About what the runtime spends on dispatching a few kernels.
TINY_MS = 0.01


def slowest_layers(rows: Any) -> list[str]:
    return list(map(title, rows.sort_values("time_ms", ascending=False).itertuples()))


def cost_text(rows: Any) -> str:
    return f"{number(rows['time_ms'].sum())} ms ({percent(rows['share'].sum())})"


def types_text(rows: Any) -> str:
    return some(rows.groupby("op_type")["time_ms"].sum().sort_values(ascending=False).index)


def is_mostly(rows: Any, chosen: Any) -> bool:
    """Return whether the rows picked by the mask `chosen` take over half of the total `time_ms`."""
    return bool(rows["time_ms"][chosen].sum() > rows["time_ms"].sum() / 2)


def lacks_int8_kernels(case: Case) -> bool:
    """Return whether a case runs an int8 model on a provider that has no int8 kernels.

    Advice on single layers is pointless for such a case.
    """
    return case.precision == "int8" and bool(provider_named(case.provider).no_int8)
