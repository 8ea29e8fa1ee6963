"""Programs that users reported as slow on the CPU, rebuilt here, each with a fix."""

import numpy as np
from slow_work import dense, info, opened, program, saved, session

from tests.slow_models import Graph

f32 = np.float32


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

    def row_by_row(s, feed):
        return np.concatenate([s.run(None, {"rows": row[None]})[0] for row in feed["rows"]])

    return opened(path, row_by_row), opened(path, lambda s, feed: s.run(None, feed)[0]), feed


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
