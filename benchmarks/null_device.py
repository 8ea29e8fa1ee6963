"""The CUDA path on the null device, whose node costs are known, beside a busy program."""

import os
import subprocess
import sys
import tempfile
from unittest import mock

from harness import SCRATCH, STEADY, beside, check, exported, onnxprof_json, run, spread

from tests import graphs

# ResNet-18's 20 convolutions, each with a bias.
CONV_MS = 20 * 0.21
IDLE_W, BUSY_W = 50, 200


def on_null_device(*arguments, **variables):
    exported("resnet18")
    if "LD_PRELOAD" not in os.environ:
        build = ["tests/null_gpu/build", sys.executable, SCRATCH / "null"]
        os.environ["LD_PRELOAD"] = subprocess.check_output(build, text=True).strip()
    with mock.patch.dict(os.environ, variables, NULL_GPU_STATE=tempfile.mkdtemp(dir=SCRATCH)):
        return onnxprof_json(*arguments)


def is_conv(row):
    return row["op_type"] == "Conv" and ", cuda," in row["case"]


def main_command(method="CUPTI", *more, **variables):
    options = [*"resnet18 --batch 1 2 8 16".split(), *more]
    with beside(STEADY):
        runs = [on_null_device(*options, **variables)["op_types"] for _ in range(10)]
    times = [[row["time_ms"] for row in rows if is_conv(row)] for rows in runs]
    whole = sum(len(list(filter(None, row))) == 4 for row in times)
    check(f"{method}: runs with operator times in all four cases", f"{whole} of 10", whole == 10)
    ratios = [time_ms / CONV_MS for row in times for time_ms in row if time_ms]
    met = max(abs(ratio - 1) for ratio in ratios) <= 0.05
    check(f"{method}: Conv over its known cost, within 5%", spread(ratios), met)


def blocking():
    main_command("blocking launches", "--provider", "cuda", "--budget", 12, NULL_GPU_CUPTI="1")


def clocks():
    """A quick GPU case between long CPU turns, on a card whose clock drops and one that holds."""

    def latencies_ms(**variables):
        cases = on_null_device("resnet18", "--batch", 1, 16, **variables)["cases"]
        return [case["latency_ms"] for case in cases if case["provider"] == "cuda"]

    pairs = [(latencies_ms(NULL_GPU_RAMP_MS="200"), latencies_ms()) for _ in range(5)]
    ratios = [a / b for pair in pairs for a, b in zip(*pair, strict=True)]
    check("latency with a clock that ramps, over that without", spread(ratios), max(ratios) < 1.1)


def energy():
    cases = on_null_device("resnet18", "--batch", 1, 2, 8, 16, "--provider", "cuda")["cases"]
    known_mj = (IDLE_W * x["latency_ms"] + (BUSY_W - IDLE_W) * x["kernels_ms"] for x in cases)
    ratios = [case["energy_mj"] / mj for case, mj in zip(cases, known_mj, strict=True)]
    met = max(abs(ratio - 1) for ratio in ratios) <= 0.05
    check("energy for a call over its known value, within 5%", spread(ratios), met)


def tune():
    """The null device computes a small MatMul. For ResNet-18, `tune` rejects its outputs."""
    net = graphs.Net()
    net.dense(net.input("x", ["batch", 16]), 16, 16)
    file = graphs.save(net.model(), SCRATCH / "matmul.onnx")
    options = ["--budget", 15, "--provider", "cuda"]
    result = on_null_device("tune", file, *options, NULL_GPU_COMPUTES="1")
    batch, seconds = result["best"]["batch"], result["seconds"]
    check("tune --budget 15 gets past batch 1", f"batch {batch} in {seconds:.0f} s", batch > 1)
    seconds = on_null_device("tune", "resnet18", "--budget", 15)["seconds"]
    check("with CUDA ruled out, it uses 80% of that budget", f"{seconds:.1f} s", seconds >= 12)


if __name__ == "__main__":
    run([main_command, blocking, clocks, energy, tune])
