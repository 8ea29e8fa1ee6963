"""Reads `--fix FILE.py:FUNCTION`, checks the user's files, and notices when they have changed."""

import inspect
import os
import re
import sys
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

from onnxprof.errors import InputError
from onnxprof.inputs.sources.zoo import sha256
from onnxprof.passes import user_rewrite
from onnxprof.passes.user_rewrite import location
from onnxprof.redaction import with_tilde
from onnxprof.results.tune import TuneRequest
from onnxprof.runtime.workers.children import call_in_child
from onnxprof.runtime.workers.process import WorkerError

# Everything up to the end of a FILE.py:FUNCTION. A path can hold spaces, commas and colons.
_UP_TO_A_FUNCTION = re.compile(r"[\s,]*(.+?\.py):(\w+)(?=[\s,]|$)", re.IGNORECASE)
_FIRST_WORD = re.compile(r"(\w+)[\s,]+(.+)")


def split_fixes(given: Any, built_in: Container[str]) -> Iterator[str]:
    """Yield the keys in one value of --fix: built-in names in lower case, and the user's own."""
    if callable(given):
        yield _key_of(given)
        return
    text = str(given)
    while match := _UP_TO_A_FUNCTION.match(text):
        file, text = match[1], text[match.end() :]
        while not Path(file).is_file() and (words := _FIRST_WORD.fullmatch(file)):
            if words[1].lower().removesuffix("_mixed") not in built_in:
                break
            yield words[1].lower()
            file = words[2]
        yield _key(file, match[2])
    if re.search(r"\.py\b|[/\\:]", text, re.IGNORECASE):
        raise InputError(
            f"--fix {text.strip(', ')} names no function. Give it as FILE.py:FUNCTION."
        )
    yield from text.replace(",", " ").lower().split()


def _key(file: str, function: str) -> str:
    """Return a key without the home folder, since keys are shown and saved as they are."""
    if not (path := Path(os.path.expanduser(file))).is_file():  # noqa: PTH111
        raise InputError(f"--fix {file} does not exist. Check the path.")
    return f"{with_tilde(str(path))}:{function}"


def _key_of(function: Any) -> str:
    name, module = getattr(function, "__name__", "it"), inspect.getmodule(function)
    file = Path(getattr(module, "__file__", None) or "")
    if getattr(module, name, None) is not function or file.suffix != ".py":
        raise InputError(
            f"fix= runs a function in another process, which cannot import {name}. Define it at "
            "the top level of a .py file, and pass that function or 'FILE.py:FUNCTION'."
        )
    return _key(_as_given(file), name)


def _as_given(file: Path) -> str:
    """Return a file's path from the working folder, if it is in there and that hides no home."""
    is_near = file.is_relative_to(Path.cwd()) and Path.cwd() not in Path.home().parents
    return str(file.relative_to(Path.cwd()) if is_near else file)


def checked_files(keys: Iterable[str], timeout_s: float) -> tuple[tuple[str, str], ...]:
    """Load each of the user's functions in a child process, so that a mistake is refused at once.

    Return the path and the hash of each of their files, and of the neighbors that those import.
    """
    if user_rewrite.IS_RUNNING.get():
        raise InputError(
            f"{sys.argv[0]} starts a search when it is imported for its rewrite. Put the call to "
            'tune under if __name__ == "__main__".'
        )
    files: set[str] = set()
    for key in filter(location, keys):
        function = f"{user_rewrite.__name__}:imported_files"
        try:
            files.update(call_in_child(function, {"key": key}, timeout_s=timeout_s))
        except WorkerError as error:
            raise InputError(f"--fix {key} could not be imported: {error}.") from error
    return tuple((with_tilde(_as_given(path)), sha256(path)) for path in map(Path, sorted(files)))


def check_unchanged(request: TuneRequest) -> None:
    """Refuse to resume a search whose trials were made with other code. This runs none of it."""
    named = (found[0] for found in map(location, request.fixes) if found)
    saved = {Path(os.path.expanduser(file)): digest for file, digest in request.fix_files}  # noqa: PTH111
    for path in (*named, *saved):
        if not path.is_file():
            raise InputError(f"{path} is not here. Resume from the folder where the run started.")
    for path, digest in saved.items():
        if sha256(path) != digest:
            raise InputError(f"{path} has changed since --fix tried it. Start a new run.")
