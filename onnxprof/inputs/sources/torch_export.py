"""Exports PyTorch modules with their BatchNorm layers and module names intact."""

import contextlib
import io
import logging
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import onnx
import onnx_ir
import onnxscript.optimizer
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from onnxprof.errors import InputError, first_line
from onnxprof.graph.file import read_model
from onnxprof.graph.graph import module_of
from onnxprof.graph.model import save_whole
from onnxprof.graph.names import Namer
from onnxprof.graph.source_lines import save_lines
from onnxprof.inputs.sources.built_module import Built
from onnxprof.inputs.sources.export_job import CHECK_INPUTS, CHECK_OUTPUTS, WEIGHTS_KEY
from onnxprof.inputs.sources.stack_recording import leaf_names, recording_every_frame, take_lines

OPSET = 20


@contextlib.contextmanager
def _quietly_in_eval_mode(module: Any) -> Iterator[None]:
    modes = {submodule: submodule.training for submodule in module.modules()}
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    try:
        module.eval()
        logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    finally:
        logger.setLevel(level)
        for submodule, training in modes.items():
            submodule.training = training


def export_module(built: Built, path: Path) -> None:
    """Export a PyTorch module to ONNX, with a free batch axis if the module allows that.

    The inputs and PyTorch's outputs are saved beside `path`, so that the export can be checked.
    """
    module, (positional, keywords) = built.module, built.arguments()
    examples = [x for x in (*positional, *keywords.values()) if isinstance(x, torch.Tensor)]
    with _quietly_in_eval_mode(module):
        shapes = ", ".join("x".join(map(str, example.shape)) for example in examples)
        problem = f"{built.name} does not run in PyTorch on inputs of shape {shapes}"
        with _explained(problem, "Check the inputs' shapes and types."):
            # A module can change its inputs in place.
            args, kwargs = tree_map_only(torch.Tensor, torch.clone, (positional, keywords))
            expected = module(*args, **kwargs)
        advice = "Export it yourself and pass the .onnx file."
        with _explained(f"PyTorch could not export {built.name}", advice), recording_every_frame():
            proto = _traced(built, expected) if built.by_tracing else _exported(built, expected)
    save_lines(path, take_lines(proto.graph, module))
    onnx.helper.set_model_props(proto, {WEIGHTS_KEY: built.weights})
    np.savez(path.with_name(CHECK_INPUTS), *(x.detach().cpu().numpy() for x in examples))
    results = [y.cpu().numpy() for y in tree_leaves(expected) if isinstance(y, torch.Tensor)]
    np.savez(path.with_name(CHECK_OUTPUTS), *results)
    save_whole(proto, path)


@contextlib.contextmanager
def _explained(problem: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise InputError(f"{problem}: {first_line(error.__cause__ or error)}. {advice}") from error


def _exported(built: Built, expected: Any) -> onnx.ModelProto:
    positional, keywords = built.arguments()
    names = list(keywords or built.input_names or [""] * len(positional))
    free = [built.free_axes.get(name, {}) for name in names]
    options: dict[str, Any] = {"opset_version": OPSET, "input_names": built.input_names or None}
    # The default optimizer folds BatchNorm away, and names the convolution after it.
    export = partial(torch.onnx.export, built.module, dynamo=True, optimize=False, verbose=False)
    axes = list(map(_free_axes, keywords.values() or positional, free))
    try:
        program = export(
            tuple(map(_doubled, positional)),
            kwargs={name: _doubled(x) for name, x in keywords.items()},
            dynamic_shapes=dict(zip(keywords, axes, strict=True)) if keywords else tuple(axes),
            **options,
        )
    except torch.onnx.OnnxExporterError:
        # Not every input's first axis is a batch, and not every module takes another batch size.
        program = export(positional, kwargs=keywords, **options)
    _drop_misshapen_biases(program.model.graph)
    # onnxscript 0.7 fails on a split whose sizes are computed. The runtime folds what is left.
    with contextlib.suppress(RuntimeError, onnx_ir.passes.PassError):
        onnxscript.optimizer.fold_constants(program.model)
    onnxscript.optimizer.remove_unused_nodes(program.model)
    labels: dict[str, str] = {}
    rows = [x.shape[:1] for x in (*positional, *keywords.values()) if isinstance(x, torch.Tensor)]
    for value, own_rows in zip(program.model.graph.inputs, rows, strict=False):
        # The exporter does not find out that two inputs share a batch if they could broadcast.
        batch = {0: "batch"} if own_rows == rows[0] else {}
        wanted = {**batch, **built.free_axes.get(value.name, {})}
        for axis, label in wanted.items():
            if value.shape and not isinstance(value.shape[axis], int):
                labels.setdefault(str(value.shape[axis]), label)
    program.rename_axes(labels)
    if isinstance(expected, Mapping):
        _name_outputs(program.model.graph, expected)
    proto: onnx.ModelProto = program.model_proto
    _name_after_modules(proto.graph, leaf_names(built.module))
    return proto


def _drop_misshapen_biases(graph: Any) -> None:
    """Remove the zero bias of shape [channels, 2] that onnxscript 0.7 makes up for a Conv3d."""

    def producer(node: Any, position: int, op: str) -> Any:
        value = node and node.inputs[position:] and node.inputs[position]
        return found if value and (found := value.producer()) and found.op_type == op else None

    for node in graph.all_nodes():
        if node.op_type == "Conv" and producer(producer(node, 2, "Expand"), 1, "Concat"):
            node.replace_input_with(2, None)


def _traced(built: Built, expected: list[dict[str, Any]]) -> onnx.ModelProto:
    names = {"input_names": built.input_names, "output_names": list(expected[0])}
    # Folding constants would also fold BatchNorm away.
    options = {"dynamo": False, "opset_version": OPSET, "do_constant_folding": False, **names}
    free = {name: {0: "detections"} for name in expected[0]}
    torch.onnx.export(
        built.module, built.arguments()[0], file := io.BytesIO(), dynamic_axes=free, **options
    )
    return onnx.load_from_string(file.getvalue())


def save_module(built: Built, export: Path, path: Path) -> None:
    """Pickle a PyTorch module, with its input and output names, for a worker process to time."""
    _, keywords = built.arguments()
    flags = {name: x for name, x in keywords.items() if not isinstance(x, torch.Tensor)}
    graph = read_model(export).graph
    saved = {
        "module": built.module,
        "keywords": [name for name in keywords if name not in flags],
        "flags": flags,
        "inputs": [value.name for value in graph.input],
        "outputs": [value.name for value in graph.output],
    }
    try:
        # Plain pickle cannot carry a class from a script or a notebook to another process.
        torch.save(saved, path, pickle_module=cloudpickle)
    except Exception as error:
        path.unlink(missing_ok=True)
        raise InputError(
            f"The module cannot be sent to a worker to be timed in PyTorch: {error}. Remove what "
            "cannot be pickled from it."
        ) from error


def _doubled(example: Any) -> Any:
    """Repeat an example input of batch size 1 to size 2, since the exporter makes a 1 static."""
    return torch.cat([example, example]) if np.ndim(example) and len(example) == 1 else example


def _free_axes(example: Any, others: Iterable[int]) -> Any:
    return dict.fromkeys([0, *others], torch.export.Dim.AUTO) if np.ndim(example) else None


def _name_outputs(graph: Any, expected: Mapping[Any, Any]) -> None:
    """Name the outputs after their keys in the module's result, such as `logits`.

    The exporter names each after its last operator. That stays if the key is another tensor's name.
    """
    made = (value for node in graph.all_nodes() for value in node.outputs)
    taken = {value.name for value in (*graph.inputs, *graph.initializers.values(), *made)}
    keys = [
        str(key) if isinstance(value, torch.Tensor) else None
        for key, value in expected.items()
        for leaf in tree_leaves(value)
        if isinstance(leaf, torch.Tensor)
    ]
    if len(keys) == len(graph.outputs):
        for output, key in zip(graph.outputs, keys, strict=True):
            if key and key not in taken and output.producer():
                output.name = key


def _name_after_modules(graph: onnx.GraphProto, leaves: set[str]) -> None:
    """Name ONNX nodes after the PyTorch modules that they came from, such as `layer1.add`.

    A module without submodules that has only one operator type gives just its name, such as `fc`.
    """
    layers = [node for node in graph.node if node.op_type != "Constant"]
    types: dict[str, set[str]] = {}
    for node in layers:
        types.setdefault(module_of(node, ""), set()).add(node.op_type)
    namer = Namer({node.name for node in graph.node if node.op_type == "Constant"}, "_")
    for node in layers:
        module = module_of(node, "")
        operation = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", node.op_type).lower()
        alone = module in leaves and len(types[module]) == 1
        node.name = namer.new(module if alone and module else f"{module}.{operation}".lstrip("."))
