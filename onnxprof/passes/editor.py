"""Replaces layers of a model that is in memory. It opens sessions, so use it in a child process."""

import copy
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
from onnx import helper, numpy_helper

from onnxprof.errors import InputError
from onnxprof.graph.builder import GraphBuilder, typed
from onnxprof.graph.file import all_nodes, bodies, graphs
from onnxprof.graph.graph import Node, read_graph, sort_nodes
from onnxprof.graph.model import drop_inputs, save_whole, without_weights
from onnxprof.graph.names import Namer
from onnxprof.graph.shapes import Type, shape_of, sure_types
from onnxprof.runtime.devices.providers import CPU
from onnxprof.runtime.workers.script.arrays import load_arrays

MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class PassContext:
    """What a pass may need to know besides the model."""

    folder: Path = Path()
    instruction_sets: list[str] = field(default_factory=list)
    # The `.npz` files of the inputs to calibrate on.
    samples: list[str] = field(default_factory=list)
    types: dict[str, Type] = field(default_factory=dict)
    excluded: list[str] = field(default_factory=list)
    int8_recipe: str = "auto"
    on_cpu: bool = True
    # The inputs that the user's calls set.
    fed: list[str] = field(default_factory=list)
    # A folder that all passes of one model on the same samples share.
    cache: str = ""
    # The `.npz` file of one usual call.
    call: str = ""
    # The inputs that are the same in every call, and the outputs that no call asks for.
    steady: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    shapes_vary: bool = False
    sure_types: dict[str, Type] = field(default_factory=dict)
    # The variant of the pass that was fastest on each layer.
    variants: dict[str, str] = field(default_factory=dict)


def open_session(
    model: onnx.ModelProto | Path,
    disabled: Sequence[str] = (),
    entries: Mapping[str, str] | None = None,
    level: str = "ENABLE_ALL",
    custom_ops: Sequence[str] = (),
    **settings: Any,
) -> Any:
    """Open an ONNX Runtime session on the CPU.

    `disabled` names graph optimizers to turn off, `entries` holds session config entries, and
    `settings` holds `SessionOptions` attributes.
    """
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_{level}")
    for name, value in ({"log_severity_level": 3} | settings).items():
        setattr(options, name, value)
    for key, text in (entries or {}).items():
        options.add_session_config_entry(key, text)
    for library in custom_ops:
        options.register_custom_ops_library(str(Path(library).absolute()))
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    return ort.InferenceSession(source, options, [CPU.full_name], disabled_optimizers=[*disabled])


class Editor(GraphBuilder):
    """A builder that changes an existing model: `add` some nodes, then `replace` a layer with them.

    `graph` describes the model before the pending edits. The model's tensor names must be unique,
    even across subgraphs.
    """

    def __init__(self, proto: onnx.ModelProto, context: PassContext) -> None:
        super().__init__()
        self.context = context
        self.open(proto)

    def open(self, proto: onnx.ModelProto) -> None:
        """Start editing this model, and forget any replacements that are pending."""
        if proto.ir_version < 4:
            drop_inputs(proto, {tensor.name for tensor in proto.graph.initializer})
        sort_nodes(proto.graph)
        self.proto, self.graph = proto, read_graph(proto)
        standard = (o.version for o in proto.opset_import if o.domain in ("", "ai.onnx"))
        self.opset = max(standard, default=self.opset)
        nodes = all_nodes(proto.graph)
        self.protos = {node.name: node for node in nodes}
        self._producers = {name: node for node in nodes for name in node.output}
        self._stored = {t.name: t for scope in graphs(proto.graph) for t in scope.initializer}
        inputs = {value.name for scope in graphs(proto.graph) for value in scope.input}
        self._names = Namer({*self._producers, *self._stored, *inputs, *self.protos}, "_")
        self.nodes, self.initializers = [], proto.graph.initializer
        self._replaced: dict[str, list[onnx.NodeProto]] = {}
        # A pass keeps here what several of its layers share.
        self.shared: dict[Any, Any] = {}

    def forget_unsure_sizes(self) -> None:
        """Clear the recorded sizes of dynamic axes, so the runtime cannot constant-fold them."""
        for value in self.proto.graph.value_info:
            sure = shape_of(self.context.sure_types, value.name)
            for dim, size in zip(value.type.tensor_type.shape.dim, sure or (), strict=False):
                if size < 0:
                    dim.ClearField("dim_value")

    def reopen(self) -> None:
        """Apply the replacements so far, infer the new tensors' types, and go on editing."""
        self.open(self.finished())
        self.context.sure_types.update(sure_types(without_weights(self.proto)))

    @property
    def results(self) -> set[str]:
        """Return the output names of the model and of its If, Loop and Scan subgraphs."""
        return {value.name for scope in graphs(self.proto.graph) for value in scope.output}

    def constant(self, value: Any, dtype: Any = None) -> str:
        name = super().constant(value, dtype)
        self._stored[name] = self.initializers[-1]
        return name

    def value(self, name: str) -> Any:
        """Evaluate a constant tensor. Raise `InputError` if a model input can override it."""
        if name in self.graph.replaceable:
            raise InputError(f"it would freeze {name}, which a caller can set through an input")
        return self.stored_value(name)

    def stored_value(self, name: str) -> Any:
        """Evaluate a constant tensor, even one that a model input can override."""
        if name in self._stored:
            return numpy_helper.to_array(self._stored[name])
        producers = ChainMap({x: node for node in self.nodes for x in node.output}, self._producers)
        producer = producers[name]
        if producer.op_type == "Constant" and producer.attribute[0].t.data_type:
            return numpy_helper.to_array(producer.attribute[0].t)
        nodes, stored, waiting = {}, {}, [name]
        while waiting:
            if (tensor := waiting.pop()) in self._stored:
                stored[tensor] = self._stored[tensor]
            elif tensor and (node := producers[tensor]).output[0] not in nodes:
                nodes[node.output[0]] = node
                waiting += node.input
        output = helper.make_empty_tensor_value_info(name)
        graph = helper.make_graph(list(nodes.values()), "", [], [output], list(stored.values()))
        return self._evaluate(graph, {}, level="DISABLE_ALL")[0]

    def _evaluate(self, graph: onnx.GraphProto, feed: Mapping[str, Any], **options: Any) -> Any:
        """Run a small graph in the model's opsets, and return its outputs."""
        ir_version, opsets = self.proto.ir_version, self.proto.opset_import
        model = onnx.ModelProto(graph=graph, ir_version=ir_version, opset_import=opsets)
        return open_session(model, intra_op_num_threads=1, **options).run(None, feed)

    def take(self, node: Node, result: str, output: str, main: str = "") -> list[onnx.NodeProto]:
        """Remove and return the nodes added so far, with their tensor `result` renamed `output`.

        Their names are derived from `node`'s. `main` lists operator types, such as "Conv MatMul":
        the first node of such a type gets exactly `node`'s name.
        """
        if not self.nodes or self.nodes[-1].output[0] != result:
            self.add("Identity", result)
        self.nodes[-1].output[0] = output
        if main_node := next((new for new in self.nodes if new.op_type in main.split()), None):
            main_node.name = node.name
        for new in self.nodes:
            new.metadata_props.extend(self.protos[node.name].metadata_props)
        return self.pop_nodes(node.name)

    def replace(self, node: Node, result: str, main: str = "", named: Node | None = None) -> None:
        """Replace the layer `node` with the nodes added so far, whose output is `result`.

        `main` lists operator types, such as "Conv MatMul". The first new node of such a type
        inherits the layer's name, or that of `named` if it is given.
        """
        self._replaced[node.name] = self.take(named or node, result, node.outputs[0], main)

    def replace_multi(self, node: Node, results: Sequence[str], main: str = "") -> None:
        """Replace a layer that has several outputs with the added nodes that compute `results`.

        An optional output that the layer leaves out is skipped.
        """
        pairs = [pair for pair in zip(results, node.outputs, strict=False) if pair[1]]
        for result, output in pairs[:-1]:
            self.add_multi("Identity", result, outputs=[output])
        self._replaced[node.name] = self.take(node, *pairs[-1], main)

    def absorb(self, node: Node, result: str) -> None:
        """Remove a layer, and give its output's name to `result`, which an added node computes."""
        outputs = next(new.output for new in self.nodes if result in new.output)
        outputs[list(outputs).index(result)] = node.outputs[0]
        self._replaced[node.name] = []

    def store(self, node: Node, value: Any) -> None:
        """Put a constant in a layer's place."""
        self.initializers.append(numpy_helper.from_array(value, node.outputs[0]))
        self._replaced[node.name] = []

    def session(self, outputs: list[str] | None = None, **options: Any) -> Any:
        """Open a session of the model as edited so far, with other `outputs` if they are given."""
        model = copy.deepcopy(self.proto)
        if outputs is not None:
            del model.graph.output[:]
            model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
            model.graph.node.extend(self.pop_nodes())
        self._rebuild(model)
        files = save_whole(model, self.context.folder / "trial.onnx")
        del model
        try:
            return open_session(files[-1], **options)
        finally:
            for file in files:
                file.unlink()

    def observe(self, names: Iterable[str], **options: Any) -> dict[str, Any]:
        """Run the model on sample inputs, and return the inputs and the named tensors, by name.

        Tensors inside a subgraph cannot be named. `options` are those of `open_session`.
        """
        feed = load_arrays(Path(self.context.call))
        if wanted := [name for name in dict.fromkeys(names) if name and name not in feed]:
            session = self.session(wanted, level="DISABLE_ALL", **options)
            inputs = {value.name for value in self.proto.graph.input}
            results = session.run(None, {name: x for name, x in feed.items() if name in inputs})
            return feed | dict(zip(wanted, results, strict=True))
        return feed

    def run(self, layers: Sequence[Node], values: Mapping[str, Any]) -> dict[str, Any]:
        """Run these layers alone and return their outputs. `values` must hold all their inputs."""
        made = [name for layer in layers for name in layer.outputs if name]
        read = {name for layer in layers for name in layer.inputs if name} - {*made}
        feed = {name: values[name] for name in read}
        inputs = [typed(name, x.dtype) for name, x in feed.items()]
        outputs = list(map(helper.make_empty_tensor_value_info, made))
        graph = helper.make_graph([self.protos[node.name] for node in layers], "", inputs, outputs)
        return dict(zip(made, self._evaluate(graph, feed) if made else [], strict=True))

    def finished(self) -> onnx.ModelProto:
        """Apply the replacements, and return the model."""
        self._rebuild(self.proto)
        return self.proto

    def _rebuild(self, proto: onnx.ModelProto) -> None:
        """Apply the pending replacements to `proto`, and remove unused nodes and constants."""
        used: set[str] = {value.name for value in proto.graph.input}

        def kept(scope: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
            for old in reversed(scope.node):
                for node in reversed(self._replaced.get(old.name, [old])):
                    if used.intersection(filter(None, node.output)):
                        used.update(node.input)
                        for _, body in bodies(node):
                            visit(body)
                        yield node

        def visit(scope: onnx.GraphProto) -> None:
            used.update(value.name for value in scope.output)
            nodes = list(kept(scope))[::-1]
            del scope.node[:]
            scope.node.extend(nodes)
            for values in (scope.initializer, scope.value_info):
                for index in reversed(range(len(values))):
                    if values[index].name not in used:
                        del values[index]

        visit(proto.graph)
        imported = {"", "ai.onnx", *(opset.domain for opset in proto.opset_import)}
        for domain in sorted({node.domain for node in all_nodes(proto.graph)} - imported):
            proto.opset_import.add(domain=domain, version=1)
