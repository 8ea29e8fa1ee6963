"""What the commands share: run it, save the views, print the result, pick the status."""

import shlex
import shutil
import sys
import webbrowser
from collections.abc import Callable
from pathlib import Path

from rich.console import Console

from onnxprof.cli.console import INCOMPLETE, INTERRUPTED, progress_bar, say
from onnxprof.cli.options import Output
from onnxprof.commands.steps.run import Run
from onnxprof.report import caffe2, data, markdown, terminal
from onnxprof.report.folder import EXPORTS, Folder
from onnxprof.report.glance import at_a_glance
from onnxprof.report.view import View, view_of
from onnxprof.report.writing import write_views
from onnxprof.results.recording import Recording, Status
from onnxprof.results.settings import pick
from onnxprof.text import printable

FORMATS = ("table", "caffe2", "json", "markdown")


def check(output: Output) -> tuple[str, tuple[str, ...]]:
    (form,) = pick("--format", output.format, FORMATS)
    return form, pick("--export", output.export or (), EXPORTS)


def perform(command: Callable[[Run], Recording], output: Output) -> tuple[View, int]:
    """The result, and the exit status before any gate."""
    check(output)
    with progress_bar() as progress:
        run = Run(output.out, progress, say, typed=shlex.join(["onnxprof", *sys.argv[1:]]))
        recording = command(run)
    assert run.folder
    if recording.program:
        # The program's own output may have ended in the middle of a line.
        print()
    present(view := view_of(recording, run.files), run.folder, output)
    if recording.interrupted:
        say("Interrupted. What was measured is saved.")
        return view, INTERRUPTED
    return view, 0 if all(m.status is Status.OK for m in recording.measurements) else INCOMPLETE


def present(view: View, folder: Folder, output: Output, model: Path | None = None) -> None:
    form, exports = check(output)
    report = write_views(view, folder, exports, model)
    tables, summary = view.tables, view.summary
    written = [f"For {name.title()}: {report.with_name(EXPORTS[name])}" for name in exports]
    written.append(f"Report: {report}")
    if form == "table":
        width = min(shutil.get_terminal_size((terminal.WIDTH, 0)).columns, terminal.WIDTH)
        summary = summary if output.verbose else at_a_glance(summary, width)
        if sys.stdout.isatty():
            Console(width=width, highlight=False).print(terminal.draw(summary, width))
            if summary.code:
                print(f"\n{summary.code}")
        else:
            print(terminal.plain_text(summary, width))
        print("", *map(printable, written), sep="\n")
    else:
        if form == "json":
            print(data.json_text(view, str(folder.path)))
        else:
            print(caffe2.caffe2_text(tables) if form == "caffe2" else markdown.markdown(summary))
        for line in [
            *summary.problems,
            *(summary.warnings + summary.notes if form == "caffe2" else []),
            *written,
        ]:
            say(line)
    if output.open:
        webbrowser.open(report.absolute().as_uri())
