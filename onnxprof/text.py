"""Names and counts as text."""

import math
import re
from collections.abc import Iterable


def printable(text: str) -> str:
    """Control characters could move the cursor or retitle the window."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def rounded_down(value: float, decimals: int) -> str:
    """For an agreement, which must not read as perfect unless it is."""
    scale = 10**decimals
    # A share such as 0.29 is stored as a little less, and must not lose a digit by that.
    nearest = round(value * scale)
    exact = abs(value * scale - nearest) < 1e-9
    return f"{(nearest if exact else math.floor(value * scale)) / scale:.{decimals}f}"


def some(names: Iterable[str], most: int = 3, separator: str = ", ") -> str:
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - most:,} more" if len(unique) > most else ""
    return separator.join(unique[:most]) + more


def named(name: str, pattern: str) -> bool:
    """Whether the pattern matches whole words of a name, once that is put in snake case."""
    snake = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|[\s.\-/:]", "_", name).lower()
    return bool(re.search(rf"(?<![a-z])(?:{pattern})(?![a-z])", snake))
