"""What one case's measurements say about where its time goes. `rules` adds the known causes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from onnxprof.bench.number_format import number, percent
from onnxprof.bench.statistics import is_busy
from onnxprof.graph.graph import LOOPS
from onnxprof.graph.op_types import COPIES, TYPE_CHANGES
from onnxprof.profiler.diagnostics.small_kernels import Structure, copies, largest_loop
from onnxprof.profiler.memory import peak_text
from onnxprof.profiler.samples import contrast
from onnxprof.profiler.tables import Tables, remainder_parts, title
from onnxprof.results.case import Case
from onnxprof.runtime.devices.providers import CPU, provider_named
from onnxprof.text import counted, some

# A finding about less than this share of a call is not worth acting on.
WORTHWHILE = 0.05
# Nor is a change whose measured effect is under this share.
LEAST_EFFECT = 0.03
UNDER_CEILING = 0.4
NEAR_CEILING = 0.6
# About what the runtime spends on dispatching a few kernels.
TINY_MS = 0.01
MANY_KERNELS = 50
# A loop or a repeated subgraph is a finding from this share, if most of that is in kernels
# which take less than this.
STRUCTURE_SHARE, STEP_MS = 0.25, 0.015
# A device that is idle for more than this share of a call is not what limits it.
LAUNCH_BOUND = 0.3
# Activations are a finding from this size, and this many times that of the weights.
LARGE_MB, OVER_WEIGHTS = 100.0, 4


@dataclass(frozen=True)
class Finding:
    # A key that stays the same in later releases.
    cause: str
    affected_ms: float
    text: str
    layers: Sequence[str] = ()
    # The case that it is about, and the words for that case or its series if there are others.
    case: int | None = None
    where: str = ""
    command: str = ""
    # Whether it only says where the time is, and not why.
    descriptive: bool = False


def case_findings(tables: Tables, index: int) -> list[Finding]:
    return [
        Finding(key, *evidence, index, where(tables, index), descriptive=descriptive)
        for rules, descriptive in ((_DESCRIBING, True), (_EXPLAINING, False))
        for key, rule in rules.items()
        if (evidence := rule(tables, index))
    ]


def where(tables: Tables, index: int) -> str:
    return tables.labels[index] if len(tables.ids) > 1 else ""


def _layers(rows: Any) -> list[str]:
    return list(map(title, rows.sort_values("time_ms", ascending=False).itertuples()))


# The affected time, the text and the layers.
_Evidence = tuple[float, str, list[str]] | None


def _cost(rows: Any) -> str:
    return f"{number(rows['time_ms'].sum())} ms ({percent(rows['share'].sum())})"


def _types(rows: Any) -> str:
    return some(rows.groupby("op_type")["time_ms"].sum().sort_values(ascending=False).index)


def _mostly(rows: Any, chosen: Any) -> bool:
    """Whether the chosen rows take over half of these rows' time."""
    return bool(rows["time_ms"][chosen].sum() > rows["time_ms"].sum() / 2)


def _in_false_int8(case: Case) -> bool:
    """A note then says to use another precision, which makes advice on single layers pointless."""
    return case.precision == "int8" and bool(provider_named(case.provider).no_int8)


def _conversions(tables: Tables, index: int) -> _Evidence:
    kernels, case = tables.kernels_of[index], tables.timed[index]
    kinds = kernels["op_type"]
    rows = kernels[(kernels["origin"] == "inserted") | kinds.isin(TYPE_CHANGES)]
    rows = rows[~rows["op_type"].isin(COPIES | {"Partition"})]
    if rows["share"].sum() < WORTHWHILE:
        return None
    text = f"Layout and type conversions ({_types(rows)}) cost {_cost(rows)}."
    if _in_false_int8(case) and _mostly(rows, rows["op_type"].isin(TYPE_CHANGES)):
        text += " This provider computes the layers between them in float."
    return rows["time_ms"].sum(), text, _layers(rows)


def _of_structure(structure: Structure | None) -> _Evidence:
    """Where its kernels are large, they are the cause of its time, and it is not."""
    if not structure or (rows := structure.kernels)["share"].sum() < STRUCTURE_SHARE:
        return None
    # A loop's own time is what it spends between its steps.
    if not _mostly(rows, (rows["time_ms"] < STEP_MS * rows["calls"]) | rows["op_type"].isin(LOOPS)):
        return None
    each_us = number(1e3 * rows["time_ms"].sum() / rows["calls"].sum(), 2)
    text = f"{structure.words}. That takes {_cost(rows)}, or {each_us} µs a kernel."
    return rows["time_ms"].sum(), text, _layers(rows)


def _loop(tables: Tables, index: int) -> _Evidence:
    return _of_structure(largest_loop(tables.measurements[index].kernels, tables.kernels_of[index]))


def _copies(tables: Tables, index: int) -> _Evidence:
    return _of_structure(copies(tables.measurements[index].kernels, tables.kernels_of[index]))


def _tiny_kernels(tables: Tables, index: int) -> _Evidence:
    """Those that no loop or repeated subgraph accounts for."""
    kernels = tables.kernels_of[index]
    records = tables.measurements[index].kernels
    rows = kernels[kernels["time_ms"] < TINY_MS * kernels["calls"]]
    for structure in filter(None, (largest_loop(records, kernels), copies(records, kernels))):
        if structure.kernels["share"].sum() >= STRUCTURE_SHARE:
            rows = rows.drop(structure.kernels.index, errors="ignore")
    calls = round(rows["calls"].sum())
    if calls < MANY_KERNELS or rows["share"].sum() < 2 * WORTHWHILE:
        return None
    text = (
        f"{calls:,} kernel calls of under {TINY_MS * 1e3:g} µs each ({_types(rows)}) add up to "
        f"{_cost(rows)}."
    )
    return rows["time_ms"].sum(), text, _layers(rows)


def _under_ceiling(tables: Tables, index: int) -> _Evidence:
    kernels = tables.kernels_of[index]
    slow = kernels[(kernels["ceiling_share"] < UNDER_CEILING) & (kernels["origin"] == "model")]
    slow = slow[slow["time_ms"] >= TINY_MS * slow["calls"]]
    if slow.empty or _in_false_int8(tables.timed[index]):
        return None
    rows = slow[slow["op_type"] == slow.groupby("op_type")["lost_ms"].sum().idxmax()]
    lost_ms = rows["lost_ms"].sum()
    if lost_ms < WORTHWHILE * kernels["time_ms"].sum():
        return None
    worst: Any = next(rows.nlargest(1, "lost_ms").itertuples())
    others = f" With {counted(len(rows) - 1, 'more such kernel')} it" if len(rows) > 1 else " It"
    text = (
        f"{title(worst)} ({worst.op_type}) reaches {percent(worst.ceiling_share)} of the measured "
        f"{worst.bound} ceiling.{others} loses {number(lost_ms)} ms against that ceiling."
    )
    return lost_ms, text, _layers(rows)


def _dominant(tables: Tables, index: int) -> _Evidence:
    kernels = tables.kernels_of[index]
    op_type = str(kernels.groupby("op_type")["time_ms"].sum().idxmax())
    rows = kernels[kernels["op_type"] == op_type]
    if not rows["share"].sum() > 0.5 or op_type == "Partition":
        return None
    slowest: Any = next(rows.nlargest(1, "time_ms").itertuples())
    level = int((slowest.time_ms - rows["time_ms"] < slowest.spread_ms).sum())
    tie = f" ({level - 1} more within its spread)" if level > 1 else ""
    text = f"{op_type} takes {_cost(rows)}"
    if rows["lost_ms"].notna().all():
        reached = 1 - rows["lost_ms"].sum() / rows["time_ms"].sum()
        if reached >= NEAR_CEILING:
            # A kernel that beats its ceiling loses nothing, so `reached` stops at 1.
            height = f"{percent(reached)} of" if reached < 1 else "or above"
            bound = "memory" if _mostly(rows, rows["bound"] == "memory") else "compute"
            text += f", and runs at {height} the measured {bound} ceiling"
    text += f". The slowest {op_type} is {title(slowest)}{tie}."
    return rows["time_ms"].sum(), text, _layers(rows)


def _fallback(tables: Tables, index: int) -> _Evidence:
    kernels, measurement = tables.kernels_of[index], tables.measurements[index]
    harmless = [kernel.shape_arithmetic for kernel in measurement.kernels]
    on_cpu = kernels[(kernels["provider"] == CPU.name) & ~kernels.assign(x=harmless)["x"]]
    moves = kernels[kernels["op_type"].isin(COPIES)]
    if measurement.case.provider in (CPU.name, None) or on_cpu.empty:
        return None
    if _in_false_int8(measurement.case):
        return None
    text = (
        f"{counted(len(on_cpu), 'compute kernel')} fell back to the CPU and take {_cost(on_cpu)}; "
        f"copies between providers take {_cost(moves)}. Replace the layers that "
        f"{measurement.case.provider} lacks ({_types(on_cpu)})."
    )
    return on_cpu["time_ms"].sum() + moves["time_ms"].sum(), text, _layers(on_cpu)


def _host_copies(tables: Tables, index: int) -> _Evidence:
    row = tables.cases.iloc[index]
    extra_ms = row["latency_ms"] - row["without_copies_ms"]
    if not extra_ms >= WORTHWHILE * row["latency_ms"] or is_busy(tables.measurements[index]):
        return None
    text = (
        f"Copying inputs and outputs takes {number(extra_ms)} ms of {number(row['latency_ms'])}. "
        "Keep them on the device with I/O binding."
    )
    return extra_ms, text, []


def _launch_bound(tables: Tables, index: int) -> _Evidence:
    row, case = tables.cases.iloc[index], tables.timed[index]
    idle_ms = remainder_parts(tables, index).get("device idle", 0)
    if not idle_ms > LAUNCH_BOUND * row["without_copies_ms"]:
        return None
    graphs = provider_named(case.provider).tweaks and not case.tweaks
    advice = "Try a larger --batch" + (
        ", or onnxprof tune, which tries CUDA graphs." if graphs else "."
    )
    text = (
        f"It is bound by launches: the device is idle for {number(idle_ms)} ms of "
        f"{number(row['without_copies_ms'])}, waiting for the host. {advice}"
    )
    return idle_ms, text, []


def _samples_differ(tables: Tables, index: int) -> _Evidence:
    if not (extremes := contrast(tables, index)):
        return None
    quick, slow = extremes.quickest, extremes.slowest
    same = quick["shapes"] == slow["shapes"]
    ends = [
        f"{number(row['latency_ms'])} ms ({row['sample']}"
        + (")" if same else f", {row['shapes']})")
        for row in (quick, slow)
    ]
    text = f"Calls take from {ends[0]} to {ends[1]}" + (", at one shape." if same else ".")
    if len(added := extremes.kernels.groupby("op_type")["added_ms"].sum()):
        op_type = str(added.idxmax())
        rows = extremes.kernels[extremes.kernels["op_type"] == op_type]
        before, after = (number(rows[name].sum()) for name in ("quickest_ms", "slowest_ms"))
        text += (
            f" {op_type} grows from {before} to {after} ms, the most in {rows['layer'].iloc[0]}."
        )
    return max(extremes.mean_ms - quick["latency_ms"], 0), text, list(extremes.kernels["layer"][:1])


def _activations(tables: Tables, index: int) -> _Evidence:
    row, measurement = tables.cases.iloc[index], tables.measurements[index]
    if not row["activations_mb"] >= max(LARGE_MB, OVER_WEIGHTS * row["weights_mb"]):
        return None
    text = (
        f"Its activations take {number(row['activations_mb'])} MB, beside "
        f"{number(row['weights_mb'])} MB of weights. {peak_text(measurement)}"
    )
    return math.nan, text, [each.layer for each in measurement.alive]


_Rule = Callable[[Tables, int], _Evidence]
# The keys are published as the findings' causes, so they must stay as they are.
_DESCRIBING: dict[str, _Rule] = {
    "conversions": _conversions,
    "loop": _loop,
    "copies": _copies,
    "tiny_kernels": _tiny_kernels,
    "under_ceiling": _under_ceiling,
    "dominant": _dominant,
    "samples_differ": _samples_differ,
}
_EXPLAINING: dict[str, _Rule] = {
    "fallback": _fallback,
    "host_copies": _host_copies,
    "launch_bound": _launch_bound,
    "activations": _activations,
}
