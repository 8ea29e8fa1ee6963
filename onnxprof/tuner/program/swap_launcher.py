"""Starts a program as Python would, but with the tuned models. It is copied into best.py."""

import os
import sys
from pathlib import Path
from typing import Any

from onnxprof.tuner.program.swap import apply

# This script detaches itself, waits for a process to end, and then removes a folder.
_CLEANER = """
import os, shutil, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():
    while True:
        try:
            os.kill(int(sys.argv[1]), 0)
        except ProcessLookupError:
            sys.exit(shutil.rmtree(sys.argv[2], True))
        except PermissionError:
            pass
        time.sleep(0.1)
"""


def split_flags(words: Any) -> Any:
    """Split Python's arguments into its own flags and what it runs, which may start with -m or -c.

    Each flag becomes a word of its own, so `-um pkg` gives `-u` and `-m pkg`.
    """
    flags: Any = []
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
        word = rest.pop(0)
        if word.startswith("--"):
            flags += [word, *([rest.pop(0)] if rest and word == "--check-hash-based-pycs" else [])]
            continue
        for index, letter in enumerate(word[1:], 2):
            attached = [word[index:]] if word[index:] else []
            if letter in "cm":
                return flags, [f"-{letter}", *attached, *rest]
            flags.append(f"-{letter}")
            if letter in "WX":
                flags += attached or ([rest.pop(0)] if rest else [])
                break
    return flags, rest


def is_python(program: str) -> bool:
    return Path(program).name.lower().startswith("python")


def _skips_sitecustomize(flags: Any) -> bool:
    return not {"-I", "-E", "-S"}.isdisjoint(flags)


def main() -> None:
    """Run the script, module or command that follows best.py on the command line."""
    import shutil

    usage = "Give best.py SCRIPT, -m MODULE or -- COMMAND, with its arguments."
    own_flags = split_flags(getattr(sys, "orig_argv", [""])[1:])[0]
    flags, target = split_flags(sys.argv[1:])
    if target in ([], ["-m"], ["-c"], ["--"]):
        sys.exit(usage)
    if target[0] == "--":
        command = target[1:]
        flags, target = split_flags(command[1:]) if is_python(command[0]) else ([], [])
        if _skips_sitecustomize(flags) and target and target[0] != "--":
            _exec_command([command[0], *flags, __file__, *target])
        _prepare_site()
        _exec_command(command)
    if not target[0].startswith("-") and not Path(target[0]).exists():
        # It can be a script on the PATH, such as uvicorn.
        target[0] = shutil.which(target[0]) or sys.exit(f"There is no {target[0]}. {usage}")
    if flags:
        _exec_command([sys.executable, *own_flags, *flags, __file__, *target])
    if _prepare_site() and not (sys.flags.ignore_environment or sys.flags.no_site):
        _exec_command([sys.executable, *own_flags, *target])
    _run_here(*target)


def _prepare_site() -> bool:
    """Activate the tuned models, and return whether child Python processes will use them too."""
    import subprocess

    site = apply()
    # Exit handlers do not survive an exec. A container's first process takes all others with it.
    if site and os.name == "posix" and os.getpid() != 1:
        quiet: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        cleaner = [sys.executable, "-IS", "-c", _CLEANER, str(os.getpid()), site]
        subprocess.run(cleaner, cwd="/", start_new_session=True, check=False, **quiet)
    return bool(site)


def _exec_command(command: Any) -> None:
    """Replace this process with the command, which inherits its id, streams and signals."""
    import shutil
    import signal
    import subprocess

    try:
        if os.name == "posix":
            # Python ignores these, and a command would inherit that.
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            os.execvp(command[0], command)
        # Windows has no exec. Its console sends Ctrl-C and Ctrl-Break to the program itself.
        for name in ("SIGINT", "SIGBREAK"):
            signal.signal(getattr(signal, name), lambda *_: None)
        # It would first look beside this Python, and not in the active environment.
        found = shutil.which(command[0]) or command[0]
        child = subprocess.Popen([found, *command[1:]], close_fds=False)
    except OSError as error:
        sys.stderr.write(f"best.py: cannot start {command[0]}: {error.strerror}.\n")
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
    _end_with_this_process(child)
    status = child.wait()
    # sys.exit takes a signed number, and the status of a crash has its top bit set.
    sys.exit(status - 2**32 if status >= 2**31 else status)


def _end_with_this_process(child: Any) -> None:
    """Have Windows end the child if this process is killed."""
    import ctypes

    kernel = ctypes.CDLL("kernel32")
    kernel.CreateJobObjectW.restype = ctypes.c_void_p
    job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
    # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, with KILL_ON_JOB_CLOSE and SILENT_BREAKAWAY_OK.
    limits = (ctypes.c_uint32 * 36)(0, 0, 0, 0, 0x3000)
    kernel.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
    kernel.AssignProcessToJobObject(job, ctypes.c_void_p(int(child._handle)))


def _run_here(first: str, *rest: str) -> None:
    """Run the program in this process, for when flags such as -I disable sitecustomize.py.

    The program's module stays `__main__` until exit, which runpy's public functions do not allow.
    """
    import builtins
    import importlib.machinery
    import pkgutil
    import runpy

    # This is the function that Python itself calls.
    run_module = vars(runpy)["_run_module_as_main"]
    module: Any = type(sys)("__main__")
    sys.modules["__main__"], module.__builtins__ = module, builtins
    path = Path(first).absolute()
    is_package = not first.startswith("-") and pkgutil.get_importer(str(path))
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        folders = {"-m": str(Path.cwd()), "-c": "", "-": ""}
        sys.path[0] = folders.get(first, str(path.resolve().parent))
    elif is_package:
        sys.path.insert(0, "")
    sys.argv[:] = [first, *(rest[1:] if first in ("-m", "-c") else rest)]
    if first == "-m":
        run_module(rest[0])
    elif first in ("-c", "-"):
        exec(rest[0] if first == "-c" else sys.stdin.read(), vars(module))
    elif is_package:
        sys.path[0] = str(path)
        run_module("__main__", False)
    else:
        module.__file__, module.__cached__ = str(path), None
        module.__loader__ = importlib.machinery.SourceFileLoader("__main__", str(path))
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
