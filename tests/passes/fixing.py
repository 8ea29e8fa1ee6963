"""Applies one pass in this process, and runs models."""

import tempfile
from pathlib import Path

import numpy as np
import onnx

from onnxprof.graph.file import graphs as scopes
from onnxprof.graph.model import load_whole, open_model
from onnxprof.passes.child import prepared
from onnxprof.passes.editor import Editor, PassContext, open_session
from onnxprof.passes.registry import PASSES
from onnxprof.profiler.model_context import ModelContext
from onnxprof.results.case import Case
from onnxprof.results.measurement import Input, Kernel, Measurement
from onnxprof.runtime.devices.machine import describe_machine
from onnxprof.runtime.workers.script.arrays import save_arrays
from onnxprof.runtime.workers.script.difference import relative_error
from tests import graphs

MACHINE = describe_machine()


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("f")


def fixed(key, proto, samples=(), machine=MACHINE, recipe="auto", provider="cpu", **more):
    """Return the model after a pass, which must change it, or None if the pass finds nothing.

    Each layer is taken to have run as a kernel of its own.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, rewrite = Path(name), PASSES[key]
        model = open_model(graphs.save(proto, folder / "model.onnx"), "model", folder)
        inputs = [("float", [])]
        kernels = [
            Kernel(n.name, n.op, [], layers=[n.name], inputs=inputs) for n in model.graph.nodes
        ]
        known = {"steady_inputs": more.get("steady", []), "unread_outputs": more.get("unread", [])}
        known["inputs"] = [
            Input(k, "", list(np.shape(x)), "", "") for s in samples[:1] for k, x in s.items()
        ]
        measurement = Measurement(Case("model", provider, opt="all"), kernels=kernels, **known)
        context = ModelContext(model, measurement, machine)
        if not (match := rewrite.find(context)):
            return None
        files = [str(folder / f"{index}.npz") for index in range(len(samples))]
        for file, sample in zip(files, samples, strict=True):
            save_arrays(Path(file), sample)
        editor = Editor(
            load_whole(model),
            PassContext(
                folder,
                machine.instruction_sets,
                files,
                context.types,
                more.pop("excluded", []),
                recipe,
                call=[*files, ""][0],
                sure_types=context.sure_types,
                **more,
            ),
        )
        rewrite.apply(editor, prepared(rewrite, editor, [node.name for node in match.nodes]))
        assert editor.finished().graph != load_whole(model).graph, f"{key} changed nothing"
        return editor.proto


def run(model, feed):
    return open_session(model, intra_op_num_threads=1).run(None, feed)


def error(before, after, *feeds):
    """Return the largest relative error of any output, whose shapes and types must agree."""
    sessions = [open_session(model, intra_op_num_threads=1) for model in (after, before)]
    results = ([y for feed in feeds for y in session.run(None, feed)] for session in sessions)
    pairs = list(zip(*results, strict=True))
    assert [(a.shape, a.dtype) for a, _ in pairs] == [(b.shape, b.dtype) for _, b in pairs]
    return max(relative_error(*pair) for pair in pairs)


def layers(model):
    return {node.name: node.op_type for scope in scopes(model.graph) for node in scope.node}


def in_a_branch(model):
    """Return the same model with all its layers inside an If."""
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
