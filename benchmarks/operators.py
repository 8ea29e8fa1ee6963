"""`onnxprof ops`: its coverage, its running time, and its figures against bare loops."""

import statistics

from harness import bare_loop_ms, bare_session, check, interleaved_with, onnxprof_json, run

from onnxprof.commands.ops import ops
from onnxprof.profiler.opbench import graphs, suites
from onnxprof.profiler.opbench.shapes import DTYPES, PASSES
from onnxprof.results.settings import make_settings

ONCE = ["--provider", "cpu", "--batch", 1, "--runs", 1, "--warmup", 0]


def coverage():
    rows = [
        row
        for suite in ("conv-resnet50", "conv-inception", "conv-convnet", "conv-3d")
        for row in onnxprof_json("ops", suite, "--pass", *PASSES, *ONCE)["ops"]
    ]
    good = [row for row in rows if row["status"] == "ok"]
    figures = f"{len(good)} of {len(rows)}; worst error {max(row['error'] for row in good):.1e}"
    check("47 shapes in three passes", figures, len(good) == 47 * 3)
    rows = onnxprof_json("ops", "conv-resnet50", "--dtype", *DTYPES, *ONCE)["ops"]
    good = [row for row in rows if row["status"] == "ok"]
    check("every type on conv-resnet50", f"{len(good)} of {len(rows)}", len(good) == len(rows))


def defaults():
    for arguments in ("conv-resnet50", "add-quantized --threads 1 2"):
        result = onnxprof_json("ops", *arguments.split())
        met = result["status"] == 0 and result["seconds"] < 180
        check(f"ops {arguments}, under 3 minutes", f"{result['seconds']:.0f} s", met)


def bare_loops():
    for suite, name in (("conv-resnet50", "256to256_14_k3s1"), ("add-quantized", "256x256x256")):
        (entry,) = (entry for entry in suites.find(suite) if entry.name == name)
        built = graphs.build(entry.shape, "forward", "fp32")
        session = bare_session(built.model.SerializeToString(), 1)
        settings = make_settings({"provider": "cpu", "threads": 1, "budget": 10})
        result, bare_ms = interleaved_with(
            lambda session=session, built=built: bare_loop_ms(session, built.inputs),
            *(ops, suite, settings, None, "fp32", name),
        )
        row = result.ops.iloc[0]
        over_bare = (row["time_ms"] + row["layout_ms"]) / statistics.median(bare_ms)
        check(
            f"{name} and its layout changes over a bare loop, within 10%",
            f"{over_bare:.2f}",
            abs(over_bare - 1) <= 0.1,
        )


def extracted():
    result = onnxprof_json("ops", "resnet18", "--provider", "cpu")
    alone = sum(row["time_ms"] * len(row["layers"]) for row in result["ops"] if row["name"] != "fc")
    in_model = [k for k in result["kernels"] if k["case"] == result["cases"][0]["case"]]
    in_place = sum(kernel["time_ms"] for kernel in in_model if kernel["op_type"] == "Conv")
    figures = f"{alone:.1f} ms against {in_place:.1f} ms"
    check(
        "ResNet-18's convolutions alone and in place, within 15%",
        figures,
        abs(alone / in_place - 1) <= 0.15,
    )


if __name__ == "__main__":
    run([coverage, defaults, bare_loops, extracted])
