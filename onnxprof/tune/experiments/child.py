"""The experiments that need a model's weights. They run in a child process, which can be stopped.

Each result is added to a file at once, as a line of JSON.
"""

import contextlib
import itertools
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx

from onnxprof.graph.dependencies import entering
from onnxprof.graph.model import read_whole
from onnxprof.passes.base import Safety
from onnxprof.passes.editor import Editor, PassContext
from onnxprof.passes.registry import RULES
from onnxprof.results.experiment import Experiment
from onnxprof.results.recording import Cause
from onnxprof.runtime.deadline import Deadline
from onnxprof.runtime.output_error import ROUNDING
from onnxprof.runtime.workers.process import Interpreter
from onnxprof.runtime.workers.script.arrays import save_arrays
from onnxprof.text import some
from onnxprof.tune.experiments.subgraph import Subgraph, fresh, lift, oddities, rounder
from onnxprof.tune.experiments.timer import Side, Timer

RESULTS = "experiments.jsonl"
# A change that may lose something is only timed if its layers err by less than this.
LOSSY_ERROR = 0.1
# Once a fix has brought the time under this share, other things need not be varied.
CURED = 0.6


class ExperimentJob(msgspec.Struct):
    source: dict[str, Any]
    context: dict[str, Any]
    interpreter: dict[str, Any]
    # The session's config, and the same with one thread if it has more.
    config: dict[str, Any]
    single: dict[str, Any] | None
    # When the time is up, in seconds since 1970.
    ends_at: float
    # Rules to try on the whole model, and rules that look at values, with their matches.
    whole: list[Cause]
    observed: list[Cause]
    # Each has the fields of `Suspects`.
    groups: list[dict[str, Any]]


class Line(msgspec.Struct, omit_defaults=True):
    experiment: Experiment | None = None
    cause: Cause | None = None


class _Experimenter:
    def __init__(self, job: ExperimentJob, timer: Timer) -> None:
        self._job, self._timer, self._numbers = job, timer, itertools.count()
        self._context = replace(PassContext(**job.context), folder=Path(job.context["folder"]))
        self._editor = Editor(read_whole(**job.source), self._context)
        self._nodes = {node.name: node for node in self._editor.graph.nodes}
        self._side = Side(job.config, [self._context.call], job.single is not None)

    def _saved(self, model: onnx.ModelProto) -> Path:
        path = self._context.folder / f"{next(self._numbers)}.onnx"
        path.write_bytes(model.SerializeToString())
        return path

    def _side_of(self, lifted: Subgraph) -> Side:
        path = self._saved(lifted.model())
        save_arrays(inputs := path.with_suffix(".npz"), lifted.feed)
        return self._side.of(path).on([inputs])

    def _fixed(
        self, key: str, model: onnx.ModelProto, side: Side, names: list[str], /, **fields: Any
    ) -> Experiment | None:
        rule, copy = RULES[key], onnx.ModelProto()
        copy.CopyFrom(model)
        editor = Editor(
            copy,
            replace(
                self._context, call=str(side.inputs[0]), sure_types=dict(self._context.sure_types)
            ),
        )
        assert rule.fix
        try:
            rule.fix(editor, [node for node in editor.graph.nodes if node.name in {*names}])
        except Exception:
            # The runtime's errors have no class of their own. Other fixes may still apply.
            return None
        limit = ROUNDING if rule.safety is Safety.EXACT else LOSSY_ERROR
        return self._timer.race(key, side, side.of(self._saved(editor.finished())), limit, **fields)

    def lines(self) -> Iterator[Line]:
        job, graph = self._job, self._editor.graph
        for cause in job.whole:
            fields = {"layers": cause.layers, "detail": cause.detail}
            yield Line(
                self._fixed(cause.key, self._editor.proto, self._side, cause.layers, **fields)
            )
        regions = [[self._nodes[name] for name in group["region"]] for group in job.groups]
        watched = [
            (cause.key, self._nodes[name]) for cause in job.observed for name in cause.layers
        ]
        names = [name for region in regions for name in entering(graph, region)]
        seen = self._editor.observe([*names, *(x for _, node in watched for x in node.inputs)])
        for key, node in watched:
            if (observe := RULES[key].observe) and (detail := observe(node, seen)):
                yield Line(cause=Cause(key, [node.name], detail))
        # Every group has its fixes tried before any has its values varied.
        unexplained = []
        for group, region in zip(job.groups, regions, strict=True):
            if self._timer.deadline.left_s <= 0:
                return
            if not all(isinstance(seen[name], np.ndarray) for name in entering(graph, region)):
                continue
            side = self._side_of(lifted := lift(self._editor, region, seen))
            fields = {"lifted": group["lifted"], "layers": group["layers"], "detail": group["op"]}
            cured = False
            for key, names in group["rules"].items():
                yield Line(tried := self._fixed(key, lifted.model(), side, names, **fields))
                cured |= bool(tried and sum(tried.after_ms) < CURED * sum(tried.before_ms))
            unexplained += [(lifted, side, fields)] if group["slow"] and not cured else []
        for each in unexplained:
            yield from map(Line, self._varied(*each))

    def _varied(
        self, lifted: Subgraph, side: Side, fields: dict[str, Any]
    ) -> Iterator[Experiment | None]:
        def race(key: str, other: Side, detail: str) -> Experiment | None:
            return self._timer.race(key, side, other, None, **fields | {"detail": detail})

        op = fields["detail"]
        for key, arrays in (("weight_values", lifted.weights()), ("input_values", lifted.feed)):
            if values := fresh(arrays):
                yield race(key, self._side_of(lifted.with_values(values)), op + oddities(arrays))
        larger, sizes = rounder(lifted)
        if sizes:
            words = some(f"{new:,} for {old:,}" for old, new in sizes.items())
            yield race("awkward_sizes", self._side_of(larger), words)
        if single := self._job.single:
            yield race("one_thread", Side(single, side.inputs, False).of(side.config["model"]), op)


def run(**given: Any) -> None:
    job = msgspec.convert(given, ExperimentJob)
    timer = Timer(Interpreter(**job.interpreter), Deadline(job.ends_at, time.time))
    with contextlib.closing(timer), Path(job.context["folder"], RESULTS).open("ab", 0) as file:
        for line in _Experimenter(job, timer).lines():
            file.write(msgspec.json.encode(line) + b"\n")
