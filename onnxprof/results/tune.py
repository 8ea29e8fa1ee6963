"""The saved request, trial log and result of `tune`."""

from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from onnxprof.results.score import Score
from onnxprof.results.turn import Turn

# The reason of a trial for which there was no time.
OUT_OF_TIME = "--budget ran out"
EXACT_FOLDER, CODE_CHANGE_FILE = "best-exact", "code_change.py"


class Change(Struct, frozen=True, omit_defaults=True):
    """One thing that `tune` can change: a rewrite of the model, or a runtime setting."""

    name: str
    # Changes with the same slot exclude each other. That of a setting is its field in `Case`.
    slot: str
    # The key of its pass or session setting, if it is one.
    fix: str = field(default="", name="rule")
    value: int | str | None = None
    provider_options: tuple[tuple[str, str], ...] = ()
    # Whether it is large enough to make other changes worth another trial.
    is_large: bool = field(default=False, name="alters_picture")
    # Mixed precision keeps this share of full quantization's error, by leaving layers in float.
    error_share: float = 1.0
    excluded: tuple[str, ...] = ()
    # For a pass with variants: each layer that it changes, and the variant that was fastest on it.
    variants: tuple[tuple[str, str], ...] = ()

    @property
    def as_proposed(self) -> "Change":
        """The change without what was measured to build it."""
        return replace(self, excluded=(), variants=())

    @property
    def is_mixed(self) -> bool:
        return bool(self.fix) and self.name != self.fix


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
    # A search logs such a trial as NO_GAIN, and `tuner/outcomes.py` tells the two apart.
    SLOWER = "slower"


class Trial(Struct, frozen=True, omit_defaults=True, tag=True):
    """One change that `tune` tried: the configuration, its output error, times and outcome."""

    change: Change
    status: Outcome
    reason: str = ""
    layers: list[str] = []
    # The candidate's time over that of the best until then, and the ends of that ratio's interval.
    ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None
    output_error: float | None = None
    error_samples: int | None = None
    # The part of the error that is this change's own, and how long the trial took.
    added_error: float | None = None
    seconds: float | None = None
    candidate: Candidate = ()
    # Whether the lack of time ended it, or kept it from starting.
    out_of_time: bool = field(default=False, name="stopped")
    # The raw times of the best until then, and of the candidate.
    best_turns: list[Turn] = []
    turns: list[Turn] = []
    score: Score | None = None
    # Whether it was rejected for a reason other than its error or its accuracy loss.
    faulty: bool = False
    # Whether its change was part of a program's winner, and was taken out again.
    taken_out: bool = False
    # The upper confidence bound on its accuracy loss, if it is lossy and was validated.
    drop_bound: float | None = None
    # Whether it failed a validation that it had enough samples to pass.
    refuted: bool = False
    # Whether it was only timed briefly in one process, and its outputs were never checked.
    short: bool = False

    @property
    def lacked_time(self) -> bool:
        """Return whether the trial never started because the budget ran out."""
        return self.status is Outcome.NOT_TRIED and self.out_of_time

    @property
    def name(self) -> str:
        return self.change.name


class Withdrawal(Struct, frozen=True, tag=True):
    """A tuning log entry: the last accepted change failed a later validation, and is undone."""

    reason: str


class Removal(Struct, frozen=True, tag=True):
    """A tuning log entry: an accepted change was dropped from a program's best configuration.

    Any change that it had replaced is accepted again.
    """

    change: Change
    status: Outcome
    reason: str


class Reopening(Struct, frozen=True, tag=True):
    """A tuning log entry: the search was resumed, so the changes that it skipped can be tried."""

    # Whether the candidates that only lacked samples are open again too.
    retries_unproven: bool = False


LogEntry = Trial | Withdrawal | Removal | Reopening


class AgainstPyTorch(Struct, frozen=True):
    """The raw times of an interleaved benchmark of PyTorch against the winner."""

    provider: str
    threads: int | None
    turns: list[Turn]
    best_turns: list[Turn]


def with_changes(candidate: Candidate, *changes: Change) -> Candidate:
    """Return a tuning configuration with `changes` added. A new change replaces a conflicting one.

    For example, 4 threads replaces 2 threads.
    """
    by_slot = {change.slot: change for change in (*candidate, *changes)}
    return tuple(by_slot[slot] for slot in sorted(by_slot))


def without(candidate: Candidate, slot: str) -> Candidate:
    return tuple(change for change in candidate if change.slot != slot)


def in_slot(candidate: Candidate, slot: str) -> Change | None:
    return next((change for change in candidate if change.slot == slot), None)


class TuneRequest(Struct, frozen=True, omit_defaults=True):
    """What a search is asked for: its goal, its limits, and what it may change."""

    goal: Literal["throughput", "latency", "capacity"]
    max_p95_ms: float | None = None
    max_p99_ms: float | None = None
    max_memory_mb: float | None = None
    max_error: float | None = None
    max_drop: float | None = None
    # The only fixes to try, and patterns for the layers that may change.
    fixes: tuple[str, ...] = ()
    only_layers: tuple[str, ...] = ()
    skip_layers: tuple[str, ...] = ()
    # The number of the trial, from 1, whose candidate the user takes instead of the winner.
    taken: int | None = None
    # The settings and session options that came from a program, and so may be changed.
    inherited: tuple[str, ...] = ()
    # Whether the outputs at padded positions may change.
    ignores_padding: bool = False
    # The outputs that a program never asked for, which its winner need not have.
    unread_outputs: tuple[str, ...] = ()
    # The path and the SHA-256 of each file that the user's own rewrites are loaded from.
    fix_files: tuple[tuple[str, str], ...] = ()

    @property
    def has_resource_limits(self) -> bool:
        """Return whether the user set a limit on p95 latency, p99 latency or memory."""
        return bool(self.max_p95_ms or self.max_p99_ms or self.max_memory_mb)

    @property
    def allows_loss(self) -> bool:
        return self.max_error is not None or self.max_drop is not None


class TuneResult(Struct, frozen=True, omit_defaults=True):
    """The outcome of `tune`.

    `default`, `best` and `nearest_miss` are indices into the recording's measurements: of the
    untuned model, the winner, and the candidate that came closest to the limits.
    """

    default: int | None = None
    best: int | None = None
    nearest_miss: int | None = None
    winner: Candidate = ()
    # If the winner is lossy, the fastest candidate that is not. It is saved in `EXACT_FOLDER`.
    exact: Candidate = ()
    # Whether other programs disturbed the search so much that it could not choose.
    too_busy: bool = False
    # Why the winner's gain was not confirmed, and whether there was no time to try that.
    unconfirmed: str = ""
    out_of_time: bool = False
    # The validations that the winner passed, and sentences on where it differs or is unchecked.
    passed: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # Whether the winner's error and loss come from a test set, which played no part in the choice.
    tested: bool = False
    against_pytorch: list[AgainstPyTorch] = []
    # Whether the winner runs a converted or rebatched copy, saved as best.onnx.
    changed_model: bool = False
    # The winner's session config: as a few lines, as the text of best.py, and as plain data.
    code: str = ""
    module: str = ""
    settings: dict[str, Any] = {}
    # The changes that need other code from the user, each timed against the winner.
    code_trials: list[Trial] = []

    @property
    def code_change(self) -> Trial | None:
        """The fastest of `code_trials`, if any was faster. Its code is in `CODE_CHANGE_FILE`."""
        won = (t for t in self.code_trials if t.status is Outcome.KEPT)
        return min(won, key=lambda trial: trial.ratio or 1, default=None)


def standing_trials(log: Iterable[LogEntry]) -> list[Trial]:
    """Return a tuning log's trials, updated by any later entries that undo or reopen them."""
    trials: list[Trial] = []
    for entry in log:
        kept = [index for index, trial in enumerate(trials) if trial.status is Outcome.KEPT]
        match entry:
            case Trial():
                trials.append(entry)
            case Withdrawal():
                for last in kept[-1:]:
                    trials[last] = replace(trials[last], status=Outcome.FAILED, reason=entry.reason)
            case Removal():
                trials = list(_after_removal(trials, entry))
            case Reopening():
                trials = [trial for trial in trials if not _is_reopened(trial, entry)]
    return trials


def _is_reopened(trial: Trial, reopening: Reopening) -> bool:
    lacked_samples = trial.status is Outcome.NOT_PROVEN and not (trial.refuted or trial.taken_out)
    return trial.status is Outcome.NOT_TRIED or (reopening.retries_unproven and lacked_samples)


def _after_removal(trials: list[Trial], removal: Removal) -> Iterator[Trial]:
    change, replaced = removal.change, list[Change]()
    kept = [trial for trial in trials if trial.status is Outcome.KEPT]
    if all(trial.change != change for trial in kept):
        # It came with another change that needed it, and so has no trial of its own.
        best = kept[-1].candidate if kept else ()
        trials = [*trials, Trial(change, Outcome.KEPT, candidate=best)]
    # The changes that shared the removed change's full trial now count as kept by their short ones.
    rest = next((without(t.candidate, change.slot) for t in kept if t.change == change), ())
    promoted = {t.change: t for t in trials if t.short and t.change in rest}
    promoted = {x: t for x, t in promoted.items() if all(x != other.change for other in kept)}
    for trial in trials:
        if trial is promoted.get(trial.change) and trial.status is Outcome.INCONCLUSIVE:
            yield replace(trial, status=Outcome.KEPT, candidate=rest)
        elif trial.status is not Outcome.KEPT:
            yield trial
        elif trial.change == change:
            # The user may still take one that only lacks enough samples.
            faulty = removal.status is not Outcome.NOT_PROVEN
            yield replace(
                trial, status=removal.status, reason=removal.reason, faulty=faulty, taken_out=True
            )
        elif change in trial.candidate:
            others = without(trial.candidate, change.slot)
            yield replace(trial, candidate=with_changes(others, *replaced), drop_bound=None)
        else:
            replaced = [other for other in trial.candidate if other.slot == change.slot]
            yield trial
