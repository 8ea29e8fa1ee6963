"""Tries every provider on a tiny model."""

from onnxprof.measure.host import Host
from onnxprof.measure.providers import NOT_A_DEVICE, PROVIDERS, short_name


def check_providers(host: Host) -> dict[str, str | None]:
    """For each provider, the cause and the fix, or None if it works."""
    asked = [host.runtime.known_name(name) for name in host.settings.provider]
    usual = [provider.name for provider in PROVIDERS if provider.usual]
    built_in = [short_name(name) for name in host.runtime.built_in if name != NOT_A_DEVICE]
    return {name: host.why_unusable(name) for name in dict.fromkeys(asked or usual + built_in)}
