"""Runs as `sitecustomize` in a recorded program, and waits for it to import the runtime."""

from __future__ import annotations

import contextlib
import os
import sys

# Importing typing or pathlib here would slow the start of every Python that the program runs.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PACKAGE = "_onnxprof_recorder"
SESSIONS = "onnxruntime.capi.onnxruntime_inference_collection"
# These hold a runtime of their own, which they call from native code.
NATIVE = ("onnxruntime_genai", "sherpa_onnx")
STARTED, IMPORTED, FAULT, OTHER_USER = "started", "imported", "fault", "other-user"


def leave_mark(folder: str, name: str, text: str = "") -> None:
    with contextlib.suppress(OSError), open(os.path.join(folder, name), "w") as file:
        file.write(text)


def _module(folder: str, name: str) -> Any:
    """Import one of the recorder's modules, whose package is not on the program's path."""
    if PACKAGE not in sys.modules:
        sys.modules[PACKAGE] = package = type(sys)(PACKAGE)
        package.__path__ = [os.path.join(folder, PACKAGE)]
    return getattr(__import__(f"{PACKAGE}.{name}"), name)


class RuntimeImportHook:
    """An import finder that installs the recorder's hooks once onnxruntime has been imported."""

    def __init__(self, folder: str) -> None:
        self._folder, self._sampler = folder, None
        try:
            _module(folder, "effects").watch(folder)
            self._sampler = _module(folder, "stack_sampler").started(folder)
        except Exception as error:
            leave_mark(folder, FAULT, ascii(error))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in NATIVE:
            leave_mark(self._folder, name)
        if name != SESSIONS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = [finder.find_spec for finder in later if hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (find(name, path, target) for find in finders)), None)
        with contextlib.suppress(AttributeError):
            execute = spec.loader.exec_module

            def execute_and_record(module: Any) -> None:
                execute(module)
                if module.__name__ == SESSIONS:
                    self._record(module)

            spec.loader.exec_module = execute_and_record
        return spec

    def _record(self, module: Any) -> None:
        leave_mark(self._folder, IMPORTED)
        try:
            _module(self._folder, "hooks").install(module, self._folder, _STARTED_AT, self._sampler)
        except Exception as error:
            leave_mark(self._folder, FAULT, ascii(error))


def _mark_changes_of_user(folder: str) -> None:
    """Wrap `os.setuid` and the like to leave a marker file when the process changes its user.

    The marker is written first, since the new user may not be allowed to write to `folder`.
    """

    def marking(change: Any) -> Any:
        def change_user(*users: int) -> Any:
            if set(users) - {-1, os.geteuid()}:
                leave_mark(folder, OTHER_USER)
            return change(*users)

        return change_user

    for name in ("setuid", "seteuid", "setreuid", "setresuid"):
        if hasattr(os, name):
            setattr(os, name, marking(getattr(os, name)))


def _import_hidden_sitecustomize(folder: str) -> None:
    """Import the program's own `sitecustomize`, which this module would otherwise hide."""
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    import time

    _STARTED_AT, _FOLDER = time.perf_counter(), os.path.dirname(__file__)
    leave_mark(_FOLDER, STARTED)
    _mark_changes_of_user(_FOLDER)
    sys.meta_path.insert(0, RuntimeImportHook(_FOLDER))
    _import_hidden_sitecustomize(_FOLDER)
