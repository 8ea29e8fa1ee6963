"""Runs a search for each of a program's models, and divides the budget between them."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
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
from onnxprof.passes.jobs import convert
from onnxprof.passes.quantization.overflow import needs_wide_sums
from onnxprof.profiler.program.sessions import overridden
from onnxprof.results.case import Case
from onnxprof.results.program import KEPT_FOLDER, KEPT_MODEL
from onnxprof.results.recording import RunRecording, TuneRecording
from onnxprof.results.settings import Settings
from onnxprof.results.tune import (
    OUT_OF_TIME,
    Candidate,
    Change,
    Outcome,
    Removal,
    TuneRequest,
)
from onnxprof.runtime.context import Context
from onnxprof.runtime.deadline import Deadline
from onnxprof.runtime.host import working_host
from onnxprof.runtime.output_error import ROUNDING
from onnxprof.runtime.recorder.hooks import ADOPTED
from onnxprof.runtime.session_config import config_for, fixes_threads
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.text import counted, some
from onnxprof.tuner.fixes import is_lossy
from onnxprof.tuner.limits import cost_ratio
from onnxprof.tuner.model import Winner, search_again, search_further, tune_model
from onnxprof.tuner.outcomes import untried
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.program.export import Swap, original_of
from onnxprof.tuner.request import check_one_workload
from onnxprof.tuner.scope import check_patterns
from onnxprof.tuner.trial_log import TrialLog, output_changes

# If fewer than MIN_CALLS calls fit the budget, their batches are split so that SPLIT_CALLS fit.
MIN_CALLS, SPLIT_CALLS = 80, 600
# A winner may lengthen the program's loads by what it saves in calls, and by this much.
LOAD_NOISE_MS = 50.0


class ProgramModel:
    """One model that a recorded program uses, with its tuning history and its tuned version."""

    def __init__(
        self, recorded: RunRecording, index: int, request: TuneRequest, context: Context
    ) -> None:
        program, source, asked = recorded.program, recorded.sources[index], recorded.settings
        stats = program.sessions[index]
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
        self.winner: Winner | None = None
        self._fixed_threads = fixes_threads(asked)
        # Why the model is left as it is, unless it merely has no faster candidate.
        self.left_alone = self._why_untunable()
        self.can_swap = not self.left_alone

    def _why_untunable(self) -> str:
        stats, source = self.stats, self.source
        if stats.calls == stats.failed:
            return "the program made no call to it that succeeded"
        if not source.file or not Path(source.file).is_file():
            return "its file is gone, or could not be kept"
        if source.sha256 not in ("", digest := sha256(Path(source.file))):
            return f"{source.file} has changed since the program ran"
        source.sha256 = digest
        if weights := [method for method in stats.unreplayed if method != ADOPTED]:
            return f"the program gives it weights through {some(weights)}"
        if not stats.kept_files:
            return "none of its inputs could be kept"
        try:
            self._original = original_of(self.name, Path(source.file), not stats.kept_model, digest)
        except InputError as error:
            return str(error).rstrip(".")
        return ""

    @property
    def identity(self) -> str:
        """Return a key that is equal only for models with equal files and external data."""
        return repr((self.source.sha256, self._original.external))

    def absorb(self, other: "ProgramModel") -> None:
        """Take over the recorded calls of `other`, a second session of the same model file.

        Both are tuned as one, because best.py cannot tell them apart.
        """
        pool, counts = Path(tempfile.mkdtemp(dir=self._context.scratch)), dict[str, float]()
        for index, model in enumerate((self, other)):
            folder = Path(str(model.recording.settings.inputs))
            shutil.copytree(folder, pool / str(index), ignore=shutil.ignore_patterns(KEPT_MODEL))
            own = json.loads((folder / COUNTS_FILE).read_text())
            counts |= {f"{index}/{name}": count for name, count in own.items()}
        (pool / COUNTS_FILE).write_text(json.dumps(counts))
        self.recording.settings = structs.replace(self.recording.settings, inputs=str(pool))
        self.calls_ms += other.calls_ms
        unread = (out for out in self._request.unread_outputs if out in other.stats.unread_outputs)
        self._amend(unread_outputs=tuple(unread))
        other.left_alone = f"it is the same model as {self.name}, and gets the same changes"
        other.can_swap = False

    @property
    def _request(self) -> TuneRequest:
        return self.recording.request

    def _amend(self, **fields: Any) -> None:
        self.recording.request = structs.replace(self._request, **fields)

    def resume(self, saved: TuneRecording) -> None:
        """Load the log of a saved search to continue it, along with any trial that --take chose."""
        self.recording.log = list(saved.log)
        self._log = TrialLog(self.recording.log, self._context.save)
        self._amend(taken=saved.request.taken, max_error=saved.request.max_error)
        self._amend(ignores_padding=saved.request.ignores_padding)

    def search(self, deadline: Deadline, ignores_padding: bool) -> None:
        recording, budget_s = self.recording, deadline.left_s
        self._amend(ignores_padding=self._request.ignores_padding or ignores_padding)
        if math.isfinite(budget_s):
            recording.settings = structs.replace(recording.settings, budget=max(budget_s, 1))
        budget_s = recording.settings.budget or 6 * POLICY.least_search_s
        survey_s = POLICY.survey_share * budget_s
        self._split_long_calls(budget_s)
        try:
            host = working_host(recording.settings, self._context)
            host.describe_in(recording)
            with planner_for(self.source, host, convert, survey_s=survey_s) as planner:
                check_one_workload(planner)
                check_patterns(planner.model.graph, self._request)
                self.winner = tune_model(recording, planner, self._log, deadline, budget_s)
        except InputError as error:
            if self._request.taken:
                raise
            self.left_alone, self.can_swap = str(error).rstrip("."), False
        if not self.winner and not self.left_alone:
            reasons = (measured.reason for measured in recording.measurements if measured.reason)
            self.left_alone = next(reasons, "other programs disturbed its search too much")
        self._undo_if_not_worthwhile()

    def search_further(self, deadline: Deadline) -> None:
        """Go on with a search that ran out of time, if there is enough to confirm a new winner."""
        if not (self.winner and untried(self.recording)) or self._request.taken:
            return
        if deadline.left_s > 2 * self.winner.subject.cost_to_confirm_s():
            self._continue(partial(search_further, self.winner, deadline))
            self._undo_if_not_worthwhile()

    def _continue(self, search: Callable[[], Winner | None]) -> None:
        try:
            self.winner = search()
        except (WorkerError, InputError) as error:
            self.drop(str(error), Outcome.FAILED)

    def _split_long_calls(self, budget_s: float) -> None:
        """Search on smaller batches if the program's calls are too long for the budget."""
        settings, call_s = self.recording.settings, self.stats.total_ms / self.stats.calls / 1e3
        if call_s * MIN_CALLS < budget_s:
            return
        with np.load(max(Path(str(settings.inputs)).rglob("*.npz"), key=os.path.getsize)) as call:
            rows = max((len(array) for array in call.values() if array.ndim), default=1)
        if (batch := max(int(rows * budget_s / call_s / SPLIT_CALLS), 1)) < rows:
            self.recording.settings = structs.replace(settings, batch=(batch,))
            self.recording.note(
                f"Its calls of up to {rows:,} rows are too long for --budget, so it was tuned "
                f"and checked on {counted(batch, 'row')} at a time."
            )

    def _undo_if_not_worthwhile(self) -> None:
        """Undo tuning that is not worth its cost.

        The tuned model is discarded if its extra load time exceeds what its calls save. Its lossy
        changes are removed if its speed-up is small.
        """
        if not self.winner or not self.changes or self._request.fixes or self._request.taken:
            return
        before, after = map(self.winner.subject.latest, ((), self.changes))
        ratio, _ = cost_ratio(before, after, self._request)
        added_ms = self.stats.loads * ((after.load_ms or 0) - (before.load_ms or 0))
        if ratio and added_ms > max(1 - ratio.value, 0) * self.stats.total_ms + LOAD_NOISE_MS:
            why = f"loading takes {duration(added_ms)} longer, which is more than the calls save"
            self.drop(why, Outcome.NO_GAIN)
        elif ratio and ratio.value > POLICY.worth_a_loss:
            self.keep_exact_only("it gains too little to risk a loss of accuracy", Outcome.NO_GAIN)

    def drop(self, reason: str, status: Outcome) -> None:
        """Discard the tuned model, so that the program keeps its original model and settings."""
        for change in self.changes:
            self._log.add(Removal(change, status, reason))
        default = self.recording.result.default
        self.recording.conclude(best=default, winner=(), exact=(), code_trials=[])
        self.winner, self.left_alone = None, reason

    @property
    def changes(self) -> Candidate:
        return self.recording.result.winner if self.winner else ()

    @property
    def lossy_changes(self) -> list[Change]:
        """List the tuned model's lossy changes, including a provider that altered the outputs."""
        moves = self.winner and self.winner.subject.inspector.is_lossy(self.changes)
        return [change for change in self.changes if moves and is_lossy(change)]

    @property
    def exact_changes(self) -> Candidate:
        """The changes of the fastest version that keeps the outputs."""
        return self.recording.result.exact if self.lossy_changes else self.changes

    def files_of(self, candidate: Candidate) -> list[Path]:
        assert self.winner
        subject = self.winner.subject
        return subject.validator.files(subject.plan(candidate))

    def swap(self, candidate: Candidate | None = None) -> Swap:
        """Return the `Swap` that tells best.py how to replace this model with the tuned one.

        Another `candidate` than the winner may have to be built, which can raise an error.
        """
        own = self._own
        case = Case(self.name, own.provider[0], threads=own.threads[0], opt=(*own.opt, "all")[0])
        built_in = [name for host in self.recording.machines.values() for name in host.built_in]
        if not (winner := self.winner):
            before = config_for(case, Path(), own, built_in)
            return Swap(self._original, before, before)
        builder = winner.subject.builder
        plan = winner.plan if candidate is None else builder.plan(candidate)
        case = structs.replace(case, precision=plan.source.precision)
        before = config_for(case, Path(), own, built_in)
        file = "" if plan.runs is plan.source else str(plan.runs.source)
        lacks = missing_outputs(plan.source.outline, plan.runs.outline)
        swap = Swap(self._original, before, plan.config, file, needs_wide_sums(plan), lacks)
        return replace(swap, fixed_threads=self._fixed_threads)

    def suspects(self) -> list[tuple[float, Change]]:
        """Return (score, change) for each change that tuning made to this model.

        The higher the score, the more likely the change is to alter the program's results.
        """
        added = {trial.change: trial.added_error or 0 for trial in self._log.kept}
        moving, padding = output_changes(self.changes), None
        # Altering the padded outputs is suspect, unless the user asked for it.
        if self.winner and not self._request.fixes:
            padding = self.winner.subject.builder.alters_padding(self.changes)
        return [
            ((c in moving) + (c == padding or is_lossy(c)) + min(added.get(c, 0), 1), c)
            for c in self.changes
        ]

    def keep_exact_only(self, reason: str, status: Outcome = Outcome.OVER_LIMIT) -> None:
        """Remove lossy changes from the tuned model until only lossless ones remain."""
        while self.lossy_changes:
            self.go_without(self.lossy_changes[0], reason, Deadline().within(0), status)

    def go_without(
        self, change: Change, reason: str, deadline: Deadline, status: Outcome = Outcome.OVER_LIMIT
    ) -> None:
        """Remove `change` from the tuned model, and resume tuning until `deadline`."""
        assert self.winner
        subject, limit = self.winner.subject, self._request.max_error or math.inf
        error = self._log.kept[-1].output_error if self._log.kept else None
        if is_lossy(change) and error and status is Outcome.OVER_LIMIT:
            self._amend(max_error=max(min(limit, POLICY.tighter_error * error), ROUNDING))
        self._log.add(Removal(change, status, reason))
        self._continue(partial(search_again, subject, deadline))


def choose(models: Sequence[ProgramModel]) -> list[ProgramModel]:
    """Return the models that are worth tuning. For the others, store the reason in `left_alone`."""
    all_ms, firsts = sum(model.calls_ms for model in models), dict[str, ProgramModel]()
    for model in models:
        if model.can_swap and (first := firsts.setdefault(model.identity, model)) is not model:
            first.absorb(model)
    chosen, least_share = list[ProgramModel](), POLICY.least_model_share
    for model in firsts.values():
        if model.calls_ms < least_share * all_ms:
            model.left_alone = f"its calls take under {least_share:.0%} of the time in all models"
        elif len(chosen) == POLICY.most_models:
            model.left_alone = f"only the {POLICY.most_models} models that took longest are tuned"
        else:
            chosen.append(model)
    return chosen


def search_models(
    models: Sequence[ProgramModel], deadline: Deadline, ignores_padding: bool = False
) -> None:
    """Tune each model, sharing out the time in proportion to the program's time in each model.

    The model with the smallest share goes first, so any time it does not use goes to the others.
    What is left at the end goes to the models that had too little.
    """
    waiting, least_s = sorted(models, key=lambda model: model.calls_ms), POLICY.least_search_s
    by_weight, postponed = waiting[::-1], list[ProgramModel]()
    while waiting:
        left_s, even_share = deadline.left_s, 1 / len(waiting)
        share = waiting[0].calls_ms / sum(model.calls_ms for model in waiting)
        model = waiting.pop(0)
        # A resumed search must at least export its winner again.
        if even_share * left_s < least_s and share < even_share / 2 and not model.recording.log:
            postponed.append(model)
        else:
            seconds = max(share * left_s, min(least_s, even_share * left_s))
            model.search(deadline.within(seconds), ignores_padding)
    for model in reversed(postponed):
        if deadline.left_s > POLICY.shortest_search_s:
            model.search(deadline, ignores_padding)
        else:
            model.left_alone = OUT_OF_TIME
    for model in by_weight:
        model.search_further(deadline)
