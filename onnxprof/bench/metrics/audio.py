"""The metric for sound: the distance between two spectrograms, once their timing is aligned."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxprof.bench.metrics.metric import Arrays, Example, Match, Metric, is_float
from onnxprof.text import named

WINDOW, HOP, BANDS = 512, 128, 40
# What is this much quieter than the loudest band counts as silence.
FLOOR_DB = 60
# Longer sounds are read with a longer hop, since aligning takes the square of their frames.
MOST_FRAMES = 1500
LEAST_SAMPLES = 2000
# In sound, over this share of neighbouring values have the same sign. In scores, half do.
SMOOTH = 0.6


def spectrogram(wave: Any, hop: int) -> Any:
    """In dB, with a row for each frame. Its bands widen with frequency, as hearing's do."""
    wave = np.pad(wave, (0, max(WINDOW - len(wave), 0)))
    power = abs(np.fft.rfft(sliding_window_view(wave, WINDOW)[::hop] * np.hanning(WINDOW))) ** 2
    edges = np.unique((np.geomspace(16, WINDOW // 2 + 16, BANDS + 1)[:-1] - 15).astype(int))
    return 10 * np.log10(np.add.reduceat(power, edges, 1) + 1e-20)


def warped_distance(actual: Any, expected: Any) -> float:
    """The mean square along the best path on which `actual` is at most twice as fast."""
    totals = np.full(len(actual), np.inf)
    totals[0] = 0
    squares = (actual**2).sum(1)
    for frame in expected:
        padded = np.append([np.inf, np.inf], totals)
        totals = np.minimum(np.minimum(totals, padded[1:-1]), padded[:-2])
        totals += squares - 2 * actual @ frame + frame @ frame
    return float(max(totals[-1], 0) / expected.size)


@dataclass(frozen=True)
class Audio(Metric):
    """The share of the spectrogram's variance that is kept, times that of the length."""

    name = "audio"
    counts = False

    @classmethod
    def of(cls, output: str, examples: Sequence[Example], asked: bool) -> Self | None:
        wave = max((each.outputs[output] for each in examples), key=np.size)
        if not is_float(wave) or wave.size < WINDOW or max(wave.shape) < wave.size / 2:
            return None
        if asked or named(output, "audio|wave?(form)?s?|speech"):
            return cls((output,))
        values = np.nan_to_num(wave.ravel().astype(float))
        smooth = np.mean(values[1:] * values[:-1] >= 0) > SMOOTH
        centred = abs(values.mean()) < 0.1 * values.std() and np.mean(values < 0) > 0.2
        return cls((output,)) if wave.size >= LEAST_SAMPLES and smooth and centred else None

    def read(self, outputs: Arrays, sample: Arrays) -> Any:
        return np.nan_to_num(outputs[self.outputs[0]].ravel().astype(float), posinf=0, neginf=0)

    def match(self, answer: Any, truth: Any) -> Match:
        shorter, longer = sorted((len(answer), len(truth)))
        if 2 * shorter <= longer:
            return float(not longer), 1
        hop = max(HOP, longer // MOST_FRAMES)
        actual, expected = spectrogram(answer, hop), spectrogram(truth, hop)
        actual, expected = (x.clip(expected.max() - FLOOR_DB) for x in (actual, expected))
        if shorter == longer:
            distance = float(np.mean((actual - expected) ** 2))
        else:
            distance = warped_distance(actual, expected)
        return max(1 - distance / max(expected.var(), 1e-9), 0) * shorter / longer, 1
