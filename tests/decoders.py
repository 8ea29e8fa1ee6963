"""Tiny language models, written as optimum and onnxruntime-genai write them."""

import json

import numpy as np
import onnx
from onnx import helper

from onnxprof.passes.editor import open_session
from tests.graphs import BOOL, FLOAT, INT64, Net, save

WORDS = 50


class Decoder(Net):
    """A decoder with a cache. Flags such as `fused` and `rotary` choose its kind of attention."""

    def __init__(self, heads=4, cache_heads=2, size=16, layers=3, **variant):
        super().__init__()
        self.heads, self.cache_heads, self.size, self.width = heads, cache_heads, size, heads * size
        self.variant, self.presents, self.table = variant, [], self.weight(WORDS, self.width)
        self.ids = self.input("input_ids", ["batch_size", "sequence_length"], INT64)
        self.mask = self.input("attention_mask", ["batch_size", "total_sequence_length"], INT64)
        x = self.add("Gather", self.table, self.ids, name="embed")
        for layer in range(layers):
            name = f"layers.{layer}"
            attend = self.grouped if variant.get("fused") else self.attention
            mixed = attend(self.rms(x), name, layer)
            x = self.add("Add", x, self.dense(mixed, self.width, self.width, f"{name}.o_proj"))
            x = self.add(
                "Add", x, self.add("Sin", self.dense(x, self.width, self.width, f"{name}.mlp"))
            )
        self.named(self.dense(self.rms(x), self.width, WORDS, "lm_head"), "logits")

    def named(self, old, new):
        node = next(node for node in self.nodes if old in node.output)
        node.output[0] = new
        return new

    def real(self, value):
        return self.constant(value, "f")

    def rms(self, x):
        mean = self.add("ReduceMean", self.add("Pow", x, self.real(2)), axes=[-1])
        root = self.add("Sqrt", self.add("Add", mean, self.real(1e-5)))
        scaled = self.add("Mul", x, self.add("Div", self.real(1), root))
        return self.add("Mul", self.weight(self.width), self.add("Cast", scaled, to=FLOAT))

    def past(self, layer, part, size=None):
        shape = ["batch_size", self.cache_heads, "past_sequence_length", size or self.size]
        self.presents.append(f"present.{layer}.{part}")
        return self.input(f"past_key_values.{layer}.{part}", shape)

    def length(self, x, axis):
        return self.add("Gather", self.add("Shape", x), self.constant(axis))

    def heads_of(self, x, count, name):
        x = self.dense(x, self.width, count * self.size, name)
        return self.add(
            "Transpose", self.add("Reshape", x, self.constant([0, 0, count, -1])), perm=[0, 2, 1, 3]
        )

    def rotated(self, x, places):
        if not self.variant.get("rotary", True):
            return x
        half, last = self.constant([self.size // 2]), self.constant([3])
        places = self.add("Unsqueeze", self.add("Cast", places, to=FLOAT), self.constant([0, 2]))
        angles = self.add("Mul", places, self.real(0.5 ** np.arange(self.size // 2)))
        angles = self.add("Concat", angles, angles, axis=-1)
        cos, sin = (
            self.add("Unsqueeze", self.add(op, angles), self.constant([1])) for op in ("Cos", "Sin")
        )
        upper = self.add("Neg", self.add("Slice", x, half, self.constant([999]), last))
        turned = self.add(
            "Concat", upper, self.add("Slice", x, self.constant([0]), half, last), axis=-1
        )
        return self.add("Add", self.add("Mul", x, cos), self.add("Mul", turned, sin))

    def repeated(self, x):
        if (times := self.heads // self.cache_heads) == 1:
            return x
        x = self.add(
            "Expand",
            self.add("Unsqueeze", x, self.constant([2])),
            self.constant([1, 1, times, 1, 1]),
        )
        return self.add("Reshape", x, self.constant([0, self.heads, -1, self.size]))

    def attention(self, x, name, layer):
        pasts, one = [self.past(layer, part) for part in ("key", "value")], self.constant(1)
        start = self.length(pasts[0], 2)
        places = self.add("Range", start, self.add("Add", start, self.length(self.ids, 1)), one)
        q, k = (
            self.rotated(self.heads_of(x, n, f"{name}.{p}_proj"), places)
            for p, n in (("q", self.heads), ("k", self.cache_heads))
        )
        new = k, self.heads_of(x, self.cache_heads, f"{name}.v_proj")
        keys, values = (
            self.repeated(self.named(self.add("Concat", past, part, axis=-2), present))
            for past, part, present in zip(pasts, new, self.presents[-2:], strict=True)
        )
        every = self.add("Range", self.constant(0), self.length(keys, 2), one)
        behind = self.add("Sub", self.add("Unsqueeze", places, self.constant([1])), every)
        seen = self.add("Unsqueeze", self.add("Cast", self.mask, to=BOOL), self.constant([1, 2]))
        if self.variant.get("causal", True):
            seen = self.add("And", seen, self.add("GreaterOrEqual", behind, self.constant(0)))
        if self.variant.get("marked"):
            # Marked tokens, such as those of an image, are seen from everywhere.
            marked = self.add("Equal", self.ids, self.constant(WORDS - 1))
            seen = self.add("Or", seen, self.add("Unsqueeze", marked, self.constant([1, 2])))
        if window := self.variant.get("window"):
            seen = self.add("And", seen, self.add("Less", behind, self.constant(window)))
        scores = self.add("MatMul", q, self.add("Transpose", keys, perm=[0, 1, 3, 2]))
        scores = self.add("Div", scores, self.real(self.size**0.5))
        if self.variant.get("capped"):
            scores = self.add("Tanh", scores)
        scores = self.add("Add", scores, self.add("Where", seen, self.real(0), self.real(-np.inf)))
        shares = self.add("Softmax", scores, name=f"{name}.softmax", axis=-1)
        shares = self.add("Where", self.add("IsNaN", shares), self.real(0), shares)
        mixed = self.add("Transpose", self.add("MatMul", shares, values), perm=[0, 2, 1, 3])
        return self.add("Reshape", mixed, self.constant([0, 0, -1]))

    def grouped(self, x, name, layer):
        pasts = [self.past(layer, part, "kv_cache_dim") for part in ("key", "value")]
        packed = self.dense(x, self.width, (self.heads + 2 * self.cache_heads) * self.size)
        last = self.add(
            "Sub",
            self.add("ReduceSum", self.mask, self.constant([1]), keepdims=0),
            self.constant(1),
        )
        lengths = [self.add("Cast", size, to=6) for size in (last, self.length(self.mask, 1))]
        sizes = {"num_heads": self.heads, "kv_num_heads": self.cache_heads}
        result = self.add(
            "GroupQueryAttention", packed, "", "", *pasts, *lengths, domain="com.microsoft", **sizes
        )
        self.nodes[-1].output.extend(self.presents[-2:])
        return result

    def whole(self):
        model = self.model("logits", *self.presents)
        model.opset_import.add(domain="com.microsoft", version=1)
        return model


def without_cache(model, ids, count):
    """Return greedy tokens, by running the whole text again for each."""
    session, ids = open_session(model), np.array([ids])
    shapes = {x.name: x.shape for x in session.get_inputs()[2:]}
    empty = {name: np.zeros([1, s[1], 0, 16], "f") for name, s in shapes.items()}
    for _ in range(count):
        feed = empty | {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        ids = np.c_[ids, session.run(["logits"], feed)[0][:, -1].argmax(-1)]
    return ids[0, -count:].tolist()


def _translating(cached, prefix=""):
    """Build a decoder whose next token depends on all earlier ones and on the encoder's result."""
    net, parts = Net(prefix), ("decoder", "encoder")
    table, head = net.weight(WORDS, 64), net.weight(64, WORDS)
    own = net.add(
        "Gather", table, net.input("input_ids", ["batch_size", "decoder_sequence_length"], INT64)
    )
    if cached:
        past, other = (
            net.input(f"past_key_values.0.{p}.key", ["batch_size", f"past_{p}_sequence_length", 64])
            for p in parts
        )
        own = net.add("Concat", past, own, axis=1)
    else:
        other = net.add(
            "Sin", net.input("encoder_hidden_states", ["batch_size", "encoder_sequence_length", 64])
        )
    x = net.add("Add", *(net.add("ReduceSum", part, net.constant([1])) for part in (own, other)))
    results = [net.add("MatMul", net.add("Sin", x), head, name=f"{prefix}head"), own, other]
    # A merged decoder's later calls return nothing useful for the encoder's part.
    results[2] = net.constant(np.zeros((0, 1, 64)), "f") if cached else other
    names = [prefix + name for name in ("logits", *(f"present.0.{p}.key" for p in parts))]
    count = 2 if cached and not prefix else 3
    net.nodes += [
        helper.make_node("Identity", [x], [y]) for x, y in zip(results, names[:count], strict=False)
    ]
    return net.model(*names[:count])


def translator(folder, merged, start=3):
    """Save an encoder and its decoder in one folder."""
    net = Net()
    net.add(
        "Gather",
        net.weight(WORDS, 64),
        net.input("input_ids", ["batch_size", "encoder_sequence_length"], INT64),
    )
    save(net.model(), folder / "encoder_model.onnx")
    save(first := _translating(False), folder / "decoder_model.onnx")
    save(later := _translating(True), folder / "decoder_with_past_model.onnx")
    (folder / "config.json").write_text(json.dumps({"decoder_start_token_id": start}))
    if merged:
        net, branches = Net(), {}
        for name, cached in (("then", True), ("else", False)):
            branches[f"{name}_branch"] = graph = _translating(cached, name).graph
            del graph.input[:]
        net.inputs = [*later.graph.input, first.graph.input[1]]
        names = [value.name for value in first.graph.output]
        net.nodes.append(
            helper.make_node(
                "If", [net.input("use_cache_branch", [1], BOOL)], names, "choose", **branches
            )
        )
        save(net.model(*names), folder / "decoder_model_merged.onnx")
    return folder


def translated(folder, ids, count, start=3):
    encoder, decoder = (
        open_session(onnx.load(folder / f"{x}_model.onnx")) for x in ("encoder", "decoder")
    )
    feed, tokens = {"encoder_hidden_states": encoder.run(None, {"input_ids": [ids]})[0]}, [start]
    for _ in range(count):
        tokens.append(int(decoder.run(["logits"], feed | {"input_ids": [tokens]})[0].argmax()))
    return tokens[1:]
