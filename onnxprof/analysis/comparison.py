"""B against A: the ratio of their times, and the operators and layers that explain it."""

import re
from collections import defaultdict
from typing import Any

import pandas as pd
from msgspec.structs import replace

from onnxprof.analysis.noise import change_noise_ms
from onnxprof.analysis.statistics import Estimate, ratio, verdict
from onnxprof.analysis.tables import Tables, table, title
from onnxprof.model.op_types import family
from onnxprof.results import columns
from onnxprof.results.sweeps import labels

# What the runtime's quantiser and fp16 converter append to the name of a layer that they replace.
_CONVERTED = re.compile(r"_quant(_\w+)?$|_MatMul(_quant\w*)?$|_(in|out)put_cast_?\d+$")


def pair_labels(tables: Tables) -> list[str]:
    return labels(
        [replace(tables.measurements[a].case, side="") for a, _ in tables.recording.pairs]
    )


def pair_ratios(tables: Tables) -> list[Estimate | None]:
    found, measured = tables.measurements, tables.measured.keys()
    pairs = tables.recording.pairs
    return [ratio(found[a], found[b]) if {a, b} <= measured else None for a, b in pairs]


def comparison_table(tables: Tables) -> pd.DataFrame:
    first, second = (list(side) for side in zip(*tables.recording.pairs, strict=True))
    a, b, ratios = tables.cases.iloc[first], tables.cases.iloc[second], pair_ratios(tables)
    values = {
        "batch": a["batch"].array,
        "ratio": [each and each.value for each in ratios],
        "ratio_low": [each and each.low for each in ratios],
        "ratio_high": [each and each.high for each in ratios],
        "verdict": [
            _verdict(tables, pair, each)
            for pair, each in zip(tables.recording.pairs, ratios, strict=True)
        ],
        "pair": pair_labels(tables),
        **{"a": a["case"].array, "a_ms": a["latency_ms"].array},
        **{"b": b["case"].array, "b_ms": b["latency_ms"].array},
        **{
            name: b[name].array if tables.recording.paired else None
            for name in ("output_error", "error_samples")
        },
    }
    return table(pd.DataFrame(values), columns.COMPARISON)


def _verdict(tables: Tables, pair: tuple[int, int], estimate: Estimate | None) -> str:
    """A side that cannot hold the rate has no ratio, but is slower than one that can."""
    a, b = (tables.measurements[index] for index in pair)
    if a.overload and b.turns:
        return "faster"
    return "slower" if b.overload and a.turns else verdict(estimate)


def changes_table(tables: Tables) -> pd.DataFrame:
    pairs = range(len(tables.recording.pairs))
    return table([row for pair in pairs for row in _change_rows(tables, pair)], columns.CHANGES)


def pair_changes(tables: Tables, pair: int) -> pd.DataFrame:
    """At each level, the largest change first. It is empty without kernel times on both sides."""
    return table(_change_rows(tables, pair), columns.CHANGES)


def _change_rows(tables: Tables, pair: int) -> list[dict[str, Any]]:
    cases, name = tables.recording.pairs[pair], pair_labels(tables)[pair]
    if not set(cases) <= tables.timed.keys():
        return []
    sides: list[list[Any]] = [list(tables.kernels_of[index].itertuples()) for index in cases]
    layer_of = _shared_layers([kernel for side in sides for kernel in side])
    families = [[_family(kernel) for kernel in side] for side in sides]
    layers = [[layer_of[_keys(kernel)[0]] for kernel in side] for side in sides]
    measurements = [tables.measurements[index] for index in cases]
    return [
        {"pair": name, "level": level, **row, "noise_ms": noise[row["name"]]}
        for level, keys in (("family", families), ("layer", layers))
        if (noise := change_noise_ms(measurements, keys))
        for row in _changes(sides, keys)
    ]


def real_changes(changes: pd.DataFrame) -> pd.DataFrame:
    """The changes that exceed their noise."""
    return changes[changes["change_ms"].abs() > changes["noise_ms"]]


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
    # Importing this takes a noticeable time, and only comparisons need it.
    from scipy.cluster.hierarchy import DisjointSet

    fused = DisjointSet(name for kernel in kernels for name in _keys(kernel))
    name_of: dict[str, str] = {}
    for kernel in sorted(kernels, key=lambda kernel: kernel.time_ms):
        main, *others = _keys(kernel)
        name = name_of.get(fused[main], main)
        for other in others:
            fused.merge(main, other)
        name_of[fused[main]] = name
    return {layer: name_of[fused[layer]] for layer in fused}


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
