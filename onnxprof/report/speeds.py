"""The sentence that says how the speeds of two cases compare."""

from onnxprof.bench.number_format import by_rounds, factor_text, number
from onnxprof.bench.statistics import SAME_WITHIN, Estimate, is_busy, verdict
from onnxprof.profiler.tables import Tables

UNKNOWN = "It is unknown which is faster"


def speed_sentence(
    tables: Tables, names: tuple[str, str], pair: tuple[int, int], ratio: Estimate
) -> str:
    """Compare the second case of a pair with the first. `ratio` is its time over the first's."""
    (first, second), outcome = names, verdict(ratio)
    if outcome == "same":
        return f"{first} and {second} are equally fast, to within {SAME_WITHIN:.0%}."
    if outcome == "inconclusive":
        return f"{UNKNOWN}, {first} or {second}: the difference is within the noise of this run."
    if outcome == "faster":
        text = f"{second} is {factor_text(ratio.inverse())} as fast as {first}"
    else:
        text = f"{second} is slower: it takes {factor_text(ratio)} as long as {first}"
    if any(is_busy(tables.measurements[index]) for index in pair):
        return f"{text}, in the calls that other programs did not disturb."
    before, after = (tables.cases["latency_ms"][index] for index in pair)
    if by_rounds(ratio.value, before, after):
        return f"{text}."
    return f"{text}, at {number(after)} ms a call instead of {number(before)}."
