"""Checks that optional dependencies are installed, and says how to install the missing ones."""

import sys
from importlib.metadata import distributions
from importlib.util import find_spec

import oslex

from onnxprof.errors import InputError

SLIM = "onnxprof-slim"
_TORCH = ("torch", "torchvision", "onnxscript", "safetensors", "cloudpickle")
# The modules that each extra brings.
EXTRAS = {
    "cpu": ("onnxruntime",),
    "hub": ("huggingface_hub",),
    "timm": ("timm", *_TORCH),
    "transformers": ("transformers", *_TORCH),
    "torch": _TORCH,
}


def require_runtime(purpose: str, otherwise: str = "") -> None:
    require_extra("cpu", purpose, otherwise)


def require_extra(extra: str, purpose: str, otherwise: str = "") -> None:
    """Raise an error with the install command if a package of an extra is missing.

    `purpose` says what needs the extra, and `otherwise` is a sentence on how to do without it.
    """
    if not (missing := [name for name in EXTRAS[extra] if not find_spec(name)]):
        return
    wanted = [f"{SLIM}[{extra}]"] if any(distributions(name=SLIM)) else missing
    # The environments that uv and pipx make for a tool have no pip.
    words = ["uv", "pip", "install", "--python", sys.executable]
    words = [sys.executable, "-m", "pip", "install"] if find_spec("pip") else words
    message = f"{purpose} needs {missing[0]}, which is not installed. {otherwise}".strip()
    raise InputError(f"{message} To add it, run: {oslex.join([*words, *wanted])}")
