"""`onnxprof compare A B`"""

import math
from typing import Annotated

from cyclopts import Parameter

from onnxprof.cli.console import GATE_TRIPPED, INTERRUPTED, say
from onnxprof.cli.options import OUTPUT, Measuring, Output, one, quantity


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
    measuring: Measuring = Measuring(),
    output: Output = Output(),
) -> int:
    """Say whether B is faster than A, and why."""
    allowed = quantity("--fail-above", fail_above, {"%": 0.01}, "5%")
    settings = measuring.settings()
    from onnxprof.analysis.comparison import comparison_table
    from onnxprof.cli.finishing import perform
    from onnxprof.commands import compare as command

    sides = [a] if b is None else [a, b]
    view, status = perform(lambda run: command.compare(run, sides, settings), output)
    if allowed is not None and status != INTERRUPTED:
        pairs = comparison_table(view.tables)
        overloaded = pairs["ratio"].isna() & (pairs["verdict"] == "slower")
        if (overloaded | (pairs["ratio_low"] > 1 + allowed)).any():
            say(f"B is slower than A by more than {fail_above}.")
            return GATE_TRIPPED
        if not (pairs["ratio_high"] <= 1 + allowed).all():
            least = (1 + allowed) * (pairs["ratio"] / pairs["ratio_low"]).max(skipna=False)
            when = "at all" if math.isnan(least) else f"unless B took {least:.2f} times as long"
            how = "Raise --budget" if view.recording.paired else "Compare the models themselves"
            how = "Lower --rate" if any(m.overload for m in view.recording.measurements) else how
            say(
                f"A slowdown of over {fail_above} is neither established nor ruled out. With this "
                f"noise the gate could not have tripped {when}. {how} for a sharper answer."
            )
    return status
