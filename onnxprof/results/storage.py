"""Reading and writing `profile.json`."""

from pathlib import Path
from typing import Any

import msgspec

from onnxprof.errors import InputError
from onnxprof.results.recording import FORMAT_VERSION, Recording
from onnxprof.results.shareable import shareable, with_home

PROFILE_FILE = "profile.json"
SIGNATURE = b'"format_version"'
MAX_PROFILE_BYTES = 1 << 30


class _Header(msgspec.Struct):
    format_version: int


def encode(recording: Recording) -> bytes:
    return msgspec.json.encode(shareable(recording))


def is_result_file(path: Path) -> bool:
    """By its first bytes, so it may still be damaged."""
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


def _from_version_1(document: dict[str, Any]) -> None:
    """Version 1 kept three things in `variant`, and marked a pending case by its reason."""
    for measurement in document.get("measurements", []):
        case = measurement["case"]
        words = case.pop("variant", "").split()
        if document["kind"] == "compare" and words:
            case["side"] = words.pop(0)
        if words:
            case["pass_" if "operator" in measurement else "phase"] = words[0]
        measurement.setdefault("status", "skipped")
        if measurement.get("reason") == "not measured: the run ended first":
            measurement |= {"status": "pending", "reason": ""}


def _from_version_2(document: dict[str, Any]) -> None:
    """Version 2 saved, for each changed model, what had noticed when its outputs were spoiled."""
    for search in document.get("searches", []):
        search["format_version"] = 3
    if not (proof := document.get("proof")):
        return
    witnesses = proof.pop("witnesses", {})
    lines = (proof.get("difference") or {}).get("lines", 0)
    used = {"check": bool(proof.get("check")), "output": lines > 0}
    changed = [witnesses[x["model"]] for x in proof.get("edits", []) if x["model"] in witnesses]
    # A program that printed over three lines, and failed on spoiled outputs, counted as checked.
    changed = [["output"] if seen == ["failure"] and lines > 3 else seen for seen in changed]
    if proof.get("edits") and not any(used.keys().isdisjoint(seen) for seen in changed):
        proof["checked_by"] = [
            x for x in used if any(x in seen for seen in changed) or (used[x] and not changed)
        ]
    words = {"output": "the printed output", "check": "--check", "failure": "a failed run"}
    document.setdefault("notes", []).extend(
        f"A run with deliberately wrong outputs of {model} was noticed by "
        f"{' and '.join(words[name] for name in seen) or 'nothing'}."
        for model, seen in witnesses.items()
    )


# Each rewrites a decoded file of its version as one of the next version.
MIGRATIONS = {1: _from_version_1, 2: _from_version_2}


def _decode(text: str, version: int) -> Recording:
    if version == FORMAT_VERSION:
        return msgspec.json.decode(text, type=Recording)
    document = msgspec.json.decode(text)
    try:
        for step in range(version, FORMAT_VERSION):
            MIGRATIONS[step](document)
    except (KeyError, TypeError, AttributeError) as error:
        raise msgspec.ValidationError(f"it does not follow format version {version}") from error
    return msgspec.convert(document | {"format_version": FORMAT_VERSION}, Recording)


def _check(recording: Recording) -> None:
    """Refuse what the types allow but no run produces."""
    search = recording.search
    indices = [index for pair in recording.pairs for index in pair]
    indices += [search.default or 0, search.best or 0, search.nearest_miss or 0] if search else []
    for session in recording.program.sessions if recording.program else ():
        indices += [session.replay or 0, session.batched or 0]
    for each in recording.searches:
        _check(each)
    kind, holds = recording.kind, (bool(recording.program), bool(recording.proof))
    searched = all(each.search and each.sources for each in recording.searches)
    if holds != (kind in ("run", "tune_program"), kind == "tune_program") or not searched:
        raise msgspec.ValidationError("its kind does not match what it holds")
    if not recording.measurements:
        raise msgspec.ValidationError("it holds no cases")
    if not all(0 <= index < len(recording.measurements) for index in indices):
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
        if lengths and (turns := measurement.probes or measurement.clockings):
            lengths.add(len(turns))
        if len(lengths) > 1 or (0 in lengths and not measurement.disturbed_turns):
            raise msgspec.ValidationError("its kernels disagree on the number of turns")
