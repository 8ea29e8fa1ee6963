"""A few sentences on what to change, ranked by the milliseconds at stake in one call."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from onnxprof.analysis.samples import contrast
from onnxprof.analysis.scaling import swept_axes
from onnxprof.analysis.statistics import is_busy, per_sample_ratio, ratio, verdict
from onnxprof.analysis.tables import Tables, remainder_parts, title
from onnxprof.analysis.wording import factor, number, percent
from onnxprof.measure.providers import CPU, is_cpu, provider_named
from onnxprof.model.op_types import COPIES, TYPE_CHANGES, is_heavy
from onnxprof.results.case import SETTING_AXES, Case
from onnxprof.results.sweeps import labels, series
from onnxprof.text import counted, some

MOST_FINDINGS = 5
# A finding about less than this share of a call is not worth acting on.
WORTHWHILE = 0.05
UNDER_CEILING = 0.4
NEAR_CEILING = 0.6
# About what the runtime spends on dispatching a few kernels.
TINY_MS = 0.01
MANY_KERNELS = 50
# A device that is idle for more than this share of a call is not what limits it.
LAUNCH_BOUND = 0.3
NOISY_WIDTH = 0.05
# Throughput within this factor of the best has levelled off.
LEVEL = 1.1


@dataclass(frozen=True)
class Finding:
    stake_ms: float
    text: str
    # The case or series that it is about. Empty if there is only one.
    where: str = ""

    def times(self, calls: int, where: str) -> "Finding":
        """With the stake of that many calls."""
        return replace(self, stake_ms=self.stake_ms * calls, where=where)


def case_findings(tables: Tables, index: int) -> list[Finding]:
    return [Finding(*found) for rule in _CASE_RULES if (found := rule(tables, index))]


def findings(tables: Tables) -> list[Finding]:
    """The weightiest finding of each kind. Kernels are judged at each sweep's smallest size."""
    larger = {i for a in swept_axes(tables) for g in series(tables.measured, a) for i in g[1:]}
    kinds: list[list[Finding]] = [
        [
            Finding(*found, tables.labels[index] if len(tables.ids) > 1 else "")
            for index in tables.timed.keys() - larger
            if (found := rule(tables, index))
        ]
        for rule in _CASE_RULES
    ]
    kinds += [list(_batching(tables)), list(_noise(tables))]
    kinds += [list(_settings(tables, axis.name, larger)) for axis in SETTING_AXES]
    best = [max(kind, key=lambda finding: finding.stake_ms) for kind in kinds if kind]
    return sorted(best, key=lambda finding: -finding.stake_ms)[:MOST_FINDINGS]


_Found = tuple[float, str] | None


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


def _conversions(tables: Tables, index: int) -> _Found:
    kernels, case = tables.kernels_of[index], tables.timed[index]
    kinds = kernels["op_type"]
    rows = kernels[(kernels["origin"] == "inserted") | kinds.isin(TYPE_CHANGES)]
    rows = rows[~rows["op_type"].isin(COPIES | {"Partition"})]
    if rows["share"].sum() < WORTHWHILE:
        return None
    advice = f"Try --opt extended {case.opt or 'all'} to see whether the changed layout pays."
    if _mostly(rows, rows["op_type"].isin(TYPE_CHANGES)):
        advice = "Keep more neighbouring layers in one precision, or try another --int8-recipe."
        if _in_false_int8(case):
            advice = "This provider computes the layers between them in float."
    elif case.opt != "all" or not is_cpu(case.provider):
        advice = "They stand around layers that this provider runs in another layout."
    text = f"Layout and type conversions ({_types(rows)}) cost {_cost(rows)}. {advice}"
    return rows["time_ms"].sum(), text


def _tiny_kernels(tables: Tables, index: int) -> _Found:
    kernels = tables.kernels_of[index]
    rows = kernels[kernels["time_ms"] < TINY_MS * kernels["calls"]]
    calls = round(rows["calls"].sum())
    if calls < MANY_KERNELS or rows["share"].sum() < 2 * WORTHWHILE:
        return None
    return rows["time_ms"].sum(), (
        f"{calls:,} kernel calls of under {TINY_MS * 1e3:g} µs each ({_types(rows)}) add up to "
        f"{_cost(rows)}. Export with fixed shapes so that they fold or fuse, or use a larger batch."
    )


def _under_ceiling(tables: Tables, index: int) -> _Found:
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
    advice = "Try another --provider, or replace or fuse the layer."
    if is_heavy(worst.op_type):
        advice = "Time it alone with onnxprof ops, or try another --provider."
    return lost_ms, (
        f"{title(worst)} ({worst.op_type}) reaches {percent(worst.ceiling_share)} of the measured "
        f"{worst.bound} ceiling.{others} loses {number(lost_ms)} ms against that ceiling. {advice}"
    )


def _dominant(tables: Tables, index: int) -> _Found:
    kernels, case = tables.kernels_of[index], tables.timed[index]
    op_type = str(kernels.groupby("op_type")["time_ms"].sum().idxmax())
    rows = kernels[kernels["op_type"] == op_type]
    if not rows["share"].sum() > 0.5 or op_type == "Partition":
        return None
    slowest: Any = next(rows.nlargest(1, "time_ms").itertuples())
    level = int((slowest.time_ms - rows["time_ms"] < slowest.spread_ms).sum())
    tie = f" ({level - 1} more within its spread)" if level > 1 else ""
    text = f"{op_type} takes {_cost(rows)}, and its slowest layer is {title(slowest)}{tie}."
    if rows["lost_ms"].notna().all():
        reached = 1 - rows["lost_ms"].sum() / rows["time_ms"].sum()
        if reached >= NEAR_CEILING:
            # A kernel that beats its ceiling loses nothing, so `reached` stops at 1.
            height = f"{percent(reached)} of" if reached < 1 else "or above"
            by_memory = _mostly(rows, rows["bound"] == "memory")
            cure = "moving fewer bytes" if by_memory else "cheaper arithmetic or less of it"
            text += f" At {height} the measured ceiling, only {cure} will help much."
    tried = {each.precision for each in tables.measured.values()}
    if is_heavy(op_type) and tried == {"fp32"}:
        text += f" Try --precision fp32 {provider_named(case.provider).precisions[0]}."
    return rows["time_ms"].sum(), text


def _fallback(tables: Tables, index: int) -> _Found:
    kernels, measurement = tables.kernels_of[index], tables.measurements[index]
    harmless = [kernel.shape_arithmetic for kernel in measurement.kernels]
    on_cpu = kernels[(kernels["provider"] == CPU.name) & ~kernels.assign(x=harmless)["x"]]
    copies = kernels[kernels["op_type"].isin(COPIES)]
    if measurement.case.provider in (CPU.name, None) or on_cpu.empty:
        return None
    if _in_false_int8(measurement.case):
        return None
    return on_cpu["time_ms"].sum() + copies["time_ms"].sum(), (
        f"{counted(len(on_cpu), 'compute kernel')} fell back to the CPU and take {_cost(on_cpu)}; "
        f"copies between providers take {_cost(copies)}. Replace the layers that "
        f"{measurement.case.provider} lacks ({_types(on_cpu)})."
    )


def _host_copies(tables: Tables, index: int) -> _Found:
    row = tables.cases.iloc[index]
    extra_ms = row["latency_ms"] - row["without_copies_ms"]
    if not extra_ms >= WORTHWHILE * row["latency_ms"] or is_busy(tables.measurements[index]):
        return None
    return extra_ms, (
        f"Copying inputs and outputs takes {number(extra_ms)} ms of {number(row['latency_ms'])}. "
        "Keep them on the device with I/O binding."
    )


def _launch_bound(tables: Tables, index: int) -> _Found:
    row, case = tables.cases.iloc[index], tables.timed[index]
    idle_ms = remainder_parts(tables, index).get("device idle", 0)
    if not idle_ms > LAUNCH_BOUND * row["without_copies_ms"]:
        return None
    graphs = provider_named(case.provider).tweaks and not case.tweaks
    advice = "Try a larger --batch" + (
        ", or onnxprof tune, which tries CUDA graphs." if graphs else "."
    )
    return idle_ms, (
        f"It is bound by launches: the device is idle for {number(idle_ms)} ms of "
        f"{number(row['without_copies_ms'])}, waiting for the host. {advice}"
    )


def _samples_differ(tables: Tables, index: int) -> _Found:
    if not (found := contrast(tables, index)):
        return None
    quick, slow = found.quickest, found.slowest
    same = quick["shapes"] == slow["shapes"]
    ends = [
        f"{number(row['latency_ms'])} ms ({row['sample']}"
        + (")" if same else f", {row['shapes']})")
        for row in (quick, slow)
    ]
    text = f"Calls take from {ends[0]} to {ends[1]}" + (", at one shape." if same else ".")
    if len(added := found.kernels.groupby("op_type")["added_ms"].sum()):
        op_type = str(added.idxmax())
        rows = found.kernels[found.kernels["op_type"] == op_type]
        before, after = (number(rows[name].sum()) for name in ("quickest_ms", "slowest_ms"))
        text += (
            f" {op_type} grows from {before} to {after} ms, the most in {rows['layer'].iloc[0]}."
        )
    return slow["latency_ms"] - quick["latency_ms"], text


_CASE_RULES: list[Callable[[Tables, int], _Found]] = [
    _conversions,
    _tiny_kernels,
    _under_ceiling,
    _dominant,
    _fallback,
    _host_copies,
    _launch_bound,
    _samples_differ,
]


def _named_series(tables: Tables, field: str) -> Iterator[tuple[str, list[int]]]:
    groups = series({i: c for i, c in tables.measured.items() if tables.trusted[i]}, field)
    names = labels(list(tables.measured.values()), without=field)
    name_of = dict(zip(tables.measured, names, strict=True))
    return ((name_of[group[0]], group) for group in groups)


def _trusted_ms(tables: Tables, index: int) -> float:
    estimate = tables.trusted[index]
    assert estimate
    return estimate.value


def _batching(tables: Tables) -> Iterator[Finding]:
    for name, group in _named_series(tables, "batch"):
        batch = tables.cases["batch"]
        rates = {index: batch[index] * 1e3 / _trusted_ms(tables, index) for index in group}
        first, best = group[0], max(group[1:], key=lambda index: rates[index])
        cost = per_sample_ratio(tables.measurements[first], tables.measurements[best])
        if cost is None:
            continue
        gain, stake_ms = cost.inverse(), abs(1e3 / rates[first] - 1e3 / rates[best])
        evidence = f"batch {batch[best]} has {factor(gain)} the throughput of batch {batch[first]}"
        helps = verdict(cost) == "faster"
        if gain.value < LEVEL and (helps or (gain.high and gain.high < LEVEL)):
            lead = "Batching helps little" if helps else "Batching does not help"
            advice = f"Batch {batch[first]} has the least latency."
            yield Finding(stake_ms, f"{lead}: {evidence}. {advice}", name)
        elif helps:
            enough = next(index for index in group if rates[index] * LEVEL >= rates[best])
            advice = f"It levels off at batch {batch[enough]}."
            if enough == group[-1]:
                advice = "It has not levelled off, so try a larger --batch."
            yield Finding(stake_ms, f"Batching helps: {evidence}. {advice}", name)


def _settings(tables: Tables, field: str, larger: set[int]) -> Iterator[Finding]:
    """The fastest alternative to the first value of a swept setting."""
    for name, group in _named_series(tables, field):
        latency_ms = {index: _trusted_ms(tables, index) for index in group}
        first, other = group[0], min(group[1:], key=lambda index: latency_ms[index])
        cost = ratio(tables.measurements[first], tables.measurements[other])
        if first in larger or cost is None or verdict(cost) not in ("faster", "slower"):
            continue
        before, after = (tables.measured[index].words()[field] for index in (first, other))
        change = (
            f"{factor(cost.inverse())} as fast" if cost.value < 1 else f"{factor(cost)} as slow"
        )
        text = (
            f"With {after} it is {change} as with {before}: {number(latency_ms[other])} ms against "
            f"{number(latency_ms[first])}."
        )
        if error := tables.measurements[other].output_error:
            text += f" Its outputs differ by {percent(error)}; check its accuracy on your own data."
        yield Finding(abs(latency_ms[first] - latency_ms[other]), text, name)


def _noise(tables: Tables) -> Iterator[Finding]:
    noisy = [
        (estimate, index)
        for index in tables.measured
        if (estimate := tables.latencies[index]) and estimate.low and estimate.width > NOISY_WIDTH
        if not is_busy(tables.measurements[index])
    ]
    if noisy:
        estimate, index = min(noisy, key=lambda each: each[0].value)
        rounds = counted(len(tables.measurements[index].turns), "round")
        yield Finding(
            estimate.width * estimate.value,
            f"The timings are noisy: after {rounds} the latency is known only to "
            f"±{percent(estimate.width)}. Raise --budget to narrow it.",
            tables.labels[index] if len(tables.ids) > 1 else "",
        )


def crossovers(tables: Tables) -> list[str]:
    """Where one provider overtakes another as the batch grows. Only clear leads count."""
    sentences = []
    curves = list(_named_series(tables, "batch"))
    for position, (name, first) in enumerate(curves):
        for other_name, second in curves[position + 1 :]:
            leaders = []
            for a in first:
                for b in second:
                    if series({a: tables.measured[a], b: tables.measured[b]}, "provider"):
                        found = verdict(ratio(tables.measurements[a], tables.measurements[b]))
                        leader = {"slower": name, "faster": other_name}.get(found)
                        leaders.append((leader, tables.measured[a].batch))
            clear = [each for each in leaders if each[0]]
            changes = [(x, y) for x, y in pairwise(clear) if x[0] != y[0]]
            sentences += [
                f"{now} overtakes {was} at batch {batch}; at batch {before} it is still behind."
                for (was, before), (now, batch) in changes
            ]
            if clear and not changes:
                sizes = ", ".join(str(batch) for _, batch in clear)
                behind = other_name if clear[0][0] == name else name
                sentences.append(f"{clear[0][0]} is ahead of {behind} at batch {sizes}.")
    return sentences
