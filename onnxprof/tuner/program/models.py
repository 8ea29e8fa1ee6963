"""The search for each of a program's models, and how they share its time."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from onnxprof.bench.number_format import duration
from onnxprof.bench.planners import planner_for
from onnxprof.errors import InputError
from onnxprof.graph.signature import missing_outputs
from onnxprof.inputs.sample_files import COUNTS_FILE
from onnxprof.inputs.sources.zoo import sha256
from onnxprof.passes.base import Effect
from onnxprof.passes.jobs import convert
from onnxprof.passes.quantization.overflow import needs_wide_sums
from onnxprof.profiler.program.settings import overridden
from onnxprof.results.case import Case
from onnxprof.results.program import KEPT_FOLDER, KEPT_MODEL, Program, SessionStats
from onnxprof.results.recording import Source, TuneRecording
from onnxprof.results.settings import Settings
from onnxprof.results.tune import Candidate, Change, Outcome, Removal, TuneRequest, without
from onnxprof.runtime.context import Context
from onnxprof.runtime.deadline import Deadline
from onnxprof.runtime.host import working_host
from onnxprof.runtime.output_error import ROUNDING
from onnxprof.runtime.recorder.hooks import ADOPTED
from onnxprof.runtime.session_config import config_for, fixes_threads
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.text import some
from onnxprof.tuner.fixes import FIXES
from onnxprof.tuner.limits import cost_ratio
from onnxprof.tuner.model import Winner, search_on, tune_model, zeroes_padding
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.program.export import Swap, original_of
from onnxprof.tuner.request import check_one_workload
from onnxprof.tuner.scope import check_patterns
from onnxprof.tuner.trial_log import TrialLog, bearing

# A search that has time for fewer calls than the first splits them, to have time for the second.
LEAST_CALLS, SPLIT_CALLS = 80, 600
# A winner may lengthen the program's loads by what it saves in calls, and by this much.
LOAD_NOISE_MS = 50.0


def is_lossy(change: Change) -> bool:
    fix = FIXES.get(change.fix)
    return fix.effect is Effect.LOSSY if fix else change.slot == "provider"


class ProgramModel:
    def __init__(
        self,
        program: Program,
        stats: SessionStats,
        source: Source,
        asked: Settings,
        request: TuneRequest,
        context: Context,
    ) -> None:
        """`asked` and `request` hold what the user asked of the whole program."""
        self.name, self.stats, self.calls_ms = stats.model, stats, stats.total_ms
        self._context = replace(
            context,
            notice=lambda _: None,
            progress=lambda text, _: context.progress(f"{text} ({self.name})", None),
        )
        kept = Path(program.folder, KEPT_FOLDER, stats.kept).absolute()
        file = str(kept / KEPT_MODEL) if stats.kept_model else source.file
        self.source = structs.replace(source, file=file)
        self._own = stats.config or Settings()
        settings = structs.replace(overridden(self._own, asked), inputs=str(kept))
        axes = ["provider", "opt", *([] if program.shares_cores(stats) else ["threads"])]
        inherited = [name for name in axes if not getattr(asked, name)]
        inherited += sorted(self._own.session_option.keys() - asked.session_option.keys())
        unread = tuple(stats.unread_outputs)
        request = structs.replace(request, inherited=tuple(inherited), unread_outputs=unread)
        self.recording = TuneRecording(settings=settings, sources=[self.source], request=request)
        self._log = TrialLog(self.recording.log, context.save)
        self._winner: Winner | None = None
        self._fixed_threads = fixes_threads(asked)
        # Why it is left as it is, if that is not for lack of a faster form.
        self.left_alone = self._why_unfit()
        self.can_swap = not self.left_alone

    def _why_unfit(self) -> str:
        stats, source = self.stats, self.source
        if stats.calls == stats.failed:
            return "the program made no call to it that succeeded"
        if not source.file or not Path(source.file).is_file():
            return "its file is gone, or could not be kept"
        if source.sha256 not in ("", digest := sha256(Path(source.file))):
            return f"{source.file} has changed since the program ran"
        source.sha256 = digest
        if weights := [each for each in stats.unreplayed if each != ADOPTED]:
            return f"the program gives it weights through {some(weights)}"
        if not stats.kept_files:
            return "none of its inputs could be kept"
        try:
            self._original = original_of(
                stats.model, Path(source.file), not stats.kept_model, digest
            )
        except InputError as error:
            return str(error).rstrip(".")
        return ""

    @property
    def identity(self) -> str:
        """Two models that keep their weights apart can differ in nothing else."""
        return repr((self.source.sha256, self._original.external))

    def absorb(self, other: "ProgramModel") -> None:
        """best.py swaps every session of a model, so its winner must hold on the other's calls."""
        pool, counts = Path(tempfile.mkdtemp(dir=self._context.scratch)), dict[str, float]()
        for index, each in enumerate((self, other)):
            folder = Path(str(each.recording.settings.inputs))
            shutil.copytree(folder, pool / str(index), ignore=shutil.ignore_patterns(KEPT_MODEL))
            own = json.loads((folder / COUNTS_FILE).read_text())
            counts |= {f"{index}/{name}": count for name, count in own.items()}
        (pool / COUNTS_FILE).write_text(json.dumps(counts))
        self.recording.settings = structs.replace(self.recording.settings, inputs=str(pool))
        self.calls_ms += other.calls_ms
        unread = (x for x in self._request.unread_outputs if x in other.stats.unread_outputs)
        self._amend(unread_outputs=tuple(unread))
        other.left_alone = f"it shares the winner of {self.name}, the same model"
        other.can_swap = False

    @property
    def _request(self) -> TuneRequest:
        return self.recording.request

    def _amend(self, **fields: Any) -> None:
        self.recording.request = structs.replace(self._request, **fields)

    def resume(self, saved: TuneRecording) -> None:
        """Go on from a reopened search, with its log and the trial that the user takes."""
        self.recording.log = list(saved.log)
        self._log, request = TrialLog(self.recording.log, self._context.save), saved.request
        self._amend(
            taken=request.taken,
            max_error=request.max_error,
            ignores_padding=request.ignores_padding,
        )

    def search(self, deadline: Deadline, ignores_padding: bool) -> None:
        recording, budget_s = self.recording, deadline.left_s
        self._amend(ignores_padding=self._request.ignores_padding or ignores_padding)
        if math.isfinite(budget_s):
            recording.settings = structs.replace(recording.settings, budget=max(budget_s, 1))
        budget_s = recording.settings.budget or 6 * POLICY.least_search_s
        self._split_long_calls(budget_s)
        try:
            host = working_host(recording.settings, self._context)
            host.describe_in(recording)
            with planner_for(
                self.source, host, convert, survey_s=POLICY.survey_share * budget_s
            ) as planner:
                check_one_workload(planner)
                check_patterns(planner.model.graph, self._request)
                self._winner = tune_model(recording, planner, self._log, deadline, budget_s)
        except InputError as error:
            if self._request.taken:
                raise
            self.left_alone, self.can_swap = str(error).rstrip("."), False
        if not self._winner and not self.left_alone:
            reasons = (each.reason for each in recording.measurements if each.reason)
            self.left_alone = next(reasons, "other programs disturbed its search too much")
        self._weigh()

    def _split_long_calls(self, budget_s: float) -> None:
        """A program can put all its work into one batch, which leaves no time for any trial."""
        settings, call_s = self.recording.settings, self.stats.total_ms / self.stats.calls / 1e3
        if call_s * LEAST_CALLS < budget_s:
            return
        with np.load(max(Path(str(settings.inputs)).rglob("*.npz"), key=os.path.getsize)) as call:
            rows = max((len(each) for each in call.values() if each.ndim), default=1)
        if (batch := max(int(rows * budget_s / call_s / SPLIT_CALLS), 1)) < rows:
            self.recording.settings = structs.replace(settings, batch=(batch,))
            self.recording.note(
                f"Its calls of up to {rows:,} rows are too long for --budget, so it was searched "
                f"and checked on {batch:,} at a time."
            )

    def _weigh(self) -> None:
        """A winner must be worth its loads, and any risk to answers that no run has shown."""
        if (
            not (winner := self._winner)
            or not self.changes
            or self._request.fixes
            or self._request.taken
        ):
            return
        before, after = (winner.subject.latest(each) for each in ((), self.changes))
        ratio, _ = cost_ratio(before, after, self._request)
        added_ms = self.stats.loads * ((after.load_ms or 0) - (before.load_ms or 0))
        if ratio and added_ms > max(1 - ratio.value, 0) * self.stats.total_ms + LOAD_NOISE_MS:
            self.drop(
                f"its winner takes {duration(added_ms)} more to load, which the calls do not save",
                Outcome.NO_GAIN,
            )
        elif ratio and ratio.value > POLICY.worth_a_loss:
            self.keep_exact_only("it gains too little to risk the answers", Outcome.NO_GAIN)

    def drop(self, reason: str, status: Outcome = Outcome.OVER_LIMIT) -> None:
        """The program is to open it as it always did."""
        for change in self.changes:
            self._log.add(Removal(change, status, reason))
        self.recording.conclude(best=self.recording.result.default, winner=())
        self._winner, self.left_alone = None, reason

    @property
    def changes(self) -> Candidate:
        return self.recording.result.winner if self._winner else ()

    @property
    def lossy_changes(self) -> list[Change]:
        """A provider is lossy only if it was seen to move the outputs."""
        moves = self._winner and self._winner.subject.inspector.is_lossy(self.changes)
        return [change for change in self.changes if moves and is_lossy(change)]

    @property
    def files(self) -> list[Path]:
        return (
            self._winner.files
            if self._winner and self._winner.plan.runs is not self._winner.plan.source
            else []
        )

    def swap(self, less: Change | None = None) -> Swap:
        """With `less`, the winner without that change, which can raise as the builder does."""
        own = self._own
        case = Case(self.name, own.provider[0], threads=own.threads[0], opt=(*own.opt, "all")[0])
        built_in = [x for each in self.recording.machines.values() for x in each.built_in]
        if not (winner := self._winner):
            before = config_for(case, Path(), own, built_in)
            return Swap(self._original, before, before)
        plan = (
            winner.subject.builder.plan(without(self.changes, less.slot)) if less else winner.plan
        )
        case = structs.replace(case, precision=plan.source.precision)
        before = config_for(case, Path(), own, built_in)
        file = "" if plan.runs is plan.source else str(plan.runs.source)
        lacks = missing_outputs(plan.source.outline, plan.runs.outline)
        wide_sums = needs_wide_sums(plan)
        return Swap(
            self._original, before, plan.config, file, wide_sums, lacks, self._fixed_threads
        )

    def suspects(self) -> list[tuple[float, Change]]:
        """Its changes, each after a measure of how likely it is to move a program's answers."""
        added = {trial.change: trial.added_error or 0 for trial in self._log.kept}
        moving, padding = bearing(self.changes), self.padding_change
        return [
            ((c in moving) + (c == padding or is_lossy(c)) + min(added.get(c, 0), 1), c)
            for c in self.changes
        ]

    @property
    def padding_change(self) -> Change | None:
        """The one that alters padded outputs, unless the user asked for that."""
        winner = None if self._request.fixes else self._winner
        return zeroes_padding(winner.subject.builder, self.changes) if winner else None

    def keep_exact_only(self, reason: str, status: Outcome = Outcome.OVER_LIMIT) -> None:
        """Take out every lossy change, also those that come back in the place of another."""
        while self.lossy_changes:
            self.go_without(self.lossy_changes[0], reason, Deadline().within(0), status)

    def go_without(
        self, change: Change, reason: str, deadline: Deadline, status: Outcome = Outcome.OVER_LIMIT
    ) -> None:
        """Take the change out of its winner, and search on until the deadline."""
        assert self._winner
        subject, limit = self._winner.subject, self._request.max_error or math.inf
        error = self._log.kept[-1].output_error if self._log.kept else None
        if is_lossy(change) and error and status is Outcome.OVER_LIMIT:
            self._amend(max_error=max(min(limit, POLICY.tighter_error * error), ROUNDING))
        self._log.add(Removal(change, status, reason))
        try:
            self._winner = search_on(subject, deadline)
        except (WorkerError, InputError) as error:
            self.drop(str(error), Outcome.FAILED)


def choose(models: Sequence[ProgramModel]) -> list[ProgramModel]:
    """Those that are worth a search. Each of the others is told why it is not."""
    all_ms, firsts = sum(each.calls_ms for each in models), dict[str, ProgramModel]()
    for model in (each for each in models if each.can_swap):
        if (first := firsts.setdefault(model.identity, model)) is not model:
            first.absorb(model)
    chosen: list[ProgramModel] = []
    for model in firsts.values():
        if model.calls_ms < POLICY.least_model_share * all_ms:
            model.left_alone = (
                f"its calls take under {POLICY.least_model_share:.0%} of those of all models"
            )
        elif len(chosen) == POLICY.most_models:
            model.left_alone = f"only the {POLICY.most_models} models that took longest are tuned"
        else:
            chosen.append(model)
    return chosen


def search_each(models: Sequence[ProgramModel], deadline: Deadline, ignores_padding: bool) -> None:
    """Each gets time in proportion to its calls'. What one leaves goes to the larger ones."""
    waiting = sorted(models, key=lambda each: each.calls_ms)
    while waiting:
        left_s, model = deadline.left_s, waiting[0]
        share = model.calls_ms / sum(each.calls_ms for each in waiting)
        if (
            len(waiting) > 1
            and left_s < POLICY.least_search_s * len(waiting)
            and share < 1 / len(waiting) / 2
        ):
            model.left_alone = "--budget leaves too little time for it"
        else:
            model.search(
                deadline.within(
                    max(share * left_s, min(POLICY.least_search_s, left_s / len(waiting)))
                ),
                ignores_padding,
            )
        waiting.pop(0)
