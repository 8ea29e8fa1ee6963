"""Runs the experiments that need a model's weights, in a child process that can be stopped."""

import contextlib
import itertools
import pkgutil
import time
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx

from onnxprof.graph.dependencies import region_inputs
from onnxprof.graph.model import read_whole
from onnxprof.passes.base import Effect
from onnxprof.passes.editor import Editor, PassContext
from onnxprof.passes.registry import PASSES
from onnxprof.results.measurement import Cause, Experiment
from onnxprof.runtime.deadline import Deadline
from onnxprof.runtime.output_error import ROUNDING
from onnxprof.runtime.workers.process import Interpreter
from onnxprof.runtime.workers.script.arrays import save_arrays
from onnxprof.text import some
from onnxprof.tuner.experiments.subgraph import (
    Subgraph,
    extract,
    random_like,
    unusual_values,
    with_rounded_sizes,
)
from onnxprof.tuner.experiments.timer import ExperimentSide, ExperimentTimer, described

RESULTS = "experiments.jsonl"
# A lossy change is only timed if the output error of its layers is under this.
LOSSY_ERROR = 0.1
# Once a fix has brought the time under this share, other things need not be varied.
EXPLAINED_RATIO = 0.6
# A varied subgraph, and the key, change and detail of its experiment.
_Variant = tuple[ExperimentSide, str, str, str]


@dataclass(frozen=True)
class Suspects:
    """A group of similar slow kernels, a few of which are copied into a small model for timing."""

    op: str
    # The main layer of each kernel in the group, and of those among them that are extracted.
    layers: list[str]
    extracted: list[str]
    # Every layer of the extracted model.
    region: list[str]
    # The passes to try on it with their layers, and whether it may be far under its peak.
    passes: dict[str, list[str]]
    slow: bool


class ExperimentJob(msgspec.Struct):
    source: dict[str, Any]
    context: dict[str, Any]
    interpreter: dict[str, Any]
    # The session's config, and the same with one thread if it has more.
    config: dict[str, Any]
    single: dict[str, Any] | None
    # When the time is up, in seconds since 1970.
    ends_at: float
    # Passes to try on the whole model, and diagnostics that look at values, with their matches.
    whole: list[Cause]
    observed: list[Cause]
    # For each of those diagnostics, its function as MODULE:NAME. Importing them all takes too long.
    observers: dict[str, str]
    groups: list[Suspects]


class ResultLine(msgspec.Struct, omit_defaults=True):
    experiment: Experiment | None = None
    cause: Cause | None = None


class _Experimenter:
    def __init__(self, job: ExperimentJob, timer: ExperimentTimer) -> None:
        self._job, self._timer, self._numbers = job, timer, itertools.count()
        self._context = replace(PassContext(**job.context), folder=Path(job.context["folder"]))
        self._editor = Editor(read_whole(**job.source), self._context)
        self._nodes = {node.name: node for node in self._editor.graph.nodes}
        self._side = ExperimentSide(job.config, [self._context.call], job.single is not None)

    def _saved(self, model: onnx.ModelProto) -> Path:
        path = self._context.folder / f"{next(self._numbers)}.onnx"
        path.write_bytes(model.SerializeToString())
        return path

    def _side_of(self, subgraph: Subgraph) -> ExperimentSide:
        path = self._saved(subgraph.model())
        save_arrays(inputs := path.with_suffix(".npz"), subgraph.feed)
        return replace(self._side.of(path), inputs=[inputs])

    def _fixed(
        self, match: Cause, model: onnx.ModelProto, side: ExperimentSide, **fields: Any
    ) -> Experiment | None:
        """Apply the pass that `match` names to a copy of `model`, and time it against `model`.

        `side` holds the session config and the inputs for running the unchanged `model`.
        """
        rewrite, names = PASSES[match.key], set(match.layers)
        call, sure_types = str(side.inputs[0]), dict(self._context.sure_types)
        editor = Editor(deepcopy(model), replace(self._context, call=call, sure_types=sure_types))
        try:
            rewrite.apply(editor, [node for node in editor.graph.nodes if node.name in names])
        except Exception:
            # The runtime's errors have no class of their own. Other fixes may still apply.
            return None
        limit = ROUNDING if rewrite.effect.is_exact else LOSSY_ERROR
        changed = side.of(self._saved(editor.finished()))
        cut = rewrite.effect is Effect.EXACT_UNPADDED
        fields |= described(rewrite, match.detail)
        return self._timer.run(side, changed, limit, cut, **fields)

    def lines(self) -> Iterator[ResultLine]:
        job, graph, proto = self._job, self._editor.graph, self._editor.proto
        for cause in job.whole:
            yield ResultLine(self._fixed(cause, proto, self._side, layers=cause.layers))
        regions = [[self._nodes[name] for name in group.region] for group in job.groups]
        watched = [(cause.key, self._nodes[x]) for cause in job.observed for x in cause.layers]
        names = [name for region in regions for name in region_inputs(graph, region)]
        seen = self._editor.observe([*names, *(x for _, node in watched for x in node.inputs)])
        for key, node in watched:
            observe = pkgutil.resolve_name(job.observers[key])
            if detail := observe(node, seen):
                yield ResultLine(cause=Cause(key, [node.name], detail))
        # Every group has its fixes tried before any has its values varied.
        unexplained = []
        for group, region in zip(job.groups, regions, strict=True):
            if self._timer.deadline.left_s <= 0:
                return
            if not all(isinstance(seen[name], np.ndarray) for name in region_inputs(graph, region)):
                continue
            side = self._side_of(subgraph := extract(self._editor, region, seen))
            fields = {"extracted": group.extracted, "layers": group.layers}
            is_explained = False
            for match in (Cause(key, names, group.op) for key, names in group.passes.items()):
                yield ResultLine(tried := self._fixed(match, subgraph.model(), side, **fields))
                is_explained |= bool(
                    tried and sum(tried.after_ms) < EXPLAINED_RATIO * sum(tried.before_ms)
                )
            unexplained += (
                [(subgraph, side, group.op, fields)] if group.slow and not is_explained else []
            )
        for subgraph, side, op, fields in unexplained:
            for other, key, change, detail in self._variants(subgraph, side, op):
                words = {"key": key, "change": change, "detail": detail}
                yield ResultLine(self._timer.run(side, other, None, False, **fields, **words))

    def _variants(self, subgraph: Subgraph, side: ExperimentSide, op: str) -> Iterator[_Variant]:
        """Yield variants of a subgraph to time: with random data, padded sizes, or one thread.

        Each comes with the `key`, `change` and `detail` fields for its `Experiment`.
        """
        for kind, arrays in (("weight", subgraph.weights()), ("input", subgraph.feed)):
            if values := random_like(arrays):
                other = self._side_of(subgraph.with_values(values))
                change = f"with random {kind}s of the same shape"
                yield other, f"{kind}_values", change, op + unusual_values(arrays)
        larger, sizes = with_rounded_sizes(subgraph)
        if text := some(f"{new:,} for {old:,}" for old, new in sizes.items()):
            yield self._side_of(larger), "awkward_sizes", f"with larger sizes ({text})", text
        if single := self._job.single:
            other = ExperimentSide(single, side.inputs, False).of(side.config["model"])
            yield other, "one_thread", "on one thread", op


def run(**given: Any) -> None:
    """Run an `ExperimentJob`, appending each result to a JSON Lines file as soon as it is known."""
    job = msgspec.convert(given, ExperimentJob)
    timer = ExperimentTimer(Interpreter(**job.interpreter), Deadline(job.ends_at, time.time))
    with contextlib.closing(timer), Path(job.context["folder"], RESULTS).open("ab", 0) as file:
        for line in _Experimenter(job, timer).lines():
            file.write(msgspec.json.encode(line) + b"\n")
