"""Groups the kernels of repeated blocks, such as `layers.*.mlp.down_proj`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import pandas as pd

from onnxprof.graph.op_types import family
from onnxprof.profiler.roofline import resolved_ms
from onnxprof.results.measurement import Kernel

MIN_REPEATS = 3
# A kernel is an outlier if it is this many times slower or faster than its group's median, and
# if that difference is this many times its own spread and this share of the whole call.
OUTLIER_FACTOR, OUTLIER_SPREADS, OUTLIER_SHARE = 1.5, 3, 0.002
_NUMBER = re.compile(r"([A-Za-z]*[./_\[]|[A-Za-z]+)\d+")


def _patterns(name: str) -> Iterator[tuple[str, bool]]:
    """Yield a wildcard pattern for each number in a name: `layers.3.mlp` gives `layers.*.mlp`.

    Each pattern comes with a bool, which is True if the number was at the end of the name.
    """
    for match in _NUMBER.finditer(name):
        # Some exporters write a block's name twice.
        first, *rests = name.split(match[0])
        starred = first + "".join(
            (match[0] if x[:1].isdecimal() else f"{match[1]}*") + x for x in rests
        )
        yield starred, match.end() == len(name)


def titles(kernels: pd.DataFrame) -> "pd.Series[str]":
    """Return each kernel's display name: its main ONNX layer's name, or else the kernel's own."""
    return kernels["layers"].str[0].where(kernels["layers"].str.len() > 0, kernels["kernel"])


def block_names(kernels: Sequence[Kernel]) -> list[str | None]:
    """Return the pattern that each kernel shares with its copies in the model's other blocks.

    An example is `layers.*.mlp`. A kernel that is not repeated gets None.
    """
    names = [kernel.main_layer for kernel in kernels]
    shapes = [str((kernel.outputs, kernel.parameter_bytes)) for kernel in kernels]
    groups: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for index, kernel in enumerate(kernels):
        for pattern, last in dict(_patterns(names[index])).items():
            # A number at the end is often only a counter, so there the shapes must agree too.
            groups[pattern, family(kernel.op_type), shapes[index] if last else ""].append(index)
    block_of: list[str | None] = [None] * len(kernels)
    used: Counter[str] = Counter()
    for key in sorted(groups, key=lambda key: (bool(key[2]), -len(groups[key]))):
        members = [index for index in groups[key] if block_of[index] is None]
        alike = max(Counter(shapes[index] for index in members).values(), default=0)
        if len({names[index] for index in members}) >= MIN_REPEATS and 2 * alike > len(members):
            used[pattern := key[0]] += 1
            for index in members:
                block_of[index] = pattern if used[pattern] == 1 else f"{pattern} #{used[pattern]}"
    return block_of


def _outliers(kernels: pd.DataFrame) -> "pd.Series[float]":
    """Find the kernels that are much slower or faster than the same kernel in other model blocks.

    Return each outlier's time divided by the median time of that kernel over all the blocks.
    """
    times_ms = kernels["time_ms"]
    median_ms = times_ms.groupby(kernels["block"].fillna("")).transform("median")
    noise_ms = OUTLIER_SPREADS * kernels["spread_ms"].fillna(0)
    least_ms = noise_ms.clip(lower=OUTLIER_SHARE * times_ms.sum())
    ratio = (times_ms / median_ms)[
        kernels["block"].notna() & (median_ms > 0) & ((times_ms - median_ms).abs() > least_ms)
    ]
    return ratio[~ratio.between(1 / OUTLIER_FACTOR, OUTLIER_FACTOR)]


def _usual_shape(shapes: "pd.Series[str]") -> str:
    """Return the most common of a group's shapes, marked as an example if there are others."""
    (shape, _), *others = Counter(shapes).most_common()
    return f"e.g. {shape.removeprefix('e.g. ')}" if shape and others else shape


def by_block(kernels: pd.DataFrame) -> pd.DataFrame:
    """Merge the rows of repeated kernels, such as `layers.*.mlp`, and sort the slowest first.

    The column `odd` lists each group's outliers, as (name, time divided by the group's median).
    """
    grouped, blocks = kernels["block"].notna(), kernels["block"].astype(object)
    names: Any = titles(kernels)
    odd: dict[Any, list[tuple[str, float]]] = defaultdict(list)
    index: Any
    for index, ratio in _outliers(kernels).sort_values(ascending=False).items():
        odd[blocks[index]].append((names[index], ratio))
    rows = kernels.assign(name=blocks.where(grouped, names), place=kernels.index)
    groups = rows.groupby(blocks.where(grouped, rows["place"]), sort=False)
    frame = groups[["name", "pattern", "operator", "kind", "place"]].first()
    shapes = kernels["shape"].fillna("")
    usual = {block: _usual_shape(members) for block, members in shapes.groupby(blocks)}
    own = shapes[frame["place"]]
    frame["shape"] = [usual.get(key, shape) for key, shape in zip(frame.index, own, strict=True)]
    frame = frame.join(groups[["time_ms", "spread_ms", "share", "flops"]].sum(min_count=1))
    frame["repeats"], frame["resolved"] = groups.size(), groups["resolved"].any()
    frame["members"] = groups["layers"].agg(lambda lists: list(chain(*lists)))
    frame["first"] = names[frame["place"]].to_numpy()
    frame["odd"] = pd.Series([odd.get(key, []) for key in frame.index], frame.index)
    frame["gflops_per_s"] = frame["flops"].astype(float) / resolved_ms(frame) / 1e6
    return frame.sort_values("time_ms", ascending=False, kind="stable", ignore_index=True)
