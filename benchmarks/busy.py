"""Whether kernel times can be believed beside other programs."""

from harness import BURSTS, STEADY, beside, check, exported, run, spread

import onnxprof

MODEL = "mobilenet_v3_small"
NETWORKS = ["resnet18", "efficientnet_b0", MODEL, "convnext_tiny", "vit_b_32"]
TRIALS = 3


def shares(name, threads, **options):
    result = onnxprof.profile(exported(name), provider="cpu", threads=threads, **options)
    return result.kernels["share"].to_numpy()


def moved_beside(programs, name, threads):
    """The share of the time that lands on other kernels than in an idle run, for each trial."""
    idle = shares(name, threads, budget=6)
    with beside(*programs):
        return [abs(shares(name, threads) - idle).sum() / 2 for _ in range(TRIALS)]


def steady():
    for name in NETWORKS:
        for threads in (1, 2):
            moved = moved_beside([STEADY] * 3, name, threads)
            what = f"{name}, {threads} threads, beside three burners, time that moved, under 8%"
            check(what, spread(moved), max(moved) < 0.08)


def bursts():
    for name in NETWORKS[:3]:
        moved = moved_beside([BURSTS] * 2, name, 2)
        check(f"{name} beside bursts, time that moved, under 8%", spread(moved), max(moved) < 0.08)


def false_alarms():
    results = [onnxprof.profile(exported(MODEL), provider="cpu") for _ in range(20)]
    alarms = sum("was busy" in "".join(result.findings) for result in results)
    seen = spread([result.cases["busy_share"][0] for result in results])
    check("idle runs called busy, at most 1 of 20", f"{alarms}; busy_share {seen}", alarms <= 1)


if __name__ == "__main__":
    run([steady, bursts, false_alarms])
