"""Holds a run of a program against its unchanged runs: the work that it does, and its answers."""

from dataclasses import dataclass
from pathlib import Path

from onnxprof.results.program_validation import Difference
from onnxprof.text import counted
from onnxprof.tuner.program.printed_output import difference
from onnxprof.tuner.program.runner import Ran
from onnxprof.tuner.program.written_files import File, file_differences, partners

# The files of this many unchanged runs are held, which shows what in them varies by itself.
HELD_RUNS = 3


@dataclass(frozen=True)
class RunDifference:
    printed: Difference
    # One for each type of file, and the number of files that differ from run to run by themselves.
    files: list[Difference]
    uncompared: int

    @property
    def parts(self) -> dict[Difference, str]:
        """Each difference, with words for where its lines are."""
        return dict.fromkeys(self.files, "in the program's files") | {
            self.printed: "that the program prints"
        }

    @property
    def has_answers(self) -> bool:
        return any(part.has_answers for part in self.parts)


class UnchangedRuns:
    def __init__(self, first: Ran) -> None:
        self._first, self._printed = first, [first.printed]
        self._files: list[list[File]] = [list(first.files)]
        # What any run has written is the program's own to remove.
        self._written = set(first.effects.written)
        # What only a run with the winners has written.
        self._unusual: dict[Path, None] = {}

    def strays(self) -> list[Path]:
        """The files that runs with the winners have left under names that no other run uses."""
        return [path for path in self._unusual if path.exists()]

    def add_changed(self, ran: Ran) -> list[Path]:
        """Take in a run with the winners. Returns the files that it destroyed."""
        self._unusual |= dict.fromkeys(ran.effects.written.keys() - self._written)
        return self._destroyed(ran)

    def _destroyed(self, ran: Ran) -> list[Path]:
        """The files that a further run removed, and that no run had written."""
        made = {folder for path in self._written for folder in (path, *path.parents)}
        self._written |= set(ran.effects.written)
        return [path for path in ran.effects.removed if path not in made]

    def add(self, ran: Ran) -> str:
        """Take in an unchanged run. Returns how its work differed from the first's, if it did."""
        first = self._first
        self._printed.append(ran.printed)
        self._files = [*self._files, list(ran.files)][-HELD_RUNS:]
        if ran.failure:
            return f"it {ran.failure}"
        if ran.calls != first.calls:
            return f"it made {counted(ran.calls, 'call')} to its models instead of {first.calls:,}"
        if ran.checksum != first.checksum:
            return "it gave its models other inputs than the first time"
        if destroyed := self._destroyed(ran):
            return f"it removed {counted(len(destroyed), 'more file')}"
        if len(ran.files) > len(first.files):
            return f"it wrote {counted(len(ran.files), 'file')} instead of {len(first.files):,}"
        pairs = zip(ran.files, partners(ran.files, first.files), strict=True)
        if any(earlier and file.rows != earlier.rows for file, earlier in pairs):
            return "it changed the number of rows in a database"
        return ""

    def compare(self, ran: Ran, tolerance: float) -> RunDifference:
        printed = difference(self._printed, ran.printed, tolerance)
        return RunDifference(printed, *file_differences(self._files, ran.files, tolerance))
