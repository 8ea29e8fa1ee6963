"""What each command does between checking its arguments and saving its result."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxprof.cluster import dispatch as cluster
from onnxprof.commands import compare, tune
from onnxprof.commands import ops as operators
from onnxprof.commands import profile as sweep
from onnxprof.errors import InputError
from onnxprof.importers.opening import is_saved_result
from onnxprof.measure.host import working_host
from onnxprof.measure.turns import Bench
from onnxprof.model.model import load_whole, save_whole
from onnxprof.opbench.shapes import ADD_DTYPES, DTYPES, PASSES
from onnxprof.results.recording import Recording, Search, new_recording
from onnxprof.results.settings import Settings, pick
from onnxprof.results.storage import read_recording
from onnxprof.sources.resolving import data_hashes, resolve
from onnxprof.sources.zoo import is_model_name


@dataclass
class Work:
    """`perform` fills in the recording, and adds to `files` whatever else is to be saved."""

    recording: Recording
    # For the default folder.
    name: str
    models: Sequence[Any]
    perform: Callable[[Bench], None]
    files: list[Path] = field(default_factory=list)


def _stem(model: Any) -> str:
    return Path(model).stem if isinstance(model, str | os.PathLike) else "model"


def profiling(
    models: Sequence[Any],
    settings: Settings,
    examples: Any,
    address: Any,
    each_host: bool,
    resume: Path | None,
) -> Work:
    recording = _resumed(resume, models, settings) if resume else new_recording("profile", settings)
    recording.each_host |= each_host
    if recording.each_host and address is None:
        raise InputError("--each-host needs --cluster ADDRESS.")

    def find_sources(bench: Bench) -> None:
        saved = recording.sources
        found = resolve([s.given for s in saved] or models, recording.settings, bench, examples)
        for source in found:
            source.data_sha256 = data_hashes(source, recording.settings)
        for old, new in zip(saved, found, strict=False):
            if (old.sha256, old.data_sha256) != (new.sha256, new.data_sha256):
                raise InputError(
                    f"{old.given}, its weights or its --inputs have changed since it was measured. "
                    "Start a new run."
                )
            old.file = new.file
        recording.sources = saved or list({source.name: source for source in found}.values())
        sweep.hold_places(recording)

    def perform(bench: Bench) -> None:
        if address is None:
            host = working_host(recording.settings, bench)
            find_sources(bench)
            sweep.sweep_here(recording, host)
        else:
            with cluster.connect(address) as client:
                find_sources(bench)
                cluster.sweep_cluster(recording, client, bench)

    return Work(recording, _stem(models[0]) if len(models) == 1 else "models", models, perform)


def _resumed(folder: Path, models: Sequence[Any], settings: Settings) -> Recording:
    recording = read_recording(folder)
    given = [source.given for source in recording.sources]
    if recording.kind != "profile" or recording.measured_by != "onnxprof" or not all(given):
        raise InputError(f"{folder} cannot be resumed: only a profile of names or files can.")
    typed = [model if is_model_name(str(model)) else str(Path(model)) for model in models]
    if (models and list(dict.fromkeys(typed)) != given) or settings not in (
        Settings(),
        recording.settings,
    ):
        raise InputError(
            f"{folder} was started with other models or options. Give --resume without them, or "
            "start a new run."
        )
    for path in filter(None, [*given, recording.settings.inputs]):
        if not is_model_name(path) and not Path(path).exists():
            raise InputError(f"{path} is not here. Resume from the folder where the run started.")
    recording.interrupted = False
    return recording


def comparing(sides: Sequence[Any], settings: Settings, examples: Any = None) -> Work:
    """A side is a model, the path of a saved result, or a recording."""
    recording = new_recording("compare", settings)
    saved = [
        isinstance(side, Recording)
        or (isinstance(side, str | os.PathLike) and _is_result(Path(side)))
        for side in sides
    ]
    if any(saved) and (saved != [True, True] or settings != Settings()):
        raise InputError("Compare two models, or two saved results with no measuring options.")

    def perform(bench: Bench) -> None:
        if any(saved):
            a, b = (s if isinstance(s, Recording) else read_recording(Path(s)) for s in sides)
            compare.compare_saved(recording, a, b)
        else:
            hosts = compare.side_hosts(settings, _same_model(sides[0], sides[-1]), bench)
            if len(sides) == 1 and hosts[0] is hosts[1]:
                raise InputError(
                    "Nothing differs between A and B. Give two models, or two values of one "
                    "option, such as --threads 1 2."
                )
            recording.sources = resolve(sides, settings, bench, examples)
            compare.compare_live(recording, hosts)

    return Work(recording, "compare", sides, perform)


def _same_model(a: Any, b: Any) -> bool:
    paths = [Path(each).resolve() for each in (a, b) if isinstance(each, str | os.PathLike)]
    return a is b or (len(paths) == 2 and paths[0] == paths[1])


def _is_result(path: Path) -> bool:
    """A folder that only shares a torchvision model's name is not one."""
    return is_saved_result(path) and (path.is_file() or (path / "profile.json").exists())


def tuning(
    model: Any,
    settings: Settings,
    goal: str,
    max_p95_ms: float | None,
    max_error: float | None,
    examples: Any = None,
) -> Work:
    if max_p95_ms is not None and not 0 < max_p95_ms < math.inf:
        raise InputError(f"--max-p95 must be a time above 0, not {max_p95_ms:g} ms.")
    if max_error is not None and not 0 <= max_error < math.inf:
        raise InputError(f"--max-error must be 0 or more, not {max_error:g}.")
    if settings.precision and max_error is None:
        raise InputError("Changing --precision changes the outputs. Say how far with --max-error.")
    recording = new_recording("tune", settings)
    latency = pick("--goal", goal, ("throughput", "latency")) == ("latency",)
    recording.search = search = Search(
        "latency" if latency else "throughput", max_p95_ms, max_error
    )

    def perform(bench: Bench) -> None:
        host = working_host(settings, bench)
        recording.sources = resolve([model], settings, bench, examples)
        if winner := tune.tune(recording, host):
            search.changed_model |= not recording.sources[0].given
            if search.changed_model:
                work.files += save_whole(load_whole(winner.runs), bench.scratch / "best.onnx")

    work = Work(recording, f"tune-{_stem(model)}", [model], perform)
    return work


def benchmarking(
    target: Any,
    settings: Settings,
    passes: Any,
    dtypes: Any,
    match: str | None,
    examples: Any = None,
) -> Work:
    recording = new_recording("ops", settings)
    known = dict.fromkeys([*DTYPES, *ADD_DTYPES])
    selection = operators.Selection(
        pick("--pass", passes or (), PASSES), pick("--dtype", dtypes or (), known), match, examples
    )
    return Work(
        recording,
        f"ops-{_stem(target)}",
        [target],
        lambda bench: operators.benchmark(recording, target, selection, bench),
    )
