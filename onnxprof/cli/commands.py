"""The flags and the help of every command but `tune`."""

import json
import math
import tempfile
import textwrap
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from onnxprof.cli import options
from onnxprof.cli.console import INCOMPLETE, INTERRUPTED, OVER_LIMIT_STATUS, Display, say
from onnxprof.cli.options import INPUTS, OUTPUT, Measuring, Names, Output, list_flag, single_flag
from onnxprof.errors import InputError
from onnxprof.results.case import AXES
from onnxprof.results.measurement import Status
from onnxprof.results.settings import pick
from onnxprof.runtime.workers.launcher import spare_workers
from onnxprof.runtime.workers.script.lifetime import import_numpy_without_pool
from onnxprof.text import printable

# A profile uses two workers for each case, and these others. They import while this process does.
OTHER_WORKERS = 4
MANY = Group("Many models and machines", sort_key=9)
OPERATORS = Group("Operators", sort_key=-1)
_FOLDER = single_flag(OUTPUT, "The folder to write to. Default: a new one under reports/.")


def profile(
    *models: Annotated[
        str,
        Parameter(
            help="torchvision names, .onnx or .ort files, folders, hf://OWNER/NAME[/FILE], or "
            "FILE.py:NAME for your own PyTorch module."
        ),
    ],
    measuring: Measuring = Measuring(),
    output: Output = Output(),
    cluster: Annotated[
        str | None, single_flag(MANY, "A Dask scheduler's address to measure on.")
    ] = None,
    each_host: Annotated[bool, single_flag(MANY, "Run every model on every host.")] = False,
    resume: Annotated[
        Path | None, single_flag(MANY, "Finish the interrupted run in this result folder.")
    ] = None,
) -> int:
    """Measure how fast a model is, and where its time goes.

    Example: onnxprof resnet18 --batch 1 2 8 16
    """
    settings = measuring.settings()
    cases = math.prod(len(getattr(settings, axis.name)) or 1 for axis in AXES)
    is_here = not (cluster or settings.python or settings.env)
    with spare_workers(2 * cases + OTHER_WORKERS if is_here else 0):
        import_numpy_without_pool()
        from onnxprof.cli.output import perform, quality_status
        from onnxprof.commands import profile as command

        arguments = models, settings, None, cluster, each_host, resume
        view, status = perform(lambda run: command.profile(run, *arguments), output)
    return quality_status(view, status)


def run(
    *command: Annotated[str, Parameter(help="The program and its arguments, after --.")],
    replaying: options.Replaying = options.Replaying(),
    output: Output = Output(),
) -> int:
    """Profile the models that a Python program runs, on its own inputs.

    Example: onnxprof run -- python app.py
    """
    settings = replaying.settings()
    from onnxprof.cli.output import perform
    from onnxprof.commands import run as run_command

    view, status = perform(lambda run: run_command.run(run, command, settings), output)
    failed = any(m.status is Status.FAILED for m in view.recording.measurements)
    if status == INTERRUPTED:
        return status
    return INCOMPLETE if failed or view.recording.program.failed else 0


def report(
    path: Annotated[Path, Parameter(help="A result folder, a profile.json, a trace or a log.")],
    /,
    *,
    model: Annotated[
        Path | None,
        single_flag(INPUTS, "The ONNX file of a trace, or for --export netron."),
    ] = None,
    output: Output = Output(),
) -> int:
    """Show a saved result, an ONNX Runtime trace or a Caffe2 log."""
    from onnxprof.cli.output import check, present
    from onnxprof.profiler.importers.files import open_any
    from onnxprof.report.folder import folder_with, saved_files
    from onnxprof.report.view import view_of

    check(output)
    recording = open_any(path, model)
    view = view_of(recording, saved_files(recording, path))
    present(view, folder_with(recording, output.out, path.stem), output, model)
    return 0


def compare(
    a: Annotated[str, Parameter(help="A model, or a saved result.")],
    b: Annotated[
        str | None,
        Parameter(help="Another model or result. Leave it out to compare two values of an option."),
    ] = None,
    /,
    *,
    fail_above: Annotated[
        str | None,
        single_flag(OUTPUT, "Exit 3 if B is confirmed to be slower by more than this, as in 5%."),
    ] = None,
    max_error: Annotated[
        str | None,
        single_flag(
            options.QUALITY,
            "Exit 3 if the relative error of B's outputs is more than this, as in 0.05.",
        ),
    ] = None,
    measuring: Measuring = Measuring(),
    output: Output = Output(),
) -> int:
    """Say whether B is faster than A, and why."""
    allowed = options.quantity("--fail-above", fail_above, {"%": 0.01}, "5%")
    error_limit = options.quantity("--max-error", max_error, options.SHARE, "0.05")
    settings = measuring.settings()
    from onnxprof.cli.output import perform, quality_status
    from onnxprof.commands import compare as command
    from onnxprof.profiler.comparison import SpeedCheck, speed_check

    sides = [a] if b is None else [a, b]
    view, status = perform(
        lambda run: command.compare(run, sides, settings, None, error_limit, allowed), output
    )
    status = quality_status(view, status)
    speed, sentence = speed_check(view.tables)
    if speed is not SpeedCheck.PASSED and status != INTERRUPTED:
        say(sentence)
        return OVER_LIMIT_STATUS if speed is SpeedCheck.TRIPPED else status
    return status


def extract(
    model: Annotated[str, Parameter(help="Any one model that can be profiled.")],
    /,
    *,
    layers: Annotated[
        Names, list_flag(INPUTS, "Patterns for the layers or modules to extract.")
    ] = None,
    extracting: options.Extracting = options.Extracting(),
    out: Annotated[Path | None, _FOLDER] = None,
) -> int:
    """Save some layers as a model of their own, with their real inputs.

    Example: onnxprof extract resnet18 --layers layer1.0
    """
    settings = extracting.settings()
    from onnxprof.commands.extract import extract as command
    from onnxprof.report.command_run import Run

    with closing(Display()) as display:
        extraction = command(Run(out, display.progress, say), model, layers, settings)
    print(extraction)
    return 0


def history(
    folder: Annotated[Path, Parameter(help="A folder that holds saved results, at any depth.")],
    /,
    *,
    ignore_host: Annotated[
        bool,
        single_flag(INPUTS, "Treat hosts with the same processor, cores and GPUs as one machine."),
    ] = False,
    out: Annotated[Path | None, _FOLDER] = None,
    format: Annotated[str, single_flag(OUTPUT, "table (default), json, markdown.")] = "table",
    export: Annotated[
        Names,
        list_flag(OUTPUT, "With the value benchmark, also write github-action-benchmark's JSON."),
    ] = None,
    open: Annotated[bool, single_flag(OUTPUT, "Open the report in a browser.")] = False,
) -> int:
    """Plot saved results over time, and mark where they changed."""
    from onnxprof.cli.output import show
    from onnxprof.report import data, markdown
    from onnxprof.report.history import EXPORTS, History

    (style,) = pick("--format", format, ("table", "json", "markdown"))
    exports = pick("--export", export or (), EXPORTS)
    result = History(folder, ignore_host)
    report, summary = result._write(out, exports), result._summary
    text = markdown.markdown(summary) if style == "markdown" else None
    if style == "json":
        document = {"kind": "history", "folder": str(report.parent), "findings": result.findings}
        text = json.dumps(document | {"notes": summary.notes, "cases": data.records(result.cases)})
    show(summary, text, report, {name: EXPORTS[name] for name in exports}, open)
    return INCOMPLETE if summary.problems else 0


def ops(
    target: Annotated[
        str | None, Parameter(help="A suite, a model, or a CSV file of shapes.")
    ] = None,
    /,
    *,
    passes: Annotated[
        Names,
        list_flag(OPERATORS, "forward (default), backward-data, backward-filter.", name="--pass"),
    ] = None,
    dtype: Annotated[
        Names,
        list_flag(
            OPERATORS,
            "fp32 (default), fp16, fp16-mixed, int8, int8-int32; for Add also uint8, int32.",
        ),
    ] = None,
    match: Annotated[
        str | None, single_flag(OPERATORS, "Only shapes whose name contains this text.")
    ] = None,
    show_suites: Annotated[
        bool, single_flag(OPERATORS, "List the suites, or one suite's shapes.", name="--list")
    ] = False,
    timing: options.Timing = options.Timing(),
    output: Output = Output(),
) -> int:
    """Time single operators, from a suite or from your model."""
    settings = timing.settings()
    if show_suites:
        return _list_suites(target)
    if target is None:
        raise InputError(
            "Name a suite, a model or a CSV file. onnxprof ops --list shows the suites."
        )
    from onnxprof.cli.output import perform
    from onnxprof.commands import ops as command

    return perform(lambda run: command.ops(run, target, settings, passes, dtype, match), output)[1]


def _list_suites(target: str | None) -> int:
    from onnxprof.profiler.opbench import suites

    if target is None:
        for name, entries in suites.built_in().items():
            print(f"{name:15} {len(entries):3}  {suites.ORIGINS[name]}")
        return 0
    if not (entries := suites.find(target)):
        raise InputError(f"--list takes a suite or a CSV file, and {target} is neither.")
    for entry in entries:
        print(printable(f"{entry.suite}  {entry.name:24} {entry.shape}"))
    return 0


def doctor(*, runtime: options.RuntimeOptions = options.RuntimeOptions()) -> int:
    """Say which providers work here, and how to fix the others.

    With --provider cuda, also check the GPU, and write a file to attach to a bug report.
    """
    settings = runtime.settings()
    from onnxprof.commands.doctor import examine, write_report
    from onnxprof.runtime.context import Context
    from onnxprof.runtime.host import Host

    def show(name: str, text: str) -> None:
        indents: Any = {"initial_indent": f"{name:11}", "subsequent_indent": " " * 11}
        print(textwrap.fill(printable(text), 100, **indents, break_on_hyphens=False))

    with tempfile.TemporaryDirectory() as scratch, closing(Display()) as display:
        diagnosis = examine(host := Host(settings, Context(Path(scratch), display.progress)))
    for name, text in diagnosis.facts.items():
        show(name, text)
    for provider, checks in diagnosis.checks.items():
        print(f"\nChecks of {provider} on the GPU\n" * bool(checks), end="")
        for check in checks:
            show(check.name, f"{check.verdict}: {check.evidence}")
    if diagnosis.wrong:
        failed = ", ".join(diagnosis.wrong)
        print(f"\nFailed checks: {failed}.\nDo not rely on what they test on this GPU.")
    if diagnosis.checks:
        print(f"\nFor a bug report, attach {write_report(diagnosis, host.machine.system)}")
    return 0 if diagnosis.works and not diagnosis.wrong else INCOMPLETE
