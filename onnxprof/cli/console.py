"""Shows progress, warnings and questions on stderr, and names the exit statuses."""

import contextlib
import os
import select
import sys
import time
from collections.abc import Callable, Iterator

from onnxprof.text import printable

INCOMPLETE, BAD_INPUT, OVER_LIMIT_STATUS, INTERRUPTED = 1, 2, 3, 130
# The bar is drawn between turns, never by a thread, and seldom enough not to count.
REDRAW_S = 0.2
# Where stderr is a log, a line this often shows that the run is alive.
LOG_S = 15.0
# A terminal can be unattended, so a question waits only this long.
ANSWER_S = 60.0


def say(text: str) -> None:
    print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr)


def _has_a_user() -> bool:
    """Return whether the user can be prompted: this process is in a terminal's foreground."""
    if not (os.isatty(0) and os.isatty(2)):
        return False
    with contextlib.suppress(OSError):
        return sys.platform == "win32" or os.tcgetpgrp(0) == os.getpgrp()
    return False


def _is_yes(question: str) -> bool:
    *lines, last = map(printable, question.split("\n"))
    if sys.platform != "win32":
        import termios

        # What was typed for the program must not answer this.
        termios.tcflush(0, termios.TCIFLUSH)
    print("", *lines, f"{last} [y/N] ", sep="\n", end="", file=sys.stderr)
    if sys.platform != "win32" and not select.select([0], [], [], ANSWER_S)[0]:
        say(f"\nThere was no answer in {ANSWER_S:g} s, which counts as no.")
        return False
    return sys.stdin.readline().strip().lower() in ("y", "yes")


@contextlib.contextmanager
def progress_bar() -> Iterator[tuple[Callable[[str, float | None], None], Callable[[str], bool]]]:
    """Show a progress bar, and yield the functions `update(text, fraction)` and `ask(question)`.

    `ask` hides the bar, and returns whether the user answered yes.
    """
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    is_log = not console.is_terminal
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=is_log)
    task, due, stage = bar.add_task("Starting", total=1), 0.0, ""

    def update(text: str, fraction: float | None) -> None:
        nonlocal due, stage
        text = printable(text)
        if time.monotonic() < due and (text.split()[0] == stage or is_log):
            return
        due = time.monotonic() + (LOG_S if is_log else REDRAW_S)
        stage = text.split()[0]
        if is_log:
            say(text)
        else:
            # The bar only starts now, since a recorded program has the terminal first.
            bar.start()
            bar.update(task, description=text, completed=min(fraction or 0, 0.999), refresh=True)

    def ask(question: str) -> bool:
        if not _has_a_user():
            return False
        bar.stop()
        return _is_yes(question)

    try:
        yield update, ask
    finally:
        if not is_log:
            bar.stop()
