"""Checks that the model files and the CPU still suit the tuned models. Copied into best.py."""

import atexit
import contextlib
import functools
import os
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
# A model that multiplies two matrices of 8-bit integers. The end of best.py sets it.
_INT8_MATMUL = b""


@functools.lru_cache(maxsize=256)
def _file_hash(path: str, *stamp: int) -> str:
    import hashlib

    digest = hashlib.sha256()
    with Path(path).open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def content_hash(source: Any, size: Any = None) -> str:
    """Return the SHA-256 of a file or bytes, or "" if unreadable or not `size` bytes long."""
    import hashlib

    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest() if size in (None, len(source)) else ""
    with contextlib.suppress(OSError):
        status = (path := Path(source).resolve()).stat()
        if size in (None, status.st_size):
            stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
            return _file_hash(str(path), *stamp)
    return ""


def check_usable(hashes: Any, needs_wide_sums: bool) -> None:
    """Raise an error if a file has changed, or if this processor would compute wrong results."""
    for name, expected in hashes.items():
        if (found := content_hash(HERE / name)) != expected:
            problem = "has changed since it was tuned" if found else "is missing or unreadable"
            raise RuntimeError(f"{HERE / name} {problem}. Restore it, or tune the model again")
    if needs_wide_sums and _saturates():
        raise RuntimeError(
            "this processor has no VNNI, so the tuned int8 weights would overflow. Tune the model "
            "again on this machine"
        )


@contextlib.contextmanager
def checked(hashes: Any, needs_wide_sums: bool, secret_variables: Any) -> Any:
    """Wrap a block that opens a tuned model, first checking its file hashes and this CPU.

    If the block raises, the error names any of `secret_variables` missing from the environment.
    """
    check_usable(hashes, needs_wide_sums)
    try:
        yield
    except Exception as error:
        if missing := ", ".join(name for name in secret_variables if name not in os.environ):
            raise RuntimeError(
                f"The session could not be opened. It was tuned with {missing} in the environment, "
                "and best.py stores no secrets. Set that, and try again."
            ) from error
        raise


def tiny_session(provider: str, options: Any) -> Any:
    """Open a tiny int8 MatMul model through ONNX Runtime's C++ binding, bypassing any patches."""
    import onnxruntime as ort

    settings = ort.SessionOptions()
    settings.intra_op_num_threads = 1
    session = ort.capi._pybind_state.InferenceSession(settings, _INT8_MATMUL, False, False)
    session.initialize_session([provider], [options], set())
    return session


@functools.lru_cache(maxsize=1)
def _saturates() -> bool:
    """Return whether this processor's int8 MatMul overflows, as it does on AVX2 without VNNI."""
    import numpy as np

    feed = {"a": np.full((32, 32), 255, np.uint8), "b": np.full((32, 32), 127, np.int8)}
    (sums,) = tiny_session("CPUExecutionProvider", {}).run(["y"], feed, None)
    return bool((sums != 32 * 255 * 127).any())


def _read_text(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text()
    return ""


def usable_cores(logical: bool = False) -> int:
    """Count the cores that this process may use, given its CPU affinity and cgroup quota.

    On Linux these are physical cores, unless `logical` is set. Elsewhere they are always logical.
    """
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cpus = os.sched_getaffinity(0)
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    count = len(cpus if logical else {_read_text(siblings.format(cpu)) or cpu for cpu in cpus})
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        quota = " ".join(_read_text(f"/sys/fs/cgroup/{name}") for name in names).split()
        if len(quota) == 2 and quota[0].isdigit():
            count = min(count, max(int(quota[0]) // int(quota[1]), 1))
    return count


def default_threads() -> int:
    """Return the usable core count on Linux, or else 0, which lets ONNX Runtime choose.

    The runtime's own choice ignores CPU affinity and cgroup quotas.
    """
    return usable_cores() if hasattr(os, "sched_getaffinity") else 0


def secret(variable: str, option: str) -> str:
    """Return the value of a secret `option`, such as a token, from the environment `variable`."""
    if variable not in os.environ:
        raise RuntimeError(
            f"the option {option} is a secret, which best.py does not store. Put its value in the "
            f"environment variable {variable}"
        )
    return os.environ[variable]


@functools.lru_cache(maxsize=256)
def cache_folder(name: str) -> str:
    """Create a provider's compile cache folder beside best.py, or a temporary one if that fails."""
    with contextlib.suppress(OSError):
        (HERE / name).mkdir(exist_ok=True)
        return str(HERE / name)
    return temporary_folder()


def temporary_folder() -> str:
    """Make a folder that is removed when this process ends, but not when a fork of it does."""
    import shutil
    import tempfile

    folder, owner = tempfile.mkdtemp(prefix="best-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, True) if os.getpid() == owner else None)
    return folder
