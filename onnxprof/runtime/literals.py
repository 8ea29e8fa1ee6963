"""Formats strings for generated code, keeping secrets and the home path out of shared code."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from onnxprof.redaction import is_secret, with_tilde

# Prefixes for paths: a file beside the generated code, and a compile cache that best.py creates.
BESIDE, CACHE = "<here>", "<cache>"
# Writes a value as Python. The second argument is its option's name, or empty for a path.
Writer = Callable[[str, str], str]


def variable_for(option: str) -> str:
    """Name the environment variable from which a secret option is read."""
    return "ONNXPROF_" + re.sub(r"[^A-Z\d]+", "_", option.upper())


def _is_secret_option(text: str, option: str) -> bool:
    return bool(option) and is_secret(option, text)


def exact(text: str, option: str = "") -> str:
    """Return `text` as a Python literal with nothing hidden, for code that only onnxprof runs."""
    return repr(text)


def in_snippet(text: str, option: str = "") -> str:
    """Return a Python expression for `text` that reveals no secret and no home folder.

    The expression reads a secret from `os.environ`, and the home folder from `os.path.expanduser`.
    """
    if _is_secret_option(text, option):
        return f"os.environ[{variable_for(option)!r}]"
    if with_tilde(text) == text:
        return repr(text.removeprefix(BESIDE))
    start, *rests = text.split(str(Path.home()))
    parts = [
        f"os.path.expanduser({'~' + rest!r})"
        if rest[:1] in ("", "/", os.sep)
        else f"os.path.expanduser('~') + {rest!r}"
        for rest in rests
    ]
    return " + ".join([repr(start), *parts] if start else parts)


def in_best_py(text: str, option: str = "") -> str:
    """Return a Python expression for `text` to go in best.py, the script that `tune` writes.

    The expression may call the helpers that best.py gets from `tuner/program/swap_checks.py`.
    """
    if text.startswith(BESIDE):
        return f"str(HERE / {text.removeprefix(BESIDE)!r})"
    if text.startswith(CACHE):
        return f"cache_folder({text.removeprefix(CACHE)!r})"
    if _is_secret_option(text, option):
        return f"secret({variable_for(option)!r}, {option!r})"
    return in_snippet(text)


def as_text(text: str, option: str = "") -> str:
    """Return `text` with `~` for the home folder, or `${VARIABLE}` if the option is a secret."""
    if _is_secret_option(text, option):
        return f"${{{variable_for(option)}}}"
    return with_tilde(text.removeprefix(BESIDE))


def dictionary(options: Mapping[str, str], write: Writer) -> str:
    return "{" + ", ".join(f"{key!r}: {write(text, key)}" for key, text in options.items()) + "}"


def with_imports(snippet: str) -> str:
    """Add `import os` to the start of a snippet if the snippet needs it."""
    needs_os = re.search(r"\bos\.(path|environ|cpu_count)\b", snippet)
    return f"import os\n{snippet}" if needs_os and not snippet.startswith("import os") else snippet


def with_model_in(folder: Path, snippet: str) -> str:
    """Replace the relative path "best.onnx" in a code snippet with its full path in `folder`."""
    path = in_snippet(str(folder.absolute() / "best.onnx"))
    return with_imports(snippet.replace(repr("best.onnx"), path))
