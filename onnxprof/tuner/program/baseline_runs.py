"""Compares a program's output and side effects with those of its runs with the original models."""

from dataclasses import dataclass
from pathlib import Path

from onnxprof.results.program_validation import Difference
from onnxprof.text import counted
from onnxprof.tuner.program.printed_output import difference
from onnxprof.tuner.program.runner import ProgramRun
from onnxprof.tuner.program.written_files import WrittenFile, file_differences, partners

# The files of this many unchanged runs are kept, to show what in them varies from run to run.
HELD_RUNS = 3


@dataclass(frozen=True)
class RunDifference:
    printed: Difference
    # One for each type of file.
    files: list[Difference]
    # The number of files that cannot be compared, as they differ even between unchanged runs.
    uncompared: int

    @property
    def parts(self) -> dict[Difference, str]:
        """Map each difference to a phrase for where it is, such as "in the program's files"."""
        in_files = dict.fromkeys(self.files, "in the program's files")
        return in_files | {self.printed: "that the program prints"}

    @property
    def has_answers(self) -> bool:
        return any(part.has_answers for part in self.parts)


class UnchangedRuns:
    """What a program printed and wrote in the runs with its original models."""

    def __init__(self, first: ProgramRun) -> None:
        self._first, self._printed = first, [first.printed]
        self._files: list[list[WrittenFile]] = [list(first.files)]
        # What any run has written is the program's own to remove.
        self._written = set(first.effects.written)
        # What only a run with the winners has written.
        self._unusual: set[Path] = set()

    def strays(self) -> list[Path]:
        """Return the leftover files that were only written in runs with the tuned models."""
        return sorted(path for path in self._unusual if path.exists())

    def add_changed(self, run: ProgramRun) -> list[Path]:
        """Record a run with the tuned models, and return the user's files that it deleted."""
        self._unusual |= run.effects.written.keys() - self._written
        return self._destroyed(run)

    def _destroyed(self, run: ProgramRun) -> list[Path]:
        """Return the user's files that `run` deleted, which are those that no earlier run wrote.

        Also remember the files that `run` wrote, since later runs may delete those.
        """
        made = {folder for path in self._written for folder in (path, *path.parents)}
        self._written |= set(run.effects.written)
        return [path for path in run.effects.removed if path not in made]

    def add(self, run: ProgramRun) -> str:
        """Record a run with the original models. Say how it differed from the first run, or ""."""
        first = self._first
        self._printed.append(run.printed)
        self._files = [*self._files, list(run.files)][-HELD_RUNS:]
        if run.failure:
            return f"it {run.failure}"
        if run.calls != first.calls:
            return f"it made {counted(run.calls, 'call')} to its models instead of {first.calls:,}"
        if run.checksum != first.checksum:
            return "it gave its models other inputs than the first time"
        if destroyed := self._destroyed(run):
            return f"it removed {counted(len(destroyed), 'more file')}"
        if len(run.files) > len(first.files):
            return f"it wrote {counted(len(run.files), 'file')} instead of {len(first.files):,}"
        pairs = zip(run.files, partners(run.files, first.files), strict=True)
        if any(earlier and file.rows != earlier.rows for file, earlier in pairs):
            return "it changed the number of rows in a database"
        return ""

    def compare(self, run: ProgramRun, tolerance: float) -> RunDifference:
        printed = difference(self._printed, run.printed, tolerance)
        return RunDifference(printed, *file_differences(self._files, run.files, tolerance))
