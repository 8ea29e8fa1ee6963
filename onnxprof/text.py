"""Names and counts on their way to a screen."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """Control characters could move the cursor or retitle the window."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Iterable[str], most: int = 3, separator: str = ", ") -> str:
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - most:,} more" if len(unique) > most else ""
    return separator.join(unique[:most]) + more
