"""A search: the best setting, the code that opens it, and what else was tried."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from matplotlib.figure import Figure

from onnxprof.bench.metrics import playback
from onnxprof.bench.number_format import (
    agreement_text,
    by_rounds,
    drop_text,
    error_text,
    factor,
    number,
)
from onnxprof.bench.statistics import p95, p99, trusted
from onnxprof.profiler.quality_summary import quality_sentences, validation_sentences
from onnxprof.profiler.tables import Tables, table
from onnxprof.profiler.tokens import first_token_ms, tokens_per_s
from onnxprof.report.case_tables import drop_cell, generation_tables, latency_table
from onnxprof.report.charts import decisions, deployment, tokens
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.data import records
from onnxprof.report.deployment import load_tables
from onnxprof.report.languages import snippets
from onnxprof.report.offers import awaiting_consent, take_command, taken_sentence, unproven_offer
from onnxprof.report.plots import Plots
from onnxprof.report.pytorch import gains_over_pytorch
from onnxprof.report.result import Profile
from onnxprof.report.summary import Summary, Table
from onnxprof.report.trial_tables import fix_rows, trials_table
from onnxprof.report.view import Frames, View
from onnxprof.results.columns import FIXES
from onnxprof.results.recording import TuneRecording
from onnxprof.results.tune import Outcome, Trial
from onnxprof.runtime.literals import with_model_in
from onnxprof.runtime.output_error import ROUNDING
from onnxprof.tuner.limits import (
    cost_ratio,
    excess,
    frontier,
    is_untold,
    over_limits,
    tail_ms,
)
from onnxprof.tuner.outcomes import outcomes
from onnxprof.tuner.pareto_front import front

# A change in the time to load is mentioned from this factor on.
LOAD_CHANGE = 2
_GOALS = {"throughput": "most throughput", "latency": "least latency", "capacity": "highest rate"}
BACK_TO_BACK = (
    "That throughput is for back-to-back calls. Calls that arrive at random queue up well below "
    "it; --goal capacity finds the rate that holds."
)


def fixes_table(tables: Tables[TuneRecording]) -> pd.DataFrame:
    recording = tables.recording
    trials = outcomes(recording)
    return table(fix_rows(trials, recording.sources[0].name), FIXES)


class TuningView(View[TuneRecording]):
    frames: ClassVar[Frames] = View.frames | {"fixes": fixes_table}
    file_names = ("best.py", "best.json", "best.onnx", "best.onnx.data", *playback.FILE_NAMES)

    def describe(self, summary: Summary) -> None:
        tables = self.tables
        search = tables.recording
        limits = (
            [f"p95 at most {search.request.max_p95_ms:g} ms"] if search.request.max_p95_ms else []
        )
        limits += (
            [f"error at most {search.request.max_error:g}"]
            if search.request.max_error is not None
            else []
        )
        if (drop := search.request.max_drop) is not None:
            own = search.settings.has_own_metric
            limits.append(f"a drop of at most {f'{drop:g}' if own else drop_text(drop)}")
        limits += (
            [f"p99 at most {search.request.max_p99_ms:g} ms"] if search.request.max_p99_ms else []
        )
        limits += (
            [f"at most {search.request.max_memory_mb:g} MB"] if search.request.max_memory_mb else []
        )
        summary.title += f": the {_GOALS[search.request.goal]}" + (
            f" with {' and '.join(limits)}" if limits else ""
        )
        if search.result.best is not None:
            summary.headlines = [f"Best: {_figures(tables, search.result.best)}", _gain(tables)]
            summary.headlines += gains_over_pytorch(search)
            summary.headlines += [BACK_TO_BACK] * (
                search.request.goal == "throughput" and not tables.recording.settings.generate
            )
            summary.headlines += _quality(tables, search) + _checks(search)
            summary.offers = [*unproven_offer(search, self.folder), *self._consent_offers(search)]
            summary.code = snippet(tables)
            if search.result.changed_model and self.folder:
                summary.code = with_model_in(self.folder, summary.code)
        elif search.result.too_busy:
            summary.headlines = [
                "The best setting cannot be told: too few calls were undisturbed. Close other "
                "programs, or raise --budget."
            ]
        elif search.result.nearest_miss is not None:
            over = over_limits(tables.measurements[search.result.nearest_miss], search.request)
            miss = _figures(tables, search.result.nearest_miss)
            summary.headlines = [
                "No setting meets the limits.",
                f"Nearest miss: {miss} It is {over}.",
            ]
        summary.overview += generation_tables(tables, self._ends())
        summary.overview += load_tables(tables, tables.measured)
        summary.overview += [trials_table(outcomes(search), "Fixes")] if search.trials else []
        summary.overview += _front(search, self.folder)
        _add_settings(summary, tables, search)

    def _consent_offers(self, search: TuneRecording) -> Iterator[tuple[str, str]]:
        command = self.recording.command
        for trial, text in awaiting_consent(search):
            start = command if command and "--resume" not in command else "onnxprof tune MODEL"
            yield f"{text} If your code never reads them, run:", f"{start} --fix {trial.name}"

    def report_tables(self) -> list[Table]:
        search = self.recording
        listed = _leading(self.tables, search)
        trials = [
            index
            for index, case in self.tables.measured.items()
            if case.fixes and not case.workers and index not in listed
        ]
        return [latency_table(self.tables, "Trials of fixes", trials)] if trials else []

    def texts(self) -> dict[str, str]:
        search = self.recording
        if not search.result.module:
            return {}
        has_model = not search.result.changed_model or any(
            x.name == "best.onnx" for x in self.files
        )
        return {"best.py": search.result.module} if has_model else {}

    def documents(self) -> dict[str, Any]:
        if (best := self._best()) is None:
            return {"best": None}
        code = {"python": snippet(self.tables), "settings": self.recording.result.settings or None}
        return {"best": records(self.tables.cases)[best] | code}

    def other_languages(self) -> dict[str, str]:
        return {} if self._best() is None else snippets(self.recording.result.settings)

    def charts(self) -> list[Chart]:
        ends = [index for index in self._ends() if index in tokens.generating(self.tables)]
        steps = [tokens.steps(self.tables, ends)] if ends else []
        loads = [deployment.latency_by_rate(self.tables)] if deployment.paced(self.tables) else []
        loads += [decisions.fixes(self.tables)] if decisions.timed_fixes(self.tables) else []
        loads += [decisions.quality_chart(self.tables)] if decisions.has_losses(self.tables) else []
        return [*loads, decisions.frontier_chart(self.tables), *steps]

    def _ends(self) -> list[int]:
        """The default and the winner."""
        search = self.recording
        return [
            index
            for index in dict.fromkeys([search.result.default, search.result.best])
            if index is not None
        ]

    def first_case(self) -> int:
        return super().first_case() if (best := self._best()) is None else best

    def _best(self) -> int | None:
        return self.recording.result.best


class TuningPlots(Plots):
    def frontier(self) -> Figure:
        """Every setting tried, by latency and throughput."""
        self._index(None, self._tables.measured, "latencies")
        return decisions.frontier_chart(self._tables)

    def fixes(self) -> Figure:
        """The gain of each fix that was timed, with its interval."""
        self._index(None, range(len(decisions.timed_fixes(self._tables))), "timed fixes")
        return decisions.fixes(self._tables)


class Tuning(Profile):
    _plots = TuningPlots

    @property
    def best(self) -> dict[str, Any] | None:
        """The winner's row of `cases`, with its code under "python". None if there is no winner."""
        best: dict[str, Any] | None = self._view.documents()["best"]
        return best

    @property
    def fixes(self) -> pd.DataFrame:
        """Each fix that applied, with what became of it, its gain and its error."""
        return fixes_table(self._tables)


VIEW, RESULT = TuningView, Tuning


def _quality(tables: Tables[TuneRecording], search: TuneRecording) -> list[str]:
    assert search.result.best is not None
    best, lines = tables.measurements[search.result.best], []
    if search.request.taken:
        over = over_limits(best, search.request)
        lines.append(taken_sentence(search) + (over and f" As built now, it is {over}."))
    lines += validation_sentences(search)
    is_exact = best.output_error is not None and best.output_error <= ROUNDING
    if best.score and (not is_exact or best.score.against in ("labels", "function")):
        lines.append(quality_sentences(best, search.request.max_drop, search.result.tested))
    return lines


def _front(search: TuneRecording, folder: Path | None) -> list[Table]:
    """Only where it offers a choice."""
    shown = front(search)
    if all(point.trial.candidate == search.result.winner or not point.drop for point in shown):
        return []
    columns = {
        "trial": (str(point.number) for point in shown),
        "<candidate": (point.words for point in shown),
        "speed-up": (f"{number(point.speed)}×" for point in shown),
        "drop": (drop_cell(point.score) for point in shown),
        "<metric": (point.score.metric if point.score else "" for point in shown),
        "<note": (_front_note(point.trial, search) for point in shown),
    }
    legend = "These are from short trials, and no other candidate beat them in both."
    note = f"To take one: {take_command(folder, 'TRIAL')}"
    return [Table.of("Speed against quality", columns, note, legend=legend)]


def _front_note(trial: Trial, search: TuneRecording) -> str:
    if trial.candidate == search.result.winner:
        return "best"
    return "" if trial.status is Outcome.KEPT else trial.status.value


def _checks(search: TuneRecording) -> list[str]:
    passed = [f"Checked: {'; '.join(search.result.passed)}."] if search.result.passed else []
    return [*passed, *search.result.warnings]


def _leading(tables: Tables[TuneRecording], search: TuneRecording) -> set[int]:
    """The cases on the frontier, the default, and the best or the nearest miss."""
    on_frontier = frontier(
        {
            i: tables.measurements[i]
            for i, case in tables.measured.items()
            if not case.workers
            and (not case.fixes or excess(tables.measurements[i], search.request) <= 1)
        }
    )
    wanted = {*on_frontier, search.result.default, search.result.best, search.result.nearest_miss}
    return {index for index in tables.measured if index in wanted}


def _add_settings(summary: Summary, tables: Tables[TuneRecording], search: TuneRecording) -> None:
    marked = {search.result.best: "best", search.result.nearest_miss: "nearest miss"}
    shown = _leading(tables, search)
    # The other cases that tried a fix are in a table that only the report has.
    plain = {i for i, case in tables.measured.items() if not case.fixes or i in shown}
    by_latency = sorted(
        (i for i in plain if not tables.measured[i].workers),
        key=lambda index: tables.cases["latency_ms"][index],
    )

    def mark(index: int) -> str:
        over = over_limits(tables.measurements[index], search.request)
        over = "disturbed" if is_untold(tables.measurements[index]) else over
        marks = [marked.get(index), over, "default" if index == search.result.default else ""]
        return ", ".join(filter(None, marks))

    def listed(heading: str, indices: list[int]) -> list[Table]:
        marks = {"<note": map(mark, indices)}
        return [latency_table(tables, heading, indices, **marks)] if indices else []

    heading = "The latency-throughput frontier, and the default"
    summary.overview += listed(heading, [i for i in by_latency if i in shown])
    summary.details += listed("Other settings tried", [i for i in by_latency if i not in shown])
    if not search.result.too_busy and not search.result.unconfirmed and len(tables.measured) > 1:
        which = "best was" if search.request.goal == "capacity" else "best and the default were"
        advice = " Judge a fix by its speed-up, which was taken in turns." if search.trials else ""
        summary.notes.append(
            f"Only the {which} confirmed. The rest are short trials at other moments, when the "
            f"machine may have been faster or slower.{advice}"
        )


def _figures(tables: Tables[TuneRecording], index: int) -> str:
    measurement, estimate = (
        tables.measurements[index],
        tables.trusted[index] or tables.latencies[index],
    )
    measurement = measurement if is_untold(measurement) else trusted(measurement)
    assert estimate
    words = [
        word
        for name, word in measurement.case.words().items()
        if name not in ("model", "host", "variant")
    ]
    tail = f"{'p95' if p95(measurement) else 'slowest call'} {number(tail_ms(measurement))} ms"
    error = error_text(measurement.output_error, measurement.error_samples)
    error = error and f", output error {error}"
    batch = measurement.case.batch
    rate = f", {number(batch * 1e3 / estimate.value)} samples/s" if batch else ""
    if measurement.case.rate:
        rate = f", p99 {number(p99(measurement))} ms" if p99(measurement) else ""
    if tables.recording.request.max_memory_mb:
        error += f", peak {number(measurement.peak_rss_mb)} MB"
    if speed := tokens_per_s(measurement):
        rate = f", first token {number(first_token_ms(measurement))} ms, {number(speed)} tokens/s"
    if measurement.generation and measurement.top1 is not None:
        error += f", top-1 agreement {agreement_text(measurement.top1)}"
    return f"{', '.join(words)}. {number(estimate.value)} ms, {tail}{rate}{error}."


def _gain(tables: Tables[TuneRecording]) -> str:
    search = tables.recording
    assert search.result.best is not None and search.result.default is not None
    if search.result.best == search.result.default and search.request.goal != "capacity":
        return "That is the default: no other setting was confirmed to be faster."
    if search.request.goal == "capacity":
        default = tables.measurements[search.result.default]
        tail = f"a p99 of {number(p99(default))} ms" if p99(default) else "too few calls for a p99"
        how = "is overloaded" if default.overload else f"has {tail}"
        return (
            f"It held {default.case.rate:,g} calls a second in two separate runs. At that rate, "
            f"the default with one caller {how}."
        )
    default, best = (
        tables.measurements[index] for index in (search.result.default, search.result.best)
    )
    cost, basis = cost_ratio(default, best, search.request)
    doubt = f"That is not confirmed: {search.result.unconfirmed}."
    if search.result.out_of_time or (search.result.unconfirmed and cost is None):
        # The trials chose it, so their figures flatter it.
        return (
            "It is kept because it won its short trials. Its gain over the default was not "
            f"measured afresh: {search.result.unconfirmed}."
        )
    if cost is None:
        return "The default could not be measured."
    text = f"Measured afresh, in turns, it is {factor(cost.inverse())} as fast as the default."
    if search.result.unconfirmed:
        text = f"In turns, it is {factor(cost.inverse())} as fast as the default. {doubt}"
    if basis:
        text += f" The machine was busy, so that is from {basis}."
    if search.request.goal == "latency":
        ends = (
            tables.cases["latency_ms"][index]
            for index in (search.result.default, search.result.best)
        )
        text = f"{text} {by_rounds(cost.value, *ends)}".strip()
    before, after = (
        tokens_per_s(tables.measurements[i]) for i in (search.result.default, search.result.best)
    )
    if before and after:
        text += f" It makes {number(after)} tokens a second against {number(before)}."
    before, after = (
        tables.measurements[i].load_ms for i in (search.result.default, search.result.best)
    )
    if before and after and not 1 / LOAD_CHANGE < after / before < LOAD_CHANGE:
        text += f" It loads in {number(after)} ms against {number(before)}."
    return text


def snippet(tables: Tables[TuneRecording]) -> str:
    """Python that opens the winning session. `best.onnx` is in the result's folder."""
    search = tables.recording
    assert search.result.best is not None
    case = tables.measurements[search.result.best].case
    batch = f"\nbatch = {case.batch}" if case.batch else ""
    return search.result.code + batch
