"""The errors that users see, and sentences for their messages."""

import difflib
from collections.abc import Iterable

from onnxprof.text import some

LISTED_NAMES = 12


class InputError(ValueError):
    """The user gave bad arguments or an unusable file. The message names the cause and the fix."""


class NoSessionError(InputError):
    """A recorded program opened no session. `failed` says whether it ended in failure."""

    def __init__(self, message: str, failed: bool = False) -> None:
        super().__init__(message)
        self.failed = failed


class NothingToFix(InputError):
    """An optimization pass found nothing to change in a model's weights or graph."""


def choices(given: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the names nearest to a mistyped one, and lists the rest."""
    names = list(known)
    if not names:
        return "There are none."
    by_lower = {name.lower(): name for name in names}
    near = [by_lower[name] for name in difflib.get_close_matches(given.lower(), by_lower)]
    suggestion = f"Did you mean {' or '.join(near)}? " if near else ""
    return f"{suggestion}The choices are {some(names, LISTED_NAMES)}."


def own_fault(error: Exception) -> str:
    """Describe an unexpected error in onnxprof itself, for a run that goes on despite it."""
    return f"onnxprof met a fault of its own ({type(error).__name__}: {error})"
