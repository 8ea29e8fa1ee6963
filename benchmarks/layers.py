"""Attribution, multiply-adds, and kernel times against true latency."""

import contextlib
import functools
import os
import statistics
import timeit
from collections import Counter

import numpy as np
from harness import (
    SCRATCH,
    bare_session,
    check,
    exported,
    interleaved_with,
    minilm,
    run,
    silero,
    spread,
)

import onnxprof
from onnxprof.commands.profile import profile
from onnxprof.graph.builder import GraphBuilder
from onnxprof.graph.model import open_model
from onnxprof.graph.op_types import family
from onnxprof.profiler.correction import corrected_us
from onnxprof.results.settings import make_settings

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
        mapped = Counter(
            (layer, family(kernel.op_type))
            for kernel in kernels.itertuples()
            for layer in kernel.layers
        )
        nodes = open_model(path, name, SCRATCH).graph.nodes
        heavy = [node for node in nodes if family(node.op) in ("Conv", "MatMul")]
        # Fused attention is made of MatMuls.
        once = sum(mapped[n.name, family(n.op)] + mapped[n.name, "Attention"] == 1 for n in heavy)
        known = 1 - case["unknown_share"]
        figures = f"{known:.2%} of the time, {once} of {len(heavy)} Conv and MatMul layers"
        check(f"{name}, mapped to layers", figures, known >= 0.999 and once == len(heavy))
        if name in TORCHVISION:
            published = published_gmacs(name)
            met = abs(case["macs"] / 1e9 - published) <= max(0.005 * published, 0.0005)
            check(f"{name}, multiply-adds", f"{case['macs']:,} against {published} G", met)


def mlp():
    builder, random = GraphBuilder(), np.random.default_rng(0)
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
        runs = [onnxprof.profile(model, provider="cpu", threads=[1, 2], dim=dim) for _ in range(7)]
        for row, threads in enumerate((1, 2)):
            cases = [result.cases.iloc[row] for result in runs]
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


def matmul_and(trivial_nodes):
    builder = GraphBuilder()
    x, weight = builder.input(np.ones((64, 512), "f")), builder.constant(np.eye(512), "f")
    outputs = [builder.node("MatMul", x, weight, name="product"), builder.input(np.ones(1, "f"))]
    for _ in range(trivial_nodes):
        outputs[1] = builder.node("Neg", outputs[1])
    return builder.model(dict.fromkeys(outputs, np.float32)), builder.inputs


@contextlib.contextmanager
def on_one_core():
    """Cores of a shared machine differ in speed from moment to moment, so both sides use one."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    yield
    os.sched_setaffinity(0, cores)


def against_loops(model, others, inputs):
    """Profile the model, with plain loops over it and over the others after each round.

    Returns each kernel's time and each model's latency, in ms, for the rounds that have both.
    """
    sessions = [bare_session(proto.SerializeToString(), 1) for proto in (model, *others)]
    calls = [functools.partial(session.run, None, inputs) for session in sessions]

    def loops():
        # The first loop after a round is slowed by cold caches, so each runs again in reverse.
        order = [*calls, *calls, *calls[::-1]]
        times = [statistics.median(timeit.repeat(c, number=1, repeat=8)) for c in order]
        there, back = np.reshape(times, (3, -1))[1:]
        return 1e3 * (there + back[::-1]) / 2

    settings = make_settings({"provider": "cpu", "threads": 1})
    with on_one_core():
        result, bare_ms = interleaved_with(loops, profile, [model], settings)
    (measurement,) = result._recording.measurements
    names = result.kernels["layers"].str[0].fillna(result.kernels["kernel"])
    kernels_ms = dict(zip(names, corrected_us(measurement) / 1e3, strict=True))
    return kernels_ms, np.array(bare_ms)[[burst.round for burst in measurement.clockings]].T


def trivial_nodes():
    ratios, sums = [], []
    for _ in range(5):
        (model, inputs), (alone, _) = matmul_and(800), matmul_and(0)
        kernels_ms, (whole_ms, alone_ms) = against_loops(model, [alone], inputs)
        ratios.append(np.median(kernels_ms["product"] / alone_ms))
        sums.append(np.median(sum(kernels_ms.values()) / whole_ms))
    figures = f"{spread(ratios, 2)}; all kernels over latency {spread(sums, 2)}"
    met = abs(statistics.median(ratios) - 1) <= 0.07
    check("the MatMul beside 800 nodes over its latency alone, within 7%", figures, met)


def working(size):
    """Each kernel's input and weight. These compute for long on few bytes."""
    slow = dict.fromkeys(["Tan", "Asinh", "Atan"], ((size, 256), None))
    return slow | {"Conv": ((1, 16, size // 2 + 6, size // 2 + 6), (16, 16, 7, 7))}


def streaming(size):
    """These move enough bytes to push the other nodes' data out of the cache."""
    quick = dict.fromkeys(["Softmax", "Erf"], ((4 * size, 512), None))
    return quick | {
        "MatMul": ((4 * size, 256), (256, 256)),
        "Conv": ((1, 64, 20 * size), (64, 64, 3)),
    }


def generated(seed, kernels, without=None):
    """A chain of trivial nodes, with three heavy kernels beside it."""
    builder, random = GraphBuilder(), np.random.default_rng(seed)
    chain, outputs = builder.input(np.ones(4, "f")), []
    for index in range(3):
        for _ in range(random.integers(20, 150)):
            chain = builder.node(str(random.choice(["Neg", "Sin", "Abs"])), chain)
        choices = kernels(int(random.integers(24, 48)))
        shape, weight = choices[op := str(random.choice(list(choices)))]
        operands = [builder.input(random.random(shape, "f"))]
        weights = [random.random(weight)] if weight else []
        if index != without:
            operands += [builder.constant(weight, "f") for weight in weights]
            operands = [builder.node(op, *operands, name=f"planted{index}")]
        # Only a corner is returned, since returning a large output takes time of its own.
        corner = (builder.constant([end] * len(shape), np.int64) for end in (0, 1))
        outputs.append(builder.node("Slice", operands[0], *corner))
    return builder.model(dict.fromkeys([chain, *outputs], np.float32)), builder.inputs


def planted(kernels=working):
    ratios = []
    for seed in range(10):
        (model, inputs), trials = generated(seed, kernels), []
        for _ in range(3):
            without = [generated(seed, kernels, index)[0] for index in range(3)]
            kernels_ms, (whole_ms, *without_ms) = against_loops(model, without, inputs)
            saved_ms = whole_ms - without_ms
            planted_ms = np.array([kernels_ms[f"planted{index}"] for index in range(3)])
            trials.append(np.median(planted_ms / saved_ms, axis=1))
        ratios += list(np.median(trials, axis=0)[np.median(saved_ms / whole_ms, axis=1) > 0.05])
    within = sum(abs(ratio - 1) <= 0.1 for ratio in ratios)
    figures = f"{within} of {len(ratios)}; {spread(ratios, 2)}"
    check("planted kernels within 10% of what removing them saves", figures, within == len(ratios))


def planted_streaming():
    planted(streaming)


if __name__ == "__main__":
    run([attribution, sums, trivial_nodes, planted, planted_streaming])
