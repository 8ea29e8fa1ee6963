"""Runs exports in a child process, checks each against PyTorch, and keeps it in the cache."""

import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from filelock import FileLock

from onnxprof.errors import InputError
from onnxprof.graph.file import all_nodes, read_model
from onnxprof.inputs.sources.export_job import CHECK_INPUTS, CHECK_OUTPUTS, ExportJob, cache_path
from onnxprof.inputs.sources.file_names import CONFIG_FILES
from onnxprof.runtime.context import Context
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.runtime.workers.children import call_in_child
from onnxprof.runtime.workers.launcher import child_environment
from onnxprof.runtime.workers.process import Interpreter, WorkerError
from onnxprof.runtime.workers.script.difference import relative_error
from onnxprof.runtime.workers.untimed import UntimedWorker

EXPORT_TOLERANCE = 1e-3
# Rounding decides between a detector's nearly equal boxes, so only this share of them must match.
MATCHED_BOXES = 0.8


def call_exporter(
    function: str,
    jobs: Sequence[ExportJob],
    failure: Callable[[], str],
    polled: Callable[[], None] = lambda: None,
    **arguments: Any,
) -> Any:
    """Call a function of `export_child.py` in a child process, which imports torch.

    `failure` gives the start of the error message if the child fails.
    """
    # Every file of a repository has been downloaded, so nothing that it names can be fetched.
    offline = {} if jobs[0].kind == "user" else {"HF_HUB_OFFLINE": "1"}
    arguments["jobs"] = msgspec.to_builtins(jobs)
    target = f"{__package__}.export_child:{function}"
    try:
        return call_in_child(target, arguments, child_environment(offline), polled=polled)
    except WorkerError as error:
        raise InputError(f"{failure()}: {error}.") from error


def export_all(jobs: Sequence[ExportJob], context: Context) -> list[Path]:
    """Return each job's ONNX file. The published models that are not cached share one process."""
    cached = {index: cache_path(job) for index, job in enumerate(jobs) if job.kind != "user"}
    if missing := {path: jobs[index] for index, path in cached.items() if not path.is_file()}:
        _fill_cache(missing, context)
    # The user's code may read any file, so its export is never cached.
    own = {i: new_file(context.scratch) for i, job in enumerate(jobs) if job.kind == "user"}
    for origin in dict.fromkeys(jobs[index].origin for index in own):
        of_file = {path: jobs[i] for i, path in own.items() if jobs[i].origin == origin}
        _export(of_file, context, lambda _: None)
    return [(cached | own)[index] for index in range(len(jobs))]


def new_file(parent: Path | str, name: str = "model.onnx") -> Path:
    """Return the path for a file in a new folder of its own."""
    return Path(tempfile.mkdtemp(dir=parent)) / name


def _fill_cache(jobs: Mapping[Path, ExportJob], context: Context) -> None:
    first, job = next(iter(jobs.items()))
    cache = first.parents[1 if job.origin else 0]

    def store(made: Path) -> None:
        target = targets[made]
        target.parent.mkdir(exist_ok=True)
        origin = jobs[target].origin
        for config in filter(Path.is_file, (Path(origin, n) for n in CONFIG_FILES if origin)):
            shutil.copyfile(config, target.with_name(config.name))
        # The model goes last: its presence is what marks the export as complete.
        for file in sorted(made.parent.glob(f"{made.name}*"), reverse=True):
            shutil.move(file, target.parent)

    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (
            FileLock(cache / ".lock"),
            tempfile.TemporaryDirectory(dir=cache, prefix=".export") as folder,
        ):
            targets = {new_file(folder, path.name): path for path in jobs if not path.is_file()}
            _export({made: jobs[path] for made, path in targets.items()}, context, store)
    except OSError as error:
        raise InputError(
            f"Cannot write the export to {cache}: {error.strerror}. "
            "Set ONNXPROF_MODELS to another folder."
        ) from error


def _export(
    jobs: Mapping[Path, ExportJob], context: Context, store: Callable[[Path], None]
) -> None:
    """Export each job to its path, and `store` it once it has been checked.

    That happens while the child works on the next, so a failure or a Ctrl-C loses only one.
    """
    waiting = list(jobs)

    def take_finished() -> None:
        while waiting and waiting[0].with_name("done").exists():
            check_export(path := waiting.pop(0), jobs[path].name, context)
            store(path)
        for job in (jobs[path] for path in waiting[:1]):
            size = f" at {job.size}" if job.size else ""
            once = "" if job.kind == "user" else ", which is done once"
            context.progress(f"Exporting {job.name}{size}{once}", 1 - len(waiting) / len(jobs))

    def failure() -> str:
        take_finished()
        return f"{jobs[waiting[0]].name if waiting else 'A model'} could not be exported"

    if jobs:
        paths = list(map(str, jobs))
        try:
            call_exporter("export", list(jobs.values()), failure, take_finished, paths=paths)
        finally:
            take_finished()


def check_export(path: Path, name: str, context: Context) -> None:
    """Refuse an export whose outputs differ from those that PyTorch gave for the same inputs."""
    graph = read_model(path).graph
    inputs, expected = (
        list(np.load(path.with_name(file)).values()) for file in (CHECK_INPUTS, CHECK_OUTPUTS)
    )
    feed = dict(zip((value.name for value in graph.input), inputs, strict=False))
    config = SessionConfig(path.absolute(), session_options={"intra_op_num_threads": "1"})
    try:
        with UntimedWorker(Interpreter(), context.scratch) as worker:
            outputs = list(worker.outputs(config, feed).values())
    except WorkerError as error:
        raise InputError(f"The runtime cannot run the export of {name}: {error}.") from error
    difference = max(map(_difference, outputs, expected), default=0)
    detects = any(node.op_type == "NonMaxSuppression" for node in all_nodes(graph))
    if difference > EXPORT_TOLERANCE and not (detects and _same_detections(outputs, expected)):
        raise InputError(
            f"The output of {name}'s export differs from PyTorch's by {difference:.2g}, so it is "
            "not measured. Export it yourself and pass the .onnx file."
        )


def _difference(actual: Any, wanted: Any) -> float:
    return relative_error(actual, wanted) if actual.shape == wanted.shape else np.inf


def _same_detections(outputs: list[Any], expected: list[Any]) -> bool:
    """Tell whether most detections, each a row of every output, are found in any order."""
    found, wanted = (list(zip(*map(np.atleast_1d, x), strict=False)) for x in (outputs, expected))

    def is_found(detection: tuple[Any, ...]) -> bool:
        differences = (map(_difference, row, detection) for row in found)
        return any(all(part <= EXPORT_TOLERANCE for part in parts) for parts in differences)

    matched = sum(map(is_found, wanted))
    return matched >= MATCHED_BOXES * max(len(found), len(wanted), 1)
