"""A worker for untimed runs, which check a model and its inputs before any benchmark."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from onnxprof.runtime.deadline import OutOfTime
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.runtime.timers.trace import TracedKernel
from onnxprof.runtime.timers.trace_reader import read_trace
from onnxprof.runtime.workers.process import Interpreter, WorkerError, WorkerProcess, tidy
from onnxprof.runtime.workers.script.arrays import load_arrays, save_arrays

# Arrays by input name, or the file that holds them.
Inputs = Mapping[str, Any] | Path


class UntimedWorker:
    """A worker that keeps the last session it loaded, and is started again after a crash."""

    def __init__(self, interpreter: Interpreter, scratch: Path) -> None:
        self._interpreter = interpreter
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._worker: WorkerProcess | None = None
        self._loaded: SessionConfig | None = None
        # With `keeps_two`, the session before the last stays loaded too, in a second process.
        self.keeps_two = False
        self._previous: tuple[WorkerProcess | None, SessionConfig | None] = (None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, method: str, **arguments: Any) -> Any:
        self._worker = self._worker or WorkerProcess(self._interpreter)
        try:
            return self._worker.ask(method, **arguments)
        except (WorkerError, OutOfTime) as error:
            if isinstance(error, OutOfTime) or error.fatal:
                self.close()
            raise

    def load(self, config: SessionConfig) -> None:
        is_worth_swapping = self._loaded or self._previous[1] == config
        if self.keeps_two and config != self._loaded and is_worth_swapping:
            current = self._worker, self._loaded
            (self._worker, self._loaded), self._previous = self._previous, current
        if config != self._loaded:
            self._loaded = None
            self._ask("load", config=config.message())
            self._loaded = config

    def save_graph(self, config: SessionConfig, path: Path) -> None:
        """Load a model, and have the runtime write its graph to `path`."""
        self._loaded = None
        self._ask("load", config=config.message(), graph=str(path))

    def unload(self) -> None:
        self._loaded, self._previous = None, (self._previous[0], None)

    def _file(self, inputs: Inputs) -> str:
        if isinstance(inputs, Path):
            return str(inputs)
        save_arrays(path := self._folder / "inputs.npz", inputs)
        return str(path)

    def save_outputs(
        self, config: SessionConfig, inputs: Inputs, path: Path, without: Sequence[str] = ()
    ) -> Path:
        self.load(config)
        self._ask("save_outputs", inputs=self._file(inputs), path=str(path), without=list(without))
        return path

    def outputs(self, config: SessionConfig, inputs: Inputs) -> dict[str, Any]:
        return load_arrays(self.save_outputs(config, inputs, self._folder / "outputs.npz"))

    def generate(self, config: SessionConfig, action: str, **arguments: Any) -> None:
        """Load a decoder, and call the method `action` of the worker's `GenerationRunner`."""
        self.load(config)
        self._ask(f"generation.{action}", **arguments)

    def survey(
        self, config: SessionConfig, files: list[Path], seconds: float
    ) -> tuple[list[float], str]:
        """Roughly time a call on each input file, for up to `seconds`.

        Return the times in ms, and the error message if a call failed.
        """
        # A replayed call keeps the shapes of the first, so such a session starts anew.
        if config.replays:
            self.unload()
        self.load(config)
        wait_s = seconds + 2 * self._interpreter.timeout_s
        reply = self._ask("survey", wait_s=wait_s, inputs=list(map(str, files)), seconds=seconds)
        return reply["ms"], tidy(reply.get("error", ""))

    def kernels(self, config: SessionConfig, *inputs: Inputs) -> list[TracedKernel]:
        """Profile one run on each of `inputs`, and return the kernels with their tensor shapes."""
        self._loaded = None
        self._ask("load", config=config.message(), trace=str(self._folder / "trace"))
        for feed in inputs:
            self._ask("feed", inputs=[self._file(feed)])
            self._ask("run", calls=1)
        path = Path(self._ask("end_profiling")[0])
        try:
            return read_trace(path).kernels
        finally:
            path.unlink()

    def close(self) -> None:
        for worker in filter(None, (self._worker, self._previous[0])):
            worker.close()
        self._worker, self._loaded, self._previous = None, None, (None, None)
