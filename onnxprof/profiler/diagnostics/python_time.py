"""A program's time in its own Python functions and in imports.

Finds: `python_function` reports the three slowest functions outside the runtime, with their slowest
lines. `imports` reports imports other than numpy and the runtime. Each is reported if it takes at
least 5% of the program.
Why it is slow: A faster model does not shorten this time.
Example: A script that imports torch to resize images, or runs non-maximum suppression in a loop.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from onnxprof.bench.number_format import duration, percent
from onnxprof.profiler.diagnostic import WORTHWHILE, Finding, ResultDiagnostic
from onnxprof.profiler.program.tables import outside
from onnxprof.profiler.tables import Tables
from onnxprof.results.program import STANDARD, Program, Stack
from onnxprof.results.recording import RunRecording
from onnxprof.runtime.recorder.stack_sampler import CALL, IMPORT, INTERVAL_S, NEEDED
from onnxprof.text import some

# More functions than this would crowd out the findings on the models.
MOST_FUNCTIONS = 3
# A share that rests on fewer samples than this is mostly chance.
LEAST_MS = 10 * INTERVAL_S * 1e3
_Key = TypeVar("_Key", bound=Hashable)


def _ms(stacks: Iterable[Stack]) -> float:
    return sum(stack.ms for stack in stacks)


def _by(stacks: Iterable[Stack], key: Callable[[Stack], _Key]) -> list[tuple[_Key, list[Stack]]]:
    """Group the stacks by a key, and put the group with the most time first."""
    groups = defaultdict(list)
    for stack in stacks:
        groups[key(stack)].append(stack)
    return sorted(groups.items(), key=lambda pair: -_ms(pair[1]))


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
        groups = _by(stacks, lambda s: next(x for x in reversed(s.functions) if x in changeable))
        callers = {x for index, group in groups for s in group for x in s.functions if x != index}
        # Functions that call each other have no innermost one.
        for index, group in [pair for pair in groups if pair[0] not in callers] or groups:
            changeable.remove(index)
            if _ms(group) >= least_ms:
                yield index, group
                charged = set(map(id, group))
                stacks = [stack for stack in stacks if id(stack) not in charged]


def _hot_spot(program: Program, index: int, stacks: Sequence[Stack]) -> str:
    """Return a sentence on the slowest line of function `index`, and on what that line calls."""

    def place(stack: Stack) -> int:
        return len(stack.functions) - 1 - stack.functions[::-1].index(index)

    def callee(stack: Stack) -> str:
        names = (program.functions[x].name for x in stack.functions[place(stack) + 1 :])
        return next((name for name in names if not name.endswith(">")), "")

    line, at_line = _by(stacks, lambda stack: stack.lines[place(stack)])[0]
    name, inside = _by(at_line, callee)[0]
    calls = f", mostly in {name}" if name and 2 * _ms(inside) > _ms(at_line) else ""
    return f"Line {line} takes {percent(_ms(at_line) / _ms(stacks))} of that{calls}."


def _totals_ms(program: Program) -> tuple[float, float]:
    """Return (the program's time summed over its processes, the threshold for reporting a time)."""
    whole_ms = max(_ms(program.stacks), program.wall_ms)
    return whole_ms, max(WORTHWHILE * whole_ms, LEAST_MS)


def _functions(tables: Tables[RunRecording]) -> Iterator[Finding]:
    whole_ms, least_ms = _totals_ms(program := tables.recording.program)
    slowest = sorted(_blamed(program, least_ms), key=lambda pair: -_ms(pair[1]))
    for index, stacks in slowest[:MOST_FUNCTIONS]:
        function, time_ms = program.functions[index], _ms(stacks)
        yield Finding(
            time_ms * (program.wall_ms / whole_ms),
            f"Python spends {duration(time_ms)} in {function.name.rpartition('<locals>.')[2]} "
            f"({function.file}), outside the runtime. That is {percent(time_ms / whole_ms)} of the "
            f"program. {_hot_spot(program, index, stacks)}",
        )


def _imports(tables: Tables[RunRecording]) -> Iterator[Finding]:
    whole_ms, least_ms = _totals_ms(program := tables.recording.program)
    imports = [s for s in program.stacks if s.work == IMPORT and s.name not in NEEDED]
    if (time_ms := _ms(imports)) >= least_ms:
        packages = _by(imports, lambda stack: stack.name)
        listed = some(f"{name} {duration(_ms(stacks))}" for name, stacks in packages if name)
        yield Finding(
            time_ms * (program.wall_ms / whole_ms),
            f"Imports beyond numpy and the runtime take {duration(time_ms)}, which is "
            f"{percent(time_ms / whole_ms)} of the program: {listed}. That is paid once for each "
            "start, however much work follows.",
        )


DIAGNOSTICS = [
    ResultDiagnostic("python_function", _functions, of_program=True),
    ResultDiagnostic("imports", _imports, of_program=True),
]
