"""Runs one function in a process of its own, which gives its memory and threads back at the end."""

import contextlib
import itertools
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from onnxprof import errors
from onnxprof.runtime.deadline import may_wait_s
from onnxprof.runtime.workers.launcher import child_environment
from onnxprof.runtime.workers.process import WorkerError, tidy
from onnxprof.runtime.workers.script.lifetime import die_with_parent

POLL_S = 0.2


def call_in_child(
    function: str,
    arguments: Mapping[str, Any],
    env: Mapping[str, str] | None = None,
    abandoned: Callable[[], bool] = lambda: False,
    timeout_s: float = float("inf"),
    polled: Callable[[], None] = lambda: None,
) -> Any:
    """Call the function `module:name` in a new process and return its result, which must be JSON.

    An `InputError` in the child is raised again here. Any other failure becomes a `WorkerError`.
    `polled` is called several times a second while the child works.
    """
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        tempfile.TemporaryFile() as log,
    ):
        request = Path(folder) / "request.json"
        request.write_text(json.dumps([function, arguments]))
        # The runtime's tools leave their temporary files behind when they are killed.
        temporary = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), folder)
        environment = {**(child_environment({}) if env is None else env), **temporary}
        # -P: a script named like a library in the user's folder must not be imported.
        command = [sys.executable, "-P", "-m", __name__, str(os.getpid()), str(request)]
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        ) as child:
            try:
                # Counting the polls leaves out any time for which this process was suspended.
                for polls in itertools.count():
                    if child.poll() is not None or abandoned():
                        break
                    polled()
                    if polls * POLL_S > timeout_s:
                        raise WorkerError(f"timed out after {timeout_s:g} s; raise --timeout")
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        child.wait(may_wait_s(POLL_S))
            finally:
                child.kill()
        if (refusal := request.with_name("refusal")).exists():
            kind, message = json.loads(refusal.read_text())
            raise getattr(errors, kind)(message)
        if child.returncode:
            log.seek(0)
            last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            killed = "it was killed, by someone or for being out of memory"
            raise WorkerError(killed if child.returncode == -9 else tidy(last) or "it crashed")
        return json.loads(request.with_name("reply").read_text())


def _serve(parent: str, request: str) -> None:
    die_with_parent(int(parent))
    function, arguments = json.loads(Path(request).read_text())
    try:
        reply = pkgutil.resolve_name(function)(**arguments)
        Path(request).with_name("reply").write_text(json.dumps(reply))
    except errors.InputError as error:
        refusal = [type(error).__name__, str(error)]
        Path(request).with_name("refusal").write_text(json.dumps(refusal))
    except Exception as error:
        # The parent reports the last line, and a message may have several.
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
