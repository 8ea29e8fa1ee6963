"""Exports PyTorch modules with their BatchNorm layers and module names intact."""

import contextlib
import inspect
import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import onnx
import onnxscript.optimizer
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from onnxprof.errors import InputError
from onnxprof.graph.file import read_model
from onnxprof.graph.graph import SCOPES_KEY, module_of, scopes_of
from onnxprof.graph.model import save_whole
from onnxprof.graph.names import Namer
from onnxprof.inputs.sources.zoo import CHECK_INPUTS, CHECK_OUTPUTS, WEIGHTS_KEY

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


def export_module(
    module: Any, given: Sequence[Any] | Mapping[str, Any], path: Path, weights: str
) -> None:
    """Export a PyTorch module to ONNX with a dynamic batch axis, using the example inputs `given`.

    The inputs and PyTorch's outputs are saved beside `path`, so that the export can be checked.
    """
    keywords: dict[str, Any] = {}
    if isinstance(given, Mapping):
        keywords = _in_signature_order(module, given)
        examples = [x for x in keywords.values() if isinstance(x, torch.Tensor)]
    else:
        examples = [torch.as_tensor(example) for example in given]
    positional = () if keywords else tuple(examples)
    dynamic = {name: _free_batch(x) for name, x in keywords.items()}
    with _quietly_in_eval_mode(module):
        try:
            # A module can change its inputs in place.
            args, kwargs = tree_map_only(torch.Tensor, torch.clone, (positional, keywords))
            expected = tree_leaves(module(*args, **kwargs))
            # The default optimizer folds BatchNorm away, and names the convolution after it.
            program = torch.onnx.export(
                module,
                tuple(map(_doubled, positional)),
                kwargs={name: _doubled(x) for name, x in keywords.items()},
                dynamo=True,
                optimize=False,
                dynamic_shapes=dynamic or tuple(map(_free_batch, positional)),
                opset_version=OPSET,
                verbose=False,
            )
        except Exception as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise InputError(
                f"PyTorch could not run or export the module on these inputs: {cause}. "
                "Check example_inputs, or export it yourself and pass the .onnx file."
            ) from error
        onnxscript.optimizer.fold_constants(program.model)
        onnxscript.optimizer.remove_unused_nodes(program.model)
    for value in program.model.graph.inputs[:1]:
        if value.shape and not isinstance(value.shape[0], int):
            program.rename_axes({str(value.shape[0]): "batch"})
    proto = program.model_proto
    _name_after_modules(proto.graph, {name for name, m in module.named_modules() if not m._modules})
    onnx.helper.set_model_props(proto, {WEIGHTS_KEY: weights})
    np.savez(path.with_name(CHECK_INPUTS), *(x.detach().cpu().numpy() for x in examples))
    results = [y.cpu().numpy() for y in expected if isinstance(y, torch.Tensor)]
    np.savez(path.with_name(CHECK_OUTPUTS), *results)
    save_whole(proto, path)


def save_module(module: Any, given: Mapping[str, Any], export: Path, path: Path) -> None:
    """Pickle a PyTorch module, with its input and output names, for a worker process to time.

    `given` holds the example inputs, if they were passed as keyword arguments.
    """
    keywords = _in_signature_order(module, given)
    flags = {name: x for name, x in keywords.items() if not isinstance(x, torch.Tensor)}
    graph = read_model(export).graph
    saved = {
        "module": module,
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


def _in_signature_order(module: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Sort keyword inputs into `forward`'s parameter order, and turn arrays into tensors."""
    order = [name for name in inspect.signature(module.forward).parameters if name in given]
    return {
        name: torch.as_tensor(given[name]) if np.ndim(given[name]) else given[name]
        for name in dict.fromkeys([*order, *given])
    }


def _doubled(example: Any) -> Any:
    """Repeat an example input of batch size 1 to size 2, since the exporter makes a 1 static."""
    return torch.cat([example, example]) if np.ndim(example) and len(example) == 1 else example


def _free_batch(example: Any) -> Any:
    return {0: torch.export.Dim.AUTO} if np.ndim(example) else None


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
    for node in graph.node:
        # The rest is stack traces, with paths from the exporting machine.
        scopes = scopes_of(node)
        del node.metadata_props[:]
        if scopes:
            node.metadata_props.add(key=SCOPES_KEY, value=repr(scopes))
