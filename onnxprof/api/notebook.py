"""Shows a progress bar in Jupyter. Anywhere else, the library prints nothing."""

import contextlib
import html
import sys
import time
from collections.abc import Iterator

from onnxprof.runtime.context import Progress

# Each update wakes the browser, which may share the cores that are being measured.
UPDATE_S = 1.0


@contextlib.contextmanager
def notebook_progress() -> Iterator[Progress]:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not hasattr(shell, "kernel"):
        yield lambda text, fraction: None
        return
    from IPython.display import HTML, display

    handle, due = display(HTML(""), display_id=True), 0.0

    def update(text: str, fraction: float | None) -> None:
        nonlocal due
        if time.monotonic() >= due:
            value = "" if fraction is None else f' value="{fraction:.2f}"'
            handle.update(HTML(f"<progress{value}></progress> {html.escape(text)}"))
            due = time.monotonic() + UPDATE_S

    try:
        yield update
    finally:
        handle.update(HTML(""))
