"""What the commands share: run the work, save the views, print the result, pick the status."""

import shlex
import sys
import webbrowser
from pathlib import Path

from rich.console import Console

from onnxprof.api.work import Work
from onnxprof.cli.console import INCOMPLETE, INTERRUPTED, progress_bar, say
from onnxprof.cli.options import Output
from onnxprof.commands.steps.run import run
from onnxprof.report import caffe2, data, markdown, terminal
from onnxprof.report.folder import Folder, folder_for
from onnxprof.report.result import EXPORTS, Profile, write_views
from onnxprof.results.settings import pick
from onnxprof.text import printable

FORMATS = ("table", "caffe2", "json", "markdown")


def check(output: Output) -> tuple[str, tuple[str, ...]]:
    (form,) = pick("--format", output.format, FORMATS)
    return form, pick("--export", output.export or (), EXPORTS)


def perform(work: Work, output: Output, resume: Path | None = None) -> tuple[Profile, int]:
    """The result, and the exit status before any gate."""
    check(output)
    recording = work.recording
    recording.command = recording.command or shlex.join(["onnxprof", *sys.argv[1:]])
    folder = folder_for(work.name, output.out, work.models, resume)
    with progress_bar() as progress:
        result = run(work, folder, progress, say)
    present(result, folder, output)
    if recording.interrupted:
        say("Interrupted. What was measured is saved.")
        return result, INTERRUPTED
    return result, (INCOMPLETE if any(m.status != "ok" for m in recording.measurements) else 0)


def present(result: Profile, folder: Folder, output: Output, model: Path | None = None) -> None:
    form, exports = check(output)
    report = write_views(result, folder, exports, model)
    tables, summary = result._tables, result._summary
    if form == "table":
        if sys.stdout.isatty():
            Console(width=min(Console().width, terminal.WIDTH), highlight=False).print(
                terminal.draw(summary)
            )
            if summary.code:
                print(f"\n{summary.code}")
        else:
            print(terminal.plain_text(summary))
        print(f"\nReport: {printable(str(report))}")
    else:
        if form == "json":
            print(data.json_text(tables, summary, str(folder.path)))
        else:
            print(caffe2.caffe2_text(tables) if form == "caffe2" else markdown.markdown(summary))
        for line in [
            *summary.problems,
            *(summary.notes if form == "caffe2" else []),
            f"Report: {report}",
        ]:
            say(line)
    if output.open:
        webbrowser.open(report.absolute().as_uri())
