"""Loads the user's own function, and scores samples with it in place of a built-in metric."""

import contextlib
import functools
import runpy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxprof.bench.metrics.metric import Arrays, Example, Metric, SampleScore
from onnxprof.errors import InputError, choices

Function = Callable[[Any, Any, Any], Any]
CONTRACT = "FUNCTION(outputs, reference, sample) must return a number, and higher must be better"


class Outputs(dict[str, Any]):
    """A model's outputs by name, and also by position as `session.run` returns them."""

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int):
            return list(self.values())[key]
        raise KeyError(key)


@contextlib.contextmanager
def _users_code(what: str) -> Iterator[None]:
    """Report errors in the user's code as bad input, and keep its prints off standard output."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        raised = f"{type(error).__name__}: {error}"
        raise InputError(f"--metric {what} raised {raised}. {CONTRACT}.") from error


@functools.cache
def _globals_of(path: Path, changed_ns: int) -> dict[str, Any]:
    sys.path.insert(0, str(path.parent))
    try:
        with _users_code(path.name):
            return runpy.run_path(str(path))
    finally:
        sys.path.remove(str(path.parent))


def load_function(text: str) -> Function:
    """Return the function that `FILE.py:FUNCTION` names. The file runs again if it has changed."""
    file, _, name = text.rpartition(":")
    if not (path := Path(file).absolute()).is_file():
        raise InputError(f"--metric {file} does not exist. Check the path.")
    defined = _globals_of(path, path.stat().st_mtime_ns)
    functions: dict[str, Function] = {key: f for key, f in defined.items() if callable(f)}
    if name not in functions:
        raise InputError(f"{file} has no function {name}. {choices(name, functions)}")
    return functions[name]


@dataclass(frozen=True)
class UsersMetric(Metric):
    function: Function
    text: str

    name, counts = "function", False

    def read(self, outputs: Arrays, sample: Arrays) -> Example:
        return Example(outputs, sample)

    def match(self, answer: Example, truth: Example) -> SampleScore:
        # It gets copies, as it may change them.
        outputs, reference, sample = (
            Outputs({name: value.copy() for name, value in arrays.items()})
            for arrays in (answer.outputs, truth.outputs, truth.sample)
        )
        with _users_code(self.text):
            returned = self.function(outputs, reference, sample)
        numbers = np.asarray(returned)
        if numbers.dtype.kind not in "biuf" or not numbers.size or not np.isfinite(numbers).all():
            raise InputError(
                f"--metric {self.text} returned {str(returned)[:40]}. {CONTRACT}. It must be "
                "finite also where the outputs are the reference."
            )
        return float(numbers.mean()), 1
