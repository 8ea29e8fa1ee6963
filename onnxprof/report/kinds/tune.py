"""A search: the best setting, the code that opens it, and what else was tried."""

from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from matplotlib.figure import Figure
from msgspec.structs import asdict, replace

from onnxprof.analysis.limits import cost_ms, excess, frontier, is_untold, over_limits, tail_ms
from onnxprof.analysis.statistics import Estimate, p95, p99, per_sample_ratio, ratio, trusted
from onnxprof.analysis.tables import Tables, table
from onnxprof.analysis.tokens import first_token_ms, tokens_per_s
from onnxprof.analysis.wording import by_rounds, error_text, factor, number
from onnxprof.measure.recipe import recipe_for
from onnxprof.report.case_tables import generation_tables, latency_table
from onnxprof.report.charts import decisions, deployment, tokens
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.data import records
from onnxprof.report.deployment import load_tables
from onnxprof.report.plots import Plots
from onnxprof.report.result import Profile
from onnxprof.report.summary import Summary, Table
from onnxprof.report.view import Frames, View
from onnxprof.results.columns import FIXES
from onnxprof.results.recording import Attempt, Outcome, Search

# A change in the time to load is mentioned from this factor on.
LOAD_CHANGE = 2
# A trial has settled nothing if its interval leaves room for a gain of this factor.
MISSED_GAIN = 1.1
_GOALS = {"throughput": "most throughput", "latency": "least latency", "capacity": "highest rate"}
BACK_TO_BACK = (
    "That throughput is for back-to-back calls. Calls that arrive at random queue up well below "
    "it; --goal capacity finds the rate that holds."
)


def _reason(attempt: Attempt) -> str:
    if attempt.status is Outcome.NO_GAIN and attempt.ratio and not attempt.reason:
        return "too noisy to tell" * ((attempt.ratio_low or 0) * MISSED_GAIN < 1)
    return attempt.reason


def fixes_table(tables: Tables) -> pd.DataFrame:
    attempts = tables.recording.search.attempts if tables.recording.search else []
    rows = [
        asdict(each) | {"status": each.status.value, "reason": _reason(each) or None}
        for each in attempts
    ]
    return table(rows, FIXES)


class TuningView(View):
    frames: ClassVar[Frames] = View.frames | {"fixes": fixes_table}
    file_names = ("best.py", "best.json", "best.onnx", "best.onnx.data")

    def describe(self, summary: Summary) -> None:
        tables = self.tables
        search = tables.recording.search
        assert search
        limits = [f"p95 at most {search.max_p95_ms:g} ms"] if search.max_p95_ms else []
        limits += [f"error at most {search.max_error:g}"] if search.max_error is not None else []
        limits += [f"p99 at most {search.max_p99_ms:g} ms"] if search.max_p99_ms else []
        limits += [f"at most {search.max_memory_mb:g} MB"] if search.max_memory_mb else []
        summary.title += f": the {_GOALS[search.goal]}" + (
            f" with {' and '.join(limits)}" if limits else ""
        )
        if search.best is not None:
            summary.headlines = [f"Best: {_figures(tables, search.best)}", _gain(tables)]
            summary.headlines += [BACK_TO_BACK] * (
                search.goal == "throughput" and not tables.recording.settings.generate
            )
            summary.headlines += _too_inexact(tables)
            summary.code = snippet(tables)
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
        summary.overview += [_fixes(search)] if search.attempts else []
        _add_settings(summary, tables, search)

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
        return {"best.py": search.module} if search and search.module else {}

    def documents(self) -> dict[str, Any]:
        if (best := self._best()) is None:
            return {"best": None}
        return {"best": records(self.tables.cases)[best] | {"python": self.summary.code}}

    def charts(self) -> list[Chart]:
        own = [index for index in self._ends() if index in tokens.generating(self.tables)]
        steps = [tokens.steps(self.tables, own)] if own else []
        loads = [deployment.latency_by_rate(self.tables)] if deployment.paced(self.tables) else []
        loads += [decisions.fixes(self.tables)] if decisions.timed_fixes(self.tables) else []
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


def _fixes(search: Search) -> Table:
    attempts = sorted(search.attempts, key=lambda each: list(Outcome).index(each.status))
    ratios = (a.ratio and Estimate(a.ratio, a.ratio_low, a.ratio_high) for a in attempts)
    columns = {
        "<fix": (each.fix for each in attempts),
        "<status": (each.status.value for each in attempts),
        "speed": (factor(each.inverse()) if each else "" for each in ratios),
        "error": (error_text(each.output_error, each.error_samples) for each in attempts),
        "<reason": map(_reason, attempts),
    }
    note = "Each speed is against the model with the fixes that had been kept before it."
    return Table.of("Fixes", columns, legend=note)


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
    if not search.too_busy:
        which = "best was" if search.goal == "capacity" else "best and the default were"
        advice = " Judge a fix by its speed, which was taken in turns." if search.attempts else ""
        summary.notes.append(
            f"Only the {which} confirmed. The rest are short trials at other moments, when the "
            f"machine may have been faster or slower.{advice}"
        )


def _figures(tables: Tables, index: int) -> str:
    measurement, estimate = trusted(tables.measurements[index]), tables.trusted[index]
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
        error += f", top-1 agreement {measurement.top1:.1%}"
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
            f"A new process held that rate again. At that rate, the default with one caller {how}."
        )
    compared = per_sample_ratio if search.goal == "throughput" else ratio
    cost = compared(tables.measurements[search.default], tables.measurements[search.best])
    if cost is None:
        return "The default could not be measured."
    text = f"Measured afresh, in turns, it is {factor(cost.inverse())} as fast as the default."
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
    """The fastest setting that only its error ruled out, if it beats the winner."""
    search = tables.recording.search
    assert search and search.best is not None
    if search.goal == "capacity":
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
    recipe = recipe_for(case, path, recording.settings, machine.built_in if machine else ())
    return recipe.code() + batch
