"""The two jobs that run in a child process: applying a pass, and finding each layer's error."""

import heapq
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from onnxprof.bench.metrics.metric import unpadded
from onnxprof.graph.builder import typed
from onnxprof.graph.graph import RANDOM, Node
from onnxprof.graph.model import read_whole, save_whole
from onnxprof.passes.base import Pass, Quantizer
from onnxprof.passes.editor import Editor, PassContext
from onnxprof.passes.registry import PASSES
from onnxprof.passes.user_rewrite import user_pass
from onnxprof.runtime.output_error import agreement, flatten
from onnxprof.runtime.workers.script.arrays import load_arrays, storable

# A copy has the winner's name from the start, since its file of external data is named after it.
FIXED = "best.onnx"
SWITCHES = "onnxprof_quantized"
MAX_SAMPLES = 16


def pass_named(key: str) -> Pass:
    """Return a built-in pass, or the user's own for a key of the form FILE.py:FUNCTION."""
    return user_pass(key) or PASSES[key]


def _opened(
    key: str, source: dict[str, Any], layers: list[str], context: dict[str, Any]
) -> tuple[Editor, list[Node]]:
    editor = Editor(read_whole(**source), PassContext(Path(context.pop("folder")), **context))
    return editor, prepared(pass_named(key), editor, layers)


def prepared(rewrite: Pass, editor: Editor, layers: list[str]) -> list[Node]:
    """Run a pass's `prepare` step, and return those of the named layers that still exist."""
    if rewrite.prepare:
        rewrite.prepare(editor)
    by_name = {node.name: node for node in editor.graph.nodes}
    return [by_name[name] for name in layers if name in by_name]


def apply_pass(key: str, **job: Any) -> None:
    """Apply a pass to a copy of a model, and save the copy in the job's folder."""
    editor, nodes = _opened(key, **job)
    pass_named(key).apply(editor, nodes)
    save_whole(editor.finished(), editor.context.folder / FIXED)


def _unchanged(editor: Editor, node: Node) -> str:
    return editor.add_like(node, *node.inputs)


def _switchable(rewrite: Pass, editor: Editor, nodes: list[Node]) -> Any:
    """Open a session with an extra input that says for each layer whether it runs quantized."""
    assert isinstance(rewrite, Quantizer) and rewrite.quantize_layer
    # A first, unused copy does any calibrating while the model is still as it was.
    editor.take(nodes[0], rewrite.quantize_layer(editor, nodes[0]), "unused")
    for index, node in enumerate(nodes):
        branches = {}
        for name, build in (("then", rewrite.quantize_layer), ("else", _unchanged)):
            output = helper.make_empty_tensor_value_info(f"{SWITCHES}_{name}_{index}")
            body = editor.take(node, build(editor, node), output.name)
            branches[f"{name}_branch"] = helper.make_graph(body, name, [], [output])
        switch = editor.add("Gather", SWITCHES, np.int64(index))
        editor.replace(node, editor.add("If", switch, **branches))
    # Noise that differs from call to call would drown every layer's error.
    for node in editor.graph.nodes:
        if node.op in RANDOM and node.op.startswith("Random"):
            constant: Any = {"scale": 0.0} if "Normal" in node.op else {"low": 0.5, "high": 0.5}
            editor.replace(node, editor.add_like(node, *node.inputs, **constant))
    editor.proto.graph.input.append(typed(SWITCHES, bool, [len(nodes)]))
    return editor.session()


def find_errors(key: str, seconds: float, **job: Any) -> dict[str, float]:
    """Return the output error that quantizing each layer causes, on the calibration set."""
    editor, nodes = _opened(key, **job)
    session = _switchable(PASSES[key], editor, nodes)
    names, started = [output.name for output in session.get_outputs()], time.monotonic()

    def outputs(feed: dict[str, Any], quantized: range) -> dict[str, Any]:
        arrays = session.run(None, feed | {SWITCHES: np.isin(range(len(nodes)), quantized)})
        results = flatten(dict(zip(names, map(storable, arrays), strict=True)))
        masks = {name: unpadded(x, feed) for name, x in results.items() if x.ndim > 2}
        return results | {k: results[k][mask] for k, mask in masks.items() if not mask.all()}

    # As many samples are used as leave time to try every layer, and the smallest go first.
    calls = []
    for file in sorted(map(Path, editor.context.samples), key=lambda path: path.stat().st_size):
        calls.append((feed := load_arrays(file), outputs(feed, range(0))))
        pass_s = (time.monotonic() - started) * (len(calls) + 1) / len(calls)
        if len(calls) == MAX_SAMPLES or pass_s * len(nodes) > seconds:
            break

    def error(quantized: range) -> float:
        agreed = agreement((outputs(feed, quantized), expected) for feed, expected in calls)
        return min(agreed.error, 1) if agreed else 1

    errors = by_bisection(len(nodes), error, lambda: time.monotonic() > started + seconds)
    return dict(zip((node.name for node in nodes), errors, strict=True))


def by_bisection(
    count: int, error: Callable[[range], float], stop: Callable[[], bool]
) -> list[float]:
    """Estimate the quantization error of each of `count` layers, by bisection.

    `error` measures a range of layers. The range with the most error is split first, so the worst
    layers are isolated even if `stop` ends the search early. The layers of a range that was not
    split all get the same estimate.
    """
    errors, runs = [0.0] * count, [(0.0, 0, count)]
    while runs:
        _, start, end = heapq.heappop(runs)
        for half in filter(None, (range(start, middle := (start + end) // 2), range(middle, end))):
            measured = error(half)
            errors[half.start : half.stop] = [measured / math.sqrt(len(half))] * len(half)
            if len(half) > 1:
                heapq.heappush(runs, (-measured, half.start, half.stop))
        if stop():
            break
    return errors
