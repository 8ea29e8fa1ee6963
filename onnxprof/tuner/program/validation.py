"""Reruns a program with its tuned models, to check its results and to time it."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from onnxprof.bench.comparison import compare
from onnxprof.bench.metrics.loss_bound import Losses
from onnxprof.bench.number_format import drop_text, factor_text, roughly
from onnxprof.bench.samplers import from_times
from onnxprof.bench.statistics import Estimate, command_ratio, command_ratio_to_decide, verdict
from onnxprof.errors import InputError
from onnxprof.results.program import Program
from onnxprof.results.program_validation import Difference, ProgramValidation
from onnxprof.results.tune import OUT_OF_TIME, Change, Outcome, Trial, without
from onnxprof.runtime.deadline import Deadline
from onnxprof.runtime.devices.providers import THREADS
from onnxprof.runtime.output_error import ROUNDING
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.text import counted
from onnxprof.tuner.acceptance import risk_after
from onnxprof.tuner.fixes import SPINNING
from onnxprof.tuner.limits import NO_DROP
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.program.baseline_runs import RunDifference, UnchangedRuns
from onnxprof.tuner.program.effects import listed
from onnxprof.tuner.program.export import Swap
from onnxprof.tuner.program.models import ProgramModel
from onnxprof.tuner.program.runner import ProgramRun, Runner
from onnxprof.tuner.program.summary import time_ratio
from onnxprof.tuner.program.written_files import summed
from onnxprof.tuner.verdicts import overrules_fix

# Once the time is up, this many more attempts are made without any lossy change.
LATE_ATTEMPTS = 1
# An attempt needs this many runs to reach a verdict and end on an unchanged run.
ATTEMPT_RUNS = 5
NO_WINNER = "every tuned version that was tried changed the program's results"
# The threads of a model spin against other work if that takes this share of the model's time.
OTHER_WORK = 0.1


class Unrepeatable(Exception):
    """A rerun of the program behaved differently from the first run. The message says how."""


class _ResultsChanged(Exception):
    """With the tuned models, the program failed or its results changed. The message says how."""


def whole_program_options(program: Program, cores: int) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield (name, session options) whose benefit can only be timed by running the whole program.

    An example is fewer threads for sessions that compete for the same cores.
    """
    called = [stats for stats in program.sessions if stats.calls and stats.threads > 1]
    if any(program.shares_cores(stats) for stats in called):
        threads = max(cores // max(program.side_by_side, round(program.overlap), 2), 1)
        if any(stats.threads > threads for stats in called):
            yield f"threads={threads}", {THREADS: str(threads)}
            return
    if any(s.spins and (len(called) > 1 or s.between_ms > OTHER_WORK * s.total_ms) for s in called):
        yield "no_spinning", {SPINNING: "0"}


def _worse(earlier: Difference | None, seen: Difference) -> Difference:
    return max(earlier or seen, seen, key=lambda difference: (difference.share, difference.moved))


@dataclass
class ProgramValidator:
    """Runs a program with its original and its tuned models, and fills in `validation`.

    Once a method has raised `Unrepeatable`, the program must not be run again.
    """

    runner: Runner
    models: Sequence[ProgramModel]
    validation: ProgramValidation
    deadline: Deadline
    # The first run, which was recorded, and the settings to try on the whole program.
    first: ProgramRun
    settings: list[tuple[str, dict[str, str]]]
    # The most pairs to time, if the user gave a number.
    pairs: int | None = None
    # Whether the user named the fixes, which then stay unless they are shown to be slower.
    forced: bool = False
    # The winners that keep the answers. An interrupt before their gain is shown empties it.
    accepted: list[Swap] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._unchanged, self._usual = UnchangedRuns(self.first), self.first
        self._attempts = 0
        max_error, max_drop = self.validation.max_error, self.validation.max_drop
        self._tolerance = max((max_error or 0) if max_drop is None else max_drop, ROUNDING)

    def repeat(self) -> None:
        """Rerun the program unchanged, to learn its usual time and what varies from run to run."""
        self._usual = self._run([])
        self.validation.usual_s, self.validation.busy_s = self._usual.seconds, self._usual.busy_s

    def sees_all_answers(self) -> bool:
        """Return whether a change in the program's results would be detected.

        That needs a --check command, or results that are all printed or written to comparable
        files.
        """
        seen = self._unchanged.compare(self._usual, self._tolerance)
        is_hidden = seen.uncompared or self._usual.effects.connections or self.runner.printed_more
        return bool(self.validation.check or (seen.has_answers and not is_hidden))

    def needed_s(self) -> float:
        """Estimate the seconds to reserve for the remaining validation runs of the program."""
        pair_s, checked_s = 2 * self._usual.seconds, self._usual.seconds + self.first.check_s
        wanted = POLICY.pairs_share * self.deadline.left_s / pair_s
        most = (POLICY.most_runs_share * self.deadline.left_s - checked_s) / pair_s
        pairs = max(min(max(wanted, POLICY.least_pairs), POLICY.most_pairs, most), 1)
        trials = min(len(self.settings) * POLICY.least_pairs, max(most - pairs, 0), wanted)
        return checked_s + (int(pairs) + trials) * pair_s

    def validate(self) -> None:
        """Find tuned models that keep the program's results, time them, and set `accepted`."""
        try:
            self._find_winners()
            # The program's files must be left as it usually writes them.
            if not self.runner.ended_unchanged:
                self._run([])
        except Unrepeatable as error:
            self._drop_all(f"the program could not be validated: {error}", Outcome.INCONCLUSIVE)
            raise
        except KeyboardInterrupt:
            if not (ratio := time_ratio(self.validation)) or not self._has_gained(ratio):
                self._clear_accepted()
            raise
        finally:
            strays = self._unchanged.strays()
            self.validation.stray_files = listed(strays) if strays else ""

    @property
    def may_try_again(self) -> bool:
        """Whether new winners could still be validated, with no accepted ones to put at risk."""
        has_attempts = self._attempts < POLICY.most_winner_sets
        return not self.accepted and has_attempts and self._has_room(ATTEMPT_RUNS)

    def _find_winners(self) -> None:
        while (attempt := self._attempts) < POLICY.most_winner_sets:
            self._attempts += 1
            is_late = attempt > LATE_ATTEMPTS and not self._has_room(2)
            if is_late or self.runner.runs + ATTEMPT_RUNS > POLICY.most_runs:
                break
            swaps = self._swaps()
            try:
                if not swaps or self._passes(swaps, attempt):
                    self.accepted = swaps
                    self._try_settings()
                    self._time_accepted()
                    return
            except _ResultsChanged as why:
                self._clear_accepted()
                self._remove_culprit(f"with it, {why}", attempt)
        self._drop_all(NO_WINNER)

    def _has_room(self, runs: int) -> bool:
        """Return whether this many more runs fit both the deadline and the limit on runs."""
        has_time = runs * self._usual.seconds < self.deadline.left_s
        return has_time and self.runner.runs + runs < POLICY.most_runs

    @property
    def _is_lossy(self) -> bool:
        return any(model.lossy_changes for model in self.models)

    def _swaps(
        self, options: dict[str, str] | None = None, omit: tuple[ProgramModel, Change] | None = None
    ) -> list[Swap]:
        """Return the model replacements (`Swap`) to use in one run of the program.

        `options` are extra session options for every model. `omit` is a (model, change) to leave
        out.
        """
        others = {omit[0]: without(omit[0].changes, omit[1].slot)} if omit else {}
        usable = (model for model in self.models if model.can_swap)
        swaps = (model.swap(others.get(model)).with_options(options or {}) for model in usable)
        return [swap for swap in swaps if swap.changes]

    def _run(self, swaps: Sequence[Swap], checked: bool = True) -> ProgramRun:
        run = self.runner.run(swaps, checked and bool(swaps))
        if not swaps and (how := self._unchanged.add(run)):
            raise Unrepeatable(f"run again with its original models, {how}")
        if swaps and (destroyed := self._unchanged.add_changed(run)):
            self.validation.lost_files = listed(destroyed)
            raise Unrepeatable("with the tuned models, it removed files that it usually keeps")
        return run

    def _check_answers(self, run: ProgramRun) -> RunDifference:
        """Return how the output of `run` differs from the program's with its original models.

        Raise `_ResultsChanged` if the run or --check failed, or if the output differs too much.
        """
        if refused := run.effects.refused:
            raise _ResultsChanged(
                f"the program tried to remove or overwrite {listed(refused)}, which was prevented"
            )
        if run.failure:
            raise _ResultsChanged(f"the program {run.failure}")
        if run.check_failure:
            raise _ResultsChanged(f"--check {run.check_failure}")
        difference = self._unchanged.compare(run, self._tolerance)
        # A check stands in for the comparison, unless --max-drop limits that too.
        if self.validation.check and self.validation.max_drop is None:
            return difference
        # A line that an exact change alters shows that the program reads what it should not.
        allowed = (self.validation.max_drop or 0) if self._is_lossy else 0
        for seen, where in difference.parts.items():
            if seen.share > allowed + NO_DROP:
                lines = counted(seen.lines, "line")
                raise _ResultsChanged(f"{seen.changed:,} of the {lines} {where} changed")
            if seen.moved > self._tolerance:
                moved = drop_text(seen.moved)
                raise _ResultsChanged(f"the numbers {where} moved by {moved} on average")
        return difference

    def _passes(self, swaps: list[Swap], attempt: int) -> bool:
        """Run the program once with the tuned models, and return whether they can all be kept.

        A tuned model that the program did not open is discarded. Lossy changes are removed if there
        was too little output to validate --max-drop. Changed results raise `_ResultsChanged`.
        """
        run = self._run(swaps)
        try:
            difference = self._check_answers(run)
        except _ResultsChanged:
            if attempt or run.failure:
                raise
            # Two unchanged runs may not have shown all that varies by itself.
            self._run([])
            difference = self._check_answers(run)
        doubt = "" if run.missed else self._why_unbounded(difference, attempt)
        for model in self.models:
            if model.name in run.missed:
                model.drop("the program did not open it in the same way again", Outcome.FAILED)
                model.can_swap = False
            elif doubt:
                model.keep_exact_only(doubt, Outcome.NOT_PROVEN)
        return not run.missed and not doubt

    def _why_unbounded(self, difference: RunDifference, attempt: int) -> str:
        """Say why too few output lines were compared to validate --max-drop, or return "".

        The limit applies to an upper confidence bound on the fraction of lines that change.
        """
        limit, risk = self.validation.max_drop, risk_after(attempt)
        if limit is None or not self._is_lossy:
            return ""
        for seen, where in difference.parts.items():
            losses = Losses.of_count(seen.changed, seen.lines)
            if (seen.has_answers or seen.changed) and (bound := losses.bound(risk)) > limit:
                needed = losses.samples_needed(limit, POLICY.first_risk)
                return (
                    f"it changed {seen.changed:,} of the {counted(seen.lines, 'line')} {where}, so "
                    f"up to {drop_text(bound)} could change on other inputs, which is over "
                    f"{drop_text(limit)}"
                ) + (f". Ruling that out takes about {roughly(needed)} lines" if needed else "")
        return ""

    def _clear_accepted(self) -> None:
        """Forget the accepted tuned models, and everything that was measured with them."""
        self.accepted, found = [], self.validation
        found.before_s, found.after_s, found.before_busy_s, found.after_busy_s = [], [], [], []
        found.difference, found.file_difference, found.checked_by = None, None, []
        found.trials = [trial for trial in found.trials if trial.status is not Outcome.KEPT]

    def _drop_all(self, reason: str, status: Outcome = Outcome.OVER_LIMIT) -> None:
        self._clear_accepted()
        for model in self.models:
            if model.changes:
                model.drop(reason, status)

    def _remove_culprit(self, reason: str, attempt: int) -> None:
        """Find the change that broke the program's results by leaving out one at a time; remove it.

        If no run identifies it, remove the most likely one.
        """
        is_last = attempt >= POLICY.most_winner_sets - 3 or not self._has_room(2)
        if is_last and self._is_lossy:
            for model in self.models:
                model.keep_exact_only(reason)
            return
        ranks = {(m, change): rank for m in self.models for rank, change in m.suspects()}
        ranked = sorted(ranks, key=lambda suspect: -ranks[suspect])
        # Changes that cannot move an output are only suspected once there are no others.
        suspects = [suspect for suspect in ranked if ranks[suspect]] or ranked
        for suspect in suspects[: POLICY.most_suspects] if len(suspects) > 1 else ():
            if not self._has_room(4) or self.runner.runs >= POLICY.most_runs / 2:
                break
            with contextlib.suppress(WorkerError, InputError, _ResultsChanged):
                self._check_answers(self._run(self._swaps(omit=suspect)))
                suspects = [suspect]
                break
        for model, change in suspects[:1]:
            needed_s = (2 * POLICY.least_pairs + 1) * self._usual.seconds + self.first.check_s
            model.go_without(change, reason, self.deadline.less(needed_s))

    def _try_settings(self) -> None:
        """Time the program with each session option in `self.settings`. Keep those that help."""
        kept: dict[str, str] = {}
        while self.settings:
            name, options = self.settings.pop(0)
            swaps = self._swaps(kept | options)
            if [swap.after for swap in swaps] != [swap.after for swap in self.accepted]:
                started, trial = self.deadline.clock(), self._trial(name, swaps)
                seconds = round(self.deadline.clock() - started, 2) or None
                self.validation.trials.append(replace(trial, seconds=seconds))
                if trial.status is Outcome.KEPT:
                    self.accepted, kept = swaps, kept | options

    def _trial(self, name: str, swaps: list[Swap]) -> Trial:
        """Time the program with and without the session setting `name`, and return the outcome.

        These runs select the setting, so they are left out of the reported speed-up to avoid bias.
        """

        def pairs() -> Iterator[tuple[float, float]]:
            # Two more pairs must fit afterwards, to time whichever side wins.
            while self._has_room(2 * (1 if times[0] else POLICY.setting_stop.rounds) + 4):
                self._check_answers(after := self._run(swaps, checked=not times[0]))
                yield self._run(self.accepted, checked=False).seconds, after.seconds

        slot, _, count = name.partition("=")
        change = Change(name, slot, value=int(count) if count else None)
        times = list[float](), list[float]()
        sampler = from_times(pairs(), command_ratio_to_decide, *times)
        try:
            ratio = compare(sampler, [POLICY.setting_stop], POLICY.least_pairs)
        except _ResultsChanged as why:
            return Trial(change, Outcome.FAILED, f"with it, {why}")
        if not (shown := command_ratio(*times)):
            return Trial(change, Outcome.NOT_TRIED, OUT_OF_TIME, out_of_time=True)
        won = ratio.rounds >= POLICY.setting_stop.rounds and verdict(ratio.estimate) == "faster"
        status = Outcome.KEPT if won else Outcome.NO_GAIN
        return Trial(change, status, ratio=shown.value, ratio_low=shown.low, ratio_high=shown.high)

    def _time_accepted(self) -> None:
        """Time the program with and without the tuned models, and drop them if it is no faster."""
        found, most = self.validation, min(self.pairs or POLICY.most_pairs, POLICY.most_pairs)
        sampler = from_times(self._timed_pairs(), command_ratio, found.before_s, found.after_s)
        ratio = compare(sampler, [POLICY.program_stop], most).estimate
        if ratio and not self._has_gained(ratio):
            status = Outcome.SLOWER if verdict(ratio) == "slower" else Outcome.NO_GAIN
            reason = f"the program was {factor_text(ratio.inverse())} as fast with it"
            self._drop_all(reason, status)

    def _timed_pairs(self) -> Iterator[tuple[float, float]]:
        """Yield the program's seconds with (original, tuned) models, while the budget lasts."""
        found = self.validation
        while self.accepted:
            after, before = self._run(self.accepted, checked=False), self._run([])
            seen = self._check_answers(after)
            found.difference = _worse(found.difference, seen.printed)
            found.file_difference = _worse(found.file_difference, summed(seen.files))
            found.checked_by = ["check"] * bool(found.check) + ["output"] * seen.has_answers
            found.before_busy_s.append(before.busy_s)
            found.after_busy_s.append(after.busy_s)
            yield before.seconds, after.seconds
            pair_s = max(found.before_s) + max(found.after_s)
            if self.runner.runs + 2 >= POLICY.most_runs or pair_s >= self.deadline.left_s:
                return

    def _has_gained(self, whole: Estimate) -> bool:
        """Return whether the tuned models make the program faster, and so should be kept.

        `whole` is the program's run time with them, divided by its time without. If that is below 1
        but within noise, the time spent loading and calling the models decides. Changes that --fix
        names are kept unless they are clearly slower.
        """
        found = self.validation
        if self.forced:
            return not overrules_fix(whole, len(found.before_s))
        busy = command_ratio_to_decide(found.before_busy_s, found.after_busy_s)
        return verdict(whole) == "faster" or (whole.value < 1 and verdict(busy) == "faster")
