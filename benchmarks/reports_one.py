"""Ten models and programs that users reported as slow on the CPU, each with a cure."""

import numpy as np
from slow_work import both, dense, info, opened, program, saved

from tests.slow_models import FLOAT, Graph

f32 = np.float32


@both
def face_landmarks(cured):
    """Nearest Resize by sizes, in the default coordinate mode, misses the fast path. Use constant
    scales with asymmetric and floor. (onnxruntime#3297)
    """
    g = Graph()
    x = g.input("features", g.normal(4, 32, 14, 14))
    for size in (28, 56, 112):
        x = g("Relu", g.conv(x, 32, 32, 1))
        if cured:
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


@program
def shelf_instances(folder):
    """The program enlarges all 100 masks and then keeps the few confident ones. Choose first.
    (rf-detr-onnx#12)
    """
    g = Graph()
    x = g("Relu", g.conv(g.input("image", g.normal(1, 3, 160, 160)), 3, 16, strides=[2, 2]))
    masks = g.conv(g("Relu", g.conv(x, 16, 32, strides=[2, 2])), 32, 100)
    scores = g("Sigmoid", g("Sub", g("ReduceMean", masks, axes=[2, 3], keepdims=0), f32(1.6)))
    model, feed = g.model(masks, 4)
    model.graph.output.append(info(scores, shape=[None, 100]))
    path, feed = saved(folder, "shelf_instances", (model, feed))

    def enlarged(masks):
        return masks.repeat(8, axis=2).repeat(8, axis=1) > 0

    def late(s, feed):
        masks, scores = s.run(None, feed)
        return enlarged(masks[0])[scores[0] > 0.5].astype("f")

    def early(s, feed):
        masks, scores = s.run(None, feed)
        return enlarged(masks[0][scores[0] > 0.5]).astype("f")

    return opened(path, late), opened(path, early), feed


@program
def staff_attrition(folder):
    """A table is scored with one call for each row. Score it in one call.
    (azureml-workshop-2019#64)
    """
    g = Graph()
    x = g("Relu", dense(g, g.input("rows", g.normal(600, 40)), 40, 128))
    x = g("Softmax", dense(g, g("Relu", dense(g, x, 128, 64)), 64, 2))
    path, feed = saved(folder, "staff_attrition", g.model(x, 2))

    def each(s, feed):
        return np.concatenate([s.run(None, {"rows": row[None]})[0] for row in feed["rows"]])

    return opened(path, each), opened(path, lambda s, feed: s.run(None, feed)[0]), feed


@both
def scene_labels(cured):
    """TopK over the channel axis reads with a long stride. Put the channels last for it.
    (onnxruntime#1830)
    """
    g = Graph()
    x = g.conv(g.input("image", g.normal(1, 3, 128, 128)), 3, 192, 1)
    if cured:
        best = g("TopK", g("Transpose", x, perm=[0, 2, 3, 1]), [3], axis=3, outputs=2)[0]
        return g.model(g("Transpose", best, perm=[0, 3, 1, 2]), 4)
    return g.model(g("TopK", x, [3], axis=1, outputs=2)[0], 4)


@both
def voice_synthesis(cured):
    """Dynamic quantisation turned each Conv into a slower ConvInteger. Go back to float, which is
    lossy in that it drops the rounding of activations, a few percent. (onnxruntime#12854)
    """
    g = Graph()
    x = g.input("mel", g.normal(1, 64, 20, 200))
    for group, size in [(64, 3), (1, 1)] * 3:
        w = g.rng.integers(-63, 64, (64, 64 // group, size, size))
        step, form = f32(w[0].size ** -0.5 / 26), dict(group=group, pads=[size // 2] * 4)
        if cured:
            x = g("Conv", x, w.astype("f") * step, **form)
        else:
            small, scale, zero = g("DynamicQuantizeLinear", x, outputs=3)
            x = g("ConvInteger", small, np.uint8(w + 128), zero, np.uint8(128), **form)
            x = g("Mul", g("Cast", x, to=FLOAT), g("Mul", scale, step))
        x = g("LeakyRelu", x, alpha=0.1)
    return g.model(x, 4)


@program
def story_writer(folder):
    """The decoder returns its keys and values, but the program feeds the whole text again for
    each token. Pass them back, with only the new token. (optimum#753)
    """
    g, empty, present = Graph(), np.zeros((0, 192), "f"), []
    ids = g.input("input_ids", g.rng.integers(0, 1000, 48), ["new"])
    mask = g.input("mask", np.zeros((48, 48), "f"), ["new", "all"])
    x, pasts = g("Gather", g.normal(1000, 192), ids), [f"past{i}" for i in range(4)]
    for names in (pasts[:2], pasts[2:]):
        k, v = (
            g("Concat", g.input(name, empty, ["old", 192]), dense(g, x, 192, 192), axis=0)
            for name in names
        )
        present += [info(name, shape=[None, 192]) for name in (k, v)]
        scores = g("Gemm", dense(g, x, 192, 192), k, mask, transB=1, alpha=192**-0.5)
        x = g("Add", x, g("MatMul", g("Softmax", scores), v))
        x = g("Add", x, dense(g, g("Relu", dense(g, x, 192, 768)), 768, 192))
    model, feed = g.model(dense(g, g("Slice", x, [-1], [2**62], [0]), 192, 1000), 2)
    model.graph.output.extend(present)
    path, feed = saved(folder, "story_writer", (model, feed))

    def write(s, feed, reuse):
        text, past, logits = feed["input_ids"], [empty] * 4, []
        for _ in range(12):
            old = len(past[0])
            mask = np.triu(np.full((len(text) - old, len(text)), -1e9, "f"), old + 1)
            last, *now = s.run(None, dict(zip(pasts, past), input_ids=text[old:], mask=mask))
            text, past = np.append(text, last.argmax()), now if reuse else past
            logits.append(last)
        return np.concatenate(logits)

    return (*(opened(path, lambda s, f, r=r: write(s, f, r)) for r in (False, True)), feed)


@both
def photo_tags(cured):
    """LRN raises every number to a power, slowly. A banded 1x1 Conv and two square roots give the
    same. (onnxruntime#26293)
    """
    g = Graph()
    x, into = g.input("image", g.normal(1, 3, 160, 160)), 3
    band = np.abs(np.subtract.outer(np.arange(64), np.arange(64))) <= 2
    for _ in range(2):
        x, into = g("Relu", g.conv(x, into, 64, strides=[2, 2])), 64
        if cured:
            sums = g("Conv", g("Mul", x, x), f32(band * 0.002)[..., None, None], np.ones(64, "f"))
            root = g("Sqrt", sums)
            x = g("Div", x, g("Mul", root, g("Sqrt", root)))
        else:
            x = g("LRN", x, size=5, alpha=0.01, beta=0.75, bias=1.0)
    return g.model(g("GlobalAveragePool", x), 4)


@both
def mobile_classifier(cured):
    """An assignment to a full slice became a ScatterND between Transposes, which overwrites all
    of its input. Use the new values directly. (onnxscript#1925)
    """
    g = Graph()
    x = g("Relu", g.conv(g.input("image", g.normal(2, 3, 112, 112), [2, 3, 112, 112]), 3, 32))
    for _ in range(3):
        new = g("Add", x, g("Relu", g.conv(x, 32, 32, 1)))
        if not cured:
            old, new = (g("Transpose", v, perm=[3, 1, 2, 0]) for v in (x, new))
            new = g("ScatterND", old, np.arange(112)[:, None], new)
            new = g("Transpose", new, perm=[3, 1, 2, 0])
        x = new
    return g.model(g("GlobalAveragePool", x), 4)


@both
def market_signals(cured):
    """MaxPool reads the whole of a large window at every position. Pool the rows and then the
    columns. (onnxruntime#3548)
    """
    g = Graph()
    x = g("Relu", g.conv(g.input("order_book", g.normal(1, 4, 64, 256)), 4, 32))
    for high, wide in [(1, 21), (21, 1)] if cured else [(21, 21)]:
        x = g("MaxPool", x, kernel_shape=[high, wide], pads=[high // 2, wide // 2] * 2)
    return g.model(g.conv(x, 32, 8, 1), 4)


@both
def point_cloud(cured):
    """GatherElements copies rows number by number, through an expanded index. Gather copies them
    whole. (onnxruntime#11195)
    """
    g = Graph()
    x = g("Relu", dense(g, g.input("points", g.normal(2048, 3), ["points", 3]), 3, 64))
    near = g.input("neighbours", g.rng.integers(0, 2048, (8, 2048)), [8, "points"])
    for _ in range(2):
        if cured:
            rows = g("Gather", x, near)
        else:
            index = g("Expand", g("Reshape", near, [-1, 1]), [1, 64])
            rows = g("Reshape", g("GatherElements", x, index), [8, -1, 64])
        x = g("Relu", dense(g, g("ReduceMean", rows, axes=[0], keepdims=0), 64, 64))
    return g.model(x, 2)
