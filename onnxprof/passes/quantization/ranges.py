"""Chooses 8-bit quantization ranges and per-channel scaling factors, and rounds weights to int8."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxprof.graph.graph import Graph
from onnxprof.passes.quantization.calibration import TensorStats

# The shares of a tensor's whole range among which the one with the least error is chosen.
CLIPS = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4)
# The shares of a channel's range that move from the activation into the weights.
STRENGTHS = (0.5, 0.75, 1)
# Factors that cost an extra Mul of the tensor must divide the square of its rounding error by this.
EXTRA_MUL_GAIN = 2
# A bias is stored in 32 bits, in steps of the input's scale times the weights'.
MAX_BIAS_STEPS = 2**30
# An activation is evaluated at this many points, to find where it stops responding.
POINTS = 4001
# A result is flat where it moves by less than this share of its range.
FLAT = 1e-3
# Importing scipy's erf would add 0.2 s to the start of every pass.
erf = np.vectorize(math.erf)


@dataclass(frozen=True)
class Range:
    """A tensor's quantization parameters: value = (integer - zero) * scale * factors[channel].

    Without `factors`, every channel's factor is 1.
    """

    scale: float
    zero: int
    factors: Any = None


@dataclass(frozen=True)
class Weights:
    """A layer's weights, with the axes group, output channel, input channel and kernel position."""

    values: Any
    # The largest integer that stands for a weight.
    top: int

    def times(self, factors: Any) -> Any:
        """Return the weights with each input channel multiplied by its factor, if there are any."""
        if factors is None:
            return self.values
        return self.values * factors.reshape(len(self.values), 1, -1, 1).astype(np.float32)


def within(seen: TensorStats, low: float, high: float) -> TensorStats:
    """Return a tensor's statistics as they would be if it were clipped to this range."""
    clipped = {k: getattr(seen, k).clip(low, high) for k in ("lowest", "highest", "values")}
    return replace(seen, **clipped)


def _floored(values: Any) -> Any:
    """Raise each channel's magnitude to a minimum that depends on the other channels.

    A channel that is small in the calibration samples may be larger on other data.
    """
    return np.maximum(values, max(np.median(values) / 2, values.max() / 1e3, 1e-12))


def factors_for(seen: TensorStats, readers: Sequence[Weights], free: bool) -> Any:
    """Return the divisor for each channel that minimizes quantization error, or None for no gain.

    The divisors are multiplied into the weights of `readers`, the layers that read the tensor. That
    adds error to the weights, so the two errors are balanced as in SmoothQuant (Xiao and others,
    2022).
    """
    low, high = np.minimum(seen.lowest.min(0), 0), np.maximum(seen.highest.max(0), 0)
    magnitudes, power = _floored(np.maximum(high, -low)), (seen.values.astype(float) ** 2).mean(0)
    options = [np.ones_like(magnitudes), magnitudes]
    if readers:
        widest = _floored(np.max([abs(reader.values).max((1, 3)).ravel() for reader in readers], 0))
        options[1:] = (magnitudes**strength / widest ** (1 - strength) for strength in STRENGTHS)
    energies = [(reader.values**2).sum((1, 3)).ravel() for reader in readers]

    def noise(factors: Any) -> float:
        step = ((high / factors).max() - (low / factors).min()) / 255
        total = 0.0 if readers else step**2 * (factors**2).sum()
        for reader, energy in zip(readers, energies, strict=True):
            steps = abs(reader.times(factors)).max((2, 3)) / reader.top
            inputs = (power / factors**2).reshape(len(steps), -1).sum(1) * reader.values.shape[3]
            both = step**2 * energy @ factors**2 + (steps**2).sum(1) @ inputs
            total += both / max(energy @ power, 1e-30)
        return float(total)

    plain, *others = map(noise, options)
    if min(others) * (1 if free else EXTRA_MUL_GAIN) >= plain:
        return None
    best = options[1 + int(np.argmin(others))]
    return (best / np.median(best)).astype(np.float32)


def least_error_range(seen: TensorStats, factors: Any = None, limit: float = np.inf) -> Range:
    """Choose the 8-bit range that minimizes a tensor's clipping and rounding error.

    The range ends at or below `limit`, so quantizing can replace a Clip with that upper bound.
    """
    divisors = 1 if factors is None else factors
    lowest, highest, values = (x / divisors for x in (seen.lowest, seen.highest, seen.values))
    low, high = min(float(lowest.min()), 0), max(float(highest.max()), 0)

    def error(clip: float) -> float:
        """Estimate the mean squared error if the range is shrunk by the factor `clip`.

        The sampled values seldom include the extremes, so those are counted separately.
        """
        usual, *extremes = (
            np.mean((x - x.clip(low * clip, high * clip)) ** 2) for x in (values, lowest, highest)
        )
        rounding = ((high - low) * clip / 255) ** 2 / 12 * np.mean(values != 0)
        return float(rounding + usual + sum(extremes) / seen.positions)

    clip = min(CLIPS, key=error)
    scale = (high - low) * clip / 255 or min(1 / 255, limit / 255)
    if factors is not None:
        factors = np.minimum(factors, limit / (255 * scale)).astype(np.float32)
    return Range(scale, round(-low * clip / scale), factors)


def rounded(weights: Any, finest: Any, bias: Any, mean: Any, step: float) -> tuple[Any, Any, Any]:
    """Round weights to int8, and return them with each output channel's scale and a new bias.

    The new bias cancels the shift that rounding causes in the mean output (Nagel and others, 2019).
    `mean` and `step` are the input's mean and scale, and `finest` holds the smallest allowed
    scales.
    """
    least = np.maximum(abs(bias) / step / MAX_BIAS_STEPS, 1e-20).reshape(weights.shape[:2])
    scales = np.maximum(finest, least).astype(np.float32)
    integers = np.round(weights / scales[..., None, None])
    errors = (integers * scales[..., None, None] - weights).sum(3)
    shift = np.einsum("goi,gi->go", errors, mean.reshape(len(weights), -1))
    return integers.astype(np.int8), scales.ravel(), (bias - shift.ravel()).astype(np.float32)


def _hard_sigmoid(x: Any, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return (alpha * x + beta).clip(0, 1)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Tanh": np.tanh,
    "Erf": erf,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Relu": lambda x: x.clip(0),
    "Clip": lambda x, low=None, high=None: x.clip(low, high),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "Gelu": lambda x, approximate="": x * (1 + erf(x / 2**0.5)) / 2,
}


def responsive_range(
    graph: Graph, name: str, low: float, high: float, results: Collection[str]
) -> tuple[float, float]:
    """Narrow a tensor's range to where the activations that follow it are not saturated.

    For example, a Relu gives the same result for all values below 0. Only elementwise layers are
    considered. If they compute one of the model's `results`, the range is not narrowed, since even
    a tiny probability can matter there.
    """
    grid = np.linspace(low, high, POINTS)
    known: dict[str, Any] = {name: grid}
    followed, waiting = set(), list(graph.consumers.get(name, ()))
    for node in waiting:
        others = {x: graph.small_values.get(x, grid) for x in node.inputs if x and x not in known}
        scalars = {x: value.item() for x, value in others.items() if value.size == 1}
        if node.op in _FUNCTIONS and node not in followed and len(scalars) == len(others):
            inputs = (known.get(x, scalars.get(x)) for x in node.inputs)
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
