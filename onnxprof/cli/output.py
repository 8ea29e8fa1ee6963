"""Runs a command, saves and prints its result, and picks the exit status."""

import functools
import shutil
import sys
import webbrowser
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import oslex
from rich.console import Console

from onnxprof.cli.console import INCOMPLETE, INTERRUPTED, OVER_LIMIT_STATUS, Display, say
from onnxprof.cli.options import Output
from onnxprof.profiler.quality_summary import broken_limits
from onnxprof.report import caffe2, data, markdown, terminal
from onnxprof.report.command_run import Run
from onnxprof.report.folder import EXPORTS, Folder
from onnxprof.report.result_files import write_views
from onnxprof.report.summary import Summary
from onnxprof.report.view import View, view_of
from onnxprof.results.measurement import Status
from onnxprof.results.recording import ProgramTuneRecording, Recording, RunRecording, TuneRecording
from onnxprof.results.settings import pick
from onnxprof.text import printable

FORMATS = ("table", "caffe2", "json", "markdown")


def check(output: Output) -> tuple[str, tuple[str, ...]]:
    """Return the output format and the exports that were asked for, and refuse unknown ones."""
    (style,) = pick("--format", output.format, FORMATS)
    return style, pick("--export", output.export or (), EXPORTS)


def perform(
    command: Callable[[Run], Recording], output: Output, started_s: float | None = None
) -> tuple[View[Any], int]:
    """Run a command and print its result. Return the result's view and an exit status.

    The status does not yet reflect limits such as `--max-error`.
    """
    check(output)
    typed = oslex.join(["onnxprof", *sys.argv[1:]])
    with closing(Display()) as display:
        notice = functools.cache(say)
        run = Run(output.out, display.progress, notice, display.ask, display.show, typed)
        run.started_s = started_s or run.started_s
        recording = command(run)
    assert run.folder
    if type(recording) is RunRecording:
        # The program's own output may have ended in the middle of a line.
        print()
    present(view := view_of(recording, run.files), run.folder, output)
    if recording.interrupted:
        say("Interrupted. What was measured is saved.")
        return view, INTERRUPTED
    return view, 0 if all(m.status is Status.OK for m in recording.measurements) else INCOMPLETE


def quality_status(view: View, status: int) -> int:
    """Print any broken `--max-drop` or `--max-error` limit, and return the new exit status."""
    broken = broken_limits(view.tables) if status != INTERRUPTED else {}
    for sentence in broken.values():
        say(sentence)
    return OVER_LIMIT_STATUS if broken else status


def tune_status(recording: TuneRecording | RunRecording) -> int:
    """Return the exit status of a `tune` that was not interrupted."""
    if isinstance(recording, ProgramTuneRecording):
        return 0 if recording.searches and not recording.validation.lost_files else INCOMPLETE
    if isinstance(recording, RunRecording):
        return INTERRUPTED if recording.program.stopped else INCOMPLETE
    if recording.result.best is None:
        return INCOMPLETE if recording.result.nearest_miss is None else OVER_LIMIT_STATUS
    # A setting that the search itself thought of was not asked for, so it may fail.
    settings, fixes = recording.settings, recording.request.fixes
    failed = [trial.change for trial in recording.trials if trial.status == "failed"]
    wanted = any(change.fix in fixes or getattr(settings, change.slot, ()) for change in failed)
    ran = {m.case.provider for m in recording.measurements if m.may_run}
    unusable = {m.case.provider for m in recording.measurements if m.status == "failed"} - ran
    return INCOMPLETE if wanted or (unusable and settings.provider) else 0


def present(view: View, folder: Folder, output: Output, model: Path | None = None) -> None:
    style, exports = check(output)
    report = write_views(view, folder, exports, model)
    summary, text = view.summary, None
    if style == "json":
        text = data.json_text(view, str(folder.path))
    elif style == "markdown":
        text = markdown.markdown(summary)
    elif style == "caffe2":
        text = caffe2.caffe2_text(view.tables)
        summary = replace(
            summary,
            problems=[*summary.problems, *summary.warnings, *summary.notes, *summary.method],
        )
    elif not output.verbose:
        summary = terminal.at_a_glance(summary, _width())
    show(summary, text, report, {name: EXPORTS[name] for name in exports}, output.open)


def _width() -> int:
    return min(shutil.get_terminal_size((terminal.WIDTH, 0)).columns, terminal.WIDTH)


def show(
    summary: Summary, text: str | None, report: Path, exports: dict[str, str], opens: bool
) -> None:
    """Print the summary, or `text` if it is given, and then the paths of the report and exports."""
    written = [
        f"For {name.title().replace('-', ' ')}: {report.with_name(file)}"
        for name, file in exports.items()
    ]
    written.append(f"Report: {report}")
    if text is None:
        width = _width()
        if sys.stdout.isatty():
            Console(width=width, highlight=False).print(terminal.draw(summary, width), crop=False)
        else:
            print(terminal.plain_text(summary, width))
        print("", *map(printable, written), sep="\n")
    else:
        print(text)
        for line in [*summary.problems, *written]:
            say(line)
    if opens:
        webbrowser.open(report.absolute().as_uri())
