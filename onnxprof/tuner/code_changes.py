"""Tries the changes that best.py cannot make, because the user's own code has to change for them.

They are timed against the winner once the search has ended, and are never a part of it. So the
speed-up that a result leads with needs no change of code.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

import numpy as np
from msgspec import structs

from onnxprof.bench.output_check import CallChecker
from onnxprof.bench.statistics import verdict
from onnxprof.errors import InputError
from onnxprof.graph.signature import missing_outputs
from onnxprof.inputs.sample_files import MAX_FILES
from onnxprof.passes.control_flow import dims_of, inputs_of
from onnxprof.results.tune import OUT_OF_TIME, Candidate, Change, Outcome, Trial, with_changes
from onnxprof.runtime.deadline import Deadline
from onnxprof.runtime.devices.providers import Provider, provider_named
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.session_config import PINNED
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.tuner.acceptance import REFUSED
from onnxprof.tuner.candidate_builder import CandidateBuilder
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.proposers import on_provider, provider_changes, stays_on_cpu
from onnxprof.tuner.search import run_trial
from onnxprof.tuner.subject import ModelSubject
from onnxprof.tuner.trial_log import Proposal, ratio_of

PINNED_MEMORY = Change("pinned_memory", "io_binding", provider_options=(PINNED,))
CUDA_GRAPH, SHAPE_PROFILE = "cuda_graph", "shape_profile"
# A CUDA graph, pinned memory, and both together.
USUAL_TRIALS = 3


def _devices(subject: ModelSubject) -> list[Provider]:
    """Return the providers for which code changes may be tried."""
    request, settings, builder = subject.request, subject.recording.settings, subject.builder
    if request.fixes or request.taken or request.goal == "capacity" or settings.generate:
        return []
    host = builder.planner.host
    is_asked = settings.provider and "provider" not in request.inherited
    providers = map(provider_named, host.working if is_asked else host.all_working)
    return [device for device in providers if device.nvidia or stays_on_cpu(builder, device)]


def reserve_s(subject: ModelSubject) -> float:
    """Return the seconds that a search should leave for `try_code_changes`, given its trials."""
    devices = _devices(subject)
    may_move = any(stays_on_cpu(subject.builder, provider) for provider in devices)
    if not may_move and not (devices and _gpu_candidates(subject, subject.log.best)):
        return 0.0
    trial_s = subject.cost_s(Proposal(PINNED_MEMORY, (PINNED_MEMORY,), 0))
    return min(USUAL_TRIALS * trial_s, POLICY.code_change_share * subject.costs.budget_s)


def needs_other_code(builder: CandidateBuilder, candidate: Candidate) -> bool:
    """Return whether a candidate has a CUDA graph, or moves a program off the CPU."""
    provider = provider_named((case := builder.case(candidate)).provider)
    return provider.replay_option in dict(case.tweaks) or stays_on_cpu(builder, provider)


def try_code_changes(subject: ModelSubject, winner: Candidate, deadline: Deadline) -> list[Trial]:
    """Check and time each code change against the winner. One that is `KEPT` was faster."""
    confirmed = subject.recording.measurements
    try:
        return _trials(subject, winner, partial(_trial, subject, winner, deadline))
    except (WorkerError, InputError) as error:
        subject.recording.note(f"Changes that need other code could not be tried: {error}")
        return []
    finally:
        # Those trials timed the winner again, but not beside the original.
        subject.keep(confirmed)


def _trial(
    subject: ModelSubject, winner: Candidate, deadline: Deadline, change: Change, base: Candidate
) -> Trial:
    if deadline.left_s <= 0:
        return Trial(change, Outcome.NOT_TRIED, OUT_OF_TIME, out_of_time=True)
    proposal = Proposal(change, with_changes(base, change), 0, against=winner)
    trial = run_trial(subject, proposal, deadline)
    # A trial is also won by coming nearer to a limit, which is no reason to change any code.
    if trial.status is Outcome.KEPT and verdict(ratio_of(trial)) != "faster":
        return structs.replace(trial, status=Outcome.INCONCLUSIVE, reason="")
    return trial


def _trials(
    subject: ModelSubject, winner: Candidate, trial_of: Callable[[Change, Candidate], Trial]
) -> list[Trial]:
    devices, trials = _devices(subject), []
    if moves := [provider for provider in devices if stays_on_cpu(subject.builder, provider)]:
        for change in provider_changes(max(moves, key=lambda device: device.by_default).name):
            trials.append(trial_of(change, on_provider(winner, change)))
            if trials[-1].status not in REFUSED:
                break
    elif devices and (base := _on_gpu(subject, winner)) is not None:
        trials = [trial_of(x, base) for x in bindings(subject.builder, subject.plan(base))]
        if len(won := [trial for trial in trials if trial.status is Outcome.KEPT]) == 2:
            first, second = (trial.change for trial in won)
            options = first.provider_options + second.provider_options
            both = Change(f"{first.name} + {second.name}", second.slot, provider_options=options)
            trials.append(trial_of(both, base))
    return trials


def _gpu_candidates(subject: ModelSubject, winner: Candidate) -> list[Candidate]:
    """Return the winner, the baseline and the slower candidates, where they run on NVIDIA's GPU."""
    builder, lost = subject.builder, (Outcome.NO_GAIN, Outcome.INCONCLUSIVE)
    timed = (t.candidate for t in subject.log.trials if t.ratio and t.status in lost)
    return [
        candidate
        for candidate in (winner, (), *timed)
        if provider_named(builder.case(candidate).provider).nvidia
        and not needs_other_code(builder, candidate)
    ]


def _on_gpu(subject: ModelSubject, winner: Candidate) -> Candidate | None:
    """Return the winner if it runs on NVIDIA's GPU, or else a candidate there that lost to it.

    With a CUDA graph, that one may be the faster. Its model must be a file that the user will have.
    """
    for candidate in _gpu_candidates(subject, winner):
        files = [subject.validator.files(subject.plan(x)) for x in (candidate, winner)]
        if files[0] in ([], files[1]):
            return candidate
    return None


def bindings(builder: CandidateBuilder, plan: Plan) -> Iterator[Change]:
    """Yield a change that gains from knowing the shapes in advance, and then pinned memory."""
    # Where a program asks for an I/O binding, best.py goes back to a model with all the outputs.
    if missing_outputs(plan.source.outline, plan.runs.outline):
        return
    config, samples = plan.config, cast(CallChecker, builder.planner.checker(plan)).samples
    calls = samples.calls(plan.case.batch, most=MAX_FILES) if samples else []
    shapes = [samples.shapes(call) for call in calls if samples]
    if all(other == shapes[0] for other in shapes):
        if config.provider.replay_option not in config.provider_options:
            option = config.provider.replay_option, config.provider.replay_value
            yield Change(CUDA_GRAPH, CUDA_GRAPH, provider_options=(option,))
    elif config.provider.shape_options and not config.limits_shapes:
        options = zip(config.provider.shape_options, _shape_ranges(plan, shapes), strict=True)
        yield Change(SHAPE_PROFILE, SHAPE_PROFILE, provider_options=tuple(options))
    yield PINNED_MEMORY


def _shape_ranges(plan: Plan, calls: list[dict[str, list[int]]]) -> list[str]:
    """Return the smallest, the median and the largest of these shapes, as `x:1x8,y:1x8`."""
    inputs = inputs_of(plan.runs.outline)
    dynamic = [x.name for x in inputs if any(isinstance(dim, str) for dim in dims_of(x))]
    shapes = {name: np.sort([call[name] for call in calls], axis=0) for name in dynamic}
    return [
        ",".join(f"{name}:{'x'.join(map(str, sizes[at]))}" for name, sizes in shapes.items())
        for at in (0, len(calls) // 2, -1)
    ]
