"""Tries every provider on a tiny model."""

from dataclasses import dataclass

from onnxprof.measure.host import Host
from onnxprof.measure.providers import short_name

# Reported on even when they are not installed, since people ask for them.
USUAL = ("cpu", "cuda", "tensorrt", "openvino", "webgpu")
# It forwards requests to a web service and runs no model itself.
REMOTE = "azure"


@dataclass(frozen=True)
class Checkup:
    provider: str
    # The cause and the fix, or None if it works.
    problem: str | None


def check_providers(host: Host) -> list[Checkup]:
    asked = [short_name(host.runtime.full_name(name)) for name in host.settings.provider]
    names = asked or [*USUAL, *map(short_name, host.runtime.providers)]
    return [
        Checkup(name, host.why_unusable(name)) for name in dict.fromkeys(names) if name != REMOTE
    ]
