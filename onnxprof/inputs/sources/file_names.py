"""Derives a model's display name, and finds related files such as its configs or its encoder."""

import contextlib
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

# Where both have a key, the later file's value holds.
CONFIG_FILES = (
    "genai_config.json",
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
)
MAX_CONFIG_BYTES = 10_000_000
# These say nothing about which model it is.
_PLAIN = ("model", "onnx", "")
# As optimum names them. The end of a name, such as _quantized, marks one set of files.
_DECODER = re.compile(r"decoder(_with_past)?(_model)?(_merged)?", re.IGNORECASE)


def name_of(path: Path) -> str:
    """Return a model's name: its file's stem, or for model.onnx its folder or hub repository."""
    if path.stem.lower() != "model":
        return path.stem
    folders = [folder.name for folder in path.absolute().parents]
    if cached := next((name for name in folders if name.startswith("models--")), None):
        return cached.rpartition("--")[2]
    return next((name for name in folders if name.lower() not in (*_PLAIN, "..")), path.stem)


def config_files(path: Path) -> list[Path]:
    """Return the config files beside a model, and one level up if it is in an `onnx/` folder."""
    folder = path.absolute().parent
    folders = [folder.parent, folder] if folder.name == "onnx" else [folder]
    candidates = [parent / name for parent in folders for name in CONFIG_FILES]
    return [file for file in [*candidates, Path(f"{path}.json")] if file.is_file()]


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    inner = (_flat(section) for section in config.values() if isinstance(section, dict))
    return {key.lower(): value for part in [*inner, config] for key, value in part.items()}


def _read_config(file: Path) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError, RecursionError):
        if file.stat().st_size <= MAX_CONFIG_BYTES:
            # Some tools write every number with a decimal point.
            return _flat(json.loads(file.read_bytes(), parse_float=_number))
    return None


def _number(text: str) -> int | float:
    return int(number) if (number := float(text)).is_integer() else number


def read_configs(path: Path) -> dict[str, Any]:
    """Merge the settings in a model's config files, including nested ones, into one flat dict."""
    return {k: v for file in config_files(path) for k, v in (_read_config(file) or {}).items()}


def unreadable_configs(path: Path) -> list[str]:
    return [
        f"{file} is not a JSON object of up to 10 MB, so no input size was taken from it."
        for file in config_files(path)
        if _read_config(file) is None
    ]


def onnx_files(folder: Path) -> list[Path]:
    """Return a folder's .onnx files or else its subfolders', and .ort files if there are none."""
    for suffix, pattern in itertools.product((".onnx", ".ort"), ("*", "*/*")):
        files = (file for file in sorted(folder.glob(pattern)) if file.suffix.lower() == suffix)
        if models := [file for file in files if file.is_file() and not file.name.startswith(".")]:
            return models
    return []


def decoders_among(files: Sequence[str]) -> list[str]:
    """Pick the decoder files by name, preferring those with a KV cache. If none, return all."""
    for word in ("decoder.*merged", "with_past", "decoder"):
        if matching := [file for file in files if re.search(word, PurePath(file).name, re.I)]:
            plain = min(matching, key=len)
            copies = (file.startswith(plain.rpartition(".")[0]) for file in matching)
            return [plain] if all(copies) else matching
    return list(files)


def related_names(name: str) -> dict[str, list[str]]:
    """Given a decoder's file name, return candidate names for the files of its companion models.

    The keys are "encoder", "first" (the decoder for the first token) and "cached" (for later
    tokens). Each list has the likeliest name first.
    """
    if not (match := _DECODER.search(name)):
        return {}
    start, end, model = name[: match.start()], name[match.end() :], match[2] or ""
    stems = {"encoder": "encoder"}
    if not match[3]:
        stems |= {"first": "decoder"} if match[1] else {"cached": "decoder_with_past"}
    return {
        role: [start + stem + model + ending for ending in (end, ".onnx")]
        for role, stem in stems.items()
    }


def related_files(decoder: Path) -> dict[str, Path]:
    existing = {
        role: [path for name in names if (path := decoder.with_name(name)).is_file()]
        for role, names in related_names(decoder.name).items()
    }
    return {role: paths[0] for role, paths in existing.items() if paths}
