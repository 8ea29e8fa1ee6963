"""Scores how similar two models' audio outputs are, by comparing time-aligned spectrograms.

The score is the R² between the spectrograms, times the shorter sound's length over the longer's.
For example, a tone with another phase scores nearly 1, and one that lasts 3% longer about 0.97.
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxprof.bench.metrics.metric import (
    Arrays,
    Example,
    Metric,
    SampleScore,
    finite_floats,
    is_float,
)
from onnxprof.text import named

WINDOW, HOP, BANDS = 512, 128, 40
# A band that is this much quieter than the loudest one counts as silence.
FLOOR_DB = 60
# Longer sounds are read with a longer hop, since alignment is quadratic in the number of frames.
MAX_FRAMES = 1500
MIN_SAMPLES = 2000
# In audio, over this share of neighboring values have the same sign. In logits, half do.
SMOOTH = 0.6


def spectrogram(wave: Any, hop: int) -> Any:
    """Return a sound's power in dB, by frame and by band. The bands widen with frequency."""
    wave = np.pad(wave, (0, max(WINDOW - len(wave), 0)))
    power = abs(np.fft.rfft(sliding_window_view(wave, WINDOW)[::hop] * np.hanning(WINDOW))) ** 2
    edges = np.unique((np.geomspace(16, WINDOW // 2 + 16, BANDS + 1)[:-1] - 15).astype(int))
    return 10 * np.log10(np.add.reduceat(power, edges, 1) + 1e-20)


def warped_distance(actual: Any, expected: Any) -> float:
    """Return two spectrograms' mean squared difference, once aligned by dynamic time warping.

    The alignment advances through `actual` at most twice as fast as through `expected`.
    """
    totals = np.full(len(actual), np.inf)
    totals[0] = 0
    squares = (actual**2).sum(1)
    for frame in expected:
        padded = np.append([np.inf, np.inf], totals)
        totals = np.minimum(np.minimum(totals, padded[1:-1]), padded[:-2])
        totals += squares - 2 * actual @ frame + frame @ frame
    return float(max(totals[-1], 0) / expected.size)


class Audio(Metric):
    name, description, rank = "audio", "the explained variance of the spectrogram", 2
    counts = False

    @classmethod
    def detect(cls, output: str, examples: Sequence[Example], asked: bool) -> Self | None:
        wave = max((example.outputs[output] for example in examples), key=np.size)
        if not is_float(wave) or wave.size < WINDOW or max(wave.shape) < wave.size / 2:
            return None
        if asked or named(output, "audio|wave?(form)?s?|speech"):
            return cls((output,))
        values = np.nan_to_num(wave.ravel().astype(float))
        smooth = np.mean(values[1:] * values[:-1] >= 0) > SMOOTH
        centered = abs(values.mean()) < 0.1 * values.std() and np.mean(values < 0) > 0.2
        return cls((output,)) if wave.size >= MIN_SAMPLES and smooth and centered else None

    def read(self, outputs: Arrays, sample: Arrays) -> Any:
        return finite_floats(outputs[self.output].ravel())

    def match(self, answer: Any, truth: Any) -> SampleScore:
        shorter, longer = sorted((len(answer), len(truth)))
        if 2 * shorter <= longer:
            return float(not longer), 1
        hop = max(HOP, longer // MAX_FRAMES)
        actual, expected = spectrogram(answer, hop), spectrogram(truth, hop)
        silence_db = expected.max() - FLOOR_DB
        actual, expected = actual.clip(silence_db), expected.clip(silence_db)
        if shorter == longer:
            distance = float(np.mean((actual - expected) ** 2))
        else:
            distance = warped_distance(actual, expected)
        return max(1 - distance / max(expected.var(), 1e-9), 0) * shorter / longer, 1
