"""Writes passes.md and diagnostics.md from the headers of the source files. Run `make docs`."""

import importlib
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from onnxprof import passes
from onnxprof.passes.base import Effect, Pass, Quantizer
from onnxprof.passes.layer_rewrites.layer import LayerMatcher
from onnxprof.passes.registry import PASSES
from onnxprof.profiler import diagnostics

DOCS = Path(__file__).parent
GENERATED = "<!-- Written by `make docs` from the source files' headers. Edit those instead. -->"
LAYER_REWRITES = "Rewrites of single layers"
PASS_INTRO = """# Passes

A pass is a rewrite of the model that `tune` tries on a copy. Its key is the value of `--fix`, and
its name in `fixes.csv`. [Causes and fixes](causes.md) says how passes are validated, and lists the
session settings that are tried beside them."""
DIAGNOSTIC_INTRO = """# Diagnostics

A diagnostic says what is slow and why. Its key is the `cause` in `findings.csv`.
[Causes and fixes](causes.md) says how findings are ranked, and [Passes](passes.md) has the rewrites
that remove the causes."""


def _modules(package: ModuleType, listing: str) -> list[ModuleType]:
    """Return the modules of a package that have a list of this name."""
    names = (
        found.name for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    )
    modules = map(importlib.import_module, names)
    return [module for module in modules if isinstance(getattr(module, listing, None), list)]


def _section(module: ModuleType, keys: list[str], level: str) -> Iterator[str]:
    """Yield a source file's header as paragraphs of Markdown."""
    parts = re.split(r"\n\n|\n(?=(?:Finds|Why it is slow|Example|Leaves alone):)", module.__doc__)
    summary, *paragraphs = (" ".join(part.split()) for part in parts)
    yield f"{level} {', '.join(f'`{key}`' for key in keys)}"
    yield f"{summary} ([source](../{module.__name__.replace('.', '/')}.py))"
    yield "\n".join(re.sub(r"^(?:([A-Z][a-z ]+): )?", _bullet, text) for text in paragraphs)


def _bullet(label: re.Match[str]) -> str:
    return f"- **{label[1]}:** " if label[1] else "- "


def _rewrites(module: ModuleType) -> Iterator[str]:
    """Yield a table of a file's passes, if it has several. A layer rewrite has a docstring."""
    if len(module.PASSES) > 1:
        has_docstrings = _heading(module.PASSES[0]) == LAYER_REWRITES
        texts = {x.key: x.apply.__doc__ if has_docstrings else x.summary for x in module.PASSES}
        rows = (f"| `{key}` | {' '.join(text.split())} |" for key, text in texts.items())
        yield "\n".join(["| Key | What it does |", "|---|---|", *rows])


def _heading(rewrite: Pass) -> str:
    if isinstance(rewrite, Quantizer):
        return "Quantization and fp16"
    if isinstance(rewrite.find, LayerMatcher):
        return LAYER_REWRITES
    return {
        Effect.LOSSY: "Other passes that change the outputs a little",
        Effect.OTHER_OUTPUTS: "Passes that are timed but never kept",
    }.get(rewrite.effect, "Passes that keep the outputs")


def pages() -> dict[Path, str]:
    groups: dict[str, list[str]] = {}
    modules = _modules(passes, "PASSES")
    for module in sorted(modules, key=lambda module: list(PASSES).index(module.PASSES[0].key)):
        keys = [rewrite.key for rewrite in module.PASSES]
        groups.setdefault(_heading(module.PASSES[0]), []).extend(
            [*_section(module, keys, "###"), *_rewrites(module)]
        )
    of_passes = [text for heading, texts in groups.items() for text in (f"## {heading}", *texts)]
    of_diagnostics = [
        text
        for module in _modules(diagnostics, "DIAGNOSTICS")
        for text in _section(module, [x.key for x in module.DIAGNOSTICS], "##")
    ]
    return {
        DOCS / "passes.md": "\n\n".join([GENERATED, PASS_INTRO, *of_passes]) + "\n",
        DOCS / "diagnostics.md": "\n\n".join([GENERATED, DIAGNOSTIC_INTRO, *of_diagnostics]) + "\n",
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
