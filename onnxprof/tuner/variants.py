"""Chooses each layer's variant of a pass, such as a tile size, by timing the layer alone."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from onnxprof.graph.builder import GraphBuilder
from onnxprof.graph.graph import Graph, Node
from onnxprof.passes.base import Pass
from onnxprof.passes.editor import Editor, PassContext
from onnxprof.runtime.deadline import Deadline
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.workers.script.arrays import save_arrays
from onnxprof.tuner.baseline_profile import BaselineProfile
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.short_trials import Contender, ShortTrials

_LAYER = "layer"
# A larger input leaves the caches just as this one does, and only takes longer to time.
_MAX_ELEMENTS = 4_000_000
# Alike layers, the shape of their input, and the variants to time.
_Group = tuple[list[Node], list[int], list[str]]


def fastest_variants(
    rewrite: Pass,
    nodes: Sequence[Node],
    plan: Plan,
    profile: BaselineProfile,
    timer: ShortTrials,
    deadline: Deadline,
) -> dict[str, str]:
    """Return the fastest variant for each layer on which one beats the layer and all other passes.

    Layers are timed with the settings and batch size of `plan`, the slowest first. Those that are
    left at the deadline stay as they are.
    """
    graph, chosen = plan.source.graph, dict[str, str]()
    growth = (plan.case.batch or 1) / (profile.measurement.case.batch or 1)
    for alike, shape, variants in _groups(rewrite, nodes, graph, profile, growth):
        if deadline.left_s <= 0:
            break
        with tempfile.TemporaryDirectory(dir=plan.host.context.scratch) as name:
            model, feed = _alone(graph, alike[0], shape)
            save_arrays(inputs := Path(name, "inputs.npz"), feed)
            models = [model, *(_rewritten(rewrite, model, variant) for variant in variants)]
            contenders = []
            for number, proto in enumerate(models):
                (path := Path(name, f"{number}.onnx")).write_bytes(proto.SerializeToString())
                config = replace(plan.config, model=path, data_folder=None)
                contenders.append(Contender(config, [inputs]))
            ratios = [ratio.value for ratio in timer.run(contenders).ratios]
        for node in alike:
            if min(ratios, default=1) < POLICY.promising * profile.best_ratio(node.name):
                chosen[node.name] = variants[int(np.argmin(ratios))]
    return chosen


def _groups(
    rewrite: Pass, nodes: Sequence[Node], graph: Graph, profile: BaselineProfile, growth: float
) -> Iterator[_Group]:
    """Yield the groups of layers that have the same attributes and shapes, the slowest first."""
    assert rewrite.variants
    shapes, groups = profile.input_shapes, defaultdict(list)
    for node in (node for node in nodes if node.name in shapes):
        key = repr((shapes[node.name], _constant_shapes(graph, node), node.attributes))
        groups[key].append(node)
    shares = [(profile.share(node.name for node in alike), alike) for alike in groups.values()]
    for share, alike in sorted(shares, key=lambda pair: -pair[0]):
        if share < POLICY.least_layer_share:
            return
        rows, *sizes = shapes[alike[0].name]
        shape = _cropped([max(round(rows * growth), 1), *sizes])
        if variants := rewrite.variants(graph, alike[0], shape):
            yield alike, shape, variants


def _cropped(shape: list[int]) -> list[int]:
    """Halve a large input's batch or its longest spatial axis, until it is quick to time."""
    while math.prod(shape) > _MAX_ELEMENTS and max(shape[0], *shape[2:]) > 1:
        longest = 0 if shape[0] > 1 else 2 + int(np.argmax(shape[2:]))
        shape[longest] = -(-shape[longest] // 2)
    return shape


def _constant_shapes(graph: Graph, node: Node) -> list[list[int]]:
    names = map(graph.origin, node.inputs[1:])
    return [graph.constants[name][1] for name in names if name in graph.constants]


def _alone(
    graph: Graph, node: Node, shape: list[int]
) -> tuple[onnx.ModelProto, Mapping[str, np.ndarray]]:
    """Build a model of one layer with random weights, and an input for it.

    The pools around it stand for its neighbors, which pass their tensors in the CPU's blocked
    layout. A variant that needs another layout then pays for the conversions, as it will there.
    """
    builder, random = GraphBuilder(), np.random.default_rng(0)
    pool = partial(builder.node, "MaxPool", kernel_shape=[1] * len(shape[2:]))
    x = pool(builder.input(random.random(shape, np.float32)))
    weights = (random.random(size, np.float32) for size in _constant_shapes(graph, node))
    y = builder.node(node.op, x, *map(builder.constant, weights), name=_LAYER, **node.attributes)
    return builder.model({pool(y): np.float32}), builder.inputs


def _rewritten(rewrite: Pass, model: onnx.ModelProto, variant: str) -> onnx.ModelProto:
    editor = Editor(deepcopy(model), PassContext(variants={_LAYER: variant}))
    rewrite.apply(editor, [node for node in editor.graph.nodes if node.name == _LAYER])
    return editor.finished()
