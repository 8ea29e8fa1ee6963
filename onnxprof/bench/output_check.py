"""Measures how far a changed model's outputs are from the original's, and what quality it loses."""

import math
import tempfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import onnx
from msgspec import structs

from onnxprof.bench.metrics.function import load_function
from onnxprof.bench.metrics.loss_bound import Losses
from onnxprof.bench.metrics.metric import Arrays, is_float, without_padding
from onnxprof.bench.metrics.scorer import Row, Scored, Scorer, split_call
from onnxprof.errors import InputError
from onnxprof.graph.file import graphs
from onnxprof.graph.graph import RANDOM
from onnxprof.graph.model import Model, open_model
from onnxprof.inputs.dataset import Dataset, Split
from onnxprof.inputs.sample_files import MAX_FILES
from onnxprof.inputs.samples import Call, Samples, evenly
from onnxprof.inputs.workload import Workload
from onnxprof.results.measurement import Measurement
from onnxprof.results.score import Score
from onnxprof.results.settings import Settings
from onnxprof.runtime.context import Context
from onnxprof.runtime.output_error import Agreement, agreement, flatten, with_agreement
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.runtime.workers.script.arrays import load_arrays, save_arrays
from onnxprof.runtime.workers.untimed import UntimedWorker

GENERATED_CALIBRATION_CALLS = 8
# The seed of each split's generated inputs. The calibration set uses the seeds after these.
SEEDS: dict[Split, int] = {"selection": 0, "all": 0, "validation": 1, "test": 2}
# Fewer calls than this are not split into sets: the checks would no longer match the real calls.
MIN_SPLIT_CALLS = 4
# The rows of one file are split into at most this many parts.
MAX_PARTS = 256
# A random model only repeats its numbers in a new session, so each of its checks costs a load.
# Only a validation, which needs the evidence, makes more than this many.
MAX_RANDOM_CHECKS = 16
# This option only reaches the first session of a process.
_FIRST_SESSION_ONLY = "session.set_denormal_as_zero"
# The files with the results of one check: those of the changed model, and those of the original.
Results = tuple[Path, Path]


@dataclass(frozen=True)
class Check:
    """One set of inputs on which the outputs of two models are compared."""

    name: str
    inputs: Path
    # How many of the user's samples it holds.
    samples: int
    call: Call | None = None
    # Its batch size, and the places in it of the samples to score. None stands for all.
    size: int = 1
    places: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Evaluation:
    """A changed model's numerical error and quality score, relative to the original model."""

    # None if the outputs differ in shape.
    agreed: Agreement | None
    score: Score | None
    samples: int
    scored: Scored | None = None
    losses: Sequence[Losses] = ()
    # The output error of each call by itself.
    call_errors: Sequence[float] = ()
    # The inputs of the call with the largest error, or of one whose outputs differ in shape.
    worst_inputs: Path | None = None

    def noted_in(self, measurement: Measurement) -> Measurement:
        if self.agreed:
            measurement = with_agreement(measurement, self.agreed, self.samples)
        return structs.replace(measurement, score=self.score, error_samples=self.samples)


def scorer_for(settings: Settings, context: Context) -> Scorer:
    function = None
    if settings.metric and settings.metric.endswith("()"):
        if not (function := context.metric):
            raise InputError(
                f"The metric {settings.metric} is a function in the program that began this run. "
                "Pass it as metric= again, or for a cluster give it as FILE.py:FUNCTION."
            )
    elif settings.metric and settings.has_own_metric:
        function = load_function(settings.metric)
    return Scorer(settings.metric, function, settings.labels)


@dataclass(eq=False)
class Checker(ABC):
    """Runs changed models beside the original and compares them. It may raise `WorkerError`."""

    original: SessionConfig
    worker: UntimedWorker
    scratch: Path
    # Whether the model has random layers. Every config must then be for a seeded copy.
    random: bool

    def __post_init__(self) -> None:
        # The provider that the original's outputs come from.
        self.provider = self.original.provider.name
        self._folder = Path(tempfile.mkdtemp(dir=self.scratch))
        self._expected: dict[Path, Path] = {}
        # What a random model returned when it was called again.
        self._other: dict[Path, Path] = {}

    @abstractmethod
    def calibration(self, most: int) -> tuple[list[Path], str]:
        """Return the input files of the calibration set, and a phrase that describes them."""

    @abstractmethod
    def checks(self, batch: int | None, calibrated: bool, split: Split, most: int) -> list[Check]:
        """Return up to `most` sets of inputs from a data split, on which to compare outputs.

        If the model was `calibrated`, its calibration samples are left out.
        """

    @abstractmethod
    def count(self, calibrated: bool, split: Split) -> int:
        """Return how many of the user's samples are in a data split, such as the test set."""

    @abstractmethod
    def saved(
        self, worker: UntimedWorker, config: SessionConfig, feed: Path, to: Path, like: Path | None
    ) -> Path:
        """Run a model on the input file `feed`, and save its outputs in the file `to`.

        `like` is the file of the original model's outputs for the same inputs, if there is one.
        """

    @abstractmethod
    def evaluation(self, checks: Sequence[Check], pairs: Sequence[Results]) -> Evaluation:
        """Compute error and quality from `pairs` of output files: (changed, original)."""

    def _run(self, config: SessionConfig, inputs: Path, name: str, like: Path | None) -> Path:
        if self.random:
            self.worker.unload()
        return self.saved(self.worker, config, inputs, self._folder / f"{name}.npz", like)

    def expected(self, inputs: Path) -> Path:
        """Return the file with the original's results on these inputs, running it if need be."""
        if inputs not in self._expected:
            name = f"expected-{len(self._expected)}"
            self._expected[inputs] = self._run(self.original, inputs, name, None)
            if self.random:
                path = self._folder / f"{name}-again.npz"
                self._other[inputs] = self.saved(self.worker, self.original, inputs, path, None)
        return self._expected[inputs]

    def results(self, config: SessionConfig, files: Iterable[Path]) -> list[Results]:
        """Run a changed model on input files. Return pairs of output files: (changed, original)."""
        known = len(self._expected)
        expected = [(inputs, self.expected(inputs)) for inputs in files]
        if len(self._expected) > known and _FIRST_SESSION_ONLY in config.session_options:
            self.worker.close()
        # The next call overwrites these files.
        return [
            (self._run(config, inputs, f"actual-{index}", like), like)
            for index, (inputs, like) in enumerate(expected)
        ]

    def evaluate(self, config: SessionConfig | None, checks: Sequence[Check]) -> Evaluation:
        """Run the model in `config` on the checks' inputs, and return its error and quality.

        Without a config, the original model is scored.
        """
        files = [check.inputs for check in checks]
        if config is None:
            return self.evaluation(checks, [(path, path) for path in map(self.expected, files)])
        return self.evaluation(checks, self.results(config, files))


@dataclass(eq=False, kw_only=True)
class CallChecker(Checker):
    """Compares two models on all the outputs of ordinary calls, as opposed to text generation."""

    # Gives the generated inputs, which are used where the user gave no samples.
    workload: Callable[[], Workload]
    samples: Samples | None
    scorer: Scorer
    ignores_padding: bool
    unread_outputs: Sequence[str]

    @cached_property
    def _calls(self) -> list[Call]:
        if not (samples := self.samples):
            return []
        fixed = self.workload().fixed_batch
        if samples.files >= MIN_SPLIT_CALLS and not fixed:
            return samples.calls(None, most=MAX_FILES)
        calls = samples.calls(fixed or math.ceil(samples.count / MAX_PARTS))
        try:
            self.expected(samples.file(calls[0]))
        except WorkerError as error:
            if error.fatal:
                raise
            # What was taken for the batch axis cannot be split.
            return samples.calls(None)
        return calls

    @cached_property
    def _dataset(self) -> Dataset[Call]:
        samples = sum(len(call.rows) for call in self._calls)
        return Dataset(self._calls, samples / len(self._calls) if samples else 1)

    def _generate(self, seed: int, batch: int) -> Path:
        if not (path := self._folder / f"generated-{seed}-{batch}.npz").exists():
            save_arrays(path, self.workload().arrays(batch, seed))
        return path

    def calibration(self, most: int) -> tuple[list[Path], str]:
        if self.samples and (calls := evenly(self._dataset.calibration, most)):
            count = sum(len(call.rows) for call in calls)
            return list(map(self.samples.file, calls)), f"{count} of your samples"
        batch, first = self.workload().fixed_batch or 1, max(SEEDS.values()) + 1
        seeds = range(first, first + min(GENERATED_CALIBRATION_CALLS, most))
        files = [self._generate(seed, batch) for seed in seeds]
        return files, f"{len(files) * batch} random samples"

    def checks(self, batch: int | None, calibrated: bool, split: Split, most: int) -> list[Check]:
        if not (samples := self.samples):
            size = batch or self.workload().default_batch
            return [Check("", self._generate(SEEDS[split], size), 0, size=size)]
        # With dynamic quantization, a sample's error depends on the others in its batch.
        calls, rows = samples.calls(batch), None
        if calibrated or split != "all":
            if not (rows := self._rows_of(calibrated, split)):
                return []
            if calibrated or len(calls) >= MIN_SPLIT_CALLS:
                calls = samples.calls(batch, rows, MAX_FILES) or calls
            rows = self._counted(rows, split)
        if split == "validation" and rows:
            calls = [call for call in calls if not rows.isdisjoint(call.rows)]
        elif self.random:
            most = min(most, MAX_RANDOM_CHECKS)
        checks = []
        for call in evenly(calls, most):
            places = tuple(at for at, row in enumerate(call.rows) if rows is None or row in rows)
            size = call.batch or len(call.rows)
            checks.append(Check(call.name, samples.file(call), len(call.rows), call, size, places))
        return checks

    def _rows_of(self, calibrated: bool, split: Split) -> set[tuple[int, int]]:
        return {row for call in self._dataset.split(split, calibrated) for row in call.rows}

    def _counted(self, rows: set[tuple[int, int]], split: Split) -> set[tuple[int, int]]:
        """Return the samples that count as evidence: in the validation set, duplicates do not."""
        if split != "validation" or not self.samples:
            return rows
        return rows & self.samples.distinct_rows or {min(rows)}

    def count(self, calibrated: bool, split: Split) -> int:
        return len(self._counted(self._rows_of(calibrated, split), split))

    def saved(
        self, worker: UntimedWorker, config: SessionConfig, feed: Path, to: Path, like: Path | None
    ) -> Path:
        return worker.save_outputs(config, feed, to, self.unread_outputs)

    def evaluation(self, checks: Sequence[Check], pairs: Sequence[Results]) -> Evaluation:
        call_errors, by_inputs = [], dict[Path, float]()

        def outputs() -> Iterator[tuple[Arrays, Arrays]]:
            for check, pair in zip(checks, pairs, strict=True):
                both = self.outputs(pair, check.inputs)
                if own := agreement([both]):
                    call_errors.append(own.error)
                by_inputs[check.inputs] = own.error if own else math.inf
                yield both

        agreed, samples = agreement(outputs()), sum(check.samples for check in checks)
        worst = max(by_inputs, key=by_inputs.__getitem__, default=None)
        blank = not pairs or (agreed and agreed.all_blank)
        if blank or not (scored := self._scored(self.scorer, checks, pairs)):
            return Evaluation(agreed, None, samples, call_errors=call_errors, worst_inputs=worst)
        return Evaluation(agreed, scored.score, samples, scored, scored.losses, call_errors, worst)

    def outputs(self, pair: Results, inputs: Path) -> tuple[Arrays, Arrays]:
        """Load the changed and the original model's outputs for one call, in that order.

        If `ignores_padding` is set, the padded positions are set to 0 in both.
        """
        actual, expected = map(_load_flat, pair)
        if self.ignores_padding and (feed := load_arrays(inputs)):
            return without_padding(actual, feed), without_padding(expected, feed)
        return actual, expected

    def unlabeled_score(self, files: Sequence[Path], pairs: Sequence[Results]) -> Score | None:
        """Score pairs of output files with automatically chosen metrics, ignoring any labels.

        This is for input `files` that are not among the user's samples.
        """
        scored = self._scored(Scorer(), [Check("", file, 0) for file in files], pairs)
        return scored.score if scored else None

    def _scored(
        self, scorer: Scorer, checks: Sequence[Check], pairs: Sequence[Results]
    ) -> Scored | None:
        """Score the changed model's output files against the original's, with `scorer`.

        Return None if the two models' outputs differ in rank, or in whether they are floats.
        """
        actual, expected = (
            {(array.ndim, is_float(array)) for array in _load_flat(path).values()}
            for path in pairs[0]
        )
        if actual != expected:
            return None
        return scorer.score(lambda: chain.from_iterable(map(self._rows, checks, pairs)))

    def _rows(self, check: Check, pair: Results) -> Iterator[Row]:
        actual, expected = map(_load_flat, pair)
        if actual.keys() != expected.keys():
            same = actual.keys() & expected.keys() and len(actual) != len(expected)
            actual = actual if same else dict(zip(expected, actual.values(), strict=False))
        other = _load_flat(path) if (path := self._other.get(check.inputs)) else None
        places = range(check.size) if check.places is None else check.places
        whole = Row(actual, expected, load_arrays(check.inputs), other)
        for place, row in zip(places, split_call(whole, check.size, places), strict=False):
            if check.call and self.samples:
                rows = check.call.rows if row is whole else [check.call.rows[place]]
                row = replace(row, sample=row.sample | self.samples.extras(rows))
            yield row


def _load_flat(path: Path) -> Arrays:
    return flatten(load_arrays(path))


def is_random(model: Model) -> bool:
    return any(node.op in RANDOM for node in model.graph.nodes)


def seeded(model: Model, scratch: Path) -> Model:
    """Return a copy of the model with a fixed seed on each random operator, so that runs repeat."""

    def edit(proto: onnx.ModelProto) -> None:
        names = {node.key: node.name for node in model.graph.nodes}
        for node in (node for graph in graphs(proto.graph) for node in graph.node):
            if node.op_type in RANDOM and all(given.name != "seed" for given in node.attribute):
                seed = float(zlib.crc32(names.get(node.name, node.name).encode()) % 2**24)
                node.attribute.append(onnx.helper.make_attribute("seed", seed))

    return open_model(model.path, model.name, scratch, edit) if is_random(model) else model


def repeatable(plan: Plan) -> SessionConfig:
    return replace(plan, runs=seeded(plan.runs, plan.host.context.scratch)).config
