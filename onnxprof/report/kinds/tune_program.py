"""A tuned program: its time before and after, whether its answers held, and what was changed."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import pandas as pd
from msgspec import to_builtins

from onnxprof.bench.number_format import factor, number
from onnxprof.profiler.program.tables import sessions_table
from onnxprof.profiler.quality_summary import validation_sentences
from onnxprof.profiler.tables import Tables, table
from onnxprof.redaction import MASK
from onnxprof.report.case_tables import drop_cell
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.charts.program import time_bars
from onnxprof.report.kinds.run import ProgramPlots, kept_note
from onnxprof.report.offers import awaiting_consent, taken_sentence, unproven_offer
from onnxprof.report.result import Profile
from onnxprof.report.summary import Summary, Table
from onnxprof.report.trial_tables import fix_rows, trials_table
from onnxprof.report.view import Frames, View
from onnxprof.results.columns import FIXES
from onnxprof.results.program import KEPT_FOLDER
from onnxprof.results.program_validation import MODELS_FOLDER, ProgramValidation
from onnxprof.results.recording import ProgramTuneRecording, TuneRecording
from onnxprof.results.tune import Outcome
from onnxprof.text import some
from onnxprof.tuner.outcomes import outcomes
from onnxprof.tuner.pareto_front import fastest_unproven, nearest_over_limit
from onnxprof.tuner.program.summary import (
    answer_sentences,
    program_table,
    replayed_ratio,
    time_sentences,
)

WHOLE = "the whole program"


def fixes_table(tables: Tables[ProgramTuneRecording]) -> pd.DataFrame:
    recording = tables.recording
    rows = [
        row for each in recording.searches for row in fix_rows(outcomes(each), each.sources[0].name)
    ]
    return table(rows + fix_rows(recording.validation.trials, WHOLE), FIXES)


class ProgramTuningView(View[ProgramTuneRecording]):
    frames: ClassVar[Frames] = {
        "program": program_table,
        "fixes": fixes_table,
        "sessions": sessions_table,
    } | View.frames
    file_names = ("best.py", "best.json", MODELS_FOLDER, KEPT_FOLDER)
    charts_heading, code_heading = "The program before", "To run it faster"

    def describe(self, summary: Summary) -> None:
        recording, proof = self.recording, self.recording.validation
        summary.title = self.recording.program.command or summary.title
        if proof.lost_files:
            summary.warnings.append(
                f"WARNING: run with the faster models, the program removed {proof.lost_files} that "
                "it usually keeps. Restore what is missing from a backup."
            )
        if proof.stray_files:
            summary.warnings.append(
                f"Runs with the faster models left {proof.stray_files} that the unchanged program "
                "does not write. Delete what you do not need."
            )
        if proof.ended_early:
            summary.warnings.append(
                "The runs did not end with a whole, unchanged one, so the program's files may "
                "differ from its usual ones. Run it once yourself to write them again."
            )
        summary.headlines = [*time_sentences(recording), *answer_sentences(proof)]
        summary.headlines += [
            f"{each.sources[0].name}: {warning}"
            for each in recording.searches
            if each.result.winner
            for warning in (*_doubts(each), *each.result.warnings)
        ]
        summary.headlines += [
            f"{each.sources[0].name}: {text}"
            for each in recording.searches
            for text in validation_sentences(each)
        ]
        summary.offers = list(self._offers())
        summary.overview += [_models(self.tables), *([_edits(proof)] if proof.edits else [])]
        summary.details += [
            trials_table(outcomes(each), f"Tried on {each.sources[0].name}")
            for each in recording.searches
            if each.trials
        ]
        if proof.trials:
            summary.details.append(trials_table(proof.trials, f"Tried on {WHOLE}"))
        summary.code = proof.launch if proof.edits else ""

    def _rerun_command(self, flags: str) -> str:
        """The user's command again, with these flags for what nothing has validated yet."""
        typed, program = self.recording.command, self.recording.program.command or "COMMAND"
        head = typed.partition(" -- ")[0] if " -- " in typed else "onnxprof tune"
        return f"{head} {flags} -- {program}"

    def _offers(self) -> Iterator[tuple[str, str]]:
        earlier_trials, proof = 0, self.recording.validation
        for search in self.recording.searches:
            name = search.sources[0].name
            yield from unproven_offer(search, self.folder, name, earlier_trials)
            earlier_trials += len(search.trials)
            for trial, text in awaiting_consent(search, name):
                if proof.needs_rerun:
                    how = "If the program is safe to run many times, this validates it:"
                    yield f"{text} {how}", self._rerun_command("--rerun")
                elif proof.replayed_only:
                    how = "If your code never reads them, run:"
                    yield f"{text} {how}", self._rerun_command(f"--fix {trial.name}")
                else:
                    how = "The program's output cannot show that, but a test of your own can:"
                    yield f"{text} {how}", self._rerun_command("--check TEST_COMMAND")

    def notes(self) -> Iterable[str]:
        proof = self.recording.validation
        for each in self.recording.searches:
            name, trials = each.sources[0].name, each.trials
            taken_out = [trial for trial in trials if trial.taken_out]
            for trial in (x for x in taken_out if x.status is not Outcome.NOT_PROVEN):
                # A model that lost all its changes at once has one note for them.
                if not any(name in note and trial.reason in note for note in self.recording.notes):
                    yield f"{trial.name} was taken out of {name}: {trial.reason}."
            near = nearest_over_limit(each) if not taken_out else None
            if near and near.trial.status is Outcome.OVER_LIMIT:
                yield (
                    f"{name}: {near.words} was {number(near.speed)}× as fast in short trials, "
                    f"and was left out: {near.trial.reason}."
                )
            if untried := [trial.name for trial in trials if trial.lacked_time]:
                yield f"{name}: --budget ran out before {some(untried)} could be tried."
            yield from (f"{name}: {note}" for note in each.notes)
            stats = next(x for x in self.recording.program.sessions if x.model == name)
            if fastest_unproven(each) and stats.kept_files < stats.calls:
                yield (
                    f"{name}: there was room to keep only {stats.kept_files:,} of its "
                    f"{stats.calls:,} calls. For more, run onnxprof tune MODEL --inputs FOLDER."
                )
        if proof.edits and MASK in proof.launch:
            yield f"Secrets are not saved. Replace {MASK} in the commands with your own value."
        if proof.needs_rerun:
            yield (
                "The program was run once. If it is safe to run many times, --rerun also times it "
                "with the changes, and compares what it prints and writes."
            )
        if proof.max_drop is None and proof.max_error is None:
            yield "Only changes that keep the outputs were tried. --max-drop 1% also allows int8."
        yield from kept_note(self.recording.program)

    def texts(self) -> dict[str, str]:
        module = self.recording.validation.module
        return {"best.py": module} if module else {}

    def documents(self) -> dict[str, Any]:
        proof = self.recording.validation
        best = {"models": to_builtins(proof.edits), "python": proof.launch}
        return {"best": best if proof.edits else None}

    def charts(self) -> list[Chart]:
        return [time_bars(self.recording.program)]


class ProgramTuning(Profile):
    _plots = ProgramPlots

    @property
    def program(self) -> pd.DataFrame:
        """One row: the whole command's time before and after, and what checked its answers."""
        return program_table(self._tables)

    @property
    def fixes(self) -> pd.DataFrame:
        """Each change that was tried on each model, and what became of it."""
        return fixes_table(self._tables)

    @property
    def sessions(self) -> pd.DataFrame:
        """Each model's loads, calls and time in the unchanged program."""
        return sessions_table(self._tables)

    @property
    def best(self) -> dict[str, Any] | None:
        """The files and settings that best.py changes. None if it changes nothing."""
        best: dict[str, Any] | None = self._view.documents()["best"]
        return best


VIEW, RESULT = ProgramTuningView, ProgramTuning


def _doubts(search: TuneRecording) -> Iterator[str]:
    """What has not been shown of one model's winner."""
    if search.request.taken:
        yield taken_sentence(search)
    if (why := search.result.unconfirmed) and not search.request.fixes:
        yield f"It won its short trials, but its gain is not confirmed: {why}."


def _models(tables: Tables[ProgramTuneRecording]) -> Table:
    program, proof = tables.recording.program, tables.recording.validation
    searches = {each.sources[0].name: each for each in tables.recording.searches}
    everywhere = [trial.name for trial in proof.trials if trial.status is Outcome.KEPT]
    edited = {each.model for each in proof.edits}
    shown = [s for s in program.sessions if s.model in {*searches, *edited}] or program.sessions[:1]
    rows = [_cells(searches.get(s.model), everywhere * (s.model in edited)) for s in shown]
    columns = {
        "<model": [stats.model for stats in shown],
        "calls": [f"{stats.calls:,}" for stats in shown],
        "ms": [number(stats.total_ms) for stats in shown],
        **{
            name: [row.get(name, "") for row in rows]
            for name in ("<changes", "speed-up", "drop", "<metric")
        },
    }
    legend = "The time is that of the recorded calls. Speed and drop are from their replay."
    return Table.of("Its models", columns, legend=legend)


def _cells(search: TuneRecording | None, everywhere: list[str]) -> dict[str, str]:
    if not search or search.result.best is None or not search.result.winner:
        return {"<changes": " + ".join(everywhere) or "none"}
    ratio, best = replayed_ratio(search), search.measurements[search.result.best]
    return {
        "<changes": " + ".join(
            dict.fromkeys([*(each.name for each in search.result.winner), *everywhere])
        ),
        "speed-up": factor(ratio.inverse()) if ratio else "not confirmed",
        "drop": drop_cell(best.score),
        "<metric": best.score.metric if best.score else "",
    }


def _edits(proof: ProgramValidation) -> Table:
    rows = []
    for each in proof.edits:
        steps = [f"Open {each.file} for {each.original or 'it'}"] if each.file else []
        steps += [
            *each.settings,
            *([f"It is opened at {each.opened_at}"] if each.opened_at else []),
        ]
        rows += [["" if index else each.model, step] for index, step in enumerate(steps)]
    return Table("To change your code instead", ["<model", "<change"], rows)
