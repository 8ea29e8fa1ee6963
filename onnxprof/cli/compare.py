"""`onnxprof compare A B`"""

from typing import Annotated

from cyclopts import Parameter

from onnxprof.cli.console import INTERRUPTED, OVER_LIMIT_STATUS, say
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
    from onnxprof.cli.output import perform, quality_status
    from onnxprof.commands import compare as command
    from onnxprof.profiler.comparison import SpeedCheck, speed_check

    sides = [a] if b is None else [a, b]
    view, status = perform(
        lambda run: command.compare(run, sides, settings, None, most_error, allowed), output
    )
    status = quality_status(view, status)
    gate, sentence = speed_check(view.tables)
    if gate is not SpeedCheck.PASSED and status != INTERRUPTED:
        say(sentence)
        return OVER_LIMIT_STATUS if gate is SpeedCheck.TRIPPED else status
    return status
