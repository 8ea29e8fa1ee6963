"""Shows progress and the latencies so far in Jupyter. Anywhere else, the library prints nothing."""

import contextlib
import html
import logging
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from onnxprof.report.command_run import Run
from onnxprof.report.page import notebook_html, table_html
from onnxprof.report.summary import Table
from onnxprof.report.view import view_of
from onnxprof.results.settings import FilePath

# Each update wakes the browser, which may share the cores that are being measured.
UPDATE_S = 1.0
_LOG = logging.getLogger("onnxprof")


class _Cell:
    """The output area of a notebook's cell while a command runs."""

    def __init__(self, draw: Callable[[str], Any]) -> None:
        self._draw, self._due, self._rows = draw, 0.0, 0
        self._notices, self._table, self._bar = "", "", ""

    def _redraw(self, now: bool) -> None:
        if now or time.monotonic() >= self._due:
            self._draw(self._notices + self._table + self._bar)
            self._due = time.monotonic() + UPDATE_S

    def progress(self, text: str, fraction: float | None) -> None:
        value = "" if fraction is None else f' value="{fraction:.2f}"'
        self._bar = f"<progress{value}></progress> {html.escape(text)}"
        self._redraw(False)

    def notice(self, text: str) -> None:
        _LOG.info(text)
        self._notices += f"<pre>{html.escape(text)}</pre>"
        self._redraw(True)

    def show(self, table: Table) -> None:
        self._table, is_longer = table_html(table), len(table.rows) > self._rows
        self._rows = len(table.rows)
        self._redraw(is_longer)


@contextlib.contextmanager
def library_run(out: FilePath | None) -> Iterator[Run]:
    """Yield the `Run` for a public function. In a notebook, it is shown until the block ends."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not hasattr(shell, "kernel"):
        yield Run(out, notice=_LOG.info)
        return
    from IPython.display import HTML, display

    handle = display(HTML(""), display_id=True)
    cell = _Cell(lambda text: handle.update(HTML(text)))
    run = Run(out, cell.progress, cell.notice, show=cell.show)
    try:
        yield run
    finally:
        # After an interrupt no result is returned, so this is where the user sees it.
        is_kept = run.recording.interrupted and run.recording.has_results
        handle.update(HTML(notebook_html(view_of(run.recording).summary) if is_kept else ""))
