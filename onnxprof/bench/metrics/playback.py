"""Saves one sound or image before and after a change, for a person to judge."""

import tempfile
import wave
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxprof.bench.metrics.audio import Audio
from onnxprof.bench.metrics.masks import MIN_SIDE, Masks
from onnxprof.bench.metrics.metric import finite_floats
from onnxprof.bench.metrics.scorer import Scored
from onnxprof.graph.model import Model

SIDES = ("before", "after")
FILE_NAMES = tuple(f"{side}.{suffix}" for suffix in ("wav", "png") for side in SIDES)
USUAL_RATE = 22_050


@dataclass(frozen=True)
class Playback:
    files: list[Path]
    sentence: str


def save_playback(scored: Scored | None, model: Model, scratch: Path) -> Playback | None:
    """Save both models' audio or image output for the sample that scored worst.

    Return None if no output is audio or an image.
    """
    if not scored:
        return None
    folder, row = Path(tempfile.mkdtemp(dir=scratch)), scored.worst
    for name in (name for name in row.expected if name in row.actual):
        metric = next((metric for metric in scored.metrics if name in metric.outputs), None)
        pair, guess = [row.expected[name], row.actual[name]], ""
        if isinstance(metric, Masks):
            masks = (metric.read(outputs, row.sample) for outputs in (row.expected, row.actual))
            pair = [mask.reshape(-1, 1, *mask.shape[-2:]) for mask in masks]
        if isinstance(metric, Audio):
            stated = model.metadata("sample_rate")
            rate = int(stated) if stated.isdigit() and int(stated) else USUAL_RATE
            guess = "" if stated == str(rate) else f", at a guessed {rate:,} Hz"
            files = _save_sounds(pair, rate, folder)
        elif not (files := _save_images(pair, folder)):
            continue
        both = " and ".join(file.name for file in files)
        return Playback(
            files, f"{both} hold {name} for the sample with the largest accuracy loss{guess}."
        )
    return None


def _save_sounds(outputs: list[Any], rate: int, folder: Path) -> list[Path]:
    sounds = [finite_floats(output.ravel()) for output in outputs]
    loudest = max(abs(sounds[0]).max(initial=0), 1e-9)
    files = [folder / f"{side}.wav" for side in SIDES]
    for file, sound in zip(files, sounds, strict=True):
        frames = (0.9 * sound / loudest).clip(-1, 1) * 32767
        with wave.open(str(file), "wb") as writer:
            writer.setparams((1, 2, rate, 0, "NONE", ""))
            writer.writeframes(frames.astype("<i2").tobytes())
    return files


def _image(array: Any) -> Any:
    """Return a batch's first image with its channels last. None unless it has 1 or 3 channels."""
    if array.ndim != 4 or not array.size or array.dtype.kind not in "biuf":
        return None
    image = array[0].transpose(1, 2, 0) if array.shape[1] in (1, 3) else array[0]
    fits = image.shape[2] in (1, 3) and min(image.shape[:2]) >= MIN_SIDE
    return finite_floats(image) if fits else None


def _save_images(outputs: list[Any], folder: Path) -> list[Path]:
    """Save two image outputs as PNG files, both scaled by the first image's range of values."""
    images = list(map(_image, outputs))
    if any(image is None for image in images):
        return []
    from matplotlib.image import imsave

    lowest, span = images[0].min(), np.ptp(images[0]) or 1
    files = [folder / f"{side}.png" for side in SIDES]
    for file, image in zip(files, images, strict=True):
        scaled = ((image - lowest) / span).clip(0, 1)
        imsave(file, scaled.repeat(3 // scaled.shape[2], 2))
    return files
