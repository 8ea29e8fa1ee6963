"""Checks that a candidate's lossless rewrites keep its outputs on unusual input shapes and values.

On every input that the original model accepts, the rewritten model must run and agree within
rounding error. --max-error and --max-drop do not loosen this check, as they are for lossy changes.
A user's lossy rewrite is run on the other shapes too, since nothing else says that it handles them.
"""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import structs

from onnxprof.bench.metrics.metric import without_padding
from onnxprof.graph.model import Model
from onnxprof.graph.noise import without_noise
from onnxprof.inputs.option_variations import Arrays
from onnxprof.inputs.variations import MAX_AXES, Variation, Variations
from onnxprof.passes.base import Effect
from onnxprof.results.tune import Candidate
from onnxprof.runtime.deadline import Deadline, OutOfTime, may_wait_s
from onnxprof.runtime.output_error import ROUNDING, flatten
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.runtime.workers.script.arrays import load_arrays, save_arrays
from onnxprof.text import counted
from onnxprof.tuner.acceptance import ERROR_SPREAD, VARIATION_ERROR, VariationError
from onnxprof.tuner.candidate_builder import CandidateBuilder
from onnxprof.tuner.first_difference import where_it_differs
from onnxprof.tuner.fixes import is_users, passes_of, with_effect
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
        passes = passes_of(candidate)
        exact = [change for rewrite, change in passes if rewrite.effect.is_exact]
        settings = [change for change in candidate if change.slot in ("batch", "provider")]
        report = self._report((*settings, *exact), provider)
        own = [change for _, change in passes if is_users(change)]
        if report.fault or not with_effect(own, Effect.LOSSY):
            return report
        lossy = self._report((*settings, *own), provider)
        return ValidationReport(
            lossy.fault, report.passed + lossy.passed, report.warnings or lossy.warnings
        )

    def _report(self, candidate: Candidate, provider: str) -> ValidationReport:
        plan = self._builder.plan(candidate)
        if plan.runs is plan.source:
            return ValidationReport()
        if plan.runs.path not in self._reports:
            self._reports[plan.runs.path] = self._validate(candidate, plan, provider)
        return self._reports[plan.runs.path]

    def _validate(self, candidate: Candidate, plan: Plan, provider: str) -> ValidationReport:
        unchecked = "Its exact rewrites were not checked at other sizes or scales, because"
        if any(node.op in ("Bernoulli", "Multinomial") for node in plan.source.graph.nodes):
            return ValidationReport(warnings=[f"{unchecked} the model draws random samples."])
        if plan.source.path not in self._originals:
            self._originals[plan.source.path] = _OriginalRuns(_config(plan, plan.source, provider))
        original = self._originals[plan.source.path]
        if not (tests := self._test_inputs(plan, original)):
            return ValidationReport(warnings=[f"{unchecked} the original ran no test input."])
        config = _config(plan, plan.runs, provider)
        is_lossy = bool(with_effect(candidate, Effect.LOSSY))
        tests = original.sized if is_lossy else tests
        if fault := self._first_fault(candidate, tests, config, original.config):
            return ValidationReport(fault)
        count = counted(len(tests), "test input")
        passed = f"its exact rewrites match the original on {count} of other sizes or scales"
        if is_lossy:
            passed = f"your lossy rewrite stays near the original on {count} of other sizes"
        partly = (
            f"Only {MAX_AXES} of the inputs' {original.free_axes} free dimensions were varied "
            "one at a time. The others were varied in groups."
        )
        return ValidationReport("", [passed], [partly] if original.free_axes > MAX_AXES else [])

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
                list(variations.of_padding(small.feed))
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
        self,
        candidate: Candidate,
        tests: list[_TestInput],
        config: SessionConfig,
        original: SessionConfig,
    ) -> str:
        """Describe the first test input on which the rewritten model differs from the original.

        Return "" if there is none. Outputs at padding tokens that a pass cuts are not compared.
        """
        cut = with_effect(candidate, Effect.EXACT_UNPADDED)
        verdict, limit = "is not exact", ROUNDING
        if with_effect(candidate, Effect.LOSSY):
            # One small input gives a rough error, so only a gross one counts.
            limit = max(ERROR_SPREAD * (self._builder.request.max_error or 0), VARIATION_ERROR)
            verdict = "is wrong"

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
                reason = why_different(actual, expected, typical, feed, again, limit)
                reason += reason and where_it_differs(self._builder, candidate, test.inputs)
            if reason:
                return f"it {verdict} on a test input with {test.name}: {reason}"
        return ""


def _config(plan: Plan, model: Model, provider: str) -> SessionConfig:
    case = structs.replace(plan.case, provider=provider, tweaks=(), fixes=())
    return plan.host.config(without_noise(model, plan.host.context.scratch), case)


def _branches(model: Model) -> int:
    return sum(node.op == "If" for node in model.graph.nodes)
