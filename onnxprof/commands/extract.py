"""The `extract` command: saves some layers as a model of their own, with their real inputs."""

import tempfile
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from onnxprof.bench.output_check import Check
from onnxprof.bench.planners import planner_for
from onnxprof.bench.planners.model_loading import as_onnx
from onnxprof.errors import InputError
from onnxprof.extras import require_runtime
from onnxprof.graph.file import is_ort_format
from onnxprof.graph.graph import Node
from onnxprof.graph.model import Model, load_arguments, open_model
from onnxprof.inputs.sources.model_files import resolve_each
from onnxprof.passes.jobs import convert
from onnxprof.report.command_run import SCRATCH, Run, stem
from onnxprof.report.extraction import Extraction, described
from onnxprof.report.folder import PlainFolder
from onnxprof.results.recording import Source
from onnxprof.results.settings import Settings, flag_of, listed
from onnxprof.runtime.context import Context
from onnxprof.runtime.devices.providers import CPU
from onnxprof.runtime.host import Host, working_host
from onnxprof.runtime.workers.children import call_in_child
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.text import counted
from onnxprof.tuner import extraction
from onnxprof.tuner.extraction import INPUTS_FILE, MODEL_FILE, Written
from onnxprof.tuner.request import one_workload_hint
from onnxprof.tuner.scope import matching_layers

_OPTIONS = "batch size dim shape value inputs weights threads custom_ops timeout".split()
# The model's file comes last, so that it is only there once the others are.
_FILES = (INPUTS_FILE, f"{MODEL_FILE}.data", MODEL_FILE)
# Nothing is timed, so the planner need not run every sample to find a typical one.
_SURVEY_S = 0.01


def extract(
    run: Run, model: Any, layers: Any, settings: Settings, examples: Any = None
) -> Extraction:
    """Write the layers that the globs in `layers` match, and their inputs in the first call."""
    patterns = list(map(str, listed(layers or ())))
    _check_arguments(patterns, settings)
    folder = PlainFolder(
        None if run.out is None else Path(run.out), f"extract-{stem(model)}", _FILES
    )
    try:
        with tempfile.TemporaryDirectory(prefix=SCRATCH, ignore_cleanup_errors=True) as scratch:
            context = Context(Path(scratch), run.progress, run.notice)
            host = working_host(structs.replace(settings, provider=(CPU.name,)), context)
            (source,) = resolve_each([model], settings, context, examples)
            whole, matched, call = _planned(source, host, patterns)
            written = _write(whole, matched, call, host)
            for file in filter(Path.exists, (Path(scratch, name) for name in _FILES)):
                folder.write(file.name, file)
    finally:
        folder.release()
    return described(written, source.name, folder.path, settings, call)


def _check_arguments(patterns: list[str], settings: Settings) -> None:
    require_runtime("extract")
    if not patterns:
        raise InputError("Name the layers to extract, as in --layers 'layer1.*'.")
    for name, default in structs.asdict(Settings()).items():
        if name not in _OPTIONS and getattr(settings, name) != default:
            raise InputError(f"extract does not take {flag_of(name)}. Remove it.")
        if name in ("batch", "threads") and len(getattr(settings, name)) > 1:
            raise InputError(f"extract runs the model once. Give one value for {flag_of(name)}.")


def _planned(source: Source, host: Host, patterns: list[str]) -> tuple[Model, list[Node], Check]:
    """Return the model to cut from, the layers that match, and the call to observe them in."""
    with planner_for(source, host, convert, survey_s=_SURVEY_S) as planner:
        matching_layers(planner.model.graph, "--layers", patterns)
        if len(points := planner.points()) > 1:
            raise InputError(
                f"extract runs the model once, and this has {len(points)} workloads. "
                f"Give {one_workload_hint(planner)}."
            )
        plan = planner.plans(pass_s=0)[0]
        if not plan.measurement.may_run:
            raise InputError(f"{source.name} cannot run: {plan.measurement.reason.rstrip('.')}.")
        model = plan.source
        try:
            call = planner.checker(plan).checks(plan.case.batch, False, "all", 1)[0]
        except WorkerError as error:
            raise InputError(f"{source.name} cannot run: {error}") from error
        if is_ort_format(model.path):
            path = as_onnx(model.path, model.name, host, planner.worker)
            model = open_model(path, model.name, host.context.scratch)
    return model, matching_layers(model.graph, "--layers", patterns), call


def _write(model: Model, layers: list[Node], call: Check, host: Host) -> Written:
    host.context.progress(f"Extracting {counted(len(layers), 'layer')}", None)
    settings = host.settings
    threads = (*settings.threads, host.machine.cores)[0]
    job = {
        "source": load_arguments(model),
        "layers": [node.name for node in layers],
        "call": str(call.inputs),
        "folder": str(host.context.scratch),
        "options": {"custom_ops": settings.custom_ops, "intra_op_num_threads": threads},
    }
    function = f"{extraction.__name__}:write_layers"
    try:
        return msgspec.convert(call_in_child(function, job, timeout_s=settings.timeout), Written)
    except WorkerError as error:
        raise InputError(
            f"These layers could not be extracted: {str(error).rstrip('.')}. The model's inputs, "
            "and the tensors that enter and leave the layers, must have types that numpy has."
        ) from error
