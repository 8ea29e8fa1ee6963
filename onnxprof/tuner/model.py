"""Tunes one model: measures its baseline, searches, and writes the result."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec import structs

from onnxprof.bench.metrics.scorer import Scored
from onnxprof.bench.number_format import number, percent, small
from onnxprof.bench.planners.base import Planner
from onnxprof.bench.planners.generation import ONLY_THE_DECODER
from onnxprof.bench.samplers import HeldWorker
from onnxprof.errors import InputError
from onnxprof.passes.base import Effect
from onnxprof.profiler.experiments import MIN_EFFECT
from onnxprof.profiler.model_context import ModelContext
from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement
from onnxprof.results.recording import TuneRecording
from onnxprof.results.tune import OUT_OF_TIME, Candidate, Outcome, Reopening, TuneResult, Withdrawal
from onnxprof.runtime.deadline import Deadline, OutOfTime
from onnxprof.runtime.output_error import ROUNDING
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.text import some
from onnxprof.tuner import capacity, code_changes
from onnxprof.tuner.acceptance import decide, error_limit, why_defective
from onnxprof.tuner.baseline_profile import BaselineProfile, profile_baseline
from onnxprof.tuner.candidate_builder import CandidateBuilder
from onnxprof.tuner.costs import COPY_BYTES_PER_S, StepCosts
from onnxprof.tuner.experiments.schedule import GRACE_S, steady_inputs, with_layer_experiments
from onnxprof.tuner.fixes import FIXES, Fix, MatcherError, find_match, needs_screening, with_effect
from onnxprof.tuner.limits import excess, lacks_clean_calls
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.proposers import Proposers
from onnxprof.tuner.search import conclude, explore
from onnxprof.tuner.subject import ModelSubject
from onnxprof.tuner.trial_log import TrialLog, output_changes

# The seconds that are held back to draw and write the result, and to exit.
CLOSING_S = 2.0


@dataclass(frozen=True)
class Winner:
    plan: Plan
    # The files of its model, the model itself last. Empty if that is the user's own file.
    files: list[Path]
    # How its outputs compared, if they are not the original's.
    scored: Scored | None
    subject: ModelSubject


def tune_model(
    recording: TuneRecording, planner: Planner, log: TrialLog, deadline: Deadline, budget_s: float
) -> Winner | None:
    """Tune one model, store the result in `recording`, and return the fastest accepted version.

    Return None if no version meets the user's limits.
    """
    request = recording.request
    planner.ignores_padding = request.ignores_padding
    planner.unread_outputs = request.unread_outputs
    with contextlib.ExitStack() as workers:
        held = workers.enter_context(contextlib.closing(HeldWorker()))
        if not (builder := _load_baseline(recording, log, planner, held, budget_s)):
            return None
        subject = workers.enter_context(contextlib.closing(ModelSubject(builder, held)))
        deadline = deadline.less(CLOSING_S + planner.model.weight_bytes / COPY_BYTES_PER_S / 4)
        deadline = deadline.less(subject.cost_to_test_s())
        serving_s = capacity.least_s(builder.costs) if request.goal == "capacity" else 0
        fits = _fits_budget(subject, deadline, serving_s)
        _check_and_time_baseline(subject)
        if not subject.latest(()).may_run:
            return None
        until = deadline.less(max(serving_s, POLICY.capacity_share * budget_s) if serving_s else 0)
        until = until if fits else until.within(0)
        # A saved candidate is made from the same profile as when it was first tried.
        is_screened = _profile_baseline(subject, until, budget_s)
        if request.taken:
            return _take(subject, request.taken, deadline)
        _try_changes(subject, until, "when the search was resumed")
        left_over = until.less(code_changes.reserve_s(subject))
        if not is_screened and left_over.left_s > 2 * subject.cost_to_confirm_s():
            # The time that is left over goes to the passes that have not been looked for.
            _profile_baseline(subject, left_over, math.inf)
            log.add(Reopening())
            _try_changes(subject, until, "when it was checked again")
        _note_gaps(subject)
        if serving_s:
            subject.close()
            return _serve(subject, deadline, fits)
        return _concluded(subject, deadline)


def search_again(subject: ModelSubject, deadline: Deadline) -> Winner | None:
    """Resume tuning a model after an accepted change was removed or a limit was changed."""
    subject.recording.result = TuneResult(subject.recording.result.default)
    subject.log.add(Reopening())
    # What is left of the winner must show its own gain, however late it is.
    deadline = deadline.less(min(deadline.left_s - subject.cost_to_confirm_s(), 0))
    with contextlib.closing(subject):
        _try_changes(subject, deadline, "when it was checked again")
        return _concluded(subject, deadline)


def search_further(winner: Winner, deadline: Deadline) -> Winner | None:
    """Try the changes for which there was no time. Unless one wins, the result stays as it is."""
    subject, deadline = winner.subject, deadline.less(winner.subject.cost_to_test_s())
    recording, best, confirmed = subject.recording, subject.log.best, subject.recording.measurements
    subject.log.add(Reopening())
    with contextlib.closing(subject):
        _try_changes(subject, deadline, "when it was checked again")
        if subject.log.best == best:
            subject.keep(confirmed)
            return winner
        recording.result = TuneResult(recording.result.default)
        return _concluded(subject, deadline)


def _load_baseline(
    recording: TuneRecording, log: TrialLog, planner: Planner, held: HeldWorker, budget_s: float
) -> CandidateBuilder | None:
    """Load the untuned model at the smallest batch size, on the first provider that can run it."""
    settings, request, context = recording.settings, recording.request, planner.host.context
    # One typical sample is enough to compare calls of one size, but not for their tail.
    typical = request.goal != "throughput" and not request.max_p95_ms and not settings.runs
    pass_s = 0 if typical else POLICY.pass_s
    plans = planner.plans(sorted(planner.inputs.batches())[:1], [planner.model.precision], pass_s)
    firsts = {plan.case.provider: plan for plan in reversed(plans)}
    builder, known = None, {measurement.case for measurement in recording.measurements}
    for plan in reversed(firsts.values()):
        measurement = plan.measurement
        if measurement.may_run and not builder:
            context.progress(f"Loading {plan.source.name}", None)
            try:
                loaded = held.load(plan, settings.warmup)
                costs = StepCosts(loaded, budget_s, limits_loss=request.max_drop is not None)
                builder = CandidateBuilder(planner, plan, recording, log, costs, pass_s)
            except WorkerError as error:
                measurement = measurement.failed(str(error), error.fault)
        if not measurement.may_run and measurement.case not in known:
            recording.measurements.append(measurement)
    if builder and builder.baseline.generation and builder.baseline.generation.companions:
        recording.note(ONLY_THE_DECODER.format(planner.model.source.name))
    return builder


def _fits_budget(subject: ModelSubject, deadline: Deadline, serving_s: float) -> bool:
    """Return whether there is time to benchmark the baseline and a winner. Warn if not."""
    costs = subject.costs
    needed_s = POLICY.least_rounds * costs.turn_s() + (serving_s or subject.restart_s())
    if needed_s <= deadline.left_s:
        return True
    whole_s = costs.budget_s - deadline.left_s + needed_s
    text = (
        f"--budget leaves {number(costs.budget_s)} s, which is too short to try anything: "
        f"starting up and timing the model before and after take {number(whole_s)} s. Only the "
        "original is measured."
    )
    subject.context.notice(text)
    subject.recording.note(text)
    return False


def _check_and_time_baseline(subject: ModelSubject) -> None:
    settings = subject.builder.planner.host.settings
    with contextlib.closing(subject.builder.planner):
        # A metric or labels that do not fit are then refused at once.
        if settings.metric or settings.labels:
            with contextlib.suppress(WorkerError):
                subject.inspector.evaluation((), "validation" if settings.labels else "selection")
        with contextlib.suppress(WorkerError, InputError):
            subject.inspector.quality((), "selection")
    subject.time_baseline()
    subject.context.save()


def _profile_baseline(subject: ModelSubject, until: Deadline, budget_s: float) -> bool:
    """Profile the untuned model and screen passes on its layers, each in a share of `budget_s`.

    Return whether there was time to finish both.
    """
    builder, costs, settings = subject.builder, subject.costs, subject.recording.settings
    within = until.less(subject.cost_to_confirm_s()).within(POLICY.profile_share * budget_s)
    if settings.runs and not settings.budget:
        within = until
    if costs.profile_s >= within.left_s:
        return False
    subject.context.progress("Finding where the time goes", None)
    try:
        with within.enforced():
            profile = profile_baseline(builder.planner, builder.baseline, subject.latest(()))
    except OutOfTime:
        return False
    builder.use_profile(profile)
    screening = Deadline().within(min(POLICY.screening_share * budget_s, until.left_s / 3))
    plan, named = builder.baseline.knowing(builder.profile.measurement), subject.request.fixes
    if not plan.generation:
        steady = steady_inputs(builder.calls)
        with_steady = structs.replace(plan.measurement, steady_inputs=steady)
        for fix in (fix for fix in FIXES.values() if fix.effect is Effect.EXACT_STORING_INPUTS):
            if fix.key in named:
                plan = plan.knowing(with_steady)
            elif steady:
                # A matcher that fails is reported in the row of its own trial.
                with contextlib.suppress(MatcherError):
                    _offer_to_store(builder, fix, with_steady)
    if not named or any(needs_screening(FIXES[key]) for key in named):
        builder.planner.close()
        subject.context.progress("Trying rewrites of the slowest layers", None)
        plan = plan.knowing(with_layer_experiments(plan, screening.left_s))
    builder.use_profile(BaselineProfile(plan.measurement))
    return screening.left_s > 2 * GRACE_S


def _offer_to_store(builder: CandidateBuilder, fix: Fix, with_steady: Measurement) -> None:
    """Add a note that suggests `fix`, a pass that turns a never-changing input into a constant.

    The pass only runs if --fix names it, because it stores possibly private data in the model.
    """
    plan, profile = builder.baseline, builder.profile
    before, after = (
        find_match(fix, ModelContext(plan.source, measurement, plan.host.machine)).nodes
        for measurement in (profile.measurement, with_steady)
    )
    share = profile.share({node.name for node in after} - {node.name for node in before})
    if profile.is_known and share >= MIN_EFFECT:
        builder.recording.note(
            f"{percent(share)} of a call's time depends only on the input "
            f"{some(with_steady.steady_inputs)}, which is the same in all your samples. --fix "
            f"{fix.key} computes that part once, but stores the input's values in the model's file."
        )


def _try_changes(subject: ModelSubject, until: Deadline, when: str) -> None:
    """Try changes to the model until `until`, after undoing earlier ones that now fail validation.

    `when` is a phrase for the log entry of an undone change, such as "when the search was resumed".
    """
    builder, log, recording = subject.builder, subject.log, subject.recording
    while log.best and (reason := _why_invalid(subject, log.best)):
        log.add(Withdrawal(f"{when}, {reason}"))
    reserve_s = partial(code_changes.reserve_s, subject)
    explore(subject, Proposers(builder).all(), until, not recording.settings.runs, reserve_s)


def _note_gaps(subject: ModelSubject) -> None:
    """Note the larger batches and the passes for which there was no time."""
    builder, log, recording = subject.builder, subject.log, subject.recording
    untried = [trial.change for trial in log.trials if trial.lacked_time]
    batches = (int(change.value or 0) for change in untried if change.slot == "batch")
    if larger := [size for size in batches if size > (builder.case(log.best).batch or 1)]:
        recording.note(f"Batches from {min(larger)} up were not tried: {OUT_OF_TIME}.")
    if not builder.profile.measurement.has_kernel_times and len(untried) < len(log.trials):
        recording.note(
            "The layers could not be timed, so fixes that depend on how a layer runs were not "
            "looked for. Raise --budget."
        )


def _why_invalid(subject: ModelSubject, best: Candidate) -> str:
    # A saved search can have kept a change that best.py cannot make.
    if code_changes.needs_other_code(subject.builder, best):
        return "it needs a change to your code, so it is reported separately"
    try:
        return decide(subject.validate(best), subject.request, subject.log.risk(best)).reason
    except (WorkerError, InputError) as error:
        return str(error)


def _take(subject: ModelSubject, number: int, deadline: Deadline) -> Winner | None:
    """Make trial `number` (from --take) the result: rebuild its model, validate it and time it."""
    candidate = subject.log.trials[number - 1].candidate
    try:
        reason = why_defective(subject.validate(candidate), subject.request)
    except WorkerError as error:
        reason = str(error)
    if reason:
        raise InputError(f"Trial {number} cannot be used: {reason}. Take another.")
    with deadline.enforced():
        if deadline.left_s <= 0 or not subject.confirm(candidate, deadline.left_s):
            raise InputError(f"Trial {number} could not be timed: {OUT_OF_TIME}. Raise it.")
    return _write_result(subject, candidate, subject.plan(candidate))


def _concluded(subject: ModelSubject, deadline: Deadline) -> Winner | None:
    """Benchmark the best candidate against the baseline once more, and record the result."""
    conclusion = conclude(subject, deadline)
    best, trials = conclusion.winner, subject.log.trials
    noisy = any(trial.status is Outcome.INCONCLUSIVE and not trial.out_of_time for trial in trials)
    too_busy = not best and lacks_clean_calls(subject.latest(())) and (noisy or best is None)
    subject.recording.conclude(
        too_busy=too_busy, unconfirmed=conclusion.unconfirmed, out_of_time=conclusion.out_of_time
    )
    plan = None if best is None or too_busy else subject.plan(best)
    code_trials = code_changes.try_code_changes(subject, best or (), deadline) if plan else []
    winner = _write_result(subject, best or (), plan)
    subject.recording.conclude(code_trials=code_trials)
    return winner


def _serve(subject: ModelSubject, deadline: Deadline, fits: bool) -> Winner | None:
    """Find the most calls per second that the best candidate can serve, and record the result."""
    best, default, plan = subject.log.best, None, None
    if excess(subject.latest(best), subject.request) <= 1:
        # If the time does not fit, the overrun has been announced.
        least = Deadline(deadline.clock() + capacity.least_s(subject.costs), deadline.clock)
        try:
            with (deadline if fits else Deadline()).enforced():
                default, plan = capacity.capacity(subject, best, deadline if fits else least)
        except OutOfTime:
            subject.recording.note(f"No rate was confirmed: {OUT_OF_TIME}.")
    return _write_result(subject, best, plan, default)


def _write_result(
    subject: ModelSubject, best: Candidate, plan: Plan | None, default: Case | None = None
) -> Winner | None:
    """Fill in the recording's result, and return the winner, or None if `plan` is None."""
    recording = subject.recording
    cases = [measurement.case for measurement in recording.measurements]
    default = default if default and default in cases else subject.builder.baseline.case
    if plan is None:
        recording.conclude(default=cases.index(default))
        misses = [excess(measurement, recording.request) for measurement in recording.measurements]
        over = [index for index, miss in enumerate(misses) if 1 < miss < math.inf]
        if over and not recording.result.too_busy:
            recording.conclude(nearest_miss=min(over, key=misses.__getitem__))
        return None
    index, (passed, warnings) = cases.index(plan.case), _validations(subject, best)
    warnings += _caveats(subject.builder, best, plan)
    if evaluation := subject.test(best):
        recording.conclude(tested=True)
        recording.measurements[index] = evaluation.noted_in(recording.measurements[index])
    elif subject.inspector.needs_check(best):
        evaluation = subject.inspector.evaluation(best, "validation")
    differs = evaluation and (not evaluation.agreed or evaluation.agreed.error > ROUNDING)
    scored = evaluation.scored if evaluation and differs else None
    winner = Winner(plan, subject.validator.files(plan), scored, subject)
    exact = _best_exact(subject, best)
    # This comes last, so that an interrupt in the slow steps leaves no winner without files.
    recording.conclude(default=cases.index(default), best=index, winner=best, exact=exact)
    recording.conclude(passed=tuple(passed), warnings=tuple(warnings))
    return winner


def _best_exact(subject: ModelSubject, winner: Candidate) -> Candidate:
    """Return the fastest accepted candidate that keeps the outputs, if `winner` does not."""
    is_lossy, request = subject.inspector.is_lossy, subject.request
    if not is_lossy(winner) or request.taken or request.goal == "capacity":
        return ()
    exact = next(best for best in subject.log.bests if not best or not is_lossy(best))
    # A removal or a resumed search can leave one that has not been validated as it stands.
    is_within = exact and (
        not request.has_resource_limits or excess(subject.latest(exact), request) <= 1
    )
    return exact if is_within and not _why_invalid(subject, exact) else ()


def _validations(subject: ModelSubject, best: Candidate) -> tuple[list[str], list[str]]:
    """Return (checks passed, warnings) from the validation of the tuned model `best`, as text."""
    if not (report := subject.reports.get(output_changes(best))):
        return [], []
    request = subject.request
    limit = error_limit(subject.inspector.quality(best, "validation"), request)
    errors = {f"{tried.name} ({small(tried.error)})": tried.error for tried in report.variations}
    within = [name for name, error in errors.items() if error <= limit or request.max_error is None]
    passed = [f"its output error is acceptable with {', '.join(within)}"] if within else []
    over = (name for name in errors if name not in within)
    warnings = [
        f"Its output error is over the limit with {name}, which no sample has." for name in over
    ]
    return report.passed + passed, report.warnings + warnings


def _caveats(builder: CandidateBuilder, best: Candidate, plan: Plan) -> Iterator[str]:
    """Yield a sentence for each way in which the winner cannot simply replace the original."""
    if change := builder.alters_padding(best):
        values = "0" if change.fix == "cut_padding" else "not the original's"
        yield f"Its outputs are {values} at the positions that the mask marks as padding."
    steady = builder.profile.measurement.steady_inputs
    if steady and with_effect(best, Effect.EXACT_STORING_INPUTS):
        yield f"Its file may contain your samples' values of {some(steady)}."
    if (provider := plan.config.provider).name not in plan.host.providers:
        package = f" and the package {provider.plugin.replace('_', '-')}" if provider.plugin else ""
        before = builder.baseline.config.provider
        yield (
            f"Its gain needs the {provider.spelling} provider{package} instead of "
            f"{before.spelling}. To stay on {before.spelling}, give --provider {before.name}."
        )
