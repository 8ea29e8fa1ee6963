"""Runs a user's program: once to record it, and if allowed, again with and without the winners."""

import contextlib
import os
import shutil
import stat
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from onnxprof.profiler.program.events import elapsed_s, read_logs, total
from onnxprof.profiler.program.launcher import run_program
from onnxprof.profiler.program.process import Ending, in_a_thread, run_command
from onnxprof.runtime.context import Context
from onnxprof.runtime.recorder.effects import EFFECTS, GUARD
from onnxprof.runtime.recorder.input_store import FOR_TUNING, KEEP_NONE
from onnxprof.tuner.program.effects import Effects, Watch
from onnxprof.tuner.program.export import Swap, write_site
from onnxprof.tuner.program.written_files import File, read_files

# Only this much of what a program prints is compared.
MOST_PRINTED_BYTES = 1_000_000
SHOW_S = 0.1
# A later run is ended once it has taken this many times as long as the first, and these seconds.
PATIENCE, PATIENCE_S = 3, 10.0
# A test suite's first run can be much quicker than one that fails.
CHECK_PATIENCE_S = 60.0


@dataclass(frozen=True)
class Ran:
    seconds: float
    printed: str = ""
    # Its time in loads and calls, the number of its calls, and a checksum of all their inputs.
    busy_s: float = 0.0
    calls: int = 0
    checksum: int = 0
    effects: Effects = field(default_factory=Effects)
    files: Sequence[File] = ()
    # Words for how the program failed, and for how the user's check did. Empty if it did not.
    failure: str = ""
    check_failure: str = ""
    check_s: float = 0.0
    # The last line that the check printed. It can hold a secret, so it is shown but never saved.
    last_error: str = ""
    # The names of the models for which no winner was opened.
    missed: tuple[str, ...] = ()


def _failure(ending: Ending) -> str:
    if ending.timed_out:
        return f"did not end within {ending.seconds:.0f} s"
    return f"failed with status {ending.status}" if ending.status else ""


class Runner:
    """Its methods raise `KeyboardInterrupt` if the user ends a run after the first."""

    def __init__(
        self, command: Sequence[str], check: str, context: Context, results: Sequence[Path]
    ) -> None:
        """The `results` folders are onnxprof's, so what changes in them is not the program's."""
        self.command, self._check, self._context = command, check, context
        self._own = [context.scratch, *results]
        self._folder = Path(tempfile.mkdtemp(dir=context.scratch))
        self._input, self._printed, self._errors = (self._folder / x for x in ("in", "out", "err"))
        self._input.touch()
        # Where this command's own input began, if that is a file.
        self._input_at: int | None = None
        self._limits_s: dict[str, float] = {}
        self._started_ns = time.time_ns()
        self.runs, self.left_alone = 0, set[str]()
        # Whether the last run was a whole, unchanged one, and whether any printed too much.
        self.ended_unchanged, self.printed_more = True, False

    def record(self, folder: Path) -> tuple[Ending, Ran]:
        """The first run, which the user sees, and whose inputs are kept. Its files are not read."""
        with (
            self._first_input() as stdin,
            self._printed.open("wb") as stdout,
            in_a_thread(self._show),
        ):
            ending, ran = self._watched(folder, FOR_TUNING, stdin=stdin, stdout=stdout)
        self._limits_s["program"] = PATIENCE * ending.seconds + PATIENCE_S
        return ending, ran

    def _watched(self, folder: Path, keep: str, **more: Any) -> tuple[Ending, Ran]:
        """Every run has the recorder in it, so that its small cost is the same with the winners."""
        self.runs += 1
        (folder / EFFECTS).touch()
        watch = Watch(self.command, self._own)
        ending = run_program(self.command, folder, keep, **more)
        logs = read_logs(folder).values()
        processes = [events[0] for events in logs]
        return ending, Ran(
            ending.seconds,
            self._text(),
            busy_s=min(elapsed_s(processes), ending.seconds),
            calls=int(sum(event["counts"].get("calls", 0) for events in logs for event in events)),
            checksum=int(total(processes, "checksum")) % 2**32,
            effects=watch.effects(folder),
            failure=_failure(ending),
        )

    def _show(self, ended: threading.Event) -> None:
        """What it prints is copied to stderr as it comes, since it may ask or say why it fails."""
        with contextlib.suppress(OSError), self._printed.open("rb") as file:
            last = False
            while not last:
                last = ended.wait(SHOW_S)
                with os.fdopen(2, "wb", closefd=False) as stderr:
                    shutil.copyfileobj(file, stderr)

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

    def _last_error(self) -> str:
        text = self._errors.read_bytes()[-2000:].decode(errors="replace")
        return text.strip().rpartition("\n")[2][:200]

    def run(self, swaps: Sequence[Swap] = (), checked: bool = False) -> Ran:
        """Run it again, with these winners swapped in. `checked` runs the user's check after it."""
        folder, site = Path(tempfile.mkdtemp(dir=self._folder)), ""
        if swaps:
            write_site(swaps, self.left_alone, Path(site := tempfile.mkdtemp(dir=self._folder)))
            # Another answer can make a program delete a file that it usually keeps.
            (folder / GUARD).write_text(str(self._started_ns), encoding="ascii")
        what = "with the winners" if swaps else "unchanged"
        self._context.progress(f"Running the program {what}", None)
        self.ended_unchanged = False
        with (
            self._input.open("rb") as kept,
            self._printed.open("wb") as out,
            self._errors.open("wb") as errors,
        ):
            stdin: IO[Any] | None = kept
            if self._input_at is not None:
                stdin, _ = None, os.lseek(0, self._input_at, os.SEEK_SET)
            streams = {"stdin": stdin, "stdout": out, "stderr": errors}
            limit_s = self._limits_s["program"]
            ending, ran = self._watched(folder, KEEP_NONE, site=site, timeout_s=limit_s, **streams)
        if ending.stopped:
            raise KeyboardInterrupt
        self.ended_unchanged = not swaps and not ending.status
        missed = (x for n, x in enumerate(swaps) if not Path(site, f"swapped-{n}").exists())
        names = tuple(swap.original.name for swap in missed)
        ran = replace(ran, files=read_files(ran.effects), missed=names)
        if ran.failure and (said := self._last_error()):
            self._context.notice(f"Run {what}, the program {ran.failure}: {said}")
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
        failure, seconds = _failure(ending), ending.seconds
        return replace(ran, check_failure=failure, check_s=seconds, last_error=self._last_error())
