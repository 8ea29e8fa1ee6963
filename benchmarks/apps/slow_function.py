"""Calls a model after some work in Python, which it times itself: MODEL MS FILE CALLS."""

import sys
import time
from pathlib import Path

started = time.perf_counter()
import numpy as np  # noqa: E402
import onnxruntime as ort  # noqa: E402


def prepare(steps):
    total = sum(step * step % 7 for step in range(steps))
    return np.full((1, 3, 224, 224), total % 3, "f")


session, own_s = ort.InferenceSession(sys.argv[1]), 0.0
for _ in range(int(sys.argv[4])):
    start = time.perf_counter()
    image = prepare(16_000 * int(sys.argv[2]))
    own_s += time.perf_counter() - start
    session.run(None, {session.get_inputs()[0].name: image})
Path(sys.argv[3]).write_text(f"{own_s} {time.perf_counter() - started}")
