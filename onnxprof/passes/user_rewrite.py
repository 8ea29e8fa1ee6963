"""Makes a pass of the user's own function, which `--fix FILE.py:FUNCTION` names.

The pass's key is that text, so any process with the same working folder can find the function.
Making the pass reads no file. Only `apply` and `imported_files` run the user's code.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx

from onnxprof.errors import InputError, NothingToFix, choices
from onnxprof.graph.file import MAX_MODEL_BYTES, all_nodes, graphs, tensors
from onnxprof.graph.fingerprints import fingerprints
from onnxprof.graph.graph import Node, outer_reads
from onnxprof.graph.model import drop_inputs, without_weights
from onnxprof.graph.names import name_nodes, name_tensors, restore_names
from onnxprof.graph.signature import signature_of, with_signature
from onnxprof.inputs.sources.export_job import module_in_file
from onnxprof.inputs.user_code import forgetting, imported, users_code
from onnxprof.passes.base import Effect, Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.model_context import Match
from onnxprof.runtime.workers.process import tidy
from onnxprof.text import some

# With this after its key, the same function is held to --max-error or --max-drop instead.
LOSSY = " (lossy)"
CONTRACT = "It must take an onnx.ModelProto and return one"
# Whether this process is running a user's file.
IS_RUNNING = ContextVar("IS_RUNNING", default=False)


def location(key: str) -> tuple[Path, str] | None:
    """Return the file and the function that a key names, or None for a built-in fix."""
    found = module_in_file(key.removesuffix(LOSSY))
    return found and (found[0].expanduser() if found[0].parts[0] == "~" else found[0], found[1])


@functools.cache
def user_pass(key: str) -> Pass | None:
    """Return the pass for `FILE.py:FUNCTION`, or None if the key has another form."""
    if not location(key):
        return None
    effect = Effect.LOSSY if key.endswith(LOSSY) else Effect.EXACT
    summary = f"Apply your own rewrite{'' if effect.is_exact else ', within your limit on loss'}."
    apply = functools.partial(_apply, key)
    return Pass(key, lambda _: Match([], anyway=True), apply, effect, summary=summary)


@contextlib.contextmanager
def _loaded(key: str) -> Iterator[tuple[Callable[[Any], Any], list[ModuleType]]]:
    """Yield the user's function and their modules. Errors in the block are reported as theirs."""
    found = location(key)
    assert found
    (file, name), token = found, IS_RUNNING.set(True)
    try:
        with forgetting(file):
            code, modules = imported(file)
            if not callable(function := getattr(code, name, None)):
                defined = (k for k, v in vars(code).items() if inspect.isfunction(v))
                raise InputError(f"{file} has no function {name}. {choices(name, defined)}")
            try:
                inspect.signature(function).bind(None)
            except TypeError as error:
                raise InputError(
                    f"{name} in {file} cannot be called ({error}). {CONTRACT}."
                ) from None
            with users_code(file, name):
                yield function, modules
    finally:
        IS_RUNNING.reset(token)


def imported_files(key: str) -> list[str]:
    """Check that the function can be loaded, and return the user's files that this imports."""
    with _loaded(key) as (_, modules):
        return sorted(str(module.__file__) for module in modules)


def _apply(key: str, editor: Editor, _: list[Node]) -> None:
    model = editor.finished()
    before, signature = fingerprints(model), signature_of(model)
    weights = {tensor.name for tensor in model.graph.initializer}
    was_valid = not _why_invalid(model)
    restore_names(model.graph)
    with _loaded(key) as (function, _modules):
        result = function(model)
    if not isinstance(result, onnx.ModelProto):
        what = "None" if result is None else f"a {type(result).__module__}.{type(result).__name__}"
        raise InputError(f"it returned {what.replace('builtins.', '')}. {CONTRACT}.")
    _keep_signature(result, signature, weights)
    _make_names_unique(result)
    try:
        editor.open(result)
    except InputError as error:
        raise _invalid(str(error).partition(". ")[0]) from error
    _drop_stale_shapes(result := editor.finished())
    if missing := outer_reads(result.graph):
        raise _invalid(f"no node computes {some(missing)}")
    if was_valid and (reason := _why_invalid(result)):
        raise _invalid(reason)
    kept = set(fingerprints(result).values())
    if kept == set(before.values()):
        raise NothingToFix("it returned the model unchanged")
    excluded = editor.context.excluded
    if altered := [name for name in excluded if name in before and before[name] not in kept]:
        raise InputError(
            f"it changes {some(altered)}, which --only-layers or --skip-layers leaves out, or "
            "which no sample can check. Leave those layers as they are, or give --inputs that use "
            "them."
        )


def _invalid(reason: str) -> InputError:
    return InputError(f"it returned an invalid model: {reason.rstrip('.')}. Correct the rewrite.")


def _why_invalid(model: onnx.ModelProto) -> str:
    """Return what onnx.checker objects to. A model too large for it is checked later, as a file."""
    if sum(tensor.ByteSize() for tensor in tensors(model)) > MAX_MODEL_BYTES // 2:
        return ""
    try:
        onnx.checker.check_model(model)
    except (onnx.checker.ValidationError, RuntimeError) as error:
        return tidy(str(error))
    return ""


def _keep_signature(model: onnx.ModelProto, original: onnx.ModelProto, weights: set[str]) -> None:
    """Give a rewritten model the original's declarations and metadata, which tools often alter.

    `weights` names the original's initializers. Those that it listed as inputs may be gone.
    """
    stored = {tensor.name for tensor in model.graph.initializer}
    for kind, ignored in (("input", weights | stored), ("output", set())):
        old, new = (
            {value.name for value in getattr(proto.graph, kind)} - ignored
            for proto in (original, model)
        )
        if old != new:
            change = (
                f"lacks the {kind} {some(sorted(old - new))}"
                if old - new
                else f"has the new {kind} {some(sorted(new - old))}"
            )
            raise InputError(f"it returned a model that {change}. Keep the original's {kind}s.")
    drop_inputs(with_signature(model, original), weights - stored)


def _make_names_unique(model: onnx.ModelProto) -> None:
    """Name the new nodes, since the runtime refuses a file in which two have the same name."""
    shown = name_nodes(model.graph)
    for node in all_nodes(model.graph):
        node.name = shown.get(node.name, node.name)
    name_tensors(model.graph)


def _drop_stale_shapes(model: onnx.ModelProto) -> None:
    """Forget the shapes of intermediate tensors, if the rewrite has made any of them wrong."""
    try:
        onnx.shape_inference.infer_shapes(without_weights(model), strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        for scope in graphs(model.graph):
            del scope.value_info[:]
