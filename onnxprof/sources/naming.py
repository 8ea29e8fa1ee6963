"""What a model's file is called, and which files belong to it."""

from pathlib import Path

# Where both have a key, the later file's value holds.
CONFIG_FILES = ("config.json", "preprocessor_config.json")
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


def onnx_files(folder: Path) -> list[Path]:
    """A folder's models, or if it has none itself, those of the folders in it."""
    for pattern in ("*", "*/*"):
        files = (each for each in sorted(folder.glob(pattern)) if each.suffix.lower() == ".onnx")
        if found := [each for each in files if each.is_file() and not each.name.startswith(".")]:
            return found
    return []
