"""The result of `onnxprof history`: its summary, its table and its files."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

import pandas as pd

from onnxprof.bench.number_format import interval, number, signed
from onnxprof.errors import InputError
from onnxprof.profiler.change_points import MIN_RESULTS
from onnxprof.profiler.history import MIN_STEPS, HistoryPoint, HistoryStep, Series, all_series
from onnxprof.profiler.importers.folders import saved_results
from onnxprof.profiler.tables import table
from onnxprof.redaction import shell_line, with_tilde
from onnxprof.report import data, page, terminal
from onnxprof.report.charts.history import TITLES, amount, is_worse, over_time, when
from onnxprof.report.folder import Folder
from onnxprof.report.summary import Step, Summary, Table, Tone
from onnxprof.results import columns
from onnxprof.results.case import Case
from onnxprof.results.settings import FilePath, pick
from onnxprof.text import counted, some

TABLE_FILE, EXPORTS = "history.csv", {"benchmark": "benchmark.json"}
MAX_CHARTED, MAX_ROWS = 24, 20
_DEFAULT_LEVEL = Case("", opt="all").words()["opt"]


class HistoryFolder(Folder):
    """The output folder of `onnxprof history`. Such a folder is recognized by its history.csv."""

    def _holds_result(self) -> bool:
        table_file, heading = self.path / TABLE_FILE, ",".join(list(columns.HISTORY)[:5])
        return table_file.is_file() and table_file.read_bytes().startswith(heading.encode())

    def result_files(self) -> list[Path]:
        paths = (self.path / name for name in (TABLE_FILE, "report.html", *EXPORTS.values()))
        return [path for path in paths if path.exists()]


class History:
    """Saved results over time, with any lasting jumps in their figures. It prints as a summary."""

    def __init__(self, folder: Path, ignore_host: bool) -> None:
        self._folder, self._problems = folder, list[str]()
        self._series = all_series(saved_results(folder, self._problems), ignore_host)
        self._points = [point for series in self._series for point in series.points]
        if not self._series:
            why = self._problems[0] if self._problems else "Traces and logs name no machine."
            raise InputError(f"No result in {folder} has a latency to follow. {why}")

    @property
    def cases(self) -> pd.DataFrame:
        """A table with a row for each case of each saved result. `step` marks a lasting jump."""
        rows = []
        for series in self._series:
            for point in series.points:
                steps = _steps_at(series, point)
                derived = {
                    "created": point.created.isoformat(),
                    "latency_ms": point.latency_ms,
                    "latency_low_ms": point.latency and point.latency.low,
                    "latency_high_ms": point.latency and point.latency.high,
                    "step": " ".join(step.measure for step in steps) or None,
                    "layers": [name for step in steps for name in step.layers],
                }
                rows.append(asdict(series.key) | vars(point) | derived)
        return table(rows, columns.HISTORY)

    @property
    def findings(self) -> list[str]:
        """A sentence on each lasting jump in latency, quality or memory, the newest first."""
        return self._summary.conclusions()

    def save(self, folder: FilePath, export: str | Iterable[str] = ()) -> Path:
        """Write history.csv and the report, and return the report's path.

        `export="benchmark"` also writes a file for github-action-benchmark.
        """
        return self._write(Path(folder), pick("export", export, EXPORTS))

    def _write(self, out: Path | None, formats: Iterable[str]) -> Path:
        folder = HistoryFolder(out, "history")
        try:
            folder.write(TABLE_FILE, data.csv_text(self.cases))
            for name in formats:
                folder.write(EXPORTS[name], json.dumps(list(self._benchmarks()), indent=2))
            sections = []
            for position, (series, name) in enumerate(self._named):
                measures = filter(series.having, MIN_STEPS) if position < MAX_CHARTED else ()
                charts = [over_time(series, measure, name) for measure in measures]
                sections.append((name, charts, _results_table(series, name)))
            return folder.write("report.html", page.history_html(self._summary, sections))
        finally:
            folder.release()

    def _benchmarks(self) -> Iterator[dict[str, Any]]:
        """Yield the newest commit's figures, in the format of github-action-benchmark."""
        newest = max((series.points[-1] for series in self._series), key=attrgetter("created"))
        for series in self._series:
            key, point = series.key, series.points[-1]
            if point.commit != newest.commit:
                continue
            name = ", ".join(filter(None, asdict(key).values()))
            extra = {"extra": f"{point.runtime}, {point.result}"}
            if point.latency:
                ends = {"range": ends} if (ends := interval(point.latency)) else {}
                value = {"value": point.latency.value, **ends}
                yield {"name": f"{name}: latency", "unit": "ms", **value, **extra}
            if point.peak_rss_mb:
                value = {"value": point.peak_rss_mb}
                yield {"name": f"{name}: peak memory", "unit": "MB", **value, **extra}
            if point.quality_drop is not None:
                value = {"value": point.quality_drop}
                yield {"name": f"{name}: quality drop", "unit": point.metric, **value, **extra}

    @cached_property
    def _named(self) -> list[tuple[Series, str]]:
        """Each case's time series with a unique label. Those with a lasting jump come first."""
        named, keys = [], [asdict(series.key) for series in self._series]
        for series in sorted(self._series, key=lambda series: not series.steps):
            alike = [key for key in keys if key["case"] == series.key.case]
            own = asdict(series.key)
            words = [own[field] for field in own if any(key[field] != own[field] for key in alike)]
            model, *settings = series.key.case.split(", ")
            settings = [word for word in settings if word not in self._shared_settings]
            named.append((series, ", ".join(filter(None, [model, *settings, *words]))))
        return named

    @cached_property
    def _shared_settings(self) -> list[str]:
        """The words that stand in every case's name, such as `fp32`, apart from the model's."""
        first, *others = (series.key.case.split(", ")[1:] for series in self._series)
        return [word for word in first if all(word in words for words in others)]

    @cached_property
    def _summary(self) -> Summary:
        points = sorted(self._points, key=attrgetter("created"))
        results = counted(len({point.result for point in points}), "result")
        steps = [(step, name) for series, name in self._named for step in series.steps]
        steps.sort(key=lambda pair: pair[0].point.created, reverse=True)
        longest = max(len(series.having("latency_ms")) for series in self._series)
        none = "No lasting change was found: no rise or fall exceeds the noise."
        if longest < 2 * MIN_RESULTS:
            none = f"It is too early to look for a change, which needs {2 * MIN_RESULTS} results."
        sentences = [f"{name}: {_sentence(step)}" for step, name in steps]
        shared = ", ".join(word for word in self._shared_settings if word != _DEFAULT_LEVEL)
        failed = [
            f"{name}: the newest result, {series.points[-1].result}, failed: {why.rstrip('.')}."
            for series, name in self._named
            if (why := series.points[-1].failure)
        ]
        return Summary(
            f"History of the results in the folder {self._folder.resolve().name}",
            f"{results} from {when(points[0])} to {when(points[-1])}"
            + f" · {shared}" * bool(shared),
            failures=failed,
            answer=sentences[:1] or [none],
            tone=_tone(steps[0][0]) if steps else Tone.NEUTRAL,
            evidence=sentences[1:],
            steps=[self._comparison(step) for step, _ in steps[:1]],
            overview=[self._overview()],
            problems=self._problems,
            notes=list(self._notes()),
        )

    def _comparison(self, step: HistoryStep) -> Step:
        folders = (with_tilde(str(self._folder / x.result)) for x in (step.previous, step.point))
        command = shell_line(["onnxprof", "compare", *folders])
        return Step("For the change in every layer, compare the results before and after:", command)

    def _overview(self) -> Table:
        every, names = zip(*self._named, strict=True)
        timed = [series.having("latency_ms") for series in every]
        cells = {
            "<configuration": names,
            "<processor": (series.key.processor for series in every),
            "results": (str(len(series.points)) for series in every),
            "first ms": (number(points[0].latency_ms) if points else "" for points in timed),
            "last ms": (number(points[-1].latency_ms) if points else "" for points in timed),
            "changes": (str(sum(step.is_established for step in series.steps)) for series in every),
        }
        return Table.of("Each configuration on each machine", cells, most=MAX_ROWS)

    def _notes(self) -> Iterator[str]:
        short = [name for series, name in self._named if len(series.points) < 2 * MIN_RESULTS]
        if short:
            yield (
                f"A change needs {MIN_RESULTS} results before it and after it, which these lack: "
                f"{some(short, 2, '; ')}."
            )
        if max(Counter(replace(series.key, host="") for series in self._series).values()) > 1:
            yield (
                "Some results are kept apart only by their host's name. If those hosts are "
                "interchangeable, as CI runners are, add --ignore-host."
            )
        for series, name in self._named:
            drifts = [f"{d.after / d.before - 1:+.0%} at {d.point.result}" for d in series.drifts]
            if drifts:
                yield (
                    f"{name}: these changes are probably the machine's, since the model and the "
                    f"runtime stayed the same and all layers changed alike: {some(drifts)}."
                )
        if mixed := [name for series, name in self._named if series.alternates]:
            yield (
                f"The model's file goes back and forth in {some(mixed, 2, '; ')}. If those are "
                "two models, give them different names."
            )
        points = self._points
        if failed := [point.result for point in points if point.failure]:
            yield f"A configuration failed in {some(failed)}."
        if busy := [point.result for point in points if not point.latency and not point.failure]:
            yield f"The machine was too busy for a latency to count in {some(busy)}."
        if len(self._series) > MAX_CHARTED:
            yield f"The report only charts the first {MAX_CHARTED} configurations."

    def __repr__(self) -> str:
        return terminal.plain_text(self._summary)

    def _repr_html_(self) -> str:
        return page.notebook_html(self._summary)


def _sentence(step: HistoryStep) -> str:
    before, after = (amount(step.measure, value) for value in (step.before, step.after))
    share = "" if step.measure == "quality" else f" ({step.after / step.before - 1:+.0%})"
    point, previous = step.point, step.previous
    where = f"commit {point.commit[:7]} ({point.result}, " if point.commit else f"{point.result} ("
    text = (
        f"{TITLES[step.measure].lower()} {'rose' if step.after > step.before else 'fell'} from "
        f"{before} to {after}{share} at {where}{when(point)})."
    )
    if not step.is_established:
        return f"{text} That is not confirmed until {MIN_RESULTS} results show it."
    if step.against_layers and abs(1 + step.against_layers - step.after / step.before) > 0.02:
        change = f"{step.against_layers:+.0%}"
        text += f" With the machine's own changes of speed taken out, it is {change}."
    if step.layers:
        layers = (f"{name} ({signed(ms)} ms)" for name, ms in step.layers.items())
        text += f" The change is in {some(layers)}."
    if step.all_alike:
        text += " Most layers moved alike, as they do when the machine's speed changes."
    if point.runtime != previous.runtime:
        text += f" The runtime went from {previous.runtime} to {point.runtime}."
    return text + " The model's file changed." * (point.model_sha256 != previous.model_sha256)


def _tone(step: HistoryStep) -> Tone:
    return Tone.BAD if is_worse(step) else Tone.GOOD


def _steps_at(series: Series, point: HistoryPoint) -> list[HistoryStep]:
    return [step for step in series.steps if step.point is point and step.is_established]


def _results_table(series: Series, name: str) -> Table:
    points = series.points[::-1]
    steps = [_steps_at(series, point) for point in points]
    cells = {
        "<result": (point.result for point in points),
        "<measured": map(when, points),
        "<commit": (point.commit for point in points),
        "<runtime": (point.runtime for point in points),
        "ms": (number(point.latency_ms) for point in points),
        "95% interval": (interval(point.latency) for point in points),
        "quality": (number(point.quality, 4) for point in points),
        "peak MB": (number(point.peak_rss_mb) for point in points),
        "<what changed": (
            ", ".join(TITLES[step.measure].lower() for step in begun) for begun in steps
        ),
    }
    tones = [_tone(begun[0]) if begun else Tone.NEUTRAL for begun in steps]
    return Table.of(f"Results of {name}", cells, tones=tones)
