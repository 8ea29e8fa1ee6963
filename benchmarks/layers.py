"""Attribution, multiply-adds, and kernel times against true latency."""

import functools
import statistics
import timeit
from collections import Counter

import numpy as np
from harness import SCRATCH, bare_session, check, exported, minilm, run, silero, spread

import onnxprof
from onnxprof.model.building import Builder
from onnxprof.model.model import open_model
from onnxprof.model.op_types import family

TORCHVISION = "resnet18 resnet50 mobilenet_v3_large efficientnet_b0 densenet121 vit_b_16".split()


def published_gmacs(name):
    import torchvision

    return next(iter(torchvision.models.get_model_weights(name))).meta["_ops"]


def attribution():
    models = [(name, exported(name), None) for name in TORCHVISION]
    models += [("resnet18 in int8", exported("resnet18"), "int8")]
    models += [(f"MiniLM {file}", minilm(file), None) for file in ("model", "model_quantized")]
    for name, path, precision in models:
        result = onnxprof.profile(path, provider="cpu", precision=precision, runs=6)
        case, kernels = result.cases.iloc[0], result.kernels
        placed = Counter(
            (layer, family(kernel.op_type))
            for kernel in kernels.itertuples()
            for layer in kernel.layers
        )
        nodes = open_model(path, name, SCRATCH).graph.nodes
        heavy = [node for node in nodes if family(node.op) in ("Conv", "MatMul")]
        # Fused attention is made of matrix products.
        once = sum(placed[n.name, family(n.op)] + placed[n.name, "Attention"] == 1 for n in heavy)
        known = 1 - case["unknown_share"]
        figures = f"{known:.2%} of the time, {once} of {len(heavy)} heavy layers"
        check(f"{name}, placed", figures, known >= 0.999 and once == len(heavy))
        if name in TORCHVISION:
            published = published_gmacs(name)
            met = abs(case["macs"] / 1e9 - published) <= max(0.005 * published, 0.0005)
            check(f"{name}, multiply-adds", f"{case['macs']:,} against {published} G", met)


def mlp():
    builder, random = Builder(), np.random.default_rng(0)
    x = builder.input(np.ones((1, 512), "f"))
    for _ in range(12):
        x = builder.node("MatMul", x, builder.constant(random.normal(0, 0.05, (512, 512)), "f"))
        x = builder.node("Relu", builder.node("Add", x, builder.constant(random.random(512), "f")))
    return builder.model({x: np.float32})


def sums():
    models = {
        "mobilenet_v3_small": ("mobilenet_v3_small", None),
        "int8 MiniLM at 16 tokens": (minilm("model_quantized"), {"sequence_length": 16}),
        "a 12-layer MLP": (mlp(), None),
        "Silero VAD": (silero(), None),
    }
    for name, (model, dim) in models.items():
        runs = [onnxprof.profile(model, provider="cpu", threads=[1, 2], dim=dim) for _ in range(5)]
        for row, threads in enumerate((1, 2)):
            cases = [each.cases.iloc[row] for each in runs]
            kernels, call = (
                [c[k] / c["latency_ms"] for c in cases] for k in ("kernels_ms", "call_ms")
            )
            both = [a + b for a, b in zip(kernels, call, strict=True)]
            # A fifth of Silero's time is the call itself.
            met = abs(statistics.median(both) - 1) <= 0.07
            if name != "Silero VAD":
                met = 0.93 <= statistics.median(kernels) <= 1.03
            figures = f"{spread(kernels, 2)}; with the call itself {spread(both, 2)}"
            check(f"{name}, {threads} threads, kernels over latency", figures, met)


def product_and(trivial_nodes):
    builder = Builder()
    x, weight = builder.input(np.ones((64, 512), "f")), builder.constant(np.eye(512), "f")
    outputs = [builder.node("MatMul", x, weight, name="product"), builder.input(np.ones(1, "f"))]
    for _ in range(trivial_nodes):
        outputs[1] = builder.node("Neg", outputs[1])
    return builder.model(dict.fromkeys(outputs, np.float32))


def trivial_nodes():
    ratios, sums = [], []
    for _ in range(5):
        result = onnxprof.compare(
            product_and(0), product_and(800), provider="cpu", threads=1, budget=10
        )
        alone, beside = result.kernels["time_ms"][result.kernels["kernel"] == "product"]
        ratios.append(beside / alone)
        sums.append(result.cases["kernels_ms"][1] / result.cases["latency_ms"][1])
    figures = f"{spread(ratios, 2)}; all kernels over latency {spread(sums, 2)}"
    check(
        "the product beside 800 nodes, within 7%",
        figures,
        abs(statistics.median(ratios) - 1) <= 0.07,
    )


def generated(seed, without=None):
    """A chain of trivial nodes, from which three heavy kernels branch off."""
    builder, random = Builder(), np.random.default_rng(seed)
    light, outputs = builder.input(np.ones(4, "f")), []
    for index in range(3):
        for _ in range(random.integers(20, 150)):
            light = builder.node(str(random.choice(["Neg", "Sin", "Abs"])), light)
        op, size = (
            str(random.choice(["MatMul", "Conv", "Softmax", "Erf"])),
            int(random.integers(24, 48)),
        )
        shape, weight = {
            "MatMul": ((4 * size, 256), (256, 256)),
            "Conv": ((1, 64, 20 * size), (64, 64, 3)),
        }.get(op, ((4 * size, 1024), None))
        operands = [builder.input(random.random(shape, "f"))]
        operands += [builder.constant(random.random(weight), "f")] if weight else []
        if index != without:
            outputs.append(builder.node(op, *operands, name=f"planted{index}"))
    return builder.model(dict.fromkeys([light, *outputs], np.float32)), builder.inputs


def saved_share(seed, index):
    """What removing a kernel saves in plain loops, which alternate every few calls."""
    shares = []
    for _ in range(6):
        whole, inputs = generated(seed)
        sessions = [
            bare_session(m.SerializeToString(), 1) for m in (whole, generated(seed, index)[0])
        ]
        for _ in range(25):
            calls = (functools.partial(session.run, None, inputs) for session in sessions)
            with_it, without = (
                statistics.median(timeit.repeat(c, number=1, repeat=5)) for c in calls
            )
            shares.append(1 - without / with_it)
    return statistics.median(shares)


def planted():
    ratios = []
    for seed in range(10):
        result = onnxprof.profile(generated(seed)[0], provider="cpu", threads=1)
        case, times = result.cases.iloc[0], result.kernels.set_index("kernel")["time_ms"]
        # Both sides are shares of their own call, since the machine's speed changes between them.
        call_ms = case["kernels_ms"] + case["call_ms"]
        saved = {index: saved_share(seed, index) for index in range(3)}
        ratios += [
            times[f"planted{i}"] / call_ms / share for i, share in saved.items() if share > 0.05
        ]
    within = sum(abs(ratio - 1) <= 0.1 for ratio in ratios)
    figures = f"{within} of {len(ratios)}; {spread(ratios, 2)}"
    check("planted kernels within 10% of what removing them saves", figures, within == len(ratios))


if __name__ == "__main__":
    run([attribution, sums, trivial_nodes, planted])
