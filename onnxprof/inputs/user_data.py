"""Reads the user's own samples: an `.npz` file, or a folder of arrays or of images."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from onnxprof.errors import InputError, choices
from onnxprof.inputs import images
from onnxprof.inputs.array_files import converted, has_one_array, own_name, read_archive, read_array
from onnxprof.inputs.declared import Declared
from onnxprof.inputs.file_types import ACCEPTED, IMAGES
from onnxprof.inputs.sample_files import COUNTS_FILE, MAX_FILES, list_files, skipped_note, too_many
from onnxprof.inputs.sample_groups import ArrayFile, grouped
from onnxprof.inputs.samples import UserSample
from onnxprof.runtime.devices.machine import available_bytes
from onnxprof.text import named, some

# All the samples are held in memory, and may take this share of what is available.
MEMORY_SHARE = 0.5
# The name of the labels that images get from their subfolders, unless the user gives another.
SUBFOLDERS = "subfolders"
# A sample's file or folder, and its arrays by name.
_Read = tuple[Path, dict[str, Any]]


@dataclass
class Reader:
    inputs: list[Declared]
    # The array that every sample must have, in any letter case.
    labels: str | None = None
    outputs: Sequence[str] = ()
    # Gives the preprocessing for images. It is only called if there are any.
    preparation: Callable[[], images.Preprocessing] | None = None
    # Whether arrays that are neither inputs nor labels are used, as by the user's own metric.
    uses_extras: bool = False
    # Shows a note at once. A result's summary may leave notes out, and skipped files must show.
    notice: Callable[[str], None] = lambda text: None
    # What the user should know of how the files were read.
    notes: list[str] = field(default_factory=list)
    _used: set[Path] = field(default_factory=set, init=False)

    def read(self, path: Path) -> list[UserSample]:
        """Read the samples in a file or a folder, and note every file that is skipped."""
        files, others = list_files(path)
        root = path if path.is_dir() else path.parent
        read_files = self._images if files[0].suffix.lower() in IMAGES else self._arrays
        counts, samples = _counts(path / COUNTS_FILE), list[UserSample]()
        optional = {declared.name for declared in self.inputs if declared.optional}
        room = MEMORY_SHARE * available_bytes()
        for entry, data in read_files(root, files):
            arrays, extras = _inputs_and_extras(entry, data, self.inputs, self.labels)
            name = entry.relative_to(root).as_posix() if entry != path else entry.name
            samples.append(UserSample(name, arrays, counts.get(name, 1.0), extras))
            if (arrays.keys() ^ samples[0].arrays.keys()) - optional:
                raise InputError(
                    f"{entry} holds {', '.join(arrays)}, but {samples[0].name} holds "
                    f"{', '.join(samples[0].arrays)}. Give every sample the same inputs."
                )
            room -= sum(getattr(array, "nbytes", 0) for array in (arrays | extras).values())
            if room < 0:
                raise InputError(
                    f"--inputs {path} takes over half the free memory. Give fewer samples."
                )
        if not samples:
            raise InputError(f"--inputs {path} holds no inputs. {ACCEPTED}")
        if skipped := [file for file in (*files, *others) if file not in self._used]:
            self.notes.append(note := skipped_note(root, skipped))
            self.notice(note)
        return samples

    def _arrays(self, root: Path, files: list[Path]) -> Iterator[_Read]:
        if len(files) > MAX_FILES * (len(self.inputs) + len(self.outputs) + 1):
            raise too_many(root)
        is_single = {file: has_one_array(file) for file in files}
        singles = [ArrayFile(file, own_name(file)) for file in files if is_single[file]]
        archives = [file for file in files if not is_single[file]]
        groups = grouped(root, singles, self.inputs, self.outputs, self.labels, archives)
        if len(archives) + len(groups) > MAX_FILES:
            raise too_many(root)
        self._used.update(archives)
        yield from ((file, read_archive(file, self.inputs)) for file in archives)
        inputs = {declared.name: declared for declared in self.inputs}
        firsts = [next(iter(group.values())) for group in groups]
        folders = {file.parent for file in firsts}
        is_by_folder = len(folders) == len(groups) and root not in folders
        for group, first in zip(groups, firsts, strict=True):
            arrays = {}
            for name, file in group.items():
                array = read_array(file, inputs.get(name))
                # In a .pb file, None is an optional value that is absent.
                if array is not None or file.suffix.lower() != ".pb":
                    arrays[name] = array
                is_labels = name.lower() == (self.labels or "").lower()
                if name in inputs or is_labels or self.uses_extras:
                    self._used.add(file)
            yield first.parent if is_by_folder else first, arrays

    def _images(self, root: Path, files: list[Path]) -> Iterator[_Read]:
        if not self.preparation:
            raise InputError(f"--inputs {root} holds images. {images.RECORD}")
        if len(files) > MAX_FILES:
            raise too_many(root)
        how, declared = self.preparation(), images.image_input(self.inputs)
        folders = {file: file.parent.name * (file.parent != root) for file in files}
        names = list(dict.fromkeys(folders.values()))
        classes = images.classes_of(names, how.classes, bool(self.labels))
        note = f"The images were preprocessed as {how.origin} says."
        if classes:
            self.labels = self.labels or SUBFOLDERS
            numbers = some(f"{name} is class {number}" for name, number in classes.items())
            note += f" Their subfolders are their labels: {numbers}."
        elif all(names):
            note += f" If their subfolders are classes, add --labels {SUBFOLDERS}."
        self.notes.append(note)
        self._used.update(files)
        for file, folder in folders.items():
            label = {str(self.labels): np.array([classes[folder]])} if classes else {}
            yield file, {declared.name: images.read_image(file, how, declared), **label}


def _counts(path: Path) -> dict[str, float]:
    if not path.is_file():
        return {}
    try:
        positive = dict[str, Annotated[float, msgspec.Meta(gt=0)]]
        return msgspec.json.decode(path.read_bytes(), type=positive)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged ({error}). Delete it, or record again.") from error


def _inputs_and_extras(
    path: Path, data: dict[str, Any], inputs: list[Declared], labels: str | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a sample's arrays into the inputs, converted to their dtypes, and the other arrays."""
    by_name = {declared.name: declared for declared in inputs}
    if not data:
        raise InputError(f"--inputs {path} holds no inputs. {ACCEPTED}")
    missing = [name for name in by_name if name not in data]
    extras = {name: value for name, value in data.items() if name not in by_name}
    for name in extras:
        # A name that is nearly that of a missing input is a slip, and not extra data.
        if len(extras) == len(data) or (
            name != labels and difflib.get_close_matches(name, missing)
        ):
            raise InputError(
                f"{path} holds {name}, which is not an input. {choices(name, by_name)}"
            )
    arrays = {
        name: [converted(array, by_name[name], path) for array in value]
        if by_name[name].sequence
        else _with_batch(converted(value, by_name[name], path), by_name[name])
        for name, value in data.items()
        if name in by_name
    }
    return arrays, _with_labels(extras, labels, path) if labels else extras


def _with_labels(extras: dict[str, Any], labels: str, path: Path) -> dict[str, Any]:
    """Find the array named `labels` in `extras`, ignoring case, and give it exactly that name."""
    matches = (key for key in extras if key.lower() == labels.lower())
    if (name := labels if labels in extras else next(matches, None)) is None:
        raise InputError(
            f"{path} holds no array {labels} beside the inputs. {choices(labels, extras)}"
        )
    if extras[name] is None:
        raise InputError(f"{name} in {path} holds Python objects. Save it as an array of numbers.")
    return {labels if key == name else key: value for key, value in extras.items()}


def _with_batch(array: Any, declared: Declared) -> Any:
    """Add the batch axis to an array that was saved without it, as single samples often are."""
    dims = declared.dims or []
    if array.ndim != len(dims) - 1:
        return array
    places = [at for at, dim in enumerate(dims) if isinstance(dim, str) and named(dim, "batch")]
    places += [0] if not isinstance(dims[0], int) or dims[0] == 1 else []
    return np.expand_dims(array, places[0]) if places else array
