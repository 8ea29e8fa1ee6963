"""Estimates how far a layer's time can differ between two cases by chance alone."""

from typing import Any

import numpy as np
import pandas as pd

from onnxprof.bench.statistics import DRIFT, SAME_WITHIN, TAIL, student_t, were_interleaved
from onnxprof.profiler.correction import corrected_us
from onnxprof.results.measurement import Measurement

# With fewer restarts than this, their spread says too little, and that of the turns is used.
MIN_RESTARTS = 3
# In one process a single kernel can be this much faster than in another.
ONE_PROCESS = 0.10
# A change under this share of all the kernels' time is not worth listing, even if it is real.
NEGLIGIBLE = 0.002


def change_noise_ms(pair: list[Measurement], keys: list[list[str]]) -> dict[str, float]:
    """Return the noise margin in ms for comparing each group of kernels between two cases.

    `keys[i][k]` names the group of kernel `k` in case `pair[i]`. With 95% confidence, no group
    whose speed is really unchanged differs by more than its margin.
    """
    names = list(dict.fromkeys([*keys[0], *keys[1]]))
    a, b = (
        _by_turn(m, kernel_keys).reindex(columns=names, fill_value=0)
        for m, kernel_keys in zip(pair, keys, strict=True)
    )
    error: Any
    larger: Any = np.maximum(a.median(), b.median())
    changes = (b.groupby(level=0).median() - a.groupby(level=0).median()).dropna()
    if were_interleaved(*pair) and len(changes) >= MIN_RESTARTS:
        error, freedom, allowance = changes.sem(), len(changes) - 1, SAME_WITHIN
    else:
        error, freedom = np.hypot(a.sem(), b.sem()), min(len(a), len(b)) - 1
        allowance = ONE_PROCESS + (0 if were_interleaved(*pair) else DRIFT)
    # With one turn there is no spread to go by, so only a change of half the time stands out.
    chance = student_t(freedom, TAIL / len(names)) * error if freedom else larger / 2
    noise = np.maximum(chance + allowance * larger, NEGLIGIBLE * larger.sum())
    return dict(zip(names, noise.tolist(), strict=True))


def _by_turn(measurement: Measurement, keys: list[str]) -> pd.DataFrame:
    """Return kernel times in ms, with a row per turn and a column per group named in `keys`.

    A row's index counts how often the worker process had been restarted before that turn.
    """
    times = pd.DataFrame(corrected_us(measurement) / 1e3).groupby(np.array(keys, object)).sum().T
    restarts = [turn.restart for turn in measurement.clockings or measurement.overheads]
    return times.set_axis(restarts or [0] * len(times))
