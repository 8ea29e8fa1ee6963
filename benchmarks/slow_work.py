"""Models and programs that the runtime's users have reported as slow, each with a known fix.

A case returns the slow model, the fixed model or a better feed, and the feed. A program takes a
folder for its model, and returns its slow version, its fixed version and the feed that they take.
"""

import tempfile

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

from tests.slow_models import FLOAT, Graph, convnet

CASES, PROGRAMS = {}, {}
f32 = np.float32


def case(build):
    CASES[build.__name__] = build
    return build


def program(build):
    PROGRAMS[build.__name__] = build
    return build


def both(build):
    """Makes a case of a builder that takes `fixed` and returns a model and its feed."""

    def pair():
        slow, feed = build(False)
        return slow, build(True)[0], feed

    pair.__name__, pair.__doc__ = build.__name__, build.__doc__
    return case(pair)


def info(name, kind=FLOAT, shape=None):
    return helper.make_tensor_value_info(name, kind, shape)


def dense(g, x, into, out):
    return g("Add", g("MatMul", x, g.normal(into, out, over=into)), g.normal(out, over=100))


def encoder(g, x, width, layers, bias=None, heads=4):
    norm = lambda x: g("LayerNormalization", x, np.ones(width, "f"), np.zeros(width, "f"))
    for _ in range(layers):
        q, k, v = (
            g(
                "Transpose",
                g("Reshape", dense(g, x, width, width), [0, 0, heads, width // heads]),
                perm=p,
            )
            for p in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = g("Mul", g("MatMul", q, k), f32((width // heads) ** -0.5))
        mixed = g("MatMul", g("Softmax", g("Add", scores, bias) if bias else scores), v)
        x = norm(
            g(
                "Add",
                x,
                dense(
                    g,
                    g("Reshape", g("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, width]),
                    width,
                    width,
                ),
            )
        )
        x = norm(g("Add", x, dense(g, g("Relu", dense(g, x, width, 4 * width)), 4 * width, width)))
    return x


def line_conv(g, x, weight, flat):
    """A 1-D convolution, or with `flat` the same as a 2-D one of height 1."""
    half, bias = weight.shape[-1] // 2, g.normal(len(weight), over=100)
    return g(
        "Conv",
        x,
        weight[:, :, None] if flat else weight,
        bias,
        pads=[0, half] * 2 if flat else [half] * 2,
    )


# ---- One operator has a slow kernel, and an equivalent graph has a fast one.


@both
def conv1d(fixed):
    """Time series. Conv over one axis misses the blocked layout. Give it a height of 1.
    (onnxruntime#3418, #16047)
    """
    g = Graph()
    x, into = g.input("series", g.normal(8, 32, 1000), ["batch", 32, "steps"]), 32
    x = g("Unsqueeze", x, [2]) if fixed else x
    for _ in range(5):
        x, into = g("Relu", line_conv(g, x, g.normal(64, into, 3, over=into * 1.5), fixed)), 64
    return g.model(g("ReduceMean", g("Squeeze", x, [2]) if fixed else x, axes=[2], keepdims=0), 2)


@both
def denormal_weights(fixed):
    """Detection. Training has left most weights of one layer denormal. Set them to zero."""
    model, feed = convnet()
    values = onnx.numpy_helper.to_array(weight := model.graph.initializer[4])
    values = np.where(abs(values) < 0.06, f32(0 if fixed else 1e-39), values)
    weight.CopyFrom(onnx.numpy_helper.from_array(values, weight.name))
    return model, feed


# ---- Many small steps do what one large step could.


@both
def neighbors_as_scan(fixed):
    """Tabular. Distances are taken in a Scan, one stored row at a time. One MatMul ranks them
    alike. (sklearn-onnx#412)
    """
    g = Graph()
    rows, stored, targets = g.input("rows", g.normal(16, 20)), g.normal(3000, 20), g.normal(3000)
    if fixed:
        far = g("Add", g("MatMul", rows, -2 * stored.T), (stored**2).sum(1))
    else:
        b = Graph("each/")
        same, one = (
            b("Identity", "asked"),
            b("ReduceSumSquare", b("Sub", "asked", "row"), axes=[1], keepdims=0),
        )
        body = helper.make_graph(
            b.nodes,
            "each",
            [info("asked", shape=[None, 20]), info("row", shape=[20])],
            [info(same, shape=[None, 20]), info(one, shape=[None])],
        )
        far = g(
            "Sqrt",
            g(
                "Transpose",
                g("Scan", rows, stored, body=body, num_scan_inputs=1, outputs=2)[1],
                perm=[1, 0],
            ),
        )
    nearest = g("TopK", far, [5], largest=0, outputs=2)[1]
    return g.model(g("ReduceMean", g("Gather", targets, nearest), axes=[1]), 2)


# ---- Work whose result is never used, or is the same in every call.


@case
def padded_tokens():
    """Text. 24 tokens are padded to 256, and the mask saves no work. Pad to the longest.
    (setfit#360)
    """
    g, real = Graph(), np.arange(256)[None] < 24
    ids = g.input("input_ids", g.rng.integers(1, 4000, (1, 256)) * real, ["batch", "sequence"])
    mask = g(
        "Cast", g.input("attention_mask", real.astype(np.int64), ["batch", "sequence"]), to=FLOAT
    )
    x = encoder(
        g,
        g("Gather", g.normal(4000, 192), ids),
        192,
        3,
        g("Unsqueeze", g("Mul", g("Sub", mask, f32(1)), f32(1e4)), [1, 2]),
    )
    pooled = g("ReduceSum", g("Mul", x, g("Unsqueeze", mask, [2])), [1], keepdims=0)
    model, feed = g.model(g("Div", pooled, g("ReduceSum", mask, [1])), 2)
    return model, {name: value[:, :24] for name, value in feed.items()}, feed


@both
def position_table(fixed):
    """Detection. With a free image size, the position table is resized in every call. Fix the size.
    (rf-detr#212)
    """
    g = Graph()
    image = g.input(
        "image", g.normal(1, 3, 224, 224), [1, 3, 224, 224] if fixed else [1, 3, "height", "width"]
    )
    x = g("Conv", image, g.normal(192, 3, 16, 16, over=768), strides=[16, 16])
    x = g("Add", x, g("Resize", g.normal(1, 192, 37, 37), "", "", g("Shape", x), mode="cubic"))
    return g.model(
        encoder(g, g("Transpose", g("Reshape", x, [1, 192, -1]), perm=[0, 2, 1]), 192, 3), 3
    )


# ---- People could not quantize it.


def statically_quantized(model, calls, **options):
    from onnxruntime import quantization as q

    class Reader(q.CalibrationDataReader):
        def get_next(self, calls=iter(calls)):
            return next(calls, None)

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, f"{folder}/float.onnx")
        q.quantize_static(
            f"{folder}/float.onnx",
            f"{folder}/int8.onnx",
            Reader(),
            activation_type=q.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,
            **options,
        )
        return onnx.load(f"{folder}/int8.onnx")


@case
def boxes_beside_scores():
    """Detection. One output holds pixels and probabilities, so int8 rounds every score to 0. Leave
    the head in float. (onnxruntime#14233)

    The error over the whole output hides this. Judge a faster model by `output[:, 4:]` alone.
    """
    g = Graph()
    x, into = g.input("images", g.rng.random((1, 3, 320, 320), "f")), 3
    for out, stride in ((32, 2), (64, 2), (64, 1), (128, 2), (128, 1)):
        x, into = g("Relu", g.conv(x, into, out, strides=[stride] * 2)), out
    boxes = g("Conv", x, g.normal(4, 128, 1, 1, over=128))
    scores = g("Conv", x, g.normal(20, 128, 1, 1, over=32), np.full(20, -3, "f"))
    first = len(g.nodes)
    grid = np.concatenate([np.indices((40, 40)).reshape(2, -1), np.full((2, 1600), 6)]).astype("f")
    boxes = g("Mul", g("Add", g("Reshape", boxes, [0, 4, -1]), grid), f32(8))
    model, feed = g.model(
        g("Concat", boxes, g("Sigmoid", g("Reshape", scores, [0, 20, -1])), axis=1), 3
    )
    calls = [{"images": g.rng.random((1, 3, 320, 320), "f")} for _ in range(4)]
    return (
        model,
        statically_quantized(
            model, calls, nodes_to_exclude=[node.name for node in g.nodes[first:]]
        ),
        feed,
    )


@both
def gru_stays_float(fixed):
    """Speech. No quantizer takes GRU. A Scan of int8 MatMuls does the same, to about 1%.
    (onnxruntime#9796)
    """
    g, size = Graph(), 512
    x = g.input("frames", g.normal(100, 1, size), ["steps", 1, size])
    w, r = (g.normal(3 * size, size, over=size) for _ in range(2))
    if not fixed:
        return g.model(
            g(
                "Squeeze",
                g("GRU", x, w[None], r[None], hidden_size=size, linear_before_reset=1),
                [1],
            ),
            3,
        )

    def int8_matmul(graph, x, weight):
        scale = np.abs(weight).max(1) / 63
        return graph(
            "DynamicQuantizeMatMul",
            x,
            np.round(weight.T / scale).astype(np.int8),
            scale,
            domain="com.microsoft",
        )

    b = Graph("step/")
    fresh, old = (
        b("Split", "fresh", axis=1, outputs=3),
        b("Split", int8_matmul(b, "h", r), axis=1, outputs=3),
    )
    keep, reset = (b("Sigmoid", b("Add", fresh[i], old[i])) for i in range(2))
    new = b("Tanh", b("Add", fresh[2], b("Mul", reset, old[2])))
    state = b("Add", new, b("Mul", keep, b("Sub", "h", new)))
    made = [info(name, shape=[1, size]) for name in (state, b("Identity", state))]
    body = helper.make_graph(
        b.nodes,
        "step",
        [info("h", shape=[1, size]), info("fresh", shape=[1, 3 * size])],
        made,
        b.weights,
    )
    return g.model(
        g(
            "Scan",
            np.zeros((1, size), "f"),
            int8_matmul(g, x, w),
            body=body,
            num_scan_inputs=1,
            outputs=2,
        )[1],
        3,
    )


# ---- Programs.


def session(path, **settings):
    options = ort.SessionOptions()
    for name, value in ({"intra_op_num_threads": 1, "log_severity_level": 3} | settings).items():
        setattr(options, name, value)
    return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def saved(folder, name, built):
    onnx.save(built[0], path := folder / f"{name}.onnx")
    return path, built[1]


def opened(path, step, **settings):
    """Opens the session at the first step, so that a program has only its own."""
    held = []

    def run(feed):
        if not held:
            held.append(session(path, **settings))
        return step(held[0], feed)

    return run


@program
def unread_output(folder):
    """The program asks for one output, and the runtime still computes the other. Cut it from the
    file. (onnxruntime#16483)
    """

    def build(cut):
        g = Graph()
        x = g(
            "Relu",
            g.conv(
                g(
                    "Relu",
                    g.conv(g.input("image", g.normal(1, 3, 128, 128)), 3, 32, strides=[2, 2]),
                ),
                32,
                64,
                strides=[2, 2],
            ),
        )
        g.nodes.append(helper.make_node("GlobalAveragePool", [x], ["embedding"], "pool"))
        if cut:
            return g.model("embedding", 4)
        x = g("Resize", x, "", f32([1, 1, 2, 2]))
        mask = g.conv(g("Relu", g.conv(g("Relu", g.conv(x, 64, 64)), 64, 64)), 64, 16)
        model, feed = g.model("embedding", 4)
        model.graph.output.append(info(mask, shape=[None] * 4))
        return model, feed

    (whole, feed), (cut, _) = (
        saved(folder, "two_heads", build(False)),
        saved(folder, "one_head", build(True)),
    )
    return (
        *(opened(path, lambda s, feed: s.run(["embedding"], feed)[0]) for path in (whole, cut)),
        feed,
    )


@program
def loop_over_boxes(folder):
    """A Python loop over 8,400 candidates takes longer than the detector. Filter with numpy.
    (ultralytics#3542)
    """
    g = Graph()
    x = g(
        "Relu",
        g.conv(
            g("Relu", g.conv(g.input("image", g.normal(1, 3, 336, 400)), 3, 32, strides=[2, 2])),
            32,
            64,
            strides=[2, 2],
        ),
    )
    path, feed = saved(
        folder, "detector", g.model(g("Reshape", g.conv(x, 64, 84, 1), [0, 84, -1]), 3)
    )

    def one_by_one(rows):
        return np.array([np.argmax(row[4:]) for row in rows if np.amax(row[4:]) > 6])

    def at_once(rows):
        return rows[rows[:, 4:].max(1) > 6, 4:].argmax(1)

    return (
        *(
            opened(path, lambda s, feed, pick=pick: pick(s.run(None, feed)[0][0].T))
            for pick in (one_by_one, at_once)
        ),
        feed,
    )


@program
def optimiser_off(folder):
    """The program turns off graph optimization, the arena and memory patterns. Leave them on."""
    path, feed = saved(folder, "normed_net", convnet(norm="inference"))
    off = dict(
        graph_optimization_level=ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
        enable_cpu_mem_arena=False,
        enable_mem_pattern=False,
    )
    return (
        *(opened(path, lambda s, feed: s.run(None, feed)[0], **settings) for settings in (off, {})),
        feed,
    )
