"""Chooses the layers to leave in float, so that a lower precision is fastest within the limit."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from onnxprof.errors import NothingToFix
from onnxprof.graph.graph import Graph, tensor_bytes
from onnxprof.graph.op_types import QUANTIZING, is_heavy
from onnxprof.tuner.baseline_profile import BaselineProfile
from onnxprof.tuner.policy import POLICY

# Between a lowered layer and one in float, a tensor changes its type and, twice, its layout.
CONVERSIONS = 3
HALVINGS = 30
# What a fix appends to a layer's name for the nodes that it adds around it.
_ADDED = re.compile(r"_[A-Z][A-Za-z]+(_\d+)?$")


@dataclass(frozen=True)
class Savings:
    """In any unit of time, and for the layers in their order."""

    saved: Mapping[str, float]
    # What is lost if only one of a layer and the next is lowered.
    border: Mapping[str, float] = field(default_factory=dict)

    def of(self, lowered: Collection[str]) -> float:
        pairs = itertools.pairwise(self.saved)
        lost = sum(self.border.get(a, 0) for a, b in pairs if (a in lowered) != (b in lowered))
        return sum(self.saved[layer] for layer in lowered) - lost


def measured_savings(
    graph: Graph,
    layers: Collection[str],
    before: BaselineProfile,
    after: BaselineProfile,
    chains: bool,
) -> Savings:
    """From kernel times in float and wholly lowered. A layer is charged with what follows it."""
    owners: dict[str, str] = {}
    owner = ""
    for node in graph.nodes:
        owner = node.name if is_heavy(node.op) else owner
        owners[node.name] = owner
    saved, sizes = Counter[str](), dict[str, int]()
    for sign, diagnosis in ((1, before), (-1, after)):
        owner = next(iter(layers))
        for kernel, ms in diagnosis.times_ms:
            names = [x if x in owners else _ADDED.sub("", x) for x in kernel.layers]
            known = [name for name in names if name in owners]
            owner = owners[known[0]] if known else owner
            saved[owner] += sign * ms  # type: ignore[assignment]
            if sign > 0 and is_heavy(kernel.op_type) and kernel.outputs:
                sizes[owner] = tensor_bytes(kernel.outputs[0])
    passes = [
        (ms, max(map(tensor_bytes, (*kernel.inputs, *kernel.outputs)), default=0))
        for kernel, ms in after.times_ms
        if kernel.op_type in QUANTIZING and chains
    ]
    rate = sum(ms for ms, _ in passes) / max(sum(size for _, size in passes), 1)
    border = {layer: CONVERSIONS * rate * sizes.get(layer, 0) for layer in layers}
    return Savings({layer: saved[layer] for layer in layers}, border)


def _best_at(price: float, squares: Mapping[str, float], savings: Savings) -> set[str]:
    """The layers to lower if a unit of squared error costs this much time."""
    # The best value so far and its layers, if the last layer is in float and if it is lowered.
    ends: list[tuple[float, tuple[str, ...]]] = [(0, ()), (0, ())]
    border = 0.0
    for layer, saved in savings.saved.items():
        plain, lowered = (
            max(ends[now], (ends[not now][0] - border, ends[not now][1])) for now in (0, 1)
        )
        ends = [plain, (lowered[0] + saved - price * squares[layer], (*lowered[1], layer))]
        border = savings.border.get(layer, 0)
    return set(max(ends)[1])


def to_exclude(
    errors: Mapping[str, float], savings: Savings, error_share: float
) -> tuple[str, ...]:
    """The layers that are slower once lowered, and those that err most for the time they save.

    Only this share of the error is left. Rounding errors are nearly independent, so it is their
    squares that add up.
    """
    squares = {layer: errors.get(layer, 0) ** 2 for layer in savings.saved}
    room = error_share**2 * math.fsum(squares.values())

    def fits(layers: Collection[str]) -> bool:
        return math.fsum(squares[layer] for layer in layers) <= room

    lowered = free = _best_at(0, squares, savings)
    if not fits(free):
        lowered, (low, high) = set(), (-30.0, 60.0)
        for _ in range(HALVINGS):
            middle = (low + high) / 2
            if fits(layers := _best_at(np.exp(middle), squares, savings)):
                lowered, high = layers, middle
            else:
                low = middle
        # Layers that err alike all leave at one price, so some of them may still fit.
        for layer in sorted(
            free - lowered, key=lambda x: (squares[x] / max(savings.saved[x], 1e-9), x)
        ):
            if fits(more := lowered | {layer}) and savings.of(more) > savings.of(lowered):
                lowered = more
    if len(lowered) == len(squares):
        raise NothingToFix("no layer is faster in float")
    if savings.of(lowered) <= POLICY.least_mixture_share * savings.of(free):
        why = "within the limit" if free else "with a gain"
        raise NothingToFix(f"too few layers could be lowered {why}")
    return tuple(layer for layer in squares if layer not in lowered)
