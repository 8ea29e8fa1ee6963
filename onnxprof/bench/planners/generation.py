"""Plans benchmarks of text generation: the whole token loop, and phases such as prefill."""

import functools
import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec.structs import replace as with_fields

from onnxprof.bench.output_check import Check, Checker
from onnxprof.bench.planners.base import Converter, Planner, failed, skipped
from onnxprof.bench.planners.input_resolution import InputResolver, why_too_large
from onnxprof.bench.token_check import MAX_PROMPTS, TokenChecker
from onnxprof.errors import InputError
from onnxprof.graph.model import Model
from onnxprof.inputs.declared import table_rows
from onnxprof.inputs.decoder_io import generation_for
from onnxprof.inputs.prompts import Prompts
from onnxprof.inputs.samples import evenly
from onnxprof.inputs.sources.file_names import related_files
from onnxprof.inputs.workload import Point, Workload
from onnxprof.results.case import Case, Phase
from onnxprof.results.measurement import Input, Measurement
from onnxprof.results.recording import Source
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.runtime.host import Host
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.session_config import SessionConfig
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.runtime.workers.script.arrays import load_arrays, save_arrays

CACHE_COPIED = (
    "Its layers are timed in a standalone call, which copies the key-value cache. The generation "
    "loop shares that cache instead."
)
ONLY_THE_DECODER = "Only the decoder in {} is changed."
CACHE_TRANSFERS = (
    "The key-value cache is copied to the device and back in every step, as session.run does."
)


class GenerationPlanner(Planner):
    def __init__(self, source: Source, host: Host, convert: Converter) -> None:
        # If a decoder-with-past file is beside the plain decoder, that one is used.
        path = Path(source.file)
        super().__init__(source, related_files(path).get("cached", path), host, convert)
        self._generation = generation_for(self.model, host.context.scratch)
        self._prompts = Prompts(self.model, self._generation, host)
        self.inputs = self._prompts.inputs
        self._resolver = InputResolver(self._prompts.first_model, self.inputs, host, self.worker)
        folder = Path(tempfile.mkdtemp(dir=host.context.scratch))
        self._files = (folder / f"{number}.npz" for number in itertools.count())
        # Each of these runs the model or writes a file, so its result is kept.
        self._workload = functools.cache(self._find_workload)
        self._prompt = functools.cache(self._save_prompt)
        self._feeds = functools.cache(self._save_feeds)
        self._checker = functools.cache(self._new_checker)

    def points(self) -> list[Point]:
        return [point for point in self.inputs.points() if point.phase != "decode"]

    def _find_workload(self, point: Point) -> Workload:
        self.host.context.progress(f"Checking that {self.model.name} runs", None)
        return self._prompts.prompt_of(self._resolver.workload(point))

    def _saved(self, arrays: dict[str, Any]) -> Path:
        save_arrays(path := next(self._files), arrays)
        return path

    def _save_prompt(self, point: Point, batch: int) -> Path:
        return self._saved(self._workload(point).arrays(batch))

    def _original(self, tokens: int) -> SessionConfig:
        generation = replace(self._generation.sharing(False), tokens=tokens)
        return replace(self._resolver.config(self.model), generation=generation)

    def _save_feeds(self, prompt: Path, *steps: int) -> list[Path]:
        paths = [(step, str(next(self._files))) for step in steps]
        self.worker.generate(self._original(0), "save_feeds", inputs=str(prompt), paths=paths)
        return [Path(path) for _, path in paths]

    def _plans(
        self, batches: tuple[int, ...], precisions: tuple[str, ...], pass_s: float | None
    ) -> Iterator[Plan]:
        whole, lengths = Case(self.model.name, phase="generate"), self.host.settings.generate
        for point, tokens, precision in itertools.product(self.points(), lengths, precisions):
            partial = with_fields(whole, precision=precision, dims=point.dims, generate=tokens)
            for case, batch in itertools.product(self.host.sweep(partial), batches or [1]):
                yield self._plan(with_fields(case, batch=batch), point)

    def _plan(self, case: Case, point: Point) -> Plan:
        assert case.provider and case.generate and case.batch
        generation = replace(self._generation, tokens=case.generate)
        plan = Plan(Measurement(case), self.host, self.model, self.model, generation=generation)
        if unusable := self.host.providers[case.provider]:
            return failed(plan, unusable)
        try:
            workload = self._workload(point)
        except (WorkerError, InputError) as error:
            if isinstance(error, InputError) and len(self.points()) == 1:
                raise
            return failed(plan, str(error))
        known = Measurement(case, notes=self._notes(case), inputs=workload.describe(case.batch))
        if (count := len(self._prompts.rows)) > 1:
            note = f"Of your {count:,} prompts, the one of median length was timed."
            known = known.noting_method(note)
        plan = plan.knowing(with_fields(known, given_samples=count or None))
        reason = why_too_large(workload, case.batch) or self._why_too_long(workload, case.generate)
        if reason:
            return skipped(plan, reason)
        weight_bytes = sum(m.weight_bytes for m in (self.model, *generation.companions.values()))
        plan = replace(plan, inputs=self._prompt(point, case.batch), least_bytes=weight_bytes)
        if case.precision != self.model.precision:
            plan = self._converted_for(plan)
        return self._with_quality(plan) if plan.measurement.may_run else plan

    def _notes(self, case: Case) -> list[str]:
        notes = list(self._prompts.notes)
        if provider_named(case.provider).device_memory and not self._generation.wiring["shared"]:
            notes.append(CACHE_TRANSFERS)
        if self._generation.companions and case.precision != self.model.precision:
            notes.append(ONLY_THE_DECODER.format(self.model.source.name))
        return notes

    def _why_too_long(self, workload: Workload, tokens: int) -> str | None:
        inputs = self._generation.wiring["inputs"]["decoder"].items()
        tables = (table_rows(self.model.graph, x) for x, (use, _) in inputs if use == "positions")
        start = 1 if "encoder" in self._generation.companions else workload.feeds[0].sizes[-1]
        if (most := next(tables, None)) and (needed := start + tokens - 1) > most:
            advice = "shorten the prompt or --generate"
            return f"it needs {needed:,} token positions, and the model has {most:,}; {advice}"
        return None

    def checker(self, plan: Plan) -> Checker:
        point = next(point for point in self.points() if point.dims == plan.case.dims)
        return self._checker(point, plan.case.generate)

    def _new_checker(self, point: Point, tokens: int) -> Checker:
        guess = self._workload(point).guess
        distinct = {b"".join(x.tobytes() for x in row.values()): row for row in self._prompts.rows}
        prompts = [
            Check(str(number), self._saved(self._prompts.arrays(row, point, guess)), 1)
            for number, row in enumerate(evenly(list(distinct.values()), MAX_PROMPTS))
        ] or [Check("", self._prompt(point, 1), 0)]
        step = int("first" in self._generation.companions)
        original, scratch = self._original(tokens), self.host.context.scratch
        return TokenChecker(
            original, self.worker, scratch, False, prompts, lambda file: self._feeds(file, step)[0]
        )

    def phases(self, plan: Plan) -> list[Plan]:
        """Return plans for the encoder, prefill and the middle decode step, with real inputs."""
        if not plan.measurement.may_run or not plan.generation:
            return []
        self.host.context.progress(f"Generating with {self.model.name}", None)
        try:
            first, *middle = self._feeds(plan.inputs, *sorted({0, plan.generation.tokens // 2}))
        except WorkerError:
            # The plan itself will fail in the same way, and say why.
            return []
        others = plan.generation.companions
        plans = [self._phase(plan, "prefill", first, others.get("first"))]
        plans += [self._phase(plan, "decode", inputs, None) for inputs in middle]
        if "encoder" in others:
            plans.insert(0, self._phase(plan, "encode", plan.inputs, others["encoder"]))
        # The other models are never converted, so the case of their own precision times them.
        return [phase for phase in plans if plan.runs is plan.source or phase.runs is plan.runs]

    def _phase(self, plan: Plan, phase: Phase, inputs: Path, model: Model | None) -> Plan:
        assert plan.generation
        arrays, runs = load_arrays(inputs), model or plan.runs
        shapes = {name: list(array.shape) for name, array in arrays.items()}
        described = [
            Input(name, a.dtype.name, shapes[name], "from the generation", "")
            for name, a in arrays.items()
        ]
        notes = [CACHE_COPIED] if plan.generation.wiring["shared"] and phase == "decode" else []
        known = Measurement(with_fields(plan.case, phase=phase), inputs=described, notes=notes)
        return Plan(known, self.host, model or plan.source, runs, inputs, shapes, runs.weight_bytes)
