"""`onnxprof ops SUITE|MODEL|FILE.csv`"""

from typing import Annotated

from cyclopts import Group, Parameter

from onnxprof.cli.options import Measuring, Names, Output, many, one
from onnxprof.errors import InputError
from onnxprof.text import printable

OPERATORS = Group("Operators", sort_key=-1)


def ops(
    target: Annotated[
        str | None, Parameter(help="A suite, a model, or a CSV file of shapes.")
    ] = None,
    /,
    *,
    passes: Annotated[
        Names, many(OPERATORS, "forward (default), backward-data, backward-filter.", name="--pass")
    ] = None,
    dtype: Annotated[
        Names,
        many(
            OPERATORS,
            "fp32 (default), fp16, fp16-mixed, int8, int8-int32; for adding uint8, int32.",
        ),
    ] = None,
    match: Annotated[str | None, one(OPERATORS, "Only shapes whose name holds this text.")] = None,
    show_suites: Annotated[
        bool, one(OPERATORS, "List the suites, or one suite's shapes.", name="--list")
    ] = False,
    measuring: Measuring = Measuring(),
    output: Output = Output(),
) -> int:
    """Time single operators, from a suite or from your model."""
    settings = measuring.settings()
    if show_suites:
        return _list(target)
    if target is None:
        raise InputError(
            "Name a suite, a model or a CSV file. onnxprof ops --list shows the suites."
        )
    from onnxprof.cli.output import perform
    from onnxprof.commands import ops as command

    return perform(lambda run: command.ops(run, target, settings, passes, dtype, match), output)[1]


def _list(target: str | None) -> int:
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
