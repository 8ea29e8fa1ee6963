"""Ten models and programs that users reported as slow on the CPU, each with a cure."""

import numpy as np
from onnx import helper
from slow_work import both, dense, info, opened, program, saved, session

from tests.slow_models import FLOAT, INT64, Graph

f32 = np.float32


@both
def event_stream(cured):
    """A Loop appends to a sequence, which is copied at every step. Collect the rows as the Loop's
    scan output. (onnxruntime#20696)
    """
    g, b = Graph(), Graph("step/")
    x = dense(g, g.input("events", g.normal(1200, 16), ["steps", 16]), 16, 16)
    state = b("Tanh", b("Add", b("Gather", x, "i"), b("Mul", "state", f32(0.5))))
    taken = [info("i", INT64, []), info("go", 9, []), info("state", shape=[16])]
    made = [info(b("Identity", "go"), 9, []), info(state, shape=[16])]
    starts = [g("Gather", g("Shape", x), np.int64(0)), np.True_, np.zeros(16, "f")]
    if cured:
        made.append(info(b("Identity", state), shape=[16]))
    else:
        listed = lambda name: helper.make_tensor_sequence_value_info(name, FLOAT, [16])
        taken.append(listed("rows"))
        made.append(listed(b("SequenceInsert", "rows", state)))
        starts.append(g("SequenceEmpty"))
    body = helper.make_graph(b.nodes, "step", taken, made, b.weights)
    rows = g("Loop", *starts, body=body, outputs=2)[1]
    return g.model(rows if cured else g("ConcatFromSequence", rows, axis=0, new_axis=1), 2)


@both
def board_game(cured):
    """Mish is written with Softplus, whose kernel is slow. One Sigmoid and some arithmetic give
    the same. (lc0#1841)
    """
    g = Graph()
    x = g.input("boards", g.normal(32, 32, 8, 8))
    for _ in range(6):
        x = g.conv(x, 32, 32)
        if cured:
            rest = g("Sigmoid", g("Neg", x))
            rest = g("Mul", rest, rest)
            x = g("Mul", x, g("Div", g("Sub", f32(1), rest), g("Add", f32(1), rest)))
        else:
            x = g("Mul", x, g("Tanh", g("Softplus", x)))
    return g.model(x, 4)


@both
def basket_counts(cured):
    """MatMul has no fast kernel for int64. The sums are small, so float gives them exactly.
    (onnxruntime#27153)
    """
    g = Graph()
    counts = g.input("counts", g.rng.integers(0, 5, (256, 512)))
    member = g.rng.integers(0, 2, (512, 128))
    if cured:
        totals = g("MatMul", g("Cast", counts, to=FLOAT), member.astype("f"))
    else:
        totals = g("Cast", g("MatMul", counts, member), to=FLOAT)
    return g.model(dense(g, g("Log", g("Add", totals, f32(1))), 128, 16), 2)


@program
def photo_cutout(folder):
    """The program encodes the same image again for every click. Encode it once, and run only the
    decoder for each. (samexporter#5)
    """
    g, d = Graph(), Graph(seed=1)
    x = g("Relu", g.conv(g.input("image", g.normal(1, 3, 128, 128)), 3, 32, strides=[2, 2]))
    x = g.conv(g("Relu", g.conv(x, 32, 64, strides=[2, 2])), 64, 64)
    encoder, feed = saved(folder, "photo_cutout_encoder", g.model(x, 4))
    query = d("Reshape", dense(d, d.input("click", d.normal(1, 2)), 2, 64), [-1, 64, 1, 1])
    x = d("Relu", d("Add", d.input("embedding", d.normal(1, 64, 32, 32)), query))
    decoder, _ = saved(folder, "photo_cutout_decoder", d.model(d.conv(x, 64, 1, 1), 4))
    encode, decode = (opened(p, lambda s, feed: s.run(None, feed)[0]) for p in (encoder, decoder))
    clicks = d.normal(5, 1, 2)

    def again(feed):
        return np.concatenate([decode({"embedding": encode(feed), "click": c}) for c in clicks])

    def once(feed):
        embedding = encode(feed)
        return np.concatenate([decode({"embedding": embedding, "click": c}) for c in clicks])

    return again, once, feed


@both
def house_prices(cured):
    """SVMRegressor takes its RBF kernel pair by pair. One matrix product gives all the distances.
    (onnxruntime#5898)
    """
    g, gamma = Graph(), f32(0.02)
    rows, support, dual = g.input("rows", g.normal(200, 48)), g.normal(1500, 48), g.normal(1500, 1)
    if not cured:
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


@program
def digit_explainer(folder):
    """The program opens a new session for every call. Open it once. (dianna#895)"""
    g = Graph()
    x = g("Relu", g.conv(g.input("image", g.normal(20, 1, 28, 28)), 1, 32, strides=[2, 2]))
    x = g("Flatten", g("Relu", g.conv(x, 32, 64, strides=[2, 2])))
    x = dense(g, g("Relu", dense(g, x, 3136, 512)), 512, 10)
    path, feed = saved(folder, "digit_explainer", g.model(x, 2))
    predict = lambda s, feed: s.run(None, feed)[0]
    return lambda feed: predict(session(path), feed), opened(path, predict), feed


@both
def text_tagger(cured):
    """An embedding is looked up as OneHot times the table. Gather the rows.
    (tensorflow-onnx#730)
    """
    g = Graph()
    ids = g.input("input_ids", g.rng.integers(0, 4000, (1, 256)), ["batch", "sequence"])
    table = g.normal(4000, 128)
    if cured:
        x = g("Gather", table, ids)
    else:
        x = g("MatMul", g("OneHot", ids, np.int64(4000), f32([0, 1])), table)
    for _ in range(2):
        x = g("Add", x, dense(g, g("Relu", dense(g, x, 128, 512)), 512, 128))
    return g.model(dense(g, x, 128, 9), 3)


@both
def molecule_graph(cured):
    """ScatterElements sums messages number by number, through an expanded index. ScatterND adds
    whole rows, but gets them wrong on more than one thread. (onnxruntime#28584)
    """
    g = Graph()
    x = g.input("atoms", g.normal(2000, 80), ["atoms", 80])
    start, end = (g.input(n, g.rng.integers(0, 2000, 12000), ["bonds"]) for n in ("start", "end"))
    end = g("Unsqueeze", end, [1])
    for _ in range(2):
        sent = g("Gather", g("Relu", dense(g, x, 80, 80)), start)
        if cured:
            x = g("ScatterND", x, end, sent, reduction="add")
        else:
            x = g("ScatterElements", x, g("Expand", end, g("Shape", sent)), sent, reduction="add")
    return g.model(x, 2)


@both
def phoneme_frames(cured):
    """repeat_interleave was exported as a Split, an Expand for each column and a Concat. One
    Gather of repeated columns does it. (pytorch#100438)
    """
    g = Graph()
    x = g.input("phonemes", g.normal(1, 800, 128), [1, 800, 128])
    for _ in range(3):
        gain = g("Sigmoid", dense(g, x, 128, 64))
        if cured:
            gain = g("Gather", gain, np.arange(64).repeat(2), axis=2)
        else:
            columns = g("Split", gain, axis=2, outputs=64)
            gain = g("Concat", *(g("Expand", one, [1, 800, 2]) for one in columns), axis=2)
        x = g("Mul", x, gain)
    return g.model(x, 3)


@both
def street_objects(cured):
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
    kept = g("NonMaxSuppression", boxes, scores, [576], f32([0.5]), *[least] * cured)
    return g.model(
        g("Compress", kept, g("Greater", g("GatherND", scores, kept), least), axis=0), 2, INT64
    )
