"""Describes a program's session, so that onnxprof can open an equal one later."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import zlib
from pathlib import Path
from typing import Any

from .input_store import KEEP_NONE

MODELS, COPY = "models", "model.onnx"
# Models that would not outlast the program are copied, up to this size in all.
MAX_COPIED_BYTES = 4_000_000_000
_TEMPORARY = re.compile(r"tmp\w{8}(\.|$)")
_FIELDS = (
    "intra_op_num_threads inter_op_num_threads graph_optimization_level execution_mode "
    "execution_order enable_cpu_mem_arena enable_mem_pattern enable_mem_reuse "
    "use_deterministic_compute enable_profiling"
).split()
# These provider options are addresses in the program's memory.
_ADDRESSES = re.compile(r"compute_stream|external_(alloc|free|empty)")


def describe(
    session: Any, options: Any, folder: Path, asked: Any, extras: dict[str, Any], defaults: Any
) -> dict[str, Any]:
    """Describe a session's model, providers and options as plain data.

    `asked` is the (providers, provider_options) that the program passed. `extras` has the settings
    made through methods of `SessionOptions`, which cannot be read back from `options`.
    """
    fields = {key: getattr(options or defaults, key, None) for key in _FIELDS}
    changed: dict[str, Any] = {k: v for k, v in fields.items() if v != getattr(defaults, k, None)}
    added = extras.pop("plugins", {})
    wanted = _providers(*asked) or added
    return {
        **_model(session, folder / MODELS),
        "asked": list(wanted),
        "providers": session.get_providers(),
        "provider_options": {
            name: {str(k): str(v) for k, v in given.items() if not _ADDRESSES.search(str(k))}
            for name, given in wanted.items()
        },
        "options": {k: v.name if hasattr(v, "name") else str(int(v)) for k, v in changed.items()},
        "opened_at": _caller(),
        "sequences": [value.name for value in session.get_inputs() if "seq(" in value.type],
        **extras,
    }


def _caller() -> str:
    """Return the file and line of the innermost frame outside the recorder and the runtime."""
    frame = sys._getframe()
    inner = (f"{__package__}.", "onnxruntime.")
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(inner):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _providers(providers: Any, options: Any) -> dict[str, Any]:
    names = [providers] if isinstance(providers, str) else list(providers or ())
    pairs = (
        (entry, options[index] if options else {}) if isinstance(entry, str) else entry
        for index, entry in enumerate(names)
    )
    return {name: given or {} for name, given in pairs}


def _model(session: Any, copies: Path) -> dict[str, Any]:
    """Return a session's model path, or save a copy if the model is temporary or in memory."""
    if (copies.parent / KEEP_NONE).exists():
        # This run is only timed, and a copy would add to its time.
        return {}
    # Under best.py, a winner runs in the place of the model that the session names.
    if not (opened := getattr(session, "_swapped", [""])[0] or session._model_path):
        return {"copy": _copied(session._model_bytes, [], copies)}
    path = Path(os.fsdecode(opened)).absolute()
    try:
        status = path.stat()
    except OSError:
        return {"path": str(path)}
    if status.st_size < 2**31 and any(map(_TEMPORARY.match, path.parts)):
        data = path.read_bytes()
        # A model's external data is in files beside it, whose names it holds.
        beside = [file for file in path.parent.iterdir() if file != path and file.is_file()]
        named = [f for f in beside if _field(f.name) in data] if b"location\x12" in data else []
        return {"copy": _copied(data, named, copies), "temporary": str(path)}
    return {"path": str(path), "stamp": [status.st_size, status.st_mtime_ns]}


def _field(name: str) -> bytes:
    """Return the bytes that occur in a serialized model that uses external data file `name`."""
    high, low = divmod(len(os.fsencode(name)), 128)
    # The length is a varint, and two bytes of that are enough for any file name.
    return b"location\x12" + bytes([low + 128, high] if high else [low]) + os.fsencode(name)


def _copied(data: bytes, external: list[Path], copies: Path) -> str:
    """Save a serialized model and its external data in a subfolder of `copies`. Return its name.

    Identical models share a subfolder. Nothing is saved if the copies would exceed the size limit.
    """
    size = len(data) + sum(file.stat().st_size for file in external)
    folder = copies / f"{size}-{zlib.crc32(data):08x}"
    room = MAX_COPIED_BYTES - sum(int(copy.name.split("-")[0]) for copy in copies.iterdir())
    if size <= room and not folder.exists():
        # If it cannot be copied, its calls are still counted.
        with contextlib.suppress(OSError):
            (partial := folder.with_suffix(f".{os.getpid()}")).mkdir()
            for file in external:
                shutil.copy(file, partial)
            (partial / COPY).write_bytes(data)
            partial.rename(folder)
    return folder.name
