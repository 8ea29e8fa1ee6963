"""`onnxprof run` on real programs, what recording costs, and a folder of real sentences."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import onnx
import onnx.parser
from harness import COMMAND, SCRATCH, check, onnxprof_json, run, spread, watched
from published import apps, optimum_export, sentences, speech, tokenized

from onnxprof.profiler.program.launcher import run_program

APPS = Path(__file__).parent / "apps"
START = "import onnxruntime, sys; onnxruntime.InferenceSession(sys.argv[1])"
# Plain and recorded calls alternate in one process, so that drift hits both alike.
CALLS = """
import json, resource, sys, time, numpy as np, onnxruntime as ort
session = ort.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
feeds = [{"x": np.ones((1, n), "f")} for n in range(1, int(sys.argv[2]) + 1)]
runs, seconds, peaks = (type(session).run, type(session).run.__wrapped__), [0, 0], []
for block in range(1000):
    for side, run in enumerate(runs):
        start = time.perf_counter()
        for index in range(1000 * block, 1000 * block + 1000):
            run(session, None, feeds[index % len(feeds)])
        seconds[side] += time.perf_counter() - start
    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
print(json.dumps([seconds[0] - seconds[1], peaks[-1] - peaks[50]]))
"""


def recorded(*command):
    out = SCRATCH / "out"
    _, text, *_ = watched([*COMMAND, "run", "--out", out, "--format=json", "--", *command])
    *printed, result = text.splitlines()
    program = json.loads((out / "profile.json").read_text())["program"]
    return "\n".join(printed).strip(), json.loads(result), program


def against_timers(*command):
    timers = os.environ["TIMERS"] = str(SCRATCH / "timers.json")
    usual = subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
    printed, result, program = recorded(*command)
    check("the usual output", repr(printed[:60]), printed == usual)
    for name, timed in json.loads(Path(timers).read_text()).items():
        row = next(row for row in result["sessions"] if row["model"] == name)
        check(
            f"{name}: calls", f"{row['calls']} of {timed['calls']}", row["calls"] == timed["calls"]
        )
        ratio = row["total_ms"] / timed["total_ms"]
        check(
            f"{name}: total over the timers', 0.95 to 1.05", f"{ratio:.3f}", abs(ratio - 1) < 0.05
        )
        ratio = row["replayed_ms"] / row["total_ms"]
        why = next((note for note in result["notes"] if note.startswith(f"{name} took")), "")
        explained = abs(ratio - 1) <= 0.15 or "What differed" in why
        check(f"{name}: replayed over recorded", f"{ratio:.3f} {why}", explained)
    # Whole runs vary by far more than 2%, so the cost is added up from its parts.
    timed_ms = sum(timed["total_ms"] for timed in json.loads(Path(timers).read_text()).values())
    around_ms = timed_ms - sum(row["total_ms"] for row in result["sessions"])
    share = (around_ms + start_ms(command[0])) / program["wall_ms"]
    check("time added at the start and around calls, under 2%", f"{share:.2%}", share < 0.02)


def start_ms(python):
    """What the recorder adds to importing the runtime and opening a session."""
    command, added = [python, "-c", START, negation()], []
    for _ in range(15):
        recorded_s = run_program(command, Path(tempfile.mkdtemp(dir=SCRATCH))).seconds
        added.append(1e3 * (recorded_s - timeit.timeit(lambda: subprocess.call(command), number=1)))
    print(f"       ms added at the start: {spread(added, 1)}")
    return max(statistics.median(added), 0)


def negation():
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[1, n] x) => (float[1, n] y) {y=Neg(x)}'
    onnx.save(onnx.parser.parse_model(text), SCRATCH / "negate.onnx")
    return SCRATCH / "negate.onnx"


def whisper():
    model = optimum_export("openai/whisper-tiny")
    against_timers(apps(), APPS / "transcribe.py", model, speech())


def silero():
    against_timers(apps(), APPS / "detect_speech.py", speech())


def million_calls():
    for shapes in (1, 5000):
        printed, result, _ = recorded(sys.executable, "-c", CALLS, negation(), shapes)
        (added_us, grown_mb), calls = json.loads(printed), result["sessions"][0]["calls"]
        check(f"{shapes} shapes: calls counted", calls, calls == 1_000_000)
        check(f"{shapes} shapes: µs added to a call, under 20", f"{added_us:.1f}", added_us < 20)
        check(f"{shapes} shapes: MB grown after 5% of them", f"{grown_mb:.1f}", grown_mb < 5)


def real_sentences():
    repository = "Xenova/all-MiniLM-L6-v2"
    folder = tokenized(repository, sentences(200), SCRATCH / "sentences")
    result = onnxprof_json(f"hf://{repository}/onnx/model.onnx", "--inputs", folder)
    times = [row["latency_ms"] for row in result["samples"] if row["latency_ms"]]
    figure = f"{len(result['samples'])} samples, {len(times)} timed, ms {spread(times)}"
    check("200 sentences", figure, not result["status"] and len(result["samples"]) == 200)


if __name__ == "__main__":
    run([whisper, silero, million_calls, real_sentences])
