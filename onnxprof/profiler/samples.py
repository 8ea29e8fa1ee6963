"""Finds how latency varies between the user's samples, and which kernels make the difference."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from onnxprof.bench.statistics import undisturbed
from onnxprof.profiler.tables import Tables, title

# Samples differ if the slowest takes this many times as long as the quickest, in nearly every pass.
DIFFERENT, NEARLY_EVERY = 1.25, 0.9
MIN_PASSES = 3


@dataclass(frozen=True)
class Contrast:
    """The quickest sample and the slowest, as rows of the table of samples."""

    quickest: "pd.Series[float]"
    slowest: "pd.Series[float]"
    # `layer`, `op_type`, `quickest_ms`, `slowest_ms` and `added_ms`, the most added first.
    kernels: pd.DataFrame
    # Each sample counts by its share of the calls, so a rare slow one adds little.
    mean_ms: float


def timed_samples(tables: Tables, index: int) -> pd.DataFrame:
    return tables.rows(tables.samples, index).dropna(subset="latency_ms")


def contrast(tables: Tables, index: int) -> Contrast | None:
    """Return a case's quickest and slowest input sample, or None if the gap is only noise."""
    measurement, rows = tables.measurements[index], timed_samples(tables, index)
    passes = np.array([ms for turn in undisturbed(measurement).turns for ms in turn.samples_ms])
    if len(passes) < MIN_PASSES:
        return None
    times_ms = rows["latency_ms"].to_numpy()
    quick, slow = measurement.extremes or (int(times_ms.argmin()), int(times_ms.argmax()))
    steady = np.mean(passes[:, slow] > passes[:, quick]) >= NEARLY_EVERY
    if not steady or times_ms[slow] < DIFFERENT * times_ms[quick]:
        return None
    kernel_rows = tables.kernels_of[index].itertuples() if index in tables.timed else ()
    kernels = pd.DataFrame(
        [
            (title(row), kernel.op_type, *(us / 1e3 for us in kernel.extremes_us))
            for row, kernel in zip(kernel_rows, measurement.kernels, strict=False)
            if kernel.extremes_us
        ],
        columns=["layer", "op_type", "quickest_ms", "slowest_ms"],
    )
    kernels["added_ms"] = kernels["slowest_ms"] - kernels["quickest_ms"]
    kernels = kernels.sort_values("added_ms", ascending=False, ignore_index=True)
    mean_ms = float(np.average(times_ms, weights=rows["share"]))
    return Contrast(rows.iloc[quick], rows.iloc[slow], kernels, mean_ms)


def by_shape(rows: pd.DataFrame) -> pd.DataFrame:
    """Summarize the table of input samples with one row for each input shape, the slowest last.

    A row has the number of samples, their share of all calls, and their min, mean and max latency.
    """
    groups = rows.assign(spent=rows["latency_ms"] * rows["share"]).groupby("shapes")
    frame = groups.agg(
        samples=("sample", "size"),
        share=("share", "sum"),
        spent=("spent", "sum"),
        least_ms=("latency_ms", "min"),
        most_ms=("latency_ms", "max"),
    )
    frame["mean_ms"] = frame["spent"] / frame["share"]
    return frame.sort_values("mean_ms").reset_index()
