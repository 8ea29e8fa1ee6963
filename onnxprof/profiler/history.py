"""Tracks saved results over time, and finds lasting changes in latency, quality or memory."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace

from onnxprof.bench.statistics import Estimate
from onnxprof.profiler.change_points import MIN_RESULTS, ChangePoint, change_points
from onnxprof.profiler.comparison import shared_names
from onnxprof.profiler.tables import Tables
from onnxprof.results.measurement import Status
from onnxprof.results.recording import CompareRecording, Recording, TuneRecording
from onnxprof.results.settings import KEYED
from onnxprof.text import counted

# The least step in each measure, as a share. For quality it is in the metric's own units.
# Two processes that run one model differ by a few percent, and by more in memory.
MIN_STEPS = {"latency_ms": 0.04, "quality": 0.002, "peak_rss_mb": 0.08}
# The machine's speed in a result is read from the layers with this share of the time or more.
SIZEABLE_SHARE, MIN_LAYERS = 0.005, 3
# A layer is named if it makes up this much of a step.
NAMED_SHARE = 0.15
# The layers moved alike if their common speed explains this much of a step.
ALIKE_SHARE = 0.7


@dataclass(frozen=True)
class HistoryPoint:
    """One case of one saved result."""

    result: str
    created: datetime
    commit: str
    runtime: str
    model_sha256: str
    # None if too few of its calls were undisturbed.
    latency: Estimate | None
    metric: str
    quality: float | None
    quality_drop: float | None
    peak_rss_mb: float | None
    kernels: list[Any]
    # Why it has no figures, if its case failed.
    failure: str

    @property
    def latency_ms(self) -> float | None:
        return self.latency.value if self.latency else None


@dataclass(frozen=True)
class SeriesKey:
    """What saved results must have in common to be compared over time: case, inputs and machine."""

    case: str
    # The inputs' shapes, and the options that are not swept.
    conditions: str
    host: str
    processor: str
    # The cores and the GPUs.
    hardware: str


@dataclass(frozen=True)
class HistoryStep:
    """A change in a series' latency, quality or memory from one level to another."""

    measure: str
    # The last result on the old level, and the first on the new one.
    previous: HistoryPoint
    point: HistoryPoint
    before: float
    after: float
    # False while too few results have followed to tell it from an outlier.
    is_established: bool
    # Each layer's own change in ms, the largest first.
    layers: dict[str, float] = field(default_factory=dict)
    all_alike: bool = False
    # Its relative size once the machine's speed is factored out, if that is significant.
    against_layers: float | None = None

    @property
    def is_machine_drift(self) -> bool:
        old, new = ((point.model_sha256, point.runtime) for point in (self.previous, self.point))
        return self.all_alike and not self.layers and old == new


class Series:
    """The results of one case on one machine, the oldest first."""

    def __init__(self, key: SeriesKey, points: Iterable[HistoryPoint]) -> None:
        self.key, self.points = key, sorted(points, key=lambda point: (point.created, point.result))

    def having(self, measure: str) -> list[HistoryPoint]:
        """Return the results that have a value for `measure`, such as "latency_ms".

        For "quality", only the results that use the same metric as the newest one are returned.
        """
        points = [point for point in self.points if getattr(point, measure) is not None]
        return [p for p in points if measure != "quality" or p.metric == points[-1].metric]

    @cached_property
    def _changes(self) -> list[HistoryStep]:
        steps = []
        for measure, least in MIN_STEPS.items():
            points = self.having(measure)
            values = np.array([getattr(point, measure) for point in points])
            found = change_points(values if measure == "quality" else np.log(values), least)
            if measure == "latency_ms" and any(point.kernels for point in points):
                steps += _latency_steps(points, values, found)
            else:
                steps += [_step(measure, points, values, change) for change in found]
        return steps

    @cached_property
    def drifts(self) -> list[HistoryStep]:
        """The latency changes that come from the machine's speed varying, and not from the model.

        If every latency change looks like that and all go the same way, none is counted as drift.
        """
        changes = [step for step in self._changes if step.measure == "latency_ms"]
        drifts = [step for step in changes if step.is_machine_drift]
        one_way = len({step.after > step.before for step in drifts}) == 1
        return [] if one_way and len(drifts) == len(changes) else drifts

    @property
    def alternates(self) -> bool:
        """Whether the model file switches back and forth, as if two models shared one name."""
        runs = [digest for digest, _ in groupby(point.model_sha256 for point in self.points)]
        return len(runs) > len(set(runs)) + 1

    @cached_property
    def steps(self) -> list[HistoryStep]:
        return [step for step in self._changes if step not in self.drifts]


def _step(measure: str, points: list[HistoryPoint], values: Any, cut: ChangePoint) -> HistoryStep:
    before, after = map(float, cut.levels(values))
    previous, point = points[cut.at - 1], points[cut.at]
    return HistoryStep(measure, previous, point, before, after, cut.is_established)


def _latency_steps(
    points: list[HistoryPoint], values: Any, found: list[ChangePoint]
) -> list[HistoryStep]:
    """Return the lasting changes in latency over a series of results, with the layers responsible.

    To tell a slower layer from a slower machine, each result's layer times are first divided by the
    slowdown that all its layers share.
    """
    times = _layer_times(points)
    slowdowns = _slowdowns(times.to_numpy())
    normalized = times.to_numpy() / slowdowns[:, None]
    totals = np.log(normalized.sum(axis=1))
    among_layers = [
        cut.refined(normalized[:, np.abs(cut.change(normalized)).argmax()])
        for cut in change_points(totals, MIN_STEPS["latency_ms"])
        if cut.is_established and cut.change(totals) * cut.change(values) > 0
    ]
    candidates = [(cut.significance(totals), cut) for cut in among_layers]
    candidates += [(cut.significance(np.log(values)), cut) for cut in found]
    kept: list[ChangePoint] = []
    for _, cut in sorted(candidates, key=lambda pair: -pair[0]):
        if all(abs(cut.at - other.at) >= MIN_RESULTS for other in kept):
            kept.append(cut)
    steps = []
    for cut in sorted(kept, key=lambda cut: cut.at):
        change_ms, changes = cut.change(values), pd.Series(cut.change(normalized), times.columns)
        is_real = changes.abs() > cut.noise(normalized)
        named = changes[is_real & (changes / change_ms > NAMED_SHARE)]
        is_significant = cut.significance(totals, MIN_STEPS["latency_ms"]) > 1
        step = dataclasses.replace(
            _step("latency_ms", points, values, cut),
            layers=named.sort_values(key=abs, ascending=False).to_dict(),
            all_alike=cut.change(np.log(slowdowns)) / cut.change(np.log(values)) > ALIKE_SHARE,
            against_layers=float(np.expm1(cut.change(totals))) if is_significant else None,
        )
        steps.append(step)
    return steps


def _layer_times(points: list[HistoryPoint]) -> pd.DataFrame:
    """Return a table of times in ms, with a row for each result and a column for each layer.

    A result that has no kernel times gets a copy of the previous row.
    """
    rows: list[dict[str, float]] = []
    for point, names in zip(points, shared_names([p.kernels for p in points]), strict=True):
        rows.append(defaultdict(float))
        for kernel, name in zip(point.kernels, names, strict=True):
            rows[-1][name] += kernel.time_ms
    timed = [position for position, point in enumerate(points) if point.kernels]
    return pd.DataFrame(rows).iloc[timed].fillna(0).reindex(range(len(points))).ffill().bfill()


def _slowdowns(times: Any) -> Any:
    """Estimate how slow the machine was for each result (row): 1.1 is 10% slower than usual.

    Each layer's time is divided by its median over all results, and a row's median ratio is taken.
    """
    usual = np.median(times, axis=0)
    sizeable = (usual > SIZEABLE_SHARE * usual.sum()) & (times > 0).all(axis=0)
    if sizeable.sum() < MIN_LAYERS:
        return np.ones(len(times))
    return np.median(times[:, sizeable] / usual[sizeable], axis=1)


def all_series(results: Iterable[tuple[str, Recording]], ignore_host: bool) -> list[Series]:
    points: dict[SeriesKey, list[HistoryPoint]] = defaultdict(list)
    for name, recording in results:
        for key, point in _points(name, recording, ignore_host):
            points[key].append(point)
    return [Series(key, own) for key, own in points.items()]


def _points(
    result: str, recording: Recording, ignore_host: bool
) -> Iterator[tuple[SeriesKey, HistoryPoint]]:
    tables, settings = Tables(recording), recording.settings
    hashes = {source.name: source.sha256 for source in recording.sources}
    options = [f"{k}={v}" for name in KEYED for k, v in sorted(getattr(settings, name).items())]
    for index in _tracked_cases(tables):
        measurement = recording.measurements[index]
        case, score = replace(measurement.case, side=""), measurement.score
        if not (machine := recording.machines.get(case.host)):
            continue
        has_failed = measurement.status is Status.FAILED
        if not has_failed and not tables.latencies[index]:
            continue
        words = [word for field, word in case.words().items() if field != "host"]
        if is_tuned := isinstance(recording, TuneRecording):
            # The winner of one search has other fixes and settings than that of the next.
            words = [case.model, f"tuned for {recording.request.goal}"]
        shapes = [f"{x.name} {'×'.join(map(str, x.shape))}" for x in measurement.inputs if x.shape]
        kernels = []
        if index in tables.timed and (rows := tables.kernels_of[index])["time_ms"].sum():
            kernels = list(rows[["kernel", "op_type", "origin", "layers", "time_ms"]].itertuples())
        key = SeriesKey(
            ", ".join(words),
            ", ".join([*([] if is_tuned else shapes), *options]),
            "" if ignore_host else case.host,
            machine.cpu,
            ", ".join([counted(machine.cores, "core"), *machine.gpus]),
        )
        point = HistoryPoint(
            result,
            datetime.fromisoformat(recording.created).astimezone(),
            recording.commit,
            measurement.runtime_name,
            hashes.get(case.model, ""),
            None if has_failed else tables.trusted[index],
            score.metric if score else "",
            score.after if score else None,
            score.drop if score else None,
            None if has_failed else measurement.peak_rss_mb or None,
            kernels,
            (measurement.reason or "it failed") if has_failed else "",
        )
        yield key, point


def _tracked_cases(tables: Tables) -> list[int]:
    """Return the indices of the cases in a saved result that belong in the history.

    For `compare` they are model B's cases, for `tune` the fastest configuration, and otherwise all.
    """
    recording = tables.recording
    if isinstance(recording, TuneRecording):
        return [] if recording.result.best is None else [recording.result.best]
    if isinstance(recording, CompareRecording):
        # One that compares saved results holds copies of their cases.
        return [b for _, b in recording.pairs if recording.paired]
    return list(range(len(recording.measurements)))
