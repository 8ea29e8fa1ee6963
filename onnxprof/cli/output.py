"""What the commands share: run it, save the views, print the result, pick the status."""

import functools
import shutil
import sys
import webbrowser
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import oslex
from rich.console import Console

from onnxprof.cli.console import INCOMPLETE, INTERRUPTED, OVER_LIMIT_STATUS, progress_bar, say
from onnxprof.cli.options import Output
from onnxprof.profiler.quality_summary import broken_limits
from onnxprof.report import caffe2, data, markdown, terminal
from onnxprof.report.command_run import Run
from onnxprof.report.folder import EXPORTS, Folder
from onnxprof.report.glance import at_a_glance
from onnxprof.report.result_files import write_views
from onnxprof.report.summary import Summary
from onnxprof.report.view import View, view_of
from onnxprof.results.measurement import Status
from onnxprof.results.recording import Recording, RunRecording
from onnxprof.results.settings import pick
from onnxprof.text import printable

FORMATS = ("table", "caffe2", "json", "markdown")


def check(output: Output) -> tuple[str, tuple[str, ...]]:
    (form,) = pick("--format", output.format, FORMATS)
    return form, pick("--export", output.export or (), EXPORTS)


def perform(
    command: Callable[[Run], Recording], output: Output, started_s: float | None = None
) -> tuple[View[Any], int]:
    """The result, and the exit status before any gate."""
    check(output)
    with progress_bar() as (progress, ask):
        run = Run(
            output.out,
            progress,
            functools.cache(say),
            ask,
            typed=oslex.join(["onnxprof", *sys.argv[1:]]),
        )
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
    """The exit status, once `--max-drop` and `--max-error` have been applied."""
    broken = broken_limits(view.tables) if status != INTERRUPTED else {}
    for sentence in broken.values():
        say(sentence)
    return OVER_LIMIT_STATUS if broken else status


def present(view: View, folder: Folder, output: Output, model: Path | None = None) -> None:
    form, exports = check(output)
    report = write_views(view, folder, exports, model)
    summary, text = view.summary, None
    if form == "json":
        text = data.json_text(view, str(folder.path))
    elif form == "markdown":
        text = markdown.markdown(summary)
    elif form == "caffe2":
        text = caffe2.caffe2_text(view.tables)
        summary = replace(summary, problems=[*summary.problems, *summary.warnings, *summary.notes])
    elif not output.verbose:
        summary = at_a_glance(summary, _width())
    show(summary, text, report, {name: EXPORTS[name] for name in exports}, output.open)


def _width() -> int:
    return min(shutil.get_terminal_size((terminal.WIDTH, 0)).columns, terminal.WIDTH)


def show(
    summary: Summary, text: str | None, report: Path, exports: dict[str, str], opens: bool
) -> None:
    """Print the summary, or else `text` in its place, and then where the files are."""
    written = [f"For {name.title()}: {report.with_name(file)}" for name, file in exports.items()]
    written.append(f"Report: {report}")
    if text is None:
        if sys.stdout.isatty():
            Console(width=_width(), highlight=False).print(
                terminal.draw(summary, _width()), crop=False
            )
            if summary.code:
                print(f"\n{summary.code}")
        else:
            print(terminal.plain_text(summary, _width()))
        print("", *map(printable, written), sep="\n")
    else:
        print(text)
        for line in [*summary.problems, *written]:
            say(line)
    if opens:
        webbrowser.open(report.absolute().as_uri())
