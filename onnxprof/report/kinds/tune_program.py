"""The view of a tuned program: its time before and after, its output check, and the changes."""

from collections.abc import Iterator
from typing import Any, ClassVar

import pandas as pd
from msgspec import to_builtins

from onnxprof.bench.number_format import factor, number
from onnxprof.profiler.program.tables import sessions_table
from onnxprof.profiler.quality_summary import validation_sentences
from onnxprof.profiler.tables import Tables, table
from onnxprof.redaction import MASK
from onnxprof.report import trials
from onnxprof.report.case_tables import drop_cell
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.charts.program import time_bars
from onnxprof.report.kinds.run import ProgramPlots, kept_note
from onnxprof.report.result import Profile
from onnxprof.report.summary import Step, Summary, Table
from onnxprof.report.view import Deliverable, Frames, View
from onnxprof.results.columns import FIXES
from onnxprof.results.program import KEPT_FOLDER
from onnxprof.results.program_validation import MODELS_FOLDER, ProgramValidation
from onnxprof.results.recording import ProgramTuneRecording, TuneRecording
from onnxprof.results.tune import Outcome, Trial
from onnxprof.text import some
from onnxprof.tuner.outcomes import outcomes
from onnxprof.tuner.pareto_front import fastest_unproven, nearest_over_limit
from onnxprof.tuner.program import summary as results


def _searches(recording: ProgramTuneRecording) -> dict[str, TuneRecording]:
    return {search.sources[0].name: search for search in recording.searches}


def _trials(recording: ProgramTuneRecording) -> dict[str, list[Trial]]:
    """Return the tuning trials by model name, plus an entry for trials on the whole program."""
    by_model = {name: outcomes(search) for name, search in _searches(recording).items()}
    return by_model | {"the whole program": recording.validation.trials}


def fixes_table(tables: Tables[ProgramTuneRecording]) -> pd.DataFrame:
    named = _trials(tables.recording).items()
    return table([row for name, tried in named for row in trials.fix_rows(tried, name)], FIXES)


class ProgramTuningView(View[ProgramTuneRecording]):
    frames: ClassVar[Frames] = {
        "program": results.program_table,
        "fixes": fixes_table,
        "sessions": sessions_table,
    } | View.frames
    file_names = ("best.py", "best.json", MODELS_FOLDER, KEPT_FOLDER)

    def summarize(self) -> Summary:
        recording, validation = self.recording, self.recording.validation
        summary = self.start_summary(self._notes())
        summary.title = recording.program.command or summary.title
        summary.warnings += _file_warnings(validation)
        summary.answer = [
            *results.time_sentences(recording),
            *results.answer_sentences(validation),
        ]
        for sentences in (_winner_doubts, validation_sentences):
            for name, search in _searches(recording).items():
                summary.answer += [f"{name}: {text}" for text in sentences(search)]
        summary.offers = [Step(*offer) for offer in self._offers()]
        summary.overview = [_models_table(recording), _edits_table(validation)]
        for name, tried in _trials(recording).items():
            summary.details.append(trials.trials_table(tried, f"Tried on {name}"))
        summary.steps = [Step("To run it faster:", validation.launch)] * bool(validation.edits)
        return summary

    def _offers(self) -> Iterator[tuple[str, str]]:
        recording, validation, earlier_trials = self.recording, self.recording.validation, 0
        own_part, separator, _ = recording.command.partition(" -- ")
        typed = own_part if separator else "onnxprof tune"
        for name, search in _searches(recording).items():
            yield from trials.unproven_offer(search, self.folder, name, earlier_trials)
            earlier_trials += len(search.trials)
            for fix, text in trials.awaiting_consent(search, name):
                if validation.needs_rerun:
                    how = "If the program is safe to run many times, this validates it:"
                    flags = "--rerun"
                elif validation.replayed_only:
                    how, flags = "If your code never reads them, run:", f"--fix {fix}"
                else:
                    how = "The program's output cannot show that, but a test of your own can:"
                    flags = "--check TEST_COMMAND"
                program = recording.program.command or "COMMAND"
                yield f"{text} {how}", f"{typed} {flags} -- {program}"

    def _notes(self) -> Iterator[str]:
        validation = self.recording.validation
        for name, search in _searches(self.recording).items():
            yield from self._model_notes(name, search)
        if validation.edits and MASK in validation.launch:
            yield f"Secrets are not saved. Replace {MASK} in the commands with your own value."
        if validation.needs_rerun:
            yield (
                "The program was run once. If it is safe to run many times, --rerun also times it "
                "with the changes, and compares what it prints and writes."
            )
        if validation.max_drop is None and validation.max_error is None:
            yield "Only changes that keep the outputs were tried. --max-drop 1% also allows int8."
        yield from kept_note(self.recording.program)

    def _model_notes(self, name: str, search: TuneRecording) -> Iterator[str]:
        taken_out = [trial for trial in search.trials if trial.taken_out]
        for trial in taken_out:
            # A model that lost all its changes at once already has one note for them.
            is_noted = any(name in note and trial.reason in note for note in self.recording.notes)
            if trial.status is not Outcome.NOT_PROVEN and not is_noted:
                yield f"{trial.name} was taken out of {name}: {trial.reason}."
        near = None if taken_out else nearest_over_limit(search)
        if near and near.trial.status is Outcome.OVER_LIMIT:
            yield (
                f"{name}: {near.words} was {number(near.speed)}× as fast in short trials, "
                f"and was left out: {near.trial.reason}."
            )
        if untried := [trial.name for trial in search.trials if trial.lacked_time]:
            yield f"{name}: --budget ran out before {some(untried)} could be tried."
        yield from (f"{name}: {note}" for note in search.notes)
        stats = next(stats for stats in self.recording.program.sessions if stats.model == name)
        if fastest_unproven(search) and stats.kept_files < stats.calls:
            yield (
                f"{name}: there was room to keep only {stats.kept_files:,} of its "
                f"{stats.calls:,} calls. For more, run onnxprof tune MODEL --inputs FOLDER."
            )

    def deliverable(self) -> Deliverable:
        validation = self.recording.validation
        data = {"models": to_builtins(validation.edits), "python": validation.launch}
        return Deliverable(data if validation.edits else None, validation.module)

    def charts(self) -> list[Chart]:
        return [time_bars(self.recording.program)]


class ProgramTuning(Profile):
    _plots = ProgramPlots

    @property
    def program(self) -> pd.DataFrame:
        """A one-row table of the command's time before and after, and its output check."""
        return results.program_table(self._tables)

    @property
    def fixes(self) -> pd.DataFrame:
        """A table of the changes that were tried on each model, with their outcomes."""
        return fixes_table(self._tables)

    @property
    def sessions(self) -> pd.DataFrame:
        """A table of each model's loads, calls and time in the unchanged program."""
        return sessions_table(self._tables)

    @property
    def best(self) -> dict[str, Any] | None:
        """The files and settings that best.py changes. None if it changes nothing."""
        return self._view.deliverable().data


VIEW, RESULT = ProgramTuningView, ProgramTuning


def _file_warnings(validation: ProgramValidation) -> Iterator[str]:
    """Yield warnings about files that the user's program deleted or wrote when it was rerun."""
    if validation.lost_files:
        yield (
            f"WARNING: run with the faster models, the program removed {validation.lost_files} "
            "that it usually keeps. Restore what is missing from a backup."
        )
    if validation.stray_files:
        yield (
            f"Runs with the faster models left {validation.stray_files} that the unchanged program "
            "does not write. Delete what you do not need."
        )
    if validation.ended_early:
        yield (
            "The runs did not end with a whole, unchanged one, so the program's files may "
            "differ from its usual ones. Run it once yourself to write them again."
        )


def _winner_doubts(search: TuneRecording) -> Iterator[str]:
    """Yield warnings about a model's best candidate, such as a speed-up that was not confirmed."""
    if search.result.winner:
        yield from filter(None, [trials.taken_sentence(search)])
        if (why := search.result.unconfirmed) and not search.request.fixes:
            yield f"It won its short trials, but its gain is not confirmed: {why}."
        yield from search.result.warnings


def _models_table(recording: ProgramTuneRecording) -> Table:
    sessions, validation = recording.program.sessions, recording.validation
    searches, edited = _searches(recording), {edit.model for edit in validation.edits}
    program_wide = [trial.name for trial in validation.trials if trial.status is Outcome.KEPT]
    tuned = [stats for stats in sessions if stats.model in {*searches, *edited}]
    rows = []
    for stats in tuned or sessions[:1]:
        changes, figures = program_wide if stats.model in edited else [], ["", "", ""]
        search = searches.get(stats.model)
        if search and search.result.winner and search.result.best is not None:
            changes = [*(change.name for change in search.result.winner), *changes]
            ratio = results.replayed_ratio(search)
            score = search.measurements[search.result.best].score
            speed_up = factor(ratio.inverse()) if ratio else "not confirmed"
            figures = [speed_up, drop_cell(score), score.metric if score else ""]
        listed = " + ".join(dict.fromkeys(changes)) or "none"
        rows.append([stats.model, f"{stats.calls:,}", number(stats.total_ms), listed, *figures])
    headings = ("<model", "calls", "ms", "<changes", "speed-up", "drop", "<metric")
    columns = {heading: [row[i] for row in rows] for i, heading in enumerate(headings)}
    legend = "The time is that of the recorded calls. Speed and drop are from their replay."
    return Table.of("Its models", columns, legend=legend)


def _edits_table(validation: ProgramValidation) -> Table:
    rows = []
    for edit in validation.edits:
        steps = [f"Open {edit.file} for {edit.original or 'it'}"] if edit.file else []
        steps += edit.settings
        steps += [f"It is opened at {edit.opened_at}"] if edit.opened_at else []
        rows += [["" if index else edit.model, step] for index, step in enumerate(steps)]
    return Table("To change your code instead", ["<model", "<change"], rows)
