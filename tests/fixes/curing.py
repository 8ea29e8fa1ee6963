"""Applies one fix in this process, and runs models."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from onnxprof.fixes.catalogue import FIXES
from onnxprof.fixes.editing import Bench, Editor, open_session
from onnxprof.fixes.fix import Scene
from onnxprof.measure.machine import describe_machine
from onnxprof.measure.outputs import relative_error
from onnxprof.measure.worker.arrays import save_arrays
from onnxprof.model.file import graphs as scopes
from onnxprof.model.model import load_whole, open_model
from onnxprof.results.case import Case
from onnxprof.results.recording import Kernel, Measurement
from tests import graphs

MACHINE = describe_machine()


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("f")


def cured(key, proto, samples=(), machine=MACHINE):
    """None if the fix sees nothing. Each layer is taken to have run as a kernel of its own."""
    with tempfile.TemporaryDirectory() as name:
        folder, fix = Path(name), FIXES[key]
        model = open_model(graphs.save(proto, folder / "model.onnx"), "model", folder)
        inputs = [("float", [])]
        kernels = [
            Kernel(n.name, n.op, [], layers=[n.name], inputs=inputs) for n in model.graph.nodes
        ]
        scene = Scene(model, Measurement(Case("model", "cpu", opt="all"), kernels=kernels), machine)
        if not (seen := fix.see(scene)):
            return None
        files = [str(folder / f"{index}.npz") for index in range(len(samples))]
        for file, sample in zip(files, samples, strict=True):
            save_arrays(Path(file), sample)
        editor = Editor(
            load_whole(model), Bench(folder, machine.instruction_sets, files, scene.types)
        )
        by_name = {node.name: node for node in editor.graph.nodes}
        fix.cure(editor, [by_name[node.name] for node in seen.nodes])
        return editor.finished()


def run(model, feed):
    return open_session(model, intra_op_num_threads=1).run(None, feed)


def error(before, after, feed):
    pairs = list(zip(run(after, feed), run(before, feed), strict=True))
    assert [(a.shape, a.dtype) for a, _ in pairs] == [(b.shape, b.dtype) for _, b in pairs]
    return max(relative_error(*pair) for pair in pairs)


def layers(model):
    return {node.name: node.op_type for scope in scopes(model.graph) for node in scope.node}


def in_a_branch(model):
    """The same model, with all its layers inside an If."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    names = [value.name for value in model.graph.output]
    body = onnx.helper.make_graph(model.graph.node, "body", [], model.graph.output)
    outputs = [f"{name}_chosen" for name in names]
    del result.graph.node[:]
    result.graph.initializer.append(onnx.numpy_helper.from_array(np.array(True), "yes"))
    branches = {"then_branch": body, "else_branch": body}
    result.graph.node.append(onnx.helper.make_node("If", ["yes"], outputs, "choose", **branches))
    for value, name in zip(result.graph.output, outputs, strict=True):
        value.name = name
    return result
