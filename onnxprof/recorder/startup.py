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
STARTED, IMPORTED, FAULT = "started", "imported", "fault"


def leave_mark(folder: str, name: str, text: str = "") -> None:
    with contextlib.suppress(OSError), open(os.path.join(folder, name), "w") as file:
        file.write(text)


class Watcher:
    """An import finder that only adds a step after the runtime's own module has run."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in NATIVE:
            leave_mark(self._folder, name)
        if name != SESSIONS:
            return None
        finders = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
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
            import importlib.util

            file = os.path.join(self._folder, PACKAGE, "__init__.py")
            spec: Any = importlib.util.spec_from_file_location(PACKAGE, file)
            sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
            importlib.import_module(f"{PACKAGE}.hooks").install(module, self._folder, _STARTED_AT)
        except Exception as error:
            leave_mark(self._folder, FAULT, ascii(error))


def _run_the_programs_own(folder: str) -> None:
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
    sys.meta_path.insert(0, Watcher(_FOLDER))
    _run_the_programs_own(_FOLDER)
