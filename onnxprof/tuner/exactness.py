"""Checks that a candidate's lossless rewrites keep its outputs on unusual input shapes and values.

On every input that the original model accepts, the rewritten model must run and agree within
rounding error. --max-error and --max-drop do not loosen this check, as they are for lossy changes.
"""

import tempfile
from dataclasses import dataclass, field
from itertools import starmap
from pathlib import Path

import onnx
from msgspec import structs

from onnxprof.bench.metrics.metric import without_padding
from onnxprof.graph.file import graphs
from onnxprof.graph.graph import RANDOM
from onnxprof.graph.model import Model, open_model
from onnxprof.inputs.option_variations import Arrays
from onnxprof.inputs.variations import MOST_AXES, Variation, Variations
from onnxprof.passes.base import Effect
from onnxprof.results.tune import Candidate
from onnxprof.runtime.deadline import Deadline, OutOfTime, may_wait_s
from onnxprof.runtime.output_error import flatten
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.runtime.workers.script.arrays import load_arrays, save_arrays
from onnxprof.text import counted
from onnxprof.tuner.acceptance import VariationError
from onnxprof.tuner.candidate_builder import CandidateBuilder
from onnxprof.tuner.fixes import passes_of, with_effect
from onnxprof.tuner.rounding import typical_values, why_different

# The original counts as refusing a test input if it takes this long, and as long as this many of
# its usual calls. A Loop may never end on values that it was not made for.
HANG_S, HANG_CALLS = 10.0, 20


@dataclass
class ValidationReport:
    """The result of validating a candidate: any fatal fault, the checks passed, and warnings."""

    fault: str = ""
    passed: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    variations: list[VariationError] = field(default_factory=list)


@dataclass(frozen=True)
class _TestInput:
    name: str
    inputs: Path
    # The original's outputs.
    expected: Path


@dataclass
class _OriginalRuns:
    """The original model's session, and the test inputs that it has run."""

    config: SessionConfig
    free_axes: int = 0
    sized: list[_TestInput] = field(default_factory=list)
    # By whether they have the usual sizes.
    scaled: dict[bool, list[_TestInput]] = field(default_factory=dict)


class ExactnessCheck:
    """Checks that a model with lossless rewrites gives the same outputs as the original.

    Its methods may raise `WorkerError` or `InputError`.
    """

    def __init__(self, builder: CandidateBuilder, folder: Path) -> None:
        self._builder, self._worker = builder, builder.planner.worker
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        # Both are by the model's file, so candidates that differ in other ways share the work.
        self._originals: dict[Path, _OriginalRuns] = {}
        self._reports: dict[Path, ValidationReport] = {}

    def validate(self, candidate: Candidate, provider: str) -> ValidationReport:
        """Check that a candidate's lossless passes keep the model's outputs, using `provider`."""
        exact = [change for rewrite, change in passes_of(candidate) if rewrite.effect.is_exact]
        settings = (change for change in candidate if change.slot in ("batch", "provider"))
        plan = self._builder.plan((*settings, *exact))
        if plan.runs is plan.source:
            return ValidationReport()
        if plan.runs.path not in self._reports:
            cuts_padding = bool(with_effect(exact, Effect.EXACT_UNPADDED))
            self._reports[plan.runs.path] = self._validate(plan, provider, cuts_padding)
        return self._reports[plan.runs.path]

    def _validate(self, plan: Plan, provider: str, cuts_padding: bool) -> ValidationReport:
        unchecked = "Its exact rewrites were not checked at other sizes or scales, because"
        if any(node.op in ("Bernoulli", "Multinomial") for node in plan.source.graph.nodes):
            return ValidationReport(warnings=[f"{unchecked} the model draws random samples."])
        if plan.source.path not in self._originals:
            self._originals[plan.source.path] = _OriginalRuns(_config(plan, plan.source, provider))
        original = self._originals[plan.source.path]
        if not (tests := self._test_inputs(plan, original)):
            return ValidationReport(warnings=[f"{unchecked} the original ran no test input."])
        config = _config(plan, plan.runs, provider)
        if fault := self._first_fault(tests, config, original.config, cuts_padding):
            return ValidationReport(fault)
        count = counted(len(tests), "test input")
        passed = f"its exact rewrites match the original on {count} of other sizes or scales"
        partly = (
            f"Only {MOST_AXES} of the inputs' {original.free_axes} free dimensions were varied "
            "one at a time. The others were varied in groups."
        )
        return ValidationReport("", [passed], [partly] if original.free_axes > MOST_AXES else [])

    def _test_inputs(self, plan: Plan, original: _OriginalRuns) -> list[_TestInput]:
        """Return inputs of unusual shapes and values, each with the original model's outputs."""
        accepted: list[_TestInput] = []

        def keep_if_accepted(variation: Variation) -> bool:
            if (outputs := self._original(original.config, variation.feed)) is None:
                return False
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            save_arrays(inputs := folder / "in.npz", variation.feed)
            save_arrays(expected := folder / "out.npz", outputs)
            accepted.append(_TestInput(variation.name, inputs, expected))
            return True

        # A rewrite that only holds at the usual sizes is in an If, which small inputs would miss.
        is_usual = _branches(plan.runs) > _branches(plan.source)
        if is_usual not in original.scaled:
            usual = load_arrays(plan.inputs)
            variations = Variations(plan.source.outline, plan.source.graph, usual, keep_if_accepted)
            if not original.sized:
                if not (small := variations.small()):
                    return []
                list(variations.of_sizes(small.feed))
                original.sized, original.free_axes = accepted.copy(), variations.free_axes
                accepted.clear()
            list(variations.of_values(usual if is_usual else load_arrays(original.sized[0].inputs)))
            original.scaled[is_usual] = accepted
        return original.sized + original.scaled[is_usual]

    def _run(self, config: SessionConfig, inputs: Arrays | Path) -> Arrays:
        path, unread = self._folder / "outputs.npz", self._builder.request.unread_outputs
        return load_arrays(self._worker.save_outputs(config, inputs, path, unread))

    def _original(self, config: SessionConfig, feed: Arrays) -> Arrays | None:
        """Return the original's outputs, or None if it raises an error, crashes or hangs."""
        self._worker.load(config)
        wait_s = may_wait_s(HANG_S + HANG_CALLS * self._builder.costs.call_s)
        try:
            with Deadline().within(wait_s).enforced():
                return self._run(config, feed)
        except (WorkerError, OutOfTime):
            # This raises if it was the search's own time that ran out.
            may_wait_s(0)
            return None

    def _first_fault(
        self, tests: list[_TestInput], config: SessionConfig, original: SessionConfig, cut: bool
    ) -> str:
        """Describe the first test input on which the rewritten model differs from the original.

        Return "" if there is none. If `cut` is true, outputs at padding tokens are not compared.
        """

        def compared(outputs: Arrays, feed: Arrays) -> Arrays:
            return without_padding(flatten(outputs), feed) if cut else outputs

        def again(feed: Arrays) -> Arrays | None:
            outputs = self._original(original, feed)
            return outputs and compared(outputs, feed)

        typical = typical_values(load_arrays(tests[0].expected))
        for test in tests:
            self._worker.load(config)
            feed = load_arrays(test.inputs)
            try:
                actual = compared(self._run(config, test.inputs), feed)
            except WorkerError as error:
                reason = f"it fails where the original runs: {error}"
            else:
                expected = compared(load_arrays(test.expected), feed)
                reason = why_different(actual, expected, typical, feed, again)
            if reason:
                return f"it is not exact on a test input with {test.name}: {reason}"
        return ""


def _config(plan: Plan, model: Model, provider: str) -> SessionConfig:
    if any(node.op in RANDOM for node in model.graph.nodes):
        model = open_model(model.path, model.name, plan.host.context.scratch, _without_noise)
    case = structs.replace(plan.case, provider=provider, tweaks=(), fixes=())
    return plan.host.config(model, case)


def _branches(model: Model) -> int:
    return sum(node.op == "If" for node in model.graph.nodes)


def _without_noise(model: onnx.ModelProto) -> None:
    """Make random operators such as RandomNormal return constants, so that runs are comparable.

    A fixed seed would only repeat its numbers if each call had a new session.
    """
    for node in (node for graph in graphs(model.graph) for node in graph.node):
        if node.op_type in RANDOM:
            is_normal = "Normal" in node.op_type
            values = {"mean": 0.5, "scale": 1e-30} if is_normal else {"low": 0.5, "high": 0.5}
            kept = [attribute for attribute in node.attribute if attribute.name not in values]
            del node.attribute[:]
            node.attribute.extend([*kept, *starmap(onnx.helper.make_attribute, values.items())])
