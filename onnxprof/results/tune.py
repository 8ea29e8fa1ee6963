"""What `tune` was asked for, what it tried and what it chose, as that is saved."""

from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct, field

from onnxprof.results.score import Score
from onnxprof.results.turn import Turn

# The reason of a trial for which there was no time.
OUT_OF_TIME = "--budget ran out"


class Change(Struct, frozen=True, omit_defaults=True):
    """One difference from the baseline: a rule's fix, or another value of a setting."""

    name: str
    # Changes with the same slot exclude each other. That of a setting is its field in `Case`.
    slot: str
    rule: str = ""
    value: int | str | None = None
    provider_options: tuple[tuple[str, str], ...] = ()
    # Whether it is large enough to make other changes worth another trial.
    alters_picture: bool = False
    # A mixed precision keeps this share of the whole one's error, by leaving these layers in float.
    error_share: float = 1.0
    excluded: tuple[str, ...] = ()

    @property
    def is_mixed(self) -> bool:
        return bool(self.rule) and self.name != self.rule


# The baseline with some changes, which are in the order of their slots.
Candidate = tuple[Change, ...]


class Outcome(StrEnum):
    KEPT = "kept"
    NO_GAIN = "no gain"
    OVER_LIMIT = "over the error limit"
    FAILED = "failed"
    NOT_TRIED = "not tried"
    INCONCLUSIVE = "inconclusive"
    OVER_OTHER_LIMIT = "over a limit"
    NOT_PROVEN = "not proven"


class Trial(Struct, frozen=True, omit_defaults=True):
    """One try of one change. Results of early releases have one for each fix, and no `change`."""

    fix: str
    layers: list[str]
    status: Outcome
    reason: str = ""
    # The candidate's time over that of the best until then, and the ends of that ratio's interval.
    ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None
    output_error: float | None = None
    error_samples: int | None = None
    # The part of the error that is this change's own, and how long the trial took.
    added_error: float | None = None
    seconds: float | None = None
    change: Change | None = None
    candidate: Candidate = ()
    # Whether it was stopped for taking too long.
    stopped: bool = False
    # The raw times of the best until then, and of the candidate.
    best_turns: list[Turn] = []
    turns: list[Turn] = []
    score: Score | None = None
    # Whether something else than its error or its drop rules it out.
    faulty: bool = False
    # Whether its change was part of a program's winner, and was taken out again.
    taken_out: bool = False
    # The upper confidence bound on its drop, if it is lossy and was validated.
    drop_bound: float | None = None
    # Whether it failed a validation that it had enough samples to pass.
    refuted: bool = False


class AgainstPyTorch(Struct, frozen=True):
    """The raw times of PyTorch and of the winner, which took turns."""

    provider: str
    threads: int | None
    turns: list[Turn]
    best_turns: list[Turn]


class Search(Struct, omit_defaults=True):
    """What `tune` was asked for and what it chose. Cases are indices into the measurements."""

    goal: Literal["throughput", "latency", "capacity"]
    max_p95_ms: float | None = None
    max_error: float | None = None
    default: int | None = None
    best: int | None = None
    nearest_miss: int | None = None
    # Whether the winner runs a converted or rebatched copy, saved as best.onnx.
    changed_model: bool = False
    # Whether other programs disturbed the search so much that it could not choose.
    too_busy: bool = False
    trials: list[Trial] = field(default_factory=list, name="attempts")
    # The config that the winner was measured with: as a few lines, and as the text of best.py.
    code: str = ""
    module: str = ""
    max_p99_ms: float | None = None
    max_memory_mb: float | None = None
    # The only rules to try, and patterns for the layers that may change.
    fixes: tuple[str, ...] = ()
    only_layers: tuple[str, ...] = ()
    skip_layers: tuple[str, ...] = ()
    winner: Candidate = ()
    # Why the winner's gain was not confirmed. Empty if it was.
    unconfirmed: str = ""
    # What the gate found the winner to pass, and sentences on where it is no drop-in or unchecked.
    passed: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    max_drop: float | None = None
    # The number of the trial, from 1, whose candidate the user took in the place of the winner.
    taken: int | None = None
    # The settings and session options that came from a program, and so may be changed.
    inherited: tuple[str, ...] = ()
    # Whether the outputs at padded positions may change.
    ignores_padding: bool = False
    # The outputs that a program never asked for, which its winner need not have.
    unread_outputs: tuple[str, ...] = ()
    # The winner's config as plain data.
    settings: dict[str, Any] = {}
    against_pytorch: list[AgainstPyTorch] = []
    # Whether the winner's error and drop come from a test set, which played no part in the choice.
    tested: bool = False

    @property
    def limits_use(self) -> bool:
        """Whether it has a limit that only a measurement can show to hold."""
        return bool(self.max_p95_ms or self.max_p99_ms or self.max_memory_mb)

    @property
    def allows_loss(self) -> bool:
        return self.max_error is not None or self.max_drop is not None
