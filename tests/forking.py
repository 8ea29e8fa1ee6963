"""Starts workers and fixing children by forking a process that has already imported their code.

Importing it is most of a small test's time. Only plain children of the tests' own process start
this way. Those of a command, of another interpreter or with variables of their own start as users'
do. The product never forks, since its restarts are meant to give each process a new memory layout.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
from multiprocessing.reduction import DupFd

from onnxprof.runtime.workers import children

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    [
        "onnxruntime.quantization",
        "onnxprof.tuner.experiments.child",
        "onnxprof.passes.child",
        __name__,
    ]
)


class Descriptor(int):
    """A file descriptor that reaches the child when it is pickled."""

    def __reduce__(self):
        return _detached, (DupFd(int(self)),)


def _detached(duplicate):
    return duplicate.detach()


def _run(script, streams, environment):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(environment)
    sys.stdin, sys.argv = open(0), [script, str(os.getppid())]  # noqa: SIM115
    os.setpgid(0, 0)
    runpy.run_path(script, run_name="__main__")


class Forked:
    """The part of `subprocess.Popen` that `WorkerProcess` uses."""

    def __init__(self, script, environment, log):
        (requests, to_worker), (from_worker, replies) = os.pipe(), os.pipe()
        streams = [*map(Descriptor, (requests, replies, log.fileno()))]
        self._child = SERVER.Process(target=_run, args=(script, streams, environment), daemon=True)
        self._child.start()
        os.close(requests)
        os.close(replies)
        self.stdin, self.stdout = os.fdopen(to_worker, "wb"), os.fdopen(from_worker, "rb")
        self.pid, self.kill, self.wait = self._child.pid, self._child.kill, self._child.join

    @property
    def returncode(self):
        return self._child.exitcode


def _call(request, log, environment):
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    children._serve(str(os.getppid()), request)


class ForkedCall:
    """The part of `subprocess.Popen` that `call_in_child` uses."""

    def __init__(self, request, environment, log):
        arguments = (str(request), Descriptor(log.fileno()), environment)
        self._child = SERVER.Process(target=_call, args=arguments, daemon=True)
        self._child.start()
        self.kill = self._child.kill

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._child.join()

    def poll(self):
        return self._child.exitcode

    returncode = property(poll)

    def wait(self, seconds):
        self._child.join(seconds)
