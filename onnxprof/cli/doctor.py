"""The `doctor` command, which checks the runtime and its providers."""

import tempfile
import textwrap
from pathlib import Path
from typing import Any

from onnxprof.cli.console import INCOMPLETE, progress_bar
from onnxprof.cli.options import RuntimeOptions
from onnxprof.text import printable


def doctor(*, runtime: RuntimeOptions = RuntimeOptions()) -> int:
    """Say which providers work here, and how to fix the others."""
    settings = runtime.settings()
    from onnxprof.commands.doctor import check_providers, check_timing, gpu_details
    from onnxprof.runtime.context import Context
    from onnxprof.runtime.devices.providers import provider_named
    from onnxprof.runtime.devices.runtime import other_runtime
    from onnxprof.runtime.host import Host

    with tempfile.TemporaryDirectory() as scratch, progress_bar() as (progress, _):
        host = Host(settings, Context(Path(scratch), progress))
        problems = check_providers(host)
        simulated = [name for name in problems if not problems[name] and host.simulates(name)]
        gpus = [name for name in problems if settings.provider and provider_named(name).nvidia]
        details = gpu_details(host, gpus[0]) if gpus else {}
        checks = [check_timing(host, name) for name in gpus if not problems[name]]
    machine, installed = host.machine, host.runtime
    packages, extensions = ", ".join(installed.packages), " ".join(machine.instruction_sets)
    lines = {
        "runtime": f"onnxruntime {installed.version} ({packages}), Python {installed.python}",
        "processor": f"{machine.cpu}; usable cores: {machine.cores}; {extensions}",
        "NVIDIA": ", ".join(machine.gpus) or "no GPU found",
    }
    if clash := installed.clash():
        lines["clash"] = f"{clash}."
    if not settings.python and (other := other_runtime(installed)):
        lines["active"] = other
    lines |= {name: problem or "works" for name, problem in problems.items()}
    lines |= dict.fromkeys(simulated, "works as a simulation on the CPU: there is no such device")
    verdicts = {True: "right", False: "WRONG"}
    timings = [("timing", f"{verdicts[ok]}: {'; '.join(text)}") for ok, text in checks]
    for name, text in [*lines.items(), *timings, *details.items()]:
        indents: Any = {"initial_indent": f"{name:11}", "subsequent_indent": " " * 11}
        print(textwrap.fill(printable(text), 100, **indents, break_on_hyphens=False))
    # Only a provider that was asked for, or else the CPU, has to work.
    needed = list(problems.values())[: None if settings.provider else 1]
    return INCOMPLETE if any(needed) or not all(ok for ok, _ in checks) else 0
