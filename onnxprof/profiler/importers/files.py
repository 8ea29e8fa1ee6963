"""Opens a saved result, a runtime's trace or a Caffe2 log."""

import codecs
import gzip
import re
import zlib
from pathlib import Path

from onnxprof.errors import InputError
from onnxprof.profiler.importers.caffe2 import from_caffe2
from onnxprof.profiler.importers.trace import from_trace
from onnxprof.results.recording import Recording
from onnxprof.results.storage import PROFILE_FILE, SIGNATURE, is_result_file, read_recording
from onnxprof.runtime.timers.trace_events import open_trace

HEAD_BYTES = 65_536


def is_saved_result(path: Path) -> bool:
    return path.is_dir() or is_result_file(path) or (path.is_file() and path.name == PROFILE_FILE)


def open_any(path: Path, model: Path | None = None) -> Recording:
    """Open a result, a trace or a log, which are told apart by their content."""
    try:
        if not path.is_file():
            return read_recording(path)
        with open_trace(path) as file:
            start, is_gzipped = file.read(HEAD_BYTES), isinstance(file, gzip.GzipFile)
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InputError(
                f"{path} is UTF-16 text, which is what > writes in Windows PowerShell. Save it as "
                "UTF-8, for example with Get-Content FILE | Set-Content -Encoding utf8 NEW_FILE."
            )
        if start.startswith(b"PK\x03\x04"):
            raise InputError(f"{path} is a zip archive. Unpack it first.")
        if is_gzipped and SIGNATURE in start[:256]:
            raise InputError(f"{path} is a gzipped result. Unpack it first, with gunzip.")
        if is_saved_result(path):
            return read_recording(path)
        head = start.decode("utf-8-sig", "replace")
        if re.match(r'\s*(\[\s*[{\]]|\{.*"traceEvents")', head, re.DOTALL):
            return from_trace(path, model)
        return read_recording(path) if head.lstrip().startswith("{") else from_caffe2(path)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
