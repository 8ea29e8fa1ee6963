"""Small models that are slow in ways that the runtime's users have reported, most with a fix."""

import numpy as np
from onnx import helper, numpy_helper

FLOAT, INT64 = 1, 7
CASES = {}


def case(build):
    CASES[build.__name__] = build
    return build


class Graph:
    """`g("Add", x, array)` appends a node and returns its output's name."""

    def __init__(self, prefix="", seed=0):
        self.nodes, self.weights, self.inputs, self.feed = [], [], [], {}
        self.prefix, self.rng = prefix, np.random.default_rng(seed)

    def normal(self, *shape, over=1):
        return (self.rng.standard_normal(shape) / over**0.5).astype("f")

    def input(self, name, value, shape=None):
        self.feed[name] = value
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        self.inputs.append(
            helper.make_tensor_value_info(name, kind, shape or ["batch", *value.shape[1:]])
        )
        return name

    def weight(self, value):
        self.weights.append(
            numpy_helper.from_array(np.asarray(value), f"{self.prefix}w{len(self.weights)}")
        )
        return self.weights[-1].name

    def __call__(self, op, *inputs, outputs=1, **attributes):
        name = f"{self.prefix}{op.lower()}{len(self.nodes)}"
        made = [f"{name}.{i}" for i in range(outputs)]
        self.nodes.append(
            helper.make_node(
                op,
                [i if isinstance(i, str) else self.weight(i) for i in inputs],
                made,
                name,
                **attributes,
            )
        )
        return made if outputs > 1 else made[0]

    def conv(self, x, into, out, size=3, **attributes):
        return self(
            "Conv",
            x,
            self.normal(out, into, size, size, over=into * size * size / 2),
            self.normal(out, over=100),
            pads=[size // 2] * 4,
            **attributes,
        )

    def model(self, output, rank, kind=FLOAT):
        info = (
            output if rank is None else helper.make_tensor_value_info(output, kind, [None] * rank)
        )
        opsets = [
            helper.make_opsetid(*pair)
            for pair in (("", 17), ("com.microsoft", 1), ("ai.onnx.ml", 3))
        ]
        graph = helper.make_graph(self.nodes, "case", self.inputs, [info], self.weights)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10), self.feed


def convnet(width=64, norm=None):
    g = Graph()
    x, into = g.input("image", g.normal(1, 3, 56, 56)), 3
    for _ in range(4):
        x, into = g.conv(x, into, width), width
        if norm:
            statistics = [
                np.ones(width, "f"),
                g.normal(width, over=100),
                g.normal(width, over=100),
                np.ones(width, "f"),
            ]
            x = (
                g("BatchNormalization", x, *statistics)
                if norm == "inference"
                else g("BatchNormalization", x, *statistics, outputs=3, training_mode=1)[0]
            )
        x = g("Relu", x)
    return g.model(g("GlobalAveragePool", x), 4)


# ---- A fix exists that keeps the outputs, to rounding.


@case
def weights_as_inputs(fixed):
    """Weights that are also graph inputs block folding and the blocked layout.

    Take them off the inputs.
    """
    model, feed = convnet(norm="inference")
    if not fixed:
        model.graph.input.extend(
            helper.make_tensor_value_info(w.name, w.data_type, w.dims)
            for w in model.graph.initializer
        )
    return model, feed


@case
def einsum(fixed):
    """Einsum transposes and repacks its weights on every call.

    These equations are plain MatMuls.
    """
    g = Graph()
    x = g.input("x", g.normal(1, 16, 512))
    for _ in range(6):
        w = g.normal(512, 512, over=512)
        x = g("Tanh", g("MatMul", x, w.T) if fixed else g("Einsum", x, w, equation="bsi,oi->bso"))
    return g.model(x, 3)


@case
def weights_dequantised(fixed):
    """Weights stored as int8 are turned back into floats on every call. Fold them once."""
    g = Graph()
    x = g.input("image", g.normal(1, 256, 7, 7))
    for _ in range(4):
        stored, scale = g.rng.integers(-127, 128, (256, 256, 3, 3), dtype=np.int8), np.float32(4e-4)
        x = g(
            "Relu",
            g(
                "Conv",
                x,
                stored * scale if fixed else g("DequantizeLinear", stored, scale),
                pads=[1] * 4,
            ),
        )
    return g.model(x, 4)


@case
def stft(fixed):
    """STFT with a length that is no power of two is slow. A strided Conv computes the same."""
    g = Graph()
    audio, window = g.input("audio", g.normal(1, 48000)), np.hanning(400).astype("f")
    if fixed:
        basis = np.exp(-2j * np.pi * np.outer(np.arange(201), np.arange(400)) / 400) * window
        bank = np.stack([basis.real, basis.imag], 1).reshape(402, 1, 400).astype("f")
        frames = g(
            "Transpose", g("Conv", g("Unsqueeze", audio, [1]), bank, strides=[160]), perm=[0, 2, 1]
        )
        spectrum = g("Reshape", frames, [0, 0, 201, 2])
    else:
        spectrum = g("STFT", g("Unsqueeze", audio, [2]), np.int64(160), window, np.int64(400))
    return g.model(g("ReduceSumSquare", spectrum, axes=[3], keepdims=0), 3)


@case
def pruned_channels(fixed):
    """57 channels miss the blocked layout. Padding with zeros to 64 is more work and less time."""
    g = Graph()
    x = g.input("image", g.normal(1, 32, 56, 56))

    def padded(w, *axes):
        return np.pad(w, [(0, 7 * (fixed and i in axes)) for i in range(4)])

    for _ in range(4):
        x = g("Relu", g("Conv", x, padded(g.normal(57, 32, 1, 1, over=16), 0)))
        x = g(
            "Relu",
            g(
                "Conv",
                x,
                padded(g.normal(57, 1, 3, 3, over=4.5), 0),
                group=64 if fixed else 57,
                pads=[1] * 4,
            ),
        )
        x = g("Conv", x, padded(g.normal(32, 57, 1, 1, over=57), 1))
    return g.model(x, 4)


# ---- A fix exists that changes the outputs a little: it needs an error limit.


@case
def signed_activations(fixed):
    """With signed activations, pairs that feed two nodes stay in float on x86.

    Make them unsigned.
    """
    g, zero = Graph(), np.uint8(128) if fixed else np.int8(0)
    rounded = lambda x: g(
        "DequantizeLinear", g("QuantizeLinear", x, np.float32(0.05), zero), np.float32(0.05), zero
    )
    x = rounded(g.input("image", g.normal(1, 64, 56, 56)))
    for _ in range(4):
        w = g(
            "DequantizeLinear",
            g.rng.integers(-63, 64, (64, 64, 3, 3), dtype=np.int8),
            np.float32(4e-4),
            np.int8(0),
        )
        x = rounded(g("Add", x, rounded(g("Conv", x, w, pads=[1] * 4))))
    return g.model(x, 4)


@case
def int4_accuracy_level(fixed):
    """MatMulNBits without accuracy_level=4 computes in float."""
    g = Graph()
    x = g.input("x", g.normal(1, 1, 1024))
    for _ in range(8):
        packed = (
            g.rng.integers(1, 16, (1024, 32, 16)) * 16 + g.rng.integers(1, 16, (1024, 32, 16))
        ).astype(np.uint8)
        x = g(
            "MatMulNBits",
            x,
            packed,
            np.full(1024 * 32, 0.007, "f"),
            domain="com.microsoft",
            K=1024,
            N=1024,
            bits=4,
            block_size=32,
            accuracy_level=4 if fixed else 0,
        )
    return g.model(x, 3)


# ---- The fix changes what the model returns, or needs a new export, so it is only named.


@case
def zipmap(fixed):
    """ZipMap builds a dict for each row, mostly outside any kernel. Return the tensor."""
    g = Graph()
    scores = g("Softmax", g("MatMul", g.input("rows", g.normal(2000, 32)), g.normal(32, 50)))
    if fixed:
        return g.model(scores, 2)
    maps = g("ZipMap", scores, domain="ai.onnx.ml", classlabels_int64s=list(range(50)))
    kind = helper.make_sequence_type_proto(
        helper.make_map_type_proto(INT64, helper.make_tensor_type_proto(FLOAT, []))
    )
    return g.model(helper.make_value_info(maps, kind), None)


@case
def training_mode(fixed):
    """Exported without eval(): BatchNormalization is in training mode."""
    return convnet(norm="inference" if fixed else "training")


@case
def all_logits(fixed):
    """The head scores every position of the prompt, and generation reads only the last."""
    g = Graph()
    x = g(
        "Gather",
        g.normal(16000, 256),
        g.input("input_ids", g.rng.integers(0, 16000, (1, 128)), ["batch", "sequence"]),
    )
    for _ in range(4):
        x = g("Tanh", g("MatMul", x, g.normal(256, 256, over=256)))
    x = g("Slice", x, [-1], [2**62], [1]) if fixed else x
    g.nodes.append(
        helper.make_node("MatMul", [x, g.weight(g.normal(256, 16000))], ["logits"], "lm_head")
    )
    return g.model("logits", 3)


@case
def lstm_as_loop(fixed):
    """An LSTM exported as a Loop of small nodes. The LSTM operator does the same."""
    g, size, steps = Graph(), 32, 200
    x = g.input("x", g.normal(steps, 1, size), ["steps", 1, size])
    w, r, zero = (
        g.normal(4 * size, size, over=size),
        g.normal(4 * size, size, over=size),
        np.zeros((1, size), "f"),
    )
    if fixed:
        return g.model(
            g("Squeeze", g("LSTM", x, w[None], r[None], hidden_size=size, outputs=2)[1], [0]), 2
        )
    b = Graph("step/")
    gates = b("Add", b("MatMul", b("Gather", x, "t"), w.T), b("MatMul", "h", r.T))
    i, o, f, new = b("Split", gates, axis=1, outputs=4)
    cell = b("Add", b("Mul", b("Sigmoid", f), "c"), b("Mul", b("Sigmoid", i), b("Tanh", new)))
    state = lambda *names: [helper.make_tensor_value_info(n, FLOAT, [1, size]) for n in names]
    scalar = lambda name, kind: helper.make_tensor_value_info(name, kind, [])
    hidden, more = b("Mul", b("Sigmoid", o), b("Tanh", cell)), b("Identity", "go")
    body = helper.make_graph(
        b.nodes,
        "step",
        [scalar("t", INT64), scalar("go", 9), *state("h", "c")],
        [scalar(more, 9), *state(hidden, cell)],
        b.weights,
    )
    return g.model(
        g(
            "Loop",
            g("Gather", g("Shape", x), np.int64(0)),
            np.True_,
            zero,
            zero,
            body=body,
            outputs=2,
        )[0],
        2,
    )


# ---- No second model: the profile itself must get this right.


@case
def big_activations():
    """Under 1 MB of weights needs about 1 GB to run.

    Name the tensors that are alive at the peak.
    """
    g = Graph()
    skip = g("Relu", g.conv(g.input("image", g.normal(1, 3, 1024, 1024)), 3, 48, 1))
    x = g("Relu", g.conv(skip, 48, 48, 1))
    return g.model(g.conv(g("Concat", skip, x, axis=1), 96, 3, 1), 4)


def written(name, folder, fixed=False):
    """Save the named model and its inputs, and return their paths."""
    build = CASES[name]
    model, feed = build(fixed) if build.__code__.co_argcount else build()
    (path := folder / f"{name}{'-fixed' * fixed}.onnx").write_bytes(model.SerializeToString())
    np.savez(folder / f"{name}.npz", **feed)
    return path, folder / f"{name}.npz"
