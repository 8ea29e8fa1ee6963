"""Compares two models, one model under two settings, or two saved results."""

import dataclasses
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from onnxprof.bench import comparison
from onnxprof.bench.metrics.playback import Playback, save_playback
from onnxprof.bench.output_check import Check, repeatable
from onnxprof.bench.planners import planner_for
from onnxprof.bench.planners.base import Planner
from onnxprof.bench.planners.feeder import Costs
from onnxprof.bench.samplers import PRECISE, in_restarted_workers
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
    """A side is a model, the path of a saved result, or a recording."""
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
        comparison.compare(in_restarted_workers(pairs, schedule, saving), [PRECISE])
    recording.measurements = [
        m.skipped("the other side could not run") if m.status is Status.PENDING else m
        for m in recording.measurements
    ]
    versions = [host.runtime.version for host in hosts]
    if versions[0] != versions[1]:
        recording.note(f"A ran on onnxruntime {versions[0]} and B on {versions[1]}.")


def _is_result(side: Any) -> bool:
    """A folder that only shares a torchvision model's name is not one."""
    if not isinstance(side, str | os.PathLike):
        return isinstance(side, Recording)
    path = Path(side)
    return is_saved_result(path) and (path.is_file() or (path / PROFILE_FILE).exists())


def _same_model(a: Any, b: Any) -> bool:
    paths = [Path(each).resolve() for each in (a, b) if isinstance(each, str | os.PathLike)]
    return a is b or (len(paths) == 2 and paths[0] == paths[1])


def _split_settings(settings: Settings, one_model: bool) -> tuple[Settings, Settings]:
    keyed = any(
        k.lower().startswith(SIDE_PREFIXES) for name in KEYED for k in getattr(settings, name)
    )
    options = SIDE_OPTIONS if one_model and not keyed else ("python",)
    differing = next((name for name in options if len(getattr(settings, name)) == 2), None)
    sides = []
    for position, prefix in enumerate(SIDE_PREFIXES):
        changes: dict[str, Any] = {
            name: _keys_for_side(getattr(settings, name), prefix) for name in KEYED
        }
        if differing:
            changes[differing] = getattr(settings, differing)[position : position + 1]
        sides.append(replace(settings, **changes))
    return sides[0], sides[1]


def _keys_for_side(options: dict[str, str], prefix: str) -> dict[str, str]:
    shared = {
        key: text for key, text in options.items() if not key.lower().startswith(SIDE_PREFIXES)
    }
    return shared | {
        key[2:]: text for key, text in options.items() if key.lower().startswith(prefix)
    }


def _side_hosts(settings: Settings, one_model: bool, context: Context) -> tuple[Host, Host]:
    """A host for each side. If their settings are the same, so is the host."""
    a, b = _split_settings(settings, one_model)
    if a.provider != b.provider:
        a, b = (_own_options(side, settings) for side in (a, b))
    first = working_host(a, context, pytorch=True)
    return first, first if a == b else working_host(b, context, pytorch=True)


def _own_options(side: Settings, both: Settings) -> Settings:
    """The CPU takes no provider options, and PyTorch only the other side's device."""
    if is_pytorch(side.provider[0]):
        device = pytorch_device(both.provider, side.provider_option)
        return replace(side, provider_option={"device": device})
    return replace(side, provider_option={}) if is_cpu(side.provider[0]) else side


def _plans(side: Side, planner: Planner) -> list[Plan]:
    return [
        plan.knowing(_on_side(plan.measurement, side))
        for plan in planner.with_phases(planner.plans(pass_s=PASS_S))
    ]


def _on_side(measurement: Measurement, side: Side) -> Measurement:
    return replace(measurement, case=replace(measurement.case, side=side))


def _match(first: list[Case], second: list[Case]) -> list[tuple[int, int]]:
    """Cases pair up if they agree on the workload, and on whatever either side sweeps."""
    swept = (varying(first) | varying(second)) - {"variant"}

    def key(case: Case) -> object:
        values = frozenset(item for item in case.values().items() if item[0] in swept)
        return case.batch, case.dims, case.phase, *(getattr(case, a.name) for a in USE_AXES), values

    others = {key(case): index for index, case in enumerate(second)}
    matches = [(i, others.pop(key(case))) for i, case in enumerate(first) if key(case) in others]
    if not matches:
        a, b = (some((" ".join(c.words().values()) for c in side), 2) for side in (first, second))
        raise InputError(
            f"The two have no case in common: {a}; {b}. Give both the same batch sizes and sweeps."
        )
    return matches


def _checked(plans: list[Plan], planners: list[Planner]) -> tuple[list[Plan], Playback | None]:
    """Run both on the samples that calibrated neither. B's error becomes its distance from A."""
    # A phase of a generation is covered by the check of the whole.
    if not all(p.measurement.may_run and (p.generation or not p.case.generate) for p in plans):
        return plans, None
    checker = planners[0].checker(plans[0])
    calibrated = any(each.is_calibrated(plan) for each, plan in zip(planners, plans, strict=True))
    checks: list[dict[str, Check]] = []
    outputs: list[list[Path]] = []
    with tempfile.TemporaryDirectory(
        dir=plans[0].host.context.scratch, ignore_cleanup_errors=True
    ) as folder:
        try:
            for side, planner in enumerate(planners):
                usable = planner.checks(plans[side], calibrated)
                # Generated inputs are compared as they are timed.
                checks.append(
                    {
                        c.name: c
                        if c.samples
                        else dataclasses.replace(c, inputs=plans[side].inputs)
                        for c in usable
                    }
                )
                planner.close()
            names = [name for name in checks[0] if name in checks[1]]
            if checker.random:
                side = 0
                for name in names:
                    checker.expected(checks[0][name].inputs)
                planners[0].close()
            for side, plan in enumerate(plans):
                # The other side may need the device's memory, so only one worker runs at a time.
                config = repeatable(plan)
                with plan.host.untimed_worker() as worker:
                    outputs.append(
                        [
                            checker.saved(
                                worker,
                                config,
                                checks[side][name].inputs,
                                Path(folder, f"{side}-{index}.npz"),
                                outputs[0][index] if side else None,
                            )
                            for index, name in enumerate(names)
                        ]
                    )
        except WorkerError as error:
            plans[side] = plans[side].knowing(
                plans[side].measurement.failed(str(error), error.fault)
            )
            return plans, None
        pairs = list(zip(outputs[1], outputs[0], strict=True))
        judged = checker.judged([checks[0][name] for name in names], pairs)
    b = replace(plans[1].measurement, output_error=None, cosine=None, top1=None, error_samples=None)
    b = judged.noted_in(b) if names else replace(b, score=None)
    if names and not judged.agreed:
        b = b.noting("Its outputs have other shapes than A's.")
    playback = save_playback(judged.scored, plans[0].source, plans[0].host.context.scratch)
    return [plans[0], plans[1].knowing(b)], playback


def _store(recording: CompareRecording, measurements: list[Measurement]) -> None:
    """The measurements are A and B of the first pair, then of the next."""
    recording.measurements = measurements
    recording.pairs = [(a, a + 1) for a in range(0, len(measurements), 2)]
    for pair in recording.pairs:
        by_name = [sorted(measurements[i].inputs, key=lambda each: each.name) for i in pair]
        fed = [[(each.dtype, each.shape, each.values) for each in side] for side in by_name]
        if fed[0] and fed[1] and fed[0] != fed[1]:
            recording.note("A and B were given different inputs, so they did different work.")


def _compare_saved(recording: CompareRecording, a: Recording, b: Recording) -> None:
    """The two never took turns, so they are put in different groups."""
    for each in (a, b):
        if not isinstance(each, ProfileRecording):
            raise InputError(f"A saved {each.kind} result cannot be compared. Give two profiles.")
        if each.measured_by == "trace":
            raise InputError("A trace holds no true latency. Compare the models themselves.")
    recording.paired = False
    recording.sources = a.sources + b.sources
    recording.machines = a.machines | b.machines
    first = [_on_side(replace(m, group=0), "A") for m in a.measurements]
    second = [_on_side(replace(m, group=1), "B") for m in b.measurements]
    matches = _match([m.case for m in first], [m.case for m in second])
    _store(recording, [m for i, j in matches for m in (first[i], second[j])])
    recording.note(
        "A and B were measured at different times, so the intervals allow for drift. For a sharper "
        "answer, compare the models themselves."
    )
    if left := len(first) + len(second) - 2 * len(matches):
        recording.note(f"Cases that have no match on the other side, and are left out: {left}.")
    for what, one, other in _conditions(a, b, recording):
        if one != other:
            recording.note(
                f"They differ in {what}: {one or 'none'} for A, {other or 'none'} for B."
            )


def _conditions(
    a: Recording, b: Recording, both: CompareRecording
) -> Iterator[tuple[str, str, str]]:
    machines = [list(each.machines.values()) for each in (a, b)]
    yield "processor", some(m.cpu for m in machines[0]), some(m.cpu for m in machines[1])
    for field, what in (("cores", "cores"), ("gpus", "GPUs")):
        one, other = (some(str(getattr(m, field)) for m in side) for side in machines)
        yield what, one, other
    sides = [[both.measurements[pair[side]] for pair in both.pairs] for side in (0, 1)]
    for field in ("host", *(name for name in Case.__struct_fields__ if name in _AXES)):
        one, other = (some(str(getattr(m.case, field)) for m in side) for side in sides)
        yield field, one, other
    yield "runtime", some(m.runtime_name for m in sides[0]), some(m.runtime_name for m in sides[1])
    for name in KEYED:
        one, other = (
            some(f"{k}={v}" for k, v in getattr(r.settings, name).items()) for r in (a, b)
        )
        yield flag_of(name), one, other
