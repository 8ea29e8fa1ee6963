"""Compares two models, one model under two settings, or two saved results."""

import dataclasses
import math
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from onnxprof.bench import comparison
from onnxprof.bench.metrics.playback import Playback, save_playback
from onnxprof.bench.output_check import Check, repeatable
from onnxprof.bench.planners import planner_for
from onnxprof.bench.planners.base import Planner, failed
from onnxprof.bench.planners.feeder import Costs
from onnxprof.bench.samplers import CLEAR, PRECISE, in_restarted_workers
from onnxprof.bench.scheduler import schedule_for
from onnxprof.errors import InputError
from onnxprof.inputs.sources.model_files import resolve_each
from onnxprof.passes.jobs import convert
from onnxprof.profiler.importers.files import is_saved_result
from onnxprof.profiler.profile import profiling
from onnxprof.report.command_run import Run
from onnxprof.results.case import SETTING_AXES, USE_AXES, Case, Side
from onnxprof.results.measurement import Measurement, Status
from onnxprof.results.recording import CompareRecording, ProfileRecording, Recording
from onnxprof.results.settings import KEYED, SIDE_PREFIXES, Settings, flag_of
from onnxprof.results.storage import PROFILE_FILE, read_recording
from onnxprof.results.sweeps import varying
from onnxprof.runtime.context import Context
from onnxprof.runtime.devices.providers import is_cpu, is_pytorch, pytorch_device
from onnxprof.runtime.host import Host, working_host
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.case_workers import CaseWorkers
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.text import some

DEFAULT_BUDGET_S = 20.0
# With many samples, a side's turn takes about this long.
PASS_S = 0.15
_AXES = [axis.name for axis in SETTING_AXES]
# For one model, the first of these that has two values sets A against B.
SIDE_OPTIONS = ("python", *sorted(_AXES, key="threads".__eq__))


def compare(
    run: Run,
    sides: Sequence[Any],
    settings: Settings,
    examples: Any = None,
    max_error: float | None = None,
    fail_above: float | None = None,
) -> Recording:
    """Run `onnxprof compare` on `sides`: one or two models, or two earlier profiling results.

    A result is given as its path or as a `Recording`.
    """
    saved = list(map(_is_result, sides))
    if any(saved) and (saved != [True, True] or settings != Settings() or max_error is not None):
        raise InputError("Compare two models, or two saved results with no measuring options.")
    if max_error is not None and not 0 <= max_error < math.inf:
        raise InputError(f"--max-error must be 0 or more, not {max_error:g}.")
    recording = CompareRecording(settings=settings, max_error=max_error, fail_above=fail_above)
    with run.saving(recording, "compare", sides) as context:
        if any(saved):
            a, b = (s if isinstance(s, Recording) else read_recording(Path(s)) for s in sides)
            _compare_saved(recording, a, b)
        else:
            _compare_models(run, recording, sides, examples, context)
    return recording


def _compare_models(
    run: Run, recording: CompareRecording, models: Sequence[Any], examples: Any, context: Context
) -> None:
    settings = recording.settings
    hosts = _side_hosts(settings, _same_model(models[0], models[-1]), context)
    if len(models) == 1 and hosts[0] is hosts[1]:
        raise InputError(
            "Nothing differs between A and B. Give two models, or two values of one "
            "option, such as --threads 1 2."
        )
    recording.sources = sources = resolve_each(models, settings, context, examples)
    hosts[0].describe_in(recording)
    costs: Costs = {}
    with (
        planner_for(sources[0], hosts[0], convert, costs) as a,
        planner_for(sources[-1], hosts[1], convert, costs) as b,
    ):
        first, second = _plans("A", a), _plans("B", b)
        matches = _match([plan.case for plan in first], [plan.case for plan in second])
        checked = [_checked([first[i], second[j]], [a, b]) for i, j in matches]
    plans = [plan for pair, _ in checked for plan in pair]
    if playbacks := [playback for _, playback in checked if playback]:
        run.files += playbacks[0].files
        recording.note(playbacks[0].sentence)
    _store(recording, [plan.measurement for plan in plans])
    schedule = schedule_for(settings, DEFAULT_BUDGET_S)
    cases = [CaseWorkers(plan, schedule.traced, schedule.warmup, restarts=True) for plan in plans]
    with profiling(cases, context, recording.keeper(recording.measurements)) as saving:
        pairs = list(zip(cases[::2], cases[1::2], strict=True))
        # A limit on the slowdown, or a further pair, may still be open when one ratio is clear.
        is_brief = not settings.budget and recording.fail_above is None and len(pairs) == 1
        stops = [PRECISE, CLEAR] if is_brief else [PRECISE]
        comparison.compare(in_restarted_workers(pairs, schedule, saving), stops)
    recording.measurements = [
        m.skipped("the other side could not run") if m.status is Status.PENDING else m
        for m in recording.measurements
    ]
    versions = [host.runtime.version for host in hosts]
    if versions[0] != versions[1]:
        recording.note(f"A ran on onnxruntime {versions[0]} and B on {versions[1]}.")


def _is_result(side: Any) -> bool:
    """Return whether an argument of `compare` is a profiling result, as opposed to a model.

    A folder counts as a result only if it contains profile.json.
    """
    if not isinstance(side, str | os.PathLike):
        return isinstance(side, Recording)
    path = Path(side)
    return is_saved_result(path) and (path.is_file() or (path / PROFILE_FILE).exists())


def _same_model(a: Any, b: Any) -> bool:
    paths = [Path(side).resolve() for side in (a, b) if isinstance(side, str | os.PathLike)]
    return a is b or (len(paths) == 2 and paths[0] == paths[1])


def _side_hosts(settings: Settings, one_model: bool, context: Context) -> tuple[Host, Host]:
    """Return the `Host` (runtime and settings) for each of the two compared models, A and B.

    If their settings are equal, the same `Host` is returned twice.
    """
    keys = (key.lower() for name in KEYED for key in getattr(settings, name))
    has_side_keys = any(key.startswith(SIDE_PREFIXES) for key in keys)
    options = SIDE_OPTIONS if one_model and not has_side_keys else ("python",)
    differing = next((name for name in options if len(getattr(settings, name)) == 2), None)
    a, b = (_side_settings(settings, side, differing) for side in (0, 1))
    if a.provider != b.provider:
        a, b = (_own_options(side, settings) for side in (a, b))
    first = working_host(a, context, pytorch=True)
    return first, first if a == b else working_host(b, context, pytorch=True)


def _side_settings(settings: Settings, side: int, differing: str | None) -> Settings:
    """Return the settings for A (`side` 0) or for B (`side` 1) of a comparison.

    `differing` names the option that was given two values, one for each side.
    """
    changes: dict[str, Any] = {}
    if differing:
        changes[differing] = (getattr(settings, differing)[side],)
    for name in KEYED:
        pairs = getattr(settings, name).items()
        shared = {key: text for key, text in pairs if not key.lower().startswith(SIDE_PREFIXES)}
        own = {key[2:]: text for key, text in pairs if key.lower().startswith(SIDE_PREFIXES[side])}
        changes[name] = shared | own
    return replace(settings, **changes)


def _own_options(side: Settings, both: Settings) -> Settings:
    """Return the settings `side` without the provider options meant for the other compared model.

    The CPU provider keeps none, and PyTorch keeps only the device to run on.
    """
    if is_pytorch(side.provider[0]):
        device = pytorch_device(both.provider, side.provider_option)
        return replace(side, provider_option={"device": device})
    return replace(side, provider_option={}) if is_cpu(side.provider[0]) else side


def _plans(side: Side, planner: Planner) -> list[Plan]:
    plans = planner.with_phases(planner.plans(pass_s=PASS_S))
    return [plan.knowing(_on_side(plan.measurement, side)) for plan in plans]


def _on_side(measurement: Measurement, side: Side) -> Measurement:
    return replace(measurement, case=replace(measurement.case, side=side))


def _match(first: list[Case], second: list[Case]) -> list[tuple[int, int]]:
    """Return the index pairs of A's and B's cases that have the same sizes and swept settings."""
    swept = (varying(first) | varying(second)) - {"variant"}

    def key(case: Case) -> object:
        values = frozenset(item for item in case.values().items() if item[0] in swept)
        shape = case.batch, case.dims, case.size, case.phase
        return *shape, *(getattr(case, a.name) for a in USE_AXES), values

    others = {key(case): index for index, case in enumerate(second)}
    matches = [(i, others.pop(key(case))) for i, case in enumerate(first) if key(case) in others]
    if not matches:
        a, b = (
            some((" ".join(c.shown_words().values()) for c in side), 2) for side in (first, second)
        )
        raise InputError(
            f"A and B have no configuration in common: {a}; {b}. Give both the same batch sizes "
            "and sweeps."
        )
    return matches


def _checked(plans: list[Plan], planners: list[Planner]) -> tuple[list[Plan], Playback | None]:
    """Run models A and B on the same inputs, and record how far B's outputs are from A's.

    Samples that were used to calibrate either model are left out.
    """
    # A phase of a generation is covered by the check of the whole.
    if not all(p.measurement.may_run and (p.generation or not p.case.generate) for p in plans):
        return plans, None
    checker, scratch = planners[0].checker(plans[0]), plans[0].host.context.scratch
    calibrated = planners[0].is_calibrated(plans[0]) or planners[1].is_calibrated(plans[1])
    checks: list[dict[str, Check]] = []
    saved: list[list[Path]] = [[], []]
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        try:
            for side, plan in enumerate(plans):
                checks.append(_checks_by_name(planners[side], plan, calibrated))
            names, side = [name for name in checks[0] if name in checks[1]], 0
            if checker.random:
                for name in names:
                    checker.expected(checks[0][name].inputs)
                planners[0].close()
            for side, plan in enumerate(plans):
                # The other side may need the device's memory, so only one worker runs at a time.
                config = repeatable(plan)
                with plan.host.untimed_worker() as worker:
                    for index, name in enumerate(names):
                        feed, path = checks[side][name].inputs, Path(folder, f"{side}-{index}.npz")
                        like = saved[0][index] if side else None
                        saved[side].append(checker.saved(worker, config, feed, path, like))
        except WorkerError as error:
            plans[side] = failed(plans[side], str(error), error.fault)
            return plans, None
        results = list(zip(saved[1], saved[0], strict=True))
        evaluation = checker.evaluation([checks[0][name] for name in names], results)
    b = replace(plans[1].measurement, output_error=None, cosine=None, top1=None, error_samples=None)
    b = evaluation.noted_in(b) if names else replace(b, score=None)
    if names and not evaluation.agreed:
        b = b.noting("Its outputs differ in shape from A's.")
    return [plans[0], plans[1].knowing(b)], save_playback(
        evaluation.scored, plans[0].source, scratch
    )


def _checks_by_name(planner: Planner, plan: Plan, calibrated: bool) -> dict[str, Check]:
    with planner:
        checks = planner.checks(plan, calibrated)
    # Generated inputs are compared as they are timed.
    return {c.name: c if c.samples else dataclasses.replace(c, inputs=plan.inputs) for c in checks}


def _store(recording: CompareRecording, measurements: list[Measurement]) -> None:
    """Store measurements that are ordered A, B, A, B in the recording, as (A, B) pairs."""
    recording.measurements = measurements
    recording.pairs = [(a, a + 1) for a in range(0, len(measurements), 2)]
    for pair in recording.pairs:
        by_name = [sorted(measurements[i].inputs, key=lambda given: given.name) for i in pair]
        fed = [[(given.dtype, given.shape, given.values) for given in side] for side in by_name]
        if fed[0] and fed[1] and fed[0] != fed[1]:
            recording.note("A and B were given different inputs, so they did different work.")


def _compare_saved(recording: CompareRecording, a: Recording, b: Recording) -> None:
    """Pair the matching cases of two saved profiles, and note how their conditions differed."""
    for side in (a, b):
        if not isinstance(side, ProfileRecording):
            raise InputError(f"A saved {side.kind} result cannot be compared. Give two profiles.")
        if side.measured_by == "trace":
            raise InputError(
                "A trace does not record the true latency. Compare the models instead."
            )
    recording.paired = False
    recording.sources = a.sources + b.sources
    recording.machines = a.machines | b.machines
    first = [_on_side(replace(m, group=0), "A") for m in a.measurements]
    second = [_on_side(replace(m, group=1), "B") for m in b.measurements]
    matches = _match([m.case for m in first], [m.case for m in second])
    _store(recording, [m for i, j in matches for m in (first[i], second[j])])
    recording.note(
        "A and B were measured at different times, so the intervals are widened for changes in the "
        "machine's speed. For a more precise answer, compare the models instead of saved results."
    )
    if left := len(first) + len(second) - 2 * len(matches):
        recording.note(f"Configurations that only A or only B has are left out: {left}.")
    of_a = _conditions(a, recording.measurements[::2])
    for what, of_b in _conditions(b, recording.measurements[1::2]).items():
        if of_a[what] != of_b:
            values = f"{of_a[what] or 'none'} for A, {of_b or 'none'} for B"
            recording.note(f"A and B differ in {what}: {values}.")


def _conditions(recording: Recording, measurements: list[Measurement]) -> dict[str, str]:
    """Describe the machines and the settings with which one side was measured."""
    machines = recording.machines.values()
    conditions = {
        "processor": some(machine.cpu for machine in machines),
        "cores": some(str(machine.cores) for machine in machines),
        "GPUs": some(str(machine.gpus) for machine in machines),
    }
    for field in ("host", *(name for name in Case.__struct_fields__ if name in _AXES)):
        conditions[field] = some(str(getattr(m.case, field)) for m in measurements)
    conditions["runtime"] = some(m.runtime_name for m in measurements)
    for name in KEYED:
        options = getattr(recording.settings, name).items()
        conditions[flag_of(name)] = some(f"{key}={text}" for key, text in options)
    return conditions
