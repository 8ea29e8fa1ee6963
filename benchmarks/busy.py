"""Whether kernel times can be believed beside other programs."""

import numpy as np
from harness import BURSTS, STEADY, beside, check, exported, run, spread

import onnxprof

MODEL = "mobilenet_v3_small"
LOADS = {"two steady programs": (STEADY, STEADY), "bursts": (BURSTS, BURSTS)}


def profile(**options):
    return onnxprof.profile(exported(MODEL), provider="cpu", threads=[1, 2], **options)


def shares(result):
    return [
        kernels["share"].to_numpy() for _, kernels in result.kernels.groupby("case", sort=False)
    ]


def kernel_times():
    idle = np.mean([shares(profile()) for _ in range(3)], axis=0)
    too_long = 0
    for name, programs in LOADS.items():
        with beside(*programs):
            results = [profile(budget=14) for _ in range(10)]
        for row, threads in enumerate((1, 2)):
            moved = [abs(shares(result)[row] - idle[row]).sum() / 2 for result in results]
            told = [each for each in moved if not np.isnan(each)]
            what = f"beside {name}, {threads} threads, time that moved, under 10%"
            check(what, f"{spread(told)}; told in {len(told)} of 10", max(told) < 0.1)
        for result in results:
            longest = result.kernels.groupby("case", sort=False)["time_ms"].max().to_numpy()
            too_long += (longest > result.cases["latency_ms"]).sum()
    check("kernels longer than their call in 20 runs", too_long, too_long == 0)


def false_alarms():
    results = [onnxprof.profile(exported(MODEL), provider="cpu") for _ in range(20)]
    alarms = sum("was busy" in "".join(result.findings) for result in results)
    seen = spread([result.cases["busy_share"][0] for result in results])
    check("idle runs called busy, at most 1 of 20", f"{alarms}; busy_share {seen}", alarms <= 1)


if __name__ == "__main__":
    run([kernel_times, false_alarms])
