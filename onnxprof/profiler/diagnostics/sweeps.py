"""The findings that only a comparison of cases shows."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from onnxprof.bench.number_format import by_rounds, error_text, factor, interval, number
from onnxprof.bench.statistics import is_busy, per_sample_ratio, ratio, verdict
from onnxprof.profiler.diagnostic import Finding, ResultDiagnostic, Role
from onnxprof.profiler.experiments import LEAST_EFFECT
from onnxprof.profiler.tables import Tables
from onnxprof.results.case import SETTING_AXES
from onnxprof.results.sweeps import labels, series
from onnxprof.runtime.devices.providers import is_pytorch
from onnxprof.text import counted

# A latency is noisy if its interval reaches further from it than this share.
NOISY_WIDTH = 0.05
# Throughput within this factor of the best has levelled off.
LEVEL = 1.1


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
        if tables.measured[group[0]].workers:
            continue
        batch = tables.cases["batch"]
        rates = {index: batch[index] * 1e3 / _trusted_ms(tables, index) for index in group}
        first, best = group[0], max(group[1:], key=lambda index: rates[index])
        cost = per_sample_ratio(tables.measurements[first], tables.measurements[best])
        if cost is None:
            continue
        gain, affected_ms = cost.inverse(), abs(1e3 / rates[first] - 1e3 / rates[best])
        evidence = f"batch {batch[best]} has {factor(gain)} the throughput of batch {batch[first]}"
        helps = verdict(cost) == "faster"
        if gain.value < LEVEL and (helps or (gain.high and gain.high < LEVEL)):
            lead = "Batching helps little" if helps else "Batching does not help"
            advice = f"Batch {batch[first]} has the least latency."
            yield Finding(affected_ms, f"{lead}: {evidence}. {advice}", (), best, name)
        elif helps:
            enough = next(index for index in group if rates[index] * LEVEL >= rates[best])
            advice = f"It levels off at batch {batch[enough]}."
            if enough == group[-1]:
                advice = "It has not levelled off, so try a larger --batch."
            yield Finding(affected_ms, f"Batching helps: {evidence}. {advice}", (), best, name)


def _settings(tables: Tables, field: str) -> Iterator[Finding]:
    """The fastest alternative to the first value of a swept setting."""
    for name, group in _named_series(tables, field):
        latency_ms = {index: _trusted_ms(tables, index) for index in group}
        first, other = group[0], min(group[1:], key=lambda index: latency_ms[index])
        cost = ratio(tables.measurements[first], tables.measurements[other])
        if (
            not cost
            # The headlines set PyTorch against the runtime.
            or (field == "provider" and any(is_pytorch(tables.measured[i].provider) for i in group))
            or verdict(cost) not in ("faster", "slower")
            or abs(cost.value - 1) < LEAST_EFFECT
        ):
            continue
        before, after = (tables.measured[index].words()[field] for index in (first, other))
        change = (
            f"{factor(cost.inverse())} as fast" if cost.value < 1 else f"{factor(cost)} as slow"
        )
        text = (
            f"With {after} it is {change} as with {before}: {number(latency_ms[other])} ms against "
            f"{number(latency_ms[first])}."
        )
        text = f"{text} {by_rounds(cost.value, latency_ms[first], latency_ms[other])}".strip()
        if error := tables.measurements[other].output_error:
            samples = tables.measurements[other].error_samples
            text += f" Its output error is {error_text(error, samples)}."
        yield Finding(abs(latency_ms[first] - latency_ms[other]), text, (), other, name)


def noisy_cases(tables: Tables) -> list[int]:
    """The cases whose latencies have wide intervals, the widest first."""
    repeated = (i for i in tables.measured if len(tables.measurements[i].turns) > 1)
    widths = {i: each.width for i in repeated if (each := tables.latencies[i])}
    return sorted((i for i in widths if widths[i] > NOISY_WIDTH), key=lambda i: -widths[i])


def how_to_narrow(tables: Tables) -> str:
    """A sentence to append. Another program's measurements cannot be made longer from here."""
    flag = "--runs" if tables.recording.settings.runs else "--budget"
    return f" Raise {flag} to narrow that." * (tables.recording.measured_by == "onnxprof")


def _noise(tables: Tables) -> Iterator[Finding]:
    noisy = [i for i in noisy_cases(tables) if not is_busy(tables.measurements[i])]
    for index in noisy[:1]:
        rounds = counted(len(tables.measurements[index].turns), "round")
        others = f", as in {counted(len(noisy) - 1, 'other case')}" * (len(noisy) > 1)
        ends = interval(tables.latencies[index])
        known = f"is known only to be {ends} ms" if ends else "has no useful interval"
        text = f"The timings are noisy{others}: after {rounds} the latency {known}."
        text += how_to_narrow(tables)
        yield Finding(math.nan, text, (), index, tables.where(index))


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
                        outcome = verdict(ratio(tables.measurements[a], tables.measurements[b]))
                        leader = {"slower": name, "faster": other_name}.get(outcome)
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


DIAGNOSTICS = [
    ResultDiagnostic("batching", _batching),
    ResultDiagnostic("noise", _noise, role=Role.DESCRIPTION),
    *(ResultDiagnostic(axis.name, partial(_settings, field=axis.name)) for axis in SETTING_AXES),
]
