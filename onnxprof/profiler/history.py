"""Saved results over time: a series for each case on each machine, and the steps in it."""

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
from onnxprof.profiler.change_points import LEAST_RESULTS, ChangePoint, change_points
from onnxprof.profiler.comparison import shared_names
from onnxprof.profiler.tables import Tables
from onnxprof.results.measurement import Status
from onnxprof.results.recording import CompareRecording, Recording, TuneRecording
from onnxprof.results.settings import KEYED
from onnxprof.text import counted

# The least step in each measure, as a share. For quality it is in the metric's own units.
# Two processes that run one model differ by a few percent, and by more in memory.
LEAST_STEPS = {"latency_ms": 0.04, "quality": 0.002, "peak_rss_mb": 0.08}
# The machine's speed in a result is read from the layers with this share of the time or more.
SIZEABLE_SHARE, LEAST_LAYERS = 0.005, 3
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
    # Too few of its calls were undisturbed if this is None.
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
class Key:
    """What the results of one series have in common."""

    case: str
    # The inputs' shapes, and the options that are no axis.
    conditions: str
    host: str
    processor: str
    # The cores and the GPUs.
    hardware: str


@dataclass(frozen=True)
class HistoryStep:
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
    # If it shows against the other layers, its size there, as a share.
    against_layers: float | None = None

    @property
    def is_the_machines(self) -> bool:
        old, new = ((each.model_sha256, each.runtime) for each in (self.previous, self.point))
        return self.all_alike and not self.layers and old == new


class Series:
    def __init__(self, key: Key, points: Iterable[HistoryPoint]) -> None:
        self.key, self.points = key, sorted(points, key=lambda each: (each.created, each.result))

    def having(self, measure: str) -> list[HistoryPoint]:
        """Quality counts only in the newest metric, since another is on another scale."""
        points = [each for each in self.points if getattr(each, measure) is not None]
        return [x for x in points if measure != "quality" or x.metric == points[-1].metric]

    @cached_property
    def _changes(self) -> list[HistoryStep]:
        steps = []
        for measure, least in LEAST_STEPS.items():
            points = self.having(measure)
            values = np.array([getattr(each, measure) for each in points])
            found = change_points(values if measure == "quality" else np.log(values), least)
            if measure == "latency_ms":
                steps += _latency_steps(points, values, found)
            else:
                steps += [_step(measure, points, values, each) for each in found]
        return steps

    @cached_property
    def drifts(self) -> list[HistoryStep]:
        """Changes in the machine's own speed, unless they all go one way and nothing else moves."""
        changes = [each for each in self._changes if each.measure == "latency_ms"]
        drifts = [each for each in changes if each.is_the_machines]
        one_way = len({each.after > each.before for each in drifts}) == 1
        return [] if one_way and len(drifts) == len(changes) else drifts

    @property
    def alternates(self) -> bool:
        """Whether its results go back and forth between model files, as two models' would."""
        runs = [digest for digest, _ in groupby(each.model_sha256 for each in self.points)]
        return len(runs) > len(set(runs)) + 1

    @cached_property
    def steps(self) -> list[HistoryStep]:
        return [each for each in self._changes if each not in self.drifts]


def _step(
    measure: str, points: list[HistoryPoint], values: Any, at: ChangePoint, **more: Any
) -> HistoryStep:
    before, after = map(float, at.levels(values))
    previous, point = points[at.at - 1], points[at.at]
    return HistoryStep(measure, previous, point, before, after, at.is_established, **more)


def _latency_steps(
    points: list[HistoryPoint], values: Any, found: list[ChangePoint]
) -> list[HistoryStep]:
    """A machine's speed moves all layers alike, so a layer's step shows best against the others."""
    if not any(each.kernels for each in points):
        return [_step("latency_ms", points, values, each) for each in found]
    times = _layer_times(points)
    speeds = _speeds(times.to_numpy())
    steady = times.to_numpy() / speeds[:, None]
    totals = np.log(steady.sum(axis=1))
    among_layers = [
        each.placed_by(steady[:, np.abs(each.change(steady)).argmax()])
        for each in change_points(totals, LEAST_STEPS["latency_ms"])
        if each.is_established and each.change(totals) * each.change(values) > 0
    ]
    clearest = [(each.clearness(totals), each) for each in among_layers]
    clearest += [(each.clearness(np.log(values)), each) for each in found]
    kept: list[ChangePoint] = []
    for _, each in sorted(clearest, key=lambda pair: -pair[0]):
        if all(abs(each.at - other.at) >= LEAST_RESULTS for other in kept):
            kept.append(each)
    steps = []
    for each in sorted(kept, key=lambda each: each.at):
        change_ms, changes = each.change(values), pd.Series(each.change(steady), times.columns)
        named = changes[(changes.abs() > each.noise(steady)) & (changes / change_ms > NAMED_SHARE)]
        shows = each.clearness(totals, LEAST_STEPS["latency_ms"]) > 1
        steps.append(
            _step(
                "latency_ms",
                points,
                values,
                each,
                layers=named.sort_values(key=abs, ascending=False).to_dict(),
                all_alike=each.change(np.log(speeds)) / each.change(np.log(values)) > ALIKE_SHARE,
                against_layers=float(np.expm1(each.change(totals))) if shows else None,
            )
        )
    return steps


def _layer_times(points: list[HistoryPoint]) -> pd.DataFrame:
    """A row for each result. One without kernel times is taken to be like the one before it."""
    rows: list[dict[str, float]] = []
    for point, names in zip(points, shared_names([x.kernels for x in points]), strict=True):
        rows.append(defaultdict(float))
        for kernel, name in zip(point.kernels, names, strict=True):
            rows[-1][name] += kernel.time_ms
    timed = [position for position, point in enumerate(points) if point.kernels]
    return pd.DataFrame(rows).iloc[timed].fillna(0).reindex(range(len(points))).ffill().bfill()


def _speeds(times: Any) -> Any:
    """For each result, how long its typical layer took, over that layer's usual time."""
    usual = np.median(times, axis=0)
    sizeable = (usual > SIZEABLE_SHARE * usual.sum()) & (times > 0).all(axis=0)
    if sizeable.sum() < LEAST_LAYERS:
        return np.ones(len(times))
    return np.median(times[:, sizeable] / usual[sizeable], axis=1)


def all_series(results: Iterable[tuple[str, Recording]], ignore_host: bool) -> list[Series]:
    points: dict[Key, list[HistoryPoint]] = defaultdict(list)
    for name, recording in results:
        for key, point in _points(name, recording, ignore_host):
            points[key].append(point)
    return [Series(key, each) for key, each in points.items()]


def _points(
    result: str, recording: Recording, ignore_host: bool
) -> Iterator[tuple[Key, HistoryPoint]]:
    tables, settings = Tables(recording), recording.settings
    hashes = {source.name: source.sha256 for source in recording.sources}
    options = [f"{k}={v}" for name in KEYED for k, v in sorted(getattr(settings, name).items())]
    for index in _followed(tables):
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
        kernels = tables.kernels_of[index] if index in tables.timed else None
        yield (
            Key(
                ", ".join(words),
                ", ".join([*([] if is_tuned else shapes), *options]),
                "" if ignore_host else case.host,
                machine.cpu,
                ", ".join([counted(machine.cores, "core"), *machine.gpus]),
            ),
            HistoryPoint(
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
                []
                if kernels is None or not kernels["time_ms"].sum()
                else list(
                    kernels[["kernel", "op_type", "origin", "layers", "time_ms"]].itertuples()
                ),
                (measurement.reason or "it failed") * has_failed,
            ),
        )


def _followed(tables: Tables) -> list[int]:
    """The cases that stand for a result: a comparison's B, a search's winner, or else all."""
    recording = tables.recording
    if isinstance(recording, TuneRecording):
        return [] if recording.result.best is None else [recording.result.best]
    if isinstance(recording, CompareRecording):
        # One that compares saved results holds copies of their cases.
        return [b for _, b in recording.pairs if recording.paired]
    return list(range(len(recording.measurements)))
