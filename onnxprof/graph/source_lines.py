"""Finds the line of Python that each layer was exported from.

The text of a line comes only from what the exporter recorded. A model can name any file, and that
file can have changed since, so none is opened.
"""

import re
import sys
from collections.abc import Iterable
from pathlib import Path

import msgspec
import onnx

from onnxprof.redaction import masked, with_tilde

# Its place, as `file:line`, and its text, which may be empty.
SourceLine = tuple[str, str]
# The line that computes a layer, and then the one that defines its module, if that is known.
SourceLines = tuple[SourceLine, ...]

STACK_KEY = "pkg.torch.onnx.stack_trace"
MAX_CHARACTERS = 160

# A frame of a Python traceback, and one as the TorchScript exporter writes it in a doc string.
_FRAME = re.compile(r'File "(.+)", line (\d+), in .*(?:\n    +(.*))?')
_TORCHSCRIPT_FRAME = re.compile(r"^(.+\.py)\((\d+)\): ()", re.MULTILINE)
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
# Generated code, and PyTorch's own files. A user's folder can be called torch too.
_NOT_THE_MODEL = re.compile(r"<|(.*-packages/)?torch/|.*/torch/(nn|fx|jit|onnx|_\w+)/")


def is_installed(file: str) -> bool:
    return bool(_INSTALLED.match(file))


def innermost(frames: Iterable[tuple[str, object, str | None]]) -> SourceLines:
    """Return the first of these (file, line, text) frames that is outside PyTorch, if any is."""
    for file, line, text in frames:
        if not _NOT_THE_MODEL.match(file.replace("\\", "/")):
            code = (text or "").strip()
            # Without a string or a comment in the line, `key=k` is an argument and no credential.
            code = masked(code) if re.search("['\"#]", code) else code
            place = f"{_cell_name(file) or short_path(file)}:{line}"
            return ((place, with_tilde(code)[:MAX_CHARACTERS]),)
    return ()


def _cell_name(file: str) -> str | None:
    """Return the name of the notebook cell, such as `In[3]`, that ran as this temporary file."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    # IPython 7 cannot tell.
    name_of = shell and getattr(shell.compile, "format_code_name", None)
    label = name_of and name_of(file)
    return str(label[1]) if label else None


def short_path(file: str) -> str:
    """Return a path from its installed package, from the working folder, or from `~`."""
    if is_installed(file):
        return _INSTALLED.sub("", file).replace("\\", "/")
    # From a folder above the home folder, the path would spell out the user's name.
    is_near = Path(file).is_relative_to(Path.cwd()) and Path.cwd() not in Path.home().parents
    return str(Path(file).relative_to(Path.cwd())) if is_near else with_tilde(file)


def recorded_lines(node: onnx.NodeProto) -> SourceLines:
    """Return a node's source line from the stack that either of PyTorch's exporters left in it."""
    stack = next((item.value for item in node.metadata_props if item.key == STACK_KEY), "")
    if stack:
        return innermost(reversed(_FRAME.findall(stack)))
    return innermost(_TORCHSCRIPT_FRAME.findall(node.doc_string)) if node.doc_string else ()


def _lines_file(model: Path) -> Path:
    # They are not in the model, since `tune` writes copies of it that users ship.
    return model.with_name(f"{model.name}.lines")


def save_lines(model: Path, lines: dict[str, SourceLines]) -> None:
    """Save the source lines of our own export's layers, by layer name, beside that export."""
    _lines_file(model).write_bytes(msgspec.json.encode(lines))


def saved_lines(model: Path) -> dict[str, SourceLines]:
    file = _lines_file(model)
    text = file.read_bytes() if file.is_file() else b"{}"
    return msgspec.json.decode(text, type=dict[str, SourceLines])
