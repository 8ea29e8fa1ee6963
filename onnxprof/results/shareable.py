"""Takes credentials and the home folder out of a recording, before it is saved or shown."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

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
    "kernels turns best_turns overheads clockings overload folded layers excluded variants "
    "alive stacks experiments causes only_layers skip_layers name outputs steady_inputs "
    "unread_outputs held_inputs".split()
)
# The key of a user's rewrite is made without the home folder, and must come back as it was saved.
_UNTOUCHED |= {"fix", "slot", "fixes", "fix_files"}
# Generated code is written without secrets and without the home folder in the first place.
_CODE = {"code", "module"}
_COMMANDS = ("command", "launch")
# Only these can repeat a secret without its name. In any other text, a match would be chance.
_MESSAGES = ("reason", "notes", "method_notes", "replayed_only")
Saved = TypeVar("Saved", bound=Recording)


def _rewritten(value: Any, change: Callable[[str, str, bool], str], name: str = "") -> Any:
    """Copy nested structs, lists and dicts, with each string passed through `change`.

    The call is `change(name, text, in_dict)`, where `name` is the string's field name or dict key.
    """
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
    fields = {key: getattr(value, key) for key in value.__struct_fields__ if key not in skipped}
    return replace(value, **{key: _rewritten(item, change, key) for key, item in fields.items()})


def _words(command: str) -> list[str]:
    try:
        return list(oslex.split(command))
    except ValueError:
        return command.split()


def _secrets(recording: Recording) -> Iterator[str]:
    """Yield the credentials that the user gave, which an error message may repeat anywhere."""
    for name in KEYED:
        options: dict[str, str] = getattr(recording.settings, name)
        yield from (text for key, text in options.items() if redaction.is_secret(key, text))
    program = recording.program.command if isinstance(recording, RunRecording) else ""
    for command in (recording.command, program):
        words = _words(command)
        pairs = zip(words, redaction.masked_arguments(words), strict=True)
        yield from (word for word, masked in pairs if masked == MASK)


def shareable(recording: Saved) -> Saved:
    """Return a copy of a recording with credentials masked and the home folder written as `~`."""
    secrets = [text for text in _secrets(recording) if len(text) >= redaction.DISTINCTIVE_LENGTH]

    def change(name: str, text: str, in_dict: bool) -> str:
        if in_dict:
            text = next(redaction.masked_arguments([f"{name}={text}"])).removeprefix(f"{name}=")
        elif name in _COMMANDS:
            words = _words(text)
            clean = list(map(with_tilde, redaction.masked_arguments(words)))
            return text if clean == words else redaction.shell_line(clean)
        elif name == "check" or "://" in text:
            text = redaction.masked(text)
        if name in _MESSAGES:
            text = redaction.without_credentials(text, secrets)
        return with_tilde(text)

    return cast(Saved, _rewritten(recording, change))


def with_home(recording: Recording) -> Recording:
    """Return a copy of a saved recording with `~` expanded, so that its paths can be opened."""

    def change(name: str, text: str, in_dict: bool) -> str:
        if name in _COMMANDS and not in_dict:
            return text.replace(redaction.HOME_VARIABLE, oslex.quote(str(Path.home())))
        home = str(Path.home())
        return home if text == "~" else redaction.LEADING_TILDE.sub(lambda _: home, text)

    return cast(Recording, _rewritten(recording, change))


def with_secrets(saved: Settings, given: Settings) -> Settings:
    """Return `saved` with its masked credentials restored, from `given` or from the environment."""
    filled: dict[str, dict[str, str]] = {}
    for name in KEYED:
        known = (dict(os.environ) if name == "env" else {}) | getattr(given, name)
        filled[name] = dict(getattr(saved, name))
        for key in (key for key, text in getattr(saved, name).items() if MASK in text):
            if key not in known:
                problem = f"{flag_of(name)} {key} is a secret, so its value was not saved"
                if name == "env":
                    raise InputError(f"{problem}. Set {key} in the environment.")
                raise InputError(f"{problem}. Give all the options again.")
            filled[name][key] = known[key]
    return replace(saved, **filled)
