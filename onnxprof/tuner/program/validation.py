"""Proves the winners on the program itself: that its answers hold, and how long it takes."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from onnxprof.bench.comparison import compare
from onnxprof.bench.metrics.loss_bound import Losses
from onnxprof.bench.number_format import drop_text, factor, roughly
from onnxprof.bench.samplers import from_times
from onnxprof.bench.statistics import (
    Estimate,
    command_ratio,
    command_ratio_to_decide,
    verdict,
)
from onnxprof.errors import InputError
from onnxprof.results.program import Program
from onnxprof.results.program_validation import Difference, ProgramValidation
from onnxprof.results.tune import OUT_OF_TIME, Change, Outcome, Trial
from onnxprof.runtime.deadline import Deadline
from onnxprof.runtime.output_error import ROUNDING
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.text import counted
from onnxprof.tuner.acceptance import risk_after
from onnxprof.tuner.limits import NO_DROP
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.program.baseline_runs import RunDifference, UnchangedRuns
from onnxprof.tuner.program.effects import listed
from onnxprof.tuner.program.export import Swap
from onnxprof.tuner.program.models import ProgramModel
from onnxprof.tuner.program.runner import Ran, Runner
from onnxprof.tuner.program.summary import time_ratio
from onnxprof.tuner.program.written_files import summed
from onnxprof.tuner.verdicts import overrules_fix

# Once the time is up, this many more tries are made without any lossy change.
LATE_ATTEMPTS = 1
# A try needs this many runs to reach a verdict and end on an unchanged run.
ATTEMPT_RUNS = 5
NO_FORM = "no form of it was found with which the program's answers hold"
# The threads of a model spin against other work if that takes this share of the model's time.
OTHER_WORK = 0.1


class Unrepeatable(Exception):
    """A further run did other work than the first. The message says how."""


class _Broken(Exception):
    """A timed run with the changes gave other answers. The message says how."""


def whole_program_options(program: Program, cores: int) -> Iterator[tuple[str, dict[str, str]]]:
    """Options that pay through what else runs in the program, so that no replay can judge them."""
    called = [stats for stats in program.sessions if stats.calls and stats.threads > 1]
    if any(program.shares_cores(stats) for stats in called):
        threads = max(cores // max(program.side_by_side, round(program.overlap), 2), 1)
        if any(stats.threads > threads for stats in called):
            yield f"threads={threads}", {"intra_op_num_threads": str(threads)}
            return
    if any(s.spins and (len(called) > 1 or s.between_ms > OTHER_WORK * s.total_ms) for s in called):
        yield "no_spinning", {"session.intra_op.allow_spinning": "0"}


def _worse(earlier: Difference | None, seen: Difference) -> Difference:
    return max(earlier or seen, seen, key=lambda difference: (difference.share, difference.moved))


@dataclass
class ProgramValidator:
    """It fills in the proof. Its methods raise `Unrepeatable`, after which nothing may be run."""

    runner: Runner
    models: Sequence[ProgramModel]
    proof: ProgramValidation
    deadline: Deadline
    # The first run, which was recorded, and the settings to try on the whole program.
    first: Ran
    settings: list[tuple[str, dict[str, str]]]
    # The most pairs to time, if the user gave a number.
    pairs: int | None = None
    # Whether the user named the fixes, which then stay unless they are shown to be slower.
    forced: bool = False
    # What has been shown to keep the answers. An interrupt before its gain is shown empties it.
    held: list[Swap] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._unchanged, self._options = UnchangedRuns(self.first), dict[str, str]()
        self._usual = self.first

    @property
    def _run_s(self) -> float:
        return self._usual.seconds

    def repeat(self) -> None:
        """Run it unchanged once more, which shows its usual time and what varies by itself."""
        self._usual = self._run([])
        self.proof.usual_s, self.proof.busy_s = self._usual.seconds, self._usual.busy_s

    @property
    def sees_all_answers(self) -> bool:
        """Whether the user has a check, or the answers are all in output that is compared."""
        seen = self._compare(self._usual)
        is_hidden = seen.uncompared or self._usual.effects.connections or self.runner.printed_more
        return bool(self.proof.check or (seen.has_answers and not is_hidden))

    def needed_s(self) -> float:
        """The time to hold back from the searches. The runs with the winners are quicker."""
        left_s, checked_s = self.deadline.left_s, self._run_s + self.first.check_s
        wanted = POLICY.pairs_share * left_s / (2 * self._run_s)
        fixed_s = checked_s
        most = (POLICY.most_runs_share * left_s - fixed_s) / (2 * self._run_s)
        pairs = max(min(max(wanted, POLICY.least_pairs), POLICY.most_pairs, most), 1)
        trials = min(len(self.settings) * POLICY.least_pairs, max(most - pairs, 0), wanted)
        return fixed_s + 2 * (int(pairs) + trials) * self._run_s

    def _has_room(self, runs: int, pairs: int = 2) -> bool:
        """For these runs, and then for so many timed pairs."""
        runs += 2 * pairs
        return (
            self.runner.runs + runs < POLICY.most_runs and runs * self._run_s < self.deadline.left_s
        )

    def _swaps(
        self, options: dict[str, str], less: tuple[ProgramModel, Change] | None = None
    ) -> list[Swap]:
        swaps = (
            model.swap(less[1] if less and less[0] is model else None).with_options(options)
            for model in self.models
            if model.can_swap
        )
        return [each for each in swaps if each.changes]

    def _run(self, swaps: Sequence[Swap], checked: bool = True) -> Ran:
        ran = self.runner.run(swaps, checked and bool(swaps))
        if not swaps and (how := self._unchanged.add(ran)):
            raise Unrepeatable(f"run again with its original models, {how}")
        if swaps and (destroyed := self._unchanged.add_changed(ran)):
            self.proof.lost_files = listed(destroyed)
            raise Unrepeatable("with the winners, it removed files that it usually keeps")
        return ran

    def _compare(self, ran: Ran) -> RunDifference:
        return self._unchanged.compare(ran, self._tolerance)

    @property
    def _is_lossy(self) -> bool:
        return any(model.lossy_changes for model in self.models)

    @property
    def _tolerance(self) -> float:
        proof = self.proof
        return max((proof.max_error or 0) if proof.max_drop is None else proof.max_drop, ROUNDING)

    def _why_broken(self, ran: Ran) -> str:
        """A check stands in for the comparison of output, unless --max-drop limits that too."""
        if refused := ran.effects.refused:
            return (
                f"the program tried to remove or overwrite {listed(refused)}, which was prevented"
            )
        if ran.failure or ran.check_failure:
            return f"the program {ran.failure}" if ran.failure else f"--check {ran.check_failure}"
        if self.proof.check and self.proof.max_drop is None:
            return ""
        # A line that an exact change alters shows that the program reads what it should not.
        allowed = (self.proof.max_drop or 0) if self._is_lossy else 0
        for seen, where in self._compare(ran).parts.items():
            if seen.share > allowed + NO_DROP:
                return f"{seen.changed:,} of the {counted(seen.lines, 'line')} {where} changed"
            if seen.moved > self._tolerance:
                return f"the numbers {where} moved by {drop_text(seen.moved)} on average"
        return ""

    def _why_unproven(self, ran: Ran, attempt: int) -> str:
        """--max-drop also limits the share of lines that change, which needs a bound of its own."""
        limit, risk = self.proof.max_drop, risk_after(attempt)
        if limit is None or not self._is_lossy:
            return ""
        for seen, where in self._compare(ran).parts.items():
            losses = Losses.of_count(seen.changed, seen.lines)
            if (seen.has_answers or seen.changed) and (bound := losses.bound(risk)) > limit:
                needed = losses.samples_needed(limit, POLICY.first_risk)
                return (
                    f"it changed {seen.changed:,} of the {counted(seen.lines, 'line')} {where}, so "
                    f"up to {drop_text(bound)} could change on other inputs, which is over "
                    f"{drop_text(limit)}"
                ) + (f". Proving the limit takes about {roughly(needed)} lines" if needed else "")
        return ""

    def prove(self) -> None:
        """It ends on an unchanged run, so the files that the program writes are its usual ones."""
        try:
            self._prove()
        except Unrepeatable as error:
            self._drop_all(f"the program could not be validated: {error}", Outcome.INCONCLUSIVE)
            raise
        except KeyboardInterrupt:
            if not (ratio := time_ratio(self.proof)) or not self._has_gained(ratio):
                self._give_up_held()
            raise
        finally:
            strays = self._unchanged.strays()
            self.proof.stray_files = listed(sorted(strays)) if strays else ""

    def _prove(self) -> None:
        for attempt in range(POLICY.most_winner_sets):
            late = attempt > LATE_ATTEMPTS and not self._has_room(0, 1)
            if late or self.runner.runs + ATTEMPT_RUNS > POLICY.most_runs:
                self._drop_all(NO_FORM)
                break
            swaps = self._swaps(self._options)
            ran = self._run(swaps) if swaps else None
            if ran and self._why_broken(ran) and not ran.failure and not attempt:
                # Two runs may not have shown all that varies by itself.
                self._run([])
            why = self._why_broken(ran) if ran else ""
            if ran and ran.missed and not why:
                for model in (each for each in self.models if each.name in ran.missed):
                    model.drop("the program did not open it in the same way again", Outcome.FAILED)
                    model.can_swap = False
                continue
            if ran and not why and (doubt := self._why_unproven(ran, attempt)):
                for model in self.models:
                    model.keep_exact_only(doubt, Outcome.NOT_PROVEN)
                continue
            if not why:
                self.held = swaps
                self._try_settings()
                if not (why := self._time()):
                    break
            self._give_up_held()
            self._blame(why, attempt)
        else:
            self._drop_all(NO_FORM)
        if not self.runner.ended_unchanged:
            self._run([])

    def _give_up_held(self) -> None:
        self.held, self._options, proof = [], {}, self.proof
        proof.before_s, proof.after_s, proof.before_busy_s, proof.after_busy_s = [], [], [], []
        proof.difference, proof.file_difference, proof.checked_by = None, None, []
        proof.trials = [each for each in proof.trials if each.status is not Outcome.KEPT]

    def _drop_all(self, reason: str, status: Outcome = Outcome.OVER_LIMIT) -> None:
        self._give_up_held()
        for model in (each for each in self.models if each.changes):
            model.drop(reason, status)

    def _blame(self, why: str, attempt: int) -> None:
        """Take out the change without which the answers hold, or else the likeliest."""
        ranked = [
            (rank, model, change) for model in self.models for rank, change in model.suspects()
        ]
        ranked.sort(key=lambda each: -each[0])
        # Changes that cannot move an output are only suspected once there are no others.
        suspects = [(m, c) for rank, m, c in ranked if rank] or [(m, c) for _, m, c in ranked]
        reason = f"with it, {why}"
        is_last = attempt >= POLICY.most_winner_sets - 3 or not self._has_room(0, 1)
        if is_last and self._is_lossy:
            for model in self.models:
                model.keep_exact_only(reason)
            return
        for suspect in suspects[: POLICY.most_models] if len(suspects) > 1 else ():
            if not self._has_room(2, 1) or self.runner.runs >= POLICY.most_runs / 2:
                break
            with contextlib.suppress(WorkerError, InputError):
                if not self._why_broken(self._run(self._swaps({}, suspect))):
                    suspects = [suspect]
                    break
        for model, change in suspects[:1]:
            needed_s = (2 * POLICY.least_pairs + 1) * self._run_s + self.first.check_s
            model.go_without(change, reason, self.deadline.less(needed_s))

    def _try_settings(self) -> None:
        while self.settings:
            name, options = self.settings.pop(0)
            swaps = self._swaps(self._options | options)
            if [each.after for each in swaps] != [each.after for each in self.held]:
                started, trial = self.deadline.clock(), self._trial(name, swaps)
                seconds = round(self.deadline.clock() - started, 2) or None
                self.proof.trials.append(replace(trial, seconds=seconds))
                if trial.status is Outcome.KEPT:
                    self.held, self._options = swaps, self._options | options

    def _trial(self, name: str, swaps: list[Swap]) -> Trial:
        """Time a setting. Its pairs choose it, so they are not among those that are reported."""

        def pairs() -> Iterator[tuple[float, float]]:
            for count in itertools.count():
                if not self._has_room(2 if count else 2 * POLICY.setting_stop.rounds):
                    return
                after = self._unbroken(self._run(swaps, checked=not count))
                yield self._run(self.held, checked=False).seconds, after.seconds

        change, times = Change(name, name), (list[float](), list[float]())
        sampler = from_times(pairs(), command_ratio_to_decide, *times)
        try:
            ratio = compare(sampler, [POLICY.setting_stop], POLICY.least_pairs)
        except _Broken as why:
            return Trial(change, Outcome.FAILED, f"with it, {why}")
        if not (shown := command_ratio(*times)):
            return Trial(change, Outcome.NOT_TRIED, OUT_OF_TIME, out_of_time=True)
        won = ratio.rounds >= POLICY.setting_stop.rounds and verdict(ratio.estimate) == "faster"
        status = Outcome.KEPT if won else Outcome.NO_GAIN
        return Trial(change, status, ratio=shown.value, ratio_low=shown.low, ratio_high=shown.high)

    def _unbroken(self, ran: Ran) -> Ran:
        if why := self._why_broken(ran):
            raise _Broken(why)
        return ran

    def _time(self) -> str:
        """Time fresh runs with and without the winners. Returns why the answers broke, if so."""
        proof, most = self.proof, min(self.pairs or POLICY.most_pairs, POLICY.most_pairs)
        sampler = from_times(self._pairs(), command_ratio, proof.before_s, proof.after_s)
        try:
            ratio = compare(sampler, [POLICY.program_stop], most).estimate
        except _Broken as why:
            return str(why)
        if ratio and not self._has_gained(ratio):
            speed = factor(ratio.inverse())
            self._drop_all(f"the program was {speed} as fast, which shows no gain", Outcome.NO_GAIN)
        return ""

    def _pairs(self) -> Iterator[tuple[float, float]]:
        """Yield the times of a run without the winners and one with them, while there is room."""
        proof = self.proof
        while self.held:
            after, before = self._run(self.held, checked=False), self._run([])
            seen = self._compare(self._unbroken(after))
            proof.difference = _worse(proof.difference, seen.printed)
            proof.file_difference = _worse(proof.file_difference, summed(seen.files))
            proof.checked_by = ["check"] * bool(proof.check) + ["output"] * seen.has_answers
            proof.before_busy_s.append(before.busy_s)
            proof.after_busy_s.append(after.busy_s)
            yield before.seconds, after.seconds
            pair_s = max(proof.before_s) + max(proof.after_s)
            if self.runner.runs + 2 >= POLICY.most_runs or pair_s >= self.deadline.left_s:
                return

    def _has_gained(self, whole: Estimate) -> bool:
        """The time in the models is less noisy than the whole command's, so it counts too."""
        proof = self.proof
        if self.forced:
            return not overrules_fix(whole, len(proof.before_s))
        busy = command_ratio_to_decide(proof.before_busy_s, proof.after_busy_s)
        return verdict(whole) == "faster" or (whole.value < 1 and verdict(busy) == "faster")
