"""Describes a selection of rows from the table of kernels, for use in findings."""

from collections.abc import Sequence
from typing import Any

from onnxprof.bench.number_format import number, percent
from onnxprof.profiler.blocks import titles
from onnxprof.profiler.kinds import NORMALIZATION, OTHER
from onnxprof.profiler.roofline import AT_PEAK
from onnxprof.profiler.tables import Tables, title
from onnxprof.results.case import Case
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.text import counted, some

# About what the runtime spends on dispatching a few kernels.
TINY_MS = 0.01
# A kind or a source line with under this share of the main one's time is not named beside it.
MINOR_SHARE = 0.33
# Dense convolutions are just "convolutions", unless other kinds of them take this share.
OTHER_CONVS_SHARE = 0.05
_IN_SENTENCES = {
    "conv": "convolutions",
    "dense conv": "convolutions",
    "pointwise conv": "pointwise convolutions",
    "depthwise conv": "depthwise convolutions",
    "grouped conv": "grouped convolutions",
    "transposed conv": "transposed convolutions",
    "MatMul": "MatMuls",
    "weight MatMul": "MatMuls with weights",
    "attention MatMul": "attention MatMuls",
    "elementwise": "elementwise operators",
    "activation": "activation functions",
    "reduction": "reductions",
    "type conversion": "type conversions",
    "recurrent": "recurrent layers",
    NORMALIZATION: "normalization",
    OTHER: "other operators",
}


def slowest_layers(rows: Any) -> list[str]:
    return list(titles(rows.sort_values("time_ms", ascending=False)))


def cost_text(rows: Any) -> str:
    return f"{number(rows['time_ms'].sum())} ms ({percent(rows['share'].sum())} of kernel time)"


def types_text(rows: Any) -> str:
    return some(_by_time(rows, "operator").index)


def count_text(rows: Any, kernels: Any) -> str:
    """Count `rows` among all the `kernels` of their kinds, as in `9 of 15 such kernels take`."""
    alike = int(kernels["kind"].isin(rows["kind"]).sum())
    verb = "takes" if len(rows) == 1 else "take"
    if len(rows) < alike:
        return f"{len(rows):,} of {alike:,} such kernels {verb}"
    return f"{counted(alike, 'kernel')} {verb}"


def _by_time(rows: Any, column: str) -> Any:
    return rows.groupby(column)["time_ms"].sum().sort_values(ascending=False)


def _main_values(rows: Any, column: str) -> list[str]:
    """Return the one or two values of a column that have most of the kernels' time."""
    times_ms = _by_time(rows, column)
    return list(times_ms.index[times_ms >= MINOR_SHARE * times_ms.max()][:2])


def main_value_by(rows: Any, key: str, column: str) -> dict[str, str]:
    """Map each value of the column `key` to the value of `column` that has most of its time."""
    return dict(rows.groupby([key, column])["time_ms"].sum().sort_values().index.tolist())


def main_kinds(rows: Any) -> list[str]:
    return _main_values(rows, "kind")


def kind_text(kind: str, kernels: Any) -> str:
    """Return a kind's name for use in a sentence, distinct from those of the other `kernels`."""
    others = kernels["kind"].str.endswith("conv") & (kernels["kind"] != kind)
    if kind == "dense conv" and kernels["share"][others].sum() >= OTHER_CONVS_SHARE:
        return "standard convolutions"
    return _IN_SENTENCES.get(kind, kind)


def operation_text(rows: Any, kernels: Any) -> str:
    """Say what some of the `kernels` do, by kinds and operators: `normalization (Div, Sub)`."""
    kinds = main_kinds(rows)
    operators = types_text(rows[rows["kind"].isin(kinds)])
    if OTHER in kinds:
        return operators
    is_named = (
        all(kind.endswith(("conv", "MatMul")) for kind in kinds) and "Einsum" not in operators
    )
    names = " and ".join(kind_text(kind, kernels) for kind in kinds)
    return names + ("" if is_named else f" ({operators})")


def example_text(rows: Any, lead: str = "") -> str:
    """Describe the slowest kernel of `rows` after the words `lead`, with any likely cause."""
    row = next(rows.nlargest(1, "time_ms").itertuples())
    lead = lead or ("The slowest is" if len(rows) > 1 else "That kernel is")
    is_renamed = row.op_type.removeprefix("Fused") != row.operator
    operator = f"{row.operator}, run as {row.op_type}" if is_renamed else row.operator
    facts = ": ".join(x for x in (operator, row.shape) if isinstance(x, str))
    text = f"{lead} {title(row)} ({facts})"
    if row.calls >= 2:
        text += f", which runs {row.calls:,.0f} times in a call"
    if isinstance(row.implementation_note, str) and not row.ceiling_share >= AT_PEAK:
        text += f". Likely cause: {row.implementation_note}"
        if isinstance(row.implementation, str):
            text += f" (inferred implementation: {row.implementation})"
    return f"{text}."


def source_text(tables: Tables, index: int, layers: Sequence[str]) -> list[str]:
    """Return the source lines that account for most of these layers' time, each with its text."""
    if not layers:
        return []
    kernels, all_rows = tables.measurements[index].kernels, tables.kernels_of[index]
    names = set(layers)
    rows = all_rows[[not names.isdisjoint(kernel.layers or [kernel.name]) for kernel in kernels]]
    texts = list[str]()
    for line in _main_values(rows, "source"):
        slowest: Any = rows["time_ms"][rows["source"] == line].idxmax()
        (_, code), *definitions = kernels[slowest].source_lines
        shares = all_rows["share"][all_rows["source"] == line]
        whose = (
            f"all {len(shares):,} kernels from this line take" if len(shares) > 1 else "it takes"
        )
        defined = [] if texts else [f"Defined at {at}: {text}" for at, text in definitions]
        texts += [
            f"Source {line} ({whose} {percent(shares.sum())}): {code}".removesuffix(": "),
            *defined,
        ]
    return texts


def is_mostly(rows: Any, chosen: Any) -> bool:
    """Return whether the rows picked by the mask `chosen` take over half of the total `time_ms`."""
    return bool(rows["time_ms"][chosen].sum() > rows["time_ms"].sum() / 2)


def lacks_int8_kernels(case: Case) -> bool:
    """Return whether a case runs an int8 model on a provider that has no int8 kernels.

    Advice on single layers is pointless for such a case.
    """
    return case.precision == "int8" and bool(provider_named(case.provider).no_int8)
