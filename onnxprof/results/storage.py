"""Reads and writes `profile.json`."""

from pathlib import Path
from typing import cast

import msgspec

from onnxprof.errors import InputError
from onnxprof.results.migrations import migrated
from onnxprof.results.recording import (
    FORMAT_VERSION,
    AnyRecording,
    CompareRecording,
    ProgramTuneRecording,
    Recording,
    RunRecording,
    TuneRecording,
)
from onnxprof.results.shareable import shareable, with_home

PROFILE_FILE = "profile.json"
SIGNATURE = b'"format_version"'
MAX_PROFILE_BYTES = 1 << 30


class _Header(msgspec.Struct):
    format_version: int


def encode(recording: Recording) -> bytes:
    """Return a recording as JSON, without credentials or the home folder."""
    return msgspec.json.encode(shareable(recording))


def is_result_file(path: Path) -> bool:
    """Return whether a file starts like a saved result. The rest of it may still be damaged."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return SIGNATURE in file.read(256)


def read_recording(path: Path) -> Recording:
    """Open a saved result, given its file or its folder."""
    if path.is_dir():
        path = path / PROFILE_FILE
    if not path.is_file():
        raise InputError(f"{path} does not exist. Give a result folder or its {PROFILE_FILE}.")
    if path.stat().st_size > MAX_PROFILE_BYTES:
        raise InputError(f"{path} is over the limit of 1 GiB for a saved result.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        version = msgspec.json.decode(text, type=_Header).format_version
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this onnxprof reads up to "
                f"{FORMAT_VERSION}. Upgrade onnxprof to open it."
            )
        recording = _decode(text, version)
        _check(recording)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is damaged or is not an onnxprof result ({error}). "
            "Copy it again from where it was made, or repeat the run."
        ) from error
    return with_home(recording)


def _decode(text: str, version: int) -> Recording:
    if version == FORMAT_VERSION:
        return cast(Recording, msgspec.json.decode(text, type=AnyRecording))
    try:
        document = migrated(msgspec.json.decode(text))
    except (LookupError, TypeError, AttributeError) as error:
        raise msgspec.ValidationError(f"it does not follow format version {version}") from error
    return cast(Recording, msgspec.convert(document, AnyRecording))


def _check(recording: Recording) -> None:
    """Refuse a recording that has the right types but that no run could have produced."""
    indices: list[int | None] = []
    match recording:
        case CompareRecording():
            indices = [index for pair in recording.pairs for index in pair]
        case TuneRecording(result=result):
            indices = [result.default, result.best, result.nearest_miss]
        case RunRecording(program=program):
            indices = [i for stats in program.sessions for i in (stats.replay, stats.batched)]
    for search in recording.searches if isinstance(recording, ProgramTuneRecording) else ():
        _check(search)
    if isinstance(recording, TuneRecording | RunRecording) and not recording.sources:
        raise msgspec.ValidationError("it names no model")
    if not recording.measurements:
        raise msgspec.ValidationError("it holds no cases")
    if not all(0 <= (index or 0) < len(recording.measurements) for index in indices):
        raise msgspec.ValidationError("it refers to a case that it does not hold")
    for measurement in recording.measurements:
        if not all(turn.calls_ms and min(turn.calls_ms) > 0 for turn in measurement.turns):
            raise msgspec.ValidationError("a turn has no calls, or a time that is not above 0")
        passes = [times for turn in measurement.turns for times in turn.samples_ms]
        if {len(times) for times in passes} - {len(measurement.timed_samples)}:
            raise msgspec.ValidationError("its turns disagree on the number of samples")
        tokens = len(measurement.generation.tokens) if measurement.generation else 0
        if any(len(turn.steps_ms) != tokens for turn in measurement.turns):
            raise msgspec.ValidationError("its turns disagree on the number of tokens")
        intervals = measurement.load_intervals
        if not all(s.span_s > 0 and len(s.waits_ms) == len(s.runs_ms) > 0 for s in intervals):
            raise msgspec.ValidationError("a load interval has no calls, or no length")
        lengths = {len(kernel.turns_us) for kernel in measurement.kernels}
        if lengths and (turns := measurement.overheads or measurement.clockings):
            lengths.add(len(turns))
        if len(lengths) > 1 or (0 in lengths and not measurement.disturbed_turns):
            raise msgspec.ValidationError("its kernels disagree on the number of turns")
