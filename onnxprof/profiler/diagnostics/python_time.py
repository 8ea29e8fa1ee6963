"""A program's time in its own Python functions and in imports."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from onnxprof.bench.number_format import duration, percent
from onnxprof.profiler.diagnostic import WORTHWHILE, Finding, ResultDiagnostic
from onnxprof.profiler.program.functions import outside
from onnxprof.profiler.tables import Tables
from onnxprof.results.program import STANDARD, Program, Stack
from onnxprof.results.recording import RunRecording
from onnxprof.runtime.recorder.stack_sampler import CALL, IMPORT, INTERVAL_S, NEEDED
from onnxprof.text import some

MOST_FINDINGS = 3
# A share that rests on fewer samples than this is mostly chance.
LEAST_MS = 10 * INTERVAL_S * 1e3
_Key = TypeVar("_Key", bound=Hashable)


def _ms(stacks: Iterable[Stack]) -> float:
    return sum(each.ms for each in stacks)


def _by(stacks: Iterable[Stack], key: Callable[[Stack], _Key]) -> list[tuple[_Key, list[Stack]]]:
    """The group with the most time comes first."""
    groups = defaultdict(list)
    for each in stacks:
        groups[key(each)].append(each)
    return sorted(groups.items(), key=lambda pair: -_ms(pair[1]))


def _blamed(program: Program, least_ms: float) -> Iterator[tuple[int, list[Stack]]]:
    """Charges each stack to its innermost function that has enough time and could be changed.

    Such a function is the user's own, or in a package that calls the runtime.
    """
    functions = program.functions
    calling = {functions[x].package for s in program.stacks if s.work == CALL for x in s.functions}
    changeable = {
        index
        for index, each in enumerate(functions)
        if each.package in {"", *calling} - {STANDARD}
        if each.name == "<module>" or not each.name.endswith(">")
    }
    stacks = [each for each in outside(program) if not each.work]
    while stacks := [each for each in stacks if not changeable.isdisjoint(each.functions)]:
        groups = _by(stacks, lambda s: next(x for x in reversed(s.functions) if x in changeable))
        callers = {x for index, group in groups for s in group for x in s.functions if x != index}
        # Functions that call each other have no innermost one.
        for index, group in [pair for pair in groups if pair[0] not in callers] or groups:
            changeable.remove(index)
            if _ms(group) >= least_ms:
                yield index, group
                charged = set(map(id, group))
                stacks = [each for each in stacks if id(each) not in charged]


def _hot_spot(program: Program, index: int, stacks: Sequence[Stack]) -> str:
    """Words for the line that takes most of a function's time, and for what that line calls."""

    def place(stack: Stack) -> int:
        return len(stack.functions) - 1 - stack.functions[::-1].index(index)

    def callee(stack: Stack) -> str:
        names = (program.functions[x].name for x in stack.functions[place(stack) + 1 :])
        return next((name for name in names if not name.endswith(">")), "")

    line, at_line = _by(stacks, lambda each: each.lines[place(each)])[0]
    name, inside = _by(at_line, callee)[0]
    calls = f", mostly in {name}" if name and 2 * _ms(inside) > _ms(at_line) else ""
    return f"Line {line} takes {percent(_ms(at_line) / _ms(stacks))} of that{calls}."


def _totals_ms(program: Program) -> tuple[float, float]:
    """Return the sampled time, which overlapping processes add up, and the least worth naming."""
    whole_ms = max(_ms(program.stacks), program.wall_ms)
    return whole_ms, max(WORTHWHILE * whole_ms, LEAST_MS)


def _functions(tables: Tables[RunRecording]) -> Iterator[Finding]:
    whole_ms, least_ms = _totals_ms(program := tables.recording.program)
    for index, stacks in sorted(_blamed(program, least_ms), key=lambda p: -_ms(p[1]))[
        :MOST_FINDINGS
    ]:
        function, time_ms = program.functions[index], _ms(stacks)
        yield Finding(
            time_ms * (program.wall_ms / whole_ms),
            f"Python spends {duration(time_ms)} in {function.name.rpartition('<locals>.')[2]} "
            f"({function.file}), outside the runtime. That is {percent(time_ms / whole_ms)} of the "
            f"program. {_hot_spot(program, index, stacks)}",
        )


def _imports(tables: Tables[RunRecording]) -> Iterator[Finding]:
    whole_ms, least_ms = _totals_ms(program := tables.recording.program)
    imports = [x for x in program.stacks if x.work == IMPORT and x.name not in NEEDED]
    if (time_ms := _ms(imports)) >= least_ms:
        packages = _by(imports, lambda each: each.name)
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
