"""A search: the best setting, the code that opens it, and what else was tried."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from matplotlib.figure import Figure
from msgspec.structs import replace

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
from onnxprof.results.tune import OUT_OF_TIME, Outcome, Search, Trial
from onnxprof.runtime.literals import with_model_in
from onnxprof.runtime.output_error import ROUNDING
from onnxprof.runtime.session_config import config_for
from onnxprof.tune.limits import (
    cost_ms,
    cost_ratio,
    excess,
    frontier,
    is_untold,
    over_limits,
    tail_ms,
)
from onnxprof.tune.outcomes import outcomes
from onnxprof.tune.pareto_front import front, points

# A change in the time to load is mentioned from this factor on.
LOAD_CHANGE = 2
_GOALS = {"throughput": "most throughput", "latency": "least latency", "capacity": "highest rate"}
BACK_TO_BACK = (
    "That throughput is for back-to-back calls. Calls that arrive at random queue up well below "
    "it; --goal capacity finds the rate that holds."
)


def fixes_table(tables: Tables) -> pd.DataFrame:
    recording = tables.recording
    trials = outcomes(recording.search) if recording.search else []
    return table(fix_rows(trials, recording.sources[0].name), FIXES)


class TuningView(View):
    frames: ClassVar[Frames] = View.frames | {"fixes": fixes_table}
    file_names = ("best.py", "best.json", "best.onnx", "best.onnx.data", *playback.FILE_NAMES)

    def describe(self, summary: Summary) -> None:
        tables = self.tables
        search = tables.recording.search
        assert search
        limits = [f"p95 at most {search.max_p95_ms:g} ms"] if search.max_p95_ms else []
        limits += [f"error at most {search.max_error:g}"] if search.max_error is not None else []
        if search.max_drop is not None:
            own = tables.recording.settings.has_own_metric
            limits.append(
                f"a drop of at most {f'{search.max_drop:g}' if own else drop_text(search.max_drop)}"
            )
        limits += [f"p99 at most {search.max_p99_ms:g} ms"] if search.max_p99_ms else []
        limits += [f"at most {search.max_memory_mb:g} MB"] if search.max_memory_mb else []
        summary.title += f": the {_GOALS[search.goal]}" + (
            f" with {' and '.join(limits)}" if limits else ""
        )
        if search.best is not None:
            summary.headlines = [f"Best: {_figures(tables, search.best)}", _gain(tables)]
            summary.headlines += gains_over_pytorch(search)
            summary.headlines += [BACK_TO_BACK] * (
                search.goal == "throughput" and not tables.recording.settings.generate
            )
            summary.headlines += _quality(tables, search) + _too_inexact(tables) + _checks(search)
            summary.offers = [*unproven_offer(search, self.folder), *self._consent_offers(search)]
            summary.code = snippet(tables)
            if search.changed_model and self.folder:
                summary.code = with_model_in(self.folder, summary.code)
        elif search.too_busy:
            summary.headlines = [
                "The best setting cannot be told: too few calls were undisturbed. Close other "
                "programs, or raise --budget."
            ]
        elif search.nearest_miss is not None:
            over = over_limits(tables.measurements[search.nearest_miss], search)
            miss = _figures(tables, search.nearest_miss)
            summary.headlines = [
                "No setting meets the limits.",
                f"Nearest miss: {miss} It is {over}.",
            ]
        summary.overview += generation_tables(tables, self._ends())
        summary.overview += load_tables(tables, tables.measured)
        summary.overview += [trials_table(outcomes(search), "Fixes")] if search.trials else []
        summary.overview += _front(search, self.folder)
        _add_settings(summary, tables, search)

    def _consent_offers(self, search: Search) -> Iterator[tuple[str, str]]:
        command = self.recording.command
        for trial, text in awaiting_consent(search):
            start = command if command and "--resume" not in command else "onnxprof tune MODEL"
            yield f"{text} If your code never reads them, run:", f"{start} --fix {trial.fix}"

    def report_tables(self) -> list[Table]:
        search = self.recording.search
        assert search
        listed = _leading(self.tables, search)
        trials = [
            index
            for index, case in self.tables.measured.items()
            if case.fixes and not case.workers and index not in listed
        ]
        return [latency_table(self.tables, "Trials of fixes", trials)] if trials else []

    def texts(self) -> dict[str, str]:
        search = self.recording.search
        if not search or not search.module:
            return {}
        has_model = not search.changed_model or any(x.name == "best.onnx" for x in self.files)
        return {"best.py": search.module} if has_model else {}

    def documents(self) -> dict[str, Any]:
        if (best := self._best()) is None:
            return {"best": None}
        code = {"python": snippet(self.tables), "settings": self._settings() or None}
        return {"best": records(self.tables.cases)[best] | code}

    def _settings(self) -> dict[str, Any]:
        return self.recording.search.settings if self.recording.search else {}

    def other_languages(self) -> dict[str, str]:
        return {} if self._best() is None else snippets(self._settings())

    def charts(self) -> list[Chart]:
        ends = [index for index in self._ends() if index in tokens.generating(self.tables)]
        steps = [tokens.steps(self.tables, ends)] if ends else []
        loads = [deployment.latency_by_rate(self.tables)] if deployment.paced(self.tables) else []
        loads += [decisions.fixes(self.tables)] if decisions.timed_fixes(self.tables) else []
        loads += [decisions.quality_chart(self.tables)] if decisions.has_losses(self.tables) else []
        return [*loads, decisions.frontier_chart(self.tables), *steps]

    def _ends(self) -> list[int]:
        """The default and the winner."""
        search = self.recording.search
        assert search
        return [
            index for index in dict.fromkeys([search.default, search.best]) if index is not None
        ]

    def first_case(self) -> int:
        return super().first_case() if (best := self._best()) is None else best

    def _best(self) -> int | None:
        return self.recording.search.best if self.recording.search else None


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


def _quality(tables: Tables, search: Search) -> list[str]:
    assert search.best is not None
    best, lines = tables.measurements[search.best], []
    if search.taken:
        over = over_limits(best, search)
        lines.append(taken_sentence(search) + (over and f" As built now, it is {over}."))
    lines += validation_sentences(search)
    is_exact = best.output_error is not None and best.output_error <= ROUNDING
    if best.score and (not is_exact or best.score.against in ("labels", "function")):
        lines.append(quality_sentences(best, search.max_drop, search.tested))
    return lines


def _front(search: Search, folder: Path | None) -> list[Table]:
    """Only where it offers a choice."""
    shown = front(search)
    if all(point.trial.candidate == search.winner or not point.drop for point in shown):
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


def _front_note(trial: Trial, search: Search) -> str:
    if trial.candidate == search.winner:
        return "best"
    return "" if trial.status is Outcome.KEPT else trial.status.value


def _checks(search: Search) -> list[str]:
    passed = [f"Checked: {'; '.join(search.passed)}."] if search.passed else []
    return [*passed, *search.warnings]


def _leading(tables: Tables, search: Search) -> set[int]:
    """The cases on the frontier, the default, and the best or the nearest miss."""
    on_frontier = frontier(
        {
            i: tables.measurements[i]
            for i, case in tables.measured.items()
            if not case.workers and (not case.fixes or excess(tables.measurements[i], search) <= 1)
        }
    )
    wanted = {*on_frontier, search.default, search.best, search.nearest_miss}
    return {index for index in tables.measured if index in wanted}


def _add_settings(summary: Summary, tables: Tables, search: Search) -> None:
    marked = {search.best: "best", search.nearest_miss: "nearest miss"}
    shown = _leading(tables, search)
    # The other cases that tried a fix are in a table that only the report has.
    plain = {i for i, case in tables.measured.items() if not case.fixes or i in shown}
    by_latency = sorted(
        (i for i in plain if not tables.measured[i].workers),
        key=lambda index: tables.cases["latency_ms"][index],
    )

    def mark(index: int) -> str:
        over = over_limits(tables.measurements[index], search)
        over = "disturbed" if is_untold(tables.measurements[index]) else over
        marks = [marked.get(index), over, "default" if index == search.default else ""]
        return ", ".join(filter(None, marks))

    def listed(heading: str, indices: list[int]) -> list[Table]:
        marks = {"<note": map(mark, indices)}
        return [latency_table(tables, heading, indices, **marks)] if indices else []

    heading = "The latency-throughput frontier, and the default"
    summary.overview += listed(heading, [i for i in by_latency if i in shown])
    summary.details += listed("Other settings tried", [i for i in by_latency if i not in shown])
    if not search.too_busy and not search.unconfirmed and len(tables.measured) > 1:
        which = "best was" if search.goal == "capacity" else "best and the default were"
        advice = " Judge a fix by its speed-up, which was taken in turns." if search.trials else ""
        summary.notes.append(
            f"Only the {which} confirmed. The rest are short trials at other moments, when the "
            f"machine may have been faster or slower.{advice}"
        )


def _figures(tables: Tables, index: int) -> str:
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
    if tables.recording.search and tables.recording.search.max_memory_mb:
        error += f", peak {number(measurement.peak_rss_mb)} MB"
    if speed := tokens_per_s(measurement):
        rate = f", first token {number(first_token_ms(measurement))} ms, {number(speed)} tokens/s"
    if measurement.generation and measurement.top1 is not None:
        error += f", top-1 agreement {agreement_text(measurement.top1)}"
    return f"{', '.join(words)}. {number(estimate.value)} ms, {tail}{rate}{error}."


def _gain(tables: Tables) -> str:
    search = tables.recording.search
    assert search and search.best is not None and search.default is not None
    if search.best == search.default and search.goal != "capacity":
        return "That is the default: no other setting was confirmed to be faster."
    if search.goal == "capacity":
        default = tables.measurements[search.default]
        tail = f"a p99 of {number(p99(default))} ms" if p99(default) else "too few calls for a p99"
        how = "is overloaded" if default.overload else f"has {tail}"
        return (
            f"It held {default.case.rate:,g} calls a second in two separate runs. At that rate, "
            f"the default with one caller {how}."
        )
    default, best = (tables.measurements[index] for index in (search.default, search.best))
    cost, basis = cost_ratio(default, best, search)
    doubt = f"That is not confirmed: {search.unconfirmed}."
    if search.unconfirmed == OUT_OF_TIME or (search.unconfirmed and cost is None):
        # The trials chose it, so their figures flatter it.
        return (
            "It is kept because it won its short trials. Its gain over the default was not "
            f"measured afresh: {search.unconfirmed}."
        )
    if cost is None:
        return "The default could not be measured."
    text = f"Measured afresh, in turns, it is {factor(cost.inverse())} as fast as the default."
    if search.unconfirmed:
        text = f"In turns, it is {factor(cost.inverse())} as fast as the default. {doubt}"
    if basis:
        text += f" The machine was busy, so that is from {basis}."
    if search.goal == "latency":
        ends = (tables.cases["latency_ms"][index] for index in (search.default, search.best))
        text = f"{text} {by_rounds(cost.value, *ends)}".strip()
    before, after = (tokens_per_s(tables.measurements[i]) for i in (search.default, search.best))
    if before and after:
        text += f" It makes {number(after)} tokens a second against {number(before)}."
    before, after = (tables.measurements[i].load_ms for i in (search.default, search.best))
    if before and after and not 1 / LOAD_CHANGE < after / before < LOAD_CHANGE:
        text += f" It loads in {number(after)} ms against {number(before)}."
    return text


def _too_inexact(tables: Tables) -> list[str]:
    """The fastest setting that only its error ruled out, for results that have no front."""
    search = tables.recording.search
    assert search and search.best is not None
    if search.goal == "capacity" or points(search):
        return []
    lenient = replace(search, max_error=None)
    costs = {
        index: cost_ms(measurement, search)
        for index, measurement in enumerate(tables.measurements)
        if index == search.best or excess(measurement, lenient) <= 1 < excess(measurement, search)
        if index == search.best or measurement.output_error is not None
    }
    if (fastest := min(costs, key=costs.__getitem__)) == search.best:
        return []
    advice = "" if tables.recording.settings.inputs else " Real data (--inputs) may err less."
    return [f"Faster in a short trial, but over --max-error: {_figures(tables, fastest)}{advice}"]


def snippet(tables: Tables) -> str:
    """Python that opens the winning session. `best.onnx` is in the result's folder."""
    recording = tables.recording
    search = recording.search
    assert search and search.best is not None
    case = tables.measurements[search.best].case
    batch = f"\nbatch = {case.batch}" if case.batch else ""
    if search.code:
        return search.code + batch
    # Results of format version 1 hold no code.
    path = Path("best.onnx" if search.changed_model else recording.sources[0].file)
    machine = recording.machines.get(case.host)
    config = config_for(case, path, recording.settings, machine.built_in if machine else ())
    return config.code() + batch
