"""Shows the result of `onnxprof run`: where a program's time went, and each model's profile."""

import signal
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import ClassVar

import pandas as pd
from matplotlib.figure import Figure
from msgspec.structs import replace

from onnxprof.bench.number_format import duration, number, percent
from onnxprof.profiler.findings import diagnose, experiment_notes, findings_table
from onnxprof.profiler.program.tables import functions_table, mismatches, sessions_table
from onnxprof.profiler.tables import Tables
from onnxprof.profiler.tune_command import are_models_minor, program_tune_command
from onnxprof.report.breakdowns import kind_table
from onnxprof.report.case_tables import experiment_tables, latency_table
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.charts.program import outside_ms, time_bars
from onnxprof.report.kernel_tables import op_type_table, slowest_kernels, types_at_a_glance
from onnxprof.report.kinds.profile import MOST_TABLES
from onnxprof.report.plots import Plots, on_axes
from onnxprof.report.result import Profile
from onnxprof.report.sample_tables import sample_tables
from onnxprof.report.summary import Step, Summary, Table
from onnxprof.report.terminal import plain_text
from onnxprof.report.view import Frames, View
from onnxprof.results.program import KEPT_FOLDER, Program
from onnxprof.results.recording import RunRecording
from onnxprof.results.settings import FilePath
from onnxprof.text import counted

MOST_FUNCTIONS = 10
REPLAYING = "Now replaying its models to time their layers. Ctrl-C keeps what has been measured."


class ProgramView(View[RunRecording]):
    frames: ClassVar[Frames] = {
        "sessions": sessions_table,
        "findings": findings_table,
        "functions": functions_table,
    } | View.frames
    file_names = (KEPT_FOLDER,)

    def summarize(self) -> Summary:
        tables, program = self.tables, self.recording.program
        summary = self.start_summary(self._notes())
        summary.title = program.command or summary.title
        summary.warnings[:0] = [_failure(program)] if program.failed else []
        summary.answer = [_headline(program)]
        if are_models_minor(program):
            share = percent(program.inside_ms / program.wall_ms)
            summary.answer[0] += f" Faster models could save at most {share}."
        summary.findings = diagnose(tables)
        summary.overview.append(_time_table(sessions_table(tables), program))
        if any(tables.latencies):
            heading = "One call, replayed on the kept inputs"
            summary.overview.append(latency_table(tables, heading, list(tables.measured)))
        replayed = {stats.replay for stats in program.sessions}
        replays = [index for index in tables.timed if index in replayed]
        for index in replays[:MOST_TABLES]:
            summary.details += [op_type_table(tables, [index]), slowest_kernels(tables, index)]
            summary.details.append(kind_table(tables, index))
        for index in replays[:1]:
            summary.glance = [
                types_at_a_glance(tables, [index]),
                slowest_kernels(tables, index, brief=True),
            ]
        varied = [index for index in tables.measured if tables.measurements[index].shapes_vary]
        summary.details += sample_tables(tables, varied[0]) if varied else []
        summary.details += [_function_table(functions_table(tables)), *experiment_tables(tables)]
        if command := program_tune_command(self.recording):
            summary.steps = [Step("To make it faster, run:", command)]
        return summary

    def _notes(self) -> Iterator[str]:
        program = self.recording.program
        yield from mismatches(self.tables)
        yield from experiment_notes(self.tables)
        for stats in (stats for stats in program.sessions if stats.failed):
            yield f"{stats.failed:,} of the {stats.calls:,} calls of {stats.model} raised an error."
        yield from kept_note(program)

    def charts(self) -> list[Chart]:
        return [time_bars(self.recording.program)]


class ProgramPlots(Plots):
    @on_axes
    def sessions(self) -> Figure:
        """Plot the program's time in each model, and outside the runtime."""
        return time_bars(self._tables.recording.program)


class ProgramProfile(Profile):
    _plots = ProgramPlots

    @property
    def sessions(self) -> pd.DataFrame:
        """A table of each model's loads, calls and time in the program."""
        return sessions_table(self._tables)

    @property
    def functions(self) -> pd.DataFrame:
        """A table of the sampled time of each Python function, outside the runtime."""
        return functions_table(self._tables)

    def save(self, folder: FilePath, export: str | Iterable[str] = ()) -> Path:
        if not self._view.files:
            return super().save(folder, export)
        # The saved commands must name the saved inputs, not the temporary ones.
        program = replace(self._tables.recording.program, folder=str(folder))
        moved = replace(self._recording, program=program)
        return Profile(moved, files=self._view.files).save(folder, export)


VIEW, RESULT = ProgramView, ProgramProfile


def kept_note(program: Program) -> Iterator[str]:
    """Yield a privacy note if the result keeps any of the program's real inputs."""
    if files := sum(stats.kept_files for stats in program.sessions):
        yield (
            f"The inputs of {counted(files, 'call')} are kept in "
            f"{Path(program.folder, KEPT_FOLDER)}. They are your data, so share that folder "
            "with care. The other files hold the command line and the names of the program's "
            "files and functions, but no input's values."
        )


def _failure(program: Program) -> str:
    how = f"failed with status {program.status}"
    if program.status < 0:
        how = f"was killed ({signal.strsignal(-program.status)})"
    return f"The program {how}. This is what had been recorded."


def exit_summary(recording: RunRecording) -> str:
    """Return what is known as soon as a program has exited: where its time went."""
    program = recording.program
    table = _time_table(sessions_table(Tables(recording)), program)
    return plain_text(Summary("", _headline(program), overview=[table], footer=[REPLAYING]))


def _headline(program: Program) -> str:
    lead, outside = f"The program took {duration(program.wall_ms)}", outside_ms(program)
    if program.side_by_side > 1:
        return (
            f"{lead}. Its processes overlapped, and spent {duration(program.inside_ms)} in the "
            "runtime between them."
        )
    return (
        f"{lead}: {duration(program.inside_ms)} in the runtime, and {duration(outside)} "
        f"({percent(outside / program.wall_ms)}) outside it."
    )


def _function_table(rows: pd.DataFrame) -> Table:
    rows = rows[rows["self_ms"] > 0][:MOST_FUNCTIONS]
    places = zip(rows["file"].fillna(""), rows["line"], strict=True)
    columns = {
        "<function": rows["function"],
        "own ms": map(number, rows["self_ms"]),
        "with callees ms": map(number, rows["total_ms"]),
        "<defined at": (file and f"{Path(file).name}:{line}" for file, line in places),
    }
    legend = "It is sampled 20 to 100 times a second. All rows are in functions.csv."
    return Table.of("Time outside the runtime", columns, legend=legend)


def _time_table(rows: pd.DataFrame, program: Program) -> Table:
    outside, least = outside_ms(program), "at least " if program.side_by_side > 1 else ""
    columns = {
        "<model": [*rows["model"], "outside the runtime"],
        "calls": [*(f"{count:,}" for count in rows["calls"]), ""],
        "ms": [*map(number, rows["total_ms"]), least + number(outside)],
        "share": [*map(percent, rows["share"]), percent(outside / program.wall_ms)],
        "loads": [*(f"{count:,}" for count in rows["loads"]), ""],
        "load ms": [*map(number, rows["load_ms"]), ""],
        "replayed ms": [*map(number, rows["replayed_ms"]), ""],
    }
    notes = [f"At least {duration(program.recorder_ms)} of the time outside was the recorder's."]
    if least or any(stats.overlapped for stats in program.sessions):
        notes.append("Calls overlapped, so the shares can add up to over 100%.")
    return Table.of("Where the program's time went", columns, " ".join(notes))
