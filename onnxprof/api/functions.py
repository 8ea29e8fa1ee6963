"""The public functions. Bad input raises `ValueError` with the cause and the fix."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Unpack, cast

import onnx
import oslex

from onnxprof.api.notebook import library_run
from onnxprof.commands.compare import compare as compare_command
from onnxprof.commands.extract import extract as extract_command
from onnxprof.commands.ops import ops
from onnxprof.commands.profile import profile as profile_command
from onnxprof.commands.run import replay
from onnxprof.commands.tune import tune_any
from onnxprof.commands.tune_program import Block, Tunable
from onnxprof.errors import InputError
from onnxprof.profiler.importers.files import open_any
from onnxprof.profiler.program.launcher import recording_here
from onnxprof.profiler.program.process import Ending
from onnxprof.report.command_run import Run
from onnxprof.report.extraction import Extraction
from onnxprof.report.folder import saved_files
from onnxprof.report.history import History
from onnxprof.report.kinds.compare import Comparison
from onnxprof.report.kinds.ops import OperatorBenchmark
from onnxprof.report.kinds.run import ProgramProfile
from onnxprof.report.kinds.tune import Tuning
from onnxprof.report.kinds.tune_program import ProgramTuning
from onnxprof.report.result import Profile, wrap
from onnxprof.report.result_files import write_views
from onnxprof.results.recording import Recording, RunRecording
from onnxprof.results.settings import FilePath, Options, make_settings
from onnxprof.runtime.recorder.input_store import FOR_TUNING

Rewrite = Callable[[onnx.ModelProto], onnx.ModelProto]


def _perform(
    command: Callable[[Run], Recording], out: FilePath | None, options: Options | None = None
) -> Profile:
    with library_run(out) as run:
        if callable(metric := (options or {}).get("metric")):
            run.metric = metric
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
        **options: The command line's options, such as `batch=[1, 8]`.
            See docs/reference/python.md.
    """
    settings, folder = make_settings(options), None if resume is None else Path(resume)
    # A module can be iterable itself, so only a list or a tuple means several models.
    models = list(model) if isinstance(model, list | tuple) else [model]
    arguments = models, settings, example_inputs, cluster, each_host, folder
    return _perform(lambda run: profile_command(run, *arguments), out, options)


class Recorder:
    """Holds the sessions and inputs that `record` captured.

    The inputs are kept in a temporary folder, which is deleted with this object.
    """

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="onnxprof-", ignore_cleanup_errors=True)
        self._ending: Ending | None = None

    def profile(self, *, out: FilePath | None = None, **options: Unpack[Options]) -> ProgramProfile:
        """Profile the recorded models by replaying their recorded calls.

        Args:
            out: A folder to save to.
            **options: As in `profile`, except those that set inputs. They override the program's.
        """
        if self._ending is None:
            raise InputError("The recording is still going on. Call profile() after the block.")
        arguments = Path(self._folder.name), self._ending, make_settings(options)
        return cast(ProgramProfile, _perform(lambda run: replay(run, *arguments), out))


@contextlib.contextmanager
def record(*, for_tuning: bool = False) -> Iterator[Recorder]:
    """Record every session that a `with` block uses, for `.profile()` or `tune` afterwards.

    Args:
        for_tuning: Keep the inputs of every call, up to the size limits, though that is slower.
    """
    recorder = Recorder()
    with recording_here(Path(recorder._folder.name), FOR_TUNING if for_tuning else "") as ending:
        try:
            yield recorder
        finally:
            recorder._ending = ending


def load(path: FilePath, *, model: FilePath | None = None) -> Profile:
    """Open a saved result, an ONNX Runtime trace or a Caffe2 log.

    Args:
        path: The file, or a result's folder.
        model: For a trace, the ONNX file to whose layers its kernels are mapped.
    """
    recording = open_any(Path(path), None if model is None else Path(model))
    return wrap(recording, files=saved_files(recording, path))


def compare(
    a: Any,
    b: Any = None,
    *,
    max_error: float | None = None,
    example_inputs: Any = None,
    out: FilePath | None = None,
    **options: Unpack[Options],
) -> Comparison:
    """Say whether B is faster than A, and why.

    Args:
        a: A model, a saved result's path, or a `Profile`.
        b: The same. Leave it out to compare one model under an option that has two values.
        max_error: The limit on B's relative error. See `within_limits` in the result's comparison.
        example_inputs: For modules, as in `profile`.
        out: A folder to save to.
        **options: As in `profile`.
    """
    sides = [x._recording if isinstance(x, Profile) else x for x in (a, b) if x is not None]
    arguments = sides, make_settings(options), example_inputs, max_error
    return cast(Comparison, _perform(lambda run: compare_command(run, *arguments), out, options))


def tune(
    model: Any = None,
    *,
    goal: str = "throughput",
    max_p95_ms: float | None = None,
    max_error: float | None = None,
    max_p99_ms: float | None = None,
    max_memory_mb: float | None = None,
    fix: str | Rewrite | Iterable[str | Rewrite] | None = None,
    only_layers: str | Iterable[str] | None = None,
    skip_layers: str | Iterable[str] | None = None,
    resume: FilePath | None = None,
    take: int | None = None,
    command: Sequence[FilePath] | None = None,
    check: str | None = None,
    rerun: bool = False,
    example_inputs: Any = None,
    out: FilePath | None = None,
    **options: Unpack[Options],
) -> Tuning | ProgramTuning:
    """Find the best fixes, batch, threads, provider, optimization level and precision.

    Args:
        model: As in `profile`. Or a recorded program: what `record` gave, its result or its folder.
        goal: "throughput", "latency", or "capacity" for the highest rate of random arrivals.
        max_p95_ms: The limit on the 95th percentile of a call's time.
        max_error: The limit on the outputs' relative error. It or `max_drop` lets precision change.
        max_p99_ms: For "capacity", the limit on the 99th percentile from when a call is due.
        max_memory_mb: The limit on the peak memory of the process.
        fix: The only fixes to try. Each is kept unless it is slower or breaks a limit. Your own
            rewrite is "FILE.py:FUNCTION", or a function from the top level of a .py file.
        only_layers: Patterns for the only layers or modules that may change.
        skip_layers: Patterns for layers or modules that must not change.
        resume: A result folder whose search to continue.
        take: With `resume`, save the trial with this number, whatever its accuracy loss.
        command: In the place of a model, a program and its arguments. It is run once.
        check: A shell command that tests the program. Status 0 is good. It implies `rerun`.
        rerun: Allow the program to be run again, to time it and to compare its output.
        example_inputs: For a module, as in `profile`.
        out: A folder to save to.
        **options: As in `profile`. A swept option narrows the search to its values.
    """
    asked: dict[str, Any] = {"goal": goal, "max_p95_ms": max_p95_ms, "max_error": max_error}
    asked |= {"max_p99_ms": max_p99_ms, "max_memory_mb": max_memory_mb, "fix": fix}
    asked |= {"only_layers": only_layers, "skip_layers": skip_layers}
    settings, folder = make_settings(options), None if resume is None else Path(resume)
    program = None if resume and command is None else _program(model, command)
    arguments = model, program, settings, asked, check, rerun, folder, take, example_inputs
    result = _perform(lambda run: tune_any(run, *arguments), out, options)
    if isinstance(result, Tuning | ProgramTuning):
        return result
    ended = result._tables.recording.program
    if ended.stopped:
        raise KeyboardInterrupt
    raise InputError(f"The program failed with status {ended.status}, so it was not tuned.")


def _program(model: Any, command: Any) -> Tunable | None:
    """Return the program that `tune` was given, or None if it was given a model or a path."""
    if command is not None and model is not None:
        raise InputError("Give a model or a command, not both.")
    if isinstance(command, str):
        return oslex.split(command)
    if isinstance(words := model if command is None else command, list | tuple):
        return [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in words]
    if isinstance(model, Recorder):
        if model._ending is None:
            raise InputError("The recording is still going on. Call tune() after the block.")
        return Block(Path(model._folder.name), model._ending)
    if isinstance(model, Profile) and isinstance(model._recording, RunRecording):
        return model._recording
    return None


def extract(
    model: Any,
    *,
    layers: str | Iterable[str],
    example_inputs: Any = None,
    out: FilePath | None = None,
    **options: Unpack[Options],
) -> Extraction:
    """Save some layers as model.onnx, and the tensors that really reach them as inputs.npz.

    Args:
        model: As in `profile`, but only one.
        layers: Patterns for the layers or modules to extract.
        example_inputs: For a module, as in `profile`.
        out: The folder to write to. The default is a new one under reports/.
        **options: Those of `profile` that set the inputs, and threads, custom_ops and timeout.
    """
    with library_run(out) as run:
        return extract_command(run, model, layers, make_settings(options), example_inputs)


def history(folder: FilePath, *, ignore_host: bool = False) -> History:
    """Track each configuration across the saved results in a folder, and find change points.

    Args:
        folder: A folder that holds saved results, at any depth.
        ignore_host: Treat hosts with the same processor, cores and GPUs as one machine.
    """
    return History(Path(folder), ignore_host)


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
        target: A suite's name, a CSV file of shapes, or a model to take the shapes from.
        passes: "forward", "backward-data", "backward-filter", or several.
        dtype: One or more types, as for `--dtype`.
        match: Only the shapes whose name holds this text. `*` and `?` are wildcards.
        example_inputs: For a module, as in `profile`.
        out: A folder to save to.
        **options: As in `profile`.
    """
    arguments = target, make_settings(options), passes, dtype, match, example_inputs
    return cast(OperatorBenchmark, _perform(lambda run: ops(run, *arguments), out))
