"""Compares and restores a model's inputs, outputs and metadata, which converters can change."""

from typing import Any

import onnx

from onnxprof.graph.graph import type_name

_FIELDS = ("doc_string", "domain", "model_version", "producer_name", "producer_version")


def signature_of(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a model that holds only a copy of this one's inputs, outputs and metadata."""
    graph = model.graph
    outline = onnx.GraphProto(
        name=graph.name, doc_string=graph.doc_string, input=graph.input, output=graph.output
    )
    fields = {name: getattr(model, name) for name in _FIELDS}
    return onnx.ModelProto(graph=outline, metadata_props=model.metadata_props, **fields)


def difference(original: onnx.ModelProto, copy: onnx.ModelProto, dropped: set[str]) -> str:
    """Describe how the copy's signature differs, as in "changes the input x", or return "".

    The signature is the inputs, outputs and metadata. Inputs and outputs in `dropped` are ignored.
    """
    for kind in ("input", "output"):
        before, after = (
            [(v.name, v.type) for v in getattr(model.graph, kind) if v.name not in dropped]
            for model in (original, copy)
        )
        if before != after:
            names = [pair[0] for pair in before + after if pair not in before or pair not in after]
            return f"changes the {kind} {names[0]}" if names else f"reorders the {kind}s"
    old, new = ({p.key: p.value for p in model.metadata_props} for model in (original, copy))
    same = all(getattr(original, name) == getattr(copy, name) for name in _FIELDS)
    return "" if same and old == new else "changes the metadata"


def missing_outputs(
    original: onnx.ModelProto, copy: onnx.ModelProto
) -> tuple[tuple[Any, ...], ...]:
    """Return the index, name, type and shape of each output that the copy lacks."""
    kept, missing = {value.name for value in copy.graph.output}, []
    for index, value in enumerate(original.graph.output):
        if value.name not in kept:
            tensor = value.type.tensor_type
            shape = [dim.dim_value or dim.dim_param or None for dim in tensor.shape.dim]
            missing.append((index, value.name, f"tensor({type_name(tensor.elem_type)})", shape))
    return tuple(missing)


def with_signature(model: onnx.ModelProto, saved: onnx.ModelProto) -> onnx.ModelProto:
    """Replace a model's inputs, outputs and metadata with `saved`, from `signature_of`."""
    for name in ("metadata_props", *_FIELDS):
        model.ClearField(name)
    del model.graph.input[:], model.graph.output[:]
    model.MergeFrom(saved)
    return model
