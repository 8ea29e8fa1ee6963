"""Shows progress, warnings and questions on stderr, and names the exit statuses."""

import contextlib
import os
import select
import sys
import time
from typing import TYPE_CHECKING, Any

from onnxprof.text import printable

if TYPE_CHECKING:
    from onnxprof.report.summary import Table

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


class Display:
    """A progress bar under the latencies so far, or occasional lines if stderr is no terminal."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        console = Console(stderr=True)
        self._is_log = not console.is_terminal
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
        self._bar = Progress(*columns, console=console)
        self._task = self._bar.add_task("Starting", total=1)
        self._live = Live(console=console, auto_refresh=False, transient=True)
        self._table: Table | None = None
        self._due, self._stage = 0.0, ""

    def progress(self, text: str, fraction: float | None) -> None:
        text = printable(text)
        if time.monotonic() < self._due and (text.split()[0] == self._stage or self._is_log):
            return
        self._due = time.monotonic() + (LOG_S if self._is_log else REDRAW_S)
        self._stage = text.split()[0]
        if self._is_log:
            say(text)
        else:
            self._bar.update(self._task, description=text, completed=min(fraction or 0, 0.999))
            self._redraw()

    def show(self, table: "Table") -> None:
        before, self._table = len(self._table.rows) if self._table else 0, table
        if self._is_log and not before:
            case, ms = table.rows[0][:2]
            say(f"First result ({case}): {ms} ms a call. Still measuring.")
        elif not self._is_log and len(table.rows) > before:
            self._redraw()

    def _redraw(self) -> None:
        from rich.console import Group

        parts: list[Any] = []
        if self._table:
            from onnxprof.report.terminal import draw_table

            parts = draw_table(self._table, self._live.console.width)
        # The display only starts now, since a recorded program has the terminal first.
        self._live.start()
        self._live.update(Group(*parts, self._bar), refresh=True)

    def ask(self, question: str) -> bool:
        """Hide the bar, and return whether the user answered yes."""
        if not _has_a_user():
            return False
        self.close()
        return _is_yes(question)

    def close(self) -> None:
        self._live.stop()
