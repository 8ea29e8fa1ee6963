"""The public functions. Bad input raises `ValueError` with the cause and the fix."""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Unpack, cast

from onnxprof.api.notebook import notebook_progress
from onnxprof.commands.compare import compare as comparing
from onnxprof.commands.ops import ops
from onnxprof.commands.profile import profile as profiling
from onnxprof.commands.run import replay
from onnxprof.commands.steps.run import Run
from onnxprof.commands.tune import tune as tuning
from onnxprof.errors import InputError
from onnxprof.importers.opening import open_any
from onnxprof.program.launching import Ending, recording_here
from onnxprof.report.folder import saved_models
from onnxprof.report.kinds.compare import Comparison
from onnxprof.report.kinds.ops import OperatorBenchmark
from onnxprof.report.kinds.run import ProgramProfile
from onnxprof.report.kinds.tune import Tuning
from onnxprof.report.result import Profile, wrap
from onnxprof.report.writing import write_views
from onnxprof.results.recording import Recording
from onnxprof.results.settings import FilePath, Options, make_settings
from onnxprof.sources.resolving import as_list


def _perform(command: Callable[[Run], Recording], out: FilePath | None) -> Profile:
    with notebook_progress() as progress:
        run = Run(out, progress, logging.getLogger("onnxprof").info)
        recording = command(run)
    result = wrap(recording, run.scratch, run.files)
    if run.folder:
        write_views(result._view, run.folder, ())
    if recording.interrupted:
        raise KeyboardInterrupt
    return result


def profile(
    model: Any = (),
    *,
    example_inputs: Any = None,
    cluster: Any = None,
    each_host: bool = False,
    resume: FilePath | None = None,
    out: FilePath | None = None,
    **options: Unpack[Options],
) -> Profile:
    """Measure a model's latency, and where its time goes.

    Args:
        model: A torchvision name, a path, an `onnx.ModelProto` or a `torch.nn.Module`, or a list.
        example_inputs: For a module, a tensor, or a tuple or a dict of them, batch first.
        cluster: A Dask scheduler's address, or a Dask client, to measure on.
        each_host: Run every model on every host of the cluster.
        resume: A result folder in which to measure what is missing.
        out: A folder to save to as the run goes. Without it, nothing is saved.
        **options: The command line's options, such as `batch=[1, 8]`. See docs/python.md.
    """
    settings, folder = make_settings(options), None if resume is None else Path(resume)
    arguments = as_list(model), settings, example_inputs, cluster, each_host, folder
    return _perform(lambda run: profiling(run, *arguments), out)


class Recorder:
    """What `record` gives. The recorded inputs are removed when this object is."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="onnxprof-", ignore_cleanup_errors=True)
        self._ending: Ending | None = None

    def profile(self, *, out: FilePath | None = None, **options: Unpack[Options]) -> ProgramProfile:
        """Replay what was recorded.

        Args:
            out: A folder to save to.
            **options: As in `profile`, but for those that set inputs. They replace the program's.
        """
        if self._ending is None:
            raise InputError("The recording is still going on. Call profile() after the block.")
        arguments = Path(self._folder.name), self._ending, make_settings(options)
        return cast(ProgramProfile, _perform(lambda run: replay(run, *arguments), out))


@contextlib.contextmanager
def record() -> Iterator[Recorder]:
    """Record every session that the block uses. Afterwards, `.profile()` gives the result."""
    recorder = Recorder()
    with recording_here(Path(recorder._folder.name)) as ending:
        try:
            yield recorder
        finally:
            recorder._ending = ending


def load(path: FilePath, *, model: FilePath | None = None) -> Profile:
    """Open a saved result, an ONNX Runtime trace or a Caffe2 log.

    Args:
        path: The file, or a result's folder.
        model: For a trace, the ONNX file whose layers its kernels are to be tied to.
    """
    recording = open_any(Path(path), None if model is None else Path(model))
    return wrap(recording, files=saved_models(recording, path))


def compare(
    a: Any,
    b: Any = None,
    *,
    example_inputs: Any = None,
    out: FilePath | None = None,
    **options: Unpack[Options],
) -> Comparison:
    """Say whether B is faster than A, and why.

    Args:
        a: A model, a saved result's path, or a `Profile`.
        b: The same. Leave it out to compare one model under an option that has two values.
        example_inputs: For modules, as in `profile`.
        out: A folder to save to.
        **options: As in `profile`.
    """
    sides = [x._recording if isinstance(x, Profile) else x for x in (a, b) if x is not None]
    arguments = sides, make_settings(options), example_inputs
    return cast(Comparison, _perform(lambda run: comparing(run, *arguments), out))


def tune(
    model: Any,
    *,
    goal: str = "throughput",
    max_p95_ms: float | None = None,
    max_error: float | None = None,
    max_p99_ms: float | None = None,
    max_memory_mb: float | None = None,
    example_inputs: Any = None,
    out: FilePath | None = None,
    **options: Unpack[Options],
) -> Tuning:
    """Find the best batch, threads, provider, optimisation level and precision.

    Args:
        model: As in `profile`.
        goal: "throughput", "latency", or "capacity" for the highest rate of random arrivals.
        max_p95_ms: The limit on the 95th percentile of a call's time.
        max_error: The limit on the outputs' relative error. Without it, precision is left alone.
        max_p99_ms: For "capacity", the limit on the 99th percentile from when a call is due.
        max_memory_mb: The limit on the peak memory of the process.
        example_inputs: For a module, as in `profile`.
        out: A folder to save to.
        **options: As in `profile`. A swept option narrows the search to its values.
    """
    asked = {"goal": goal, "max_p95_ms": max_p95_ms, "max_error": max_error}
    asked |= {"max_p99_ms": max_p99_ms, "max_memory_mb": max_memory_mb}
    arguments = model, make_settings(options), asked, example_inputs
    return cast(Tuning, _perform(lambda run: tuning(run, *arguments), out))


def benchmark_ops(
    target: Any,
    *,
    passes: str | Iterable[str] | None = None,
    dtype: str | Iterable[str] | None = None,
    match: str | None = None,
    example_inputs: Any = None,
    out: FilePath | None = None,
    **options: Unpack[Options],
) -> OperatorBenchmark:
    """Time single operators, each after checking its result.

    Args:
        target: A suite's name, a CSV file of shapes, or a model whose heavy layers to lift out.
        passes: "forward", "backward-data", "backward-filter", or several.
        dtype: One or more types, as for `--dtype`.
        match: Only the shapes whose name holds this text. `*` and `?` are wildcards.
        example_inputs: For a module, as in `profile`.
        out: A folder to save to.
        **options: As in `profile`.
    """
    arguments = target, make_settings(options), passes, dtype, match, example_inputs
    return cast(OperatorBenchmark, _perform(lambda run: ops(run, *arguments), out))
