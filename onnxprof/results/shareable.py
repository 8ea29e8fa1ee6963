"""Takes credentials and the home folder out of a recording, before it is saved or shown."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import oslex
from msgspec import Struct
from msgspec.structs import replace

from onnxprof import redaction
from onnxprof.errors import InputError
from onnxprof.redaction import MASK, with_tilde
from onnxprof.results.recording import Recording, RunRecording
from onnxprof.results.settings import KEYED, Settings, flag_of
from onnxprof.results.tune import TuneResult

# These fields hold only numbers, or names from the model: a layer can be called /root/Conv.
_UNTOUCHED = set(
    "kernels turns best_turns overheads clockings overload folded layers excluded alive stacks "
    "experiments causes only_layers skip_layers name outputs steady_inputs unread_outputs".split()
)
# Generated code is written without secrets and without the home folder in the first place.
_CODE = {"code", "module"}
_COMMANDS = ("command", "launch")
# Only these can repeat a secret without its name. In any other text, a match would be chance.
_MESSAGES = ("reason", "notes", "replayed_only")


Saved = TypeVar("Saved", bound=Recording)


def _rewritten(value: Any, change: Callable[[str, str, bool], str], name: str = "") -> Any:
    """Copy it with each text changed. `change` also gets its name, and whether that is a key."""
    if isinstance(value, str):
        return change(name, value, False) if type(value) is str else value
    if isinstance(value, dict):
        return {
            key: change(key, item, True) if type(item) is str else _rewritten(item, change)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return type(value)(_rewritten(item, change, name) for item in value)
    if not isinstance(value, Struct):
        return value
    skipped = _UNTOUCHED | _CODE | ({"settings"} if isinstance(value, TuneResult) else set())
    fields = (field for field in value.__struct_fields__ if field not in skipped)
    return replace(value, **{x: _rewritten(getattr(value, x), change, x) for x in fields})


def _words(command: str) -> list[str]:
    try:
        return list(oslex.split(command))
    except ValueError:
        return command.split()


def _secrets(recording: Recording) -> Iterator[str]:
    """The credentials that the user gave, which an error message may repeat anywhere."""
    for name in KEYED:
        options: dict[str, str] = getattr(recording.settings, name)
        yield from (text for key, text in options.items() if redaction.is_secret(key, text))
    program = recording.program.command if isinstance(recording, RunRecording) else ""
    for command in (recording.command, program):
        words = _words(command)
        pairs = zip(words, redaction.masked_arguments(words), strict=True)
        yield from (word for word, masked in pairs if masked == MASK)


def shareable(recording: Saved) -> Saved:
    """A copy that can be passed on to others."""
    secrets = [text for text in _secrets(recording) if len(text) >= redaction.DISTINCTIVE_LENGTH]

    def change(name: str, text: str, is_key: bool) -> str:
        if is_key:
            text = next(redaction.masked_arguments([f"{name}={text}"])).removeprefix(f"{name}=")
        elif name in _COMMANDS:
            words = _words(text)
            clean = list(map(with_tilde, redaction.masked_arguments(words)))
            return text if clean == words else redaction.shell_line(clean)
        elif name == "check" or "://" in text:
            text = redaction.masked(text)
        return with_tilde(
            redaction.without_credentials(text, secrets) if name in _MESSAGES else text
        )

    copy: Saved = _rewritten(recording, change)
    return copy


def with_home(recording: Recording) -> Recording:
    """A copy of a saved recording whose paths can be opened."""

    def change(name: str, text: str, is_key: bool) -> str:
        if name in _COMMANDS and not is_key:
            return text.replace(redaction.HOME_VARIABLE, oslex.quote(str(Path.home())))
        home = str(Path.home())
        return home if text == "~" else redaction.LEADING_TILDE.sub(lambda _: home, text)

    copy: Recording = _rewritten(recording, change)
    return copy


def with_secrets(saved: Settings, given: Settings) -> Settings:
    """Fill in the credentials of saved settings, from the options given now or the environment."""
    filled: dict[str, dict[str, str]] = {}
    for name in KEYED:
        known = (dict(os.environ) if name == "env" else {}) | getattr(given, name)
        filled[name] = dict(getattr(saved, name))
        for key in (key for key, text in getattr(saved, name).items() if MASK in text):
            if key not in known:
                how = (
                    f"Set {key} in the environment"
                    if name == "env"
                    else "Give all the options again"
                )
                raise InputError(
                    f"{flag_of(name)} {key} is a secret, so its value was not saved. {how}."
                )
            filled[name][key] = known[key]
    return replace(saved, **filled)
