"""A program's time in imports.

Finds: Imports other than numpy and the runtime, if they take at least 5% of the program. The
finding names the lines of the program that cause them, the lazy imports inside functions, and the
time that Python spends compiling modules that have no `.pyc` file.
Why it is slow: A faster model does not shorten this time, and it is paid at every start.
Example: A script that imports torch to resize images, in a container built with `--no-compile`.
"""

from collections.abc import Iterator

from onnxprof.bench.number_format import duration, percent
from onnxprof.graph.source_lines import short_path
from onnxprof.profiler.diagnostic import Finding, ResultDiagnostic
from onnxprof.profiler.program.stack_totals import grouped, reporting_limits_ms, total_ms
from onnxprof.profiler.tables import Tables
from onnxprof.results.program import STANDARD, Program, Stack
from onnxprof.results.recording import RunRecording
from onnxprof.runtime.recorder.stack_sampler import COMPILE, IMPORTING, NEEDED
from onnxprof.text import some

# Lazy imports and compiling are named from this share of the imports' time.
NOTABLE = 0.15


def _cause(program: Program, stack: Stack) -> str:
    """Return an import's package, with the innermost line of the user's code that led to it."""
    frames = zip(map(program.functions.__getitem__, stack.functions), stack.lines, strict=True)
    own = [f" at {short_path(x.file)}:{line}" for x, line in frames if not x.package]
    package = f"compiling {stack.name}" if stack.name in NEEDED else stack.name or "other modules"
    return package + "".join(own[-1:])


def _is_lazy(program: Program, stack: Stack) -> bool:
    """Return whether an import happens in a function, and not as a module's first lines run."""
    functions = (program.functions[index] for index in stack.functions)
    called = [x.name for x in functions if x.name != "<module>" and x.package != STANDARD]
    # A package can load its parts through __getattr__, even within an import statement.
    return bool(called) and not called[0].endswith("__getattr__")


def _listed(program: Program, stacks: list[Stack], least_ms: float) -> str:
    causes = grouped(stacks, lambda stack: _cause(program, stack))
    named = causes[:1] + [pair for pair in causes[1:] if total_ms(pair[1]) >= least_ms]
    return some(f"{cause} ({duration(total_ms(group))})" for cause, group in named)


def _imports(tables: Tables[RunRecording]) -> Iterator[Finding]:
    whole_ms, least_ms = reporting_limits_ms(program := tables.recording.program)
    every = [stack for stack in program.stacks if stack.work in IMPORTING]
    compiling_ms = total_ms(stack for stack in every if stack.work == COMPILE)
    # Compiling numpy can be avoided, though importing it cannot.
    imports = [x for x in every if x.name not in NEEDED or x.work == COMPILE]
    if (time_ms := total_ms(imports)) < least_ms:
        return
    sentences = [
        f"Imports take {duration(time_ms)} beyond what numpy and the runtime need, which is "
        f"{percent(time_ms / whole_ms)} of the program and is paid at every start: "
        f"{_listed(program, imports, time_ms / 20)}. Remove or replace those that are hardly used."
    ]
    if total_ms(lazy := [x for x in imports if _is_lazy(program, x)]) >= NOTABLE * time_ms:
        packages = some(name for name, _ in grouped(lazy, lambda x: x.name or "other modules"))
        sentences.append(
            f"Lazy imports inside functions ({packages}) take {duration(total_ms(lazy))} of that "
            "time, and stall the first call that needs them."
        )
    if compiling_ms >= NOTABLE * time_ms:
        sentences.append(
            f"Across all imports, {duration(compiling_ms)} is spent compiling modules without a "
            ".pyc file. If the next run shows this too, Python cannot save .pyc files here, so "
            "run python -m compileall on the environment after installing it."
        )
    yield Finding(time_ms * (program.wall_ms / whole_ms), " ".join(sentences))


DIAGNOSTICS = [ResultDiagnostic("imports", _imports, of_program=True)]
