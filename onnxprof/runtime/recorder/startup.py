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
    """One of the recorder's, whose package is not on the program's path."""
    if PACKAGE not in sys.modules:
        sys.modules[PACKAGE] = package = type(sys)(PACKAGE)
        package.__path__ = [os.path.join(folder, PACKAGE)]
    return getattr(__import__(f"{PACKAGE}.{name}"), name)


class Watcher:
    """An import finder that only adds a step after the runtime's own module has run."""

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
        finders = [each for each in later if hasattr(each, "find_spec")]
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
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
    """Afterwards the process may no longer write to the folder, not even to say so."""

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
    """This module hides any other `sitecustomize`, so it imports that one itself."""
    sys.path[:] = [each for each in sys.path if each != folder]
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
    sys.meta_path.insert(0, Watcher(_FOLDER))
    _import_hidden_sitecustomize(_FOLDER)
