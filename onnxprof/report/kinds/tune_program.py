"""The view of a tuned program: its time before and after, its output check, and the changes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from msgspec import to_builtins

from onnxprof.bench.number_format import factor, number, percent
from onnxprof.profiler.program.tables import sessions_table
from onnxprof.profiler.quality_summary import validation_sentences
from onnxprof.profiler.tables import Tables, table
from onnxprof.redaction import MASK, with_tilde
from onnxprof.report import code_changes, trials
from onnxprof.report.case_tables import drop_cell
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.charts.program import before_and_after
from onnxprof.report.charts.tuning import fix_gains
from onnxprof.report.kinds.run import ProgramPlots, kept_note
from onnxprof.report.result import Profile
from onnxprof.report.summary import Step, Summary, Table, Tone, prefixed
from onnxprof.report.view import Deliverable, Frames, View
from onnxprof.results.columns import FIXES
from onnxprof.results.program import KEPT_FOLDER
from onnxprof.results.program_validation import MODELS_FOLDER, ProgramValidation
from onnxprof.results.recording import ProgramTuneRecording, TuneRecording
from onnxprof.results.tune import (
    CODE_CHANGE_FILE,
    EXACT_FOLDER,
    OUT_OF_TIME,
    Change,
    Outcome,
    Trial,
)
from onnxprof.text import some
from onnxprof.tuner.outcomes import marked_if_slower, outcomes
from onnxprof.tuner.pareto_front import fastest_unproven, nearest_over_limit
from onnxprof.tuner.program import summary as results


def _searches(recording: ProgramTuneRecording) -> dict[str, TuneRecording]:
    return {search.sources[0].name: search for search in recording.searches}


def _trials(recording: ProgramTuneRecording) -> Iterator[tuple[str, list[Trial], list[Trial]]]:
    """Yield (name, one trial for each fix, all trials) for each model, and the whole program."""
    for name, search in _searches(recording).items():
        yield name, outcomes(search), search.trials
    tried = list(map(marked_if_slower, recording.validation.trials))
    yield "the whole program", tried, tried


def fixes_table(tables: Tables[ProgramTuneRecording]) -> pd.DataFrame:
    groups = (
        trials.fix_rows(shown, every, name) for name, shown, every in _trials(tables.recording)
    )
    return table([row for rows in groups for row in rows], FIXES)


class ProgramTuningView(View[ProgramTuneRecording]):
    frames: ClassVar[Frames] = {
        "program": results.program_table,
        "fixes": fixes_table,
        "sessions": sessions_table,
    } | View.frames
    file_names = (
        "best.py",
        "best.json",
        MODELS_FOLDER,
        EXACT_FOLDER,
        KEPT_FOLDER,
        CODE_CHANGE_FILE,
    )

    def summarize(self) -> Summary:
        recording, validation = self.recording, self.recording.validation
        summary = self.start_summary(self._notes())
        summary.title = recording.program.command or summary.title
        summary.warnings += _file_warnings(validation)
        if validation.edits:
            outputs = list(results.output_sentences(recording))
            summary.answer = [results.speed_sentence(recording), *outputs[:1]]
            summary.tone = Tone.GOOD if results.is_faster(recording) else Tone.NEUTRAL
            summary.evidence = [*_what_changed(recording), *outputs[1:]]
        else:
            summary.answer = _no_gain(recording)
        summary.answer.insert(0, _time_ran_out(recording))
        summary.evidence.append(" ".join(results.speed_evidence(recording)))
        for name, search in _searches(recording).items():
            label = name if len(recording.program.sessions) > 1 else ""
            summary.evidence += trials.refused_rewrites(search, label)
            if texts := [*validation_sentences(search), *_winner_doubts(search)]:
                summary.evidence.append(prefixed(label, " ".join(texts)))
            summary.evidence.append(trials.exact_sentence(search, f"the calls of {name}"))
        summary.method.append(results.ignored_sentence(validation))
        summary.offers, summary.steps = list(self._offers()), list(self._steps())
        summary.overview = [_models_table(recording), self._edits_table()]
        for name, search in _searches(recording).items():
            title = f"Changes for {name} that you must make in your own code"
            summary.overview.append(code_changes.code_table(search, title))
        for name, shown, every in _trials(recording):
            summary.details += [
                trials.tried_table(shown, f"Fixes that were tried on {name}"),
                trials.added_table(shown, every, f"Error that each fix adds to {name}"),
                trials.untried_table(shown, f"Fixes that were not tried on {name}"),
            ]
        return summary

    def _retyped(self, flags: str) -> str:
        """Return the user's command with more flags."""
        own_part, separator, _ = self.recording.command.partition(" -- ")
        typed = own_part if separator else "onnxprof tune"
        return f"{typed} {flags} -- {self.recording.program.command or 'COMMAND'}"

    def _offers(self) -> Iterator[Step]:
        validation, earlier_trials = self.recording.validation, 0
        for name, search in _searches(self.recording).items():
            yield from code_changes.offer(search, self.folder, name)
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
                yield Step(f"{text} {how}", self._retyped(flags))

    def _steps(self) -> Iterator[Step]:
        recording, validation = self.recording, self.recording.validation
        searches = recording.searches
        if validation.edits:
            text = "Run your program through best.py, which applies the changes for you:"
            yield Step(text, validation.launch)
        if validation.edits and validation.needs_rerun:
            text = "If the program is safe to run many times, check its time and output too:"
            yield Step(text, self._retyped("--rerun"))
        elif validation.edits and not (validation.replayed_only or validation.checked_by):
            text = "To check its results too, give a command that tests them:"
            yield Step(text, self._retyped("--check TEST_COMMAND"))
        if any(file.name == EXACT_FOLDER for file in self.files):
            file = with_tilde(str((self.folder or Path()) / EXACT_FOLDER / "best.py"))
            yield Step(
                f"For exact changes alone, use {file} instead. Its models were checked on "
                "the recorded calls, but the program was not run with them."
            )
        if searches and (_time_ran_out(recording) or any(map(trials.lacked_time, searches))):
            text = "Continue the search on the recorded calls, with more time:"
            if validation.check:
                text = f"--resume runs no --check, so it only keeps exact changes. {text}"
            yield Step(text, trials.longer_search(self.folder, recording.settings.budget))
        if any(not (search.request.allows_loss or search.request.fixes) for search in searches):
            text = "Only exact changes were tried. To also try int8 or fp16, set a limit:"
            yield Step(text, self._retyped("--max-drop 1%"))

    def _notes(self) -> Iterator[str]:
        validation = self.recording.validation
        for name, search in _searches(self.recording).items():
            yield from self._model_notes(name, search)
        if validation.edits and MASK in validation.launch:
            yield f"Secrets are not saved. Replace {MASK} in the commands with your own value."
        yield from kept_note(self.recording.program)

    def _model_notes(self, name: str, search: TuneRecording) -> Iterator[str]:
        shown = outcomes(search)
        taken_out = [t for t in shown if t.taken_out and t.status is not Outcome.KEPT]
        for trial in taken_out:
            # A model that lost all its changes at once already has one note for them.
            is_noted = any(name in note and trial.reason in note for note in self.recording.notes)
            if trial.status is not Outcome.NOT_PROVEN and not is_noted:
                yield f"{trial.name} was taken out of {name}: {trial.reason}."
        near = None if any(t.taken_out for t in search.trials) else nearest_over_limit(search)
        if near and near.trial.status is Outcome.OVER_LIMIT:
            yield (
                f"{name}: {near.words} was {number(near.speed)}× as fast in short trials, "
                f"and was left out: {near.trial.reason}."
            )
        yield from (f"{name}: {note}" for note in search.notes)
        stats = next(stats for stats in self.recording.program.sessions if stats.model == name)
        if fastest_unproven(search) and stats.kept_files < stats.calls:
            yield (
                f"{name}: there was room to save the inputs of only {stats.kept_files:,} of its "
                f"{stats.calls:,} calls. To use more, run onnxprof tune MODEL --inputs FOLDER."
            )

    def _edits_table(self) -> Table:
        """Return the changes to make by hand. Each row names its model, so it can be sorted."""
        rows = []
        for edit in self.recording.validation.edits:
            if edit.file:
                file = with_tilde(str(self.folder / edit.file)) if self.folder else edit.file
                rows.append((edit, f"Open {file} instead of {edit.original or 'the original'}"))
            rows += [(edit, change) for change in edit.settings]
        columns = {
            "<model": (edit.model for edit, _ in rows),
            "<where it is opened": (edit.opened_at for edit, _ in rows),
            "<change": (change for _, change in rows),
        }
        return Table.of("To change your code instead of using best.py", columns)

    def deliverable(self) -> Deliverable:
        validation = self.recording.validation
        data = {"models": to_builtins(validation.edits), "python": validation.launch}
        return Deliverable(data if validation.edits else None, validation.module)

    def charts(self) -> list[Chart | None]:
        # A mark leads to the first row of its name, so only the first model's fixes are charted.
        slowest = list(_searches(self.recording).items())[:1]
        gains = (fix_gains(search, name) for name, search in slowest)
        return [before_and_after(self.recording), *gains]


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
            f"WARNING: when it was run with the faster models, the program removed "
            f"{validation.lost_files} that it usually keeps. Restore what is missing from a backup."
        )
    if validation.stray_files:
        yield (
            f"Runs with the faster models left {validation.stray_files} that the unchanged program "
            "does not write. Delete what you do not need."
        )
    if validation.ended_early:
        yield (
            "The last run was not a complete run of the unchanged program, so its files may "
            "differ from its usual ones. Run it once yourself to write them again."
        )


def _time_ran_out(recording: ProgramTuneRecording) -> str:
    skipped = [m.case.model for m in recording.measurements if m.reason == OUT_OF_TIME]
    return trials.time_ran_out(recording.searches, skipped)


def _no_gain(recording: ProgramTuneRecording) -> list[str]:
    why = "No change was confirmed to make it faster"
    if recording.interrupted:
        why = "The search was interrupted before any change was validated"
    elif not recording.searches:
        why = "None of its models could be tuned"
    elif _time_ran_out(recording):
        return ["No speed-up was found yet."]
    elif any(search.result.code_change for search in recording.searches):
        return [code_changes.ONLY_WITH_CODE]
    return [f"{why}, so the program stays as it is."]


def _changes(recording: ProgramTuneRecording, model: str) -> list[Change]:
    """Return the changes that best.py makes to a model, with those that it makes to all models."""
    validation, search = recording.validation, _searches(recording).get(model)
    if all(edit.model != model for edit in validation.edits):
        return []
    program_wide = [trial.change for trial in validation.trials if trial.status is Outcome.KEPT]
    own = search.result.winner if search else ()
    return list({change.name: change for change in (*program_wide, *own)}.values())


def _what_changed(recording: ProgramTuneRecording) -> Iterator[str]:
    models: dict[str, list[str]] = {}
    for edit in recording.validation.edits:
        if text := trials.changes_text(_changes(recording, edit.model)):
            models.setdefault(text, []).append(edit.model)
    for text, names in models.items():
        listed = some(f'"{name}"' for name in names)
        yield f"What changed in the model{'s' * (len(names) > 1)} {listed}: {text}."


def _winner_doubts(search: TuneRecording) -> Iterator[str]:
    """Yield warnings about a model's best candidate, such as a speed-up that was not confirmed."""
    if search.result.winner:
        yield from filter(None, [trials.taken_sentence(search)])
        if (why := search.result.unconfirmed) and not search.request.fixes:
            yield f"It won its short trials, but its speed-up is unconfirmed: {why}."
        yield from search.result.warnings


def _models_table(recording: ProgramTuneRecording) -> Table:
    sessions, searches = recording.program.sessions, _searches(recording)
    listed = {*searches, *(edit.model for edit in recording.validation.edits)}
    all_ms = sum(stats.total_ms for stats in sessions)
    rows = []
    for stats in [stats for stats in sessions if stats.model in listed] or sessions[:1]:
        search, figures = searches.get(stats.model), ["", "", ""]
        if search and search.result.winner and search.result.best is not None:
            ratio = results.replayed_ratio(search)
            score = search.measurements[search.result.best].score
            speed_up = factor(ratio.inverse()) if ratio else "not confirmed"
            figures = [speed_up, drop_cell(score), score.metric if score else ""]
        share = percent(stats.total_ms / all_ms) if len(sessions) > 1 and all_ms else ""
        changes = " + ".join(change.name for change in _changes(recording, stats.model)) or "none"
        rows.append([stats.model, f"{stats.calls:,}", share, changes, *figures])
    share, speed = "share of all models' time", "speed-up of its calls"
    headings = ("<model", "calls", share, "<changes", speed, "accuracy loss", "<metric")
    columns = {heading: [row[i] for row in rows] for i, heading in enumerate(headings)}
    terms = {speed: "The speed-up is from replaying the recorded calls, with its 95% interval."}
    return Table.of("The program's models", columns, terms=terms)
