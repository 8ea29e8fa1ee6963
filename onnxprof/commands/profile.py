"""Profiles models, here or on a cluster. All the cases of one model are interleaved."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from onnxprof.bench.cluster.dispatch import connect, sweep_cluster
from onnxprof.bench.planners import planner_for
from onnxprof.bench.scheduler import profile_schedule
from onnxprof.bench.stopping import MIN_ROUNDS
from onnxprof.errors import InputError, own_fault
from onnxprof.inputs.sources.export_job import needs_export
from onnxprof.inputs.sources.hashes import check_still_here, same_sources
from onnxprof.inputs.sources.hub import is_hub
from onnxprof.inputs.sources.model_files import expanded, resolve
from onnxprof.passes.jobs import convert
from onnxprof.profiler.peaks import profile_with_peaks
from onnxprof.report.command_run import Run, stem
from onnxprof.report.view import view_of
from onnxprof.results import completeness
from onnxprof.results.recording import ProfileRecording, Source
from onnxprof.results.settings import Settings
from onnxprof.results.shareable import with_secrets
from onnxprof.results.storage import read_recording
from onnxprof.runtime.context import Context
from onnxprof.runtime.devices.providers import is_pytorch
from onnxprof.runtime.host import Host, working_host
from onnxprof.runtime.plan import Plan
from onnxprof.tuner.experiments.schedule import add_experiments

DEFAULT_BUDGET_S = 25.0


def profile(
    run: Run,
    models: Sequence[Any],
    settings: Settings,
    examples: Any = None,
    cluster: Any = None,
    each_host: bool = False,
    resume: Path | None = None,
) -> ProfileRecording:
    recording = ProfileRecording(settings=settings)
    if resume:
        recording = _resumed(resume, models, settings)
    recording.each_host |= each_host
    if recording.each_host and cluster is None:
        raise InputError("--each-host needs --cluster ADDRESS.")
    if cluster is not None and any(map(is_pytorch, recording.settings.provider)):
        raise InputError(
            "PyTorch is only measured on this machine. Remove it from --provider, or remove "
            "--cluster."
        )
    run.is_local = cluster is None
    name = stem(models[0]) if len(models) == 1 else "models"
    with run.saving(recording, name, models, resume) as context:
        if cluster is None:
            host = working_host(recording.settings, context, pytorch=True)
            _find_sources(recording, models, examples, context)
            sweep_models(recording, host)
        else:
            with connect(cluster) as client:
                _find_sources(recording, models, examples, context)
                if any(len(source.exports) > 1 for source in recording.sources):
                    raise InputError("On a cluster, an exported model takes only one --size.")
                sweep_cluster(recording, client, context, sweep_models)
    return recording


def sweep_models(recording: ProfileRecording, host: Host) -> None:
    """Profile each model's cases that are not yet in `recording`, continuing if one model fails."""
    refusals = []
    for source in recording.sources:
        if completeness.is_missing(recording, source.name, host.name):
            try:
                sweep_model(recording, source, host)
                if len(recording.sources) > 1:
                    _check_shown(recording, source)
            except InputError as error:
                refusals.append(error)
                completeness.fail_model(recording, source.name, host.name, str(error))
            except Exception as error:
                if len(recording.sources) == 1 or isinstance(error, OSError):
                    raise
                completeness.fail_model(recording, source.name, host.name, own_fault(error))
    if len(refusals) == len(recording.sources) and not any(m.turns for m in recording.measurements):
        raise refusals[0]


def _check_shown(recording: ProfileRecording, source: Source) -> None:
    """Try to build one model's summary, and discard its kernel times if that raises an error.

    One model's bad data then cannot prevent the report on the other models.
    """
    cases = [m for m in recording.measurements if m.case.model == source.name]
    try:
        _ = view_of(replace(recording, sources=[source], measurements=cases)).summary
    except Exception as error:
        note = f"No kernel times: {own_fault(error)}."
        bare = [replace(m, kernels=[], causes=[], alive=[]).noting(note) for m in cases]
        recording.keeper(cases)(bare)


def sweep_model(recording: ProfileRecording, source: Source, host: Host) -> None:
    settings = recording.settings
    host.describe_in(recording)
    complete = completeness.complete_cases(recording, source.name, host.name)
    done = {replace(m.case, host=host.name) for m in complete}
    plans: list[Plan] = []
    for sized in _for_each_export(source, host):
        with planner_for(source, sized, convert) as planner:
            planner.rates_original = True
            plans += [x for x in planner.with_phases(planner.plans()) if x.case not in done]
    planned = [plan.measurement for plan in plans]
    completeness.put_cases(recording, source.name, host.name, planned)
    group, keep = recording.next_group(), recording.keeper(planned)
    schedule = profile_schedule(settings, DEFAULT_BUDGET_S, group)
    measured = profile_with_peaks(recording, plans, schedule, host.context, keep)
    add_experiments(recording, plans, measured)


def _for_each_export(source: Source, host: Host) -> Iterator[Host]:
    """Yield the host with its settings narrowed to each --size that has an export of its own."""
    for size in host.settings.size if len(source.exports) > 1 else [None]:
        sized = copy.copy(host)
        sized.settings = replace(host.settings, size=(size,)) if size else host.settings
        yield sized


def _find_sources(
    recording: ProfileRecording, models: Sequence[Any], examples: Any, context: Context
) -> None:
    saved = recording.sources
    current = resolve([s.given for s in saved] or models, recording.settings, context, examples)
    current = same_sources(saved, current, recording.settings)
    recording.sources = saved or list({source.name: source for source in current}.values())
    completeness.add_placeholders(recording)


def _resumed(folder: Path, models: Sequence[Any], settings: Settings) -> ProfileRecording:
    recording = read_recording(folder)
    recording.settings = with_secrets(recording.settings, settings)
    given = [source.given for source in recording.sources]
    is_ours = recording.measured_by == "onnxprof"
    if not (isinstance(recording, ProfileRecording) and is_ours and all(given)):
        raise InputError(
            f"{folder} cannot be resumed: only a profile of models given by name or file can."
        )
    files = [str(file) for model in models for file in expanded(model, recording.settings)]
    typed = [file if is_hub(file) or needs_export(file) else str(Path(file)) for file in files]
    other_models = models and list(dict.fromkeys(typed)) != given
    if other_models or settings not in (Settings(), recording.settings):
        raise InputError(
            f"{folder} was started with other models or options. Give --resume without them, or "
            "start a new run."
        )
    check_still_here(recording)
    completeness.mark_cut_short(recording, MIN_ROUNDS)
    return recording
