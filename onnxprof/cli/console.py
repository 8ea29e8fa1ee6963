"""Progress and warnings on stderr, and the exit statuses."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from onnxprof.text import printable

INCOMPLETE, BAD_INPUT, GATE_TRIPPED, INTERRUPTED = 1, 2, 3, 130
# The bar is drawn between turns, never by a thread, and seldom enough not to count.
REDRAW_S = 0.2
# Where stderr is a log, a line this often shows that the run is alive.
LOG_S = 15.0


def say(text: str) -> None:
    print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr)


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, float | None], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    bar = Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )
    task, due, stage = bar.add_task("Starting", total=1), 0.0, ""

    def update(text: str, fraction: float | None) -> None:
        nonlocal due, stage
        text = printable(text)
        if time.monotonic() < due and (text.split()[0] == stage or not console.is_terminal):
            return
        due = time.monotonic() + (REDRAW_S if console.is_terminal else LOG_S)
        stage = text.split()[0]
        if console.is_terminal:
            # Not before it is needed, since a recorded program has the terminal first.
            bar.start()
            bar.update(task, description=text, completed=min(fraction or 0, 0.999), refresh=True)
        else:
            say(text)

    try:
        yield update
    finally:
        if console.is_terminal:
            bar.stop()
