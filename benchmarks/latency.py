"""Reported latency against a bare loop, the main command's own cost, and latency through Dask."""

import functools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time

import numpy as np
import onnx
from harness import (
    COMMAND,
    SCRATCH,
    bare_loop_ms,
    bare_session,
    check,
    exported,
    interleaved_with,
    onnxprof_json,
    run,
    spread,
    watched,
)

import onnxprof
from onnxprof.commands.profile import profile
from onnxprof.graph.builder import GraphBuilder
from onnxprof.results.settings import make_settings

IMAGE = {"x": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}


def against(model, loop, **options):
    """The median over rounds of onnxprof's time over the loop's."""
    result, bare_ms = interleaved_with(loop, profile, [model], make_settings(options))
    turns = result._recording.measurements[0].turns
    return statistics.median(
        statistics.median(turn.calls_ms) / ms for turn, ms in zip(turns, bare_ms, strict=True)
    )


_session = functools.cache(bare_session)


def _bare_ms(path, threads):
    return bare_loop_ms(_session(path, threads), IMAGE)


def bare_trial(name, threads):
    """The loop has a new process each time, as onnxprof has: each has its own luck with caches."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        loop = functools.partial(pool.apply, _bare_ms, (exported(name), threads))
        loop()
        return against(name, loop, provider="cpu", threads=threads, budget=6)


def bare_loop():
    for name, trials in (("resnet18", 3), ("mobilenet_v3_small", 9)):
        for threads in (1, 2):
            ratios = [bare_trial(name, threads) for _ in range(trials)]
            met = abs(statistics.median(ratios) - 1) <= 0.03
            check(f"{name}, {threads} threads, over a bare loop, within 3%", spread(ratios), met)


def webgpu():
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    os.environ["VK_ICD_FILENAMES"] = "/usr/lib/chromium/vk_swiftshader_icd.json"
    import onnxruntime as ort
    import onnxruntime_ep_webgpu as plugin

    builder = GraphBuilder()
    x, weight = builder.input(np.ones((128, 256), "f")), builder.constant(np.eye(256), "f")
    model = builder.model({builder.node("MatMul", x, weight): np.float32})
    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    options = ort.SessionOptions()
    options.add_provider_for_devices([d for d in ort.get_ep_devices() if "WebGpu" in d.ep_name], {})
    session = ort.InferenceSession(model.SerializeToString(), options)
    ratios = against(
        model, lambda: bare_loop_ms(session, builder.inputs), provider="webgpu", budget=15
    )
    check(
        "WebGPU over a bare loop that reads its output, within 10%",
        f"{ratios:.3f}",
        abs(ratios - 1) <= 0.1,
    )


BATCHES = [1, 2, 8, 16]
# What a user would write in the place of onnxprof. It prints each batch size's median call.
BARE_SCRIPT = f"""
import statistics, sys, time, numpy as np, onnxruntime as ort
session = ort.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
for batch in {BATCHES}:
    feed, times = {{"x": np.random.randn(batch, 3, 224, 224).astype("f")}}, []
    for _ in range(1 + int(sys.argv[2])):
        start = time.perf_counter()
        session.run(None, feed)
        times.append(time.perf_counter() - start)
    print(statistics.median(times[1:]) * 1e3)
"""


def time_main_command():
    """The seconds until its first figure and until its end, and its latencies."""
    words = ["resnet18", "--batch", *map(str, BATCHES), "--format=json", "--out", SCRATCH / "title"]
    started, pipe = time.perf_counter(), subprocess.PIPE
    with subprocess.Popen([*COMMAND, *words], stdout=pipe, stderr=pipe, text=True) as process:
        next(line for line in process.stderr if line.startswith("First result"))
        first_s = time.perf_counter() - started
        cases = json.loads(process.stdout.read())["cases"]
    return first_s, time.perf_counter() - started, [case["latency_ms"] for case in cases]


def main_command():
    bare = [sys.executable, "-c", BARE_SCRIPT, exported("resnet18")]
    firsts, ends, seconds, latencies = [], [], [], []
    for _ in range(5):
        bare_s, (first_s, end_s, ours_ms) = watched([*bare, 10])[2], time_main_command()
        firsts, ends = [*firsts, first_s / bare_s], [*ends, end_s / bare_s]
        seconds.append(end_s)
        latencies.append(np.divide(ours_ms, list(map(float, watched([*bare, 30])[1].split()))))
    check("its first figure over the script, 0.6", spread(firsts, 2), np.median(firsts) <= 0.6)
    figure = f"{spread(ends, 2)}, in {spread(seconds, 1)} s"
    check("its end over the script, 2", figure, np.median(ends) <= 2)
    for batch, ratios in zip(BATCHES, np.transpose(latencies), strict=True):
        met = abs(np.median(ratios) - 1) <= 0.03
        check(f"its latency at batch {batch} over a long loop, within 3%", spread(ratios), met)


def short_commands():
    builder = GraphBuilder()
    x, weight = builder.input(np.ones((1, 32, 40, 40), "f")), np.full((32, 32, 3, 3), 0.003, "f")
    for _ in range(5):
        x = builder.node("Conv", x, builder.constant(weight), pads=[1] * 4)
    onnx.save(builder.model({x: np.float32}), path := SCRATCH / "quick.onnx")
    quick = [onnxprof_json(path) for _ in range(5)]
    seconds, latency_ms = [row["seconds"] for row in quick], quick[0]["cases"][0]["latency_ms"]
    check(
        f"a {latency_ms:.1f} ms model, under 2 s",
        spread(seconds, 1),
        statistics.median(seconds) < 2,
    )
    seconds = onnxprof_json("resnet18", "--budget", 8)["seconds"]
    check("--budget 8, with starting and reporting, under 13 s", f"{seconds:.1f} s", seconds < 13)
    seconds = [watched([*COMMAND, "--help"])[2] for _ in range(9)]
    check("--help, under 0.5 s", spread(seconds, 2), statistics.median(seconds) < 0.5)


def dask():
    from distributed import LocalCluster

    options = {"provider": "cpu", "threads": 1, "budget": 3}
    with (
        LocalCluster(n_workers=0, dashboard_address=None) as cluster,
        cluster.get_client() as client,
    ):
        start = [
            sys.executable,
            "-m",
            "dask",
            "worker",
            cluster.scheduler_address,
            "--no-dashboard",
        ]
        worker = subprocess.Popen([*start, "--host", "127.0.0.1"], stderr=subprocess.DEVNULL)
        try:
            ratios = []
            for turn in range(8):
                ms = {
                    where: onnxprof.profile("resnet18", cluster=where, **options).cases.latency_ms[
                        0
                    ]
                    for where in (client, None)[:: 1 if turn % 2 else -1]
                }
                ratios.append(ms[client] / ms[None])
        finally:
            worker.terminate()
            worker.wait()
    check(
        "through Dask over local, within 5%",
        spread(ratios),
        abs(statistics.median(ratios) - 1) <= 0.05,
    )


if __name__ == "__main__":
    run([bare_loop, webgpu, main_command, short_commands, dask])
