"""The view of a tuned model: the best setting, the code that opens it, and what else was tried."""

from collections.abc import Iterator
from typing import Any, ClassVar

import pandas as pd
from matplotlib.figure import Figure

from onnxprof.bench import number_format
from onnxprof.bench.metrics import playback
from onnxprof.bench.number_format import by_rounds, error_text, factor, number
from onnxprof.bench.statistics import p95, p99, trusted
from onnxprof.profiler.quality_summary import quality_sentences, validation_sentences
from onnxprof.profiler.tables import Tables, table
from onnxprof.profiler.tokens import first_token_ms, tokens_per_s
from onnxprof.report import trials
from onnxprof.report.case_tables import drop_cell, generation_table, latency_table
from onnxprof.report.charts import sweep, tuning
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.data import records
from onnxprof.report.deployment import load_table
from onnxprof.report.languages import snippets
from onnxprof.report.plots import Plots, on_axes, required
from onnxprof.report.pytorch import gains_over_pytorch
from onnxprof.report.result import Profile
from onnxprof.report.summary import Step, Summary, Table
from onnxprof.report.view import Deliverable, Frames, View
from onnxprof.results.columns import FIXES
from onnxprof.results.measurement import Measurement
from onnxprof.results.recording import TuneRecording
from onnxprof.results.tune import Outcome, Trial
from onnxprof.runtime.literals import with_model_in
from onnxprof.runtime.output_error import ROUNDING
from onnxprof.tuner import limits
from onnxprof.tuner.outcomes import outcomes
from onnxprof.tuner.pareto_front import pareto_front

# A change in the time to load is mentioned from this factor on.
LOAD_CHANGE = 2
_GOALS = {"throughput": "most throughput", "latency": "least latency", "capacity": "highest rate"}
BACK_TO_BACK = (
    "That throughput is for back-to-back calls. Calls that arrive at random queue up well below "
    "it; --goal capacity finds the rate that holds."
)


def fixes_table(tables: Tables[TuneRecording]) -> pd.DataFrame:
    search = tables.recording
    return table(trials.fix_rows(outcomes(search), search.sources[0].name), FIXES)


class TuningView(View[TuneRecording]):
    frames: ClassVar[Frames] = View.frames | {"fixes": fixes_table}
    file_names = ("best.py", "best.json", "best.onnx", "best.onnx.data", *playback.FILE_NAMES)

    def summarize(self) -> Summary:
        summary, tables, search = self.start_summary(), self.tables, self.recording
        result, within = search.result, " and ".join(_limits(search))
        summary.title += f": the {_GOALS[search.request.goal]}" + (within and f" with {within}")
        if result.best is not None and result.default is not None:
            sentences = list(_winner_headlines(tables, result.default, result.best))
            summary.answer, summary.evidence = sentences[:2], sentences[2:]
            summary.offers = [Step(*offer) for offer in self._offers()]
            code = _python_code(search, result.best)
            if result.changed_model and self.folder:
                code = with_model_in(self.folder, code)
            summary.steps = [Step("To use it, open the session like this:", code)]
        elif result.too_busy:
            summary.answer = [
                "The best setting cannot be told: too few calls were undisturbed. Close other "
                "programs, or raise --budget."
            ]
        elif result.nearest_miss is not None:
            over = limits.over_limits(tables.measurements[result.nearest_miss], search.request)
            miss = f"Nearest miss: {_figures(tables, result.nearest_miss)} It is {over}."
            summary.answer = ["No setting meets the limits.", miss]
        summary.overview = [
            generation_table(tables, self._default_and_best()),
            load_table(tables),
            trials.trials_table(outcomes(search), "Fixes"),
            *self._front_table(),
        ]
        _add_settings(summary, tables)
        return summary

    def _offers(self) -> Iterator[tuple[str, str]]:
        yield from trials.unproven_offer(self.recording, self.folder)
        typed = self.recording.command
        command = typed if typed and "--resume" not in typed else "onnxprof tune MODEL"
        for fix, text in trials.awaiting_consent(self.recording):
            yield f"{text} If your code never reads them, run:", f"{command} --fix {fix}"

    def _front_table(self) -> Iterator[Table]:
        """Yield a table of speed against accuracy, if there is a lossy alternative to the best."""
        points, winner = pareto_front(self.recording), self.recording.result.winner

        def note(trial: Trial) -> str:
            if trial.candidate == winner:
                return "best"
            return "" if trial.status is Outcome.KEPT else trial.status.value

        columns = {
            "trial": (str(point.number) for point in points),
            "<candidate": (point.words for point in points),
            "speed-up": (f"{number(point.speed)}×" for point in points),
            "drop": (drop_cell(point.score) for point in points),
            "<metric": (point.score.metric if point.score else "" for point in points),
            "<note": (note(point.trial) for point in points),
        }
        legend = "These are from short trials, and no other candidate beat them in both."
        how = f"To take one: {trials.take_command(self.folder, 'TRIAL')}"
        if any(point.drop and point.trial.candidate != winner for point in points):
            yield Table.of("Speed against quality", columns, how, legend=legend)

    def _default_and_best(self) -> list[int]:
        result = self.recording.result
        return [i for i in dict.fromkeys([result.default, result.best]) if i is not None]

    def report_tables(self) -> list[Table]:
        tables, listed = self.tables, _leading_cases(self.tables)
        fixed = [i for i, m in trials.without_load(tables).items() if m.case.fixes]
        return [latency_table(tables, "Trials of fixes", [i for i in fixed if i not in listed])]

    def deliverable(self) -> Deliverable:
        result = self.recording.result
        has_model = not result.changed_model or any(file.name == "best.onnx" for file in self.files)
        module = result.module if has_model else ""
        if result.best is None:
            return Deliverable(module=module)
        data = records(self.tables.cases)[result.best]
        data["python"] = _python_code(self.recording, result.best)
        data["settings"] = result.settings or None
        return Deliverable(data, module, result.best, snippets(result.settings))

    def charts(self) -> list[Chart | None]:
        return [
            sweep.latency_by_rate(self.tables),
            tuning.fix_gains(self.recording),
            tuning.speed_against_quality(self.recording),
            tuning.latency_against_throughput(self.tables),
            sweep.token_steps(self.tables, self._default_and_best()),
        ]


class TuningPlots(Plots):
    @on_axes
    def frontier(self) -> Figure:
        """Plot every setting that was tried by latency and throughput, with the Pareto front."""
        return required(tuning.latency_against_throughput(self._tables), "latencies")

    @on_axes
    def fixes(self) -> Figure:
        """Plot the speed-up of each fix that was timed, with its confidence interval."""
        return required(tuning.fix_gains(self._tables.recording), "timed fixes")


class Tuning(Profile):
    _plots = TuningPlots

    @property
    def best(self) -> dict[str, Any] | None:
        """The best case's row of `cases` as a dict, or None if tuning chose no case.

        The key "python" holds the code that opens its session.
        """
        return self._view.deliverable().data

    @property
    def fixes(self) -> pd.DataFrame:
        """A table of the optimizations tried, with each one's outcome, speed-up and error."""
        return fixes_table(self._tables)


VIEW, RESULT = TuningView, Tuning


def _limits(search: TuneRecording) -> Iterator[str]:
    request = search.request
    if request.max_p95_ms:
        yield f"p95 at most {request.max_p95_ms:g} ms"
    if request.max_error is not None:
        yield f"error at most {request.max_error:g}"
    if (loss := request.max_drop) is not None:
        amount = f"{loss:g}" if search.settings.has_own_metric else number_format.drop_text(loss)
        yield f"a drop of at most {amount}"
    if request.max_p99_ms:
        yield f"p99 at most {request.max_p99_ms:g} ms"
    if request.max_memory_mb:
        yield f"at most {request.max_memory_mb:g} MB"


def _winner_headlines(tables: Tables[TuneRecording], default: int, best: int) -> Iterator[str]:
    search, winner = tables.recording, tables.measurements[best]
    request, result = search.request, search.result
    yield f"Best: {_figures(tables, best)}"
    if request.goal == "capacity":
        yield _capacity_sentence(tables.measurements[default])
    else:
        yield _gain_sentence(tables, default, best)
    yield from gains_over_pytorch(search)
    if request.goal == "throughput" and not search.settings.generate:
        yield BACK_TO_BACK
    if taken := trials.taken_sentence(search):
        over = limits.over_limits(winner, request)
        yield taken + (over and f" As built now, it is {over}.")
    yield from validation_sentences(search)
    is_exact = winner.output_error is not None and winner.output_error <= ROUNDING
    if winner.score and (not is_exact or winner.score.against in ("labels", "function")):
        yield quality_sentences(winner, request.max_drop, result.tested)
    if result.passed:
        yield f"Checked: {'; '.join(result.passed)}."
    yield from result.warnings


def _leading_cases(tables: Tables[TuneRecording]) -> set[int | None]:
    """Return the indices of the cases worth showing: the Pareto front, the default and the best.

    If no case met the user's limits, the one that came closest is included.
    """
    request, result = tables.recording.request, tables.recording.result
    timed = trials.without_load(tables)
    allowed = {i: m for i, m in timed.items() if not m.case.fixes or limits.excess(m, request) <= 1}
    return {*limits.latency_front(allowed), result.default, result.best, result.nearest_miss}


def _add_settings(summary: Summary, tables: Tables[TuneRecording]) -> None:
    """Add latency tables of the settings that `tune` tried, and a note that they are rough."""
    search, leading = tables.recording, _leading_cases(tables)
    result = search.result
    roles = {result.best: "best", result.nearest_miss: "nearest miss"}

    def note(index: int) -> str:
        measurement = tables.measurements[index]
        is_disturbed = limits.lacks_clean_calls(measurement)
        over = "disturbed" if is_disturbed else limits.over_limits(measurement, search.request)
        words = [roles.get(index), over, "default" if index == result.default else ""]
        return ", ".join(filter(None, words))

    def listed(heading: str, indices: list[int]) -> Table:
        return latency_table(tables, heading, indices, **{"<note": map(note, indices)})

    timed = sorted(trials.without_load(tables), key=lambda index: tables.cases["latency_ms"][index])
    # The other cases that tried a fix are in a table that only the report has.
    others = [index for index in timed if index not in leading and not tables.measured[index].fixes]
    heading = "The latency-throughput frontier, and the default"
    summary.overview.append(listed(heading, [index for index in timed if index in leading]))
    summary.details.append(listed("Other settings tried", others))
    if not result.too_busy and not result.unconfirmed and len(tables.measured) > 1:
        which = "best was" if search.request.goal == "capacity" else "best and the default were"
        advice = " Judge a fix by its speed-up, which was taken in turns." if search.trials else ""
        summary.notes.append(
            f"Only the {which} confirmed. The rest are short trials at other moments, when the "
            f"machine may have been faster or slower.{advice}"
        )


def _figures(tables: Tables[TuneRecording], index: int) -> str:
    """Describe a case's settings, latency, throughput and error in one line."""
    measurement = tables.measurements[index]
    measurement = measurement if limits.lacks_clean_calls(measurement) else trusted(measurement)
    case, estimate = measurement.case, tables.trusted[index] or tables.latencies[index]
    assert estimate
    hidden = ("model", "host", "variant")
    settings = [word for name, word in case.words().items() if name not in hidden]
    tail = "p95" if p95(measurement) else "slowest call"
    parts = [f"{number(estimate.value)} ms", f"{tail} {number(limits.tail_ms(measurement))} ms"]
    if speed := tokens_per_s(measurement):
        parts.append(f"first token {number(first_token_ms(measurement))} ms")
        parts.append(f"{number(speed)} tokens/s")
    elif case.rate:
        parts += [f"p99 {number(p99(measurement))} ms"] if p99(measurement) else []
    elif case.batch:
        parts.append(f"{number(case.batch * 1e3 / estimate.value)} samples/s")
    if error := error_text(measurement.output_error, measurement.error_samples):
        parts.append(f"output error {error}")
    if tables.recording.request.max_memory_mb:
        parts.append(f"peak {number(measurement.peak_rss_mb)} MB")
    if measurement.generation and measurement.top1 is not None:
        parts.append(f"top-1 agreement {number_format.agreement_text(measurement.top1)}")
    return f"{', '.join(settings)}. {', '.join(parts)}."


def _capacity_sentence(default: Measurement) -> str:
    tail = f"a p99 of {number(p99(default))} ms" if p99(default) else "too few calls for a p99"
    how = "is overloaded" if default.overload else f"has {tail}"
    return (
        f"It held {default.case.rate:,g} calls a second in two separate runs. At that rate, "
        f"the default with one caller {how}."
    )


def _gain_sentence(tables: Tables[TuneRecording], default: int, best: int) -> str:
    """Say how much faster the best case is than the default, and whether that was confirmed."""
    if best == default:
        return "That is the default: no other setting was confirmed to be faster."
    request, result = tables.recording.request, tables.recording.result
    before, after = tables.measurements[default], tables.measurements[best]
    cost, basis = limits.cost_ratio(before, after, request)
    if result.out_of_time or (result.unconfirmed and cost is None):
        # The trials chose it, so their figures flatter it.
        return (
            "It is kept because it won its short trials. Its gain over the default was not "
            f"measured afresh: {result.unconfirmed}."
        )
    if cost is None:
        return "The default could not be measured."
    gain = f"it is {factor(cost.inverse())} as fast as the default."
    text = f"Measured afresh, in turns, {gain}"
    if result.unconfirmed:
        text = f"In turns, {gain} That is not confirmed: {result.unconfirmed}."
    if basis:
        text += f" The machine was busy, so that is from {basis}."
    if request.goal == "latency":
        latencies = tables.cases["latency_ms"]
        text = f"{text} {by_rounds(cost.value, latencies[default], latencies[best])}".strip()
    if (old := tokens_per_s(before)) and (new := tokens_per_s(after)):
        text += f" It makes {number(new)} tokens a second against {number(old)}."
    old, new = before.load_ms, after.load_ms
    if old and new and not 1 / LOAD_CHANGE < new / old < LOAD_CHANGE:
        text += f" It loads in {number(new)} ms against {number(old)}."
    return text


def _python_code(search: TuneRecording, best: int) -> str:
    """Return the Python code that opens the winning session, and sets its batch size."""
    batch = search.measurements[best].case.batch
    return search.result.code + (f"\nbatch = {batch}" if batch else "")
