"""A program's time outside the runtime, by the Python functions in which it was sampled."""

from collections import defaultdict

import pandas as pd

from onnxprof.profiler.tables import Tables, table
from onnxprof.results import columns
from onnxprof.results.program import Function, Program, Stack
from onnxprof.results.recording import RunRecording
from onnxprof.runtime.recorder.stack_sampler import CALL, IMPORT, LOAD


def outside(program: Program) -> list[Stack]:
    return [each for each in program.stacks if each.work not in (CALL, LOAD)]


def functions_of(program: Program, stack: Stack) -> list[Function]:
    """An import stands for all that runs inside it, as a function without a file."""
    imported = [Function(f"import {stack.name}".strip(), "", 0, "")] if stack.work == IMPORT else []
    return [*(program.functions[index] for index in stack.functions), *imported]


def functions_table(tables: Tables[RunRecording]) -> pd.DataFrame:
    program = tables.recording.program
    self_ms, total_ms = defaultdict[Function, float](float), defaultdict[Function, float](float)
    for stack in outside(program):
        functions = functions_of(program, stack) or [Function("(others)", "", 0, "")]
        self_ms[functions[-1]] += stack.ms
        for each in dict.fromkeys(functions):
            total_ms[each] += stack.ms
    rows = [
        {"function": x.name, "file": x.file or None, "line": x.line or None}
        | {"self_ms": self_ms[x], "total_ms": total_ms[x]}
        for x in sorted(total_ms, key=lambda x: (-self_ms[x], -total_ms[x]))
    ]
    return table(rows, columns.FUNCTIONS)
