"""Has PyTorch record where the user's code defines each module and computes each layer."""

import contextlib
import itertools
import linecache
import sys
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import onnx
import torch

from onnxprof.graph.file import all_nodes
from onnxprof.graph.graph import SCOPES_KEY, module_of, scopes_of
from onnxprof.graph.source_lines import SourceLines, innermost, is_installed, recorded_lines

# The attribute in which a module keeps the line that defines it.
_DEFINITION = "_onnxprof_definition"


@contextlib.contextmanager
def recording_definitions() -> Iterator[None]:
    """Note in each of PyTorch's own modules the line of the user's code that constructs it.

    For a layer in a Sequential, that line says more than the one that calls the Sequential.
    """
    original = torch.nn.Module.__init__

    def initialize(module: Any, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if type(module).__module__.startswith("torch.nn."):
            stack = traceback.walk_stack(sys._getframe(1))
            # Further out, there is only the code with which onnxprof builds the model.
            inner = itertools.takewhile(lambda at: not _is_ours(at[0]), stack)
            places = ((frame.f_code.co_filename, line) for frame, line in inner)
            own = (place for place in places if not is_installed(place[0]))
            lines = innermost((*place, linecache.getline(*place)) for place in own)
            setattr(module, _DEFINITION, lines)

    with mock.patch.object(torch.nn.Module, "__init__", initialize):
        yield


def _is_ours(frame: Any) -> bool:
    return bool(frame.f_globals.get("__package__") == __package__)


def recording_every_frame() -> Any:
    """Keep helper functions in the stacks that an export records. PyTorch keeps only `forward`."""

    def from_forward(_: Any, stack: traceback.StackSummary) -> traceback.StackSummary:
        frames = itertools.dropwhile(lambda frame: frame.name != "forward", stack)
        inside = itertools.takewhile(lambda frame: frame.name != "__torch_function__", frames)
        return traceback.StackSummary.from_list(list(inside))

    tracer = torch.fx.proxy.TracerBase
    return mock.patch.object(tracer, "_filter_traceback_frames", from_forward, create=True)


def leaf_names(module: Any) -> set[str]:
    """Return the names of the submodules that have none of their own."""
    return {name for name, part in module.named_modules() if not part._modules}


def take_lines(graph: onnx.GraphProto, module: Any) -> dict[str, SourceLines]:
    """Return each layer's source lines, and remove the stacks, which hold local paths."""
    definitions = {name: getattr(part, _DEFINITION, ()) for name, part in module.named_modules()}
    leaves = leaf_names(module)
    lines = {}
    for node in all_nodes(graph):
        owner = module_of(node, node.name)
        lines[node.name] = recorded_lines(node) + (definitions[owner] if owner in leaves else ())
        scopes = scopes_of(node)
        del node.metadata_props[:]
        node.ClearField("doc_string")
        if scopes:
            node.metadata_props.add(key=SCOPES_KEY, value=repr(scopes))
    return {name: found for name, found in lines.items() if found}
