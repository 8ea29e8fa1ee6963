"""Describes this machine's processor, and the cores and memory that this process may use."""

import contextlib
import importlib
import os
import platform
import re
import socket
import sys
from importlib.metadata import version
from pathlib import Path

import psutil

from onnxprof.results.recording import Machine
from onnxprof.runtime.devices import nvidia
from onnxprof.system import arm_features, processor_name, sysctl

CGROUP = Path("/sys/fs/cgroup")
# The extensions that decide which kernels the runtime picks.
_INSTRUCTION_SETS = re.compile(
    r"sse4_2|avx|avx2|fma|f16c|avx_vnni\w*|avx512(f|bw|vl|_vnni|_bf16|_fp16)|amx_\w+"
    r"|asimd|asimddp|asimdhp|i8mm|bf16|sve2?|sme2?"
)
_NUMPY_NAMES = {"sse42": "sse4_2", "fma3": "fma"}
_NUMPY_NAMES |= {f"avx512{name}": f"avx512_{name}" for name in ("vnni", "bf16", "fp16")}
ARM = "0x41"
_ARM_CORES = {"0xd03": "Cortex-A53", "0xd05": "Cortex-A55", "0xd08": "Cortex-A72"}
_ARM_CORES |= {"0xd0b": "Cortex-A76", "0xd41": "Cortex-A78", "0xd42": "Cortex-A78AE"}
_ARM_CORES |= {"0xd0c": "Neoverse-N1", "0xd49": "Neoverse-N2"}
_ARM_CORES |= {"0xd40": "Neoverse-V1", "0xd4f": "Neoverse-V2"}


def host_name() -> str:
    return os.environ.get("ONNXPROF_HOST") or socket.gethostname()


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def _numbers(*names: str) -> list[int]:
    return [int(word) for name in names for word in _read(CGROUP / name).split() if word.isdigit()]


def usable_cores() -> int:
    """Count the physical cores that this process's CPU affinity and quota let it use."""
    # One thread on an efficiency core would hold all the others back.
    cores = int(sysctl("hw.perflevel0.physicalcpu") or 0)
    cores = cores or psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({_read(Path(topology.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if len(quota := _numbers(*files)) == 2:
            cores = min(cores, max(1, quota[0] // quota[1]))
    return cores


def available_bytes() -> int:
    """Return the memory that is still free, within any container limit or `ulimit -v`."""
    available = psutil.virtual_memory().available
    for limit_file, stat_file, used in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        taken = re.search(rf"^{used} (\d+)", _read(CGROUP / stat_file), re.MULTILINE)
        if taken and (limit := _numbers(limit_file)):
            available = min(available, limit[0] - int(taken[1]))
    if sys.platform == "linux":
        cap, _ = (process := psutil.Process()).rlimit(psutil.RLIMIT_AS)
        if cap != psutil.RLIM_INFINITY:
            available = min(available, cap - process.memory_info().vms)
    return available


def _numpy_flags() -> list[str]:
    """Return the instruction sets that numpy detects, in Linux's spelling."""
    features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    names = (name.lower() for name, present in features.items() if present)
    return [_NUMPY_NAMES.get(name, name) for name in names]


def _arm_name(cpu: dict[str, str]) -> str:
    """Name an Arm processor from /proc/cpuinfo, which gives only numbers for the core."""
    if not (maker := cpu.get("CPU implementer")):
        return ""
    part = cpu.get("CPU part", "")
    core = _ARM_CORES.get(part) if maker == ARM else None
    board = f" ({cpu['Model']})" if "Model" in cpu else ""
    return f"Arm {core or f'part {part} by maker {maker}'}{board}"


def describe_machine() -> Machine:
    lines = (line.partition(":") for line in _read(Path("/proc/cpuinfo")).splitlines())
    cpu = {key.strip(): value.strip() for key, _, value in lines}
    flags = (cpu.get("flags") or cpu.get("Features", "")).split()
    flags = flags or list(dict.fromkeys(_numpy_flags() + arm_features()))
    return Machine(
        system=f"{platform.system()} {platform.machine()}",
        cpu=cpu.get("model name") or _arm_name(cpu) or processor_name(),
        instruction_sets=[flag for flag in flags if _INSTRUCTION_SETS.fullmatch(flag)],
        cores=usable_cores(),
        logical_cpus=os.cpu_count() or 1,
        memory_mb=round(psutil.virtual_memory().total / 1e6, 0),
        gpus=nvidia.gpu_names(),
        versions={"python": platform.python_version(), "onnx": version("onnx")},
    )
