"""Runs a user's program again and again: unchanged, with winners swapped in, or spoiled."""

import contextlib
import os
import stat
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from onnxprof.measure.context import Context
from onnxprof.program.events import elapsed_s, read_logs
from onnxprof.program.handing_over import Swap, write_site
from onnxprof.program.launching import run_program
from onnxprof.program.process import Ending, in_a_thread, run_command
from onnxprof.recorder.keeping import FOR_TUNING, KEEP_NONE

# Only this much of what a program prints is compared.
MOST_PRINTED_BYTES = 1_000_000
SHOW_S = 0.1
# A later run is ended once it has taken this many times as long as the first, and these seconds.
PATIENCE, PATIENCE_S = 3, 10.0
# A check that runs the models on spoiled outputs can take long to fail.
CHECK_PATIENCE_S = 60.0
UNCHANGED = "unchanged"


@dataclass(frozen=True)
class Ran:
    seconds: float
    printed: str = ""
    # Words for how the program failed, and for how the user's check did. Empty if it did not.
    failure: str = ""
    check_failure: str = ""
    check_s: float = 0.0
    # The names of the models for which no winner was opened.
    missed: tuple[str, ...] = ()


def _failure(ending: Ending, errors: Path) -> str:
    if ending.timed_out:
        return f"did not end within {ending.seconds:.0f} s"
    last = errors.read_bytes()[-2000:].decode(errors="replace").strip().rpartition("\n")[2]
    said = f" ({last[:200]})" if last else ""
    return f"failed with status {ending.status}{said}" if ending.status else ""


class Runner:
    """Its methods raise `KeyboardInterrupt` if the user ends a run after the first."""

    def __init__(self, command: Sequence[str], check: str, context: Context) -> None:
        self.command, self._check, self._context = command, check, context
        self._folder = Path(tempfile.mkdtemp(dir=context.scratch))
        self._input, self._printed, self._errors = (self._folder / x for x in ("in", "out", "err"))
        self._input.touch()
        # Where this command's own input began, if that is a file.
        self._input_at: int | None = None
        self._limits_s: dict[str, float] = {}
        self.runs, self.left_alone = 0, set[str]()
        # Whether the last run was a whole, unchanged one, and whether any printed too much.
        self.ended_unchanged, self.printed_more = True, False

    def record(self, folder: Path) -> tuple[Ending, Ran]:
        """The first run, which the user sees, and whose inputs are kept."""
        self.runs += 1
        with (
            self._first_input() as stdin,
            self._printed.open("wb") as stdout,
            in_a_thread(self._show),
        ):
            ending = run_program(self.command, folder, FOR_TUNING, stdin=stdin, stdout=stdout)
        self._limits_s["program"] = PATIENCE * ending.seconds + PATIENCE_S
        return ending, Ran(ending.seconds, self._text())

    def _show(self, ended: threading.Event) -> None:
        """What it prints is copied to stderr as it comes, since it may ask or say why it fails."""
        with contextlib.suppress(OSError), self._printed.open("rb") as file:
            last = False
            while not last and file.tell() < MOST_PRINTED_BYTES:
                last = ended.wait(SHOW_S)
                with os.fdopen(2, "wb", closefd=False) as stderr:
                    stderr.write(file.read(MOST_PRINTED_BYTES))

    @contextlib.contextmanager
    def _first_input(self) -> Iterator[int | None]:
        """What comes through a pipe is also kept, so that every run reads the same."""
        mode = 0
        with contextlib.suppress(OSError):
            mode = os.fstat(0).st_mode
        if stat.S_ISREG(mode):
            self._input_at = os.lseek(0, 0, os.SEEK_CUR)
        if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
            yield None
            return
        reading, writing = os.pipe()

        def pass_on() -> None:
            with contextlib.suppress(OSError), os.fdopen(writing, "wb") as pipe:
                while block := os.read(0, 1 << 16):
                    with self._input.open("ab") as kept:
                        kept.write(block)
                    pipe.write(block)
                    pipe.flush()

        threading.Thread(target=pass_on, daemon=True).start()
        try:
            yield reading
        finally:
            os.close(reading)

    def _text(self) -> str:
        with self._printed.open("rb") as file:
            data = file.read(MOST_PRINTED_BYTES + 1)
        self.printed_more |= len(data) > MOST_PRINTED_BYTES
        whole = data.rpartition(b"\n")[0] if len(data) > MOST_PRINTED_BYTES else data
        return whole.decode(errors="surrogateescape")

    def _again(self, what: str, start: Callable[..., Ending]) -> Ran:
        self.runs, self.ended_unchanged = self.runs + 1, False
        self._context.progress(f"Running the program {what}", None)
        with (
            self._input.open("rb") as kept,
            self._printed.open("wb") as out,
            self._errors.open("wb") as errors,
        ):
            stdin: IO[Any] | None = kept
            if self._input_at is not None:
                stdin, _ = None, os.lseek(0, self._input_at, os.SEEK_SET)
            ending = start(
                timeout_s=self._limits_s["program"], stdin=stdin, stdout=out, stderr=errors
            )
        if ending.stopped:
            raise KeyboardInterrupt
        self.ended_unchanged = what == UNCHANGED and not ending.status
        return Ran(ending.seconds, self._text(), _failure(ending, self._errors))

    def timed(self) -> tuple[Ran, float, int]:
        """An unchanged run, with its seconds in the runtime and its number of calls."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        ran = self._again(
            UNCHANGED, lambda **more: run_program(self.command, folder, KEEP_NONE, **more)
        )
        logs = read_logs(folder).values()
        calls = sum(each["counts"].get("calls", 0) for events in logs for each in events)
        return ran, elapsed_s([events[0] for events in logs]), int(calls)

    def run(self, swaps: Sequence[Swap] = (), spoil: bool = False, checked: bool = False) -> Ran:
        site = tempfile.mkdtemp(dir=self._folder) if swaps else ""
        if swaps:
            write_site(swaps, self.left_alone, Path(site), spoil)
        what = "with spoiled outputs" if spoil else "with the winners" if swaps else UNCHANGED
        ran = self._again(what, lambda **more: run_command(self.command, site, **more))
        missed = (x for n, x in enumerate(swaps) if not Path(site, f"swapped-{n}").exists())
        ran = replace(ran, missed=tuple(each.original.name for each in missed))
        return self.checked(ran, site) if checked and not ran.failure else ran

    def checked(self, ran: Ran, site: str = "") -> Ran:
        """The check reads what the last run printed. Any Python in it gets that run's models."""
        if not self._check:
            return ran
        self._context.progress("Checking with --check", None)
        with self._printed.open("rb") as stdin, self._errors.open("wb") as out:
            streams: dict[str, Any] = {"stdin": stdin, "stdout": out, "stderr": subprocess.STDOUT}
            ending = run_command(self._check, site, self._limits_s.get("check"), **streams)
        if ending.stopped:
            raise KeyboardInterrupt
        self._limits_s.setdefault("check", PATIENCE * ending.seconds + CHECK_PATIENCE_S)
        return replace(ran, check_failure=_failure(ending, self._errors), check_s=ending.seconds)
