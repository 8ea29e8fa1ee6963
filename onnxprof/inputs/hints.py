"""The input sizes that a model's metadata, or the config files beside it, give away."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxprof.graph.model import Model
from onnxprof.inputs.sources.file_names import read_configs

# No guess is taken from a value outside these, such as a tokenizer's stand-in for "no limit".
SIZES = range(1, 1_000_000)
# The keys that hold each size, the most telling first.
_IMAGE = "imgsz crop_size image_size img_size input_size input_shape size".split()
_CHANNELS = "num_channels channels in_chans".split()
_ENCODER = "max_source_positions nb_max_frames".split()
_LONGEST = "max_seq_length max_position_embeddings n_positions".split()
_RATE = "sampling_rate sample_rate".split()


@dataclass(frozen=True)
class Hints:
    # Every whole number by its key, for a dimension that has the same name.
    numbers: dict[str, int] = field(default_factory=dict)
    image: tuple[int, int] | None = None
    channels: int | None = None
    # The lengths that an encoder's input or result may have.
    encoder: tuple[int, ...] = ()
    longest: int | None = None
    sample_rate: int | None = None


def hints_for(model: Model) -> Hints:
    values = read_configs(Path(model.source))
    values |= {item.key.lower(): item.value for item in model.outline.metadata_props}
    sizes = {key: parsed for key, value in values.items() if (parsed := _sizes(value))}
    numbers = {key: parsed[0] for key, parsed in sizes.items() if len(parsed) == 1}

    def first(keys: list[str]) -> int | None:
        return next((numbers[key] for key in keys if key in numbers), None)

    # What is left of [1, 3, 640, 640] or [640, 640, 3] is the height and the width.
    images = (sides for key in _IMAGE if (sides := [n for n in sizes.get(key, []) if n > 4]))
    return Hints(
        numbers,
        next(((sides[0], sides[-1]) for sides in images if len(sides) <= 2), None),
        first(_CHANNELS),
        tuple(numbers[key] for key in _ENCODER if key in numbers),
        first(_LONGEST),
        first(_RATE),
    )


def _sizes(value: Any) -> list[int]:
    """From 640, "640.0", "640x480", [640, 480] or {"height": 640, "width": 480}."""
    if isinstance(value, dict):
        value = [value[key] for key in ("height", "width") if key in value] or value.get(
            "shortest_edge"
        )
    text = re.sub(r"(?<=\d)\.0*(?!\d)|['\"]", "", str(value).lower())
    if not re.fullmatch(r"[\d\s,x×\[\]()]{1,40}", text):
        return []
    sizes = list(map(int, re.findall(r"\d+", text)))
    return sizes if all(size in SIZES for size in sizes) else []
