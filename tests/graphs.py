"""Tiny models, built in code."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

HOSTILE_NAMES = ["</script><b>", "=1+1", "$x^$", "[red]", 'a"b\\c']
FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL


class Net:
    """A builder of tiny test models, in which adding a node returns its output's name."""

    def __init__(self, prefix=""):
        self.nodes, self.inputs, self.weights = [], [], []
        self._prefix = prefix
        self._random = np.random.default_rng(0)

    def input(self, name, shape, kind=FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def constant(self, value, dtype=np.int64):
        name = f"{self._prefix}w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def weight(self, *shape, fan_in=1):
        return self.constant(self._random.standard_normal(shape) / fan_in**0.5, np.float32)

    def add(self, op, *inputs, name=None, **attributes):
        stem = f"{self._prefix}{op.lower()}{len(self.nodes)}"
        output = f"{stem}_out"
        name = stem if name is None else name
        self.nodes.append(helper.make_node(op, inputs, [output], name, **attributes))
        return output

    def conv(self, x, inputs, outputs, name=None, size=3, **attributes):
        weight = self.weight(outputs, inputs, size, size, fan_in=inputs * size * size)
        return self.add("Conv", x, weight, name=name, pads=[size // 2] * 4, **attributes)

    def norm(self, x, channels, name=None):
        variance = self.constant(np.full(channels, 1.5), np.float32)
        return self.add(
            "BatchNormalization", x, *(self.weight(channels) for _ in range(3)), variance, name=name
        )

    def dense(self, x, inputs, outputs, name=None):
        return self.add("MatMul", x, self.weight(inputs, outputs, fan_in=inputs), name=name)

    def graph(self, *outputs, kinds=()):
        kinds = [*kinds, *[FLOAT] * len(outputs)]
        results = [helper.make_tensor_value_info(n, k, None) for n, k in zip(outputs, kinds)]  # noqa: B905
        return helper.make_graph(self.nodes, "net", self.inputs, results, self.weights)

    def model(self, *outputs, opset=17, kinds=()):
        graph = self.graph(*outputs or self.nodes[-1].output, kinds=kinds)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8
        )


def save(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def cnn(batch="batch", size=16, channels=16):
    """Return a network of a stem, a residual block and a classifier."""
    net = Net()
    x = net.conv(net.input("x", [batch, 3, size, size]), 3, channels, "stem.conv")
    x = net.add("Relu", net.norm(x, channels, "stem.bn"), name="stem.relu")
    y = net.norm(net.conv(x, channels, channels, "block.conv1"), channels, "block.bn1")
    y = net.conv(net.add("Relu", y, name="block.relu1"), channels, channels, "block.conv2")
    y = net.add("Add", net.norm(y, channels, "block.bn2"), x, name="block.add")
    y = net.add("GlobalAveragePool", net.add("Relu", y, name="block.relu2"), name="pool")
    shape = net.constant([batch if isinstance(batch, int) else -1, channels])
    y = net.add("Reshape", y, shape, name="flatten")
    net.add("Gemm", y, net.weight(channels, 10), net.weight(10), name="fc")
    return net.model()


def mlp(names=("first", "second"), width=64, rows="batch"):
    net = Net()
    x = net.input("x", [rows, width])
    for name in names:
        x = net.add("Sin", net.dense(x, width, width, name))
    return net.model()


def encoder(width=32):
    """Return an embedding, attention and a feed-forward layer, as PyTorch writes them."""
    net = Net()
    ids = net.input("input_ids", ["batch", "sequence"], INT64)
    mask = net.add("Cast", net.input("attention_mask", ["batch", "sequence"], INT64), to=FLOAT)
    x = net.add("Gather", net.weight(50, width), ids, name="embed")

    def scalar(value):
        return net.constant(value, np.float32)

    q, k, v = (net.dense(x, width, width, f"attention.{name}") for name in "qkv")
    scores = net.add("MatMul", q, net.add("Transpose", k, perm=[0, 2, 1]), name="attention.scores")
    scores = net.add("Add", scores, net.add("Unsqueeze", mask, net.constant([1])))
    x = net.add("Add", x, net.add("MatMul", net.add("Softmax", scores), v, name="attention.mix"))
    centered = net.add("Sub", x, net.add("ReduceMean", x, axes=[-1], name="norm.mean"))
    variance = net.add("ReduceMean", net.add("Pow", centered, scalar(2)), axes=[-1])
    x = net.add("Div", centered, net.add("Sqrt", net.add("Add", variance, scalar(1e-5))))
    x = net.add("Add", net.add("Mul", x, net.weight(width)), net.weight(width), name="norm.shift")
    x = net.add("Add", net.dense(x, width, 2 * width, "ff.up"), net.weight(2 * width))
    gate = net.add("Erf", net.add("Div", x, scalar(2**0.5)), name="ff.erf")
    x = net.add("Mul", net.add("Mul", x, net.add("Add", gate, scalar(1))), scalar(0.5))
    net.dense(x, 2 * width, width, "ff.down")
    return net.model()


def decoder(width=8):
    """Return a model that attends to its new tokens and to a cache."""
    net = Net()
    ids = net.input("input_ids", ["batch", "sequence_length"], INT64)
    past = net.input("past_key_values.0.key", ["batch", "past_sequence_length", width])
    mask = net.input("attention_mask", ["batch", "past_sequence_length + 1"], INT64)
    x = net.add("Gather", net.weight(30, width), ids)
    keys = net.add("Concat", past, x, axis=1)
    scores = net.add("MatMul", x, net.add("Transpose", keys, perm=[0, 2, 1]), name="scores")
    bias = net.add("Unsqueeze", net.add("Cast", mask, to=FLOAT), net.constant([1]))
    return net.model(net.add("Add", scores, bias), keys)


def looping(turns=5, width=64):
    body = Net("body_")
    body.input("turn", [], INT64)
    going = body.add("Identity", body.input("going", [], BOOL))
    result = body.add("Sin", body.dense(body.input("state", [4, width]), width, width, "step"))
    net = Net()
    start = net.constant(turns), net.constant(True, bool), net.input("x", [4, width])
    net.add("Loop", *start, name="repeat", body=body.graph(going, result, kinds=[BOOL]))
    return net.model()


def branching():
    net, wide, narrow = Net(), Net("wide_"), Net("narrow_")
    x = net.input("x", ["batch", 8])
    test = net.add("Equal", net.input("sr", [], INT64), net.constant(16000))
    branches = {
        "then_branch": wide.graph(wide.dense(x, 8, 8, "wide")),
        "else_branch": narrow.graph(narrow.dense(x, 8, 8, "narrow")),
    }
    net.add("If", test, name="choose", **branches)
    return net.model()


def chain(count, op="Sin", shape=(4,)):
    net = Net()
    x = net.input("x", list(shape))
    for _ in range(count):
        x = net.add(op, x)
    return net.model()


def greedy_for_memory():
    """Return a model that asks for terabytes at any batch above 1."""
    net = Net()
    x = net.input("x", ["batch", 4])
    extra = net.add("Sub", net.add("Shape", x, end=1), net.constant([1]))
    size = net.add("Mul", net.add("Div", extra, net.constant([4])), net.constant([1 << 42]))
    net.add("Add", x, net.add("ReduceSum", net.add("ConstantOfShape", size)))
    return net.model()
