"""Finds the first layer at which a rewritten model's tensors differ from the original's.

Only tensors that have the same name in both are compared. A rewrite may change such a tensor on
purpose, so a difference only counts if it reaches an output and is not just another layout.
"""

import functools
import itertools
import tempfile
from collections.abc import Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np

from onnxprof.errors import InputError
from onnxprof.graph.graph import Graph, Node
from onnxprof.graph.model import load_arguments, read_whole
from onnxprof.graph.noise import without_noise
from onnxprof.passes.editor import Editor, PassContext
from onnxprof.results.tune import OUT_OF_TIME, Candidate
from onnxprof.runtime.deadline import OutOfTime
from onnxprof.runtime.output_error import ROUNDING, flatten
from onnxprof.runtime.workers.children import call_in_child
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.runtime.workers.script.arrays import storable
from onnxprof.tuner.candidate_builder import CandidateBuilder
from onnxprof.tuner.fixes import is_users
from onnxprof.tuner.rounding import how_different, tensor_error

# A tensor differs from this share of the outputs' error, as later layers can magnify an error.
ERROR_SHARE = 0.05
# Up to this error, a float32 tensor is always taken to be the same.
MIN_ERROR = 1e-5
# Up to this rank, every order of a tensor's axes is tried.
MAX_AXES = 6

# Each tensor of the rewritten model, with the original's, in the original's order.
Pairs = dict[str, tuple[Any, Any]]


class _State(Enum):
    SAME = auto()
    # It holds the right values in another layout.
    MOVED = auto()
    WRONG = auto()


def where_it_differs(builder: CandidateBuilder, candidate: Candidate, inputs: Path) -> str:
    """Name the first layer that the user's own rewrites in a candidate change, on these inputs.

    The text continues a reason, so it starts with a full stop. It is empty if there is no layer.
    """
    if not any(map(is_users, candidate)):
        return ""
    plan = builder.plan(tuple(c for c in candidate if is_users(c) or c.slot == "batch"))
    context, settings = plan.host.context, plan.host.settings
    context.progress("Finding the first layer that differs", None)
    models = [load_arguments(without_noise(x, context.scratch)) for x in (plan.source, plan.runs)]
    job = {
        "models": models,
        "inputs": str(inputs),
        "custom_ops": settings.custom_ops,
        "allowed": min(ROUNDING, builder.request.max_error or ROUNDING),
    }
    with tempfile.TemporaryDirectory(dir=context.scratch) as folder:
        job["folder"] = folder
        try:
            text = call_in_child(f"{__name__}:compare", job, timeout_s=settings.timeout)
        except (WorkerError, InputError) as error:
            text = f"Its layers could not be compared: {str(error).rstrip('.')}"
        except OutOfTime:
            # The candidate is refused all the same.
            text = f"Its layers were not compared, because {OUT_OF_TIME}"
    return f". {text}" if text else ""


def compare(
    models: list[dict[str, Any]], inputs: str, folder: str, custom_ops: list[str], allowed: float
) -> str:
    """Run both models in this process, and describe their first difference.

    Return "" if their outputs' error is `allowed`, since another change is then to blame.
    """
    context = PassContext(Path(folder), call=inputs)
    editors = [Editor(read_whole(**model), context) for model in models]
    graph, rewritten = (editor.graph for editor in editors)
    made = [{x for x, node in g.producer.items() if not node.owner} for g in (graph, rewritten)]
    # The runtime cannot return some types of weights, and a wrong weight shows in its layer.
    both = (made[0] & made[1]) - graph.static
    shared = [name for name in graph.producer if name in both]
    options = {"custom_ops": custom_ops, "intra_op_num_threads": 1}
    expected, actual = (editor.observe(shared, **options) for editor in editors)
    pairs = {name: (_joined(actual[name]), _joined(expected[name])) for name in shared}
    with np.errstate(all="ignore"):
        outputs = [value.name for value in editors[0].proto.graph.output]
        return _describe(graph, rewritten, outputs, pairs, allowed)


def _joined(value: Any) -> Any:
    """Return a tensor as it is, and the items of a sequence or a map as one vector."""
    if isinstance(value, np.ndarray):
        return value
    items = flatten({"": storable(value)}).values()
    return np.concatenate([np.ravel(x) for x in items if x is not None] or [np.empty(0)])


def _describe(
    graph: Graph, rewritten: Graph, outputs: Sequence[str], pairs: Pairs, allowed: float
) -> str:
    errors = {name: tensor_error(*pair) for name, pair in pairs.items()}
    worst = max((errors.get(name, 0.0) for name in outputs), default=0.0)

    @functools.cache
    def state(name: str) -> _State:
        if errors[name] <= (limit := _tolerance(pairs[name][1], worst)):
            return _State.SAME
        is_moved = name not in outputs and _is_other_layout(*pairs[name], limit)
        return _State.MOVED if is_moved else _State.WRONG

    def earliest(starts: Sequence[str], wanted: _State) -> str:
        """Walk back from these tensors for as long as they are in a state, and return the first."""
        waiting, seen, found = list(starts), set(starts), set()
        while waiting:
            if (name := waiting.pop()) in pairs and state(name) is not wanted:
                continue
            found.add(name)
            if maker := graph.producer.get(name):
                waiting += (read := [x for x in maker.reads if x not in seen])
                seen.update(read)
        return next((name for name in pairs if name in found), "")

    if worst <= allowed or not (wrong := earliest(outputs, _State.WRONG)):
        return ""
    layer, other = graph.producer[wrong], rewritten.producer[wrong]
    how = how_different(*pairs[wrong], errors[wrong])
    first = "The first layer whose output differs is"
    if not (moved := earliest(layer.reads, _State.MOVED)):
        return f"{first} {_named(layer)}, where it {how}"
    start, layout = _named(graph.producer[moved]), "the original's values in another layout"
    # A layer that the rewrite left as it was cannot know of the new layout.
    if (layer.op, layer.inputs, layer.attributes) == (other.op, other.inputs, other.attributes):
        effect = f"That reaches {_named(layer)}, whose output {how}"
        return f"{first} {start}, where it has {layout}. {effect}"
    return f"{first} {_named(layer)}, where it {how}. Before it, {start} gives {layout}"


def _named(node: Node) -> str:
    return f"{node.name} ({node.op})"


def _tolerance(expected: Any, output_error: float) -> float:
    rounding = 4 * float(np.finfo(expected.dtype).eps) if expected.dtype.kind == "f" else 0
    return max(min(ERROR_SHARE * output_error, ROUNDING), MIN_ERROR, rounding)


def _is_other_layout(actual: Any, expected: Any, limit: float) -> bool:
    """Return whether a tensor holds the expected values, but padded, reshaped or transposed."""
    if actual.size != expected.size:
        same_rank = actual.ndim == expected.ndim
        corner = actual[tuple(map(slice, expected.shape))] if same_rank else actual
        return bool(expected.size) and tensor_error(corner, expected) <= limit
    orders = itertools.permutations(range(actual.ndim)) if actual.ndim <= MAX_AXES else ()
    views = (view for view in map(actual.transpose, orders) if view.shape == expected.shape)
    if any(tensor_error(x, expected) <= limit for x in (actual.reshape(expected.shape), *views)):
        return True
    # Any two large samples of one distribution are close once sorted, so this must be strict.
    return tensor_error(np.sort(actual, None), np.sort(expected, None)) <= MIN_ERROR
