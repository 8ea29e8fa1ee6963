"""Whether kernel times can be believed beside other programs."""

from harness import BURSTS, STEADY, beside, check, exported, run, spread

import onnxprof

MODEL = "mobilenet_v3_small"
NETWORKS = ["resnet18", "efficientnet_b0", MODEL, "convnext_tiny", "vit_b_32"]
TRIALS = 3


def shares(name, threads):
    result = onnxprof.profile(exported(name), provider="cpu", threads=threads)
    return result.kernels["share"].to_numpy()


def compare_beside(programs, words, name, threads):
    """Check the share of the time that lands on other kernels than in the idle run just before."""
    idle, busy = [shares(name, threads)], []
    for _ in range(TRIALS):
        with beside(*programs):
            busy.append(shares(name, threads))
        idle.append(shares(name, threads))
    moved, by_chance = (
        [abs(a - b).sum() / 2 for a, b in zip(idle, others, strict=False)]
        for others in (busy, idle[1:])
    )
    what = f"{name}, {threads} threads, beside {words}, time that moved, under 8%"
    check(what, f"{spread(moved)}; between idle runs {spread(by_chance)}", max(moved) < 0.08)


def steady():
    for name in NETWORKS:
        for threads in (1, 2):
            compare_beside([STEADY] * 3, "three busy programs", name, threads)


def bursts():
    for name in NETWORKS[:3]:
        compare_beside([BURSTS] * 2, "bursts", name, 2)


def false_alarms():
    results = [onnxprof.profile(exported(MODEL), provider="cpu") for _ in range(20)]
    alarms = sum("was busy" in "".join(result.findings) for result in results)
    seen = spread([result.cases["busy_share"][0] for result in results])
    check("idle runs called busy, at most 1 of 20", f"{alarms}; busy_share {seen}", alarms <= 1)


if __name__ == "__main__":
    run([steady, bursts, false_alarms])
