"""Whether `compare`, `--precision` and `tune` can be believed."""

import contextlib
import re
import statistics

import numpy as np
import onnx
from harness import (
    BURSTS,
    SCRATCH,
    bare_loop_ms,
    bare_session,
    beside,
    check,
    exported,
    onnxprof_json,
    run,
    spread,
)

from onnxprof.graph.builder import GraphBuilder


def against_itself():
    model, pairs = "mobilenet_v3_small", []
    exported(model)
    for trial in range(40):
        with beside(BURSTS) if trial % 2 else contextlib.nullcontext():
            pairs += onnxprof_json("compare", model, model, "--budget", 8)["comparison"]
    wrong = sum(pair["verdict"] in ("faster", "slower") for pair in pairs)
    covering = sum((pair["ratio_low"] or 0) <= 1 <= (pair["ratio_high"] or 1) for pair in pairs)
    check("false verdicts in 40, at most 2", wrong, wrong <= 2)
    check("intervals that contain 1.0, at least 36", covering, covering >= 36)


def convolutions(names):
    builder, random = GraphBuilder(), np.random.default_rng(0)
    x = builder.input(np.ones((1, 64, 28, 28), "f"))
    for name in names:
        weight = builder.constant(random.normal(0, 0.05, (64, 64, 3, 3)), "f")
        x = builder.node("Conv", x, weight, name=name, pads=[1] * 4)
    path = SCRATCH / f"{len(names)}.onnx"
    onnx.save(builder.model({x: np.float32}), path)
    return path


def planted_slowdown():
    """One more among 20 equal convolutions is 5% more work."""
    names = [f"conv{index}" for index in range(20)]
    a, b = convolutions(names), convolutions([*names[:10], "planted", *names[10:]])
    trials = [onnxprof_json("compare", a, b) for _ in range(20)]
    slower = [trial for trial in trials if trial["comparison"][0]["verdict"] == "slower"]
    named = sum("adds the most in planted" in " ".join(trial["findings"]) for trial in slower)
    ratios = spread([trial["comparison"][0]["ratio"] for trial in trials])
    longest = max(trial["seconds"] for trial in trials)
    check("found in 20 trials, at least 18", f"{len(slower)}; ratios {ratios}", len(slower) >= 18)
    check(
        "the planted layer heads the explanation", f"{named} of {len(slower)}", named == len(slower)
    )
    check("the longest trial, under 30 s", f"{longest:.1f} s", longest < 30)


def int8():
    from onnxruntime.quantization import QuantType, quantize_dynamic

    fp32, quantized = onnxprof_json("resnet18", "--precision", "fp32", "int8")["cases"]
    gain = fp32["latency_ms"] / quantized["latency_ms"]
    figures = f"{gain:.2f}, with an output error of {quantized['output_error']:.3f}"
    check("int8's speed-up, at least 1.3", figures, gain >= 1.3)
    model = onnx.load(exported("resnet18"))
    del model.graph.value_info[:]
    quantize_dynamic(model, SCRATCH / "dynamic.onnx", weight_type=QuantType.QUInt8)
    text = " ".join(onnxprof_json("compare", "resnet18", SCRATCH / "dynamic.onnx")["findings"])
    check("dynamic quantization's cost is named", text, "slower" in text and "ConvInteger" in text)


def tune():
    result = onnxprof_json("tune", "resnet18", "--max-p95", "200ms", "--max-error", 0.1)
    check("tune, under 5 minutes", f"{result['seconds']:.0f} s", result["seconds"] < 300)
    print("\n".join(result["findings"]))
    claim = re.search(r"(?:now|now has|measured) ([\d.]+)×", " ".join(result["findings"]))
    claimed = float(claim[1]) if claim else 1.0
    names = {}
    with contextlib.chdir(result["folder"]):
        exec(result["best"]["python"], names)
    default = bare_session(exported("resnet18"), 0)
    one, many = (
        np.random.default_rng(0).standard_normal((n, 3, 224, 224), "f") for n in (1, names["batch"])
    )
    gain = statistics.median(
        bare_loop_ms(default, {"x": one}) * len(many) / bare_loop_ms(names["session"], {"x": many})
        for _ in range(40)
    )
    check(
        "a bare loop's speed-up, within 10%",
        f"{gain:.2f} against {claimed}",
        abs(gain / claimed - 1) <= 0.1,
    )
    missed = onnxprof_json("tune", "resnet18", "--max-p95", "1ms", "--budget", 20)
    check("limits that nothing meets exit 3", missed["findings"][-1], missed["status"] == 3)


if __name__ == "__main__":
    run([against_itself, planted_slowdown, int8, tune])
