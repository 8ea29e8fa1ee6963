"""Wraps stdout and stderr, so that a closed pipe or an unencodable character raises no error."""

import codecs
import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

# What writing gives once the reader has gone, as `head` goes, or once the terminal has closed.
_GONE = (errno.EPIPE, errno.EIO, errno.EBADF, errno.EINVAL)
_PLAIN = str.maketrans({"×": "x", "–": "-", "±": "+-", "µ": "u", "·": "|", "─": "-", "→": "->"})


def _in_ascii(error: Any) -> tuple[str, int]:
    text = error.object[error.start : error.end].translate(_PLAIN)
    return text.encode("ascii", "backslashreplace").decode(), error.end


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        try:
            self._stream.write(text.encode(encoding, __name__).decode(encoding))
            self._stream.flush()
        except OSError as error:
            if error.errno not in _GONE:
                raise
            # Python would try again on the way out, and change the exit status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def forgiving_streams() -> Iterator[None]:
    codecs.register_error(__name__, _in_ascii)
    with contextlib.ExitStack() as stack:
        for stream, redirect in (
            (sys.stdout, contextlib.redirect_stdout),
            (sys.stderr, contextlib.redirect_stderr),
        ):
            # A stream that was closed from the start is None. This also takes its free descriptor.
            stream = stream or stack.enter_context(open(os.devnull, "w", encoding="utf-8"))  # noqa: PTH123
            stack.enter_context(redirect(_Forgiving(stream)))
        yield
