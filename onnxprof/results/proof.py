"""What `tune` did to a whole program, as that is saved. It never holds the program's output."""

from typing import Literal

from msgspec import Struct

from onnxprof.results.search import Trial

MODELS_FOLDER = "best-models"
# What noticed that a model's outputs were spoiled. A `failure` is one of the program itself.
Witness = Literal["output", "check", "failure"]


class Difference(Struct, frozen=True):
    """Between what a run printed and what the unchanged runs did."""

    # The lines that could be compared, and those of them that changed.
    lines: int
    changed: int
    # The most that a column's fractions moved on average, for their size.
    moved: float
    # How many values were left out, as times or for differing between unchanged runs.
    ignored: int

    @property
    def share(self) -> float:
        return self.changed / self.lines if self.lines else 0.0


class Edit(Struct, frozen=True):
    """What best.py does to one model."""

    model: str
    # The original's path, if it has a lasting one, and the line that opens it.
    original: str
    opened_at: str
    # The winner's file within the result's folder, and the code that changes the options.
    file: str
    settings: list[str]


class Proof(Struct, omit_defaults=True):
    check: str = ""
    max_error: float | None = None
    max_drop: float | None = None
    # Why the program was not run with the winners. Empty if it was, or if there are none.
    replayed_only: str = ""
    runs: int = 0
    # Whether the last run was not a whole, unchanged one.
    ended_early: bool = False
    # One unchanged run, and the part of it in which any load or call was going on.
    usual_s: float | None = None
    busy_s: float | None = None
    # The whole command's times, in the pairs in which they were taken.
    before_s: list[float] = []
    after_s: list[float] = []
    # Of the run with the winners that differed most.
    difference: Difference | None = None
    # For each changed model. One that is missing was not tried.
    witnesses: dict[str, list[Witness]] = {}
    # Of the settings that only the whole program can judge.
    trials: list[Trial] = []
    edits: list[Edit] = []
    # The text of best.py, and the line that runs the program with it.
    launch: str = ""
    module: str = ""
