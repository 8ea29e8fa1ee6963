"""Tells torchvision's model names from paths, and hashes model files."""

import hashlib
import re
from pathlib import Path


def is_model_name(text: str) -> bool:
    """Return whether the text can only be a torchvision name, as opposed to a path."""
    return bool(re.fullmatch(r"[\w-]+", text)) and not Path(text).is_file()


def normalized(name: str) -> str:
    """Return a model's name as torchvision spells it."""
    return name.lower().replace("-", "_")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
