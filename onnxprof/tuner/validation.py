"""Validates that a candidate can take the original's place in the user's program."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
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
from onnxprof.runtime.output_error import ROUNDING, agreement, flatten
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.runtime.workers.process import WorkerError, tidy
from onnxprof.runtime.workers.script.arrays import load_arrays, save_arrays
from onnxprof.text import counted, some
from onnxprof.tuner.acceptance import ERROR_SPREAD, VariationError
from onnxprof.tuner.candidate_builder import CandidateBuilder
from onnxprof.tuner.exactness import ExactnessCheck, ValidationReport
from onnxprof.tuner.first_difference import where_it_differs

MAX_VARIATIONS = 12
# A model that was only checked at batch 1 is also called with this many samples.
VARIED_BATCH = 2


@dataclass(frozen=True)
class _VariedCalls:
    """The input files of a few calls that share one variation, such as a shorter mask."""

    name: str
    files: list[Path]
    # The shape of the mask that was cut short in each call, if there is one.
    masks: list[tuple[int, ...]]


# The unvaried calls followed by the usable variations, and the names of the unusable ones.
_Variations = tuple[list[_VariedCalls], list[str]]


def _why_invalid(path: Path) -> str:
    try:
        onnx.checker.check_model(path)
    except (onnx.checker.ValidationError, RuntimeError) as error:
        return tidy(str(error))
    return ""


def _unmasked(outputs: dict[str, Any], mask: tuple[int, ...]) -> dict[str, Any]:
    """Return `outputs` without the token positions that a shortened attention mask hides.

    `mask` is the shape of the attention mask, or () if none was shortened.
    """
    kept = (slice(None),) * (len(mask) - 1) + (slice(kept_positions(mask[-1])),) if mask else ()
    return {
        name: array[kept] if mask and array.shape[: len(mask)] == mask else array
        for name, array in flatten(outputs).items()
    }


def _shapes(calls: _VariedCalls) -> set[frozenset[tuple[str, tuple[int, ...]]]]:
    feeds = (flatten(load_arrays(file)) for file in calls.files)
    return {frozenset((name, array.shape) for name, array in feed.items()) for feed in feeds}


def _noise(usual: _VariedCalls, varied: _VariedCalls) -> float:
    """Return how many times larger the output error is expected to be on `varied` than on `usual`.

    Smaller inputs give larger errors, because the outputs average over fewer elements.
    """
    before, after = (sum(file.stat().st_size for file in calls.files) for calls in (usual, varied))
    return math.sqrt(before / after) if varied.name == SMALLER else 1


class Validator:
    def __init__(self, builder: CandidateBuilder) -> None:
        self._builder, self._original = builder, builder.planner.model
        self._folder = Path(tempfile.mkdtemp(dir=builder.planner.host.context.scratch))
        self._exactness = ExactnessCheck(builder, self._folder)
        self._shipped: dict[Path, list[Path]] = {}
        self._variations: dict[Path, _Variations] = {}

    def files(self, plan: Plan) -> list[Path]:
        """Return the model files to give the user, the .onnx file last, or [] if theirs will do."""
        model, is_temporary = plan.runs, self._original.source.is_relative_to(self._folder.parent)
        if model is self._original and model.loads_as_given and not is_temporary:
            return []
        if model is not plan.source:
            return sorted(model.source.parent.glob(f"{FIXED}*"), reverse=True)
        if model.path not in self._shipped:
            path = Path(tempfile.mkdtemp(dir=self._folder)) / FIXED
            self._shipped[model.path] = save_whole(load_whole(model), path)
        return self._shipped[model.path]

    def examine(self, candidate: Candidate, plan: Plan, may_differ: bool) -> ValidationReport:
        """Check a candidate's file, and if its outputs `may_differ`, run it on test inputs."""
        plan.host.context.progress("Checking that it can replace the original", None)
        report = ValidationReport()
        if plan.runs is not self._original:
            self._check_file(plan, report)
        if report.fault or not may_differ:
            return report
        # A generation is judged by its tokens, and has no single call to vary.
        if isinstance(checker := self._builder.planner.checker(plan), CallChecker):
            exactness = self._exactness.validate(candidate, checker.provider)
            report.fault = exactness.fault
            report.passed += exactness.passed
            report.warnings += exactness.warnings
            if report.fault:
                return report
        if unrun := self._builder.scope.unrun:
            layers = counted(len(unrun), "layer")
            report.warnings.append(
                f"No fix changed the {layers} in branches that none of the samples took."
            )
        if isinstance(checker, CallChecker):
            self._check_variations(candidate, plan, checker, report)
        return report

    @cached_property
    def _original_is_valid(self) -> bool:
        return not _why_invalid(self._original.source)

    def _check_file(self, plan: Plan, report: ValidationReport) -> None:
        inputs = {value.name for value in plan.runs.outline.graph.input}
        weights = {v.name for v in plan.source.outline.graph.input} & plan.source.graph.static
        dropped = weights - inputs - {fed.name for fed in plan.measurement.inputs}
        lacking = [output[1] for output in missing_outputs(plan.source.outline, plan.runs.outline)]
        unread = [name for name in lacking if name in self._builder.request.unread_outputs]
        if changed := difference(plan.source.outline, plan.runs.outline, {*dropped, *unread}):
            report.fault = f"it {changed}"
        elif (invalid := _why_invalid(self.files(plan)[-1])) and self._original_is_valid:
            report.fault = f"it fails onnx.checker, which the original passes: {invalid}"
        else:
            text = "it has the original's inputs, outputs and metadata"
            if plan.source is not self._original:
                text += ", except that its batch size is dynamic"
            if unread:
                text += f", except for {some(unread)}"
            report.passed.append(text)
            if invalid:
                report.warnings.append("It fails onnx.checker, as the original does.")
            else:
                report.passed.append("it passes onnx.checker")
        if unread:
            report.warnings.append(
                f"It lacks the output {some(unread)}, which the program never asked for. If a call "
                "does, best.py goes back to the original."
            )
        if dropped & plan.source.graph.replaceable:
            report.warnings.append(
                f"It no longer takes {some(sorted(dropped))} as inputs. No sample set them."
            )

    def _check_variations(
        self, candidate: Candidate, plan: Plan, checker: CallChecker, report: ValidationReport
    ) -> None:
        if plan.source.path not in self._variations:
            self._variations[plan.source.path] = self._run_on_original(plan, checker)
        (usual, *variations), unmade = self._variations[plan.source.path]
        config = repeatable(plan)
        if config.limits_shapes:
            variations = [varied for varied in variations if _shapes(varied) <= _shapes(usual)]
            report.warnings.append("Its provider options limit the input shapes that it takes.")
        usual_error = self._error(checker, config, usual) if variations else 0
        for varied in variations:
            error, noise = self._error(checker, config, varied), _noise(usual, varied)
            # A smaller error is never refused.
            is_large = error > max(ERROR_SPREAD * noise * usual_error, ROUNDING)
            files = varied.files if is_large else []
            found = (where_it_differs(self._builder, candidate, file) for file in files)
            where = next(filter(None, found), "")
            report.variations.append(VariationError(varied.name, error, usual_error, noise, where))
        if unmade:
            report.warnings.append(
                f"It was not checked with {some(unmade, 4, '; ')}: the original refuses that, or "
                "returns nothing."
            )

    def _error(self, checker: CallChecker, config: SessionConfig, calls: _VariedCalls) -> float:
        """Return the output error on `calls`, or the accuracy loss if the output shapes changed."""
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
        score = checker.unlabeled_score(calls.files, results)
        return max(score.drop, 0) if score and self._builder.request.max_error is None else math.inf

    def _run_on_original(self, plan: Plan, checker: CallChecker) -> _Variations:
        """Make variations of the samples, and keep those that change the original model's outputs.

        Also return the names of the variations on which the original fails or returns nothing.
        """
        calls = self._with_defaults(self._builder.calls)
        # Every second call may have calibrated the candidate.
        bases = evenly(calls[::2], self._builder.costs.variation_calls)
        made, unmade = [self._saved("", bases, "")], []
        for varied in self._varied(plan, checker, calls, bases):
            try:
                outputs = [load_arrays(checker.expected(file)) for file in varied.files]
            except WorkerError:
                outputs = []
            itself = agreement(zip(outputs, outputs, strict=True))
            if not outputs or not itself or itself.all_blank:
                unmade.append(varied.name)
                continue
            usual = (load_arrays(checker.expected(file)) for file in made[0].files)
            # If the original ignores what was varied, the variation could not fail.
            if not (agreed := agreement(zip(outputs, usual, strict=False))) or agreed.error:
                made.append(varied)
        return made, unmade

    def _with_defaults(self, calls: list[Arrays]) -> list[Arrays]:
        """Return `calls` with the default values of the model's small optional inputs filled in.

        Nothing is added if the model also lists its weights as optional inputs.
        """
        graph = self._original.graph
        inputs = {value.name for value in self._original.outline.graph.input} & graph.replaceable
        defaults = {name: x for name, x in graph.small_values.items() if name in inputs}
        settings = {name: x for name, x in defaults.items() if x.size <= SETTING_VALUES}
        is_settings = settings.keys() >= inputs - calls[0].keys()
        return [settings | call for call in calls] if is_settings else calls

    def _varied(
        self, plan: Plan, checker: CallChecker, calls: list[Arrays], bases: list[Arrays]
    ) -> Iterator[_VariedCalls]:
        workload, batch = checker.workload(), self._builder.baseline.case.batch
        variations = list(option_variations(calls, workload, plan.source.graph))
        complete = [base for base in bases if base.keys() >= calls[0].keys()]
        for variation in evenly(variations, MAX_VARIATIONS):
            yield self._saved(variation.name, list(map(variation.vary, complete)), variation.mask)
        free = not workload.fixed_batch or plan.source is not self._original
        if batch and workload.batch_axes and free:
            other = VARIED_BATCH if batch == 1 else 1
            feeds = [load_arrays(x.inputs) for x in checker.checks(other, True, "all", len(bases))]
            yield self._saved(f"a batch of {other}", feeds, "")

    def _saved(self, name: str, feeds: list[Arrays], mask: str) -> _VariedCalls:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        files = [folder / f"{index}.npz" for index in range(len(feeds))]
        for file, feed in zip(files, feeds, strict=True):
            save_arrays(file, feed)
        return _VariedCalls(name, files, [np.shape(feed[mask]) if mask else () for feed in feeds])
