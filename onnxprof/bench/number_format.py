"""Formats numbers for sentences and tables."""

import math
from typing import Any

import numpy as np

from onnxprof.bench.statistics import Estimate
from onnxprof.results.score import Score
from onnxprof.text import rounded_down

SAME_RATIO = 0.01
PAIRED = (
    "The speed ratio comes from pairs of interleaved timings, so it is not exactly the ratio of "
    "the two median latencies."
)


def _is_missing(value: Any) -> bool:
    """Test for None, NaN or pandas' NA, without importing pandas.

    The process that runs a graph pass must not load pandas.
    """
    return str(value) in ("None", "nan", "<NA>")


def number(value: Any, digits: int = 3) -> str:
    """Format a number to a few significant digits, without an exponent. None gives no text."""
    if _is_missing(value):
        return ""
    if not value or not math.isfinite(value):
        return f"{value:.0f}"
    decimals = digits - 1 - math.floor(math.log10(abs(float(f"{value:.{digits}g}"))))
    return f"{value:,.{min(max(decimals, 0), 4)}f}"


def signed(value: float) -> str:
    return ("+" if value > 0 else "") + number(value)


def duration(ms: float) -> str:
    return f"{number(ms / 1e3)} s" if abs(ms) >= 1e3 else f"{number(ms)} ms"


def percent(share: Any) -> str:
    return "" if _is_missing(share) else f"{share:.1%}" if abs(share) < 0.1 else f"{share:.0%}"


def agreement_text(share: Any) -> str:
    """Format a share as a percentage that is rounded down, so that only 1 reads as 100%."""
    if _is_missing(share):
        return ""
    return "100%" if share >= 1 else f"{rounded_down(100 * share, 1)}%"


def cosine_text(cosine: Any) -> str:
    return "" if _is_missing(cosine) else rounded_down(cosine, 5)


def drop_text(drop: float, score: Score | None = None) -> str:
    """Format an accuracy loss in percent, or in the units of the user's own metric."""
    if score and score.against == "function":
        return f"{drop:.3g}"
    digits = 2 if abs(drop) < 0.01 else 3
    # Less than this is only the rounding of floats.
    drop = drop if abs(drop) >= 1e-7 else 0
    return np.format_float_positional(100 * drop, digits, fractional=False, trim="-") + "%"


def roughly(count: int) -> str:
    """Format a count, rounded up to two significant digits: 1234 gives "1,300"."""
    step = 10 ** max(len(str(count)) - 2, 0)
    return f"{math.ceil(count / step) * step:,}"


def small(value: Any) -> str:
    return "" if _is_missing(value) else f"{value:.2g}"


def error_text(error: Any, samples: Any) -> str:
    """Format an output error. Append "(on random inputs)" if the count of real `samples` is 0."""
    is_random = not _is_missing(error) and not _is_missing(samples) and samples == 0
    return small(error) + (" (on random inputs)" if is_random else "")


def interval(estimate: Estimate | None) -> str:
    if estimate is None or not estimate.has_useful_interval:
        return ""
    return f"{number(estimate.low)}–{number(estimate.high)}"


def factor(estimate: Estimate) -> str:
    """Format a ratio for a table, whose legend says what the brackets hold."""
    ends = interval(estimate)
    return f"{number(estimate.value)}×" + (f" ({ends})" if ends else "")


def factor_text(estimate: Estimate) -> str:
    """Format a ratio for a sentence: "1.76× (95% interval 1.73–1.80)"."""
    ends = interval(estimate)
    return f"{number(estimate.value)}×" + (f" (95% interval {ends})" if ends else "")


def by_rounds(ratio: float | None, a_ms: float | None, b_ms: float | None) -> str:
    """Return a note for the reader if `ratio` visibly differs from `b_ms / a_ms`, or else "".

    They can differ because the ratio is computed round by round, and the times are medians.
    """
    if not (ratio and a_ms and b_ms and abs(ratio * a_ms / b_ms - 1) > SAME_RATIO):
        return ""
    return PAIRED
