"""Decodes the events of an ONNX Runtime trace, a line at a time."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from onnxprof.errors import InputError

SUFFIX = "_kernel_time"
# A trace that is not one event a line has to be decoded in one piece.
MAX_REFORMATTED_BYTES = 200_000_000
MAX_LINE_BYTES = 16_000_000


class _Arguments(msgspec.Struct, gc=False):
    op_name: str = ""
    provider: str = ""
    node_index: str | int = ""
    input_type_shape: msgspec.Raw = msgspec.Raw(b"[]")
    output_type_shape: msgspec.Raw = msgspec.Raw(b"[]")
    parent_name: str = ""
    parent_ort_event_name: str = ""
    ov_node_type: str = ""
    ov_exec_type: str = ""


class Event(msgspec.Struct, gc=False):
    name: str
    cat: str = ""
    ts: float = 0
    dur: float = 0
    tid: int | str = 0
    args: _Arguments = msgspec.field(default_factory=_Arguments)


class _Wrapped(msgspec.Struct):
    """A trace file of the form `{"traceEvents": [...]}`, as Chrome and Perfetto save it."""

    events: list[Event] = msgspec.field(name="traceEvents")


def open_trace(path: Path) -> io.BufferedReader | gzip.GzipFile:
    with path.open("rb") as file:
        return gzip.open(path) if file.read(2) == b"\x1f\x8b" else path.open("rb")


def read_events(path: Path) -> Iterator[Event]:
    """Yield the events of a trace. A file that is cut off ends in a `profile_truncated` event."""
    try:
        yield from _events(path)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy it again.") from error


def _events(path: Path) -> Iterator[Event]:
    decode = msgspec.json.Decoder(Event).decode
    with open_trace(path) as file:
        opening, first = file.readline(64), file.readline(MAX_LINE_BYTES).strip()
        opens_list = opening.rstrip().removeprefix(codecs.BOM_UTF8) == b"["
        if not (opens_list and first.rstrip(b",").endswith(b"}")):
            yield from _reformatted_events(path)
            return
        file.seek(len(opening))
        for number, line in enumerate(file, 2):
            text = line.rstrip(b",\r\n ")
            try:
                yield decode(text)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                if text.strip() == b"]":
                    return
                if text and file.peek(1):
                    raise InputError(_invalid_line(path, number, text, error)) from error
    yield Event("profile_truncated")


def _reformatted_events(path: Path) -> list[Event]:
    with open_trace(path) as file:
        content = file.read(MAX_REFORMATTED_BYTES + 1)
    if len(content) > MAX_REFORMATTED_BYTES:
        raise InputError(
            f"{path} is over 200 MB and does not have one event a line. "
            "Give the file as ONNX Runtime wrote it."
        )
    try:
        text = content.decode("utf-8-sig")
        document: Any = msgspec.json.decode(text, type=list[Event] | _Wrapped)
        return document.events if isinstance(document, _Wrapped) else list(document)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not an ONNX Runtime trace: {error}.") from error


def _invalid_line(path: Path, number: int, text: bytes, error: Exception) -> str:
    name = text.partition(b'"name" :"')[2].rpartition(b'","args"')[0]
    if b'"' in name or b"\\" in name:
        return (
            f"{path} is invalid JSON at line {number}: the node name "
            f"{name.decode(errors='replace').removesuffix(SUFFIX)} has a quote or backslash, which "
            "ONNX Runtime up to 1.30 does not escape. Record it with 1.31 or later, or profile "
            "the model with onnxprof."
        )
    return f"{path} is damaged at line {number} ({error}). Record the trace again."
