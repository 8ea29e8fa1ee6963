"""B against A: the ratio of their times, and the operators and layers that explain it."""

import re
from collections import defaultdict
from typing import Any

import pandas as pd

from onnxprof.analysis.statistics import ratio, verdict
from onnxprof.analysis.tables import Tables, title
from onnxprof.model.op_types import family
from onnxprof.results.case import labels

CHANGE_COLUMNS = "pair level name a_ms b_ms change_ms a_op_types b_op_types".split()
# What the runtime's quantiser and fp16 converter append to the name of a layer that they replace.
_CONVERTED = re.compile(r"_quant(_\w+)?$|_MatMul(_quant\w*)?$|_(in|out)put_cast_?\d+$")


def pair_labels(tables: Tables) -> list[str]:
    return labels([tables.measurements[a].case for a, _ in tables.recording.pairs])


def comparison_table(tables: Tables) -> pd.DataFrame:
    rows = []
    for name, (a, b) in zip(pair_labels(tables), tables.recording.pairs, strict=True):
        first, second = tables.measurements[a], tables.measurements[b]
        estimate = ratio(first, second) if {a, b} <= tables.measured.keys() else None
        rows.append(
            {
                "batch": first.case.batch,
                "ratio": estimate and estimate.value,
                "ratio_low": estimate and estimate.low,
                "ratio_high": estimate and estimate.high,
                "verdict": verdict(estimate),
                "pair": name,
                "a": tables.ids[a],
                "b": tables.ids[b],
                "a_ms": tables.cases["latency_ms"][a],
                "b_ms": tables.cases["latency_ms"][b],
                "output_error": second.output_error if tables.recording.paired else None,
            }
        )
    numbers = dict.fromkeys(["ratio", "ratio_low", "ratio_high", "output_error"], "float64")
    return pd.DataFrame(rows).astype({"batch": "Int64", **numbers})


def changes_table(tables: Tables) -> pd.DataFrame:
    """For each pair, the largest change first."""
    rows: list[dict[str, Any]] = []
    for name, pair in zip(pair_labels(tables), tables.recording.pairs, strict=True):
        if set(pair) <= tables.timed.keys():
            sides: list[list[Any]] = [list(tables.kernels_of[i].itertuples()) for i in pair]
            layer_of = _shared_layers([kernel for side in sides for kernel in side])
            families = [[_family(kernel) for kernel in side] for side in sides]
            layers = [[layer_of[_keys(kernel)[0]] for kernel in side] for side in sides]
            for level, keys in (("family", families), ("layer", layers)):
                rows += [{"pair": name, "level": level, **row} for row in _changes(sides, keys)]
    return pd.DataFrame(rows, columns=CHANGE_COLUMNS)


def _family(kernel: Any) -> str:
    """A provider's own names for its kernels, such as Eltwise, give way to the layer's type."""
    renamed = kernel.layer_types and not pd.isna(kernel.implementation)
    return family(kernel.layer_types[0] if renamed else kernel.op_type)


def _keys(kernel: Any) -> list[str]:
    if kernel.origin == "inserted":
        return [f"{kernel.op_type} (inserted)"]
    return [_CONVERTED.sub("", name) for name in kernel.layers or [title(kernel)]]


def _shared_layers(kernels: list[Any]) -> dict[str, str]:
    """Layers that either side fuses can only be compared together, under one of their names."""
    leader: dict[str, str] = {}

    def find(name: str) -> str:
        while leader.setdefault(name, name) != name:
            leader[name] = leader[leader[name]]
            name = leader[name]
        return name

    for kernel in sorted(kernels, key=lambda kernel: kernel.time_ms):
        main, *others = _keys(kernel)
        for name in [main, *others]:
            leader[find(name)] = find(main)
    return {name: find(name) for name in list(leader)}


def _changes(sides: list[list[Any]], keys: list[list[str]]) -> list[dict[str, Any]]:
    times: dict[str, list[dict[str, float]]] = defaultdict(lambda: [{}, {}])
    for side, (kernels, names) in enumerate(zip(sides, keys, strict=True)):
        for kernel, name in zip(kernels, names, strict=True):
            by_type = times[name][side]
            by_type[kernel.op_type] = by_type.get(kernel.op_type, 0) + kernel.time_ms
    rows: list[dict[str, Any]] = [
        {
            "name": name,
            "a_ms": sum(a.values()),
            "b_ms": sum(b.values()),
            "change_ms": sum(b.values()) - sum(a.values()),
            "a_op_types": sorted(a, key=a.__getitem__, reverse=True),
            "b_op_types": sorted(b, key=b.__getitem__, reverse=True),
        }
        for name, (a, b) in times.items()
    ]
    return sorted(rows, key=lambda row: -abs(row["change_ms"]))
