"""Tunes one model: measures its baseline, searches, and confirms the winner."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec import structs

from onnxprof.bench.metrics.scorer import Scored
from onnxprof.bench.number_format import number, percent, small
from onnxprof.bench.output_check import is_random
from onnxprof.bench.planners.base import Planner
from onnxprof.bench.planners.generation import ONLY_THE_DECODER
from onnxprof.bench.samplers import HeldWorker
from onnxprof.errors import InputError
from onnxprof.passes.base import Effect
from onnxprof.profiler.experiments import LEAST_EFFECT
from onnxprof.profiler.model_context import ModelContext
from onnxprof.results.case import Case
from onnxprof.results.recording import TuneRecording
from onnxprof.results.tune import (
    OUT_OF_TIME,
    Candidate,
    Change,
    Outcome,
    Reopening,
    TuneResult,
    Withdrawal,
)
from onnxprof.runtime.deadline import Deadline, OutOfTime
from onnxprof.runtime.output_error import ROUNDING
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.text import some
from onnxprof.tuner import capacity
from onnxprof.tuner.acceptance import decide, risk_after
from onnxprof.tuner.baseline_profile import CALLS, BaselineProfile, profile_baseline
from onnxprof.tuner.candidate_builder import CandidateBuilder
from onnxprof.tuner.costs import COPY_BYTES_PER_S, Costs
from onnxprof.tuner.experiments.schedule import steady_inputs, with_layer_experiments
from onnxprof.tuner.fixes import FIXES, Fix, needs_screening, with_effect
from onnxprof.tuner.limits import excess, is_untold
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.proposers import Proposers
from onnxprof.tuner.quantizer_proposals import precisions, timings
from onnxprof.tuner.search import conclude, explore
from onnxprof.tuner.subject import PASS_S, ModelSubject
from onnxprof.tuner.trial_log import TrialLog, bearing
from onnxprof.tuner.verdicts import error_limit, why_unfit

# Drawing and writing the result, and leaving.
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
    """Search, and fill in the recording's result. Returns None if nothing meets the limits."""
    request = recording.request
    planner.ignores_padding = request.ignores_padding
    planner.unread_outputs = request.unread_outputs
    with contextlib.closing(HeldWorker()) as held:
        if not (builder := _baseline(recording, log, planner, held, budget_s)):
            return None
        subject = ModelSubject(builder, held, recording)
        deadline = deadline.less(CLOSING_S + planner.model.weight_bytes / COPY_BYTES_PER_S / 4)
        deadline = deadline.less(subject.cost_to_test_s())
        serving_s = capacity.least_s(builder.costs) if request.goal == "capacity" else 0
        fits = _announce(subject, deadline, serving_s)
        _start(subject)
        if not subject.latest(()).may_run:
            return None
        # The other half of the time goes on finding the rate.
        until = deadline.less(max(serving_s, budget_s / 2)) if serving_s else deadline
        until = until if fits else until.within(0)
        # A saved candidate is made from the same profile as when it was first tried.
        _profile_baseline(subject, until)
        if request.taken:
            return _take(subject, request.taken, deadline)
        _validate_again(subject, "when the search was resumed")
        _try_changes(subject, until)
        if serving_s:
            held.close()
            return _serve(subject, deadline, fits)
        return _concluded(subject, deadline)


def search_on(subject: ModelSubject, deadline: Deadline) -> Winner | None:
    """Go on with a search whose log or request has changed since it was concluded."""
    subject.builder.request = subject.recording.request
    subject.recording.result = TuneResult(subject.recording.result.default)
    subject.log.add(Reopening())
    # What is left of the winner must show its own gain, however late it is.
    deadline = deadline.less(min(deadline.left_s - subject.cost_to_confirm_s(), 0))
    with contextlib.closing(subject):
        _validate_again(subject, "when it was checked again")
        _try_changes(subject, deadline)
        return _concluded(subject, deadline)


def _concluded(subject: ModelSubject, deadline: Deadline) -> Winner | None:
    conclusion = conclude(subject, subject.log, subject.builder.request, deadline)
    best, trials = conclusion.winner, subject.log.trials
    noisy = any(trial.status is Outcome.INCONCLUSIVE and not trial.out_of_time for trial in trials)
    too_busy = not best and is_untold(subject.latest(())) and (noisy or best is None)
    subject.recording.conclude(
        too_busy=too_busy, unconfirmed=conclusion.unconfirmed, out_of_time=conclusion.out_of_time
    )
    plan = None if best is None or too_busy else subject.plan(best)
    return _decided(subject, subject.builder.baseline.case, best or (), plan)


def _baseline(
    recording: TuneRecording, log: TrialLog, planner: Planner, held: HeldWorker, budget_s: float
) -> CandidateBuilder | None:
    """The first of the user's cases that runs, at the smallest batch if several were asked for."""
    settings, request, context = recording.settings, recording.request, planner.host.context
    # One typical sample is enough to compare calls of one size, but not for their tail.
    typical = request.goal != "throughput" and not request.max_p95_ms and not settings.runs
    pass_s = 0 if typical else PASS_S
    plans = planner.plans(sorted(planner.inputs.batches())[:1], [planner.model.precision], pass_s)
    firsts = {plan.case.provider: plan for plan in reversed(plans)}
    builder, known = None, {each.case for each in recording.measurements}
    for plan in reversed(firsts.values()):
        measurement = plan.measurement
        if measurement.may_run and not builder:
            context.progress(f"Loading {plan.source.name}", None)
            try:
                loaded = held.load(plan, settings.warmup)
                timed_s, load_s = loaded.call_ms / 1e3, (loaded.measurement.load_ms or 0) / 1e3
                call_s = timed_s / len(plan.weights)
                costs = Costs(budget_s, plan.source, load_s, call_s, timed_s, context.clock)
                costs.limits_drop, costs.reloads = (
                    request.max_drop is not None,
                    is_random(plan.source),
                )
                builder = CandidateBuilder(planner, plan, request, log, costs, pass_s)
            except WorkerError as error:
                measurement = measurement.failed(str(error), error.fault)
        if not measurement.may_run and measurement.case not in known:
            recording.measurements.append(measurement)
    if builder and builder.baseline.generation and builder.baseline.generation.companions:
        recording.note(ONLY_THE_DECODER.format(planner.model.source.name))
    return builder


def _announce(subject: ModelSubject, deadline: Deadline, serving_s: float) -> bool:
    """Whether the baseline and a confirmation fit. If they do not, the user is told at once."""
    costs = subject.builder.costs
    needed_s = POLICY.least_rounds * costs.turn_s() + (serving_s or subject.restart_s())
    if needed_s <= deadline.left_s:
        return True
    whole_s = costs.budget_s - deadline.left_s + needed_s
    text = (
        f"--budget leaves {number(costs.budget_s)} s, which is too short to try anything: "
        f"starting, the baseline and a confirmation take {number(whole_s)} s. Only the baseline is "
        "measured."
    )
    subject.builder.planner.host.context.notice(text)
    subject.recording.note(text)
    return False


def _start(subject: ModelSubject) -> None:
    """Time the baseline."""
    settings = subject.builder.planner.host.settings
    with contextlib.closing(subject.builder.planner):
        # A metric or labels that do not fit are then refused at once.
        if settings.metric or settings.labels:
            with contextlib.suppress(WorkerError):
                subject.inspector.judged((), "validate" if settings.labels else "choose")
        with contextlib.suppress(WorkerError, InputError):
            subject.inspector.quality((), "choose")
    subject.time_baseline()
    subject.builder.planner.host.context.save()


def _validate_again(subject: ModelSubject, when: str) -> None:
    log = subject.log
    while log.best:
        try:
            risk = risk_after(log.failures_before(log.best))
            refusal = decide(subject.validate(log.best), subject.builder.request, risk).refusal
            reason = refusal.reason if refusal else ""
        except (WorkerError, InputError) as error:
            reason = str(error)
        if not reason:
            return
        log.add(Withdrawal(f"{when}, {reason}"))


def _take(subject: ModelSubject, number: int, deadline: Deadline) -> Winner | None:
    """Build an earlier trial's candidate again, validate it, and time it against the baseline."""
    candidate = subject.log.trials[number - 1].candidate
    try:
        reason = why_unfit(subject.validate(candidate), subject.builder.request)
    except WorkerError as error:
        reason = str(error)
    if reason:
        raise InputError(f"Trial {number} cannot be handed over: {reason}. Take another.")
    with deadline.enforced():
        fresh = subject.confirm(candidate, deadline.left_s) if deadline.left_s > 0 else None
    if not fresh:
        raise InputError(f"Trial {number} could not be timed: {OUT_OF_TIME}. Raise it.")
    return _decided(subject, subject.builder.baseline.case, candidate, subject.plan(candidate))


def _profile_baseline(subject: ModelSubject, until: Deadline) -> None:
    builder, costs, recording = subject.builder, subject.builder.costs, subject.recording
    within = until.less(subject.cost_to_confirm_s()).within(POLICY.profile_share * costs.budget_s)
    if recording.settings.runs and not recording.settings.budget:
        within = until
    if 2 * costs.open_s + (CALLS + 2) * costs.pass_s < within.left_s:
        builder.planner.host.context.progress("Finding where the time goes", None)
        with contextlib.suppress(OutOfTime), within.enforced():
            builder.profile = profile_baseline(
                builder.planner, builder.baseline, subject.latest(())
            )
        _experiment(
            builder, recording, min(POLICY.screening_share * costs.budget_s, until.left_s / 4)
        )


def _experiment(builder: CandidateBuilder, recording: TuneRecording, seconds: float) -> None:
    plan, named = builder.baseline.knowing(builder.profile.measurement), builder.request.fixes
    if not plan.generation:
        steady = steady_inputs(builder.calls)
        for fix in (fix for fix in FIXES.values() if fix.effect is Effect.EXACT_STORING_INPUTS):
            if fix.key in named:
                plan = plan.knowing(structs.replace(plan.measurement, steady_inputs=steady))
            elif steady:
                _offer_to_store(builder, recording, fix, steady)
    if not named or any(needs_screening(FIXES[key]) for key in named):
        builder.planner.close()
        plan.host.context.progress("Trying rewrites of the costliest layers", None)
        plan = plan.knowing(with_layer_experiments(plan, seconds))
    builder.profile = BaselineProfile(plan.measurement)


def _offer_to_store(
    builder: CandidateBuilder, recording: TuneRecording, fix: Fix, steady: list[str]
) -> None:
    """An input can be private, so only --fix puts its values into a file that is handed over."""
    plan = builder.baseline
    without, given = (
        fix.find(ModelContext(plan.source, measurement, plan.host.machine)).nodes
        for measurement in (
            builder.profile.measurement,
            structs.replace(builder.profile.measurement, steady_inputs=steady),
        )
    )
    layers = {node.name for node in given} - {node.name for node in without}
    if builder.profile.is_known and (share := builder.profile.share(layers)) >= LEAST_EFFECT:
        recording.note(
            f"{percent(share)} of a call's time depends only on the input {some(steady)}, which is "
            f"the same in all your samples. --fix {fix.key} computes that part once, but stores "
            "the input's values in the model's file."
        )


def _try_changes(subject: ModelSubject, until: Deadline) -> None:
    builder, log, recording = subject.builder, subject.log, subject.recording
    propose = Proposers(builder, builder.request, recording.settings)
    proposers = [propose.session_settings, propose.providers, propose.provider_options]
    proposers += [propose.batches, propose.fixes, partial(precisions, propose), timings]
    explore(subject, proposers, log, builder.request, until, repeats=not recording.settings.runs)
    untried = [trial.change for trial in log.trials if trial.lacked_time]
    batches = (int(change.value or 0) for change in untried if change.slot == "batch")
    if larger := [size for size in batches if size > (builder.case(log.best).batch or 1)]:
        recording.note(f"Batches from {min(larger)} up were not tried: {OUT_OF_TIME}.")
    if not builder.profile.measurement.kernels and len(untried) < len(log.trials):
        recording.note(
            "The layers could not be timed, so fixes that depend on how a layer runs were not "
            "looked for. Raise --budget."
        )


def zeroes_padding(builder: CandidateBuilder, candidate: Candidate) -> Change | None:
    """Its change that alters the outputs at padded positions, if it has one."""
    cutting = with_effect(candidate, Effect.EXACT_UNPADDED)
    return next((x for x in cutting if builder.match((), FIXES[x.fix]).detail), None)


def _serve(subject: ModelSubject, deadline: Deadline, fits: bool) -> Winner | None:
    best, recording = subject.log.best, subject.recording
    default, plan = subject.builder.baseline.case, None
    if excess(subject.latest(best), recording.request) <= 1:
        # An overrun has been announced if the time does not fit.
        usual = Deadline(deadline.clock() + capacity.least_s(subject.builder.costs), deadline.clock)
        try:
            with (deadline if fits else Deadline()).enforced():
                default, plan = capacity.capacity(
                    subject, best, recording, deadline if fits else usual
                )
        except OutOfTime:
            recording.note(f"No rate was confirmed: {OUT_OF_TIME}.")
    return _decided(subject, default, best, plan)


def _decided(
    subject: ModelSubject, default: Case, best: Candidate, plan: Plan | None
) -> Winner | None:
    """Write the result. Without a plan there is no winner."""
    recording = subject.recording
    cases = [measurement.case for measurement in recording.measurements]
    recording.conclude(
        default=cases.index(default if default in cases else subject.builder.baseline.case)
    )
    if plan is None:
        misses = [excess(measurement, recording.request) for measurement in recording.measurements]
        over = [index for index, miss in enumerate(misses) if 1 < miss < math.inf]
        if over and not recording.result.too_busy:
            recording.conclude(nearest_miss=min(over, key=misses.__getitem__))
        return None
    index, (passed, warnings) = cases.index(plan.case), _validations(subject, best)
    warnings += _caveats(subject.builder, best, plan)
    recording.conclude(best=index, winner=best, passed=tuple(passed), warnings=tuple(warnings))
    if judged := subject.test(best):
        recording.conclude(tested=True)
        recording.measurements[index] = judged.noted_in(recording.measurements[index])
    elif subject.inspector.needs_check(best):
        judged = subject.inspector.judged(best, "validate")
    moved = judged and (not judged.agreed or judged.agreed.error > ROUNDING)
    return Winner(
        plan, subject.validator.files(plan), judged.scored if judged and moved else None, subject
    )


def _validations(subject: ModelSubject, best: Candidate) -> tuple[list[str], list[str]]:
    """Return what the winner passed, and warnings on what it did not."""
    if not (report := subject.findings.get(bearing(best))):
        return [], []
    request = subject.builder.request
    limit = error_limit(subject.inspector.quality(best, "validate"), request)
    errors = {f"{varied.name} ({small(varied.error)})": varied.error for varied in report.probes}
    within = [name for name, error in errors.items() if error <= limit or request.max_error is None]
    passed = [f"its error holds with {', '.join(within)}"] if within else []
    over = (name for name in errors if name not in within)
    warnings = [f"Its error is over the limit with {name}, which no sample has." for name in over]
    return report.passed + passed, report.warnings + warnings


def _caveats(builder: CandidateBuilder, best: Candidate, plan: Plan) -> Iterator[str]:
    """Yield a sentence for each way in which the winner is no drop-in replacement."""
    if zeroes_padding(builder, best):
        yield "Its outputs are 0 at the positions that the mask turns off."
    steady = builder.profile.measurement.steady_inputs
    if steady and with_effect(best, Effect.EXACT_STORING_INPUTS):
        yield f"Its file may hold your samples' values of {some(steady)}."
    if (provider := plan.config.provider).name not in plan.host.providers:
        package = f" and the package {provider.plugin.replace('_', '-')}" if provider.plugin else ""
        yield (
            f"Its gain needs the {provider.spelling} provider{package} wherever it runs. Give "
            "--provider cpu to search without that."
        )
