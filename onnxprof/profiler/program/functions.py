"""Attributes a program's time outside the runtime to the Python functions that were sampled."""

from collections import defaultdict

import pandas as pd

from onnxprof.profiler.tables import Tables, table
from onnxprof.results import columns
from onnxprof.results.program import Function, Program, Stack
from onnxprof.results.recording import RunRecording
from onnxprof.runtime.recorder.stack_sampler import CALL, IMPORT, LOAD


def outside(program: Program) -> list[Stack]:
    """Return the sampled stacks in which the program was not loading or calling a model."""
    return [stack for stack in program.stacks if stack.work not in (CALL, LOAD)]


def functions_of(program: Program, stack: Stack) -> list[Function]:
    """Return a stack's functions, outermost first. A whole import counts as one function."""
    imported = [Function(f"import {stack.name}".strip(), "", 0, "")] if stack.work == IMPORT else []
    return [*(program.functions[index] for index in stack.functions), *imported]


def functions_table(tables: Tables[RunRecording]) -> pd.DataFrame:
    program = tables.recording.program
    self_ms, total_ms = defaultdict[Function, float](float), defaultdict[Function, float](float)
    for stack in outside(program):
        functions = functions_of(program, stack) or [Function("(others)", "", 0, "")]
        self_ms[functions[-1]] += stack.ms
        for function in dict.fromkeys(functions):
            total_ms[function] += stack.ms
    rows = [
        {"function": function.name, "file": function.file or None, "line": function.line or None}
        | {"self_ms": self_ms[function], "total_ms": total_ms[function]}
        for function in sorted(total_ms, key=lambda key: (-self_ms[key], -total_ms[key]))
    ]
    return table(rows, columns.FUNCTIONS)
