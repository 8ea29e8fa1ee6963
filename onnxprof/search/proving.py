"""Proves the winners on the program itself: that its answers hold, and how long it takes."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from onnxprof.analysis.limits import NO_DROP, ROUNDING
from onnxprof.analysis.proof import time_ratio
from onnxprof.analysis.statistics import mean_interval, verdict
from onnxprof.analysis.wording import drop_text, factor
from onnxprof.errors import InputError
from onnxprof.measure.deadline import Deadline
from onnxprof.measure.workers.process import WorkerError
from onnxprof.program.handing_over import Swap
from onnxprof.program.printed import difference
from onnxprof.program.runner import Ran, Runner
from onnxprof.results.program import Program
from onnxprof.results.proof import Difference, Proof, Witness
from onnxprof.results.search import OUT_OF_TIME, Change, Outcome, Trial
from onnxprof.search.judging import overrules_fix
from onnxprof.search.program_models import MOST_MODELS, ProgramModel, is_lossy
from onnxprof.text import counted

# No command is run more often than this.
MOST_RUNS = 40
# The winners are tried this many times. Before the last two, every lossy change is taken out.
MOST_ATTEMPTS = 5
# Once the time is up, this many more tries are made without any lossy change.
LATE_ATTEMPTS = 1
# Without its spoiled runs, a try needs this many to reach a verdict and end on an unchanged run.
ATTEMPT_RUNS = 5
NO_FORM = "no form of it was found with which the program's answers hold"
# The pairs of runs that are timed: about this share of the budget, within these numbers.
PAIRS_SHARE, LEAST_PAIRS, MOST_PAIRS = 0.2, 3, 8
# No more pairs are taken after this many, once the ratio is known this closely.
ENOUGH_PAIRS, CLOSE_ENOUGH = 4, 0.03
# The runs get this share of the time at most, if one pair will do that.
MOST_RUNS_SHARE = 0.65
# A setting for the whole program must win each of so many pairs, and by this ratio on average.
LEAST_TRIAL_PAIRS, TRIAL_PAIRS, TRIAL_RATIO = 2, 3, 0.95
# The winners are dropped from this ratio on, however wide its interval is.
SLOWER = 1.03
# A program that then makes under this share of its first run's calls does not repeat its work.
REPEATED_CALLS = 0.5
# The threads of a model spin against other work if that takes this share of the model's time.
OTHER_WORK = 0.1


class Unrepeatable(Exception):
    """The unchanged program does not do again what it did. The message says how."""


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


@dataclass
class Prover:
    """It fills in the proof. Its methods raise `Unrepeatable`, after which nothing may be run."""

    runner: Runner
    models: Sequence[ProgramModel]
    proof: Proof
    deadline: Deadline
    # The first run, which was recorded, and the settings to try on the whole program.
    first: Ran
    settings: list[tuple[str, dict[str, str]]]
    # The most pairs to time, if the user gave a number.
    pairs: int | None = None
    # Whether the user named the fixes, which then stay unless they are shown to be slower.
    forced: bool = False
    # What has been shown to keep the answers.
    held: list[Swap] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._unchanged, self._options = [self.first.printed], dict[str, str]()
        self._run_s, self._spoiled = self.first.seconds, dict[str, Ran]()

    def repeat(self, calls: int) -> None:
        """Run it unchanged once more, which shows its usual time and what varies by itself."""
        ran, busy_s, made = self.runner.timed()
        self._note_unchanged(ran)
        if made < REPEATED_CALLS * calls:
            raise Unrepeatable(
                f"its second run made {counted(made, 'call')}, and its first {calls:,}"
            )
        self._run_s = self.proof.usual_s = ran.seconds
        self.proof.busy_s = min(busy_s, ran.seconds)

    def _note_unchanged(self, ran: Ran) -> Ran:
        if ran.failure:
            raise Unrepeatable(f"run again unchanged, it {ran.failure}")
        self._unchanged.append(ran.printed)
        return ran

    @property
    def can_tell(self) -> bool:
        """Whether there is anything that could show a changed answer."""
        return bool(self.proof.check or self._difference(self.first).lines)

    def needed_s(self, searched: int) -> float:
        """The time to hold back from the searches. The runs with the winners are quicker."""
        left_s, checked_s = self.deadline.left_s, self._run_s + self.first.check_s
        wanted = PAIRS_SHARE * left_s / (2 * self._run_s)
        fixed_s = (searched * self.can_tell + 1) * checked_s
        most = (MOST_RUNS_SHARE * left_s - fixed_s) / (2 * self._run_s)
        pairs = max(min(max(wanted, LEAST_PAIRS), MOST_PAIRS, most), 1)
        trials = min(len(self.settings) * TRIAL_PAIRS, max(most - pairs, 0), wanted)
        return fixed_s + (2 * (int(pairs) + trials) - 1) * self._run_s

    def _has_room(self, runs: int, pairs: int = 2) -> bool:
        """For these runs, and then for so many timed pairs."""
        runs += 2 * pairs
        return self.runner.runs + runs < MOST_RUNS and runs * self._run_s < self.deadline.left_s

    def _swaps(
        self, options: dict[str, str], less: tuple[ProgramModel, Change] | None = None
    ) -> list[Swap]:
        swaps = (
            model.swap(less[1] if less and less[0] is model else None).with_options(options)
            for model in self.models
            if model.can_swap
        )
        return [each for each in swaps if each.changes]

    def _run(self, swaps: Sequence[Swap], spoil: bool = False, checked: bool = True) -> Ran:
        if not swaps:
            return self._note_unchanged(self.runner.run())
        return self.runner.run(swaps, spoil, checked)

    def _difference(self, ran: Ran) -> Difference:
        return difference(self._unchanged, ran.printed, self._tolerance)

    @property
    def _tolerance(self) -> float:
        proof = self.proof
        return max((proof.max_error or 0) if proof.max_drop is None else proof.max_drop, ROUNDING)

    def _why_other_output(self, ran: Ran) -> str:
        """A check stands in for what is printed, unless --max-drop limits that too."""
        if self.proof.check and self.proof.max_drop is None:
            return ""
        seen = self._difference(ran)
        if seen.share > (self.proof.max_drop or 0) + NO_DROP:
            return (
                f"{seen.changed:,} of the program's {counted(seen.lines, 'printed line')} changed"
            )
        if seen.moved > self._tolerance:
            return (
                f"the numbers that the program prints moved by {drop_text(seen.moved)} on average"
            )
        return ""

    def _why_broken(self, ran: Ran) -> str:
        if ran.failure or ran.check_failure:
            return f"the program {ran.failure}" if ran.failure else f"--check {ran.check_failure}"
        return self._why_other_output(ran)

    def prove(self) -> None:
        """It ends on an unchanged run, so the files that the program writes are its usual ones."""
        for attempt in range(MOST_ATTEMPTS):
            late = attempt > LATE_ATTEMPTS and not self._has_room(0, 1)
            if late or self.runner.runs + MOST_MODELS + ATTEMPT_RUNS > MOST_RUNS:
                self._drop_all(NO_FORM)
                break
            self._spoil_each()
            swaps = self._swaps(self._options)
            ran = self._run(swaps) if swaps else None
            if ran and self._why_broken(ran) and not ran.failure and len(self._unchanged) < 3:
                # Two runs may not have shown all that varies by itself.
                self._run([])
            why = self._why_broken(ran) if ran else ""
            if ran and ran.missed and not why:
                for model in (each for each in self.models if each.name in ran.missed):
                    model.drop("the program did not open it in the same way again", Outcome.FAILED)
                    model.can_swap = False
                continue
            if not why:
                self.held, runs = swaps, self.runner.runs
                self.proof.difference = self._difference(ran) if ran else None
                self._try_settings()
                why = self._time(ran if self.runner.runs == runs else None)
                # The further unchanged runs can show that a spoiled one differed by chance.
                if not why and not self._judge_spoiled():
                    break
            self._give_up_held()
            if why:
                self._blame(why, attempt)
        else:
            self._drop_all(NO_FORM)
        if not self.runner.ended_unchanged:
            self._run([])

    def _give_up_held(self) -> None:
        self.held, self._options, proof = [], {}, self.proof
        proof.before_s, proof.after_s, proof.difference = [], [], None
        proof.trials = [each for each in proof.trials if each.status is not Outcome.KEPT]

    def _drop_all(self, reason: str, status: Outcome = Outcome.OVER_LIMIT) -> None:
        self._give_up_held()
        for model in (each for each in self.models if each.changes):
            model.drop(reason, status)

    def _spoil_each(self) -> None:
        """Find out whether wrong outputs of each changed model would be noticed."""
        for model in (each for each in self.models if each.changes):
            if model.name not in self._spoiled and self.can_tell:
                swap = model.swap()
                unchanged = Swap(swap.original, swap.before, swap.before)
                self._spoiled[model.name] = self._run([unchanged], spoil=True)
        self._judge_spoiled()

    def _judge_spoiled(self) -> bool:
        """Returns whether a change was taken out, for lack of anything that would notice it."""
        taken_out = False
        for model in (each for each in self.models if each.changes):
            ran = self._spoiled.get(model.name)
            self.proof.witnesses[model.name] = witnesses = self._witnesses(ran) if ran else []
            if witnesses in ([], ["failure"]) and (change := model.padding_change):
                reason = "nothing shows whether the program reads the padded positions"
                model.go_without(change, reason, self.deadline.within(0))
                taken_out = True
        return taken_out

    def _witnesses(self, ran: Ran) -> list[Witness]:
        if ran.failure:
            return ["failure"]
        noticed: dict[Witness, str] = {
            "output": self._why_other_output(ran),
            "check": ran.check_failure,
        }
        return [name for name, why in noticed.items() if why]

    def _blame(self, why: str, attempt: int) -> None:
        """Take out the change without which the answers hold, or else the likeliest."""
        ranked = [
            (rank, model, change) for model in self.models for rank, change in model.suspects()
        ]
        ranked.sort(key=lambda each: -each[0])
        # Changes that cannot move an output are only suspected once there are no others.
        suspects = [(m, c) for rank, m, c in ranked if rank] or [(m, c) for _, m, c in ranked]
        reason = f"with it, {why}"
        is_last = attempt >= MOST_ATTEMPTS - 3 or not self._has_room(0, 1)
        if is_last and (lossy := [each for each in suspects if is_lossy(each[1])]):
            for model, change in lossy:
                model.go_without(change, reason, self.deadline.within(0))
            return
        for suspect in suspects[:MOST_MODELS] if len(suspects) > 1 else ():
            if not self._has_room(2, 1) or self.runner.runs >= MOST_RUNS / 2:
                break
            with contextlib.suppress(WorkerError, InputError):
                if not self._why_broken(self._run(self._swaps({}, suspect))):
                    suspects = [suspect]
                    break
        for model, change in suspects[:1]:
            needed_s = (2 * LEAST_PAIRS + 1) * self._run_s + self.first.check_s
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
        """Against the unchanged program, its pairs are also the timed ones, and need no others."""
        pairs: list[tuple[float, float]] = []
        later = 2 if self.held else 0
        while len(pairs) < TRIAL_PAIRS and all(after < before for before, after in pairs):
            if not self._has_room(2 if pairs else 2 * LEAST_TRIAL_PAIRS, later):
                break
            if why := self._why_broken(ran := self._run(swaps, checked=not pairs)):
                return Trial(name, [], Outcome.FAILED, f"with it, {why}")
            pairs.append((self._run(self.held, checked=False).seconds, ran.seconds))
        if not pairs:
            return Trial(name, [], Outcome.NOT_TRIED, OUT_OF_TIME)
        ratios = [after / before for before, after in pairs]
        ratio = mean_interval(ratios)
        won = len(pairs) >= LEAST_TRIAL_PAIRS and max(ratios) < 1 and ratio.value < TRIAL_RATIO
        if won and not self.held:
            self.proof.before_s, self.proof.after_s = map(list, zip(*pairs, strict=True))
            self.proof.difference = self._difference(ran)
        status = Outcome.KEPT if won else Outcome.NO_GAIN
        return Trial(name, [], status, "", ratio.value, ratio.low, ratio.high)

    def _time(self, after: Ran | None) -> str:
        """Run it with and without the winners, in turns. Returns why the answers broke, if so."""
        proof = self.proof
        while self.held and (not proof.before_s or self._wants_a_pair()):
            after = after or self._run(self.held, checked=False)
            before = self._run([])
            if why := self._why_broken(after):
                return why
            seen = filter(None, [proof.difference, self._difference(after)])
            proof.difference = max(seen, key=lambda each: (each.share, each.moved))
            proof.before_s.append(before.seconds)
            proof.after_s.append(after.seconds)
            after = None
        if (ratio := time_ratio(proof)) and (
            overrules_fix(ratio, len(proof.before_s))
            if self.forced
            else verdict(ratio) == "slower" or ratio.value > SLOWER
        ):
            reason = f"with the winners, the program took {factor(ratio)} as long"
            self._drop_all(reason, Outcome.NO_GAIN)
        return ""

    def _wants_a_pair(self) -> bool:
        proof, count = self.proof, len(self.proof.before_s)
        ratio = time_ratio(proof)
        settled = ratio and count >= ENOUGH_PAIRS and ratio.width < CLOSE_ENOUGH
        pair_s = max(proof.before_s) + max(proof.after_s)
        fits = self.runner.runs + 2 < MOST_RUNS and pair_s < self.deadline.left_s
        return fits and not settled and count < min(self.pairs or MOST_PAIRS, MOST_PAIRS)
