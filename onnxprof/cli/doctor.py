"""`onnxprof doctor`"""

import tempfile
import textwrap
from pathlib import Path

from onnxprof.cli.console import INCOMPLETE, progress_bar
from onnxprof.cli.options import Runtime


def doctor(*, runtime: Runtime = Runtime()) -> int:
    """Say which providers work here, and how to fix the others."""
    settings = runtime.settings()
    from onnxprof.commands.doctor import check_providers
    from onnxprof.measure.context import Context
    from onnxprof.measure.host import Host

    with tempfile.TemporaryDirectory() as scratch, progress_bar() as progress:
        host = Host(settings, Context(Path(scratch), progress))
        problems = check_providers(host)
    machine, found = host.machine, host.runtime
    packages, extensions = ", ".join(found.packages), " ".join(machine.instruction_sets)
    lines = {
        "runtime": f"onnxruntime {found.version} ({packages}), Python {found.python}",
        "processor": f"{machine.cpu}; usable cores: {machine.cores}; {extensions}",
        "NVIDIA": ", ".join(machine.gpus) or "no GPU found",
        **({"clash": f"{found.clash()}."} if found.clash() else {}),
        **{name: problem or "works" for name, problem in problems.items()},
    }
    for name, text in lines.items():
        print(textwrap.fill(text, 100, initial_indent=f"{name:11}", subsequent_indent=" " * 11))
    # Only a provider that was asked for, or else the CPU, has to work.
    needed = list(problems.values())[: None if settings.provider else 1]
    return INCOMPLETE if any(needed) else 0
