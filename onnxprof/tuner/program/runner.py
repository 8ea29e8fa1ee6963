"""Runs a user's program: once to record it, and then again with and without the tuned models."""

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
from typing import Any

from onnxprof.profiler.program.events import elapsed_s, read_logs, total
from onnxprof.profiler.program.launcher import run_program
from onnxprof.profiler.program.process import Ending, in_a_thread, run_command
from onnxprof.runtime.context import Context
from onnxprof.runtime.recorder.effects import EFFECTS, GUARD
from onnxprof.runtime.recorder.input_store import FOR_TUNING, KEEP_NONE
from onnxprof.tuner.program.effects import Effects, EffectWatcher
from onnxprof.tuner.program.export import Swap, write_site
from onnxprof.tuner.program.written_files import WrittenFile, read_files

# Only this much of what a program prints is compared.
MAX_PRINTED_BYTES = 1_000_000
SHOW_S = 0.1
# A rerun is killed once it has taken this many times as long as the first run, plus these seconds.
TIMEOUT_FACTOR, TIMEOUT_MARGIN_S = 3, 10.0
# A test suite's first run can be much quicker than one that fails.
CHECK_TIMEOUT_MARGIN_S = 60.0


@dataclass(frozen=True)
class ProgramRun:
    """One run of a program: its duration, its printed output and the files that it wrote."""

    seconds: float
    printed: str = ""
    # Its time in loads and calls, the number of its calls, and a checksum of all their inputs.
    busy_s: float = 0.0
    calls: int = 0
    checksum: int = 0
    effects: Effects = field(default_factory=Effects)
    files: Sequence[WrittenFile] = ()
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
    """Runs a command repeatedly on the same stdin. Stopping a rerun raises `KeyboardInterrupt`."""

    def __init__(
        self, command: Sequence[str], check: str, context: Context, results: Sequence[Path]
    ) -> None:
        """Prepare to run `command` and the --check command. Changes under `results` are ignored."""
        self.command, self._check, self._context = command, check, context
        self._own = [context.scratch, *results]
        self._folder = folder = Path(tempfile.mkdtemp(dir=context.scratch))
        self._input, self._printed, self._errors = folder / "in", folder / "out", folder / "err"
        self._input.touch()
        # Where this command's own input began, if that is a file.
        self._input_at: int | None = None
        self._limits_s: dict[str, float] = {}
        self._started_ns = time.time_ns()
        self.runs = 0
        # The hashes of all the program's models, as `best_module` takes them.
        self.left_alone: set[str] = set()
        # Whether the last run was a whole, unchanged one, and whether any printed too much.
        self.ended_unchanged, self.printed_more = True, False

    def record(self, folder: Path) -> tuple[Ending, ProgramRun]:
        """Run the program for the first time, showing its output and saving its models' inputs.

        The files that it wrote are not read, so `files` is empty in the result.
        """
        with (
            self._first_input() as stdin,
            self._printed.open("wb") as stdout,
            in_a_thread(self._show),
        ):
            ending, run = self._watched(folder, FOR_TUNING, stdin=stdin, stdout=stdout)
        self._limits_s["program"] = TIMEOUT_FACTOR * ending.seconds + TIMEOUT_MARGIN_S
        return ending, run

    def _watched(self, folder: Path, keep: str, **more: Any) -> tuple[Ending, ProgramRun]:
        """Run the program while recording its model calls and side effects.

        Every run is recorded, so that the overhead cancels out when their times are compared.
        """
        self.runs += 1
        (folder / EFFECTS).touch()
        watch = EffectWatcher(self.command, self._own)
        ending = run_program(self.command, folder, keep, **more)
        logs = read_logs(folder).values()
        processes = [events[0] for events in logs]
        return ending, ProgramRun(
            ending.seconds,
            self._text(),
            busy_s=min(elapsed_s(processes), ending.seconds),
            calls=int(sum(event["counts"].get("calls", 0) for events in logs for event in events)),
            checksum=int(total(processes, "checksum")) % 2**32,
            effects=watch.effects(folder),
            failure=_failure(ending),
        )

    def _show(self, ended: threading.Event) -> None:
        """Copy the program's output to stderr as it comes, since it may hold prompts or errors."""
        with contextlib.suppress(OSError), self._printed.open("rb") as file:
            last = False
            while not last:
                last = ended.wait(SHOW_S)
                with os.fdopen(2, "wb", closefd=False) as stderr:
                    shutil.copyfileobj(file, stderr)

    @contextlib.contextmanager
    def _first_input(self) -> Iterator[int | None]:
        """Yield the stdin for the program's first run, and save any piped data for later runs."""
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
            data = file.read(MAX_PRINTED_BYTES + 1)
        self.printed_more |= len(data) > MAX_PRINTED_BYTES
        whole = data.rpartition(b"\n")[0] if len(data) > MAX_PRINTED_BYTES else data
        return whole.decode(errors="surrogateescape")

    def _last_error(self) -> str:
        text = self._errors.read_bytes()[-2000:].decode(errors="replace")
        return text.strip().rpartition("\n")[2][:200]

    def run(self, swaps: Sequence[Swap] = (), checked: bool = False) -> ProgramRun:
        """Rerun the program with the tuned models in `swaps`, and then --check if `checked`."""
        folder, site = Path(tempfile.mkdtemp(dir=self._folder)), ""
        if swaps:
            write_site(swaps, self.left_alone, Path(site := tempfile.mkdtemp(dir=self._folder)))
            # Another answer can make a program delete a file that it usually keeps.
            (folder / GUARD).write_text(str(self._started_ns), encoding="ascii")
        what = "with the tuned models" if swaps else "unchanged"
        self._context.progress(f"Running the program {what}", None)
        self.ended_unchanged = False
        with (
            self._input.open("rb") as kept,
            self._printed.open("wb") as out,
            self._errors.open("wb") as errors,
        ):
            if self._input_at is not None:
                os.lseek(0, self._input_at, os.SEEK_SET)
            stdin = kept if self._input_at is None else None
            streams = {"stdin": stdin, "stdout": out, "stderr": errors}
            limit_s = self._limits_s["program"]
            ending, run = self._watched(folder, KEEP_NONE, site=site, timeout_s=limit_s, **streams)
        if ending.stopped:
            raise KeyboardInterrupt
        self.ended_unchanged = not swaps and not ending.status
        marks = {swap.original.name: Path(site, f"swapped-{n}") for n, swap in enumerate(swaps)}
        missed = tuple(name for name, mark in marks.items() if not mark.exists())
        run = replace(run, files=read_files(run.effects), missed=missed)
        if run.failure and (said := self._last_error()):
            self._context.notice(f"Run {what}, the program {run.failure}: {said}")
        return self.checked(run, site) if checked and not run.failure else run

    def checked(self, run: ProgramRun, site: str = "") -> ProgramRun:
        """Run the --check command with the program's last stdout as its stdin.

        Return `run` with the check's outcome added. `site` is a folder to put on PYTHONPATH, so
        that the check uses the tuned models too.
        """
        if not self._check:
            return run
        self._context.progress("Checking with --check", None)
        with self._printed.open("rb") as stdin, self._errors.open("wb") as out:
            streams: dict[str, Any] = {"stdin": stdin, "stdout": out, "stderr": subprocess.STDOUT}
            ending = run_command(self._check, site, self._limits_s.get("check"), **streams)
        if ending.stopped:
            raise KeyboardInterrupt
        self._limits_s.setdefault("check", TIMEOUT_FACTOR * ending.seconds + CHECK_TIMEOUT_MARGIN_S)
        failure, seconds = _failure(ending), ending.seconds
        return replace(run, check_failure=failure, check_s=seconds, last_error=self._last_error())
