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
from onnxprof.report.charts import case
from onnxprof.report.charts.canvas import Chart
from onnxprof.report.charts.program import OUTSIDE, outside_ms, time_bars
from onnxprof.report.kernel_tables import op_type_table, slowest_kernels, types_at_a_glance
from onnxprof.report.kinds.profile import MAX_TABLES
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

MAX_FUNCTIONS = 10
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
            summary.answer.append(f"Faster models could save at most {share}.")
        summary.evidence = list(_largest_parts(tables))
        summary.method.append(
            f"Recording took at least {duration(program.recorder_ms)} of the time {OUTSIDE}."
        )
        summary.findings = diagnose(tables)
        summary.overview.append(_time_table(sessions_table(tables), program))
        if any(tables.latencies):
            heading = "Each model by itself, on the program's recorded inputs"
            summary.overview.append(latency_table(tables, heading, list(tables.measured)))
        replayed = {stats.replay for stats in program.sessions}
        replays = [index for index in tables.timed if index in replayed]
        for index in replays[:MAX_TABLES]:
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
            text = (
                "Search for faster models whose answers agree at least 99% with the present ones:"
            )
            summary.steps = [Step(text, command)]
        elif are_models_minor(program):
            text = "Speed up the program's own code first. functions.csv lists where its time goes."
            summary.steps = [Step(text)]
        return summary

    def _notes(self) -> Iterator[str]:
        program = self.recording.program
        yield from mismatches(self.tables)
        yield from experiment_notes(self.tables)
        for stats in (stats for stats in program.sessions if stats.failed):
            yield f"{stats.failed:,} of the {stats.calls:,} calls of {stats.model} raised an error."
        yield from kept_note(program)

    def charts(self) -> Iterator[Chart | None]:
        yield time_bars(self.recording.program)
        for draw in (case.op_type_bars, case.slowest_layers):
            yield draw(self.tables, self.first_case())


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
            f"The inputs of {counted(files, 'call')} are saved in "
            f"{Path(program.folder, KEPT_FOLDER)}. They are your data, so share that folder "
            "with care. The report and the other files contain no input values, but do contain the "
            "command line and the names of the program's files and functions."
        )


def _failure(program: Program) -> str:
    how = f"failed with status {program.status}"
    if program.status < 0:
        how = f"was killed ({signal.strsignal(-program.status)})"
    return f"The program {how}. These results cover what it did until then."


def exit_summary(recording: RunRecording) -> str:
    """Return what is known as soon as a program has exited: where its time went."""
    program = recording.program
    table = _time_table(sessions_table(Tables(recording)), program)
    return plain_text(Summary("", _headline(program), overview=[table], footer=[REPLAYING]))


def _headline(program: Program) -> str:
    lead = f"The program took {duration(program.wall_ms)}"
    models = "its model" if len(program.sessions) == 1 else "its models"
    if program.side_by_side > 1:
        return (
            f"{lead}. Its processes ran in parallel, and together spent "
            f"{duration(program.inside_ms)} loading and calling {models}."
        )
    outside = outside_ms(program) / program.wall_ms
    return (
        f"{lead}. It spent {percent(1 - outside)} of that loading and calling {models}, and the "
        f"rest {OUTSIDE}."
    )


def _largest_parts(tables: Tables[RunRecording]) -> Iterator[str]:
    """Name the model that took longest, and the slowest function if the models are minor."""
    program = tables.recording.program
    stats = max(program.sessions, key=lambda stats: stats.total_ms, default=None)
    if stats and stats.calls:
        which = "The model" if len(program.sessions) == 1 else "The model that took longest,"
        name = f'"{stats.model}"' + "," * (len(program.sessions) > 1)
        yield (
            f"{which} {name} was called {counted(stats.calls, 'time')}, for "
            f"{duration(stats.total_ms / stats.calls)} a call on average."
        )
    if are_models_minor(program):
        for row in functions_table(tables).nlargest(1, "self_ms").to_dict("records"):
            spent = duration(row["self_ms"])
            yield f"The Python function that took longest is {row['function']}, with {spent}."


def _function_table(rows: pd.DataFrame) -> Table:
    rows = rows[rows["self_ms"] > 0][:MAX_FUNCTIONS]
    places = zip(rows["file"].fillna(""), rows["line"], strict=True)
    columns = {
        "<function": rows["function"],
        "self ms": map(number, rows["self_ms"]),
        "total ms": map(number, rows["total_ms"]),
        "<defined at": (file and f"{Path(file).name}:{line}" for file, line in places),
    }
    legend = (
        "Self time is spent in the function itself, and total time includes what it calls. The "
        "stack was sampled 20 to 100 times a second. All rows are in functions.csv."
    )
    return Table.of("Slowest Python functions, outside ONNX Runtime", columns, legend=legend)


def _time_table(rows: pd.DataFrame, program: Program) -> Table:
    outside, least = outside_ms(program), "at least " if program.side_by_side > 1 else ""
    shares = (rows["total_ms"] + rows["load_ms"]) / program.wall_ms
    columns = {
        "<model": [*rows["model"], OUTSIDE],
        "calls": [*(f"{count:,}" for count in rows["calls"]), ""],
        "total ms": [*map(number, rows["total_ms"]), least + number(outside)],
        "loads": [*(f"{count:,}" for count in rows["loads"]), ""],
        "load ms": [*map(number, rows["load_ms"]), ""],
        "share, with loads": [*map(percent, shares), percent(outside / program.wall_ms)],
        "total ms if run alone": [*map(number, rows["replayed_ms"]), ""],
    }
    terms = {
        "total ms if run alone": "The last column is an estimate for the same calls, from "
        "replaying some of them without the rest of the program."
    }
    overlaps = least or any(stats.overlapped for stats in program.sessions)
    note = "Calls overlapped, so the shares can add up to over 100%." if overlaps else ""
    return Table.of("Where the program's time went", columns, note, terms=terms)
