"""Tunes one model: measures its baseline, searches, and confirms the winner."""

import contextlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec import structs

from onnxprof.bench.metrics.scorer import Scored
from onnxprof.bench.number_format import number, percent, small
from onnxprof.bench.output_check import is_random
from onnxprof.bench.planners.base import Planner
from onnxprof.bench.planners.generation import ONLY_THE_DECODER
from onnxprof.bench.samplers import Racer
from onnxprof.errors import InputError
from onnxprof.passes.base import ModelContext
from onnxprof.passes.registry import RULES
from onnxprof.results.case import Case
from onnxprof.results.recording import Recording
from onnxprof.results.tune import OUT_OF_TIME, Candidate, Change, Outcome, Search
from onnxprof.runtime.deadline import Deadline, OutOfTime
from onnxprof.runtime.output_error import ROUNDING
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.text import some
from onnxprof.tune import capacity
from onnxprof.tune.acceptance import decide, risk_after
from onnxprof.tune.baseline_profile import CALLS, BaselineProfile, diagnose
from onnxprof.tune.candidate import TrialLog, bearing
from onnxprof.tune.candidate_builder import CandidateBuilder, rules_of
from onnxprof.tune.costs import COPY_BYTES_PER_S, Costs
from onnxprof.tune.experiments.schedule import steady_inputs, with_forms
from onnxprof.tune.limits import excess, is_untold
from onnxprof.tune.proposers import Proposers
from onnxprof.tune.quantizer_proposals import precisions, timings
from onnxprof.tune.search import conclude, explore
from onnxprof.tune.subject import PASS_S, ModelSubject
from onnxprof.tune.verdicts import LEAST_ROUNDS, error_limit, why_unfit

# Drawing and writing the result, and leaving.
CLOSING_S = 2.0
# The share of the budget for running each sample once.
SURVEY_SHARE = 0.015
# The most of the budget that goes on finding where the baseline's time is.
DIAGNOSIS_SHARE = 0.2
# The most that goes on experiments with equal forms.
EXPERIMENTS_SHARE = 0.1
# The fix that can store the values of an input which never changes.
STORING = "repeated_work"


@dataclass(frozen=True)
class Winner:
    plan: Plan
    # The files of its model, the model itself last. Empty if that is the user's own file.
    files: list[Path]
    # How its outputs compared, if they are not the original's.
    scored: Scored | None
    subject: ModelSubject


def tune_model(
    recording: Recording, planner: Planner, history: TrialLog, deadline: Deadline, budget_s: float
) -> Winner | None:
    """None if nothing meets the limits. The recording's search is filled in."""
    search = recording.search
    assert search
    planner.ignores_padding = search.ignores_padding
    planner.unread_outputs = search.unread_outputs
    with contextlib.closing(Racer(planner.host.context)) as racer:
        if not (builder := _baseline(recording, search, planner, racer, budget_s)):
            return None
        subject = ModelSubject(builder, racer, recording, search, history)
        deadline = deadline.less(CLOSING_S + planner.model.weight_bytes / COPY_BYTES_PER_S / 4)
        deadline = deadline.less(subject.cost_to_test_s())
        serving_s = capacity.least_s(builder.costs) if search.goal == "capacity" else 0
        fits = _announce(subject, recording, deadline, serving_s)
        _start(subject, racer)
        if not subject.latest(()).may_run:
            return None
        # The other half of the time goes on finding the rate.
        until = deadline.less(max(serving_s, budget_s / 2)) if serving_s else deadline
        until = until if fits else until.within(0)
        # A saved candidate is made from the same diagnosis as when it was first tried.
        _diagnose(subject, recording, until)
        if search.taken:
            return _take(subject, recording, search, deadline)
        _gate_again(subject, history, search, "when the search was resumed")
        _try_changes(subject, history, search, recording, until)
        if serving_s:
            racer.close()
            return _serve(subject, history.best, recording, deadline, fits)
        return _concluded(subject, recording, history, deadline)


def search_on(
    subject: ModelSubject, recording: Recording, history: TrialLog, deadline: Deadline
) -> Winner | None:
    """Go on with a search whose history or limits have changed since it was concluded."""
    search = recording.search
    assert search
    search.best, search.winner, search.passed, search.warnings = None, (), (), ()
    history.trials[:] = [each for each in history.trials if each.status is not Outcome.NOT_TRIED]
    # What is left of the winner must show its own gain, however late it is.
    deadline = deadline.less(min(deadline.left_s - subject.cost_to_confirm_s(), 0))
    with contextlib.closing(subject):
        _gate_again(subject, history, search, "when it was checked again")
        _try_changes(subject, history, search, recording, deadline)
        return _concluded(subject, recording, history, deadline)


def _concluded(
    subject: ModelSubject, recording: Recording, history: TrialLog, deadline: Deadline
) -> Winner | None:
    search = recording.search
    assert search
    conclusion = conclude(subject, history, search, deadline)
    search.unconfirmed, best = conclusion.unconfirmed, conclusion.winner
    noisy = any(
        trial.status is Outcome.INCONCLUSIVE and not trial.stopped for trial in history.trials
    )
    search.too_busy = not best and is_untold(subject.latest(())) and (noisy or best is None)
    plan = None if best is None or search.too_busy else subject.plan(best)
    return _decided(subject, recording, subject.builder.baseline.case, best or (), plan)


def _baseline(
    recording: Recording, search: Search, planner: Planner, racer: Racer, budget_s: float
) -> CandidateBuilder | None:
    """The first of the user's cases that runs, at the smallest batch if several were asked for."""
    settings, context = recording.settings, planner.host.context
    # One typical sample is enough to compare calls of one size, but not for their tail.
    typical = search.goal != "throughput" and not search.max_p95_ms and not settings.runs
    pass_s = 0 if typical else PASS_S
    plans = planner.plans(sorted(planner.inputs.batches())[:1], [planner.model.precision], pass_s)
    firsts = {plan.case.provider: plan for plan in reversed(plans)}
    builder, known = None, {each.case for each in recording.measurements}
    for plan in reversed(firsts.values()):
        measurement = plan.measurement
        if measurement.may_run and not builder:
            context.progress(f"Loading {plan.source.name}", None)
            try:
                loaded = racer.load(plan, settings.warmup)
                timed_s, load_s = loaded.call_ms / 1e3, (loaded.measurement.load_ms or 0) / 1e3
                call_s = timed_s / len(plan.weights)
                costs = Costs(budget_s, plan.source, load_s, call_s, timed_s, context.clock)
                costs.limits_drop, costs.reloads = (
                    search.max_drop is not None,
                    is_random(plan.source),
                )
                builder = CandidateBuilder(planner, plan, search, costs, pass_s)
            except WorkerError as error:
                measurement = measurement.failed(str(error), error.fault)
        if not measurement.may_run and measurement.case not in known:
            recording.measurements.append(measurement)
    if builder and builder.baseline.generation and builder.baseline.generation.companions:
        recording.note(ONLY_THE_DECODER.format(planner.model.source.name))
    return builder


def _announce(
    subject: ModelSubject, recording: Recording, deadline: Deadline, serving_s: float
) -> bool:
    """Whether the baseline and a confirmation fit. If they do not, the user is told at once."""
    costs = subject.builder.costs
    needed_s = LEAST_ROUNDS * costs.turn_s() + (serving_s or subject.restart_s())
    if needed_s <= deadline.left_s:
        return True
    whole_s = costs.budget_s - deadline.left_s + needed_s
    text = (
        f"--budget leaves {number(costs.budget_s)} s, which is too short to try anything: "
        f"starting, the baseline and a confirmation take {number(whole_s)} s. Only the baseline is "
        "measured."
    )
    subject.builder.planner.host.context.notice(text)
    recording.note(text)
    return False


def _start(subject: ModelSubject, racer: Racer) -> None:
    """Time the baseline."""
    settings = subject.builder.planner.host.settings
    with contextlib.closing(subject.builder.planner):
        # A metric or labels that do not fit are then refused at once.
        if settings.metric or settings.labels:
            with contextlib.suppress(WorkerError):
                subject.inspector.judged((), "validate" if settings.labels else "choose")
        with contextlib.suppress(WorkerError, InputError):
            subject.inspector.quality((), "choose")
    plan, schedule = (
        subject.plan(()),
        subject.schedule(LEAST_ROUNDS * subject.builder.costs.turn_s()),
    )
    subject.keep(racer.race([plan], schedule))
    plan.host.context.save()


def _gate_again(subject: ModelSubject, history: TrialLog, search: Search, when: str) -> None:
    while history.best:
        try:
            risk = risk_after(history.failures_before(history.best))
            refusal = decide(subject.gate(history.best), search, risk).refusal
            reason = refusal.reason if refusal else ""
        except (WorkerError, InputError) as error:
            reason = str(error)
        if not reason:
            return
        history.withdraw(f"{when}, {reason}")


def _take(
    subject: ModelSubject, recording: Recording, search: Search, deadline: Deadline
) -> Winner | None:
    """Make an earlier trial's candidate again, gate it, and time it against the baseline."""
    assert search.taken
    candidate = search.trials[search.taken - 1].candidate
    try:
        reason = why_unfit(subject.gate(candidate), search)
    except WorkerError as error:
        reason = str(error)
    if reason:
        raise InputError(f"Trial {search.taken} cannot be handed over: {reason}. Take another.")
    with deadline.enforced():
        fresh = subject.confirm(candidate, deadline.left_s) if deadline.left_s > 0 else None
    if not fresh:
        raise InputError(f"Trial {search.taken} could not be timed: {OUT_OF_TIME}. Raise it.")
    default = subject.builder.baseline.case
    return _decided(subject, recording, default, candidate, subject.plan(candidate))


def _diagnose(subject: ModelSubject, recording: Recording, until: Deadline) -> None:
    builder, costs = subject.builder, subject.builder.costs
    within = until.less(subject.cost_to_confirm_s()).within(DIAGNOSIS_SHARE * costs.budget_s)
    if recording.settings.runs and not recording.settings.budget:
        within = until
    if 2 * costs.open_s + (CALLS + 2) * costs.pass_s < within.left_s:
        builder.planner.host.context.progress("Finding where the time goes", None)
        with contextlib.suppress(OutOfTime), within.enforced():
            builder.diagnosis = diagnose(builder.planner, builder.baseline, subject.latest(()))
        _experiment(builder, recording, min(EXPERIMENTS_SHARE * costs.budget_s, until.left_s / 4))


def _experiment(builder: CandidateBuilder, recording: Recording, seconds: float) -> None:
    plan, named = builder.baseline.knowing(builder.diagnosis.measurement), builder.search.fixes
    if not plan.generation:
        steady = steady_inputs(builder.calls)
        if STORING in named:
            plan = plan.knowing(structs.replace(plan.measurement, steady_inputs=steady))
        elif steady:
            _offer_to_store(builder, recording, steady)
    if not named or any(RULES[key].needs_experiment for key in named):
        builder.planner.close()
        plan.host.context.progress("Trying equal forms of the costliest layers", None)
        plan = plan.knowing(with_forms(plan, seconds))
    builder.diagnosis = BaselineProfile(plan.measurement)


def _offer_to_store(builder: CandidateBuilder, recording: Recording, steady: list[str]) -> None:
    """An input can be private, so only --fix puts its values into a file that is handed over."""
    plan, rule = builder.baseline, RULES[STORING]
    without, given = (
        rule.check(ModelContext(plan.source, measurement, plan.host.machine)).nodes
        for measurement in (
            builder.diagnosis.measurement,
            structs.replace(builder.diagnosis.measurement, steady_inputs=steady),
        )
    )
    layers = {node.name for node in given} - {node.name for node in without}
    if (
        builder.diagnosis.is_known
        and (share := builder.diagnosis.share(layers)) >= rule.least_share
    ):
        recording.note(
            f"{percent(share)} of a call's time depends only on the input {some(steady)}, which is "
            f"the same in all your samples. --fix {STORING} computes that part once, but stores "
            "the input's values in the model's file."
        )


def _try_changes(
    subject: ModelSubject, history: TrialLog, search: Search, recording: Recording, until: Deadline
) -> None:
    builder = subject.builder
    each = Proposers(builder, search, recording.settings)
    proposers = [each.session_settings, each.providers, each.provider_options, each.batches]
    proposers += [each.fixes, partial(precisions, each), timings]
    explore(subject, proposers, history, search, until, repeats=not recording.settings.runs)
    untried = [t.change for t in history.trials if t.change and t.reason == OUT_OF_TIME]
    batch = builder.case(history.best).batch or 1
    if larger := [
        size for c in untried if c.slot == "batch" and (size := int(c.value or 0)) > batch
    ]:
        recording.note(f"Batches from {min(larger)} up were not tried: {OUT_OF_TIME}.")
    if not builder.diagnosis.measurement.kernels and len(untried) < len(history.trials):
        recording.note(
            "The layers could not be timed, so fixes that depend on how a layer runs were not "
            "looked for. Raise --budget."
        )


def zeroes_padding(builder: CandidateBuilder, candidate: Candidate) -> Change | None:
    """Its change that alters the outputs at padded positions, if it has one."""
    cutting = (change for rule, change in rules_of(candidate) if rule.cuts_padding)
    return next((x for x in cutting if builder.match((), RULES[x.rule]).detail), None)


def _serve(
    subject: ModelSubject, best: Candidate, recording: Recording, deadline: Deadline, fits: bool
) -> Winner | None:
    assert recording.search
    default, plan = subject.builder.baseline.case, None
    if excess(subject.latest(best), recording.search) <= 1:
        # An overrun has been announced if the time does not fit.
        usual = Deadline(deadline.clock() + capacity.least_s(subject.builder.costs), deadline.clock)
        try:
            with (deadline if fits else Deadline()).enforced():
                default, plan = capacity.capacity(
                    subject, best, recording, deadline if fits else usual
                )
        except OutOfTime:
            recording.note(f"No rate was confirmed: {OUT_OF_TIME}.")
    return _decided(subject, recording, default, best, plan)


def _decided(
    subject: ModelSubject, recording: Recording, default: Case, best: Candidate, plan: Plan | None
) -> Winner | None:
    search, cases = recording.search, [each.case for each in recording.measurements]
    assert search
    search.default = cases.index(default if default in cases else subject.builder.baseline.case)
    if plan is None:
        misses = {i: excess(each, search) for i, each in enumerate(recording.measurements)}
        over = [index for index, miss in misses.items() if 1 < miss < float("inf")]
        search.nearest_miss = (
            None if search.too_busy else min(over, key=misses.__getitem__, default=None)
        )
        return None
    search.best, search.winner = cases.index(plan.case), best
    if findings := subject.findings.get(bearing(best)):
        limit = error_limit(subject.inspector.quality(best, "validate"), search)
        probes = {f"{each.name} ({small(each.error)})": each.error for each in findings.probes}
        within = [x for x, error in probes.items() if error <= limit or search.max_error is None]
        search.passed = (
            *findings.passed,
            *([f"its error holds with {', '.join(within)}"] if within else []),
        )
        search.warnings = (
            *findings.warnings,
            *(
                f"Its error is over the limit with {x}, which no sample has."
                for x in probes
                if x not in within
            ),
        )
    if zeroes_padding(subject.builder, best):
        search.warnings += ("Its outputs are 0 at the positions that the mask turns off.",)
    stores = any(rule.key == STORING for rule, _ in rules_of(best))
    if stores and (steady := subject.builder.diagnosis.measurement.steady_inputs):
        search.warnings += (f"Its file may hold your samples' values of {some(steady)}.",)
    provider, asked = plan.config.provider, plan.host.providers
    if provider.name not in asked:
        package = f" and the package {provider.plugin.replace('_', '-')}" if provider.plugin else ""
        search.warnings += (
            f"Its gain needs the {provider.spelling} provider{package} wherever it runs. Give "
            "--provider cpu to search without that.",
        )
    judged, search.tested = subject.test(best), False
    if judged:
        search.tested = True
        recording.measurements[search.best] = judged.noted_in(recording.measurements[search.best])
    elif subject.inspector.needs_check(best):
        judged = subject.inspector.judged(best, "validate")
    moved = judged and (not judged.agreed or judged.agreed.error > ROUNDING)
    return Winner(
        plan, subject.gatekeeper.files(plan), judged.scored if judged and moved else None, subject
    )
