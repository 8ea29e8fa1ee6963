"""Models that users reported as slow on the CPU, rebuilt here, each with a fix."""

import numpy as np
from onnx import helper
from slow_work import both, dense, info

from tests.slow_models import FLOAT, INT64, Graph

f32 = np.float32


@both
def face_landmarks(fixed):
    """Nearest Resize by sizes, in the default coordinate mode, misses the fast path. Use constant
    scales with asymmetric and floor. (onnxruntime#3297)
    """
    g = Graph()
    x = g.input("features", g.normal(4, 32, 14, 14))
    for size in (28, 56, 112):
        x = g("Relu", g.conv(x, 32, 32, 1))
        if fixed:
            x = g(
                "Resize",
                x,
                "",
                f32([1, 1, 2, 2]),
                nearest_mode="floor",
                coordinate_transformation_mode="asymmetric",
            )
        else:
            x = g("Resize", x, "", "", g("Concat", g("Shape", x, end=2), [size, size], axis=0))
    return g.model(g.conv(x, 32, 16, 1), 4)


@both
def scene_labels(fixed):
    """TopK over the channel axis reads with a long stride. Put the channels last for it.
    (onnxruntime#1830)
    """
    g = Graph()
    x = g.conv(g.input("image", g.normal(1, 3, 128, 128)), 3, 192, 1)
    if fixed:
        best = g("TopK", g("Transpose", x, perm=[0, 2, 3, 1]), [3], axis=3, outputs=2)[0]
        return g.model(g("Transpose", best, perm=[0, 3, 1, 2]), 4)
    return g.model(g("TopK", x, [3], axis=1, outputs=2)[0], 4)


@both
def voice_synthesis(fixed):
    """Dynamic quantization turned each Conv into a slower ConvInteger. Go back to float, which is
    lossy in that it drops the rounding of activations, a few percent. (onnxruntime#12854)
    """
    g = Graph()
    x = g.input("mel", g.normal(1, 64, 20, 200))
    for group, size in [(64, 3), (1, 1)] * 3:
        w = g.rng.integers(-63, 64, (64, 64 // group, size, size))
        step, attributes = f32(w[0].size ** -0.5 / 26), dict(group=group, pads=[size // 2] * 4)
        if fixed:
            x = g("Conv", x, w.astype("f") * step, **attributes)
        else:
            small, scale, zero = g("DynamicQuantizeLinear", x, outputs=3)
            x = g("ConvInteger", small, np.uint8(w + 128), zero, np.uint8(128), **attributes)
            x = g("Mul", g("Cast", x, to=FLOAT), g("Mul", scale, step))
        x = g("LeakyRelu", x, alpha=0.1)
    return g.model(x, 4)


@both
def photo_tags(fixed):
    """LRN raises every number to a power, slowly. A banded 1x1 Conv and two square roots give the
    same. (onnxruntime#26293)
    """
    g = Graph()
    x, into = g.input("image", g.normal(1, 3, 160, 160)), 3
    band = np.abs(np.subtract.outer(np.arange(64), np.arange(64))) <= 2
    for _ in range(2):
        x, into = g("Relu", g.conv(x, into, 64, strides=[2, 2])), 64
        if fixed:
            sums = g("Conv", g("Mul", x, x), f32(band * 0.002)[..., None, None], np.ones(64, "f"))
            root = g("Sqrt", sums)
            x = g("Div", x, g("Mul", root, g("Sqrt", root)))
        else:
            x = g("LRN", x, size=5, alpha=0.01, beta=0.75, bias=1.0)
    return g.model(g("GlobalAveragePool", x), 4)


@both
def mobile_classifier(fixed):
    """An assignment to a full slice became a ScatterND between Transposes, which overwrites all
    of its input. Use the new values directly. (onnxscript#1925)
    """
    g = Graph()
    x = g("Relu", g.conv(g.input("image", g.normal(2, 3, 112, 112), [2, 3, 112, 112]), 3, 32))
    for _ in range(3):
        new = g("Add", x, g("Relu", g.conv(x, 32, 32, 1)))
        if not fixed:
            old, new = (g("Transpose", v, perm=[3, 1, 2, 0]) for v in (x, new))
            new = g("ScatterND", old, np.arange(112)[:, None], new)
            new = g("Transpose", new, perm=[3, 1, 2, 0])
        x = new
    return g.model(g("GlobalAveragePool", x), 4)


@both
def market_signals(fixed):
    """MaxPool reads the whole of a large window at every position. Pool the rows and then the
    columns. (onnxruntime#3548)
    """
    g = Graph()
    x = g("Relu", g.conv(g.input("order_book", g.normal(1, 4, 64, 256)), 4, 32))
    for high, wide in [(1, 21), (21, 1)] if fixed else [(21, 21)]:
        x = g("MaxPool", x, kernel_shape=[high, wide], pads=[high // 2, wide // 2] * 2)
    return g.model(g.conv(x, 32, 8, 1), 4)


@both
def point_cloud(fixed):
    """GatherElements copies rows number by number, through an expanded index. Gather copies them
    whole. (onnxruntime#11195)
    """
    g = Graph()
    x = g("Relu", dense(g, g.input("points", g.normal(2048, 3), ["points", 3]), 3, 64))
    near = g.input("neighbors", g.rng.integers(0, 2048, (8, 2048)), [8, "points"])
    for _ in range(2):
        if fixed:
            rows = g("Gather", x, near)
        else:
            index = g("Expand", g("Reshape", near, [-1, 1]), [1, 64])
            rows = g("Reshape", g("GatherElements", x, index), [8, -1, 64])
        x = g("Relu", dense(g, g("ReduceMean", rows, axes=[0], keepdims=0), 64, 64))
    return g.model(x, 2)


@both
def event_stream(fixed):
    """A Loop appends to a sequence, which is copied at every step. Collect the rows as the Loop's
    scan output. (onnxruntime#20696)
    """
    g, b = Graph(), Graph("step/")
    x = dense(g, g.input("events", g.normal(1200, 16), ["steps", 16]), 16, 16)
    state = b("Tanh", b("Add", b("Gather", x, "i"), b("Mul", "state", f32(0.5))))
    taken = [info("i", INT64, []), info("go", 9, []), info("state", shape=[16])]
    made = [info(b("Identity", "go"), 9, []), info(state, shape=[16])]
    starts = [g("Gather", g("Shape", x), np.int64(0)), np.True_, np.zeros(16, "f")]
    if fixed:
        made.append(info(b("Identity", state), shape=[16]))
    else:
        listed = lambda name: helper.make_tensor_sequence_value_info(name, FLOAT, [16])
        taken.append(listed("rows"))
        made.append(listed(b("SequenceInsert", "rows", state)))
        starts.append(g("SequenceEmpty"))
    body = helper.make_graph(b.nodes, "step", taken, made, b.weights)
    rows = g("Loop", *starts, body=body, outputs=2)[1]
    return g.model(rows if fixed else g("ConcatFromSequence", rows, axis=0, new_axis=1), 2)


@both
def board_game(fixed):
    """Mish is written with Softplus, whose kernel is slow. One Sigmoid and some arithmetic give
    the same. (lc0#1841)
    """
    g = Graph()
    x = g.input("boards", g.normal(32, 32, 8, 8))
    for _ in range(6):
        x = g.conv(x, 32, 32)
        if fixed:
            rest = g("Sigmoid", g("Neg", x))
            rest = g("Mul", rest, rest)
            x = g("Mul", x, g("Div", g("Sub", f32(1), rest), g("Add", f32(1), rest)))
        else:
            x = g("Mul", x, g("Tanh", g("Softplus", x)))
    return g.model(x, 4)


@both
def basket_counts(fixed):
    """MatMul has no fast kernel for int64. The sums are small, so float gives them exactly.
    (onnxruntime#27153)
    """
    g = Graph()
    counts = g.input("counts", g.rng.integers(0, 5, (256, 512)))
    member = g.rng.integers(0, 2, (512, 128))
    if fixed:
        totals = g("MatMul", g("Cast", counts, to=FLOAT), member.astype("f"))
    else:
        totals = g("Cast", g("MatMul", counts, member), to=FLOAT)
    return g.model(dense(g, g("Log", g("Add", totals, f32(1))), 128, 16), 2)


@both
def house_prices(fixed):
    """SVMRegressor takes its RBF kernel pair by pair. One MatMul gives all the distances.
    (onnxruntime#5898)
    """
    g, gamma = Graph(), f32(0.02)
    rows, support, dual = g.input("rows", g.normal(200, 48)), g.normal(1500, 48), g.normal(1500, 1)
    if not fixed:
        return g.model(
            g(
                "SVMRegressor",
                rows,
                domain="ai.onnx.ml",
                kernel_type="RBF",
                n_supports=1500,
                kernel_params=[float(gamma), 0.0, 3.0],
                support_vectors=support.ravel().tolist(),
                coefficients=dual.ravel().tolist(),
                rho=[0.0],
            ),
            2,
        )
    near = g("Gemm", rows, 2 * gamma * support.T, -gamma * (support**2).sum(1))
    near = g("Sub", near, g("Mul", g("ReduceSumSquare", rows, axes=[1]), gamma))
    return g.model(g("MatMul", g("Exp", near), dual), 2)


@both
def text_tagger(fixed):
    """An embedding is looked up as OneHot times the table. Gather the rows.
    (tensorflow-onnx#730)
    """
    g = Graph()
    ids = g.input("input_ids", g.rng.integers(0, 4000, (1, 256)), ["batch", "sequence"])
    table = g.normal(4000, 128)
    if fixed:
        x = g("Gather", table, ids)
    else:
        x = g("MatMul", g("OneHot", ids, np.int64(4000), f32([0, 1])), table)
    for _ in range(2):
        x = g("Add", x, dense(g, g("Relu", dense(g, x, 128, 512)), 512, 128))
    return g.model(dense(g, x, 128, 9), 3)


@both
def molecule_graph(fixed):
    """ScatterElements sums messages number by number, through an expanded index. ScatterND adds
    whole rows, but gets them wrong on more than one thread. (onnxruntime#28584)
    """
    g = Graph()
    x = g.input("atoms", g.normal(2000, 80), ["atoms", 80])
    start, end = (g.input(n, g.rng.integers(0, 2000, 12000), ["bonds"]) for n in ("start", "end"))
    end = g("Unsqueeze", end, [1])
    for _ in range(2):
        sent = g("Gather", g("Relu", dense(g, x, 80, 80)), start)
        if fixed:
            x = g("ScatterND", x, end, sent, reduction="add")
        else:
            x = g("ScatterElements", x, g("Expand", end, g("Shape", sent)), sent, reduction="add")
    return g.model(x, 2)


@both
def phoneme_frames(fixed):
    """repeat_interleave was exported as a Split, an Expand for each column and a Concat. One
    Gather of repeated columns does it. (pytorch#100438)
    """
    g = Graph()
    x = g.input("phonemes", g.normal(1, 800, 128), [1, 800, 128])
    for _ in range(3):
        gain = g("Sigmoid", dense(g, x, 128, 64))
        if fixed:
            gain = g("Gather", gain, np.arange(64).repeat(2), axis=2)
        else:
            columns = g("Split", gain, axis=2, outputs=64)
            gain = g("Concat", *(g("Expand", one, [1, 800, 2]) for one in columns), axis=2)
        x = g("Mul", x, gain)
    return g.model(x, 3)


@both
def street_objects(fixed):
    """NonMaxSuppression gets no score threshold, and weak boxes are dropped only after it. Give
    it the threshold. (mmcv#952)
    """
    g, least = Graph(), f32([0.3])
    x = g.input("features", g.normal(1, 64, 24, 24), [1, 64, 24, 24])
    x = g("Relu", g.conv(x, 64, 64))
    corner = f32(np.indices((24, 24)).reshape(2, -1).T * 16)
    moves = g("Transpose", g("Reshape", g.conv(x, 64, 4, 1), [1, 4, -1]), perm=[0, 2, 1])
    boxes = g("Add", moves, np.concatenate([corner, corner + 40], 1))
    scores = g("Sigmoid", g("Sub", g("Reshape", g.conv(x, 64, 10, 1), [1, 10, -1]), f32(5)))
    kept = g("NonMaxSuppression", boxes, scores, [576], f32([0.5]), *[least] * fixed)
    return g.model(
        g("Compress", kept, g("Greater", g("GatherND", scores, kept), least), axis=0), 2, INT64
    )
