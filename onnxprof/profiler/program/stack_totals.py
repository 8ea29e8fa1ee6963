"""Adds up and groups a program's sampled stacks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from onnxprof.profiler.diagnostic import WORTHWHILE
from onnxprof.results.program import Program, Stack
from onnxprof.runtime.recorder.stack_sampler import INTERVAL_S

# A share that rests on fewer samples than this is mostly chance.
MIN_MS = 10 * INTERVAL_S * 1e3

_Key = TypeVar("_Key", bound=Hashable)


def total_ms(stacks: Iterable[Stack]) -> float:
    return sum(stack.ms for stack in stacks)


def grouped(
    stacks: Iterable[Stack], key: Callable[[Stack], _Key]
) -> list[tuple[_Key, list[Stack]]]:
    """Group the stacks by a key, and put the group with the most time first."""
    groups = defaultdict(list)
    for stack in stacks:
        groups[key(stack)].append(stack)
    return sorted(groups.items(), key=lambda pair: -total_ms(pair[1]))


def reporting_limits_ms(program: Program) -> tuple[float, float]:
    """Return (the program's time summed over its processes, the threshold for reporting a time)."""
    whole_ms = max(total_ms(program.stacks), program.wall_ms)
    return whole_ms, max(WORTHWHILE * whole_ms, MIN_MS)
