"""Whether a profile names the cause of a reported slow case, and how near `tune` gets to its fix.

    python benchmarks/causes.py PART...

CASES=NAME,NAME in the environment chooses cases. Whether a finding names the cause is for a reader
to judge, so the first two are printed under the case's own description.
"""

import os
import runpy
import statistics
import subprocess
import sys
import textwrap
import time
from functools import partial
from pathlib import Path
from timeit import timeit

import numpy as np
from harness import SCRATCH, bare_session, check, exported, minilm, onnxprof_json, run, spread

# isort: split
import reported_models
import reported_programs
import slow_work
from fixes import speed_up
from slow_work import CASES, PROGRAMS, saved

from onnxprof.passes.registry import PASSES
from onnxprof.profiler.diagnostic import ExperimentDiagnostic
from onnxprof.profiler.findings import DIAGNOSTICS
from onnxprof.profiler.program.launcher import run_program

APP = Path(__file__).with_name("apps") / "reported.py"
LOSSY = ("boxes_beside_scores", "gru_stays_float", "voice_synthesis")
BUDGET_S = 40
# The findings that a healthy model must not get.
FAULTS = {"repeated_work", "unread_outputs", "loop", "copies", "python_function"}
FAULTS |= {"repeated_calls", "mixed_ranges", *(key for key in PASSES if PASSES[key].screening)}
FAULTS |= {key for key in DIAGNOSTICS if isinstance(DIAGNOSTICS[key], ExperimentDiagnostic)}


def names(*modules):
    chosen = os.environ.get("CASES", "").split(",")
    own = [name for name in CASES | PROGRAMS if any(name in vars(x) for x in modules)]
    return [name for name in own if name in chosen or chosen == [""]]


def files(name):
    """The slow model and the fixed one, each with its inputs."""
    slow, fixed, feed = CASES[name]()
    fixed, fixed_feed = (slow, fixed) if isinstance(fixed, dict) else (fixed, feed)
    for stem, model, arrays in ((name, slow, feed), (f"{name}.fixed", fixed, fixed_feed)):
        np.savez(inputs := SCRATCH / f"{stem}.npz", **arrays)
        yield saved(SCRATCH, stem, (model, arrays))[0], inputs


def profiled(name, fixed=False):
    if name in PROGRAMS:
        return onnxprof_json("run", "--", sys.executable, APP, name, SCRATCH, *["fixed"] * fixed)
    model, inputs = list(files(name))[fixed]
    return onnxprof_json(model, "--inputs", inputs)


def tuned_models():
    for name in filter(CASES.__contains__, names(slow_work, reported_models)):
        (model, inputs), (fixed, fixed_inputs) = files(name)
        flags = ["--inputs", inputs, "--budget", BUDGET_S, *["--max-error", 0.05] * (name in LOSSY)]
        result = onnxprof_json("tune", model, "--goal", "latency", *flags)
        best, threads = (
            runpy.run_path(f"{result['folder']}/best.py")["session"](),
            result["cases"][0]["threads"],
        )
        feeds = [[dict(np.load(path))] * 8 for path in (inputs, fixed_inputs)]
        original, reference = bare_session(model, threads), bare_session(fixed, threads)
        gain, speed = (
            speed_up(original, best, feeds[0], 7),
            speed_up(reference, best, feeds[1], 7, feeds[0]),
        )
        figure = f"{speed:.2f}, a gain of {gain:.2f} through {result['best']['fixes']}"
        check(f"{name}: best.py over the fixed version's speed, from 0.8", figure, speed >= 0.8)


def tuned_programs():
    for name in ("unread_output", "optimiser_off"):
        command = [sys.executable, APP, name, SCRATCH]
        recorded = onnxprof_json("run", "--runs", 3, "--", *command)["folder"]
        result = onnxprof_json("tune", recorded, "--threads", 1, "--budget", BUDGET_S)
        *_, fixed, feed = PROGRAMS[name](SCRATCH)
        fixed(feed)
        runpy.run_path(f"{result['folder']}/best.py")["apply"]()
        slow = PROGRAMS[name](SCRATCH)[0]
        ratios = [
            timeit(partial(fixed, feed), number=20) / timeit(partial(slow, feed), number=20)
            for _ in range(9)
        ]
        speed = statistics.median(ratios)
        check(
            f"{name}: under best.py, over the fixed version's speed, from 0.8",
            f"{speed:.2f}",
            speed >= 0.8,
        )


def findings():
    for name in names(slow_work, reported_models, reported_programs):
        print(f"{name}: {' '.join((CASES | PROGRAMS)[name].__doc__.split())}")
        for row in profiled(name)["causes"][:2]:
            text = textwrap.fill(f"{row['cause']}: {row['text']}", 150)
            print(textwrap.indent(text, "    "), flush=True)


def no_false_causes():
    results = {path.name: onnxprof_json(path) for path in (exported("resnet18"), minilm())}
    for name, result in (results | {x: profiled(x, fixed=True) for x in names(slow_work)}).items():
        causes = {row["cause"]: row["text"] for row in result["causes"] if row["cause"] in FAULTS}
        check(f"no finding by experiment in {name}", causes, not causes)


def sampling():
    """A function of 2, 8 and 40 ms between calls, against the program's own timer."""
    app, model = APP.with_name("slow_function.py"), exported("resnet18")
    for work_ms in (2, 8, 40):
        command = [sys.executable, app, model, work_ms, own := SCRATCH / "own.txt", 100]
        result = onnxprof_json("run", "--runs", 1, "--", *command)
        own_s, whole_s = map(float, own.read_text().split())
        sampled_ms = next(x["total_ms"] for x in result["functions"] if x["function"] == "prepare")
        shares = f"{sampled_ms / 1e3 / whole_s:.1%} sampled, {own_s / whole_s:.1%} timed"
        check(
            f"{work_ms} ms, within 5 points",
            shares,
            abs(sampled_ms / 1e3 - own_s) <= 0.05 * whole_s,
        )


def _overhead(calls, pairs):
    app, ratios = APP.with_name("slow_function.py"), []
    command = list(
        map(str, [sys.executable, app, exported("resnet18"), 8, SCRATCH / "own.txt", calls])
    )
    for index in range(pairs):
        (folder := SCRATCH / f"recorded-{calls}-{index}").mkdir()
        seconds = {}
        for recorded in (index % 2, 1 - index % 2):
            started = time.perf_counter()
            run_program(command, folder) if recorded else subprocess.run(command, check=True)
            seconds[recorded] = time.perf_counter() - started
        ratios.append(seconds[1] / seconds[0])
    what = f"a program of {seconds[0]:.0f} s, recorded over plain, under 1.03"
    check(what, spread(ratios), statistics.median(ratios) < 1.03)


def short_overhead():
    _overhead(100, 12)


def long_overhead():
    _overhead(400, 6)


if __name__ == "__main__":
    tuned = [tuned_models, tuned_programs]
    run([findings, *tuned, no_false_causes, sampling, short_overhead, long_overhead])
