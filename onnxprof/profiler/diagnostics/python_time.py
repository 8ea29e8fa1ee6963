"""A program's time in its own Python functions.

Finds: The three slowest functions outside the runtime, with their slowest lines. Each is reported
if it takes at least 5% of the program.
Why it is slow: A faster model does not shorten this time.
Example: A script that runs non-maximum suppression in a Python loop.
"""

from collections.abc import Iterator, Sequence

from onnxprof.bench.number_format import duration, percent
from onnxprof.profiler.diagnostic import Finding, ResultDiagnostic
from onnxprof.profiler.program.stack_totals import grouped, reporting_limits_ms, total_ms
from onnxprof.profiler.program.tables import outside
from onnxprof.profiler.tables import Tables
from onnxprof.results.program import STANDARD, Program, Stack
from onnxprof.results.recording import RunRecording
from onnxprof.runtime.recorder.stack_sampler import CALL

# More functions than this would crowd out the findings on the models.
MAX_FUNCTIONS = 3


def _blamed(program: Program, least_ms: float) -> Iterator[tuple[int, list[Stack]]]:
    """Yield each slow function's index in `program.functions`, with the stacks counted against it.

    A sampled stack counts against its innermost function that takes at least `least_ms` and that
    the user could change: one in their own code, or in a package that calls ONNX Runtime.
    """
    functions = program.functions
    calling = {functions[x].package for s in program.stacks if s.work == CALL for x in s.functions}
    changeable = {
        index
        for index, function in enumerate(functions)
        if function.package in {"", *calling} - {STANDARD}
        if function.name == "<module>" or not function.name.endswith(">")
    }
    stacks = [stack for stack in outside(program) if not stack.work]
    while stacks := [stack for stack in stacks if not changeable.isdisjoint(stack.functions)]:
        groups = grouped(
            stacks, lambda s: next(x for x in reversed(s.functions) if x in changeable)
        )
        callers = {x for index, group in groups for s in group for x in s.functions if x != index}
        # Functions that call each other have no innermost one.
        for index, group in [pair for pair in groups if pair[0] not in callers] or groups:
            changeable.remove(index)
            if total_ms(group) >= least_ms:
                yield index, group
                charged = set(map(id, group))
                stacks = [stack for stack in stacks if id(stack) not in charged]


def _hot_spot(program: Program, index: int, stacks: Sequence[Stack]) -> str:
    """Return a sentence on the slowest line of function `index`, and on what that line calls."""

    def depth(stack: Stack) -> int:
        return len(stack.functions) - 1 - stack.functions[::-1].index(index)

    def callee(stack: Stack) -> str:
        names = (program.functions[x].name for x in stack.functions[depth(stack) + 1 :])
        return next((name for name in names if not name.endswith(">")), "")

    line, at_line = grouped(stacks, lambda stack: stack.lines[depth(stack)])[0]
    name, inside = grouped(at_line, callee)[0]
    calls = f", mostly in {name}" if name and 2 * total_ms(inside) > total_ms(at_line) else ""
    return f"Line {line} takes {percent(total_ms(at_line) / total_ms(stacks))} of that{calls}."


def _functions(tables: Tables[RunRecording]) -> Iterator[Finding]:
    whole_ms, least_ms = reporting_limits_ms(program := tables.recording.program)
    slowest = sorted(_blamed(program, least_ms), key=lambda pair: -total_ms(pair[1]))
    for index, stacks in slowest[:MAX_FUNCTIONS]:
        function, time_ms = program.functions[index], total_ms(stacks)
        yield Finding(
            time_ms * (program.wall_ms / whole_ms),
            f"Python spends {duration(time_ms)} in {function.name.rpartition('<locals>.')[2]} "
            f"({function.file}), outside the runtime. That is {percent(time_ms / whole_ms)} of the "
            f"program. {_hot_spot(program, index, stacks)}",
        )


DIAGNOSTICS = [ResultDiagnostic("python_function", _functions, of_program=True)]
