"""Notes the files, databases, connections and programs that a process touches, by an audit hook.

Each is a line in the file `effects`, which all of a program's processes append to. Native code
raises no audit events, so what it does is not seen here.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# If this file is in the recorder's folder, effects are noted in it and inputs are checksummed.
EFFECTS = "effects"
# If this file is there too, it holds a time in nanoseconds. Older files may not be destroyed.
GUARD = "guard"
KINDS = "written removed refused database connection program".split()
WRITTEN, REMOVED, REFUSED, DATABASE, CONNECTION, PROGRAM = KINDS
_PROGRAM_EVENTS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn")
_EVENTS = frozenset(
    "open os.remove os.rename os.truncate shutil.rmtree sqlite3.connect socket.connect "
    "socket.sendto".split()
).union(_PROGRAM_EVENTS)


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def _effects(event: str, args: Any) -> list[tuple[str, str, int]]:
    """Return a (kind, target, size) for each file, connection or program an audit event touches.

    `size` is a file's bytes before the program appends to it, and 0 for any other effect.
    """
    first = args[0]
    if event.startswith("socket."):
        address = args[1]
        name = f"{address[0]}:{address[1]}" if isinstance(address, tuple) else str(address)
        # multiprocessing talks to its own helpers through sockets of these names.
        return [] if "pymp-" in name or "listener-" in name else [(CONNECTION, name, 0)]
    if event in _PROGRAM_EVENTS:
        program = os.fsdecode(args[1] if event == "os.spawn" else first or args[1]).split()[0]
        return [(PROGRAM, os.path.basename(program), 0)]
    # A descriptor has no name, and a path that is relative to one cannot be resolved.
    if isinstance(first, int) or (event == "os.remove" and args[1] != -1):
        return []
    if event == "open":
        if not args[2] & (os.O_WRONLY | os.O_RDWR):
            return []
        appends = args[2] & os.O_APPEND and os.path.isfile(first)
        return [(WRITTEN, _absolute(first), os.path.getsize(first) if appends else 0)]
    if event == "sqlite3.connect":
        name = os.fsdecode(first).split("?")[0]
        name = name[len("file:") :] if name.startswith("file:") else name
        return [] if name in ("", ":memory:") else [(DATABASE, _absolute(name), 0)]
    if event == "os.truncate":
        return [(WRITTEN, _absolute(first), 0)]
    removed = [(REMOVED, _absolute(first), 0)] if os.path.lexists(first) else []
    return removed + ([(WRITTEN, _absolute(args[1]), 0)] if event == "os.rename" else [])


def _older_file(event: str, args: Any, since_ns: int) -> str:
    """Return the file older than `since_ns` that this event would remove or overwrite, if any."""
    targets = []
    if event == "os.remove":
        targets = [(args[0], args[1])]
    elif event == "os.rename":
        targets = [(args[0], args[2]), (args[1], args[3])]
    elif event == "open" and not isinstance(args[0], int) and args[2] & os.O_TRUNC:
        targets = [(args[0], -1)]
    for path, folder in targets:
        with contextlib.suppress(OSError):
            status = os.stat(path, dir_fd=None if folder == -1 else folder, follow_symlinks=False)
            is_older = max(status.st_mtime_ns, status.st_ctime_ns) < since_ns
            if is_older and stat.S_ISREG(status.st_mode) and "__pycache__" not in str(path):
                return _absolute(path) if folder == -1 else os.fsdecode(path)
    return ""


def watch(folder: str) -> None:
    """Install an audit hook that logs the process's side effects, such as the files it writes.

    The log is the file `effects` in `folder`. If that file does not exist, nothing is installed.
    """
    log, seen, since_ns = os.path.join(folder, EFFECTS), set(), 0
    with contextlib.suppress(OSError), open(os.path.join(folder, GUARD)) as guard:
        since_ns = int(guard.read())

    def note(event: str, args: Any) -> None:
        if event not in _EVENTS:
            return
        refused = ""
        # An exception in an audit hook aborts the program's own operation.
        with contextlib.suppress(Exception):
            refused = _older_file(event, args, since_ns) if since_ns else ""
            for effect in [(REFUSED, refused, 0)] if refused else _effects(event, args):
                if effect[:2] not in seen and not effect[1].startswith(folder):
                    seen.add(effect[:2])
                    # The program may close any descriptor, so none is kept open.
                    with open(log, "ab", buffering=0) as file:
                        file.write(f"{effect!a}\n".encode())
        if refused:
            raise PermissionError(f"onnxprof protects {refused}, which the usual run leaves alone")

    if os.path.exists(log):
        sys.addaudithook(note)
