"""What `tune` gains on convolutional networks with no error allowed, checked against bare loops.

OpenVINO's own runtime, in fp32, is interleaved with them as the fastest peer.
"""

import runpy
import statistics
import subprocess

import numpy as np
from harness import MODELS, bare_loop_ms, bare_session, check, exported, onnxprof_json, run, spread
from published import environment

ROUNDS = 9
# The least gain with each number of threads.
WANTED = {1: 1.5, 2: 1.3}
OPENVINO = """
import statistics, sys, time, numpy as np, openvino
model, threads, *shape = sys.argv[1:]
model, shape = openvino.Core().read_model(model), list(map(int, shape))
model.reshape(shape)
options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
call, x = openvino.Core().compile_model(model, "CPU", options), np.random.rand(*shape).astype("f")
for _ in sys.stdin:
    times, end = [], time.perf_counter() + 0.15
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call(x)
        times.append((time.perf_counter() - start) * 1e3)
    time.sleep(0.1)
    print(statistics.median(times[1:]), flush=True)
"""
UNET = """
import sys, torch, monai
net = monai.networks.nets.BasicUNet(spatial_dims=2, in_channels=3, norm="batch",
                                    features=(64, 64, 128, 256, 512, 64)).eval()
torch.onnx.export(net, torch.rand(1, 3, 128, 128), sys.argv[1], dynamo=False)
"""


def _unet():
    """MONAI's BasicUNet with 64 to 512 channels, and random weights."""
    if not (path := MODELS / "basic_unet.onnx").exists():
        python = environment("monai", ["torch", "monai", "onnx"]) / "python"
        subprocess.run([python, "-c", UNET, path], check=True, capture_output=True)
    return path


def _gain(name, model, shape, threads, wanted):
    flags = ["--goal=latency", "--threads", threads, "--batch", shape[0]]
    result = onnxprof_json("tune", model, *flags)
    original, best = bare_session(model, threads), runpy.run_path(f"{result['folder']}/best.py")
    best, feed = (
        best["session"](),
        {original.get_inputs()[0].name: np.random.rand(*shape).astype("f")},
    )
    python = environment("openvino", ["openvino"]) / "python"
    command = list(map(str, [python, "-c", OPENVINO, model, threads, *shape]))
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as peer:

        def peer_ms():
            peer.stdin.write(b"\n")
            return float(peer.stdout.readline())

        peer_ms()
        rounds = [
            (bare_loop_ms(original, feed), bare_loop_ms(best, feed), peer_ms())
            for _ in range(ROUNDS)
        ]
    ours, peers = ([times[0] / times[side] for times in rounds] for side in (1, 2))
    (actual,), (expected,) = best.run(None, feed), original.run(None, feed)
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    figure = f"{spread(ours, 2)}, error {error:.0e}; OpenVINO {spread(peers, 2)}"
    what = f"{name} at batch {shape[0]} on {threads} threads, from {wanted}"
    check(what, f"{figure}; {result['seconds']:.0f} s", statistics.median(ours) >= wanted)


def resnet18():
    for batch in (1, 8):
        for threads, wanted in WANTED.items():
            _gain("resnet18", exported("resnet18"), (batch, 3, 224, 224), threads, wanted)


def vgg16():
    for threads, wanted in WANTED.items():
        _gain("vgg16", exported("vgg16"), (1, 3, 224, 224), threads, wanted)


def unet():
    for threads in WANTED:
        _gain("BasicUNet", _unet(), (1, 3, 128, 128), threads, 1.05)


if __name__ == "__main__":
    run([resnet18, vgg16, unet])
