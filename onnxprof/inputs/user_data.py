"""Reads the user's own samples: an `.npz` file, or a folder of arrays or of pictures."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from onnxprof.errors import InputError, choices
from onnxprof.inputs import array_files, pictures
from onnxprof.inputs.array_files import converted
from onnxprof.inputs.declared import Declared
from onnxprof.inputs.file_types import FORMS, PICTURES
from onnxprof.inputs.sample_files import COUNTS_FILE, MAX_FILES, list_files, skipped_note, too_many
from onnxprof.inputs.sample_groups import Loose, grouped
from onnxprof.runtime.devices.machine import available_bytes
from onnxprof.text import named, some

# All the samples are held in memory, and may take this share of what is available.
MEMORY_SHARE = 0.5
# The name of the labels that pictures get from their subfolders, unless the user gives another.
SUBFOLDERS = "subfolders"
# A sample's file or folder, and its arrays by name.
_Read = tuple[Path, dict[str, Any]]


@dataclass(frozen=True)
class Data:
    """One file or test set: arrays, or lists of arrays, by input name and in the input's type."""

    name: str
    arrays: dict[str, Any]
    calls: float = 1.0
    # The arrays that are no input, such as labels. One that only pickle could read is None.
    extras: dict[str, Any] = field(default_factory=dict)


@dataclass
class Reader:
    inputs: list[Declared]
    # The array that every sample must have, in any letter case.
    labels: str | None = None
    outputs: Sequence[str] = ()
    # It is only asked if there are pictures.
    preparation: Callable[[], pictures.Preparation] | None = None
    # Whether arrays that are neither inputs nor labels are used, as by the user's own metric.
    uses_extras: bool = False
    # Shows a note at once. A result's short form may leave notes out, and skipped files must show.
    notice: Callable[[str], None] = lambda text: None
    # What the user should know of how the files were read.
    notes: list[str] = field(default_factory=list)
    _used: set[Path] = field(default_factory=set, init=False)

    def read(self, path: Path) -> list[Data]:
        """Read the samples, and name every file that is not used for one."""
        listing = list_files(path)
        root, files = path if path.is_dir() else path.parent, listing.samples
        form = self._pictures if files[0].suffix.lower() in PICTURES else self._arrays
        if not (samples := _samples(path, form(root, files), self)):
            raise InputError(f"--inputs {path} holds no inputs. {FORMS}")
        if skipped := [file for file in (*files, *listing.others) if file not in self._used]:
            self.notes.append(note := skipped_note(root, skipped))
            self.notice(note)
        return samples

    def _arrays(self, root: Path, files: list[Path]) -> Iterator[_Read]:
        if len(files) > MAX_FILES * (len(self.inputs) + len(self.outputs) + 1):
            raise too_many(root)
        loose = [Loose(x, array_files.own_name(x)) for x in files if array_files.has_one_array(x)]
        single = {each.path for each in loose}
        archives = [each for each in files if each not in single]
        groups = grouped(root, loose, self.inputs, self.outputs, self.labels, archives)
        if len(archives) + len(groups) > MAX_FILES:
            raise too_many(root)
        self._used.update(archives)
        yield from ((each, array_files.read_archive(each, self.inputs)) for each in archives)
        declared = {each.name: each for each in self.inputs}
        folders = [next(iter(group.values())).parent for group in groups]
        is_by_folder = len(set(folders)) == len(groups) and root not in folders
        for group, folder in zip(groups, folders, strict=True):
            arrays = {k: array_files.read_array(file, declared.get(k)) for k, file in group.items()}
            absent = {k for k in group if arrays[k] is None and group[k].suffix.lower() == ".pb"}
            self._used.update(
                file
                for name, file in group.items()
                if name in declared
                or name.lower() == (self.labels or "").lower()
                or self.uses_extras
            )
            first = next(iter(group.values()))
            yield (
                folder if is_by_folder else first,
                {k: arrays[k] for k in group if k not in absent},
            )

    def _pictures(self, root: Path, files: list[Path]) -> Iterator[_Read]:
        if not self.preparation:
            raise InputError(f"--inputs {root} holds pictures. {pictures.RECORD}")
        if len(files) > MAX_FILES:
            raise too_many(root)
        how, declared = self.preparation(), pictures.picture_input(self.inputs)
        folders = {file: file.parent.name * (file.parent != root) for file in files}
        names = list(dict.fromkeys(folders.values()))
        classes = pictures.classes_of(names, how.classes, bool(self.labels))
        note = f"The pictures were prepared as {how.origin} says."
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
            yield file, {declared.name: pictures.read_picture(file, how, declared), **label}


def _samples(path: Path, entries: Iterator[_Read], reader: Reader) -> list[Data]:
    counts, samples, inputs = _counts(path / COUNTS_FILE), list[Data](), reader.inputs
    room = MEMORY_SHARE * available_bytes()
    for entry, data in entries:
        arrays, extras = _sorted_out(entry, data, inputs, reader.labels)
        name = entry.name if entry == path else entry.relative_to(path).as_posix()
        samples.append(Data(name, arrays, counts.get(name, 1.0), extras))
        if (arrays.keys() ^ samples[0].arrays.keys()) - {x.name for x in inputs if x.optional}:
            raise InputError(
                f"{entry} holds {', '.join(arrays)}, but {samples[0].name} holds "
                f"{', '.join(samples[0].arrays)}. Give every sample the same inputs."
            )
        room -= sum(getattr(array, "nbytes", 0) for array in (arrays | extras).values())
        if room < 0:
            raise InputError(
                f"--inputs {path} takes over half the free memory. Give fewer samples."
            )
    return samples


def _counts(path: Path) -> dict[str, float]:
    if not path.is_file():
        return {}
    try:
        positive = dict[str, Annotated[float, msgspec.Meta(gt=0)]]
        return msgspec.json.decode(path.read_bytes(), type=positive)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged ({error}). Delete it, or record again.") from error


def _sorted_out(
    path: Path, data: dict[str, Any], inputs: list[Declared], labels: str | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs in their own types, and the other arrays."""
    by_name = {each.name: each for each in inputs}
    if not data:
        raise InputError(f"--inputs {path} holds no inputs. {FORMS}")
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
    return {
        name: [converted(item, by_name[name], path) for item in value]
        if by_name[name].sequence
        else _with_batch(converted(value, by_name[name], path), by_name[name])
        for name, value in data.items()
        if name in by_name
    }, _with_labels(extras, labels, path) if labels else extras


def _with_labels(extras: dict[str, Any], labels: str, path: Path) -> dict[str, Any]:
    name = (
        labels
        if labels in extras
        else next((k for k in extras if k.lower() == labels.lower()), None)
    )
    if name is None:
        raise InputError(
            f"{path} holds no array {labels} beside the inputs. {choices(labels, extras)}"
        )
    if extras[name] is None:
        raise InputError(f"{name} in {path} holds Python objects. Save it as an array of numbers.")
    return {labels if key == name else key: value for key, value in extras.items()}


def _with_batch(array: Any, each: Declared) -> Any:
    """One sample is often saved without its batch axis."""
    dims = each.dims or []
    if array.ndim != len(dims) - 1:
        return array
    places = [at for at, dim in enumerate(dims) if isinstance(dim, str) and named(dim, "batch")]
    places += [0] if not isinstance(dims[0], int) or dims[0] == 1 else []
    return np.expand_dims(array, places[0]) if places else array
