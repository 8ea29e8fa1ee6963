"""Measures how far a changed model's outputs are from the original's.

One half of the user's samples may calibrate a model, and is then left out of its check.
"""

import math
import tempfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import onnx

from onnxprof.measure.outputs import Agreement, agreement
from onnxprof.measure.plan import Plan
from onnxprof.measure.process import WorkerError
from onnxprof.measure.recipe import Recipe
from onnxprof.measure.untimed import UntimedWorker
from onnxprof.measure.worker.arrays import load_arrays, save_arrays
from onnxprof.model.file import graphs
from onnxprof.model.graph import RANDOM
from onnxprof.model.model import Model, open_model
from onnxprof.prepare.samples import Call, Samples, evenly
from onnxprof.prepare.workload import Workload

GENERATED_CALIBRATION_CALLS = 8
MAX_CALIBRATION_CALLS = 256
# The rows of one file are checked in at most this many calls.
MOST_PARTS = 256
# A random model only repeats its numbers in a new session, so each of its checks costs a load.
MOST_RANDOM_CHECKS = 16


@dataclass(frozen=True)
class Check:
    """One call to compare outputs on."""

    name: str
    inputs: Path
    # How many of the user's samples it holds.
    samples: int


class Checker(ABC):
    """Its methods may raise `WorkerError`."""

    def __init__(
        self, original: Recipe, worker: UntimedWorker, scratch: Path, random: bool
    ) -> None:
        """If the model is `random`, recipes must be for seeded copies of it."""
        self._original, self._worker, self._random = original, worker, random
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._expected: dict[Path, Path] = {}

    @abstractmethod
    def calibration(self) -> tuple[list[Path], str]:
        """The inputs to calibrate on, and words for them. A lone sample is kept for the check."""

    @abstractmethod
    def checks(self, calibrated: bool) -> list[Check]:
        """For a model that was `calibrated`, without the inputs that it has seen."""

    @abstractmethod
    def saved(
        self, worker: UntimedWorker, recipe: Recipe, inputs: Path, path: Path, like: Path | None
    ) -> Path:
        """Run one check and save its results. `like` has the original's, if this is not it."""

    @abstractmethod
    def judged(self, pairs: Iterable[tuple[Path, Path]]) -> Agreement | None:
        """From the actual and the expected results. None if they differ in shape."""

    def _run(self, recipe: Recipe, inputs: Path, name: str, like: Path | None) -> Path:
        if self._random:
            self._worker.unload()
        return self.saved(self._worker, recipe, inputs, self._folder / f"{name}.npz", like)

    def _expect(self, inputs: Path) -> Path:
        if inputs not in self._expected:
            name = f"expected-{len(self._expected)}"
            self._expected[inputs] = self._run(self._original, inputs, name, None)
        return self._expected[inputs]

    def agreement(self, recipe: Recipe, checks: Iterable[Check]) -> Agreement | None:
        known = len(self._expected)
        expected = [(check.inputs, self._expect(check.inputs)) for check in checks]
        if len(self._expected) > known:
            # Some options, such as that for denormals, only reach the first session of a process.
            self._worker.close()
        return self.judged(
            (self._run(recipe, path, "actual", like), like) for path, like in expected
        )


class CallChecker(Checker):
    """Compares every output of single calls."""

    def __init__(
        self,
        generated: Callable[[], Workload],
        samples: Samples | None,
        original: Recipe,
        worker: UntimedWorker,
        scratch: Path,
        random: bool,
    ) -> None:
        super().__init__(original, worker, scratch, random)
        self._generated, self._samples = generated, samples

    @cached_property
    def _calls(self) -> list[Call]:
        if not (samples := self._samples):
            return []
        fixed = self._generated().fixed_batch
        if samples.files > 1 and not fixed:
            return samples.calls(None)
        calls = samples.calls(fixed or math.ceil(samples.count / MOST_PARTS))
        try:
            self._expect(samples.file(calls[0]))
        except WorkerError as error:
            if error.fatal:
                raise
            # What was taken for the batch axis cannot be split.
            return samples.calls(None)
        return calls

    def _generate(self, seed: int, batch: int) -> Path:
        if not (path := self._folder / f"generated-{seed}.npz").exists():
            save_arrays(path, self._generated().arrays(batch, seed))
        return path

    def calibration(self) -> tuple[list[Path], str]:
        if self._samples and (calls := evenly(self._calls[1::2], MAX_CALIBRATION_CALLS)):
            count = sum(len(call.rows) for call in calls)
            return list(map(self._samples.file, calls)), f"{count} of your samples"
        batch = self._generated().fixed_batch or 1
        files = [self._generate(seed + 1, batch) for seed in range(GENERATED_CALIBRATION_CALLS)]
        return files, f"{len(files) * batch} generated samples"

    def checks(self, calibrated: bool) -> list[Check]:
        if not self._samples:
            return [Check("", self._generate(0, self._generated().default_batch), 0)]
        used = set(evenly(self._calls[1::2], MAX_CALIBRATION_CALLS) if calibrated else ())
        most = MOST_RANDOM_CHECKS if self._random else len(self._calls)
        return [
            Check(call.name, self._samples.file(call), len(call.rows))
            for call in evenly([c for c in self._calls if c not in used], most)
        ]

    def saved(
        self, worker: UntimedWorker, recipe: Recipe, inputs: Path, path: Path, like: Path | None
    ) -> Path:
        return worker.save_outputs(recipe, inputs, path)

    def judged(self, pairs: Iterable[tuple[Path, Path]]) -> Agreement | None:
        return agreement((load_arrays(actual), load_arrays(expected)) for actual, expected in pairs)


def is_random(model: Model) -> bool:
    return any(node.op in RANDOM for node in model.graph.nodes)


def seeded(model: Model, scratch: Path) -> Model:
    """A copy whose random layers give the same numbers as those of any other such copy."""

    def edit(proto: onnx.ModelProto) -> None:
        nodes = (node for graph in graphs(proto.graph) for node in graph.node)
        for node in (node for node in nodes if node.op_type in RANDOM):
            if all(attribute.name != "seed" for attribute in node.attribute):
                seed = float(zlib.crc32(names.get(node.name, node.name).encode()) % 2**24)
                node.attribute.append(onnx.helper.make_attribute("seed", seed))

    names = {node.key: node.name for node in model.graph.nodes}
    if not is_random(model):
        return model
    return open_model(model.path, model.name, scratch, edit)


def repeatable(plan: Plan) -> Recipe:
    return replace(plan, runs=seeded(plan.runs, plan.host.context.scratch)).recipe
