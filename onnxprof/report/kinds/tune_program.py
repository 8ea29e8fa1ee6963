"""A tuned program: its time before and after, whether its answers held, and what was changed."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import pandas as pd
from msgspec import to_builtins

from onnxprof.bench.number_format import factor, number
from onnxprof.profiler.program.tables import program_of, sessions_table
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
from onnxprof.results.program_validation import MODELS_FOLDER, NO_RERUN, ProgramValidation
from onnxprof.results.recording import Recording
from onnxprof.results.tune import OUT_OF_TIME, Outcome
from onnxprof.text import some
from onnxprof.tune.outcomes import outcomes
from onnxprof.tune.pareto_front import fastest_unproven, nearest_over_limit
from onnxprof.tune.program.summary import (
    answer_sentences,
    program_table,
    proof_of,
    replayed_ratio,
    time_sentences,
)

WHOLE = "the whole program"


def fixes_table(tables: Tables) -> pd.DataFrame:
    recording = tables.recording
    rows = [
        row
        for each in recording.searches
        if each.search
        for row in fix_rows(outcomes(each.search), each.sources[0].name)
    ]
    return table(rows + fix_rows(proof_of(recording).trials, WHOLE), FIXES)


class ProgramTuningView(View):
    frames: ClassVar[Frames] = {
        "program": program_table,
        "fixes": fixes_table,
        "sessions": sessions_table,
    } | View.frames
    file_names = ("best.py", "best.json", MODELS_FOLDER, KEPT_FOLDER)
    charts_heading, code_heading = "The program before", "To run it faster"

    def describe(self, summary: Summary) -> None:
        recording, proof = self.recording, proof_of(self.recording)
        summary.title = program_of(self.tables).command or summary.title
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
            if each.search and each.search.winner
            for warning in (*_doubts(each), *each.search.warnings)
        ]
        summary.headlines += [
            f"{each.sources[0].name}: {text}"
            for each in recording.searches
            if each.search
            for text in validation_sentences(each.search)
        ]
        summary.offers = list(self._offers())
        summary.overview += [_models(self.tables), *([_edits(proof)] if proof.edits else [])]
        summary.details += [
            trials_table(outcomes(each.search), f"Tried on {each.sources[0].name}")
            for each in recording.searches
            if each.search and each.search.trials
        ]
        if proof.trials:
            summary.details.append(trials_table(proof.trials, f"Tried on {WHOLE}"))
        summary.code = proof.launch if proof.edits else ""

    def _rerun_command(self, flags: str) -> str:
        """The user's command again, with these flags for what nothing has validated yet."""
        typed, program = self.recording.command, program_of(self.tables).command or "COMMAND"
        head = typed.partition(" -- ")[0] if " -- " in typed else "onnxprof tune"
        return f"{head} {flags} -- {program}"

    def _offers(self) -> Iterator[tuple[str, str]]:
        earlier_trials, proof = 0, proof_of(self.recording)
        for recording in self.recording.searches:
            assert recording.search
            search, name = recording.search, recording.sources[0].name
            yield from unproven_offer(search, self.folder, name, earlier_trials)
            earlier_trials += len(search.trials)
            for trial, text in awaiting_consent(search, name):
                if proof.replayed_only == NO_RERUN:
                    how = "If the program is safe to run many times, this validates it:"
                    yield f"{text} {how}", self._rerun_command("--rerun")
                elif proof.replayed_only:
                    how = "If your code never reads them, run:"
                    yield f"{text} {how}", self._rerun_command(f"--fix {trial.fix}")
                else:
                    how = "The program's output cannot show that, but a test of your own can:"
                    yield f"{text} {how}", self._rerun_command("--check TEST_COMMAND")

    def notes(self) -> Iterable[str]:
        proof = proof_of(self.recording)
        for each in self.recording.searches:
            name, trials = each.sources[0].name, each.search.trials if each.search else []
            taken_out = [trial for trial in trials if trial.taken_out]
            for trial in (x for x in taken_out if x.status is not Outcome.NOT_PROVEN):
                # A model that lost all its changes at once has one note for them.
                if not any(name in note and trial.reason in note for note in self.recording.notes):
                    yield f"{trial.fix} was taken out of {name}: {trial.reason}."
            near = nearest_over_limit(each.search) if each.search and not taken_out else None
            if near and near.trial.status is Outcome.OVER_LIMIT:
                yield (
                    f"{name}: {near.words} was {number(near.speed)}× as fast in short trials, "
                    f"and was left out: {near.trial.reason}."
                )
            if untried := [trial.fix for trial in trials if trial.reason == OUT_OF_TIME]:
                yield f"{name}: --budget ran out before {some(untried)} could be tried."
            yield from (f"{name}: {note}" for note in each.notes)
            stats = next(x for x in program_of(self.tables).sessions if x.model == name)
            if each.search and fastest_unproven(each.search) and stats.kept_files < stats.calls:
                yield (
                    f"{name}: there was room to keep only {stats.kept_files:,} of its "
                    f"{stats.calls:,} calls. For more, run onnxprof tune MODEL --inputs FOLDER."
                )
        if proof.edits and MASK in proof.launch:
            yield f"Secrets are not saved. Replace {MASK} in the commands with your own value."
        if proof.replayed_only == NO_RERUN:
            yield (
                "The program was run once. If it is safe to run many times, --rerun also times it "
                "with the changes, and compares what it prints and writes."
            )
        if proof.max_drop is None and proof.max_error is None:
            yield "Only changes that keep the outputs were tried. --max-drop 1% also allows int8."
        yield from kept_note(program_of(self.tables))

    def texts(self) -> dict[str, str]:
        module = proof_of(self.recording).module
        return {"best.py": module} if module else {}

    def documents(self) -> dict[str, Any]:
        proof = proof_of(self.recording)
        best = {"models": to_builtins(proof.edits), "python": proof.launch}
        return {"best": best if proof.edits else None}

    def charts(self) -> list[Chart]:
        return [time_bars(program_of(self.tables))]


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


def _doubts(recording: Recording) -> Iterator[str]:
    """What has not been shown of one model's winner."""
    search = recording.search
    assert search
    if search.taken:
        yield taken_sentence(search)
    if search.unconfirmed and not search.fixes:
        yield f"It won its short trials, but its gain is not confirmed: {search.unconfirmed}."


def _models(tables: Tables) -> Table:
    program, proof = program_of(tables), proof_of(tables.recording)
    searches = {each.sources[0].name: each for each in tables.recording.searches}
    everywhere = [trial.fix for trial in proof.trials if trial.status is Outcome.KEPT]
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


def _cells(recording: Recording | None, everywhere: list[str]) -> dict[str, str]:
    search = recording and recording.search
    if not recording or not search or search.best is None or not search.winner:
        return {"<changes": " + ".join(everywhere) or "none"}
    ratio, best = replayed_ratio(recording), recording.measurements[search.best]
    return {
        "<changes": " + ".join(
            dict.fromkeys([*(each.name for each in search.winner), *everywhere])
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
