"""The two files that a recorded process writes. Both stay current, so a kill loses nothing.

`NAME.counters` is a memory-mapped array of doubles. `NAME.events` has a JSON object on each line,
which says what a range of those counters measures.
"""

from __future__ import annotations

import json
import mmap
import os
import sys
import time
from pathlib import Path
from typing import Any

# The counters of a process, of all its sessions with one config, and of a class of shapes.
PROCESS = ("inside_s", "recorder_s", "first_at", "last_at", "checksum")
SESSION = tuple(
    "loads load_s first_calls first_s new_shapes overlapped crowded bound between_s".split()
)
CLASS = ("calls", "total_s")
# Past these, the rest are counted together.
MAX_CONFIGS, MAX_CLASSES = 128, 128
_DOUBLES = len(PROCESS) + (MAX_CONFIGS + 1) * (len(SESSION) + (MAX_CLASSES + 1) * len(CLASS))
# The variables that can change how a session runs.
_ENVIRONMENT = ("CUDA_", "ORT_", "OMP_", "ONEDNN_", "LD_LIBRARY_PATH", "PYTHONPATH")


class Log:
    def __init__(self, folder: Path) -> None:
        self.folder, self.name = folder, f"{os.getpid()}-{os.urandom(4).hex()}"
        with (folder / f"{self.name}.counters").open("w+b") as file:
            # Real zeros, not a hole: on a full disk, writing to a mapped hole kills the process.
            file.write(bytes(8 * _DOUBLES))
            file.flush()
            self.counters = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        self._used = 0
        env = {key: text for key, text in os.environ.items() if key.startswith(_ENVIRONMENT)}
        # A launcher can delete its environment when the program ends. These may outlast that.
        base = str(Path(getattr(sys, "_base_executable", sys.executable)).resolve())
        modules = filter(None, map(sys.modules.get, ("onnxruntime", "numpy")))
        packages = [str(Path(str(module.__file__)).resolve().parents[1]) for module in modules]
        # Counters hold readings of a clock that has no fixed zero.
        zero = time.time() - time.perf_counter()
        self.add(PROCESS, python=sys.executable, base=base, packages=packages, env=env, zero=zero)

    def add(self, counters: tuple[str, ...], **facts: Any) -> int:
        """Reserve a slot in the counters array for each name, and return the first slot's index.

        A line with the names, that index and `facts` is appended to the events file.
        """
        place, self._used = self._used, self._used + len(counters)
        with (self.folder / f"{self.name}.events").open("a") as file:
            file.write(json.dumps({"place": place, "counters": counters, **facts}) + "\n")
        return place
