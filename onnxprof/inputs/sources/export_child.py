"""The functions that run in the export's child process, which is the one that imports torch."""

import gc
import importlib
from pathlib import Path
from typing import Any

import msgspec

from onnxprof.inputs.sources.built_module import Built
from onnxprof.inputs.sources.export_job import ExportJob
from onnxprof.inputs.sources.torch_export import export_module, save_module

# Tracing makes millions of objects, and little garbage.
gc.set_threshold(100_000)


def _builder(job: ExportJob) -> Any:
    return importlib.import_module(f"{__package__}.{job.kind}_model")


def _built(job: ExportJob) -> Built:
    built: Built = _builder(job).build(job)
    return built


def export(jobs: list[Any], paths: list[str]) -> None:
    """Export each job to its path, and then mark that with a file called `done` beside it."""
    wanted = msgspec.convert(jobs, list[ExportJob])
    # A mistyped name is refused before any time is spent on the others.
    for job in (job for job in wanted if job.kind == "torchvision"):
        _builder(job).family_of(job.name)
    for job, path in zip(wanted, map(Path, paths), strict=True):
        export_module(_built(job), path)
        path.with_name("done").touch()
        gc.collect()


def pickle(jobs: list[Any], export: str, path: str) -> None:
    """Save the module that `export` was made from at `path`, for a worker to time it."""
    save_module(_built(msgspec.convert(jobs[0], ExportJob)), Path(export), Path(path))


def preprocessing(jobs: list[Any]) -> Any:
    job = msgspec.convert(jobs[0], ExportJob)
    return _builder(job).preprocessing(job)
