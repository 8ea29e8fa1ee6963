"""Chooses the layers to leave in float, for the fastest quantized model within the error limit."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from onnxprof.errors import NothingToFix
from onnxprof.graph.graph import Graph, tensor_bytes
from onnxprof.graph.op_types import QUANTIZING, is_heavy
from onnxprof.results.tune import Trial, TuneRequest
from onnxprof.tuner.baseline_profile import BaselineProfile
from onnxprof.tuner.policy import POLICY

# Between a quantized layer and one in float, a tensor changes its type and, twice, its layout.
CONVERSIONS = 3
# A cast, and a layer too quick to be timed, each count as this share of a mean layer.
MIN_SHARE = 0.2
# A layer's error is capped at this. By itself, it ruins the outputs, as an overflow does.
MAX_LAYER_ERROR = 1.0
# The steps of the binary search for the price of an error.
HALVINGS = 30
# What a fix appends to a layer's name for the nodes that it adds around it.
_ADDED = re.compile(r"_[A-Z][A-Za-z]+(_\d+)?$")


@dataclass(frozen=True)
class Savings:
    """The time that quantizing each layer saves, in any unit, with the layers in graph order."""

    saved: Mapping[str, float]
    # What is lost if only one of a layer and the next is quantized.
    border: Mapping[str, float] = field(default_factory=dict)

    def of(self, quantized: Collection[str]) -> float:
        pairs = itertools.pairwise(self.saved)
        lost = sum(self.border.get(a, 0) for a, b in pairs if (a in quantized) != (b in quantized))
        return sum(self.saved[layer] for layer in quantized) - lost


def measured_savings(
    graph: Graph,
    layers: Collection[str],
    before: BaselineProfile,
    after: BaselineProfile,
    chains: bool,
) -> Savings:
    """Return the ms that quantizing saves in each layer, from profiles before and after.

    The time of a cheap kernel, such as an activation, counts towards the heavy layer before it.
    """
    owners: dict[str, str] = {}
    owner = ""
    for node in graph.nodes:
        owner = node.name if is_heavy(node.op) else owner
        owners[node.name] = owner
    saved, sizes = Counter[str](), dict[str, int]()
    for sign, profile in ((1, before), (-1, after)):
        owner = next(iter(layers))
        for kernel, ms in profile.times_ms:
            names = [name if name in owners else _ADDED.sub("", name) for name in kernel.layers]
            known = [name for name in names if name in owners]
            owner = owners[known[0]] if known else owner
            saved[owner] += sign * ms  # type: ignore[assignment]
            if sign > 0 and is_heavy(kernel.op_type) and kernel.outputs:
                sizes[owner] = tensor_bytes(kernel.outputs[0])
    conversions = [
        (ms, max(map(tensor_bytes, (*kernel.inputs, *kernel.outputs)), default=0))
        for kernel, ms in after.times_ms
        if kernel.op_type in QUANTIZING and chains
    ]
    rate = sum(ms for ms, _ in conversions) / max(sum(size for _, size in conversions), 1)
    border = {layer: CONVERSIONS * rate * sizes.get(layer, 0) for layer in layers}
    return Savings({layer: saved[layer] for layer in layers}, border)


def fp16_savings(shares: Mapping[str, float]) -> Savings:
    """Estimate what fp16 saves in each layer from its share of the time. No layer is slower."""
    least = MIN_SHARE / len(shares)
    saved = {layer: max(share, least) for layer, share in shares.items()}
    return Savings(saved, border=dict.fromkeys(shares, least))


def _best_at(price: float, squares: Mapping[str, float], savings: Savings) -> set[str]:
    """Return the layers to quantize that maximize: time saved - `price` * sum of squared errors."""
    # The best value so far and its layers, if the last layer is in float and if it is quantized.
    ends: list[tuple[float, tuple[str, ...]]] = [(0, ()), (0, ())]
    border = 0.0
    for layer, saved in savings.saved.items():
        plain, quantized = (
            max(ends[now], (ends[not now][0] - border, ends[not now][1])) for now in (0, 1)
        )
        ends = [plain, (quantized[0] + saved - price * squares[layer], (*quantized[1], layer))]
        border = savings.border.get(layer, 0)
    return set(max(ends)[1])


def to_exclude(
    errors: Mapping[str, float], savings: Savings, error_share: float
) -> tuple[str, ...]:
    """Return the layers to leave in float, to cut quantization error to `error_share` of its total.

    They are the layers that are slower once quantized, and those that add the most error for the
    time they save. The layers' errors are nearly independent, so their squares are summed.
    """
    squares = {layer: errors.get(layer, 0) ** 2 for layer in savings.saved}
    room = error_share**2 * min(math.fsum(squares.values()), MAX_LAYER_ERROR)

    def fits(layers: Collection[str]) -> bool:
        own = [squares[layer] for layer in layers]
        return math.fsum(own) <= room and max(own, default=0) < MAX_LAYER_ERROR

    quantized = free = _best_at(0, squares, savings)
    if not fits(free):
        quantized, (low, high) = set(), (-30.0, 60.0)
        for _ in range(HALVINGS):
            middle = (low + high) / 2
            if fits(layers := _best_at(math.exp(middle), squares, savings)):
                quantized, high = layers, middle
            else:
                low = middle
        # Layers with equal errors all drop out at the same price, so some of them may still fit.
        prices = {layer: squares[layer] / max(savings.saved[layer], 1e-9) for layer in free}
        for layer in sorted(free - quantized, key=lambda layer: (prices[layer], layer)):
            if fits(more := quantized | {layer}) and savings.of(more) > savings.of(quantized):
                quantized = more
    if len(quantized) == len(squares):
        raise NothingToFix("no layer is faster in float")
    if savings.of(quantized) <= POLICY.least_mixed_share * savings.of(free):
        why = "within the limit" if free else "with a gain"
        raise NothingToFix(f"too few layers could be quantized {why}")
    return tuple(layer for layer in squares if layer not in quantized)


def next_error_share(miss: Trial, request: TuneRequest) -> float:
    """Choose the error target for the next mixed-precision model, after `miss` was too inaccurate.

    The target is a fraction of the fully quantized model's error, or 0 if no retry would help.
    """
    factors = []
    if request.max_error is not None and (miss.output_error or 0) > request.max_error:
        # The layers' own errors only rank them. Each attempt's error corrects their scale.
        error = min(miss.output_error or 1, MAX_LAYER_ERROR)
        factors.append(POLICY.mixed_margin * request.max_error / error)
    drop = miss.score.likely_drop if miss.score else 0
    if miss.drop_bound is not None and not miss.refuted:
        # There were too few samples to validate it, and there would be for any other attempt.
        return 0
    if miss.refuted:
        factors.append(POLICY.mixed_steps[1])
        drop = max(drop, miss.drop_bound or 0)
    if request.max_drop is not None and drop > request.max_drop:
        factor = (POLICY.mixed_margin * request.max_drop / drop) ** (1 / POLICY.loss_power)
        # A count from few samples is mostly chance, so a prediction is the better guide.
        if miss.score and miss.score.predicted:
            factor = POLICY.mixed_margin * request.max_drop / miss.score.predicted
        factors.append(min(max(factor, POLICY.mixed_steps[0]), POLICY.mixed_steps[1]))
    return miss.change.error_share * min(factors, default=0)
