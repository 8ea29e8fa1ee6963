"""Saves one sound or picture before and after a change, for a person to judge."""

import tempfile
import wave
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxprof.bench.metrics.audio import Audio
from onnxprof.bench.metrics.masks import LEAST_SIDE, Masks
from onnxprof.bench.metrics.scorer import Scored
from onnxprof.graph.model import Model

SIDES = ("before", "after")
FILE_NAMES = tuple(f"{side}.{suffix}" for suffix in ("wav", "png") for side in SIDES)
USUAL_RATE = 22_050
_SENTENCE = "{} and {} hold {} for the sample that lost most{}."


@dataclass(frozen=True)
class Playback:
    files: list[Path]
    sentence: str


def save_playback(scored: Scored | None, model: Model, scratch: Path) -> Playback | None:
    """None if no output is a sound or a picture."""
    if not scored:
        return None
    folder = Path(tempfile.mkdtemp(dir=scratch))
    row = scored.worst
    for name in (each for each in row.expected if each in row.actual):
        metric = next((each for each in scored.metrics if name in each.outputs), None)
        pair = [outputs[name] for outputs in (row.expected, row.actual)]
        if isinstance(metric, Audio):
            stated = model.metadata("sample_rate")
            rate = int(stated) if stated.isdigit() and int(stated) else USUAL_RATE
            files = _save_sounds(pair, rate, folder)
            guess = "" if stated == str(rate) else f", at a guessed {rate:,} Hz"
            return Playback(files, _SENTENCE.format(*(file.name for file in files), name, guess))
        if isinstance(metric, Masks):
            masks = (metric.read(outputs, row.sample) for outputs in (row.expected, row.actual))
            pair = [mask.reshape(-1, 1, *mask.shape[-2:]) for mask in masks]
        pictures = list(map(_picture, pair))
        if all(each is not None for each in pictures):
            files = _save_pictures(pictures, folder)
            return Playback(files, _SENTENCE.format(*(file.name for file in files), name, ""))
    return None


def _save_sounds(sounds: list[Any], rate: int, folder: Path) -> list[Path]:
    sounds = [np.nan_to_num(each.ravel(), posinf=0, neginf=0) for each in sounds]
    loudest = max(abs(sounds[0]).max(initial=0), 1e-9)
    files = [folder / f"{side}.wav" for side in SIDES]
    for file, sound in zip(files, sounds, strict=True):
        with wave.open(str(file), "wb") as writer:
            writer.setparams((1, 2, rate, 0, "NONE", ""))
            writer.writeframes(
                ((0.9 * sound / loudest).clip(-1, 1) * 32767).astype("<i2").tobytes()
            )
    return files


def _picture(array: Any) -> Any:
    """With its channels last. None if it has neither one channel nor three."""
    if array.ndim != 4 or not array.size or array.dtype.kind not in "biuf":
        return None
    picture = array[0].transpose(1, 2, 0) if array.shape[1] in (1, 3) else array[0]
    fits = picture.shape[2] in (1, 3) and min(picture.shape[:2]) >= LEAST_SIDE
    return np.nan_to_num(picture.astype(float), posinf=0, neginf=0) if fits else None


def _save_pictures(pictures: list[Any], folder: Path) -> list[Path]:
    """Both get the original's range, so that a change in brightness shows."""
    from matplotlib.image import imsave

    lowest, span = pictures[0].min(), np.ptp(pictures[0]) or 1
    files = [folder / f"{side}.png" for side in SIDES]
    for file, picture in zip(files, pictures, strict=True):
        scaled = ((picture - lowest) / span).clip(0, 1)
        imsave(file, scaled.repeat(3 // scaled.shape[2], 2))
    return files
