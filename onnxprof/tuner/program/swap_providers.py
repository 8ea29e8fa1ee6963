"""Merges the tuned execution provider into a program's own providers. Copied into best.py."""

import contextlib
from typing import Any

from onnxprof.tuner.program.swap_checks import tiny_session

_CPU = "CPUExecutionProvider"
# A provider that takes another's place gets these options from it.
_PLACEMENT = ("device_id", "user_compute_stream")


def ordered_providers(asked: Any, tuned: Any) -> Any:
    """Put the tuned provider into `asked`, which maps the program's providers to their options.

    It goes just before the provider that it replaces, and the others keep their order.
    """
    name, names = tuned["name"], list(asked)
    if not tuned["replaces"]:
        return asked
    if not names:
        return {provider: dict(tuned["placement"]) for provider in [name, *tuned["fallbacks"]]}
    place = next((i for i, other in enumerate(names) if other in tuned["replaces"]), len(names))
    if name in names[:place]:
        return asked
    options = {}
    if tuned["on_device"]:
        if names[place:][:1] in ([], [_CPU]):
            raise RuntimeError(
                f"it was tuned for {name}, and the program asks for {names[0]}. To use it, put "
                f"{name} first in the program's providers"
            )
        options = {key: text for key, text in asked[names[place]].items() if key in _PLACEMENT}
    order = dict.fromkeys([*names[:place], name, *names[place:]])
    return {provider: asked.get(provider, options) for provider in order}


def merged_options(own: Any, tuned: Any) -> Any:
    """Lay the tuned options over the program's own. JSON objects are merged key by key too."""
    import json

    merged = dict(own)
    for key, value in tuned.items():
        if isinstance(value, dict) and isinstance(own.get(key), dict):
            value = merged_options(own[key], value)
        elif isinstance(value, str) and value.startswith("{") and key in own:
            with contextlib.suppress(ValueError, TypeError):
                value = json.dumps(merged_options(json.loads(own[key]), json.loads(value)))
        merged[key] = value
    return merged


def check_plugin_displaces_nothing(ort: Any, providers: Any, plugin: str) -> None:
    """Raise an error if the program asks for a working provider other than the CPU or `plugin`.

    ONNX Runtime cannot combine a plugin provider with a list of providers, so that one would be
    lost.
    """
    for name in providers.keys() & set(ort.get_available_providers()) - {_CPU, plugin}:
        if name in tiny_session(name, providers[name]).get_providers():
            raise RuntimeError(f"it was tuned for {plugin}, and the program asks for {name}")
