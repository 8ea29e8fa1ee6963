"""Very large models, traces and reports."""

import shutil
import sys
import time
from pathlib import Path

import numpy as np
import onnx
from harness import COMMAND, SCRATCH, check, onnxprof_json, run, watched

import onnxprof
from onnxprof.graph.builder import GraphBuilder

BRIEFLY = ["--provider", "cpu", "--runs", 6]
TABS = {"overview": ".answer", "graph": ".box", "layers": "#kernel-table tbody tr"}


def over_2_gb():
    builder, width = GraphBuilder(), 8192
    x = builder.input(np.ones((1, width), "f"))
    for _ in range(9):
        x = builder.node("MatMul", x, builder.constant(0, "f"))
    model = builder.model({x: np.float32})
    with (SCRATCH / "weights").open("wb") as file:
        for index, tensor in enumerate(model.graph.initializer):
            place = {"location": "weights", "offset": file.tell(), "length": 4 * width * width}
            np.full((width, width), (1 + index) / width, "f").tofile(file)
            tensor.dims[:], tensor.data_location = [width, width], tensor.EXTERNAL
            tensor.ClearField("raw_data")
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
    onnx.save(model, SCRATCH / "large.onnx")
    result = onnxprof_json(SCRATCH / "large.onnx", "--batch", 1, 2, *BRIEFLY)
    size_gb = (SCRATCH / "weights").stat().st_size / 1e9
    (SCRATCH / "weights").unlink()
    met = result["status"] == 0 and len(result["kernels"]) == 18 and result["peak_mb"] < 1000
    check(f"a {size_gb:.1f} GB model, the parent under 1 GB", f"{result['peak_mb']:.0f} MB", met)


def long_model(nodes):
    builder = GraphBuilder()
    x = builder.input(np.ones((1, 16), "f"))
    for index in range(nodes):
        op = ("MatMul", "Sin", "Mul", "Cos")[index % 4]
        others = {"MatMul": [builder.constant(np.eye(16), "f")], "Mul": [x]}.get(op, [])
        x = builder.node(op, x, *others, name=f"block{index // 100}.unit{index // 4 % 25}.{op}")
    onnx.save(builder.model({x: np.float32}), path := SCRATCH / f"long{nodes}.onnx")
    return path


def analysis_s(nodes):
    """This process's own CPU time, from reading the model to writing the report."""
    model, started = long_model(nodes), time.process_time()
    onnxprof.profile(model, provider="cpu", threads=1, runs=6).save(SCRATCH / f"out{nodes}")
    return time.process_time() - started


def many_nodes():
    result = onnxprof_json(long_model(20_000))
    met = result["status"] == 0 and len(result["kernels"]) == 20_000
    check("20,000 nodes with default options, all traced", f"{result['seconds']:.0f} s", met)
    small, large = analysis_s(2000), analysis_s(20_000)
    check(
        "analysis of 2,000 and 20,000 nodes, at most 12 times",
        f"{small:.1f} s, {large:.1f} s",
        large <= 12 * small,
    )


def large_trace():
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(SCRATCH / "trace")
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = ort.InferenceSession(long_model(998), options, ["CPUExecutionProvider"])
    for _ in range(900):
        session.run(None, {"input0": np.ones((1, 16), "f")})
    trace = session.end_profiling()
    del session
    ours = watched([*COMMAND, "report", trace, "--out", SCRATCH / "trace-report"])
    theirs = watched([sys.executable, "-m", "onnxruntime.transformers.profiler", "--input", trace])
    if theirs[0]:
        raise RuntimeError(f"The runtime's summary failed; it needs transformers. {theirs[1]}")
    figures = f"{ours[2]:.1f} s against {theirs[2]:.1f} s"
    check("900,000 events, 4 times faster", figures, ours[0] == 0 and theirs[2] >= 4 * ours[2])
    check("in under 500 MB", f"{ours[3]:.0f} MB against {theirs[3]:.0f} MB", ours[3] < 500)


def large_report():
    from playwright.sync_api import sync_playwright

    small = onnxprof.profile("resnet18", batch=[1, 2, 8, 16], runs=20).save(SCRATCH / "small")
    size_mb = small.stat().st_size / 1e6
    check("ResNet-18's report, under 1 MB", f"{size_mb:.2f} MB", size_mb < 1)
    folder = onnxprof_json(long_model(12_500), "--batch", 1, 2, 3, 4, *BRIEFLY)["folder"]
    status, _, seconds, _ = watched([*COMMAND, "report", folder, "--out", SCRATCH / "rows"])
    report = SCRATCH / "rows" / "report.html"
    rows, size_mb = len(onnxprof.load(folder).kernels), report.stat().st_size / 1e6
    check(f"{rows:,} rows, built within 15 s", f"{seconds:.1f} s", status == 0 and seconds < 15)
    check("under 5 MB", f"{size_mb:.2f} MB", size_mb < 5)
    whole = Path(onnxprof_json(long_model(50_000), *BRIEFLY)["folder"])
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for name, path in (("in four cases", report), ("in one graph", whole / "report.html")):
            for tab, content in TABS.items():
                page.goto("about:blank")
                started = time.perf_counter()
                page.goto(f"{path.absolute().as_uri()}#{tab}")
                page.wait_for_selector(f"body.ready {content}")
                seconds = time.perf_counter() - started
                check(f"50,000 kernels {name}: {tab} within 2 s", f"{seconds:.2f} s", seconds < 2)


if __name__ == "__main__":
    run([over_2_gb, many_nodes, large_trace, large_report])
