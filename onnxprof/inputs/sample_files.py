"""Finds the files in a folder of samples, and names those that are skipped."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from onnxprof.errors import InputError
from onnxprof.inputs import file_types
from onnxprof.inputs.file_types import IMAGES, NUMPY, TENSORS, is_supported, unsupported_type
from onnxprof.inputs.sample_groups import ANSWERS
from onnxprof.text import counted, some

# Beside the samples in a folder, this says how many calls each file stands for.
COUNTS_FILE = "onnxprof-counts.json"
MAX_FILES = 10_000
MAX_ENTRIES = 20 * MAX_FILES
# A sample may come with this many files of another type, such as its source and its annotations.
# Where there are more, they are probably the data, and the "samples" a stray file of means.
MAX_COMPANIONS = 4
# A note names skipped files of up to this many suffixes.
MAX_SUFFIXES = 12
_FORMATS = {"NumPy arrays": NUMPY, "ONNX tensors": TENSORS, "images": IMAGES}
_TEST_INPUT = re.compile(r"input_\d+\.pb", re.IGNORECASE)
# Beside its test inputs, ONNX's model zoo has their outputs, and a copy of both for NumPy.
_TEST_COMPANION = re.compile(r"output_\d+\.pb|test_data_\d+\.npz", re.IGNORECASE)


def list_files(path: Path) -> tuple[list[Path], list[Path]]:
    """Return the sample files at `path`, all of one format, and the files that are skipped.

    Raise `InputError` if it is unclear which of a folder's files are the samples.
    """
    if not path.is_dir():
        if unsupported_type(path):
            raise InputError(file_types.unsupported_file(path))
        return [path], []
    files = list(itertools.islice(_walk(path, set()), MAX_ENTRIES))
    if len(files) == MAX_ENTRIES:
        raise too_many(path)
    visible = [file for file in files if not _is_hidden(file)]
    if (path / COUNTS_FILE).is_file() and (samples := _with_suffix(visible, NUMPY)):
        # `onnxprof run` wrote it, maybe with a copy of the model, whose weights can have any name.
        files = [file for file in files if is_supported(file) or unsupported_type(file)]
        files = [file for file in files if file.name != COUNTS_FILE]
    else:
        samples = _of_one_format(path, visible)
        _check_not_outnumbered(path, samples, visible)
    if not samples:
        found = f", only {some(_names(path, files))}" if files else ""
        raise InputError(f"--inputs {path} holds no inputs{found}. {file_types.advice('')}")
    chosen = set(samples)
    return samples, [file for file in files if file not in chosen]


def input_files(path: Path) -> list[Path]:
    """Return every file that reading the samples at `path` depends on."""
    samples, _ = list_files(path)
    return samples + [path / COUNTS_FILE] * (path / COUNTS_FILE).is_file()


def skipped_note(root: Path, files: list[Path]) -> str:
    """Return a message that lists the skipped files, grouped by file extension."""
    by_suffix = defaultdict(list)
    for file in files:
        by_suffix["hidden" if _is_hidden(file) else file.suffix.lower()].append(file)
    parts = []
    for suffix, alike in sorted(by_suffix.items(), key=lambda pair: -len(pair[1])):
        names = list(_names(root, alike))
        more = counted(len(names) - 3, f"more {suffix} file" if suffix else "more file")
        parts.append(", ".join(names[:3]) + f" and {more}" * (len(names) > 3))
    rest = "; and files of other types" * (len(parts) > MAX_SUFFIXES)
    return (
        f"Skipped {counted(len(files), 'file')} in {root} that onnxprof does not recognize as "
        f"model inputs: {'; '.join(parts[:MAX_SUFFIXES])}{rest}."
    )


def too_many(path: Path) -> InputError:
    return InputError(
        f"--inputs {path} is past the limit of {MAX_FILES:,} samples or {MAX_ENTRIES:,} files. "
        "Give a folder with some of them."
    )


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".")


def _names(root: Path, files: list[Path]) -> Iterator[str]:
    return (file.relative_to(root).as_posix() for file in files)


def _with_suffix(files: list[Path], suffixes: Iterable[str]) -> list[Path]:
    return [file for file in files if file.suffix.lower() in suffixes]


def _natural_order(path: Path) -> list[str]:
    """Return a sort key under which a file named 2 comes before one named 10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)]


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """List the files at any depth, following links. A hidden folder is listed but not entered."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir(), key=_natural_order):
        if _is_hidden(path):
            yield path
        elif not path.exists() and (is_supported(path) or not path.suffix):
            raise InputError(f"{path} is a broken link. Repair or remove it.")
        elif not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from _walk(path, seen)


def _of_one_format(root: Path, files: list[Path]) -> list[Path]:
    """Return a folder's arrays, tensors or images. Refuse a folder that mixes these formats."""
    if any(_TEST_INPUT.fullmatch(file.name) for file in files):
        files = [file for file in files if not _TEST_COMPANION.fullmatch(file.name)]
    formats = {
        name: found
        for name, suffixes in _FORMATS.items()
        if (found := _with_suffix(files, suffixes))
    }
    # A labels.npy beside images is no second set of samples.
    formats = {
        name: found
        for name, found in formats.items()
        if any(file.stem.lower() not in ANSWERS for file in found)
    } or formats
    if len(formats) > 1:
        held = " and ".join(f"{name} ({some(_names(root, formats[name]), 2)})" for name in formats)
        raise InputError(
            f"--inputs {root} holds {held}, so it is unclear which are the samples. Move the files "
            "that are not samples out of it, or give the file or subfolder that holds the samples."
        )
    return next(iter(formats.values()), [])


def _check_not_outnumbered(root: Path, samples: list[Path], files: list[Path]) -> None:
    """Refuse a folder whose data is mainly of a type that onnxprof does not read."""
    for name, count in Counter(filter(None, map(unsupported_type, files))).most_common(1):
        if count > MAX_COMPANIONS * len(samples):
            examples = _names(root, [file for file in files if unsupported_type(file) == name])
            beside = (
                f" If the samples are only {some(_names(root, samples))}, give that file, or a "
                "folder without the others."
            )
            raise InputError(
                f"--inputs {root} holds {counted(count, f'{name} file')} ({some(examples, 2)}), "
                f"which onnxprof does not read.{beside * bool(samples)} {file_types.advice(name)}"
            )
