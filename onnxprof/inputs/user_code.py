"""Imports the user's own Python file in a child process, and reports its errors as bad input."""

import contextlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from onnxprof.errors import InputError
from onnxprof.graph.source_lines import is_installed, short_path

_OWN_PACKAGE = Path(__file__).parents[1]


def _root_of(file: Path) -> Path:
    """Return the folder that a file's package is in, or else the file's own folder."""
    return next(up for up in file.absolute().parents if not (up / "__init__.py").exists())


def _is_own(path: Path, file: Path) -> bool:
    """Return whether `path` is part of the same project as the user's `file`, and no library."""
    libraries = (Path(sys.prefix), Path(sys.base_prefix), _OWN_PACKAGE)
    is_library = is_installed(str(path)) or any(map(path.is_relative_to, libraries))
    return path == file.absolute() or (path.is_relative_to(_root_of(file)) and not is_library)


@contextlib.contextmanager
def users_code(file: Path, doing: str) -> Iterator[None]:
    """Report an exception with the last line that it passed through in the user's own files."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
        text = str(error)
        if isinstance(error, SyntaxError) and error.filename:
            frames, text = [*frames, (error.filename, error.lineno)], error.msg
        own = [f"{short_path(name)}:{line}" for name, line in frames if _is_own(Path(name), file)]
        where = f" at {own[-1]}" if own else ""
        cause = " ".join(f"{type(error).__name__}: {text}".split()).rstrip(".:")
        is_missing = isinstance(error, ModuleNotFoundError)
        advice = "Install it beside onnxprof" if is_missing else "Correct that, and run it again"
        raise InputError(f"{doing} failed{where}: {cause}. {advice}.") from error


def imported(file: Path) -> tuple[ModuleType, list[ModuleType]]:
    """Import a file as Python would, with its package and its neighbors, but write no .pyc.

    Return its module, and all the user's own modules that this imported.
    """
    root, path = _root_of(file), file.absolute()
    name = ".".join(path.with_suffix("").relative_to(root).parts)
    sys.dont_write_bytecode, sys.argv = True, [str(file)]
    sys.path[:0] = map(str, [root, path.parent, Path.cwd()])
    known = set(sys.modules)
    # The file may share its name with a library that is already imported.
    name = f"{name}_" if name in known else name
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec
    code = sys.modules[name] = importlib.util.module_from_spec(spec)
    with users_code(file, f"Importing {file}"):
        loader.exec_module(code)
    return code, list(_modules_since(known, file).values())


def _modules_since(known: set[str], file: Path) -> dict[str, ModuleType]:
    new = {name: sys.modules[name] for name in sys.modules.keys() - known}
    paths = {name: Path(getattr(module, "__file__", None) or "") for name, module in new.items()}
    return {name: module for name, module in new.items() if _is_own(paths[name], file)}


@contextlib.contextmanager
def forgetting(file: Path) -> Iterator[None]:
    """Undo the import of `file` after the block, for a process that goes on to other work."""
    known, path, arguments, folder = set(sys.modules), sys.path.copy(), sys.argv, Path.cwd()
    writes_no_bytecode = sys.dont_write_bytecode
    try:
        # The user's code may change the working folder.
        with contextlib.chdir(folder):
            yield
    finally:
        sys.path[:], sys.argv, sys.dont_write_bytecode = path, arguments, writes_no_bytecode
        for name in _modules_since(known, file):
            del sys.modules[name]
