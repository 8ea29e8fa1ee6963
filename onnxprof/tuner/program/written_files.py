"""Compares the files that a program wrote with those that it wrote with its original models."""

import contextlib
import hashlib
import itertools
import shutil
import sqlite3
import tempfile
import wave
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from onnxprof.results.program_validation import Difference
from onnxprof.runtime.workers.script.difference import relative_error
from onnxprof.tuner.program import printed_output
from onnxprof.tuner.program.effects import Effects

# A run's files are read as text and as numbers up to these sizes in all. The others, and any file
# of an unknown format, must stay the same byte for byte.
MAX_TEXT_BYTES, MAX_ARRAY_BYTES = 4_000_000, 200_000_000


@dataclass(frozen=True)
class WrittenFile:
    path: Path
    digest: str
    # The content, if it can be read. Each array has a row for each item, such as a sample.
    text: str | None = field(default=None, compare=False)
    arrays: Sequence[Any] = field(default=(), compare=False)
    # For a database, how many rows it has.
    rows: int | None = None


def _dump(path: Path) -> list[str]:
    """Dump a SQLite database as SQL. It reads a copy, since opening can create journal files."""
    with tempfile.TemporaryDirectory() as folder:
        for part in filter(Path.exists, (path, Path(f"{path}-wal"))):
            shutil.copy(part, folder)
        with contextlib.closing(sqlite3.connect(Path(folder, path.name))) as database:
            return list(database.iterdump())


def _arrays(path: Path) -> list[Any]:
    """Read a numpy file, a WAV file or an image as two-dimensional arrays."""
    if path.suffix.lower() in (".npy", ".npz"):
        with path.open("rb") as file:
            loaded = np.load(file)
            arrays = [loaded] if isinstance(loaded, np.ndarray) else list(loaded.values())
        return [array.reshape(len(array), -1) for array in map(np.atleast_1d, arrays) if array.size]
    if path.suffix.lower() == ".wav":
        with wave.open(str(path)) as sound:
            frames = sound.readframes(sound.getnframes())
            return [np.frombuffer(frames, f"<i{sound.getsampwidth()}").astype("f")[None]]
    with Image.open(path) as image:
        return [np.asarray(image, "f").reshape(1, -1)]


def read_files(effects: Effects) -> list[WrittenFile]:
    """Read the files that a run wrote. If it appended to a file, read only the added part."""
    files, text_room, array_room = [], MAX_TEXT_BYTES, MAX_ARRAY_BYTES
    for path, start in effects.written.items():
        try:
            with path.open("rb") as stream:
                stream.seek(start)
                file = WrittenFile(path, hashlib.file_digest(stream, "sha256").hexdigest())
                size = stream.tell() - start
                stream.seek(start)
                data = stream.read() if size <= text_room else b"\0"
        except OSError:
            continue
        unreadable = (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, wave.Error)
        with contextlib.suppress(*unreadable, sqlite3.Error, Image.DecompressionBombError):
            if path in effects.databases and size <= MAX_ARRAY_BYTES:
                text = "\n".join(rows := _dump(path))
                file = replace(file, text=text if len(text) <= text_room else None, rows=len(rows))
            elif b"\0" not in data:
                file = replace(file, text=data.decode(errors="surrogateescape"))
            elif size <= array_room:
                file = replace(file, arrays=_arrays(path))
        text_room -= len(file.text or "")
        array_room -= sum(array.nbytes for array in file.arrays)
        files.append(file)
    return files


def partners(
    files: Sequence[WrittenFile], others: Sequence[WrittenFile]
) -> list[WrittenFile | None]:
    """Return, for each of `files`, the corresponding file of another run in `others`, or None.

    Files are paired by path. The rest are paired in order among those with the same extension.
    """
    by_path, paths = {other.path: other for other in others}, {file.path for file in files}
    spare: dict[str, list[WrittenFile]] = defaultdict(list)
    for other in reversed(others):
        spare[other.path.suffix] += [other] * (other.path not in paths)
    return [
        by_path.get(file.path) or (spare[file.path.suffix] or [None]).pop()  # type: ignore[list-item]
        for file in files
    ]


def _is_named_alike(file: WrittenFile, usual: Sequence[WrittenFile]) -> bool:
    """Return whether `file` has the same path as in earlier runs, whose files are `usual`.

    Path components that differed between those runs are ignored. Paths are compared because they
    can be a program's result, as in sorted/cat/1.jpg.
    """
    parts = itertools.zip_longest(file.path.parts, *(other.path.parts for other in usual))
    return all(part in others or len(set(others)) > 1 for part, *others in parts)


def _can_compare(file: WrittenFile, versions: Sequence[WrittenFile]) -> bool:
    """Return whether a file is reproducible enough across runs with the original models."""
    if file.arrays:
        content = [array.tobytes() for array in file.arrays]
        return all(content == [array.tobytes() for array in other.arrays] for other in versions)
    if file.text is None:
        return all(file.digest == version.digest for version in versions)
    # Something that the audit hook cannot see may be appending to it.
    texts = sorted({file.text, *(version.text or "" for version in versions)}, key=len)
    return len(texts) == 1 or not texts[0] or not texts[-1].startswith(texts[0])


def _binary_difference(
    file: WrittenFile, other: WrittenFile | None, tolerance: float
) -> Difference:
    items = sum(map(len, file.arrays)) or 1
    if other and other.digest == file.digest:
        return Difference(items, 0, 0.0, 0, has_answers=True)
    layouts = [[(a.shape, a.dtype) for a in version.arrays] for version in (file, other) if version]
    if not other or not file.arrays or layouts[0] != layouts[1]:
        return Difference(items, items, 0.0, 0, has_answers=True)
    changed, moved = 0, 0.0
    for before, after in zip(file.arrays, other.arrays, strict=True):
        if before.dtype.kind != "f":
            changed += int((before != after).any(axis=1).sum())
            continue
        same = (before == after) | (np.isnan(before) & np.isnan(after))
        lengths = np.linalg.norm(np.nan_to_num(before.astype(float), posinf=0, neginf=0), axis=1)
        gaps = np.linalg.norm(np.where(same, 0, after.astype(float) - before), axis=1)
        # A row near 0 may move as far as a usual one.
        kept = gaps <= printed_output.SINGLE_MOVE * tolerance * np.maximum(lengths, lengths.mean())
        changed += int((~kept).sum())
        moved = max(moved, relative_error(after[kept], before[kept]))
    return Difference(items, changed, moved, 0, has_answers=True)


def summed(parts: Sequence[Difference]) -> Difference:
    return Difference(
        sum(part.lines for part in parts),
        sum(part.changed for part in parts),
        max((part.moved for part in parts), default=0.0),
        sum(part.ignored for part in parts),
        any(part.has_answers for part in parts),
    )


def file_differences(
    unchanged: Sequence[Sequence[WrittenFile]], files: Sequence[WrittenFile], tolerance: float
) -> tuple[list[Difference], int]:
    """Compare `files` with those of the `unchanged` runs, which used the original models.

    Return a difference for each file extension, and the number of files that were skipped.
    Extensions are kept apart so that a long log cannot hide a change in a short table of results.
    The last unchanged run sets which files to expect, as the first may also have filled caches.
    """
    *earlier, usual = unchanged
    found = partners(usual, files)
    versions = [partners(usual, run) for run in earlier]
    texts: dict[str, list[list[str]]] = defaultdict(list)
    parts: dict[str, list[Difference]] = defaultdict(list)
    uncompared = 0
    for file, actual, *others in zip(usual, found, *versions, strict=True):
        before = [other or file for other in others]
        if actual and not _is_named_alike(actual, [file, *before]):
            actual = None
        if not _can_compare(file, before):
            uncompared += 1
        elif file.text is None or not (actual or file.text.strip()):
            parts[file.path.suffix].append(_binary_difference(file, actual, tolerance))
        else:
            row = [version.text if version else "" for version in (*before, file, actual)]
            texts[file.path.suffix].append([text or "" for text in row])
    for suffix, rows in texts.items():
        *references, text = ("\n".join(run) for run in zip(*rows, strict=True))
        parts[suffix].append(printed_output.difference(references, text, tolerance))
    for added in {*files} - {*found}:
        parts[added.path.suffix].append(Difference(1, 1, 0.0, 0))
    return list(map(summed, parts.values())), uncompared
