"""Finds the values past which an activation no longer responds, and which need no range."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from scipy.special import erf, expit

from onnxprof.graph.graph import Graph

POINTS = 4001
# A result is flat where it moves by less than this share of its range.
FLAT = 1e-3


def _hard_sigmoid(x: Any, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return (alpha * x + beta).clip(0, 1)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Tanh": np.tanh,
    "Erf": erf,
    "Sigmoid": expit,
    "Relu": lambda x: x.clip(0),
    "Clip": lambda x, low=None, high=None: x.clip(low, high),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "Gelu": lambda x, approximate="": x * (1 + erf(x / 2**0.5)) / 2,
}


def responsive_range(
    graph: Graph, name: str, low: float, high: float, results: Collection[str]
) -> tuple[float, float]:
    """The part of the tensor's range in which the layers that read it tell values apart.

    Those are followed for as long as they apply one function to each value. A small probability
    among the model's `results` can still matter, so the range is then left whole.
    """
    grid = np.linspace(low, high, POINTS)
    known: dict[str, Any] = {name: grid}
    followed, waiting = set(), list(graph.consumers.get(name, ()))
    for node in waiting:
        constants = {
            x: graph.small_values.get(x, grid) for x in node.inputs if x and x not in known
        }
        if (
            node.op in _FUNCTIONS
            and node not in followed
            and all(x.size == 1 for x in constants.values())
        ):
            inputs = (
                known[x] if x in known else constants[x].item() if x else None for x in node.inputs
            )
            with np.errstate(all="ignore"):
                known[node.outputs[0]] = _FUNCTIONS[node.op](*inputs, **node.attributes)
            followed.add(node)
            waiting += graph.consumers.get(node.outputs[0], ())
    ends = [y for x, y in known.items() if not followed.issuperset(graph.consumers.get(x, ()))]
    if not ends or known.keys() & set(results) or not np.isfinite(ends).all():
        return low, high
    first, last = (
        min(int(np.argmax(abs(y[::way] - y[::way][0]) > FLAT * np.ptp(y))) for y in ends)
        for way in (1, -1)
    )
    return float(grid[max(first - 1, 0)]), float(grid[-max(last, 1)])
