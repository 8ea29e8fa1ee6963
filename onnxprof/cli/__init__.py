"""The command line: the only code that prints or exits. Heavy imports wait until a command runs."""

import atexit
import errno
import gc
import os
import re
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from cyclopts import App, CycloptsError, Parameter

from onnxprof._version import __version__
from onnxprof.cli import tune
from onnxprof.cli.commands import compare, doctor, extract, history, ops, profile, report, run
from onnxprof.cli.console import BAD_INPUT, INCOMPLETE, INTERRUPTED, say
from onnxprof.cli.streams import forgiving_streams
from onnxprof.errors import InputError, NoSessionError

_FULL = (errno.ENOSPC, errno.EDQUOT)
# A tilde that starts a path: the whole argument, or the value in --out=~/x or KEY=~/x.
_TILDE = re.compile(rf"^([\w.:-]+=|)~(?=/|{re.escape(os.sep)})")


def make_app() -> App:
    app = App(
        name="onnxprof",
        version=__version__,
        usage="Usage: onnxprof MODEL... [OPTIONS]\n       onnxprof COMMAND ...",
        default_parameter=Parameter(negative=(), show_default=False),
        help_format="plaintext",
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    app.default(profile)
    for command in (run, report, compare, tune.tune, extract, history, ops, doctor):
        app.command(command)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    tokens = _with_home(sys.argv[1:] if arguments is None else arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Under nohup it is ignored, and must stay so.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    # Collections take a sixth of the time of importing pandas and matplotlib, and most of an exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    with forgiving_streams():
        return _run(tokens)


def _with_home(tokens: Sequence[str]) -> list[str]:
    """Expand `~/` in the arguments, since saved commands use it and Windows shells do not.

    The arguments after `--` belong to the user's program, and are passed on unchanged.
    """
    end = tokens.index("--") if "--" in tokens else len(tokens)
    own = (_TILDE.sub(lambda match: f"{match[1]}{Path.home()}", token) for token in tokens[:end])
    return [*own, *tokens[end:]]


def _run(tokens: list[str]) -> int:
    # The parser drops the first --, and `tune` must know where a command begins.
    if tokens[:1] == ["tune"] and "--" in tokens:
        tokens.insert(tokens.index("--"), "--")
    try:
        return int(make_app()(tokens or ["--help"], print_error=False, exit_on_error=False) or 0)
    except (CycloptsError, InputError) as error:
        say(f"error: {error}")
        return INCOMPLETE if isinstance(error, NoSessionError) and error.failed else BAD_INPUT
    except MemoryError:
        say("error: out of memory. Use a smaller --batch or --dim, or fewer samples.")
        return INCOMPLETE
    except KeyboardInterrupt:
        say("Interrupted.")
        return INTERRUPTED
    except OSError as error:
        say(f"error: {_system_error(error)}")
        return INCOMPLETE


def _system_error(error: OSError) -> str:
    """Describe an error of the operating system in one line, with the fix if a disk is full."""
    where = f"{error.filename}: " if error.filename else ""
    reason = error.strerror or str(error)
    if isinstance(error, shutil.Error) and isinstance(error.args[0], list):
        # Copying a folder gives the text of an error for each of its files.
        _, _, reason = error.args[0][0]
    is_full = error.errno in _FULL or any(os.strerror(code) in reason for code in _FULL)
    return f"{where}{reason}." + " Free some space, or point --out and TMPDIR elsewhere." * is_full
