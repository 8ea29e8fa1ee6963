"""The arithmetic of 8 bits: a tensor's range, its channels' factors, and rounded weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxprof.passes.quantization.calibration import Seen

# The shares of a tensor's whole range among which the one with the least error is chosen.
CLIPS = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4)
# The shares of a channel's range that move from the activation into the weights.
STRENGTHS = (0.5, 0.75, 1)
# Factors that cost a pass over the tensor must divide the square of its rounding error by this.
WORTH_A_PASS = 2
# A bias is stored in 32 bits, in steps of the input's scale times the weights'.
MOST_BIAS_STEPS = 2**30


@dataclass(frozen=True)
class Range:
    """A value is its integer less `zero`, times `scale`, times its channel's factor if any."""

    scale: float
    zero: int
    factors: Any = None


@dataclass(frozen=True)
class Weights:
    """With the axes group, output channel, input channel and position in the kernel."""

    values: Any
    # The largest integer that stands for a weight.
    top: int

    def times(self, factors: Any) -> Any:
        if factors is None:
            return self.values
        return self.values * factors.reshape(len(self.values), 1, -1, 1).astype(np.float32)


def within(seen: Seen, low: float, high: float) -> Seen:
    clipped = {k: getattr(seen, k).clip(low, high) for k in ("lowest", "highest", "values")}
    return replace(seen, **clipped)


def _floored(values: Any) -> Any:
    """A channel that was quiet in a few samples may not be so in others."""
    return np.maximum(values, max(np.median(values) / 2, values.max() / 1e3, 1e-12))


def factors_for(seen: Seen, readers: Sequence[Weights], free: bool) -> Any:
    """What to divide each channel by so that rounding costs least. None if that gains too little.

    The `readers` take the factors into their weights, which are then harder to round, so the range
    is shared between the two as in SmoothQuant (Xiao and others, 2022).
    """
    low, high = np.minimum(seen.lowest.min(0), 0), np.maximum(seen.highest.max(0), 0)
    reach, power = _floored(np.maximum(high, -low)), (seen.values.astype(float) ** 2).mean(0)
    options = [np.ones_like(reach), reach]
    if readers:
        widest = _floored(np.max([abs(each.values).max((1, 3)).ravel() for each in readers], 0))
        options[1:] = (reach**strength / widest ** (1 - strength) for strength in STRENGTHS)
    energies = [(each.values**2).sum((1, 3)).ravel() for each in readers]

    def noise(factors: Any) -> float:
        step = ((high / factors).max() - (low / factors).min()) / 255
        total = 0.0 if readers else step**2 * (factors**2).sum()
        for each, energy in zip(readers, energies, strict=True):
            steps = abs(each.times(factors)).max((2, 3)) / each.top
            inputs = (power / factors**2).reshape(len(steps), -1).sum(1) * each.values.shape[3]
            both = step**2 * energy @ factors**2 + (steps**2).sum(1) @ inputs
            total += both / max(energy @ power, 1e-30)
        return float(total)

    plain, *others = map(noise, options)
    if min(others) * (1 if free else WORTH_A_PASS) >= plain:
        return None
    best = options[1 + int(np.argmin(others))]
    return (best / np.median(best)).astype(np.float32)


def least_error_range(seen: Seen, factors: Any = None, ceiling: float = np.inf) -> Range:
    """No channel's values reach past the `ceiling`, so rounding can stand in for a Clip."""
    divisors = 1 if factors is None else factors
    lowest, highest, values = (x / divisors for x in (seen.lowest, seen.highest, seen.values))
    low, high = min(float(lowest.min()), 0), max(float(highest.max()), 0)

    def error(clip: float) -> float:
        """The random positions seldom hold the extremes, so those are counted beside them."""
        usual, *extremes = (
            np.mean((x - x.clip(low * clip, high * clip)) ** 2) for x in (values, lowest, highest)
        )
        rounding = ((high - low) * clip / 255) ** 2 / 12 * np.mean(values != 0)
        return float(rounding + usual + sum(extremes) / seen.positions)

    clip = min(CLIPS, key=error)
    scale = (high - low) * clip / 255 or min(1 / 255, ceiling / 255)
    if factors is not None:
        factors = np.minimum(factors, ceiling / (255 * scale)).astype(np.float32)
    return Range(scale, round(-low * clip / scale), factors)


def rounded(weights: Any, finest: Any, bias: Any, mean: Any, step: float) -> tuple[Any, Any, Any]:
    """The integers, a scale for each output channel, and the corrected bias.

    Rounded weights shift an output's mean, which the input's `mean` tells and the bias takes back
    (Nagel and others, 2019). `finest` has the least scales, and `step` is the input's.
    """
    least = np.maximum(abs(bias) / step / MOST_BIAS_STEPS, 1e-20).reshape(weights.shape[:2])
    scales = np.maximum(finest, least).astype(np.float32)
    integers = np.round(weights / scales[..., None, None])
    errors = (integers * scales[..., None, None] - weights).sum(3)
    shift = np.einsum("goi,gi->go", errors, mean.reshape(len(weights), -1))
    return integers.astype(np.int8), scales.ravel(), (bias - shift.ravel()).astype(np.float32)
