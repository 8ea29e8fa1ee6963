"""What a model shows to the code that uses it, which the runtime's converters do not all keep."""

import onnx

_FIELDS = ("doc_string", "domain", "model_version", "producer_name", "producer_version")


def exterior(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of its inputs, outputs and metadata."""
    graph = model.graph
    outline = onnx.GraphProto(
        name=graph.name, doc_string=graph.doc_string, input=graph.input, output=graph.output
    )
    fields = {name: getattr(model, name) for name in _FIELDS}
    return onnx.ModelProto(graph=outline, metadata_props=model.metadata_props, **fields)


def with_exterior(model: onnx.ModelProto, outside: onnx.ModelProto) -> onnx.ModelProto:
    for name in ("metadata_props", *_FIELDS):
        model.ClearField(name)
    del model.graph.input[:], model.graph.output[:]
    model.MergeFrom(outside)
    return model
