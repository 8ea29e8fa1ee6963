"""What every step of a command is given: room for files, and ways to report back."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Takes what is happening, and the fraction of it that is done.
Progress = Callable[[str, float | None], None]


@dataclass(frozen=True)
class Context:
    """The callbacks run between turns, so that they never disturb a timed call."""

    scratch: Path
    progress: Progress = lambda text, fraction: None
    notice: Callable[[str], None] = lambda text: None
    save: Callable[[], None] = lambda: None
    clock: Callable[[], float] = time.perf_counter
    # A metric that was passed from Python, which the settings only name.
    metric: Callable[[Any, Any, Any], Any] | None = None
