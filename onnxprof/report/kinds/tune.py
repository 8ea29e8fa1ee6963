"""The view of a tuned model: the best setting, the code that opens it, and what else was tried."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from matplotlib.figure import Figure

from onnxprof.bench.metrics import playback
from onnxprof.bench.number_format import drop_text, error_text, interval, number
from onnxprof.bench.statistics import is_busy
from onnxprof.profiler.tables import Tables, table
from onnxprof.redaction import shell_line, with_tilde
from onnxprof.report import code_changes, trials
from onnxprof.report.case_tables import generation_table, latency_table, undisturbed_cell
from onnxprof.report.charts import sweep, tuning
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.data import records
from onnxprof.report.deployment import load_table
from onnxprof.report.languages import snippets
from onnxprof.report.plots import Plots, on_axes, required
from onnxprof.report.result import Profile
from onnxprof.report.summary import Step, Summary, Table, Tone
from onnxprof.report.tune_answer import TuneAnswer, settings_text, versions
from onnxprof.report.view import Deliverable, Frames, View
from onnxprof.results.columns import FIXES
from onnxprof.results.recording import TuneRecording
from onnxprof.results.tune import CODE_CHANGE_FILE, EXACT_FOLDER
from onnxprof.runtime.literals import with_model_in
from onnxprof.runtime.output_error import ROUNDING
from onnxprof.tuner import limits
from onnxprof.tuner.outcomes import outcomes

BACK_TO_BACK = (
    "The throughput is for calls made back to back. Calls that arrive at random times queue up at "
    "a much lower rate. To find the rate that a server can sustain, use --goal capacity."
)
ORIGINAL_SETTINGS = (
    "The original is your model with the settings that you gave, and otherwise with ONNX Runtime's "
    "defaults."
)


def fixes_table(tables: Tables[TuneRecording]) -> pd.DataFrame:
    search = tables.recording
    return table(trials.fix_rows(outcomes(search), search.trials, search.sources[0].name), FIXES)


class TuningView(View[TuneRecording]):
    frames: ClassVar[Frames] = View.frames | {"fixes": fixes_table}
    file_names = (
        "best.py",
        "best.json",
        "best.onnx",
        "best.onnx.data",
        EXACT_FOLDER,
        CODE_CHANGE_FILE,
        *playback.FILE_NAMES,
    )

    def summarize(self) -> Summary:
        summary, tables, search = self.start_summary(), self.tables, self.recording
        request, result, within = search.request, search.result, " and ".join(_limits(search))
        summary.title += f", tuned for {request.goal}" + (within and f" with {within}")
        if answer := self._answer():
            summary.answer, summary.tone = answer.sentences(), answer.tone
            summary.evidence, summary.offers = list(answer.evidence()), list(self._offers())
            summary.method += answer.method()
            if request.goal == "throughput" and not search.settings.generate:
                summary.notes.append(BACK_TO_BACK)
        elif result.too_busy:
            summary.answer = ["The best setting is unknown, because the machine was too busy."]
        elif result.nearest_miss is not None:
            closest = tables.measurements[result.nearest_miss]
            over = limits.over_limits(closest, request)
            summary.tone = Tone.BAD
            summary.answer = [
                "No configuration meets the limits.",
                f"The closest ({settings_text(closest.case)}) is {over}.",
            ]
        summary.steps = list(self._steps())
        shown, named = outcomes(search), request.fixes
        summary.overview = [
            _versions_table(tables),
            generation_table(tables, self._default_and_best()),
            load_table(tables),
            trials.tried_table(shown, "Fixes that were tried", named),
            code_changes.code_table(search, "Changes that you must make in your own code"),
            trials.pareto_table(search, self.folder),
        ]
        summary.details = [
            trials.added_table(shown, search.trials, "Error that each fix adds"),
            trials.untried_table(shown, "Fixes that were not tried", named),
            *_without_trials(tables),
        ]
        if result.passed:
            summary.method.append(f"The tuned model was checked: {'; '.join(result.passed)}.")
        return summary

    def _answer(self) -> TuneAnswer | None:
        default, best = self.recording.result.default, self.recording.result.best
        return None if default is None or best is None else TuneAnswer(self.tables, default, best)

    def _retyped(self, flags: str) -> str:
        """Return the user's command with more flags."""
        typed = self.recording.command
        return f"{typed if typed and '--resume' not in typed else 'onnxprof tune MODEL'} {flags}"

    def _offers(self) -> Iterator[Step]:
        yield from code_changes.offer(self.recording, self.folder)
        yield from trials.unproven_offer(self.recording, self.folder)
        for fix, text in trials.awaiting_consent(self.recording):
            yield Step(f"{text} If your code never reads them, run:", self._retyped(f"--fix {fix}"))

    def _steps(self) -> Iterator[Step]:
        search = self.recording
        result, given = search.result, search.sources[0].given
        steps = []
        if result.too_busy:
            steps.append(self._longer("Close other programs, and continue the search:"))
        elif trials.lacked_time(search):
            steps.append(self._longer("Continue the search with more time:"))
        if result.exact:
            folder = with_tilde(str((self.folder or Path()) / EXACT_FOLDER))
            text = f"For the version with exact changes alone, use the files in {folder}."
            steps.append(Step(text))
        if result.nearest_miss is not None and result.best is None:
            steps.append(Step("Raise the limit, and tune again."))
        if lossy := trials.needing_a_limit(search):
            text = f"To also try {lossy}, set a limit:"
            flags = "--max-drop 1%" if search.settings.inputs else "--max-error 0.05"
            steps.append(Step(text, self._retyped(flags)))
        winner = None if result.best is None else search.measurements[result.best]
        if winner and (winner.output_error or 0) > ROUNDING and not winner.error_samples:
            text = "To check its accuracy, tune again with real samples in --inputs."
            steps.append(Step(text))
        if result.best is not None and (result.best != result.default or result.changed_model):
            yield self._how_to_use(result.best)
        elif result.best is not None and not steps and given:
            text = "To see which layers take the time, profile the model:"
            yield Step(text, shell_line(["onnxprof", f"./{given}" if given[0] == "-" else given]))
        yield from steps

    def _longer(self, text: str) -> Step:
        if not self.recording.sources[0].given:
            return Step(f"{text.removesuffix(':')}: tune again with a larger budget.")
        return Step(text, trials.longer_search(self.folder, self.recording.settings.budget))

    def _how_to_use(self, best: int) -> Step:
        code = _python_code(self.recording, best)
        if not self.recording.result.changed_model:
            return Step("The model's file is unchanged. Open it with the tuned settings:", code)
        file = with_tilde(str(self.folder / "best.onnx")) if self.folder else "best.onnx"
        code = with_model_in(self.folder, code) if self.folder else code
        return Step(f"Use {file} instead of your model, and open it like this:", code)

    def _default_and_best(self) -> list[int]:
        result = self.recording.result
        return [i for i in dict.fromkeys([result.default, result.best]) if i is not None]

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
        tables, answer = self.tables, self._answer()
        charts = [
            sweep.latency_by_rate(tables),
            tuning.before_and_after(tables, bool(answer and answer.is_faster)),
            tuning.fix_gains(self.recording),
            tuning.speed_against_quality(self.recording),
            sweep.token_steps(tables, self._default_and_best()),
        ]
        # At one batch size, throughput is only the inverse of latency.
        if len({case.batch for case in tables.measured.values()}) > 1:
            charts.append(tuning.latency_against_throughput(tables))
        return list(filter(None, charts))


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
        yield f"a p95 latency of at most {request.max_p95_ms:g} ms"
    if request.max_error is not None:
        yield f"an output error of at most {request.max_error:g}"
    if (loss := request.max_drop) is not None:
        amount = f"{loss:g}" if search.settings.has_own_metric else drop_text(loss)
        yield f"an accuracy loss of at most {amount}"
    if request.max_p99_ms:
        yield f"a p99 latency of at most {request.max_p99_ms:g} ms"
    if request.max_memory_mb:
        yield f"at most {request.max_memory_mb:g} MB of memory"


def _versions_table(tables: Tables[TuneRecording]) -> Table:
    """Return the figures of the original and the tuned model, from the final benchmark."""
    shown = versions(tables.recording)
    shown = {name: i for name, i in shown.items() if not tables.measurements[i].load_intervals}
    indices = list(shown.values())
    rows, measurements = tables.cases.iloc[indices], [tables.measurements[i] for i in indices]
    # The limit is checked on the calls that were not disturbed.
    has_limit = tables.recording.request.max_p95_ms
    tails_ms = (
        limits.tail_ms(m) if has_limit and (is_busy(m) or pd.isna(p95_ms)) else None
        for m, p95_ms in zip(measurements, rows["p95_ms"], strict=True)
    )
    errors = rows["output_error"].where(rows["output_error"] > 0)
    columns = {
        "<model": shown,
        "<settings": (settings_text(measurement.case) for measurement in measurements),
        "latency ms": map(number, rows["latency_ms"]),
        "95% interval": (interval(tables.latencies[index]) for index in indices),
        "undisturbed ms": (undisturbed_cell(tables, index) for index in indices),
        "p95 ms": map(number, rows["p95_ms"]),
        "ms for --max-p95": map(number, tails_ms),
        "samples/s": map(number, rows["samples_per_s"]),
        "load ms": map(number, rows["load_ms"]),
        "peak memory MB": map(number, rows["peak_rss_mb"]),
        "output error": map(error_text, errors, rows["error_samples"]),
    }
    terms = {
        "<model": ORIGINAL_SETTINGS,
        "latency ms": "Latency is the median time of a call.",
        "undisturbed ms": "Undisturbed is the latency of the calls that no other program slowed.",
        "p95 ms": "95% of the calls are faster than p95.",
        "ms for --max-p95": "--max-p95 is checked on the undisturbed calls, and on the slowest "
        "call if there are too few for a p95.",
        "peak memory MB": "Peak memory is that of the whole process.",
        "output error": trials.OUTPUT_ERROR,
    }
    title = "Before and after" if len(shown) > 1 else "Measurements"
    return Table.of(title, columns, terms=terms)


def _without_trials(tables: Tables[TuneRecording]) -> Iterator[Table]:
    """Yield the latencies of the other configurations, if no trial has a speed-up to show."""
    search = tables.recording
    if any(trial.ratio for trial in search.trials):
        return
    shown = {search.result.default, *versions(search).values()}
    others = [i for i, case in tables.measured.items() if i not in shown and not case.workers]
    over = (limits.over_limits(tables.measurements[index], search.request) for index in others)
    yield latency_table(
        tables, "Other configurations, from short trials", others, **{"<limits": over}
    )


def _python_code(search: TuneRecording, best: int) -> str:
    """Return the Python code that opens the winning session, and sets its batch size."""
    batch = search.measurements[best].case.batch
    return search.result.code + (f"\nbatch = {batch}" if batch else "")
