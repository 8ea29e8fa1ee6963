"""What a model's file is called, and which files belong to it."""

import contextlib
import json
from pathlib import Path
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


def name_of(path: Path) -> str:
    """A file called model.onnx is named after its folder, or its repository in a hub's cache."""
    if path.stem.lower() != "model":
        return path.stem
    folders = [folder.name for folder in path.absolute().parents]
    if cached := next((name for name in folders if name.startswith("models--")), None):
        return cached.rpartition("--")[2]
    return next((name for name in folders if name.lower() not in (*_PLAIN, "..")), path.stem)


def config_files(path: Path) -> list[Path]:
    """Those beside the model. Hubs keep models in `onnx/`, and their configs one level up."""
    folder = path.absolute().parent
    folders = [folder.parent, folder] if folder.name == "onnx" else [folder]
    candidates = [each / name for each in folders for name in CONFIG_FILES]
    return [file for file in [*candidates, Path(f"{path}.json")] if file.is_file()]


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    inner = (_flat(each) for each in config.values() if isinstance(each, dict))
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
    """The settings in a model's config files by key, however deep they stand.

    A file that cannot be read gives none, since they only serve as guesses.
    """
    return {k: v for file in config_files(path) for k, v in (_read_config(file) or {}).items()}


def unreadable_configs(path: Path) -> list[str]:
    return [
        f"{file} is not a JSON object of up to 10 MB, so no input size was taken from it."
        for file in config_files(path)
        if _read_config(file) is None
    ]


def onnx_files(folder: Path) -> list[Path]:
    """A folder's models, or if it has none itself, those of the folders in it."""
    for pattern in ("*", "*/*"):
        files = (each for each in sorted(folder.glob(pattern)) if each.suffix.lower() == ".onnx")
        if models := [each for each in files if each.is_file() and not each.name.startswith(".")]:
            return models
    return []
