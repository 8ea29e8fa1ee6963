"""Says what a session runs, so that an equal one can be opened later."""

from __future__ import annotations

import os
import re
import zlib
from pathlib import Path
from typing import Any

MODELS = "models"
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
    session: Any, folder: Path, asked: tuple[Any, Any], extras: dict[str, Any], defaults: Any
) -> dict[str, Any]:
    """`asked` is the program's `providers` and `provider_options`.

    `extras` has what was put into its options by their methods, which cannot be read back.
    """
    options = session._sess_options or defaults
    fields = {key: getattr(options, key, None) for key in _FIELDS}
    changed = {k: v for k, v in fields.items() if v != getattr(defaults, k, None)}
    wanted = _providers(*asked)
    return {
        **_model(session, folder / MODELS),
        "asked": list(wanted),
        "providers": session.get_providers(),
        "provider_options": {
            name: {str(k): str(v) for k, v in own.items() if not _ADDRESSES.search(str(k))}
            for name, own in wanted.items()
        },
        "options": {key: str(getattr(value, "name", value)) for key, value in changed.items()},
        "sequences": [each.name for each in session.get_inputs() if "seq(" in each.type],
        **extras,
    }


def _providers(providers: Any, options: Any) -> dict[str, Any]:
    names = [providers] if isinstance(providers, str) else list(providers or ())
    found = {}
    for index, each in enumerate(names):
        name, own = (each, options[index] if options else {}) if isinstance(each, str) else each
        found[name] = own or {}
    return found


def _model(session: Any, copies: Path) -> dict[str, Any]:
    if not session._model_path:
        return {"copy": _copied(session._model_bytes, copies)}
    path = Path(os.fsdecode(session._model_path)).absolute()
    status = path.stat()
    if status.st_size < 2**31 and any(map(_TEMPORARY.match, path.parts)):
        return {"copy": _copied(path.read_bytes(), copies), "temporary": str(path)}
    return {"path": str(path), "stamp": [status.st_size, status.st_mtime_ns]}


def _copied(data: bytes, copies: Path) -> str:
    """Equal models share one copy. Every byte of a large one would take too long to compare."""
    path = copies / f"{len(data)}-{zlib.crc32(data[:: len(data) // 2**18 | 1]):08x}.onnx"
    if not path.exists():
        room = MAX_COPIED_BYTES - sum(int(each.name.split("-")[0]) for each in copies.iterdir())
        try:
            if len(data) <= room:
                partial = path.with_suffix(f".{os.getpid()}")
                partial.write_bytes(data)
                partial.replace(path)
        except OSError:
            # Its calls are still counted.
            pass
    return path.name
