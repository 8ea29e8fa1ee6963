"""Formats names and counts as text, and matches the words in names."""

import math
import re
from collections.abc import Iterable

LONGEST_NAME = 56


def printable(text: str) -> str:
    """Escape control characters, which could move a terminal's cursor or retitle its window."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def short(name: str) -> str:
    """Cut the middle out of a name that is too long to read. Its end says most, so more is kept."""
    head = LONGEST_NAME // 3
    return name if len(name) <= LONGEST_NAME else f"{name[:head]}…{name[head + 1 - LONGEST_NAME :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def rounded_down(value: float, decimals: int) -> str:
    """Format a number rounded down, so that an agreement of 0.9999 never reads as 1.00."""
    scale = 10**decimals
    # A share such as 0.29 is stored as a little less, and must not lose a digit by that.
    nearest = round(value * scale)
    exact = abs(value * scale - nearest) < 1e-9
    return f"{(nearest if exact else math.floor(value * scale)) / scale:.{decimals}f}"


def some(names: Iterable[str], most: int = 3, separator: str = ", ") -> str:
    """Join the first `most` distinct names, and count the rest, as in `a, b, c and 2 more`."""
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - most:,} more" if len(unique) > most else ""
    return separator.join(unique[:most]) + more


def named(name: str, pattern: str) -> bool:
    """Return whether the regular expression `pattern` matches whole words in `name`.

    The name is first converted to snake case, so "mask" matches "attentionMask" but not "masked".
    """
    snake = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|[\s.\-/:]", "_", name).lower()
    return bool(re.search(rf"(?<![a-z])(?:{pattern})(?![a-z])", snake))
