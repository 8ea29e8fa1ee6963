"""The last check of a winner: that it can take the original's place in the user's program."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxprof.bench.output_check import CallChecker, repeatable
from onnxprof.graph.model import load_whole, save_whole
from onnxprof.graph.signature import difference, missing_outputs
from onnxprof.inputs.option_variations import (
    SETTING_VALUES,
    SMALLER,
    Arrays,
    kept_positions,
    option_variations,
)
from onnxprof.inputs.samples import evenly
from onnxprof.passes.child import FIXED
from onnxprof.results.tune import Candidate
from onnxprof.runtime.output_error import agreement, flatten
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.runtime.workers.process import WorkerError, tidy
from onnxprof.runtime.workers.script.arrays import load_arrays, save_arrays
from onnxprof.text import counted, some
from onnxprof.tuner.candidate_builder import CandidateBuilder
from onnxprof.tuner.exactness import ExactnessCheck
from onnxprof.tuner.verdicts import VariationError

MOST_VARIATIONS = 12
# A model that was only checked at batch 1 is also called with this many samples.
VARIED_BATCH = 2


@dataclass
class ValidationReport:
    """What rules a candidate out, what it passed, and where it is no drop-in or went unchecked."""

    fault: str = ""
    probes: list[VariationError] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Calls:
    """A probe's inputs, which the original has run."""

    name: str
    files: list[Path]
    # The shape of the mask that was cut short in each call, if there is one.
    masks: list[tuple[int, ...]]


def _why_invalid(path: Path) -> str:
    try:
        onnx.checker.check_model(path)
    except (onnx.checker.ValidationError, RuntimeError) as error:
        return tidy(str(error))
    return ""


def _unmasked(outputs: dict[str, Any], mask: tuple[int, ...]) -> dict[str, Any]:
    """Without the positions that a mask of this shape has turned off."""
    kept = (slice(None),) * (len(mask) - 1) + (slice(kept_positions(mask[-1])),) if mask else ()
    return {
        name: array[kept] if mask and array.shape[: len(mask)] == mask else array
        for name, array in flatten(outputs).items()
    }


def _noise(usual: _Calls, probe: _Calls) -> float:
    """An average over fewer positions keeps more of their rounding, by the root of their ratio."""
    before, after = (sum(file.stat().st_size for file in each.files) for each in (usual, probe))
    return math.sqrt(before / after) if probe.name == SMALLER else 1


class Validator:
    def __init__(self, builder: CandidateBuilder) -> None:
        self._builder, self._original = builder, builder.planner.model
        self._folder = Path(tempfile.mkdtemp(dir=builder.planner.host.context.scratch))
        self._exactness = ExactnessCheck(builder, self._folder)
        self._shipped: dict[Path, list[Path]] = {}
        self._probes: dict[Path, tuple[list[_Calls], list[str]]] = {}

    def files(self, plan: Plan) -> list[Path]:
        """What would be handed over, the model last. Nothing if the user's own file will do."""
        model = plan.runs
        if model is self._original and model.loads_as_given and not self._is_temporary():
            return []
        if model is not plan.source:
            return sorted(model.source.parent.glob(f"{FIXED}*"), reverse=True)
        if model.path not in self._shipped:
            path = Path(tempfile.mkdtemp(dir=self._folder)) / FIXED
            self._shipped[model.path] = save_whole(load_whole(model), path)
        return self._shipped[model.path]

    def _is_temporary(self) -> bool:
        return self._original.source.is_relative_to(self._folder.parent)

    def examine(self, candidate: Candidate, plan: Plan, probing: bool) -> ValidationReport:
        """Without `probing`, it is known to compute as the original does. Raises `WorkerError`."""
        plan.host.context.progress("Checking that it is a drop-in", None)
        findings = ValidationReport()
        if plan.runs is not self._original:
            self._check_file(plan, findings)
        if probing and not findings.fault:
            self._check_exactness(candidate, plan, findings)
        if probing and not findings.fault:
            self._check_behaviour(plan, findings)
        return findings

    @cached_property
    def _original_is_valid(self) -> bool:
        return not _why_invalid(self._original.source)

    def _check_file(self, plan: Plan, findings: ValidationReport) -> None:
        inputs = {value.name for value in plan.runs.outline.graph.input}
        weights = {v.name for v in plan.source.outline.graph.input} & plan.source.graph.static
        dropped = weights - inputs - {each.name for each in plan.measurement.inputs}
        lacking = [each[1] for each in missing_outputs(plan.source.outline, plan.runs.outline)]
        unread = [name for name in lacking if name in self._builder.request.unread_outputs]
        if changed := difference(plan.source.outline, plan.runs.outline, {*dropped, *unread}):
            findings.fault = f"it {changed}"
        elif (invalid := _why_invalid(self.files(plan)[-1])) and self._original_is_valid:
            findings.fault = f"it fails onnx.checker, which the original passes: {invalid}"
        else:
            freed = ", but for a free batch size" if plan.source is not self._original else ""
            freed += f", but for {some(unread)}" if unread else ""
            findings.passed.append(f"it has the original's inputs, outputs and metadata{freed}")
            if invalid:
                findings.warnings.append("It fails onnx.checker, as the original does.")
            else:
                findings.passed.append("it passes onnx.checker")
        if unread:
            findings.warnings.append(
                f"It lacks the output {some(unread)}, which the program never asked for. If a call "
                "does, best.py goes back to the original."
            )
        if dropped & plan.source.graph.replaceable:
            findings.warnings.append(
                f"It no longer takes {some(sorted(dropped))} as inputs. No sample set them."
            )

    def _check_exactness(
        self, candidate: Candidate, plan: Plan, findings: ValidationReport
    ) -> None:
        # A generation is judged by its tokens, and has no single call to vary.
        if isinstance(checker := self._builder.planner.checker(plan), CallChecker):
            validation = self._exactness.validate(candidate, checker.provider)
            findings.fault = validation.fault
            findings.passed += validation.passed
            findings.warnings += validation.warnings

    def _check_behaviour(self, plan: Plan, findings: ValidationReport) -> None:
        checker, scope = self._builder.planner.checker(plan), self._builder.scope
        if scope.unrun:
            layers = counted(scope.unrun, "layer")
            findings.warnings.append(f"No sample ran {layers} in branches, so no fix touched them.")
        if not isinstance(checker, CallChecker):
            return
        if plan.source.path not in self._probes:
            self._probes[plan.source.path] = self._made(plan, checker)
        (usual, *probes), unmade = self._probes[plan.source.path]
        config = repeatable(plan)
        usual_error = self._error(checker, config, usual) if probes else 0
        findings.probes = [
            VariationError(
                each.name, self._error(checker, config, each), usual_error, _noise(usual, each)
            )
            for each in probes
        ]
        if unmade:
            findings.warnings.append(
                f"It was not checked with {some(unmade, 4, '; ')}: the original refuses that, or "
                "returns nothing."
            )

    def _error(self, checker: CallChecker, config: SessionConfig, calls: _Calls) -> float:
        """Where the outputs' sizes depend on the data and have changed, the drop stands in."""
        try:
            results = checker.results(config, calls.files)
        except WorkerError:
            return math.inf
        pairs = map(checker.outputs, results, calls.files)
        agreed = agreement(
            (_unmasked(actual, mask), _unmasked(expected, mask))
            for (actual, expected), mask in zip(pairs, calls.masks, strict=True)
        )
        if agreed:
            return agreed.error
        score = checker.unlabelled_score(calls.files, results)
        return max(score.drop, 0) if score and self._builder.request.max_error is None else math.inf

    def _made(self, plan: Plan, checker: CallChecker) -> tuple[list[_Calls], list[str]]:
        """The unvaried calls and then the probes that the original runs, and the others' names."""
        count = self._builder.costs.variation_calls
        calls = self._with_defaults(self._builder.calls)
        # Every second call may have calibrated the candidate.
        bases = evenly(calls[::2], count)
        made, unmade = [self._saved("", bases, "")], []
        for name, feeds, mask in self._varied(plan, checker, calls, bases):
            probe = self._saved(name, feeds, mask)
            try:
                outputs = [load_arrays(checker.expected(file)) for file in probe.files]
            except WorkerError:
                outputs = []
            itself = agreement((each, each) for each in outputs)
            if not outputs or not itself or itself.all_blank:
                unmade.append(name)
            # If the original ignores what was varied, the probe could not fail.
            elif not self._is_as_usual(checker, outputs, made[0]):
                made.append(probe)
        return made, unmade

    def _is_as_usual(self, checker: CallChecker, outputs: list[Arrays], usual: _Calls) -> bool:
        expected = (load_arrays(checker.expected(file)) for file in usual.files)
        agreed = agreement(zip(outputs, expected, strict=False))
        return agreed is not None and not agreed.error

    def _with_defaults(self, calls: list[Arrays]) -> list[Arrays]:
        """A setting that no call feeds can be varied too, unless every weight is listed with it."""
        graph = self._original.graph
        inputs = {value.name for value in self._original.outline.graph.input} & graph.replaceable
        defaults = {name: x for name, x in graph.small_values.items() if name in inputs}
        settings = {name: x for name, x in defaults.items() if x.size <= SETTING_VALUES}
        is_settings = settings.keys() >= inputs - calls[0].keys()
        return [settings | call for call in calls] if is_settings else calls

    def _varied(
        self, plan: Plan, checker: CallChecker, calls: list[Arrays], bases: list[Arrays]
    ) -> Iterator[tuple[str, list[Arrays], str]]:
        workload, batch = checker.workload(), self._builder.baseline.case.batch
        for probe in evenly(
            list(option_variations(calls, workload, plan.source.graph)), MOST_VARIATIONS
        ):
            inputs = (each for each in bases if each.keys() >= calls[0].keys())
            yield probe.name, list(map(probe.vary, inputs)), probe.mask
        free = not workload.fixed_batch or plan.source is not self._original
        if batch and workload.batch_axes and free:
            other = VARIED_BATCH if batch == 1 else 1
            checks = checker.checks(other, True, "both", len(bases))
            yield f"a batch of {other}", [load_arrays(check.inputs) for check in checks], ""

    def _saved(self, name: str, feeds: list[Arrays], mask: str) -> _Calls:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        files = [folder / f"{index}.npz" for index in range(len(feeds))]
        for file, feed in zip(files, feeds, strict=True):
            save_arrays(file, feed)
        return _Calls(name, files, [np.shape(feed[mask]) if mask else () for feed in feeds])
