"""Finds the side effects of a program's run: files, databases, connections and other programs.

The recorder's audit hook sees what Python code does. Libraries such as OpenCV write from native
code, so the working folder and the folders in the command are also scanned for changes.
"""

import ast
import contextlib
import os
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnxprof.redaction import with_tilde
from onnxprof.runtime.recorder import effects as audit
from onnxprof.text import counted, some
from onnxprof.tuner.program.swap_launcher import is_python

# A scan ends after this many files and folders, the nearest first.
MAX_SCANNED = 20_000
_UNSCANNED = ("__pycache__", "site-packages", "node_modules")
# SQLite keeps files with these endings beside a database.
_JOURNAL_ENDS = ("wal", "shm", "journal")
_MAX_NAMED = 5


@dataclass(frozen=True)
class Effects:
    # The files that the run wrote and left, each with the size that it had if it was appended to.
    written: dict[Path, int] = field(default_factory=dict)
    # The files that are gone, apart from those that the same run had written.
    removed: Sequence[Path] = ()
    databases: Sequence[Path] = ()
    connections: Sequence[str] = ()
    programs: Sequence[str] = ()
    # The files that the run was kept from removing or overwriting.
    refused: Sequence[Path] = ()

    def lines(self) -> list[str]:
        """Describe a program's side effects, one line per kind, such as "wrote 1 file: a.csv"."""
        kinds: list[tuple[str, str, Iterable[Path | str]]] = [
            ("wrote", "file", [path for path in self.written if path not in self.databases]),
            ("removed or moved", "file", self.removed),
            ("opened", "database", self.databases),
            ("connected to", "address", self.connections),
            ("started", "program", self.programs),
        ]
        return [
            f"{verb} {counted(len(names), noun).replace('sss', 'sses')}: {some(names, _MAX_NAMED)}"
            for verb, noun, things in kinds
            if (names := list(map(_shown, things)))
        ]


def listed(paths: Sequence[Path]) -> str:
    return f"{counted(len(paths), 'file')} ({some(map(_shown, paths), _MAX_NAMED)})"


def _shown(thing: Path | str) -> str:
    is_here = isinstance(thing, Path) and thing.is_relative_to(Path.cwd())
    return with_tilde(str(Path(thing).relative_to(Path.cwd()) if is_here else thing))


class EffectWatcher:
    """Collects the side effects of one run. It must be created just before the run starts."""

    def __init__(self, command: Sequence[str], own: Sequence[Path]) -> None:
        """List the files that exist now, except those in `own`, which are onnxprof's folders."""
        words = (word.rpartition("=")[2] for word in command[1:])
        self._roots = [Path(word).absolute() for word in (".", *words) if word]
        self._own = [folder.absolute() for folder in own]
        self._before = self._scan()
        self._started_ns = time.time_ns()

    def _is_programs(self, path: Path) -> bool:
        return "__pycache__" not in path.parts and not any(map(path.is_relative_to, self._own))

    def _scan(self) -> list[Path]:
        files: list[Path] = []
        folders, room = deque(dict.fromkeys(self._roots)), MAX_SCANNED
        while folders and room > 0:
            # A word of the command need not be a folder.
            with contextlib.suppress(OSError, ValueError), os.scandir(folders.popleft()) as entries:
                for _, entry in zip(range(room), entries, strict=False):
                    room, path = room - 1, Path(entry.path)
                    if entry.name.startswith(".") or entry.name in _UNSCANNED:
                        continue
                    if not entry.is_dir(follow_symlinks=False):
                        files.append(path)
                    elif self._is_programs(path):
                        folders.append(path)
        return sorted(files)

    def _has_changed(self, path: Path) -> bool:
        with contextlib.suppress(OSError):
            status = path.stat()
            is_newer = max(status.st_mtime_ns, status.st_ctime_ns) >= self._started_ns
            # onnxprof's own output may be redirected to a file here.
            is_own = is_newer and any(os.path.samestat(status, os.fstat(fd)) for fd in (1, 2))
            return is_newer and path.is_file() and not is_own and self._is_programs(path)
        return False

    def effects(self, folder: Path) -> Effects:
        """Return the effects of the finished run, whose recorder wrote to `folder`."""
        noted: dict[str, dict[str, int]] = {kind: {} for kind in audit.KINDS}
        for line in (folder / audit.EFFECTS).read_text(encoding="ascii").split("\n")[:-1]:
            kind, name, size = ast.literal_eval(line)
            noted[kind].setdefault(name, size)
        opened = {Path(name): size for name, size in noted[audit.WRITTEN].items()}
        databases = list(map(Path, noted[audit.DATABASE]))
        journals = {Path(f"{path}-{end}") for path in databases for end in _JOURNAL_ENDS}
        written = {
            path: opened.get(path, 0)
            for path in (*opened, *databases, *self._scan())
            if path not in journals
            if self._has_changed(path)
            or (path in databases and self._has_changed(Path(f"{path}-wal")))
        }
        gone = dict.fromkeys([*map(Path, noted[audit.REMOVED]), *self._before])
        removed = [
            path
            for path in gone
            if path not in opened and path not in journals and not os.path.lexists(path)
            if self._is_programs(path)
        ]
        programs = [name for name in noted[audit.PROGRAM] if not is_python(name)]
        refused, connections = list(map(Path, noted[audit.REFUSED])), list(noted[audit.CONNECTION])
        return Effects(written, removed, databases, connections, programs, refused)
