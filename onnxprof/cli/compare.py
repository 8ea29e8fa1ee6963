"""`onnxprof compare A B`"""

from typing import Annotated

from cyclopts import Parameter

from onnxprof.cli.console import GATE_TRIPPED, INTERRUPTED, say
from onnxprof.cli.options import OUTPUT, QUALITY, SHARE, Measuring, Output, one, quantity


def compare(
    a: Annotated[str, Parameter(help="A model, or a saved result.")],
    b: Annotated[
        str | None, Parameter(help="Another. Leave it out to compare two values of an option.")
    ] = None,
    /,
    *,
    fail_above: Annotated[
        str | None, one(OUTPUT, "Exit 3 if B is surely slower by more than this, as in 5%.")
    ] = None,
    max_error: Annotated[
        str | None, one(QUALITY, "Exit 3 if B's outputs differ by more than this, as in 0.05.")
    ] = None,
    measuring: Measuring = Measuring(),
    output: Output = Output(),
) -> int:
    """Say whether B is faster than A, and why."""
    allowed = quantity("--fail-above", fail_above, {"%": 0.01}, "5%")
    most_error = quantity("--max-error", max_error, SHARE, "0.05")
    settings = measuring.settings()
    from onnxprof.cli.output import perform, quality_gate
    from onnxprof.commands import compare as command
    from onnxprof.profiler.comparison import SpeedCheck, speed_gate

    sides = [a] if b is None else [a, b]
    view, status = perform(
        lambda run: command.compare(run, sides, settings, None, most_error, allowed), output
    )
    status = quality_gate(view, status)
    gate, sentence = speed_gate(view.tables)
    if gate is not SpeedCheck.PASSED and status != INTERRUPTED:
        say(sentence)
        return GATE_TRIPPED if gate is SpeedCheck.TRIPPED else status
    return status
