"""Fits how time grows with the batch or another dimension: a fixed cost plus a cost per unit."""

import numpy as np
import pandas as pd

from onnxprof.profiler.blocks import titles
from onnxprof.profiler.tables import Tables, table
from onnxprof.results.columns import SCALING
from onnxprof.results.sweeps import labels, series, varying
from onnxprof.runtime.timers.trace import Floats

# Exponents of the size, with room for noise: 0 is a fixed cost and 1 is proportional.
_GROWTH = ((0.15, "fixed"), (0.85, "partly fixed"), (1.15, "proportional"), (np.inf, "superlinear"))
# A microsecond is the resolution of a trace.
FLOOR_MS = 1e-3
# Times under this are too close to the profiler's own cost to show how they grow.
MIN_FITTED_MS = 0.01


def swept_axes(tables: Tables) -> list[str]:
    """Return the size fields that differ between cases, such as `["batch", "dim sequence"]`."""
    sizes = ("batch", "dim ", "size")
    fields = sorted(f for f in varying(tables.measured.values()) if f.startswith(sizes))
    return [field for field in fields if series(tables.measured, field)]


def fit(sizes: Floats, times_ms: Floats) -> tuple[Floats, Floats]:
    """Fit `time = fixed + per_unit * size` to each row of times, minimizing relative error.

    Neither term may be negative. SciPy's `nnls` does the same, but takes 0.3 s to import.
    """
    scales = np.maximum(times_ms, FLOOR_MS)
    terms = np.column_stack([np.ones_like(sizes), sizes]) / scales[:, :, None]
    wanted = (times_ms / scales)[:, :, None]
    both = np.linalg.pinv(terms) @ wanted
    # Where one term would be negative, the other is fitted alone.
    fixed, per_unit = (np.linalg.pinv(terms * (both >= 0).swapaxes(1, 2)) @ wanted)[:, :, 0].T
    return fixed.clip(0), per_unit.clip(0)


def scaling_table(tables: Tables) -> pd.DataFrame:
    frames = []
    for axis in swept_axes(tables):
        groups = series(tables.measured, axis)
        names = labels([tables.measured[group[0]] for group in groups], without=axis, stable=True)
        for name, group in zip(names, groups, strict=True):
            sizes = np.array([tables.measured[index].amount(axis) for index in group], float)
            for level, times in _levels(tables, group).items():
                if not times.empty:
                    frame = _fitted(sizes, times)
                    frame["series"] = name or tables.measured[group[0]].model
                    frames.append(frame.assign(axis=axis.removeprefix("dim "), level=level))
    return table(pd.concat(frames, ignore_index=True) if frames else [], SCALING)


def _levels(tables: Tables, group: list[int]) -> dict[str, pd.DataFrame]:
    """Return tables of times in ms under "model", "op_type" and "kernel", with a column per case.

    `group` holds the cases' indices. An operator type or kernel is left out unless every case has
    it.
    """
    latency = pd.DataFrame([[tables.trusted_ms.get(i) for i in group]], ["latency"], group, float)
    levels = {"model": latency.dropna()}
    if all(index in tables.timed for index in group):
        frames = [tables.kernels_of[index] for index in group]
        names = list(map(titles, frames))
        for level, keys in (("op_type", [f["op_type"] for f in frames]), ("kernel", names)):
            columns = [f["time_ms"].groupby(k).sum() for f, k in zip(frames, keys, strict=True)]
            times = pd.concat(columns, axis=1, keys=group).dropna()
            levels[level] = times.iloc[np.argsort(-times.to_numpy()[:, -1], kind="stable")]
    return levels


def _fitted(sizes: Floats, times: pd.DataFrame) -> pd.DataFrame:
    values = times.to_numpy(float)
    fixed, per_unit = fit(sizes, values)
    exponent = np.full(len(values), np.nan)
    if (sizes > 0).sum() > 1:
        logs = np.log(np.maximum(values[:, sizes > 0], FLOOR_MS))
        exponent = np.polyfit(np.log(sizes[sizes > 0]), logs.T, 1)[0]
    exponent[values.min(axis=1) < MIN_FITTED_MS] = np.nan
    growth = [next((word for top, word in _GROWTH if power < top), None) for power in exponent]
    columns = {"fixed_ms": fixed, "per_unit_ms": per_unit, "exponent": exponent, "growth": growth}
    return pd.DataFrame({"name": times.index, **columns})
