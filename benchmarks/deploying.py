"""Capacity against MLPerf's LoadGen, and activations against the growth of a process.

The first needs `pip install mlcommons-loadgen`.
"""

import json
import os
import queue
import re
import runpy
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
from harness import SCRATCH, check, exported, minilm, onnxprof_json, run

from tests.slow_models import written

LIMIT_MS, SECONDS = 50, 30
GROWTH = """
import json, sys, numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.enable_cpu_mem_arena = options.enable_mem_pattern = False
options.intra_op_num_threads = 2
session = ort.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"])
feed = {x["name"]: np.ones(x["shape"], x["dtype"]) for x in json.loads(sys.argv[2])}
read = lambda key: int(open("/proc/self/status").read().split(key)[1].split()[0]) * 1024 / 1e6
open("/proc/self/clear_refs", "w").write("5")
before = read("VmRSS:")
session.run(None, feed)
print(read("VmHWM:") - before)
"""


def server_p99_ms(session, feed, workers, rate):
    import mlperf_loadgen as loadgen

    waiting, folder = queue.SimpleQueue(), Path(tempfile.mkdtemp(dir=SCRATCH))

    def serve():
        while query := waiting.get():
            session.run(None, feed)
            loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(query, 0, 0)])

    threads = [threading.Thread(target=serve) for _ in range(workers)]
    for thread in threads:
        session.run(None, feed)
        thread.start()
    settings, log = loadgen.TestSettings(), loadgen.LogSettings()
    settings.scenario, settings.mode = loadgen.TestScenario.Server, loadgen.TestMode.PerformanceOnly
    settings.server_target_qps, settings.server_target_latency_ns = rate, LIMIT_MS * 10**6
    settings.min_duration_ms, settings.min_query_count = SECONDS * 1000, 1000
    log.log_output.outdir, log.enable_trace = str(folder), False
    system = loadgen.ConstructSUT(
        lambda queries: [waiting.put(q.id) for q in queries] and None, lambda: None
    )
    library = loadgen.ConstructQSL(1, 1, lambda _: None, lambda _: None)
    loadgen.StartTestWithLogSettings(system, library, settings, log)
    for _ in threads:
        waiting.put(None)
    summary = (folder / "mlperf_log_summary.txt").read_text()
    return int(re.search(r"99\.00 percentile latency \(ns\)\s*: (\d+)", summary)[1]) / 1e6


def capacity():
    result = onnxprof_json(
        "tune", minilm(), "--goal", "capacity", "--max-p99", LIMIT_MS, "--dim", "sequence_length=32"
    )
    print(*result["findings"], f"in {result['seconds']:.0f} s", sep="\n")
    for row in (row for row in result["cases"] if row["workers"]):
        print("        ", *(row[key] for key in ("case", "status", "p99_ms", "served_per_s")))
    best, ids = runpy.run_path(f"{result['folder']}/best.py"), np.arange(1000, 1032)[None]
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    for _ in range(2):
        p99 = server_p99_ms(best["session"](), feed, best["WORKERS"], result["best"]["rate"])
        check("LoadGen's p99 at the claimed rate", f"{p99:.1f} ms", p99 <= LIMIT_MS)


def activations():
    big = written("big_activations", SCRATCH)[0]
    for model, batch in (
        (exported("resnet18"), 1),
        (exported("resnet18"), 16),
        (minilm(), 1),
        (minilm(), 16),
        (big, 1),
    ):
        result = onnxprof_json(model, "--batch", batch, "--runs", 2, "--threads", 2)
        inputs = json.loads(Path(result["folder"], "profile.json").read_text())["measurements"][0][
            "inputs"
        ]
        command = [sys.executable, "-c", GROWTH, model, json.dumps(inputs)]
        # By default the C library reuses what the load freed, and keeps what the call frees.
        grown, by_default = (
            float(subprocess.check_output(command, env=os.environ | more))
            for more in ({"MALLOC_MMAP_THRESHOLD_": "65536"}, {})
        )
        reported = result["cases"][0]["activations_mb"]
        check(
            f"{model.name} at batch {batch}",
            f"{reported:.1f} and {grown:.1f} MB ({by_default:.1f} by default)",
            abs(reported - grown) <= max(0.2 * grown, 10),
        )
    named = [text for text in result["findings"] if "skip connection" in text]
    check("the skip connection is named", named, named)


if __name__ == "__main__":
    run([activations, capacity])
