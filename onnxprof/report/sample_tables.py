"""Tables on a case that ran many of the user's samples."""

from onnxprof.bench.number_format import number, percent
from onnxprof.inputs.samples import evenly
from onnxprof.profiler.samples import DIFFERENT, by_shape, contrast, timed_samples
from onnxprof.profiler.tables import Tables
from onnxprof.report.summary import Table, titled

MAX_SHAPES = 8
MAX_SLOWEST = 5
MAX_LAYERS = 5
# A layer is listed if it makes this share of the difference.
WORTH_LISTING = 0.02


def every_sample(tables: Tables, index: int) -> Table:
    rows = timed_samples(tables, index).sort_values("latency_ms", ascending=False)
    columns = {
        "<sample": rows["sample"],
        "ms": map(number, rows["latency_ms"]),
        "share of calls": map(percent, rows["share"]),
        "<shapes": rows["shapes"],
    }
    return Table.of("Samples", columns, why_none_is_slowest(tables, index))


def why_none_is_slowest(tables: Tables, index: int) -> str:
    rows = timed_samples(tables, index)
    if rows["shapes"].nunique() != 1 or contrast(tables, index):
        return ""
    return (
        f"No sample is named the slowest: all {len(rows):,} have one shape, and none was shown to "
        f"take {DIFFERENT - 1:.0%} longer than another consistently."
    )


def sample_tables(tables: Tables, index: int) -> list[Table]:
    if (rows := timed_samples(tables, index)).empty:
        return []
    details = []
    if len(shapes := by_shape(rows)) > 1:
        places = [*evenly(list(range(len(shapes) - 1)), MAX_SHAPES - 1), len(shapes) - 1]
        shown = shapes.iloc[places]
        columns = {
            "<shapes": shown["shapes"],
            "samples": map(str, shown["samples"]),
            "share of calls": map(percent, shown["share"]),
            "ms": map(number, shown["mean_ms"]),
        }
        note = f"These are {len(shown)} of {len(shapes)} shapes." * (len(shown) < len(shapes))
        details.append(Table.of(titled("Latency by shape", tables, index), columns, note))
    ranked = rows.sort_values("latency_ms", ascending=False)
    shown = ranked.iloc[[*range(min(MAX_SLOWEST, len(ranked) - 1)), -1]]
    columns = {
        "<sample": shown["sample"],
        "<shapes": shown["shapes"],
        "ms": map(number, shown["latency_ms"]),
    }
    mean = "mean" if rows["share"].nunique() == 1 else "mean, weighted by their calls,"
    mean_ms = (rows["latency_ms"] * rows["share"]).sum() / rows["share"].sum()
    note = (
        f"Each time is a sample's median, and the {mean} of all {len(rows):,} is {number(mean_ms)} "
        "ms. The overall latency comes from whole passes through the samples, so it can differ. "
        "All are in samples.csv."
    )
    # Among samples of one shape, some are the slowest by chance alone.
    if (differing := contrast(tables, index)) or len(shapes) > 1:
        title = titled("The slowest samples, and the fastest", tables, index)
        details.append(Table.of(title, columns, note))
    if differing and len(kernels := differing.kernels):
        kernels = kernels[kernels["added_ms"] >= WORTH_LISTING * kernels["added_ms"].sum()]
        kernels = kernels[:MAX_LAYERS]
        columns = {
            "<layer": kernels["layer"],
            "<type": kernels["op_type"],
            "ms in fastest sample": map(number, kernels["quickest_ms"]),
            "ms in slowest sample": map(number, kernels["slowest_ms"]),
        }
        title = titled("Layers that take longer in the slowest sample", tables, index)
        details.append(Table.of(title, columns))
    return details
