"""Tries every provider on a tiny model, checks a GPU, and writes a file for a bug report."""

import os
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import msgspec

from onnxprof._version import __version__
from onnxprof.commands.gpu_checks import GpuCheck, GpuChecker
from onnxprof.errors import InputError
from onnxprof.redaction import masked, with_tilde
from onnxprof.report.folder import REPORTS
from onnxprof.results.case import Case
from onnxprof.results.recording import ProfileRecording
from onnxprof.results.storage import encode
from onnxprof.runtime.deadline import Deadline
from onnxprof.runtime.devices import nvidia
from onnxprof.runtime.devices.cuda_install import capability_text
from onnxprof.runtime.devices.providers import NOT_A_DEVICE, PROVIDERS, provider_named, short_name
from onnxprof.runtime.devices.runtime import other_runtime
from onnxprof.runtime.host import Host

# The checks of a GPU stop after this long, so that the command ends within three minutes.
MAX_S = 160.0


@dataclass
class Diagnosis:
    # What was found out about the machine, the runtime and each provider, by a short heading.
    facts: dict[str, str]
    # Whether each provider that was asked for, or else the CPU, works.
    works: bool
    # For each NVIDIA provider that was asked for: its checks, and its profile of a known workload.
    checks: dict[str, list[GpuCheck]] = field(default_factory=dict)
    profiles: dict[str, ProfileRecording] = field(default_factory=dict)

    @property
    def wrong(self) -> list[str]:
        return [x.name for checks in self.checks.values() for x in checks if x.verdict == "WRONG"]


def examine(host: Host) -> Diagnosis:
    deadline, problems = Deadline().within(MAX_S), _check_providers(host)
    machine, installed, asked = host.machine, host.runtime, host.settings.provider
    packages, extensions = ", ".join(installed.packages), " ".join(machine.instruction_sets)
    facts = {
        "runtime": f"onnxruntime {installed.version} ({packages}), Python {installed.python}",
        "processor": f"{machine.cpu}; usable cores: {machine.cores}; {extensions}",
        "NVIDIA": ", ".join(machine.gpus) or "no GPU found",
    }
    if clash := installed.clash():
        facts["clash"] = f"{clash}."
    if not host.settings.python and (other := other_runtime(installed)):
        facts["active"] = other
    gpus = [name for name in problems if asked and provider_named(name).nvidia]
    facts |= _gpu_details(host, gpus[0]) if gpus else {}
    for name, problem in problems.items():
        # Whether a GPU works is for its checks to say.
        facts[name] = (problem or ("starts" if name in gpus else "works")).removeprefix(f"{name} ")
        if not problem and host.simulates(name):
            facts[name] = "works as a simulation on the CPU: there is no such device"
    diagnosis = Diagnosis(facts, not any(list(problems.values())[: None if asked else 1]))
    for name in gpus:
        checker = GpuChecker(host, name)
        diagnosis.checks[name] = [] if problems[name] else list(checker.checks(deadline))
        diagnosis.profiles[name] = checker.recording
    return diagnosis


def write_report(diagnosis: Diagnosis, system: str) -> Path:
    """Save a diagnosis in a new file, without secrets, the home folder or the host's name."""
    profiles = diagnosis.profiles.items()
    document = {
        "onnxprof": __version__,
        "system": system,
        "facts": {name: with_tilde(masked(text)) for name, text in diagnosis.facts.items()},
        "checks": {
            provider: {x.name: with_tilde(masked(f"{x.verdict}: {x.evidence}")) for x in checks}
            for provider, checks in diagnosis.checks.items()
        },
        "profiles": {name: msgspec.Raw(encode(x)) for name, x in profiles if x.measurements},
    }
    path = REPORTS / f"doctor-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}.json"
    try:
        REPORTS.mkdir(exist_ok=True)
        with path.open("xb") as file:
            file.write(msgspec.json.encode(document))
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Run it in another folder."
        ) from error
    return path


def _check_providers(host: Host) -> dict[str, str | None]:
    """Try each provider. Return why it does not work and how to fix that, or None if it works."""
    asked = [host.runtime.known_name(name) for name in host.settings.provider]
    is_x86 = host.machine.system.lower().endswith(("x86_64", "amd64"))
    installed = host.runtime.packages
    usual = [
        known.name
        for known in PROVIDERS
        if known.usual and (is_x86 or not known.x86_only or (known.nvidia and host.machine.gpus))
    ]
    usual += [p.name for p in PROVIDERS if (p.plugin or "").replace("_", "-") in installed]
    built_in = [short_name(name) for name in host.runtime.built_in if name != NOT_A_DEVICE]
    return {name: host.why_unusable(name) for name in dict.fromkeys(asked or usual + built_in)}


def _gpu_details(host: Host, provider: str) -> dict[str, str]:
    """Return the facts that a bug report about an NVIDIA provider needs."""
    gpu = host.gpu_of(host.config(Path(), Case("", provider)))
    built = host.runtime.cuda_major
    details = {
        "CUDA": f"runtime built for {built}; driver supports {nvidia.driver_cuda()}",
        "packages": ", ".join(host.runtime.nvidia_packages) or "none from NVIDIA",
    }
    if gpu:
        capability = capability_text(gpu.capability)
        free = f"{gpu.free_mb() or 0:,.0f} MB free"
        mode = "exclusive compute mode" if gpu.exclusive else "default compute mode"
        details["selected"] = f"{gpu.name}; compute capability {capability}; {free}; {mode}"
    variables = {**os.environ, **host.settings.env}
    if chosen := [f"{name}={text}" for name, text in variables.items() if name.startswith("CUDA_")]:
        details["variables"] = " ".join(map(masked, sorted(chosen)))
    return details
