"""Preprocesses images into a model's input, as its config or torchvision prescribes."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from onnxprof.errors import InputError
from onnxprof.inputs import file_types
from onnxprof.inputs.array_files import reading
from onnxprof.inputs.declared import Declared
from onnxprof.inputs.sources import zoo
from onnxprof.inputs.sources.export_job import ExportJob
from onnxprof.inputs.sources.exports import call_exporter
from onnxprof.inputs.sources.file_names import config_files, read_configs
from onnxprof.inputs.sources.model_files import is_torchvision
from onnxprof.results.recording import Source
from onnxprof.results.settings import Settings
from onnxprof.text import some

CONFIG = "preprocessor_config.json"
RECORD = (
    "Record your program's own preprocessing with onnxprof run -- python app.py, or save .npz "
    "files."
)
# The settings of Hugging Face's image processors that are followed, or that change nothing.
_UNDERSTOOD = re.compile(
    r"do_(resize|center_crop|rescale|normalize|convert_\w+|reduce_labels)|size|crop_(size|pct)"
    r"|resample|rescale_factor|image_(mean|std)|\w+_(type|class)|_\w+|(data_)?format|reduce_labels"
    r"|default_to_square"
)
# The processors that scale the shorter side and do nothing that their settings leave unsaid.
_SHORTER_SIDE = re.compile(r"$|(Bit|CLIP|ConvNext|MobileNetV\d|Swin|ViT)(Image|Feature)")
# From this size on, ConvNeXt's processor squeezes an image and does not crop it.
_SQUEEZED_FROM = 384
# The settings that hold numbers, each with the setting that turns its use off.
_NUMBERS = {
    "size": "do_resize",
    "crop_pct": "do_resize",
    "crop_size": "do_center_crop",
    "rescale_factor": "do_rescale",
    "image_mean": "do_normalize",
    "image_std": "do_normalize",
}
# Pillow only reads these with a plugin, or AVIF from version 11.3 on.
_NEED_PLUGINS = (".heic", ".heif", ".jxl", ".avif")


class Preprocessing(msgspec.Struct, frozen=True):
    # The shorter side, or the height and the width.
    resize: tuple[int, ...]
    crop: tuple[int, ...]
    # One of Pillow's filters.
    resample: int
    scale: float
    mean: list[float] | float
    std: list[float] | float
    # Where these steps are stated, and the names of the model's classes, in their order.
    origin: str
    classes: list[str]
    # torchvision rounds a crop's margin to the nearest, and Hugging Face down.
    rounds: bool = False


def preprocessing_for(source: Source, settings: Settings) -> Preprocessing:
    if is_torchvision(source):
        size = next(iter(settings.size), None)
        job = ExportJob("torchvision", zoo.normalized(source.given), "", settings.weights, size)
        failure = "torchvision could not be asked how to preprocess images"
        fields = call_exporter("preprocessing", [job], lambda: failure)
        return msgspec.convert(fields, Preprocessing)
    path = Path(source.file)
    if not (files := [file for file in config_files(path) if source.given and file.name == CONFIG]):
        raise InputError(
            f"--inputs holds images, but {source.name} has no {CONFIG} beside it to say how to "
            f"preprocess them. {RECORD}"
        )
    names = read_configs(path).get("id2label")
    try:
        classes = [str(names[str(i)]) for i in range(len(names))] if names else []
        return _from_config(json.loads(files[-1].read_bytes()), classes)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"{files[-1]} describes preprocessing that onnxprof cannot apply ({error}). {RECORD}"
        ) from error


def _sides(size: Any) -> tuple[int, ...]:
    if isinstance(size, Mapping):
        keys = ["shortest_edge"] if size.get("shortest_edge") else ["height", "width"]
        if others := [key for key in size if size[key] and key not in keys]:
            raise ValueError(f"it sets {some(others)}")
        return tuple(int(size[key]) for key in keys)
    return tuple(map(int, size)) if isinstance(size, list) else (int(size),) * 2


def _check_numbers(config: dict[str, Any]) -> None:
    """Reject preprocessing settings that would make every image NaN, constant or empty."""
    for key, switch in _NUMBERS.items():
        if key not in config or not config.get(switch, True):
            continue
        value = config[key]
        given = value.values() if isinstance(value, Mapping) else np.ravel(value)
        numbers = np.array([number for number in given if number is not None], float)
        if not np.isfinite(numbers).all():
            raise ValueError(f"its {key} is {json.dumps(value)}, and must be finite")
        if key != "image_mean" and (numbers <= 0).any():
            raise ValueError(f"its {key} is {json.dumps(value)}, and must be above 0")
        if key.startswith("image_") and numbers.size not in (1, 3):
            raise ValueError(f"its {key} has {numbers.size} values, and must have 1 or 3")


def _from_config(config: dict[str, Any], classes: list[str]) -> Preprocessing:
    config = {key: value for key, value in config.items() if value is not None}
    if others := [key for key, value in config.items() if value and not _UNDERSTOOD.fullmatch(key)]:
        raise ValueError(f"it sets {some(others)}")
    _check_numbers(config)
    kind = config.get("image_processor_type") or config.get("feature_extractor_type", "")
    resize = _sides(config["size"]) if config.get("do_resize", True) else ()
    cropped = config.get("do_center_crop", "crop_size" in config)
    crop = _sides(config["crop_size"]) if cropped else ()
    # Older files give one number, which is the shorter side for the processors that crop.
    if isinstance(config.get("size"), int | float) and (crop or "crop_pct" in config):
        resize = resize if kind.startswith(("DeiT", "Beit")) else resize[:1]
    if (len(resize) == 1 or "crop_pct" in config) and not _SHORTER_SIDE.match(kind):
        raise ValueError(f"{kind} resizes in a way of its own")
    if len(resize) == 1 and "crop_pct" in config:
        crop = resize * 2
        resize = (int(resize[0] / config["crop_pct"]),) if resize[0] < _SQUEEZED_FROM else crop
    normalized = config.get("do_normalize", True)
    values = {
        "resize": resize,
        "crop": crop,
        "resample": Image.Resampling(config.get("resample", Image.Resampling.BILINEAR)).value,
        "scale": config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1,
        "mean": config["image_mean"] if normalized else 0,
        "std": config["image_std"] if normalized else 1,
    }
    return msgspec.convert(values | {"origin": CONFIG, "classes": classes}, Preprocessing)


def image_input(inputs: list[Declared]) -> Declared:
    images = [x for x in inputs if x.dtype.kind == "f" and len(x.dims or ()) == 4]
    images = [image for image in images if image.dims and 1 not in (image.dims[1], image.dims[3])]
    if len(images) != 1:
        raise InputError(
            "--inputs holds images, but the model does not have exactly one input for color "
            f"images. {RECORD}"
        )
    return images[0]


def read_image(path: Path, how: Preprocessing, declared: Declared) -> Any:
    """Read and preprocess an image as a batch of one, with channels where the input has them."""
    with reading(path, "an image that Pillow reads. Copy it again, or take it out"):
        try:
            with Image.open(path) as opened:
                if opened.mode.startswith(("I", "F")):
                    raise InputError(f"{path} has more than 8 bits a channel. {RECORD}")
                image = ImageOps.exif_transpose(opened).convert("RGB")
        except Image.DecompressionBombError as error:
            raise InputError(f"{path} is too large: {error}") from error
        except UnidentifiedImageError as error:
            if path.suffix.lower() not in _NEED_PLUGINS:
                raise
            raise InputError(
                f"{path} is in the {path.suffix[1:].upper()} format, which the installed Pillow "
                f"may not read. Convert it to PNG or JPEG. {file_types.RECORD}"
            ) from error
    size = how.resize[::-1]
    if len(size) == 1:
        size = tuple(int(size[0] * side / min(image.size)) for side in image.size)
    if size:
        image = image.resize((size[0], size[1]), how.resample)
    if how.crop:
        height, width = how.crop
        margins = (image.width - width) / 2, (image.height - height) / 2
        left, top = (round(margin) if how.rounds else int(margin // 1) for margin in margins)
        image = image.crop((left, top, left + width, top + height))
    values = (np.asarray(image) * how.scale - np.array(how.mean)) / np.array(how.std)
    dims = declared.dims or []
    last = dims[3] == 3 and dims[1] != 3
    return (values if last else values.transpose(2, 0, 1))[None].astype(declared.dtype)


def classes_of(folders: list[str], classes: list[str], asked: bool) -> dict[str, int]:
    """Map the names of image subfolders, such as "tabby", to the model's class indices.

    If some name is not a class, return {}, unless the user `asked` for labels. Then numeric names
    are taken as indices, or else one folder per class is numbered in sorted order.
    """

    def plain(name: str) -> str:
        return " ".join(re.findall(r"[^\W_]+", name.lower()))

    # A class can have several names, as in "tabby, tabby cat".
    known = {plain(x): i for i, names in enumerate(classes) for x in names.split(",")}
    known |= {plain(names): index for index, names in enumerate(classes)}
    if not (unknown := [name for name in folders if plain(name) not in known]):
        # ImageNet has a Cardigan, which is a dog, and a cardigan.
        return {x: classes.index(x) if x in classes else known[plain(x)] for x in folders}
    if not asked:
        return {}
    if all(name.isdecimal() and (not classes or int(name) < len(classes)) for name in folders):
        return {name: int(name) for name in folders}
    if "" not in folders and len(folders) == len(classes):
        # That is how torchvision's ImageFolder numbers them for training.
        return {name: index for index, name in enumerate(sorted(folders))}
    which = f"{unknown[0]} is none of the model's classes" if all(unknown) else "some are in none"
    raise InputError(
        f"The labels of images come from their subfolders, and {which}. Name each subfolder "
        f"after its class{f' ({some(classes)})' * bool(classes)} or that class's number."
    )
