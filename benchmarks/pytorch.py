"""PyTorch's latency and layers against a bare `inference_mode` loop."""

import functools
import multiprocessing
import statistics
import time

from harness import check, interleaved_with, run, spread

from onnxprof.commands.profile import profile
from onnxprof.results.settings import make_settings

THREADS, TRIALS = 2, 3


@functools.cache
def _loaded(name, batch):
    import torch

    from onnxprof.inputs.sources.export_job import ExportJob
    from onnxprof.inputs.sources.torchvision_model import build

    torch.set_num_threads(THREADS)
    built = build(ExportJob("torchvision", name))
    return built.module.eval(), torch.randn(batch, *built.inputs[0].shape[1:])


def _bare_ms(name, batch):
    import torch

    module, x = _loaded(name, batch)
    times, end = [], time.perf_counter() + 0.15
    with torch.inference_mode():
        while len(times) < 2 or time.perf_counter() < end:
            start = time.perf_counter()
            module(x)
            times.append((time.perf_counter() - start) * 1e3)
    time.sleep(0.1)
    return statistics.median(times[1:])


def _trial(name, batch):
    """Over the loop's time: the latency, the layers' sum, and what the clocks cost."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        loop = functools.partial(pool.apply, _bare_ms, (name, batch))
        budget = 20 + 40 * loop() / 1e3
        options = {"provider": "torch", "batch": batch, "threads": THREADS, "budget": budget}
        result, bare_ms = interleaved_with(loop, profile, [name], make_settings(options))
    turns, case = result._recording.measurements[0].turns, result.cases.iloc[0]
    latency = statistics.median(
        statistics.median(turn.calls_ms) / ms for turn, ms in zip(turns, bare_ms, strict=False)
    )
    bare = statistics.median(bare_ms)
    return latency, case.kernels_ms / bare, (case.raw_kernels_ms - case.kernels_ms) / bare


def against_bare_loop(name):
    for batch in (1, 8):
        trials = 1 if (name, batch) == ("vit_b_16", 8) else TRIALS
        latency, layers, clocks = zip(*(_trial(name, batch) for _ in range(trials)), strict=True)
        for what, ratios, within in (("latency", latency, 0.05), ("layers", layers, 0.15)):
            met = abs(statistics.median(ratios) - 1) <= within
            check(f"{name} at batch {batch}, {what} over the loop's", spread(ratios), met)
        print(f"       the clocks, which were subtracted: {max(clocks):.2%} of a call")


def resnet18():
    against_bare_loop("resnet18")


def mobilenet_v3_small():
    against_bare_loop("mobilenet_v3_small")


def vit_b_16():
    against_bare_loop("vit_b_16")


if __name__ == "__main__":
    run([resnet18, mobilenet_v3_small, vit_b_16])
