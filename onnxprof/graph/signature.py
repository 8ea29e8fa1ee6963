"""What a model shows to the code that uses it, which the runtime's converters do not all keep."""

from typing import Any

import onnx

from onnxprof.graph.graph import type_name

_FIELDS = ("doc_string", "domain", "model_version", "producer_name", "producer_version")


def signature_of(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of its inputs, outputs and metadata."""
    graph = model.graph
    outline = onnx.GraphProto(
        name=graph.name, doc_string=graph.doc_string, input=graph.input, output=graph.output
    )
    fields = {name: getattr(model, name) for name in _FIELDS}
    return onnx.ModelProto(graph=outline, metadata_props=model.metadata_props, **fields)


def difference(original: onnx.ModelProto, copy: onnx.ModelProto, dropped: set[str]) -> str:
    """Words for how the copy's signature differs, leaving out the `dropped` names. Else empty."""
    for kind in ("input", "output"):
        before, after = (
            [(v.name, v.type) for v in getattr(each.graph, kind) if v.name not in dropped]
            for each in (original, copy)
        )
        if before != after:
            names = [
                name
                for name, type_ in before + after
                if (name, type_) not in before or (name, type_) not in after
            ]
            return f"changes the {kind} {names[0]}" if names else f"reorders the {kind}s"
    before_props, after_props = (
        {p.key: p.value for p in m.metadata_props} for m in (original, copy)
    )
    same = all(getattr(original, name) == getattr(copy, name) for name in _FIELDS)
    return "" if same and before_props == after_props else "changes the metadata"


def missing_outputs(
    original: onnx.ModelProto, copy: onnx.ModelProto
) -> tuple[tuple[Any, ...], ...]:
    """The place, name, type and shape of each that the copy lacks, as a session gives them."""
    kept = {value.name for value in copy.graph.output}
    return tuple(
        (
            place,
            value.name,
            f"tensor({type_name(value.type.tensor_type.elem_type)})",
            [each.dim_value or each.dim_param or None for each in value.type.tensor_type.shape.dim],
        )
        for place, value in enumerate(original.graph.output)
        if value.name not in kept
    )


def with_signature(model: onnx.ModelProto, outside: onnx.ModelProto) -> onnx.ModelProto:
    for name in ("metadata_props", *_FIELDS):
        model.ClearField(name)
    del model.graph.input[:], model.graph.output[:]
    model.MergeFrom(outside)
    return model
