"""The errors that users see, and sentences for their messages."""

import difflib
from collections.abc import Iterable

from onnxprof.text import some

LISTED_NAMES = 12


class InputError(ValueError):
    """The user gave bad arguments or an unusable file. The message names the cause and the fix."""


class NoSessionError(InputError):
    """The profiled program created no InferenceSession. `failed` is True if it ended in error."""

    def __init__(self, message: str, failed: bool = False) -> None:
        super().__init__(message)
        self.failed = failed


class NothingToFix(InputError):
    """An optimization pass found nothing to change in a model's weights or graph."""


def choices(given: str, known: Iterable[str]) -> str:
    """Return an error message's "Did you mean X? The choices are ..." for a mistyped name."""
    names = list(known)
    if not names:
        return "There are none."
    by_lower = {name.lower(): name for name in names}
    near = [by_lower[name] for name in difflib.get_close_matches(given.lower(), by_lower)]
    suggestion = f"Did you mean {' or '.join(near)}? " if near else ""
    return f"{suggestion}The choices are {some(names, LISTED_NAMES)}."


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, without its full stop, to quote in a message."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def own_fault(error: Exception) -> str:
    """Return text that reports a caught exception as a bug in onnxprof, not a user's mistake."""
    return f"onnxprof hit an internal error ({type(error).__name__}: {error})"
