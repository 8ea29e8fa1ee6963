"""Attribution, multiply-adds, and kernel times against true latency."""

import statistics
from collections import Counter

import numpy as np
import onnx
from harness import SCRATCH, check, exported, minilm, run, silero, spread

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
        check(f"{name}, placed", figures, known >= 0.99 and once == len(heavy))
        if name in TORCHVISION:
            published = published_gmacs(name)
            met = abs(case["macs"] / 1e9 - published) <= max(0.005 * published, 0.0005)
            check(f"{name}, multiply-adds", f"{case['macs']:,} against {published} G", met)


def sums():
    models = {
        "resnet18": ("resnet18", 0.05),
        "mobilenet_v3_large": ("mobilenet_v3_large", 0.05),
        "mobilenet_v3_small": ("mobilenet_v3_small", 0.05),
        "MiniLM": (minilm(), 0.05),
        "Silero VAD": (silero(), 0.2),
    }
    for name, (model, allowed) in models.items():
        runs = [
            onnxprof.profile(model, provider="cpu", threads=[1, 2], budget=12) for _ in range(3)
        ]
        for row, threads in enumerate((1, 2)):
            cases = [each.cases.iloc[row] for each in runs]
            raw, ratios = (
                [c[k] / c["latency_ms"] for c in cases] for k in ("raw_kernels_ms", "kernels_ms")
            )
            check(
                f"{name}, {threads} threads, kernels over latency, within {allowed:.0%}",
                f"{spread(ratios, 2)}; uncorrected {statistics.median(raw):.2f}",
                abs(statistics.median(ratios) - 1) <= allowed,
            )


def product_and(trivial_nodes):
    builder = Builder()
    x, weight = builder.input(np.ones((128, 512), "f")), builder.constant(np.eye(512), "f")
    outputs = [builder.node("MatMul", x, weight, name="product"), builder.input(np.ones(1, "f"))]
    for _ in range(trivial_nodes):
        outputs[1] = builder.node("Neg", outputs[1])
    path = SCRATCH / f"product{trivial_nodes}.onnx"
    onnx.save(builder.model(dict.fromkeys(outputs, np.float32)), path)
    return path


def trivial_trial():
    result = onnxprof.compare(
        product_and(0), product_and(1000), provider="cpu", threads=1, runs=1200
    )
    # Only the first block is traced, so the latencies are taken from its rounds too.
    alone_ms, with_ms = (
        statistics.median(statistics.median(t.calls_ms) for t in m.turns if t.block == 0)
        for m in result._recording.measurements
    )
    kernels = result.kernels[result.kernels["case"] == result.cases["case"][1]]
    times = kernels.groupby("op_type")[["time_ms", "raw_time_ms"]].sum()
    return times["time_ms"]["MatMul"] / alone_ms, with_ms - alone_ms, *times.loc["Neg"]


def trivial_nodes():
    ratios, *rest = zip(*(trivial_trial() for _ in range(5)), strict=True)
    met = abs(statistics.median(ratios) - 1) <= 0.15
    check("the product's time over its latency alone, within 15%", spread(ratios, 2), met)
    true, billed, raw = map(statistics.median, rest)
    figures = f"{billed:.2f} ms; they add {true:.2f} ms to the latency; uncorrected {raw:.2f} ms"
    met = billed - true <= (raw - true) / 5
    check("1,000 trivial nodes, four fifths of the profiler's cost removed", figures, met)


if __name__ == "__main__":
    run([attribution, sums, trivial_nodes])
