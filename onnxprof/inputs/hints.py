"""Reads input sizes from a model's metadata, and from the config files beside the model."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from onnxprof.graph.model import Model
from onnxprof.inputs.dimensions import Role
from onnxprof.inputs.sources.file_names import read_configs
from onnxprof.inputs.workload import Guess
from onnxprof.text import named

# No guess is taken from a value outside these, such as a tokenizer's stand-in for "no limit".
SIZES = range(1, 1_000_000)
# The keys that hold each size, the most telling first.
_IMAGE = "imgsz crop_size image_size img_size input_size input_shape size".split()
_CHANNELS = "num_channels channels in_chans".split()
_ENCODER = "max_source_positions nb_max_frames".split()
_LONGEST = "max_seq_length max_position_embeddings n_positions".split()
_RATE = "sampling_rate sample_rate".split()


def stated_guesses(model: Model, roles: Mapping[str, Role]) -> list[Guess]:
    """Return candidate input sizes from the model's metadata and config files, likeliest first.

    `roles` maps each dynamic axis's label to its role, such as "height" to "image".
    """
    values = read_configs(model.source)
    values |= {entry.key.lower(): entry.value for entry in model.outline.metadata_props}
    sizes = {key: parsed for key, value in values.items() if (parsed := _sizes(value))}
    numbers = {key: parsed[0] for key, parsed in sizes.items() if len(parsed) == 1}

    def first(keys: list[str], default: int) -> int:
        return next((numbers[key] for key in keys if key in numbers), default)

    image = stated_image(values)
    stated = {name: size for name, size in numbers.items() if name in roles}
    for label, role in roles.items():
        if role == "image" and image:
            stated[label] = image[-1 if named(label, "width|w") else 0]
        elif role == "channels" and (channels := first(_CHANNELS, 0)):
            stated[label] = channels
    guess = Guess(
        sequence=min(Guess.sequence, first(_LONGEST, Guess.sequence)),
        size_value=image[0] if image else Guess.size_value,
        sample_rate=first(_RATE, Guess.sample_rate),
    )
    # A config may give the length of an encoder's input or of its result, so each is tried.
    encoders = [label for label in roles if named(label, "encoder")]
    lengths = [dict.fromkeys(encoders, numbers[key]) for key in _ENCODER if key in numbers]
    return [replace(guess, stated=tuple((stated | length).items())) for length in [*lengths, {}]]


def stated_image(values: Mapping[str, Any]) -> list[int]:
    """Return the side, or the height and the width, that a model's settings give its images."""
    # What is left of [1, 3, 640, 640] or [640, 640, 3] is the height and the width.
    images = ([size for size in _sizes(values.get(key)) if size > 4] for key in _IMAGE)
    return next((sides for sides in images if len(sides) in (1, 2)), [])


def _sizes(value: Any) -> list[int]:
    """Parse sizes such as 640, "640.0", "640x480", [640, 480] or {"height": 64, "width": 48}."""
    if isinstance(value, dict):
        sides = [value[key] for key in ("height", "width") if key in value]
        value = sides or value.get("shortest_edge")
    text = re.sub(r"(?<=\d)\.0*(?!\d)|['\"]", "", str(value).lower())
    if not re.fullmatch(r"[\d\s,x×\[\]()]{1,40}", text):
        return []
    sizes = list(map(int, re.findall(r"\d+", text)))
    return sizes if all(size in SIZES for size in sizes) else []
