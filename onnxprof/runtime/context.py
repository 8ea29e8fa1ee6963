"""The scratch folder and the callbacks that every step of a command is given."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# A progress callback takes a description of the current step, and the fraction that is done.
Progress = Callable[[str, float | None], None]


@dataclass(frozen=True)
class Context:
    """A command's scratch folder and callbacks. The callbacks never run during a timed call."""

    scratch: Path
    progress: Progress = lambda text, fraction: None
    notice: Callable[[str], None] = lambda text: None
    save: Callable[[], None] = lambda: None
    clock: Callable[[], float] = time.perf_counter
    # A quality metric that was passed as a Python function. The settings hold only its name.
    metric: Callable[[Any, Any, Any], Any] | None = None
