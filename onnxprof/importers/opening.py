"""Opens a saved result, a runtime's trace or a Caffe2 log."""

import gzip
import re
import zlib
from pathlib import Path

from onnxprof.errors import InputError
from onnxprof.importers.caffe2 import from_caffe2
from onnxprof.importers.trace import from_trace
from onnxprof.measure.timing.trace_events import open_trace
from onnxprof.results.recording import Recording
from onnxprof.results.storage import SIGNATURE, read_recording

HEAD_BYTES = 65_536


def is_saved_result(path: Path) -> bool:
    if not path.is_file():
        return path.is_dir()
    with path.open("rb") as file:
        head = file.read(256)
    return SIGNATURE in head or path.name == "profile.json"


def open_any(path: Path, model: Path | None = None) -> Recording:
    """The three are told apart by their content."""
    try:
        if not path.exists() or is_saved_result(path):
            return read_recording(path)
        with open_trace(path) as file:
            head = file.read(HEAD_BYTES).decode("utf-8-sig", "replace")
        if head.startswith("PK\x03\x04"):
            raise InputError(f"{path} is a zip archive. Unpack it first.")
        if re.match(r'\s*(\[\s*[{\]]|\{.*"traceEvents")', head, re.DOTALL):
            return from_trace(path, model)
        return read_recording(path) if head.lstrip().startswith("{") else from_caffe2(path)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
