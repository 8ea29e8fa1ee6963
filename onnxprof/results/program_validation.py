"""The saved result of validating a tuned program. It never holds the program's output."""

from msgspec import Struct

from onnxprof.results.tune import Trial

MODELS_FOLDER = "best-models"


class Difference(Struct, frozen=True):
    """How a program's output, printed or written to files, differs after tuning from before."""

    # The lines that could be compared, and those of them that changed. A row of an array counts as
    # a line, and so does a whole file that is not text.
    lines: int
    changed: int
    # The largest mean change of a column of decimal numbers, relative to that column's size.
    moved: float
    # How many values were left out, as times or for differing between unchanged runs.
    ignored: int
    # Whether the lines look like the program's results, and not only like its progress.
    has_answers: bool = False

    @property
    def share(self) -> float:
        return self.changed / self.lines if self.lines else 0.0


class Edit(Struct, frozen=True):
    """How the generated script best.py changes one of a program's models or its session options."""

    model: str
    # The original's path, if it has a lasting one, and the line that opens it.
    original: str
    opened_at: str
    # The winner's file within the result's folder, and the code that changes the options.
    file: str
    settings: list[str]


class ProgramValidation(Struct, omit_defaults=True):
    check: str = ""
    max_error: float | None = None
    max_drop: float | None = None
    # Why the program was not run with the winners. Empty if it was, or if there are none.
    replayed_only: str = ""
    # Whether it was not run because the user had not allowed a rerun.
    needs_rerun: bool = False
    runs: int = 0
    # Whether the last run was anything but a complete run of the unchanged program.
    ended_early: bool = False
    # One unchanged run, and the part of it in which any load or call was going on.
    usual_s: float | None = None
    busy_s: float | None = None
    # The whole command's times, in the pairs in which they were taken.
    before_s: list[float] = []
    after_s: list[float] = []
    # The same pairs' times in loads and calls.
    before_busy_s: list[float] = []
    after_busy_s: list[float] = []
    # In the printed output and in the files, each from the tuned run that differed most.
    difference: Difference | None = None
    file_difference: Difference | None = None
    # What validated the program's answers: "check", "output", both, or neither.
    checked_by: list[str] = []
    # Descriptions of the files that tuned runs removed, and of those that only they wrote.
    lost_files: str = ""
    stray_files: str = ""
    # The trials of settings that can only be judged on the whole program.
    trials: list[Trial] = []
    edits: list[Edit] = []
    # The text of best.py, and the line that runs the program with it.
    launch: str = ""
    module: str = ""
