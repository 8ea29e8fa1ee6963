"""`onnxprof run -- COMMAND...`"""

from typing import Annotated

from cyclopts import Parameter

from onnxprof.cli.console import INCOMPLETE, INTERRUPTED
from onnxprof.cli.options import Output, Replaying


def run(
    *command: Annotated[str, Parameter(help="The program and its arguments, after --.")],
    replaying: Replaying = Replaying(),
    output: Output = Output(),
) -> int:
    """Profile the models that a Python program runs, on its own inputs.

    Example: onnxprof run -- python app.py
    """
    settings = replaying.settings()
    from onnxprof.cli.output import perform
    from onnxprof.commands import run as recording
    from onnxprof.results.measurement import Status

    view, status = perform(lambda run: recording.run(run, command, settings), output)
    failed = any(m.status is Status.FAILED for m in view.recording.measurements)
    if status == INTERRUPTED:
        return status
    return INCOMPLETE if failed or view.recording.program.failed else 0
