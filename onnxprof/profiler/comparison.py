"""Compares B with A: the ratio of their times, and the operators and layers that explain it."""

import math
import re
from collections import Counter, defaultdict
from enum import Enum
from functools import partial
from itertools import chain
from typing import Any

import pandas as pd
from msgspec.structs import replace

from onnxprof.bench.statistics import Estimate, ratio, verdict
from onnxprof.graph.op_types import family
from onnxprof.profiler.noise import change_noise_ms
from onnxprof.profiler.quality_summary import broken_limits, changed_cases, has_limits
from onnxprof.profiler.tables import Tables, score_figures, table, title
from onnxprof.results import columns
from onnxprof.results.recording import CompareRecording
from onnxprof.results.sweeps import labels
from onnxprof.runtime.devices.providers import is_pytorch

# What the runtime's quantizer and fp16 converter append to the name of a layer that they replace.
_CONVERTED = re.compile(r"_quant(_\w+)?$|_MatMul(_quant\w*)?$|_(in|out)put_cast_?\d+$")
# For the report, each row also lists the layers that are counted in it.
_WITH_MEMBERS = columns.CHANGES | {"members": None}


def pair_labels(tables: Tables[CompareRecording]) -> list[str]:
    cases = (tables.measurements[a].case for a, _ in tables.recording.pairs)
    return labels([replace(case, side="") for case in cases], stable=True)


def pair_ratios(tables: Tables[CompareRecording]) -> list[Estimate | None]:
    measurements, measured = tables.measurements, tables.measured.keys()
    pairs = tables.recording.pairs
    return [
        ratio(measurements[a], measurements[b]) if {a, b} <= measured else None for a, b in pairs
    ]


def comparison_table(tables: Tables[CompareRecording]) -> pd.DataFrame:
    first, second = (list(side) for side in zip(*tables.recording.pairs, strict=True))
    a, b, ratios = tables.cases.iloc[first], tables.cases.iloc[second], pair_ratios(tables)
    limited = has_limits(tables.recording)
    broken, checked = broken_limits(tables), changed_cases(tables)
    values = {
        "batch": a["batch"].array,
        "ratio": [estimate and estimate.value for estimate in ratios],
        "ratio_low": [estimate and estimate.low for estimate in ratios],
        "ratio_high": [estimate and estimate.high for estimate in ratios],
        "verdict": list(map(partial(_verdict, tables), tables.recording.pairs, ratios)),
        "pair": pair_labels(tables),
        "a": a["case"].array,
        "a_ms": a["latency_ms"].array,
        "b": b["case"].array,
        "b_ms": b["latency_ms"].array,
        **{
            name: b[name].array if tables.recording.paired else None
            for name in ("output_error", "error_samples", *score_figures(None))
        },
        "within_limits": [i not in broken if limited and i in checked else None for i in second],
    }
    return table(pd.DataFrame(values), columns.COMPARISON)


def _verdict(tables: Tables, pair: tuple[int, int], estimate: Estimate | None) -> str:
    """Return the verdict on case B's speed relative to case A's, such as "faster" or "slower".

    A case that could not keep up with the request rate of a load test counts as the slower one.
    """
    a, b = (tables.measurements[index] for index in pair)
    if a.overload and b.turns:
        return "faster"
    return "slower" if b.overload and a.turns else verdict(estimate)


class SpeedCheck(Enum):
    PASSED, TRIPPED, UNDECIDED = range(3)


def speed_check(tables: Tables[CompareRecording]) -> tuple[SpeedCheck, str]:
    """Check whether model B is slower than model A by more than `--fail-above` allows.

    Return the outcome and a sentence that explains it, or PASSED and "" if the flag was not given.
    """
    recording, pairs = tables.recording, comparison_table(tables)
    if (allowed := recording.fail_above) is None:
        return SpeedCheck.PASSED, ""
    limit = f"{100 * allowed:g}%"
    overloaded = pairs["ratio"].isna() & (pairs["verdict"] == "slower")
    if (overloaded | (pairs["ratio_low"] > 1 + allowed)).any():
        return SpeedCheck.TRIPPED, f"B is slower than A by more than {limit}."
    if (pairs["ratio_high"] <= 1 + allowed).all():
        return SpeedCheck.PASSED, f"B is not slower than A by more than {limit}."
    least = (1 + allowed) * (pairs["ratio"] / pairs["ratio_low"]).max(skipna=False)
    when = f"B taking less than {least:.2f} times as long as A"
    if math.isnan(least):
        when = "any slowdown"
    how = "Raise --budget" if recording.paired else "Compare the models instead of saved results"
    how = "Lower --rate" if any(m.overload for m in recording.measurements) else how
    return SpeedCheck.UNDECIDED, (
        f"A slowdown of over {limit} is neither confirmed nor ruled out. The timings are too noisy "
        f"for --fail-above to detect {when}. {how} for a more precise answer."
    )


def changes_table(tables: Tables[CompareRecording]) -> pd.DataFrame:
    pairs = zip(tables.recording.pairs, pair_labels(tables), strict=True)
    rows = [row for cases, name in pairs for row in _change_rows(tables, cases, name)]
    return table(rows, columns.CHANGES)


def pair_changes(tables: Tables[CompareRecording], pair: int) -> pd.DataFrame:
    """Return how the time of each operator family and each layer changed, the largest first.

    The table is empty unless both cases of the pair have kernel times.
    """
    return changes_between(tables, *tables.recording.pairs[pair], pair_labels(tables)[pair])


def changes_between(tables: Tables, a: int, b: int, name: str = "") -> pd.DataFrame:
    """Return how the time of each operator family and each layer differs between two cases."""
    return table(_change_rows(tables, (a, b), name), _WITH_MEMBERS)


def _change_rows(tables: Tables, cases: tuple[int, int], name: str) -> list[dict[str, Any]]:
    if not set(cases) <= tables.timed.keys():
        return []
    sides: list[list[Any]] = [list(tables.kernels_of[index].itertuples()) for index in cases]
    families = [[_family(kernel) for kernel in side] for side in sides]
    layers = shared_names(sides)
    if any(is_pytorch(tables.timed[index].provider) for index in cases):
        layers = _as_modules(sides, layers)
    measurements = [tables.measurements[index] for index in cases]
    return [
        {"pair": name, "level": level, **row, "noise_ms": noise[row["name"]]}
        for level, keys in (("family", families), ("layer", layers))
        if (noise := change_noise_ms(measurements, keys))
        for row in _changes(sides, keys)
    ]


def shared_names(sides: list[list[Any]]) -> list[list[str]]:
    """Name the kernels of several cases so that those computing the same layers share a name.

    `sides` holds one list of kernels for each case, and the result holds one list of names for
    each.
    """
    layer_of = _shared_layers([kernel for side in sides for kernel in side])
    return [[layer_of[_keys(kernel)[0]] for kernel in side] for side in sides]


def _as_modules(sides: list[list[Any]], names: list[list[str]]) -> list[list[str]]:
    """Replace the kernels' `names` with PyTorch module names, since PyTorch is timed by module.

    Kernels that share a name all get the module of the slowest among them.
    """
    named = zip(chain(*sides), chain(*names), strict=True)
    module_of = {
        name: kernel.module if isinstance(kernel.module, str) else name
        for kernel, name in sorted(named, key=lambda pair: pair[0].time_ms)
    }
    both = set.intersection(*({module_of[name] for name in side} for side in names))

    def shared(module: str) -> str:
        """Return `module` or its nearest parent, whichever was timed in both compared cases."""
        above = (module.rsplit(".", depth)[0] for depth in range(module.count(".") + 1))
        return next((outer for outer in above if outer in both), module)

    return [[shared(module_of[name]) for name in side] for side in names]


def real_changes(changes: pd.DataFrame) -> pd.DataFrame:
    """Return the rows whose time difference, `change_ms`, is larger than the measurement noise."""
    return changes[changes["change_ms"].abs() > changes["noise_ms"]]


def _family(kernel: Any) -> str:
    """Return a kernel's operator family, by its ONNX type and not a provider's, such as Eltwise."""
    renamed = kernel.layer_types and kernel.implementation_inferred is False
    return family(kernel.layer_types[0] if renamed else kernel.op_type)


def inserted_name(op_type: str) -> str:
    """Return the name of the row of changes that has all the inserted kernels of a type."""
    return f"{op_type} (inserted)"


def _keys(kernel: Any) -> list[str]:
    if kernel.origin == "inserted":
        return [inserted_name(kernel.op_type)]
    return [_CONVERTED.sub("", name) for name in kernel.layers or [title(kernel)]]


def _shared_layers(kernels: list[Any]) -> dict[str, str]:
    """Map each layer's name to a name that it shares with all the layers that are fused with it."""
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
    # For each name and each side, the time of each operator type.
    times: dict[str, Any] = defaultdict(lambda: [Counter(), Counter()])
    members: dict[str, list[str]] = defaultdict(list)
    for side, (kernels, names) in enumerate(zip(sides, keys, strict=True)):
        for kernel, name in zip(kernels, names, strict=True):
            members[name] += kernel.layers
            times[name][side][kernel.op_type] += kernel.time_ms
    rows = [
        {
            "name": name,
            "a_ms": a.total(),
            "b_ms": b.total(),
            "change_ms": b.total() - a.total(),
            "members": list(dict.fromkeys(members[name])),
            "a_op_types": [op for op, _ in a.most_common()],
            "b_op_types": [op for op, _ in b.most_common()],
        }
        for name, (a, b) in times.items()
    ]
    return sorted(rows, key=lambda row: -abs(row["change_ms"]))
