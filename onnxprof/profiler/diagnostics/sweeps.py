"""What a sweep over a setting shows.

Finds: `batching` reports how throughput grows with the batch size, and where it levels off.
`provider`, `precision`, `threads` and `opt` report the fastest alternative to the first value, if
they differ by 3% or more. `noise` reports a latency whose confidence interval is wider than ±20%.
Why it is slow: The best setting depends on the model and the machine, so a default can be far from
it.
Example: `onnxprof resnet18 --batch 1 2 8 --threads 1 2`
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import combinations, pairwise, product
from typing import NamedTuple

from onnxprof.bench.number_format import by_rounds, error_text, factor_text, interval, number
from onnxprof.bench.statistics import DRIFT, Estimate, is_busy, per_sample_ratio, ratio, verdict
from onnxprof.profiler.diagnostic import Finding, ResultDiagnostic, Role
from onnxprof.profiler.experiments import MIN_EFFECT
from onnxprof.profiler.tables import Tables
from onnxprof.results.case import SETTING_AXES
from onnxprof.results.sweeps import labels, series
from onnxprof.runtime.devices.providers import is_pytorch
from onnxprof.text import counted

# A latency is noisy if its interval reaches much further than two separate runs differ anyway.
NOISY_WIDTH = 2 * DRIFT
# Throughput within this factor of the best has leveled off.
LEVEL = 1.1


def _named_series(tables: Tables, field: str) -> Iterator[tuple[str, dict[int, float]]]:
    """Group the cases that differ only in `field`, and yield (label, {case index: latency ms})."""
    names = labels(list(tables.measured.values()), without=field)
    name_of = dict(zip(tables.measured, names, strict=True))
    for group in series({index: tables.measured[index] for index in tables.trusted_ms}, field):
        yield name_of[group[0]], {index: tables.trusted_ms[index] for index in group}


def _batching(tables: Tables) -> Iterator[Finding]:
    for name, latency_ms in _named_series(tables, "batch"):
        first, *larger = latency_ms
        if tables.measured[first].workers:
            continue
        batch = tables.cases["batch"]
        rates = {index: batch[index] * 1e3 / ms for index, ms in latency_ms.items()}
        best = max(larger, key=rates.__getitem__)
        cost = per_sample_ratio(tables.measurements[first], tables.measurements[best])
        if cost is None:
            continue
        gain, affected_ms = cost.inverse(), abs(1e3 / rates[first] - 1e3 / rates[best])
        evidence = (
            f"batch {batch[best]} has {factor_text(gain)} the throughput of batch {batch[first]}"
        )
        helps = verdict(cost) == "faster"
        if gain.value < LEVEL and (helps or (gain.high and gain.high < LEVEL)):
            lead = "Batching helps little" if helps else "Batching does not help"
            advice = f"Use batch {batch[first]} for the lowest latency."
            yield Finding(affected_ms, f"{lead}: {evidence}. {advice}", (), best, name)
        elif helps:
            enough = next(index for index in rates if rates[index] * LEVEL >= rates[best])
            advice = f"Throughput levels off at batch {batch[enough]}."
            if enough == larger[-1]:
                advice = "Throughput has not leveled off, so try a larger --batch."
            yield Finding(affected_ms, f"Batching helps: {evidence}. {advice}", (), best, name)


def _alternatives(tables: Tables, field: str) -> Iterator[tuple[str, dict[int, float], Estimate]]:
    """Find the fastest alternative to the first value of a swept setting, if they clearly differ.

    Yield the series' label, {case index: latency ms} for the two, and the ratio of their times.
    """
    for name, latency_ms in _named_series(tables, field):
        # The headlines already set PyTorch against the runtime.
        if field == "provider" and any(is_pytorch(tables.measured[i].provider) for i in latency_ms):
            continue
        first, *others = latency_ms
        other = min(others, key=latency_ms.__getitem__)
        cost = ratio(tables.measurements[first], tables.measurements[other])
        is_clear = verdict(cost) in ("faster", "slower")
        if cost and is_clear and abs(cost.value - 1) >= MIN_EFFECT:
            yield name, {index: latency_ms[index] for index in (first, other)}, cost


def _settings(tables: Tables, field: str) -> Iterator[Finding]:
    for name, latency_ms, cost in _alternatives(tables, field):
        (first, first_ms), (other, other_ms) = latency_ms.items()
        before, after = (tables.measured[index].shown_words()[field] for index in (first, other))
        gain = (
            f"{factor_text(cost.inverse())} as fast"
            if cost.value < 1
            else f"{factor_text(cost)} as slow"
        )
        text = f"With {after}, the model is {gain} as with {before}."
        if not by_rounds(cost.value, first_ms, other_ms):
            text += f" A call takes {number(other_ms)} ms instead of {number(first_ms)} ms."
        if error := tables.measurements[other].output_error:
            samples = tables.measurements[other].error_samples
            text += f" Its output error is {error_text(error, samples)}."
        yield Finding(abs(first_ms - other_ms), text, (), other, name)


def ratio_notes(tables: Tables) -> list[str]:
    """Return a note if a swept setting's speed-up visibly differs from the ratio of its times."""
    found = (pair for axis in SETTING_AXES for pair in _alternatives(tables, axis.name))
    notes = (by_rounds(cost.value, *latency_ms.values()) for _, latency_ms, cost in found)
    return list(filter(None, notes))[:1]


def noisy_cases(tables: Tables) -> list[int]:
    """Return the cases whose latencies have wide intervals, the widest first."""
    calm = (i for i in tables.measured if not is_busy(tables.measurements[i]))
    repeated = (i for i in calm if len(tables.measurements[i].turns) > 1)
    widths = {i: latency.width for i in repeated if (latency := tables.latencies[i])}
    return sorted((i for i in widths if widths[i] > NOISY_WIDTH), key=lambda i: -widths[i])


def how_to_narrow(tables: Tables) -> str:
    """Return a sentence on how to narrow an interval, or "" for an imported result."""
    flag = "--runs" if tables.recording.settings.runs else "--budget"
    return f" Raise {flag} for a better estimate." * (tables.recording.measured_by == "onnxprof")


def _noise(tables: Tables) -> Iterator[Finding]:
    if not (noisy := noisy_cases(tables)):
        return
    index, *others = noisy
    elsewhere = f", here and in {counted(len(others), 'other configuration')}" if others else ""
    ends = interval(tables.latencies[index])
    known = f"has a 95% interval of {ends} ms" if ends else "has no useful 95% interval"
    text = (
        f"The timings are noisy{elsewhere}. After {len(tables.measurements[index].turns):,} bursts "
        f"of calls, the median latency {known}.{how_to_narrow(tables)}"
    )
    yield Finding(math.nan, text, (), index, tables.where(index))


class _Lead(NamedTuple):
    """A batch size at which one provider is surely faster than another."""

    batch: int | None
    faster: str
    slower: str
    # Both latencies, in words.
    times: str


def _leads(
    tables: Tables, cases: Iterable[tuple[int, int]], names: tuple[str, str]
) -> Iterator[_Lead]:
    for a, b in cases:
        if series({a: tables.measured[a], b: tables.measured[b]}, "provider"):
            outcome = verdict(ratio(tables.measurements[a], tables.measurements[b]))
            if step := {"slower": 1, "faster": -1}.get(outcome):
                least, most = (number(tables.trusted_ms[index]) for index in (a, b)[::step])
                faster, slower = names[::step]
                times = f"{least} ms a call instead of {most}"
                yield _Lead(tables.measured[a].batch, faster, slower, times)


def crossovers(tables: Tables) -> list[str]:
    """Return sentences on which provider is faster at each batch size, ignoring mere noise."""
    sentences = []
    for (name, first), (other_name, second) in combinations(_named_series(tables, "batch"), 2):
        leads = list(_leads(tables, product(first, second), (name, other_name)))
        changes = [
            f"{now.faster} overtakes {now.slower} at batch {now.batch}, with {now.times}. At batch "
            f"{before.batch}, {before.faster} is still faster, with {before.times}."
            for before, now in pairwise(leads)
            if now.faster != before.faster
        ]
        sentences += changes
        if leads and not changes:
            low, high, sizes = leads[0], leads[-1], ", ".join(str(lead.batch) for lead in leads)
            figures = f", with {low.times}."
            if leads[1:]:
                ends = (f"{lead.times} at batch {lead.batch}" for lead in (low, high))
                figures = f". It takes {', and '.join(ends)}."
            sentences.append(f"{low.faster} is faster than {low.slower} at batch {sizes}{figures}")
    return sentences


DIAGNOSTICS = [
    ResultDiagnostic("batching", _batching),
    ResultDiagnostic("noise", _noise, role=Role.DESCRIPTION),
    *(ResultDiagnostic(axis.name, partial(_settings, field=axis.name)) for axis in SETTING_AXES),
]
