"""Finds the saved results in a folder."""

import hashlib
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from onnxprof.errors import InputError
from onnxprof.results.recording import Recording
from onnxprof.results.shareable import shareable
from onnxprof.results.storage import PROFILE_FILE, encode, is_result_file, read_recording

MAX_RESULTS = 5_000


def saved_results(folder: Path, problems: list[str]) -> Iterator[tuple[str, Recording]]:
    """Yield each result under a folder once, with its path. Add unreadable ones to `problems`."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give one that holds saved results.")
    paths = list(filter(_may_be_result, sorted(folder.rglob("*"))))
    if not paths:
        raise InputError(
            f"{folder} holds no saved result, at any depth. Make some with onnxprof MODEL "
            "--out FOLDER/NAME."
        )
    if len(paths) > MAX_RESULTS:
        raise InputError(
            f"{folder} is over the limit of {MAX_RESULTS:,} results. Give one of its subfolders."
        )
    seen = set()
    for path in paths:
        try:
            recording = read_recording(path)
            datetime.fromisoformat(recording.created).astimezone()
        except OSError as error:
            problems.append(f"Cannot read {path}: {error.strerror}.")
            continue
        except (ValueError, OverflowError) as error:
            problems.append(str(error) if isinstance(error, InputError) else f"{path}: {error}.")
            continue
        # `onnxprof report` copies a result into each folder that it draws it in.
        if (digest := hashlib.sha256(encode(recording)).digest()) not in seen:
            seen.add(digest)
            yield path.relative_to(folder).as_posix(), shareable(recording)


def _may_be_result(path: Path) -> bool:
    """Return whether a file may be a saved result. An empty or unreadable .json file counts."""
    try:
        if path.suffix.lower() != ".json" or path.is_dir():
            return False
        return path.name == PROFILE_FILE or not path.stat().st_size or is_result_file(path)
    except OSError:
        return True
